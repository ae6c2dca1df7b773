"""Tables: tensors that are read at computed positions.

An operand that is a table gets no node for each entry. Its views are kept as strides, and a look-up becomes an
instruction that reads it in place (csrc/program/lookup.h). A tensor that the function computes has nodes anyway, so a
look-up in that selects among them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from solver._program import reductions
from solver._program.dtypes import Precision, is_integer
from solver._program.extension import native
from solver._program.nearest import Search, search_of
from solver._program.operations import LOOKUPS, MAX_ARITHMETIC, name_of, too_wide
from solver._program.origins import Origins, View, operands_of
from solver._program.scalars import ZERO, Scalars
from solver._program.tape import Operation, Tape, TensorMeta, Unsupported, slots_in


class Survey(NamedTuple):
    """Which tensors of a tape are tables, and what remains of it to be lowered."""

    tape: Tape  # Without the operations that view a table, or that only a search needed.
    views: dict[int, tuple[View, TensorMeta]]  # By slot.
    searches: dict[int, Search]  # By the slot of the first result.


def table_of(operation: Operation) -> int:
    return next(slots_in((operation.args[LOOKUPS[name_of(operation)]],)))


def survey(tape: Tape, dtype: torch.dtype) -> Survey:
    if not any(name_of(operation) in (*LOOKUPS, "argmin", "min") for operation in tape.operations):
        return Survey(tape, {}, {})
    origins, searches, tables = Origins(tape, dtype), {}, set()
    for operation in tape.operations:
        if name_of(operation) in LOOKUPS:
            positions = operands_of(operation)
            positions.remove(table := table_of(operation))
            tables |= {table} if any(map(origins.is_live, positions)) else set()
        elif search := search_of(origins, operation):
            searches[operation.results[0][0]] = search
            tables.add(search.table)
    if tables and dtype is torch.float32:
        _refuse_hashes(tape, origins)
    roots = {origins.view(slot).root for slot in tables if origins.is_readable(slot)}
    if not roots:
        return Survey(tape, {}, {})
    views = {slot: (view, meta) for slot, meta in origins.metas.items() if (view := origins.view(slot)).root in roots}
    kept, needed = [], {*tape.outputs, *(shift.slot for view, _ in views.values() for shift in view.shifts)}
    for operation in reversed(tape.operations):
        results = [slot for slot, _ in operation.results]
        unused = searches and not any(slot in needed or origins.is_written(slot) for slot in results)
        if results and (unused or results[0] in views):
            continue
        if results and results[0] in searches:
            operation = operation._replace(args=(("tensor", searches[results[0]].point),), kwargs=())
        kept.append(operation)
        needed.update(operands_of(operation))
    return Survey(tape._replace(operations=tuple(kept[::-1])), views, searches)


def _refuse_hashes(tape: Tape, origins: Origins) -> None:
    """An integer too large for float32 is out of a table's range, and so is noticed, unless a division shrinks it."""
    products: set[int] = set()
    for operation in tape.operations:
        name, spoilt = name_of(operation), not products.isdisjoint(operands_of(operation))
        results = [slot for slot, meta in operation.results if is_integer(meta[2]) and origins.is_live(slot)]
        if results and spoilt and name in ("remainder", "fmod", "floor_divide", "div"):
            raise Unsupported("it divides a product of integers, which float32 may not hold exactly")
        if spoilt or name in ("mul", "pow", "prod"):
            products.update(results)


