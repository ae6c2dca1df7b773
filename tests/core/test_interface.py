"""The names, arguments, shapes and errors of costs, weights and objectives on which programs for Theseus rely."""

import copy
import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch

import solver as th

PATHS = {
    "core": "Variable as_variable masked_variables CostFunction CostWeight ScaleCostWeight DiagonalCostWeight "
    "AutoDiffCostFunction AutogradMode masked_jacobians RobustLoss GNCRobustLoss WelschLoss HuberLoss HingeLoss "
    "GemanMcClureLoss RobustCostFunction GNCRobustCostFunction Objective Vectorize",
    "geometry": "Manifold LieGroup Vector Point2 Point3 SO2 SE2 SO3 SE3 local between compose inverse log_map exp_map "
    "retract adjoint LieGroupTensor no_lie_group_check enable_lie_group_check set_lie_group_check_enabled "
    "enable_lie_tangent set_lie_tangent_enabled no_lie_tangent "
    + " ".join(
        f"{f}_{g}" for f in ("rand", "randn") for g in ("vector", "point2", "point3", "so2", "se2", "so3", "se3")
    ),
    "optimizer": "VariableOrdering Linearization DenseLinearization SparseLinearization OptimizerInfo "
    "ManifoldGaussian local_gaussian retract_gaussian",
    "optimizer.linear": "LinearSolver DenseSolver CholeskyDenseSolver LUDenseSolver CholmodSparseSolver "
    "BaspachoSparseSolver LUCudaSparseSolver LinearOptimizer",
    "optimizer.nonlinear": "GaussNewton LevenbergMarquardt Dogleg DCEM NonlinearLeastSquares BackwardMode "
    "NonlinearOptimizerInfo NonlinearOptimizerParams NonlinearOptimizerStatus",
    "core.cost_function": "CostFunction",
    "geometry.lie_group": "LieGroup",
    "optimizer.linear.linear_solver": "LinearSolver",
    "global_params": "set_global_params",
    "embodied": "Local Between",
}
OTHER_NAMES = {
    "core": "ErrFnType",
    "core.cost_function": "ErrFnType",
    "optimizer": "Optimizer",
    "optimizer.nonlinear": "NonlinearOptimizer TrustRegion",
    "embodied": "MovingFrameBetween Reprojection DoubleIntegrator GPMotionModel GPCostWeight HingeCost Nonholonomic "
    "QuasiStaticPushingPlanar Collision2D EffectorObjectContactPlanar SignedDistanceField2D KinematicsModel "
    "IdentityModel UrdfRobotModel",
    "utils": "check_jacobians numeric_jacobian numeric_grad build_mlp gather_from_rows_cols Timer Profiler",
}


@pytest.mark.parametrize("path", {**PATHS, **OTHER_NAMES})
def test_import_paths(path):
    module = importlib.import_module(f"{th.__name__}.{path}")
    for name in PATHS.get(path, "").split():
        assert getattr(module, name) is getattr(th, name)
    assert [name for name in OTHER_NAMES.get(path, "").split() if not hasattr(module, name)] == []


def test_top_level_names():
    assert th.eb is th.embodied and th.Difference is th.Local and issubclass(th.TheseusLayer, torch.nn.Module)
    assert th.as_variable(1.0).shape == (1, 1)
    assert th.DeviceType is not None and re.match(r"\d+\.\d+", th.__version__)


def vector(name=None, value=((1.0, 2.0),)):
    return th.Vector(tensor=torch.tensor(value), name=name)


class Product(th.CostFunction):
    def __init__(self, x, y, gain, cost_weight, name=None):
        super().__init__(cost_weight, name=name)
        self.x, self.y, self.gain = x, y, gain
        self.register_optim_var("y")
        self.register_optim_vars(["x"])
        self.register_aux_vars(["gain"])

    def dim(self):
        return 2

    def error(self):
        return self.x.tensor * self.y.tensor * self.gain.tensor

    def jacobians(self):
        return [(other.tensor * self.gain.tensor).diag_embed() for other in (self.x, self.y)], self.error()

    def _copy_impl(self, new_name=None):
        return Product(self.x.copy(), self.y.copy(), self.gain.copy(), self.weight.copy(), name=new_name)


def product(name=None):
    weight = th.ScaleCostWeight(th.Variable(torch.tensor([[2.0]]), "scale"), name="weight")
    return Product(vector("x"), vector("y", [[3.0, 4.0]]), vector("gain", [[1.0, -1.0]]), weight, name)


