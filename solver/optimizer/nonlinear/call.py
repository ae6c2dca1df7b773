"""One call of `optimize`: from the objective into the engine, and from the result back to names and messages."""

from __future__ import annotations

import functools
import time
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from solver._engine import (
    Backward,
    BackwardMode,
    Learnable,
    MinimizerOptions,
    Problem,
    Solution,
    Summary,
    Termination,
    Values,
    solve_problem,
    unsolved,
)
from solver._messages import caller, counted
from solver._program import leaves
from solver._sparse import Solver
from solver.core import Objective
from solver.core import _access as access
from solver.core._planning.stack import Stack

from ..diagnosis import why_failed
from ..options import Options
from .constraints import report_constraints
from .info import NonlinearOptimizerInfo, Tracker

_UNCONVERGED = [int(Termination.RUNNING), int(Termination.ITERATION_LIMIT)]


def read_backward(options: Options, max_iterations: int) -> Backward:
    mode = BackwardMode.resolve(options.get("backward_mode", "unroll"))
    steps, epsilon = options.get("backward_num_iterations"), options.get("dlm_epsilon", 1e-2)
    hessian = options.get("implicit_hessian", "exact")
    options.get("__keep_final_step_size__")  # Theseus's implicit mode ends with a step of its own, and ours does not.
    if mode is not BackwardMode.TRUNCATED:
        steps = 0
    else:
        if not isinstance(steps, (int, np.integer)) or steps < 1:
            raise ValueError(f"backward_mode='truncated' needs backward_num_iterations of 1 or more, not {steps!r}.")
        if steps > max_iterations:
            message = f"backward_num_iterations={steps} is more than max_iterations={max_iterations}, so that is used."
            warnings.warn(message, stacklevel=caller())
    if mode is BackwardMode.DLM and not (isinstance(epsilon, float) and epsilon > 0):
        raise ValueError(f"dlm_epsilon must be a positive float, not {epsilon!r}.")
    if hessian not in ("exact", "gauss_newton"):
        raise ValueError(f"implicit_hessian is 'exact' or 'gauss_newton', not {hessian!r}.")
    return Backward(mode, min(steps, max_iterations), epsilon, hessian == "gauss_newton")


@functools.lru_cache(64)
def _heading(
    optimizer: str, solver: str, batch: int, unknowns: int, residuals: int, costs: int, dtype: Any, device: Any
) -> str:
    sizes = ", ".join(map(counted, (unknowns, residuals, costs), ("unknown", "residual", "cost")))
    return f"{optimizer} with {solver}: batch {batch}, {sizes}, {dtype} on {device}"


