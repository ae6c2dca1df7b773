"""The adjoint of reading a table. A program gives the cotangent and the address of each read, and they are added
into the table's gradient here, in a fixed order."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from solver import _cuda
from solver._program.extension import native
from solver._program.rows import take_rows
from solver._program.scalars import ZERO


class Reads:
    """The reads of one table that have a cotangent. Each is at one of a few addresses, plus a fixed offset.

    Attributes:
        cotangents, addresses: The nodes that the adjoint program must output.
    """

    def __init__(self, cotangents: np.ndarray, addresses: np.ndarray, offsets: np.ndarray) -> None:
        kept = np.flatnonzero(cotangents != ZERO)
        kept = kept[offsets[kept].argsort(kind="stable")]  # Neighbours in the table are then added together.
        self.cotangents = cotangents[kept]
        self.addresses, which = np.unique(addresses[kept], return_inverse=True)
        self._places = np.stack([which, offsets[kept]])
        self._on_device: dict[torch.device, Tensor] = {}

    def gradient(self, cotangents: Tensor, addresses: Tensor, shape: torch.Size, index: Tensor | None) -> Tensor:
        """That of an operand of this shape and index, from the program's (batch, count, any) outputs."""
        device, (elements, rows) = cotangents.device, shape[:2]
        if device not in self._on_device:
            with torch.inference_mode(False):
                self._on_device[device] = torch.as_tensor(self._places, device=device)
        row = torch.arange(rows, device=device) if index is None else index.to(device)
        firsts = (torch.arange(elements, device=device)[:, None] * rows + row) * math.prod(shape[2:])
        firsts = firsts.expand(cotangents.shape[:2]).contiguous()
        return _Add.apply(cotangents, _Places(addresses.detach(), firsts, *self._on_device[device]), shape)


class _Places(NamedTuple):
    """Where each instance's reads were."""

    addresses: Tensor  # (batch, count, addresses), as csrc/program/lookup.h encodes them.
    firsts: Tensor  # (batch, count): where the instance's table starts in the operand.
    which: Tensor  # (reads,): of the addresses.
    offsets: Tensor  # (reads,)

    def flat(self) -> tuple[Tensor, Tensor]:
        """(batch, count, reads): the place in the flattened operand, and whether the read was outside its table."""
        starts = self.addresses.view(torch.int32 if self.addresses.dtype is torch.float32 else torch.int64)
        starts = starts.index_select(2, self.which)
        return starts.clamp(min=0) + self.firsts[..., None] + self.offsets, starts < 0


class _Add(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, cotangents: Tensor, places: _Places, shape: torch.Size) -> Tensor:
        ctx.places, total = places, cotangents.new_empty(shape)
        if _cuda.serves(total.device):  # Unlike index_add, this sorts its terms, and uses no atomics.
            flat, outside = places.flat()
            total.zero_().view(-1).index_put_((flat,), cotangents.masked_fill(outside, 0), accumulate=True)
        else:
            native.add_reads(cotangents, *places, total)
        return total

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None, None]:
        flat, outside = ctx.places.flat()
        return take_rows(cotangent.reshape(1, -1), flat.flatten()).view(flat.shape).masked_fill(outside, 0), None, None
