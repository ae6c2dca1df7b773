"""Residuals with far more round-off than that of storing the unknowns."""

import pytest
import torch

import solver as th
from tests.problems import vector_problem

F32, F64 = torch.float32, torch.float64
CONVERGED = th.NonlinearOptimizerStatus.CONVERGED


def trilateration(dtype, distance, noise):
    """200 receivers near the origin, and their ranges to six beacons. Also the solution, by Gauss-Newton on residuals
    that are rearranged to have no large terms."""
    generator = torch.Generator().manual_seed(0)
    directions, truth, errors = torch.randn(3, 200, 6, 3, dtype=F64, generator=generator)
    beacons = (distance * torch.nn.functional.normalize(directions, dim=2)).to(dtype)
    ranges = ((beacons - truth[:, :1]).norm(dim=2) + noise * errors[..., 0]).to(dtype)
    a, x = beacons.double(), truth[:, :1]
    for _ in range(5):
        lengths = (a - x).norm(dim=2)
        residuals = (x * (x - 2 * a)).sum(2) / (lengths + a.norm(dim=2)) + (a.norm(dim=2) - ranges)
        x = x - torch.linalg.lstsq((x - a) / lengths[..., None], residuals[..., None]).solution.mT

    def error(optim_vars, aux_vars):
        return (aux_vars[0].tensor - optim_vars[0].tensor[:, None]).norm(dim=2) - aux_vars[1].tensor

    start, objective = th.Vector(tensor=(truth[:, 0] + 0.3).to(dtype), name="x"), th.Objective(dtype)
    objective.add(th.AutoDiffCostFunction([start], error, 6, aux_vars=[th.Variable(beacons), th.Variable(ranges)]))
    return objective, x[:, 0]


@pytest.mark.parametrize("noise", [0, 1e-4, 1e-2])
@pytest.mark.parametrize(("dtype", "distance"), [(F32, 100), (F64, 100), (F64, 2e7)])
def test_ranges_to_distant_beacons(dtype, distance, noise):
    objective, expected = trilateration(dtype, distance, noise)
    found, info = th.TheseusLayer(th.LevenbergMarquardt(objective, max_iterations=1000))()
    assert (info.status == CONVERGED).mean() > 0.95
    assert th.NonlinearOptimizerStatus.MAX_ITERATIONS not in info.status
    # A step changes the cost by more than its round-off only above the geometric mean of the two errors.
    rounding = torch.finfo(dtype).eps * distance
    assert (found["x"] - expected).abs().max() < 20 * (rounding + (rounding * noise) ** 0.5) + 1e-3 * noise


def test_a_rise_by_round_off_does_not_delay_convergence():
    info = th.LevenbergMarquardt(trilateration(F64, 1e4, 1e-4)[0], max_iterations=8, rel_err_tolerance=1e-12).optimize()
    assert (info.status == CONVERGED).mean() > 0.95


def test_a_model_in_float32_within_a_float64_problem():
    t, rates = torch.linspace(0, 3, 20), torch.linspace(0.5, 2, 50, dtype=F64)[:, None]
    fit = th.least_squares(
        lambda k, y: (-k.float() * t).exp().double() - y, torch.ones_like(rates), args=((-rates * t).exp(),)
    )
    assert fit.success.float().mean() > 0.95
    torch.testing.assert_close(fit.x, rates, rtol=1e-6, atol=0)


@pytest.mark.parametrize("dtype", [F32, F64])
def test_a_kink_is_not_taken_for_round_off(dtype):
    """The minimum is at the kink, where neither side's model can show it."""
    x, objective = th.Vector(tensor=1000 + torch.linspace(1, 3, 20, dtype=dtype)[:, None]), th.Objective(dtype)
    objective.add(th.AutoDiffCostFunction([x], lambda v, _: (v[0].tensor - 1000 - 1e-5).abs() + 1, 1))
    assert CONVERGED not in th.LevenbergMarquardt(objective, max_iterations=500).optimize().status


