"""Geodesic acceleration (Transtrum and Sethna, 2012): a second-order term with which a step follows a curved valley."""

from __future__ import annotations

import torch
from torch import Tensor

from solver._program import pointwise, select, total

from ..plan import ERROR, SCALE
from .linear import Step
from .model import Model, dot

_DIFFERENCE = 0.1  # The share of the step over which the second derivative is taken, as in the paper.
_LARGEST_SHARE = 0.375  # Of the correction in the step. The paper allows the acceleration, twice that, a share of 0.75.


def accelerated(model: Model, step: Step, metric: Tensor) -> Step:
    """It takes one more evaluation of the residuals, and one more solve with the step's factor."""
    tangent, epsilon = step.direction, torch.finfo(metric.dtype).eps
    with torch.no_grad():
        correction = _correction(model, step, tangent)
        bend, length = (total(_weighted_square(x, metric)) for x in (correction, tangent))
        squares = total(*(dot(r.flatten(1), r.flatten(1)) for r in model.residuals))
        used, too_curved = _judge(bend, length, dot(model.descent, tangent), squares, epsilon)
    if tangent.requires_grad:  # Again, without the steps whose difference may not be finite.
        correction = _correction(model, step, select(used, tangent, 0))
    return step._replace(direction=_corrected(tangent, correction, used), tangent=tangent, too_curved=too_curved)


def _correction(model: Model, step: Step, tangent: Tensor) -> Tensor:
    assert step.resolve is not None
    problem, bends = model.problem, []
    scales = problem.evaluate(SCALE, model.values)
    errors = problem.evaluate(ERROR, problem.retract(model.values, _shortened(tangent)))
    for scale, error, residual, slope in zip(scales, errors, model.residuals, model.jacobian.matvec(tangent)):
        each = scale.flatten(1).repeat_interleave(error.numel() // scale.numel(), 1)
        bends.append(_bend(each, error.flatten(1), residual.flatten(1), slope.flatten(1)).reshape(*residual.shape))
    return step.resolve(model.jacobian.rmatvec(bends))


@pointwise
def _shortened(tangent: Tensor) -> Tensor:
    return _DIFFERENCE * tangent


@pointwise
def _bend(scale: Tensor, error: Tensor, residual: Tensor, slope: Tensor) -> Tensor:
    """Minus half of a residual's second derivative along the step."""
    return (slope - (scale * error - residual) / _DIFFERENCE) / _DIFFERENCE


@pointwise
def _weighted_square(x: Tensor, weight: Tensor) -> Tensor:
    return weight * x * x


@pointwise
def _judge(
    correction: Tensor, tangent: Tensor, slope: Tensor, squares: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    """Near the optimum the difference is round-off, and the step is left straight."""
    measurable, gentle = slope > epsilon**0.5 * squares, correction <= _LARGEST_SHARE**2 * tangent
    return measurable & gentle, measurable & ~gentle


@pointwise
def _corrected(tangent: Tensor, correction: Tensor, used: Tensor) -> Tensor:
    return tangent + torch.where(used, correction, 0)
