"""Jacobians of independent instances by autograd, and by central differences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NoReturn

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


def _rows(y: Tensor, x: Tensor, graph: bool) -> Tensor:
    """(..., m, d): the pull-back of each unit cotangent. A narrow pass is mostly overhead, so many go at once."""
    size = y.shape[-1]
    together = min(size, _VALUES_IN_A_PASS // max(1, y.numel(), x.numel()))
    if together >= _WORTH_MAPPING and y.requires_grad:
        slot, units = [y], torch.eye(size, dtype=y.dtype, device=y.device)
        with torch.enable_grad():
            seed = _Seed.apply(y, slot)

        def pulled(unit: Tensor) -> Tensor:
            slot[0] = unit.expand_as(y)
            return torch.autograd.grad(seed, x, retain_graph=True, create_graph=graph)[0]

        with suppress(RuntimeError):  # A custom backward pass may not run under vmap.
            return torch.cat([torch.vmap(pulled, out_dims=x.ndim - 1)(part) for part in units.split(together)], dim=-2)
    return torch.stack([_pull_back(y, x, _unit(y, i), graph) for i in range(size)], dim=-2)


def jacobian(y: Tensor, x: Tensor, *, graph: bool, twice: bool, inputs: Sequence[Tensor] = ()) -> Tensor:
    """∂y/∂x, (..., m, d), of y (..., m) whose instances each depend on their own row of x (..., d).

    Independence lets one backward pass give one row for all instances. For a wide residual, which must then be
    `twice` differentiable, a pass gives a column instead: the pull-back is linear in its cotangent, so pulling back
    through it pushes forward. Unlike forward-mode autograd, that is thread-safe. `inputs` are the other tensors
    that y is computed from.
    """
    rows, columns = y.shape[-1], x.shape[-1]
    if not twice or rows <= 2 * columns:
        return _rows(y, x, graph)
    # The gradient of columns is a third derivative, in which torch takes a norm layer's statistics for constants.
    if graph and any(map(uses_own_statistics, graph_nodes([y.grad_fn], inputs))):
        return _rows(y, x, graph)
    cotangent = torch.zeros_like(y, requires_grad=True)
    pulled = _pull_back(y, x, cotangent, True)
    return (
        _rows(pulled, cotangent, graph).mT + pulled.detach()[..., None, :]
    )  # Zero, or NaN in a column that does not exist.


def couples_rows(y: Tensor, x: Tensor) -> bool:
    """Whether some y[b] has a derivative in another row than x[b].

    If none has, scaling each row's cotangent scales that row's gradient alike, and exactly so by a power of two. A
    link whose gain is zero here, as a learned one may start, shows by passing on a NaN from the first row.
    """
    scales = torch.exp2(torch.arange(len(y), device=y.device).to(y.dtype) % 31 - 15)[:, None, None]
    cotangent = _generic(y)
    plain, scaled = _pull_back(y, x, cotangent, False), _pull_back(y, x, cotangent * scales, False) / scales
    slack = torch.finfo(y.dtype).eps ** 0.5 * plain.abs().amax((1, 2), keepdim=True) + torch.finfo(y.dtype).tiny ** 0.5
    linked = ((plain - scaled).abs() > slack) & scaled.isfinite()
    if not torch.is_anomaly_enabled():
        cotangent[0] = torch.nan
        linked[1:] |= (_pull_back(y, x, cotangent, False).isnan() & plain.isfinite())[1:]
    return bool(linked.any())


def _generic(like: Tensor) -> Tensor:
    """Values between 0.5 and 1.5 that satisfy no simple relation, and leave torch's generators alone."""
    generator = torch.Generator("cpu").manual_seed(like.numel())
    return torch.rand(like.shape, generator=generator, device="cpu").to(like) + 0.5


def twice_differentiable(y: Tensor, x: Tensor) -> bool:
    """Whether autograd can differentiate the backward pass from y to x.

    An operation without a second derivative raises, but a custom Function whose backward leaves torch just drops
    terms. So does torch's own logcumsumexp, at a cotangent of zero. Pushing forward through the backward pass then
    disagrees with pulling back.
    """
    u, v = _generic(y), _generic(x).flip(-1)
    try:
        zero = torch.zeros_like(y, requires_grad=True)
        pulled, pushed = _pull_back(y, x, u, False), _pull_back(_pull_back(y, x, zero, True), zero, v, False)
    except RuntimeError:
        return False
    left, right = (pulled * v).nan_to_num(0, 0, 0), (pushed * u).nan_to_num(0, 0, 0)
    size = left.abs().sum() + right.abs().sum()
    return bool((left.sum() - right.sum()).abs() <= torch.finfo(y.dtype).eps ** 0.5 * size)


