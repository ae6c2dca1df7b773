"""The native supernodal Cholesky factorisation."""

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from solver import _cuda
from solver._missing import REMEDY

from .. import backend, memory, symbolic
from ..factor import Factor, check_arguments, through_cpu
from ..matrix import BlockHessian, Matrix, contiguous

NOT_BUILT = f"the native extension solver._sparse._native is not built; {REMEDY}"


class _SupernodalFactor(Factor):
    def __init__(
        self,
        matrix: Matrix,
        damping: Tensor | None,
        fixed: Tensor | None,
        tolerance: float,
        kernels: backend.Cholesky,
        values: Tensor,
    ) -> None:
        self._kernels, self._tolerance = kernels, tolerance
        self._storage: Tensor | None = values
        singular = values.new_empty(matrix.batch, matrix.pattern.size, dtype=torch.bool)
        super().__init__(matrix, singular, singular.new_empty(matrix.batch))
        self._factor(matrix, damping, fixed, self.singular, self.ok)()

    def _factor(
        self, matrix: Matrix, damping: Tensor | None, fixed: Tensor | None, singular: Tensor, ok: Tensor
    ) -> Callable[[], None]:
        return partial(
            self._kernels.factor,
            contiguous(matrix.blocks),
            isinstance(matrix, BlockHessian),
            None if damping is None else damping.contiguous(),
            None if fixed is None else fixed.contiguous(),
            self._tolerance,
            self._values,
            singular,
            ok,
            self.batch,
            torch.get_num_threads(),
        )

    @cached_property
    def _flags(self) -> tuple[Tensor, Tensor] | None:
        """Those of a renewal, since callers may still hold `singular` and `ok`. Reading them would stall a GPU."""
        healthy = _cuda.on_host(self.ok) and all(self.ok.tolist())
        return (torch.empty_like(self.singular), torch.empty_like(self.ok)) if healthy else None

    def renewal(
        self, matrix: Matrix, damping: Tensor | None, fixed: Tensor | None, tolerance: float
    ) -> Callable[[], bool] | None:
        # Where no pivot is pinned, any lower tolerance gives the same factor.
        if tolerance > self._tolerance or not self._suits(matrix) or self._flags is None:
            return None
        launch, ok = self._factor(matrix, damping, fixed, *self._flags), self._flags[1]

        def renew() -> bool:
            launch()
            return all(ok.tolist())

        return renew

    def _suits(self, matrix: Matrix) -> bool:
        """Whether its storage would do for `matrix`, and no backward pass needs it."""
        fits = self.pattern is matrix.pattern and self.batch == matrix.batch and self.dtype == matrix.dtype
        return fits and self.device == matrix.device and not self.in_graph

    @property
    def _values(self) -> Tensor:
        if self._storage is None:
            raise RuntimeError("this factor was passed as `reuse`, and a later one has its storage")
        return self._storage

    def release(self, matrix: Matrix) -> Tensor | None:
        """Gives up the storage, if it suits `matrix`."""
        if not self._suits(matrix):
            return None
        values, self._storage = self._storage, None
        return values

    def solver(self, rhs: Tensor) -> Callable[[], Tensor]:
        rhs = rhs.contiguous()
        x = torch.empty_like(rhs)
        launch = partial(self._kernels.solve, self._values, rhs, x, self.batch, torch.get_num_threads())

        def solve() -> Tensor:
            launch()
            return x

        return solve

    def _solve(self, rhs: Tensor) -> Tensor:
        return self.solver(rhs)()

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
    return _SupernodalFactor(matrix, damping, fixed, tolerance, kernels, values)
