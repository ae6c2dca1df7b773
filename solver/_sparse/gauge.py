"""Finds the directions along which a cost is flat, where the pivots of JᵀJ do not show them."""

from __future__ import annotations

import torch
from torch import Tensor

from .factor import Factor, largest_entry, random_rhs
from .matrix import BlockHessian, BlockJacobian
from .precision import FLAT_IN_HESSIAN, PIVOTS
from .solver import Solver


def factor_with_gauge(solver: Solver, jacobian: BlockJacobian, fixed: Tensor | None) -> Factor:
    """A factor of JᵀJ whose `singular` marks a coordinate for each flat direction.

    Such a direction's pivot is round-off divided by the square of that coordinate's share in it. Where the share is
    small, as a landmark's in the scale of a bundle, the pivot looks real. A solve then magnifies that direction above
    all others, which is one step of inverse iteration. It is flat if J gives it no more curvature than rounding would.

    The search starts from the pins of the `shifted` factor, if there is one. That factor is too biased to solve with.
    """

    def without(held: Tensor) -> Factor:
        return solver.factor(jacobian, None, held if fixed is None else held | fixed).widest

    wide = jacobian.double()
    held = wide.stored[0].new_zeros(wide.batch, wide.pattern.size, dtype=torch.bool)
    if (shifted := solver.shifted).is_shifted:
        held = shifted.factor(jacobian, None, fixed).singular
    factor = without(held)
    while solver.is_direct and (hidden := _hidden(wide, factor)).any():
        factor = without(held := held | hidden)
    factor.singular, factor.ok = factor.singular | held, factor.ok & ~held.any(1)
    return factor


def _hidden(jacobian: BlockJacobian, factor: Factor) -> Tensor:
    """bool (B, N): the largest coordinate of a flat direction that the factor has not pinned, if there is one."""
    direction = factor.solve(random_rhs(diagonal := jacobian.diagonal()))
    curvature = sum(x.flatten(1).square().sum(1, keepdim=True) for x in jacobian.matvec(direction))
    scaled, least = diagonal.sqrt() * direction, PIVOTS[torch.float64].singular_in_fallback
    return largest_entry(scaled, curvature < least * scaled.square().sum(1, keepdim=True))


def resolves(factor: Factor, hessian: BlockHessian) -> Tensor:
    """bool (B,): whether the factor's softest mode is above the Hessian's round-off. Holding coordinates that a gauge
    hardly moves leaves a mode nearly as flat as the gauge, which no single pivot need show."""
    direction = factor.solve(rhs := random_rhs(diagonal := hessian.diagonal()))
    return (direction * (rhs - PIVOTS[torch.float64].singular * diagonal * direction)).sum(1) >= 0


def symmetries(
    solver: Solver, hessian: BlockHessian, jacobian: BlockJacobian, fixed: Tensor, definite: Tensor
) -> Tensor:
    """bool (B, N): a coordinate for each direction that changes the residuals and keeps the cost, as turning a whole
    graph does to errors in the world's frame. There H is nearly zero beside JᵀJ, and of either sign.

    An element whose H is more negative than that is at no minimum, and gets none. Where H is `definite`, a direction
    with as little curvature may be real, as in a Huber loss's tail, and a symmetry does harm only if its curvature is
    of second order in the solution's error.
    """
    squares = jacobian.double().squares()
    share = torch.where(definite, FLAT_IN_HESSIAN**2, FLAT_IN_HESSIAN).double()[:, None, None, None]

    def shifted(sign: float) -> Factor:
        blocks = [h.addcmul(share, square, value=sign) for h, square in zip(hessian.blocks, squares)]
        return solver.factor_hessian(BlockHessian(hessian.pattern, blocks), fixed, gauge_fixed=True)

    flat = shifted(-1).singular
    return flat & shifted(1).ok[:, None] if flat.any() else flat
