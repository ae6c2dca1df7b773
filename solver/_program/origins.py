"""Where each tensor of a tape comes from, found without computing anything."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from solver._program.operations import arguments_of, is_view, name_of
from solver._program.tape import Operation, Tape, decode, reads_only_shape, slots_in

_VIEW_NAMES = """alias detach view _unsafe_view expand permute transpose t squeeze unsqueeze select slice diagonal
    unfold unbind split split_with_sizes"""
_VIEWS, _PICKS = set(_VIEW_NAMES.split()), {"index", "index_select"}


class Shift(NamedTuple):
    """One index, which picks a view's place along an axis that it no longer has."""

    slot: int
    size: int
    stride: int
    wraps: bool  # A negative index counts from the end.


class View(NamedTuple):
    """A tensor as entries of the one in slot `root`, which are numbered in row-major order."""

    root: int
    layout: Tensor  # It has the shape, strides and offset. Its memory is never touched.
    stopped: bool  # No gradient flows from it to the root.
    shifts: tuple[Shift, ...] = ()

    def positions(self) -> np.ndarray:
        """The number of each entry."""
        axes = np.indices(self.layout.shape, sparse=True)
        return np.asarray(self.layout.storage_offset() + sum(i * step for i, step in zip(axes, self.layout.stride())))


def operands_of(operation: Operation) -> list[int]:
    return list(slots_in((*operation.args, *(value for _, value in operation.kwargs))))


class Origins:
    """The origins of a tape's slots, for a program that computes in `dtype`."""

    def __init__(self, tape: Tape, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.metas = {leaf.slot: leaf.meta for leaf in tape.leaves}
        self.producers: dict[int, Operation] = {}
        self._memories = {slot: slot for slot in self.metas}
        self._live = {leaf.slot for leaf in tape.leaves if leaf.data is None}
        self._made_at: dict[int, int] = {}
        self._written_at: dict[int, int] = {}
        self._views: dict[int, View] = {}
        # The first input is left out, since Jacobians are taken with respect to its nodes.
        self._given = self._live - {tape.leaves[0].slot}
        for time, operation in enumerate(tape.operations):
            operands = operands_of(operation)
            live = not reads_only_shape(name_of(operation)) and any(map(self.is_live, operands))
            for slot, meta in operation.results:
                if slot in self.metas:
                    self._written_at[self._memories[slot]] = time
                else:
                    self.metas[slot], self.producers[slot], self._made_at[slot] = meta, operation, time
                    self._memories[slot] = self._memories[operands[0]] if is_view(operation) else slot
                if live:
                    self._live.add(self._memories[slot])

    def is_live(self, slot: int) -> bool:
        """Whether its values may depend on an input."""
        return self._memories[slot] in self._live

    def is_written(self, slot: int, after: int | None = None) -> bool:
        """Whether its memory is written in place: at all, or once the slot `after` has been made."""
        return self._written_at.get(self._memories[slot], -1) > (-1 if after is None else self._made_at[after])

    def is_readable(self, slot: int) -> bool:
        """Whether it is a view of an operand that a program can read in place."""
        root, (_, _, dtype) = self.view(slot).root, self.metas[slot]
        whole = root in self._given and not self.is_written(root) and not dtype.is_complex
        return whole and 1 < self.view(root).layout.numel() < 2**31

    def view(self, slot: int) -> View:
        """The slot as a view of the earliest tensor that holds its values. Copies count as views."""
        if slot not in self._views:
            self._views[slot] = self._followed(slot) or View(
                slot, torch.empty(self.metas[slot][0], dtype=torch.uint8, device="cpu"), False
            )
        return self._views[slot]

    def _followed(self, slot: int) -> View | None:
        operation = self.producers.get(slot)
        if operation is None or (name := name_of(operation)) not in _VIEWS | _PICKS | {"clone", "_to_copy"}:
            return None
        source, dtype = operands_of(operation)[0], self.metas[slot][2]
        # An operand is converted to the program's dtype anyway.
        converts = name == "_to_copy" and dtype is self.dtype and not self.metas[source][2].is_complex
        if self.is_written(slot) or self.is_written(source) or not (converts or dtype is self.metas[source][2]):
            return None
        if name in _PICKS:
            return self._picked(operation, source)
        root, layout, stopped, shifts = self.view(source)
        if name in _VIEWS:
            args = [decode(arg, int) for arg in operation.args[1:]]
            try:
                layouts = operation.op(layout, *args, **{key: decode(arg, int) for key, arg in operation.kwargs})
            except RuntimeError:  # It reshapes a copy, in a way that the root's strides cannot express.
                return None
            number = [result for result, _ in operation.results].index(slot)
            layout = layouts if isinstance(layouts, Tensor) else layouts[number]
        return View(root, layout, stopped or name == "detach" or not operation.grad_enabled, shifts)

    def _picked(self, operation: Operation, source: int) -> View | None:
        """Indexing an operand by single numbers, as in `images[j]`, is a view at a computed place."""
        args, wraps = arguments_of(operation, int), name_of(operation) == "index"
        indices = dict(enumerate(args["indices"])) if wraps else {args["dim"]: args["index"]}
        root, layout, stopped, shifts = self.view(source)
        if not (self.is_readable(source) and layout.ndim and layout.numel()):
            return None
        for axis, slot in indices.items():
            if slot is not None:
                shape, _, dtype = self.metas[slot]
                if math.prod(shape) != 1 or dtype not in (torch.int32, torch.int64) or self.is_written(slot):
                    return None
                shifts += (Shift(slot, layout.shape[axis], layout.stride(axis), wraps),)
                layout = layout.narrow(axis, 0, 1)
        return View(root, layout.view(operation.results[0][1][0]), stopped or not operation.grad_enabled, shifts)
