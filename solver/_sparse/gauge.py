"""Finds the directions along which the exact Hessian is flat, where its pivots do not show them."""

from __future__ import annotations

import torch
from torch import Tensor

from .factor import Factor, random_rhs
from .matrix import BlockHessian, BlockJacobian
from .precision import FLAT_IN_HESSIAN, PIVOTS
from .solver import Solver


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
