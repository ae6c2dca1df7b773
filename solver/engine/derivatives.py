"""Jacobians of independent instances by autograd, and by central differences."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor


def _pull_back(y: Tensor, x: Tensor, cotangent: Tensor, graph: bool) -> Tensor:
    if not y.requires_grad:
        return torch.zeros_like(x)
    (result,) = torch.autograd.grad(y, x, cotangent, retain_graph=True, create_graph=graph, allow_unused=True)
    return torch.zeros_like(x) if result is None else result


def _unit(like: Tensor, i: int) -> Tensor:
    unit = like.new_zeros(like.shape[-1])
    unit[i] = 1
    return unit.expand_as(like)


def jacobian(y: Tensor, x: Tensor, *, graph: bool, twice: bool) -> Tensor:
    """∂y/∂x, (..., m, d), of y (..., m) whose instances each depend on their own row of x (..., d).

    Independence lets one backward pass give one row for all instances. For a wide residual, which must then be
    `twice` differentiable, a pass gives a column instead: the pull-back is linear in its cotangent, so pulling back
    through it pushes forward. Unlike forward-mode autograd, that is thread-safe.
    """
    rows, columns = y.shape[-1], x.shape[-1]
    if not twice or rows <= 2 * columns:
        return torch.stack([_pull_back(y, x, _unit(y, i), graph) for i in range(rows)], dim=-2)
    cotangent = torch.zeros_like(y, requires_grad=True)
    pulled = _pull_back(y, x, cotangent, True)
    return torch.stack([_pull_back(pulled, cotangent, _unit(x, j), graph) for j in range(columns)], dim=-1)


def twice_differentiable(y: Tensor, x: Tensor) -> bool:
    """Whether autograd can differentiate the backward pass from y to x.

    An operation without a second derivative raises, but a custom Function whose backward leaves torch just drops
    terms. Pushing forward through the backward pass then disagrees with pulling back.
    """
    generator = torch.Generator().manual_seed(0)
    u, v = (torch.rand(t.shape, generator=generator).to(t) + 0.5 for t in (y, x))
    try:
        pulled = _pull_back(y, x, u.requires_grad_(), True)
        pushed = _pull_back(pulled, u, v, False)
    except RuntimeError:
        return False
    left, right = (pulled * v).nan_to_num(0, 0, 0), (pushed * u).nan_to_num(0, 0, 0)
    size = left.abs().sum() + right.abs().sum()
    return bool((left.sum() - right.sum()).abs() <= torch.finfo(y.dtype).eps ** 0.5 * size)


def central_differences(function: Callable[[Tensor], Tensor], scale: Tensor) -> Tensor:
    """The (..., m, d) Jacobian at zero of a function from (..., d) to (..., m), whose argument has size `scale`."""
    steps = scale * torch.finfo(scale.dtype).eps ** (1 / 3)
    columns = []
    for j in range(scale.shape[-1]):
        step = steps * _unit(steps, j)
        columns.append((function(step) - function(-step)) / (2 * steps[..., j : j + 1]))
    return torch.stack(columns, dim=-1)
