"""The multipliers of a finished solve.

The augmented Lagrangian's own estimate, λ + μc, multiplies the error in c by the penalty. The multipliers that best
cancel the cost's gradient are as accurate as the point, whatever the penalty. The exact Hessian depends on them.
"""

from __future__ import annotations

from dataclasses import replace

import torch

from solver import _sparse as sparse

from ..host import to_device
from ..minimize.state import Summary
from ..plan import detached
from .lagrangian import constraint_groups, invert_kkt, with_shifted_errors


@torch.no_grad()
def with_best_multipliers(summary: Summary, solver: sparse.Solver) -> Summary:
    """The summary after the converged elements' multipliers have taken one Gauss-Newton step on the KKT system."""
    converged = summary.converged
    if not converged.any():
        return summary
    problem, values, _ = summary.problem.only(converged, detached(summary.values))
    groups, slope, jacobian = constraint_groups(problem), problem.gradient(values), problem.linearize(values)[1]
    active = problem.bounds.active_set(values, slope) if problem.bounds else None
    inverse = invert_kkt(solver.precise.factor(jacobian, None, active).solve, jacobian, groups)
    count = sum(jacobian.blocks[g].shape[1:3].numel() for g in groups)
    shift = inverse(torch.nn.functional.pad(-slope, (0, count)))[:, -count:]
    usable = to_device(converged, shift) & shift.isfinite().all(1)
    return replace(summary, problem=with_shifted_errors(summary.problem, torch.where(usable[:, None], shift, 0)))
