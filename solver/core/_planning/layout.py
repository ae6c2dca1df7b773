"""The engine's plan for an objective, and where each of the objective's variables and costs lies in it."""

from __future__ import annotations

import functools
from collections.abc import Container, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from solver._engine import CostGroup, Plan, ResidualFunction, Values, VariableBlock
from solver._sparse import Pattern
from solver.geometry import Variable
from solver.geometry._perturbation import is_flat

from ..array import Array, owner, specimen
from ..cost_function import CostFunction
from .grouping import Members, group, kind_of
from .residual import Residual, Retraction
from .stack import Misshapen, Stack


class Layout:
    plan: Plan
    sparsity: list[np.ndarray]  # The unknowns' sizes, and the unknowns that each group's costs touch.

    def __init__(
        self,
        unknowns: Iterable[Variable],
        costs: Sequence[tuple[CostFunction, str | None]],
        apart: Container[type],
        device: torch.device,
        previous: Layout | None,
    ) -> None:
        self.costs, self.apart, self.device = costs, apart, device
        pools: dict[Hashable, list[Variable]] = {}
        for variable in unknowns:
            pools.setdefault(kind_of(variable), []).append(variable)
        self.pools = [Stack(variables) for variables in pools.values()]
        self.pool_of = {v: p for p, pool in enumerate(self.pools) for v in pool.variables}
        self.data: list[Stack | tuple[int, ...]] = []  # A shape stands for a constraint's multipliers or penalty.
        self.members = group(costs, apart)
        self.counts = [self._counts(members) for members in self.members]
        self.residuals: list[Residual] = []
        self.validated: set[int] = set()  # The groups that have been checked for common mistakes.

        variable_blocks, start = [], 0
        for pool in self.pools:
            variable_blocks.append(self._variable_block(pool, start))
            start += pool.rows * variable_blocks[-1].dof
        first_blocks = np.cumsum([0] + [block.count for block in variable_blocks])
        built = [self._group(members, counts, first_blocks) for members, counts in zip(self.members, self.counts)]
        sizes = np.repeat([block.dof for block in variable_blocks], [block.count for block in variable_blocks])
        self.sparsity = [sizes, *(blocks for _, blocks in built)]
        if (
            previous
            and len(previous.sparsity) == len(built) + 1
            and all(map(np.array_equal, previous.sparsity, self.sparsity))
        ):
            pattern = previous.plan.pattern  # With its symbolic analysis.
        else:
            pattern = Pattern(sizes, self.sparsity[1:])
        self.plan = Plan(tuple(variable_blocks), tuple(g for g, _ in built), pattern)

    @staticmethod
    def _counts(members: Members) -> list[int]:
        pairs = zip(members.costs, members.slots)
        return [cost._count() if any(isinstance(v, Array) for v in slots) else 1 for cost, slots in pairs]

    @staticmethod
    def _variable_block(pool: Stack, start: int) -> VariableBlock:
        element = specimen(pool.variables[0])
        maps, dof = Retraction(element), element.dof()
        retraction = (
            None if is_flat(element) else ResidualFunction(maps, dof, pool.storage.numel(), kind_of(element).pure)
        )
        return VariableBlock(pool.rows, dof, start, retraction, maps.local)

    def _group(self, members: Members, counts: list[int], first_blocks: np.ndarray) -> tuple[CostGroup, np.ndarray]:
        residual = Residual(members.costs[0], members.slots[0], members.relation)
        self.residuals.append(residual)
        sources, indices, blocks = [], [], []
        for slot, variables in enumerate(zip(*members.slots)):
            if slot < len(residual.dofs):
                sources.append(self.pool_of[owner(variables[0])])
                stack = self.pools[sources[-1]]
                rows = stack.rows_for(variables, counts)
                blocks.append(first_blocks[sources[-1]] + rows)
            else:
                sources.append(len(self.pools) + len(self.data))
                self.data.append(stack := Stack(variables))
                rows = stack.rows_for(variables, counts)
            direct = stack.rows == 1 or np.array_equal(rows, np.arange(stack.rows))
            indices.append(None if direct else torch.as_tensor(rows, dtype=torch.int64, device=self.device))
        if members.relation is not None:
            for shape in ((1, 1, residual.dim), (1, 1, 1)):
                sources.append(len(self.pools) + len(self.data))
                self.data.append(shape)
                indices.append(None)
        function = residual.function(members.pure, {})
        made = CostGroup(function, sum(counts), tuple(sources), tuple(indices), residual.weightless, members.relation)
        return made, np.stack(blocks, axis=1)

    def refresh(self) -> bool:
        """Reads again the attributes that can change unnoticed. False if the groups no longer hold."""
        groups = list(self.plan.groups)
        for g, (old, before) in enumerate(zip(self.members, self.residuals)):
            if old.watched and before.states_jacobians == old.costs[0]._innermost()._states_jacobians():
                continue
            new, *others = group([(cost, old.relation) for cost in old.costs], self.apart)
            if others or new.slots != old.slots:
                return False
            residual = Residual(new.costs[0], new.slots[0], new.relation)
            if (residual.dim, residual.dofs) != (before.dim, before.dofs):
                return False
            cache = {} if new.pure else groups[g].function.cache
            groups[g] = replace(groups[g], function=residual.function(new.pure, cache), weightless=residual.weightless)
            self.residuals[g] = residual
        variable_blocks = list(self.plan.variable_blocks)
        for p, pool in enumerate(self.pools):
            if not kind_of(pool.variables[0]).watched:
                if len(set(map(kind_of, pool.variables))) > 1:
                    return False
                variable_blocks[p] = self._variable_block(pool, variable_blocks[p].start)
        self.plan = Plan(tuple(variable_blocks), tuple(groups), self.plan.pattern)
        return True

    def gather(self, other_batches: Iterable[int]) -> tuple[Values, tuple[Tensor, ...]]:
        """The unknowns, all with the full batch, and the data."""
        values = [pool.gather() for pool in self.pools]
        data = tuple(s.gather() if isinstance(s, Stack) else values[0].new_ones(s) for s in self.data)
        sizes = {*other_batches, *(x.shape[0] for x in values), *(x.shape[0] for x in data)} - {1}
        if len(sizes) > 1 or 0 in sizes:
            raise Misshapen(f"batch sizes {sorted(sizes)} clash")
        batch = sizes.pop() if sizes else 1
        return tuple(x if len(x) == batch else x.expand(batch, *x.shape[1:]).contiguous() for x in values), data

    def named(self, values: Values) -> dict[Variable, Tensor]:
        return {v: part for pool, x in zip(self.pools, values) for v, part in zip(pool.variables, pool.split(x))}

    def columns(self, variable: Variable) -> np.ndarray:
        """(elements, dof): where a variable, array or selection lies in the engine's tangent vector."""
        p = self.pool_of[owner(variable)]
        block = self.plan.variable_blocks[p]
        return block.start + self.pools[p].rows_of(variable)[:, None] * block.dof + np.arange(block.dof)

    @functools.cached_property
    def rows(self) -> Tensor:
        """For the residuals of the costs in their order of insertion, the place of each among all groups' rows."""
        spans, start = {}, 0
        for members, counts, residual in zip(self.members, self.counts, self.residuals):
            for cost, count in zip(members.costs, counts):
                spans[cost] = (start, count * residual.dim)
                start += count * residual.dim
        starts, sizes = np.array([spans[cost] for cost, relation in self.costs if relation is None]).reshape(-1, 2).T
        rows = np.repeat(starts - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum())
        return torch.as_tensor(rows, dtype=torch.int64, device=self.device)

    def cost_at(self, g: int, instance: int) -> tuple[CostFunction, int]:
        """The cost behind an instance of a group, and which of that cost's elements it is."""
        ends = np.cumsum(self.counts[g])
        i = int(np.searchsorted(ends, instance, side="right"))
        return self.members[g].costs[i], instance - int(ends[i]) + self.counts[g][i]

    def coordinate_at(self, column: int) -> tuple[Any, int, int]:
        """The variable behind a column, its element, and the coordinate."""
        p = max(p for p, block in enumerate(self.plan.variable_blocks) if block.start <= column)
        row, coordinate = divmod(column - self.plan.variable_blocks[p].start, self.plan.variable_blocks[p].dof)
        variable, offset = [item for item in self.pools[p].offsets.items() if item[1] <= row][-1]
        return variable, row - offset, coordinate
