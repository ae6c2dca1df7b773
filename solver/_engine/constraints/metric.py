"""A scale for the unknowns that no cost touches, such as the parameters and the hidden states of constrained dynamics.

The mean scale of the others suits those that share their unit. For the rest it can be off by any factor, which would
hide their slopes from the test of convergence, and cost the factor all its digits. So it is held near what the
constraints imply: the cost of moving the others so far that the constraints still hold.
"""

from __future__ import annotations

import torch
from torch import Tensor

from solver._program import pointwise
from solver._sparse import BlockJacobian

from ..plan import Plan
from . import rows
from .blocks import by_entry

_PASSES = 2  # Each reaches one constraint further: from a position to its speed, and from that to a force or a mass.
_SLACK = 100.0  # The mean stands within this factor of the implied scales, which vary with curved constraints' slopes.


def completed(own: Tensor, diagonal: Tensor, mean: Tensor, plan: Plan, squares: BlockJacobian) -> Tensor:
    """(B, N): the `own` metric of the free coordinates, with its zeros filled. `diagonal` is that of JᵀJ, which fixed
    coordinates have too, and `squares` holds those of the constraints' Jacobian alone.

    An unknown's constraints together bound its scale from above. Only the softest bounds it from below, since one that
    is nearly flat in the other unknowns, or is not active, implies any stiffness.
    """
    nothing = [own.new_empty(*x.shape[:2], 0) for x in squares.blocks]
    reciprocals = by_entry(_reciprocal, squares)
    upper = metric = _or_else(own, diagonal)

    def compliance(metric: Tensor) -> Tensor:
        return rows.gather(plan, squares.matvec(_reciprocal(metric)))

    for _ in range(_PASSES):
        upper = _or_else(upper, squares.rmatvec(rows.spread(plan, _reciprocal(compliance(upper)), nothing)))
        softness = reciprocals.rmatvec(rows.spread(plan, compliance(metric), nothing))
        metric = _filled(own, diagonal, mean, lower := _reciprocal(softness), upper, 1.0)
    return _filled(own, diagonal, mean, lower, upper, _SLACK)


@pointwise
def _or_else(x: Tensor, default: Tensor) -> Tensor:
    return torch.where(x > 0, x, default)


@pointwise
def _reciprocal(x: Tensor) -> Tensor:
    return torch.where(x > 0, 1 / x, 0)


@pointwise
def _filled(own: Tensor, diagonal: Tensor, mean: Tensor, lower: Tensor, upper: Tensor, slack: float) -> Tensor:
    """A fixed coordinate's scale only adds to the allowance for round-off, so it gets the lesser of two."""
    near = torch.where((upper > 0) & upper.isfinite(), mean.clamp(lower / slack, upper * slack), mean)
    return torch.where(own > 0, own, torch.where(diagonal > 0, diagonal.minimum(mean), near))
