"""From the arrays, lists and groups that users pass to the rows that an objective holds."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from solver.core import Array
from solver.core._planning.grouping import kind_of
from solver.core.array import prototype
from solver.geometry import Variable

Shape = tuple[int, ...]
_EXACT_IN_FLOAT32 = 2**24  # Larger integers, such as time stamps, are rounded.
_RAGGED = "is not rectangular. Pad it with NaN, and pass nan_policy='omit'."


def is_array(value: Any) -> bool:
    """Whether it is a dense tensor, a group, what NumPy reads as numbers, or a list that stacks to an array."""
    if isinstance(value, list):
        return _stacked_shape(value) is not None
    if isinstance(value, (Tensor, Variable)):
        return isinstance(value, Variable) or value.layout is torch.strided
    return hasattr(value, "__array__") and not np.isscalar(value) and np.asarray(value).dtype.kind in "biufc"


def _stacked_shape(value: Any) -> Shape | None:
    if isinstance(value, Number):
        return ()
    if not isinstance(value, list):
        return tuple(np.shape(value)) if is_array(value) and not isinstance(value, Variable) else None
    shapes = set(map(_stacked_shape, value))
    return (len(value), *shape) if len(shapes) == 1 and (shape := shapes.pop()) is not None else None


def leaves(name: str, value: Any) -> tuple[dict[str, Any], Callable[[Iterator[Any]], Any]]:
    """The entries of nested dicts, tuples and lists that hold arrays, by name, and a function that nests others in
    the same way. Any other value is its own leaf."""
    kind = type(value)
    named_tuple = isinstance(value, tuple) and hasattr(kind, "_make")
    if (named_tuple or kind in (dict, tuple, list)) and not is_array(value):
        keys = list(value) if kind is dict else range(len(value))
        entries = [leaves(f"{name}[{key!r}]", value[key]) for key in keys]
        found, nests = {key: x for own, _ in entries for key, x in own.items()}, [nest for _, nest in entries]

        def nested(rest: Iterator[Any]) -> Any:
            items = [nest(rest) for nest in nests]
            return dict(zip(keys, items)) if kind is dict else kind._make(items) if named_tuple else kind(items)

        if any(map(is_array, found.values())):
            return found, nested
    return {name: value}, next


def _typed(values: Iterable[Any]) -> list[Tensor | np.ndarray]:
    """The arrays among nested values. Python's numbers have no dtype of their own."""
    found: list[Any] = []
    for value in values:
        if isinstance(value, (Tensor, np.ndarray)):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += _typed(value)
        elif isinstance(value, (float, int)) or value is None:
            continue
        elif isinstance(value, Mapping):
            found += _typed(value.values())
        elif isinstance(value, nn.Module):
            found += value.parameters()
        elif is_array(value):
            found.append(value.tensor if isinstance(value, Variable) else np.asarray(value))
    return found


