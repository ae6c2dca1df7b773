"""The autograd context in which the engine runs, whatever the caller's."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from solver._program import map_tensors
from solver._torch import version_of


@contextmanager
def solving(device: torch.device) -> Iterator[None]:
    """Leaves autocast and inference mode, under which Jacobians lose precision or are silently zero."""
    with ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
        if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        yield


def ordinary(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` in a form that autograd may save, which one made in inference mode is not."""
    return tensor.clone() if tensor.is_inference() else tensor


def saving_copies() -> AbstractContextManager[None]:
    """Within this, autograd saves copies, so a function may write to a tensor after reading from it."""
    return torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda copy: copy)


def apart_from_hooks() -> AbstractContextManager[None]:
    """Hides what autograd saves from a caller's hooks. A checkpoint counts those tensors, and any hook turns off
    torch's check for overwritten ones."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("there are hooks"):
            return nullcontext()  # Hooks of our own would make torch.func refuse.
    except RuntimeError:
        return saving_copies()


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
