"""The decrease that the undamped model offers, which the test of convergence needs in full.

Along a gauge both the slope and the pivot are round-off, and their ratio means nothing. So the system is damped by its
own round-off. That also hides real directions, as where a very stiff cost ties two unknowns together and a soft one
would move both. What the step leaves is therefore measured with J itself, in which the soft cost has its own row.
That works until the stiff cost's weight is about 1 / epsilon times the soft one's.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from solver import _sparse as sparse
from solver._program import absolute, pointwise, total, when

from .active_set import with_active_set
from .linear import Step
from .model import Model, dot, product

# A sum is round-off up to this many epsilons of its terms' sizes. The margin is for the errors in J's own entries.
_NOISE = 100


def undamped_decrement(solver: sparse.Solver, model: Model) -> tuple[Any, Tensor]:
    """The decrease outside the active set, and whether no pivot was too small."""
    solve = partial(_undamped, solver)
    step = with_active_set(solve, model)[1] if model.problem.bounded else solve(model)
    return step.decrement, step.regular


def _undamped(solver: sparse.Solver, model: Model) -> Step:
    damping = None if solver.falls_back else product(model.diagonal, solver.least_damping)
    factor = solver.factor(model.jacobian, damping, model.active)
    step = factor.solve(model.descent)
    decrement = dot(model.descent, step, 0.5)
    if damping is not None:
        soft = _is_held_back(dot(step, step, damping), decrement, solver.least_damping)
        decrement = when(soft, partial(_with_rest, model, factor, step, decrement), decrement)
    return Step(step, factor.ok.reshape(-1, 1), decrement)


@pointwise
def _is_held_back(by_damping: Tensor, decrement: Tensor, damping: float) -> Tensor:
    """Whether the damping hides a direction. Its term's share of the decrease is then near one. Otherwise that share is
    near the damping itself, and the test lies midway."""
    return by_damping > damping**0.5 * decrement


def _with_rest(model: Model, factor: sparse.Factor, step: Tensor, decrement: Tensor) -> Tensor:
    """Adds what one more step would gain at its best length: iterative refinement, without the round-off."""
    jacobian, unsigned, epsilon = model.jacobian, model.jacobian.absolute(), torch.finfo(step.dtype).eps
    residuals, sizes = zip(*map(_after, model.residuals, jacobian.matvec(step)))
    direction = factor.solve(_beyond_noise(jacobian.rmatvec(residuals), unsigned.rmatvec(sizes), epsilon))
    rows = zip(residuals, jacobian.matvec(direction), unsigned.matvec(absolute(direction)))
    terms = [_terms(r.flatten(1), change.flatten(1), most.flatten(1), epsilon) for r, change, most in rows]
    slope, size, curvature = [total(*parts) for parts in zip(*terms)]
    return total(decrement, _decrease(_beyond_noise(slope, size, epsilon), curvature))


def _after(residual: Tensor, change: Tensor) -> list[Tensor]:
    return [x.reshape(*residual.shape) for x in _sum_and_size(residual.flatten(1), change.flatten(1))]


@pointwise
def _sum_and_size(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    return a + b, (a + b).abs()


@pointwise
def _beyond_noise(x: Tensor, size: Tensor, epsilon: float) -> Tensor:
    return torch.where(x.abs() > _NOISE * epsilon * size, x, 0)


@pointwise
def _terms(residual: Tensor, change: Tensor, size: Tensor, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """A residual's terms of the slope, of that slope's size, and of the curvature beyond round-off."""
    real = torch.where(change.abs() > _NOISE * epsilon * size, change, 0)
    return change * residual, size * residual.abs(), real * real


@pointwise
def _decrease(slope: Tensor, curvature: Tensor) -> Tensor:
    return torch.where(slope == 0, 0, slope / curvature * slope / 2)
