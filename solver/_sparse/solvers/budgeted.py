"""One rule chooses between conjugate gradients and the factor: iterate for no longer than the factor would take.

The pattern gives that time as a number of iterations, the budget. Where it is below what a step usually needs, no
iteration is started. A system that needs more than its budget is factored after all, which at most doubles its time.
"""

from __future__ import annotations

import functools
import math

import numpy as np
import torch
from torch import Tensor

from solver import _cuda

from .. import backend, memory, symbolic
from ..factor import Factor, Factoriser, check_arguments
from ..matrix import BlockJacobian, Matrix
from ..pattern import Pattern
from . import schur
from .iterative import RELATIVE_TOLERANCE, IterativeFactor, conjugate_gradient
from .supernodal import block_cholesky

# A product reads each stored value once from memory. In that time the dense kernels do about this many flops.
_FLOPS_PER_VALUE = 20
_FLOPS_PER_ITERATION = 1e7  # Likewise, in the time of an iteration's Python calls.
_USUAL_ITERATIONS = 60  # In a step, with their preparation and the final test's share counted in.
_FACTOR_SHARE = 0.4  # Of memory. The factor's padding, the Jacobians and a backward pass need the rest.
# Relative residuals. A step need only be good enough for the next linearisation; the test of convergence needs the
# decrement, whose relative error is at most the square of this times the preconditioned condition number.
STEP_LIMITS = (("relative_tolerance", 1e-2),)
DECREMENT_LIMITS = (("relative_tolerance", 1e-4),)


def factor_or_iterate(pattern: Pattern, batch: int, dtype: torch.dtype, device: torch.device) -> Factoriser:
    """The sparse factoriser that the budget calls for."""
    if _budget(pattern, batch, dtype, device) <= _USUAL_ITERATIONS:
        return block_cholesky
    return conjugate_gradient if schur.layout(pattern, device) is None else iterative_schur


def _budget(pattern: Pattern, batch: int, dtype: torch.dtype, device: torch.device) -> float:
    """Infinite if the factor does not fit in memory. Zero if it does and the iterations have no native kernels."""
    ordering = symbolic.ordering(pattern, _cuda.serves(device))
    home = device if backend.serves(device) else torch.device("cpu")
    if batch * ordering.nonzeros * dtype.itemsize > _FACTOR_SHARE * memory.capacity(home):
        return math.inf
    cheap = ordering.flops <= _USUAL_ITERATIONS * _FLOPS_PER_ITERATION  # It is then not worth making the layout.
    if cheap or (kernels := schur.layout(pattern, device)) is None:
        return 0
    return ordering.flops / (_FLOPS_PER_VALUE * kernels.storage + _FLOPS_PER_ITERATION)


def iterative_schur(
    matrix: Matrix,
    damping: Tensor | None = None,
    *,
    fixed: Tensor | None = None,
    tolerance: float = 0.0,
    relative_tolerance: float | None = None,
    origin: torch.dtype | None = None,
) -> Factor:
    """A `Factoriser` whose solves are inexact only if `relative_tolerance` is given and no graph is being recorded.

    Without it the result is as `block_cholesky`'s, to a relative residual of 1e-10. Conjugate gradients see no gauge or
    negative curvature that a right-hand side does not excite, so they must first solve for a random one. Where the
    factor does not fit in memory, it is as `conjugate_gradient`'s.
    """
    check_arguments(matrix, damping, fixed, tolerance)
    recorded = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (damping, *matrix.blocks))
    accuracy = RELATIVE_TOLERANCE[torch.float64] if relative_tolerance is None or recorded else relative_tolerance
    if (budget := _budget(matrix.pattern, matrix.batch, torch.float64, matrix.device)) == math.inf:
        return IterativeFactor(matrix, damping, fixed, tolerance, None, accuracy, origin)
    return _BudgetedFactor(matrix, damping, fixed, tolerance, accuracy, origin, int(budget), relative_tolerance is None)


class _BudgetedFactor(IterativeFactor):
    def __init__(
        self,
        matrix: Matrix,
        damping: Tensor | None,
        fixed: Tensor | None,
        tolerance: float,
        accuracy: float,
        origin: torch.dtype | None,
        budget: int,
        certify: bool,
    ) -> None:
        super().__init__(matrix, damping, fixed, tolerance, None, accuracy, origin)
        self._budget = budget
        self._direct = torch.zeros_like(self.ok)  # The batch elements that have gone over to the factor.
        if certify:
            unfinished, culprit = self._random_solve(budget)
            self._use_factor(~self.ok | unfinished[:, 0] | culprit.any(1))

    def certify(self) -> None:
        """An exact one has done so when it was made."""

    @functools.cached_property
    def _factor(self) -> Factor:
        with torch.no_grad():
            matrix = self._matrix.double() if isinstance(self._matrix, BlockJacobian) else self._matrix
            return block_cholesky(matrix, self._damping.to(matrix.dtype), fixed=self._fixed, tolerance=self._tolerance)

    def _use_factor(self, elements: Tensor) -> None:
        self._direct = self._direct | elements
        if self._direct.any():
            self.singular = torch.where(self._direct[:, None], self._factor.singular, self.singular)
            self.ok = ~self.singular.any(1)

    def _solve(self, rhs: Tensor) -> Tensor:
        x = torch.empty_like(rhs)
        if rhs.ndim == 3:  # Many right-hand sides, as covariances have, repay the factor.
            self._use_factor(torch.ones_like(self._direct))
        if not self._direct.all():
            x, unfinished, culprit = self._iterate(rhs.masked_fill(self._direct[:, None], 0), self._budget)
            self._use_factor(unfinished[:, 0] | culprit.any(1))
        if not self._direct.any():
            return x
        direct = self._factor.solve(rhs.to(self._factor.dtype)).to(self.dtype)
        return torch.where(self._direct.view(-1, *[1] * (rhs.ndim - 1)), direct, x)

    def _inverse_blocks(self, blocks: np.ndarray, size: int) -> Tensor:
        return self._factor.inverse_blocks(blocks).to(self.dtype)
