"""The one minimisation loop. Each batch element has its own damping, acceptance and stopping."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from solver import _sparse as sparse
from solver._program import join, map_leaves

from ..evaluate.problem import Problem
from ..host import to_host
from ..plan import Values, detached
from .advance import advance, runs_natively
from .state import History, Learnable, MinimizerOptions, Observer, Outcome, Scale, State, Summary, Termination

Log = Callable[[int, Problem, State, np.ndarray, Outcome], None]
"""Is given each iteration's number and problem, the state before it, the elements that ran, and the outcome."""

_RUNNING, _IMPRECISE = Termination.RUNNING.value, Termination.IMPRECISE.value  # NumPy is slow with enum members.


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


def initial_state(problem: Problem, values: Values, options: MinimizerOptions, learnable: Learnable) -> State:
    with torch.no_grad():
        cost = problem.cost_column(values)
    strategy, size = options.strategy, problem.plan.pattern.size

    def column(start: Any) -> Tensor:
        if isinstance(start, Tensor):
            return start.detach().expand_as(cost)
        return torch.full_like(cost, start, dtype=torch.bool if isinstance(start, bool) else None)

    zero, infinity, yes = column(0), column(torch.inf), column(True)
    history = History(zero, zero, cost, infinity, zero, infinity, yes, yes, ~yes)
    memory = map_leaves(column, strategy.start(learnable.damping), kind=(Tensor, float, bool))
    zeros = zero.expand(-1, size)
    scale, direction = Scale(zeros, zeros) if strategy.keeps_scale else None, zeros if options.keeps_direction else None
    learnable = map_leaves(lambda x: x.expand_as(cost), learnable)
    flat = all(block.retraction is None for block in problem.plan.variable_blocks) and any(options.tolerances[:2])
    start = detached(values) if flat else None
    return State(history, values, start, values if strategy.rejects else None, memory, scale, learnable, direction)


def iterate(
    problem: Problem,
    values: Values,
    options: MinimizerOptions,
    learnable: Learnable,
    solver: sparse.Solver,
    observe: Observer | None = None,
    log: Log | None = None,
    elements: np.ndarray | None = None,
) -> Summary:
    """Iterates until none of the `elements` is running. With gradients enabled, the graph covers each accepted step."""
    clock, state = Stopwatch(), initial_state(problem, values, options, learnable)
    (initial_cost,) = to_host(state.history.cost)
    wanted = np.full(problem.batch, options.max_iterations > 0) & (elements is None or elements)
    termination = np.where(wanted, _RUNNING, Termination.ITERATION_LIMIT.value)
    termination[~np.isfinite(initial_cost)] = Termination.BAD_START.value
    # The user's own code must not see an iteration twice, so with it the fallback serves from the start.
    precise, iteration = np.full(problem.batch, options.calls_user and solver.falls_back), 0
    clock.book("residuals and Jacobians")

    def summary() -> Summary:
        cost, iterations, undefined = to_host(state.history.cost, state.history.iterations, state.history.met_undefined)
        return Summary(
            problem,
            state.values,
            cost,
            initial_cost,
            termination.copy(),
            iterations.astype(np.int64),
            iteration,
            state.direction,
            bool(undefined.any()),
            bool(precise.any()),
            clock.seconds,
        )

    while True:
        if observe is not None:
            if changed := observe(summary()):
                problem, values = changed[0], changed[0].feasible(changed[1])
                state = state._replace(history=_costs_after_change(state, problem, values), values=values)
            clock.book("callbacks")
        if not (running := termination == _RUNNING).any():
            return summary()
        # Unless someone wants to see each iteration, the native runner makes them all in one call.
        whole = observe is None and log is None and runs_natively(problem, state, options, solver)
        before, steps, outcome = state, options.max_iterations if whole else 1, None
        for fallback in (False, True):
            if (chosen := (termination == _RUNNING) & (precise == fallback)).any():
                using = solver.precise if fallback else solver
                state, found = advance(problem, state, options, using, chosen, steps, clock, iteration)
                imprecise = chosen & (found.termination == _IMPRECISE)
                precise, termination = (
                    precise | imprecise,
                    np.where(chosen & ~imprecise, found.termination, termination),
                )
                outcome = Outcome(*[np.where(chosen, a, b) for a, b in zip(found, outcome)]) if outcome else found
        if log is not None and outcome is not None:
            log(iteration, problem, before, running, outcome)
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
