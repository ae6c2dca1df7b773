"""Decides from a function's structure whether each batch element's result is what that element would get alone.

The function runs on one element and on the whole batch, and its calls of torch's Python functions are logged. A
tensor's batch axis is the one along which its two shapes differ. The function is independent if the logs agree in all
else, and each call carries that axis through without working along it. The values of the inputs play no part.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from solver._program.axes import working_axes
from solver._program.captures import tensors_in
from solver._program.guards import QUERIES
from solver._program.indexing import (
    INDEXES_ALONG,
    INDEXING,
    SUBSCRIPTS,
    check_indices,
    is_mask,
    name_of_call,
    subscripts,
)
from solver._program.observation import READS
from solver._program.tape import reads_only_shape
from solver._torch import in_func_transform


class Dependence(NamedTuple):
    """How a function's result for one element depends on the rest of the batch.

    Attributes:
        reason: In plain words.
        mixes: It passes values from one element to another. Otherwise it may only heed an element's position.
        for_one: It is written for a batch of one: it returns one row, or reads one element's values into Python.
    """

    reason: str
    mixes: bool = False
    for_one: bool = False


class _Entry(NamedTuple):
    """A tensor in a log."""

    number: int
    shape: torch.Size
    dtype: torch.dtype


class _Call(NamedTuple):
    """A call in a log, with an `_Entry` for each tensor."""

    function: Any
    args: tuple
    kwargs: dict[str, Any]
    results: list[_Entry]


# Code often makes these calls only where batch sizes differ, so each of their results is logged as its source.
_REPEATS = {"expand", "expand_as", "broadcast_to", "broadcast_tensors", "clone", "contiguous"}


class CallLog(TorchFunctionMode):
    """The calls of `function(*inputs)`, run on copies and without a graph. It keeps none of their results."""

    def __init__(self, function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.calls: list[_Call] = []
        self.foreign: list[Tensor | None] = []  # What it read, and no call made. None for torch.func's wrappers.
        self._known: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        self._count = 0
        with torch.no_grad():
            inputs = [x.clone() for x in inputs]
            for x in inputs:
                self._entry(x, made=True)
            with self:
                outputs = function(*inputs)
        self.outputs = [self._entry(y) for y in outputs]

    def _entry(self, tensor: Tensor, made: bool = False) -> _Entry:
        known = self._known.get(id(tensor))
        if known is None or known[0]() is not tensor:
            known = self._known[id(tensor)] = weakref.ref(tensor), self._count
            self._count += 1
            if not made:
                self.foreign.append(None if in_func_transform() else tensor)
        return _Entry(known[1], tensor.shape, tensor.dtype)

    def _logged(self, value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return (list if isinstance(value, list) else tuple)(map(self._logged, value))
        if isinstance(value, slice):
            return slice(*self._logged((value.start, value.stop, value.step)))
        if isinstance(value, np.ndarray):
            return value.copy()
        return self._entry(value) if isinstance(value, Tensor) else value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling() or func in QUERIES:
            return func(*args, **kwargs)
        if (name := name_of_call(func)) in INDEXING:
            check_indices(func, args, kwargs)
        logged = self._logged(args), {key: self._logged(value) for key, value in kwargs.items()}
        result = func(*args, **kwargs)
        made = tensors_in((args[0] if func is Tensor.__setitem__ else result,))
        if name in _REPEATS and args:
            for source, copy in zip(args, made):
                self._known[id(copy)] = weakref.ref(copy), self._entry(source).number
        elif made or func in READS or name in ("equal", "allclose", "__contains__", "__set__"):
            self.calls.append(_Call(func, *logged, [self._entry(x, made=True) for x in made]))
        return result


def _leaves(value: Any) -> Iterator[Any]:
    """The entries and plain values in logged arguments, with the length of each container."""
    if isinstance(value, slice):
        value = (value.start, value.stop, value.step)
    if isinstance(value, dict):
        value = tuple(value.items())
    if isinstance(value, (list, tuple)) and not isinstance(value, _Entry):
        yield f"{len(value)} items"
        for item in value:
            yield from _leaves(item)
    elif isinstance(value, np.ndarray):
        yield value.shape, value.tobytes()
    elif isinstance(value, float):
        yield value.hex()
    elif not isinstance(value, torch.Generator):
        yield value


class _Batched(NamedTuple):
    """Where the batch lies in a tensor: each element has `rows` consecutive rows of one axis."""

    axis: int
    rows: int
    outer: int  # The product of the sizes before that axis, which a reshape must keep.


class _Positional(Exception):
    """The function heeds the size of the batch, or an element's position in it."""


