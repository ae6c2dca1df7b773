"""The one place that decides which native kernels serve a device."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from .pattern import Pattern


class Products(Protocol):
    """Products with a block Jacobian. Tensors are contiguous, and results are written into the last arguments."""

    def matvec(self, blocks: Sequence[Tensor], x: Tensor, out: Sequence[Tensor]) -> None: ...

    def rmatvec(
        self, blocks: Sequence[Tensor], rs: Sequence[Tensor] | None, gradient: Tensor | None, diagonal: Tensor | None
    ) -> None: ...


def products(pattern: Pattern, device: torch.device) -> Products | None:
    return None
