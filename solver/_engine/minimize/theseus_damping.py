"""Theseus's two rules for the damping of Levenberg-Marquardt."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from solver._program import pointwise

from .linear import Damping, Step, StepSolver, added_diagonal
from .model import Model, dot
from .state import State
from .strategy import StepResult, Strategy, learned_damping
from .trial import Trial


class DampingMemory(NamedTuple):
    damping: Any
    inherited: Any  # bool: it has met neither limit, and so has a gradient in the damping that was given.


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
        return DampingMemory(damping, True)

    def compute_step(self, model: Model, state: State, solve: StepSolver) -> Step:
        damping, inherited = state.strategy
        return solve(model, self._damping(model, learned_damping(damping, inherited, state)))

    def predict(self, model: Model, state: State, delta: Tensor) -> Tensor:
        added = added_diagonal(self._damping(model, state.strategy.damping)._replace(floor=0.0), model.diagonal)
        return dot(delta, _damped_slope(delta, added, model.equations.gradient), 0.5)

    def update(self, memory: DampingMemory, trial: Trial) -> StepResult:
        accepted, damping = trial.gain > self.accept, memory.damping
        wanted = torch.where(accepted, damping / self.down, damping * self.up)
        changed = wanted.clamp(self.smallest, self.largest)
        memory = DampingMemory(changed, memory.inherited & (changed == wanted))
        return StepResult(accepted, memory, ~accepted & (changed == damping))


@pointwise
def _damped_slope(delta: Tensor, added: Tensor, gradient: Tensor) -> Tensor:
    return delta * added - gradient
