"""The losses of a fit: robust ones by SciPy's names and ours, and the Poisson likelihood."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from solver import core
from solver.core import AutoDiffCostFunction, CostFunction, GNCRobustLoss, RobustLoss
from solver.core.robust_loss import with_floor

# Added to the mean of a zero count in the steps' weights. A mean of zero would have infinite weight, and never move.
_MEAN_FLOOR = 1e-4


class SoftL1Loss(RobustLoss):
    """ρ = 2c (√(1 + s/c) − 1)."""

    @staticmethod
    def _evaluate_impl(x: Tensor, radius: Tensor) -> Tensor:
        return 2 * x / (1 + (1 + x / radius).sqrt())

    @staticmethod
    def _linearize_impl(x: Tensor, radius: Tensor) -> Tensor:
        return (1 + x / radius).rsqrt()


class ArctanLoss(RobustLoss):
    """ρ = c arctan(s/c)."""

    @staticmethod
    def _evaluate_impl(x: Tensor, radius: Tensor) -> Tensor:
        return radius * (x / radius).atan()

    @staticmethod
    def _linearize_impl(x: Tensor, radius: Tensor) -> Tensor:
        return 1 / (1 + (x / radius).square())


def poisson_error(mean: Tensor, counts: Tensor) -> Tensor:
    """What `PoissonCost` takes: log(mean / counts), which keeps the digits of a tiny mean, and at a zero count the
    mean itself. It is NaN where the likelihood is not defined."""
    seen = counts > 0
    error = torch.where(seen, (torch.where(seen, mean, 1) / torch.where(seen, counts, 1)).log(), mean + _MEAN_FLOOR)
    return torch.where((mean >= 0) & (counts >= 0), error, torch.nan)


def _growth(error: Tensor) -> Tensor:
    """(eˣ − 1) / x."""
    small = error.abs() < torch.finfo(error.dtype).eps ** 0.5
    return torch.where(small, 1 + error / 2, error.expm1() / torch.where(small, 1, error))


class PoissonCost(AutoDiffCostFunction):
    """Half the deviance, Σ μ − y + y log(y / μ), of a `poisson_error`. The counts y are the first auxiliary variable.

    The error is scaled so that the Gauss-Newton gradient is the likelihood's. Unlike the root of the deviance, both
    are smooth at a perfect fit.
    """

    def _robustify(self, error: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        counts = self._variables(False)[0].tensor
        seen = counts > 0
        logarithm, floored = torch.where(seen, error, 0), torch.where(seen, 1, error)
        mean = floored - _MEAN_FLOOR
        # The second term at a zero count has no value, but gives that count its gradient.
        at_zero = mean - counts * mean.clamp(min=torch.finfo(error.dtype).eps * _MEAN_FLOOR).log()
        deviance = 2 * torch.where(seen, counts * (logarithm.expm1() - logarithm), at_zero)
        scale = torch.where(seen, counts * _growth(logarithm), 1 / floored).sqrt()
        return scale, deviance, error.sign() * deviance.clamp(min=0).sqrt()


Loss = type[RobustLoss] | type[PoissonCost] | None
BY_NAME: dict[str, Loss] = {
    "linear": None,
    "soft_l1": SoftL1Loss,
    "huber": core.HuberLoss,
    "cauchy": core.CauchyLoss,
    "arctan": ArctanLoss,
    "welsch": core.WelschLoss,
    "tukey": core.TukeyLoss,
    "hinge": core.HingeLoss,
    "geman_mcclure": core.GemanMcClureLoss,
    "poisson": PoissonCost,
}


def resolve_loss(loss: Any) -> Loss:
    kind = type(loss) if isinstance(loss, RobustLoss) else loss
    if kind is None or (isinstance(kind, type) and issubclass(kind, RobustLoss)):
        return kind
    if isinstance(loss, str) and loss in BY_NAME:
        return BY_NAME[loss]
    raise ValueError(f"loss must be one of {list(BY_NAME)}, or a subclass of th.RobustLoss, not {loss!r}.")


def _parameters(loss: type[RobustLoss]) -> list[float]:
    """The logarithm of the radius, for residuals that have been divided by `f_scale`, and any second parameter."""
    return [0.0, 1.0] if issubclass(loss, GNCRobustLoss) else [0.0]


def robustified(cost: CostFunction, loss: Loss) -> CostFunction:
    if loss is None or issubclass(loss, PoissonCost):
        return cost
    wrapper: Any = core.GNCRobustCostFunction if issubclass(loss, GNCRobustLoss) else core.RobustCostFunction
    return wrapper(cost, loss, *_parameters(loss), flatten_dims=True, name=cost.name)


def curvature_ratio(loss: Loss, error: Tensor, counts: Tensor) -> Tensor:
    """Each residual's weight in the covariance, over its weight in the steps.

    For counts, the first is Fisher's information. For a robust loss it is SciPy's: ρ′ + 2sρ″, kept above zero.
    """
    epsilon = torch.finfo(error.dtype).eps
    assert loss is not None
    if issubclass(loss, PoissonCost):
        seen = counts > 0
        logarithm, floored = torch.where(seen, error, 0), torch.where(seen, 1, error)
        at_zero = floored / (floored - _MEAN_FLOOR).clamp(min=epsilon * _MEAN_FLOOR)
        return torch.where(seen, 1 / _growth(-logarithm), at_zero)
    graph = error.requires_grad
    with torch.enable_grad():
        square = error.square() if graph else error.square().requires_grad_()
        slope = loss.linearize(square, *map(error.new_tensor, _parameters(loss)))
        (bend,) = torch.autograd.grad((slope + 0 * square).sum(), square, create_graph=graph)
    return (slope + 2 * square * bend).clamp(min=epsilon) / with_floor(slope, square)
