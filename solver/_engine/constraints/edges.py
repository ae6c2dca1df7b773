"""Constraints that are hinges, such as max(c, 0), and have no slope where they hold.

A row is known for a hinge once it is zero and has no slope. Since a step may end just on its edge, each active row is
also evaluated a little to either side of a feasible point. A smooth row can be zero and flat too, as x·y is at the
origin, so a row that changes its sign is no longer taken for a hinge.

A hinge that binds shows its slope only outside its edge. One that does not bind would, as an equality on its edge, hold
back a cost that pulls towards its flat side. So a step aims just past the edge, on the side to which the cost pulls,
and the multiplier counts only once the row is on that side. Where the edge is curved, a step can land on the flat side
all the same. It is then taken back, and shortened.
"""

from __future__ import annotations

import torch
from torch import Tensor

from solver._program import pointwise

from ..evaluate.problem import Problem
from ..minimize.trial import ROUNDING
from ..plan import Values
from . import rows
from .subproblem import Subproblem

_ASIDE = 10.0  # Times the allowed violation: how far to either side a row is evaluated.
_MARGIN = 1e-3  # Of the allowed violation: how far past its edge a hinge aims.


@pointwise
def with_flat_rows(known: Tensor, last: Tensor, constraints: Tensor, compliance: Tensor) -> Tensor:
    """(B, M): a one for each row that is zero and flat, or is `known` for a hinge and has kept its `last` sign."""
    return torch.where((constraints == 0) & (compliance == 0), 1, torch.where(last * constraints < 0, 0, known))


def with_edges(
    problem: Problem,
    qp: Subproblem,
    there: Subproblem,
    values: Values,
    multipliers: Tensor,
    allowed: Tensor,
    known: Tensor,
) -> Tensor:
    """Likewise, with each active row that is zero on just one side of these feasible values, whose subproblem is
    `there`. The normals are those of `qp`, since a hinge has lost its own on the flat side."""
    normal = qp.columns_times(_forces(multipliers, allowed, qp.compliance))
    steps = (_along(normal, qp.metric, there.lower, there.upper, sign).to(qp.dtype) for sign in (1.0, -1.0))
    ahead, behind = (rows.constraint_values(problem, problem.move(values, step)).double() for step in steps)
    return _one_sided(ahead, behind, allowed, known)


@pointwise
def _forces(multipliers: Tensor, allowed: Tensor, compliance: Tensor) -> Tensor:
    return torch.where(compliance > 0, multipliers.sign() * _ASIDE * allowed / compliance, 0)


@pointwise
def _along(normal: Tensor, metric: Tensor, lower: Tensor, upper: Tensor, sign: float) -> Tensor:
    """A coordinate moves only if it has room on both sides. Stopped by a bound, it would make any row look flat."""
    step = sign * normal / metric
    return torch.where(step.abs() <= upper.minimum(-lower), step, 0)


@pointwise
def _one_sided(ahead: Tensor, behind: Tensor, allowed: Tensor, known: Tensor) -> Tensor:
    return torch.where((ahead * behind == 0) & ((ahead + behind).abs() > allowed), 1, known)


def aimed(qp: Subproblem, hinges: Tensor, multipliers: Tensor, allowed: Tensor) -> Subproblem:
    """The subproblem whose step takes each hinge just past its edge. One without a multiplier stays on its side."""
    scales = allowed, qp.sizes, torch.finfo(qp.dtype).eps
    constraints = _aimed(qp.constraints, hinges, multipliers, qp.restoring, *scales)
    return qp._replace(constraints=constraints, inequality=_releasable(qp.inequality, qp.constraints, hinges))


@pointwise
def _releasable(inequality: Tensor, constraints: Tensor, hinges: Tensor) -> Tensor:
    """A positive hinge is zero wherever its linearisation is negative."""
    return inequality | ((hinges > 0) & (constraints > 0))


@pointwise
def _aimed(
    constraints: Tensor,
    hinges: Tensor,
    multipliers: Tensor,
    restoring: Tensor,
    allowed: Tensor,
    sizes: Tensor,
    epsilon: float,
) -> Tensor:
    side = torch.where(multipliers == 0, constraints, multipliers).sign()
    margin = (_MARGIN * allowed).maximum(ROUNDING * epsilon * sizes)
    return torch.where((hinges > 0) & ~restoring, constraints - side * margin, constraints)


@pointwise
def pressed(constraints: Tensor, multipliers: Tensor, length: Tensor, restoring: Tensor) -> Tensor:
    """One for each violated constraint that the step has mended against the cost's pull, and zero for the others."""
    return torch.where((constraints * multipliers > 0) & (length > 0) & ~restoring, 1.0, 0.0)


@pointwise
def overshot(pressed: Tensor, compliance: Tensor) -> Tensor:
    """One for each of those that has no slope left."""
    return torch.where(compliance == 0, pressed, 0)


@pointwise
def unproved(constraints: Tensor, hinges: Tensor, multipliers: Tensor, compliance: Tensor) -> Tensor:
    """What the cost would gain if a hinge that is not yet past its edge turned out to be flat there."""
    return torch.where(constraints * multipliers <= 0, hinges * compliance * multipliers * multipliers, 0)