class Table(NamedTuple):
    """A tensor to look up: a view of an operand, or nodes."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    source: View | Scalars
    start: Any = ZERO  # The address that a view's shifts lead to.


class Reader:
    """Adds the look-ups of one function to its graph.

    Attributes:
        refused: A truth value: some index is one that torch would refuse.
    """

    def __init__(self, graph: native.Graph, precision: Precision) -> None:
        self.graph, self.precision = graph, precision
        self.refused = Scalars(graph, ZERO)
        self._operands: dict[int, tuple[int, torch.dtype]] = {}
        self._work = 0

    def add_operand(self, slot: int, meta: TensorMeta) -> np.ndarray:
        """The one node that stands for a leaf."""
        self._operands[slot] = self.graph.table(math.prod(meta[0])), meta[2]
        return np.array([self._operands[slot][0]])

    def lift(self, value: Any) -> Scalars:
        return self.refused.lift(value)

    def checked(self, index: Scalars, size: int, wraps: bool) -> Scalars:
        """An index of torch's as a position. With `wraps`, a negative one counts from the end."""
        wrong = (index < (-size if wraps else 0)) | (index >= size)
        self.refused = self.refused | wrong.moved(np.reshape, -1).fold(Scalars.__or__, 0)
        return (index < 0).select(index + size, index) if wraps else index

    def start(self, view: View, indices: Sequence[Scalars]) -> np.ndarray:
        """The address of a view, given the index of each of its shifts."""
        address = np.asarray(ZERO)
        for (_, size, stride, wraps), index in zip(view.shifts, indices):
            self._check_length(size)
            address = self.graph.locate(address, self.checked(index, size, wraps).nodes.reshape(()), size, stride)
        return address

    def unless_refused(self, output: Scalars) -> np.ndarray:
        """An output's nodes, with NaN wherever torch would have raised, even if the entry was only compared."""
        constant = self.graph.values(output.nodes) is not None
        return (output if constant else output + self.refused.select(math.nan, 0)).nodes.copy()

    def entries(self, table: Table) -> Scalars:
        return self.take(table, np.indices(table.shape, sparse=True))

    def take(self, table: Table, positions: Sequence[Any], pads: bool = False) -> Scalars:
        """The entries at a position for each axis. Outside the table they are NaN or, with `pads`, zero."""
        indices = [self.lift(position) for position in positions]
        shape = np.broadcast_shapes(*(index.shape for index in indices))
        self._spend(math.prod(shape))
        fixed, computed, inside = {}, {}, np.ones(shape, bool)
        for axis, (index, size) in enumerate(zip(indices, table.shape, strict=True)):
            if (values := self.graph.values(index.nodes)) is None:
                self._check_length(size)
                computed[axis] = index
            else:
                fits = (values >= 0) & (values < size)
                fixed[axis], inside = np.where(fits, values, 0).astype(np.int64), inside & fits
        outside = 0 if pads else math.nan
        if isinstance(table.source, View):
            found = self._in_place(table.source, table.start, fixed, computed, shape, pads)
        else:
            found = self._among_nodes(table.source, fixed, computed, shape, outside)
            self.precision.add_choice(found, table.source, table.dtype)
        return self.lift(inside).select(found, outside)

    def _in_place(
        self,
        view: View,
        start: Any,
        fixed: dict[int, np.ndarray],
        computed: dict[int, Scalars],
        shape: tuple[int, ...],
        pads: bool,
    ) -> Scalars:
        layout, addresses = view.layout, np.asarray(start)
        for axis, index in computed.items():
            addresses, nodes = np.broadcast_arrays(addresses, index.nodes)
            addresses = self.graph.locate(addresses, nodes, layout.shape[axis], layout.stride(axis))
        offsets = layout.storage_offset() + sum(index * layout.stride(axis) for axis, index in fixed.items())
        return self._read(view, np.broadcast_to(addresses, shape), offsets, pads)

    def _read(self, view: View, addresses: np.ndarray, offsets: Any, pads: bool = False) -> Scalars:
        node, dtype = self._operands[view.root]
        addresses, offsets = np.broadcast_arrays(addresses, offsets)
        found = Scalars(self.graph, self.graph.read(node, addresses, offsets, pads))
        found = found.stop() if view.stopped else found
        self.precision.add_input(found.nodes, dtype)
        return found

    def _among_nodes(
        self,
        table: Scalars,
        fixed: dict[int, np.ndarray],
        computed: dict[int, Scalars],
        shape: tuple[int, ...],
        outside: float,
    ) -> Scalars:
        sizes = [table.shape[axis] for axis in computed]
        self._spend(math.prod(shape) * (math.prod(sizes) - 1))
        choices = table.nodes.transpose([*fixed, *computed])[tuple(fixed.values())]
        found = Scalars(self.graph, np.broadcast_to(choices, (*shape, *sizes)))
        for before, index in reversed(list(enumerate(computed.values()))):
            options, found = found, self.lift(outside)
            for k in range(sizes[before]):
                found = index.equals(k)[(..., *[None] * before)].select(options[..., k], found)
        return found

    def nearest(self, search: Search, view: View, points: Scalars) -> list[Scalars]:
        """For (results, width) points: the distance to the nearest row, and its number."""
        self._check_length(search.rows)
        node, offsets, stride, step = self._operands[view.root][0], search.offsets, search.stride, search.step
        rows = self.graph.nearest(node, points.nodes, offsets, search.rows, stride, step)
        addresses = self.graph.locate(np.full(rows.shape, ZERO), rows, search.rows, stride)
        coordinates = self._read(view, addresses[:, None], offsets[:, None] + step * np.arange(points.shape[1]))
        differences = coordinates - points
        distances = reductions.RULES["norm"](differences, 2, -1) if search.rooted else (differences**2).sum()
        return [distances.stop() if search.stopped else distances, Scalars(self.graph, rows)]

    def _check_length(self, size: int) -> None:
        if not 0 < size < min(self.precision.exact, 2**31):
            raise Unsupported(f"it looks up an axis of {size:,} entries, which {self.precision.dtype} cannot count")

    def _spend(self, operations: int) -> None:
        self._work += operations
        if self._work > MAX_ARITHMETIC:
            raise too_wide(f"its look-ups take over {self._work:,} operations for each instance")
