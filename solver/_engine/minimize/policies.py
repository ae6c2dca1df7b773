"""Step policies: each proposes a step from the model, and is then told what the step achieved.

A policy's decisions are piecewise constant in the problem's data. They are therefore made on the host, and an
unrolled solve has exact derivatives without passing through them.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .model import Damping, Direction, LinearSolver, Model


class State(NamedTuple):
    control: np.ndarray  # (B, any): what the policy adapts
    scale: Tensor | None = None  # (B, N): what it remembers of the models at which it took a step


class Trial(NamedTuple):
    """What a step achieved, for each batch element."""

    usable: np.ndarray  # The system was solved, and the new cost is finite.
    cost: np.ndarray  # Before the step.
    actual: np.ndarray  # The decrease of the cost.
    seen: np.ndarray  # Its size, where that is more than round-off.
    predicted: Any  # The decrease of the model, if the policy predicts one.
    marked: Any  # The policy's own mark on the step, if it makes any.
    restraint: Any  # As in `Direction`.
    resolution: np.ndarray  # The change that round-off alone can make to the cost.

    @property
    def gain(self) -> np.ndarray:
        # Where the cost cannot judge a step, the model is trusted: it resolves twice as many digits of the solution.
        blind = (np.abs(self.predicted) <= self.resolution) & (self.actual >= -self.resolution)
        gain = self.actual / self.predicted
        gain[~(self.predicted > 0)] = -np.inf
        gain[blind & (np.abs(gain - 1) > 0.1)] = 0.5  # The resolution is a bound, and a close match shows it too high.
        gain[~self.usable] = -np.inf
        return gain


class Verdict(NamedTuple):
    accepted: np.ndarray
    change: np.ndarray  # How much the cost may still change: what the tolerances are held against.
    control: np.ndarray


def _column(values: np.ndarray, like: Tensor) -> Tensor:
    return torch.from_numpy(values[:, None].copy()).to(like.device, like.dtype, non_blocking=True)


def _change(trial: Trial, accepted: np.ndarray) -> np.ndarray:
    """A rejected step ends a solve only if the model, too, has nothing left to offer."""
    return np.where(accepted, trial.seen, np.maximum(trial.seen, np.abs(trial.predicted)))


class Policy:
    """Gauss-Newton: the undamped step, always taken."""

    # After such trouble, does it propose another step? Otherwise that batch element fails.
    survives_overflow = False
    survives_singularity = False

    def start(self, batch: int) -> State:
        return State(np.ones((batch, 1)))

    def propose(self, model: Model, state: State, solve: LinearSolver) -> tuple[Direction, Tensor | None]:
        """The step, and the next state's `scale`."""
        return solve(model, self.damping_of(model, state)), None

    def damping_of(self, model: Model, state: State) -> Damping | None:
        return None

    def predict(self, model: Model, state: State, step: Tensor) -> Tensor | None:
        return None

    def judge(self, state: State, trial: Trial) -> Verdict:
        return Verdict(trial.usable, trial.seen, state.control)


class _Predicting(Policy):
    survives_overflow = True

    def predict(self, model: Model, state: State, step: Tensor) -> Tensor | None:
        return model.decrease(step)


class Backtracking(_Predicting):
    """Gauss-Newton, with the step halved until the cost falls by a fraction of the prediction (Armijo's rule)."""

    def propose(self, model: Model, state: State, solve: LinearSolver) -> tuple[Direction, Tensor | None]:
        direction = solve(model, None)
        return direction._replace(delta=direction.delta * _column(state.control[:, 0], model.gradient)), None

    def judge(self, state: State, trial: Trial) -> Verdict:
        length = state.control[:, 0]
        accepted = trial.gain > 1e-4
        change = np.maximum(trial.seen, np.abs(trial.predicted) / length)
        return Verdict(accepted, change, np.where(accepted, 1.0, np.maximum(length / 2, 1e-30))[:, None])


