"""Jacobians of independent instances by autograd."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from solver._messages import NO_FORWARD_MODE
from solver._program import graph_nodes
from solver._torch import uses_own_statistics

_VALUES_IN_A_PASS = 1 << 17  # Of its cotangents. What lies between them and the result is often 30 times as large.
_WORTH_MAPPING = 8  # Cotangents. Entering vmap costs as much as a few narrow passes.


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


def pull_back(y: Tensor, x: Tensor, cotangent: Tensor, graph: bool) -> Tensor:
    if not y.requires_grad:
        return torch.zeros_like(x)
    with torch.enable_grad():
        seed = _Seed.apply(y, [cotangent])
    (result,) = torch.autograd.grad(seed, x, retain_graph=True, create_graph=graph, allow_unused=True)
    return torch.zeros_like(x) if result is None else result


def unit_like(like: Tensor, i: int) -> Tensor:
    unit = like.new_zeros(like.shape[-1])
    unit[i] = 1
    return unit.expand_as(like)


def _rows(y: Tensor, x: Tensor, graph: bool) -> Tensor:
    """(..., m, d): the pull-back of each unit cotangent. A narrow pass is mostly overhead, so many go at once."""
    size = y.shape[-1]
    together = min(size, _VALUES_IN_A_PASS // max(1, y.numel(), x.numel()))
    if together >= _WORTH_MAPPING and y.requires_grad:
        slot, rows = [y], torch.arange(size, device=y.device)
        with torch.enable_grad():
            seed = _Seed.apply(y, slot)

        def pulled(row: Tensor) -> Tensor:
            slot[0] = (rows == row).to(y.dtype).expand_as(y)
            return torch.autograd.grad(seed, x, retain_graph=True, create_graph=graph)[0]

        with suppress(RuntimeError):  # A custom backward pass may not run under vmap.
            return torch.cat([torch.vmap(pulled, out_dims=x.ndim - 1)(part) for part in rows.split(together)], dim=-2)
    return torch.stack([pull_back(y, x, unit_like(y, i), graph) for i in range(size)], dim=-2)


def jacobian(y: Tensor, x: Tensor, *, graph: bool, by_columns: bool, inputs: Sequence[Tensor] = ()) -> Tensor:
    """∂y/∂x, (..., m, d), of y (..., m) whose instances each depend on their own row of x (..., d).

    Independence lets one backward pass give one row for all instances. For a wide residual, if `by_columns`
    allows it, a pass gives a column instead: the pull-back is linear in its cotangent, so pulling back
    through it pushes forward. Unlike forward-mode autograd, that is thread-safe. `inputs` are the other tensors
    that y is computed from.
    """
    rows, columns = y.shape[-1], x.shape[-1]
    if not by_columns or rows <= 2 * columns:
        return _rows(y, x, graph)
    # The gradient of columns is a third derivative, in which torch takes a norm layer's statistics for constants.
    if graph and any(map(uses_own_statistics, graph_nodes([y.grad_fn], inputs))):
        return _rows(y, x, graph)
    cotangent = torch.zeros_like(y, requires_grad=True)
    pulled = pull_back(y, x, cotangent, True)
    return (
        _rows(pulled, cotangent, graph).mT + pulled.detach()[..., None, :]
    )  # Zero, or NaN in a column that does not exist.


def couples_rows(y: Tensor, x: Tensor) -> bool:
    """Whether some y[b] has a derivative in another row than x[b].

    If none has, scaling each row's cotangent scales that row's gradient alike, and exactly so by a power of two. A
    link whose gain is zero here, as a learned one may start, shows by passing on a NaN from the first row.
    """
    scales = torch.exp2(torch.arange(len(y), device=y.device).to(y.dtype) % 31 - 15)[:, None, None]
    cotangent = generic(y)
    plain, scaled = pull_back(y, x, cotangent, False), pull_back(y, x, cotangent * scales, False) / scales
    slack = torch.finfo(y.dtype).eps ** 0.5 * plain.abs().amax((1, 2), keepdim=True) + torch.finfo(y.dtype).tiny ** 0.5
    linked = ((plain - scaled).abs() > slack) & scaled.isfinite()
    if not torch.is_anomaly_enabled():
        cotangent[0] = torch.nan
        linked[1:] |= (pull_back(y, x, cotangent, False).isnan() & plain.isfinite())[1:]
    return bool(linked.any())


def generic(like: Tensor) -> Tensor:
    """Values between 0.5 and 1.5 that satisfy no simple relation, and leave torch's generators alone."""
    # Torch's generator would make a residual that calls `super().jacobians()` look random.
    values = np.random.default_rng(like.numel()).uniform(0.5, 1.5, like.numel())
    return torch.from_numpy(values).to(like).view(like.shape)
