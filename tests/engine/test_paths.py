"""Speed never changes an answer: whatever path a residual takes, the result is the same."""

import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.utils.checkpoint
from hypothesis import given, settings
from hypothesis import strategies as st

import solver as th
from tests.problems import F64, TIGHT, Graph, directional_check, exponential_data, tensor, vector_problem

T = torch.linspace(0, 2, 6, dtype=F64)


def plain(p, y):
    return p[:, :1] * torch.exp(-p[:, 1:] * T) - y


def filled(make):
    def residual(p, y):
        out = make(y)
        for i in range(6):
            out[:, i] = p[:, 0] * torch.exp(-p[:, 1] * T[i]) - y[:, i]
        return out

    return residual


def overlapping(p, y):
    out = y.clone()
    out[:, :4] = 7 * p[:, :1]
    view = out.view(-1, 2, 3)
    view[:] = plain(p, 0).view(-1, 2, 3)
    out[:, 1:] -= y[:, 1:]
    out[:, 0] -= y[:, 0]
    return out


def writes_its_inputs(p, y):
    y *= -1
    p[:, 1] = -p[:, 1]
    return p[:, :1] * torch.exp(p[:, 1:] * T) + y


def branches(p, y):
    return plain(p, y) if y[0, 0].item() > 1.5 else -plain(p, y)


class SmoothExp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.exp()

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0].exp()


class NumpyExp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.value = np.exp(x.detach().numpy())
        return torch.from_numpy(ctx.value.copy())

    @staticmethod
    def backward(ctx, g):
        return torch.from_numpy(g.detach().numpy() * ctx.value)


SPELLINGS = {
    "zeros": (filled(lambda y: torch.zeros(len(y), 6, dtype=F64)), "native"),
    "zeros_like": (filled(torch.zeros_like), "native"),
    "clone": (filled(torch.clone), "native"),
    "batch of one": (filled(lambda y: torch.zeros(1, 6, dtype=F64)), "native"),
    "overlapping": (overlapping, "native"),
    "writes its inputs": (writes_its_inputs, "native"),
    "branch": (branches, "one batch element at a time"),
    "unknown operation": (lambda p, y: p[:, :1] * torch.matrix_exp((-p[:, 1:] * T).diag_embed()).sum(2) - y, "eager"),
    "random": (lambda p, y: plain(p, y) + 0 * torch.rand_like(y), "random"),
    "custom function": (lambda p, y: p[:, :1] * SmoothExp.apply(-p[:, 1:] * T) - y, "eager"),
    "numpy function": (lambda p, y: p[:, :1] * NumpyExp.apply(-p[:, 1:] * T) - y, "eager"),
    "whole batch": (lambda p, y: plain(p, y) * torch.ones(3, 1, dtype=F64), "whole batch"),
}


def solved(residual, native, mode, **options):
    y, start = exponential_data(3).requires_grad_(), torch.ones(3, 2, dtype=F64)
    before = y.detach().clone()
    layer = th.TheseusLayer(
        th.GaussNewton(vector_problem(residual, start, 6, native, {"y": y}, **options), max_iterations=6)
    )
    x = layer({}, {"backward_mode": mode})[0]["x"]
    assert torch.equal(y, before) and torch.equal(start, torch.ones_like(start))
    return x, torch.autograd.grad(x.square().sum(), y)[0], layer.optimizer.explain()


@pytest.mark.parametrize("mode", ["unroll", "implicit"])
@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.filterwarnings("ignore:.*on each batch element alone")
def test_every_spelling_of_a_residual_gives_the_same_solution_and_gradient(native, spelling, mode):
    residual, path = SPELLINGS[spelling]
    *found, explanation = solved(residual, native, mode)
    torch.testing.assert_close(found, list(solved(plain, False, mode)[:2]), atol=1e-8, rtol=0)
    assert (path if native else "eager") in explanation


@pytest.mark.parametrize("autograd_mode", ["dense", "loop_batch", "VMAP", "numeric"])
def test_autograd_modes_agree(native, autograd_mode):
    found = solved(plain, native, "implicit", autograd_mode=autograd_mode)[:2]
    torch.testing.assert_close(
        found, solved(plain, False, "implicit")[:2], atol=1e-5 if autograd_mode == "numeric" else 1e-12, rtol=0
    )