_LOOPS = "it loops over the batch, or makes other calls for another batch size"
# The calls among whose arguments the batch size may be, as a size.
_SIZED = {"view", "reshape", "unflatten", "repeat", "tile", "repeat_interleave", "affine_grid", "arange"}
_SIZED |= {"rand", "randn", "randint", "normal"}
_SIZED |= {prefix + name for prefix in ("", "new_") for name in ("zeros", "ones", "empty", "full")}
_RESHAPES = {"view", "reshape", "flatten", "unflatten", "ravel", "view_as", "reshape_as", "squeeze", "unsqueeze"}
_TAKES_FORM = {"to", "type_as", "view_as", "reshape_as"}  # Of their second tensor, and no values.
_KEEPS_POSITIONS = _RESHAPES | {"to", "long", "__getitem__"}


def dependence(one: CallLog, whole: CallLog, size: int) -> Dependence | None:
    """Compares the logs of a run on the first element and of one on `size` elements. None if it is independent."""
    if whole.outputs[0].shape[0] == 1:
        return Dependence("it returns one row for the whole batch", True, True)
    comparison = _Comparison(size)
    try:
        if len(one.calls) != len(whole.calls) or len(one.foreign) != len(whole.foreign):
            raise _Positional(_LOOPS)
        if not all(map(_same, one.foreign, whole.foreign)):
            raise _Positional("part of it is computed outside torch's Python functions, or is chosen by the batch size")
        for pair in zip(one.calls, whole.calls):
            comparison.add(*pair)
        if [y.number for y in one.outputs] != [y.number for y in whole.outputs]:
            raise _Positional(_LOOPS)
    except _Positional as found:
        return Dependence(comparison.mixing or str(found), bool(comparison.mixing))
    if comparison.exports or (comparison.picks and comparison.reads):
        return Dependence("it reads the values of one batch element into Python", True, True)
    return Dependence(comparison.mixing, True) if comparison.mixing else None


def _same(a: Tensor | None, b: Tensor | None) -> bool:
    if a is None or b is None:
        return False
    return a is b or (a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all()))


