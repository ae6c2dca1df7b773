"""A plan with the values of one call: its cost, and the cost's derivatives, as functions of the unknowns."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from solver.program import Unsupported
from solver.sparse import BlockHessian, BlockJacobian

from .eager import EagerKernel
from .kernels import Kernel, bind
from .limits import Limits
from .native import NativeKernel
from .padding import Padding, cleared
from .plan import COST, ERROR, Group, Operands, Plan, Point, Space


def total(costs: list[Tensor]) -> Tensor:
    return (costs[0] if len(costs) == 1 else torch.cat(costs, dim=1)).sum(1)


def _operands(group: Group, tensors: Sequence[Tensor], batch: int) -> Operands:
    return Operands(tuple([tensors[i] for i in group.sources]), group.indices, batch, group.count)


def moving(space: Space, x: Tensor, step: Tensor | None) -> Operands:
    return Operands((x, x.new_zeros(1, 1, space.dof) if step is None else step), (None, None), x.shape[0], space.count)


@dataclass(frozen=True, eq=False)
class Problem:
    plan: Plan
    data: tuple[Tensor, ...]  # The auxiliary values, each (B or 1, n, ...).
    batch: int
    kernels: tuple[Kernel, ...]
    paddings: tuple[Padding | None, ...]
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
            padding = Padding.of(group.weightless(operands), batch, group.count)
            if padding is not None and padding.donors is not None:
                operands = padding.fill(operands)
            kernels.append(bind(group.routine, operands, native=native, inference=inference))
            paddings.append(padding)
        retractions = tuple(
            None
            if space.retraction is None
            else bind(space.retraction, moving(space, x, None), native=native, inference=inference)
            for space, x in zip(plan.spaces, point)
        )
        return Problem(plan, data, batch, tuple(kernels), tuple(paddings), retractions, limits)

    @property
    def native(self) -> bool:
        return all(isinstance(kernel, NativeKernel) for kernel in self.kernels)

    def each(self, point: Point) -> Iterator[tuple[Kernel, Operands, Padding | None]]:
        tensors = point + self.data
        for group, kernel, padding in zip(self.plan.groups, self.kernels, self.paddings):
            operands = _operands(group, tensors, self.batch)
            yield kernel, operands if padding is None else padding.fill(operands), padding

    def values(self, term: int, point: Point) -> list[Tensor]:
        """One of the `Terms` for each group, (B, count, ...)."""
        return [cleared(padding, kernel.value(term, operands)) for kernel, operands, padding in self.each(point)]

    def cost(self, point: Point) -> Tensor:
        return total(self.values(COST, point))

    def unpenalised_cost(self, point: Point) -> Tensor:
        """The cost without the constraints' terms."""
        costs = [c.sum(1) for c, group in zip(self.values(COST, point), self.plan.groups) if group.relation is None]
        return sum(costs, point[0].new_zeros(self.batch))

    def ignored_inputs(self, g: int, point: Point, dofs: Sequence[int]) -> list[int]:
        """The unknowns of a group that its residual's derivative does not depend on, whatever their values."""
        kernel, operands, _ = list(self.each(point))[g]
        return [] if self.plan.groups[g].routine.own_jacobians else kernel.ignored(operands, dofs)

    def linearize(self, point: Point) -> tuple[tuple[Tensor, ...], BlockJacobian]:
        residuals, blocks = [], []
        for kernel, operands, padding in self.each(point):
            residual, block = kernel.linearize(operands)
            residuals.append(cleared(padding, residual))
            blocks.append(cleared(padding, block))
        return tuple(residuals), BlockJacobian(self.plan.pattern, blocks)

    def gradient(self, point: Point) -> Tensor:
        parts = [cleared(padding, kernel.gradient(operands)) for kernel, operands, padding in self.each(point)]
        return self.plan.pattern.scatter(parts)

    def hessian(self, point: Point) -> BlockHessian:
        """In float64 whatever the dtype, since rounding its blocks to float32 would hide a long chain's soft modes."""
        parts = []
        for group, (kernel, operands, padding) in zip(self.plan.groups, self.each(point)):
            if group.routine.own_jacobians and isinstance(kernel, NativeKernel):
                kernel = bind(group.routine, operands, native=True, inference=False, order=2)
            try:
                part = kernel.hessian(operands)
            except Unsupported:  # A Hessian's program grows with the square of the unknowns.
                part = bind(group.routine, operands, native=False, inference=False).hessian(operands)
            parts.append(cleared(padding, part).double())
        return BlockHessian(self.plan.pattern, tuple(parts))

    def retract(self, point: Point, step: Tensor) -> Point:
        moved = []
        for space, kernel, x in zip(self.plan.spaces, self.retractions, point):
            part = space.part(step)
            moved.append(x + part if kernel is None else kernel.value(ERROR, moving(space, x, part)).reshape(x.shape))
        return tuple(moved)

    def magnitudes(self, point: Point) -> Tensor:
        """(B, N): for each coordinate, the size of the stored values that it moves."""
        pairs = zip(self.plan.spaces, point)
        parts = [
            x if s.retraction is None else x.flatten(2).abs().amax(2, True).expand(-1, -1, s.dof) for s, x in pairs
        ]
        return torch.cat([part.flatten(1) for part in parts], dim=1).detach().abs()

    def storage_jacobians(self, point: Point) -> list[Tensor | None]:
        """For each space, (B, n, stored entries, dof): how a step moves the stored entries. None: the identity."""
        return [
            None if kernel is None else kernel.linearize(moving(space, x, None))[1]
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
            kernels=tuple(replace(k, rows=index) if isinstance(k, EagerKernel) else k for k in self.kernels),
            paddings=tuple(p and Padding.of(take(p.mask), *p.mask.shape) for p in self.paddings),
            limits=self.limits and self.limits.map(take),
        )
        return problem, tuple(map(take, point)), rows
