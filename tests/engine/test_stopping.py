"""CONVERGED is said only when it is true, in any units."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import solver as th
from tests.engine.standard_problems import PROBLEMS
from tests.problems import F64, Graph, exponential, exponential_data, tensor, vector_problem

Status = th.NonlinearOptimizerStatus
OPTIMIZERS = [th.GaussNewton, th.LevenbergMarquardt, th.Dogleg]
SCALES = tensor([1, 1e-12, 1e-7, 1e-3, 1e6, 1e12])[:, None]


def solve(objective, optimizer=th.LevenbergMarquardt, **options):
    values, info = th.TheseusLayer(optimizer(objective, **options))()
    return values["x"], info


def in_other_units(residual, start, scales, seed=0):
    """The first element is the problem itself. Units are powers of two, so that each start is the same point."""
    generator = torch.Generator().manual_seed(seed)
    units = 2.0 ** torch.randint(-20, 21, (len(scales), start.shape[1]), generator=generator).to(start)
    units[0] = 1
    data, dim = {"scale": scales.to(start), "units": units}, residual(start).shape[1]
    return vector_problem(lambda x, scale, units: scale * residual(x * units), start / units, dim, data=data), units


@pytest.mark.parametrize("name", PROBLEMS)
def test_standard_problems_reach_their_published_minima_in_any_units(name):
    residual, start, minima = PROBLEMS[name]
    objective, units = in_other_units(residual, tensor([start]), SCALES)
    x, info = solve(objective, max_iterations=300)
    found, initial = (residual(x).square().sum(1) for x in (x * units, tensor([start])))
    assert all(info.status == Status.CONVERGED)
    assert any(((found - least).abs() <= 1e-5 * least + 1e-24 * initial).all() for least in minima)


@pytest.mark.parametrize("optimizer", OPTIMIZERS[:2])
@pytest.mark.parametrize(("dtype", "tolerance"), [(F64, 1e-7), (torch.float32, 1e-3)])
@given(seed=st.integers(0, 999), exponent=st.floats(-12, 12))
def test_units_change_neither_solution_nor_status(optimizer, dtype, tolerance, seed, exponent):
    y, scales = exponential_data(1, seed=seed).to(dtype), tensor([[1.0], [10 ** (exponent * dtype.itemsize / 8)]])
    objective, units = in_other_units(lambda x: exponential(x, y), torch.ones(1, 2, dtype=dtype), scales, seed)
    x, info = solve(objective, optimizer, max_iterations=50)
    assert all(info.status == Status.CONVERGED)
    torch.testing.assert_close(x[1] * units[1], x[0], rtol=tolerance, atol=0)


@pytest.mark.parametrize("name", ["rosenbrock", "freudenstein_roth", "wood", "gulf", "chebyquad"])
def test_the_result_is_never_worse_than_the_start(name):
    residual, start, _ = PROBLEMS[name]
    starts = tensor([start]) * (1 + 0.3 * torch.randn(64, len(start), dtype=F64))
    objective, before = vector_problem(residual, starts, residual(starts).shape[1]), residual(starts).square().sum(1)
    for iterations in range(1, 12):
        objective.update({"x": starts})
        x, info = solve(objective, max_iterations=iterations)
        torch.testing.assert_close(objective.error_metric(), info.last_err, rtol=1e-9, atol=1e-25)
        # Torch rounds the residuals otherwise than a program does. That moves their norm by an absolute amount.
        torch.testing.assert_close(residual(x).norm(dim=1), (2 * info.last_err).sqrt(), rtol=5e-10, atol=1e-13)
        assert (2 * info.last_err <= before * (1 + 1e-14)).all()


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(("dtype", "origin"), [(F64, 1e5), (F64, 1.7e9), (torch.float32, 2e3), (torch.float32, 1e5)])
@pytest.mark.parametrize("lines", [1, 40], ids=["dense", "sparse"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_line_far_from_its_origin_is_fitted_or_not_called_converged(optimizer, dtype, origin, lines):
    t = torch.arange(20, dtype=dtype)
    y, objective = 3 + 0.5 * t + 0.01 * torch.sin(7 * t), th.Objective(dtype=dtype)

    def error(optim_vars, aux_vars):
        return optim_vars[0].tensor[:, :1] + optim_vars[0].tensor[:, 1:] * (origin + t) - y

    objective.add(th.AutoDiffCostFunction([th.Array(th.Vector, torch.zeros(1, lines, 2, dtype=dtype), "x")], error, 20))
    try:
        x, info = solve(objective, optimizer, max_iterations=60)
    except RuntimeError as error:  # Every element has failed.
        assert "rank-deficient" in str(error) and lines > 1
        return
    within_reach = lines == 1 and optimizer is not th.Dogleg  # Its largest radius is less than some intercepts.
    if within_reach or info.status[0] is Status.CONVERGED:
        assert (x[..., 1] - 0.5).abs().max() < 0.01


@pytest.mark.parametrize("optimizer", OPTIMIZERS[1:])
@pytest.mark.parametrize(
    ("dtype", "weight", "target"), [(torch.float32, 1e4, 100), (torch.float32, 1e6, 100), (F64, 1e7, 2e9)]
)
def test_a_stiff_prior_hides_no_other_residual(optimizer, dtype, weight, target):
    def residual(x):
        return torch.cat([weight * (x[:, :1] - target), x[:, 1:].atan()], 1)

    x, info = solve(vector_problem(residual, tensor([[target, 3]]).to(dtype), 2), optimizer, max_iterations=60)
    assert x[0, 1].abs() < 1e-6 and info.status[0] is Status.CONVERGED


@pytest.mark.parametrize("gauge", [False, True])
@pytest.mark.parametrize(("dtype", "stiffest"), [(torch.float32, 7), (F64, 15)])
def test_a_stiff_tie_is_solved_or_stalls(native, gauge, dtype, stiffest):
    """Two unknowns are tied, and a soft cost pulls one from 5 to 1. Two more may have a gauge."""

    def residual(x, weight):
        free = 0.3 * (x[:, 2:3] - x[:, 3:]) - x.new_tensor([0.1, 0.7]) if gauge else x[:, 2:]
        return torch.cat([weight * (x[:, :1] - x[:, 1:2]), x[:, :1] - 1, free], 1)

    weights = torch.logspace(1, stiffest, stiffest, dtype=dtype)[:, None]
    x, info = solve(vector_problem(residual, torch.full((stiffest, 4), 5, dtype=dtype), 4, native, {"w": weights}))
    solved = ((x[:, :2] - 1).abs() < 1e-4).all(1)
    assert solved[: 2 * stiffest // 3].all()
    assert list(info.status) == [Status.CONVERGED if right else Status.STALLED for right in solved]


@pytest.mark.parametrize("start", [1e5, 1e6, 1e7])
def test_a_solution_far_smaller_than_its_start_has_not_vanished(start):
    """The minimum is the real root of 2x³ + 3x − 3."""
    objective = vector_problem(lambda x: torch.cat([x**2 + 1, x - 3], 1), torch.tensor([[start]]), 2)
    x, info = solve(objective, max_iterations=60)
    assert (2 * x**3 + 3 * x - 3).abs() < 1e-2 and info.status[0] is Status.CONVERGED


@pytest.mark.parametrize("optimizer", OPTIMIZERS[:2])
@pytest.mark.parametrize("dtype", [F64, torch.float32])
@pytest.mark.parametrize(("first", "batch"), [(-1, 500), (0, 500), (-1, 1500)])
def test_an_exact_fit_with_coefficients_of_zero_converges(optimizer, dtype, first, batch):
    """Floats never run out near zero, but such a coefficient is resolved no better than the others' residuals."""
    torch.manual_seed(0)
    powers = torch.linspace(first, 2, 12, dtype=dtype)[:, None] ** torch.arange(3)
    truth = (torch.randint(-5, 6, (batch, 3)) * (torch.rand(batch, 3) < 0.6)).to(dtype)
    start, y = torch.randn_like(truth), truth @ powers.T
    objective = vector_problem(lambda x, y: (x[:, None] * powers).sum(2) - y, start, 12, data={"y": y})
    assert {status.name for status in optimizer(objective).optimize().status} == {"CONVERGED"}
    assert (objective.optim_vars["x"].tensor - truth).abs().max() < 100 * torch.finfo(dtype).eps


