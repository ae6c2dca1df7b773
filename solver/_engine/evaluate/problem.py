"""A plan with the values of one call: its cost, and the cost's derivatives, as functions of the unknowns."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from solver._program import Unsupported, absolute, as_operand, join, map_leaves, pointwise, total
from solver._sparse import BlockHessian, BlockJacobian, Source

from ..bounds import Bounds
from ..plan import COST, ERROR, SCALE, CostGroup, Operands, Plan, Values, VariableBlock, detached
from .absent import AbsentKernel
from .batch import check_packed
from .eager import EagerKernel
from .kernels import Kernel, bind
from .mapping import by_cost
from .native import NativeKernel
from .padding import cleared, filled, of_donors, padding_mask, redirected
from .presence import Presence
from .recomputed import Recomputed


@pointwise
def _sum(x: Tensor, step: Tensor) -> Tensor:
    return x + step


def _largest(entries: list[Tensor]) -> Tensor:
    return reduce(lambda a, b: a.maximum(b), [x.abs() for x in entries])


@pointwise
def _on_manifold(entries: Any, translation: tuple[int, ...], dof: int) -> list[Tensor]:
    """An element's largest entry stands for all its coordinates. But a pose's translation is a length, and the rest of
    its tangent has no unit."""
    rest = _largest([x for i, x in enumerate(entries) if i not in translation])
    if not translation:
        return [rest] * dof
    length = _largest([entries[i] for i in translation]) / rest  # A similarity's steps are in units of its scale.
    return [length] * len(translation) + [rest / rest] * (dof - len(translation))


def _operands(group: CostGroup, tensors: Sequence[Tensor], batch: int) -> Operands:
    inputs, presence = tuple([tensors[i] for i in group.sources]), group.presence
    if presence is None:
        return Operands(inputs, group.indices, batch, group.count)
    indices = tuple([presence.index(i, x) for i, x in enumerate(inputs)])
    return Operands(tuple([x.flatten(0, 1)[None] for x in inputs]), indices, 1, len(presence.places))


def _finished(presence: Presence | None, padding: Tensor | None, result: Tensor, *, blocks: bool = False) -> Tensor:
    """A kernel's result as (B, count, ...), with zeros for the instances that are absent or padding. The `blocks` of a
    matrix may stay packed."""
    if blocks and padding is None:
        return result
    if presence is not None:
        result = presence.spread(result)
    elif padding is not None and result.shape[:2] != padding.shape:  # It was redirected.
        result = result.reshape(*padding.shape, *result.shape[2:])
    return cleared(padding, result)


@lru_cache(64)
def _no_step(dof: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.zeros(1, 1, dof, dtype=dtype, device=device)


def moving(block: VariableBlock, x: Tensor, step: Tensor | None) -> Operands:
    step = _no_step(block.dof, x.dtype, x.device) if step is None else step
    return Operands((x, step), (None, None), x.shape[0], block.count)


@dataclass(frozen=True, eq=False)
class Problem:
    plan: Plan
    data: tuple[Tensor, ...]  # The auxiliary values, each (B or 1, n, ...).
    batch: int
    kernels: tuple[Kernel, ...]
    paddings: tuple[Tensor | None, ...]  # For each group, bool (B, count): the instances of zero weight.
    retractions: tuple[Kernel | None, ...]
    bounds: Bounds | None
    second_order: bool = False  # See `to_second_order`.

    @staticmethod
    def bind(
        plan: Plan, values: Values, data: tuple[Tensor, ...], bounds: Bounds | None, *, native: bool, inference: bool
    ) -> Problem:
        batch = values[0].shape[0]
        kernels, paddings = [], []
        for group in plan.groups:
            operands = _operands(group, values + data, batch)
            padding = padding_mask(group.weightless(operands), operands.batch, operands.count)
            if padding is not None and not padding.all():
                operands = of_donors(padding, operands)
            if group.presence and batch > 1:
                check_packed(group.function, operands, [len((values + data)[i]) for i in group.sources])
            kernels.append(bind(group.function, operands, native=native, inference=inference))
            paddings.append(padding if padding is None or not group.presence else group.presence.spread(padding))
        retractions = tuple(
            None
            if block.retraction is None or not plan.groups
            else bind(block.retraction, moving(block, x, None), native=native, inference=inference)
            for block, x in zip(plan.variable_blocks, values)
        )
        return Problem(plan, data, batch, tuple(kernels), tuple(paddings), retractions, bounds)

    @property
    def native(self) -> bool:
        return {EagerKernel, AbsentKernel}.isdisjoint(map(type, self.kernels + self.retractions))

    @property
    def bounded(self) -> bool:
        return self.bounds is not None and self.bounds.bounded

    @property
    def separable(self) -> bool:
        """Whether it can be evaluated on a part of its batch, which a residual that captures a batch cannot, and
        without analysing the sparsity again."""
        kernels = self.kernels + self.retractions
        return not (self.plan.per_element or any(isinstance(k, EagerKernel) and k.mapping is by_cost for k in kernels))

    def arrays(self) -> tuple[Any, ...]:
        """All the tensors that it holds, in nested tuples, with the data as programs read it."""
        data, *rest = self._held()
        for kernel in self.kernels:
            if isinstance(kernel, NativeKernel) and kernel.converts_to:
                return tuple([as_operand(x, kernel.converts_to) for x in data]), *rest
        return data, *rest

    def _held(self) -> tuple[Any, ...]:
        extras = tuple([k.extras if isinstance(k, NativeKernel) else None for k in self.kernels + self.retractions])
        return self.data, extras, self.paddings, self.bounds and self.bounds[1:]

    def with_arrays(self, arrays: tuple[Any, ...], batch: int) -> Problem:
        data, extras, paddings, bounds = arrays
        pairs = zip(self.kernels + self.retractions, extras)
        kernels: Any = tuple([replace(k, extras=own) if isinstance(k, NativeKernel) else k for k, own in pairs])
        groups, bounds = len(self.kernels), bounds and Bounds(self.plan.variable_blocks, *bounds)
        return Problem(self.plan, data, batch, kernels[:groups], paddings, kernels[groups:], bounds, self.second_order)

    def double(self) -> Problem:
        """A native float32 problem for float64 values, without its bounds."""
        wide: Any = [k.double() if isinstance(k, NativeKernel) else k for k in self.kernels + self.retractions]
        narrow = {i for group, kernel in zip(self.plan.groups, wide) if kernel.trace.tables for i in group.sources}
        given = enumerate(self.arrays()[0], len(self.plan.variable_blocks))  # Its integers are rounded to float32.
        groups, data = len(self.kernels), tuple([x if i in narrow else x.double() for i, x in given])
        return replace(self, data=data, kernels=tuple(wide[:groups]), retractions=tuple(wide[groups:]), bounds=None)

    def recipe(self) -> Hashable:
        """For a native problem: with its graph and the shapes of its arrays, all that it computes."""
        traces = [k.trace if isinstance(k, NativeKernel) else None for k in self.kernels + self.retractions]
        return *traces, self.plan.wiring

    def take(self, rows: Tensor) -> Problem:
        """The problem of these batch elements."""
        arrays = map_leaves(lambda x: x if len(x) == 1 else x[rows], self._held())
        return replace(self.with_arrays(arrays, len(rows)), plan=self.plan.take(rows))

    def each(self, values: Values) -> Iterator[tuple[Kernel, Operands, Callable[..., Tensor]]]:
        """Each group's kernel and operands, and the function that its results must go through."""
        tensors = values + self.data
        for group, kernel, padding in zip(self.plan.groups, self.kernels, self.paddings):
            operands = _operands(group, tensors, self.batch)
            # Torch may refuse a NaN, as in an index. A program only passes it on, which matters only to gradients.
            if padding is not None and (torch.is_grad_enabled() or not isinstance(kernel, NativeKernel)):
                fill = redirected if isinstance(kernel, NativeKernel) and kernel.trace.tables else filled
                operands = fill(group.presence.packed(padding) if group.presence else padding, operands)
            if group.presence and not operands.count and isinstance(kernel, EagerKernel):
                kernel = AbsentKernel(kernel.function, kernel.mapping, kernel.reason)
            yield kernel, operands, partial(_finished, group.presence, padding)

    def evaluate(self, term: int, values: Values) -> list[Tensor]:
        """One of the `Terms` for each group, (B, count, ...)."""
        return [finished(kernel.value(term, operands)) for kernel, operands, finished in self.each(values)]

    def cost(self, values: Values) -> Tensor:
        return self.cost_column(values)[:, 0]

    def cost_column(self, values: Values) -> Tensor:
        return total(*self.evaluate(COST, values))

    def cost_without_constraints(self, values: Values) -> Tensor:
        """Even where they are not defined."""
        costs = [c.sum(1) for c, group in zip(self.evaluate(COST, values), self.plan.groups) if group.relation is None]
        return sum(costs, values[0].new_zeros(self.batch))

    def ignored_inputs(self, g: int, values: Values) -> list[int]:
        """The unknowns of a group that its residual's derivative does not depend on, whatever their values."""
        (kernel, operands, _), function = list(self.each(values))[g], self.plan.groups[g].function
        if function.own_jacobians:
            return []
        if isinstance(kernel, NativeKernel):
            return kernel.ignored(function.dofs)
        return kernel.disconnected_inputs(operands, len(function.dofs))

    def lost_derivative(self, g: int, values: Values) -> str | None:
        """How a group's residual drops a derivative that autograd is trusted with. No program has such an operation."""
        if isinstance(kernel := self.kernels[g], NativeKernel) or kernel.function.own_jacobians:
            return None
        _, operands, _ = list(self.each(values))[g]
        return kernel.lost_derivative(operands)

    def linearize(self, values: Values) -> tuple[tuple[Tensor, ...], BlockJacobian]:
        residuals, blocks = [], []
        for kernel, operands, finished in self.each(values):
            residual, block = kernel.linearize(operands)
            residuals.append(finished(residual))
            blocks.append(finished(block, blocks=True))
        return tuple(residuals), BlockJacobian(self.plan.pattern, blocks)

    def source(self, values: Values) -> tuple[Source, list[Any]] | None:
        """What a backward pass computes the linearisation from again. None where it must be saved instead: for eager
        residuals, for padding, and where a cost touches an unknown twice."""
        if not torch.is_grad_enabled():
            return None
        traces, arguments = [], []
        for g, (group, kernel, padding) in enumerate(zip(self.plan.groups, self.kernels, self.paddings)):
            if not isinstance(kernel, NativeKernel) or padding is not None or self.plan.pattern.repeats(g):
                return None
            traces.append(kernel.trace)
            arguments.append(kernel.arguments(_operands(group, values + self.data, self.batch)))
        return Recomputed.of(self.plan, traces, arguments)

    def gradient(self, values: Values) -> Tensor:
        parts = [finished(kernel.gradient(operands)) for kernel, operands, finished in self.each(values)]
        return self.plan.pattern.scatter(parts)

    def to_second_order(self, values: Values) -> Problem:
        """The problem with kernels that also give Hessians."""
        if self.second_order:
            return self
        kernels = []
        for group, (kernel, operands, _) in zip(self.plan.groups, self.each(values)):
            if group.function.own_jacobians and isinstance(kernel, NativeKernel):
                kernel = bind(group.function, operands, native=True, inference=False, order=2)
            try:
                if isinstance(kernel, NativeKernel):
                    kernel.hessian_program(values[0].dtype)
            except Unsupported:  # A Hessian's program grows with the square of the unknowns.
                kernel = bind(group.function, operands, native=False, inference=False)
            kernels.append(kernel)
        return replace(self, kernels=tuple(kernels), second_order=True)

    def hessian(self, values: Values) -> BlockHessian:
        """In float64 whatever the dtype, since rounding its blocks to float32 would hide a long chain's soft modes."""
        parts = []
        for kernel, operands, finished in self.to_second_order(values).each(values):
            part = kernel.hessian(operands)
            if values[0].dtype is torch.float32:  # A curvature that underflows there is flat, as it is in JᵀJ.
                part = torch.nn.functional.hardshrink(part, 2.0**-150)
            parts.append(finished(part, blocks=True).double())
        return BlockHessian(self.plan.pattern, tuple(parts))

    @torch.no_grad()
    def with_changed_residuals(
        self, blocks: Sequence[Tensor], values: Values, changes: Sequence[Tensor]
    ) -> list[Tensor]:
        """A Hessian's `blocks` as they would be if the residuals of `linearize` had these changes. An empty block, as
        of an affine cost, stays so."""
        changed, each = [], self.to_second_order(values).each(values)
        for group, block, change, (kernel, operands, finished) in zip(self.plan.groups, blocks, changes, each):
            if block.numel() and group.relation is None:
                forces = (group.presence.packed(change) if group.presence else change) * kernel.value(SCALE, operands)
                # A residual that a loss ignores may have no finite curvature.
                block = block + finished(kernel.error_hessian(operands, forces)).double().nan_to_num(0, 0, 0)
            changed.append(block)
        return changed

    def retract(self, values: Values, step: Tensor) -> Values:
        moved = []
        for block, kernel, x in zip(self.plan.variable_blocks, self.retractions, values):
            part = block.part(step)
            new = _sum(x.flatten(1), part.flatten(1)) if kernel is None else kernel.value(ERROR, moving(block, x, part))
            moved.append(new.reshape(*x.shape))
        return tuple(moved)

    def feasible(self, values: Values) -> Values:
        return self.bounds.project(values) if self.bounds else values

    def move(self, values: Values, step: Tensor) -> Values:
        return self.feasible(self.retract(values, step))

    def magnitudes(self, values: Values) -> Tensor:
        """(B, N): for each coordinate, and in its unit, the size of the stored values that it moves."""
        parts = [
            absolute(x.flatten(1))
            if block.retraction is None
            else _on_manifold(x.flatten(2), block.translation, block.dof)
            for block, x in zip(self.plan.variable_blocks, detached(values))
        ]
        return join(parts)

    def storage_jacobians(self, values: Values) -> list[Tensor | None]:
        """For each variable block, (B, n, stored entries, dof): how a step moves its entries. None: the identity."""
        return [
            None if kernel is None else kernel.linearize(moving(block, x, None))[1]
            for block, kernel, x in zip(self.plan.variable_blocks, self.retractions, values)
        ]

    def only(self, kept: np.ndarray, values: Values) -> tuple[Problem, Values, np.ndarray]:
        """The problem and values in which each batch element that is not kept repeats one that is, and the row that
        each element then holds. What is computed for those is finite, and can be differentiated and discarded."""
        rows = np.where(kept, np.arange(self.batch), kept.argmax())
        if kept.all():
            return self, values, rows
        index = torch.as_tensor(rows, device=values[0].device)
        problem = self.take(index)
        kernels = tuple(replace(k, rows=index) if isinstance(k, EagerKernel) else k for k in problem.kernels)
        return replace(problem, kernels=kernels), tuple(x.index_select(0, index) for x in values), rows
