"""Fixed coordinates and bounds. Both take coordinates out of the linear systems; bounds also cut steps short."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .plan import Values, VariableBlock, per_element, with_derivative_of


@dataclass(frozen=True, eq=False)
class Bounds:
    variable_blocks: tuple[VariableBlock, ...]
    fixed: Tensor | None  # bool (1, N)
    boxes: tuple[tuple[Tensor, Tensor] | None, ...]  # For each space, (B or 1, n, dof) lower and upper bounds.

    @property
    def bounded(self) -> bool:
        return any(self.boxes)

    def map(self, function: Callable[[Tensor], Tensor]) -> Bounds:
        return Bounds(
            self.variable_blocks, self.fixed, tuple(b and (function(b[0]), function(b[1])) for b in self.boxes)
        )

    def project(self, values: Values) -> Values:
        """The nearest feasible point. A coordinate on or beyond a bound takes the bound's derivative."""
        return tuple(
            x if b is None else torch.where(x <= b[0], b[0], torch.where(x >= b[1], b[1], x))
            for x, b in zip(values, self.boxes)
        )

    def clip(self, values: Values, step: Tensor) -> Tensor:
        """The part of a step that `project` lets through."""
        if not self.bounded:
            return step
        parts = [block.part(step) for block in self.variable_blocks]
        parts = [h if b is None else h.clamp(b[0] - x, b[1] - x) for h, x, b in zip(parts, values, self.boxes)]
        return torch.cat([h.flatten(1) for h in parts], dim=1)

    def landing(self, values: Values, step: Tensor) -> Tensor:
        """A clipped step, lengthened by round-off where it ends on a bound, so that it is sure to get there."""
        parts = []
        for block, x, box in zip(self.variable_blocks, values, self.boxes):
            h = block.part(step)
            if box is not None:
                ends = (h == box[0] - x) | (h == box[1] - x)
                h = h + (ends * h.sign() * (x.abs() + h.abs()) * 4 * torch.finfo(h.dtype).eps).detach()
            parts.append(h.flatten(1))
        return torch.cat(parts, dim=1)

    def held(self, values: Values, gradient: Tensor) -> Tensor:
        """bool (B, N): the coordinates that are fixed, or that descent presses against a bound."""
        if self.fixed is not None and not self.bounded:
            return self.fixed.expand_as(gradient)
        parts = []
        for block, x, box in zip(self.variable_blocks, values, self.boxes):
            slope = block.part(gradient)
            if box is None:
                parts.append(torch.zeros_like(slope, dtype=torch.bool))
            else:
                low, high = x <= box[0], x >= box[1]
                parts.append(low & (slope > 0) | high & (slope < 0) | low & high)
        pressed = torch.cat([part.flatten(1) for part in parts], dim=1)
        return pressed if self.fixed is None else pressed | self.fixed

    def attach(self, values: Values, start: Values, gradient: Tensor) -> Values:
        """`values`, whose held coordinates are differentiated as the bounds or starting values that hold them."""
        pressed, attached = self.held(values, gradient), []
        if self.fixed is not None:
            pressed = pressed & ~self.fixed
        for block, x, first, box in zip(self.variable_blocks, values, start, self.boxes):
            if box is not None:
                bound = torch.where((x <= box[0]) & (block.part(gradient) > 0), box[0], box[1])
                x = torch.where(block.part(pressed), bound, x)
            if self.fixed is not None and first.requires_grad:
                x = _follow(block, block.part(self.fixed), x, first)
            attached.append(x)
        return tuple(attached)


def _follow(block: VariableBlock, fixed: Tensor, x: Tensor, start: Tensor) -> Tensor:
    if block.retraction is None:
        return torch.where(fixed, start, x)
    # On a group, the free coordinates move a value within a coset of its start, and the coset moves with the start.
    flat = start.flatten(0, 1)
    offset = block.local(flat.detach(), x.detach().flatten(0, 1))
    carried = block.retraction.terms(0, None, flat, offset).error.reshape(x.shape)
    partly = torch.where(per_element(fixed.any(2), x), with_derivative_of(x, carried), x)
    return torch.where(per_element(fixed.all(2), x), start, partly)
