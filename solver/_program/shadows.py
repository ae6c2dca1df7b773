"""The tensors of a function that is being lowered.

Each is shadowed by an integer tensor of node numbers with the same strides. Views run on the shadows, so they and
in-place writes alias exactly as they did in the function.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from solver import _torch
from solver._program.complex import Complex
from solver._program.dtypes import Precision, Value
from solver._program.extension import native
from solver._program.scalars import Scalars, stack
from solver._program.tables import Reader, Table, View
from solver._program.tape import Operation, TensorMeta, Unsupported

_CPU = torch.device("cpu")


@dataclass(eq=False)
class _Memory:
    """A storage as autograd sees it. `detach` makes a twin, with the same values behind stop-gradients."""

    twins: list[_Memory] = field(default_factory=list)
    stale: bool = False  # A twin has been written since.
    exact: bool = True  # Positions in the shadow's storage are those in the real one.

    def twin(self, exact: bool) -> _Memory:
        memory = _Memory(self.twins, exact=exact)
        self.twins += [memory] if self.twins else [self, memory]
        return memory


@dataclass(eq=False)
class Shadow:
    nodes: Tensor
    dtype: torch.dtype
    memory: _Memory

    def __post_init__(self) -> None:
        self.array = self.nodes.numpy()  # The same memory.


@functools.lru_cache(1024)
def _dense_strides(meta: TensorMeta) -> tuple[int, ...]:
    """Those of a dense tensor whose axes lie in memory in the order of the given strides."""
    shape, strides, _ = meta
    dense, size = list(strides), 1
    for axis in sorted(range(len(shape)), key=lambda axis: (strides[axis] or math.inf, -axis)):
        if shape[axis] != 1:
            dense[axis], size = size, size * max(shape[axis], 1)
    return tuple(dense)


def map_shadows(function: Any, value: Any) -> Any:
    if isinstance(value, Shadow):
        return function(value)
    return [map_shadows(function, item) for item in value] if isinstance(value, list) else value


def shadows_in(values: Any) -> Iterator[Shadow]:
    for value in values:
        if isinstance(value, Shadow):
            yield value
        elif isinstance(value, list):
            yield from shadows_in(value)


def as_tuple(result: Any) -> tuple:
    return tuple(result) if isinstance(result, (tuple, list)) else (result,)


def as_real(value: Value) -> Scalars:
    return stack([value.re, value.im]) if isinstance(value, Complex) else value


# Views of the same memory as other values. Like a detached alias, each gets a twin of its base's shadow.
_REINTERPRETATIONS: dict[str, Callable[[Any], Value]] = {
    "view_as_real": as_real,
    "view_as_complex": lambda x: Complex(x[..., 0], x[..., 1]),
    "_conj": Complex.conj,
    "_neg_view": operator.neg,
}


class Shadows:
    """The shadow of each tensor of a tape, by its slot. A view of a table gets one only when it is read whole."""

    def __init__(
        self, graph: native.Graph, precision: Precision, table_views: dict[int, tuple[View, TensorMeta]]
    ) -> None:
        self.precision, self.reader = precision, Reader(graph, precision)
        self._graph, self._views, self._shadows = graph, table_views, dict[int, Shadow]()

    def numbers(self, tensor: Tensor) -> Any:
        if tensor.layout is not torch.strided:
            raise Unsupported("it makes a sparse tensor")
        if tensor.is_complex():
            return Complex(self.numbers(tensor.real), self.numbers(tensor.imag))
        values = tensor.double().resolve_neg().numpy()
        if tensor.dtype is torch.int64 and values.size and abs(values).max() >= 2**53:
            raise Unsupported("it uses integers too large for floating point")
        return Scalars(self._graph, self._graph.constants(values))

    def allocate(self, slot: int, meta: TensorMeta, value: Value) -> None:
        tensor = torch.empty_strided(meta[0], _dense_strides(meta), dtype=torch.int64, device=_CPU)
        shadow = self._shadows[slot] = Shadow(tensor, meta[2], _Memory(exact=tensor.stride() == meta[1]))
        shadow.array[...] = value.nodes

    def table(self, slot: int) -> Table:
        if slot in self._views:
            view, (shape, _, dtype) = self._views[slot]
            indices = [self.scalars(self.read(shift.slot)) for shift in view.shifts]
            return Table(shape, dtype, view, self.reader.start(view, indices))
        shadow = self.read(slot)
        return Table(shadow.array.shape, shadow.dtype, self.scalars(shadow))

    def read_shape(self, slot: int) -> Shadow:
        """For an operation that ignores values, so that a table is not read for it."""
        if slot not in self._views:
            return self.read(slot)
        shape, _, dtype = self._views[slot][1]
        return Shadow(torch.zeros((), dtype=torch.int64, device=_CPU).expand(shape), dtype, _Memory())

    def read(self, slot: int) -> Shadow:
        if slot in self._views and slot not in self._shadows:
            self.allocate(slot, self._views[slot][1], self.reader.entries(self.table(slot)))
            self._shadows[slot].memory.exact = False
        if slot not in self._shadows:
            raise Unsupported("it uses a by-product of an operation, such as pivots or an error code")
        if self._shadows[slot].memory.stale:
            raise Unsupported("it writes to a tensor and then reads a detached alias of it, or the reverse")
        return self._shadows[slot]

    def value(self, nodes: np.ndarray, dtype: torch.dtype) -> Any:
        scalars = Scalars(self._graph, nodes)
        return Complex.unpacked(scalars) if dtype.is_complex else scalars

    def scalars(self, shadow: Shadow) -> Any:
        return self.value(shadow.array, shadow.dtype)

    def cast(self, shadow: Shadow, dtype: torch.dtype) -> Any:
        return self.precision.cast(self.scalars(shadow), shadow.dtype, dtype)

    def values(self, shadow: Shadow) -> np.ndarray | None:
        return self._graph.values(as_real(self.scalars(shadow)).nodes)

    def real(self, shadow: Shadow) -> Tensor | None:
        """The tensor itself, if it is a constant."""
        if (values := self.values(shadow)) is None:
            return None
        tensor = torch.from_numpy(values)
        return (torch.view_as_complex(tensor) if shadow.dtype.is_complex else tensor).to(shadow.dtype)

    def store(self, operation: Operation, results: Sequence[Value | None]) -> None:
        for (slot, meta), result in zip(operation.results, results):
            if result is None:
                continue
            result = result if operation.grad_enabled else result.stop()
            if slot in self._shadows:
                self._write(operation, self.read(slot), meta[0], result)
            else:
                self.allocate(slot, meta, result)

    def _write(self, operation: Operation, target: Shadow, shape: tuple[int, ...], value: Any) -> None:
        if target.array.shape != shape:
            raise Unsupported("it resizes a tensor through out=")
        # A write that autograd does not see changes the values, and leaves the history.
        target.array[...] = (value if operation.grad_enabled else value.with_gradient_of(self.scalars(target))).nodes
        for twin in target.memory.twins:
            twin.stale |= twin is not target.memory

    def view(self, operation: Operation, name: str, args: list, kwargs: dict) -> None:
        base = args[0]
        if name in _REINTERPRETATIONS:
            (slot, meta), value = operation.results[0], _REINTERPRETATIONS[name](self.scalars(base))
            self.allocate(slot, meta, value if operation.grad_enabled else value.stop())
            self._shadows[slot].memory = base.memory.twin(exact=False)
            return
        if (
            name in ("resize", "resize_as", "set")
            or (name == "as_strided" and not base.memory.exact)
            or any(meta[2] != base.dtype for _, meta in operation.results)
        ):
            raise Unsupported(f"it reinterprets a tensor's memory ({name})")
        if not _torch.schema_of(operation.op).is_mutable and (name == "detach" or not operation.grad_enabled):
            base = self._detached(base)
        views = operation.op(base.nodes, *map_shadows(lambda shadow: shadow.nodes, args[1:]), **kwargs)
        for (slot, _), view in zip(operation.results, as_tuple(views)):
            self._shadows[slot] = Shadow(view, base.dtype, base.memory)

    def _detached(self, base: Shadow) -> Shadow:
        view = base.nodes
        storage = view.as_strided([view.untyped_storage().nbytes() // view.element_size()], [1], 0)
        stopped = torch.from_numpy(self.value(storage.numpy(), base.dtype).stop().nodes)
        memory = base.memory.twin(base.memory.exact)
        return Shadow(stopped.as_strided(view.shape, view.stride(), view.storage_offset()), base.dtype, memory)
