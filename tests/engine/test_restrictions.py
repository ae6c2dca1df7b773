"""Fixed values, bounds, constraints and covariances."""

import numpy as np
import pytest
import scipy.optimize
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck

import solver as th
from tests.constraints.problems import constrain, on_columns
from tests.problems import F64, TIGHT, Graph, directional_check, exponential, exponential_data, tensor, vector_problem

IMPLICIT = {"backward_mode": "implicit"}
Status = th.NonlinearOptimizerStatus


@pytest.mark.parametrize(
    ("native", "mode"), [(True, "implicit"), (True, "unroll"), (True, "truncated"), (False, "implicit")]
)
@pytest.mark.parametrize("coordinates", [None, [0, 1, 2], [3, 4, 5]])
def test_fixed_poses_stay_and_get_gradients(native, mode, coordinates):
    graph = Graph(th.SE3, n=12, noise=0.05)
    objective = graph.objective(anchored=coordinates is not None)
    objective.fix(objective.optim_vars["poses"][[0, 7]], coordinates)
    layer = th.TheseusLayer(th.GaussNewton(objective, max_iterations=14, **TIGHT))

    def solve(shift):
        objective.native = native or not torch.is_grad_enabled()
        options = {"backward_mode": mode, "backward_num_iterations": 12}
        return layer({"poses": graph.moved(graph.start, shift)}, options)[0]["poses"]

    zero = 0 * graph.noise(12, 1)
    held = {None: slice(None), 0: slice(3, 4), 3: slice(3)}[coordinates and coordinates[0]]
    torch.testing.assert_close(solve(zero)[:, [0, 7], :, held], graph.start[:, [0, 7], :, held])
    assert "block_cholesky" in layer.optimizer.explain() and directional_check(solve, [zero]) < 1e-6


def test_fix_and_free_coordinates_of_a_vector(native):
    objective = vector_problem(lambda x: torch.cat([x - 1, x[:, :1] - x[:, 1:]], 1), [[5.0, 0.0]], 3, native)
    layer, start = th.TheseusLayer(th.GaussNewton(objective)), tensor([[5.0, 0.0]]).requires_grad_()
    objective.fix("x", [0])
    for mode in ("implicit", "dlm"):
        x = layer({"x": start}, {"backward_mode": mode, "dlm_epsilon": 1e-6})[0]["x"]
        assert x[0].tolist() == pytest.approx([5, 3])
        assert torch.autograd.grad(x.sum(), start)[0][0].tolist() == pytest.approx([1.5, 0], abs=1e-4)
    objective.free("x")
    assert layer()[0]["x"][0].tolist() == pytest.approx([1, 1])


@given(st.integers(0, 9999))
def test_bounds_match_scipy_and_every_iterate_is_feasible(seed):
    rng = np.random.default_rng(seed)
    lower = tensor(rng.uniform(0.5, 1.8, (3, 2)))
    upper, y = lower + tensor(rng.uniform(0.05, 0.6, (3, 2))), exponential_data(3, seed=seed)
    objective = vector_problem(exponential, [[1.0, 1.0]], 6, data={"y": y})
    objective.set_bounds("x", lower, upper)
    optimizer = th.LevenbergMarquardt(objective, max_iterations=100, abs_err_tolerance=0, rel_err_tolerance=1e-14)
    out, info = th.TheseusLayer(optimizer)({}, {"track_state_history": True})
    path = info.state_history["x"]
    assert ((path >= lower[..., None]) & (path <= upper[..., None]) | path.isinf()).all()
    for b in range(3):
        residual = lambda p: exponential(tensor(p)[None], y[b : b + 1])[0].numpy()  # noqa: B023, E731
        limits = (lower[b].numpy(), upper[b].numpy())
        expected = scipy.optimize.least_squares(
            residual, np.mean(limits, 0), "3-point", limits, ftol=1e-15, xtol=1e-15, gtol=1e-15
        )
        assert out["x"][b].tolist() == pytest.approx(expected.x, abs=1e-6) and info.status[b] is Status.CONVERGED


def smoothing(native=True, n=60):
    """A batch of noisy signals to smooth, as an array: a sparse problem."""
    signal = torch.sin(torch.arange(n, dtype=F64) / 4)[None, :, None] + 0.3 * torch.randn(2, n, 1, dtype=F64)
    x, objective = th.Array(th.Vector, torch.zeros(2, n, 1, dtype=F64), "x"), th.Objective(dtype=F64, native=native)
    objective.add(th.Difference(x, th.Array(th.Vector, signal, "signal"), th.ScaleCostWeight(1.0)))
    objective.add(th.Between(x[:-1], x[1:], th.Vector(1, dtype=F64), th.ScaleCostWeight(2.0)))
    return objective, x, signal