def test_a_kink_at_the_minimum_stalls():
    """|x − 1| + 1 has no point at which its model offers nothing."""
    x, info = solve(vector_problem(lambda x: (x - 1).abs() + 1, [[3.3]], 1), max_iterations=500)
    assert x.item() == pytest.approx(1, abs=1e-9) and info.iterations.item() < 500
    assert info.status[0] is Status.STALLED or x.item() == 1


def test_an_idle_unknown_does_not_hide_a_minimum_of_second_order():
    x, info = solve(vector_problem(lambda x: x[:, :1] ** 2 + 1, [[2.0, 7.0]], 1), max_iterations=200)
    assert x[0, 0].abs() < 1e-4 and x[0, 1] == 7 and info.status[0] is Status.CONVERGED


def test_a_minimum_that_only_the_exact_hessian_shows():
    """JᵀJ vanishes at the minimum of x² + 1, so the Gauss-Newton model offers the whole cost near it."""
    x, info = solve(vector_problem(lambda x: (x - 1) ** 2 + 1, [[3.3]], 1), max_iterations=500)
    assert x.item() == pytest.approx(1, abs=1e-6) and info.status[0] is Status.CONVERGED


def test_a_point_without_a_finite_jacobian_is_a_rejected_step(native):
    """The first step ends on the bound, where the root's slope is infinite."""
    objective = vector_problem(lambda x: x.sqrt() - 0.1, [[4.0]], 1, native)
    objective.set_bounds(objective.optim_vars["x"], lower=0.0)
    x, info = solve(objective, max_iterations=60)
    assert x.item() == pytest.approx(0.01) and info.status[0] is Status.CONVERGED


