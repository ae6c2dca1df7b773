"""Jacobians of independent instances by autograd, and by central differences."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from solver._messages import NO_FORWARD_MODE


class _Seed(torch.autograd.Function):
    """A scalar whose gradient in y is the cotangent. Giving one to `autograd.grad` imports SymPy: 30 MB and 0.4 s."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, cotangent: list[Tensor]) -> Tensor:
        ctx.cotangent = cotangent
        return y.new_zeros(())

    @staticmethod
    def backward(ctx: Any, one: Tensor) -> tuple[Tensor, None]:
        return ctx.cotangent[0], None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        raise NotImplementedError(NO_FORWARD_MODE)


def _pull_back(y: Tensor, x: Tensor, cotangent: Tensor, graph: bool) -> Tensor:
    if not y.requires_grad:
        return torch.zeros_like(x)
    with torch.enable_grad():
        seed = _Seed.apply(y, [cotangent])
    (result,) = torch.autograd.grad(seed, x, retain_graph=True, create_graph=graph, allow_unused=True)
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


def step_scale(x: Tensor) -> Tensor:
    """A scale for differences in x: its own size, with a floor that keeps them above round-off near zero."""
    return x.detach().abs().clamp(min=torch.finfo(x.dtype).eps ** (1 / 6))


def central_differences(function: Callable[[Tensor], Tensor], scale: Tensor, centre: Tensor | None = None) -> Tensor:
    """The (..., m, d) Jacobian at zero of a function from (..., d) to (..., m), whose argument has size `scale`.

    Given the value at the `centre`, it is one-sided where the function is undefined on the other side.
    """
    steps = scale * torch.finfo(scale.dtype).eps ** (1 / 3)
    columns = []
    for j in range(scale.shape[-1]):
        step = steps * _unit(steps, j)
        sides, span = [function(step), function(-step)], 2 * steps[..., j : j + 1]
        if centre is not None:
            defined = [side.isfinite() for side in sides]
            sides = [torch.where(ok, side, centre) for ok, side in zip(defined, sides)]
            span = span * (defined[0].to(span) + defined[1].to(span)) / 2
        columns.append((sides[0] - sides[1]) / span)
    return torch.stack(columns, dim=-1)
