"""The one minimisation loop. Each batch element has its own damping, acceptance and stopping."""

from __future__ import annotations

import enum
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .model import Direction, LinearSolver, Model
from .plan import Point, select
from .policies import Policy, State, Trial
from .problem import Problem


class Stop(enum.IntEnum):
    """Why a batch element stopped. Failures are negative."""

    RUNNING = 0
    SMALL_COST = 1
    SMALL_CHANGE = 2
    SMALL_RELATIVE_CHANGE = 3
    ITERATION_LIMIT = 4
    BAD_START = -1
    BAD_JACOBIAN = -2
    SINGULAR = -3
    BAD_STEP = -4
    INFEASIBLE = -5


@dataclass(frozen=True, eq=False)
class Method:
    """How to step, and when to stop."""

    policy: Policy
    solve: LinearSolver
    max_iterations: int
    absolute_tolerance: float
    relative_tolerance: float
    step_size: Tensor | float = 1.0  # (B or 1, 1)
    transform: Callable[[Tensor, int], Tensor] | None = None  # Of each step and its iteration.
    constant_directions: bool = False  # Gradients pass through the retractions alone.


class Step(NamedTuple):
    """What it takes to repeat an iteration."""

    iteration: int
    problem: Problem
    point: Point
    state: State
    accepted: np.ndarray


@dataclass(eq=False)
class Progress:
    """Where a solve stands. The arrays have one entry for each batch element."""

    problem: Problem
    point: Point
    cost: np.ndarray
    initial_cost: np.ndarray
    stop: np.ndarray
    iterations: np.ndarray
    iteration: int = 0  # How many the batch has finished.
    delta: Tensor | None = None  # The latest direction.
    singular: dict[int, Tensor] = field(default_factory=dict)  # For an element that failed so, the (N,) mask.
    tainted: bool = False  # Some element's model was not finite, so its graph must not be differentiated.
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    _clock: float = field(default_factory=time.perf_counter)

    @property
    def failed(self) -> np.ndarray:
        return self.stop < 0

    def clock(self, phase: str) -> None:
        """Books the time since the last call."""
        before, self._clock = self._clock, time.perf_counter()
        self.seconds[phase] += self._clock - before


Observer = Callable[[Progress], tuple[Problem, Point] | None]
"""Is called at the start and after each iteration. It may give another problem and point to go on with."""


