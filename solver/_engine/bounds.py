"""Fixed coordinates and bounds. Both take coordinates out of the linear systems; bounds also cut steps short."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from solver._program import join, pointwise, select

from .plan import Values, VariableBlock, with_derivative_of

_REACH = 4  # Epsilons by which a step overshoots a bound, which covers the rounding of the step and of its sum with x.
_STEP_BACK = 0.05  # The share of the way that a step leaves, where it must not reach a bound.


@pointwise
def _projected(x: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    return torch.where(x <= lower, lower, torch.where(x >= upper, upper, x))


@pointwise
def _clipped(step: Tensor, x: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    return step.clamp(lower - x, upper - x)


@pointwise
def _reaching(step: Tensor, x: Tensor, lower: Tensor, upper: Tensor, epsilon: float) -> Tensor:
    ends = (step == lower - x) | (step == upper - x)
    return step + torch.where(ends, step.sign() * (x.abs() + step.abs()) * _REACH * epsilon, 0).detach()


@pointwise
def _short_of(bound: Tensor, x: Tensor, chosen: Tensor) -> Tensor:
    return torch.where(chosen & bound.isfinite(), bound + _STEP_BACK * (x - bound), bound)


@pointwise
def _is_active(slope: Tensor, x: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    low, high = x <= lower, x >= upper
    return torch.where(low & (slope > 0) | high & (slope < 0) | low & high, 1.0, 0.0)


@pointwise
def _on_bound(_: Tensor, x: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    return torch.where((x <= lower) | (x >= upper), 1.0, 0.0)


@pointwise
def _zeros(like: Tensor) -> Tensor:
    return torch.where(like > 0, 0.0, 0.0)


@pointwise
def _either(active: Tensor, fixed: Any) -> Tensor:
    return (active > 0) | fixed


class Bounds(NamedTuple):
    variable_blocks: tuple[VariableBlock, ...]
    fixed: Tensor | None  # bool (1, N)
    boxes: tuple[tuple[Tensor, Tensor] | None, ...]  # For each block, (B or 1, n, dof) lower and upper bounds.

    @property
    def bounded(self) -> bool:
        return any(self.boxes)

    def _by_block(
        self, inside: Callable[..., Tensor], free: Callable, vector: Tensor, values: Values, *more: Any
    ) -> Tensor:
        """(B, N): inside(share, x, lower, upper, *more) for a bounded block's share of the vector, or free(share)."""
        parts = []
        for block, x, box in zip(self.variable_blocks, values, self.boxes):
            share = block.part(vector).flatten(1)
            parts.append(free(share) if box is None else inside(share, *(y.flatten(1) for y in (x, *box)), *more))
        return join(parts)

    def project(self, values: Values) -> Values:
        """The nearest feasible values. A coordinate on or beyond a bound takes the bound's derivative."""
        return tuple(
            x if box is None else _projected(*(y.flatten(1) for y in (x, *box))).reshape(*x.shape)
            for x, box in zip(values, self.boxes)
        )

    def stepped_back(self, values: Values, chosen: Tensor) -> Bounds:
        """Bounds that lie a little nearer to the values, for the batch elements in a (B, 1) mask."""
        boxes: Any = tuple(
            box and tuple(_short_of(side.flatten(1), x.flatten(1), chosen).reshape(*x.shape) for side in box)
            for x, box in zip(values, self.boxes)
        )
        return self._replace(boxes=boxes)

    def clip(self, values: Values, step: Tensor) -> Tensor:
        """The part of a step that `project` lets through."""
        return self._by_block(_clipped, lambda share: share, step, values) if self.bounded else step

    def reaching(self, values: Values, step: Tensor) -> Tensor:
        """A clipped step, lengthened by round-off where it ends on a bound, so that it is sure to get there."""
        return self._by_block(_reaching, lambda share: share, step, values, torch.finfo(step.dtype).eps)

    @torch.no_grad()
    def active_set(self, values: Values, gradient: Tensor) -> Tensor:
        """bool (B, N): the coordinates that are fixed, or that descent presses against a bound."""
        active = self._by_block(_is_active, _zeros, gradient, values) if self.bounded else _zeros(gradient)
        return _either(active, False if self.fixed is None else self.fixed)

    @torch.no_grad()
    def held(self, values: Values, like: Tensor) -> Tensor:
        """bool, shaped `like` a tangent vector: the coordinates that are fixed, or on a bound."""
        return _either(self._by_block(_on_bound, _zeros, like, values), False if self.fixed is None else self.fixed)

    def attach(self, values: Values, start: Values, gradient: Tensor) -> Values:
        """`values`, whose active set is differentiated as the bounds or starting values that hold it."""
        active, attached = self.active_set(values, gradient), []
        if self.fixed is not None:
            active = active & ~self.fixed
        for block, x, first, box in zip(self.variable_blocks, values, start, self.boxes):
            if box is not None:
                bound = torch.where((x <= box[0]) & (block.part(gradient) > 0), box[0], box[1])
                x = torch.where(block.part(active), bound, x)
            if self.fixed is not None and first.requires_grad:
                x = following_start(block, block.part(self.fixed), x, first)
            attached.append(x)
        return tuple(attached)


def following_start(block: VariableBlock, fixed: Tensor, x: Tensor, start: Tensor) -> Tensor:
    """(B, n, ...) values, which are differentiated as moving with their start in the (B or 1, n, dof) coordinates."""
    if block.retraction is None:
        return torch.where(fixed, start, x)
    # On a group, the free coordinates move a value within a coset of its start, and the coset moves with the start.
    flat = start.expand_as(x).flatten(0, 1)
    offset = block.local(flat.detach(), x.detach().flatten(0, 1)).nan_to_num(0, 0, 0)  # A failed element may hold NaN.
    carried = block.retraction.terms(0, None, flat, offset).error.reshape(x.shape)
    partly = select(fixed.any(2), with_derivative_of(x, carried), x)
    return select(fixed.all(2), start, partly)
