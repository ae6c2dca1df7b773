"""Eliminates some unknowns from the linearised costs that touch them, which leaves a Gaussian on their neighbours.

With [J r] the rows of those costs, and m and s the columns that leave and stay, Y = [Jₛ r] − Jₘ (JₘᵀJₘ)⁻¹ Jₘᵀ [Jₛ r] is
what the leaving unknowns cannot explain, and YᵀY is the Schur complement. Formed in this way it is no difference of
large matrices: it is semidefinite, and along a gauge it holds the square of a round-off.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.linalg.lapack import dpstrf
from torch import Tensor

from solver import _sparse as sparse
from solver._sparse.precision import PIVOTS

from .covariance import inverse_columns
from .evaluate.problem import Problem
from .plan import Values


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
    damping = sparse.GAUGE_DAMPING * torch.where(diagonal > 0, diagonal, 1)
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
        blocks = [rows[..., :-1] for rows in self.rows]
        stay = torch.from_numpy(np.flatnonzero(self.stays.repeat(pattern.block_sizes))).to(device)
        units = blocks[0].new_zeros(size + 1, len(stay) + 1)
        units[stay, torch.arange(len(stay), device=device)], units[-1, -1] = 1, 1

        def transposed(parts: Sequence[Tensor]) -> Tensor:
            """Jᵀ times (B, K, m, s + 1) parts."""
            total = units.new_zeros(batch, size, units.shape[1])
            for J, part, index in zip(blocks, parts, columns):
                total = total.index_add(1, index.flatten(), (J.mT @ part).flatten(1, 2))
            return total

        pivots, jacobian = PIVOTS[dtype], sparse.BlockJacobian(pattern, [J.detach() for J in blocks])
        tolerance = max(pivots.singular_in_fallback, PIVOTS[torch.float64].singular)
        sparse.keep_order_if_cheap(pattern)
        method = sparse.choose(pattern, batch, torch.float64, device)
        factor = method(jacobian, None, fixed=self.fixed, tolerance=tolerance)
        kept = [J @ units[index] + rows[..., -1:] * units[-1] for J, rows, index in zip(blocks, self.rows, columns)]
        with torch.no_grad():
            explained = factor.solve(transposed(kept))
            noise = pivots.singular_in_fallback * sum(part.square().sum((1, 2))[:, :-1] for part in kept)
        parts = [part - J @ explained[:, index] for part, J, index in zip(kept, blocks, columns)]
        rest = torch.cat([part.flatten(1, 2) for part in parts], dim=1)
        # YᵀY is least at `explained`, which may therefore be held constant, to first order. The second takes one step.
        gram = rest.mT @ rest
        if gram.requires_grad:
            slope = transposed(parts)
            gram = gram - slope.mT @ _Solve.apply(slope, factor)
        floor = (tolerance * gram.detach().diagonal(dim1=1, dim2=2)[:, :-1]).clamp(min=noise)
        root = _root(gram[:, :-1], floor, vanishing).to(dtype)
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


def _pivots(matrices: np.ndarray, floor: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each matrix, the order of a Cholesky factorisation with pivoting, and which pivots exceed their floor."""
    scale = 1 / np.sqrt(np.where(floor > 0, floor, np.inf))
    scaled = matrices * scale[:, :, None] * scale[:, None]
    order, ranks = zip(*[dpstrf(matrix, tol=1.0)[1:3] for matrix in scaled])
    # LAPACK takes the first pivot whatever the tolerance.
    rank = np.where(scaled.max((1, 2)) > 1, ranks, 0)
    return np.array(order, np.int64) - 1, np.arange(floor.shape[1]) < rank[:, None]


def _root(system: Tensor, floor: Tensor, vanishing: float) -> Tensor:
    """[A b] from [AᵀA Aᵀb], both (B, s, s + 1). A pivot below its coordinate's `floor` is round-off, and is dropped."""
    on_host = _pivots(system[:, :, :-1].numpy(force=True), floor.numpy(force=True))
    order, regular = (torch.from_numpy(x).to(system.device) for x in on_host)
    identity = torch.eye(order.shape[1], dtype=system.dtype, device=system.device)
    by_row, regular = order[:, :, None].expand_as(system), regular[:, :, None]
    rows = torch.where(regular, system.gather(1, by_row), 0)
    square = torch.where(regular & regular.mT, rows.gather(2, by_row[:, :, :-1].mT), identity)
    root = torch.linalg.solve_triangular(torch.linalg.cholesky(square), rows, upper=False)
    if not system.requires_grad or on_host[1].all():
        return root
    # Where the information is zero its root has no derivative, though the cost has. With R the zero that is left of
    # the system, the rows s·I + R/2s give products that underflow, and that have R's derivative.
    left = (system - root[:, :, :-1].mT @ root).gather(1, by_row)
    change = (left - left.detach()) / vanishing
    return torch.where(
        regular, root, torch.cat([vanishing * identity[order] + change[..., :-1] / 2, change[..., -1:]], 2)
    )
