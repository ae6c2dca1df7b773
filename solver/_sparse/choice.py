"""Picks a factoriser from the structure and the device."""

import torch

from solver._missing import warn_not_built

from . import backend, memory, symbolic
from .factor import Factoriser
from .pattern import Pattern
from .solvers.dense import DENSE_COPIES, dense_cholesky
from .solvers.iterative import conjugate_gradient
from .solvers.libraries import scipy_lu
from .solvers.steady import steady
from .solvers.supernodal import block_cholesky

_WIDE = 512  # Torch squares Jacobian blocks this wide faster than the native assembly, which is made for small ones.
_DENSE_WITHOUT_KERNELS = 1500  # Unknowns.
_FACTOR_SHARE = 0.4  # Of memory. The factor's padding, the Jacobians and a backward pass need the rest.


def choose(pattern: Pattern, batch: int, dtype: torch.dtype, device: torch.device | str) -> Factoriser:
    """The factoriser that should be fastest, among those that fit in memory."""
    device, size = torch.device(device), pattern.size
    dense_fits = DENSE_COPIES * batch * size**2 * dtype.itemsize <= memory.capacity(device) / 2
    widest = max(pattern.widths, default=0)
    if size <= symbolic.SMALL or (dense_fits and widest >= max(_WIDE, size / 2)):
        return steady(dense_cholesky)
    if not backend.serves(device) and dense_fits and size <= _DENSE_WITHOUT_KERNELS:
        return steady(dense_cholesky)
    if not symbolic.BUILT:
        warn_not_built()
        return scipy_lu
    home = device if backend.serves(device) else torch.device("cpu")
    if batch * symbolic.ordering(pattern).nonzeros * dtype.itemsize > _FACTOR_SHARE * memory.capacity(home):
        return conjugate_gradient
    return steady(block_cholesky)