def test_registration():
    cost = product()
    assert re.fullmatch(r"Product__\d+", cost.name) and re.fullmatch(
        r"ScaleCostWeight__\d+", th.ScaleCostWeight(1.0).name
    )
    assert inspect.isgenerator(cost.optim_vars) and inspect.isgenerator(cost.aux_vars)
    assert (list(cost.optim_vars), list(cost.aux_vars)) == ([cost.y, cost.x], [cost.gain])
    assert (cost.num_optim_vars(), cost.num_aux_vars(), cost.weight.num_optim_vars()) == (2, 1, 0)
    for register in (cost.register_optim_var, cost.register_aux_var):
        for name in ("x", "gain"):
            with pytest.raises(ValueError):
                register(name)
    cost.register_vars([more := vector("more")])
    cost.register_vars(vars=[free := vector("free")], is_optim_vars=True)
    assert cost.more is more is cost.aux_var_at(index=1) and cost.free is free is cost.optim_var_at(index=2)
    for name in ("more", "x", "dim"):
        with pytest.raises(RuntimeError):
            cost.register_vars([vector(name)])


def test_replacing_variables():
    cost, new, other = product(), vector(), vector()
    cost.set_optim_var_at(index=1, variable=new)
    cost.set_aux_var_at(index=0, variable=other)
    assert cost.x is new and cost.gain is other
    for setter in (cost.set_optim_var_at, cost.set_aux_var_at):
        with pytest.raises(ValueError):
            setter(2, new)


def test_weighted_values():
    cost = product()
    jacobians, error = cost.weighted_jacobians_error()
    assert error.tolist() == cost.weighted_error().tolist() == [[6, -16]]
    assert [J.tolist() for J in jacobians] == [[[[2, 0], [0, -4]]], [[[6, 0], [0, -8]]]]
    cost.weight = th.DiagonalCostWeight(torch.tensor([[0.0, 3.0]]))
    assert cost.weighted_error().tolist() == [[0, -24]]
    assert cost.to(torch.float64) is None
    assert {v.dtype for v in (cost.x, cost.gain, cost.weight.diagonal)} == {torch.float64}


def test_masked_jacobians():
    cost = Product(*(vector(value=[[1.0, 2.0], [3.0, 4.0]]) for _ in range(3)), th.ScaleCostWeight(1.0))
    jacobians, error = th.masked_jacobians(cost, torch.tensor([False, True]))
    assert error.tolist() == [[0, 0], [27, 64]] and cost.x.shape == (2, 2)
    assert [J.tolist() for J in jacobians] == [[[[0, 0], [0, 0]], [[9, 0], [0, 16]]]] * 2


def test_copies():
    cost = product("cost")
    for twin, name in ((cost.copy(), "cost_copy"), (copy.deepcopy(cost), "cost_copy"), (cost.copy("new"), "new")):
        assert (twin.name, twin.x.name) == (name, "x_copy") and twin.weight.scale is not cost.weight.scale
        assert twin.weighted_error().equal(cost.weighted_error())
    twin = cost.copy(keep_variable_names=True)
    assert (twin.x.name, twin.gain.name) == ("x", "gain") and twin.x is not cost.x
    assert cost.weight.copy(new_name="w", keep_variable_names=True).scale.name == "scale"

    class Sharing(Product):
        def _copy_impl(self, new_name=None):
            return Sharing(self.x, self.y.copy(), self.gain.copy(), self.weight.copy())

    with pytest.raises(RuntimeError):
        Sharing(cost.x, cost.y, cost.gain, cost.weight).copy()


@pytest.mark.parametrize("wrap", [lambda tensor: tensor, th.Variable])
def test_shapes_of_weights(wrap):
    for given, stored in (((), (1, 1)), ((3,), (3, 1)), ((3, 1), (3, 1)), ((1, 3), (3, 1)), ((3, 1, 1), (3, 1))):
        assert th.ScaleCostWeight(wrap(torch.ones(given))).scale.shape == stored
    with pytest.raises(ValueError):
        th.ScaleCostWeight(wrap(torch.ones(2, 2)))
    with pytest.warns(UserWarning):
        assert th.DiagonalCostWeight(wrap(torch.ones(3))).diagonal.shape == (1, 3)
    with pytest.raises(ValueError):
        th.DiagonalCostWeight(wrap(torch.ones(2, 2, 2)))
    assert th.ScaleCostWeight(wrap(torch.tensor([0.0, 1.0]))).is_zero().tolist() == [True, False]
    assert th.DiagonalCostWeight(wrap(torch.tensor([[0.0, 1.0], [0.0, 0.0]]))).is_zero().tolist() == [False, True]


