"""Implicit differentiation of the optimality condition g(x, θ) = 0.

With H the Hessian at the solution, held constant, each chord step δ ← δ − H⁻¹ g(retract(x, δ), θ) makes δ(θ) right
to one more order. Two steps are attached, both with the value zero. They are ordinary graphs built during the forward
pass, so they reach whatever a residual captures, and no user's function is called again in the backward pass.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from solver import _sparse as sparse

from ..constraints.rows import with_multipliers
from ..constraints.sensitivity import Sensitivity
from ..evaluate.problem import Problem
from ..host import to_device
from ..minimize.active_set import slope_at_solution
from ..minimize.state import Summary, Tolerances
from ..plan import Values, detached, select_values, with_derivative_of
from .refinement import refined
from .stationarity import Inverse, Stationarity


class _ThirdOrder(torch.autograd.Function):
    """A zero that stands for the dependence on θ that two chord steps leave out."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor) -> Tensor:
        return torch.zeros_like(anchor)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Tensor:
        message = "backward_mode='implicit' gives first and second derivatives; use 'unroll' for a third. "
        raise RuntimeError(message + "Under constraints no mode gives one.")


class _Solve(torch.autograd.Function):
    """−H⁻¹ v, which is symmetric. With an anchor, its derivative is the last that may be taken."""

    @staticmethod
    def forward(ctx: Any, v: Tensor, inverse: Inverse, anchor: list[Tensor]) -> Tensor:
        ctx.inverse, ctx.anchor = inverse, anchor
        return -inverse(v.contiguous())

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None, None]:
        result = _Solve.apply(cotangent, ctx.inverse, [])
        if ctx.anchor and torch.is_grad_enabled():
            result = result + _ThirdOrder.apply(ctx.anchor[0])
        return result, None, None


