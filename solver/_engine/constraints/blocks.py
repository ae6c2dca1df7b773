"""Operations on a pattern's blocks that can be recorded. A group that takes no part has blocks without rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from solver._program import pointwise
from solver._sparse import BlockJacobian


def without_rows(blocks: Tensor) -> Tensor:
    return blocks.new_empty(*blocks.shape[:2], 0, blocks.shape[3])


def by_entry(function: Callable[[Tensor], Tensor], jacobian: BlockJacobian) -> BlockJacobian:
    return BlockJacobian(
        jacobian.pattern, [function(x.flatten(1)).reshape(*x.shape) if x.numel() else x for x in jacobian.blocks]
    )


def squared(jacobian: BlockJacobian) -> BlockJacobian:
    return by_entry(_square, jacobian)


def weighted(x: Tensor, weight: Tensor) -> Tensor:
    """x times a weight for each batch element, or for each entry. A weight of zero clears what is not finite, too."""
    return _weighted(x.flatten(1), weight).reshape(*x.shape) if x.numel() else x


def rows_weighted(blocks: Tensor, weights: Tensor) -> Tensor:
    """(B, K, m, d) times (B, K, m)."""
    return weighted(blocks, weights.flatten(1).repeat_interleave(blocks.shape[3], 1))


def scatter(like: BlockJacobian, parts: Sequence[Tensor], ones: Sequence[Tensor]) -> Tensor | float:
    """`Pattern.scatter`, as the transposed product of Jacobians that have one row each with (B, K, 1) `ones`."""
    if not any(x.numel() for x in parts):
        return 0.0
    blocks = [x.reshape(*x.shape[:2], 1, -1) if x.numel() else without_rows(y) for x, y in zip(parts, like.blocks)]
    forces = [one if x.numel() else one.new_empty(*one.shape[:2], 0) for x, one in zip(parts, ones)]
    return BlockJacobian(like.pattern, blocks).rmatvec(forces)


@pointwise
def _square(x: Tensor) -> Tensor:
    return x * x


@pointwise
def _weighted(x: Tensor, weight: Tensor) -> Tensor:
    return torch.where(weight > 0, weight * x, 0)
