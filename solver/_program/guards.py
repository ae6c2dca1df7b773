"""Trace guards: they show that a function still has its recorded tape, at a fraction of the cost of recording it.

Taping aten operations needs a dispatch mode, under which each costs ten times as much. The calls of torch's Python
functions are cheap to watch, and the same calls on tensors of the same metadata dispatch the same operations. So a
recording keeps one guard for each call, and a later run that passes them all has the recording's key.

A run that fails a guard is left to finish, since an exception could leave the function's own state half changed.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from solver import _torch
from solver._program.captures import tensors_in
from solver._program.tape import Key, bytes_of, meta_of
from solver._torch import is_forward_grad_enabled, no_dispatch_modes

_TENSORS = {Tensor, torch.nn.Parameter}
_ATOMS = {int, bool, str, bytes, type(None), type(...), torch.dtype, torch.device, torch.layout, torch.memory_format}
_PLAIN_BOUNDS = {int, type(None)}
# These calls need no guard: whatever they tell a function shows in its later calls.
QUERIES = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "layout", "is_cpu", "is_cuda")),
    *(getattr(Tensor, name) for name in ("dim", "ndimension", "size", "nelement", "__len__", "element_size")),
    *(getattr(owner, name) for owner in (Tensor, torch) for name in ("numel", "is_floating_point", "is_complex")),
    *(torch.device, torch.result_type, torch.promote_types, torch.can_cast),
    _torch.set_grad_enabled,
}
# These calls copy a NumPy array, so its bytes can be guarded. Other calls may go on sharing its memory.
_COPY_ARRAYS = {torch.tensor, Tensor.new_tensor, Tensor.__getitem__}


class Guards(NamedTuple):
    """The description of each call of one recording, its key, and the numbers of its captured tensors."""

    calls: tuple[list, ...]
    key: Key
    captured: tuple[int, ...]


class Part(NamedTuple):
    """The only part of a function that can change from one run to the next.

    Attributes:
        function: The part, which the rest calls once, and affects in no other way.
        inputs: The inputs of the whole function that the part's arguments equal in shape and dtype.
        key: Equal only where the rest does the same with inputs of the same shapes.
    """

    function: Callable[..., Sequence[Tensor]]
    inputs: slice
    key: Hashable


class _Unguardable(Exception):
    """An argument could change without changing its description."""


class _CallDescriber(TorchFunctionMode):
    """Describes each call by a flat list, in which tensors are numbered in order of appearance, the inputs first.

    A warm solve describes every call of a residual, so the common arguments are handled without further calls.
    """

    def start(self, part: Part, inputs: Sequence[Tensor]) -> list:
        """Numbers the inputs, and describes the call of the part itself."""
        self.tensors = list(inputs)  # Holding the tensors keeps their identities from being reused.
        self.numbers = {id(tensor): number for number, tensor in enumerate(inputs)}
        self.foreign = set(self.numbers.values())  # The numbers of the tensors that no call made.
        return [part.key, *[(x.shape, x.dtype, x.device) for x in inputs]]  # Their strides follow from these.

    def describe(self, function: Any, args: Iterable[Any], kwargs: dict[str, Any] | None = None) -> list | None:
        """None for a call that cannot be guarded."""
        words = [function, is_grad_enabled(), is_forward_grad_enabled()]
        try:
            self._spell(args, words, function in _COPY_ARRAYS)
            if kwargs:
                words.append(tuple(kwargs))
                self._spell(kwargs.values(), words)
        except _Unguardable:
            return None
        return words

    def _spell(self, values: Iterable[Any], words: list[Any], arrays: bool = False) -> None:
        for value in values:
            kind = type(value)
            if kind in _TENSORS:
                number = self.numbers.get(id(value))
                words += (self._describe_foreign(value) if number is None else number, value.dtype)
            elif kind in _ATOMS:
                words += (kind, value)
            elif kind is slice:
                bounds = value.start, value.stop, value.step
                if type(bounds[0]) in _PLAIN_BOUNDS and type(bounds[1]) in _PLAIN_BOUNDS and bounds[2] is None:
                    words += (kind, bounds)
                else:
                    words.append(kind)
                    self._spell(bounds, words)
            elif kind is tuple or kind is list or kind is torch.Size:
                words += (kind, len(value))
                self._spell(value, words)
            elif kind is float or isinstance(value, np.floating):
                words += (kind, float(value).hex())
            elif kind is complex:
                words += (kind, value.real.hex(), value.imag.hex())
            elif isinstance(value, np.integer):
                words += (kind, operator.index(value))
            elif arrays and kind is np.ndarray and value.dtype.kind in "biuf":
                words += (kind, value.dtype.str, value.shape, value.tobytes())
            else:
                raise _Unguardable

    def _describe_foreign(self, tensor: Tensor) -> tuple:
        """All that can matter about a tensor that no call made, apart from floating values."""
        plain = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_neg() or tensor.is_inference())
        if not plain or _torch.is_func_wrapper(tensor):
            raise _Unguardable
        self.foreign.add(len(self.tensors))
        self.number((tensor,))
        if tensor.is_floating_point():
            return meta_of(tensor), tensor.device
        if tensor.is_complex():
            return meta_of(tensor), tensor.device, tensor.is_conj()
        with no_dispatch_modes():
            return meta_of(tensor), tensor.device, bytes_of(tensor)

    def number(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if id(tensor) not in self.numbers:
                self.numbers[id(tensor)] = len(self.tensors)
                self.tensors.append(tensor)


class GuardBuilder(_CallDescriber):
    """Makes the guards of a run that is being recorded. `dispatched` counts the operations that the recorder saw."""

    def __init__(self, part: Part, dispatched: Callable[[], int]) -> None:
        self._part, self._dispatched = part, dispatched
        self._calls: list[list] | None = None  # None unless the run can be guarded.

    def run(self, *inputs: Tensor) -> Sequence[Tensor]:
        self._calls, self._accounted = [self.start(self._part, inputs)], self._dispatched()
        with self:
            outputs = self._part.function(*inputs)
        self._add("outputs", outputs if isinstance(outputs, (tuple, list)) else ())
        return outputs

    def _add(self, function: Any, args: Iterable[Any], kwargs: dict[str, Any] | None = None) -> None:
        # TorchScript and C++ extensions dispatch operations without a call that shows here.
        accounted = self._dispatched() == self._accounted
        if self._calls is not None and accounted and (call := self.describe(function, args, kwargs)):
            self._calls.append(call)
        else:
            self._calls = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling() or self._calls is None or func in QUERIES:
            return func(*args, **(kwargs or {}))
        self._add(func, args, kwargs)
        calls, self._calls = self._calls, None  # A call that raises leaves the run without guards.
        result = func(*args, **(kwargs or {}))
        self._accounted = self._dispatched()
        made = tensors_in((result,))
        self.number(made)
        # A call that gives no tensor takes something out of torch, and one that is not torch's may run the user's code.
        if (made or func is Tensor.__setitem__) and _belongs_to_torch(func):
            self._calls = calls
        return result

    def finish(self, key: Key, captured: Sequence[Tensor]) -> Guards | None:
        """The guards, if they account for the whole recording."""
        numbers = tuple(self.numbers.get(id(tensor), -1) for tensor in captured)
        if self._calls is None or not self.foreign.issuperset(numbers):
            return None
        return Guards(tuple(self._calls), key, numbers)


def _belongs_to_torch(function: Any) -> bool:
    """An operator may be one that the user has registered in Python, whatever its module says."""
    if isinstance(function, _torch.OPERATOR_TYPES):
        return False
    return (getattr(function, "__module__", None) or "torch").partition(".")[0] == "torch"


class _GuardChecker(_CallDescriber):
    """Compares each call of a run with its guard. `passing` stays true while they are equal."""

    def __init__(
        self, guards: Guards, part: Part, inputs: Sequence[Tensor], fallback: Callable[[], TorchFunctionMode]
    ) -> None:
        self._expected, self._fallback = iter(guards.calls), fallback
        self.passing = self.start(part, inputs) == next(self._expected)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling() or func in QUERIES:
            return func(*args, **kwargs) if kwargs else func(*args)
        passing, self.passing = self.passing, False  # A call that raises fails its guard.
        if not passing or self.describe(func, args, kwargs) != next(self._expected, ()):
            return self._fallback().__torch_function__(func, types, args, kwargs)
        with no_dispatch_modes():
            result = func(*args, **kwargs) if kwargs else func(*args)
        self.passing = True
        if type(result) is not Tensor:
            self.number(tensors_in((result,)))
        elif self.numbers.setdefault(id(result), len(self.tensors)) == len(self.tensors):
            self.tensors.append(result)
        return result

    def accepts(self, outputs: Any) -> bool:
        whole = self.passing and isinstance(outputs, (tuple, list))
        return whole and self.describe("outputs", outputs) == next(self._expected, ())


class _DispatchGuard(_torch.DispatchMode):
    """Fails on any operation that is dispatched outside a guarded call."""

    def __init__(self, checker: _GuardChecker) -> None:
        self._checker = checker

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._checker.passing = False
        return func(*args, **(kwargs or {}))


def run_guarded(
    guards: Guards, part: Part, inputs: Sequence[Tensor], fallback: Callable[[], TorchFunctionMode]
) -> tuple[Sequence[Tensor], tuple[Tensor, ...]] | None:
    """The outputs of `part.function(*inputs)` and what it captured, or None if a guard fails.

    The mode that `fallback()` gives handles the calls from the first failure on.
    """
    checker = _GuardChecker(guards, part, inputs, fallback)
    if not checker.passing:
        return None
    with checker, _DispatchGuard(checker):
        outputs = part.function(*inputs)
    if not checker.accepts(outputs):
        return None
    return outputs, tuple([checker.tensors[number] for number in guards.captured])
