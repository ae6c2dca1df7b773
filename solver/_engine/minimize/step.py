"""One iteration. `advance.py` has the ways to run it: recorded for the native runner, queued on a GPU, or called."""

from __future__ import annotations

from contextlib import nullcontext
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from solver import _sparse as sparse
from solver._program import absolute, select, total, when

from ..constraints.sqp import Sqp
from ..evaluate.problem import Problem
from ..plan import select_values
from .decrement import Check, undamped_decrement
from .evaluator import evaluate_step, known_decrement
from .linear import Step, solve_damped
from .model import Model, plus
from .scaling import kept_scale
from .state import MinimizerOptions, State
from .trial import Trial


class Clock(Protocol):
    def book(self, stage: str) -> None:
        """Names the stage of the work since the last call."""


class Proposal(NamedTuple):
    model: Model
    step: Step
    delta: Tensor  # (B, N): the step as it will be taken.


def step(
    problem: Problem, state: State, options: MinimizerOptions, solver: sparse.Solver, clock: Clock, iteration: int
) -> State:
    """The next state of batch elements that are all running."""
    if isinstance(options.strategy, Sqp):
        return options.strategy.iterate(problem, state, options, solver, clock, iteration)
    proposal = propose(problem, state, options, solver, clock, iteration)
    candidate = problem.move(state.values, proposal.delta)
    with torch.no_grad():
        new_cost = problem.cost_column(candidate)
        clock.book("residuals and Jacobians")
        trial = _measure(proposal, state, options, solver, new_cost)
        clock.book("trial steps")
        check = _check(proposal, trial, options, solver)
        clock.book("linear solver")
        limits = options.tolerances, options.max_iterations
        history, memory = evaluate_step(
            options.strategy, *limits, state.history, state.strategy, trial, check, solver.falls_back
        )

    best_values, scale = state.best_values, state.scale
    if best_values is not None:
        best_values = select_values(history.from_best, state.values, best_values)
        if any(x.requires_grad for x in candidate):
            # A rejected step may overflow, and the zero cotangent that it gets would not stop that NaN.
            candidate = problem.move(state.values, select(history.accepted, proposal.delta, 0))
    values = select_values(history.accepted, candidate, best_values or state.values)
    if scale is not None and proposal.step.scale is not None:
        scale = kept_scale(history, proposal.step.scale, scale, trial.epsilon)
    clock.book("trial steps")
    direction = proposal.step.direction if options.keeps_direction else None
    return State(history, values, state.start, best_values, memory, scale, state.learnable, direction)


def propose(
    problem: Problem, state: State, options: MinimizerOptions, solver: sparse.Solver, clock: Clock, iteration: int
) -> Proposal:
    """Linearises, and asks the strategy for a step. This is the part of an iteration that gradients pass through."""
    solver = solver.inexact if options.strategy.rejects else solver
    solve = options.own_solver or partial(solve_damped, solver, options.default_damping, state.learnable)
    with torch.no_grad() if options.constant_directions else nullcontext():
        model = Model.at(problem, state.values)
        clock.book("residuals and Jacobians")
        compute_step = options.own_step or type(options.strategy).compute_step
        found = compute_step(options.strategy, model, state, solve)
        clock.book("linear solver")
    return Proposal(model, found, options.as_taken(found.direction, state.learnable.step_size, iteration))


def _measure(
    proposal: Proposal, state: State, options: MinimizerOptions, solver: sparse.Solver, new_cost: Tensor
) -> Trial:
    model, found, bounds = proposal.model, proposal.step, proposal.model.problem.bounds
    predicted, tolerances = found.decrement, options.tolerances
    unknown = predicted is None or (tolerances.checked and found.undamped is not True) or model.problem.bounded
    converges = tolerances.absolute or tolerances.relative
    if options.strategy.rejects or (unknown and converges):
        straight = proposal.delta if found.tangent is None else found.tangent
        predicted = options.strategy.predict(model, state, bounds.clip(model.values, straight) if bounds else straight)
    return Trial(
        cost=state.history.cost,
        new_cost=new_cost,
        last_best_cost=state.history.best_cost,
        predicted=predicted,
        noise=model.noise(state.history.cost if converges else None),
        start_noise=None if state.start is None else model.start_noise(state.start),
        regular=found.regular,
        undamped=found.undamped,
        too_curved=found.too_curved,
        taken_back=found.taken_back,
        ran_off=found.ran_off,
        at_pole=found.at_pole,
        checked=options.strategy.rejects and tolerances.checked,
        epsilon=torch.finfo(new_cost.dtype).eps,
        factor_epsilon=torch.finfo(torch.float64 if solver.is_precise and not solver.is_small else new_cost.dtype).eps,
        residuals=model.problem.plan.residuals_by_element(new_cost),
    )


def _check(proposal: Proposal, trial: Trial, options: MinimizerOptions, solver: sparse.Solver) -> Check | None:
    """The whole undamped step gives the decrement for nothing. After another small one it takes a factorisation."""
    (model, found, delta), tolerances = proposal, options.tolerances
    if not (tolerances.checked and (tolerances.absolute or tolerances.relative)):
        return None
    altered = None if delta is found.direction else total(absolute(plus(delta, found.direction, -1.0)))
    if found.undamped is True and altered is None and options.strategy.needs_full_rank and not model.problem.bounded:
        return Check(found.decrement, found.regular)
    known, lacking, negligible = known_decrement(tolerances, trial, found.decrement, altered)
    return when(lacking, lambda: undamped_decrement(solver.exact, model, negligible), known)
