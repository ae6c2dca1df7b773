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