@pytest.mark.parametrize("mode", ["implicit", "unroll"])
@pytest.mark.parametrize("optimizer", [th.GaussNewton, th.LevenbergMarquardt])
def test_bounds_on_an_array_and_their_gradients(native, optimizer, mode):
    objective, x, signal = smoothing(native)
    layer = th.TheseusLayer(optimizer(objective, max_iterations=15, **TIGHT))

    def solve(signal, lower, upper):
        objective.set_bounds(x, lower, upper)
        return layer({"x": 0 * signal.detach(), "signal": signal}, {"backward_mode": mode})[0]["x"]

    inputs = [signal, tensor([-0.5]), tensor([[[0.4]], [[0.6]]])]
    matrix = np.vstack([np.eye(60), 2 * np.diff(np.eye(60), axis=0)])
    expected = scipy.optimize.lsq_linear(matrix, np.append(signal[0].numpy(), [0] * 59), (-0.5, 0.4), "bvls").x
    assert solve(*inputs)[0, :, 0].tolist() == pytest.approx(expected, abs=1e-8)
    assert "block_cholesky" in layer.optimizer.explain() and directional_check(solve, inputs, step=1e-4) < 1e-5


def test_bounds_by_name_and_bad_bounds():
    objective = vector_problem(lambda x: x - 3, [[0.0]], 1)
    objective.set_bounds("x", upper=th.Variable(tensor([[1.0]]), "top"))
    assert th.TheseusLayer(th.GaussNewton(objective))({"top": tensor([[2.0], [4.0]])})[0]["x"].flatten().tolist() == [
        2,
        3,
    ]
    with pytest.raises(ValueError, match="lower bound of 'x' is above"):
        objective.set_bounds("x", 2.0, 1.0)
    with pytest.raises(ValueError, match="Bounds apply to a Vector"):
        Graph().objective().set_bounds("poses", 0.0, 1.0)


@pytest.mark.parametrize(("native", "mode"), [(True, "implicit"), (True, "unroll"), (False, "implicit")])
@pytest.mark.parametrize("relation", ["==", "<="])
def test_projection_on_a_ball(native, relation, mode):
    """The nearest point is y·ρ/‖y‖, with multiplier (‖y‖/ρ − 1)/2; inside the ball, the inequality has slack."""
    y, radius = tensor([[2.0, 1.0], [0.3, -0.7]]).requires_grad_(), tensor([[1.0]]).requires_grad_()
    objective = vector_problem(lambda x, y: x - y, [[0.5, -0.1]], 2, native, {"y": y})
    constrain(objective, lambda x, r: x.square().sum(1, True) - r**2, 1, relation, "ball", [th.Variable(radius, "r")])
    layer = th.TheseusLayer(
        th.LevenbergMarquardt(objective, max_iterations=40, abs_err_tolerance=0, rel_err_tolerance=1e-14)
    )
    out, info = layer({}, {"backward_mode": mode})
    ratio = y.norm(dim=1, keepdim=True) / radius
    ratio = ratio if relation == "==" else ratio.clamp(min=1)
    torch.testing.assert_close((out["x"], info.multipliers["ball"]), (y / ratio, (ratio - 1) / 2), atol=1e-6, rtol=0)
    torch.testing.assert_close(info.last_err, objective.error_metric())
    found, expected = (
        torch.autograd.grad(x.sin().sum(), (y, radius), create_graph=True) for x in (out["x"], y / ratio)
    )
    torch.testing.assert_close(found, expected, atol=1e-9, rtol=0)
    second = [torch.autograd.grad(g[0].square().sum() + g[1].sum(), (y, radius)) for g in (found, expected)]
    torch.testing.assert_close(*second, atol=1e-9, rtol=0)


