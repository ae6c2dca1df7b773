"""The decrease that the undamped model offers, which the test of convergence needs in full.

The factor pins a coordinate whose pivot is too small, as a gauge's is. But the pivot is as small where a very stiff
cost ties two unknowns together, and a soft one would move both. So the direction that pinning leaves out is measured
with J itself, in which the soft cost has its own row and is not lost in a sum.
"""

from __future__ import annotations

import torch
from torch import Tensor

from solver import _sparse as sparse
from solver._program import pointwise, total, when

from .model import Model, dot
from .trial import ROUNDING

# The slope along a true gauge is round-off, up to this many epsilons of the sum of its terms' sizes. The margin is for
# the cancellation within J's own entries.
_GAUGE_SLOPE = 1e4


def undamped_decrement(solver: sparse.Solver, model: Model, cost: Tensor) -> tuple[Tensor, Tensor]:
    """The decrease outside the active set, and whether no pivot was too small."""
    factor = solver.factor(model.jacobian, None, model.active)
    step = factor.solve(model.descent)
    decrement, regular = dot(model.descent, step, 0.5), factor.ok.reshape(-1, 1)
    if solver.falls_back:
        return decrement, regular
    return when(_lacks(regular, cost), lambda: total(decrement, _hidden(model, factor, step, cost)), decrement), regular


def _hidden(model: Model, factor: sparse.Factor, step: Tensor, cost: Tensor) -> Tensor:
    """What is left to gain after `step` by moving the pinned coordinates downhill, and the others as suits that."""
    jacobian, absolute, epsilon = model.jacobian, model.jacobian.absolute(), torch.finfo(cost.dtype).eps
    left, sizes = zip(*map(_after, model.residuals, jacobian.matvec(step)))
    push = _downhill(jacobian.rmatvec(left), absolute.rmatvec(sizes), factor.singular, cost)
    mode, size = _with_size(push, factor.solve(jacobian.apply(push)), -1.0)
    rows = zip(left, jacobian.matvec(mode), absolute.matvec(size))
    terms = [_terms(r.flatten(1), change.flatten(1), most.flatten(1), epsilon) for r, change, most in rows]
    slope, size, curvature = [total(*parts) for parts in zip(*terms)]
    return _decrease(slope, size, curvature, epsilon)


def _after(residual: Tensor, change: Tensor) -> list[Tensor]:
    return [x.reshape(*residual.shape) for x in _with_size(residual.flatten(1), change.flatten(1), 1.0)]


@pointwise
def _lacks(regular: Tensor, cost: Tensor) -> Tensor:
    return ~regular & (cost > 0)


@pointwise
def _with_size(a: Tensor, b: Tensor, sign: float) -> tuple[Tensor, Tensor]:
    return a + sign * b, (a + sign * b).abs()


@pointwise
def _downhill(gradient: Tensor, size: Tensor, pinned: Tensor, cost: Tensor) -> Tensor:
    """Measured against the size of its terms, a gauge's gradient is tiny, and does not drown out a real one."""
    return torch.where(pinned & (size > 0), -(gradient / size) * (cost / size), 0)


@pointwise
def _terms(residual: Tensor, change: Tensor, size: Tensor, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """A residual's terms of the slope, of that slope's size, and of the curvature beyond round-off."""
    real = (change.abs() - ROUNDING * epsilon * size).clamp(min=0)
    return change * residual, size * residual.abs(), real * real


@pointwise
def _decrease(slope: Tensor, size: Tensor, curvature: Tensor, epsilon: float) -> Tensor:
    return torch.where(slope.abs() > _GAUGE_SLOPE * epsilon * size, slope / curvature * slope / 2, 0)
