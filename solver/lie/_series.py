"""Functions with a removable singularity at zero: a Taylor series near it, the closed form elsewhere.

Both sides of each `torch.where` are evaluated and differentiated, so each is given an argument that is harmless
where it is not selected. The switch lies where the series' truncation and the closed form's cancellation cost the
second derivative about the same, which depends on the precision.
"""

from collections.abc import Sequence
from math import factorial

import torch
from torch import Tensor

_TERMS = 6


def polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """Σ coefficients[k]·xᵏ."""
    total = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        total = (total + coefficient) * x
    return total + coefficients[0]


def near_zero(square: Tensor, single: float = 1.0, double: float = 0.1) -> Tensor:
    """Where the series is to be used, given the limits on `square` in single and double precision."""
    return square < (double if square.dtype == torch.float64 else single)


def stumpff(theta2: Tensor, order: int) -> list[Tensor]:
    """The Stumpff functions c₀, ..., c_order of θ², where cₖ = Σⱼ (−θ²)ʲ / (2j + k)! and `order` is at least 2.

    c₀ = cos θ, c₁ = sin θ / θ and cₖ = 1/k! − θ²·cₖ₊₂.
    """
    small = near_zero(theta2)

    x = torch.where(small, theta2, 0.0)
    series = [
        polynomial(x, [(-1) ** j / factorial(2 * j + k) for j in range(_TERMS + (k < 2))]) for k in (order - 1, order)
    ]
    for k in range(order - 2, -1, -1):
        series.insert(0, 1 / factorial(k) - x * series[1])

    x = torch.where(small, 1.0, theta2)
    theta = x.sqrt()
    closed = [theta.cos(), theta.sin() / theta]
    for k in range(order - 1):
        closed.append((1 / factorial(k) - closed[k]) / x)

    return [torch.where(small, near, far) for near, far in zip(series, closed)]


def stumpff_slope(c: Sequence[Tensor], k: int) -> Tensor:
    """2·dcₖ/d(θ²), from Stumpff functions up to order k + 2."""
    return k * c[k + 2] - c[k + 1]
