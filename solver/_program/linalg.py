"""Products and small factorisations in terms of scalar instructions. The conventions are those of `elementwise`.

Where torch raises because a matrix is singular or indefinite, a program gives infinity or NaN for that instance.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from solver._program.elementwise import log, sign, sqrt
from solver._program.scalars import Scalars, stack
from solver._program.tape import Unsupported

_MAX_ORDER = 8


def _order(matrix: Scalars) -> int:
    if not 0 < matrix.shape[-1] <= _MAX_ORDER:
        raise Unsupported(f"it factorises a matrix of order {matrix.shape[-1]}; programs go up to {_MAX_ORDER}")
    return matrix.shape[-1]


def _affine(product: Callable[[Scalars, Scalars], Scalars]) -> Callable[..., Scalars]:
    return lambda x, a, b, beta=1, alpha=1: x * beta + product(a, b) * alpha


def _dot(a: Scalars, b: Scalars) -> Scalars:
    return (a * b).sum()


def _cross(a: Scalars, b: Scalars, dim: int = -1) -> Scalars:
    def turned(x: Scalars, by: int) -> Scalars:
        return x.moved(np.take, [by, (by + 1) % 3, (by + 2) % 3], dim)

    return turned(a, 1) * turned(b, 2) - turned(a, 2) * turned(b, 1)


def _substitute(matrix: Scalars, right: Scalars, upper: bool, unit: bool = False) -> Scalars:
    order = _order(matrix)
    rows: dict[int, Scalars] = {}
    for i in reversed(range(order)) if upper else range(order):
        row = right[..., i, :]
        for k, known in rows.items():
            row = row - matrix[..., i, k, None] * known
        rows[i] = row * (matrix.lift(np.ones(matrix.shape[:-2] + (1,))) if unit else 1 / matrix[..., i, i, None])
    return stack([rows[i] for i in range(order)], -2)


def _solve_triangular(a: Scalars, b: Scalars, upper: bool, left: bool = True, unitriangular: bool = False) -> Scalars:
    if left:
        return _substitute(a, b, upper, unitriangular)
    return _substitute(a.transposed(), b.transposed(), not upper, unitriangular).transposed()


def _eliminate(matrix: Scalars, right: Scalars) -> tuple[Scalars, Scalars, Scalars]:
    """Gaussian elimination with partial pivoting: the upper factor, the new right side, the permutation's sign."""
    order = _order(matrix)
    batch = np.broadcast_shapes(matrix.shape[:-2], right.shape[:-2])
    both = [np.broadcast_to(part.nodes, batch + part.shape[-2:]) for part in (matrix, right)]
    work, parity = Scalars(matrix.graph, np.concatenate(both, -1)), matrix.lift(1)
    for k in range(order):
        for i in range(k + 1, order):
            swap = abs(work[..., i, k]) > abs(work[..., k, k])
            work[..., [k, i], k:] = swap[..., None, None].select(work[..., [i, k], k:], work[..., [k, i], k:])
            parity = swap.select(-parity, parity)
        pivot = work[..., k, k, None]
        factors = work[..., k + 1 :, k] / pivot.select(pivot, 1)
        work[..., k + 1 :, k:] = work[..., k + 1 :, k:] - factors[..., None] * work[..., None, k, k:]
    return work[..., :order], work[..., order:], parity


def _solve(a: Scalars, b: Scalars, left: bool = True, check_errors: bool = False) -> Scalars:
    if len(b.shape) == 1 or b.shape == a.shape[:-1]:
        return _solve_matrix(a, b[..., None])[..., 0]
    return _solve_matrix(a, b) if left else _solve_matrix(a.transposed(), b.transposed()).transposed()


def _solve_matrix(a: Scalars, b: Scalars) -> Scalars:
    upper, right, _ = _eliminate(a, b)
    return _substitute(upper, right, upper=True)


def _determinant(a: Scalars) -> Scalars:
    """By minors, a polynomial, so that the derivatives are right at singular matrices too."""
    order = _order(a)

    @cache
    def minor(columns: tuple[int, ...]) -> Scalars:
        row = a[..., order - len(columns), :]
        if len(columns) == 1:
            return row[..., columns[0]]
        terms = [row[..., j] * minor(columns[:k] + columns[k + 1 :]) for k, j in enumerate(columns)]
        return stack([-term if k % 2 else term for k, term in enumerate(terms)]).sum()

    # Expansion by minors cancels badly where elimination does not, so the value comes from the pivots.
    pivots, parity = _pivots(a)
    return (pivots.fold(Scalars.__mul__, 1) * parity).with_gradient_of(minor(tuple(range(order))))


def _pivots(a: Scalars) -> tuple[Scalars, Scalars]:
    upper, _, parity = _eliminate(a, a[..., :0])
    return upper.moved(np.diagonal, 0, -2, -1), parity


def _slogdet(a: Scalars) -> tuple[Scalars, Scalars, None, None]:
    pivots, parity = _pivots(a)
    return sign(pivots).fold(Scalars.__mul__, 1) * parity, log(abs(pivots)).sum(), None, None


def _cholesky(a: Scalars, upper: bool = False, check_errors: bool = False) -> Scalars:
    # torch reads one triangle, but differentiates as if it had read the symmetric part.
    work = (a.transposed() if upper else a).with_gradient_of((a + a.transposed()) / 2)
    factor = a.lift(np.zeros(a.shape))
    for k in range(_order(a)):
        column = work[..., k:, k] - _dot(factor[..., k:, :k], factor[..., None, k, :k])
        root = sqrt((column[..., 0] > 0).select(column[..., 0], np.nan))
        factor[..., k:, k] = column * (1 / root)[..., None]
        factor[..., k, k] = root
    return factor.transposed() if upper else factor


def _cholesky_solve(b: Scalars, factor: Scalars, upper: bool = False) -> Scalars:
    lower = factor.transposed() if upper else factor
    return _substitute(lower.transposed(), _substitute(lower, b, upper=False), upper=True)


PRODUCTS: dict[str, Callable[..., Any]] = {
    "mm": Scalars.__matmul__,
    "bmm": Scalars.__matmul__,
    "mv": _dot,
    "dot": _dot,
    "vdot": _dot,
    "addmm": _affine(Scalars.__matmul__),
    "baddbmm": _affine(Scalars.__matmul__),
    "addmv": _affine(_dot),
    "addr": _affine(lambda a, b: a[:, None] * b),
    "trace": lambda x: x.moved(np.diagonal).sum(),
    "linalg_cross": _cross,
}

FACTORISATIONS: dict[str, Callable[..., Any]] = {
    "cholesky_solve": _cholesky_solve,
    "linalg_solve_triangular": _solve_triangular,
    "_linalg_solve_ex": lambda *args, **kwargs: (_solve(*args, **kwargs), None, None, None),
    "linalg_inv_ex": lambda a, check_errors=False: (_solve_matrix(a, a.lift(np.eye(a.shape[-1]))), None),
    "linalg_cholesky_ex": lambda *args, **kwargs: (_cholesky(*args, **kwargs), None),
    "_linalg_det": lambda a: (_determinant(a), None, None),
    "_linalg_slogdet": _slogdet,
}
