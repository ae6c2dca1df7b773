"""The native supernodal Cholesky factorisation."""

import numpy as np
import torch
from torch import Tensor

from solver._missing import REMEDY

from . import backend, memory, symbolic
from .factor import Factor, check_arguments, through_cpu
from .matrix import BlockHessian, Matrix, contiguous

NOT_BUILT = f"the native extension solver.sparse._native is not built; {REMEDY}"


class _SupernodalFactor(Factor):
    def __init__(self, matrix: Matrix, kernels: backend.Cholesky, values: Tensor, singular: Tensor, ok: Tensor) -> None:
        super().__init__(matrix, singular, ok)
        self._kernels = kernels
        self._storage: Tensor | None = values

    @property
    def _values(self) -> Tensor:
        if self._storage is None:
            raise RuntimeError("this factor was passed as `reuse`, and a later one has its storage")
        return self._storage

    def release(self, matrix: Matrix) -> Tensor | None:
        """Gives up the storage, if it suits `matrix` and no backward pass needs it."""
        fits = self.pattern is matrix.pattern and self.batch == matrix.batch and self.dtype == matrix.dtype
        if self.in_graph or not fits or self.device != matrix.device:
            return None
        values, self._storage = self._storage, None
        return values

    def _solve(self, rhs: Tensor) -> Tensor:
        rhs = rhs.contiguous()
        x = torch.empty_like(rhs)
        self._kernels.solve(self._values, rhs, x, self.batch, torch.get_num_threads())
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
    reuse: Factor | None = None,
) -> Factor:
    """Native supernodal Cholesky, assembled straight into the factor's storage; see `Factoriser`.

    Tensors on a device that has no kernels go through the CPU.
    """
    check_arguments(matrix, damping, fixed, tolerance)
    pattern, batch, device = matrix.pattern, matrix.batch, matrix.device
    if not backend.serves(device):
        if not symbolic.BUILT:
            raise RuntimeError(NOT_BUILT)
        return through_cpu(block_cholesky, matrix, damping, fixed, tolerance)
    values = reuse.release(matrix) if isinstance(reuse, _SupernodalFactor) else None
    if values is None and pattern.size > symbolic.SMALL:
        memory.require(
            batch * symbolic.ordering(pattern).nonzeros * matrix.dtype.itemsize,
            device,
            f"the sparse factor of {pattern.size:,} unknowns at batch size {batch}",
            "use ConjugateGradientSolver, or a smaller batch",
        )
    kernels = backend.cholesky(pattern, device)
    if values is None:
        values = torch.empty(batch, kernels.storage, dtype=matrix.dtype, device=device)
    singular = torch.empty(batch, pattern.size, dtype=torch.bool, device=device)
    ok = torch.empty(batch, dtype=torch.bool, device=device)
    kernels.factor(
        contiguous(matrix.blocks),
        isinstance(matrix, BlockHessian),
        None if damping is None else damping.contiguous(),
        None if fixed is None else fixed.contiguous(),
        tolerance,
        values,
        singular,
        ok,
        batch,
        torch.get_num_threads(),
    )
    return _SupernodalFactor(matrix, kernels, values, singular, ok)
