"""Instances of zero weight, whose inputs may be NaN.

A zero cotangent would not stop that NaN, so they are evaluated on another instance's inputs, and the result is cleared.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ..plan import Operands, per_element


class Padding(NamedTuple):
    mask: Tensor  # (batch, count)
    donors: tuple[Tensor, Tensor] | None  # For each batch element, an element and instance. None: all is padding.

    @staticmethod
    def of(mask: Tensor | None, batch: int, count: int) -> Padding | None:
        if mask is None or not mask.any():
            return None
        mask = mask.expand(batch, count)
        if mask.all():
            return Padding(mask, None)
        # The donor is of the same element wherever possible, since it must suit the unknowns that instances share.
        empty = mask.all(1)
        elements = torch.where(empty, empty.byte().argmin(), torch.arange(batch, device=mask.device))
        return Padding(mask, (elements, mask.byte().argmin(1)[elements]))

    def fill(self, operands: Operands) -> Operands:
        tensors = []
        for x in operands.gathered():
            if self.donors is None:
                x = torch.ones_like(x)
            elif x.shape[:2] != (1, 1):
                mask = self.mask if x.shape[1] > 1 else self.mask.all(1, keepdim=True)
                donor = x.detach().expand(*self.mask.shape, *x.shape[2:])[self.donors][:, None]
                x = torch.where(per_element(mask, x), donor, x)
            tensors.append(x)
        return operands._replace(tensors=tuple(tensors), indices=(None,) * len(tensors))


def cleared(padding: Padding | None, result: Tensor) -> Tensor:
    if padding is None:
        return result
    if padding.donors is None:
        return torch.zeros_like(result)
    return result.masked_fill(per_element(padding.mask, result), 0)