def test_numbers_as_weights():
    assert th.ScaleCostWeight(scale=2.0).scale.dtype == torch.get_default_dtype()
    with pytest.warns(UserWarning):
        weight = th.DiagonalCostWeight(diagonal=[1.0, 2.0])
    jacobians, error = weight.weight_jacobians_and_error([torch.ones(1, 2, 1)], torch.ones(1, 2))
    assert (jacobians[0].tolist(), error.tolist()) == ([[[1], [2]]], [[1, 2]])


@pytest.mark.parametrize("mode", ["DENSE", "loop_batch", th.AutogradMode.VMAP])
def test_autodiff_cost(mode):
    gain = torch.tensor(3.0, requires_grad=True)

    def err_fn(*, aux_vars, optim_vars):
        assert type(optim_vars) is type(aux_vars) is tuple
        assert [type(v) for v in optim_vars + aux_vars] == [th.SO2, th.Point2]
        return gain * optim_vars[0].rotate(aux_vars[0]).tensor

    turn, point = th.SO2(torch.zeros(2)), th.Point2(torch.tensor([[1.0, 2.0]]))
    cost = th.AutoDiffCostFunction(
        [turn], err_fn, 2, None, [point], "turning", True, False, False, "reverse-mode", mode
    )
    (jacobian,), error = cost.jacobians()
    assert (cost.name, cost.dim(), cost.weight.scale.tensor.tolist()) == ("turning", 2, [[1]])
    assert (jacobian.tolist(), error.tolist()) == ([[[-6], [3]]] * 2, [[3, 6]] * 2)
    assert torch.autograd.grad(jacobian.sum(), gain)[0] == -2


def test_misused_autodiff_cost():
    def err_fn(optim_vars, aux_vars):
        return optim_vars[0].tensor

    assert [th.AutogradMode[name].value for name in ("DENSE", "LOOP_BATCH", "VMAP")] == [0, 1, 2]
    for misuse in (
        lambda: th.AutoDiffCostFunction([], err_fn, 2),
        lambda: th.AutoDiffCostFunction([vector()], err_fn, 3).error(),
        lambda: th.AutoDiffCostFunction([vector()], err_fn, 2, autograd_mode="fast"),
    ):
        with pytest.raises(ValueError):
            misuse()


def test_robust_cost():
    inner, radius, mu = product(), th.Variable(torch.zeros(1, 1)), th.Variable(torch.ones(1, 1))
    cost = th.GNCRobustCostFunction(inner, th.GemanMcClureLoss, radius, mu, True, "robust")
    assert (cost.cost_function, cost.log_loss_radius, cost.gnc_control_val) == (inner, radius, mu)
    assert (cost.weight, cost.dim(), cost.flatten_dims, cost.name) == (inner.weight, 2, True, "robust")
    assert list(cost.aux_vars) == [inner.gain, radius, mu] and list(cost.optim_vars) == list(inner.optim_vars)
    assert isinstance(cost.loss, th.GemanMcClureLoss)
    with pytest.warns(UserWarning):
        torch.testing.assert_close(cost.error(), torch.tensor([[36 / 37, 256 / 257]]).sqrt())
    with pytest.warns(UserWarning):
        torch.testing.assert_close(cost.jacobians()[1], torch.tensor([[6 / 37, -16 / 257]]))
    with pytest.raises(RuntimeError):
        th.GNCRobustCostFunction(inner, th.HuberLoss, radius, mu)


@pytest.fixture
def objective():
    made, first = th.Objective(), product("first")
    made.add(first)
    made.add(th.Difference(first.x, vector("target", [[0.0, 1.0]]), first.weight, name="second"))
    made.add(Product(first.x, vector("z"), first.gain, first.weight, "third"))
    return made


def names(things):
    return [thing.name for thing in things]


def test_contents_of_an_objective(objective):
    assert (objective.dtype, objective.device, objective.batch_size) == (torch.float32, torch.device("cpu"), None)
    assert list(objective.optim_vars) == ["y", "x", "z"] and set(objective.aux_vars) == {"gain", "scale", "target"}
    assert list(objective.cost_functions) == names(objective) == ["first", "second", "third"]
    assert (objective.dim(), objective.size(), objective.size_aux_vars()) == (6, (3, 3), 3)
    assert (objective.size_cost_functions(), objective.size_variables()) == (3, 3)
    for kind, name in (("cost_function", "first"), ("optim_var", "x"), ("aux_var", "scale")):
        get, has = (getattr(objective, f"{verb}_{kind}") for verb in ("get", "has"))
        assert get(name=name).name == name and has(name=name) and get("absent") is None and not has("absent")
    for key in ("x", objective.get_optim_var("x")):
        assert names(objective.get_functions_connected_to_optim_var(variable=key)) == ["first", "second", "third"]
    assert names(objective.get_functions_connected_to_aux_var(aux_var="gain")) == ["first", "third"]
    assert set(names(objective.get_functions_connected_to_aux_var("scale"))) == {"weight"}
    for connected in (objective.get_functions_connected_to_optim_var, objective.get_functions_connected_to_aux_var):
        with pytest.raises(ValueError):
            connected("absent")


