"""From a tape of tensor operations to a graph of scalars: chooses how each operation is lowered, and applies its rule.

`shadows.py` holds the tensors and their views, and `moves.py` lowers what only moves data.
"""

from __future__ import annotations

import functools
import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence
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
from solver._program.moves import move
from solver._program.nearest import Search
from solver._program.operations import (
    ACCUMULATES,
    COMPARISONS,
    LOOKUPS,
    MASKS,
    MOVES,
    RULES,
    SYNONYMS,
    check_width,
    is_view,
    name_of,
)
from solver._program.recording import Recording
from solver._program.scalars import Scalars
from solver._program.shadows import Shadow, Shadows, as_real, as_tuple, map_shadows, shadows_in
from solver._program.tables import survey, table_of
from solver._program.tape import Leaf, Operation, Tape, TensorMeta, Unsupported, decode, reads_only_shape
from solver._program.trace import Trace

_CACHE_SIZE = 256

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


def _operating_dtype(name: str, args: list, result: torch.dtype) -> torch.dtype:
    """That to which torch casts an operation's operands."""
    if name in COMPARISONS:
        return common_dtype([(x.dtype, x.nodes.dim()) if isinstance(x, Shadow) else x for x in args])
    first = args[0].dtype if isinstance(args[0], Shadow) else result
    if name.startswith("logical_"):
        return torch.bool
    # These give a truth value, a position or a magnitude, or join two parts.
    changes_kind = result is torch.bool or name in ("argmax", "argmin", "count_nonzero", "complex", "polar")
    return first if changes_kind or (first.is_complex and not result.is_complex) else result