def test_constraints_on_an_array(native):
    objective, x, signal = smoothing(native)
    slope = th.Variable(tensor([[0.12]]), "slope")

    def rise(optim_vars, aux_vars):
        return optim_vars[1].tensor - optim_vars[0].tensor - aux_vars[0].tensor

    objective.add_constraint(th.AutoDiffCostFunction([x[:-1], x[1:]], rise, 1, aux_vars=[slope], name="rise"), "<=")
    objective.add_constraint(th.Between(x[0], x[59], th.Vector(1, dtype=F64), th.ScaleCostWeight(1.0)), "==")
    layer = th.TheseusLayer(th.LevenbergMarquardt(objective))

    def solve(signal, slope):
        out, solve.info = layer(
            {"x": 0 * signal.detach(), "signal": signal, "slope": slope}, {**IMPLICIT, "constraint_tolerance": 1e-10}
        )
        return out["x"]

    found = solve(signal, slope.tensor)
    assert found.diff(dim=1).max().item() == pytest.approx(0.12) and (found[:, 0] - found[:, 59]).abs().max() < 1e-9
    assert solve.info.multipliers["rise"].shape == (2, 59, 1) and "block_cholesky" in layer.optimizer.explain()
    assert directional_check(solve, [signal, tensor([[0.12]])], step=1e-4) < 1e-4


@pytest.mark.parametrize("mode", ["implicit", "unroll"])
def test_an_infeasible_element(native, mode):
    top = tensor([[-1.0], [4.0]]).requires_grad_()
    objective = vector_problem(lambda x: x - 3, [[1.0]], 1, native)
    constrain(objective, lambda x, top: x**2 - top, 1, "<=", "cap", [th.Variable(top)])
    with pytest.warns(RuntimeWarning, match="element 0, 'cap' is still violated by 1"):
        out, info = th.TheseusLayer(th.LevenbergMarquardt(objective))({}, {"backward_mode": mode})
    assert list(info.status) == [Status.INFEASIBLE, Status.CONVERGED] and out["x"][1].item() == pytest.approx(2)
    assert torch.autograd.grad(out["x"].sum(), top)[0].flatten().tolist() == pytest.approx([0, 0.25])


@pytest.mark.parametrize("solver", [None, th.CholeskyDenseSolver, th.BlockCholeskySolver])
def test_covariances_are_blocks_of_the_inverse(solver):
    objective = Graph(th.SE3, n=12).objective(loss=th.CauchyLoss)
    optimizer, poses = th.GaussNewton(objective, solver), objective.optim_vars["poses"]
    inverse = th.DenseLinearization(objective).AtA.inverse().view(2, 12, 6, 12, 6).transpose(2, 3)
    torch.testing.assert_close(optimizer.covariance(poses), inverse[:, range(12), range(12)])
    torch.testing.assert_close(optimizer.covariance(poses[[1, 9]], poses[[4, 4]]), inverse[:, [1, 9], [4, 4]])
    torch.testing.assert_close(optimizer.covariance(poses[3], poses), inverse[:, 3])


def test_covariances_are_differentiable_through_the_solution(native):
    graph = Graph(th.SE2, n=20, noise=0.05)
    objective = graph.objective(native, anchored=False)
    poses, layer = objective.optim_vars["poses"], th.TheseusLayer(th.GaussNewton(objective, max_iterations=10, **TIGHT))
    objective.fix(poses[0])

    def blocks(noise):
        layer({"poses": graph.start, "measured": graph.moved(graph.measured, noise)}, IMPLICIT)
        return torch.cat([layer.optimizer.covariance(poses), layer.optimizer.covariance(poses[5], poses[11])], dim=1)

    zero = 0 * graph.noise(len(graph.first), 1)
    assert not blocks(zero)[:, 0].any() and directional_check(blocks, [zero]) < 1e-6


def test_no_iterations_do_not_prove_constraints_infeasible():
    objective = vector_problem(lambda x: x, [[0.0]], 1)
    one = th.Vector(tensor=tensor([[1.0]]))
    objective.add_constraint(th.Difference(objective.optim_vars["x"], one, th.ScaleCostWeight(tensor(1.0))))
    assert th.LevenbergMarquardt(objective, max_iterations=0).optimize().status[0] is Status.MAX_ITERATIONS


def test_a_singular_element_leaves_the_others_their_covariances():
    weights = tensor([[2.0, 2.0], [2.0, 0.0]]).requires_grad_()
    optimizer = th.GaussNewton(vector_problem(lambda x, w: w * x, torch.ones(2, 2, dtype=F64), 2, data={"w": weights}))
    with pytest.warns(RuntimeWarning, match="NaN for 1 of 2 batch elements. Batch element 1"):
        covariance = optimizer.covariance("x")
    assert torch.equal(covariance[0], torch.eye(2, dtype=F64) / 4) and covariance[1].isnan().all()
    assert torch.autograd.grad(covariance[0].trace(), weights)[0].tolist() == [[-0.25, -0.25], [0, 0]]


