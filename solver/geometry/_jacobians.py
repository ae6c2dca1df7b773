"""The `jacobians` out-lists, and Jacobians by autograd for classes that do not write their own."""

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from solver.geometry.switches import no_lie_group_check

OptionalJacobians = list[Tensor] | None


def check_empty(jacobians: OptionalJacobians) -> None:
    if jacobians is not None and (not isinstance(jacobians, list) or jacobians):
        raise ValueError("Jacobians are appended to the list that you pass: it must be an empty list, or None.")


def with_batch(tensor: Tensor, batch: int) -> Tensor:
    """`tensor` with a batch of 1 repeated. Not an expanded view, since callers may write into a Jacobian."""
    return tensor if tensor.shape[0] == batch else tensor.expand(batch, *tensor.shape[1:]).clone()


def identity(size: int, like: Tensor) -> Tensor:
    """(B, size, size) identity matrices, with the batch size, dtype and device of `like`."""
    return torch.eye(size, dtype=like.dtype, device=like.device).repeat(like.shape[0], 1, 1)


def at_zero(function: Callable[[Tensor], Tensor], dof: int, like: Tensor) -> Tensor:
    """The (B, m, dof) Jacobian at zero of a map from (B, dof) to (B, m) that treats each row on its own."""
    with no_lie_group_check(silent=True):
        value, pull_back, *_ = torch.func.vjp(function, like.new_zeros(like.shape[0], dof))
        basis = torch.eye(value.shape[1], dtype=value.dtype, device=value.device)
        return torch.stack([pull_back(row.expand_as(value))[0] for row in basis], 1)


def supplied(method: Callable[[list[Tensor]], object]) -> list[Tensor]:
    """The Jacobians that a subclass's method appends: none if it ignores the list or raises NotImplementedError."""
    jacobians: list[Tensor] = []
    with suppress(NotImplementedError):
        method(jacobians)
    return jacobians
