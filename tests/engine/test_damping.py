"""The default damping rule, on problems that want opposite things of it."""

import numpy as np
import pytest
import torch

import solver as th
from benchmarks.jobs import bundles
from tests.problems import F64, NIST, nist_problem, tensor, vector_problem

CONVERGED = th.NonlinearOptimizerStatus.CONVERGED


@pytest.mark.parametrize("name", ["input_INTEL", "MIT", "CSAIL", "intel", "manhattanOlson3500", "smallGrid3D"])
def test_soft_graphs_take_about_as_many_iterations_as_gauss_newton(data, name):
    graph = th.io.read(data(f"posegraph/{name}.g2o"))
    bold, damped = (
        m(graph.objective(), max_iterations=200).optimize() for m in (th.GaussNewton, th.LevenbergMarquardt)
    )
    assert bold.status[0] is damped.status[0] is CONVERGED
    assert damped.iterations <= 2 * bold.iterations + 5 and damped.last_err <= bold.last_err * (1 + 1e-6)


def test_nist_from_any_starting_damping(data):
    dampings, digits = torch.logspace(-6, -2, 9, dtype=F64), []
    for name in NIST:
        objective, certified, _ = nist_problem(data(f"nist/{name}.dat"))
        optimizer = th.LevenbergMarquardt(objective, abs_err_tolerance=0, rel_err_tolerance=1e-15, max_iterations=2000)
        starts = {"x": objective.optim_vars["x"].tensor.repeat(len(dampings), 1)}
        x = th.TheseusLayer(optimizer)(starts, {"damping": dampings.repeat_interleave(2)})[0]["x"]
        digits.append(-(x / certified - 1).abs().amax(1).log10().clamp(min=-11).view(-1, 2))
    by_damping = torch.cat(digits, 1)
    assert by_damping.min() >= 4 and by_damping.mean(1).min() >= 9.5


def test_steps_that_overshoot_to_the_mirror_point_raise_the_damping():
    """The squares sum to a smoothed L1 distance, which is least at the median."""
    points = tensor([[0.1, 0.5, -0.3, 0.2, 0.9]])
    objective = vector_problem(lambda x: (x - points) / ((x - points) ** 2 + 1e-4) ** 0.25, [[100.0]], 5)
    info = th.LevenbergMarquardt(objective, max_iterations=60).optimize()
    assert info.status[0] is CONVERGED and objective.optim_vars["x"].tensor.item() == pytest.approx(0.2, abs=0.01)


def test_an_excursion_that_bounds_lead_back_to_its_start_ends():
    t, truth = torch.linspace(0, 2, 6, dtype=F64), 1 + 0.3 * torch.randn(1000, 3, dtype=F64)

    def decay(p, y):
        return p[:, :1] * (-p[:, 1:2] * t).exp() + p[:, 2:] - y

    data = {"y": decay(truth, 0.02 * torch.randn(1000, 6, dtype=F64))}
    objective = vector_problem(decay, 1 + 0.2 * torch.randn(1000, 3, dtype=F64), 6, data=data)
    objective.set_bounds(objective.optim_vars["x"], 0.8 + 0.1 * torch.randn(1000, 3, dtype=F64), 1.3)
    assert all(th.LevenbergMarquardt(objective, max_iterations=300).optimize().status == CONVERGED)