def step_scale(x: Tensor) -> Tensor:
    """A scale for differences in x: its own size, with a floor that keeps them above round-off near zero."""
    return x.detach().abs().clamp(min=torch.finfo(x.dtype).eps ** (1 / 6))


_FACTOR, _MOST_STEPS = 8, 32  # Together they reach an argument whose unit is 1e-30 of the first guess.
_ACCEPTED = 100  # Times the error that a difference has at the best step, which is epsilon to the power 2/3.
_RESOLVED = 0.1  # With a smaller error a step is within the function's features, and only round-off can raise it.
_GAIN = 0.5  # A larger step must leave this share of the error at most. At a kink, every step has the same error.


def central_differences(function: Callable[[Tensor], Tensor], scale: Tensor, centre: Tensor | None = None) -> Tensor:
    """The (..., m, d) Jacobian at zero of a function from (..., d) to (..., m), whose value there is `centre`.

    `scale` is a guess of that on which the argument varies. Each instance's steps shrink until they resolve the
    function, or grow out of its round-off. A difference is one-sided where the function is undefined on the other side.
    """
    centre = function(torch.zeros_like(scale)) if centre is None else centre
    # Powers of two, so that adding a step to a much larger value is exact.
    steps = (scale * torch.finfo(scale.dtype).eps ** (1 / 3)).log2().round().exp2()
    columns = []
    for j in range(scale.shape[-1]):

        def slopes(step: Tensor, j: int = j) -> Tensor:
            """Forward and backward, (2, ..., m)."""
            both = torch.stack([(function(side * _unit(steps, j)) - centre) / side for side in (step, -step)])
            return torch.where(both.isfinite(), both, both.flip(0))

        with torch.no_grad():
            step, best = _best_step(slopes, steps[..., j : j + 1], centre.isfinite())
        columns.append((slopes(step) if centre.requires_grad and torch.is_grad_enabled() else best).mean(0))
    return torch.stack(columns, dim=-1)


def _best_step(slopes: Callable[[Tensor], Tensor], first: Tensor, defined: Tensor) -> tuple[Tensor, Tensor]:
    """The step whose central difference has the least relative error, and its slopes.

    That error shows against the next smaller step, in the first derivative and in the second. The first counts for
    nothing at a stationary point, and only the second differs where both steps jump over a peak.
    """

    def size(x: Tensor) -> Tensor:
        return torch.where(defined, x, 0).abs().amax(-1, keepdim=True)

    def error_of(found: Tensor, finer: Tensor) -> Tensor:
        slope = size(found).amax(0)
        bend = size(found[0] - found[1] - _FACTOR * (finer[0] - finer[1])) / slope
        return size((found - finer).mean(0)) / slope * (size(found.mean(0)) / slope) + bend.square()

    step, found, errors = first, (start := slopes(first)), list[Tensor]()
    best, accepted = (first, start, torch.ones_like(first)), _ACCEPTED * torch.finfo(first.dtype).eps ** (2 / 3)
    searching = size(found).amax(0) != 0
    while searching.any() and len(errors) < _MOST_STEPS:
        errors.append(error := error_of(found, finer := slopes(step / _FACTOR)))
        better = searching & (error < best[2].clamp(max=_RESOLVED))
        _, _, least = best = _where(better, (step, found, error), best)
        searching = searching & (least > accepted) & (better | (least > _RESOLVED)) & (size(finer).amax(0) != 0)
        step, found = step / _FACTOR, finer
    if not errors:
        return first, start

    # Where no smaller step was better, the error is round-off, as for an offset near zero beside large data.
    step, found, last, searching = first, start, errors[0], best[0] == first
    while (searching := searching & (last > accepted)).any():
        step = torch.where(searching, step * _FACTOR, first)
        error = error_of(coarser := slopes(step), found)
        searching = searching & (error < _GAIN * last)
        best = _where(searching & (error < _RESOLVED), (step, coarser, error), best)
        found, last = coarser, error
    return best[0], best[1]


def _where(mask: Tensor, new: tuple[Tensor, ...], old: tuple[Tensor, ...]) -> Any:
    return tuple([torch.where(mask, a, b) for a, b in zip(new, old)])
