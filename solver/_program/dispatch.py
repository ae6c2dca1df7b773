"""Watching the operations that a function dispatches."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

LIFT = torch.ops.aten.lift_fresh.default  # How a tensor made by `torch.tensor` or `from_numpy` first shows.


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """The tensors among some values, and in lists and tuples among them."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
    return found


class DispatchMode(TorchDispatchMode):
    """A dispatch mode that does not import torch._dynamo, and that several threads can be in at once.

    torch's own modes save and restore process-wide flags, which overlapping threads leave set for ever. Here one
    idle mode, off every stack, keeps those flags raised from the first entry to the last exit.
    """

    supports_higher_order_operators = True
    _lock = threading.Lock()
    _entered = 0
    _idle = TorchDispatchMode()

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # A function that uses torch.compile or torch.cond would otherwise have the handler compiled too.
        frames: Any = torch._C._dynamo.eval_frame
        if hasattr(frames, "set_code_exec_strategy"):
            never = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
            frames.set_code_exec_strategy(cls.__torch_dispatch__.__code__, never)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first operation imports torch._dynamo, which takes longer than a solve.

    def __enter__(self) -> Any:
        with DispatchMode._lock:
            if DispatchMode._entered == 0:
                DispatchMode._idle.__enter__()
                _pop_mode()
            DispatchMode._entered += 1
        _push_mode(self)
        return self

    def __exit__(self, *exception: Any) -> None:
        _pop_mode()
        with DispatchMode._lock:
            DispatchMode._entered -= 1
            if DispatchMode._entered == 0:
                _push_mode(DispatchMode._idle)
                DispatchMode._idle.__exit__(None, None, None)


def captured_by(function: Callable[[], object]) -> tuple[Tensor, ...]:
    """Runs `function()`, and gives the tensors that require a gradient which it read or returned but did not make."""
    finder = _CaptureFinder()
    with finder:
        result = function()
    finder.read([result])
    return tuple(finder.captured)


class _CaptureFinder(DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.captured: list[Tensor] = []
        self._seen: dict[int, weakref.ref[Tensor]] = {}  # Weak, since intermediate results can be large.

    def read(self, values: Iterable[Any]) -> None:
        for tensor in tensors_in(values):
            if tensor.requires_grad and not ((seen := self._seen.get(id(tensor))) and seen() is tensor):
                self._seen[id(tensor)] = weakref.ref(tensor)
                self.captured.append(tensor)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not LIFT:
            self.read((*args, *kwargs.values()) if kwargs else args)
        result = func(*args, **(kwargs or {}))
        for tensor in tensors_in((result,)):
            self._seen[id(tensor)] = weakref.ref(tensor)
        return result
