"""The multipliers of a finished solve.

The augmented Lagrangian's own estimate, λ + μc, multiplies the error in c by the penalty. The multipliers that best
cancel the cost's gradient are as accurate as the point, whatever the penalty. The exact Hessian depends on them.
"""

from __future__ import annotations

import torch

from ..evaluate.problem import Problem
from ..gradients.implicit import invert_gauss_newton
from ..minimize.progress import Progress, to_device
from ..plan import detached
from .lagrangian import constraint_groups, invert_kkt, with_shifted_errors


@torch.no_grad()
def with_best_multipliers(progress: Progress) -> Problem:
    """The problem in which the converged elements' multipliers have taken one Gauss-Newton step on the KKT system."""
    converged = progress.converged
    if not converged.any():
        return progress.problem
    problem, values, _ = progress.problem.only(converged, detached(progress.values))
    groups, slope, jacobian = constraint_groups(problem), problem.gradient(values), problem.linearize(values)[1]
    held = problem.bounds.held(values, slope) if problem.bounds else None
    inverse = invert_kkt(invert_gauss_newton(jacobian, held), jacobian, groups)
    count = sum(jacobian.blocks[g].shape[1:3].numel() for g in groups)
    shift = inverse(torch.nn.functional.pad(-slope, (0, count)))[:, -count:]
    usable = to_device(converged, shift) & shift.isfinite().all(1)
    return with_shifted_errors(progress.problem, torch.where(usable[:, None], shift, 0))
