"""Levenberg-Marquardt with a watchdog.

The step solves (JᵀJ + damping·D) h = −g, where D follows the diagonal of JᵀJ (Moré, 1978), so that units do not matter.
The damping rises after a poor step and falls after a good one (Marquardt, 1963). A tiny one is dropped
(Fletcher, 1971): along a gauge, a step would be the gradient's round-off divided by that damping.

A monotone rule crawls on long, soft graphs, where the undamped step raises the cost and the next few settle it, and it
gets stuck at kinks. So a step may go uphill, and the solve returns to its best point if the next few find no better
(the watchdog of Chamberlain, Powell, Lemaréchal and Pedersen, 1982). The first such excursion is undamped. A failure
without divergence suggests kinks, where a step stops on the edge of a hinge and the next falls back in. So later ones
begin with reflections, steps of twice the length (Motzkin and Schoenberg, 1954), and then settle with plain steps.

Such boldness is fatal where a parameter can run off to a plateau, as a decay rate can. The sign of that danger is a
step that changes the norms of J's columns. It is taken back, and the element is cautious from then on: it only goes
downhill, with geodesic acceleration (Transtrum and Sethna, 2012), which rejects the steps that curve too much.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from solver._program import as_number, pointwise, total

from .geodesic import accelerated
from .linear import Damping, Step, StepSolver
from .model import Model
from .state import Scale, State
from .strategy import SUFFICIENT_DECREASE, StepResult, Strategy, learned_damping
from .trial import EXACT_GAIN, Trial

INITIAL_DAMPING = 1e-6
# The least damping after a first step that was too bold and gained nothing. After one that did gain, so heavy a damping
# would share out a large error in one parameter, such as a baseline, among all the others.
_FAR_DAMPING = 0.1
_RAISE, _LOWER = 10.0, 0.2  # Not each other's inverse, so that the damping cannot cycle between two values.
_POOR_GAIN, _GOOD_GAIN = 0.25, 0.75
_DROP = 1e-3  # After an exact gain, which shows a linear problem, whose soft modes want no damping.
# D is the diagonal's running maximum, which keeps a fading parameter from running off. Under light damping it may
# decay, or it would strand a parameter whose effect rightly shrinks.
_LIGHT_DAMPING, _SCALE_DECAY = 1e-3, 0.25
_UNSTABLE = 0.3  # The mean of |new − old| / (new + old) over the diagonal: about a doubling of every entry.
# An excursion has diverged once the cost, or an entry of the diagonal, has risen this far above the best point's. The
# latter shows a pole, such as a camera's plane, beyond which lie other minima.
_LARGEST_RISE, _LARGEST_STIFFENING = 1e6, 1e8
_FIRST_PATIENCE, _LATER_PATIENCE = 6, 14  # Uphill steps, in the first excursion and in later ones.
_REFLECTIONS = 8
_REFLECTION_DAMPING = 2e-4  # An undamped reflection keeps the model's cost as it is, and would never come to rest.
# Where the model offers less than this share of the cost, a poor step means curvature that JᵀJ lacks. Damping stands in
# for that, and no further excursion starts.
_NEARLY_THERE = 0.02
# Powers of epsilon.
_DROPPED_BELOW = 2 / 3  # A smaller damping becomes zero, well before round-off over the damping could make a step.
_LARGEST_DAMPING = -2  # A step is then far below the round-off of any value.
_NEGLIGIBLE_GAIN = 1 / 2  # Of the starting cost. A step that gains less is no danger, however it curves.


class Memory(NamedTuple):
    damping: Any
    restart: Any  # The last damping above zero at a best point. A rejection raises it.
    uphill: Any  # The steps since the best point. Infinite from a failed excursion until the next success.
    has_failed: Any  # bool: some excursion has found no better point.
    kinked: Any  # bool: some excursion has failed without diverging, which suggests kinks.
    cautious: Any  # bool: steps must go downhill, and are accelerated.
    initial_cost: Any
    inherited: Any  # bool: the damping is still a multiple of the one that was given, and so has a gradient.


@dataclass(frozen=True)
class LevenbergMarquardt(Strategy):
    epsilon: float
    accelerates: bool = True  # When it is cautious.
    starts_cautious: bool = False

    rejects, needs_full_rank, keeps_scale = True, False, True

    def start(self, damping: Any) -> Memory:
        return Memory(damping, damping, 0.0, False, False, self.starts_cautious, 0.0, True)

    def compute_step(self, model: Model, state: State, solve: StepSolver) -> Step:
        assert state.scale is not None
        memory = state.strategy
        scale, metric, changes, poles = _rescaled(model.diagonal, state.scale, memory.damping)
        step = solve(model, Damping(learned_damping(memory.damping, memory.inherited, state), metric))
        step = step._replace(direction=_reflected(step.direction, memory))
        with torch.no_grad():
            size = as_number(metric.shape[1], metric)
            undamped, unstable, at_pole = _flags(memory, state.history.iterations, total(changes), total(poles), size)
        exact = step.decrement is not None
        step = step._replace(undamped=exact and undamped, scale=scale, taken_back=unstable, at_pole=at_pole)
        return accelerated(model, step, metric, memory.cautious) if self.accelerates else step

    def update(self, memory: Memory, trial: Trial) -> StepResult:
        """A step is one of three kinds, which sets the next damping.

        success   It finds a new best point. The damping rises after a poor gain, and falls after a good one.
        uphill    It finds none, but the watchdog lets it pass. The damping is the excursion's.
        rejected  The solve returns to its best point. The damping rises from what it was there.
        """
        gain, from_best, initial_cost = trial.gain, trial.from_best, memory.initial_cost.maximum(trial.best_cost)
        at_start = trial.best_cost == initial_cost
        bounded = (trial.new_cost < _LARGEST_RISE * trial.best_cost) & ~trial.at_pole
        first_step_diverged = at_start & from_best & ~memory.has_failed & ~bounded
        cautious = memory.cautious | ~trial.valid | first_step_diverged

        curved = (trial.predicted > self.epsilon**_NEGLIGIBLE_GAIN * initial_cost) & trial.too_curved
        # An excursion must beat the best point, since a bound can lead it back there for ever.
        to_beat = torch.where(from_best, trial.best_cost, trial.best_cost - trial.resolution)
        success = (gain > SUFFICIENT_DECREASE) & (trial.reached <= to_beat) & ~curved
        uphill = ~success & ~cautious & bounded & _watchdog_allows(memory, trial)
        given_up = ~success & ~uphill & ~from_best

        restart = torch.where(from_best & (memory.damping > 0), memory.damping, memory.restart)
        raised = (restart * _RAISE).clamp(self.epsilon, self.epsilon**_LARGEST_DAMPING)
        reset = at_start & cautious & ~memory.cautious & (trial.cost >= trial.best_cost) & (raised < _FAR_DAMPING)
        after_rejection = torch.where(reset, _FAR_DAMPING, raised)
        # Below the noise caution has nothing to guard, and only an undamped step can show convergence.
        lowered = self._lowered(memory.damping, gain, cautious & ~trial.below_noise)
        after_success = torch.where(gain < _POOR_GAIN, raised, lowered)
        damping = torch.where(success, after_success, torch.where(uphill, _excursion_damping(memory), after_rejection))

        steps = torch.where(success, 0, torch.where(given_up, torch.inf, memory.uphill + uphill))
        inherited = memory.inherited & ~reset & ~(uphill & memory.has_failed)
        failures = memory.has_failed | given_up, memory.kinked | (given_up & bounded)
        memory = Memory(damping, restart, steps, *failures, cautious, initial_cost, inherited)
        return StepResult(success | uphill, memory)

    def _lowered(self, damping: Tensor, gain: Tensor, cautious: Tensor) -> Tensor:
        lowered = torch.where(gain > _GOOD_GAIN, damping * _LOWER, damping)
        lowered = torch.where(((gain - 1).abs() < EXACT_GAIN) & ~cautious, damping * _DROP, lowered)
        return torch.where(lowered < self.epsilon**_DROPPED_BELOW, 0, lowered)


def _watchdog_allows(memory: Memory, trial: Trial) -> Tensor:
    patient = memory.uphill < torch.where(memory.has_failed, _LATER_PATIENCE, _FIRST_PATIENCE)
    nearly_there = trial.predicted < _NEARLY_THERE * trial.cost
    return patient & ~(memory.has_failed & trial.from_best & nearly_there)


def _excursion_damping(memory: Memory) -> Tensor:
    """Zero in the first excursion, and light in later ones. Among kinks it is the reflections', and then falls."""
    among_kinks = torch.where(memory.uphill < _REFLECTIONS, _REFLECTION_DAMPING, memory.damping * _LOWER)
    return torch.where(memory.has_failed, torch.where(memory.kinked, among_kinks, INITIAL_DAMPING), 0)


