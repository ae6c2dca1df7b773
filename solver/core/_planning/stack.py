"""Moves values between variables and the one tensor in which the engine takes them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from solver._engine import ordinary
from solver.geometry import Variable

from ..array import Array, Selection, length, owner
from ..index import ABSENT


class Misshapen(Exception):
    """The variables' tensors do not fit together, or are no longer of the shape that was planned for."""


class Stack:
    """Distinct variables and arrays of one element shape, laid side by side as (B or 1, rows, *storage)."""

    def __init__(self, variables: Iterable[Variable]) -> None:
        self.variables = list(dict.fromkeys(map(owner, variables)))
        self.lengths = [length(v) for v in self.variables]
        self.offsets = dict(zip(self.variables, itertools.accumulate(self.lengths, initial=0)))
        self.rows = sum(self.lengths)
        first = self.variables[0]
        self.storage = first.tensor.shape[2 if isinstance(first, Array) else 1 :]
        self.has_arrays = any(isinstance(v, Array) for v in self.variables)

    def rows_of(self, variable: Variable) -> np.ndarray:
        """(K,), or (B, K) with -1 for what is absent."""
        rows = variable.rows if isinstance(variable, Selection) else np.arange(length(variable))
        offset = self.offsets[owner(variable)]
        return offset + rows if rows.ndim == 1 else np.where(rows == ABSENT, ABSENT, offset + rows)

    def rows_for(self, variables: Sequence[Variable], counts: Sequence[int]) -> np.ndarray:
        """The row of each instance, where variable i serves counts[i] instances: (K,), or (B, K) as for `rows_of`."""
        if not self.has_arrays:
            return np.array([self.offsets[v] for v in variables], np.int64).repeat(counts)
        parts = [self.rows_of(variable) for variable in variables]
        batch = np.broadcast_shapes(*{part.shape[:-1] for part in parts})
        rows = np.empty((*batch, sum(counts)), np.int64)
        for part, count, end in zip(parts, counts, itertools.accumulate(counts)):
            rows[..., end - count : end] = part
        return rows

    def gather(self) -> Tensor:
        try:
            if len(self.variables) == 1:
                stacked = _as_rows(self.variables[0])
            elif self.has_arrays:
                stacked = torch.cat(_broadcast([_as_rows(v) for v in self.variables]), dim=1)
            else:
                tensors = [v.tensor for v in self.variables]
                stacked = torch.cat(tensors)
                if stacked.shape[0] == self.rows:
                    stacked = stacked[None]
                elif stacked.shape[0] == self.rows * max(t.shape[0] for t in tensors):
                    stacked = stacked.unflatten(0, (self.rows, -1)).transpose(0, 1)
                else:
                    stacked = torch.stack(_broadcast(tensors), dim=1)
        except (RuntimeError, IndexError) as error:
            raise Misshapen(str(error)) from None
        if stacked.shape[1:] != (self.rows, *self.storage):
            raise Misshapen(f"{self.variables[0].name!r} has changed its shape")
        return ordinary(stacked).contiguous().resolve_neg()

    def split(self, stacked: Tensor) -> Sequence[Tensor]:
        """Each variable's part: contiguous, and free to be changed in place."""
        if len(self.variables) == 1:
            return [(stacked if self.has_arrays else stacked[:, 0]).clone(memory_format=torch.contiguous_format)]
        if not self.has_arrays and len(stacked):
            # Unlike `unbind`, this gives no views in autograd's eyes. It is safe since nothing else holds the copy.
            rows = stacked.transpose(0, 1).clone(memory_format=torch.contiguous_format)
            return rows.flatten(0, 1).unsafe_split(stacked.shape[0])
        parts = torch.ops.aten.split_with_sizes_copy.default(stacked, self.lengths, 1)
        return [part if isinstance(v, Array) else part[:, 0] for v, part in zip(self.variables, parts)]


def _as_rows(variable: Variable) -> Tensor:
    return variable.tensor if isinstance(variable, Array) else variable.tensor.unsqueeze(1)


def _broadcast(tensors: list[Tensor]) -> list[Tensor]:
    batch = max({t.shape[0] for t in tensors} - {1}, default=1)
    return [t if t.shape[0] == batch else t.expand(batch, *t.shape[1:]) for t in tensors]
