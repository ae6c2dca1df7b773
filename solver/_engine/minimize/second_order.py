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
from solver._program import total

from ..host import to_host
from ..plan import detached
from .evaluator import negligible_change
from .model import Model
from .state import Summary, Termination, Tolerances
from .trial import ROUNDING, resolution

_MARGIN = 4  # A step that measures round-off is this much longer than needed, since only some residuals will lose it.


def with_minima_confirmed(summary: Summary, solver: sparse.Solver, tolerances: Tolerances) -> Summary:
    """A stalled element has converged if its Hessian is positive definite, and Newton's model has no decrease left."""
    stalled = summary.termination == Termination.STALLED.value
    return _confirmed(summary, stalled, solver, tolerances) if np.count_nonzero(stalled) else summary


@torch.no_grad()
def _confirmed(summary: Summary, stalled: np.ndarray, solver: sparse.Solver, tolerances: Tolerances) -> Summary:
    problem, values, _ = summary.problem.only(stalled, detached(summary.values))
    model, cost = Model.at(problem, values), problem.cost_column(values).abs()
    hessian, descent = problem.hessian(values), model.descent.double()
    idle = (model.diagonal == 0) & (hessian.diagonal() == 0)  # The cost does not depend on these.
    factor = solver.precise.factor_hessian(
        hessian, idle if model.active is None else idle | model.active, gauge_fixed=True
    )
    step, residuals = factor.solve(descent), problem.plan.residuals_by_element(cost)
    decrement = (descent * step).sum(1, keepdim=True) / 2
    # Of the step: residuals that are off by this share of its changes would hide the decrement.
    share = (decrement / 2).sqrt() / (decrement.sqrt() + ROUNDING * (cost / residuals).sqrt())
    # The last steps have pressed against the next rounding in their direction, so the measurement goes the other way.
    noise = _lost(model, (-_MARGIN * share * step).nan_to_num(0, 0, 0).to(cost.dtype))
    least = resolution(cost, noise, torch.finfo(cost.dtype).eps, residuals)
    allowed = negligible_change(tolerances, cost, least)
    confirmed = stalled & (to_host((decrement[:, 0] <= allowed[:, 0]) & factor.ok)[0] > 0)
    return replace(summary, termination=np.where(confirmed, Termination.SECOND_ORDER.value, summary.termination))


def _lost(model: Model, step: Tensor) -> Tensor:
    """(B, 1): the squares of the changes that the step should make to the residuals that stay exactly as they are.
    Unlike a change that differs from the model's, that cannot come from curvature or a kink."""
    problem, values = model.problem, model.values
    step = problem.bounds.clip(values, step) if problem.bounds else step
    moved = problem.linearize(problem.move(values, step))[0]
    rows = zip(moved, model.residuals, model.jacobian.matvec(step))
    return total(*[torch.where(new == old, change * change, 0).flatten(1) for new, old, change in rows])