class Call:
    """One call of `optimize`: it binds the objective, runs the engine, and stores and reports the result.

    It must be made and run within `solving`.
    """

    def __init__(self, optimizer: Any, options: Options, max_iterations: int, inference: bool) -> None:
        began = time.perf_counter()
        self.optimizer, self.inference, self.grad_enabled = optimizer, inference, torch.is_grad_enabled()
        self.objective: Objective = optimizer.objective
        self.layout, self.problem, self.start = access.bind(self.objective, inference=inference)
        tracked = (options.get(f"track_{what}", False) for what in ("best_solution", "err_history", "state_history"))
        self.tracker = Tracker(self.layout, max_iterations, *tracked)
        self.verbose = options.get("verbose", False)
        self.callback = options.get("end_iter_callback")
        self.on_progress = options.get("progress_callback")
        self.set_up = time.perf_counter() - began

    def observe(self, summary: Summary) -> tuple[Problem, Values] | None:
        """Tracks and reports an iteration. Gives the problem and values that the user's callback left, if it ran."""
        self.tracker.note(summary)
        if self.verbose:
            print(f"Nonlinear optimizer. Iteration: {summary.iteration}. Error: {summary.cost.mean()}")
        if self.on_progress is not None:
            self.on_progress(summary.iteration, summary.cost.copy())
        if self.callback is None or not summary.iteration or not np.isin(summary.termination, _UNCONVERGED).any():
            return None
        # The callback sees the variables updated, and whatever it changes holds from the next iteration on.
        with torch.set_grad_enabled(self.grad_enabled):
            access.store(self.objective, self.layout, summary.values, ())
            info, step = self.tracker.info(summary), self.for_callback(summary)
            self.callback(self.optimizer, info, step, summary.iteration - 1)
            layout, problem, values = access.bind(self.objective, inference=self.inference)
        if layout.plan.pattern is not self.layout.plan.pattern or problem.batch != self.problem.batch:
            raise RuntimeError(
                "end_iter_callback may change values, but not the objective's structure or batch size. A cost's plain "
                "attributes are part of that structure; hold what changes in a variable."
            )
        self.layout = layout
        return problem, values

    def for_callback(self, summary: Summary) -> Any:
        """The third argument of `end_iter_callback`."""
        assert summary.direction is not None
        return summary.direction[:, self.optimizer.linear_solver.linearization._columns(self.layout)]

    def run(self, options: MinimizerOptions, learnable: Learnable, solver: Solver, backward: Backward) -> Solution:
        """Solves, and warns of gradients that will be missing or wrong."""
        if not self.layout.plan.groups:
            return self.unsolved(*leaves(learnable))
        watched = self.tracker.needed or self.verbose or self.callback or self.on_progress
        starts = self._starts_wanting_gradients() if self.grad_enabled else []
        observe = self.observe if watched else None
        solution = solve_problem(self.problem, self.start, options, learnable, solver, backward, observe)
        if solution.wanted:
            mode = backward.under(self.layout.plan).mode
            self._warn_unreached(mode, [] if solution.reaches_start else starts, learnable._asdict())
            if options.tolerances.relative and (mode is BackwardMode.DLM or solution.differentiable is not None):
                self._warn_unconverged(solution.summary, mode)
            self._warn_approximate(solution)
        if solution.strayed and any(x.requires_grad for x in solution.values):
            warnings.warn(
                "The gradient of this solve may be wrong. Its steps were repeated, as they are in the truncated mode "
                "or after a batch element has failed, and ended elsewhere: an end_iter_callback moves the unknowns, or "
                "your own step has a state. Use backward_mode='unroll', and leave out the elements that fail.",
                RuntimeWarning,
                stacklevel=caller(),
            )
        return solution

    def unsolved(self, *learned: Tensor) -> Solution:
        """The start as the solution, for a graph that has no costs."""
        solution = unsolved(self.problem, self.start, *learned)
        self.tracker.note(solution.summary)
        return solution

    def _warn_unconverged(self, summary: Summary, mode: BackwardMode) -> None:
        if not (summary.termination == Termination.ITERATION_LIMIT).any() or not self._first_time(
            (mode.name, "unconverged")
        ):
            return
        if mode is BackwardMode.DLM:
            message = "backward_mode='dlm' divides any lack of convergence by dlm_epsilon, and max_iterations was "
            warnings.warn(message + "reached. Raise it, or use 'implicit' or 'unroll'.", stacklevel=caller())
        else:
            message = "Under constraints the gradient is that of a converged solution, and max_iterations was reached. "
            warnings.warn(message + "Raise it; info.differentiable tells the elements apart.", stacklevel=caller())

    def _warn_approximate(self, solution: Solution) -> None:
        """A solve that stopped early promises no exact gradient, but one that converged does."""
        elements = (solution.approximate & solution.summary.converged).nonzero()[0]
        if len(elements) and self._first_time(("IMPLICIT", "approximate")):
            warnings.warn(
                f"The Hessian of batch element {elements[0]} is singular or indefinite at its solution, so its "
                "implicit gradient uses JᵀJ, and is approximate. If the problem can move as a whole, anchor it with "
                "objective.fix or a prior. info.gauss_newton_fallback marks such elements.",
                stacklevel=caller(),
            )

    def _first_time(self, warning: tuple[str, str]) -> bool:
        new = warning not in self.optimizer._warned
        self.optimizer._warned.add(warning)
        return new

    def _starts_wanting_gradients(self) -> list[str]:
        """The unknowns whose start requires a gradient, apart from warm starts and fixed values."""
        pools = [pool for pool, x in zip(self.layout.pools, self.start) if x.requires_grad]
        chosen = (v for pool in pools for v in pool.variables if v.tensor.requires_grad)
        return [
            v.name
            for v in chosen
            if v not in access.fixed(self.objective) and not access.is_warm_start(self.objective, v)
        ]

    def _warn_unreached(self, mode: BackwardMode, starts: list[str], learned: dict[str, Any]) -> None:
        unreached = [f"the starting value of {name!r}" for name in starts]
        reached = {BackwardMode.FIRST_ORDER: ["step_size"], BackwardMode.IMPLICIT: [], BackwardMode.DLM: []}
        for name, value in learned.items():
            if isinstance(value, Tensor) and value.requires_grad and name not in reached.get(mode, [name]):
                unreached.append(name)
        if mode is BackwardMode.FIRST_ORDER:
            stacks = [
                s for s, x in zip(self.layout.data, self.problem.data) if x.requires_grad and isinstance(s, Stack)
            ]
            unreached += [f"input {v.name!r}" for stack in stacks for v in stack.variables if v.tensor.requires_grad]
            for members, kernel in zip(self.layout.members, self.problem.kernels):
                if any(tensor.requires_grad for tensor in kernel.captured):
                    unreached.append(f"a tensor that cost {members.costs[0].name!r} captures")
        new = [name for name in dict.fromkeys(unreached) if self._first_time((mode.name, name))]
        if new:
            more = f" and {len(new) - 3} more" if len(new) > 3 else ""
            cause, remedy = f"With backward_mode={mode.name.lower()!r}", ", or use backward_mode='unroll'"
            if self.layout.plan.constraints and mode is BackwardMode.IMPLICIT:
                cause, remedy = "Under constraints", ": the solution does not depend on it"
            warnings.warn(
                f"{cause}, no gradient reaches {', '.join(new[:3])}{more}, although one is required. "
                f"Detach it{remedy}.",
                stacklevel=caller(),
            )

    def finish(
        self, solution: Solution, solver_name: str, solver: Solver | None, cause: Exception | None
    ) -> NonlinearOptimizerInfo:
        """Leaves the solution in the variables, makes the info, and warns of failed elements.

        If all have failed and gradients are on, it raises RuntimeError instead.
        """
        began, summary, plan = time.perf_counter(), solution.summary, self.layout.plan
        failed, why = summary.failed.nonzero()[0], ""
        if plan.constraints:
            failed = failed[summary.termination[failed] != Termination.INFEASIBLE.value]
        if len(failed):
            why = why_failed(self.layout, summary, solver, int(failed[0])) + (f" It raised: {cause}" if cause else "")
            if len(failed) == self.problem.batch and self.grad_enabled:
                raise RuntimeError(f"The solve failed for every batch element. For element 0, {why}") from cause
        access.store(self.objective, self.layout, solution.values, summary.problem.data)
        info = self.tracker.info(summary)
        info.seconds = {"set-up": 0.0, **info.seconds, "results": time.perf_counter() - began}
        info.seconds["set-up"] += self.set_up
        info.gauss_newton_fallback = torch.from_numpy(solution.approximate)
        sizes = self.problem.batch, plan.pattern.size, plan.residuals, sum([group.count for group in plan.groups])
        info._heading = _heading(
            type(self.optimizer).__name__, solver_name, *sizes, self.objective.dtype, self.objective.device
        )
        if self.objective.constraints:
            report_constraints(self.layout, summary, info)
            if solution.differentiable is not None:
                info.differentiable = torch.from_numpy(solution.differentiable)
        if len(failed):
            assert info.reason is not None
            info.reason[failed[0]] = why
            listed = ", ".join(map(str, failed[:8])) + (", ..." if len(failed) > 8 else "")
            warnings.warn(
                f"The solve failed for {len(failed)} of {self.problem.batch} batch elements ({listed}), which keep "
                f"their last good values and get no gradient. For element {failed[0]}, {why}",
                RuntimeWarning,
                stacklevel=caller(),
            )
        return info
