"""The kernels of `backend` for a fused program (see solver/_program/fusion.py): dense, and unrolled into scalars."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from solver._program import Scalars

from .pattern import Pattern


class Unrolled:
    """Its arguments are placeholders. The factor is L, whose diagonal holds 1 / L_jj, or 0 for a pinned coordinate."""

    def __init__(self, pattern: Pattern) -> None:
        self._size, self.storage = pattern.size, pattern.size**2
        self._columns = [pattern.columns(g).numpy() for g in range(len(pattern.groups))]

    def _transposed(self, blocks: list[Any]) -> Scalars:
        """Jᵀ, (N, M). The graph drops whatever involves its zeros."""
        parts = []
        for block, columns in zip(map(_read, blocks), self._columns):
            costs, dense = np.arange(len(columns)), block.lift(np.zeros((self._size, *block.shape[:2])))
            for j in range(block.shape[2]):  # One by one, since a cost may touch an unknown twice.
                dense[columns[:, j], costs] = dense[columns[:, j], costs] + block[:, :, j]
            parts.append(dense.nodes.reshape(self._size, -1))
        return Scalars(dense.graph, np.hstack(parts))

    def matvec(self, blocks: list[Any], x: Any, out: list[Any], batch: int, threads: int) -> None:
        for block, columns, product in zip(blocks, self._columns, out):
            _read(product)[...] = (_read(block) * _read(x)[columns[:, None]]).sum()

    def rmatvec(
        self, blocks: list[Any], residuals: list[Any], gradient: Any, diagonal: Any, batch: int, threads: int
    ) -> None:
        columns = self._transposed(blocks)
        if gradient is not None:
            stacked = Scalars(columns.graph, np.concatenate([_read(r).nodes.ravel() for r in residuals]))
            _read(gradient)[...] = (columns * stacked).sum()
        if diagonal is not None:
            _read(diagonal)[...] = (columns * columns).sum()

    def factor(
        self,
        blocks: list[Any],
        hessians: list[Any],
        damping: Any,
        fixed: Any,
        tolerance: float,
        values: Any,
        singular: Any,
        ok: Any,
        batch: int,
        threads: int,
    ) -> None:
        assert not hessians
        columns, lower, flags = self._transposed(blocks), self._lower(values), _read(singular)
        for j in range(self._size):
            column = (columns[j:] * columns[j]).sum()
            if damping is not None:
                column[0] = column[0] + _read(damping)[j]
            threshold = (tolerance * abs(column[0])).apply("Max", torch.finfo(values.dtype).tiny)
            column = column - (lower[j:, :j] * lower[j, :j]).sum()
            sound, free = column[0] > threshold, column.lift(1) if fixed is None else ~_read(fixed)[j]
            scale = 1 / column[0].apply("Sqrt")
            column = column * scale
            column[0] = scale
            lower[j:, j], flags[j] = (sound & free).select(column, 0), free & ~sound
        _read(ok)[...] = flags.sum().equals(0)

    def solve(self, values: Any, rhs: Any, x: Any, batch: int, threads: int) -> None:
        lower, known, result = self._lower(values), _read(rhs), _read(x)
        for j in range(self._size):
            result[j] = lower[j, j].select((known[j] - (lower[j, :j] * result[:j]).sum()) * lower[j, j], 0)
        for j in reversed(range(self._size)):
            result[j] = lower[j, j].select((result[j] - (lower[j + 1 :, j] * result[j + 1 :]).sum()) * lower[j, j], 0)

    def _lower(self, values: Any) -> Scalars:
        return _read(values.reshape(1, self._size, self._size))


def _read(placeholder: Any) -> Scalars:
    return placeholder.recorder.read(placeholder)
