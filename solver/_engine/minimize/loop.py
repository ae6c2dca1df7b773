"""The one minimisation loop. Each batch element has its own damping, acceptance and stopping."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from ..evaluate.problem import Problem
from ..plan import Values, select
from .coast import can_coast, coast
from .model import Direction, Model
from .policies import State
from .progress import Method, Observer, Progress, Step, Stop, feasible, to_device, to_host
from .referee import Referee
from .workspace import Evaluator, Workspace


def _enter(problem: Problem, values: Values, method: Method) -> tuple[Evaluator, np.ndarray]:
    """An evaluator for a problem, and the cost at the point where it starts."""
    evaluator = Workspace(problem, values) if problem.native and not torch.is_grad_enabled() else Evaluator(problem)
    with torch.no_grad():
        return evaluator, to_host(evaluator.cost(values, method.max_iterations > 0))


def _begin(problem: Problem, values: Values, cost: np.ndarray, method: Method) -> Progress:
    first = Stop.RUNNING if method.max_iterations else Stop.ITERATION_LIMIT
    stop = np.where(np.isfinite(cost), first.value, Stop.BAD_START.value)
    done, state = np.zeros(problem.batch, np.int64), method.policy.start(problem.batch)
    return Progress(problem, values, cost, cost, stop, done, done + method.max_iterations, state)


def scaled(method: Method, direction: Direction, iteration: int) -> Tensor:
    step = direction.delta
    if isinstance(method.step_size, Tensor):
        step = step.nan_to_num(0, 0, 0) * method.step_size
    elif method.step_size != 1:
        step = step * method.step_size
    return step if method.transform is None else method.transform(step, iteration)


def iterate(
    problem: Problem, values: Values, method: Method, observe: Observer | None, log: Callable[[Step], None] | None
) -> Progress:
    """Iterates until no element is running. With gradients enabled, the graph covers every accepted step."""
    began = time.perf_counter()
    evaluator, cost = _enter(problem, values, method)
    progress = _begin(problem, values, cost, method)
    progress.seconds["residuals and Jacobians"] = time.perf_counter() - began
    if observe is not None:
        observe(progress)
    progress.initial_cost = progress.reported
    policy, graph, referee = method.policy, torch.is_grad_enabled(), Referee(method, progress)
    # Unless a policy may reject a step or an observer resume an element, one that takes no step has stopped for good.
    takes_all = not (policy.survives_overflow or observe)
    directing = torch.no_grad() if method.constant_directions else nullcontext()
    judging = torch.no_grad() if graph else nullcontext()
    if takes_all and log is None and isinstance(evaluator, Workspace) and can_coast(progress, method, evaluator):
        coast(progress, method, evaluator, referee)
    model: Model | None = None
    while np.count_nonzero(running := np.logical_not(progress.stop)):
        problem, values, state = progress.problem, progress.values, progress.state
        with directing:
            if model is None:
                model = evaluator.model(values)
                progress.clock("residuals and Jacobians")
            direction, scale = policy.propose(model, state, method.solve)
            progress.clock("linear solver")
        step = scaled(method, direction, progress.iteration)
        candidate = feasible(problem, problem.retract(values, step))
        with judging:
            after = evaluator.cost(candidate, takes_all and progress.iteration + 1 < method.max_iterations)
            progress.clock("residuals and Jacobians")
            with np.errstate(all="ignore"):
                accepted, control = referee.rule(running, model, direction, step, after)

        if moved := np.count_nonzero(accepted):
            if log is not None:
                log(Step(progress.iteration, problem, values, state, accepted))
            progress.values, model = candidate, None
        if moved < problem.batch:
            progress.values = _partly_moved(problem, values, step, candidate, accepted) if moved else values
            scale = None if scale is None else remembered(accepted, scale, state.scale)
            control = np.where(running[:, None], control, state.control)
        progress.state, progress.delta = State(control, scale), direction.delta
        progress.iteration += 1
        del direction  # It holds the old Jacobian, which must go before the next is made.
        progress.clock("trial steps")
        if observe is not None:
            if changed := observe(progress):
                progress.problem, progress.values, model = changed[0], feasible(*changed), None
                evaluator, progress.cost = _enter(progress.problem, progress.values, method)
            progress.clock("callbacks")
    return progress


def remembered(stepped: np.ndarray, new: Tensor, old: Tensor | None) -> Tensor:
    """A policy's memory, which only a step that is taken changes."""
    return torch.where(to_device(stepped, new)[:, None], new, 0 if old is None else old)


def _partly_moved(problem: Problem, values: Values, step: Tensor, candidate: Values, accepted: np.ndarray) -> Values:
    mask = to_device(accepted, step)
    if step.requires_grad or any(x.requires_grad for x in values):
        # A rejected step may be huge, and the zero cotangent that `select` gives it would not stop a NaN.
        candidate = feasible(problem, problem.retract(values, step.masked_fill(~mask[:, None], 0)))
    return select(mask, candidate, values)
