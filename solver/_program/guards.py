"""Recognises a function that has been recorded before, at a fraction of the cost of recording it.

Taping aten operations needs a dispatch mode, under which each costs ten times as much. The calls of torch's Python
functions are cheap to watch, and the same calls on tensors of the same layouts dispatch the same operations. So a
recording notes its calls as a path, and a later run that follows that path to its end has the recording's key.

A run that strays is left to finish, since an exception could leave the function's own state half changed.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from solver._program.dispatch import DispatchMode, tensors_in
from solver._program.tape import Key, bytes_of, layout_of

_ORDINARY = (Tensor, torch.nn.Parameter)
_ATOMS = {int, bool, str, bytes, type(None), type(...), torch.dtype, torch.device, torch.layout, torch.memory_format}
# Whatever these tell a function shows in its later calls.
_QUERIES = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "layout", "is_cpu", "is_cuda")),
    *(getattr(Tensor, name) for name in ("dim", "size", "numel", "__len__", "is_floating_point")),
    torch.device,
    torch._C._set_grad_enabled,
}
# Others may go on sharing an array's memory.
_COPY_ARRAYS = {torch.tensor, Tensor.new_tensor, Tensor.__getitem__}


def _is_numeric(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype.kind in "biuf"


class Path(NamedTuple):
    """The calls of one recording, its key, and the numbers of its captured tensors."""

    calls: tuple[tuple, ...]
    key: Key
    captured: tuple[int, ...]


class _Indescribable(Exception):
    pass


class _Calls(TorchFunctionMode):
    """Describes each call by a flat tuple, in which tensors are numbered in order of appearance."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[Tensor] = []  # Holding them keeps their identities from being reused.
        self.numbers: dict[int, int] = {}
        self.foreign: set[int] = set()  # The numbers of those that no call made.

    def describe(self, function: Any, args: Iterable[Any], kwargs: dict[str, Any] | None = None) -> tuple | None:
        """None where an argument could change unnoticed."""
        words = [function, torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()]
        if function in _COPY_ARRAYS:
            args = [(a.dtype.str, a.shape, a.tobytes()) if _is_numeric(a) else a for a in args]
        try:
            self._spell(args, words)
            if kwargs:
                words.append(tuple(kwargs))
                self._spell(kwargs.values(), words)
        except _Indescribable:
            return None
        return tuple(words)

    def _spell(self, values: Iterable[Any], words: list[Any]) -> None:
        for value in values:
            kind = type(value)
            if kind in _ORDINARY:
                number = self.numbers.get(id(value))
                words += (Tensor, self._meet(value) if number is None else number, value.dtype)
            elif kind in _ATOMS:
                words += (kind, value)
            elif kind is slice:
                words.append(kind)
                self._spell((value.start, value.stop, value.step), words)
            elif kind is tuple or kind is list or kind is torch.Size:
                words += (kind, len(value))
                self._spell(value, words)
            elif kind is float or isinstance(value, np.floating):
                words += (kind, float(value).hex())
            elif isinstance(value, np.integer):
                words += (kind, operator.index(value))
            else:
                raise _Indescribable

    def _meet(self, tensor: Tensor) -> tuple:
        """All that can matter about a tensor that no call made, apart from floating values."""
        plain = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_neg() or tensor.is_inference())
        if not plain or torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            raise _Indescribable
        self.foreign.add(len(self.tensors))
        self.number((tensor,))
        if tensor.is_floating_point():
            return layout_of(tensor), tensor.device
        with torch._C._DisableTorchDispatch():
            return layout_of(tensor), tensor.device, bytes_of(tensor)

    def number(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if id(tensor) not in self.numbers:
                self.numbers[id(tensor)] = len(self.tensors)
                self.tensors.append(tensor)


class Pathfinder(_Calls):
    """Notes the calls of a run that is being recorded. `operations` counts what the recorder has seen."""

    def __init__(self, inputs: Sequence[Tensor], operations: Callable[[], int]) -> None:
        super().__init__()
        self._operations, self._accounted = operations, operations()
        self._calls: list[tuple] | None = []
        self._note("inputs", inputs)

    def _note(self, function: Any, args: Iterable[Any], kwargs: dict[str, Any] | None = None) -> None:
        # TorchScript and C++ extensions dispatch operations without a call that shows here.
        whole = self._operations() == self._accounted
        if self._calls is not None and whole and (call := self.describe(function, args, kwargs)):
            self._calls.append(call)
        else:
            self._calls = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling() or self._calls is None or func in _QUERIES:
            return func(*args, **(kwargs or {}))
        self._note(func, args, kwargs)
        calls, self._calls = self._calls, None  # It stays so if the call raises.
        result = func(*args, **(kwargs or {}))
        self._accounted = self._operations()
        made = tensors_in((result,))
        self.number(made)
        # Any other call takes something out of torch, or may run the user's code out of sight.
        if (made or func is Tensor.__setitem__) and _is_torchs(func):
            self._calls = calls
        return result

    def finish(self, outputs: Sequence[Tensor], key: Key, captured: Sequence[Tensor]) -> Path | None:
        """The path, if it accounts for the whole recording."""
        self._note("outputs", outputs)
        numbers = tuple(self.numbers.get(id(tensor), -1) for tensor in captured)
        if self._calls is None or not self.foreign.issuperset(numbers):
            return None
        return Path(tuple(self._calls), key, numbers)


def _is_torchs(function: Any) -> bool:
    """An operator may be one that the user has registered in Python, whatever its module says."""
    if isinstance(function, (torch._ops.OperatorBase, torch._ops.OpOverloadPacket)):
        return False
    return (getattr(function, "__module__", None) or "torch").partition(".")[0] == "torch"


class _Follower(_Calls):
    def __init__(self, path: Path, astray: Callable[[], TorchFunctionMode]) -> None:
        super().__init__()
        self._calls, self._astray = iter(path.calls), astray
        self.on_path = True

    def step(self, function: Any, args: Iterable[Any], kwargs: dict[str, Any] | None = None) -> bool:
        self.on_path = self.on_path and self.describe(function, args, kwargs) == next(self._calls, ())
        return self.on_path

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling() or func in _QUERIES:
            return func(*args, **kwargs) if kwargs else func(*args)
        if not self.step(func, args, kwargs):
            return self._astray().__torch_function__(func, types, args, kwargs)
        self.on_path = False  # It stays so if the call raises.
        with torch._C._DisableTorchDispatch():
            result = func(*args, **kwargs) if kwargs else func(*args)
        self.on_path = True
        self.number((result,) if type(result) is Tensor else tensors_in((result,)))
        return result


class _Tripwire(DispatchMode):
    """Only operations that the follower did not expect get here."""

    def __init__(self, follower: _Follower) -> None:
        super().__init__()
        self._follower = follower

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._follower.on_path = False
        return func(*args, **(kwargs or {}))


def follow(
    path: Path,
    function: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor],
    astray: Callable[[], TorchFunctionMode],
) -> tuple[Sequence[Tensor], tuple[Tensor, ...]] | None:
    """The outputs of `function(*inputs)` and what it captured, if it keeps to the path. Off it, `astray()` serves."""
    follower = _Follower(path, astray)
    if not follower.step("inputs", inputs):
        return None
    with follower, _Tripwire(follower):
        outputs = function(*inputs)
    if not (isinstance(outputs, (tuple, list)) and follower.step("outputs", outputs)):
        return None
    return outputs, tuple([follower.tensors[number] for number in path.captured])
