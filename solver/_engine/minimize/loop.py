"""The loop of every optimizer but DCEM. Each batch element has its own damping, acceptance and stopping."""

from __future__ import annotations

import functools
import itertools
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from solver import _cuda
from solver import _sparse as sparse
from solver._program import join, map_leaves, number

from ..constraints.sqp import Sqp
from ..evaluate.problem import Problem
from ..host import to_host
from ..plan import Values, detached
from .advance import advance, for_each_element, runs_natively
from .state import History, Learnable, MinimizerOptions, Observer, Outcome, Scale, State, Summary, Termination
from .strategy import Strategy

Log = Callable[[int, Problem, State, np.ndarray, Outcome], None]
"""Is given each iteration's number and problem, the state before it, the elements that ran, and the outcome."""

# On the few values of a small batch, NumPy is several times slower with enum members, and with the method `any`.
_RUNNING, _IMPRECISE = Termination.RUNNING.value, Termination.IMPRECISE.value
_ITERATION_LIMIT, _any = Termination.ITERATION_LIMIT.value, np.count_nonzero


class Stopwatch:
    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._last = time.perf_counter()

    def book(self, stage: str) -> None:
        """Books the time since the last call."""
        before, self._last = self._last, time.perf_counter()
        self.seconds[stage] += self._last - before

    def book_parts(self, seconds: dict[str, float]) -> None:
        """Books a part of the time since the last call."""
        for stage, spent in seconds.items():
            self.seconds[stage] += spent
            self._last += spent

    def read(self) -> dict[str, float]:
        """The seconds of each stage. The device must have finished them."""
        return self.seconds


class DeviceStopwatch(Stopwatch):
    """The host runs ahead of a GPU, and its own clock would book all the work to the stage that happens to wait."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device, self._marks = device, [("", _cuda.mark(device))]

    def book(self, stage: str) -> None:
        self._marks.append((stage, _cuda.mark(self._device)))

    def read(self) -> dict[str, float]:
        for (_, before), (stage, after) in itertools.pairwise(self._marks):
            self.seconds[stage] += before.elapsed_time(after) / 1e3
        del self._marks[:-1]
        return self.seconds


@functools.lru_cache(256)
def _starting_memory(
    strategy: Strategy, damping: float, dtype: torch.dtype, device: torch.device
) -> tuple[History, Any]:
    def column(value: float | bool) -> Tensor:
        return number(value, torch.bool if isinstance(value, bool) else dtype, device)

    return map_leaves(column, (History(), strategy.start(damping)), kind=(float, bool))


def initial_state(problem: Problem, values: Values, options: MinimizerOptions, learnable: Learnable) -> State:
    """What is the same for all batch elements has one row. No state is ever changed in place, so solves share those."""
    with torch.no_grad():
        cost = problem.cost_column(values)
    strategy, damping, kind = options.strategy, learnable.damping, (cost.dtype, cost.device)
    history, memory = _starting_memory(strategy, damping if isinstance(damping, float) else 0.0, *kind)
    if isinstance(damping, Tensor):
        memory = map_leaves(lambda x, y: y if isinstance(y, Tensor) else x, memory, strategy.start(damping.detach()))
    if isinstance(strategy, Sqp):
        memory = strategy.start_at(problem, cost, learnable)
    zeros = number(0.0, *kind).expand(1, problem.plan.pattern.size)
    flat = all(block.retraction is None for block in problem.plan.variable_blocks)
    return State(
        history._replace(cost=cost),
        values,
        detached(values) if flat and (options.tolerances.absolute or options.tolerances.relative) else None,
        values if strategy.rejects else None,
        memory,
        Scale(zeros, zeros, zeros, zeros) if strategy.keeps_scale else None,
        learnable,
        zeros if options.keeps_direction else None,
    )


def iterate(
    problem: Problem,
    values: Values,
    options: MinimizerOptions,
    learnable: Learnable,
    solver: sparse.Solver,
    observe: Observer | None = None,
    log: Log | None = None,
) -> Summary:
    """Iterates until no element is running. With gradients enabled, the graph covers each accepted step."""
    clock = DeviceStopwatch(values[0].device) if _cuda.serves(values[0].device) else Stopwatch()
    state = initial_state(problem, values, options, learnable)
    (initial_cost,) = to_host(state.history.cost)
    first = _RUNNING if options.max_iterations else _ITERATION_LIMIT
    termination = np.where(np.isfinite(initial_cost), first, Termination.BAD_START.value)
    termination[problem.plan.idle] = Termination.SMALL_COST.value
    # The user's own code must not see an iteration twice, so with it the fallback serves from the start.
    precise, iteration = np.full(problem.batch, options.calls_user and solver.falls_back), 0
    # Unless someone wants to see each iteration, they are all made in one call.
    unwatched = observe is None and log is None and runs_natively(problem, state, options, solver)
    steps = options.max_iterations if unwatched else 1
    clock.book("residuals and Jacobians")

    def summary() -> Summary:
        each = for_each_element(state, problem.batch)
        history = each.history
        cost, iterations, undefined = to_host(history.cost, history.iterations, history.met_undefined)
        return Summary(
            problem,
            state.values,
            cost,
            initial_cost,
            termination.copy(),
            iterations.astype(np.int64),
            iteration,
            state.direction,
            bool(_any(undefined)),
            bool(_any(precise)),
            clock.read(),
            each.strategy,
            history.least_decrement,
        )

    while True:
        if observe is not None:
            if changed := observe(summary()):
                problem = changed[0].to_second_order(changed[1]) if problem.second_order else changed[0]
                values = problem.feasible(changed[1])
                state = state._replace(history=_costs_after_change(state, problem, values), values=values)
            clock.book("callbacks")
        if not _any(running := termination == _RUNNING):
            return summary()
        before, outcome = state, None
        if _any(chosen := running & ~precise):
            state, outcome = advance(problem, state, options, solver, chosen, steps, clock, iteration)
            precise = precise | (chosen & (outcome.termination == _IMPRECISE))
        if _any(chosen := running & precise):
            state, again = advance(problem, state, options, solver.precise, chosen, steps, clock, iteration)
            outcome = Outcome(*[np.where(chosen, a, b) for a, b in zip(again, outcome or again)])
        assert outcome is not None
        termination = np.where(running, outcome.termination, termination)
        if log is not None:
            log(iteration, problem, for_each_element(before, problem.batch), running, outcome)
        iteration += steps


@torch.no_grad()
def _costs_after_change(state: State, problem: Problem, values: Values) -> History:
    history, cost = state.history, problem.cost_column(values)
    if state.best_values is None:
        return history._replace(cost=cost)
    # Only an uphill excursion that the observer has left alone still has a better point to return to.
    best_cost, moved = problem.cost_column(state.best_values), join([a != b for a, b in zip(values, state.values)])
    uphill = (history.cost > history.best_cost) & ~moved.any(1, keepdim=True)
    return history._replace(cost=cost, best_cost=torch.where(uphill, best_cost, best_cost.maximum(cost)))
