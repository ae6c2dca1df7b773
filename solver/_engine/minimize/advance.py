"""The two ways to run `step` on some batch elements: recorded, in the native runner, or called from Python."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from solver import _cuda
from solver import _sparse as sparse
from solver._program import Runner, flatten, map_leaves, select

from ..evaluate.problem import Problem
from ..host import to_device
from .state import MinimizerOptions, Outcome, State, Termination
from .step import step

if TYPE_CHECKING:
    from .loop import Stopwatch

_RECORDINGS = 16  # For each pattern.


def runs_natively(problem: Problem, state: State, options: MinimizerOptions, solver: sparse.Solver) -> bool:
    return (
        _cuda.on_host(state.values[0])
        and problem.native
        and solver.is_native
        and not (torch.is_grad_enabled() or options.calls_user)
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
    """The state after up to `steps` iterations of the chosen elements, and how the last one ended. Only the native runner
    makes more than one. An iteration that ends as IMPRECISE leaves its element as it was."""
    if runs_natively(problem, state, options, solver):
        constants: list[Tensor] = []
        fields: list[Tensor] = []
        outlines = flatten(problem.arrays(), constants), flatten(state, fields)
        runner = _recorded(problem, options, solver, *outlines)
        clock.book("set-up")
        state, seconds = runner.run(constants, fields, np.flatnonzero(chosen), steps)
        clock.book_parts(seconds)
        clock.book("trial steps")
        return state, Outcome.of(state.history)

    if chosen.all() or options.calls_user or not problem.separable:
        new, kept = step(problem, state, options, solver, clock, iteration), chosen
    else:
        rows = to_device(np.flatnonzero(chosen), state.values[0])
        part = step(problem.take(rows), map_leaves(lambda x: x[rows], state), options, solver, clock, iteration)
        new, kept = map_leaves(lambda old, x: old.index_copy(0, rows, x), state, part), np.ones_like(chosen)
    outcome = Outcome.of(new.history)
    if not (kept := kept & ~(chosen & (outcome.termination == Termination.IMPRECISE.value))).all():
        mask = to_device(kept, state.values[0])
        new = map_leaves(lambda x, old: select(mask, x, old), new, state)
    return new, outcome


def _recorded(problem: Problem, options: MinimizerOptions, solver: sparse.Solver, constants: Any, state: Any) -> Runner:
    """A recording serves any batch size, and any values. It is kept with the pattern, and so must not refer to that."""
    recordings: dict[Any, Runner] = problem.plan.pattern.cached("recordings", dict)
    key = (problem.recipe(), options, solver.method, solver.is_precise, constants, state)
    if (runner := recordings.get(key)) is None:
        if len(recordings) >= _RECORDINGS:
            recordings.clear()
        record = functools.partial(_step_on_placeholders, problem, options, solver)
        runner = recordings[key] = Runner(record, constants, state, Termination.IMPRECISE.value)
    return runner


def _step_on_placeholders(
    problem: Problem, options: MinimizerOptions, solver: sparse.Solver, arrays: Any, state: State, recorder: Any
) -> State:
    return step(problem.with_arrays(arrays, 1), state, options, solver, recorder, 0)
