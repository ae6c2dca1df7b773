"""Steps that minimise the damped model, within the bounds."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from operator import add
from typing import Any, NamedTuple

import torch
from torch import Tensor

from solver import _sparse as sparse
from solver._program import pointwise, select, total

from .active_set import with_active_set
from .model import Model, divided, dot, product
from .projected_search import within_bounds
from .state import Learnable, Scale


class Damping(NamedTuple):
    """Adds strength * scale + floor to the diagonal of JᵀJ."""

    strength: Tensor | float  # (B, 1)
    scale: Tensor | None = None  # (B, N); None: ones
    floor: float = 0.0


class Step(NamedTuple):
    direction: Tensor  # (B, N)
    regular: Tensor  # bool (B, 1): see `is_regular`. A coordinate whose pivot was too small does not move.
    # (B, 1): ½ descentᵀ direction before any bounds, if that was solved for exactly and with no variable damping.
    decrement: Tensor | None = None
    # (B, 1): the damping was zero, and the strategy has not shortened the step. False itself: that can never be.
    undamped: Tensor | bool = False
    resolve: Callable[[Tensor], Tensor] | None = None  # Solves the same system for another right-hand side.
    # The rest is Levenberg-Marquardt's.
    scale: Scale | None = None  # That of this point, should it be the best.
    tangent: Tensor | None = None  # For an accelerated step, the straight one, which the model predicts.
    too_curved: Tensor | bool = False  # (B, 1): the acceleration is too large to trust the step.
    taken_back: Tensor | bool = False  # (B, 1): the step before this one is rejected after all.
    ran_off: Tensor | bool = False  # (B, 1): the step before this one led to where a column of J vanishes or blows up.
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

    def solve(model: Model) -> Step:
        factor = solver.factor(model.jacobian, added, model.active)
        resolve = partial(sparse.solve, factor, model.jacobian, added)
        direction = model.equations.solve(factor, added, model.descent)
        with torch.no_grad():
            decrement = None if solver.step_limits or by_variable else dot(model.descent, direction, 0.5)
            regular = is_regular(solver, factor, model, direction)
        return Step(direction, regular, decrement, damping is None and decrement is not None, resolve)

    if not model.problem.bounded:
        return solve(model)
    model, step = with_active_set(solve, model)
    if (share := learnable.share()) is None:
        direction = within_bounds(solver, model, added, step.direction)
        return step._replace(direction=direction, resolve=partial(_resolved, solver, model, added, direction))
    # It is the shortened step that must stop on a bound. A share of one that stops there would never arrive.
    shortened = model._replace(descent=product(model.descent, share))
    direction = within_bounds(solver, shortened, added, product(step.direction, share))
    return step._replace(direction=divided(direction, share))


def is_regular(solver: sparse.Solver, factor: sparse.Factor, model: Model, direction: Tensor) -> Tensor:
    """Whether no pivot was too small. Digits can be lost over several pivots, none of which is. So where there is a
    precision fallback, the curvature along the step must also be above the round-off of the diagonal."""
    ok = factor.ok.reshape(-1, 1)
    if not solver.falls_back:
        return ok
    return _and_not_negative(ok, total(_beyond_round_off(direction, model.descent, model.diagonal, solver.soft_mode)))


@pointwise
def _beyond_round_off(direction: Tensor, descent: Tensor, diagonal: Tensor, share: float) -> Tensor:
    return direction * (descent - share * diagonal * direction)


@pointwise
def _and_not_negative(mask: Tensor, x: Tensor) -> Tensor:
    return mask & ~(x < 0)


def _resolved(solver: sparse.Solver, model: Model, added: Tensor | None, direction: Tensor, rhs: Tensor) -> Tensor:
    """Solves for the coordinates that a step leaves off their bounds."""
    problem = model.problem
    assert problem.bounds is not None
    with torch.no_grad():
        held = problem.bounds.held(problem.move(model.values, direction), model.diagonal)
    return sparse.solve(solver.factor(model.jacobian, added, held), model.jacobian, added, rhs)


def short_of_bounds(solve: StepSolver, model: Model, damping: Damping, chosen: Tensor) -> Step:
    """A step that, for the `chosen` elements, stops a little before the bounds that it would reach.

    A bound is often a trap: at an amplitude of zero the other parameters lose their effect, and at a width of zero the
    residual is undefined. Damping alone would shorten the step of every coordinate until this one's fell short.
    """
    bounds = model.problem.bounds
    if bounds is None or not bounds.bounded:
        return solve(model, damping)
    bounds = bounds.stepped_back(model.values, chosen)
    step = solve(model._replace(problem=replace(model.problem, bounds=bounds)), damping)
    return step._replace(direction=select(chosen, bounds.clip(model.values, step.direction), step.direction))