def test_float32_sums_over_a_million_costs():
    y, objective = 5 + torch.randn(1, 10**6, 1), th.Objective()
    objective.add(th.Difference(th.Vector(1, name="x"), th.Array(th.Vector, y), th.ScaleCostWeight(0.3)))
    x, info = solve(objective, th.GaussNewton, max_iterations=1)
    assert x.item() == pytest.approx(y.double().mean().item(), rel=5e-7)
    assert info.last_err.item() == pytest.approx(0.045 * (y.double() - x.item()).square().sum().item(), rel=5e-7)


def test_the_unrolled_dogleg_gradient_with_large_weights_in_float32():
    basis = torch.linspace(0, 10, 10)[:, None] ** torch.tensor([2, 0])
    y, w = 10 * torch.randn(16, 10), (1e3 * (1 + torch.rand(1, 10))).requires_grad_()
    objective = vector_problem(lambda x, y, w: w * (x @ basis.T - y), torch.ones(16, 2), 10, data={"y": y, "w": w})
    exact = torch.linalg.lstsq(w.double().T * basis, (w.double() * y).T).solution
    found, expected = (torch.autograd.grad(x.square().sum(), w)[0] for x in (solve(objective, th.Dogleg)[0], exact))
    assert (found - expected).norm() < 0.02 * expected.norm()


