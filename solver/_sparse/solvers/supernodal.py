"""The native supernodal Cholesky factorisation."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from solver import _cuda
from solver._missing import REMEDY

from .. import backend, memory, symbolic
from ..factor import Factor, check_arguments, through_cpu
from ..matrix import BlockHessian, Matrix
from ..pattern import Pattern

NOT_BUILT = f"the native extension solver._sparse._native is not built; {REMEDY}"


class NativeFactor(Factor):
    """Of the matrix or, given a Jacobian and `hessians` too, of their sum."""

    def __init__(
        self,
        kernels: backend.Factoring,
        matrix: Matrix,
        damping: Tensor | None,
        fixed: Tensor | None,
        tolerance: float,
        hessians: Sequence[Tensor] = (),
    ) -> None:
        like, batch = matrix.stored[0], matrix.batch
        singular = like.new_empty(batch, matrix.pattern.size, dtype=torch.bool)
        super().__init__(matrix, singular, singular.new_empty(batch))
        self._kernels, self._values = kernels, like.new_empty(batch, kernels.storage)
        blocks, added = matrix.for_kernels(), matrix.for_kernels(hessians)
        kernels.factor(
            *(([], blocks) if isinstance(matrix, BlockHessian) else (blocks, added)),
            None if damping is None else damping.contiguous(),
            None if fixed is None else fixed.contiguous(),
            tolerance,
            self._values,
            self.singular,
            self.ok,
            batch,
            torch.get_num_threads(),
        )

    def _solve(self, rhs: Tensor) -> Tensor:
        x = rhs.new_empty(*rhs.shape)
        self._kernels.solve(self._values, rhs.contiguous(), x, self.batch, torch.get_num_threads())
        return x

    def _inverse_blocks(self, blocks: np.ndarray, size: int) -> Tensor:
        if not isinstance(self._kernels, backend.Inverting):
            return super()._inverse_blocks(blocks, size)
        out, scratch = self._values.new_empty(self.batch, len(blocks), size, size), torch.empty_like(self._values)
        self._kernels.invert(self._values, blocks, scratch, out, self.batch, torch.get_num_threads())
        return out


def block_cholesky(
    matrix: Matrix,
    damping: Tensor | None = None,
    *,
    fixed: Tensor | None = None,
    tolerance: float = 0.0,
    hessians: Sequence[Tensor] = (),
) -> Factor:
    """Native supernodal Cholesky, assembled straight into the factor's storage; see `Factoriser`.

    Tensors on a device that has no kernels go through the CPU. On any other, `hessians` may be given, which are
    added to a Jacobian's square.
    """
    check_arguments(matrix, damping, fixed, tolerance)
    if not backend.serves(matrix.device):
        if not symbolic.BUILT:
            raise RuntimeError(NOT_BUILT)
        return through_cpu(block_cholesky, matrix, damping, fixed, tolerance)
    if not isinstance(matrix.pattern, symbolic.AnyPattern):
        _require_room(matrix.pattern, matrix.batch, matrix.dtype, matrix.device)
    return NativeFactor(backend.cholesky(matrix.pattern, matrix.device), matrix, damping, fixed, tolerance, hessians)


def analysis_to_bind(pattern: Pattern, dtype: torch.dtype) -> Any:
    """With which the kernels that were recorded for `AnyPattern` serve this one."""
    _require_room(pattern, 1, dtype, torch.device("cpu"))
    return symbolic.analyse(pattern)


def _require_room(pattern: Pattern, batch: int, dtype: torch.dtype, device: torch.device) -> None:
    if pattern.size > symbolic.SMALL:
        memory.require(
            batch * symbolic.ordering(pattern, _cuda.serves(device)).nonzeros * dtype.itemsize,
            device,
            f"the sparse factor of {pattern.size:,} unknowns at batch size {batch}",
            "use ConjugateGradientSolver, or a smaller batch",
        )
