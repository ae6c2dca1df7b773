"""The engine's plan for an objective, and where each of the objective's variables and costs lies in it."""

from __future__ import annotations

import copy
import functools
import itertools
import operator
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from solver._engine import CostGroup, Plan, Presence, ResidualFunction, Values, VariableBlock
from solver._program import as_operand
from solver._sparse import Pattern, PatternPerElement
from solver.geometry import Variable

from ..array import Array, owner, specimen
from ..complex_errors import width_of
from ..cost_function import CostFunction
from ..index import ABSENT, Index
from .functions import cost_function, manifold_functions
from .grouping import Kind, Members, group, kind_of
from .residual import Residual
from .stack import Misshapen, Stack
from .untouched import Untouched


@dataclass(eq=False)
class Group:
    """Like costs and their function. The layouts of one version of an objective share it."""

    members: Members
    residual: Residual
    function: ResidualFunction
    validated: bool = False  # It has been checked for common mistakes.
    warned: set[str] = field(default_factory=set)  # Of the faults that can appear at any call.


@dataclass(eq=False)
class Manifolds:
    """The unknowns of one kind, and their retraction. The layouts of one version of an objective share it.

    `held` keeps the objects whose ids the kind holds.
    """

    variables: list[Variable]
    reported: bool = False  # A warning has said that their values are off the manifold.

    def __post_init__(self) -> None:
        self.read_kind()

    def read_kind(self) -> None:
        self.held: list[Any] = []
        self.kind = kind_of(self.variables[0], self.held)
        self.maps, self.retraction = manifold_functions(self.variables[0], self.kind)


