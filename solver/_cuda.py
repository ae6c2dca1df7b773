"""Loads the CUDA extension on first use, and says where its work goes."""

from __future__ import annotations

import functools
import importlib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch

from solver._messages import caller

if TYPE_CHECKING:
    from solver._cuda_native import Queue

_CPU = torch.device("cpu")


@functools.cache
def extension() -> Any:
    """The module that solver/_cuda_native.pyi describes. Raises ImportError if it was not built."""
    return importlib.import_module("solver._cuda_native")


def serves(device: torch.device) -> bool:
    """Whether the kernels run on this device. If it is a GPU and they do not, a warning says why, once."""
    if device == _CPU:  # Several times quicker than asking for its type.
        return False
    return device.type == "cuda" and _works(torch.cuda.current_device() if device.index is None else device.index)


def on_host(tensor: torch.Tensor) -> bool:
    """Whether its values can be read without waiting for a queue. The kernels' host build queues CPU tensors."""
    return tensor.is_cpu and not serves(_CPU)


@contextmanager
def queue(device: torch.device) -> Iterator[Queue]:
    """Torch's current stream on the device, which is made the current one meanwhile."""
    with torch.cuda.device(device):
        yield extension().Queue(torch.cuda.current_stream(device))


def pinned(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A CPU tensor in memory from which a copy to the device is only queued. From pageable memory it may wait."""
    return tensor.pin_memory() if device.type == "cuda" else tensor


def mark(device: torch.device) -> torch.cuda.Event:
    """An event that notes when the device has done the work that is queued now."""
    event = torch.cuda.Event(enable_timing=True)
    event.record(torch.cuda.current_stream(device))
    return event


def obstacle(index: int) -> str:
    """Why the kernels cannot run on this GPU, or ""."""
    try:
        extension()
        with queue(torch.device("cuda", index)) as work:
            return work.obstacle()
    except ImportError as error:
        return f"the CUDA extension is not built ({error})"
    except RuntimeError as error:
        return str(error)


@functools.cache
def _works(index: int) -> bool:
    if reason := obstacle(index):
        warnings.warn(
            f"solver has no kernels for cuda:{index}: {reason}. Residuals will run through torch, and large linear "
            "systems through the CPU, which is much slower. For the fast path, put an nvcc that suits the driver "
            "and the GPU on the PATH, and reinstall with `SOLVER_BUILD=all pip install .`",
            RuntimeWarning,
            stacklevel=caller(),
        )
    return not reason
