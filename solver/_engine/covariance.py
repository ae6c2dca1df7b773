"""Samples and covariances of the Gaussian whose precision is JᵀJ, from a factor of it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from solver import _sparse as sparse

from .minimize.model import Model
from .plan import Values

_CHUNK = 1 << 23  # How many values of JΣ to hold at once.


def samples(model: Model, factor: sparse.Factor, count: int, temperature: float) -> list[Values]:
    """Draws by solving for perturbed residuals: (JᵀJ)⁻¹Jᵀε has covariance (JᵀJ)⁻¹ when ε is standard normal. Unlike
    a triangular solve with the factor, that is differentiable with the same machinery as a step."""
    jacobian, draws = model.jacobian, []
    for _ in range(count):
        noisy = [r + temperature**0.5 * torch.randn_like(r) for r in model.residuals]
        step = sparse.solve(factor, jacobian, None, -jacobian.rmatvec(noisy))
        draws.append(model.problem.move(model.values, step))
    return draws


def inverse_columns(factor: sparse.Factor, columns: Tensor) -> Tensor:
    """(B, N, *columns.shape): these columns of the inverse."""
    units = torch.zeros(factor.batch, factor.pattern.size, columns.numel(), dtype=factor.dtype, device=factor.device)
    units[:, columns.flatten(), torch.arange(columns.numel(), device=factor.device)] = 1
    return factor.solve(units).unflatten(2, columns.shape)


def _chunks(indices: Tensor, values_each: int) -> Iterator[Tensor]:
    return iter(indices.split(max(1, _CHUNK // values_each)))


class _Covariance(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, factor: sparse.Factor, rows: Tensor, columns: Tensor, *blocks: Tensor) -> Tensor:
        ctx.factor, ctx.rows, ctx.columns = factor, rows, columns
        ctx.save_for_backward(*blocks)
        if torch.equal(rows, columns):
            return factor.inverse_blocks(np.searchsorted(factor.pattern.offsets, rows[:, 0].cpu().numpy()))
        parts = []
        for chunk in _chunks(
            torch.arange(len(rows), device=rows.device), factor.batch * factor.pattern.size * columns.shape[1]
        ):
            distinct, which = columns[chunk].unique(dim=0, return_inverse=True)
            parts.append(inverse_columns(factor, distinct)[:, rows[chunk], which[:, None]])
        return torch.cat(parts, dim=1)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        """dΣ = −Σ d(JᵀJ) Σ, for the blocks whose cotangent is not zero."""
        if torch.is_grad_enabled():
            raise RuntimeError("A covariance can be differentiated once; call backward without create_graph.")
        factor, blocks = ctx.factor, ctx.saved_tensors
        gradients = [torch.zeros_like(block) for block in blocks]
        used = cotangent.any(3).any(2).any(0).nonzero()[:, 0]
        each = max(factor.batch * factor.pattern.size, *(b[:, :, 0].numel() for b in blocks)) * ctx.columns.shape[1]
        for chunk in _chunks(used, each) if len(used) else ():
            right = inverse_columns(factor, ctx.columns[chunk])
            left = right if torch.equal(ctx.rows, ctx.columns) else inverse_columns(factor, ctx.rows[chunk])
            left = torch.einsum("bnki,bkij->bnkj", left, cotangent[:, chunk]).flatten(2)
            for g, block in enumerate(blocks):
                touched = (
                    torch.arange(len(left), device=left.device)[:, None, None],
                    factor.pattern.columns(g, left.device),
                )
                outer = left[touched] @ right.flatten(2)[touched].mT
                gradients[g] -= block @ (outer + outer.mT)
        return None, None, None, *gradients


def covariance_blocks(
    jacobian: sparse.BlockJacobian, factor: sparse.Factor, rows: np.ndarray, columns: np.ndarray
) -> Tensor:
    """(B, K, a, b): the blocks of (JᵀJ)⁻¹ at rows (K or 1, a) and columns (K or 1, b), each a whole variable's."""
    count, device = max(len(rows), len(columns)), jacobian.device
    if not (len(rows) and len(columns)):
        return jacobian.blocks[0].new_zeros(factor.batch, 0, rows.shape[1], columns.shape[1])
    if len(rows) < len(columns):  # One block column serves them all.
        return covariance_blocks(jacobian, factor, columns, rows).mT
    left, right = (torch.as_tensor(x, device=device).expand(count, -1) for x in (rows, columns))
    # The gradient is a small difference of the inverse's columns, which float32 would lose.
    return _Covariance.apply(factor.widest, left, right, *[J.double() for J in jacobian.blocks]).to(jacobian.dtype)