def test_a_bound_that_makes_a_variance_zero_is_named_and_can_be_ignored():
    matrix = tensor([[2.0, 1.0], [0.0, 1.0]])
    objective = vector_problem(lambda x: (x + 1) @ matrix.T, [[1.0, 1.0]], 2)
    objective.set_bounds(objective.optim_vars["x"], lower=tensor([[-5.0, 0.0]]))
    (optimizer := th.LevenbergMarquardt(objective)).optimize()
    with pytest.warns(RuntimeWarning, match="held by its bound, so its variance is zero.*ignore_bounds=True"):
        torch.testing.assert_close(optimizer.covariance("x")[0], tensor([[0.25, 0], [0, 0]]))
    torch.testing.assert_close(optimizer.covariance("x", ignore_bounds=True)[0], (matrix.T @ matrix).inverse())


def test_no_covariance_without_an_anchor():
    with pytest.raises(RuntimeError, match="no covariance.*Fix one pose"):
        th.LevenbergMarquardt(Graph().objective(anchored=False)).covariance("poses")


def test_marginals_match_gtsam(data):
    gtsam = pytest.importorskip("gtsam")
    path = data("posegraph/intel.g2o")
    factors, values = gtsam.readG2o(str(path), False)
    factors.add(gtsam.PriorFactorPose2(0, values.atPose2(0), gtsam.noiseModel.Isotropic.Sigma(3, 1e-7)))
    settings = gtsam.GaussNewtonParams()
    settings.setRelativeErrorTol(1e-12), settings.setAbsoluteErrorTol(1e-12)
    marginals = gtsam.Marginals(factors, gtsam.GaussNewtonOptimizer(factors, values, settings).optimize())
    optimizer = th.GaussNewton(th.io.read(path).objective(), rel_err_tolerance=1e-12)
    optimizer.optimize()
    found = optimizer.covariance("poses")[0].numpy()
    for i in range(1, len(found), 37):
        expected = marginals.marginalCovariance(i)
        assert np.linalg.norm(found[i] - expected) < 1e-4 * np.linalg.norm(expected)


def test_bounded_solutions_are_twice_differentiable():
    objective = vector_problem(exponential, [[1.0, 1.0]], 6, data={"y": exponential_data(2)})
    layer = th.TheseusLayer(th.GaussNewton(objective, max_iterations=30, **TIGHT))

    def solve(upper):
        objective.set_bounds("x", upper=upper)
        return layer({"x": torch.ones(2, 2, dtype=F64)}, IMPLICIT)[0]["x"]

    upper = tensor([1.2, 9.0]).requires_grad_()
    assert gradcheck(solve, upper) and gradgradcheck(solve, upper)


def test_a_parameter_that_is_fixed_goes_on_learning():
    held, objective = torch.nn.Parameter(tensor([[1.0]])), th.Objective(dtype=F64)
    a, b = th.Vector(tensor=held, name="a"), th.Vector(1, name="b", dtype=F64)
    objective.add(th.Between(a, b, th.Vector(tensor=tensor([[1.0], [2.0]])), th.ScaleCostWeight(1.0)))
    objective.fix(a)
    layer = th.TheseusLayer(th.GaussNewton(objective))
    for value in (1.0, 2.0, 3.0):
        held.data.fill_(value)
        out = layer({}, IMPLICIT)[0]
        torch.testing.assert_close(out, {"a": tensor([[value]] * 2), "b": tensor([[value + 1], [value + 2]])})
        assert torch.autograd.grad(out["b"].sum(), held)[0].item() == pytest.approx(2)


def test_coordinates_that_cannot_be_held_are_refused():
    objective = Graph().objective()
    objective.fix(objective.optim_vars["poses"][1], [2])
    with pytest.raises(ValueError, match=r"Coordinates \[2\] of 'poses' cannot be fixed alone.*add_constraint"):
        th.GaussNewton(objective).optimize()


def test_a_start_on_an_active_bound_passes_it_the_gradient():
    lower, objective = tensor([0.0]).requires_grad_(), vector_problem(lambda x: x + 1, [[0.0]], 1)
    objective.set_bounds("x", lower)
    assert torch.autograd.grad(th.TheseusLayer(th.LevenbergMarquardt(objective))()[0]["x"], lower)[0].item() == 1


