"""What a smoother holds: its unknowns in one tensor for each kind, and its costs in one table for each function.

A window is never changed. Each operation gives another, so an update that fails has nothing to undo. Its pools and
tables are the engine's variable blocks and cost groups as they stand.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from solver import _engine as engine
from solver import _sparse as sparse
from solver.core import Array, CostFunction
from solver.core._planning.grouping import group, kind_of
from solver.geometry import Variable

from .forms import Form, Space, array_of, joined

_CUT = "cut"


def _as_rows(variable: Variable, count: int) -> Tensor:
    """(B or 1, count, *storage): what each of a cost's instances sees of the variable."""
    rows = variable.tensor if isinstance(variable, Array) else variable.tensor.unsqueeze(1)
    return rows if rows.shape[1] == count else rows.expand(-1, count, *rows.shape[2:])


def rows_at(tensor: Tensor, rows: np.ndarray) -> Tensor:
    return tensor.index_select(1, torch.from_numpy(rows).to(tensor.device))


class Pool(NamedTuple):
    """Unknowns of one kind."""

    space: Space
    values: Tensor  # (B or 1, n, *storage)
    serials: np.ndarray  # Their numbers among all the unknowns that the smoother has had, in ascending order.
    times: np.ndarray  # From which their ages count.
    records: np.ndarray  # Of the user's variables that they are, or are elements of.

    def only(self, rows: np.ndarray) -> Pool:
        return Pool(self.space, rows_at(self.values, rows), self.serials[rows], self.times[rows], self.records[rows])

    def plus(self, other: Pool) -> Pool:
        both = Pool(self.space, joined([self.values, other.values]), *map(np.concatenate, zip(self[2:], other[2:])))
        return both if self.serials[-1] < other.serials[0] else both.only(both.serials.argsort())

    def find(self, serials: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Their rows, and whether it holds each."""
        rows = self.serials[:-1].searchsorted(serials)
        return rows, self.serials[rows] == serials


class Table(NamedTuple):
    """K like costs."""

    form: Form
    serials: np.ndarray  # (K, unknowns)
    names: np.ndarray
    data: tuple[Tensor, ...]  # Each is (B or 1, K, ...), or (B or 1, 1, ...) if it is large.

    def only(self, rows: np.ndarray) -> Table:
        data = [x if large else rows_at(x, rows) for x, large in zip(self.data, self.form.large)]
        return Table(self.form, self.serials[rows], self.names[rows], tuple(data))

    def plus(self, serials: np.ndarray, names: np.ndarray, data: Sequence[Sequence[Tensor]]) -> Table:
        """Each datum of the new costs may come in parts."""
        both = [x if large else joined([x, *new]) for x, new, large in zip(self.data, data, self.form.large)]
        return Table(self.form, np.concatenate([self.serials, serials]), np.concatenate([self.names, names]), (*both,))


@dataclass(frozen=True, eq=False)
class Window:
    """No pool or table is empty. The engine's blocks are the pools' unknowns, end to end."""

    pools: dict[Hashable, Pool]
    tables: dict[Hashable, Table]

    def with_unknowns(self, kind: Hashable, new: Pool) -> Window:
        return Window({**self.pools, kind: self.pools[kind].plus(new) if kind in self.pools else new}, self.tables)

    def with_table(self, key: Hashable, new: Table) -> Window:
        if (old := self.tables.get(key)) is not None:
            new = old.plus(new.serials, new.names, [[x] for x in new.data])
        return Window(self.pools, {**self.tables, key: new})

    def with_costs(
        self, costs: Mapping[CostFunction, str | np.ndarray], serials: Mapping[Variable, np.ndarray], past: Window
    ) -> Window:
        """Takes the costs with their names, and the serial numbers of their unknowns. It copies their data, and uses
        the forms that the `past` has."""
        tables = dict(self.tables)
        for members in group([(cost, None) for cost in costs], ()):
            unknowns = len(set(members.costs[0]._variables(True)))
            counts, slots = [cost._count() for cost in members.costs], list(zip(*members.slots))[unknowns:]
            touched, names, end = np.empty((sum(counts), unknowns), np.int64), np.empty(sum(counts), object), 0
            for cost, variables, count in zip(members.costs, members.slots, counts):
                start, end = end, end + count
                names[start:end] = costs[cost]
                for i in range(unknowns):
                    touched[start:end, i] = serials[variables[i]]
            large = [not isinstance(slot[0], Array) and kind_of(slot[0]).alone is not None for slot in slots]
            data = [list(map(_as_rows, slot, [1] if big else counts)) for slot, big in zip(slots, large)]
            key = members.key, *[id(slot[0].tensor) for slot, big in zip(slots, large) if big]
            if (old := tables.get(key)) is not None:
                tables[key] = old.plus(touched, names, data)
            else:
                form = past.tables[key].form if key in past.tables else Form.of(members, large)
                held = [engine.ordinary(x[0]).contiguous() if big else joined(x) for x, big in zip(data, large)]
                tables[key] = Table(form, touched, names, tuple(held))
        return Window(self.pools, tables)

    def with_values(self, values: engine.Values) -> Window:
        return Window({k: Pool(p.space, x, *p[2:]) for (k, p), x in zip(self.pools.items(), values)}, self.tables)

    def without(self, unknowns: np.ndarray, costs: Mapping[int, np.ndarray]) -> Window:
        """Takes a mask over the blocks, and some rows of some groups."""
        pools, tables = {}, {}
        for (kind, pool), start in zip(self.pools.items(), self.starts):
            if len(rows := np.flatnonzero(~unknowns[start : start + len(pool.serials)])):
                pools[kind] = pool.only(rows)
        for g, (key, table) in enumerate(self.tables.items()):
            if g not in costs:
                tables[key] = table
            elif len(costs[g]) < len(table.names):
                tables[key] = table.only(np.delete(np.arange(len(table.names)), costs[g]))
        return Window(pools, tables)

    def detached(self) -> Window:
        window = Window(self.with_values(engine.detached(self.values)).pools, {})
        for key, table in self.tables.items():
            table.form.watch.check_detachable()
            # Later costs on a map that has a graph must not share this table's, which has none.
            apart = any(x.requires_grad for x in itertools.compress(table.data, table.form.large))
            window = window.with_table((key, _CUT) if apart else key, table._replace(data=engine.detached(table.data)))
        return window

    def __len__(self) -> int:
        return sum([len(pool.serials) for pool in self.pools.values()])

    @property
    def batch(self) -> int:
        data = [x for table in self.tables.values() for x in table.data]
        return max([x.shape[0] for x in (*self.values, *data)], default=1)

    @property
    def values(self) -> engine.Values:
        return tuple([pool.values for pool in self.pools.values()])

    @property
    def starts(self) -> list[int]:
        """Each pool's first block."""
        return list(itertools.accumulate([len(pool.serials) for pool in self.pools.values()], initial=0))

    def column(self, of: Callable[[Pool], np.ndarray]) -> np.ndarray:
        """An entry for each block."""
        return np.concatenate([of(pool) for pool in self.pools.values()])

    def rows(self, table: Table) -> np.ndarray:
        """(unknowns, K): where a table's unknowns lie in their pools."""
        rows, start = np.empty(table.serials.shape[::-1], np.int64), 0
        for kind, run in itertools.groupby(table.form.kinds):
            end = start + len(list(run))
            rows[start:end], start = self.pools[kind].serials.searchsorted(table.serials.T[start:end]), end
        return rows

    def problem(self, least_batch: int, inference: bool) -> tuple[engine.Problem, engine.Values]:
        """The engine's view of it. Call this within `solving`; `inference` is torch's mode outside that."""
        values, data, batch = self.values, list[Tensor](), max(self.batch, least_batch)
        places, starts, device = {kind: p for p, kind in enumerate(self.pools)}, self.starts, values[0].device
        blocks, groups, touched, column = [], [], [], 0
        for space, _, serials, _, _ in self.pools.values():
            blocks.append(
                engine.VariableBlock(len(serials), space.maps.dof, column, space.retraction, space.maps.local)
            )
            column += len(serials) * space.maps.dof
        for table in self.tables.values():
            form, rows, first = table.form, self.rows(table), len(values) + len(data)
            pools = [places[kind] for kind in form.kinds]
            data += table.data
            sources = *pools, *range(first, first + len(table.data))
            indices = *torch.from_numpy(rows).to(device).unbind(), *[None] * len(table.data)
            groups.append(engine.CostGroup(form.function, len(table.names), sources, indices, form.residual.weightless))
            touched.append(rows.T + [starts[p] for p in pools])
        sizes = np.array([block.dof for block in blocks]).repeat([block.count for block in blocks])
        plan = engine.Plan(tuple(blocks), tuple(groups), sparse.Pattern(sizes, touched))
        start = tuple([x if x.shape[0] == batch else x.expand(batch, *x.shape[1:]).contiguous() for x in values])
        bind = functools.partial(engine.Problem.bind, plan, start, tuple(data), None, inference=inference)

        def again(g: int) -> engine.Kernel:
            return bind(native=False).kernels[g]

        with engine.apart_from_hooks():
            problem = bind(native=True)
            for g, table in enumerate(self.tables.values()):
                table.form.check(problem.kernels[g], self._sources, functools.partial(again, g))
        return problem, start

    def _sources(self) -> Iterator[Variable]:
        return filter(None, [record.source() for pool in self.pools.values() for record in pool.records])

    def as_costs(self) -> tuple[dict[Hashable, Array], list[CostFunction]]:
        """An array for each pool, and a cost for each table."""
        arrays = {kind: array_of(pool.space.empty, pool.values) for kind, pool in self.pools.items()}
        return arrays, [
            table.form.cost([arrays[kind][x] for kind, x in zip(table.form.kinds, self.rows(table))], table.data)
            for table in self.tables.values()
        ]


EMPTY = Window({}, {})