@given(st.integers(0, 999), st.floats(-12, 12))
def test_the_weights_of_a_graph_change_neither_solution_nor_status(seed, exponent):
    graph, results = Graph(th.SE2, n=20, seed=seed), []
    for weight in 1.0, 10**exponent:
        x, objective = th.Array(th.SE2, graph.start, "x"), th.Objective(dtype=F64)
        measured = th.Array(th.SE2, graph.measured)
        objective.add(th.Between(x[graph.first], x[graph.second], measured, th.ScaleCostWeight(tensor(weight))))
        objective.fix(x[0])
        results.append(solve(objective, max_iterations=50))
        assert all(results[-1][1].status == Status.CONVERGED)
    torch.testing.assert_close(results[0][0], results[1][0], atol=1e-6, rtol=0)


@pytest.mark.parametrize(("dtype", "weight"), [(F64, 1e3), (F64, 1e6), (torch.float32, 10)])
def test_a_gauge_beside_a_stiff_edge_changes_neither_cost_nor_status(dtype, weight):
    """Rings of eight poses. What the stiff edge leaves of a gauge's pivot is far above the others' round-off."""
    torch.manual_seed(0)
    i, j, found = torch.arange(8), torch.arange(1, 9) % 8, []
    truth = th.lie.se3.exp(torch.randn(50, 8, 6, dtype=dtype))
    noisy = lambda x: th.lie.se3.compose(x, th.lie.se3.exp(0.05 * torch.randn(50, 8, 6, dtype=dtype)))  # noqa: E731
    start, measured = noisy(truth), noisy(th.lie.se3.between(truth[:, i], truth[:, j]))
    weights = th.Array(th.Variable, torch.where(i == 2, weight, 1).to(dtype).view(1, 8, 1))
    for anchored in True, False:
        x, objective = th.Array(th.SE3, start), th.Objective(dtype)
        objective.add(th.Between(x[i], x[j], th.Array(th.SE3, measured), th.ScaleCostWeight(weights)))
        if anchored:
            objective.fix(x[0])
        found.append(th.LevenbergMarquardt(objective, max_iterations=100).optimize())
        assert all(found[-1].status == Status.CONVERGED)
    torch.testing.assert_close(found[1].last_err, found[0].last_err, rtol=torch.finfo(dtype).eps ** 0.4, atol=0)


def test_a_float32_bundle_without_an_anchor_converges(data):
    scene = th.io.read(data("bundler/Balbianello.out"))
    narrow, wide = (
        th.LevenbergMarquardt(scene.objective(loss="huber", dtype=dtype), max_iterations=200).optimize()
        for dtype in (torch.float32, F64)
    )
    assert narrow.status[0] is Status.CONVERGED and narrow.last_err.item() == pytest.approx(wide.last_err.item(), 1e-4)


@pytest.mark.parametrize("group", [th.SE2, th.SE3, th.Sim3])
@pytest.mark.parametrize("unit", [1e-9, 1e-6, 1e6, 1e9])
def test_the_unit_of_length_does_not_change_a_float32_pose(native, group, unit):
    """A pose stores lengths beside cosines, and the size of neither says how finely the other is stored."""
    torch.manual_seed(0)
    lie, found = group._lie, []
    points, truth = torch.randn(20, 30, lie.DIM), lie.exp(0.3 * torch.randn(20, 1, lie.DOF))
    seen = lie.act(truth, points) + 30 + 0.01 * torch.randn_like(points)

    def error(optim_vars, aux_vars):
        return (optim_vars[0].transform_from(aux_vars[0].tensor) - aux_vars[1].tensor).flatten(1)

    for scale in 1, unit:
        x, objective = group(tensor=lie.identity(20), name="x"), th.Objective(native=native)
        data, weight = [th.Variable(scale * points), th.Variable(scale * seen)], th.ScaleCostWeight(1 / scale)
        objective.add(th.AutoDiffCostFunction([x], error, 30 * lie.DIM, weight, data))
        found.append(solve(objective, max_iterations=100)[1])
        assert all(found[-1].status == Status.CONVERGED)
    assert (found[0].last_err < 30 * lie.DIM * 0.01**2).all()  # Twice what the noise leaves.
    torch.testing.assert_close(found[1].last_err, found[0].last_err, rtol=1e-2, atol=0)