@dataclass(frozen=True, eq=False)
class LevenbergMarquardt(_Predicting):
    """Damping that follows the gain ratio, in proportion to the diagonal of JᵀJ.

    The scale of a coordinate falls by at most a factor of four a step, and only while the damping is light. The bare
    diagonal lets a parameter run off to where it no longer matters, and stalls where a residual has a minimum of its
    own. Its running maximum (Moré's choice) strands a parameter whose effect rightly shrinks.

    Along a gauge, a step is the gradient's round-off over the damping. Below the dtype's epsilon the point drifts, and
    unrolled gradients explode. A plain factor fails there, which raises the damping again. With an extended one it goes
    so low only while some mode that is not flat needs that; a fixed floor would stall long chains, and their gradients.

    With `bends`, steps follow the curvature of the residuals (Transtrum and Sethna's geodesic acceleration). That
    takes one more evaluation and solve, and gets through the narrow valleys of small fits.
    """

    damping: Tensor | float  # (B or 1, 1), the starting value
    initial: np.ndarray  # The same on the host, (B or 1,).
    epsilon: float  # Of the dtype.
    bends: bool

    survives_singularity = True

    def start(self, batch: int) -> State:
        # The multiple of `damping`, its growth at the next rejection, and the highest cost so far.
        return State(np.full((batch, 3), [1.0, 2.0, 0.0]))

    def propose(self, model: Model, state: State, solve: LinearSolver) -> tuple[Direction, Tensor | None]:
        scale = model.diagonal if state.scale is None else torch.maximum(model.diagonal, state.scale)
        # A coordinate that nothing touches has no gradient either, so any scale leaves it alone.
        metric = scale.masked_fill(scale == 0, 1)
        strength, level = self.damping * _column(state.control[:, 0], scale), state.control[:, 0] * self.initial
        direction = solve(model, Damping(strength, metric))
        if direction.extended and direction.resolve is not None and level.min() < 100 * self.epsilon:
            direction = direction._replace(restraint=model.restraint(direction.resolve, strength * metric))
        memory = scale * _column(np.where(level < 1e-3, 0.25, 1.0), scale)
        return self._bent(model, direction, metric) if self.bends else direction, memory

    def _bent(self, model: Model, direction: Direction, metric: Tensor) -> Direction:
        def bend(step: Tensor) -> Tensor:
            assert direction.resolve is not None
            return -0.5 * direction.resolve(model.jacobian.rmatvec(model.second_derivative(step)))

        tangent = direction.delta
        with torch.no_grad():
            correction = bend(tangent)
            gentle = (metric * correction.square()).sum(1) <= 0.375**2 * (metric * tangent.square()).sum(1)
            # Near the optimum the difference is round-off.
            squares = sum(r.square().sum((1, 2)) for r in model.residuals)
            used = (gentle & (-(model.gradient * tangent).sum(1) > self.epsilon**0.5 * squares))[:, None]
        if tangent.requires_grad:  # Again, without the steps whose difference may not be finite.
            correction = bend(torch.where(used, tangent, 0))
        return direction._replace(delta=tangent + torch.where(used, correction, 0), tangent=tangent, marked=~gentle)

    def judge(self, state: State, trial: Trial) -> Verdict:
        multiple, growth, highest = state.control.T
        highest = np.fmax(highest, trial.cost)
        gain = trial.gain
        if trial.marked is not None:
            # A step that bends sharply may lower the cost and still land on a plateau. Small ones are no such danger.
            gain[trial.marked & (trial.predicted > self.epsilon**0.5 * highest)] = -np.inf
        accepted = gain > 1e-3
        # Heavy damping makes any step small; dividing it out keeps that from passing for convergence.
        choke = np.maximum(1, multiple * self.initial)
        change = np.maximum(trial.seen, np.abs(trial.predicted) * choke)
        factor = np.where(gain > 0.75, 0.1, np.where(gain > 0.25, 1.0, np.where(accepted, 2.0, growth)))
        if not self.bends:  # A long chain's soft modes need the damping gone. After a bent step, this gain means less.
            factor[np.abs(gain - 1) < 0.01] = 0.01
        least = self.epsilon**2 / self.initial
        if trial.restraint is not None:
            soft = trial.restraint > np.maximum(1e-4, 100 * self.epsilon**2 / (multiple * self.initial))
            least = np.where(soft, least, np.minimum(multiple, self.epsilon / self.initial))
        multiple = (multiple * factor).clip(least, self.epsilon**-2 / self.initial)
        growth = np.where(accepted, 2.0, np.minimum(2 * growth, 1e6))
        return Verdict(accepted, change, np.array([multiple, growth, highest]).T)


