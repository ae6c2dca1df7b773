"""The autograd context in which the engine runs, whatever the caller's."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only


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


class OrdinaryTensors(TorchFunctionMode):
    """Applies `ordinary` to whatever a user's function captures."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(torch.Tensor, ordinary, (args, kwargs or {}))
        return func(*args, **kwargs)
