"""csrc/cholesky. Tensors are contiguous, on the CPU and batch first; results are written into the last ones."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

def isa() -> str: ...

class Structure:
    def __init__(self, block_sizes: np.ndarray, groups: Sequence[np.ndarray]) -> None: ...
    def matvec(self, blocks: list[Tensor], x: Tensor, out: list[Tensor], batch: int, threads: int) -> None: ...
    def outer(self, us: list[list[Tensor]], vs: list[Tensor], out: list[Tensor], batch: int, threads: int) -> None: ...
    def rmatvec(
        self,
        blocks: list[Tensor],
        residuals: list[Tensor],
        gradient: Tensor | None,
        diagonal: Tensor | None,
        batch: int,
        threads: int,
    ) -> None: ...

class Schur:
    """Products with the landmarks' Schur complement: see csrc/cholesky/schur.h. `values` is (B, storage) float64."""

    size: int
    storage: int
    unknowns: np.ndarray  # int32 (size,): the unknown behind each reduced one.
    def __init__(self, graph: Graph, landmarks: np.ndarray) -> None: ...
    def prepare(
        self,
        blocks: list[Tensor],
        hessian: bool,
        damping: Tensor,
        fixed: Tensor,
        tolerance: float,
        values: Tensor,
        singular: Tensor,
        batch: int,
        threads: int,
    ) -> None: ...
    def multiply(self, values: Tensor, x: Tensor, y: Tensor, batch: int, threads: int) -> None: ...
    def precondition(self, values: Tensor, x: Tensor, y: Tensor, batch: int) -> None: ...
    def reduce(self, values: Tensor, rhs: Tensor, reduced: Tensor, half: Tensor, batch: int, threads: int) -> None: ...
    def expand(self, values: Tensor, reduced: Tensor, half: Tensor, batch: int, threads: int) -> None: ...

class Graph:
    """Fused block i (see csrc/cholesky/structure.h) shares a cost with neighbours[starts[i] : starts[i + 1]]."""

    starts: np.ndarray
    neighbours: np.ndarray
    def __init__(self, structure: Structure) -> None: ...
    def critical_path(self, order: np.ndarray) -> int:
        """The height of the elimination tree, in columns."""

    def fill(self, order: np.ndarray) -> tuple[float, float]:
        """The non-zeros of the factor and the flops to compute it, when blocks are eliminated in this order."""

class Qr:
    """Dense QR of a Jacobian. `factor` and `solve` are as those of `Symbolic`."""

    storage: int
    def __init__(self, structure: Structure) -> None: ...
    def factor(self, *arguments: Any, **named: Any) -> None: ...
    def solve(self, *arguments: Any, **named: Any) -> None: ...

class Symbolic:
    """Read-only arrays; each row of a table is one record of csrc/cholesky/layout.h, which explains the fields."""

    storage: int  # Values in one batch element's factor.
    permutation: np.ndarray  # int32 (N,): the unknown in each column of the factor.
    supernodes: np.ndarray  # int64 (S, 10)
    rows: np.ndarray  # int32
    updates: np.ndarray  # int32 (U, 5)
    runs: np.ndarray  # int32 (R, 3)
    tiles: np.ndarray  # int32 (T, 7)
    terms: np.ndarray  # int32 (E, 4)
    level_starts: np.ndarray  # int64: level i is the supernodes levels[level_starts[i] : level_starts[i + 1]].
    levels: np.ndarray  # int32 (S,)
    address: object  # By which a recording is bound to it.
    def __init__(self, structure: Structure, graph: Graph, order: np.ndarray) -> None: ...
    def factor(
        self,
        blocks: list[Tensor],
        hessians: list[Tensor],
        damping: Tensor | None,
        fixed: Tensor | None,
        tolerance: float,
        values: Tensor,
        singular: Tensor,
        ok: Tensor,
        batch: int,
        threads: int,
    ) -> None: ...
    def solve(self, values: Tensor, rhs: Tensor, x: Tensor, batch: int, threads: int) -> None: ...
    def invert(
        self, values: Tensor, blocks: np.ndarray, scratch: Tensor, out: Tensor, batch: int, threads: int
    ) -> None: ...

class RecordedQr:
    """The kernels of `Qr`, on placeholders. The caller sets `storage`."""

    storage: int
    def factor(self, *arguments: Any, **named: Any) -> None: ...
    def solve(self, *arguments: Any, **named: Any) -> None: ...

class RecordedCholesky(RecordedQr):
    """Likewise those of `Structure` and `Symbolic`."""

    def matvec(self, *arguments: Any, **named: Any) -> None: ...
    def rmatvec(self, *arguments: Any, **named: Any) -> None: ...
