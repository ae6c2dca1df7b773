"""Data as large as a map, of which all the costs that see the same values share one copy."""

from __future__ import annotations

import weakref
from collections.abc import Iterable

import torch
from torch import Tensor

from .captures import same_values, version_of


class Snapshot:
    """A tensor's values when a cost brought it. Snapshots are compared by identity, as parts of a table's key."""

    def __init__(self, tensor: Tensor) -> None:
        self._source, self._version = weakref.ref(tensor), version_of(tensor)
        self._values = tensor.detach().clone(memory_format=torch.contiguous_format)

    @staticmethod
    def of(tensor: Tensor, known: Iterable[Snapshot]) -> Snapshot:
        """Values must be compared, since a write through NumPy or in inference mode leaves the version as it was."""
        version = version_of(tensor)
        alike = (old for old in known if old._source() is tensor and old._version == version)
        return next((old for old in alike if same_values(tensor, old._values)), None) or Snapshot(tensor)

    def rows(self, tensor: Tensor) -> Tensor:
        """(B or 1, 1, ...): the values, with the graph of the tensor that they were taken from."""
        connected = tensor.requires_grad and torch.is_grad_enabled()
        return (tensor.clone(memory_format=torch.contiguous_format) if connected else self._values).unsqueeze(1)
