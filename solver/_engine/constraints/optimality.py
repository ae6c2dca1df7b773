"""When a point meets the constraints, and the first-order conditions."""

from __future__ import annotations

import torch
from torch import Tensor

from solver._program import pointwise, total

from ..evaluate.problem import Problem
from ..minimize.model import divided, dot, product
from ..minimize.trial import ROUNDING
from ..plan import Values
from . import edges, rows
from .blocks import squared
from .evaluator import Conditions
from .kkt import over
from .subproblem import Subproblem

CONSTRAINT_TOLERANCE = {torch.float64: 1e-8, torch.float32: 1e-4}  # The default.


def allowed_violation(qp: Subproblem, seen: Tensor, tolerance: float) -> tuple[Tensor, Tensor]:
    """The tolerance shrinks for a constraint whose terms have all been small, and is never below their round-off.
    Also gives the next `seen`: the largest size of those terms so far.

    Nor does it shrink below the round-off of a step. Where a constraint's terms are all zero at the solution, as in the
    first position after a start at rest, that round-off is all there is to see of them.
    """
    violation = rows.violated(qp.constraints, qp.inequality)
    drive = total(over(qp.gradient, qp.metric), over(violation, qp.compliance))
    return _allowed(seen, qp.sizes, qp.compliance, drive, tolerance, torch.finfo(qp.dtype).eps)


@pointwise
def _allowed(
    seen: Tensor, sizes: Tensor, compliance: Tensor, drive: Tensor, tolerance: float, epsilon: float
) -> tuple[Tensor, Tensor]:
    seen = torch.where(sizes.isfinite(), seen.maximum(sizes), seen)
    of_step = ROUNDING * torch.finfo(torch.float64).eps * (compliance * drive).sqrt()
    shrunk = torch.where(of_step > tolerance * seen, of_step, tolerance * seen).clamp(max=tolerance)
    return torch.where(seen > 0, shrunk, tolerance).maximum(2 * ROUNDING * epsilon * sizes), seen


def stationarity(
    problem: Problem,
    last: Subproblem,
    qp: Subproblem,
    values: Values,
    multipliers: Tensor,
    allowed: Tensor,
    hinges: Tensor,
) -> Conditions:
    """At the end of the `last` subproblem's step, whose own subproblem is `qp`. The last one's scales would not do:
    after a start where a constraint is nearly flat, they are too large by any factor.

    The residual is Σ (∂L/∂x)²/metric, over what each entry has beyond its own round-off. So a stiff prior hides nothing
    in the other coordinates. It is infinite if a constraint that has slack has a multiplier.
    """
    forces, squares = rows.spread(qp.plan, multipliers, qp.errors), squared(qp.jacobian)
    x = problem.magnitudes(values).double()
    slope = qp.jacobian.rmatvec(forces)
    terms = [
        _terms(force.flatten(1), 0.0 if group.relation else stored.flatten(1)).reshape(*force.shape)
        for group, force, stored in zip(qp.plan.groups, forces, squares.matvec(product(x, x)))
    ]
    held = problem.bounds.active_set(values, slope.to(qp.dtype)) if problem.bounds else False
    excess = _excess(slope, squares.rmatvec(terms), qp.metric, x, held, torch.finfo(qp.dtype).eps)
    at_edges = edges.unproved(qp.constraints, hinges, multipliers, last.compliance)
    return Conditions(
        total(excess, _slack(qp.constraints, multipliers, allowed), at_edges),
        dot(x, x, qp.metric),
        dot(multipliers, multipliers, qp.compliance),
        divided(qp.mean_metric, last.mean_metric),
    )


@pointwise
def _terms(force: Tensor, stored: Tensor | float) -> Tensor:
    return force * force + stored


@pointwise
def _excess(slope: Tensor, terms: Tensor, metric: Tensor, x: Tensor, held: Tensor | bool, epsilon: float) -> Tensor:
    excess = slope.abs() - ROUNDING * epsilon * (terms.sqrt() + metric * x)
    return torch.where((excess < 0) | held, 0, excess * excess / metric)


@pointwise
def _slack(constraints: Tensor, multipliers: Tensor, allowed: Tensor) -> Tensor:
    return torch.where((multipliers == 0) | (constraints.abs() <= allowed), 0.0, torch.inf)
