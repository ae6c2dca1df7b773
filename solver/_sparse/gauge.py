"""Finds the whole gauge of JᵀJ, where its pivots show only a part.

A flat direction's pivot is round-off divided by the square of that coordinate's share in the direction. Where the share
is small, as a landmark's in the scale of a bundle, the pivot looks real. A solve then magnifies that direction above
all others, which is one step of inverse iteration, and it counts as flat if its curvature, measured with J itself, is
what rounding J leaves of a zero.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from .factor import Factor
from .matrix import BlockJacobian
from .precision import PIVOTS
from .solver import Solver


def factor_with_gauge(solver: Solver, jacobian: BlockJacobian, fixed: Tensor | None) -> Factor:
    """A factor of JᵀJ whose `singular` marks a coordinate for each flat direction."""
    factor, wide = solver.factor(jacobian, None, fixed).widest, jacobian.double()
    held = torch.zeros_like(factor.singular)
    while solver.is_direct and (hidden := _hidden(wide, factor)).any():
        held = held | hidden
        factor = solver.factor(jacobian, None, held if fixed is None else held | fixed).widest
    factor.singular, factor.ok = factor.singular | held, factor.ok & ~held.any(1)
    return factor


def _hidden(jacobian: BlockJacobian, factor: Factor) -> Tensor:
    """bool (B, N): the largest coordinate of a flat direction that the factor has not pinned, if there is one."""
    scales = jacobian.diagonal().sqrt()
    direction = factor.solve(
        scales * torch.from_numpy(np.random.default_rng(0).normal(size=scales.shape[1])).to(scales)
    )
    curvature, sizes = (
        sum(x.flatten(1).square().sum(1) for x in jacobian.matvec(direction)),
        (scales * direction).square(),
    )
    flat = curvature < PIVOTS[torch.float64].singular_in_fallback * sizes.sum(1)
    return torch.zeros_like(factor.singular).scatter_(1, sizes.argmax(1, keepdim=True), flat[:, None])
