"""The adjoint of reading a table. A program gives the cotangent and the address of each read, and they are added
into the table's gradient here, in a fixed order."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from solver._program.scalars import ZERO


class Reads:
    """The reads of one table that have a cotangent. Each is at one of a few addresses, plus a fixed offset.

    Attributes:
        cotangents, addresses: The nodes that the adjoint program must output.
    """

    def __init__(self, cotangents: np.ndarray, addresses: np.ndarray, offsets: np.ndarray) -> None:
        kept = cotangents != ZERO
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
        which, offsets = self._on_device[device]
        starts = addresses.detach().view(torch.int32 if addresses.dtype is torch.float32 else torch.int64)
        row = torch.arange(rows, device=device) if index is None else index.to(device)
        first = (torch.arange(elements, device=device)[:, None] * rows + row) * math.prod(shape[2:])
        which = which.expand(cotangents.shape)
        places = (starts.clamp(min=0) + first[..., None]).gather(2, which).add_(offsets).flatten()
        terms = cotangents.masked_fill((starts < 0).gather(2, which), 0).flatten()
        total = cotangents.new_zeros(shape)
        # Each of the two is the one that uses no atomics on its device.
        if total.is_cpu:
            total.view(-1).scatter_add_(0, places, terms)
        else:
            total.view(-1).index_put_((places,), terms, accumulate=True)
        return total
