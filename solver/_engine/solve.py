"""A whole solve: the loop, then the gradient in the chosen backward mode."""

from __future__ import annotations

import enum
import time
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from solver import _sparse as sparse
from solver._messages import member
from solver._program import leaves

from .evaluate.problem import Problem
from .gradients.dlm import dlm
from .gradients.implicit import implicit, without_failures
from .gradients.replay import Log, replay
from .minimize.loop import iterate
from .minimize.second_order import with_minima_confirmed
from .minimize.state import Learnable, MinimizerOptions, Observer, Summary, Termination
from .plan import Plan, Values, detached


class BackwardMode(enum.Enum):
    """How gradients pass back through a solve. The forward values are the same in every mode."""

    UNROLL = 0
    IMPLICIT = 1
    TRUNCATED = 2
    DLM = 3
    FIRST_ORDER = 4

    @staticmethod
    def resolve(key: str | BackwardMode) -> BackwardMode:
        return member(BackwardMode, key, "backward mode")


@dataclass(frozen=True)
class Backward:
    mode: BackwardMode = BackwardMode.UNROLL
    steps: int = 0  # truncated
    epsilon: float = 1e-2  # dlm
    gauss_newton: bool = False  # implicit

    def under(self, plan: Plan) -> Backward:
        """What it means for this plan. Under constraints the steps are Newton's, and unrolling them to convergence
        would only give the implicit gradient."""
        if plan.constraints and self.mode in (BackwardMode.TRUNCATED, BackwardMode.DLM):
            raise ValueError(
                f"backward_mode={self.mode.name.lower()!r} does not work with constraints; use 'implicit'."
            )
        return (
            replace(self, mode=BackwardMode.IMPLICIT) if plan.constraints and self.mode is BackwardMode.UNROLL else self
        )


@dataclass(frozen=True, eq=False)
class Solution:
    values: Values
    summary: Summary
    approximate: np.ndarray  # Elements whose implicit gradient fell back on the Gauss-Newton matrix.
    reaches_start: bool  # Gradients reach every element's starting values.
    wanted: bool = True  # Something that it depends on may require a gradient.
    differentiable: np.ndarray | None = None  # Under constraints, the elements whose gradient is a true derivative.
    strayed: bool = False  # The gradient is that of repeated steps, which ended elsewhere. See `replay`.


def solve_problem(
    problem: Problem,
    start: Values,
    options: MinimizerOptions,
    learnable: Learnable,
    solver: sparse.Solver,
    backward: Backward,
    observe: Observer | None,
) -> Solution:
    mode, wanted = backward.under(problem.plan).mode, torch.is_grad_enabled()
    unrolled = mode in (BackwardMode.UNROLL, BackwardMode.FIRST_ORDER)
    if mode is BackwardMode.FIRST_ORDER:
        options = replace(options, constant_directions=True)
    constrained, log = bool(problem.plan.constraints), None
    if constrained:
        problem = problem.to_second_order(start)
    # Gradients are enabled by default, so many a solve that has nothing to differentiate is made under them.
    unknown = not problem.native or options.calls_user or options.keeps_direction  # The user's code runs meanwhile.
    graph = wanted and (unknown or _requires_grad(problem.arrays(), start, learnable))
    if graph and not constrained and (unrolled or mode is BackwardMode.TRUNCATED):
        log = Log(problem.batch, max(1, options.max_iterations if unrolled else backward.steps))
    with torch.set_grad_enabled(graph and unrolled):
        values = problem.feasible(start if torch.is_grad_enabled() else detached(start))
        summary = iterate(problem, values, options, learnable, solver, observe, log)
    if not constrained:
        summary = with_minima_confirmed(summary, solver, options.tolerances)

    began, values, approximate = time.perf_counter(), summary.values, np.zeros(problem.batch, bool)
    if not graph:
        return Solution(values, summary, approximate, unrolled, False)
    differentiable, strayed, failures = None, False, np.count_nonzero(summary.failed)
    if failures == problem.batch:
        values = detached(values)
    elif mode is BackwardMode.IMPLICIT:
        values, approximate, differentiable = implicit(
            summary, start, solver.precise, options.tolerances, backward.gauss_newton
        )
    elif mode is BackwardMode.DLM:
        values = dlm(summary, start, solver.precise, backward.epsilon)
    elif constrained:
        values = without_failures(summary, values)
    elif log is not None and (not unrolled or summary.met_undefined or failures):
        solver = solver.precise if summary.fell_back else solver
        values, strayed = replay(summary, options, learnable, solver, start, log)
    if mode is not BackwardMode.FIRST_ORDER and not any(x.requires_grad for x in values):
        others = leaves((start, learnable)) if backward.mode is BackwardMode.UNROLL else []
        values = _with_zero_gradient(problem, values, *others)
    summary.seconds["preparing gradients"] = time.perf_counter() - began
    return Solution(values, summary, approximate, not log.cut.any() if log else unrolled, True, differentiable, strayed)


def unsolved(problem: Problem, start: Values, *learned: Tensor) -> Solution:
    """Of a problem with no cost, as when its graph or its batch is empty."""
    zeros, done = np.zeros(problem.batch), np.full(problem.batch, Termination.SMALL_COST.value)
    values = _with_zero_gradient(problem, start, *learned)
    return Solution(values, Summary(problem, values, zeros, zeros, done, 0 * done, 0), zeros > 0, True)


def _with_zero_gradient(problem: Problem, values: Values, *learned: Tensor) -> Values:
    """For values that depend on no input. A training loop should get a gradient of zero, and not an error."""
    inputs = (*problem.data, *learned, *(x for kernel in problem.kernels for x in kernel.captured))
    nothing = [x.flatten()[:0].to(values[0]) for x in inputs if x.requires_grad]
    return tuple(x + torch.cat(nothing).sum() for x in values) if nothing else values


def _requires_grad(*trees: Any) -> bool:
    return any(x.requires_grad for x in leaves(trees))
