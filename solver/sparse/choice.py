import torch

from .dense import dense_cholesky
from .factor import Factoriser
from .pattern import Pattern

block_cholesky = dense_cholesky  # Until the native kernels land.


def choose(pattern: Pattern, batch: int, dtype: torch.dtype, device: torch.device | str) -> Factoriser:
    return dense_cholesky
