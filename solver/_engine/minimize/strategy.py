"""Step strategies: each computes a step from the model, and is then told what the step achieved.

A strategy changes its damping or radius by fixed factors, and not smoothly with the gain ratio. Its decisions are then
piecewise constant in the data, so an unrolled solve has exact derivatives without passing through them.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from solver._program import pointwise

from .linear import Step, StepSolver
from .model import Model, product
from .state import State
from .trial import Trial

SUFFICIENT_DECREASE = 1e-4  # The least gain ratio of a successful step: Armijo's constant.


class StepResult(NamedTuple):
    accepted: Tensor
    memory: Any
    exhausted: Any = False  # The step was rejected, and the next one would be the same.


@dataclass(frozen=True)
class Strategy:
    """Gauss-Newton: the undamped step, always taken. Strategies are compared by value, as constants of programs."""

    rejects: ClassVar[bool] = False  # It may reject a step, and then returns to its best point.
    needs_full_rank: ClassVar[bool] = True  # A singular system is a failure.
    keeps_scale: ClassVar[bool] = False  # It has a `State.scale`.

    def start(self, damping: Any) -> Any:
        """Its memory: a tuple of numbers or (B or 1, 1) tensors."""
        return ()

    def compute_step(self, model: Model, state: State, solve: StepSolver) -> Step:
        return solve(model, None)

    def predict(self, model: Model, state: State, delta: Tensor) -> Tensor:
        return model.decrease(delta)

    def update(self, memory: Any, trial: Trial) -> StepResult:
        """A pointwise function."""
        return StepResult(trial.valid, memory)


def learned_damping(damping: Tensor, inherited: Tensor, state: State) -> Tensor:
    """The damping, differentiated as a multiple of its starting value wherever it has `inherited` from that."""
    start = state.learnable.damping
    if not (isinstance(start, Tensor) and start.requires_grad and torch.is_grad_enabled()):
        return damping
    return torch.where(inherited, damping * (start / start.detach()), damping)


@pointwise
def _is_whole(length: Tensor) -> Tensor:
    return length >= 1


class LineSearchMemory(NamedTuple):
    step_length: Any


@dataclass(frozen=True)
class Backtracking(Strategy):
    """Gauss-Newton, with the step halved until the cost falls by a fraction of the prediction (Armijo's rule)."""

    rejects = True

    def start(self, damping: Any) -> LineSearchMemory:
        return LineSearchMemory(1.0)

    def compute_step(self, model: Model, state: State, solve: StepSolver) -> Step:
        step = solve(model, None)
        direction, whole = product(step.direction, length := state.strategy.step_length), _is_whole(length)
        return step._replace(direction=direction, undamped=step.undamped and whole)

    def update(self, memory: LineSearchMemory, trial: Trial) -> StepResult:
        accepted = trial.gain > SUFFICIENT_DECREASE
        # Were the length reset to one, a step to a point without a Jacobian would be tried again for ever.
        length = torch.where(accepted, (2 * memory.step_length).clamp(max=1), memory.step_length / 2)
        return StepResult(accepted, LineSearchMemory(length))