@dataclass(frozen=True, eq=False)
class ClassicLevenbergMarquardt(Policy):
    """Theseus's rule: fixed damping with every step taken, or damping moved by fixed ratios."""

    damping: Tensor | float
    initial: np.ndarray
    adaptive: bool
    ellipsoidal: bool
    floor: float
    down: float
    up: float
    accept: float

    def __post_init__(self) -> None:
        vars(self).update(survives_overflow=self.adaptive, survives_singularity=self.adaptive)

    def damping_of(self, model: Model, state: State) -> Damping:
        strength = self.damping * _column(state.control[:, 0], model.gradient) if self.adaptive else self.damping
        return Damping(strength, model.diagonal, self.floor) if self.ellipsoidal else Damping(strength)

    def predict(self, model: Model, state: State, step: Tensor) -> Tensor | None:
        if not self.adaptive:
            return None
        added = model.added_diagonal(self.damping_of(model, state)._replace(floor=0.0))
        assert added is not None
        return 0.5 * (step * (step * added - model.gradient)).sum(1)

    def judge(self, state: State, trial: Trial) -> Verdict:
        if not self.adaptive:
            return super().judge(state, trial)
        accepted = trial.gain > self.accept
        multiple = state.control[:, 0] * np.where(accepted, 1 / self.down, self.up)
        multiple = np.clip(multiple, 1e-7 / self.initial, 1e7 / self.initial)
        return Verdict(accepted, _change(trial, accepted), multiple[:, None])


@dataclass(frozen=True)
class Dogleg(_Predicting):
    """Powell's dogleg in a Euclidean trust region, whose radius is the control."""

    radius: float
    accept: float
    shrink_below: float
    expand_above: float
    shrink: float
    expand: float
    smallest: float
    largest: float

    def start(self, batch: int) -> State:
        return State(np.full((batch, 1), float(self.radius)))

    def propose(self, model: Model, state: State, solve: LinearSolver) -> tuple[Direction, Tensor | None]:
        def dot(a: Tensor, b: Tensor) -> Tensor:
            return (a * b).sum(1, keepdim=True)

        direction, descent = solve(model, None), -model.gradient
        newton, limit = direction.delta, _column(state.control[:, 0] ** 2, descent)
        outside = dot(newton, newton) > limit
        # Each branch gets harmless arguments where it is not taken, or its derivative there would be NaN.
        cauchy = descent * dot(descent, descent) / torch.where(outside, model.curvature(descent)[:, None], 1)
        length = dot(cauchy, cauchy)
        short = outside & (length >= limit)
        bent, leg = outside & ~short, newton - cauchy
        a, b = torch.where(bent, dot(leg, leg), 1), dot(cauchy, leg)
        along = (torch.where(bent, b * b + a * (limit - length), 1).sqrt() - b) / a
        edge = torch.where(short, cauchy * (limit / torch.where(short, length, 1)).sqrt(), cauchy + along * leg)
        return direction._replace(delta=torch.where(outside, edge, newton), marked=outside[:, 0]), None

    def judge(self, state: State, trial: Trial) -> Verdict:
        gain = trial.gain
        accepted = gain >= self.accept
        # A good step that only the radius cut short says nothing about how near the optimum is.
        marked = False if trial.marked is None else trial.marked  # A user's own step has no mark.
        hemmed = marked & ((gain > self.expand_above) | (accepted & (trial.seen == 0)))
        factor = np.where(
            hemmed | (gain > self.expand_above), self.expand, np.where(gain < self.shrink_below, self.shrink, 1)
        )
        radius = np.clip(state.control[:, 0] * factor, self.smallest, self.largest)
        return Verdict(accepted, np.where(hemmed, np.inf, _change(trial, accepted)), radius[:, None])
