"""Sequential quadratic programming, with a filter line search and a restoration phase (Wächter and Biegler, 2005).

An iteration solves the quadratic model of the Lagrangian under the linearised constraints and the bounds, and searches
along that step. Its matrix is the exact Hessian where that gives a minimum, and JᵀJ elsewhere.

If the linearised constraints contradict each other, or hardly any of the step can be taken, the iterations minimise the
squared violation alone for a while. Where that comes to rest short of zero, the element is INFEASIBLE.

In IPOPT's terms, `kkt.py` is the augmented system and its inertia correction, `line_search.py` the filter acceptor, and
`optimality.py` the convergence check. The inequalities are left to the subproblem, and not to a barrier of the whole
problem. So a solution is a fixed point of the iteration, and lies exactly on its bounds.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from solver import _sparse as sparse
from solver._program import map_leaves, pointwise, when

from ..evaluate.problem import Problem
from ..minimize.linear import Step
from ..minimize.model import Model, dot, product
from ..minimize.state import History, Learnable, MinimizerOptions, State
from ..minimize.strategy import Strategy
from ..plan import select_values
from . import edges, rows
from .active_set import Solution, on_bound, solve_subproblem
from .blocks import rows_weighted
from .evaluator import FIRST_MENDING, Conditions, Controls, next_controls, next_history
from .kkt import Curvature
from .line_search import FILTER_SIZE, Expectation, Landing, Measure, expectation, move, next_filter, search
from .optimality import allowed_violation, stationarity
from .subproblem import Subproblem, safe_floor

if TYPE_CHECKING:
    from ..minimize.step import Clock


class Memory(NamedTuple):
    """In float64, whatever the dtype."""

    multipliers: Tensor  # (B, M)
    seen: Tensor  # (B, M): see `allowed_violation`.
    constraints: Tensor  # (B, M): at the start of the last step.
    hinges: Tensor  # (B, M): one for each row that is known for a hinge.
    pressed: Tensor  # (B, M): see `edges.pressed`.
    filter: Measure
    controls: Controls


@dataclass(frozen=True)
class Sqp(Strategy):
    """It has its own model and its own evaluator, and so makes the whole of an iteration."""

    tolerance: float  # Of the violation.
    rounds: int  # Of `max_iterations` steps each.

    rejects = True

    def start_at(self, problem: Problem, like: Tensor, learnable: Learnable) -> Memory:
        count = problem.plan.constraint_rows
        zeros = like.new_zeros(1, max(count, FILTER_SIZE), dtype=torch.float64)
        given, zero, empty = learnable.multipliers, zeros[:, :1], zeros[:, :FILTER_SIZE] + torch.inf
        multipliers = zeros[:, :count] if given is None else given.double()
        return Memory(
            multipliers,
            zeros[:, :count],
            zeros[:, :count],
            zeros[:, :count],
            zeros[:, :count],
            Measure(empty, empty),
            Controls(zero, zero + FIRST_MENDING, zero + 1, zero, zero, zero, zero),
        )

    def iterate(
        self,
        problem: Problem,
        state: State,
        options: MinimizerOptions,
        solver: sparse.Solver,
        clock: Clock,
        iteration: int,
    ) -> State:
        """Gradients pass through the step's size and the retraction alone."""
        memory, values, dtype = state.strategy, state.values, state.values[0].dtype
        controls, epsilon, history = memory.controls, torch.finfo(dtype).eps, _converted(state.history, torch.float64)
        with torch.no_grad():
            restoring, everyone = _phase(controls.goal)
            qp = Subproblem.at(problem, values, memory.multipliers, restoring, controls.floor, state.learnable)
            allowed, seen = allowed_violation(qp, memory.seen, self.tolerance)
            clock.book("residuals and Jacobians")
            guess = Curvature(everyone, controls.damping, controls.mending), product(memory.multipliers, controls.reach)
            known = edges.with_flat_rows(memory.hinges, memory.constraints, qp.constraints, qp.compliance)
            aimed = edges.aimed(qp, known, memory.multipliers, allowed)
            found = solve_subproblem(
                aimed.shortened(controls.reach), solver, *guess, allowed, everyone, problem.bounded
            )
            direction = found.step.to(dtype)
            if options.own_solver or options.own_step:
                direction = _by_the_user(problem, qp, found, state, options)
            clock.book("linear solver")
        step = options.as_taken(direction, state.learnable.step_size, iteration)
        with torch.no_grad():
            taken, magnitudes = step.double(), problem.magnitudes(values).double()
            expected = expectation(
                aimed,
                magnitudes,
                history.cost,
                found,
                taken,
                controls.reach,
                allowed,
                seen,
                memory.pressed,
                options.tolerances,
            )
            landing = search(problem, values, step, found.multipliers, expected, memory.filter, qp.inequality, allowed)
        candidate = move(problem, values, step, landing.length)
        with torch.no_grad():
            share, promising = _consequences(found.outcome.consistent, expected, landing)
            multipliers = _towards(memory.multipliers, found.multipliers, share, controls.reach, restoring)
            clock.book("trial steps")

            def examine() -> tuple[Conditions, Tensor]:
                there = Subproblem.at(problem, candidate, multipliers, restoring, controls.floor, state.learnable)
                hinges = edges.with_edges(problem, qp, there, candidate, multipliers, allowed, known)
                return stationarity(problem, qp, there, candidate, multipliers, allowed, hinges), hinges

            infinite = rows.filled(share, torch.inf)
            unknown = Conditions(infinite, infinite, infinite, rows.filled(share, 1.0))
            conditions, hinges = when(promising, examine, (unknown, known))
            clock.book("residuals and Jacobians")
            limits = options.tolerances, options.max_iterations, self.rounds
            history = next_history(*limits, history, controls, found.outcome, expected, landing, conditions, epsilon)
            scales = conditions.growth, dot(magnitudes, magnitudes, qp.metric)
            controls = next_controls(controls, found.outcome, expected, landing, *scales, safe_floor(dtype), epsilon)
            pressed = edges.pressed(qp.constraints, found.multipliers, landing.length, restoring)
            entries = next_filter(memory.filter, expected, landing)
            memory = Memory(multipliers, seen, qp.constraints, hinges, pressed, entries, controls)
        assert state.best_values is not None
        last = select_values(expected.defined, values, state.best_values)
        values = select_values(history.accepted, candidate, last)
        clock.book("trial steps")
        shown = direction if options.keeps_direction else None
        return State(_converted(history, dtype), values, state.start, last, memory, None, state.learnable, shown)


