"""Non-monotone steps: the watchdog of Chamberlain, Powell, Lemaréchal and Pedersen (1982).

A monotone rule crawls on long, soft graphs, where the undamped step raises the cost and the next few settle it, and it
gets stuck at kinks. So a step that finds no better point may begin an excursion: a few steps that are taken whatever
their cost. If none of them finds a better point, the solve returns to its best one.

The first excursion is undamped. One that fails without diverging suggests kinks, where a step stops on the edge of a
hinge and the next falls back in. So later ones begin with reflections, steps of twice the length (Motzkin and
Schoenberg, 1954), and then settle with plain steps.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .trial import Trial

_FIRST_PATIENCE, _LATER_PATIENCE = 6, 14  # Uphill steps, in the first excursion and in later ones.
_SETTLING = 0.5  # Beyond those, an excursion goes on while each step leaves no more than this share of the cost.
_REFLECTIONS = 8
_REFLECTION_DAMPING = 2e-4  # An undamped reflection keeps the model's cost as it is, and would never come to rest.
# Where the model offers less than this share of the cost, a poor step means curvature that JᵀJ lacks. Damping stands in
# for that, and no further excursion starts.
_NEARLY_THERE = 0.02


def has_diverged(trial: Trial) -> Tensor:
    """Whether the step has led to a pole, to NaN, or to a cost beside which the best is round-off. A lesser rise shows
    little: a sound step along a soft mode raises the cost by as much as the other costs are stiffer."""
    return ~(trial.epsilon * trial.new_cost < trial.best_cost) | trial.at_pole


class Watchdog(NamedTuple):
    """Each field is a (B, 1) tensor, and the methods are for use within pointwise functions."""

    uphill: Any = 0.0  # The steps since the best point. Infinite from a failed excursion until the next success.
    has_failed: Any = False  # bool: some excursion has found no better point.
    kinked: Any = False  # bool: some excursion has failed without diverging.

    def allows(self, trial: Trial) -> Tensor:
        """Whether a step that finds no better point may be taken."""
        patient = self.uphill < torch.where(self.has_failed, _LATER_PATIENCE, _FIRST_PATIENCE)
        nearly_there = trial.from_best & (trial.predicted < _NEARLY_THERE * trial.cost)
        settling = ~trial.from_best & (trial.new_cost < _SETTLING * trial.cost)
        return ~has_diverged(trial) & (patient | settling) & ~(self.has_failed & nearly_there)

    def after(self, trial: Trial, success: Tensor, uphill: Tensor) -> Watchdog:
        failed = ~success & ~uphill & ~trial.from_best
        steps = torch.where(success, 0, torch.where(failed, torch.inf, self.uphill + uphill))
        return Watchdog(steps, self.has_failed | failed, self.kinked | (failed & ~has_diverged(trial)))

    def damping(self, light: float, lowered: Tensor) -> Tensor:
        """For the step after an uphill one: zero in the first excursion, and `light` in later ones. Among kinks it is
        the reflections', and after those the `lowered` damping of the last step."""
        among_kinks = torch.where(self.uphill < _REFLECTIONS, _REFLECTION_DAMPING, lowered)
        return torch.where(self.has_failed, torch.where(self.kinked, among_kinks, light), 0)

    @property
    def reflects(self) -> Tensor:
        return self.kinked & (self.uphill > 0) & (self.uphill <= _REFLECTIONS)
