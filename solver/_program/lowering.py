"""From a tape of tensor operations to a graph of scalars.

Every tensor is shadowed by an integer tensor of node numbers with the same strides. An operation that only moves
data is lowered by running it on the shadows, so views and in-place writes alias exactly as they did in the function.
"""

from __future__ import annotations

import functools
import math
import operator
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from solver import _torch
from solver._program import complex as complex_rules
from solver._program import elementwise, lookups
from solver._program.complex import Complex
from solver._program.dtypes import Precision, Value, common_dtype
from solver._program.extension import BUILT, native
from solver._program.nearest import Search
from solver._program.operations import (
    ACCUMULATES,
    COMPARISONS,
    LOOKUPS,
    MASKS,
    MOVES,
    POSITIONS,
    RULES,
    SYNONYMS,
    check_width,
    is_view,
    name_of,
)
from solver._program.recording import Recording
from solver._program.scalars import Scalars, stack
from solver._program.tables import Reader, Table, survey, table_of
from solver._program.tape import Leaf, Operation, Tape, TensorMeta, Unsupported, decode, reads_only_shape
from solver._program.trace import Trace

_CACHE_SIZE = 256
_CPU = torch.device("cpu")

_cache: OrderedDict[Hashable, Trace | str] = OrderedDict()
_cache_lock = threading.Lock()


def lower(recording: Recording) -> Trace:
    """The recorded function as a graph of scalars. Equal keys give the same trace.

    A complex input or output has a last axis for its two parts. In the first output, products round as torch's do
    wherever that could decide a branch, or the sign under a root.

    Raises:
        Unsupported: It met an obstacle, uses an operation that programs lack, or is too wide to gain from being one.
    """
    key = recording.key
    if key.tape.obstacle is not None:
        raise Unsupported(key.tape.obstacle)
    with _cache_lock:
        if (result := _cache.get(key)) is None:
            try:
                result = _build(key.tape)
            except Unsupported as error:
                result = str(error)
            _cache[key] = result
            if len(_cache) > _CACHE_SIZE:
                _cache.popitem(last=False)
        _cache.move_to_end(key)
    if isinstance(result, str):
        raise Unsupported(result)
    return result


def _build(tape: Tape) -> Trace:
    if not BUILT:
        raise Unsupported("the native extension solver._program._native is not built")
    with torch.inference_mode(False), torch.no_grad(), _torch.no_autocast(), _torch.no_function_modes():
        return _Lowering(tape).trace()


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
class _Shadow:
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


def _map(function: Any, value: Any) -> Any:
    if isinstance(value, _Shadow):
        return function(value)
    return [_map(function, item) for item in value] if isinstance(value, list) else value


def _shadows_in(values: Any) -> Iterator[_Shadow]:
    for value in values:
        if isinstance(value, _Shadow):
            yield value
        elif isinstance(value, list):
            yield from _shadows_in(value)


def _as_tuple(result: Any) -> tuple:
    return tuple(result) if isinstance(result, (tuple, list)) else (result,)


def _as_real(value: Value) -> Scalars:
    return stack([value.re, value.im]) if isinstance(value, Complex) else value


def _operating_dtype(name: str, args: list, result: torch.dtype) -> torch.dtype:
    """That to which torch casts an operation's operands."""
    if name in COMPARISONS:
        return common_dtype([(x.dtype, x.nodes.dim()) if isinstance(x, _Shadow) else x for x in args])
    first = args[0].dtype if isinstance(args[0], _Shadow) else result
    if name.startswith("logical_"):
        return torch.bool
    # These give a truth value, a position or a magnitude, or join two parts.
    changes_kind = result is torch.bool or name in ("argmax", "argmin", "count_nonzero", "complex", "polar")
    return first if changes_kind or (first.is_complex and not result.is_complex) else result


# Views of the same memory as other values. Like a detached alias, each gets a twin of its base's shadow.
_REINTERPRETATIONS: dict[str, Callable[[Any], Value]] = {
    "view_as_real": _as_real,
    "view_as_complex": lambda x: Complex(x[..., 0], x[..., 1]),
    "_conj": Complex.conj,
    "_neg_view": operator.neg,
}