@pointwise
def _reflected(direction: Tensor, memory: Memory) -> Tensor:
    reflects = memory.kinked & (memory.uphill > 0) & (memory.uphill <= _REFLECTIONS)
    return torch.where(reflects, 2 * direction, direction)


@pointwise
def _rescaled(diagonal: Tensor, old: Scale, damping: Tensor) -> tuple[Scale, Tensor, Tensor, Tensor]:
    """The new scale; D, with a one wherever nothing touches a coordinate; how much the diagonal has changed; and a one
    where it shows a pole."""
    metric = diagonal.maximum(torch.where(damping < _LIGHT_DAMPING, old.metric * _SCALE_DECAY, old.metric))
    new, last = diagonal.detach(), old.diagonal.detach()
    change = torch.where(new + last > 0, (new - last).abs() / (new + last), 0)
    pole = torch.where((last > 0) & (new > _LARGEST_STIFFENING * last), 1, 0 * change)
    return Scale(new, metric), torch.where(metric == 0, 1, metric), change, pole


@pointwise
def _flags(memory: Memory, iterations: Tensor, changes: Tensor, poles: Tensor, size: Tensor) -> tuple[Tensor, ...]:
    """Whether this step is undamped; whether the one before it was a bold one that unsettled the diagonal; and whether
    that one went uphill to a pole."""
    unstable = (changes > _UNSTABLE * size) & (iterations > 0) & ~memory.cautious
    return memory.damping == 0, unstable, (poles > 0) & (memory.uphill > 0)
