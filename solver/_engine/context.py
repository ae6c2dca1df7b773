"""The autograd context in which the engine runs, whatever the caller's."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import TracebackType
from typing import Any, TypeVar, cast

import torch
from torch.overrides import TorchFunctionMode

from solver._program import leaves, map_tensors
from solver._torch import restore_thread_state, thread_state, version_of

from . import matmul_precision

F = TypeVar("F", bound=Callable[..., Any])
_INFERENCE_CODE = (torch.inference_mode.__enter__.__code__, torch.inference_mode.__exit__.__code__)


class solving:
    """Leaves autocast, TF32 and inference mode, under which Jacobians lose precision or are silently zero.

    It also restores torch's modes after an exception, since Ctrl-C can strike as any context within is entered or left.
    A generator would not do: one that is interrupted runs its `finally` only when it is collected.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.state = device, thread_state()
        self.contexts: list[Any] = []

    def __enter__(self) -> None:
        if torch.is_inference_mode_enabled():
            self._enter(torch.inference_mode(False))
            torch.set_grad_enabled(False)
        if torch.amp.is_autocast_available(kind := self.device.type) and torch.is_autocast_enabled(kind):
            self._enter(torch.autocast(kind, enabled=False))
        self._enter(matmul_precision.PRODUCTS)
        if kind != "cpu":
            self._enter(matmul_precision.CONVOLUTIONS)

    def _enter(self, context: Any) -> None:
        context.__enter__()
        self.contexts.append(context)

    def __exit__(self, kind: Any, error: Any, trace: TracebackType | None) -> None:
        # An inference mode that was not left restores its grad mode when it is freed, which must not wait for `trace`.
        while trace is not None:
            if trace.tb_frame.f_code in _INFERENCE_CODE:
                trace.tb_frame.clear()
            trace = trace.tb_next
        try:
            self._leave()
        finally:
            self._leave()  # Ctrl-C may strike here too.
        if kind is not None and kind is not GeneratorExit:
            restore_thread_state(*self.state)

    def _leave(self) -> None:
        while self.contexts:
            self.contexts[-1].__exit__(None, None, None)
            self.contexts.pop()


def ordinary(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` in a form that autograd may save, which one made in inference mode is not."""
    return tensor.clone() if tensor.is_inference() else tensor


def saving_copies() -> AbstractContextManager[None]:
    """Within this, autograd saves copies, so a function may write to a tensor after reading from it."""
    return torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda copy: copy)


def _has_hooks() -> bool:
    """Whether a caller has hooks on saved tensors. Otherwise we set none, since they would make torch.func refuse."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("there are hooks"):
            return False
    except RuntimeError:
        return True


def apart_from_hooks() -> AbstractContextManager[None]:
    """Hides what autograd saves from a caller's hooks. A checkpoint counts those tensors, and any hook turns off
    torch's check for overwritten ones."""
    return saving_copies() if _has_hooks() else nullcontext()


class _Save(torch.autograd.Function):
    """A node that saves a tensor through the present hooks, and is never run."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(tensor)
        return anchor.new_empty(0)


def deferring_hooks(function: F) -> F:
    """For a function that runs backward passes of its own. What it saves reaches a caller's hooks only once it has
    returned, or a checkpoint would repeat the caller's whole function for each of those passes."""

    def unpack(box: list[Any]) -> torch.Tensor:
        return box[0] if box[0].grad_fn is None else box[0].grad_fn.saved_tensors[0]

    @functools.wraps(function)
    def run(*arguments: Any) -> Any:
        if not _has_hooks():
            return function(*arguments)
        boxes: list[list[Any]] = []  # Each holds a detached tensor, and later the result of saving that.
        graph = torch.is_grad_enabled()

        def pack(tensor: torch.Tensor) -> list[Any]:
            box = [tensor.detach()]
            if graph:
                boxes.append(box)
            return box

        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            results = function(*arguments)
        if any(x.requires_grad for x in leaves((results,))):
            for box in boxes:
                box[0] = _Save.apply(torch.empty(0, requires_grad=True), box[0])
        boxes.clear()  # The graph may keep `pack`.
        return results

    return cast(F, run)


def overwrites_saved(function: Callable[[], object]) -> bool:
    """Whether `function` needs `saving_copies`: it may write to a tensor that autograd has saved."""
    saved: list[tuple[torch.Tensor, object]] = []

    def pack(tensor: torch.Tensor) -> torch.Tensor:
        saved.append((tensor.detach(), version_of(tensor)))
        return saved[-1][0]

    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda alias: alias):
            function()
    except RuntimeError:  # torch.func refuses such hooks. Any other error will come again.
        return False
    return any(version_of(alias) != version for alias, version in saved)


class SafeCaptures(TorchFunctionMode):
    """Makes whatever a user's function captures fit to differentiate through: `ordinary`, and, given `rows`, with
    each NaN in a tensor of that batch size replaced from the row that stands in for its own."""

    def __init__(self, rows: torch.Tensor | None) -> None:
        super().__init__()
        self.rows = rows

    def _safe(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.rows is not None and tensor.shape[:1] == self.rows.shape and tensor.isnan().any():
            return torch.where(tensor.isnan(), tensor.detach()[self.rows], tensor)
        return ordinary(tensor)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_tensors(self._safe, (args, kwargs or {}))
        return func(*args, **kwargs)
