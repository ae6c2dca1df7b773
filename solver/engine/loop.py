"""The one minimisation loop. Each batch element has its own damping, acceptance and stopping."""

from __future__ import annotations

import enum
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .model import Direction, LinearSolver, Model
from .plan import Point, select
from .policies import Policy, State, Trial
from .problem import Problem, total


class Stop(enum.IntEnum):
    """Why a batch element stopped. Failures are negative."""

    RUNNING = 0
    SMALL_COST = 1
    SMALL_CHANGE = 2
    SMALL_RELATIVE_CHANGE = 3
    ROUND_OFF = 4
    ITERATION_LIMIT = 5
    BAD_START = -1
    BAD_JACOBIAN = -2
    SINGULAR = -3
    BAD_STEP = -4
    INFEASIBLE = -5


_RUNNING = int(Stop.RUNNING)  # NumPy compares with an enum member several times more slowly.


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
    constraint_tolerance: float = 0.0
    constant_directions: bool = False  # Gradients pass through the retractions alone.

    def tolerance(self, cost: np.ndarray) -> np.ndarray:
        return np.maximum(self.absolute_tolerance, self.relative_tolerance * cost)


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
    allowed: np.ndarray  # The count of iterations at which an element stops.
    state: State
    unpenalised: np.ndarray | None = None  # Under constraints, the cost without their terms.
    iteration: int = 0  # How many the batch has finished.
    delta: Tensor | None = None  # The latest direction.
    singular: dict[int, Tensor] = field(default_factory=dict)  # For an element that failed so, the (N,) mask.
    tainted: bool = False  # Some element's model was not finite, so its graph must not be differentiated.
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    _clock: float = field(default_factory=time.perf_counter)

    @property
    def failed(self) -> np.ndarray:
        return self.stop < 0

    @property
    def reported(self) -> np.ndarray:
        return self.cost if self.unpenalised is None else self.unpenalised

    def resume(self, elements: np.ndarray, method: Method) -> None:
        """Starts some elements on another minimisation, from where they are."""
        self.stop[elements] = Stop.RUNNING
        self.allowed[elements] = self.iterations[elements] + method.max_iterations
        control = np.where(elements[:, None], method.policy.start(len(elements)).control, self.state.control)
        self.state = self.state._replace(control=control)

    def clock(self, phase: str) -> None:
        """Books the time since the last call."""
        before, self._clock = self._clock, time.perf_counter()
        self.seconds[phase] += self._clock - before


Observer = Callable[[Progress], tuple[Problem, Point] | None]
"""Is called at the start and after each iteration. It may give another problem and point to go on with."""


def to_host(tensor: Tensor) -> np.ndarray:
    return tensor.numpy(force=True).astype(np.float64)


def to_device(array: np.ndarray, like: Tensor) -> Tensor:
    return torch.from_numpy(array).to(like.device, non_blocking=True)


def measure(problem: Problem, point: Point) -> np.ndarray:
    with torch.no_grad():
        return to_host(problem.cost(point))


def feasible(problem: Problem, point: Point) -> Point:
    return problem.limits.project(point) if problem.limits else point


def begin(problem: Problem, point: Point, method: Method) -> Progress:
    cost = measure(problem, point)
    stop = np.where(np.isfinite(cost), Stop.RUNNING if method.max_iterations else Stop.ITERATION_LIMIT, Stop.BAD_START)
    done, state = np.zeros(problem.batch, np.int64), method.policy.start(problem.batch)
    return Progress(problem, point, cost, cost, stop, done, done + method.max_iterations, state)


def scaled(method: Method, direction: Direction, iteration: int) -> Tensor:
    step = direction.delta
    if isinstance(method.step_size, Tensor):
        step = step.nan_to_num(0, 0, 0) * method.step_size
    elif method.step_size != 1:
        step = step * method.step_size
    return step if method.transform is None else method.transform(step, iteration)


