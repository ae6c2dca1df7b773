"""Which bounds hold, where the gradient's sign does not tell. SciPy's exact method solves the centred problem."""

import numpy as np
import pytest
import torch
from scipy.optimize import lsq_linear, nnls

import solver as th
from tests.problems import F64, vector_problem

LOWER, UPPER = -0.5, 0.75


@pytest.mark.parametrize("optimizer", [th.GaussNewton, th.LevenbergMarquardt])
@pytest.mark.parametrize(("dtype", "origin", "slopes"), [(F64, 1e9, 1), (F64, 1e7, 5), (torch.float32, 2e3, 5)])
@pytest.mark.filterwarnings("ignore:.*is held by its bound", "ignore:The Hessian")
def test_bounded_slopes_far_from_the_origin(optimizer, dtype, origin, slopes):
    torch.manual_seed(0)
    batch, t = 100, (torch.randn(100, 30, slopes, dtype=F64) + origin).to(dtype)
    centred = t.double() - t.double().mean(1, keepdim=True)
    y = (centred * torch.randn(batch, 1, slopes)).sum(2).add(0.1 * torch.randn(batch, 30)).to(dtype).requires_grad_()
    exact = [lsq_linear(a, b - b.mean(), (LOWER, UPPER), "bvls") for a, b in zip(centred, y.detach().double())]
    best, held = np.array([fit.x for fit in exact]), np.array([fit.active_mask != 0 for fit in exact])
    expected = np.array([np.linalg.pinv(np.where(mask, 0, a)).sum(0) for a, mask in zip(centred, held)])

    def residual(x, t, y):
        return x[:, :1] + (t * x[:, None, 1:]).sum(2) - y

    objective = vector_problem(residual, torch.zeros(batch, 1 + slopes, dtype=dtype), 30, data={"t": t, "y": y})
    limits = torch.tensor([[-torch.inf] + [LOWER] * slopes, [torch.inf] + [UPPER] * slopes], dtype=dtype)
    objective.set_bounds("x", *limits.split(1))
    solver = optimizer(objective)
    values, info = th.TheseusLayer(solver)(None, {"backward_mode": "implicit"})

    assert {status.name for status in info.status} == {"CONVERGED"}
    np.testing.assert_allclose(values["x"].detach()[:, 1:], best, atol=1e-3)
    # A free slope that is nearer to a bound than it is resolved may count as either.
    clear = (held | (np.minimum(best - LOWER, UPPER - best) > 1e-3)).all(1)
    assert clear.sum() > 95
    np.testing.assert_allclose(torch.autograd.grad(values["x"][:, 1:].sum(), y)[0][clear], expected[clear], atol=1e-3)
    np.testing.assert_array_equal(solver.covariance("x").diagonal(0, 1, 2)[clear, 1:] == 0, held[clear])


@pytest.mark.parametrize("origin", [1e3, 1e9])
def test_under_a_constraint_a_far_line_is_fitted_or_not_called_converged(origin):
    t = torch.arange(20, dtype=F64)
    objective = vector_problem(lambda x: x[:, :1] + x[:, 1:] * (origin + t) - 0.5 * t - t.sin(), [[0, 0]], 20)
    x = objective.optim_vars["x"]
    objective.add_constraint(th.AutoDiffCostFunction([x], lambda x, _: x[0].tensor[:, 1:] - 10, 1), "<=")
    converged = th.LevenbergMarquardt(objective, max_iterations=2).optimize().status[0].name == "CONVERGED"
    assert converged == (x.tensor[0, 1].item() == pytest.approx(np.polyfit(t, 0.5 * t + t.sin(), 1)[0]))
    assert converged or origin > 1e3


