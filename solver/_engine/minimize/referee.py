"""Decides, on the host, which batch elements take a step and which stop."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .model import Direction, Model
from .policies import Trial
from .progress import RUNNING_CODE, Method, Progress, Stop, all_to_host

_any = np.count_nonzero  # On the few values of a small batch, several times quicker than the method.


def convergence(
    absolute: float, relative: float, usable: np.ndarray, before: np.ndarray, change: np.ndarray, cost: np.ndarray
) -> np.ndarray:
    """For each batch element, the `Stop` of the tolerance that it meets, or RUNNING."""
    stop = np.zeros(len(cost), np.int64)
    if relative:
        stop[usable & (change < relative * np.abs(before))] = Stop.SMALL_RELATIVE_CHANGE
        stop[usable & (cost == 0)] = Stop.SMALL_COST
    if absolute:
        stop[usable & (change < absolute)] = Stop.SMALL_CHANGE
        stop[usable & (np.abs(cost) < absolute)] = Stop.SMALL_COST
    return stop


class Ruling(NamedTuple):
    accepted: np.ndarray
    control: np.ndarray  # The policy's, for the next step.


class Referee:
    """On a small batch its time goes with the number of NumPy calls, so it skips whatever concerns no element."""

    def __init__(self, method: Method, progress: Progress) -> None:
        self.method, self.progress = method, progress
        batch = progress.problem.batch
        self.rounding = np.full(batch, 8 * torch.finfo(progress.values[0].dtype).eps)  # Of a cost, relative to it.
        self.residuals = progress.problem.plan.residuals
        self.may_converge = bool(method.absolute_tolerance or method.relative_tolerance)
        self.zeros = np.zeros(batch)
        self.unmoved = np.full(batch, self.may_converge)
        self.stalled = np.zeros(batch, bool)  # Some step has failed to lower the cost, so its round-off matters.

    def rule(self, running: np.ndarray, model: Model, direction: Direction, step: Tensor, cost: Tensor) -> Ruling:
        """Judges a step that leads to `cost`, and enters the outcome in the progress. Call it without gradients."""
        method, progress, before = self.method, self.progress, self.progress.cost
        after, size, solved, predicted, marked, restraint, noise = self._fetch(model, direction, step, cost)
        usable, resolution = np.isfinite(after + size) & solved, self.rounding * before
        if noise is not None:
            noise = noise * self.stalled
            resolution += 8 * np.sqrt(noise * before / self.residuals)  # The residuals' errors add at random.
        actual = before - after
        magnitude = np.abs(actual)
        # A rise within round-off is not recorded, so that many of them cannot add up.
        visible, fell = magnitude > resolution, actual > self.zeros
        trial = Trial(usable, before, actual, magnitude * visible, predicted, marked, restraint, resolution)
        verdict = method.policy.judge(progress.state, trial)
        accepted = verdict.accepted & usable & running

        stop = np.zeros(len(before), np.int64)
        if self.may_converge:
            stop = self._converged(trial, verdict.change, np.where(accepted, after, before), noise)
            if _any(self.unmoved):
                # An element that starts at its optimum still takes one step, or unrolling would give it no gradient.
                slack = resolution if noise is None else 4 * noise + resolution
                harmless = -actual <= np.maximum(slack, method.tolerance(before))
                accepted |= running & self.unmoved & (stop > RUNNING_CODE) & harmless
                self.unmoved &= ~accepted
        if self.may_converge or method.policy.survives_overflow:
            self.stalled |= running & usable & ~fell
        if _any(usable) < len(usable):
            self._note_failures(stop, running, usable, solved, np.isfinite(size), direction.singular)

        progress.cost = np.where(accepted & (fell | visible), after, before)
        progress.iterations += running
        if progress.iteration + 1 >= method.max_iterations:
            stop[(stop == RUNNING_CODE) & (progress.iterations >= progress.allowed)] = Stop.ITERATION_LIMIT
        if _any(stop):
            progress.stop[running] = stop[running]
        return Ruling(accepted, verdict.control)

    def waves_through(self, cost: np.ndarray) -> bool:
        """In place of `rule`, while all elements run and take every step: enters a step that is sure to stop none."""
        method, progress, before = self.method, self.progress, self.progress.cost
        after = cost.astype(np.float64, copy=False)
        actual, resolution = before - after, self.rounding * before
        if not math.isfinite(np.add.reduce(actual)):
            return False
        if self.may_converge:
            least = np.maximum(method.tolerance(np.abs(before)), np.abs(resolution))
            if _any(actual <= least) or _any(np.abs(after) <= method.absolute_tolerance):
                return False
        progress.cost = np.where((actual > self.zeros) | (np.abs(actual) > resolution), after, before)
        progress.iteration += 1
        return True

    def catch_up(self) -> None:
        """Completes the entries for the steps that were waved through, which were the solve's first."""
        if done := self.progress.iteration:
            self.progress.iterations += done
            self.unmoved[:] = False
            if done == self.method.max_iterations:
                self.progress.stop[:] = Stop.ITERATION_LIMIT

    def _fetch(self, model: Model, direction: Direction, step: Tensor, cost: Tensor) -> list[Any]:
        """All that the host needs to know of a step, in the iteration's one transfer."""
        bounds, straight = model.problem.bounds, step if direction.tangent is None else direction.tangent
        straight = bounds.clip(model.values, straight) if bounds else straight
        return all_to_host(
            cost,
            (model.gradient + model.diagonal).amax(1),  # Finite if the model is.
            direction.ok,
            self.method.policy.predict(model, self.progress.state, straight),
            direction.marked,
            direction.restraint,
            model.round_off() if _any(self.stalled) else None,
        )

    def _converged(self, trial: Trial, change: np.ndarray, cost: np.ndarray, noise: np.ndarray | None) -> np.ndarray:
        absolute, relative = self.method.absolute_tolerance, self.method.relative_tolerance
        stop = convergence(absolute, relative, trial.usable, trial.cost, change, cost)
        if noise is not None:
            stop[trial.usable & (trial.actual <= 0) & (change < 4 * noise) & (stop == RUNNING_CODE)] = Stop.ROUND_OFF
        return stop

    def _note_failures(
        self,
        stop: np.ndarray,
        running: np.ndarray,
        usable: np.ndarray,
        solved: np.ndarray,
        finite: np.ndarray,
        singular: Tensor | None,
    ) -> None:
        if not self.method.policy.survives_overflow:
            stop[~usable] = Stop.BAD_STEP
        if not self.method.policy.survives_singularity:
            stop[~solved] = Stop.SINGULAR
        stop[~finite] = Stop.BAD_JACOBIAN
        self.progress.tainted |= not finite.all()
        if singular is not None:
            for element in np.flatnonzero(running & (stop == Stop.SINGULAR)):
                self.progress.singular[int(element)] = singular[element].clone()
