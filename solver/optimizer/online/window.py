"""What a smoother holds: its unknowns in one tensor for each kind, and its costs in one table for each function.

A window is never changed. Each operation gives another, so an update that fails has nothing to undo. Its pools and
tables are the engine's variable blocks and cost groups as they stand.
"""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from solver import _engine as engine
from solver import _sparse as sparse
from solver.core import Array, CostFunction
from solver.core._planning.grouping import group, kind_of
from solver.geometry import Variable

from .forms import Form, Space, array_of, joined
from .roster import Record
from .snapshot import Snapshot, graph_of

T = TypeVar("T")
Rows = dict[Hashable, list[int]]  # Of each pool.


class Key(NamedTuple):
    """Costs share a table if these are equal."""

    function: Hashable
    maps: tuple[Snapshot, ...] = ()
    graphs: tuple[Hashable, ...] = ()  # Of each map; see `graph_of`.


def _as_rows(variable: Variable, count: int) -> Tensor:
    """(B or 1, count, *storage): what each of a cost's instances sees of the variable."""
    rows = variable.tensor if isinstance(variable, Array) else variable.tensor.unsqueeze(1)
    return rows if rows.shape[1] == count else rows.expand(-1, count, *rows.shape[2:])


def rows_at(tensor: Tensor, rows: Sequence[int] | np.ndarray) -> Tensor:
    index = torch.from_numpy(np.asarray(rows, np.int64))
    return tensor.index_select(1, index if tensor.is_cpu else index.to(tensor.device))


def _newest_first(older: Iterable[Key], newer: Iterable[Key]) -> Iterator[Snapshot]:
    return (snapshot for key in reversed([*older, *newer]) for snapshot in key.maps)


def _at(column: list[T], rows: Iterable[int]) -> list[T]:
    return [column[row] for row in rows]


class Pool(NamedTuple):
    """Unknowns of one kind, the newest first. An update touches only a few, for which lists are quicker than NumPy."""

    space: Space
    values: Tensor  # (B or 1, n, *storage)
    serials: list[int]  # In ascending order. Each unknown that enters a smoother gets a lower number than the last.
    times: list[float]  # From which their ages count.
    records: list[Record]  # Of the user's variables that they are, or are elements of.

    def only(self, rows: Sequence[int]) -> Pool:
        space, values, serials, times, records = self
        return Pool(space, rows_at(values, rows), _at(serials, rows), _at(times, rows), _at(records, rows))

    def plus(self, other: Pool) -> Pool:
        values, serials = joined([other.values, self.values]), other.serials + self.serials
        both = Pool(self.space, values, serials, other.times + self.times, other.records + self.records)
        in_order = other.serials[-1] < self.serials[0]
        return both if in_order else both.only(sorted(range(len(serials)), key=serials.__getitem__))

    def row(self, serial: int, horizon: float) -> int | None:
        """That of an unknown, unless the pool lacks it or its time is before the horizon."""
        row = bisect.bisect_left(self.serials, serial, hi=len(self.serials) - 1)
        return row if self.serials[row] == serial and self.times[row] >= horizon else None


class Table(NamedTuple):
    """K like costs."""

    form: Form
    serials: np.ndarray  # (K, unknowns)
    names: list[str]
    data: tuple[Tensor, ...]  # Each is (B or 1, K, ...), or (B or 1, 1, ...) if it is large.

    def only(self, rows: np.ndarray) -> Table:
        data = [x if large else rows_at(x, rows) for x, large in zip(self.data, self.form.large)]
        return Table(self.form, self.serials[rows], _at(self.names, rows.tolist()), tuple(data))

    def plus(self, serials: np.ndarray, names: list[str], data: Sequence[Sequence[Tensor]]) -> Table:
        """Each datum of the new costs may come in parts."""
        both = [x if large else joined([x, *new]) for x, new, large in zip(self.data, data, self.form.large)]
        return Table(self.form, np.concatenate([self.serials, serials]), self.names + names, (*both,))