class _Lowering:
    def __init__(self, tape: Tape) -> None:
        self._graph = native.Graph()
        self._has_garbage = False  # Uninitialised memory is a set of inputs that no output may depend on.
        dtypes = [leaf.meta[2] for leaf in tape.leaves if leaf.data is None and leaf.meta[2].is_floating_point]
        self._precision = Precision(dtypes[0] if dtypes else torch.float64)
        self._tape, self._views, self._searches = survey(tape, self._precision.dtype)
        check_width(self._tape, {slot: meta[0] for slot, (_, meta) in self._views.items()})
        self._shadows = Shadows(self._graph, self._precision, self._views)
        self._reader = self._shadows.reader

    def trace(self) -> Trace:
        inputs = []
        for leaf in self._tape.leaves:
            if leaf.slot in self._views:
                inputs.append(self._reader.add_operand(leaf.slot, leaf.meta))
                continue
            value = self._input(leaf.meta) if leaf.data is None else self._constant(leaf)
            self._shadows.allocate(leaf.slot, leaf.meta, value)
            self._shadows.read(leaf.slot).memory.exact = leaf.slot < self._tape.inputs
            if leaf.data is None:
                inputs.append(as_real(value).nodes)
                self._precision.add_input(inputs[-1], leaf.meta[2])
        for operation in self._tape.operations:
            try:
                self._lower(operation)
            except (RuntimeError, TypeError, ValueError, IndexError, native.TooLarge) as error:
                raise Unsupported(f"it calls {name_of(operation)} in a way that programs do not support") from error
        outputs = [
            self._reader.unless_refused(as_real(self._shadows.scalars(self._shadows.read(slot))))
            for slot in self._tape.outputs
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
            return self._shadows.value(np.zeros(shape, np.int64), dtype)
        return self._shadows.numbers(torch.frombuffer(bytearray(leaf.data), dtype=dtype).reshape(shape))

    def _lower(self, operation: Operation) -> None:
        name = name_of(operation)
        if name == "_linalg_check_errors":
            return
        if operation.results and (search := self._searches.get(operation.results[0][0])):
            found = self._search(search)[-len(operation.results) :]
            self._shadows.store(operation, [x.moved(np.reshape, operation.results[0][1][0]) for x in found])
            return
        if name in LOOKUPS and (entries := self._look_up(operation, name)) is not None:
            self._shadows.store(operation, [entries])
            return
        read = self._shadows.read_shape if reads_only_shape(name) else self._shadows.read
        args = [decode(arg, read) for arg in operation.args]
        kwargs = {key: decode(arg, read) for key, arg in operation.kwargs}
        if is_view(operation):
            self._shadows.view(operation, name, args, kwargs)
            return
        results: Sequence[Value | None]
        operands = list(shadows_in((*args, *kwargs.values())))
        if reads_only_shape(name) or all(self._shadows.values(shadow) is not None for shadow in operands):
            results = self._replay(operation, name, args, kwargs)
        elif not operation.results:
            raise Unsupported(f"it calls {name}, which programs do not have")
        else:
            kwargs.pop("out", None)
            results = self._compute(operation, name, args, kwargs)
        self._shadows.store(operation, results)

    def _search(self, search: Search) -> list[Scalars]:
        """The least distances, and their rows."""
        points = self._shadows.cast(self._shadows.read(search.point), self._precision.dtype).moved(
            np.take, search.coordinates
        )
        return self._reader.nearest(search, self._views[search.table][0], points)

    def _look_up(self, operation: Operation, name: str) -> Scalars | None:
        """None for an operation that only moves nodes to fixed places, or that has only constants."""
        table, place = self._shadows.table(table_of(operation)), LOOKUPS[name]
        args = [decode(arg, self._shadows.read) for k, arg in enumerate(operation.args) if k != place]
        fixed = all(self._shadows.values(shadow) is not None for shadow in shadows_in(args))
        plain = isinstance(table.source, Scalars) and (
            name in MOVES or self._graph.values(table.source.nodes) is not None
        )
        if (fixed and plain) or table.dtype.is_complex or not table.shape:
            return None
        if name == "index":
            args[0] = [index for item in args[0] for index in self._subscripts(item)]
        elif name not in MOVES:
            for dtype in (table.dtype, *(shadow.dtype for shadow in shadows_in(args))):
                self._precision.check(dtype, ())
        args = map_shadows(self._shadows.scalars, args)
        args.insert(place, table)
        kwargs = {key: decode(arg, self._shadows.read) for key, arg in operation.kwargs if key != "out"}
        found = lookups.RULES[name](self._reader, *args, **kwargs)
        return found if name in MOVES else self._precision.rounded(found, operation.results[0][1][2])

    def _subscripts(self, index: Shadow | None) -> Sequence[Shadow | Scalars | None]:
        """An index for each axis that this one covers. A mask is a constant here, or the shape would vary."""
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            return [index]
        return [self._reader.lift(positions) for positions in np.nonzero(self._shadows.values(index))]  # type: ignore[arg-type]

    def _replay(self, operation: Operation, name: str, args: list, kwargs: dict) -> list[Value]:
        """Runs an operation on constants for real, whatever it is."""
        if "empty" in name:
            self._has_garbage = True
            return [self._input(meta) for _, meta in operation.results]
        if _torch.schema_of(operation.op).is_mutable and not operation.results:
            raise Unsupported(f"it calls {name}, which programs do not have")

        def real(shadow: Shadow) -> Tensor | None:
            return (
                torch.zeros_like(shadow.nodes, dtype=shadow.dtype)
                if reads_only_shape(name)
                else self._shadows.real(shadow)
            )

        kwargs = {
            key: torch.device("cpu") if key == "device" else map_shadows(real, arg) for key, arg in kwargs.items()
        }
        results = as_tuple(operation.op(*map_shadows(real, args), **kwargs))
        return [self._shadows.numbers(result) for result in results if result is not None]

    def _compute(self, operation: Operation, name: str, args: list, kwargs: dict) -> tuple[Value | None, ...]:
        dtype = operation.results[0][1][2]
        if name in ("_to_copy", "copy") or (name == "fill" and isinstance(args[1], Shadow)):
            return (self._shadows.cast(args[0 if name == "_to_copy" else 1], dtype),)
        if name in MOVES or name in ACCUMULATES:
            return (move(self._shadows, operation, name, args, kwargs),)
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
            if isinstance(arg, Shadow):
                return self._shadows.scalars(arg) if (name, position) in MASKS else self._shadows.cast(arg, common)
            number = self._precision.number(arg, common)
            return self._shadows.numbers(torch.tensor(number, dtype=common, device="cpu")) if position == 0 else number

        operands = [operand(*pair) for pair in enumerate(args)]
        self._precision.check(common, operands, name in COMPARISONS)
        named = {key: operand(key, arg) for key, arg in kwargs.items()}
        if name in elementwise.ROUND_WITHIN and rules is RULES:
            named["rounded"] = functools.partial(self._precision.rounded, dtype=common)
        results = as_tuple(rules[name](*operands, **named))
        return tuple(
            None if result is None else self._precision.rounded(result, meta[2])
            for result, (_, meta) in zip(results, operation.results)
        )