class Layout:
    """The engine's plan for an objective, with the maps between its arrays and the objective's variables and costs.

    Its functions depend on the costs and their elements' shapes, and its topology on the indices and the arrays'
    lengths. A pool stacks the unknowns of one kind. `groups` and `pools` leave out those that are empty in this
    topology.
    """

    plan: Plan

    def __init__(
        self,
        unknowns: Iterable[Variable],
        costs: Sequence[tuple[CostFunction, str | None]],
        indices: Iterable[Index],
        apart: Container[type],
        device: torch.device,
        batch: int,
        previous: Layout | None,
        had_indices: bool,
    ) -> None:
        self._had_indices = had_indices
        self.costs, self.indices, self.apart, self.device = costs, list(indices), apart, device
        kinds: dict[Kind, list[Variable]] = {}
        for variable in unknowns:
            kinds.setdefault(kind_of(variable), []).append(variable)
        self._all_manifolds = [Manifolds(variables) for variables in kinds.values()]
        self._all_groups = [Group(members, *cost_function(members, {})) for members in group(costs, apart)]
        self._connect(batch, previous)
        self._function_shapes = self._shapes

    def fits(self, batch: Callable[[], int]) -> bool:
        """Whether the arrays' lengths and the indices are still those of this topology, and with a graph for each
        element the batch size too. That takes a pass over all the variables, so it is asked for only then."""
        if self.plan.per_element and batch() != self._batch:
            return False
        same_lengths = all(len(array) == size for array, size in self._lengths.items())
        return same_lengths and _equal([index._on_host() for index in self.indices], self._rows)

    def with_topology(self, batch: int) -> Layout:
        """The same functions, for the lengths and indices as they are now."""
        new = copy.copy(self)
        vars(new).pop("rows", None)
        new._connect(batch, self)
        return new

    def _connect(self, batch: int, previous: Layout | None) -> None:
        """Makes the topology and the plan. It keeps the pattern of `previous`, and so its analysis, if that fits."""
        counts = [_counts(group.members) for group in self._all_groups]
        pools = [Stack(manifolds.variables) for manifolds in self._all_manifolds]
        filled = [p for p, pool in enumerate(pools) if pool.rows] or [0]
        self.pools, self.manifolds = [pools[p] for p in filled], [self._all_manifolds[p] for p in filled]
        self.pool_of = {v: p for p, pool in enumerate(self.pools) for v in pool.variables}
        self.data: list[Stack | tuple[int, ...]] = []  # A shape stands for a constraint's multipliers, which are zero.
        self._unread = list[int]()  # The places in `data` of what only an empty group has.
        self.groups, self.counts, self._batch = list[Group](), list[list[int]](), batch
        variable_blocks, groups, self._touched = self._variable_blocks(), [], list[np.ndarray]()
        first_blocks = list(itertools.accumulate((block.count for block in variable_blocks), initial=0))
        stack_of = {v: pool for pool in pools for v in pool.variables}
        for shared, own_counts in zip(self._all_groups, counts):
            slots, unknowns = list(zip(*shared.members.slots)), len(shared.residual.dofs)
            stacks = [stack_of[owner(s[0])] for s in slots[:unknowns]] + [Stack(s) for s in slots[unknowns:]]
            rows = [stack.rows_for(slot, own_counts) for stack, slot in zip(stacks, slots)]
            if any(x.ndim == 2 for x in rows):
                rows = [np.broadcast_to(x, (batch, x.shape[-1])) for x in rows]
            present = np.logical_and.reduce([x != ABSENT for x in rows])
            self.data += stacks[unknowns:]  # Even an empty group's data gets a gradient, of zero.
            if batch and present.any():
                sources = [self.pool_of[owner(slot[0])] for slot in slots[:unknowns]]
                blocks = [np.where(present, first_blocks[p] + x, ABSENT) for p, x in zip(sources, rows)]
                self._touched.append(np.stack(blocks, axis=-1))
                self.groups.append(shared)
                self.counts.append(own_counts)
                groups.append(self._cost_group(shared, sources, stacks, rows, present))
            else:
                self._unread += range(len(self.data) - len(stacks) + unknowns, len(self.data))
        sizes = np.array([block.dof for block in variable_blocks]).repeat([block.count for block in variable_blocks])
        same = previous is not None and _equal(
            [previous.plan.pattern.block_sizes, *previous._touched], [sizes, *self._touched]
        )
        pattern = previous.plan.pattern if previous and same else _pattern(sizes, self._touched)
        self.plan = Plan(variable_blocks, tuple(groups), pattern)
        self._index_batches = [len(index.tensor) for index in self.indices if index.ndim == 2]
        stacks = [stack for stack in (*pools, *self.data) if isinstance(stack, Stack)]
        self._shapes = [stack.storage for stack in stacks]
        self._lengths = {v: len(v) for s in stacks if s.has_arrays for v in s.variables if isinstance(v, Array)}
        self._rows = [index._on_host().copy() for index in self.indices]
        varies = self.indices or self._had_indices or len(self.groups) < len(self._all_groups)
        self.untouched = Untouched(self.pools if varies else [], self._touched if varies else [])

    def _variable_blocks(self) -> tuple[VariableBlock, ...]:
        blocks, start = [], 0
        for pool, manifolds in zip(self.pools, self.manifolds):
            maps = manifolds.maps
            blocks.append(VariableBlock(pool.rows, maps.dof, start, manifolds.retraction, maps.local, maps.translation))
            start += pool.rows * maps.dof
        return tuple(blocks)

    def _cost_group(
        self, shared: Group, pools: list[int], stacks: list[Stack], rows: list[np.ndarray], present: np.ndarray
    ) -> CostGroup:
        """The engine's view of a group, whose data must be the last stacks in `self.data`."""
        relation, count, sizes = shared.members.relation, present.shape[-1], [stack.rows for stack in stacks]
        if relation is not None:
            self.data += [(1, count, shared.residual.dim)]
            rows, sizes = [*rows, np.broadcast_to(np.arange(count), rows[0].shape)], [*sizes, count]
        end = len(self.pools) + len(self.data)
        sources = (*pools, *range(end - len(rows) + len(pools), end))
        indices, presence = [None] * len(rows), None
        if present.ndim == 2:
            presence = Presence(self._tensor(present), [self._tensor(x.clip(0)) for x in rows])
        else:
            direct = [n == 1 or (n == count and (x == np.arange(n)).all()) for n, x in zip(sizes, rows)]
            indices = [None if plain else self._tensor(x) for plain, x in zip(direct, rows)]
        return CostGroup(
            shared.function, count, sources, tuple(indices), shared.residual.weightless, relation, presence
        )

    def _tensor(self, array: np.ndarray) -> Any:
        return torch.from_numpy(array).to(self.device)

    def graph(self, element: int) -> list[np.ndarray]:
        """For each group, (present costs, slots): the blocks of the pattern that they touch in a batch element."""
        own = [blocks[element] if blocks.ndim == 3 else blocks for blocks in self._touched]
        return [blocks[blocks[:, 0] != ABSENT] for blocks in own]

    @property
    def members(self) -> list[Members]:
        return [group.members for group in self.groups]

    @property
    def all_members(self) -> list[Members]:
        """Those of the empty groups too."""
        return [group.members for group in self._all_groups]

    @property
    def residuals(self) -> list[Residual]:
        return [group.residual for group in self.groups]

    def refresh(self) -> bool:
        """Reads again the attributes that can change unnoticed. False if the groups no longer hold."""
        if self._shapes != self._function_shapes:  # A table has changed its size together with the graph.
            return False
        for g, shared in enumerate(self.groups):
            old, before = shared.members, shared.residual
            if old.watched and before.states_jacobians == old.costs[0]._innermost()._states_jacobians():
                continue
            new, *others = group([(cost, old.relation) for cost in old.costs], self.apart)
            if others or new.slots != old.slots:
                return False
            if new.same_function(old) and not before.name_reads:  # A key leaves names out.
                continue
            # The cache of a pure function holds its kernels, and that of another only guesses, which are checked.
            residual, function = cost_function(new, {} if old.pure or new.pure else shared.function.cache)
            if (residual.dim, residual.dofs) != (before.dim, before.dofs):
                return False
            shared.members, shared.residual, shared.function = new, residual, function
            groups = list(self.plan.groups)
            groups[g] = replace(groups[g], function=function, weightless=residual.weightless)
            self.plan = replace(self.plan, groups=tuple(groups))
        for manifolds in self.manifolds:
            held: list[Any] = []
            kind = kind_of(manifolds.variables[0], held)
            if kind.watched:
                continue
            if any(kind_of(variable) != kind for variable in manifolds.variables[1:]):
                return False
            if kind != manifolds.kind or not all(map(operator.is_, held, manifolds.held)):
                manifolds.read_kind()
                self.plan = replace(self.plan, variable_blocks=self._variable_blocks())
        return True

    def gather(self, other_batches: Iterable[int]) -> tuple[Values, tuple[Tensor, ...]]:
        """The unknowns, all with the full batch, and the data."""
        values = [pool.gather() for pool in self.pools]
        data = [s.gather() if isinstance(s, Stack) else values[0].new_zeros(s) for s in self.data]
        for i in self._unread:  # No kernel asks for its conversion, but the native runner takes floats alone.
            data[i] = as_operand(data[i], values[0].dtype)
        sizes = {*other_batches, *self._index_batches, *[x.shape[0] for x in values + data]} - {1}
        if len(sizes) > 1 or (0 in sizes) != (self._batch == 0):
            raise Misshapen(f"batch sizes {sorted(sizes)} clash")
        batch = sizes.pop() if sizes else 1
        if self.plan.per_element and batch != self._batch:
            raise Misshapen("with a graph for each batch element, some variable or index must have the bounds' batch")
        values = [x if x.shape[0] == batch else x.expand(batch, *x.shape[1:]).contiguous() for x in values]
        return self.untouched.replaced(tuple(values)) if self.untouched.masks else tuple(values), tuple(data)

    def named(self, values: Values) -> dict[Variable, Tensor]:
        """Each unknown's own tensor, from the engine's values."""
        parts = {v: part for pool, x in zip(self.pools, values) for v, part in zip(pool.variables, pool.split(x))}
        parts.update({v: self.untouched.restored(v, parts[v]) for v in self.untouched.masks})
        return parts

    def columns(self, variable: Variable) -> np.ndarray:
        """(elements, dof): where a variable, array or selection lies in the engine's tangent vector."""
        if (p := self.pool_of.get(owner(variable))) is None:
            return np.zeros((0, specimen(variable).dof()), np.int64)
        block = self.plan.variable_blocks[p]
        return block.start + self.pools[p].rows_of(variable)[..., None] * block.dof + np.arange(block.dof)

    def ordered_columns(self, variables: Iterable[Variable]) -> Tensor:
        """The `columns` of these variables, one after another."""
        return self._tensor(np.concatenate([self.columns(v).ravel() for v in variables]))

    @functools.cached_property
    def rows(self) -> Tensor:
        """For the residuals of the costs in their order of insertion, the place of each among all groups' rows."""
        spans, start = {}, 0
        for members, counts, residual in zip(self.members, self.counts, self.residuals):
            for cost, count in zip(members.costs, counts):
                spans[cost] = (start, count * residual.dim)
                start += count * residual.dim
        pairs = [
            spans.get(cost) or (start, cost._count() * width_of(cost)) for cost, relation in self.costs if not relation
        ]
        starts, sizes = np.array(pairs, np.int64).reshape(-1, 2).T
        rows = np.repeat(starts - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum())
        return self._tensor(rows.clip(max=start))

    def in_order(self, x: Tensor) -> Tensor:
        """From all groups' rows on axis 1 to those of the costs. A group that is absent throughout gives zeros."""
        return torch.cat([x, x.new_zeros(len(x), 1, *x.shape[2:])], dim=1)[:, self.rows]

    def by_cost(self, parts: Sequence[Tensor], like: Tensor) -> Tensor:
        """(B, M), from each group's (B, count, m). `like` has the batch size and dtype."""
        return self.in_order(torch.cat([like.new_zeros(len(like), 0), *[part.flatten(1) for part in parts]], dim=1))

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


def _counts(members: Members) -> list[int]:
    pairs = zip(members.costs, members.slots)
    return [cost._count() if any(isinstance(v, Array) for v in slots) else 1 for cost, slots in pairs]


def _equal(first: list[np.ndarray], second: list[np.ndarray]) -> bool:
    return len(first) == len(second) and all(map(np.array_equal, first, second))


def _pattern(sizes: np.ndarray, touched: list[np.ndarray]) -> Pattern:
    batch = max([len(blocks) for blocks in touched if blocks.ndim == 3], default=0)
    if not batch:
        return Pattern(sizes, touched)
    return PatternPerElement(sizes, [np.broadcast_to(blocks, (batch, *blocks.shape[-2:])) for blocks in touched])
