"""Eliminates some unknowns from the linearised costs that touch them, which leaves a Gaussian on their neighbours.

With [J r] the rows of those costs, and m and s the columns that leave and stay, Y = [Jₛ r] − Jₘ (JₘᵀJₘ)⁻¹ Jₘᵀ [Jₛ r] is
what the leaving unknowns cannot explain, and YᵀY is the Schur complement. Formed in this way it is no difference of
large matrices: it is semidefinite, and along a gauge it holds the square of a round-off. The prior is the triangle of
Y's QR factorisation, since YᵀY itself would lose a soft cost beside a stiff one.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.linalg.lapack import dgeqp3
from torch import Tensor
from torch.nn.functional import one_hot, pad

from solver import _sparse as sparse
from solver._sparse.precision import PIVOTS

from .covariance import inverse_columns
from .evaluate.problem import Problem
from .plan import Values

# Of the diagonal. A gauge's variance is then far above any other, and far below what the factor cannot resolve.
_GAUGE_DAMPING = 1e-10
# How far a pose may be off its group. The Jacobian errs by as much, so information below the square of this, as a share
# of what the costs would give without cancelling, is a gauge's round-off.
DRIFT = {torch.float32: 1e-6, torch.float64: 1e-12}


@torch.no_grad()
def damped_covariance(
    problem: Problem, values: Values, rows: np.ndarray, columns: np.ndarray, loose: np.ndarray | None = None
) -> tuple[Tensor, Tensor]:
    """In float64: the covariance of the coordinates in `rows` with those in `columns`, and that of the latter.

    JᵀJ is damped, so that both exist along a gauge too. The blocks in the mask `loose` are taken to be neither fixed
    nor held by any cost on one block alone.
    """
    jacobian, pattern, device = problem.linearize(values)[1].double(), problem.plan.pattern, values[0].device
    fixed = problem.bounds.fixed if problem.bounds else None
    if loose is not None:
        anchors = [torch.from_numpy(loose[blocks].all(1) & (blocks.shape[1] == 1)) for blocks in pattern.groups]
        kept = [J.masked_fill(mask.to(device)[:, None, None], 0) for J, mask in zip(jacobian.blocks, anchors)]
        jacobian = sparse.BlockJacobian(pattern, kept)
        fixed = None if fixed is None else fixed & torch.from_numpy(~loose.repeat(pattern.block_sizes)).to(device)
    diagonal, fixed = jacobian.diagonal(), None if fixed is None else fixed.expand(problem.batch, -1).contiguous()
    damping = _GAUGE_DAMPING * torch.where(diagonal > 0, diagonal, 1)
    method = sparse.choose(pattern, jacobian.batch, torch.float64, device)
    factor = method(jacobian, damping, fixed=fixed, tolerance=PIVOTS[torch.float64].singular)
    inverse = inverse_columns(factor, torch.from_numpy(columns).to(device))
    return inverse[:, rows], inverse[:, columns]


class Clique(NamedTuple):
    """The linearised costs that touch the leaving blocks of a pattern."""

    instances: dict[int, np.ndarray]  # For each group that has any, which of its costs they are.
    rows: list[Tensor]  # For each of those groups, [J r] in float64: (B, K, m, d + 1).
    blocks: np.ndarray  # All that they touch, in order.
    stays: np.ndarray  # bool, for each of those.
    pattern: sparse.Pattern  # Over `blocks`.
    fixed: Tensor  # bool (B, N): the coordinates that are not eliminated, since they stay or are held still.

    @staticmethod
    def at(problem: Problem, values: Values, leaving: np.ndarray) -> Clique:
        """`leaving` is a mask over the pattern's blocks, of which some cost touches at least one."""
        whole, device = problem.plan.pattern, values[0].device
        touching = {g: np.flatnonzero(leaving[blocks].any(1)) for g, blocks in enumerate(whole.groups)}
        instances, rows = {g: chosen for g, chosen in touching.items() if len(chosen)}, []
        for g, (kernel, operands, finished) in enumerate(problem.each(values)):
            if g in instances:
                chosen = torch.from_numpy(instances[g]).to(device)
                r, J = (finished(x).index_select(1, chosen) for x in kernel.linearize(operands))
                rows.append(torch.cat([J, r[..., None]], dim=3).double())
        groups = [whole.groups[g][chosen] for g, chosen in instances.items()]
        blocks = np.unique(np.concatenate([group.ravel() for group in groups]))
        pattern = sparse.Pattern(whole.block_sizes[blocks], [blocks.searchsorted(group) for group in groups])
        stays = ~leaving[blocks]
        fixed = torch.from_numpy(stays.repeat(pattern.block_sizes)[None]).to(device)
        if problem.bounds and problem.bounds.fixed is not None:
            columns = np.arange(pattern.size) + (whole.offsets[blocks] - pattern.offsets[:-1]).repeat(
                pattern.block_sizes
            )
            fixed = fixed | problem.bounds.fixed[:, columns]
        return Clique(instances, rows, blocks, stays, pattern, fixed.expand(problem.batch, -1).contiguous())

    def undefined(self) -> tuple[int, int] | None:
        """The group and instance of a cost whose residual or Jacobian is not finite."""
        for (g, chosen), rows in zip(self.instances.items(), self.rows):
            if not (finite := rows.isfinite()).all():
                return g, int(chosen[int((~finite).nonzero()[0, 1])])
        return None

    def eliminated(self, dtype: torch.dtype, vanishing: float) -> tuple[Tensor, Tensor]:
        """A, (B, s, s), and b, (B, s), for which ½‖Aδ + b‖² is, up to a constant, the least cost given the step δ of
        the blocks that stay. `dtype` is the problem's, and `vanishing` a number whose square underflows in it."""
        pattern, (batch, size), device = self.pattern, self.fixed.shape, self.fixed.device
        columns = [pattern.columns(g, device) for g in range(len(self.rows))]
        blocks, residuals = [rows[..., :-1] for rows in self.rows], [rows[..., -1:] for rows in self.rows]
        jacobian = sparse.BlockJacobian(pattern, [J.detach() for J in blocks])
        sparse.keep_order_if_cheap(pattern)
        method = sparse.choose(pattern, batch, torch.float64, device)
        tolerance = max(PIVOTS[dtype].singular_in_fallback, PIVOTS[torch.float64].singular)
        factor = method(jacobian, None, fixed=self.fixed, tolerance=tolerance)
        diagonal = jacobian.diagonal()

        def unexplained(moves: Tensor) -> tuple[Tensor, Tensor]:
            """(B, m, c): what the leaving unknowns cannot explain of [J r] times (B or 1, N + 1, c) moves. Also the
            (B, c) squares of that which are round-off."""
            parts = [J @ moves[:, index] + r * moves[:, None, -1:] for J, r, index in zip(blocks, residuals, columns)]
            with torch.no_grad():
                steps = explained(parts)
                noise = DRIFT[dtype] ** 2 * (diagonal[:, None] @ (moves[:, :-1] - steps).square())[:, 0]
            # A second projection removes the first one's round-off. It also carries the derivatives, which is enough to
            # second order, since YᵀY is least at `steps`.
            parts = without(parts, steps)
            return torch.cat([part.flatten(1, 2) for part in without(parts, explained(parts))], dim=1), noise

        def explained(parts: Sequence[Tensor]) -> Tensor:
            """(JₘᵀJₘ)⁻¹ Jₘᵀ times (B, K, m, c) parts."""
            total = diagonal.new_zeros(batch, size, parts[0].shape[3])
            for J, part, index in zip(blocks, parts, columns):
                total = total.index_add(1, index.flatten(), (J.mT @ part).flatten(1, 2))
            return _Solve.apply(total, factor)

        def without(parts: Sequence[Tensor], steps: Tensor) -> list[Tensor]:
            return [part - J @ steps[:, index] for part, J, index in zip(parts, blocks, columns)]

        # A coordinate that the factor has pinned is projected like one that stays, and eliminated after. That is dense,
        # so it is spared where all of them are flat, as landmarks with one view are. A random move of them shows that.
        late = factor.singular & (diagonal > 0)
        if late.any():
            with torch.no_grad():
                move = torch.where(late, sparse.random_rhs(diagonal) / diagonal, 0)
                rest, noise = unexplained(pad(move, (0, 1))[..., None])
            late = late & (rest.square().sum(1) > noise)
        first = late.any(0).nonzero()[:, 0]
        stay = torch.from_numpy(np.flatnonzero(np.append(self.stays.repeat(pattern.block_sizes), True))).to(device)
        rest, noise = unexplained(one_hot(torch.cat([first, stay]), size + 1).mT[None].to(diagonal))
        if count := len(first):
            basis = _basis(rest[..., :count], noise[:, :count] * late[:, first])[0]
            rest = rest[..., count:] - basis @ (basis.mT @ rest[..., count:])
        root = _root(rest, noise[:, count:-1], vanishing).to(dtype)
        return root[:, :, :-1], root[:, :, -1]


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