class _Comparison:
    """Follows the batch axis through two logs, call by call, and notes where values leave their element."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.mixing = ""  # How it first passes values between elements.
        self.picks = self.reads = False  # It takes an element out of the batch; it reads any values into Python.
        self.exports = False  # It reads a whole batch into Python.
        self._positions: set[int] = set()  # The tensors that hold arange(size).

    def _batched(self, one: _Entry, whole: _Entry) -> _Batched | None:
        if one.shape == whole.shape:
            return None
        if len(one.shape) <= 1 and whole.shape == (self.size, *one.shape):  # After squeeze().
            return _Batched(0, 1, 1)
        axes = [axis for axis, (a, b) in enumerate(zip(one.shape, whole.shape)) if a != b]
        if len(one.shape) != len(whole.shape) or whole.shape[axes[0]] != self.size * one.shape[axes[0]]:
            raise _Positional("it makes a tensor whose shape does not grow in step with the batch")
        if len(axes) > 1:
            self.mixing = self.mixing or "it pairs the batch elements with each other"
        return _Batched(axes[0], one.shape[axes[0]], math.prod(one.shape[: axes[0]]))

    def add(self, one: _Call, whole: _Call) -> None:
        name = name_of_call(whole.function)
        ours, theirs = list(_leaves(one[1:3])), list(_leaves(whole[1:3]))
        if one.function != whole.function or len(ours) != len(theirs) or len(one.results) != len(whole.results):
            raise _Positional(_LOOPS)
        entries, changed = [], []
        for a, b in zip(ours, theirs):
            if isinstance(a, _Entry) and isinstance(b, _Entry) and a.number == b.number:
                entries.append((a, b))
            elif type(a) is not type(b) or a != b:
                changed.append(b)
        results = [self._batched(*pair) for pair in zip(one.results, whole.results)]
        if changed and not (name in _SIZED and len(changed) == 1 and isinstance(changed[0], int) and all(results)):
            raise _Positional(f"an argument of {name} depends on the batch size")
        entries = [] if reads_only_shape(name) else entries[:1] if name in _TAKES_FORM else entries
        batched = {b.number: place for a, b in entries if (place := self._batched(a, b))}
        self._follow_positions(name, whole, batched, bool(changed))
        self.reads |= not results
        self.exports |= not results and bool(batched)
        if not batched:
            if name == "repeat_interleave" and any(place and place.rows > 1 for place in results):
                raise _Positional("it deals out the rows of a tensor to the batch elements")
        elif results and not self._carries(name, whole, batched, results):
            self.picks |= name in ("__getitem__", "select") and not any(results)
            self.mixing = self.mixing or f"it works across the batch ({name.strip('_')})"

    def _follow_positions(self, name: str, call: _Call, batched: dict[int, _Batched], sized: bool) -> None:
        """`arange(size)` is harmless only as the index of the batch axis itself."""
        used = self._positions & batched.keys()
        if name == "arange" and sized and call.args in ((self.size,), (0, self.size)):
            self._positions.add(call.results[0].number)
        elif name in _KEEPS_POSITIONS and used == {getattr(call.args[0], "number", None)}:
            self._positions.update(result.number for result in call.results)
        elif (name == "arange" and sized) or (
            used and not (name in SUBSCRIPTS and self._indexes_in_turn(call, batched))
        ):
            raise _Positional("it uses the positions of the batch elements")

    def _indexes_in_turn(self, call: _Call, batched: dict[int, _Batched]) -> bool:
        """Whether a subscript leaves each element of a batched tensor its own entries."""
        base = call.args[0]
        if (place := batched.get(base.number)) is None or (used := self._uses(call, place.axis)) is None:
            return False
        own, others = used
        if isinstance(own, _Entry) and is_mask(own):
            return own.number in batched and call.function is Tensor.__setitem__ and not batched.keys() & others
        if isinstance(own, _Entry):
            return own.number in self._positions and place.rows == 1 and not self._positions & others
        return isinstance(own, slice) and own == slice(None) and not batched.keys() & others

    def _uses(self, call: _Call, axis: int) -> tuple[Any, set[int]] | None:
        """A subscript's item for one axis, and the numbers of the tensors in its other items."""
        own, others = slice(None), set[int]()
        index = (call.args[1],) if isinstance(call.args[1], _Entry) else call.args[1]
        for axes, item in subscripts(len(call.args[0].shape), index):
            if axis in axes:
                own = item
            else:
                others.update(x.number for x in _leaves(item) if isinstance(x, _Entry))
        if len(call.args) > 2 and getattr(call.args[2], "number", None) in self._positions:
            return None
        return own, others

    def _carries(self, name: str, call: _Call, batched: dict[int, _Batched], results: list[_Batched | None]) -> bool:
        """Whether each element's part of the results comes from that element's part of the operands alone."""
        places = [*batched.values(), *filter(None, results)]
        if not all(results):
            return False
        if name in _RESHAPES:
            return len({place.outer for place in places}) == 1
        if name != "repeat_interleave" and len({place.rows for place in places}) > 1:
            return False
        tensors = [x for x in _leaves(call[1:3]) if isinstance(x, _Entry)]
        if name in SUBSCRIPTS:
            return tensors[0].number not in batched or self._indexes_in_turn(call, batched)
        # Gather and scatter need an index for each element. The other functions' index must serve all.
        indexed = name in INDEXES_ALONG and tensors[0].number in batched
        if indexed and (tensors[1].number in batched) == name.startswith("index"):
            return False
        labels = set()
        for position, x in enumerate(tensors):
            if place := batched.get(x.number):
                if place.axis in working_axes(name, call.args, call.kwargs, position, x.shape):
                    return False
                if name == "einsum":
                    labels.add(_label(call.args[0], position, place.axis, len(x.shape)))
        return len(labels) <= 1


def _label(equation: Any, operand: int, axis: int, ndim: int) -> Any:
    """The letter of an axis in an einsum, or its place from the end of the ellipsis."""
    if not isinstance(equation, str):
        return operand
    before, _, after = equation.replace(" ", "").partition("->")[0].split(",")[operand].partition("...")
    return [*before, *range(len(before) + len(after) - ndim, 0), *after][axis]
