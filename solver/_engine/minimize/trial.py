"""What a trial step achieved."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

ROUNDING = 8  # A computed cost is within this many standard errors of the true one.
EXACT_GAIN = 0.01  # A gain ratio this near to one shows that the model is exact.
_SLIGHT_RISE = 0.01  # Of the cost. More is no round-off, but a step off a plateau, which a shorter one may yet leave.


def resolution(cost: Tensor, noise: Tensor, epsilon: float, residuals: Tensor) -> Tensor:
    """The change that round-off alone can make to the cost. The residuals' errors add up at random."""
    return noise + ROUNDING * (epsilon * cost + noise.sqrt() * (cost / residuals).sqrt())


class Trial(NamedTuple):
    """Each array is (B, 1). The properties are for use within pointwise functions."""

    cost: Tensor
    new_cost: Tensor
    last_best_cost: Tensor  # Before this step's starting point was counted.
    predicted: Any  # The decrease of the model. It may be None where neither a strategy nor a tolerance needs it.
    noise: Tensor  # See `Model.noise`.
    start_noise: Tensor | None  # See `Model.start_noise`.
    regular: Tensor  # These six are the `Step`'s.
    undamped: Any
    too_curved: Any
    taken_back: Any
    ran_off: Any
    at_pole: Any
    checked: bool  # The strategy takes back a rise, and the decrement is checked.
    epsilon: float
    factor_epsilon: float  # Of the dtype in which a large system was factored. For a small one it is `epsilon`.
    residuals: Tensor  # How many.

    @property
    def defined(self) -> Tensor:
        """The Jacobian at the step's start is finite."""
        return self.noise.isfinite()

    @property
    def stands(self) -> Tensor:
        """The previous step stands: it led to a finite Jacobian, and the strategy does not take it back."""
        return self.defined if self.taken_back is False else self.defined & ~self.taken_back

    @property
    def valid(self) -> Tensor:
        return self.stands & self.new_cost.isfinite()

    @property
    def from_best(self) -> Tensor:
        """The step starts at the best point so far."""
        return self.stands & (self.cost <= self.last_best_cost)

    @property
    def best_cost(self) -> Tensor:
        return torch.where(self.from_best, self.cost, self.last_best_cost)

    @property
    def actual(self) -> Tensor:
        """The decrease of the cost."""
        return self.cost - self.new_cost

    @property
    def resolution(self) -> Tensor:
        return resolution(self.cost.abs(), self.noise, self.epsilon, self.residuals)

    @property
    def change(self) -> Tensor:
        """The size of the change in the cost, where that is more than round-off."""
        return torch.where(self.actual.abs() <= self.resolution, 0, self.actual.abs())

    @property
    def progress(self) -> Tensor:
        """The `change`, if it suggests that more is to come. A slight rise does not, where the model is `checked`."""
        slight = (self.actual < 0) & (self.change < _SLIGHT_RISE * self.cost.abs())
        return torch.where(slight, 0, self.change) if self.checked else self.change

    @property
    def reached(self) -> Tensor:
        """The cost to record. A rise within round-off is left out, so that many of them cannot add up."""
        return torch.where(self.change == 0, self.cost.minimum(self.new_cost), self.new_cost)

    @property
    def below_noise(self) -> Tensor:
        """The step is too small for the cost to judge."""
        return self.valid & (self.predicted.abs() <= self.resolution) & (self.actual >= -self.resolution)

    @property
    def gain(self) -> Tensor:
        """The gain ratio. Below the noise the model is trusted: it resolves twice as many digits of the solution."""
        ratio = torch.where(self.valid & (self.predicted > 0), self.actual / self.predicted, -torch.inf)
        return torch.where(self.below_noise, 1, ratio)