class _Lowering:
    def __init__(self, tape: Tape) -> None:
        self._graph = native.Graph()
        self._shadows: dict[int, _Shadow] = {}
        self._has_garbage = False  # Uninitialised memory is a set of inputs that no output may depend on.
        dtypes = [leaf.meta[2] for leaf in tape.leaves if leaf.data is None and leaf.meta[2].is_floating_point]
        self._precision = Precision(dtypes[0] if dtypes else torch.float64)
        self._tape, self._views, self._searches = survey(tape, self._precision.dtype)
        check_width(self._tape, {slot: meta[0] for slot, (_, meta) in self._views.items()})
        self._reader = Reader(self._graph, self._precision)

    def trace(self) -> Trace:
        inputs = []
        for leaf in self._tape.leaves:
            if leaf.slot in self._views:
                inputs.append(self._reader.add_operand(leaf.slot, leaf.meta))
                continue
            value = self._input(leaf.meta) if leaf.data is None else self._constant(leaf)
            self._allocate(leaf.slot, leaf.meta, value)
            self._shadows[leaf.slot].memory.exact = leaf.slot < self._tape.inputs
            if leaf.data is None:
                inputs.append(_as_real(value).nodes)
                self._precision.add_input(inputs[-1], leaf.meta[2])
        for operation in self._tape.operations:
            try:
                self._lower(operation)
            except (RuntimeError, TypeError, ValueError, IndexError, native.TooLarge) as error:
                raise Unsupported(f"it calls {name_of(operation)} in a way that programs do not support") from error
        outputs = [
            self._reader.unless_refused(_as_real(self._scalars(self._read(slot)))) for slot in self._tape.outputs
        ]
        for first in outputs[:1]:
            self._graph.round_before_decisions(first)
        if self._has_garbage:
            try:
                self._graph.copy().assemble(inputs, outputs)
            except ValueError:
                raise Unsupported("it reads memory that no torch operation wrote") from None
        return Trace(self._graph, inputs, outputs)

    def _input(self, meta: TensorMeta) -> Value:
        parts = [Scalars(self._graph, self._graph.inputs(meta[0])) for _ in range(1 + meta[2].is_complex)]
        return Complex(*parts) if meta[2].is_complex else parts[0]

    def _constant(self, leaf: Leaf) -> Value:
        shape, _, dtype = leaf.meta
        if not leaf.data:
            return self._value(np.zeros(shape, np.int64), dtype)
        return self._numbers(torch.frombuffer(bytearray(leaf.data), dtype=dtype).reshape(shape))

    def _numbers(self, tensor: Tensor) -> Any:
        if tensor.layout is not torch.strided:
            raise Unsupported("it makes a sparse tensor")
        if tensor.is_complex():
            return Complex(self._numbers(tensor.real), self._numbers(tensor.imag))
        values = tensor.double().resolve_neg().numpy()
        if tensor.dtype is torch.int64 and values.size and abs(values).max() >= 2**53:
            raise Unsupported("it uses integers too large for floating point")
        return Scalars(self._graph, self._graph.constants(values))

    def _allocate(self, slot: int, meta: TensorMeta, value: Value) -> None:
        tensor = torch.empty_strided(meta[0], _dense_strides(meta), dtype=torch.int64, device=_CPU)
        shadow = self._shadows[slot] = _Shadow(tensor, meta[2], _Memory(exact=tensor.stride() == meta[1]))
        shadow.array[...] = value.nodes

    def _table(self, slot: int) -> Table:
        if slot in self._views:
            view, (shape, _, dtype) = self._views[slot]
            indices = [self._scalars(self._read(shift.slot)) for shift in view.shifts]
            return Table(shape, dtype, view, self._reader.start(view, indices))
        shadow = self._read(slot)
        return Table(shadow.array.shape, shadow.dtype, self._scalars(shadow))

    def _read_shape(self, slot: int) -> _Shadow:
        """For an operation that ignores values, so that a table is not read for it."""
        if slot not in self._views:
            return self._read(slot)
        shape, _, dtype = self._views[slot][1]
        return _Shadow(torch.zeros((), dtype=torch.int64, device=_CPU).expand(shape), dtype, _Memory())

    def _read(self, slot: int) -> _Shadow:
        if slot in self._views and slot not in self._shadows:
            self._allocate(slot, self._views[slot][1], self._reader.entries(self._table(slot)))
            self._shadows[slot].memory.exact = False
        if slot not in self._shadows:
            raise Unsupported("it uses a by-product of an operation, such as pivots or an error code")
        if self._shadows[slot].memory.stale:
            raise Unsupported("it writes to a tensor and then reads a detached alias of it, or the reverse")
        return self._shadows[slot]

    def _value(self, nodes: np.ndarray, dtype: torch.dtype) -> Any:
        scalars = Scalars(self._graph, nodes)
        return Complex.unpacked(scalars) if dtype.is_complex else scalars

    def _scalars(self, shadow: _Shadow) -> Any:
        return self._value(shadow.array, shadow.dtype)

    def _cast(self, shadow: _Shadow, dtype: torch.dtype) -> Any:
        return self._precision.cast(self._scalars(shadow), shadow.dtype, dtype)

    def _values(self, shadow: _Shadow) -> np.ndarray | None:
        return self._graph.values(_as_real(self._scalars(shadow)).nodes)

    def _real(self, shadow: _Shadow) -> Tensor | None:
        """The tensor itself, if it is a constant."""
        if (values := self._values(shadow)) is None:
            return None
        tensor = torch.from_numpy(values)
        return (torch.view_as_complex(tensor) if shadow.dtype.is_complex else tensor).to(shadow.dtype)

    def _lower(self, operation: Operation) -> None:
        name = name_of(operation)
        if name == "_linalg_check_errors":
            return
        if operation.results and (search := self._searches.get(operation.results[0][0])):
            found = self._search(search)[-len(operation.results) :]
            self._store(operation, [x.moved(np.reshape, operation.results[0][1][0]) for x in found])
            return
        if name in LOOKUPS and (entries := self._look_up(operation, name)) is not None:
            self._store(operation, [entries])
            return
        read = self._read_shape if reads_only_shape(name) else self._read
        args = [decode(arg, read) for arg in operation.args]
        kwargs = {key: decode(arg, read) for key, arg in operation.kwargs}
        if is_view(operation):
            self._view(operation, name, args, kwargs)
            return
        results: Sequence[Value | None]
        operands = list(_shadows_in((*args, *kwargs.values())))
        if reads_only_shape(name) or all(self._values(shadow) is not None for shadow in operands):
            results = self._replay(operation, name, args, kwargs)
        elif not operation.results:
            raise Unsupported(f"it calls {name}, which programs do not have")
        else:
            kwargs.pop("out", None)
            results = self._compute(operation, name, args, kwargs)
        self._store(operation, results)

    def _search(self, search: Search) -> list[Scalars]:
        """The least distances, and their rows."""
        points = self._cast(self._read(search.point), self._precision.dtype).moved(np.take, search.coordinates)
        return self._reader.nearest(search, self._views[search.table][0], points)

    def _look_up(self, operation: Operation, name: str) -> Scalars | None:
        """None for an operation that only moves nodes to fixed places, or that has only constants."""
        table, place = self._table(table_of(operation)), LOOKUPS[name]
        args = [decode(arg, self._read) for k, arg in enumerate(operation.args) if k != place]
        fixed = all(self._values(shadow) is not None for shadow in _shadows_in(args))
        plain = isinstance(table.source, Scalars) and (
            name in MOVES or self._graph.values(table.source.nodes) is not None
        )
        if (fixed and plain) or table.dtype.is_complex or not table.shape:
            return None
        if name == "index":
            args[0] = [index for item in args[0] for index in self._subscripts(item)]
        elif name not in MOVES:
            for dtype in (table.dtype, *(shadow.dtype for shadow in _shadows_in(args))):
                self._precision.check(dtype, ())
        args = _map(self._scalars, args)
        args.insert(place, table)
        kwargs = {key: decode(arg, self._read) for key, arg in operation.kwargs if key != "out"}
        found = lookups.RULES[name](self._reader, *args, **kwargs)
        return found if name in MOVES else self._precision.rounded(found, operation.results[0][1][2])

    def _subscripts(self, index: _Shadow | None) -> Sequence[_Shadow | Scalars | None]:
        """An index for each axis that this one covers. A mask is a constant here, or the shape would vary."""
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            return [index]
        return [self._reader.lift(positions) for positions in np.nonzero(self._values(index))]  # type: ignore[arg-type]

    def _store(self, operation: Operation, results: Sequence[Value | None]) -> None:
        for (slot, meta), result in zip(operation.results, results):
            if result is None:
                continue
            result = result if operation.grad_enabled else result.stop()
            if slot in self._shadows:
                self._write(operation, self._read(slot), meta[0], result)
            else:
                self._allocate(slot, meta, result)

    def _write(self, operation: Operation, target: _Shadow, shape: tuple[int, ...], value: Any) -> None:
        if target.array.shape != shape:
            raise Unsupported("it resizes a tensor through out=")
        # A write that autograd does not see changes the values, and leaves the history.
        target.array[...] = (value if operation.grad_enabled else value.with_gradient_of(self._scalars(target))).nodes
        for twin in target.memory.twins:
            twin.stale |= twin is not target.memory

    def _view(self, operation: Operation, name: str, args: list, kwargs: dict) -> None:
        base = args[0]
        if name in _REINTERPRETATIONS:
            (slot, meta), value = operation.results[0], _REINTERPRETATIONS[name](self._scalars(base))
            self._allocate(slot, meta, value if operation.grad_enabled else value.stop())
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
        views = operation.op(base.nodes, *_map(lambda shadow: shadow.nodes, args[1:]), **kwargs)
        for (slot, _), view in zip(operation.results, _as_tuple(views)):
            self._shadows[slot] = _Shadow(view, base.dtype, base.memory)

    def _detached(self, base: _Shadow) -> _Shadow:
        view = base.nodes
        storage = view.as_strided([view.untyped_storage().nbytes() // view.element_size()], [1], 0)
        stopped = torch.from_numpy(self._value(storage.numpy(), base.dtype).stop().nodes)
        memory = base.memory.twin(base.memory.exact)
        return _Shadow(stopped.as_strided(view.shape, view.stride(), view.storage_offset()), base.dtype, memory)

    def _replay(self, operation: Operation, name: str, args: list, kwargs: dict) -> list[Value]:
        """Runs an operation on constants for real, whatever it is."""
        if "empty" in name:
            self._has_garbage = True
            return [self._input(meta) for _, meta in operation.results]
        if _torch.schema_of(operation.op).is_mutable and not operation.results:
            raise Unsupported(f"it calls {name}, which programs do not have")

        def real(shadow: _Shadow) -> Tensor | None:
            return torch.zeros_like(shadow.nodes, dtype=shadow.dtype) if reads_only_shape(name) else self._real(shadow)

        kwargs = {key: torch.device("cpu") if key == "device" else _map(real, arg) for key, arg in kwargs.items()}
        results = _as_tuple(operation.op(*_map(real, args), **kwargs))
        return [self._numbers(result) for result in results if result is not None]

    def _compute(self, operation: Operation, name: str, args: list, kwargs: dict) -> tuple[Value | None, ...]:
        dtype = operation.results[0][1][2]
        if name in ("_to_copy", "copy") or (name == "fill" and isinstance(args[1], _Shadow)):
            return (self._cast(args[0 if name == "_to_copy" else 1], dtype),)
        if name in MOVES or name in ACCUMULATES:
            return (self._move(operation, name, args, kwargs),)
        if dtype is torch.bool:
            name = SYNONYMS.get(name, name)
        common = _operating_dtype(name, args, dtype)
        rules = complex_rules.RULES if common.is_complex or dtype.is_complex else RULES
        if name not in rules:
            raise Unsupported(
                f"it calls {name}{' on complex values' * (rules is not RULES)}, which programs do not have"
            )
        if name == "nan_to_num" and dtype.is_floating_point:
            given = [*args[1:], None, None, None]
            limits = (0, torch.finfo(dtype).max, torch.finfo(dtype).min)
            args = [args[0], *(limit if value is None else value for value, limit in zip(given, limits))]

        def operand(position: int | str, arg: Any) -> Any:
            if isinstance(arg, _Shadow):
                return self._scalars(arg) if (name, position) in MASKS else self._cast(arg, common)
            number = self._precision.number(arg, common)
            return self._numbers(torch.tensor(number, dtype=common, device="cpu")) if position == 0 else number

        operands = [operand(*pair) for pair in enumerate(args)]
        self._precision.check(common, operands, name in COMPARISONS)
        named = {key: operand(key, arg) for key, arg in kwargs.items()}
        if name in elementwise.ROUND_WITHIN and rules is RULES:
            named["rounded"] = functools.partial(self._precision.rounded, dtype=common)
        results = _as_tuple(rules[name](*operands, **named))
        return tuple(
            None if result is None else self._precision.rounded(result, meta[2])
            for result, (_, meta) in zip(results, operation.results)
        )

    def _move(self, operation: Operation, name: str, args: list, kwargs: dict) -> Value:
        bound = dict(zip((argument.name for argument in _torch.schema_of(operation.op).arguments), args)) | kwargs
        if name == "index_put" and (masked := self._masked_put(**bound)) is not None:
            return masked
        accumulates = name in ACCUMULATES or bound.get("accumulate")
        if "reduce" in bound or (accumulates and args[0].dtype.is_complex):
            raise Unsupported(f"it calls {name} with a reduction")
        dtype = operation.results[0][1][2]

        def positions(shadow: _Shadow) -> Tensor:
            real = self._real(shadow)
            if real is None:
                raise Unsupported(f"it indexes by positions that depend on tensor values ({name})")
            return real

        def data(shadow: _Shadow) -> Tensor:
            return torch.from_numpy(self._cast(shadow, dtype).nodes.copy())

        for key, arg in bound.items():
            if key == "value" and not isinstance(arg, _Shadow):
                bound[key] = int(self._numbers(torch.tensor(arg, dtype=dtype, device="cpu")).nodes)
            else:
                bound[key] = _map(positions if key in POSITIONS else data, arg)
        if accumulates:
            self._precision.check(dtype, [self._scalars(shadow) for shadow in _shadows_in(args)])
            return self._precision.rounded(self._accumulate(name, bound), dtype)
        overload = operation.op.name().partition(".")[2]
        op = getattr(torch.ops.aten, name) if overload.endswith("out") else operation.op
        moved = op(*list(bound.values())[: len(args)], **{key: bound[key] for key in kwargs})
        return self._value(moved.numpy(), dtype)

    def _masked_put(self, /, indices: list, values: _Shadow, accumulate: bool = False, **rest: Any) -> Value | None:
        """`x[mask] = number` is a selection, so its mask may depend on values."""
        mask, base = indices[-1], rest["self"]
        if accumulate or values.nodes.numel() != 1 or any(indices[:-1]) or not mask or mask.dtype is not torch.bool:
            return None
        trailing = base.nodes.dim() - (len(indices) - 1) - mask.nodes.dim()
        value = self._value(self._cast(values, base.dtype).nodes.reshape(()), base.dtype)
        where = (complex_rules if base.dtype.is_complex else elementwise).RULES["where"]
        return where(self._scalars(mask)[(..., *[None] * trailing)], value, self._scalars(base))

    def _accumulate(self, name: str, bound: dict[str, Any]) -> Scalars:
        """Finds where each term goes by reading, with the same positions, from a tensor that numbers the places."""
        target = bound["self"]
        places = torch.arange(target.numel(), device="cpu").reshape(target.shape)
        if name == "index_put":
            places = torch.ops.aten.index(places, bound["indices"])
            terms = bound["values"].expand(places.shape)
        elif name == "index_add":
            places, terms = places.index_select(bound["dim"], bound["index"]), bound["source"]
        else:
            places = places.gather(bound["dim"], bound["index"])
            terms = bound["src"][tuple(map(slice, places.shape))]
        total = Scalars(self._graph, target.numpy().reshape(-1))
        addends = Scalars(self._graph, terms.numpy().reshape(-1)) * bound.get("alpha", 1)
        place = places.numpy().reshape(-1)
        while place.size:
            distinct, first = np.unique(place, return_index=True)
            total[distinct] = total[distinct] + addends[first]
            place, addends = np.delete(place, first), addends.moved(np.delete, first)
        return total.moved(np.reshape, tuple(target.shape))
