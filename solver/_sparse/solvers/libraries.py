"""Factorisers that hand each batch element to another library, on the CPU and in float64."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from scipy.sparse.linalg import SuperLU, splu
from torch import Tensor

from ..factor import Factor, check_arguments, through_cpu
from ..matrix import Matrix
from ..ordering import block_graph, fill_reducing_order
from ..pattern import Pattern
from .frontal import pinned_factor

_NO_CHOLMOD = (
    "CHOLMOD needs the optional package scikit-sparse. Install SuiteSparse's headers (on Debian or Ubuntu, "
    '`apt-get install libsuitesparse-dev`), then run `pip install ".[cholmod]"`. The default solver, '
    "BlockCholeskySolver, needs none of this."
)


class _Layout:
    """The scalar entries of A in compressed columns, with the blocks in a fill-reducing order."""

    def __init__(self, pattern: Pattern) -> None:
        order, size = fill_reducing_order(block_graph(pattern)), pattern.size
        self.sizes = pattern.block_sizes[order]
        shifts = pattern.offsets[order] - (np.cumsum(self.sizes) - self.sizes)
        self.permutation = np.arange(size) + np.repeat(shifts, self.sizes)
        position = np.argsort(self.permutation)
        places = [position[pattern.columns(g).numpy()] for g in range(len(pattern.groups))]
        keys = [(p[:, None, :] * size + p[:, :, None]).ravel() for p in places]
        entries, targets = np.unique(np.concatenate([*keys, np.arange(size) * (size + 1)]), return_inverse=True)
        self.targets, self.diagonal = np.split(targets, [len(targets) - size])
        self.columns, self.rows = np.divmod(entries, max(size, 1))
        self.starts = self.columns.searchsorted(np.arange(size + 1))

    def matrix(self, values: np.ndarray) -> sp.csc_matrix:
        return sp.csc_matrix((values, self.rows, self.starts), (len(self.permutation),) * 2)


_Solver = Callable[[np.ndarray], np.ndarray]
# Returns the solver and each coordinate's pivot, or None if the library refuses the matrix.
_Library = Callable[[Pattern, sp.csc_matrix], tuple[_Solver, np.ndarray] | None]


class _LibraryFactor(Factor):
    def __init__(
        self, matrix: Matrix, permutation: np.ndarray, elements: list[tuple[_Solver, np.ndarray]], fixed: Tensor | None
    ) -> None:
        pinned = torch.empty(matrix.batch, matrix.pattern.size, dtype=torch.bool, device="cpu")
        for b, (_, deleted) in enumerate(elements):
            pinned.numpy()[b, permutation] = deleted
        super().__init__(matrix, pinned if fixed is None else pinned & ~fixed)
        self._permutation, self._elements = permutation, elements

    def _solve(self, rhs: Tensor) -> Tensor:
        x = torch.zeros_like(rhs)
        for b, (solver, deleted) in enumerate(self._elements if x.numel() else []):
            columns = rhs[b].double().numpy()[self._permutation]
            columns[deleted] = 0
            columns = solver(columns)
            columns[deleted] = 0
            x.numpy()[b, self._permutation] = columns
        return x


def scipy_lu(
    matrix: Matrix, damping: Tensor | None = None, *, fixed: Tensor | None = None, tolerance: float = 0.0
) -> Factor:
    """SciPy's SuperLU without row exchanges, so that its pivots are Cholesky's; see `Factoriser`."""
    if matrix.device.type != "cpu":
        return through_cpu(scipy_lu, matrix, damping, fixed, tolerance)
    return _factor(_superlu, matrix, damping, fixed, tolerance)


def cholmod(
    matrix: Matrix, damping: Tensor | None = None, *, fixed: Tensor | None = None, tolerance: float = 0.0
) -> Factor:
    """SuiteSparse's CHOLMOD, through scikit-sparse 0.4 or 0.5; see `Factoriser`."""
    import_cholmod()
    if matrix.device.type != "cpu":
        return through_cpu(cholmod, matrix, damping, fixed, tolerance)
    return _factor(_cholmod, matrix, damping, fixed, tolerance)


def import_cholmod() -> Any:
    try:
        from sksparse import cholmod as module
    except ImportError as error:
        raise ImportError(_NO_CHOLMOD) from error
    return module


def _factor(
    library: _Library, matrix: Matrix, damping: Tensor | None, fixed: Tensor | None, tolerance: float
) -> Factor:
    check_arguments(matrix, damping, fixed, tolerance)
    pattern = matrix.pattern
    layout = pattern.cached("compressed columns", lambda: _Layout(pattern))
    elements = []
    for b in range(matrix.batch):
        squares = type(matrix)(pattern, [block[b : b + 1].detach().double() for block in matrix.blocks]).squares()
        terms = torch.cat([square.flatten() for square in squares]).numpy()
        values = np.bincount(layout.targets, terms, len(layout.rows)).astype(np.float64, copy=False)
        with np.errstate(invalid="ignore"):
            if damping is not None:
                values[layout.diagonal] += damping[b].detach().numpy()[layout.permutation]
            threshold = tolerance * np.abs(values[layout.diagonal])
        # No pivot exceeds its diagonal entry, so these coordinates are known to fail without factoring.
        deleted = ~(values[layout.diagonal] > threshold)
        if fixed is not None:
            deleted |= fixed[b].numpy()[layout.permutation]
        if deleted.any():
            values[deleted[layout.rows] | deleted[layout.columns]] = 0
            values[layout.diagonal[deleted]], threshold[deleted] = 1, 0
        system = layout.matrix(values)
        result = library(pattern, system) if np.isfinite(values).all() else None
        if result is not None and (result[1] > threshold).all():
            elements.append((result[0], deleted))
        else:
            lower, pinned = pinned_factor(system, layout.sizes, threshold)
            elements.append((_triangular_solver(lower), deleted | pinned))
    return _LibraryFactor(matrix, layout.permutation, elements, fixed)


def _lu_in_order(system: sp.csc_matrix) -> SuperLU:
    return splu(system, "NATURAL", diag_pivot_thresh=0, options={"SymmetricMode": True, "Equil": False})


def _triangular_solver(lower: sp.csc_matrix) -> _Solver:
    lu = _lu_in_order(lower)  # No fill, and far faster than `spsolve_triangular` in older SciPy.
    return lambda rhs: lu.solve(lu.solve(rhs), "T")


def _superlu(pattern: Pattern, system: sp.csc_matrix) -> tuple[_Solver, np.ndarray] | None:
    try:
        lu = _lu_in_order(system)
    except RuntimeError:  # Exactly singular.
        return None
    if (lu.perm_r != lu.perm_c).any():  # It met a zero pivot, and took another row.
        return None
    return lu.solve, lu.U.diagonal()[lu.perm_c]


def _cholmod(pattern: Pattern, system: sp.csc_matrix) -> tuple[_Solver, np.ndarray] | None:
    module = import_cholmod()
    try:
        if hasattr(module, "CholeskyFactor"):  # 0.5
            system = sp.csc_array(system)
            factor = pattern.cached(
                "cholmod", lambda: module.CholeskyFactor(system, lower=True, order="default")
            ).copy()
            factor.factorize(system)
            lower = factor.get_factor("LL", lower=True)
            order, pivots, solve = factor.get_perm(), lower.diagonal() ** 2, factor.solve
        else:
            factor = pattern.cached("cholmod", lambda: module.analyze(system)).cholesky(system)
            order, pivots, solve = factor.P(), factor.D(), factor.solve_A
    except module.CholmodNotPositiveDefiniteError:
        return None
    position = np.argsort(order)
    return solve, pivots[position]
