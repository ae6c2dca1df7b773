"""The one place that decides which native kernels serve a device."""

from typing import Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from solver import _cuda
from solver._program import FUSING, RECORDING

from . import cuda, symbolic
from .pattern import Pattern
from .per_element import JoinedFactoring, JoinedProducts, PatternPerElement
from .symbolic import AnyPattern
from .unrolled import Unrolled


class Products(Protocol):
    """Products with one pattern's Jacobians. Tensors are contiguous, and results are written into the last ones."""

    def matvec(self, blocks: list[Tensor], x: Tensor, out: list[Tensor], batch: int, threads: int) -> None: ...

    def rmatvec(
        self,
        blocks: list[Tensor],
        residuals: list[Tensor],
        gradient: Tensor | None,
        diagonal: Tensor | None,
        batch: int,
        threads: int,
    ) -> None: ...


@runtime_checkable
class Outer(Protocol):
    """What `Products` may have besides."""

    def outer(self, us: list[list[Tensor]], vs: list[Tensor], out: list[Tensor], batch: int, threads: int) -> None:
        """See `BlockJacobian.outer`."""


class Factoring(Protocol):
    """The numeric phase for one pattern, on `values` (B, storage), with the same conventions."""

    storage: int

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
    ) -> None:
        """Of JᵀJ + H + diag(damping), for J's `blocks` and H's. Either may lack a group's rows, or be an empty list."""

    def solve(self, values: Tensor, rhs: Tensor, x: Tensor, batch: int, threads: int) -> None:
        """x = A⁻¹ rhs; both are (B, N) or (B, N, R)."""


@runtime_checkable
class Inverting(Protocol):
    """What a `Factoring` may have besides."""

    def invert(
        self, values: Tensor, blocks: np.ndarray, scratch: Tensor, out: Tensor, batch: int, threads: int
    ) -> None:
        """The inverse's diagonal blocks, (B, len(blocks), d, d); `scratch` is like `values`."""


_HOST = torch.device("cpu")


def serves(device: torch.device) -> bool:
    """Whether `cholesky` has kernels for this device."""
    return symbolic.BUILT and (device in (_HOST, RECORDING, FUSING) or _cuda.serves(device))


def products(pattern: Pattern, device: torch.device) -> Products | None:
    """None where torch's own operations must do."""
    if isinstance(pattern, PatternPerElement):
        return None if (union := products(pattern.union, device)) is None else JoinedProducts(union)
    if isinstance(pattern, AnyPattern):
        return pattern.cholesky
    if device == FUSING:
        return Unrolled(pattern)
    if _cuda.serves(device):
        return pattern.cached(("products", device), lambda: cuda.Products(pattern, device))
    return symbolic.structure(pattern) if symbolic.BUILT and device == _HOST else None


def cholesky(pattern: Pattern, device: torch.device) -> Factoring:
    if isinstance(pattern, PatternPerElement):
        return JoinedFactoring(cholesky(pattern.union, device), pattern.batch)
    if isinstance(pattern, AnyPattern):
        return pattern.cholesky
    if device == FUSING:
        return Unrolled(pattern)
    if _cuda.serves(device):
        return pattern.cached(("cholesky", device), lambda: cuda.Cholesky(pattern, device))
    return symbolic.analyse(pattern)


def qr(pattern: Pattern, device: torch.device) -> Factoring | None:
    """None where torch's own operations must do."""
    if isinstance(pattern, AnyPattern):
        return pattern.qr
    return symbolic.qr(pattern) if symbolic.BUILT and device == _HOST and not _cuda.serves(device) else None
