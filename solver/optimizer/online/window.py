"""What a smoother holds: its unknowns in one tensor for each kind, and its costs in one table for each function.

A window is never changed. Each operation gives another, so an update that fails has nothing to undo. An objective
evaluates it through one array for each pool and one cost for each table, whose indices follow the graph.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from solver.core import Array, CostFunction, Index, Objective
from solver.core._planning.grouping import Members, group, kind_of
from solver.core.array import owner, prototype
from solver.core.number import Numbers
from solver.core.structure import rebuild
from solver.geometry import Variable


def joined(parts: Sequence[Tensor]) -> Tensor:
    """A copy of (B or 1, n, ...) tensors, end to end."""
    batch = max([part.shape[0] for part in parts])
    return torch.cat([x if x.shape[0] == batch else x.expand(batch, *x.shape[1:]) for x in parts], dim=1)


def _as_rows(variable: Variable, count: int) -> Tensor:
    """(B or 1, count, *storage): what each of a cost's instances sees of the variable."""
    rows = variable.tensor if isinstance(variable, Array) else variable.tensor.unsqueeze(1)
    return rows if rows.shape[1] == count else rows.expand(-1, count, *rows.shape[2:])


def rows_at(tensor: Tensor, rows: np.ndarray) -> Tensor:
    return tensor.index_select(1, torch.from_numpy(rows).to(tensor.device))


def empty_array(like: Variable) -> Array:
    """Of elements like this variable, or like this array's."""
    values, element = owner(like).tensor, prototype(like)
    array = Array._wrap(values.new_zeros(1, 0, *values.shape[2 if isinstance(like, Array) else 1 :]))
    array._prototype = Variable(element.tensor) if type(element) is Numbers else element
    return array


class Pool(NamedTuple):
    """Unknowns of one kind."""

    array: Array
    values: Tensor  # (B or 1, n, *storage)
    serials: np.ndarray  # Their numbers among all the unknowns that the smoother has had, in ascending order.
    times: np.ndarray  # From which their ages count.
    records: np.ndarray  # Of the user's variables that they are, or are elements of.

    def only(self, rows: np.ndarray) -> Pool:
        return Pool(self.array, rows_at(self.values, rows), self.serials[rows], self.times[rows], self.records[rows])


class Form(NamedTuple):
    """The cost over arrays that stands for a table."""

    cost: CostFunction
    kinds: list[Hashable]  # For each of its unknowns, the pool
    indices: list[Index]  # and the rows.
    arrays: list[Array]
    shared: list[Variable]
    held: Any  # The objects whose ids the table's key holds.


class Table(NamedTuple):
    """K like costs."""

    form: Form
    serials: np.ndarray  # (K, unknowns)
    names: np.ndarray
    data: tuple[Tensor, ...]  # Each is (B or 1, K, ...).
    shared: tuple[Tensor, ...]  # Data as large as a map, which is not copied for each cost.

    def only(self, rows: np.ndarray) -> Table:
        data = tuple([rows_at(x, rows) for x in self.data])
        return Table(self.form, self.serials[rows], self.names[rows], data, self.shared)


class Window(NamedTuple):
    pools: dict[Hashable, Pool]
    tables: dict[Hashable, Table]

    def with_unknowns(self, like: Variable, values: Tensor, *columns: np.ndarray) -> Window:
        """`columns` are the rest of a `Pool`."""
        if (old := self.pools.get(kind := kind_of(like).key)) is None:
            pool = Pool(empty_array(like), values.clone(), *columns)
        else:
            pool = Pool(old.array, joined([old.values, values]), *map(np.concatenate, zip(old[2:], columns)))
        return Window({**self.pools, kind: pool}, self.tables)

    def with_costs(
        self, costs: Mapping[CostFunction, str | np.ndarray], serials: Mapping[Variable, np.ndarray]
    ) -> Window:
        """Takes the costs with their names, and the serial numbers of their unknowns. It copies their data."""
        tables = dict(self.tables)
        for members in group([(cost, None) for cost in costs], ()):
            unknowns = len(set(members.costs[0]._variables(True)))
            counts, slots = [cost._count() for cost in members.costs], list(zip(*members.slots))
            touched, names, end = np.empty((sum(counts), unknowns), np.int64), np.empty(sum(counts), object), 0
            for cost, variables, count in zip(members.costs, members.slots, counts):
                start, end = end, end + count
                names[start:end] = costs[cost]
                for i in range(unknowns):
                    touched[start:end, i] = serials[variables[i]]
            large = [v for v in members.slots[0][unknowns:] if not isinstance(v, Array) and kind_of(v).alone]
            data = [list(map(_as_rows, slot, counts)) for slot in slots[unknowns:] if slot[0] not in large]
            shared = tuple([v.tensor for v in large])
            if (old := tables.get(key := (members.key, *map(id, shared)))) is None:
                form = self._form(members, unknowns, large, names[0])
            else:
                form, data = old.form, [[x, *new] for x, new in zip(old.data, data)]
                touched, names = np.concatenate([old.serials, touched]), np.concatenate([old.names, names])
            tables[key] = Table(form, touched, names, tuple(map(joined, data)), shared)
        return Window(self.pools, tables)

    def _form(self, members: Members, unknowns: int, large: list[Variable], name: str) -> Form:
        slots = members.slots[0]
        kinds: list[Hashable] = [kind_of(v).key for v in slots[:unknowns]]
        indices = [Index._wrap(torch.zeros(0, dtype=torch.int64)) for _ in kinds]
        chosen = {id(v): self.pools[kind].array[index] for v, kind, index in zip(slots, kinds, indices)}
        arrays = {id(v): empty_array(v) for v in slots[unknowns:] if v not in large}
        shared = {id(v): v._result(v.tensor) for v in large}
        cost = rebuild(members.costs[0], {**chosen, **arrays, **shared}, fresh=True)
        vars(cost)["_name"] = f"{name}, as {indices[0].name}"
        held = members.held, [v.tensor for v in large]
        return Form(cost, kinds, indices, list(arrays.values()), list(shared.values()), held)

    def pruned(self) -> Window:
        """Without its empty pools and tables."""
        tables = {key: table for key, table in self.tables.items() if len(table.names)}
        return Window({kind: pool for kind, pool in self.pools.items() if len(pool.serials)}, tables)

    def mapped(self, convert: Callable[[Tensor], Tensor]) -> Window:
        tables = {
            key: table._replace(data=tuple(map(convert, table.data)), shared=tuple(map(convert, table.shared)))
            for key, table in self.tables.items()
        }
        return Window({kind: pool._replace(values=convert(pool.values)) for kind, pool in self.pools.items()}, tables)

    def present(self, objective: Objective) -> None:
        """Makes the objective's costs and values those of this window."""
        for pool in self.pools.values():
            pool.array.tensor = pool.values
        wanted = {table.form.cost for table in self.tables.values()}
        for cost in objective:
            if cost not in wanted:
                objective.erase(cost.name)
        for form, serials, _, data, shared in self.tables.values():
            for kind, index, column in zip(form.kinds, form.indices, serials.T):
                index.tensor = torch.from_numpy(self.pools[kind].serials.searchsorted(column))
            for variable, tensor in zip((*form.arrays, *form.shared), data + shared):
                variable.tensor = tensor
            if not objective.has_cost_function(form.cost.name):
                objective.add(form.cost)
