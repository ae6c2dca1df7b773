"""A fit's results depend on neither its neighbours, its start nor the time at which they are read."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import solver as th

T = torch.linspace(0, 4, 20, dtype=torch.float64)


def decay(t, a, k, c):
    return a * torch.exp(-k * t) + c


def noisy(*shape):
    return decay(T, 2, 1, 0.5) + 0.05 * torch.randn(*shape, 20, dtype=T.dtype)


@pytest.mark.parametrize("field", ["cost", "fun", "standard_errors"])
@pytest.mark.filterwarnings("ignore:There is no solution")
def test_a_bad_curve_leaves_the_gradient_of_a_shared_scale_alone(field):
    def slope(curves):
        scale = torch.tensor(0.05, dtype=T.dtype, requires_grad=True)
        fit = th.curve_fit(decay, T, curves, [2, 1, 0.5], absolute_sigma=True, loss="soft_l1", f_scale=scale)
        return torch.autograd.grad(getattr(fit, field)[:2].square().sum(), scale)

    y = noisy(3)
    y[2, 3] = torch.nan
    assert_close(slope(y), slope(y[:2]))


def test_a_small_start_is_not_rounded_away_beside_a_large_one():
    t = torch.linspace(0, 4, 60)
    fit = th.curve_fit(lambda t, a, w: a * torch.sin(w * t), 1e8 * t, 2 * torch.sin(9 * t), starts=[[2, 8.9e-8]])
    assert fit.x.tolist() == pytest.approx([2, 9e-8], rel=1e-4, abs=0)


@pytest.mark.parametrize("slope", [1.0, 1e-15, 1e-27])
def test_a_start_near_zero_is_no_scale(slope):
    x, y = np.linspace(0, 1, 10), 3 + np.array([1.0, -1, 0, 0, 0, 0, 0, 0, -1, 1])
    fit = th.curve_fit(lambda x, a, b: a * x + b, x, y, [slope, 3])
    np.testing.assert_allclose(fit.covariance, np.polyfit(x, y, 1, cov=True)[1])


def test_a_late_covariance_is_that_of_the_loss_as_it_was():
    class Student(th.RobustLoss):
        @staticmethod
        def _evaluate_impl(x, radius):
            return nu * radius * torch.log1p(x / (radius * nu))

        @staticmethod
        def _linearize_impl(x, radius):
            return 1 / (1 + x / (radius * nu))

    nu, y = torch.ones((), dtype=T.dtype), noisy()
    found, expected = (th.curve_fit(decay, T, y, [2, 1, 0.5], loss=loss, f_scale=0.05) for loss in (Student, "cauchy"))
    nu.fill_(30)
    assert_close(found.covariance, expected.covariance)


def test_a_pure_function_sees_a_changed_number_among_its_arguments():
    def residual(x, settings):
        return settings["units"][0] * x - 1

    settings = {"units": [1.0], "name": "rate"}
    for unit in (1.0, 2.0):
        settings["units"] = [unit, "seconds"]
        assert th.least_squares(residual, torch.zeros(1), (settings,), pure=True).x.item() == pytest.approx(1 / unit)
