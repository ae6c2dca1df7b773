"""The ways in which the eager path calls a function on (batch, count) instances, from the fastest to the slowest.

Each takes inputs of shape (batch or 1, count or 1, ...) and gives outputs of shape (batch, count, ...). The function
gets copies, since it may write to its arguments.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

Function = Callable[..., Sequence[Tensor]]
Mapping = Callable[[Function, Sequence[Tensor], int, int], list[Tensor]]


def _call(function: Function, size: int, *inputs: Tensor) -> tuple[Tensor, ...]:
    outputs = function(*(x.clone() for x in inputs))
    for y in outputs:
        if y.shape[0] not in (1, size):
            raise ValueError(
                f"A residual returned a batch of {y.shape[0]} for variables with a batch of {size}. If it captures "
                "a tensor with a batch axis, pass that as an auxiliary variable, or give the unknowns that batch size."
            )
    return tuple(y.expand(size, *y.shape[1:]) for y in outputs)


def _over_first_axis(function: Function, *inputs: Tensor) -> Sequence[Tensor]:
    axes = tuple(None if x.shape[0] == 1 else 0 for x in inputs)
    arguments = [x[0] if axis is None else x for x, axis in zip(inputs, axes)]
    if 0 not in axes:
        return tuple(y[None] for y in function(*arguments))
    return torch.vmap(function, in_dims=axes, randomness="different")(*arguments)


def vectorised(function: Function, inputs: Sequence[Tensor], batch: int, count: int) -> list[Tensor]:
    """under vmap"""

    def instance(*values: Tensor) -> tuple[Tensor, ...]:
        return tuple(y[0] for y in _call(function, 1, *(x[None] for x in values)))

    outputs = _over_first_axis(partial(_over_first_axis, instance), *inputs)
    return [y.expand(batch, count, *y.shape[2:]) for y in outputs]


def stacked(function: Function, inputs: Sequence[Tensor], batch: int, count: int) -> list[Tensor]:
    """as one large batch"""
    size = batch * count

    def expanded(*values: Tensor) -> Sequence[Tensor]:  # After the copies are made, since a shared image is large.
        return function(*(x.expand(size, *x.shape[1:]) for x in values))

    return [y.unflatten(0, (batch, count)) for y in _call(expanded, size, *as_rows(inputs, batch, count))]


def as_rows(inputs: Sequence[Tensor], batch: int, count: int) -> list[Tensor]:
    """The inputs with a row for each instance, or one row for all."""
    return [x[0] if x.shape[:2] == (1, 1) else x.expand(batch, count, *x.shape[2:]).flatten(0, 1) for x in inputs]


def _columns(tensor: Tensor, count: int) -> Sequence[Tensor]:
    return tensor.unbind(1) * (count // tensor.shape[1])


def by_cost(function: Function, inputs: Sequence[Tensor], batch: int, count: int) -> list[Tensor]:
    """one cost at a time, on the whole batch"""
    results = [_call(function, batch, *values) for values in zip(*(_columns(x, count) for x in inputs))]
    return [torch.stack(parts, dim=1) for parts in zip(*results)]


def by_instance(function: Function, inputs: Sequence[Tensor], batch: int, count: int) -> list[Tensor]:
    """one cost and one batch element at a time"""
    rows = zip(*(x.split(1) * (batch // x.shape[0]) for x in inputs))
    return [torch.cat(parts) for parts in zip(*(by_cost(function, values, 1, count) for values in rows))]
