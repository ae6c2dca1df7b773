"""The costs that touch some leaving unknowns, from which marginalising makes a Gaussian on their neighbours."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from solver import _sparse as sparse
from solver._sparse.precision import PIVOTS

from .covariance import inverse_columns
from .elimination import Elimination
from .evaluate.problem import Problem
from .plan import Values

# Of the diagonal. A gauge's variance is then far above any other, and far below what the factor cannot resolve.
_GAUGE_DAMPING = 1e-10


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


def touching(pattern: sparse.Pattern, blocks: np.ndarray) -> list[np.ndarray]:
    """For each group, a mask over its costs: those that touch a block in the mask."""
    return [blocks[group].any(1) for group in pattern.groups]


class Clique(NamedTuple):
    """The linearised costs that touch the leaving blocks of a pattern."""

    instances: dict[int, np.ndarray]  # For each group that has any, which of its costs they are.
    rows: list[Tensor]  # For each of those groups, [J r] in float64: (B, K, m, d + 1).
    blocks: np.ndarray  # All that they touch, in order.
    stays: np.ndarray  # bool, for each of those.
    pattern: sparse.Pattern  # Over `blocks`.
    fixed: Tensor  # bool (B, N): the coordinates that are not eliminated, since they stay or are held still.

    @staticmethod
    def at(problem: Problem, values: Values, leaving: np.ndarray, taken: Sequence[np.ndarray] | None = None) -> Clique:
        """`leaving` is a mask over the pattern's blocks, of which some cost touches at least one. `taken` has a mask
        over each group's costs: those that are `touching`, and any others that are to be replaced too."""
        whole, device = problem.plan.pattern, values[0].device
        masks = touching(whole, leaving) if taken is None else taken
        instances, rows = {g: np.flatnonzero(mask) for g, mask in enumerate(masks) if mask.any()}, []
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
        stay = np.flatnonzero(self.stays.repeat(self.pattern.block_sizes))
        root = Elimination(self.pattern, self.rows, self.fixed, dtype).root(stay, vanishing).to(dtype)
        return root[:, :, :-1], root[:, :, -1]