@pytest.mark.parametrize("optimizer", [th.GaussNewton, th.LevenbergMarquardt, th.Dogleg])
def test_boxes_around_correlated_linear_problems(optimizer):
    matrix, y = (
        torch.randn(40, 8, 5, dtype=F64) + 3 * torch.randn(40, 8, 1, dtype=F64),
        3 * torch.randn(40, 8, dtype=F64),
    )
    objective = vector_problem(
        lambda x, a, y: (a @ x[..., None])[..., 0] - y, [[0.0] * 5], 8, data={"a": matrix, "y": y}
    )
    objective.set_bounds("x", -0.5, 0.5)
    x = th.TheseusLayer(optimizer(objective, max_iterations=100))()[0]["x"]
    expected = [scipy.optimize.lsq_linear(a.numpy(), b.numpy(), (-0.5, 0.5), "bvls").x for a, b in zip(matrix, y)]
    torch.testing.assert_close(x, tensor(np.array(expected)), atol=1e-5, rtol=0)


@pytest.mark.parametrize(("dtype", "radius"), [(torch.float32, 0.01), (torch.float32, 100.0), (F64, 1e4)])
def test_constraints_in_any_units(dtype, radius):
    y = radius * (2 + torch.rand(30, 3, dtype=dtype))
    objective = vector_problem(lambda x, y: x - y, y.clone(), 3, data={"y": y})
    constrain(objective, lambda x: x.square().sum(1, True) - radius**2, 1, "==", "sphere")
    out, info = th.TheseusLayer(th.LevenbergMarquardt(objective))()
    assert all(info.status == Status.CONVERGED)
    torch.testing.assert_close(out["x"] / radius, y / y.norm(dim=1, keepdim=True), atol=5e-3, rtol=0)


@pytest.mark.parametrize("relation", ["<=", "=="])
@pytest.mark.parametrize("dtype", [torch.float32, F64])
def test_a_start_where_the_constraint_is_nearly_flat(relation, dtype):
    """The nearest point of the unit disc is g/|g|, with the multiplier (|g| − 1)/2."""
    start = torch.randn(12, 2, dtype=dtype) * torch.logspace(-6, -1, 12, dtype=dtype)[:, None]
    goal = torch.tensor([[2.0, 1.0]] * 12, dtype=dtype, requires_grad=True)
    objective = vector_problem(lambda x, goal: x - goal, start, 2, data={"goal": goal})
    constrain(objective, on_columns(lambda a, b: [a * a + b * b - 1]), 1, relation, "circle")
    values, info = th.TheseusLayer(th.LevenbergMarquardt(objective))({}, {"backward_mode": "implicit"})
    expected = goal / goal.norm(dim=1, keepdim=True)
    gradients = [torch.autograd.grad(found[:, 0].sum(), goal)[0] for found in (values["x"], expected)]
    assert all(info.status == th.NonlinearOptimizerStatus.CONVERGED)
    torch.testing.assert_close(values["x"], expected, rtol=0, atol=2e-3)
    torch.testing.assert_close(*gradients, rtol=1e-2, atol=0)
    assert info.multipliers["circle"].flatten().tolist() == pytest.approx([(5**0.5 - 1) / 2] * 12, rel=1e-3)


def test_a_named_bound_on_an_array_is_not_read_along_the_wrong_axis_in_silence():
    limits = tensor([[1.0], [2.0], [3.0]])

    def solved(length, limit):
        x, objective = th.Array(th.Vector, torch.zeros(3, length, 1, dtype=F64), name="x"), th.Objective(F64)
        objective.add(th.Difference(x, th.Vector(tensor=tensor([[9.0]])), th.ScaleCostWeight(1.0)))
        objective.set_bounds(x, upper=th.Variable(torch.ones_like(limit[:1]), "limit"))
        return th.TheseusLayer(th.LevenbergMarquardt(objective))({"limit": limit})[0]["x"]

    with pytest.warns(UserWarning, match=r"'limit' go to the elements of 'x'.*\(1, 3, 1\).*\(3, 1, 1\)"):
        solved(3, limits)
    with pytest.raises(ValueError, match=r"each batch element, give it the shape \(3, 1, 1\)"):
        solved(4, limits)
    assert torch.equal(solved(3, limits[:, None]), limits[:, None].expand(3, 3, 1))
