"""From a tape of tensor operations to a graph of scalars.

Every tensor is shadowed by an integer tensor of node numbers with the same strides. An operation that only moves
data is lowered by running it on the shadows, so views and in-place writes alias exactly as they did in the function.
"""

from __future__ import annotations

import functools
import math
import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from solver import _torch
from solver._program import elementwise
from solver._program.extension import BUILT, native
from solver._program.operations import ACCUMULATES, MOVES, POSITIONS, RULES, SYNONYMS, check_width, is_view, name_of
from solver._program.recording import Recording
from solver._program.scalars import Scalars
from solver._program.tape import Leaf, Operation, Tape, TensorMeta, Unsupported, decode, reads_only_shape
from solver._program.trace import Trace

_CACHE_SIZE = 256
_CPU = torch.device("cpu")

_cache: OrderedDict[Hashable, Trace | str] = OrderedDict()
_cache_lock = threading.Lock()


def lower(recording: Recording) -> Trace:
    """The recorded function as a graph of scalars. Equal keys give the same trace.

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
    check_width(tape)
    with torch.inference_mode(False), torch.no_grad(), _torch.no_autocast(), _torch.no_function_modes():
        return _Lowering(tape).trace()


@dataclass(eq=False)
class _Memory:
    """A storage as autograd sees it. `detach` makes a twin, with the same values behind stop-gradients."""

    twins: list[_Memory] = field(default_factory=list)
    stale: bool = False  # A twin has been written since.
    exact: bool = True  # Positions in the shadow's storage are those in the real one.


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


class _Lowering:
    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._graph = native.Graph()
        self._shadows: dict[int, _Shadow] = {}
        self._has_garbage = False  # Uninitialised memory is a set of inputs that no output may depend on.
        dtypes = [leaf.meta[2] for leaf in tape.leaves if leaf.data is None and leaf.meta[2].is_floating_point]
        self._dtype = dtypes[0] if dtypes else torch.float64  # What the program will compute in.

    def trace(self) -> Trace:
        if self._dtype not in (torch.float32, torch.float64):
            raise Unsupported(f"it computes in {self._dtype}")
        inputs = []
        for leaf in self._tape.leaves:
            nodes = self._graph.inputs(leaf.meta[0]) if leaf.data is None else self._constant(leaf)
            self._allocate(leaf.slot, leaf.meta, nodes)
            self._shadows[leaf.slot].memory.exact = leaf.slot < self._tape.inputs
            if leaf.data is None:
                inputs.append(nodes)
        for operation in self._tape.operations:
            try:
                self._lower(operation)
            except (RuntimeError, TypeError, ValueError, IndexError, native.TooLarge) as error:
                raise Unsupported(f"it calls {name_of(operation)} in a way that programs do not support") from error
        outputs = [self._read(slot).array.copy() for slot in self._tape.outputs]
        if self._has_garbage:
            try:
                self._graph.copy().assemble(inputs, outputs)
            except ValueError:
                raise Unsupported("it reads memory that no torch operation wrote") from None
        return Trace(self._graph, inputs, outputs)

    def _constant(self, leaf: Leaf) -> np.ndarray:
        shape, _, dtype = leaf.meta
        if not leaf.data:
            return np.zeros(shape, np.int64)
        return self._numbers(torch.frombuffer(bytearray(leaf.data), dtype=dtype).reshape(shape)).nodes

    def _numbers(self, tensor: Tensor) -> Scalars:
        if tensor.is_complex() or tensor.layout is not torch.strided:
            raise Unsupported("it makes a sparse or complex tensor")
        values = tensor.double().numpy()
        if tensor.dtype is torch.int64 and values.size and abs(values).max() > 2**53:
            raise Unsupported("it uses integers too large for floating point")
        return Scalars(self._graph, self._graph.constants(values))

    def _allocate(self, slot: int, meta: TensorMeta, nodes: np.ndarray) -> None:
        tensor = torch.empty_strided(meta[0], _dense_strides(meta), dtype=torch.int64, device=_CPU)
        shadow = self._shadows[slot] = _Shadow(tensor, meta[2], _Memory(exact=tensor.stride() == meta[1]))
        shadow.array[...] = nodes

    def _read(self, slot: int) -> _Shadow:
        if slot not in self._shadows:
            raise Unsupported("it uses a by-product of an operation, such as pivots or an error code")
        if self._shadows[slot].memory.stale:
            raise Unsupported("it writes to a tensor and then reads a detached alias of it, or the reverse")
        return self._shadows[slot]

    def _scalars(self, shadow: _Shadow) -> Scalars:
        return Scalars(self._graph, shadow.array)

    def _real(self, shadow: _Shadow) -> Tensor | None:
        """The tensor itself, if it is a constant."""
        values = self._graph.values(shadow.array)
        return None if values is None else torch.from_numpy(values).to(shadow.dtype)

    def _lower(self, operation: Operation) -> None:
        name = name_of(operation)
        if name == "_linalg_check_errors":
            return
        args = [decode(arg, self._read) for arg in operation.args]
        kwargs = {key: decode(arg, self._read) for key, arg in operation.kwargs}
        if is_view(operation):
            self._view(operation, name, args, kwargs)
            return
        results: Sequence[Scalars | None]
        operands = list(_shadows_in((*args, *kwargs.values())))
        if reads_only_shape(name) or all(self._graph.values(shadow.array) is not None for shadow in operands):
            results = self._replay(operation, name, args, kwargs)
        elif not operation.results:
            raise Unsupported(f"it calls {name}, which programs do not have")
        else:
            kwargs.pop("out", None)
            results = self._compute(operation, name, args, kwargs)
        for (slot, meta), result in zip(operation.results, results):
            if result is None:
                continue
            result = result if operation.grad_enabled else result.stop()
            if slot in self._shadows:
                self._write(operation, self._read(slot), meta[0], result)
            else:
                self._allocate(slot, meta, result.nodes)

    def _write(self, operation: Operation, target: _Shadow, shape: tuple[int, ...], value: Scalars) -> None:
        old = self._scalars(target)
        if old.shape != shape:
            raise Unsupported("it resizes a tensor through out=")
        # A write that autograd does not see changes the values, and leaves the history.
        old[...] = value if operation.grad_enabled else value.with_gradient_of(old)
        for twin in target.memory.twins:
            twin.stale |= twin is not target.memory

    def _view(self, operation: Operation, name: str, args: list, kwargs: dict) -> None:
        base = args[0]
        if (
            name in ("resize", "resize_as", "set", "_neg_view", "_conj")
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
        view, twins = base.nodes, base.memory.twins
        storage = view.as_strided([view.untyped_storage().nbytes() // view.element_size()], [1], 0)
        stopped = torch.from_numpy(Scalars(self._graph, storage.numpy()).stop().nodes)
        memory = _Memory(twins, exact=base.memory.exact)
        twins += [memory] if twins else [base.memory, memory]
        return _Shadow(stopped.as_strided(view.shape, view.stride(), view.storage_offset()), base.dtype, memory)

    def _replay(self, operation: Operation, name: str, args: list, kwargs: dict) -> list[Scalars]:
        """Runs an operation on constants for real, whatever it is."""
        if "empty" in name:
            self._has_garbage = True
            return [Scalars(self._graph, self._graph.inputs(meta[0])) for _, meta in operation.results]
        if _torch.schema_of(operation.op).is_mutable and not operation.results:
            raise Unsupported(f"it calls {name}, which programs do not have")

        def real(shadow: _Shadow) -> Tensor | None:
            return torch.zeros_like(shadow.nodes, dtype=shadow.dtype) if reads_only_shape(name) else self._real(shadow)

        kwargs = {key: torch.device("cpu") if key == "device" else _map(real, arg) for key, arg in kwargs.items()}
        results = _as_tuple(operation.op(*_map(real, args), **kwargs))
        return [self._numbers(result) for result in results if result is not None]

    def _compute(self, operation: Operation, name: str, args: list, kwargs: dict) -> tuple[Scalars | None, ...]:
        dtype = operation.results[0][1][2]
        if name in ("_to_copy", "copy") or (name == "fill" and isinstance(args[1], _Shadow)):
            source = args[0 if name == "_to_copy" else 1]
            return (self._cast(self._scalars(source), source.dtype, dtype),)
        if name in MOVES or name in ACCUMULATES:
            return (self._move(operation, name, args, kwargs),)
        if dtype is torch.bool:
            name = SYNONYMS.get(name, name)
        if name not in RULES:
            raise Unsupported(f"it calls {name}, which programs do not have")
        if name == "nan_to_num" and dtype.is_floating_point:
            given = [*args[1:], None, None, None]
            limits = (0, torch.finfo(dtype).max, torch.finfo(dtype).min)
            args = [args[0], *(limit if value is None else value for value, limit in zip(given, limits))]
        if kwargs.get("dtype") is not None:
            first = self._cast(self._scalars(args[0]), args[0].dtype, kwargs["dtype"])
        else:
            first = self._scalars(args[0]) if isinstance(args[0], _Shadow) else self._number(args[0])
        named = {key: _map(self._scalars, arg) for key, arg in kwargs.items()}
        results = _as_tuple(RULES[name](first, *_map(self._scalars, args[1:]), **named))
        return tuple(
            None if result is None else self._rounded(result, meta[2])
            for result, (_, meta) in zip(results, operation.results)
        )

    def _number(self, value: float) -> Scalars:
        return Scalars(self._graph, self._graph.constants(value))

    def _rounded(self, value: Scalars, dtype: torch.dtype) -> Scalars:
        """The result of arithmetic as a tensor of `dtype` would hold it."""
        if dtype is self._dtype or dtype in (torch.int32, torch.int64):
            return value
        if dtype in (torch.bool, torch.float32):
            return value.differs(0) if dtype is torch.bool else value.apply("Narrow")
        raise Unsupported(f"it computes in {dtype} although its inputs are {self._dtype}")

    def _cast(self, value: Scalars, source: torch.dtype, target: torch.dtype) -> Scalars:
        if source is target or source is torch.bool or target is torch.float64:
            return value
        if target in (torch.int32, torch.int64) and source.is_floating_point:
            return elementwise.trunc(value)
        return self._rounded(value, target)

    def _move(self, operation: Operation, name: str, args: list, kwargs: dict) -> Scalars:
        bound = dict(zip((argument.name for argument in _torch.schema_of(operation.op).arguments), args)) | kwargs
        if name == "index_put" and (masked := self._masked_put(**bound)) is not None:
            return masked
        if "reduce" in bound:
            raise Unsupported(f"it calls {name} with a reduction")
        dtype = operation.results[0][1][2]

        def positions(shadow: _Shadow) -> Tensor:
            real = self._real(shadow)
            if real is None:
                raise Unsupported(f"it indexes by positions that depend on tensor values ({name})")
            return real

        def data(shadow: _Shadow) -> Tensor:
            return torch.from_numpy(self._cast(self._scalars(shadow), shadow.dtype, dtype).nodes.copy())

        for key, arg in bound.items():
            if key == "value" and not isinstance(arg, _Shadow):
                bound[key] = int(self._numbers(torch.tensor(arg, dtype=dtype, device="cpu")).nodes)
            else:
                bound[key] = _map(positions if key in POSITIONS else data, arg)
        if name in ACCUMULATES or bound.get("accumulate"):
            return self._rounded(self._accumulate(name, bound), dtype)
        overload = operation.op.name().partition(".")[2]
        op = getattr(torch.ops.aten, name) if overload.endswith("out") else operation.op
        return Scalars(
            self._graph, op(*list(bound.values())[: len(args)], **{key: bound[key] for key in kwargs}).numpy()
        )

    def _masked_put(self, /, indices: list, values: _Shadow, accumulate: bool = False, **rest: Any) -> Scalars | None:
        """`x[mask] = number` is a selection, so its mask may depend on values."""
        mask, target = indices[-1], self._scalars(rest["self"])
        if accumulate or values.nodes.numel() != 1 or any(indices[:-1]) or not mask or mask.dtype is not torch.bool:
            return None
        trailing = len(target.shape) - (len(indices) - 1) - mask.nodes.dim()
        value = self._cast(self._scalars(values), values.dtype, rest["self"].dtype).moved(np.reshape, ())
        return self._scalars(mask)[(..., *[None] * trailing)].select(value, target)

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
