"""How much memory a device has, so that a system too large for it is refused before the process is killed."""

import functools
import os
from contextlib import suppress
from pathlib import Path

import torch

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@functools.cache
def capacity(device: torch.device) -> float:
    """Bytes in all, not bytes free: what is chosen or refused must not depend on what else is running."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limits = [float("inf")]
    with suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in _CONTAINER_LIMITS:
        with suppress(ValueError, OSError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def require(size: float, device: torch.device, purpose: str, remedy: str) -> None:
    if size > capacity(device):
        raise RuntimeError(
            f"not enough memory: {purpose} needs {size / 1e9:,.1f} GB, and the {device} device has "
            f"{capacity(device) / 1e9:,.1f} GB; {remedy}"
        )
