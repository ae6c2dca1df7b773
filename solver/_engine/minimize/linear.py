"""Steps that minimise the damped model, within the bounds."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from operator import add
from typing import Any, NamedTuple

import torch
from torch import Tensor

from solver import _sparse as sparse
from solver._program import pointwise, select, total, when

from .model import Model, dot
from .state import Learnable, Scale

_ACTIVE_SET_PASSES = 6  # Each is a factorisation. Later iterations settle what these leave.


class Damping(NamedTuple):
    """Adds strength * scale + floor to the diagonal of JᵀJ."""

    strength: Tensor | float  # (B, 1)
    scale: Tensor | None = None  # (B, N); None: ones
    floor: float = 0.0


class Step(NamedTuple):
    direction: Tensor  # (B, N)
    regular: Tensor  # bool (B, 1): no pivot was too small. The coordinates of those that were do not move.
    # (B, 1): ½ descentᵀ direction before any bounds, if that was solved for exactly and with no variable damping.
    decrement: Tensor | None = None
    undamped: Tensor | bool = False  # (B, 1): that is the decrease that the undamped model offers.
    resolve: Callable[[Tensor], Tensor] | None = None  # Solves the same system for another right-hand side.
    # The rest is Levenberg-Marquardt's.
    scale: Scale | None = None  # The next `State.scale`.
    tangent: Tensor | None = None  # For an accelerated step, the straight one, which the model predicts.
    too_curved: Tensor | bool = False  # (B, 1): the acceleration is too large to trust the step.
    taken_back: Tensor | bool = False  # (B, 1): the step before this one is rejected after all.
    at_pole: Tensor | bool = False  # (B, 1): the step before this one went uphill, to where J has blown up.


StepSolver = Callable[[Model, Damping | None], Step]


@pointwise
def added_diagonal(damping: Damping, diagonal: Tensor) -> Tensor:
    """(B, N), like `diagonal`."""
    scale = torch.where(diagonal.isfinite(), 1, diagonal.detach()) if damping.scale is None else damping.scale
    return damping.strength * scale + damping.floor


@pointwise
def _with_variable_damping(added: Any, absolute: Any, relative: Any, diagonal: Tensor) -> Tensor:
    terms = added, absolute, None if relative is None else relative * diagonal
    return reduce(add, [term for term in terms if term is not None])


def solve_damped(
    solver: sparse.Solver, default_damping: float, learnable: Learnable, model: Model, damping: Damping | None
) -> Step:
    """The `StepSolver` that factors the normal equations."""
    if damping is None and default_damping:
        damping = Damping(default_damping)
    added = None if damping is None else added_diagonal(damping, model.diagonal)
    absolute, relative = learnable.variable_damping, learnable.relative_variable_damping
    if by_variable := absolute is not None or relative is not None:
        added = _with_variable_damping(added, absolute, relative, model.diagonal)
    factor = solver.factor(model.jacobian, added, model.active)
    resolve = partial(sparse.solve, factor, model.jacobian, added)
    direction = model.equations.solve(factor, added, model.descent)
    with torch.no_grad():
        decrement = None if solver.step_limits or by_variable else dot(model.descent, direction, 0.5)
    if model.problem.bounds and model.problem.bounds.bounded:
        direction = _within_bounds(solver, model, added, direction)
    return Step(direction, factor.ok.reshape(-1, 1), decrement, damping is None and decrement is not None, resolve)


@pointwise
def _crossing(direction: Tensor, clipped: Tensor, active: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """One where a free coordinate crosses a bound; the active set with those; and the step within that set."""
    crossing = ((clipped < direction) | (clipped > direction)) & ~active
    return torch.where(crossing, 1.0, 0.0), active | crossing, torch.where(active | crossing, clipped, 0)


@pointwise
def _plus(a: Tensor, b: Tensor, sign: float) -> Tensor:
    return a + sign * b


@pointwise
def _is_positive(x: Tensor) -> Tensor:
    return x > 0


@pointwise
def _improvement(new: Tensor, old: Tensor) -> tuple[Tensor, Tensor]:
    better = (new > old) & (new > 0)
    return better, torch.where(better, new, old)


def _within_bounds(solver: sparse.Solver, model: Model, added: Tensor | None, direction: Tensor) -> Tensor:
    """Stops the coordinates that cross a bound there, and solves again for the others. Gives the best such step.

    Merely cutting a step short leaves the others where they only made sense with the whole of it.
    """
    bounds, values = model.problem.bounds, model.values
    assert bounds is not None and model.active is not None

    def refine(direction: Tensor, active: Tensor, best: Tensor, gain: Tensor | None, passes: int) -> Tensor:
        clipped = bounds.clip(values, direction)
        crossing, active, stopped = _crossing(direction, clipped, active)

        def solve_again() -> Tensor:
            factor = solver.factor(model.jacobian, added, active)
            descent = _plus(model.descent, model.jacobian.apply(stopped), -1.0)
            again = _plus(stopped, sparse.solve(factor, model.jacobian, added, descent), 1.0)
            inside = bounds.clip(values, again)
            with torch.no_grad():
                better, most = _improvement(model.decrease(inside), model.decrease(clipped) if gain is None else gain)
            chosen = select(better, bounds.reaching(values, inside), best)
            return refine(again, active, chosen, most, passes - 1) if passes > 1 else chosen

        return when(_is_positive(total(crossing)), solve_again, best)

    return refine(direction, model.active, direction, None, _ACTIVE_SET_PASSES)
