"""Levenberg-Marquardt: the default rule for its damping, and Theseus's."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from solver._program import pointwise

from .geodesic import accelerated
from .linear import Damping, Step, StepSolver, added_diagonal
from .model import Model, dot
from .state import State
from .strategy import SUFFICIENT_DECREASE, Strategy, Verdict
from .trial import Trial


class DampingMemory(NamedTuple):
    damping: Any


def _learned(damping: Tensor, state: State) -> Tensor:
    """The damping, differentiated as the multiple of its starting value that it is."""
    start = state.learnable.damping
    if not (isinstance(start, Tensor) and start.requires_grad and torch.is_grad_enabled()):
        return damping
    return damping * (start / start.detach())


@pointwise
def _running_maximum(diagonal: Tensor, scale: Tensor) -> Tensor:
    return diagonal.maximum(scale)


@pointwise
def _metric(scale: Tensor) -> Tensor:
    """A coordinate that nothing touches has no gradient either, so any metric leaves it alone."""
    return torch.where(scale == 0, 1, scale)


@dataclass(frozen=True)
class LevenbergMarquardt(Strategy):
    epsilon: float
    geodesic: bool = False

    rejects, needs_full_rank, keeps_scale = True, False, True

    def start(self, damping: Any) -> Any:
        return DampingMemory(damping)

    def rescale(self, diagonal: Tensor, scale: Tensor) -> Tensor:
        return _running_maximum(diagonal, scale)

    def compute_step(self, model: Model, state: State, solve: StepSolver) -> Step:
        assert state.scale is not None
        metric = _metric(state.scale)
        step = solve(model, Damping(_learned(state.strategy.damping, state), metric))
        return accelerated(model, step, metric) if self.geodesic else step

    def update(self, memory: Any, trial: Trial) -> Verdict:
        accepted = trial.gain > SUFFICIENT_DECREASE
        return Verdict(accepted, DampingMemory(torch.where(accepted, memory.damping / 10, memory.damping * 10)))


@dataclass(frozen=True)
class FixedDamping(Strategy):
    """Theseus's default: every step is taken."""

    ellipsoidal: bool
    floor: float

    needs_full_rank = False

    def _damping(self, model: Model, strength: Any) -> Damping:
        return Damping(strength, model.diagonal, self.floor) if self.ellipsoidal else Damping(strength)

    def compute_step(self, model: Model, state: State, solve: StepSolver) -> Step:
        return solve(model, self._damping(model, state.learnable.damping))


@dataclass(frozen=True)
class AdaptiveDamping(FixedDamping):
    """Theseus's adaptive rule, with its limits and its prediction."""

    down: float
    up: float
    accept: float
    smallest: float = 1e-7
    largest: float = 1e7

    rejects = True

    def start(self, damping: Any) -> DampingMemory:
        return DampingMemory(damping)

    def compute_step(self, model: Model, state: State, solve: StepSolver) -> Step:
        return solve(model, self._damping(model, _learned(state.strategy.damping, state)))

    def predict(self, model: Model, state: State, delta: Tensor) -> Tensor:
        added = added_diagonal(self._damping(model, state.strategy.damping)._replace(floor=0.0), model.diagonal)
        return dot(delta, _damped_slope(delta, added, model.descent), 0.5)

    def update(self, memory: DampingMemory, trial: Trial) -> Verdict:
        accepted, damping = trial.gain > self.accept, memory.damping
        changed = torch.where(accepted, damping / self.down, damping * self.up).clamp(self.smallest, self.largest)
        return Verdict(accepted, DampingMemory(changed), ~accepted & (changed == damping))


@pointwise
def _damped_slope(delta: Tensor, added: Tensor, descent: Tensor) -> Tensor:
    return delta * added + descent
