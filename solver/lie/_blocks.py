"""Small vectors and matrices whose leading axes broadcast."""

from collections.abc import Sequence

import torch
from torch import Tensor


def eye(size: int, like: Tensor) -> Tensor:
    return torch.eye(size, dtype=like.dtype, device=like.device)


def dot(a: Tensor, b: Tensor) -> Tensor:
    """Inner product over the last axis, which is kept with size 1."""
    return (a * b).sum(-1, keepdim=True)


def cross(a: Tensor, b: Tensor) -> Tensor:
    if a.ndim != b.ndim:
        a, b = torch.broadcast_tensors(a, b)
    return torch.linalg.cross(a, b)


def outer(a: Tensor, b: Tensor) -> Tensor:
    return a.unsqueeze(-1) * b.unsqueeze(-2)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """a @ b. That may round to TF32 on a GPU, and to less under autocast, which takes a rotation off its manifold."""
    if a.dtype is not torch.float32 or (a.is_cpu and not torch.is_autocast_enabled("cpu")):
        return a @ b
    return (a.unsqueeze(-1) * b.unsqueeze(-3)).sum(-2)


def matvec(matrix: Tensor, vector: Tensor) -> Tensor:
    # Not matmul, which would copy the matrix once for each point of a cloud.
    return (matrix * vector.unsqueeze(-2)).sum(-1)


def matrix(*rows: Sequence[Tensor]) -> Tensor:
    """The matrix with the given entries, which all have one shape."""
    entries = torch.stack([entry for row in rows for entry in row], -1)
    return entries.reshape(*entries.shape[:-1], len(rows), len(rows[0]))


def block(*rows: Sequence[Tensor]) -> Tensor:
    """The matrix with the given blocks, which all have the same leading axes."""
    return torch.cat([torch.cat(list(row), -1) for row in rows], -2)


def append_column(left: Tensor, column: Tensor) -> Tensor:
    """[left | column], broadcasting the leading axes."""
    left, column = torch.broadcast_tensors(left, column.unsqueeze(-1))
    return torch.cat([left, column[..., :1]], -1)


def append_row(top: Tensor, corner: float) -> Tensor:
    """`top` above the row (0, ..., 0, corner)."""
    zeros = torch.zeros_like(top[..., :1, :])
    return block([top], [zeros[..., 1:], zeros[..., :1] + corner])
