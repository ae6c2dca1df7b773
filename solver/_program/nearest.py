"""Recognises the search for a table's nearest row in a tape, so that no distance to the other rows is ever a node."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from solver._program.operations import arguments_of, name_of
from solver._program.origins import Origins
from solver._program.tape import Operation

_MAX_WIDTH = 3  # An instruction has three operands.
_MAX_DISTANCES = 2**23  # Of one instance. Recognising a search takes a few integers for each.


class Search(NamedTuple):
    """For each result: of `rows` rows, the nearest to a point. Its coordinate k is entry offset + row * stride + k *
    step of the table's root."""

    table: int  # Slots.
    point: int
    coordinates: np.ndarray  # (results, width): the entries of the point's tensor.
    offsets: np.ndarray  # (results,)
    rows: int
    stride: int
    step: int
    rooted: bool  # The distance is not squared.
    stopped: bool  # No gradient flows from the distance.


def _numbered(shape: tuple[int, ...]) -> np.ndarray:
    return np.arange(math.prod(shape)).reshape(shape)


class _Walk:
    """Follows some entries of a tensor back through the operations that made them."""

    def __init__(self, origins: Origins, slot: int, entries: np.ndarray) -> None:
        self._origins, self.stopped = origins, False
        self.enter(slot, entries)

    def enter(self, slot: int, entries: np.ndarray) -> None:
        origins, view = self._origins, self._origins.view(slot)
        self.slot, self.entries = view.root, view.positions().reshape(-1)[entries]
        self.name, self.args = "", dict[str, Any]()
        operation = origins.producers.get(view.root)
        if operation and not origins.is_written(view.root) and origins.metas[view.root][2] is origins.dtype:
            self.name, self.args = name_of(operation), arguments_of(operation, int)
            self.stopped |= view.stopped or not operation.grad_enabled

    def passes_square(self) -> bool:
        args = self.args
        squares = (
            args.get("exponent") == 2 if self.name == "pow" else self.name == "mul" and args["self"] == args["other"]
        )
        tensors = self._origins.producers[self.slot].args if squares else ()
        if squares and _is_tensor(tensors[0]) and _is_tensor(tensors[1]) == (self.name == "mul"):
            self.enter(args["self"], self.entries)
            return True
        return False

    def passes_reduction(self) -> bool:
        """Goes from each entry to the few that it is reduced from, along a new last axis."""
        shape, axes = self._origins.metas[self.args["self"]][0], self.args.get("dim")
        if not shape or not axes or len(axes) != 1 or not 1 <= shape[axes[0]] <= _MAX_WIDTH:
            return False
        terms = np.moveaxis(_numbered(shape), axes[0], -1).reshape(-1, shape[axes[0]])
        self.enter(self.args["self"], terms[self.entries])
        return True


def _is_tensor(encoded: Any) -> bool:
    return isinstance(encoded, tuple) and encoded[0] == "tensor"


def _pairs(origins: Origins, walk: _Walk) -> tuple[bool, list[tuple[int, np.ndarray]]] | None:
    """If the walk is at distances: whether they are roots, and the two ends' slots and entries."""
    if walk.name == "_euclidean_dist" or (walk.name == "_cdist_forward" and walk.args["p"] == 2):
        slots, rooted = [walk.args["x1"], walk.args["x2"]], True
        first, second = (_numbered(origins.metas[slot][0]) for slot in slots)
        if not 1 <= first.shape[-1] <= _MAX_WIDTH:
            return None
        ends = np.broadcast_arrays(first[..., :, None, :], second[..., None, :, :])
        return rooted, [(slot, x.reshape(-1, x.shape[-1])[walk.entries]) for slot, x in zip(slots, ends)]
    rooted = walk.name in ("sqrt", "abs", "linalg_vector_norm")
    if walk.name == "sqrt":
        walk.enter(walk.args["self"], walk.entries)
        found = walk.name == "sum" and walk.passes_reduction() and walk.passes_square()
    elif walk.name == "linalg_vector_norm":
        found = walk.args.get("ord", 2) == 2 and walk.passes_reduction()
    elif walk.name == "sum":
        found = walk.passes_reduction() and walk.passes_square()
    elif found := walk.name == "abs":
        walk.enter(walk.args["self"], walk.entries[..., None])
    else:
        walk.entries = walk.entries[..., None]
        found = walk.passes_square()
    if not found or walk.name != "sub" or walk.args.get("alpha", 1) != 1:
        return None
    if not all(map(_is_tensor, origins.producers[walk.slot].args[:2])):
        return None
    slots = [walk.args["self"], walk.args["other"]]
    ends = np.broadcast_arrays(*(_numbered(origins.metas[slot][0]) for slot in slots))
    return rooted, [(slot, x.reshape(-1)[walk.entries]) for slot, x in zip(slots, ends)]


def search_of(origins: Origins, operation: Operation) -> Search | None:
    """The operation as a search, if it takes the least of some Euclidean distances to a table's rows."""
    name = name_of(operation)
    if name not in ("argmin", "min") or any(origins.producers.get(x) is not operation for x, _ in operation.results):
        return None
    args = arguments_of(operation, int)
    shape, axis = origins.metas[args["self"]][0], args.get("dim")
    # Without an axis, `min` shares its gradient among ties.
    if not shape or not 0 < math.prod(shape) <= _MAX_DISTANCES or (name == "min" and axis is None):
        return None
    distances = _numbered(shape).reshape(-1) if axis is None else np.moveaxis(_numbered(shape), axis, -1)
    walk = _Walk(origins, args["self"], distances.reshape(-1, distances.shape[-1]))
    if (found := _pairs(origins, walk)) is None:
        return None
    rooted, ends = found
    for (table, entries), (point, coordinates) in (ends, ends[::-1]):
        if not origins.is_readable(table) or origins.view(table).shifts or origins.is_written(point, after=walk.slot):
            continue
        places = origins.view(table).positions().reshape(-1)[entries]
        _, rows, width = places.shape
        stride, step = (int(places[0, i % rows, k % width] - places[0, 0, 0]) for i, k in ((1, 0), (0, 1)))
        regular = places[:, :1, :1] + stride * np.arange(rows)[:, None] + step * np.arange(width)
        if (places == regular).all() and (coordinates == coordinates[:, :1]).all():
            return Search(table, point, coordinates[:, 0], places[:, 0, 0], rows, stride, step, rooted, walk.stopped)
    return None