@pytest.mark.parametrize("mode", ["unroll", "truncated", "implicit"])
@pytest.mark.parametrize("optimizer", [th.GaussNewton, th.LevenbergMarquardt])
def test_gradients_through_a_residual_that_is_wholly_numpy(optimizer, mode):
    """sinh(x) = y, so dx/dy = 1/√(1 + y²)."""

    def residual(x, y):
        return torch.from_numpy(np.sinh(x.detach().numpy()) - y.detach().numpy())

    y = tensor([[1.0]]).requires_grad_()
    objective = vector_problem(residual, [[3.0]], 1, data={"y": y}, autograd_mode="numeric")
    layer = th.TheseusLayer(optimizer(objective, abs_err_tolerance=1e-24))
    x = layer({}, {"backward_mode": mode, "backward_num_iterations": 3})[0]["x"]
    assert torch.autograd.grad(x, y)[0].item() == pytest.approx(0.5**0.5, abs=1e-6)


def test_numeric_jacobians_of_a_small_parameter():
    t = torch.linspace(0, 2000, 20)
    objective = vector_problem(
        lambda k: (-k * t).exp() - (-3e-3 * t).exp(), torch.tensor([[1e-3]]), 20, autograd_mode="numeric"
    )
    assert th.TheseusLayer(th.LevenbergMarquardt(objective))()[0]["x"].item() == pytest.approx(3e-3, rel=1e-3)


def test_captured_data_indexed_by_batch_position(native):
    y = torch.arange(8.0, dtype=F64).view(4, 2)
    for residual in (lambda x: x - y[: len(x)], lambda x: torch.stack([x[b] - y[b] for b in range(len(x))])):
        torch.testing.assert_close(
            th.TheseusLayer(th.GaussNewton(vector_problem(residual, 0 * y, 2, native)))()[0]["x"], y
        )


def test_an_operation_without_a_second_derivative_is_named():
    with pytest.warns(UserWarning, match="'fit' uses an operation without a second derivative"):
        solved(SPELLINGS["numpy function"][0], True, "implicit")


def test_assignment_to_a_variable(native):
    def err_fn(optim_vars, aux_vars):
        (p,), (y,) = optim_vars, aux_vars
        y[:, 0] = y[:, 0] * p[:, 1]
        return plain(p.tensor, y.tensor)

    y = exponential_data(2)
    objective = th.Objective(dtype=F64, native=native)
    objective.add(
        th.AutoDiffCostFunction([th.Vector(2, name="p", dtype=F64)], err_fn, 6, aux_vars=[th.Variable(y, "y")])
    )
    layer = th.TheseusLayer(th.GaussNewton(objective, max_iterations=3, **TIGHT))
    assert directional_check(lambda y: layer({"y": y, "p": torch.ones(2, 2, dtype=F64)})[0]["p"], [y]) < 1e-7
    assert torch.equal(y, exponential_data(2))


@settings(max_examples=10)
@given(
    st.sampled_from([th.SO2, th.SE2, th.SO3, th.SE3]),
    st.sampled_from([None, th.HuberLoss, th.WelschLoss]),
    st.integers(0, 999),
)
def test_native_linearization_equals_eager(kind, loss, seed):
    graph = Graph(kind, n=3, noise=1.0, seed=seed)
    first, second = (th.DenseLinearization(graph.objective(native, loss)) for native in (True, False))
    torch.testing.assert_close((first.A, first.b), (second.A, second.b), atol=1e-11, rtol=1e-11)


def test_python_state_and_captured_values_are_read_afresh(native):
    state, shift = {"scale": 1.0, "flip": False}, tensor([1.0])

    def residual(x):
        return x - state["scale"] * (-shift if state["flip"] else shift)

    layer = th.TheseusLayer(th.GaussNewton(vector_problem(residual, [[0.0]], 1, native)))
    results = [layer()[0]["x"].item()]
    for change in (lambda: state.update(scale=3.0), lambda: shift.add_(1), lambda: state.update(flip=True)):
        change()
        results.append(layer()[0]["x"].item())
    assert results == pytest.approx([1, 3, 6, -6])


class Pull(th.CostFunction):
    def __init__(self, x, goal, name=None):
        super().__init__(th.ScaleCostWeight(1.0), name)
        self.x, self.goal = x, goal
        self.register_optim_var("x")

    def dim(self):
        return 1

    def error(self):
        return self.x.tensor - (float(self.name) if self.goal is None else self.goal)


