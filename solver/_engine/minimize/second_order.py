"""The test of a minimum for the elements that have stalled.

Where residuals remain and J loses rank, as at the minimum of x² + 1 or at the edge of an arm's reach, JᵀJ lacks the
curvature that holds the point in place, and its model goes on promising a decrease. The exact Hessian has it.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch

from solver import _sparse as sparse

from ..host import to_host
from ..plan import detached
from .evaluator import negligible_change
from .model import Model
from .state import Summary, Termination, Tolerances
from .trial import resolution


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
    decrement = (descent * factor.solve(descent)).sum(1, keepdim=True) / 2
    least = resolution(cost, model.noise(), torch.finfo(cost.dtype).eps, problem.plan.residuals_by_element(cost))
    allowed = negligible_change(tolerances, cost, least)
    confirmed = stalled & (to_host((decrement[:, 0] <= allowed[:, 0]) & factor.ok)[0] > 0)
    return replace(summary, termination=np.where(confirmed, Termination.SECOND_ORDER.value, summary.termination))