def test_costs_with_kinks_end_lower_than_under_fixed_damping():
    """Trajectories among boxes. The obstacle cost is a hinge on an interpolated distance field."""
    rng, maps, knots = np.random.default_rng(0), 32, 40
    occupied = torch.zeros(maps, 80, 80)
    for grid in occupied:
        for (row, column), (height, width) in zip(rng.integers(12, 56, (4, 2)), rng.integers(5, 15, (4, 2))):
            grid[row : row + height, column : column + width] = 1
    field = th.eb.SignedDistanceField2D(torch.zeros(1, 2, dtype=F64), cell_size=0.1, occupancy_map=occupied)
    line = torch.linspace(0.5, 7.4, knots, dtype=F64)[:, None].repeat(maps, 1, 2)
    x, v, objective = th.Array(th.Point2, line, "x"), th.Array(th.Vector, 0 * line + 1, "v"), th.Objective(dtype=F64)
    smoothness = th.eb.GPCostWeight(torch.eye(2, dtype=F64), 0.2)
    objective.add(th.eb.GPMotionModel(x[:-1], v[:-1], x[1:], v[1:], 0.2, smoothness))
    objective.add(th.eb.Collision2D(x, field.origin, field.sdf_data, field.cell_size, 0.6, th.ScaleCostWeight(20.0)))
    objective.fix(x[[0, -1]])
    layer, start = th.TheseusLayer(th.LevenbergMarquardt(objective, max_iterations=50)), {"x": line, "v": v.tensor}
    fixed = layer(start, {"damping": 0.1, "adaptive_damping": False, "track_best_solution": True})[1].best_err
    for options in ({}, {"damping": 0.1}):
        ratios = layer(start, options)[1].last_err / fixed
        assert ratios.log().mean() < 0 and ratios.median() <= 1.05 and (ratios > 2).sum() <= maps // 5


@torch.no_grad()
def test_a_free_gauge_does_not_end_an_excursion():
    """A long street bends easily, so its undamped steps go uphill first. They are singular, since nothing is held."""
    scene = bundles.scene("street", 1500, 15_000)
    info = th.LevenbergMarquardt(scene.objective(), max_iterations=15).optimize()
    assert info.status[0].name == "CONVERGED"
    unknowns = scene.cameras.size + scene.points.size
    assert info.last_err.item() == pytest.approx((scene.pixels.size - unknowns) / 2, rel=0.02)  # The mean of ½χ².


@pytest.mark.parametrize("baseline", [10, 100, 1000])
def test_a_large_error_in_a_baseline_is_not_shared_out_among_the_other_parameters(baseline):
    torch.manual_seed(0)
    t, truth = torch.linspace(0.05, 4, 40, dtype=F64), tensor([[baseline, 2, 1]])
    decay = lambda p: p[:, :1] + p[:, 1:2] * (-p[:, 2:] * t).exp()  # noqa: E731
    starts, y = truth * (0.2 * torch.randn(200, 3, dtype=F64)).exp(), decay(truth)
    bold, damped = (
        optimizer(vector_problem(lambda p: decay(p) - y, starts, 40)).optimize()
        for optimizer in (th.GaussNewton, th.LevenbergMarquardt)
    )
    assert (damped.last_err < 1e-15).all() and (damped.iterations <= 2 * bold.iterations + 5).all()


@pytest.mark.parametrize("iterations", range(3, 8))
def test_a_short_solve_keeps_its_progress(iterations):
    """Its first step doubles the amplitude, and so unsettles the diagonal."""
    t = torch.linspace(-1, 1, 30, dtype=F64)
    objective = vector_problem(lambda p: p[:, :1] * (p[:, 1:] * t).exp() - 2 * t.exp(), [[1.0, 0.5]], 30)
    values, _ = th.TheseusLayer(th.LevenbergMarquardt(objective, max_iterations=iterations))()
    torch.testing.assert_close(values["x"], tensor([[2.0, 1.0]]), atol=0.01, rtol=0)


@pytest.mark.parametrize("iterations", range(3, 10))
def test_a_short_solve_takes_back_a_step_to_a_plateau(iterations):
    t, truth = torch.linspace(0, 5, 40, dtype=F64), tensor([[3.0, 4.0, 2.0]])

    def logistic(p):
        return p[:, :1] / (1 + (p[:, 1:2] - p[:, 2:] * t).exp())

    objective = vector_problem(lambda p: logistic(p) - logistic(truth), [[2.0, 8.0, 2.0], [1.0, 6.0, 2.0]], 40)
    info = th.LevenbergMarquardt(objective, max_iterations=iterations).optimize()
    assert ((info.last_err < 1e-12).numpy() | (info.status != CONVERGED)).all()


