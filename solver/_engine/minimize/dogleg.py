"""Powell's dogleg in a Euclidean trust region."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from solver._program import absolute, pointwise, total

from .linear import Step, StepSolver
from .model import Model, dot
from .state import State
from .strategy import StepResult, Strategy
from .trial import Trial


class DoglegMemory(NamedTuple):
    radius: Any


@dataclass(frozen=True)
class Dogleg(Strategy):
    radius: float
    accept: float
    shrink_below: float
    expand_above: float
    shrink: float
    expand: float
    smallest: float
    largest: float

    rejects = True

    def start(self, damping: Any) -> DoglegMemory:
        return DoglegMemory(self.radius)

    def compute_step(self, model: Model, state: State, solve: StepSolver) -> Step:
        step = solve(model, None)
        # Powers of the gradient would overflow in float32, and its length does not matter.
        newton, descent = step.direction, _normalised(model.descent, total(absolute(model.descent)))
        products = dot(newton, newton), dot(newton, descent), dot(descent, descent)
        slope, curvature = dot(model.descent, descent), model.curvature(descent)
        *shares, inside = _path(*products, slope, curvature, state.strategy.radius)
        return step._replace(direction=_combined(newton, descent, *shares), undamped=step.undamped and inside)

    def update(self, memory: DoglegMemory, trial: Trial) -> StepResult:
        gain, radius = trial.gain, memory.radius
        changed = torch.where(gain < self.shrink_below, radius * self.shrink, radius)
        changed = torch.where(gain > self.expand_above, radius * self.expand, changed)
        accepted, changed = gain >= self.accept, changed.clamp(self.smallest, self.largest)
        return StepResult(accepted, DoglegMemory(changed), ~accepted & (changed == radius))


@pointwise
def _normalised(x: Tensor, size: Tensor) -> Tensor:
    return x / torch.where(size > 0, size, 1)


@pointwise
def _combined(newton: Tensor, descent: Tensor, of_newton: Tensor, of_descent: Tensor) -> Tensor:
    return of_newton * newton + of_descent * descent


@pointwise
def _path(
    nn: Tensor, nd: Tensor, dd: Tensor, slope: Tensor, curvature: Tensor, radius: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Where the dogleg leaves the region, as multiples of the Gauss-Newton step n and the descent direction d, given
    their dot products; and whether n lies inside. Each branch gets harmless arguments where it is not taken, or its
    derivative would be NaN."""
    limit = radius * radius
    outside = nn > limit
    cauchy = torch.where(outside, slope, 0) / torch.where(outside, curvature, 1)  # The Cauchy point c is cauchy·d.
    cc, cn = cauchy * cauchy * dd, cauchy * nd
    on_first_leg = outside & (cc >= limit)
    on_second_leg = outside & ~on_first_leg
    a, b = torch.where(on_second_leg, nn - 2 * cn + cc, 1), cn - cc
    along = (torch.where(on_second_leg, b * b + a * (limit - cc), 1).sqrt() - b) / a
    of_newton = torch.where(on_second_leg, along, torch.where(outside, 0.0, 1.0))
    of_descent = torch.where(on_first_leg, radius / torch.where(on_first_leg, dd, 1).sqrt(), cauchy * (1 - of_newton))
    return of_newton, of_descent, ~outside
