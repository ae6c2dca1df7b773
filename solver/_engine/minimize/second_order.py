"""The test of a minimum for the elements that have stalled.

Where residuals remain and J loses rank, as at the minimum of x² + 1 or at the edge of an arm's reach, JᵀJ lacks the
curvature that holds the point in place, and its model goes on promising a decrease. The exact Hessian has it.

The steps also know only the round-off of the unknowns. A residual has more where its other terms dwarf them, as in a
range to a satellite, or where a part of it is computed in a narrower dtype. Here the residuals' own is measured.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from solver import _sparse as sparse
from solver._program import join, select

from ..host import to_host
from ..plan import detached
from .decrement import in_moved_rows
from .evaluator import negligible_change
from .model import Model, dot
from .state import Summary, Termination, Tolerances
from .trial import ROUNDING, resolution

_LONG_SOLVE = 20  # Iterations. The test costs about five, which a shorter solve would feel.
_MARGIN = 4  # A step that measures round-off is this much longer than needed, since only some residuals will lose it.
_LONGER = 128.0  # So many steps cross several roundings, even of a residual that one step changes little.
_NEAR = 1e-3  # Of the values. A longer step is not held up by round-off, and so many could leave a residual's domain.


def with_minima_confirmed(summary: Summary, solver: sparse.Solver, tolerances: Tolerances) -> Summary:
    """A stalled element has converged if its Hessian is positive definite, and Newton's model has no decrease left,
    or no step can be resolved. So has one that reached the limit of a long solve with no gain since its decrement
    was last known."""
    stalled = summary.termination == Termination.STALLED.value
    limited = (summary.termination == Termination.ITERATION_LIMIT.value) & (summary.iterations >= _LONG_SOLVE)
    if tolerances.checked and tolerances.relative and summary.least_decrement is not None and np.count_nonzero(limited):
        stalled = stalled | (limited & np.isfinite(to_host(summary.least_decrement)[0]))
    return _confirmed(summary, stalled, solver, tolerances) if np.count_nonzero(stalled) else summary


@torch.no_grad()
def _confirmed(summary: Summary, stalled: np.ndarray, solver: sparse.Solver, tolerances: Tolerances) -> Summary:
    problem, values, _ = summary.problem.only(stalled, detached(summary.values))
    model, cost = Model.at(problem, values), problem.cost_column(values).abs()
    full = problem.to_second_order(values)
    hessian, descent = full.hessian(values), model.descent.double()
    idle = (model.diagonal == 0) & (hessian.diagonal() == 0)  # The cost does not depend on these.
    held = idle if model.active is None else idle | model.active
    first = solver.precise.factor_hessian(hessian, held, gauge_fixed=True).solve(descent)
    # A stiff residual that is slightly off gives a large false curvature. So the residuals are those after that step.
    blocks = full.with_changed_residuals(hessian.blocks, values, model.jacobian.matvec(first.to(cost.dtype)))
    hessian = sparse.BlockHessian(hessian.pattern, blocks)
    factor = solver.precise.factor_hessian(hessian, held, gauge_fixed=True)
    step, residuals = factor.solve(descent), problem.plan.residuals_by_element(cost)
    decrement = dot(descent, step, 0.5).maximum(dot(descent, first, 0.5))
    # The step changes the residuals by √(2·decrement). With this share of that as their noise, the cost's `resolution`
    # is about the decrement.
    share = (decrement / 2).sqrt() / (decrement.sqrt() + ROUNDING * (cost / residuals).sqrt())
    noise = _lost(model, step.to(cost.dtype), share.nan_to_num(0, 0, 0).to(cost.dtype))
    least = resolution(cost, noise, torch.finfo(cost.dtype).eps, residuals)
    at_minimum = (decrement <= negligible_change(tolerances, cost, least))[:, 0] | _is_unresolved(model, solver)
    confirmed = stalled & (to_host(at_minimum & factor.ok)[0] > 0)
    return replace(summary, termination=np.where(confirmed, Termination.SECOND_ORDER.value, summary.termination))


def _is_unresolved(model: Model, solver: sparse.Solver) -> Tensor:
    """bool (B,): the Gauss-Newton step would change no residual beyond its round-off. Newton's step could not show
    that, since a stiff residual's round-off gives it a false curvature."""
    factor = solver.precise.factor(model.jacobian, None, model.active)
    step = factor.solve(model.descent)
    return (in_moved_rows(model, step, ROUNDING)[0][:, 0] == 0) & factor.ok & step.isfinite().all(1)


def _lost(model: Model, step: Tensor, share: Tensor) -> Tensor:
    """(B, 1): the squares of the changes that about this share of the step should make, and that rounding loses.

    Such a residual stays exactly as it is, and yet follows the model over a much longer step to either side. One that
    is saturated, or whose Jacobian is wrong, does not.
    """
    problem, values, sizes = model.problem, model.values, model.problem.magnitudes(model.values)
    step = select(dot(step, step, model.diagonal) <= _NEAR**2 * dot(sizes, sizes, model.diagonal), step, 0)

    def changes(length: Tensor) -> tuple[Tensor, Tensor]:
        """The actual and the predicted ones."""
        taken = problem.bounds.clip(values, length * step) if problem.bounds else length * step
        moved = problem.linearize(problem.move(values, taken))[0]
        return join(moved) - join(model.residuals), join(model.jacobian.matvec(taken))

    # The last steps have pressed against the next rounding in their direction, so this one goes the other way.
    actual, predicted = changes(-_MARGIN * share)
    lost = (actual == 0) & (predicted != 0)
    longer = _LONGER * lost.any(1, keepdim=True).to(step)  # Without cause, no element is taken so far from its values.
    for actual, expected in map(changes, (longer, -longer) if lost.any() else ()):
        lost &= (actual - expected).abs() <= expected.abs() / 2
    return torch.where(lost, predicted.square(), 0).sum(1, keepdim=True)
