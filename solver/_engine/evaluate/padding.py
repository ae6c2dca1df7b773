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


def _donors(mask: Tensor) -> tuple[Tensor, Tensor]:
    """For each batch element, the element and the member of an instance that is not padding."""
    # The donor is of the same element wherever possible, since it must suit the unknowns that instances share.
    empty = mask.all(1)
    elements = torch.where(empty, empty.byte().argmin(), torch.arange(len(mask), device=mask.device))
    return elements, mask.byte().argmin(1)[elements]


def _rows(x: Tensor, index: Tensor | None, elements: Tensor, members: Tensor) -> Tensor:
    """Those that these instances read in an input whose first two axes have been joined."""
    rows = members * (x.shape[1] > 1) if index is None else index.to(members.device)[members]
    return rows + elements * (x.shape[1] if len(x) > 1 else 0)


def of_donors(mask: Tensor, operands: Operands) -> Operands:
    """Each element's donor, twice if the group has several costs. That shows how the function behaves."""
    donors, count, tensors = _donors(mask), min(operands.count, 2), []
    for x, index in zip(operands.tensors, operands.indices):
        if index is not None or x.shape[:2] != (1, 1):
            own = index is not None or x.shape[1] > 1
            x = x.flatten(0, 1)[_rows(x, index, *donors)][:, None]
            x = torch.cat([x] * count, 1) if own else x
        tensors.append(x)
    return Operands(tuple(tensors), (None,) * len(tensors), operands.batch, count)


def redirected(mask: Tensor, operands: Operands) -> Operands:
    """All the instances as one batch element, with indices that send padding to its donor. Nothing is copied."""
    own = torch.arange(len(mask), device=mask.device)[:, None], torch.arange(operands.count, device=mask.device)
    instances = [torch.where(mask, donor[:, None], i).flatten() for donor, i in zip(_donors(mask), own)]
    indices = tuple([_rows(x, index, *instances) for x, index in zip(operands.tensors, operands.indices)])
    return Operands(tuple([x.flatten(0, 1)[None] for x in operands.tensors]), indices, 1, mask.numel())


def filled(mask: Tensor, operands: Operands) -> Operands:
    """Each instance's inputs, or a donor's. If all is padding, they are ones."""
    donors, empty, tensors = _donors(mask), mask.all(1), []
    for x in operands.gathered():
        if x.shape[:2] != (1, 1):
            donor = x.detach().expand(*mask.shape, *x.shape[2:])[donors][:, None]
            x = select(mask if x.shape[1] > 1 else empty[:, None], donor, x)
        tensors.append(torch.where(empty.all(), x.new_ones(()), x))
    return operands._replace(tensors=tuple(tensors), indices=(None,) * len(tensors))


def cleared(mask: Tensor | None, result: Tensor) -> Tensor:
    return result if mask is None else select(mask, 0, result)
