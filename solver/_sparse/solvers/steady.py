"""A second attempt at the systems whose normal equations lose too many digits.

Forming JᵀJ squares the condition number. Where Cholesky meets a small pivot, a float32 Jacobian is therefore factored
again in float64, and a small float64 one by QR.
"""

import functools
import inspect

import numpy as np
import torch
from torch import Tensor

from .. import symbolic
from ..factor import Factor, Factoriser
from ..matrix import BlockJacobian, Matrix

_DOUBTFUL = {torch.float32: 1e-4, torch.float64: 1e-8}  # Pivots, relative to the diagonal.
_ROUND_OFF = {torch.float32: 1e-11, torch.float64: 1e-25}  # What rounding J itself leaves of a zero pivot.


class _Widened(Factor):
    extended = True

    def __init__(self, matrix: Matrix, wide: Factor) -> None:
        super().__init__(matrix, wide.singular, wide.ok)
        self.wide = wide

    def _solve(self, rhs: Tensor) -> Tensor:
        return self.wide.solve(rhs.double()).float()

    def _inverse_blocks(self, blocks: np.ndarray, size: int) -> Tensor:
        return self.wide.inverse_blocks(blocks).float()


class _Orthogonal(Factor):
    """R from the QR factorisation of J; where J has not full rank, the pinned Cholesky factor."""

    extended = True

    @torch.no_grad()
    def __init__(
        self, matrix: BlockJacobian, damping: Tensor | None, fixed: Tensor | None, floor: float, cholesky: Factor
    ) -> None:
        self._cholesky, self._fixed = cholesky, torch.zeros_like(cholesky.singular) if fixed is None else fixed
        added = torch.zeros_like(self._fixed, dtype=matrix.dtype) if damping is None else damping.sqrt()
        dense = matrix.to_dense().masked_fill(self._fixed[:, None], 0)
        rows = torch.cat([dense, added.masked_fill(self._fixed, 1).diag_embed()], dim=1)
        self._upper = torch.linalg.qr(rows, mode="r")[1]
        self._chosen = ~cholesky.ok & (self._upper.diagonal(0, 1, 2).square() > floor * rows.square().sum(1)).all(1)
        super().__init__(matrix, cholesky.singular & ~self._chosen[:, None])

    def _solve(self, rhs: Tensor) -> Tensor:
        x = rhs.reshape(*rhs.shape[:2], -1).masked_fill(self._fixed[..., None], 0)
        x = torch.linalg.solve_triangular(self._upper.mT, x, upper=False)
        x = torch.linalg.solve_triangular(self._upper, x, upper=True)
        x = torch.where(self._chosen[:, None, None], x, self._cholesky.solve(rhs).reshape(x.shape))
        return x.reshape(rhs.shape).contiguous()


def _widen(
    factoriser: Factoriser,
    matrix: BlockJacobian,
    damping: Tensor | None,
    fixed: Tensor | None,
    floor: float,
    reuse: Factor | None,
) -> Factor:
    with torch.no_grad():
        wide = matrix.double()
    spare = reuse.wide if isinstance(reuse, _Widened) and not reuse.in_graph else None
    damping = None if damping is None else damping.detach().double()
    return _Widened(matrix, factoriser(wide, damping, fixed=fixed, tolerance=floor, reuse=spare))


@functools.cache
def steady(factoriser: Factoriser) -> Factoriser:
    """`factoriser` with the second attempt, for which a positive tolerance means the round-off of J.

    It is made on the CPU only, since deciding on it would make the host wait for an accelerator.
    """

    @functools.wraps(factoriser)
    def factorise(
        matrix: Matrix,
        damping: Tensor | None = None,
        *,
        fixed: Tensor | None = None,
        tolerance: float = 0.0,
        reuse: Factor | None = None,
    ) -> Factor:
        narrow, floor = matrix.dtype == torch.float32, _ROUND_OFF[matrix.dtype] if tolerance else 0.0
        helps = matrix.device.type == "cpu" and (narrow or matrix.pattern.size <= symbolic.SMALL)
        if not (helps and isinstance(matrix, BlockJacobian)):
            return factoriser(matrix, damping, fixed=fixed, tolerance=tolerance, reuse=reuse)
        if not isinstance(reuse, _Widened):  # A solve that has needed float64 once will need it again.
            first = factoriser(matrix, damping, fixed=fixed, tolerance=_DOUBTFUL[matrix.dtype], reuse=reuse)
            if first.ok.all():
                return first
        if narrow:
            return _widen(factoriser, matrix, damping, fixed, floor, reuse)
        return _Orthogonal(matrix, damping, fixed, floor, first)

    return factorise


def single_attempt(factoriser: Factoriser) -> Factoriser:
    """`factoriser` without the second attempt, for a matrix widened from float32. QR would take what that rounding
    leaves of a flat direction for curvature."""
    return inspect.unwrap(factoriser)
