"""Moves what each batch element has one of between the host and the device."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from solver import _cuda


def to_host(*columns: Tensor) -> Sequence[np.ndarray]:
    """(B,) float64 arrays, from tensors of one shape with B entries. It waits for the device once."""
    if _cuda.on_host(columns[0]):
        return [x.numpy(force=True).astype(np.float64).ravel() for x in columns]
    return list(torch.stack(columns).detach().flatten(1).cpu().numpy().astype(np.float64))


def to_device(array: np.ndarray, like: Tensor) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor if like.is_cpu else _cuda.pinned(tensor, like.device).to(like.device, non_blocking=True)
