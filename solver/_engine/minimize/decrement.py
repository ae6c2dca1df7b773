"""The decrease that the undamped model offers, which the test of convergence needs in full.

Along a gauge both the slope and the pivot are round-off, and their ratio means nothing. So the system is damped by its
own round-off. That also hides real directions, as where a very stiff cost ties two unknowns together and a soft one
would move both. What the step leaves is therefore measured with J itself, in which the soft cost has its own row.
That works until the stiff cost's weight is about 1 / epsilon times the soft one's.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from solver import _sparse as sparse
from solver._program import absolute, pointwise, total, when

from .active_set import with_active_set
from .linear import Step, is_regular
from .model import Model, dot, plus, product

# A sum is round-off up to this many epsilons of its terms' sizes. The margin is for the errors in J's own entries.
_NOISE = 100
_RELEASES = 3  # Of bounds, each with a factorisation. If they do not settle the active set, the solve goes on.


class Check(NamedTuple):
    """Each array is (B, 1)."""

    decrement: Any  # Infinite where it is not known.
    regular: Tensor  # bool: `Step.regular` of the step that gave it.
    # Only `undamped_decrement` measures these two. The whole undamped step itself settles what they would show.
    moved: Any = None  # The part of the decrement in the residuals that would change by more than their round-off.
    noise: Any = None  # The cost of those residuals' round-off.


def undamped_decrement(solver: sparse.Solver, model: Model, negligible: Tensor) -> Check:
    """Of the coordinates outside the active set."""
    solve = partial(_undamped, solver, negligible)
    step = with_active_set(solve, model, _RELEASES)[1] if model.problem.bounded else solve(model)
    return Check(step.decrement, step.regular, *in_moved_rows(model, step.direction, _NOISE))


def in_moved_rows(model: Model, step: Tensor, margin: float) -> tuple[Tensor, Tensor]:
    """`Check.moved` and `Check.noise`. A stiff cost's round-off can exceed all that a soft one offers, so each residual
    is held against `margin` times its own."""
    unsigned = model.jacobian.absolute()
    sizes = model.shared_sizes(unsigned, model.problem.magnitudes(model.values))
    rows = zip(model.jacobian.matvec(step), unsigned.matvec(plus(sizes, absolute(step))))
    terms = [_moved(change.flatten(1), size.flatten(1), torch.finfo(step.dtype).eps, margin) for change, size in rows]
    decrease, noise = [total(*parts) for parts in zip(*terms)]
    return decrease, noise


@pointwise
def _moved(change: Tensor, size: Tensor, epsilon: float, margin: float) -> tuple[Tensor, Tensor]:
    error = epsilon * size
    moves = change.abs() > margin * error
    return torch.where(moves, change * change / 2, 0), torch.where(moves, error * error, 0)


def _undamped(solver: sparse.Solver, negligible: Tensor, model: Model) -> Step:
    damping = None if solver.falls_back else product(model.diagonal, solver.least_damping)
    factor = solver.factor(model.jacobian, damping, model.active)
    step = factor.solve(model.descent)
    decrement = dot(model.descent, step, 0.5)
    if damping is not None:
        doubtful = _may_hide(dot(step, step, damping), decrement, negligible, solver.least_damping)
        step, decrement = when(doubtful, partial(_with_rest, model, factor, step, decrement), (step, decrement))
    return Step(step, is_regular(solver, factor, model, step), decrement)


@pointwise
def _may_hide(by_damping: Tensor, decrement: Tensor, negligible: Tensor, damping: float) -> Tensor:
    """Whether the damping may hide a direction. Its term's share of the decrease is then near one. Otherwise that share
    is near the damping itself, and the test lies midway. A `negligible` decrease may be mere round-off."""
    return (by_damping > damping**0.5 * decrement) | (decrement <= negligible)


def _with_rest(model: Model, factor: sparse.Factor, step: Tensor, decrement: Tensor) -> tuple[Tensor, Tensor]:
    """Adds one more step at its best length, and what that would gain: iterative refinement, without the round-off."""
    jacobian, unsigned, epsilon = model.jacobian, model.jacobian.absolute(), torch.finfo(step.dtype).eps
    residuals, sizes = zip(*map(_after, model.residuals, jacobian.matvec(step)))
    direction = factor.solve(_beyond_noise(jacobian.rmatvec(residuals), unsigned.rmatvec(sizes), epsilon))
    rows = zip(residuals, jacobian.matvec(direction), unsigned.matvec(absolute(direction)))
    terms = [_terms(r.flatten(1), change.flatten(1), most.flatten(1), epsilon) for r, change, most in rows]
    slope, size, curvature = [total(*parts) for parts in zip(*terms)]
    length, decrease = _line_minimum(_beyond_noise(slope, size, epsilon), curvature)
    return plus(step, product(direction, length), -1.0), total(decrement, decrease)


def _after(residual: Tensor, change: Tensor) -> list[Tensor]:
    return [x.reshape(*residual.shape) for x in _sum_and_size(residual.flatten(1), change.flatten(1))]


@pointwise
def _sum_and_size(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    return a + b, (a + b).abs()


@pointwise
def _beyond_noise(x: Tensor, size: Tensor, epsilon: float) -> Tensor:
    return torch.where(x.abs() > _NOISE * epsilon * size, x, 0)


@pointwise
def _terms(residual: Tensor, change: Tensor, size: Tensor, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """A residual's terms of the slope, of that slope's size, and of the curvature beyond round-off."""
    real = torch.where(change.abs() > _NOISE * epsilon * size, change, 0)
    return change * residual, size * residual.abs(), real * real


@pointwise
def _line_minimum(slope: Tensor, curvature: Tensor) -> tuple[Tensor, Tensor]:
    """How far downhill it lies, and the decrease there."""
    length = torch.where(slope == 0, 0, slope / curvature)
    return torch.where(length.isfinite(), length, 0), length * slope / 2
