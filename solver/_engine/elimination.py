"""Eliminates some unknowns from a linear least-squares problem, differentiably.

With [J r] its rows, and m and s the columns that leave and stay, Y = [Jₛ r] − Jₘ (JₘᵀJₘ)⁻¹ Jₘᵀ [Jₛ r] is
what the leaving unknowns cannot explain, and YᵀY is the Schur complement. Formed in this way it is no difference of
large matrices: it is semidefinite, and along a gauge it holds the square of a round-off. The prior is the triangle of
Y's QR factorisation, since YᵀY itself would lose a soft cost beside a stiff one.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from scipy.linalg.lapack import dgeqp3
from torch import Tensor
from torch.nn.functional import one_hot, pad

from solver import _sparse as sparse
from solver._sparse.precision import FLAT_IN_FLOAT32, PIVOTS

# Of the squared moves of all the unknowns, in the metric of the diagonal: what round-off leaves of a flat direction.
_ROUND_OFF = {torch.float32: FLAT_IN_FLOAT32, torch.float64: PIVOTS[torch.float64].singular_in_fallback}


class Elimination:
    """`rows` has each group's [J r], (B, K, m, d + 1) in float64, from a problem of this `dtype`. The coordinates in
    the (B, N) mask `kept` are not eliminated."""

    def __init__(self, pattern: sparse.Pattern, rows: Sequence[Tensor], kept: Tensor, dtype: torch.dtype) -> None:
        self._blocks, self._residuals = [x[..., :-1] for x in rows], [x[..., -1:] for x in rows]
        self._columns = [pattern.columns(g, kept.device) for g in range(len(rows))]
        jacobian = sparse.BlockJacobian(pattern, [J.detach() for J in self._blocks])
        sparse.keep_order_if_cheap(pattern)
        method = sparse.choose(pattern, len(kept), torch.float64, kept.device)
        tolerance = max(PIVOTS[dtype].singular_in_fallback, PIVOTS[torch.float64].singular)
        self._factor = method(jacobian, None, fixed=kept, tolerance=tolerance)
        self._diagonal, self._dtype = jacobian.diagonal(), dtype

    def root(self, stay: np.ndarray, vanishing: float) -> Tensor:
        """[A b], (B, s, s + 1), over the coordinates that `stay`. The square of `vanishing` underflows in the dtype.

        A coordinate whose pivot the factor has lost is projected like one that stays, and eliminated after.
        """
        deferred, size = self._deferred(), self._diagonal.shape[1]
        late = deferred.any(0).nonzero()[:, 0]
        chosen = torch.cat([late, torch.from_numpy(np.append(stay, size)).to(late.device)])
        rest, noise = self._unexplained(one_hot(chosen, size + 1).mT[None].to(self._diagonal))
        if count := len(late):
            basis = _basis(rest[..., :count], noise[:, :count] * deferred[:, late])[0]
            rest = rest[..., count:] - basis @ (basis.mT @ rest[..., count:])
        return _root(rest, noise[:, count:-1], vanishing)

    @torch.no_grad()
    def _deferred(self) -> Tensor:
        """bool (B, N): the pinned coordinates, unless a random move shows them all to be flat, as the depths of
        landmarks with one view are. There may be thousands of those, and each would take a dense column."""
        if not (pinned := self._factor.singular & (self._diagonal > 0)).any():
            return pinned
        move = torch.where(pinned, sparse.random_rhs(self._diagonal) / self._diagonal, 0)
        rest, noise = self._unexplained(pad(move, (0, 1))[..., None])
        return pinned & (rest.square().sum(1) > noise)

    def _unexplained(self, moves: Tensor) -> tuple[Tensor, Tensor]:
        """(B, m, c): what the leaving unknowns cannot explain of [J r] times (B or 1, N + 1, c) moves. Also, (B, c),
        the squared norm that round-off could give to each column."""
        parts = [part + r * moves[:, None, -1:] for part, r in zip(self._times(moves), self._residuals)]
        with torch.no_grad():
            steps = self._fitted(parts)
            moved = (self._diagonal[:, None] @ (moves[:, :-1] - steps).square())[:, 0]
            own = sum(part.square().sum((1, 2)) for part in parts)
            noise = PIVOTS[self._dtype].singular_in_fallback * own + _ROUND_OFF[self._dtype] * moved
        parts = list(map(torch.sub, parts, self._times(steps)))
        # A second projection removes the first one's round-off. It also carries the derivatives, which is enough to
        # second order, since YᵀY is least at `steps`.
        parts = list(map(torch.sub, parts, self._times(self._fitted(parts))))
        return torch.cat([part.flatten(1, 2) for part in parts], dim=1), noise

    def _times(self, moves: Tensor) -> list[Tensor]:
        """J times the moves: (B, K, m, c) for each group."""
        return [J @ moves[:, index] for J, index in zip(self._blocks, self._columns)]

    def _fitted(self, parts: Sequence[Tensor]) -> Tensor:
        """(JₘᵀJₘ)⁻¹ Jₘᵀ times (B, K, m, c) parts."""
        total = self._diagonal.new_zeros(*self._diagonal.shape, parts[0].shape[3])
        for J, part, index in zip(self._blocks, parts, self._columns):
            total = total.index_add(1, index.flatten(), (J.mT @ part).flatten(1, 2))
        return _Solve.apply(total, self._factor)


class _Solve(torch.autograd.Function):
    """A⁻¹ rhs, for a constant A."""

    @staticmethod
    def forward(ctx: Any, rhs: Tensor, factor: sparse.Factor) -> Tensor:
        ctx.factor = factor
        return factor.solve(rhs.contiguous())

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None]:
        return _Solve.apply(cotangent, ctx.factor), None


def _basis(columns: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """An orthonormal basis of (B, m, n) columns, by QR with pivoting; their order; and which of the pivots are regular.
    One whose square is below its column's `noise` is not, and gets a zero vector."""
    count, identity = columns.shape[2], torch.eye(columns.shape[2], dtype=columns.dtype, device=columns.device)
    scaled = columns * torch.where(noise > 0, noise.rsqrt(), 0)[:, None]
    squares = torch.linalg.qr(pad(scaled.detach(), (0, 0, 0, max(0, count - columns.shape[1]))), mode="r").R
    pivoted = zip(*[dgeqp3(square)[:2] for square in squares.numpy(force=True)])
    upper, order = (torch.from_numpy(np.array(x)).to(columns.device) for x in pivoted)
    order, regular = order.long() - 1, upper.diagonal(dim1=1, dim2=2).abs()[:, None] > 1
    upper = torch.where(regular & regular.mT, upper.triu(), identity)
    rough = _divided(scaled.take_along_dim(order[:, None], 2) * regular, upper)
    # `upper` is a constant. Orthonormalising once more gives the basis its derivatives.
    return _divided(rough, torch.linalg.cholesky(rough.mT @ rough + identity * ~regular).mT), order, regular.mT


def _divided(columns: Tensor, upper: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(upper, columns, upper=True, left=False)


def _root(rest: Tensor, noise: Tensor, vanishing: float) -> Tensor:
    """[A b], (B, s, s + 1), with the same AᵀA and Aᵀb as the (B, m, s + 1) rows."""
    basis, order, regular = _basis(rest[..., :-1], noise)
    root = basis.mT @ rest
    if not rest.requires_grad or regular.all():
        return root
    # Where the information is zero its root has no derivative, though the cost has. With R the zero that is left of
    # the system, the rows s·I + R/2s give products that underflow, and that have R's derivative.
    left = (rest[..., :-1].mT @ rest - root[..., :-1].mT @ root).take_along_dim(order[:, :, None], 1)
    change, units = (left - left.detach()) / vanishing, one_hot(order, order.shape[1]).to(rest)
    return torch.where(regular, root, torch.cat([vanishing * units + change[..., :-1] / 2, change[..., -1:]], 2))