def iterate(progress: Progress, method: Method, observe: Observer | None, log: Callable[[Step], None] | None) -> None:
    """Iterates until no element is running. With gradients enabled, the graph covers every accepted step."""
    policy, graph = method.policy, torch.is_grad_enabled()
    epsilon = torch.finfo(progress.point[0].dtype).eps
    residuals = progress.problem.plan.residuals
    heeds_round_off = policy.survives_overflow or method.absolute_tolerance or method.relative_tolerance
    looks_ahead = not (graph or policy.survives_overflow or observe)
    stepped = np.zeros(progress.problem.batch, bool)
    model: Model | None = None
    stalled = np.zeros(progress.problem.batch, bool)  # Some step has failed to lower the cost.
    while (running := progress.stop == _RUNNING).any():
        problem, point, state = progress.problem, progress.point, progress.state
        with torch.no_grad() if graph and method.constant_directions else nullcontext():
            if model is None:
                model = Model.at(problem, point)
                progress.clock("residuals and Jacobians")
            direction, scale = policy.propose(model, state, method.solve)
            progress.clock("linear solver")
        step = scaled(method, direction, progress.iteration)
        candidate = feasible(problem, problem.retract(point, step))
        # If the step is sure to be taken and another may follow, the next model gives its cost on the way.
        ahead = looks_ahead and problem.native and progress.iteration + 1 < method.max_iterations
        following = Model.at(problem, candidate) if ahead else None
        if ahead:
            progress.clock("residuals and Jacobians")
        with torch.no_grad() if graph else nullcontext():
            cost = problem.cost(candidate) if following is None else total(following.costs)
            found = _assess(policy, model, state, direction, step, cost, with_noise=bool(stalled.any()))

        with np.errstate(all="ignore"):
            before, noise = progress.cost, found.noise * stalled
            usable = found.solved & found.finite & np.isfinite(found.cost)
            resolution = 8 * epsilon * before + 8 * np.sqrt(noise * before / residuals)  # Errors add at random.
            trial = Trial(usable, before, before - found.cost, found.predicted, found.marked, resolution)
            verdict = policy.judge(state, trial)
            accepted = verdict.accepted & usable & running
            # A rise within round-off is not recorded, so that many of them cannot add up.
            unchanged = ~accepted | ((trial.actual < 0) & (trial.actual >= -resolution))
            progress.cost = np.where(unchanged, before, found.cost)
            stop = _stopping(method, trial, verdict.change, progress.cost, found, noise)
            if not stepped.all():
                # An element that starts at its optimum still takes one step, or unrolling would give it no gradient.
                harmless = -trial.actual <= np.maximum(4 * noise + resolution, method.tolerance(before))
                accepted |= running & ~stepped & (stop > _RUNNING) & harmless
                stepped |= accepted
            if heeds_round_off:
                stalled |= running & usable & (trial.actual <= 0)
        progress.iterations += running
        stop[(stop == _RUNNING) & (progress.iterations >= progress.allowed)] = Stop.ITERATION_LIMIT
        progress.stop[running] = stop[running]
        progress.tainted |= not found.finite.all()
        if direction.singular is not None and not found.solved.all():
            for element in np.flatnonzero(running & (stop == Stop.SINGULAR)):
                progress.singular[int(element)] = direction.singular[element].clone()

        if accepted.any():
            if log is not None:
                log(Step(progress.iteration, problem, point, state, accepted))
            progress.point = candidate if accepted.all() else partly_moved(problem, point, step, candidate, accepted)
            model = following  # It is wrong only for elements that have stopped.
        if scale is not None and not accepted.all():
            scale = remembered(accepted, scale, state.scale)
        progress.state = State(np.where(running[:, None], verdict.control, state.control), scale)
        progress.iteration += 1
        progress.delta = direction.delta
        del direction  # It holds the old Jacobian, which must go before the next is made.
        progress.clock("trial steps")
        if observe is not None:
            changed = observe(progress)
            if changed is not None:
                progress.problem, progress.point, model = changed[0], feasible(*changed), None
                progress.cost = measure(progress.problem, progress.point)
            progress.clock("callbacks")


class _Findings(NamedTuple):
    cost: np.ndarray
    predicted: np.ndarray
    solved: np.ndarray
    finite: np.ndarray  # The model is.
    marked: np.ndarray
    noise: np.ndarray  # See Model.round_off.


def _assess(
    policy: Policy, model: Model, state: State, direction: Direction, step: Tensor, cost: Tensor, with_noise: bool
) -> _Findings:
    """All that the host needs to know of a step, in the iteration's one transfer."""
    problem = model.problem
    straight = step if direction.tangent is None else direction.tangent
    rows = [
        cost,
        policy.predict(model, state, problem.limits.clip(model.point, straight) if problem.limits else straight),
        direction.ok,
        (model.gradient + model.diagonal).amax(1),
        direction.marked,
        model.round_off() if with_noise else None,
    ]
    table, zeros = iter(to_host(torch.stack([row for row in rows if row is not None]))), np.zeros(problem.batch)
    new, predicted, solved, size, marked, noise = [zeros if row is None else next(table) for row in rows]
    return _Findings(new, predicted, solved > 0, np.isfinite(size), marked > 0, noise)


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


def _stopping(
    method: Method, trial: Trial, change: np.ndarray, cost: np.ndarray, found: _Findings, noise: np.ndarray
) -> np.ndarray:
    stop = convergence(method.absolute_tolerance, method.relative_tolerance, trial.usable, trial.cost, change, cost)
    if (method.absolute_tolerance or method.relative_tolerance) and noise.any():
        stop[trial.usable & (trial.actual <= 0) & (change < 4 * noise) & (stop == _RUNNING)] = Stop.ROUND_OFF
    if not trial.usable.all():
        if not method.policy.survives_overflow:
            stop[~trial.usable] = Stop.BAD_STEP
        if not method.policy.survives_singularity:
            stop[~found.solved] = Stop.SINGULAR
        stop[~found.finite] = Stop.BAD_JACOBIAN
    return stop


def remembered(stepped: np.ndarray, new: Tensor, old: Tensor | None) -> Tensor:
    """A policy's memory, which only a step that is taken changes."""
    return torch.where(to_device(stepped, new)[:, None], new, 0 if old is None else old)


def partly_moved(problem: Problem, point: Point, step: Tensor, candidate: Point, accepted: np.ndarray) -> Point:
    mask = to_device(accepted, step)
    if step.requires_grad or any(x.requires_grad for x in point):
        # A rejected step may be huge, and the zero cotangent that `select` gives it would not stop a NaN.
        candidate = feasible(problem, problem.retract(point, step.masked_fill(~mask[:, None], 0)))
    return select(mask, candidate, point)
