"""Geodesic acceleration (Transtrum and Sethna, 2012): a second-order term with which a step follows a curved valley."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from solver._program import pointwise, select, total, when

from ..plan import ERROR, SCALE
from .linear import Step
from .model import Model, dot, product

# The share of the step over which the second derivative is taken. The paper's tenth can already reach a plateau, but
# float32 resolves no less.
_DIFFERENCE = {torch.float32: 0.1, torch.float64: 0.02}
# The longest correction, as a share of the step: half of the paper's α = 0.75. Beyond it the series converges badly.
_LARGEST_SHARE = 0.375


def accelerated(model: Model, step: Step, metric: Tensor, wanted: Tensor) -> Step:
    """For the `wanted` elements. It takes one more evaluation of the residuals, and one more solve with the factor.
    Under bounds that solve takes a factorisation of its own."""
    bounds, resolve, share = model.problem.bounds, step.resolve, _DIFFERENCE[metric.dtype]

    def accelerate() -> tuple[Tensor, Tensor]:
        assert resolve is not None
        tangent = bounds.clip(model.values, step.direction) if bounds else step.direction
        with torch.no_grad():
            correction = second_order_correction(model, resolve, tangent, share)
            acceleration, length = (dot(x, x, metric) for x in (correction, tangent))
            squares = total(*(dot(r.flatten(1), r.flatten(1)) for r in model.residuals))
            used, too_curved = _judge(
                acceleration, length, dot(model.descent, tangent), squares, model.noise(), metric.dtype
            )
        if tangent.requires_grad:  # Again, without the steps whose difference may not be finite.
            correction = second_order_correction(model, resolve, select(used, tangent, 0), share)
        return _corrected(step.direction, correction, used), too_curved

    # Where the acceleration is not wanted, that mask is itself the right value of `too_curved`.
    direction, too_curved = when(wanted, accelerate, (step.direction, wanted))
    return step._replace(direction=direction, tangent=step.direction, too_curved=too_curved)


def second_order_correction(model: Model, resolve: Callable[[Tensor], Tensor], tangent: Tensor, share: float) -> Tensor:
    """What bends a straight step so that the residuals change as the model predicts, measured over a `share` of it."""
    problem, curvatures = model.problem, []
    scales = problem.evaluate(SCALE, model.values)
    errors = problem.evaluate(ERROR, problem.retract(model.values, product(tangent, share)))
    for scale, error, residual, slope in zip(scales, errors, model.residuals, model.jacobian.matvec(tangent)):
        each = scale.flatten(1).repeat_interleave(error.numel() // scale.numel(), 1)
        curvatures.append(
            _curvature(each, error.flatten(1), residual.flatten(1), slope.flatten(1), share).reshape(*residual.shape)
        )
    return resolve(model.jacobian.rmatvec(curvatures))


@pointwise
def _curvature(scale: Tensor, error: Tensor, residual: Tensor, slope: Tensor, share: float) -> Tensor:
    """Minus half of a residual's second derivative along the step."""
    return (slope - (scale * error - residual) / share) / share


@pointwise
def _judge(
    acceleration: Tensor, length: Tensor, slope: Tensor, squares: Tensor, noise: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Near the optimum the difference is round-off, and the step is left straight."""
    measurable = (slope > torch.finfo(dtype).eps ** 0.5 * squares) & (slope * _DIFFERENCE[dtype] ** 4 > noise)
    small = acceleration <= _LARGEST_SHARE**2 * length
    return measurable & small, measurable & ~small


@pointwise
def _corrected(tangent: Tensor, correction: Tensor, used: Tensor) -> Tensor:
    return tangent + torch.where(used, correction, 0)
