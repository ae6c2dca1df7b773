"""The Gauss-Newton model of the cost around some values."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from solver._program import join, pointwise, total, when
from solver._sparse import BlockJacobian, NormalEquations

from ..evaluate.problem import Problem
from ..plan import Values
from .trial import ROUNDING

# A value has vanished once it is below its start times this power of epsilon. Epsilon itself may be out of reach: on
# the way to a double root the pivots vanish too, and the steps end.
_VANISHED = 2 / 3
# The share of a coordinate's rounding that counts even if it does not show. That hides no real residual, but ends the
# shrinking of a solution towards zero, for which float64 has twenty steps of range.
_LEAST_SHOWN = torch.finfo(torch.float64).eps


@pointwise
def _negated(x: Tensor) -> Tensor:
    return -x


@pointwise
def _descent(gradient: Tensor, active: Tensor) -> Tensor:
    return torch.where(active, 0, -gradient)


@pointwise
def plus(a: Tensor, b: Tensor, sign: float = 1.0) -> Tensor:
    return a + sign * b


@pointwise
def is_positive(x: Tensor) -> Tensor:
    return x > 0


@pointwise
def product(a: Tensor, b: Tensor | float, factor: Tensor | float = 1.0) -> Tensor:
    return factor * a * b


@pointwise
def divided(a: Tensor, b: Tensor | float, factor: float = 1.0) -> Tensor:
    return factor * a / b


def dot(a: Tensor, b: Tensor, factor: Tensor | float = 1.0) -> Tensor:
    """(B, 1)."""
    return total(product(a, b, factor))


@pointwise
def _storage_error(
    size: Tensor, diagonal: Tensor, descent: Tensor, epsilon: float, residuals: Tensor
) -> tuple[Tensor, Tensor]:
    """The cost of rounding a coordinate of this size.

    The first result counts only an error that is really there, and so shows in the gradient. A stiff prior that is met
    exactly has next to none, and must not hide the changes in the other residuals. The second is the most that it
    could be.
    """
    error = epsilon * size
    shown = ROUNDING * residuals.sqrt() * descent.abs()  # The residuals' errors partly cancel in the gradient.
    real = torch.where(diagonal * error <= shown, error, shown / diagonal).maximum(_LEAST_SHOWN * error)
    return diagonal * real * real, diagonal * error * error


@pointwise
def _per_diagonal(x: Tensor, diagonal: Tensor) -> Tensor:
    return torch.where(diagonal > 0, x / diagonal, 0)


@pointwise
def _between(lower: Tensor, x: Tensor, upper: Tensor) -> Tensor:
    return (lower < x) & (x <= upper)


@pointwise
def _beside_start(x: Tensor, start: Tensor, diagonal: Tensor, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    excess = x.abs() - epsilon**_VANISHED * start.abs()
    return (
        torch.where(start == 0, 0, excess.clamp(min=0)),
        excess * diagonal.sqrt(),
        diagonal * (epsilon * start) * (epsilon * start),
    )


@pointwise
def _if_vanished(excess: Tensor, weighted_excess: Tensor, noise: Tensor) -> Tensor:
    """Each coordinate must have vanished beside its own start. Those that start at zero count in the weighted sum."""
    return torch.where((excess <= 0) & (weighted_excess <= 0), ROUNDING**2 * noise, 0)


class Model(NamedTuple):
    """cost(retract(values, h)) ≈ cost(values) − descentᵀh + ½‖jacobian h‖²."""

    problem: Problem
    values: Values
    residuals: tuple[Tensor, ...]
    jacobian: BlockJacobian
    descent: Tensor  # (B, N): the negated gradient, and zero in the active set
    diagonal: Tensor  # (B, N), of JᵀJ
    active: Tensor | None  # bool (B, N): the coordinates that are fixed, or that descent pushes against a bound
    equations: NormalEquations

    @staticmethod
    def at(problem: Problem, values: Values) -> Model:
        if not problem.plan.groups:
            raise ValueError("The graph or the batch is empty, so there is no linear system, and no covariance.")
        residuals, jacobian = problem.linearize(values)
        equations = NormalEquations(jacobian, residuals, problem.source(values))
        gradient, diagonal = equations.gradient, equations.diagonal
        active = problem.bounds.active_set(values, gradient) if problem.bounds else None
        descent = _negated(gradient) if active is None else _descent(gradient, active)
        return Model(problem, values, residuals, jacobian, descent, diagonal, active, equations)

    def with_active(self, active: Tensor) -> Model:
        return self._replace(active=active, descent=_descent(self.equations.gradient, active))

    @torch.no_grad()
    def slope_after(self, step: Tensor) -> Tensor:
        """(B, N): the model's gradient there. Where the step is the best outside the active set, that is the bounds'
        multipliers."""
        return plus(self.equations.gradient, self.jacobian.apply(step))

    def _squares(self, step: Tensor, factor: float) -> list[Tensor]:
        return [product(part.flatten(1), part.flatten(1), factor) for part in self.jacobian.matvec(step)]

    def curvature(self, step: Tensor) -> Tensor:
        """‖jacobian step‖², (B, 1)."""
        return total(*self._squares(step, 1.0))

    def decrease(self, step: Tensor) -> Tensor:
        """(B, 1): what the step gains, by the model."""
        return total(product(self.equations.gradient, step, -1.0), *self._squares(step, -0.5))

    def shared_sizes(self, unsigned: BlockJacobian, sizes: Tensor) -> Tensor:
        """(B, N), given |J| and |x|. A coordinate near zero is stored finely, but is resolved no better than the
        residuals that it shares with larger ones. Its size is then (|J|ᵀ|J||x|) / diag(JᵀJ), as in Skeel's bound."""
        return _per_diagonal(unsigned.apply(sizes), self.diagonal)

    def noise(self, cost: Tensor | None = None) -> Tensor:
        """(B, 1): the cost of the error that merely storing the values makes. It is finite only if J is.

        The `shared_sizes` take two more passes over J, and matter only where the whole `cost` may be round-off.
        """
        sizes, residuals = self.problem.magnitudes(self.values), self.problem.plan.residuals_by_element(self.diagonal)
        rest = self.diagonal, self.descent, torch.finfo(self.diagonal.dtype).eps, residuals
        noise, most = map(total, _storage_error(sizes, *rest))

        def with_shared_errors() -> Tensor:
            return total(_storage_error(self.shared_sizes(self.jacobian.absolute(), sizes), *rest)[0])

        return noise if cost is None else when(_between(noise, cost, most), with_shared_errors, noise)

    def start_noise(self, start: Values) -> Tensor:
        """(B, 1): for vectors that have all vanished beside their start, the `noise` of that start. Otherwise zero."""
        epsilon = torch.finfo(self.diagonal.dtype).eps
        parts = _beside_start(join(self.values), join(start), self.diagonal, epsilon)
        return _if_vanished(*(total(part) for part in parts))
