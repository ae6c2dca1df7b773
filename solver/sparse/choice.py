"""Picks a factoriser from the structure and the device."""

import torch

from . import backend, memory, symbolic
from .dense import DENSE_COPIES, dense_cholesky
from .factor import Factoriser
from .pattern import Pattern
from .supernodal import block_cholesky

_WIDE = 64  # Torch squares Jacobian blocks this wide faster than the native assembly, which is made for small ones.
_DENSE_WITHOUT_KERNELS = 1500  # Unknowns.


def choose(pattern: Pattern, batch: int, dtype: torch.dtype, device: torch.device | str) -> Factoriser:
    """The factoriser that should be fastest, among those that fit in memory."""
    device, size = torch.device(device), pattern.size
    dense_fits = DENSE_COPIES * batch * size**2 * dtype.itemsize <= memory.capacity(device) / 2
    widest = max(pattern.widths, default=0)
    if size <= symbolic.SMALL or (dense_fits and widest >= max(_WIDE, size / 2)):
        return dense_cholesky
    if not backend.serves(device) and dense_fits and size <= _DENSE_WITHOUT_KERNELS:
        return dense_cholesky
    return block_cholesky