def test_a_solution_of_zero_beside_one_that_is_exact():
    """Each step leaves the round-off of the last, and would do so for twenty steps until that underflows."""
    generator = torch.Generator().manual_seed(0)
    matrices, starts = torch.randn(50, 8, 4, dtype=F64, generator=generator).split([7, 1], dim=1)
    x, objective = th.Vector(tensor=starts[:, 0]), th.Objective(F64)
    objective.add(
        th.Difference(pose := th.SE2(torch.tensor([[1, 2, 0]], dtype=F64)), pose.copy(), th.ScaleCostWeight(1.0))
    )
    objective.add(
        th.AutoDiffCostFunction(
            [x], lambda v, a: (a[0].tensor * v[0].tensor[:, None]).sum(2), 7, aux_vars=[th.Variable(matrices)]
        )
    )
    assert (th.LevenbergMarquardt(objective, max_iterations=10).optimize().status == CONVERGED).all()
    assert x.tensor.abs().max() < 1e-30


@pytest.mark.parametrize("dtype", [F32, F64])
def test_a_masked_residual_with_a_wrong_jacobian_is_not_taken_for_round_off(dtype):
    class Wrong(th.Difference):
        def error(self):
            return super().error() * torch.tensor([1, 0])

        def jacobians(self):
            return [torch.tensor([[[-1, 0], [1, 1]]], dtype=dtype)], self.error()

    x, objective = th.Vector(tensor=torch.ones(1, 2, dtype=dtype)), th.Objective(dtype)
    objective.add(Wrong(x, th.Vector(2, dtype=dtype), th.ScaleCostWeight(1.0)))
    objective.fix(x, [1])
    assert th.LevenbergMarquardt(objective, max_iterations=200).optimize().status[0] is not CONVERGED


def test_a_float32_prior_that_is_met_exactly_hides_nothing():
    t, x, objective = torch.linspace(0, 2, 20), th.Vector(tensor=torch.tensor([[1.7e9]])), th.Objective()
    rates = th.Vector(tensor=torch.linspace(0.5, 5, 50)[:, None])
    objective.add(th.Difference(x, x.copy(), th.ScaleCostWeight(1e6)))
    objective.add(th.AutoDiffCostFunction([rates], lambda v, _: (-v[0].tensor * t).exp() - (-2 * t).exp(), 20))
    th.LevenbergMarquardt(objective, max_iterations=100).optimize()
    torch.testing.assert_close(rates.tensor, torch.full((50, 1), 2.0))


@pytest.mark.parametrize("optimizer", [th.LevenbergMarquardt, th.GaussNewton])
def test_a_solve_that_wanders_in_its_round_off_until_the_limit_has_converged(optimizer):
    assert (optimizer(trilateration(F64, 100, 0)[0]).optimize().status == CONVERGED).mean() > 0.95


@pytest.mark.parametrize("dtype", [F32, F64])
def test_an_ellipse_from_a_circle(dtype):
    """There the angle's column of J is round-off. The centre moves with the points, so its gradients sum to one."""
    torch.manual_seed(0)
    angles, turns = 6.28 * torch.rand(20, 30, dtype=dtype), th.SO2(6.28 * torch.rand(20, 1, dtype=dtype))
    points = turns.rotate(torch.stack([3 * angles.cos(), 2 * angles.sin()], dim=2))
    points = (points + 1e-3 * torch.randn_like(points)).requires_grad_()

    def error(optim_vars, aux_vars):
        centre, axes, angle = optim_vars[0].tensor[:, None].split(2, dim=2)
        x, y = (aux_vars[0].tensor - centre).split(1, dim=2)
        turned = torch.cat([angle.cos() * x + angle.sin() * y, angle.cos() * y - angle.sin() * x], dim=2)
        return (turned / axes).norm(dim=2) - 1

    start, objective = th.Vector(tensor=torch.tensor([[0.1, 0.1, 2.5, 2.5, 0.3]], dtype=dtype)), th.Objective(dtype)
    objective.add(th.AutoDiffCostFunction([start], error, 30, aux_vars=[th.Variable(points)]))
    (found,) = th.TheseusLayer(th.LevenbergMarquardt(objective, max_iterations=100))()[0].values()
    assert (found[:, 2:4].sort().values - torch.tensor([2, 3])).abs().max() < 0.01
    assert (torch.autograd.grad(found[:, 0].sum(), points)[0].sum(1) - torch.tensor([1, 0])).abs().max() < 0.01


