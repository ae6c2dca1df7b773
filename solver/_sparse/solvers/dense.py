"""Dense factorisers, in torch, for any device."""

import torch
from torch import Tensor

from .. import backend, memory, symbolic
from ..factor import Factor, check_arguments
from ..matrix import BlockJacobian, Matrix
from .supernodal import NativeFactor, block_cholesky

DENSE_COPIES = 3  # The matrix, its factor, and a temporary of the same size.
_COLUMN_ERROR = 16  # Epsilons, as in csrc/cholesky/qr.cpp.
# Columns. From 150 on MKL's LU starts threads of its own. Inside torch's loop over a batch it then hangs or gives
# nonsense, once `torch.set_num_threads` has been called.
_THREADED_LU = 128


class _CholeskyFactor(Factor):
    """`lower` has the identity's rows and columns at the `pinned` coordinates."""

    def __init__(self, matrix: Matrix, lower: Tensor, pinned: Tensor, fixed: Tensor | None) -> None:
        super().__init__(matrix, pinned if fixed is None else pinned & ~fixed)
        self._lower, self._pinned = lower, pinned

    def _columns(self, x: Tensor) -> Tensor:
        return (x if x.ndim == 3 else x[..., None]).masked_fill(self._pinned[..., None], 0)

    def _result(self, x: Tensor, like: Tensor) -> Tensor:
        return self._columns(x).reshape(like.shape)

    def _solve(self, rhs: Tensor) -> Tensor:
        half = torch.linalg.solve_triangular(self._lower, self._columns(rhs), upper=False)
        return self._result(torch.linalg.solve_triangular(self._lower.mT, self._columns(half), upper=True), rhs)


class _LuFactor(_CholeskyFactor):
    def __init__(self, matrix: Matrix, system: Tensor, lower: Tensor, pinned: Tensor, fixed: Tensor | None) -> None:
        super().__init__(matrix, lower, pinned, fixed)
        system = _delete(system, pinned)
        parts = system.split(1) if system.is_cpu and system.shape[1] >= _THREADED_LU else [system]
        self._lu, self._pivots = map(torch.cat, zip(*[torch.linalg.lu_factor_ex(part)[:2] for part in parts]))

    def _solve(self, rhs: Tensor) -> Tensor:
        return self._result(torch.linalg.lu_solve(self._lu, self._pivots, self._columns(rhs)), rhs)


def dense_cholesky(
    matrix: Matrix, damping: Tensor | None = None, *, fixed: Tensor | None = None, tolerance: float = 0.0
) -> Factor:
    """Cholesky of the dense matrix; see `Factoriser`."""
    if matrix.pattern.size <= symbolic.SMALL and backend.serves(matrix.device):
        # One native call, with no reordering at this size, costs less than torch's dozen.
        return block_cholesky(matrix, damping, fixed=fixed, tolerance=tolerance)
    with torch.no_grad():
        system = _assemble(matrix, damping, fixed, tolerance)
        return _CholeskyFactor(matrix, *pinned_cholesky(system, _threshold(system, tolerance), fixed), fixed)


def dense_lu(
    matrix: Matrix, damping: Tensor | None = None, *, fixed: Tensor | None = None, tolerance: float = 0.0
) -> Factor:
    """LU of the dense matrix; see `Factoriser`. Row exchanges hide definiteness, so Cholesky decides what to pin."""
    with torch.no_grad():
        system = _assemble(matrix, damping, fixed, tolerance)
        return _LuFactor(matrix, system, *pinned_cholesky(system, _threshold(system, tolerance), fixed), fixed)


