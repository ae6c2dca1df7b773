"""csrc/cuda. Tensors are contiguous, on the queue's device and batch first; results are written into the last ones.

Constructors wait until their tables are on the device. Methods only queue work.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

RUNTIME: int  # 13000 for CUDA 13.0.
ARCHITECTURES: list[int]  # 900 for compute capability 9.0.

class Queue:
    def __init__(self, stream: torch.cuda.Stream) -> None: ...
    def obstacle(self) -> str:
        """Why the device cannot run the kernels, or ""."""

class Index:
    def __init__(self, queue: Queue, index: np.ndarray, rows: int) -> None: ...
    def sum_rows(self, queue: Queue, values: Tensor, out: Tensor, batch: int, width: int) -> None: ...

class Code:
    def __init__(self, queue: Queue, code: Any) -> None: ...
    def run(
        self,
        queue: Queue,
        operands: Sequence[Tensor],
        indices: Sequence[Index | None],
        outputs: Sequence[Tensor],
        batch: int,
        count: int,
    ) -> None: ...

class Products:
    def __init__(self, queue: Queue, size: int, columns: Sequence[np.ndarray]) -> None: ...
    def matvec(self, queue: Queue, blocks: list[Tensor], x: Tensor, out: list[Tensor], batch: int) -> None: ...
    def rmatvec(
        self,
        queue: Queue,
        blocks: list[Tensor],
        residuals: list[Tensor],
        gradient: Tensor | None,
        diagonal: Tensor | None,
        batch: int,
    ) -> None: ...

class Cholesky:
    storage: int
    levels: int
    def __init__(self, queue: Queue, shapes: np.ndarray, symbolic: Any, check_memory: Callable[[int], None]) -> None:
        """`check_memory` is told the tables' bytes before they are copied."""

    def factor(
        self,
        queue: Queue,
        blocks: list[Tensor],
        hessians: list[Tensor],
        damping: Tensor | None,
        fixed: Tensor | None,
        tolerance: float,
        values: Tensor,
        singular: Tensor,
        ok: Tensor,
        batch: int,
    ) -> None: ...
    def solve(self, queue: Queue, values: Tensor, rhs: Tensor, x: Tensor, batch: int, scratch_values: int) -> None: ...
