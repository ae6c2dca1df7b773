"""Data as large as a map, of which all the costs that see the same values share one copy."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import Tensor

from .captures import same_values


class _StandIn(torch.autograd.Function):
    """The values, with the graph of a tensor that equals them."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, tensor: Tensor) -> Tensor:
        return values.detach()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[None, Tensor]:
        return None, cotangent


class Snapshot:
    """A tensor's values when a cost brought it. Snapshots are compared by identity, as parts of a table's key."""

    def __init__(self, tensor: Tensor) -> None:
        self._address, self._values = tensor.data_ptr(), tensor.detach().clone(memory_format=torch.contiguous_format)

    @staticmethod
    def of(tensor: Tensor, known: Iterable[Snapshot]) -> Snapshot:
        """The newest of the `known` ones from the same memory, if it still has these values, or else a new one.
        A version counter would not see a write through NumPy or in inference mode."""
        last = next((old for old in known if old._address == tensor.data_ptr()), None)
        return last if last is not None and same_values(tensor, last._values) else Snapshot(tensor)

    def rows(self, tensor: Tensor) -> Tensor:
        """(B or 1, 1, ...): the values, differentiated as the tensor that has them."""
        return _StandIn.apply(self._values, tensor).unsqueeze(1)


def graph_of(tensor: Tensor) -> Hashable:
    """Equal for tensors whose gradients go to the same place."""
    if not (tensor.requires_grad and torch.is_grad_enabled()):
        return None
    edge = torch.autograd.graph.get_gradient_edge(tensor)
    return edge.node, edge.output_nr
