"""The CUDA kernels behind the interfaces of `backend`. Each object holds one pattern's tables on one device."""

import numpy as np
import torch
from torch import Tensor

from solver import _cuda

from . import memory, symbolic
from .pattern import Pattern

_SCRATCH_VALUES = 1 << 23  # Of a solve for several right-hand sides. That for a single one is smaller than the factor.


class Products:
    def __init__(self, pattern: Pattern, device: torch.device) -> None:
        columns = [pattern.columns(g).numpy().astype(np.int32) for g in range(len(pattern.groups))]
        self._device = device
        with _cuda.queue(device) as queue:
            self._native = _cuda.extension().Products(queue, pattern.size, columns)

    def matvec(self, blocks: list[Tensor], x: Tensor, out: list[Tensor], batch: int, threads: int) -> None:
        with _cuda.queue(self._device) as queue:
            self._native.matvec(queue, blocks, x, out, batch)

    def rmatvec(
        self,
        blocks: list[Tensor],
        residuals: list[Tensor],
        gradient: Tensor | None,
        diagonal: Tensor | None,
        batch: int,
        threads: int,
    ) -> None:
        with _cuda.queue(self._device) as queue:
            self._native.rmatvec(queue, blocks, residuals, gradient, diagonal, batch)


class Cholesky:
    def __init__(self, pattern: Pattern, device: torch.device) -> None:
        shapes = np.array([[len(group), width] for group, width in zip(pattern.groups, pattern.widths)], np.int64)
        self._device, self._size = device, pattern.size

        def note_tables(size: int) -> None:
            self.table_bytes = size
            self._require(0)

        with _cuda.queue(device) as queue:
            self._native = _cuda.extension().Cholesky(queue, shapes, symbolic.analyse(pattern, True), note_tables)
        self.storage: int = self._native.storage
        self.levels: int = self._native.levels

    def _require(self, factor_bytes: int) -> None:
        purpose = f"the sparse factor of {self._size:,} unknowns, with its tables,"
        remedy = "use ConjugateGradientSolver, or a smaller batch"
        memory.require(self.table_bytes + factor_bytes, self._device, purpose, remedy)

    def factor(
        self,
        blocks: list[Tensor],
        hessians: list[Tensor],
        damping: Tensor | None,
        fixed: Tensor | None,
        tolerance: float,
        values: Tensor,
        singular: Tensor,
        ok: Tensor,
        batch: int,
        threads: int,
    ) -> None:
        self._require(values.nbytes)
        with _cuda.queue(self._device) as queue:
            self._native.factor(queue, blocks, hessians, damping, fixed, tolerance, values, singular, ok, batch)

    def solve(self, values: Tensor, rhs: Tensor, x: Tensor, batch: int, threads: int) -> None:
        with _cuda.queue(self._device) as queue:
            self._native.solve(queue, values, rhs, x, batch, _SCRATCH_VALUES)
