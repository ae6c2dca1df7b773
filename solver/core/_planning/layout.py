"""The engine's plan for an objective, and where each of the objective's variables and costs lies in it."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from solver._engine import CostGroup, Plan, Values, VariableBlock
from solver._sparse import Pattern
from solver.geometry import Variable

from ..array import Array, owner
from ..cost_function import CostFunction
from .functions import cost_function, manifold_functions
from .grouping import Kind, Members, group, kind_of
from .residual import Residual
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
        pools: dict[Kind, list[Variable]] = {}
        for variable in unknowns:
            pools.setdefault(kind_of(variable), []).append(variable)
        self.pools = [Stack(variables) for variables in pools.values()]
        self.kinds: dict[int, tuple[Kind, list[Any]]] = {}  # Of each pool, with the objects whose ids it holds.
        self.pool_of = {v: p for p, pool in enumerate(self.pools) for v in pool.variables}
        self.data: list[Stack | tuple[int, ...]] = []  # A shape stands for a constraint's multipliers or penalty.
        self.members = group(costs, apart)
        self.counts = [self._counts(members) for members in self.members]
        self.residuals: list[Residual] = []
        self.validated: set[int] = set()  # The groups that have been checked for common mistakes.

        variable_blocks, start = [], 0
        for p, pool in enumerate(self.pools):
            variable_blocks.append(self._variable_block(p, start))
            start += pool.rows * variable_blocks[-1].dof
        first_blocks = list(itertools.accumulate((block.count for block in variable_blocks), initial=0))
        built = [self._group(members, counts, first_blocks) for members, counts in zip(self.members, self.counts)]
        sizes = np.array([block.dof for block in variable_blocks]).repeat([block.count for block in variable_blocks])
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

    def _variable_block(self, p: int, start: int) -> VariableBlock:
        pool, held = self.pools[p], list[Any]()
        self.kinds[p] = kind_of(pool.variables[0], held), held
        maps, retraction = manifold_functions(pool.variables[0], self.kinds[p][0])
        return VariableBlock(pool.rows, maps.dof, start, retraction, maps.local)

    def _group(self, members: Members, counts: list[int], first_blocks: list[int]) -> tuple[CostGroup, np.ndarray]:
        residual, function = cost_function(members, {})
        self.residuals.append(residual)
        sources, indices, blocks = [], [], np.empty((sum(counts), len(residual.dofs)), np.int64)
        for slot, variables in enumerate(zip(*members.slots)):
            if slot < len(residual.dofs):
                sources.append(self.pool_of[owner(variables[0])])
                stack = self.pools[sources[-1]]
                rows = stack.rows_for(variables, counts)
                blocks[:, slot] = first_blocks[sources[-1]] + rows
            else:
                sources.append(len(self.pools) + len(self.data))
                self.data.append(stack := Stack(variables))
                rows = stack.rows_for(variables, counts)
            direct = stack.rows == 1 or (len(rows) == stack.rows and (rows == np.arange(stack.rows)).all())
            indices.append(None if direct else torch.from_numpy(rows).to(self.device))
        if members.relation is not None:
            for shape in ((1, 1, residual.dim), (1, 1, 1)):
                sources.append(len(self.pools) + len(self.data))
                self.data.append(shape)
                indices.append(None)
        made = CostGroup(function, len(blocks), tuple(sources), tuple(indices), residual.weightless, members.relation)
        return made, blocks

    def refresh(self) -> bool:
        """Reads again the attributes that can change unnoticed. False if the groups no longer hold."""
        groups = list(self.plan.groups)
        for g, (old, before) in enumerate(zip(self.members, self.residuals)):
            if old.watched and before.states_jacobians == old.costs[0]._innermost()._states_jacobians():
                continue
            new, *others = group([(cost, old.relation) for cost in old.costs], self.apart)
            if others or new.slots != old.slots:
                return False
            if new.same_function(old) and not before.name_reads:  # A key leaves names out.
                continue
            # The cache of a pure function holds its kernels, and that of another only guesses, which are checked.
            residual, function = cost_function(new, {} if old.pure or new.pure else groups[g].function.cache)
            if (residual.dim, residual.dofs) != (before.dim, before.dofs):
                return False
            groups[g] = replace(groups[g], function=function, weightless=residual.weightless)
            self.members[g], self.residuals[g] = new, residual
            self.plan = replace(self.plan, groups=tuple(groups))
        for p, pool in enumerate(self.pools):
            held: list[Any] = []
            kind = kind_of(pool.variables[0], held)
            if kind.watched:
                continue
            if any(kind_of(variable) != kind for variable in pool.variables[1:]):
                return False
            if kind != self.kinds[p][0] or not all(map(operator.is_, held, self.kinds[p][1])):
                blocks = list(self.plan.variable_blocks)
                blocks[p] = self._variable_block(p, blocks[p].start)
                self.plan = replace(self.plan, variable_blocks=tuple(blocks))
        return True

    def gather(self, other_batches: Iterable[int]) -> tuple[Values, tuple[Tensor, ...]]:
        """The unknowns, all with the full batch, and the data."""
        values = [pool.gather() for pool in self.pools]
        data = [s.gather() if isinstance(s, Stack) else values[0].new_ones(s) for s in self.data]
        sizes = {*other_batches, *[x.shape[0] for x in values + data]} - {1}
        if len(sizes) > 1 or 0 in sizes:
            raise Misshapen(f"batch sizes {sorted(sizes)} clash")
        batch = sizes.pop() if sizes else 1
        values = [x if x.shape[0] == batch else x.expand(batch, *x.shape[1:]).contiguous() for x in values]
        return tuple(values), tuple(data)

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