class Window(NamedTuple):
    """No pool or table is empty. The engine's blocks are the pools' unknowns, end to end.

    A window is factored in that order if that is cheap (`keep_order_if_cheap`), and a singular factor holds still the
    unknowns that it reaches last. So vectors come before poses, and new unknowns before old. A window without an anchor
    then stays where its oldest pose is, and does not jump to the starting value of a new pose or landmark.
    """

    pools: dict[Hashable, Pool]
    tables: dict[Key, Table]

    def with_unknowns(self, kind: Hashable, new: Pool) -> Window:
        """The window with more unknowns of one kind, whose values it copies."""
        if kind in self.pools:
            return Window({**self.pools, kind: self.pools[kind].plus(new)}, self.tables)
        pools = *self.pools.items(), (kind, new._replace(values=new.values.clone()))
        return Window(dict(sorted(pools, key=lambda item: item[1].space.retraction is not None)), self.tables)

    def with_table(self, key: Key, new: Table) -> Window:
        if (old := self.tables.get(key)) is not None:
            new = old.plus(new.serials, new.names, [[x] for x in new.data])
        return Window(self.pools, {**self.tables, key: new})

    def with_costs(
        self,
        costs: Mapping[CostFunction, int],
        serials: Mapping[Variable, list[int]],
        past: Window,
        stored_names: list[str] | None = None,
    ) -> Window:
        """Takes the costs with their counts, and the serial numbers of their unknowns. It copies their data, and uses
        the forms that the `past` has. A stored table is one cost, with a name for each row."""
        tables = dict(self.tables)
        for members in group([(cost, None) for cost in costs], ()):
            unknowns, counts = len(set(members.costs[0]._variables(True))), [costs[cost] for cost in members.costs]
            slots = list(zip(*members.slots))[unknowns:]
            columns, names = [list[int]() for _ in range(unknowns)], list[str]()
            for cost, variables, count in zip(members.costs, members.slots, counts):
                names += stored_names or [cost.name] * count
                for column, variable in zip(columns, variables):  # A single unknown is shared by all of a cost's rows.
                    column += serials[variable] * (count // len(serials[variable]))
            touched = np.array(columns).T
            large = [not isinstance(slot[0], Array) and kind_of(slot[0]).alone is not None for slot in slots]
            data = [list(map(_as_rows, slot, [1] if big else counts)) for slot, big in zip(slots, large)]
            maps = [slot[0].tensor for slot in itertools.compress(slots, large)]
            snapshots = [Snapshot.of(x, _newest_first(past.tables, tables)) for x in maps]
            key = Key(members.key, tuple(snapshots), tuple(map(graph_of, maps)))
            if (old := tables.get(key)) is not None:
                tables[key] = old.plus(touched, names, data)
            else:
                form = past.tables[key].form if key in past.tables else Form.of(members, large, names[0])
                copies = map(Snapshot.rows, snapshots, maps)
                held = [next(copies) if big else joined(x) for x, big in zip(data, large)]
                tables[key] = Table(form, touched, names, tuple(held))
        return Window(self.pools, tables)

    def with_values(self, values: engine.Values) -> Window:
        return Window({k: Pool(p.space, x, *p[2:]) for (k, p), x in zip(self.pools.items(), values)}, self.tables)

    def without(self, unknowns: np.ndarray, costs: Mapping[int, np.ndarray]) -> Window:
        """The window less the blocks in the mask `unknowns`, and less the rows of each table that `costs` lists."""
        pools, tables = {}, {}
        for (kind, pool), start in zip(self.pools.items(), self.starts):
            if rows := np.flatnonzero(~unknowns[start : start + len(pool.serials)]).tolist():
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
            window = window.with_table(
                key._replace(graphs=(None,) * len(key.maps)), table._replace(data=engine.detached(table.data))
            )
        return window

    @property
    def size(self) -> int:
        """How many unknowns it has."""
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

    def column(self, of: Callable[[Pool], list[T]]) -> list[T]:
        """An entry for each block."""
        return [entry for pool in self.pools.values() for entry in of(pool)]

    def coordinates(self, kind: Hashable, rows: Sequence[int]) -> np.ndarray:
        """(rows, dof): where these unknowns of a pool lie in the engine's tangent vector."""
        before = itertools.takewhile(lambda other: other != kind, self.pools)
        start = sum([len(self.pools[other].serials) * self.pools[other].space.maps.dof for other in before])
        dof = self.pools[kind].space.maps.dof
        return start + dof * np.array(rows, np.int64)[:, None] + np.arange(dof)

    def rows(self, form: Form, serials: np.ndarray) -> np.ndarray:
        """(unknowns, K): where the unknowns of K costs lie in their pools."""
        rows = np.empty(serials.shape[::-1], np.int64)
        for kind, run in form.runs:
            rows[run] = np.array(self.pools[kind].serials).searchsorted(serials.T[run])
        return rows

    def is_met(self, table: Table, first: int) -> bool:
        """Whether the residuals of a table's costs, from this row on, are no more than the rounding of their unknowns
        can make. The table has a native kernel, and no large data."""
        form, costs = table.form, torch.from_numpy(np.arange(first, len(table.names)))
        assert form.kernel is not None
        tensors = *[self.pools[kind].values for kind in form.kinds], *table.data
        indices = *map(torch.from_numpy, self.rows(form, table.serials[first:])), *[costs] * len(table.data)
        operands = engine.Operands(tensors, indices, tensors[0].shape[0], len(table.names) - first)
        return not np.count_nonzero(form.kernel.beyond_round_off(operands, len(form.kinds)).numpy())

    def problem(self, least_batch: int, inference: bool) -> tuple[engine.Problem, engine.Values]:
        """The window as a problem, and its start. Call this within `solving`; `inference` is the mode outside it."""
        values, data, batch = self.values, list[Tensor](), max(self.batch, least_batch)
        places, starts = {kind: p for p, kind in enumerate(self.pools)}, self.starts
        blocks, groups, touched, column = [], [], [], 0
        for pool in self.pools.values():
            count, maps, retraction = len(pool.serials), pool.space.maps, pool.space.retraction
            blocks.append(engine.VariableBlock(count, maps.dof, column, retraction, maps.local, maps.translation))
            column += count * maps.dof
        for table in self.tables.values():
            form, rows, first = table.form, self.rows(table.form, table.serials), len(values) + len(data)
            pools = [places[kind] for kind in form.kinds]
            data += table.data
            sources = *pools, *range(first, first + len(table.data))
            indices = *[engine.to_device(row, values[0]) for row in rows], *[None] * len(table.data)
            groups.append(engine.CostGroup(form.function, len(table.names), sources, indices, form.residual.weightless))
            touched.append(rows.T + [starts[p] for p in pools])
        sizes = np.array([block.dof for block in blocks]).repeat([block.count for block in blocks])
        plan = engine.Plan(tuple(blocks), tuple(groups), sparse.Pattern(sizes, touched))
        start = tuple([x if x.shape[0] == batch else x.expand(batch, *x.shape[1:]).contiguous() for x in values])
        bind = functools.partial(engine.Problem.bind, plan, start, tuple(data), None, inference=inference)

        def again(g: int) -> engine.Kernel:
            return bind(native=False).kernels[g]

        def operands(g: int) -> engine.Operands:
            return list(problem.each(start))[g][1]

        with engine.apart_from_hooks():
            problem = bind(native=True)
            for g, (table, kernel) in enumerate(zip(self.tables.values(), problem.kernels)):
                table.form.check(kernel)
                if not table.form.function.pure:
                    table.form.watch.check(
                        kernel, functools.partial(operands, g), self._sources, functools.partial(again, g)
                    )
        return problem, start

    def _sources(self) -> Iterator[Variable]:
        return filter(None, [record.source() for pool in self.pools.values() for record in pool.records])

    def as_costs(self) -> tuple[dict[Hashable, Array], list[CostFunction]]:
        """An array for each pool, and a cost for each table."""
        arrays = {kind: array_of(pool.space.empty, pool.values) for kind, pool in self.pools.items()}
        return arrays, [
            form.cost([arrays[kind][x] for kind, x in zip(form.kinds, self.rows(form, serials))], data)
            for form, serials, _, data in self.tables.values()
        ]


EMPTY = Window({}, {})
