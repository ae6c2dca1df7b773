"""Positions in arrays as an input, so that one objective serves any graph."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from solver.geometry import Variable

ABSENT = -1


class Index(Variable):
    """Named positions in an `Array`. A call may replace them by name, with any number of others:

        i, j = th.Index(first, "i"), th.Index(second, "j")
        objective.add(th.Between(poses[i], poses[j], measured, weight))
        layer({"poses": ..., "measured": ..., "i": new_first, "j": new_second})

    An integer tensor of shape (K,) is one graph for the whole batch. One of shape (B, K) is a graph for each batch
    element, in which -1 marks a cost that is absent, whatever its data holds.
    """

    def __init__(self, tensor: Tensor | Any, name: str | None = None) -> None:
        super().__init__(tensor, name)
        self.update(tensor)

    def update(self, data: Tensor | Variable | Any, batch_ignore_mask: Tensor | None = None) -> None:
        """Holds these positions from now on. They are checked against the arrays when they are used."""
        if batch_ignore_mask is not None:
            raise ValueError(f"Index {self.name!r} is replaced as a whole; leave out batch_ignore_mask.")
        data = data.tensor if isinstance(data, Variable) else data
        try:
            tensor = data if isinstance(data, Tensor) else torch.as_tensor(data, device="cpu")  # Not the default one.
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(
                f"Index {self.name!r} cannot be made a tensor: {error}. Give integers of shape (K,), or of shape "
                "(B, K) with the shorter graphs padded by -1."
            ) from None
        inexact = tensor.is_floating_point() or tensor.is_complex() or tensor.dtype is torch.bool
        if tensor.ndim not in (1, 2) or (inexact and tensor.numel()):
            raise ValueError(
                f"Index {self.name!r} holds integers of shape (K,), or (B, K) for a graph in each batch element, but "
                f"got {tensor.dtype} of shape {tuple(tensor.shape)}."
            )
        self.tensor = tensor.long()

    def to(self, *args: Any, **kwargs: Any) -> None:
        """Does nothing, since graphs are analysed on the host."""

    def _on_host(self) -> np.ndarray:
        return self.tensor.numpy(force=True)

    def _rows_in(self, array: str, size: int) -> np.ndarray:
        """A checked copy of the positions. Where all batch elements have one whole graph, it is that, (K,)."""
        rows = self._on_host()
        least = ABSENT if rows.ndim == 2 else 0
        if rows.size and (rows.min() < least or rows.max() >= size):
            place = np.argwhere((rows < least) | (rows >= size))[0].tolist()
            hint = " An absent cost is -1 in an index of shape (B, K)." if rows[tuple(place)] < 0 else ""
            raise IndexError(
                f"Index {self.name!r} holds {rows[tuple(place)]} at {place}, which is out of range for array {array!r} "
                f"of {size} elements. Give the array and its indices in the same call.{hint}"
            )
        shared = rows.ndim == 2 and len(rows) and (rows == rows[0]).all() and ABSENT not in rows[0]
        return (rows[0] if shared else rows).copy()