def dense_qr(
    matrix: BlockJacobian, damping: Tensor | None = None, *, fixed: Tensor | None = None, tolerance: float = 0.0
) -> Factor:
    """QR of J with the damping's root below it, by modified Gram-Schmidt, as in csrc/cholesky/qr.h; see `Factoriser`.

    Torch's own QR cannot leave out a column, which pinning needs.
    """
    check_arguments(matrix, damping, fixed, tolerance)
    if kernels := backend.qr(matrix.pattern, matrix.device):
        return NativeFactor(kernels, matrix, damping, fixed, tolerance)
    with torch.no_grad():
        columns = matrix.to_dense().mT
        if damping is not None:
            columns = torch.cat([columns, damping.sqrt().diag_embed()], dim=2)
        diagonal, error = columns.square().sum(2), _COLUMN_ERROR * torch.finfo(columns.dtype).eps
        lower, multiples = columns.new_zeros(*diagonal.shape, diagonal.shape[1]), diagonal.sqrt().diag_embed()
        pinned = torch.zeros_like(diagonal, dtype=torch.bool) if fixed is None else fixed.clone()
        for j in range(diagonal.shape[1]):
            pivot, noise = columns[:, j].square().sum(1, keepdim=True), (error * multiples[:, j]).square().sum(1)
            pinned[:, j] |= ~(pivot[:, 0] > noise.maximum(tolerance * diagonal[:, j]))
            unit = (columns[:, j] / pivot.sqrt()).masked_fill(pinned[:, j, None], 0)
            lower[:, j:, j] = (columns[:, j:] * unit[:, None]).sum(2)
            columns[:, j:] -= lower[:, j:, j, None] * unit[:, None]
            per_unit = (multiples[:, j] / pivot.sqrt()).masked_fill(pinned[:, j, None], 0)
            multiples[:, j:] -= lower[:, j:, j, None] * per_unit[:, None]
        return _CholeskyFactor(matrix, _delete(lower, pinned), pinned, fixed)


def _assemble(matrix: Matrix, damping: Tensor | None, fixed: Tensor | None, tolerance: float) -> Tensor:
    check_arguments(matrix, damping, fixed, tolerance)
    size = matrix.pattern.size
    memory.require(
        (DENSE_COPIES * matrix.batch * size**2 + matrix.gram_scratch()) * matrix.dtype.itemsize,
        matrix.device,
        f"a dense system of {size:,} unknowns at batch size {matrix.batch}",
        "use a sparse solver, such as BlockCholeskySolver, or a smaller batch",
    )
    system = matrix.gram()
    if damping is not None:
        system.diagonal(0, 1, 2).add_(damping)
    return system


def _delete(system: Tensor, coordinates: Tensor) -> Tensor:
    """Puts the identity's rows and columns at the marked coordinates, in place."""
    system.masked_fill_(coordinates[:, :, None], 0).masked_fill_(coordinates[:, None, :], 0)
    system.diagonal(0, 1, 2).masked_fill_(coordinates, 1)
    return system


def _threshold(system: Tensor, tolerance: float) -> Tensor:
    return tolerance * system.diagonal(0, 1, 2).abs()


def pinned_cholesky(system: Tensor, threshold: Tensor, fixed: Tensor | None) -> tuple[Tensor, Tensor]:
    """The factors of `system` (B, n, n), which is overwritten, and the (B, n) coordinates that are fixed or pinned."""
    if fixed is None:
        return _factor(system, threshold)
    lower, pinned = _factor(_delete(system, fixed), threshold.masked_fill(fixed, 0))
    return lower, pinned | fixed


def _factor(system: Tensor, threshold: Tensor) -> tuple[Tensor, Tensor]:
    """Halves the troubled elements until each bad pivot stands alone, so that LAPACK still does the arithmetic."""
    diagonal = system.diagonal(0, 1, 2)
    pinned = ~(diagonal > threshold)
    if system.shape[1] == 1 or pinned.all():  # No pivot is above its diagonal entry.
        return diagonal.masked_fill(pinned, 1).sqrt().diag_embed(), pinned
    lower, info = torch.linalg.cholesky_ex(system)
    pinned = torch.zeros_like(threshold, dtype=torch.bool)
    troubled = ((info != 0) | ~(lower.diagonal(0, 1, 2).square() > threshold).all(1)).nonzero()[:, 0]
    if len(troubled):
        system, threshold, half = system[troubled], threshold[troubled], system.shape[1] // 2
        first, first_pinned = _factor(system[:, :half, :half], threshold[:, :half])
        below = system[:, half:, :half].masked_fill(first_pinned[:, None, :], 0)
        below = torch.linalg.solve_triangular(first.mT, below, upper=True, left=False)
        second, second_pinned = _factor(system[:, half:, half:] - below @ below.mT, threshold[:, half:])
        lower[troubled, :half, :half], lower[troubled, :half, half:] = first, 0
        lower[troubled, half:, :half] = below.masked_fill(second_pinned[:, :, None], 0)
        lower[troubled, half:, half:] = second
        pinned[troubled] = torch.cat([first_pinned, second_pinned], 1)
    return lower, pinned
