"""What every factoriser takes and returns."""

from abc import ABC, abstractmethod
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from .matrix import Matrix
from .pattern import Pattern

_COLUMN_VALUES = 1 << 24  # How many values of the inverse to hold at once when it is found column by column.


class Factor(ABC):
    """A factorisation of each A in a batch, with its fixed and its singular coordinates deleted.

    `singular` (B, N) marks the coordinates that were pinned for their pivot, and `ok` (B,) the elements without any.
    No method records a graph.
    """

    def __init__(self, matrix: Matrix, singular: Tensor, ok: Tensor | None = None) -> None:
        self.pattern: Pattern = matrix.pattern
        self.batch, self.dtype, self.device = matrix.batch, matrix.dtype, matrix.device
        self.singular = singular
        self.ok = ~singular.any(1) if ok is None else ok

    @property
    def widest(self) -> "Factor":
        """This factor in the dtype in which it was made."""
        return self

    def certify(self) -> None:  # noqa: B027
        """Makes `singular` and `ok` complete before any solve. A direct factor's are."""

    def solve(self, rhs: Tensor) -> Tensor:
        """A⁻¹ rhs, for rhs (B, N) or (B, N, R). It is exactly zero at the fixed and the singular coordinates."""
        return self._solve(self._checked("rhs", rhs))

    def inverse_blocks(self, blocks: np.ndarray) -> Tensor:
        """The diagonal blocks of A⁻¹ for the given block numbers, which share a size d: (B, len(blocks), d, d)."""
        blocks, sizes = np.asarray(blocks), self.pattern.block_sizes
        if blocks.ndim != 1 or not blocks.size or blocks.dtype.kind not in "iu":
            raise ValueError(f"blocks must list one or more block numbers, not {blocks.dtype} {blocks.shape}")
        if blocks.min() < 0 or blocks.max() >= len(sizes):
            raise ValueError(f"blocks run from {blocks.min()} to {blocks.max()}, but there are {len(sizes)}")
        if (sizes[blocks] != sizes[blocks[0]]).any():
            raise ValueError("these blocks have different sizes; ask for each size in its own call")
        return self._inverse_blocks(np.ascontiguousarray(blocks, np.int64), int(sizes[blocks[0]]))

    def _checked(self, name: str, x: Tensor) -> Tensor:
        shape, size = x.shape, self.pattern.size
        if len(shape) not in (2, 3) or shape[0] != self.batch or shape[1] != size:
            raise ValueError(f"{name} must be ({self.batch}, {size}) or ({self.batch}, {size}, R), not {tuple(shape)}")
        if x.dtype != self.dtype or x.device != self.device:
            raise ValueError(f"{name} is {x.dtype} on {x.device}, but the factor is {self.dtype} on {self.device}")
        return x.detach() if x.requires_grad else x

    @abstractmethod
    def _solve(self, rhs: Tensor) -> Tensor: ...

    def _inverse_blocks(self, blocks: np.ndarray, size: int) -> Tensor:
        """By solving for whole columns, where a factor knows no better way."""
        coordinates = torch.from_numpy(self.pattern.offsets[blocks, None] + np.arange(size)).to(self.device)
        parts, unknowns = [], self.pattern.size
        for chunk in coordinates.split(max(1, _COLUMN_VALUES // max(1, self.batch * unknowns * size))):
            columns = torch.arange(chunk.numel(), device=self.device).view(chunk.shape)
            units = torch.zeros(self.batch, unknowns, chunk.numel(), dtype=self.dtype, device=self.device)
            units[:, chunk, columns] = 1
            parts.append(self._solve(units)[:, chunk[:, :, None], columns[:, None, :]])
        return torch.cat(parts, 1)


class Factoriser(Protocol):
    """Factors A = JᵀJ (or H) + diag(damping), for damping (B, N), without recording a graph.

    The coordinates marked in `fixed` (B, N) are deleted from the system. So is each one whose pivot is not greater
    than tolerance · |A_jj|, and it is flagged in `Factor.singular`: a semidefinite A thus gets an exact solution of
    any consistent system, with the gauge fixed.
    """

    __name__: str

    def __call__(
        self,
        matrix: Matrix,
        damping: Tensor | None = None,
        *,
        fixed: Tensor | None = None,
        tolerance: float = 0.0,
    ) -> Factor: ...


def check_arguments(matrix: Matrix, damping: Tensor | None, fixed: Tensor | None, tolerance: float) -> None:
    if damping is not None:
        matrix.check_vector("damping", damping)
    if fixed is not None:
        matrix.check_vector("fixed", fixed, torch.bool)
    if not tolerance >= 0:
        raise ValueError(f"tolerance must be zero or more, not {tolerance}")


class _HostFactor(Factor):
    def __init__(self, matrix: Matrix, host: Factor) -> None:
        super().__init__(matrix, host.singular.to(matrix.device))
        self._host = host

    def _solve(self, rhs: Tensor) -> Tensor:
        return self._host.solve(rhs.cpu()).to(self.device)

    def _inverse_blocks(self, blocks: np.ndarray, size: int) -> Tensor:
        return self._host.inverse_blocks(blocks).to(self.device)


def through_cpu(
    factoriser: Factoriser, matrix: Matrix, damping: Tensor | None, fixed: Tensor | None, tolerance: float
) -> Factor:
    """Factors a copy on the CPU. The factor takes and returns tensors on the matrix's own device."""
    copy = type(matrix)(matrix.pattern, [block.detach().cpu() for block in matrix.blocks])
    damping, fixed = (None if t is None else t.detach().cpu() for t in (damping, fixed))
    return _HostFactor(matrix, factoriser(copy, damping, fixed=fixed, tolerance=tolerance))


def random_rhs(diagonal: Tensor) -> Tensor:
    """(B, N): a right-hand side that excites every mode of a matrix with this diagonal. It is the same at each call."""
    return diagonal.abs().sqrt() * torch.from_numpy(np.random.default_rng(0).normal(size=diagonal.shape[1])).to(
        diagonal
    )


def largest_entry(direction: Tensor, chosen: Tensor) -> Tensor:
    """bool (B, N): a mark on the largest entry, for the batch elements in a (B, 1) mask."""
    return torch.zeros_like(direction, dtype=torch.bool).scatter_(1, direction.abs().argmax(1, keepdim=True), chosen)
