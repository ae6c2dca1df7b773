"""Implicit differentiation of the optimality condition g(x, θ) = 0.

With H the Hessian at the solution, held constant, each chord step δ ← δ − H⁻¹ g(retract(x, δ), θ) makes δ(θ) right
to one more order. Two steps are attached, both with the value zero. They are ordinary graphs built during the forward
pass, so they reach whatever a residual captures, and no user's function is called again in the backward pass.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from solver import _sparse as sparse

from ..constraints.lagrangian import constraint_groups, invert_kkt, optimality, without_graph_of_multipliers
from ..evaluate.problem import Problem
from ..host import to_device
from ..minimize.state import Summary
from ..plan import Values, detached, select_values, with_derivative_of

Inverse = Callable[[Tensor], Tensor]


class _ThirdOrder(torch.autograd.Function):
    """A zero that stands for the dependence on θ that two chord steps leave out."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor) -> Tensor:
        return torch.zeros_like(anchor)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Tensor:
        raise RuntimeError("backward_mode='implicit' gives first and second derivatives; use 'unroll' for a third.")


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


def _inverse(factor: sparse.Factor) -> Inverse:
    return lambda v: factor.solve(v.to(factor.dtype)).to(v.dtype)


@torch.no_grad()
def invert_hessian(
    solver: sparse.Solver, problem: Problem, values: Values, active: Tensor | None, gauss_newton: bool
) -> tuple[Inverse, Tensor]:
    """Applies the inverse Hessian. Also which elements got the exact one, and not the Gauss-Newton matrix.

    Where the cost is flat, as along a pose graph's gauge, the exact Hessian's pivots are as far from zero as the solve
    is from convergence, and of either sign. Those of JᵀJ are round-off however the solve went. So JᵀJ names the flat
    coordinates, and the Hessian is inverted with them held, which fixes the gauge.
    """
    if gauss_newton:
        factor = solver.factor(problem.linearize(values)[1], None, active)
        return factor.solve, torch.zeros_like(factor.ok)
    hessian = problem.hessian(values)
    clear = solver.factor_hessian(hessian, active, gauge_fixed=False)
    if clear.ok.all():
        return _inverse(clear), clear.ok
    approximate = solver.factor(problem.linearize(values)[1], None, active)
    flat = approximate.singular & ~clear.ok[:, None]
    del clear  # Its memory serves the next factor.
    gauged = solver.factor_hessian(hessian, flat if active is None else flat | active, gauge_fixed=True)
    exact, first, second = gauged.ok, _inverse(gauged), _inverse(approximate)
    if exact.all():
        return first, exact
    return lambda v: torch.where(exact[:, None], first(v), second(v)), exact


def settled(summary: Summary, start: Values) -> tuple[Problem, Values, Tensor | None]:
    """The problem and solution without their failed elements, and the active set, which alone has a graph."""
    problem, both, _ = summary.problem.only(~summary.failed, detached(summary.values) + start)
    values, start = both[: len(start)], both[len(start) :]
    if not problem.bounds:
        return problem, values, None
    with torch.no_grad():
        slope = problem.gradient(values)
    return problem, problem.bounds.attach(values, start, slope), problem.bounds.active_set(values, slope)


def without_failures(summary: Summary, attached: Values) -> Values:
    """`attached`, with each failed element's last good value in its place."""
    if not summary.failed.any():
        return attached
    return select_values(to_device(summary.failed, attached[0]), detached(summary.values), attached)


def implicit(summary: Summary, start: Values, solver: sparse.Solver, gauss_newton: bool) -> tuple[Values, np.ndarray]:
    """The solution with its gradient attached, and which elements had to use the Gauss-Newton matrix."""
    problem, values, active = settled(summary, start)
    constraints, size = constraint_groups(problem), problem.plan.pattern.size
    if constraints:
        problem = without_graph_of_multipliers(problem)

    def condition(step: Tensor | None) -> Tensor:
        if constraints:
            return optimality(problem, values, step)
        return problem.gradient(values if step is None else problem.retract(values, step))

    first = condition(None)
    if not first.requires_grad:
        return detached(summary.values), np.zeros(problem.batch, bool)
    inverse, exact = invert_hessian(solver, problem, detached(values), active, gauss_newton)
    if constraints:
        with torch.no_grad():
            inverse = invert_kkt(inverse, problem.linearize(values)[1], constraints)
    step = chord_steps(first, condition, inverse, exact)
    moved = problem.retract(values, step[:, :size] if constraints else step)
    # Adding a zero step keeps the value exactly, which another retraction need not.
    attached = tuple(
        y if r is None else with_derivative_of(x, y) for x, y, r in zip(values, moved, problem.retractions)
    )
    return without_failures(summary, attached), ~summary.failed & ~exact.cpu().numpy() & (not gauss_newton)
