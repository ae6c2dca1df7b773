"""The systems on which conjugate gradients iterate, and the native one: the Schur complement of the landmarks."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from .. import symbolic
from ..matrix import BlockHessian, Matrix
from ..ordering import landmarks
from ..pattern import Pattern
from ..per_element import PatternPerElement

if TYPE_CHECKING:
    from .. import _native


class Reduction(NamedTuple):
    """A right-hand side once the landmarks are eliminated."""

    rhs: Tensor
    norm: Tensor  # (B, 1): the whole right-hand side's squared norm under the preconditioner.
    expand: Callable[[Tensor], Tensor]  # From the reduced solution to the whole one.


class ReducedSystem(Protocol):
    deleted: Tensor  # (B, N) bool: the fixed coordinates, and those whose pivot in the preconditioner is too small.

    def reduce(self, rhs: Tensor) -> Reduction: ...

    def apply(self, x: Tensor) -> Tensor: ...

    def precondition(self, residual: Tensor) -> Tensor: ...

    def coordinates(self, marks: Tensor) -> Tensor:
        """A mask over the reduced unknowns, as one over all."""


def layout(pattern: Pattern, device: torch.device) -> _native.Schur | None:
    """None where there are no landmarks, or no native kernels."""
    if not symbolic.BUILT or device.type != "cpu" or isinstance(pattern, PatternPerElement):
        return None

    def make() -> _native.Schur | None:
        from .. import _native

        graph = symbolic._graph(pattern)
        count = len(graph.starts) - 1
        marked = landmarks(
            sp.csr_matrix((np.ones(len(graph.neighbours), bool), graph.neighbours, graph.starts), (count, count))
        )
        return _native.Schur(graph, marked) if marked.any() and not marked.all() else None

    return pattern.cached("schur", make)


class SchurComplement:
    """The `ReducedSystem` of csrc/cholesky/schur.h, in float64, preconditioned by its diagonal blocks."""

    def __init__(
        self, kernels: _native.Schur, matrix: Matrix, damping: Tensor, fixed: Tensor, tolerance: float
    ) -> None:
        self._kernels, self._batch = kernels, matrix.batch
        self._values = damping.new_empty(matrix.batch, kernels.storage, dtype=torch.float64)
        fixed = fixed.contiguous()
        singular, hessian = torch.empty_like(fixed), isinstance(matrix, BlockHessian)
        system = list(matrix.blocks), hessian, damping.contiguous(), fixed, tolerance
        kernels.prepare(*system, self._values, singular, self._batch, torch.get_num_threads())
        self.deleted = singular | fixed

    def reduce(self, rhs: Tensor) -> Reduction:
        rhs = rhs.to(torch.float64).contiguous()
        reduced, half = rhs.new_empty(self._batch, self._kernels.size), torch.empty_like(rhs)
        self._kernels.reduce(self._values, rhs, reduced, half, self._batch, torch.get_num_threads())

        def expand(x: Tensor) -> Tensor:
            self._kernels.expand(self._values, x, half, self._batch, torch.get_num_threads())
            return half

        norm = half.square().sum(1, keepdim=True) + (reduced * self.precondition(reduced)).sum(1, keepdim=True)
        return Reduction(reduced, norm, expand)

    def apply(self, x: Tensor) -> Tensor:
        self._kernels.multiply(self._values, x, y := torch.empty_like(x), self._batch, torch.get_num_threads())
        return y

    def precondition(self, residual: Tensor) -> Tensor:
        self._kernels.precondition(self._values, residual, step := torch.empty_like(residual), self._batch)
        return step

    def coordinates(self, marks: Tensor) -> Tensor:
        whole = torch.zeros_like(self.deleted)
        whole[:, self._kernels.unknowns.astype(np.int64)] = marks
        return whole