def to_host(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().numpy().astype(np.float64)


def to_device(array: np.ndarray, like: Tensor) -> Tensor:
    return torch.from_numpy(array).to(like.device, non_blocking=True)


def measure(problem: Problem, point: Point) -> np.ndarray:
    with torch.no_grad():
        return to_host(problem.cost(point))


def feasible(problem: Problem, point: Point) -> Point:
    return problem.limits.project(point) if problem.limits else point


def begin(problem: Problem, start: Point) -> Progress:
    point = feasible(problem, start)
    cost = measure(problem, point)
    stop = np.where(np.isfinite(cost), Stop.RUNNING, Stop.BAD_START)
    return Progress(problem, point, cost, cost, stop, np.zeros(problem.batch, np.int64), tainted=bool(stop.any()))


def scaled(method: Method, direction: Direction, iteration: int) -> Tensor:
    step = direction.delta
    if isinstance(method.step_size, Tensor):
        step = step.nan_to_num(0, 0, 0) * method.step_size
    elif method.step_size != 1:
        step = step * method.step_size
    return step if method.transform is None else method.transform(step, iteration)


def iterate(progress: Progress, method: Method, observe: Observer | None, log: Callable[[Step], None] | None) -> None:
    """Iterates until no element is running. With gradients enabled, the graph covers every accepted step."""
    policy, state = method.policy, method.policy.start(progress.problem.batch)
    graph = torch.is_grad_enabled()
    model: Model | None = None
    while True:
        running = progress.stop == Stop.RUNNING
        progress.stop[running & (progress.iterations >= method.max_iterations)] = Stop.ITERATION_LIMIT
        running &= progress.iterations < method.max_iterations
        if not running.any():
            return
        problem, point = progress.problem, progress.point
        with torch.set_grad_enabled(graph and not method.constant_directions):
            if model is None:
                model = Model.at(problem, point)
                progress.clock("residuals and Jacobians")
            direction, scale = policy.propose(model, state, method.solve)
            progress.clock("linear solver")
        step = scaled(method, direction, progress.iteration)
        candidate = feasible(problem, problem.retract(point, step))
        cost, predicted, solved, finite = _assess(policy, model, state, direction, step, candidate)

        with np.errstate(all="ignore"):
            trial = Trial(solved & finite & np.isfinite(cost), progress.cost, progress.cost - cost, predicted)
            verdict = policy.judge(state, trial)
            accepted = verdict.accepted & trial.usable & running
            progress.cost = np.where(accepted, cost, progress.cost)
            stop = _stopping(method, trial, verdict.change, progress.cost, solved, finite)
        progress.stop[running] = stop[running]
        progress.iterations += running
        progress.tainted |= not finite.all()
        if direction.singular is not None and not solved.all():
            for element in np.flatnonzero(running & (stop == Stop.SINGULAR)):
                progress.singular[int(element)] = direction.singular[element].clone()

        if accepted.any():
            if log is not None:
                log(Step(progress.iteration, problem, point, state, accepted))
            progress.point = candidate if accepted.all() else partly_moved(problem, point, step, candidate, accepted)
            model = None
        state = State(np.where(running[:, None], verdict.control, state.control), scale)
        progress.iteration += 1
        progress.delta = direction.delta
        progress.clock("trial steps")
        if observe is not None:
            changed = observe(progress)
            if changed is not None:
                progress.problem, progress.point, model = changed[0], feasible(*changed), None
                progress.cost = measure(progress.problem, progress.point)
            progress.clock("callbacks")


def _assess(
    policy: Policy, model: Model, state: State, direction: Direction, step: Tensor, candidate: Point
) -> tuple[np.ndarray, ...]:
    """The new cost, the predicted decrease, whether the system was solved, and whether the model is finite.

    They reach the host together, in the iteration's only synchronisation.
    """
    problem = model.problem
    with torch.no_grad():
        cost = problem.cost(candidate)
        predicted = policy.predict(model, state, problem.limits.clip(model.point, step) if problem.limits else step)
        size = (model.gradient + model.diagonal).amax(1)
        table = to_host(torch.stack([cost, cost if predicted is None else predicted, direction.ok.to(cost), size]))
    return table[0], table[1], table[2] > 0, np.isfinite(table[3])


def _stopping(
    method: Method, trial: Trial, change: np.ndarray, cost: np.ndarray, solved: np.ndarray, finite: np.ndarray
) -> np.ndarray:
    stop = np.zeros(len(cost), np.int64)
    if method.relative_tolerance:
        stop[trial.usable & (change < method.relative_tolerance * np.abs(trial.cost))] = Stop.SMALL_RELATIVE_CHANGE
        stop[trial.usable & (cost == 0)] = Stop.SMALL_COST
    if method.absolute_tolerance:
        stop[trial.usable & (change < method.absolute_tolerance)] = Stop.SMALL_CHANGE
        stop[trial.usable & (np.abs(cost) < method.absolute_tolerance)] = Stop.SMALL_COST
    if not trial.usable.all():
        if not method.policy.survives_overflow:
            stop[~trial.usable] = Stop.BAD_STEP
        if not method.policy.survives_singularity:
            stop[~solved] = Stop.SINGULAR
        stop[~finite] = Stop.BAD_JACOBIAN
    return stop


def partly_moved(problem: Problem, point: Point, step: Tensor, candidate: Point, accepted: np.ndarray) -> Point:
    mask = to_device(accepted, step)
    if step.requires_grad or any(x.requires_grad for x in point):
        # A rejected step may be huge, and the zero cotangent that `select` gives it would not stop a NaN.
        candidate = feasible(problem, problem.retract(point, step.masked_fill(~mask[:, None], 0)))
    return select(mask, candidate, point)