def _holds_large_number(value: Any) -> bool:
    """Whether nested containers hold a Python number that float32 may round by one or more, as it does a time stamp."""
    if isinstance(value, (list, tuple, range, Mapping)):
        return any(map(_holds_large_number, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, (int, float)) and _EXACT_IN_FLOAT32 <= abs(value) < math.inf


def needs_double(array: Tensor | np.ndarray) -> bool | None:
    """Whether the array needs double precision. None for integers that float32 holds, which suit either."""
    if isinstance(array, Tensor):
        if array.is_floating_point() or array.is_complex():
            return array.dtype.to_real() is torch.float64
        return bool((array.float().abs() >= _EXACT_IN_FLOAT32).any()) or None
    if array.dtype.kind in "iu":
        return bool((np.abs(array) >= np.int64(_EXACT_IN_FLOAT32)).any()) or None
    return np.finfo(array.dtype).bits >= 64 if array.dtype.kind in "fc" else None


class Converter:
    """Gives all the arguments of a call one device, and one precision: the widest that any has. Without a tensor among
    them it is float64, as in SciPy."""

    def __init__(self, start: Any, *data: Any) -> None:
        arrays = _typed((start, *data))
        doubles = set(map(needs_double, arrays)) - {None}
        tensors = [array for array in arrays if isinstance(array, Tensor)]
        single = tensors and doubles == {False} and not _holds_large_number(data)
        self.dtype = torch.float32 if single else torch.float64
        self.device = next((x.device for x in tensors if not x.is_cpu), torch.device("cpu"))
        self.has_tensors, self.has_numpy = bool(tensors), len(tensors) < len(arrays)

    def seeing(self, *options: Any) -> Converter:
        """Notes further arguments. A tensor among them asks for tensors in return, but does not set the precision."""
        self.has_tensors |= any(isinstance(array, Tensor) for array in _typed(options))
        return self

    def __call__(self, name: str, value: Any, keep_integers: bool = False) -> Tensor:
        tensor = value.tensor if isinstance(value, Variable) else value
        if isinstance(tensor, (list, tuple)) and _typed(tensor):  # NumPy would drop its entries' graphs and masks.
            items = [self(name, item, keep_integers) for item in tensor]
            if len({item.shape for item in items}) > 1:
                raise ValueError(f"{name} {_RAGGED}")
            tensor = torch.stack(items)
        elif not isinstance(tensor, Tensor):
            tensor = _from_numpy(name, tensor)
        if tensor.is_complex():
            return tensor.to(self.device, self.dtype.to_complex())
        if keep_integers and not tensor.is_floating_point():
            return tensor.to(self.device, torch.bool if tensor.dtype is torch.bool else torch.int64)
        return tensor.to(self.device, self.dtype)

    def vector(self, name: str, value: Any) -> Tensor:
        """A value for each parameter, on the last axis. A list that holds arrays has an entry for each parameter."""
        if not (isinstance(value, (list, tuple)) and _typed(value)):
            return self(name, value)
        entries = [self(name, entry) for entry in value]
        shapes = [tuple(entry.shape) for entry in entries]
        rows = len(entries) > 1 and all(shape[-1:] == (len(entries),) for shape in shapes)
        if rows or broadcast(*shapes) is None:
            fault = "could be parameters or batch elements" if rows else "do not broadcast"
            raise ValueError(
                f"The entries of {name}, of shapes {shapes}, {fault}. Stack them, with the parameters on the last axis."
            )
        return torch.stack(torch.broadcast_tensors(*entries), dim=-1)


def _from_numpy(name: str, value: Any) -> Tensor:
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} {_RAGGED}") from error
    if array.dtype.kind not in "biufc":
        raise TypeError(f"{name} must hold numbers, but is a {type(value).__name__} of {array.dtype}.")
    # Torch takes neither extended precision, nor another byte order, nor negative strides, nor read-only memory.
    plain = {"f": np.float64, "c": np.complex128}.get(array.dtype.kind) if needs_double(array) else None
    array = np.require(array, plain or array.dtype.newbyteorder("="), ["C", "W"])
    if isinstance(value, np.ma.MaskedArray):
        array = np.where(np.ma.getmaskarray(value), np.nan, array)
    return torch.from_numpy(array)


def broadcast(*shapes: Shape) -> Shape | None:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        return None


def leading_axes(value: Variable) -> Shape:
    """The axes before those of one group element. A variable's batch of one is no axis."""
    shape = tuple(value.shape[: 2 if isinstance(value, Array) else 1])
    return shape[1:] if shape[0] == 1 else shape


class Argument(NamedTuple):
    """An array, cut into the problems of a batch."""

    name: str
    rows: Tensor  # (B or 1, n), with a complex number as two real ones. (1, N, n) gives each of N costs its own.
    shape: Shape  # Of one problem's value.
    is_complex: bool = False
    group: Any = None  # A variable without a value, if the problem's value is to be of its class.

    @staticmethod
    def cut(name: str, tensor: Tensor, axes: int, batch: Shape, group: Variable | None = None) -> Argument:
        """The tensor as rows, given that its first `axes` axes broadcast to the batch."""
        shape, is_complex = tuple(tensor.shape[axes:]), tensor.is_complex()
        tensor = torch.view_as_real(tensor.resolve_conj()) if is_complex else tensor
        own, count = tensor.shape[axes:], math.prod(batch)
        if math.prod(tensor.shape[:axes]) == 1:
            rows = tensor.reshape(1, own.numel())
        elif count:
            rows = tensor.expand(*batch, *own).reshape(count, own.numel())
        else:  # An empty batch is solved as one problem, whose result is dropped.
            rows = tensor.new_ones(1, own.numel())
        return Argument(name, rows, shape, is_complex, group)

    @property
    def form(self) -> Hashable:
        """Everything about the argument that a trace depends on."""
        kind = None if self.group is None else kind_of(self.group).key
        return self.name, self.shape, self.is_complex, self.rows.dtype, self.rows.ndim, kind

    def values(self, rows: Tensor, batch: Shape = ()) -> Any:
        """What the rows stand for. Without a batch it takes one row only, which tells the engine that a function
        written for one problem must be mapped over the batch."""
        shape = (*batch, *self.shape)
        if self.is_complex:
            return torch.view_as_complex(rows.reshape(*shape, 2).contiguous())
        if self.group is None:
            return rows.reshape(shape)
        storage = self.group.shape[1:]
        return self.group._like(rows.reshape(math.prod(shape) // storage.numel(), *storage))


def ungrouped(value: Variable, convert: Converter) -> tuple[Tensor, Variable]:
    """A variable's tensor with its `leading_axes`, and an empty variable of its elements' class."""
    storage = value.shape[2 if isinstance(value, Array) else 1 :]
    tensor = convert(value.name, value).reshape(*leading_axes(value), *storage)
    return tensor, prototype(value)._like(tensor.new_empty(0, *storage))