class _Chord(torch.autograd.Function):
    """The step −H⁻¹ first, or, given the first step and the condition after it, the sum of both steps.

    The first step is taken only by the batch elements whose `inverse` is `exact`.
    """

    @staticmethod
    def forward(
        ctx: Any, inverse: Inverse, exact: Tensor, first: Tensor, step: Tensor | None, second: Tensor | None
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.inverse, ctx.exact, ctx.is_second = inverse, exact, step is not None
        ctx.save_for_backward(first)
        return torch.zeros_like(first)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> tuple[Tensor | None, ...]:
        if cotangent is None:
            return None, None, None, None, None
        anchor = list(ctx.saved_tensors)
        if not ctx.is_second:
            return None, None, _Solve.apply(cotangent * ctx.exact[:, None], ctx.inverse, anchor), None, None
        result = _Solve.apply(cotangent, ctx.inverse, [])
        # One step is right to first order, so the longer way is taken only when the result will be differentiated.
        if torch.is_grad_enabled():
            return None, None, None, cotangent, result
        return None, None, result, None, None


def chord_steps(first: Tensor, condition: Callable[[Tensor], Tensor], inverse: Inverse, exact: Tensor) -> Tensor:
    """Zero, differentiated as the root of `condition`, whose value at zero is `first`. Where `inverse` is not the
    `exact` one, a second step would change the first derivative, so it is left out."""
    step = _Chord.apply(inverse, exact, first, None, None)
    return _Chord.apply(inverse, exact, first, step, condition(step))


@torch.no_grad()
def invert_hessian(
    solver: sparse.Solver, system: Stationarity | Sensitivity, active: Tensor | None, gauss_newton: bool
) -> tuple[Inverse, Tensor, Tensor]:
    """Applies the inverse Hessian. Also which elements got the exact one, and not the Gauss-Newton matrix, and which
    have no flat direction.

    Where the cost is flat, as along a pose graph's gauge, the exact Hessian's pivots are as far from zero as the solve
    is from convergence, and of either sign. Those of JᵀJ are round-off however the solve went. So JᵀJ names the flat
    coordinates, and the Hessian is inverted with them held, which fixes the gauge.
    """
    first, factor = system.factor(solver, not gauss_newton, active)
    clear = factor.ok
    if gauss_newton or (clear.all() and not (isinstance(system, Stationarity) and system.noisy.any())):
        return first, clear & (not gauss_newton), clear
    del first, factor  # Its memory serves the next factor.
    second, approximate = system.factor(solver, False, active)
    flat = approximate.singular & ~clear[:, None]
    held, isolated = flat if active is None else flat | active, ~flat.any(1)
    if isinstance(system, Stationarity):
        first, exact = system.inverse_with_gauge(solver, held, second, isolated, clear)
    else:
        first, gauged = system.factor(solver, True, held)
        exact = gauged.ok
    if exact.all():
        return first, exact, isolated
    return lambda v: torch.where(exact[:, None], first(v), second(v)), exact, isolated


def settled(summary: Summary, start: Values, solver: sparse.Solver) -> tuple[Problem, Values, Tensor | None]:
    """The problem and solution without their failed elements, and the active set, which alone has a graph."""
    problem, both, _ = summary.problem.only(~summary.failed, detached(summary.values) + start)
    values, start = both[: len(start)], both[len(start) :]
    if not problem.bounds:
        return problem, values, None
    slope = slope_at_solution(problem, values, solver)
    return problem, problem.bounds.attach(values, start, slope), problem.bounds.active_set(values, slope)


def without_failures(summary: Summary, attached: Values) -> Values:
    """`attached`, with each failed element's last good value in its place."""
    if not summary.failed.any():
        return attached
    return select_values(to_device(summary.failed, attached[0]), detached(summary.values), attached)


def implicit(
    summary: Summary, start: Values, solver: sparse.Solver, tolerances: Tolerances, gauss_newton: bool
) -> tuple[Values, np.ndarray, np.ndarray | None]:
    """The solution with its gradient attached; which elements had to use the Gauss-Newton matrix; and, under
    constraints, which are at a solution that has a derivative."""
    system: Stationarity | Sensitivity
    if summary.problem.plan.constraints:
        memory = summary.memory
        lagrangian = with_multipliers(summary.problem, memory.multipliers.to(start[0].dtype))
        problem, values, active = settled(replace(summary, problem=lagrangian), start, solver)
        system = Sensitivity(
            problem, values, *summary.problem.only(~summary.failed, (memory.multipliers, memory.controls.floor))[1]
        )
    else:
        problem, values, active = settled(summary, start, solver)
        system = Stationarity(problem, values, tolerances)
        # Small pivots cannot tell which solutions need refining, since a cost that is stiff along an axis leaves none.
        if start[0].dtype is torch.float32 and solver.is_direct and (full := problem.to_second_order(values)).native:
            wide, point, active = refined(full, values, active, solver, tolerances)
            system = Stationarity(wide, point, tolerances)
    first = system.conditions(None)
    if not first.requires_grad:
        return detached(summary.values), np.zeros(problem.batch, bool), None
    inverse, exact, isolated = invert_hessian(solver, system, active, gauss_newton)
    step, size = chord_steps(first, system.conditions, inverse, exact), problem.plan.pattern.size
    # The loss's gradient belongs to the returned values, from which a refinement may have slid far along a soft mode.
    moved = problem.retract(values, (step if step.shape[1] == size else step[:, :size]).to(values[0].dtype))
    # Adding a zero step keeps the value exactly, which another retraction need not.
    attached = tuple(
        y if r is None else with_derivative_of(x, y) for x, y, r in zip(summary.values, moved, problem.retractions)
    )
    approximate, differentiable = ~summary.failed & ~exact.cpu().numpy() & (not gauss_newton), None
    if isinstance(system, Sensitivity):
        differentiable = summary.converged & (exact & isolated & system.strictly_complementary()).cpu().numpy()
    return without_failures(summary, attached), approximate, differentiable
