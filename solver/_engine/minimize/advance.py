"""The ways to run `step` on some batch elements: recorded, in the native runner, queued on a GPU, or simply called."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, cast

import numpy as np
import torch

from solver import _cuda
from solver import _sparse as sparse
from solver._program import map_leaves, rare_work, select

from ..evaluate.native import NativeKernel
from ..evaluate.problem import Problem
from ..host import to_device
from .queued import queue_steps
from .recorded import DISCARDED, Form, runner_for
from .state import MinimizerOptions, Outcome, State, Termination
from .step import step

if TYPE_CHECKING:
    from .loop import Stopwatch

# Fusing takes some milliseconds, which only a large batch repays. A longer program's registers outgrow the cache.
_FUSED_BATCH, _FUSED_INSTRUCTIONS = 1024, 20_000
# Steps that are queued between two waits. Those past an element's stop are wasted, so fewer where it may converge.
_AHEAD_OF_LIMIT, _AHEAD_OF_CONVERGENCE = 4, 2


def runs_natively(problem: Problem, state: State, options: MinimizerOptions, solver: sparse.Solver) -> bool:
    """Whether `advance` can make many iterations in one call. The runner has one sparsity for all elements, and on
    a GPU the iterations for constraints must wait."""
    on_host = _cuda.on_host(state.values[0])
    return (
        problem.native
        and solver.is_native
        and not (torch.is_grad_enabled() or options.calls_user)
        and not (problem.plan.per_element if on_host else any(group.relation for group in problem.plan.groups))
    )


def advance(
    problem: Problem,
    state: State,
    options: MinimizerOptions,
    solver: sparse.Solver,
    chosen: np.ndarray,
    steps: int,
    clock: Stopwatch,
    iteration: int,
) -> tuple[State, Outcome]:
    """The state after up to `steps` iterations of the chosen elements, and how the last one ended. More than one
    needs `runs_natively`. An iteration that ends as IMPRECISE leaves its element as it was."""
    # As in Theseus, the user's code sees a step for each element, the finished ones included.
    whole = (options.calls_user or options.keeps_direction or not problem.separable) and not chosen.all()
    if _cuda.on_host(state.values[0]) and runs_natively(problem, state, options, solver) and not whole:
        elements = chosen.nonzero()[0]
        for form in (Form.FUSED_USUAL, Form.FUSED) if fuses(problem, solver) else (Form.SEPARATE,):
            runner, constants, fields = runner_for(problem, state, options, solver, form)
            clock.book("set-up")
            state, seconds = runner.run(constants, fields, problem.batch, elements, steps)
            clock.book_parts(seconds)
            clock.book("trial steps")
            outcome = Outcome.of(state.history)
            if not len(elements := elements[outcome.termination[elements] == DISCARDED]):
                break
        return state, outcome

    state = for_each_element(state, problem.batch)
    if steps > 1:
        return _queued(problem, state, options, solver, chosen, clock)
    if whole or chosen.all():
        new, kept = step(problem, state, options, solver, clock, iteration), chosen
    else:
        rows = to_device(np.flatnonzero(chosen), state.values[0])
        part = step(problem.take(rows), map_leaves(lambda x: x[rows], state), options, solver, clock, iteration)
        new, kept = map_leaves(lambda old, x: old.index_copy(0, rows, x), state, part), np.ones_like(chosen)
    outcome = Outcome.of(new.history)
    if not (kept := kept & ~(chosen & (outcome.termination == DISCARDED))).all():
        mask, ahead = to_device(kept, state.values[0]), state.history.iterations > iteration
        direction = select(ahead, state.direction, new.direction) if options.keeps_direction else None
        # A discarded step stays in the graph, so it must be remembered if it was not finite.
        state = state._replace(history=state.history._replace(met_undefined=new.history.met_undefined))
        new = map_leaves(lambda x, old: select(mask, x, old), new, state)._replace(direction=direction)
    return new, outcome


def _queued(
    problem: Problem,
    state: State,
    options: MinimizerOptions,
    solver: sparse.Solver,
    running: np.ndarray,
    clock: Stopwatch,
) -> tuple[State, Outcome]:
    """Until the running elements have stopped. While steps need rare work, each is made alone, and waits to ask."""
    converges = options.tolerances.absolute or options.tolerances.relative
    ahead, like = _AHEAD_OF_CONVERGENCE if converges else _AHEAD_OF_LIMIT, state.values[0]
    termination, made, rare = np.zeros(problem.batch, np.int64), np.zeros(problem.batch, np.int64), False
    while len(elements := np.flatnonzero(running & (termination == Termination.RUNNING.value))):
        chosen = np.bincount(elements, minlength=problem.batch) > 0
        if rare:
            with rare_work(skip=False) as needed:
                state, outcome = advance(problem, state, options, solver, chosen, 1, clock, 0)
            termination[elements], made[elements], rare = (
                outcome.termination[elements],
                made[elements] + 1,
                bool(needed),
            )
            continue
        count = min(ahead, options.max_iterations - made[elements].min())
        if chosen.all() or not problem.separable:
            found, among = queue_steps(problem, state, options, solver, clock, count), elements
            state = (
                found.state
                if chosen.all()
                else map_leaves(partial(select, to_device(chosen, like)), found.state, state)
            )
        else:
            rows = to_device(elements, like)
            part = map_leaves(lambda x, rows=rows: x[rows], state)
            found, among = queue_steps(problem.take(rows), part, options, solver, clock, count), np.arange(len(rows))
            state = map_leaves(lambda old, x, rows=rows: old.index_copy(0, rows, x), state, found.state)
        termination[elements], rare = found.termination[among], bool(found.missed[among].any())
        made[elements] += found.taken[among]
    return state, Outcome.of(state.history)._replace(termination=termination)


def for_each_element(state: State, batch: int) -> State:
    """A state may start with one row that all the batch elements share."""
    if state.history.iterations.shape[0] == batch:
        return state
    return map_leaves(lambda x: x.expand(batch, *x.shape[1:]), state)


def fuses(problem: Problem, solver: sparse.Solver) -> bool:
    if problem.batch < _FUSED_BATCH or solver.is_precise or problem.plan.constraints:  # Lanes cannot loop.
        return False
    plan, size = problem.plan, problem.plan.pattern.size
    kernels = cast(list[NativeKernel], problem.kernels)
    if any(isinstance(k, NativeKernel) and k.trace.tables for k in problem.kernels + problem.retractions):
        return False  # A fused program has a node for each entry of its operands.
    evaluation = sum([group.count * kernel.program("linearize").size for group, kernel in zip(plan.groups, kernels)])
    return evaluation + (plan.residuals + size) * size**2 <= _FUSED_INSTRUCTIONS