def pulled(costs, native):
    objective = th.Objective(dtype=F64, native=native)
    for cost in costs:
        objective.add(cost)
    layer = th.TheseusLayer(th.GaussNewton(objective))
    return lambda: [x.item() for x in layer()[0].values()], layer.optimizer


def test_costs_share_a_group_only_while_their_attributes_agree(native):
    costs = [Pull(th.Vector(1, dtype=F64), [goal][0]) for goal in (1.0, 1.0, 1.0, 2.0)]
    solve, optimizer = pulled(costs, native)
    assert solve() == pytest.approx([1, 1, 1, 2]) and "2 groups" in optimizer.explain()
    vars(costs[1])["goal"] = 5.0  # Not even through __setattr__.
    assert solve() == pytest.approx([1, 5, 1, 2])
    costs[0].goal = tensor([[7.0]])
    assert solve() == pytest.approx([7, 5, 1, 2])


def test_a_cost_that_reads_its_name(native):
    assert pulled([Pull(th.Vector(1, dtype=F64), None, name) for name in "123"], native)[0]() == pytest.approx(
        [1, 2, 3]
    )


def test_replacing_a_weight_or_variable_is_seen(native):
    x, objective = th.Vector(1, name="x", dtype=F64), th.Objective(dtype=F64, native=native)
    costs = [th.Difference(x, th.Vector(tensor=tensor([[goal]])), th.ScaleCostWeight(1.0)) for goal in (0.0, 5.0)]
    for cost in costs:
        objective.add(cost)
    layer = th.TheseusLayer(th.GaussNewton(objective))
    assert layer()[0]["x"].item() == pytest.approx(2.5)
    costs[1].weight = th.ScaleCostWeight(2.0)
    assert layer()[0]["x"].item() == pytest.approx(4)
    costs[1].set_aux_var_at(0, th.Vector(1, name="new", dtype=F64))
    assert layer({"new": tensor([[10.0]])})[0]["x"].item() == pytest.approx(8)


def test_an_unknown_read_through_a_closure_is_refused(native):
    start = tensor([[1.0]])
    x, objective = th.Vector(tensor=start, name="x"), th.Objective(dtype=F64, native=native)
    objective.add(th.AutoDiffCostFunction([x], lambda optim_vars, aux_vars: optim_vars[0].tensor * x.tensor - 4, 1))
    with pytest.raises(ValueError, match="reads the optimisation variable 'x' from outside"):
        th.GaussNewton(objective).optimize()
    innocent = vector_problem(lambda x: x - 3 * start, start, 1, native)
    assert th.TheseusLayer(th.GaussNewton(innocent))()[0]["x"].item() == pytest.approx(3)


def test_variables_are_untouched_when_the_function_raises(native):
    calls = []

    def residual(x):
        calls.append(float(x.detach()))
        if calls[-1] != 0:
            raise KeyError("mine")
        return x - 1

    objective = vector_problem(residual, [[0.0]], 1, native)
    before = objective.optim_vars["x"].tensor
    with pytest.raises(KeyError, match="mine"):
        th.GaussNewton(objective).optimize()
    assert objective.optim_vars["x"].tensor is before and before.item() == 0


def test_an_image_sized_residual(native):
    image = torch.nn.functional.avg_pool2d(torch.rand(1, 1, 72, 72, dtype=F64), 9, 1)

    def warp(p, image):
        grid = torch.nn.functional.affine_grid(p.view(-1, 2, 3), [len(p), 1, 48, 48], align_corners=True)
        return torch.nn.functional.grid_sample(image, grid, align_corners=True).flatten(1)

    truth = tensor([[0.8, 0.01, 0.02, -0.01, 0.8, 0.01]])
    target = warp(truth, image) + 1e-3 * torch.randn(1, 48 * 48, dtype=F64)
    start = tensor([[0.79, 0.001, 0.001, 0.001, 0.79, 0.001]])
    objective = vector_problem(lambda p, i, t: warp(p, i) - t, start, 48 * 48, native, {"image": image, "t": target})
    layer = th.TheseusLayer(th.GaussNewton(objective, max_iterations=12, **TIGHT))

    def solve(target):
        return layer({"x": start, "t": target}, {"backward_mode": "implicit"})[0]["x"]

    torch.testing.assert_close(solve(target), truth, atol=1e-3, rtol=0)
    assert directional_check(solve, [target], step=1e-8) < 1e-4


