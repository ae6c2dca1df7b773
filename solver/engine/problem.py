"""A plan with the values of one call: its cost, and the cost's derivatives, as functions of the unknowns."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from solver.program import Unsupported
from solver.sparse import BlockHessian, BlockJacobian

from .kernels import Kernel, bind
from .limits import Limits
from .native import NativeKernel
from .plan import COST, ERROR, Group, Operands, Plan, Point, Space, per_element


class _Padding(NamedTuple):
    """The instances of zero weight, whose inputs may be NaN. A zero cotangent would not stop that NaN, so they are
    evaluated on another instance's inputs."""

    mask: Tensor  # (batch, count)
    donor: tuple[int, int] | None  # None: all have zero weight.

    @staticmethod
    def of(mask: Tensor | None, batch: int, count: int) -> _Padding | None:
        if mask is None or not mask.any():
            return None
        mask = mask.expand(batch, count)
        return _Padding(mask, None if mask.all() else divmod(int(mask.flatten().byte().argmin()), count))

    def fill(self, operands: Operands) -> Operands:
        tensors = []
        for x in operands.gathered():
            if self.donor is None:
                x = torch.ones_like(x)
            elif x.shape[:2] != (1, 1):
                mask = self.mask if x.shape[1] > 1 else self.mask.all(1, keepdim=True)
                donor = x[self.donor[0] % x.shape[0], self.donor[1] % x.shape[1]].detach()
                x = torch.where(per_element(mask, x), donor, x)
            tensors.append(x)
        return operands._replace(tensors=tuple(tensors), indices=(None,) * len(tensors))


def _cleared(padding: _Padding | None, result: Tensor) -> Tensor:
    if padding is None:
        return result
    return (
        torch.zeros_like(result) if padding.donor is None else result.masked_fill(per_element(padding.mask, result), 0)
    )


def _operands(group: Group, tensors: Sequence[Tensor], batch: int) -> Operands:
    return Operands(tuple([tensors[i] for i in group.sources]), group.indices, batch, group.count)


def _moving(space: Space, x: Tensor, step: Tensor | None) -> Operands:
    return Operands((x, x.new_zeros(1, 1, space.dof) if step is None else step), (None, None), x.shape[0], space.count)


@dataclass(frozen=True, eq=False)
class Problem:
    plan: Plan
    data: tuple[Tensor, ...]  # The auxiliary values, each (B or 1, n, ...).
    batch: int
    kernels: tuple[Kernel, ...]
    paddings: tuple[_Padding | None, ...]
    retractions: tuple[Kernel | None, ...]
    limits: Limits | None

    @staticmethod
    def bind(
        plan: Plan, point: Point, data: tuple[Tensor, ...], limits: Limits | None, *, native: bool, inference: bool
    ) -> Problem:
        batch = point[0].shape[0]
        kernels, paddings = [], []
        for group in plan.groups:
            operands = _operands(group, point + data, batch)
            padding = _Padding.of(group.weightless(operands), batch, group.count)
            if padding is not None and padding.donor is not None:
                operands = padding.fill(operands)
            kernels.append(bind(group.routine, operands, native=native, inference=inference))
            paddings.append(padding)
        retractions = tuple(
            None
            if space.retraction is None
            else bind(space.retraction, _moving(space, x, None), native=native, inference=inference)
            for space, x in zip(plan.spaces, point)
        )
        return Problem(plan, data, batch, tuple(kernels), tuple(paddings), retractions, limits)

    def _each(self, point: Point) -> Iterator[tuple[Kernel, Operands, _Padding | None]]:
        tensors = point + self.data
        for group, kernel, padding in zip(self.plan.groups, self.kernels, self.paddings):
            operands = _operands(group, tensors, self.batch)
            yield kernel, operands if padding is None else padding.fill(operands), padding

    def values(self, term: int, point: Point) -> list[Tensor]:
        """One of the `Terms` for each group, (B, count, ...)."""
        return [_cleared(padding, kernel.value(term, operands)) for kernel, operands, padding in self._each(point)]

    def cost(self, point: Point) -> Tensor:
        costs = self.values(COST, point)
        return (costs[0] if len(costs) == 1 else torch.cat(costs, dim=1)).sum(1)

    def unpenalised_cost(self, point: Point) -> Tensor:
        """The cost without the constraints' terms."""
        costs = [c.sum(1) for c, group in zip(self.values(COST, point), self.plan.groups) if group.relation is None]
        return sum(costs, point[0].new_zeros(self.batch))

    def ignored_inputs(self, g: int, point: Point, dofs: Sequence[int]) -> list[int]:
        """The unknowns of a group that its residual's derivative does not depend on, whatever their values."""
        kernel, operands, _ = list(self._each(point))[g]
        return [] if self.plan.groups[g].routine.own_jacobians else kernel.ignored(operands, dofs)

    def linearize(self, point: Point) -> tuple[tuple[Tensor, ...], BlockJacobian]:
        residuals, blocks = [], []
        for kernel, operands, padding in self._each(point):
            residual, block = kernel.linearize(operands)
            residuals.append(_cleared(padding, residual))
            blocks.append(_cleared(padding, block))
        return tuple(residuals), BlockJacobian(self.plan.pattern, tuple(blocks))

    def gradient(self, point: Point) -> Tensor:
        parts = [_cleared(padding, kernel.gradient(operands)) for kernel, operands, padding in self._each(point)]
        return self.plan.pattern.scatter(parts)

    def hessian(self, point: Point) -> BlockHessian:
        parts = []
        for group, (kernel, operands, padding) in zip(self.plan.groups, self._each(point)):
            if group.routine.own_jacobians and isinstance(kernel, NativeKernel):
                kernel = bind(group.routine, operands, native=True, inference=False, order=2)
            try:
                part = kernel.hessian(operands)
            except Unsupported:  # A Hessian's program grows with the square of the unknowns.
                part = bind(group.routine, operands, native=False, inference=False).hessian(operands)
            parts.append(_cleared(padding, part))
        return BlockHessian(self.plan.pattern, tuple(parts))

    def retract(self, point: Point, step: Tensor) -> Point:
        moved = []
        for space, kernel, x in zip(self.plan.spaces, self.retractions, point):
            part = space.part(step)
            moved.append(x + part if kernel is None else kernel.value(ERROR, _moving(space, x, part)).reshape(x.shape))
        return tuple(moved)

    def storage_jacobians(self, point: Point) -> list[Tensor | None]:
        """For each space, (B, n, stored entries, dof): how a step moves the stored entries. None: the identity."""
        return [
            None if kernel is None else kernel.linearize(_moving(space, x, None))[1]
            for space, kernel, x in zip(self.plan.spaces, self.retractions, point)
        ]

    def only(self, kept: np.ndarray, point: Point) -> tuple[Problem, Point, np.ndarray]:
        """The problem and point in which each batch element that is not kept repeats one that is, and the row that
        each element then holds. What is computed for those is finite, and can be differentiated and discarded."""
        rows = np.where(kept, np.arange(self.batch), kept.argmax())
        if kept.all():
            return self, point, rows
        index = torch.as_tensor(rows, device=point[0].device)

        def take(x: Tensor) -> Tensor:
            return x if x.shape[0] == 1 else x.index_select(0, index)

        problem = replace(
            self,
            data=tuple(map(take, self.data)),
            paddings=tuple(p and _Padding.of(take(p.mask), *p.mask.shape) for p in self.paddings),
            limits=self.limits and self.limits.map(take),
        )
        return problem, tuple(map(take, point)), rows
