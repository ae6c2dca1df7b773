"""Which bounds hold at a point, and steps that keep within them.

A bound holds if its multiplier presses on it. That is the model's slope once the free coordinates have taken their
step. The gradient's own sign is only a guess: where two unknowns are nearly dependent, as a line's slope and intercept
are far from the origin, the least error in the free one decides that sign for the other.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from solver import _sparse as sparse
from solver._program import pointwise, select, total, when

from ..evaluate.problem import Problem
from ..plan import Values
from .model import Model, plus

if TYPE_CHECKING:
    from .linear import Step

_ACTIVE_SET_PASSES = 6  # Each is a factorisation. Later iterations settle what these leave.


def with_active_set(solve: Callable[[Model], Step], model: Model) -> tuple[Model, Step]:
    """Solves with every coordinate that is on a bound held, and again if a multiplier releases one. Gives the model
    with that active set, and its step, which may cross other bounds."""
    bounds = model.problem.bounds
    assert bounds is not None
    held = bounds.held(model.values, model.diagonal)
    step = solve(model.with_active(held))
    multipliers = model.slope_after(step.direction)
    model = model.with_active(active := bounds.active_set(model.values, multipliers))
    released = _is_positive(total(_released(held, active, multipliers)))
    return model, when(released, lambda: solve(model), step)._replace(resolve=None)


@pointwise
def _released(held: Tensor, active: Tensor, like: Tensor) -> Tensor:
    """Ones and zeros, in the dtype of `like`."""
    return torch.where(held & ~active, 1.0, 0.0)


@torch.no_grad()
def slope_at_solution(problem: Problem, values: Values, solver: sparse.Solver) -> Tensor:
    """(B, N): the gradient, with its multiplier for each coordinate that the gradient alone would take off a bound."""
    bounds, slope = problem.bounds, problem.gradient(values)
    assert bounds is not None
    held = bounds.held(values, slope)
    if not (doubtful := held & ~bounds.active_set(values, slope)).any():
        return slope
    if problem.plan.constraints:  # The last subproblem has left on a bound only the coordinates that it holds.
        return torch.where(doubtful, -slope, slope)
    model = Model.at(problem, values).with_active(held)
    step = solver.factor(model.jacobian, None, held).solve(model.descent)
    return torch.where(doubtful, model.slope_after(step), slope)


@pointwise
def _crossing(direction: Tensor, clipped: Tensor, active: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """One where a free coordinate crosses a bound; the active set with those; and the step within that set."""
    crossing = ((clipped < direction) | (clipped > direction)) & ~active
    return torch.where(crossing, 1.0, 0.0), active | crossing, torch.where(active | crossing, clipped, 0)


@pointwise
def _is_positive(x: Tensor) -> Tensor:
    return x > 0


@pointwise
def _improvement(new: Tensor, old: Tensor) -> tuple[Tensor, Tensor]:
    better = (new > old) & (new > 0)
    return better, torch.where(better, new, old)


def within_bounds(solver: sparse.Solver, model: Model, added: Tensor | None, direction: Tensor) -> Tensor:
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
            descent = plus(model.descent, model.jacobian.apply(stopped), -1.0)
            again = plus(stopped, sparse.solve(factor, model.jacobian, added, descent))
            inside = bounds.clip(values, again)
            with torch.no_grad():
                better, most = _improvement(model.decrease(inside), model.decrease(clipped) if gain is None else gain)
            chosen = select(better, bounds.reaching(values, inside), best)
            return refine(again, active, chosen, most, passes - 1) if passes > 1 else chosen

        return when(_is_positive(total(crossing)), solve_again, best)

    return refine(direction, model.active, direction, None, _ACTIVE_SET_PASSES)
