"""Moves what each batch element has one of between the host and the device."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor


def to_host(*columns: Tensor) -> np.ndarray:
    """(len(columns), B) in float64, from tensors with B entries each. It waits for the device once."""
    stacked = columns[0].reshape(1, -1) if len(columns) == 1 else torch.stack(columns).flatten(1)
    return stacked.detach().cpu().numpy().astype(np.float64)


def to_device(array: np.ndarray, like: Tensor) -> Tensor:
    return torch.from_numpy(array).to(like.device, non_blocking=True)