def test_a_lightly_damped_step_does_not_return_to_a_bound_that_traps():
    """With a scale of zero, the decay has no effect left."""
    torch.manual_seed(0)
    x, truth = torch.linspace(0.5, 50, 30, dtype=F64), torch.tensor([0.2, 1, 8], dtype=F64)
    starts = truth * (2 * torch.rand(200, 3, dtype=F64) - 1).mul(1.5).exp()
    fit = th.curve_fit(
        lambda x, c, s, r: c + s * (-x / r).exp(), x, 0.2 + (-x / 8).exp(), starts, bounds=(0, torch.inf)
    )
    torch.testing.assert_close(fit.x, truth.expand(200, 3))


def test_the_unrolled_dogleg_has_a_gradient_under_a_large_float32_weight():
    target, x, objective = torch.tensor([[0.5]], requires_grad=True), th.Vector(1, name="x"), th.Objective()
    objective.add(th.Difference(x, th.Vector(tensor=target), th.ScaleCostWeight(1e11)))
    assert torch.autograd.grad(th.TheseusLayer(th.Dogleg(objective))()[0]["x"], target)[0].item() == pytest.approx(1)


def test_a_solution_on_a_bound_is_reached_within_the_default_limit():
    torch.manual_seed(0)
    t, starts = torch.linspace(0, 5, 40, dtype=F64), torch.tensor([2, 1, 0.3]) * torch.randn(100, 3, dtype=F64).exp()
    y = 2 * (-t).exp() - 0.1
    fit = th.curve_fit(
        lambda t, a, k, c: a * (-k * t).exp() + c, t, y, starts, bounds=(0, torch.inf), max_iterations=20
    )
    assert (fit.x[:, 2] == 0).all()


@pytest.mark.parametrize("dtype", [torch.float32, F64])
def test_a_step_to_a_pole_on_a_bound_freezes_no_parameter(dtype):
    """The data are exact. On the bound, the scale's column of J is 10¹² times what it is at the start."""
    torch.manual_seed(0)
    t, truth = torch.linspace(0.5, 10, 20, dtype=dtype), torch.tensor([2.0, 1.0], dtype=dtype)
    starts = truth * 10 ** (2 * torch.rand(100, 2, dtype=dtype) - 1)
    fit = th.curve_fit(lambda t, a, k: (a * t**-k).log(), t, (2 / t).log(), starts, bounds=(1e-12, torch.inf))
    torch.testing.assert_close(fit.x, truth.expand(100, 2), rtol=1e-4, atol=0)


def test_an_exponent_whose_effect_shrinks_with_its_amplitude_is_not_stranded():
    """The first steps take the amplitude down a thousandfold, and with it the exponent's column of J."""
    t, starts = torch.linspace(0.5, 10, 30), torch.tensor([[1.0, b, 2.0] for b in (5, 5.5, 6, 6.5, 7, 7.5)])
    fit = th.curve_fit(lambda t, a, b, c: a * t**b + c, t, t**1.5 + 2, starts, max_iterations=300)
    torch.testing.assert_close(fit.x, torch.tensor([1.0, 1.5, 2.0]).expand(6, 3), rtol=1e-3, atol=0)


@pytest.mark.parametrize("shape", [torch.relu, torch.square])
def test_an_optimum_on_a_bound_with_no_slope_is_reached(shape):
    """Non-negative least squares in disguise. With the identity for a matrix, the optimum clips the data."""
    y = torch.tensor([[1.5, -0.3, 0.4, -2.0], [-1.0, 2.0, -0.1, 0.7]], dtype=F64, requires_grad=True)
    fit = th.least_squares(lambda x, y: shape(x) - y, torch.ones(2, 4, dtype=F64), (y,), bounds=(0, torch.inf))
    assert fit.success.all()
    torch.testing.assert_close(shape(fit.x), y.clamp(min=0))
    torch.testing.assert_close(torch.autograd.grad(shape(fit.x).sum(), y)[0], (y > 0).double())
