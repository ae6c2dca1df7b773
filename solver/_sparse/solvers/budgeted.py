"""Conjugate gradients for as long as they are cheaper than the Cholesky factor: the default for large bundles.

How many iterations a system needs cannot be told from its pattern, but the time of one, and that of the factor, can.
So the factor is made once the iterations have taken as long as it will, which bounds the loss at a factor of two.
"""

from __future__ import annotations

import functools

import numpy as np
import torch
from torch import Tensor

from .. import symbolic
from ..factor import Factor, check_arguments
from ..matrix import BlockJacobian, Matrix
from ..pattern import Pattern
from . import schur
from .iterative import RELATIVE_TOLERANCE, IterativeFactor
from .supernodal import block_cholesky

# A product reads each stored value once from memory. In that time the dense kernels do about this many flops.
_FLOPS_PER_VALUE = 40
_FLOPS_PER_ITERATION = 1e7  # Likewise, in the time of an iteration's Python calls.
_USUAL_ITERATIONS = 60  # In a step, with their preparation and the final test's share counted in.
# Relative residuals. A step need only be good enough for the next linearisation; the test of convergence needs the
# decrement, whose relative error is at most the square of this times the preconditioned condition number.
STEP_LIMITS = (("relative_tolerance", 1e-2),)
DECREMENT_LIMITS = (("relative_tolerance", 1e-4),)


def iterating_is_faster(pattern: Pattern, device: torch.device) -> bool:
    """Whether the factor is predicted to take longer than a step's usual number of native iterations."""
    large = symbolic.ordering(pattern).flops > _USUAL_ITERATIONS * _FLOPS_PER_ITERATION  # Else spare the layout.
    return large and _affordable_iterations(pattern, device) > _USUAL_ITERATIONS


def _affordable_iterations(pattern: Pattern, device: torch.device) -> int:
    if (kernels := schur.layout(pattern, device)) is None:
        return 0
    return int(symbolic.ordering(pattern).flops / (_FLOPS_PER_VALUE * kernels.storage + _FLOPS_PER_ITERATION))


def iterative_schur(
    matrix: Matrix,
    damping: Tensor | None = None,
    *,
    fixed: Tensor | None = None,
    tolerance: float = 0.0,
    relative_tolerance: float | None = None,
) -> Factor:
    """A `Factoriser` whose solves are inexact only if `relative_tolerance` is given and no graph is being recorded.

    Without it the result is as `block_cholesky`'s, to a relative residual of 1e-10. Conjugate gradients see no gauge or
    negative curvature that a right-hand side does not excite, so they must first solve for a random one.
    """
    check_arguments(matrix, damping, fixed, tolerance)
    recorded = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (damping, *matrix.blocks))
    accuracy = RELATIVE_TOLERANCE[torch.float64] if relative_tolerance is None or recorded else relative_tolerance
    return _BudgetedFactor(matrix, damping, fixed, tolerance, accuracy, certify=relative_tolerance is None)


class _BudgetedFactor(IterativeFactor):
    def __init__(
        self,
        matrix: Matrix,
        damping: Tensor | None,
        fixed: Tensor | None,
        tolerance: float,
        accuracy: float,
        certify: bool,
    ) -> None:
        super().__init__(matrix, damping, fixed, tolerance, None, accuracy)
        self._budget = _affordable_iterations(matrix.pattern, matrix.device)
        self._direct = torch.zeros_like(self.ok)  # The batch elements that have gone over to the factor.
        if certify:
            self._use_factor(~(self.ok & self._is_regular()))

    def _is_regular(self) -> Tensor:
        """Whether a random right-hand side, scaled like the unknowns, has a solution that no tiny pivot inflates."""
        noise = torch.from_numpy(np.random.default_rng(0).normal(size=self.pattern.size)).to(self.dtype)
        scale = (self._matrix.diagonal() + self._damping).abs().sqrt()
        rhs = (noise * scale).masked_fill(self._system.deleted, 0)
        x, unfinished, culprit = self._iterate(rhs, self._budget)
        return ~unfinished[:, 0] & ~culprit.any(1) & ((x * rhs).sum(1) * self._tolerance < noise.square().sum())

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