def test_a_wide_jacobian_made_in_parts_of_the_batch():
    t = torch.linspace(0, 1, 100_000, dtype=F64)
    start = torch.rand(5, 2, dtype=F64)
    linearization = th.DenseLinearization(vector_problem(lambda p: p[:, :1] * (p[:, 1:] * t).exp(), start, len(t)))
    growth = (start[:, 1:] * t).exp()
    with torch.no_grad():
        torch.testing.assert_close(linearization.A, torch.stack([growth, start[:, :1] * t * growth], dim=2))


def test_neither_path_imports_the_compiler_stack():
    program = """
import sys, torch, solver as th
from tests.problems import *
y = exponential_data(2).requires_grad_()
layer = th.TheseusLayer(th.LevenbergMarquardt(vector_problem(exponential, [[1.0, 1.0]], 6, data={"y": y})))
layer({}, {"backward_mode": "implicit"})[0]["x"].sum().backward()
assert "native" in layer.optimizer.explain() and "torch._dynamo" not in sys.modules
layer.objective.native = False
layer({}, {"backward_mode": "implicit"})[0]["x"].sum().backward()
assert "eager" in layer.optimizer.explain()
if torch.__version__ >= "2.13":  # In 2.6, vmap itself imports both.
    assert not {"torch._dynamo", "sympy"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_residual_runs_once_a_solve_whatever_was_solved_before():
    def runs(factor):
        calls = []
        optimizer = th.GaussNewton(vector_problem(lambda x: calls.append(1) or factor * x.sin(), [[1.0]], 1))
        optimizer.optimize(), optimizer.optimize()
        return len(calls)

    assert [runs(2), runs(3), runs(2)] == [2, 2, 2]


def test_forward_mode_is_refused_by_name(native):
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="Forward-mode autograd"):
        a = torch.autograd.forward_ad.make_dual(tensor([[1.0]]), tensor([[1.0]]))
        th.GaussNewton(vector_problem(lambda x, a: x * x - a, [[2.0]], 1, native, {"a": a})).optimize()


@pytest.mark.parametrize("mode", ["unroll", "implicit"])
@pytest.mark.parametrize("reads_values", [False, True])
@pytest.mark.filterwarnings("ignore:.*on each batch element alone")
def test_a_residual_may_write_to_a_tensor_that_it_has_read(native, mode, reads_values):
    """The solution is x = (a, 1/a)."""

    def residual(x, a):
        out = torch.zeros_like(x)
        out[:, 0] = x[:, 0] - a[:, 0]
        out[:, 1] = out[:, 0] ** 2 + out[:, 0] * a[:, 0] + x[:, 1] * a[:, 0] - 1
        return -out if reads_values and a[0, 0] < 0 else out

    a = tensor([[2.0], [4.0]]).requires_grad_()
    objective = vector_problem(residual, [[1.0, 1.0]], 2, native, {"a": a})
    (jacobian,), _ = objective.cost_functions["fit"].jacobians()
    assert jacobian.tolist() == [[[1, 0], [0, 2]], [[1, 0], [-2, 4]]]
    layer = th.TheseusLayer(th.GaussNewton(objective, max_iterations=6, **TIGHT))
    layer({}, {"backward_mode": mode})[0]["x"].sum().backward()
    torch.testing.assert_close(a.grad, 1 - 1 / a**2)


def test_a_write_that_only_the_gradient_of_data_meets(native):
    def residual(x, a):
        out = x.repeat(1, 2)
        out[:, 1] = out[:, 0] * a[:, 0] - 1
        return out[:, 1:]

    layer = th.TheseusLayer(th.GaussNewton(vector_problem(residual, [[1.0]], 1, native, {"a": tensor([[2.0]])})))
    layer()
    a = tensor([[4.0]]).requires_grad_()
    layer({"a": a}, {"backward_mode": "implicit"})[0]["x"].sum().backward()
    torch.testing.assert_close(a.grad, -1 / a**2)


def test_a_residual_may_use_torch_func_and_write_in_place(native):
    def residual(x):
        return torch.vmap(torch.func.grad(lambda v: (v**4).sum() / 4))(x).sub_(8)

    objective = vector_problem(residual, [[1.0], [3.0]], 1, native)
    torch.testing.assert_close(th.TheseusLayer(th.GaussNewton(objective, **TIGHT))()[0]["x"], tensor([[2.0], [2.0]]))
    torch.testing.assert_close(objective.cost_functions["fit"].jacobians()[0][0], tensor([[[12.0]], [[12.0]]]))


@pytest.mark.parametrize("reads", [False, True])
def test_costs_that_read_the_names_of_their_variables_stay_apart(native, reads):
    def err_fn(optim_vars, aux_vars):
        return optim_vars[0].copy().tensor - (ord(optim_vars[0].name) if reads else 7)

    objective = th.Objective(dtype=F64, native=native)
    for name in "ab":
        objective.add(th.AutoDiffCostFunction([th.Vector(1, name=name, dtype=F64)], err_fn, 1))
    layer = th.TheseusLayer(th.GaussNewton(objective))
    assert [x.item() for x in layer()[0].values()] == ([97, 98] if reads else [7, 7])
    assert ("2 groups" if reads else "1 group") in layer.optimizer.explain()


@pytest.mark.parametrize("mode", ["unroll", "implicit"])
def test_under_a_checkpoint_whatever_the_call_before_found(native, mode):
    gain, y = [1.0], tensor([[0.5]]).requires_grad_()
    objective = vector_problem(lambda x, y: gain[0] * x.exp() - y, [[0.0]], 1, native, {"y": y})
    layer = th.TheseusLayer(th.GaussNewton(objective, max_iterations=8, **TIGHT))
    for gain[0] in (1.0, 1.0, 2.0):
        solve = torch.utils.checkpoint.checkpoint
        x = solve(
            lambda y: layer({"x": 0 * y.detach(), "y": y}, {"backward_mode": mode})[0]["x"], y, use_reentrant=False
        )
        torch.testing.assert_close(torch.autograd.grad(x.sum(), y)[0], 1 / y)


def test_jacobians_of_an_overwriting_residual_under_a_callers_hooks():
    cost = vector_problem(lambda x: x.exp().sub_(3), [[0.0]], 1).cost_functions["fit"]
    with torch.autograd.graph.save_on_cpu():
        assert cost.jacobians()[0][0].item() == 1


@pytest.mark.parametrize("own_jacobians", [False, True])
@pytest.mark.parametrize("robust", [False, True])
def test_a_warm_solve_does_not_tape_a_class_of_the_users_again(monkeypatch, own_jacobians, robust):
    class Pull(th.CostFunction):
        def __init__(self, pose, goal):
            super().__init__(th.ScaleCostWeight(2.0))
            self.pose, self.goal = pose, goal
            self.register_optim_var("pose")
            self.register_aux_var("goal")

        def dim(self):
            return 6

        def error(self):
            return self.goal.local(self.pose)

    class WithJacobians(Pull):
        def jacobians(self):
            error = self.goal.local(self.pose, both := [])
            return both[1:], error

    pose, goal = th.SE3(name="pose", dtype=F64), th.SE3.exp_map(tensor([[0.1, 0.2, 0.3, 0.3, 0.2, 0.1]]))
    cost, objective = (WithJacobians if own_jacobians else Pull)(pose, goal), th.Objective(dtype=F64)
    objective.add(th.RobustCostFunction(cost, th.HuberLoss, th.Variable(tensor([[0.0]]))) if robust else cost)
    layer, start = th.TheseusLayer(th.GaussNewton(objective)), {"pose": pose.tensor}
    layer(start)
    monkeypatch.delattr("solver._program.recording._Recorder")
    torch.testing.assert_close(layer(start)[0]["pose"], goal.tensor)


@pytest.mark.parametrize(
    "layer",
    [
        lambda h: torch.nn.functional.layer_norm(h, [8]),
        lambda h: torch.nn.functional.instance_norm(h.unflatten(1, (2, 4))).flatten(1),
        lambda h: h.logcumsumexp(1),
    ],
    ids=["layer_norm", "instance_norm", "logcumsumexp"],
)
@pytest.mark.filterwarnings("ignore:.*without a second derivative")
def test_a_wide_eager_jacobian_where_torch_s_double_backward_pass_is_wrong(layer):
    start, y = torch.randn(3, 2, dtype=F64), torch.randn(3, 8, dtype=F64)

    def solve(matrix):
        objective = vector_problem(lambda x, y: layer(x @ matrix + 1).tanh() + x[:, :1] - y, start, 8, False, {"y": y})
        return th.TheseusLayer(th.GaussNewton(objective, max_iterations=1))()[0]["x"]

    assert torch.autograd.gradcheck(solve, torch.randn(2, 8, dtype=F64, requires_grad=True), fast_mode=True)
