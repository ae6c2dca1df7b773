"""The linear solver of one problem: a factoriser, its thresholds, and what takes over where it loses digits."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from solver._missing import warn_not_built
from solver._program import pointwise, total

from . import backend, memory, symbolic
from .factor import Factor, Factoriser
from .matrix import BlockHessian, BlockJacobian, Matrix
from .pattern import Pattern
from .per_element import PatternPerElement
from .precision import FLAT_IN_FLOAT32, PIVOTS, SINGULAR_IN_HESSIAN, SINGULAR_IN_KKT
from .solvers.budgeted import DECREMENT_LIMITS, STEP_LIMITS, factor_or_iterate, iterative_schur
from .solvers.dense import DENSE_COPIES, dense_cholesky, dense_qr
from .solvers.iterative import conjugate_gradient
from .solvers.libraries import scipy_lu
from .solvers.supernodal import block_cholesky

_WIDE = 512  # Torch squares Jacobian blocks this wide faster than the native assembly, which is made for small ones.
_DENSE_WITHOUT_KERNELS = 1500  # Unknowns.


def choose(pattern: Pattern, batch: int, dtype: torch.dtype, device: torch.device | str) -> Factoriser:
    """The factoriser that should be fastest, among those that fit in memory."""
    device, size = torch.device(device), pattern.size
    dense_fits = DENSE_COPIES * batch * size**2 * dtype.itemsize <= memory.capacity(device) / 2
    widest = max(pattern.widths, default=0)
    if size <= symbolic.SMALL or (dense_fits and widest >= max(_WIDE, size / 2)):
        return dense_cholesky
    if not backend.serves(device) and dense_fits and size <= _DENSE_WITHOUT_KERNELS:
        return dense_cholesky
    if not symbolic.BUILT:
        warn_not_built()
        return scipy_lu
    if dense_fits and size < _WIDE:  # The budget would say so too, but only after finding an ordering.
        return block_cholesky
    return factor_or_iterate(pattern, batch, dtype, device)


def _less_rounding(damping: Tensor | None, diagonal: Tensor, fixed: Tensor | None) -> Tensor:
    """The damping, less the curvature that rounding J to float32 gives to the gauge of a graph without an anchor.

    A pivot alone cannot show that gauge, since it also grows with how far the other coordinates move, as a long graph's
    do when it turns about one pose. With this shift that pivot is negative however far they move. A graph with a
    `fixed` coordinate gets no shift.
    """
    return _shifted(damping, diagonal, None if fixed is None else total(_anchors(fixed, diagonal)))


@pointwise
def _anchors(fixed: Tensor, diagonal: Tensor) -> Tensor:
    return torch.where(fixed, diagonal, 0)


@pointwise
def _shifted(damping: Tensor | None, diagonal: Tensor, anchors: Tensor | None) -> Tensor:
    shift = FLAT_IN_FLOAT32 * (diagonal if anchors is None else torch.where(anchors > 0, 0, diagonal))
    return (0 if damping is None else damping) - shift


@dataclass(frozen=True)
class Solver:
    """Factors the systems of one pattern and dtype, for steps, gradients and covariances alike.

    Forming JᵀJ squares the condition number. The precision fallback avoids that: it factors a float32 Jacobian in
    float64, and a small float64 one by QR. Steps use it for the batch elements that meet a doubtful pivot. Gradients
    and covariances always use it.
    """

    pattern: Pattern
    dtype: torch.dtype
    method: Factoriser
    step_limits: tuple[tuple[str, float], ...] = ()  # Options of conjugate gradients, which make only steps inexact.
    is_precise: bool = False
    is_shifted: bool = False  # See `shifted`.

    def __post_init__(self) -> None:
        if isinstance(self.pattern, PatternPerElement):  # No other factoriser keeps the graphs of their union apart.
            vars(self).update(method=block_cholesky, step_limits=())

    @property
    def inexact(self) -> Solver:
        """The solver for steps that are judged by the cost, and so need not be exact."""
        return replace(self, step_limits=STEP_LIMITS) if self.method is iterative_schur else self.shifted

    @property
    def shifted(self) -> Solver:
        """The solver whose float32 fallback pins the gauge of a large graph, and so overstates its softest modes."""
        applies = self.dtype is torch.float32 and self.is_direct and not self.is_small and self.pattern.is_relative
        return replace(self, is_shifted=True) if applies else self

    @property
    def exact(self) -> Solver:
        """The solver for the test of convergence."""
        return replace(self, step_limits=DECREMENT_LIMITS if self.method is iterative_schur else ())

    @property
    def precise(self) -> Solver:
        """The most precise form of this solver."""
        return replace(self, step_limits=(), is_precise=True)

    @property
    def is_small(self) -> bool:
        """All that it decides from the pattern's size."""
        return self.pattern.size <= symbolic.SMALL

    @property
    def _fallback(self) -> str | None:
        if self.dtype is torch.float32:
            return "float64"
        small = self.is_small and not isinstance(self.pattern, PatternPerElement)
        return "dense_qr" if small and self.method is not conjugate_gradient else None

    @property
    def falls_back(self) -> bool:
        """Whether a batch element whose factor is not `ok` should be given to `precise`, and not called singular."""
        return not self.is_precise and self._fallback is not None and self.is_direct

    @property
    def is_direct(self) -> bool:
        return self.method not in (conjugate_gradient, iterative_schur)

    @property
    def singular_pivot(self) -> float:
        pivots = PIVOTS[self.dtype]
        return pivots.singular_in_fallback if self.is_precise and self._fallback else pivots.singular

    @property
    def soft_mode(self) -> float:
        return PIVOTS[self.dtype].soft_mode

    @property
    def least_damping(self) -> float:
        """The multiple of the diagonal that outweighs the round-off of the pivots, and that of the gradient."""
        return 10 * max(self.singular_pivot, torch.finfo(self.dtype).eps)

    @property
    def is_native(self) -> bool:
        """Whether it factors and solves by native kernels alone, on the CPU."""
        return symbolic.BUILT and (self.method is block_cholesky or (self.method is dense_cholesky and self.is_small))

    def describe(self, fell_back: bool) -> str:
        return self.method.__name__ + (f", falling back on {self._fallback}" if fell_back and self._fallback else "")

    def factor(self, jacobian: BlockJacobian, damping: Tensor | None, fixed: Tensor | None) -> Factor:
        """Of JᵀJ + diag(damping), without the `fixed` coordinates. It takes and gives the problem's dtype."""
        tolerance = PIVOTS[self.dtype].doubtful if self.falls_back else self.singular_pivot
        if not (self.is_precise and self._fallback):
            return self._factor(jacobian, damping, fixed, tolerance)
        if self.dtype is torch.float64:
            return dense_qr(jacobian, damping, fixed=fixed, tolerance=tolerance)
        with torch.no_grad():
            wide, damping = jacobian.double(), None if damping is None else damping.to(torch.float64)
            if self.is_shifted:
                damping = _less_rounding(damping, wide.diagonal(), fixed)
        return _Converted(self._factor(wide, damping, fixed, tolerance), jacobian)

    def _factor(self, matrix: Matrix, damping: Tensor | None, fixed: Tensor | None, tolerance: float) -> Factor:
        options: dict[str, Any] = {} if self.is_direct else dict(self.step_limits, origin=self.dtype)
        factor = self.method(matrix, damping, fixed=fixed, tolerance=tolerance, **options)
        if self.is_precise:  # A step can ignore a gauge, but a gradient or a covariance must know of it.
            factor.certify()
        return factor

    def factor_hessian(self, hessian: BlockHessian, fixed: Tensor | None, *, gauge_fixed: bool) -> Factor:
        """Of a float64 Hessian. Until the gauge is known to be fixed, a doubtful pivot may be one of its modes."""
        tolerance = SINGULAR_IN_HESSIAN if gauge_fixed else PIVOTS[self.dtype].doubtful
        return self._factor(hessian, None, fixed, tolerance)

    def factor_sum(self, jacobian: BlockJacobian, hessians: Sequence[Tensor], damping: Tensor, fixed: Tensor) -> Factor:
        """Of JᵀJ + H + diag(damping), in float64: a KKT matrix from which the multipliers have been eliminated.

        H has (B, K, d, d) blocks for each group, or (B, K, 0, d) where it is zero.
        """
        if self.is_native and backend.serves(jacobian.device):
            return block_cholesky(jacobian, damping, fixed=fixed, tolerance=SINGULAR_IN_KKT, hessians=hessians)
        summed = BlockHessian(
            jacobian.pattern, [a + b if b.numel() else a for a, b in zip(jacobian.squares(), hessians)]
        )
        return self.method(summed, damping, fixed=fixed, tolerance=SINGULAR_IN_KKT)


class _Converted(Factor):
    """A float64 factor of a float32 matrix."""

    def __init__(self, wide: Factor, matrix: Matrix) -> None:
        super().__init__(matrix, wide.singular, wide.ok)
        self._wide = wide

    @property
    def widest(self) -> Factor:
        return self._wide

    def _solve(self, rhs: Tensor) -> Tensor:
        x = self._wide.solve(rhs.to(torch.float64)).to(self.dtype)
        self.singular, self.ok = self._wide.singular, self._wide.ok  # Conjugate gradients learn these as they solve.
        return x

    def _inverse_blocks(self, blocks: np.ndarray, size: int) -> Tensor:
        return self._wide.inverse_blocks(blocks).to(self.dtype)
