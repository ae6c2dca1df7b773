"""Robust losses ρ(s) of the squared norm s of a weighted error. The radius c is a threshold on s, not on its root."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor

_MIN_WEIGHT = 1e-20
_UNDERFLOW = 800  # exp(-800) is zero, even in float64.


def with_floor(slope: Tensor, x: Tensor) -> Tensor:
    """ρ′ plus a floor, so that the root of an outlier's weight has a finite derivative and its Jacobian keeps its rank.

    The floor fades where the squared norm x is huge, or a marker of missing data such as 1e30 would pull the solution.
    """
    return slope + (x + 1 / _MIN_WEIGHT).reciprocal()


def _largest(dtype: torch.dtype) -> float:
    """Of the numbers that leave room for their multiples: 4e31 in float32."""
    return torch.finfo(dtype).max * torch.finfo(dtype).eps


def _radius(log_radius: Tensor) -> Tensor:
    """The radius c, with it and its reciprocal limited. Like s it is a square, so no loss may multiply the two."""
    limit = math.log(_largest(torch.result_type(log_radius, 1.0)))
    # `clamp` would trace into more instructions, for its derivative at the limits.
    return torch.where(log_radius > limit, limit, torch.where(log_radius < -limit, -limit, log_radius)).exp()


class RobustLoss(ABC):
    """A function ρ(s) that grows more slowly than the squared norm s, so that outliers count for less.

    A subclass gives ρ as `_evaluate_impl(x, radius)` and its derivative ρ′ as `_linearize_impl(x, radius)`.
    """

    @classmethod
    def evaluate(cls, x: Tensor, log_radius: Tensor, *args: Tensor) -> Tensor:
        """ρ(x)."""
        return cls._evaluate_impl(x, _radius(log_radius), *args)

    @classmethod
    def linearize(cls, x: Tensor, log_radius: Tensor, *args: Tensor) -> Tensor:
        """ρ′(x), the weight that the loss gives to a cost."""
        return cls._linearize_impl(x, _radius(log_radius), *args)

    @staticmethod
    @abstractmethod
    def _evaluate_impl(x: Tensor, radius: Tensor) -> Tensor: ...

    @staticmethod
    @abstractmethod
    def _linearize_impl(x: Tensor, radius: Tensor) -> Tensor: ...


def _ratio(x: Tensor, radius: Tensor, most: float | None = None) -> Tensor:
    """s/c, up to where a loss has levelled off, or else to where its derivative would overflow.

    Both are first divided by the radius as a constant, or that derivative would pass through 1/c², and overflow.
    """
    x, radius, most = x / radius.detach(), radius / radius.detach(), most or _largest(x.dtype)
    return torch.where(x > most * radius, most * radius, x) / radius


def _or_square(x: Tensor, ratio: Tensor, rho: Tensor) -> Tensor:
    """ρ, which is s itself where s/c is so small that it may have underflowed. At zero, ρ keeps its own curvature."""
    return torch.where((ratio < torch.finfo(ratio.dtype).eps ** 2) & (x > 0), x, rho)


class WelschLoss(RobustLoss):
    """ρ = c (1 − exp(−s/c))."""

    @staticmethod
    def _evaluate_impl(x: Tensor, radius: Tensor) -> Tensor:
        u = _ratio(x, radius, _UNDERFLOW)
        return _or_square(x, u, -radius * torch.expm1(-u))

    @staticmethod
    def _linearize_impl(x: Tensor, radius: Tensor) -> Tensor:
        return torch.exp(-_ratio(x, radius, _UNDERFLOW))


def _beyond(x: Tensor, radius: Tensor) -> Tensor:
    return torch.where(x > radius, x, radius)


class HuberLoss(RobustLoss):
    """ρ = s up to c, and 2√(cs) − c beyond."""

    @staticmethod
    def _evaluate_impl(x: Tensor, radius: Tensor) -> Tensor:
        return torch.where(x > radius, 2 * radius.sqrt() * _beyond(x, radius).sqrt() - radius, x)

    @staticmethod
    def _linearize_impl(x: Tensor, radius: Tensor) -> Tensor:
        return (radius / _beyond(x, radius)).sqrt()


class HingeLoss(RobustLoss):
    """ρ = 0 up to c, and √s − √c beyond."""

    @staticmethod
    def _evaluate_impl(x: Tensor, radius: Tensor) -> Tensor:
        return _beyond(x, radius).sqrt() - radius.sqrt()

    @staticmethod
    def _linearize_impl(x: Tensor, radius: Tensor) -> Tensor:
        return torch.where(x > radius, 0.5 / _beyond(x, radius).sqrt(), 0)


class CauchyLoss(RobustLoss):
    """ρ = c log(1 + s/c)."""

    @staticmethod
    def _evaluate_impl(x: Tensor, radius: Tensor) -> Tensor:
        u = _ratio(x, radius)
        return _or_square(x, u, radius * torch.log1p(u))

    @staticmethod
    def _linearize_impl(x: Tensor, radius: Tensor) -> Tensor:
        return 1 / (1 + _ratio(x, radius))


class TukeyLoss(RobustLoss):
    """ρ = c/3 (1 − (1 − s/c)³) up to c, and c/3 beyond."""

    @staticmethod
    def _evaluate_impl(x: Tensor, radius: Tensor) -> Tensor:
        u = _ratio(x, radius, 1)
        return _or_square(x, u, radius * u * (1 - u * (1 - u / 3)))

    @staticmethod
    def _linearize_impl(x: Tensor, radius: Tensor) -> Tensor:
        return (1 - _ratio(x, radius, 1)).square()


class GNCRobustLoss(RobustLoss):
    """A family of losses with one more parameter, `mu`, which graduated non-convexity varies."""

    @classmethod
    def evaluate(cls, x: Tensor, log_radius: Tensor, mu: Tensor) -> Tensor:  # type: ignore[override]
        return super().evaluate(x, log_radius, mu)

    @classmethod
    def linearize(cls, x: Tensor, log_radius: Tensor, mu: Tensor) -> Tensor:  # type: ignore[override]
        return super().linearize(x, log_radius, mu)

    @staticmethod
    @abstractmethod
    def _evaluate_impl(x: Tensor, radius: Tensor, mu: Tensor) -> Tensor: ...  # type: ignore[override]

    @staticmethod
    @abstractmethod
    def _linearize_impl(x: Tensor, radius: Tensor, mu: Tensor) -> Tensor: ...  # type: ignore[override]


def _widened(x: Tensor, radius: Tensor, factor: Tensor) -> tuple[Tensor, Tensor]:
    """s/(bc) for a factor b, and b with a floor."""
    factor = factor + torch.finfo(x.dtype).tiny ** 0.5
    return _ratio(_ratio(x, radius), factor), factor


class GemanMcClureLoss(GNCRobustLoss):
    """ρ = μcs / (μc + s): quadratic for large μ, and Geman and McClure's loss at μ = 1."""

    @staticmethod
    def _evaluate_impl(x: Tensor, radius: Tensor, mu: Tensor) -> Tensor:  # type: ignore[override]
        u, mu = _widened(x, radius, mu)
        return _or_square(x, u, radius * (mu * (u / (1 + u))))

    @staticmethod
    def _linearize_impl(x: Tensor, radius: Tensor, mu: Tensor) -> Tensor:  # type: ignore[override]
        return (1 + _widened(x, radius, mu)[0]).reciprocal().square()


