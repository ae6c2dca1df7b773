"""Instances of zero weight, whose inputs may be NaN.

Their results are cleared. A zero cotangent would not stop that NaN, so where it matters they are evaluated on another
instance's inputs.
"""

from __future__ import annotations

import torch
from torch import Tensor

from solver._program import select

from ..plan import Operands


def padding_mask(weightless: Tensor | None, batch: int, count: int) -> Tensor | None:
    """bool (batch, count), or None if no instance is padding."""
    return None if weightless is None or not weightless.any() else weightless.expand(batch, count)


def filled(mask: Tensor, operands: Operands) -> Operands:
    """Each instance's inputs, or a donor's. If all is padding, they are ones."""
    # The donor is of the same element wherever possible, since it must suit the unknowns that instances share.
    empty = mask.all(1)
    elements = torch.where(empty, empty.byte().argmin(), torch.arange(len(mask), device=mask.device))
    donors, tensors = (elements, mask.byte().argmin(1)[elements]), []
    for x in operands.gathered():
        if x.shape[:2] != (1, 1):
            donor = x.detach().expand(*mask.shape, *x.shape[2:])[donors][:, None]
            x = select(mask if x.shape[1] > 1 else empty[:, None], donor, x)
        tensors.append(torch.where(empty.all(), x.new_ones(()), x))
    return operands._replace(tensors=tuple(tensors), indices=(None,) * len(tensors))


def cleared(mask: Tensor | None, result: Tensor) -> Tensor:
    return result if mask is None else select(mask, 0, result)
