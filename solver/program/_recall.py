"""Recognises a function that has been recorded before, at a fraction of the cost of recording it.

Taping aten operations needs a dispatch mode, under which each costs ten times as much. The calls of torch's Python
functions are cheap to watch, and the same calls on tensors of the same layouts dispatch the same operations. So each
recording leaves its calls as a path in a tree, and a later run that follows a path to its end has that recording's key.

A run is abandoned before its first step off the tree, so nothing with a side effect in torch is done twice.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from solver.program._dispatch import DispatchMode, tensors_in
from solver.program._tape import Key, bytes_of, layout_of

_MOST_PATHS = 256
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


class Known(NamedTuple):
    """The end of a path."""

    key: Key
    captured: tuple[int, ...]  # The captured tensors' numbers.


class _Astray(BaseException):
    """The run has left the tree. A function's own `except Exception` must not catch it."""


class _Tree:
    def __init__(self) -> None:
        self.root: dict[Any, Any] = {}
        self.paths = 0

    def add(self, path: list[tuple], known: Known) -> None:
        if self.paths >= _MOST_PATHS:
            self.root, self.paths = {}, 0
        node = self.root
        for call in path[:-1]:
            node = node.setdefault(call, {})
        self.paths += path[-1] not in node
        node[path[-1]] = known


_tree = _Tree()


class _Calls(TorchFunctionMode):
    """Describes each call by a flat tuple, in which tensors are numbered in order of appearance."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[Tensor] = []  # Holding them keeps their identities from being reused.
        self.numbers: dict[int, int] = {}
        self.foreign: set[int] = set()  # The numbers of those that no call made.

    def describe(self, function: Any, args: Iterable[Any], kwargs: dict[str, Any] | None = None) -> tuple:
        words = [function, torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()]
        if function in _COPY_ARRAYS:
            args = [(a.dtype.str, a.shape, a.tobytes()) if _is_numeric(a) else a for a in args]
        self._spell(args, words)
        if kwargs:
            words.append(tuple(kwargs))
            self._spell(kwargs.values(), words)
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
                raise _Astray

    def _meet(self, tensor: Tensor) -> tuple:
        """All that can matter about a tensor that no call made, apart from floating values."""
        plain = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_neg() or tensor.is_inference())
        if not plain or torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            raise _Astray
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
        self._path: list[tuple] | None = []
        self._note("inputs", inputs)

    def _note(self, function: Any, args: Iterable[Any], kwargs: dict[str, Any] | None = None) -> None:
        # TorchScript and C++ extensions dispatch operations without a call that shows here.
        if self._operations() != self._accounted:
            self._path = None
        if self._path is not None:
            try:
                self._path.append(self.describe(function, args, kwargs))
            except _Astray:
                self._path = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling() or self._path is None or func in _QUERIES:
            return func(*args, **(kwargs or {}))
        self._note(func, args, kwargs)
        path, self._path = self._path, None  # It stays so if the call raises.
        result = func(*args, **(kwargs or {}))
        self._accounted = self._operations()
        made = tensors_in((result,))
        self.number(made)
        # Any other call takes something out of torch, or may run the user's code out of sight.
        if (made or func is Tensor.__setitem__) and _is_torchs(func):
            self._path = path
        return result

    def finish(self, outputs: Sequence[Tensor], key: Key, captured: Sequence[Tensor]) -> None:
        """Adds the path to the tree, if it accounts for the whole recording."""
        self._note("outputs", outputs)
        numbers = tuple(self.numbers.get(id(tensor), -1) for tensor in captured)
        if self._path is not None and self.foreign.issuperset(numbers):
            _tree.add(self._path, Known(key, numbers))


def _is_torchs(function: Any) -> bool:
    return (getattr(function, "__module__", None) or "torch").partition(".")[0] == "torch"


class _Follower(_Calls):
    def __init__(self) -> None:
        super().__init__()
        self.node: Any = _tree.root

    def step(self, function: Any, args: Iterable[Any], kwargs: dict[str, Any] | None = None) -> None:
        node, self.node = self.node, None  # It stays so even if the function swallows the exception.
        if node is None or (node := node.get(self.describe(function, args, kwargs))) is None:
            raise _Astray
        self.node = node

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling() or func in _QUERIES:
            return func(*args, **kwargs) if kwargs else func(*args)
        self.step(func, args, kwargs)
        node, self.node = self.node, None
        with torch._C._DisableTorchDispatch():
            result = func(*args, **kwargs) if kwargs else func(*args)
        self.node = node
        self.number((result,) if type(result) is Tensor else tensors_in((result,)))
        return result


class _Tripwire(DispatchMode):
    """Only operations that the follower did not see get here."""

    def __init__(self, follower: _Follower) -> None:
        super().__init__()
        self._follower = follower

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._follower.node = None
        raise _Astray


def recall(
    function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]
) -> tuple[Sequence[Tensor], tuple[Tensor, ...], Key] | None:
    """Runs `function(*inputs)`, and gives its outputs, what it captured and its key, if it follows a known path."""
    follower = _Follower()
    try:
        follower.step("inputs", inputs)
        with follower, _Tripwire(follower):
            outputs = function(*inputs)
        if not isinstance(outputs, (tuple, list)):
            return None
        follower.step("outputs", outputs)
    except (_Astray, Exception):  # A true error will happen again in the recording.
        return None
    known: Known = follower.node
    return outputs, tuple([follower.tensors[number] for number in known.captured]), known.key
