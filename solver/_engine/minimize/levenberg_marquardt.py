"""Levenberg-Marquardt: the step solves (JᵀJ + damping·D) h = −g, with the D of `scaling.py`.

The damping rises after a poor step and falls after a good one (Marquardt, 1963). A tiny one is dropped
(Fletcher, 1971): along a gauge, a step would be the gradient's round-off divided by that damping. A float64 factor of a
large float32 problem also resolves modes so soft that the same happens with no damping. So once an undamped step has
been rejected there, the damping may be as tiny as that factor can resolve.

An element starts bold: `watchdog.py` lets some of its steps go uphill. That is fatal where a parameter can run off to a
plateau, as a decay rate can. So a bold step that unsettles the diagonal of JᵀJ is taken back, and the element is
cautious from then on: it only goes downhill, with geodesic acceleration, which rejects the steps that curve too much.
After a rejection, and until its damping is light, it also stops short of bounds.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from solver._program import pointwise

from .geodesic import accelerated
from .linear import Damping, Step, StepSolver, short_of_bounds
from .model import Model
from .scaling import LIGHT_DAMPING, Change, rescaled
from .state import History, State
from .strategy import SUFFICIENT_DECREASE, StepResult, Strategy, learned_damping
from .trial import EXACT_GAIN, Trial
from .watchdog import Watchdog, has_diverged

INITIAL_DAMPING = 1e-6
_POOR_GAIN, _GOOD_GAIN = 0.25, 0.75
_RAISE, _LOWER = 10.0, 0.2  # Not each other's inverse, so that the damping cannot cycle between two values.
_DROP = 1e-3  # After an exact gain, which shows a linear problem, whose soft modes want no damping.
_FAR_RISE = 1e6  # Of the cost in the first step. An excursion from so far could take up the whole of a short solve.
# The least damping after a first step that was too bold and gained nothing. After one that did gain, so heavy a damping
# would share out a large error in one parameter, such as a baseline, among all the others.
_FAR_DAMPING = 0.1
# Powers of epsilon.
_DROPPED_BELOW = 2 / 3  # A smaller damping becomes zero, well before round-off over the damping could make a step.
_LARGEST_DAMPING = -2  # A step is then far below the round-off of any value.
_NEGLIGIBLE_GAIN = 1 / 2  # Of the starting cost. A step that gains less is no danger, however it curves.


class Memory(NamedTuple):
    damping: Any
    restart: Any  # The last damping above zero at a best point. A rejection raises it.
    cautious: Any  # bool: steps must go downhill, and are accelerated.
    watchdog: Watchdog = Watchdog()
    initial_cost: Any = 0.0
    inherited: Any = True  # bool: the damping is still a multiple of the one that was given, and so has a gradient.
    needs_damping: Any = False  # bool: an undamped step has been rejected.


@dataclass(frozen=True)
class LevenbergMarquardt(Strategy):
    epsilon: float
    accelerates: bool = True  # When it is cautious.
    starts_cautious: bool = False

    rejects, needs_full_rank, keeps_scale = True, False, True

    def start(self, damping: Any) -> Memory:
        return Memory(damping, damping, self.starts_cautious)

    def compute_step(self, model: Model, state: State, solve: StepSolver) -> Step:
        assert state.scale is not None
        memory = state.strategy
        scale, metric, change = rescaled(model.diagonal, state.scale, memory.damping, state.history.accepted)
        undamped, short, taken_back, ran_off, at_pole = _flags(memory, state.history, change)
        damping = Damping(learned_damping(memory.damping, memory.inherited, state), metric)
        step = short_of_bounds(solve, model, damping, short)
        step = step._replace(
            direction=_reflected(step.direction, memory.watchdog),
            undamped=step.decrement is not None and undamped,
            scale=scale,
            taken_back=taken_back,
            ran_off=ran_off,
            at_pole=at_pole,
        )
        return accelerated(model, step, metric, memory.cautious) if self.accelerates else step

    def update(self, memory: Memory, trial: Trial) -> StepResult:
        """A step is one of three kinds, which sets the next damping.

        success   It finds a new best point. The damping rises after a poor gain, and falls after a good one.
        uphill    It finds none, but the watchdog lets it pass, and gives the damping.
        rejected  The solve returns to its best point. The damping rises from what it was there.
        """
        watchdog, initial_cost = memory.watchdog, memory.initial_cost.maximum(trial.best_cost)
        at_start = trial.best_cost == initial_cost
        overshot = has_diverged(trial) | (trial.new_cost > _FAR_RISE * trial.cost)
        first_step_diverged = at_start & trial.from_best & ~watchdog.has_failed & overshot
        cautious = memory.cautious | ~trial.valid | first_step_diverged
        success = self._succeeds(trial, initial_cost)
        uphill = ~success & ~cautious & watchdog.allows(trial)

        restart = torch.where(trial.from_best & (memory.damping > 0), memory.damping, memory.restart)
        raised = (restart * _RAISE).clamp(self.epsilon, self.epsilon**_LARGEST_DAMPING)
        far = at_start & cautious & ~memory.cautious & (trial.cost >= trial.best_cost) & (raised < _FAR_DAMPING)
        if_success = torch.where(trial.gain < _POOR_GAIN, raised, self._lowered(memory, trial, cautious))
        if_uphill = watchdog.damping(INITIAL_DAMPING, memory.damping * _LOWER)
        # A light damping hardly shortens a step, so after one that curved too much it rises twice.
        twice = cautious & trial.too_curved & (raised < LIGHT_DAMPING)
        if_rejected = torch.where(far, _FAR_DAMPING, torch.where(twice, raised * _RAISE, raised))
        damping = torch.where(success, if_success, torch.where(uphill, if_uphill, if_rejected))

        inherited = memory.inherited & ~far & ~(uphill & watchdog.has_failed)
        needs_damping = memory.needs_damping | ((memory.damping == 0) & ~success & ~uphill)
        watchdog = watchdog.after(trial, success, uphill)
        memory = Memory(damping, restart, cautious, watchdog, initial_cost, inherited, needs_damping)
        return StepResult(success | uphill, memory)

    def _succeeds(self, trial: Trial, initial_cost: Tensor) -> Tensor:
        too_curved = trial.too_curved & (trial.predicted > self.epsilon**_NEGLIGIBLE_GAIN * initial_cost)
        # An excursion must beat the best point, since a bound can lead it back there for ever.
        to_beat = torch.where(trial.from_best, trial.best_cost, trial.best_cost - trial.resolution)
        return (trial.gain > SUFFICIENT_DECREASE) & (trial.reached <= to_beat) & ~too_curved

    def _lowered(self, memory: Memory, trial: Trial, cautious: Tensor) -> Tensor:
        damping = memory.damping
        lowered = torch.where(trial.gain > _GOOD_GAIN, damping * _LOWER, damping)
        # Below the noise caution has nothing to guard, and only an undamped step can show convergence.
        exact = ((trial.gain - 1).abs() < EXACT_GAIN) & (~cautious | trial.below_noise)
        # A heavy damping leads to the nearest minimum, however poor, so it goes quickly while nothing has gone wrong.
        needless = (trial.gain > _GOOD_GAIN) & (damping > LIGHT_DAMPING) & ~cautious & ~memory.watchdog.has_failed
        lowered = torch.where(exact | needless, damping * _DROP, lowered)
        least = torch.where(memory.needs_damping, trial.factor_epsilon**_DROPPED_BELOW, self.epsilon**_DROPPED_BELOW)
        return torch.where(lowered < least, 0, lowered)


@pointwise
def _reflected(direction: Tensor, watchdog: Watchdog) -> Tensor:
    return torch.where(watchdog.reflects, 2 * direction, direction)


@pointwise
def _flags(memory: Memory, history: History, change: Change) -> tuple[Tensor, ...]:
    """`Step.undamped`; whether the step stops short of bounds; `Step.taken_back`, `Step.ran_off` and `Step.at_pole`."""
    taken_back = change.is_unstable & (history.iterations > 0) & ~memory.cautious
    short = memory.cautious & ((memory.damping >= LIGHT_DAMPING) | ~history.accepted)
    return memory.damping == 0, short, taken_back, change.ran_off, change.at_pole & (memory.watchdog.uphill > 0)