def test_the_cells_of_a_table_are_not_taken_for_round_off():
    """The residual raises outside the table, whose edge is five cells from the samples."""
    torch.manual_seed(0)
    table, t = (torch.arange(100, dtype=F64) / 6).sin(), torch.linspace(5, 92, 25, dtype=F64)

    def nearest(s):
        cells = torch.tensor(s.detach().floor().long().tolist())
        return table[cells] + torch.gradient(table)[0][cells] * (s - s.detach())

    y, objective = th.Variable(nearest(t + 1) + 0.2 * torch.randn(8, 25, dtype=F64)), th.Objective(F64)
    shift = th.Vector(1, dtype=F64)
    objective.add(
        th.AutoDiffCostFunction([shift], lambda v, a: nearest(t + v[0].tensor) - a[0].tensor, 25, aux_vars=[y])
    )
    assert CONVERGED not in th.LevenbergMarquardt(objective).optimize().status


def test_a_solve_that_ends_on_a_kink_does_not_read_far_from_it():
    """A snippet is located in a signal by linear interpolation. It ends four samples before the signal does."""
    torch.manual_seed(0)
    signal, k = (torch.arange(1000, dtype=F64) / 3).sin() + 0.1 * torch.randn(1000, dtype=F64), torch.arange(30)

    def read(s):
        i = s.detach().floor().long()
        return signal[i] + (signal[i + 1] - signal[i]) * (s - i)

    y = read(966.0 + k.double()) + 0.2 * torch.randn(128, 30, dtype=F64)
    objective = vector_problem(lambda x, y: read(x + k) - y, [[966.5]], 30, False, {"y": y})
    (found,) = th.TheseusLayer(th.LevenbergMarquardt(objective, max_iterations=100))()[0].values()
    assert (found - 966).abs().max() < 1


@pytest.mark.parametrize("optimizer", [th.Dogleg, th.LevenbergMarquardt])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_an_exact_fit_whose_terms_cancel(optimizer, dtype):
    """Differences of ranges round like the ranges themselves, which their Jacobian does not show."""
    torch.manual_seed(0)
    truth, stations = 30 * torch.randn(1000, 3, dtype=dtype), 50 * torch.randn(1000, 7, 3, dtype=dtype)

    def delays(x, stations):
        return (stations - x[:, None]).norm(dim=2).diff(dim=1)

    def error(optim_vars, aux_vars):
        return delays(optim_vars[0].tensor, aux_vars[0].tensor) - aux_vars[1].tensor

    x, objective = th.Vector(tensor=truth + torch.randn_like(truth)), th.Objective(dtype)
    data = [th.Variable(stations), th.Variable(delays(truth, stations))]
    objective.add(th.AutoDiffCostFunction([x], error, 6, aux_vars=data))
    info = optimizer(objective, max_iterations=100).optimize()
    assert (info.converged_iter > 0).all()
    assert (x.tensor - truth).abs().max() < 1e4 * torch.finfo(dtype).eps


def test_the_shoulder_of_a_robust_loss_is_no_round_off():
    """Beside one sample, two that lie further on leave a slope too slight for the float32 cost to judge a step."""
    grid = torch.linspace(-1, 8, 9001, dtype=torch.float64)
    apart = torch.linspace(4.4, 4.6, 200, dtype=torch.float64)
    samples = torch.stack([0 * apart, apart, apart], 1)
    costs = (grid[:, None] - samples[:, None]).square().log1p().sum(2)
    lowest = costs.argmin(1, keepdim=True)
    falls = ((costs.diff() < 0) | (torch.arange(9000) >= lowest)).all(1)
    assert falls.sum() > 100

    readings = 300 + samples[falls].float()
    fit = th.curve_fit(lambda t, x: x + 0 * t, [0, 1, 2], readings, [300], loss="cauchy", max_iterations=500)
    assert (fit.x - 300 - grid[lowest[falls]]).abs().max() < 0.05


@pytest.mark.parametrize("weight", [1e6, 1e8, 1e10])
def test_a_stiff_residuals_curvature_does_not_pass_a_maximum_for_a_minimum(weight):
    """On the unit circle, the only point that is locally nearest to (2, 0) is (1, 0), at a cost of a half."""

    def error(x):
        return torch.cat([weight * (x.square().sum(1, keepdim=True) - 1), x[:, :1] - 2, x[:, 1:]], dim=1)

    torch.manual_seed(0)
    objective = vector_problem(error, 3 * torch.randn(1000, 2).double(), 3)
    info = th.LevenbergMarquardt(objective, max_iterations=150).optimize()
    confirmed = torch.from_numpy(info.reason == "the exact Hessian shows a minimum")
    assert not (confirmed & (info.last_err > 0.5 + 1e-6)).any()
