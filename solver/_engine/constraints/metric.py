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

_PASSES = 2  # Each reaches one constraint further: from a position to its speed, and from that to a force or a mass.
# The mean stands within this factor of the implied scale, which varies much with the slopes of curved constraints.
_SLACK = 1e3


def completed(own: Tensor, mean: Tensor, plan: Plan, squares: BlockJacobian) -> Tensor:
    """(B, N): the `own` metric, with its zeros filled. `squares` holds those of the constraints' Jacobian alone."""
    implied, nothing = own, [own.new_empty(*x.shape[:2], 0) for x in squares.blocks]
    for _ in range(_PASSES):
        compliance = rows.gather(plan, squares.matvec(_reciprocal(implied)))
        implied = or_else(implied, squares.rmatvec(rows.spread(plan, _reciprocal(compliance), nothing)))
    return _filled(own, implied, mean)


@pointwise
def or_else(x: Tensor, default: Tensor) -> Tensor:
    return torch.where(x > 0, x, default)


@pointwise
def _reciprocal(x: Tensor) -> Tensor:
    return torch.where(x > 0, 1 / x, 0)


@pointwise
def _filled(own: Tensor, implied: Tensor, mean: Tensor) -> Tensor:
    near = torch.where((implied > 0) & implied.isfinite(), mean.clamp(implied / _SLACK, implied * _SLACK), mean)
    return torch.where(own > 0, own, near)