def _by_the_user(problem: Problem, qp: Subproblem, found: Solution, state: State, options: MinimizerOptions) -> Tensor:
    """The user's linear solver or `compute_delta` knows least squares alone. It is shown the problem whose rows are the
    costs' and the active constraints', and whose solution is the step in the coordinates that no bound holds."""
    held, active = (
        on_bound(found.step, qp.lower, qp.upper),
        (~qp.inequality | (found.multipliers > 0)) & (qp.penalty > 0),
    )
    blocks = list(qp.jacobian.blocks)
    weights = rows.spread(qp.plan, torch.where(active, qp.compliance.rsqrt(), 0), blocks)
    for g in qp.plan.constraints:
        blocks[g] = rows_weighted(blocks[g], weights[g])
    jacobian, step = sparse.BlockJacobian(qp.plan.pattern, [x.to(qp.dtype) for x in blocks]), found.step.to(qp.dtype)
    free = step.masked_fill(held, 0)
    residuals = jacobian.matvec(-free)
    equations = sparse.NormalEquations(jacobian, residuals)
    descent = -equations.gradient.masked_fill(held, 0)
    model = Model(problem, state.values, residuals, jacobian, descent, equations.diagonal, held, equations)
    solve = options.own_solver or (lambda model, damping: Step(free, free.isfinite().all(1, keepdim=True)))
    compute_step = options.own_step or Strategy.compute_step
    return torch.where(held, step, compute_step(options.strategy, model, state, solve).direction)


def _converted(history: History, dtype: torch.dtype) -> History:
    return map_leaves(lambda x: x if x.dtype is torch.bool else x.to(dtype), history)


@pointwise
def _phase(goal: Tensor) -> tuple[Tensor, Tensor]:
    return goal > 0, goal >= 0


@pointwise
def _consequences(consistent: Tensor, expected: Expectation, landing: Landing) -> tuple[Tensor, Tensor]:
    """The share of their step that the multipliers take, and whether the new point may be the solution."""
    return torch.where(consistent, landing.length, 0), (landing.length > 0) & ~expected.restoring & landing.feasible


@pointwise
def _towards(old: Tensor, new: Tensor, share: Tensor, reach: Tensor, restoring: Tensor) -> Tensor:
    """A shortened subproblem's multipliers are shortened too."""
    return torch.where(restoring, 0, torch.where(share > 0, (1 - share * reach) * old + share * new, old))