def _barron(x: Tensor, radius: Tensor, shape: Tensor) -> tuple[Tensor, Tensor]:
    """b and log(1 + s/(cb)), with b = |α − 2| rounded off so that α can be learned through 2."""
    u, width = _widened(x, radius, ((shape - 2).square() + 1e-12).sqrt())
    return width, torch.log1p(u)


class BarronLoss(GNCRobustLoss):
    """ρ = (2cb/α) ((1 + s/(cb))^(α/2) − 1), with b = |α − 2|. The shape α takes the place of μ, and can be learned.

    It is quadratic at α = 2, pseudo-Huber at 1, Cauchy at 0, Geman-McClure at −2, and Welsch in the limit.
    """

    @staticmethod
    def _evaluate_impl(x: Tensor, radius: Tensor, mu: Tensor) -> Tensor:  # type: ignore[override]
        width, log = _barron(x, radius, mu)
        z = mu * log / 2
        small = z.abs() < 1e-2
        safe = torch.where(small, 1, z)
        series = 1 + z / 2 * (1 + z / 3 * (1 + z / 4 * (1 + z / 5 * (1 + z / 6 * (1 + z / 7)))))
        return _or_square(x, log, radius * (width * log * torch.where(small, series, torch.expm1(safe) / safe)))

    @staticmethod
    def _linearize_impl(x: Tensor, radius: Tensor, mu: Tensor) -> Tensor:  # type: ignore[override]
        return torch.exp((mu / 2 - 1) * _barron(x, radius, mu)[1])