def test_what_an_objective_refuses(objective):
    x, gain, one = objective.get_optim_var("x"), objective.get_aux_var("gain"), th.ScaleCostWeight(1.0)
    for cost in (
        th.Difference(x, vector(), one, name="first"),
        th.Difference(vector("x"), vector(), one),
        th.Difference(x, vector("gain"), one),
        th.Difference(th.Vector(2, dtype=torch.float64), th.Vector(2, dtype=torch.float64), one),
        th.Difference(gain, vector(), one),
        th.Difference(vector(), x, one),
    ):
        with pytest.raises(ValueError):
            objective.add(cost)
    one.free = vector()
    one.register_optim_var("free")
    with pytest.raises(RuntimeError):
        objective.add(th.Difference(x, vector(), one))
    with pytest.warns(UserWarning):
        objective.add(objective.get_cost_function("first"))


def test_erasing(objective):
    version = objective.current_version
    objective.erase("first")
    objective.erase(name="second")
    assert list(objective.optim_vars) == ["x", "z"] and set(objective.aux_vars) == {"gain", "scale"}
    assert objective.current_version > version > th.Objective().current_version
    with pytest.warns(UserWarning):
        objective.erase("first")


def test_updating(objective):
    objective.update({"x": torch.zeros(3, 2)})
    objective.update(input_tensors={"x": torch.ones(3, 2)}, batch_ignore_mask=torch.tensor([False, True, False]))
    assert objective.batch_size == 3 and objective.get_optim_var("x").tensor[:, 0].tolist() == [1, 0, 1]
    with pytest.warns(UserWarning):
        objective.update({"absent": torch.ones(1, 1)})
    for bad in (torch.ones(2), torch.ones(3, 2).double(), torch.ones(3, 2, device="meta"), torch.ones(2, 2)):
        with pytest.raises(ValueError):
            objective.update({"y": bad})


@pytest.mark.parametrize("vectorize", [False, True])
def test_errors(objective, vectorize):
    if vectorize:
        th.Vectorize(objective, empty_cuda_cache=False)
    objective.update()
    assert objective.vectorized is vectorize
    inputs = {"x": torch.zeros(1, 2), "target": torch.ones(1, 2)}
    assert objective.error(inputs).tolist() == [[0, 0, -2, -2, 0, 0]]
    assert objective.error().tolist() == [[6, -16, 2, 2, 2, -8]]
    assert objective.error_metric().tolist() == [184]
    assert objective.error_metric(input_tensors=inputs, also_update=True) == objective.error_metric() == 4
    objective.disable_vectorization()
    assert not objective.vectorized


def test_own_metric():
    objective = th.Objective(torch.float32, lambda error: error.abs().sum(1))
    objective.add(product())
    objective.update()
    assert objective.error_metric().tolist() == objective.copy().error_metric().tolist() == [22]


@pytest.mark.parametrize("duplicate", [th.Objective.copy, copy.deepcopy])
def test_copying_and_converting_an_objective(objective, duplicate):
    twin = duplicate(objective)
    first, second, _ = twin
    assert names(twin) == names(objective) and list(twin.optim_vars) == list(objective.optim_vars)
    assert first.x is second.var is twin.get_optim_var("x") and first.weight is second.weight
    assert twin.to(dtype=torch.float64) is twin
    twin.update()
    objective.update()
    assert twin.dtype == twin.error().dtype == torch.float64 and objective.error().dtype == torch.float32
    assert twin.error().tolist() == objective.error().tolist()


@pytest.mark.parametrize("force", [False, True])
def test_retracting_a_sequence(objective, force):
    objective.update({name: torch.zeros(2, 2) for name in "xyz"})
    x, y, z = (objective.get_optim_var(name) for name in "xyz")
    objective.retract_vars_sequence(torch.arange(12.0).view(2, 6), [z, x, y], torch.tensor([True, False]), force)
    assert x.tensor.tolist() == [[2, 3] if force else [0, 0], [8, 9]] and z.tensor[1].tolist() == [6, 7]


def test_only_core_uses_the_private_members_of_an_objective():
    root = Path(th.__file__).parent
    outside = [path for path in root.rglob("*.py") if root / "core" not in path.parents]
    assert [path.name for path in outside if re.search(r"objective\._[a-z]", path.read_text())] == []