@pytest.mark.parametrize("optimizer", [th.GaussNewton, th.LevenbergMarquardt])
@pytest.mark.parametrize(("peaks", "width", "batch"), [(10, 2.0, 100), (20, 1.5, 100), (4, 2.0, 1100)])
def test_overlapping_peaks_that_may_not_be_negative(optimizer, peaks, width, batch):
    """The free step swings far beyond many bounds, most of which it would not cross once the first had stopped it."""
    torch.manual_seed(0)
    t = torch.linspace(0, peaks - 1, 3 * peaks, dtype=F64)
    shapes = (-0.5 * ((t[:, None] - torch.arange(peaks)) / width) ** 2).exp()
    heights = torch.rand(batch, peaks, dtype=F64) * (torch.rand(batch, peaks) < 0.4)
    y = heights @ shapes.T + 0.05 * torch.randn(batch, len(t), dtype=F64)
    objective = vector_problem(lambda x, y: (shapes * x[:, None]).sum(2) - y, 0 * heights, len(t), data={"y": y})
    objective.set_bounds("x", lower=0.0)
    info = optimizer(objective, max_iterations=200).optimize()
    assert {status.name for status in info.status} == {"CONVERGED"}
    np.testing.assert_allclose(info.last_err, [nnls(shapes, b)[1] ** 2 / 2 for b in y], rtol=1e-7)


@pytest.mark.parametrize("optimizer", [th.GaussNewton, th.LevenbergMarquardt, th.Dogleg])
@pytest.mark.parametrize("size", [0.5, torch.linspace(0.4, 1, 30, dtype=F64)], ids=["number", "tensor"])
@pytest.mark.parametrize("how", ["bounds", "inequalities", "bounds beside a constraint"])
@pytest.mark.filterwarnings("ignore:.*is held by its bound", "ignore:.*is active")
def test_shortened_steps_reach_their_bounds(optimizer, size, how):
    A, y = torch.randn(30, 6, 3, dtype=F64), torch.randn(30, 6, dtype=F64, requires_grad=True)
    best = np.array([nnls(a, b)[0] for a, b in zip(A, y.detach())])
    inverse = torch.linalg.pinv(A * torch.tensor(best > 0)[:, None])

    def residual(x, A, y):
        return (A * x[:, None]).sum(2) - y

    objective = vector_problem(residual, torch.ones(30, 3, dtype=F64), 6, data={"A": A, "y": y})
    x = objective.optim_vars["x"]
    if how != "inequalities":
        objective.set_bounds(x, 0, None)
    if how != "bounds":
        slack = 0 if how == "inequalities" else 100
        objective.add_constraint(th.AutoDiffCostFunction([x], lambda v, _: -v[0].tensor - slack, 3), "<=")
    solver = optimizer(objective, max_iterations=100, rel_err_tolerance=1e-12)
    values, info = th.TheseusLayer(solver)(None, {"backward_mode": "implicit", "step_size": size})
    assert {status.name for status in info.status} == {"CONVERGED"}
    np.testing.assert_allclose(values["x"].detach(), best, atol=1e-4)
    torch.testing.assert_close(torch.autograd.grad(values["x"].sum(), y)[0], inverse.sum(1))
    torch.testing.assert_close(solver.covariance("x"), inverse @ inverse.mT)


def test_unrolling_shortened_steps_to_a_bound_gives_their_true_gradient():
    A, y, size = torch.randn(8, 6, 3, dtype=F64), torch.randn(8, 6, dtype=F64), torch.full((8,), 0.6, dtype=F64)
    objective = vector_problem(lambda x, A, y: (A * x[:, None]).sum(2) - y, 0 * A[:, 0], 6, data={"A": A, "y": y})
    objective.set_bounds("x", 0, None)
    layer = th.TheseusLayer(th.GaussNewton(objective, max_iterations=3))

    def solve(y, size):
        return layer({"x": torch.ones(8, 3, dtype=F64), "y": y}, {"step_size": size})[0]["x"]

    assert (solve(y, size) == 0).any()
    assert torch.autograd.gradcheck(solve, (y.requires_grad_(), size.requires_grad_()), fast_mode=True)
