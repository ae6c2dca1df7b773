"""Which bounds hold at a point.

A bound holds if its multiplier presses on it. That is the model's slope once the free coordinates have taken their
step. The gradient's own sign is only a guess: where two unknowns are nearly dependent, as a line's slope and intercept
are far from the origin, the least error in the free one decides that sign for the other.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from solver import _sparse as sparse
from solver._program import largest, pointwise, when

from ..evaluate.problem import Problem
from ..plan import Values
from .model import Model, is_positive

if TYPE_CHECKING:
    from .linear import Step


def with_active_set(solve: Callable[[Model], Step], model: Model, releases: int = 1) -> tuple[Model, Step]:
    """Solves with every coordinate that is on a bound held, and again while multipliers release some. Gives the model
    with that active set, and its step, which may cross other bounds. Only the first release is sure to lead downhill.

    The decrement is infinite if a multiplier still pulls at the end. Through a stiff cost, one coordinate that is
    wrongly held pins all the others, and hides what they could gain.
    """
    bounds = model.problem.bounds
    assert bounds is not None

    def release(held: Tensor, left: int) -> tuple[Tensor, Step]:
        step = solve(model.with_active(held))._replace(resolve=None)
        with torch.no_grad():
            slope = model.slope_after(step.direction)
            pressed = bounds.active_set(model.values, slope)
            pulls = _pulls(slope, model.diagonal, held, pressed, model.active if left == releases else pressed)
            pulled = is_positive(strongest := largest(pulls[0]))
        if not left:
            return held, step._replace(
                decrement=None if step.decrement is None else _infinite_if(pulled, step.decrement)
            )
        rest = _still_held(held, *pulls, strongest, largest(pulls[1]))
        return when(pulled, lambda: release(rest, left - 1), (held, step))

    active, step = release(bounds.held(model.values, model.diagonal), releases)
    return model.with_active(active), step


@pointwise
def _infinite_if(pulled: Tensor, decrement: Tensor) -> Tensor:
    return torch.where(pulled, torch.inf, decrement)


@pointwise
def _pulls(
    multipliers: Tensor, diagonal: Tensor, held: Tensor, by_multiplier: Tensor, by_gradient: Any
) -> tuple[Tensor, Tensor]:
    """How strongly its multiplier pulls each coordinate off its bound; and that, where the gradient does so too."""
    pull = torch.where(held & ~by_multiplier & (diagonal > 0), multipliers.abs() / diagonal.sqrt(), 0)
    return pull, torch.where(by_gradient, 0, pull)


@pointwise
def _still_held(held: Tensor, pull: Tensor, clear: Tensor, strongest: Tensor, strongest_clear: Tensor) -> Tensor:
    """Releases the coordinates that the gradient too pulls inwards, or else only the most strongly pulled one.

    Of several, some may step outwards, and cutting those steps off keeps the rest downhill only under that condition.
    One alone always steps inwards, as in Lawson and Hanson's method.
    """
    return held & ~torch.where(strongest_clear == strongest, clear > 0, pull == strongest)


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
