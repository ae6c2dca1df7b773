"""Solves a subproblem.

Near a solution, and from a warm start, the constraints and bounds that are active are known, and one KKT system gives
the step. A guess that proves wrong is corrected, as in the primal-dual active-set method (Hintermüller, Ito and
Kunisch, 2002). That method can cycle, so an interior-point method soon takes over, whose result is the next guess.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from solver import _sparse as sparse
from solver._program import map_leaves, pointwise, repeat, select, total, when

from . import rows
from .interior_point import interior_point
from .kkt import Curvature, Point, convexified, energy, gaps, over
from .subproblem import Subproblem

_PASSES = 2
_SIGN = 1e-11  # A multiplier or a step is of the wrong sign only beyond this share of the solution's size.
_UNMET = 1e-4  # A linearised constraint that keeps more than this share of that size is not met.


class _WorkingSet(NamedTuple):
    step: Tensor  # (B, N): a coordinate that is on a bound is held there.
    multipliers: Tensor  # (B, M)
    active: Tensor  # bool (B, M)


class Outcome(NamedTuple):
    """Each array is (B, 1)."""

    curvature: Curvature
    consistent: Tensor  # bool: the step meets the linearised constraints, at least roughly.
    stalled: Tensor  # bool: see `Kkt.stalled`.
    bent: Tensor  # bool: its working set is not the first guess.
    rough: Tensor  # bool: it is the interior-point method's, and no working set has confirmed it.


class Solution(NamedTuple):
    step: Tensor
    multipliers: Tensor
    outcome: Outcome


class _Pass(NamedTuple):
    guess: _WorkingSet  # For the next.
    found: Solution
    unsolved: Tensor
    count: Tensor  # type: ignore[assignment]


def solve_subproblem(
    qp: Subproblem,
    solver: sparse.Solver,
    curvature: Curvature,
    multipliers: Tensor,
    allowed: Tensor,
    wanted: Tensor,
    bounded: bool,
) -> Solution:
    """`allowed`, (B, M), is the violation that counts as none."""
    guess = _WorkingSet(
        rows.filled(qp.gradient, 0.0), *_first_guess(multipliers, qp.constraints, qp.inequality, qp.restoring)
    )
    _, found, unsolved, _ = _by_working_sets(qp, solver, curvature, guess, allowed, wanted)
    if not bounded and all(qp.plan.groups[g].relation == "==" for g in qp.plan.constraints):
        return found

    def from_the_interior() -> Solution:
        point, active, convex = interior_point(qp, solver, found.outcome.curvature, guess.multipliers, unsolved)
        start = _WorkingSet(point.step, point.multipliers, active)
        _, polished, failed, _ = _by_working_sets(qp, solver, curvature, start, allowed, unsolved)
        outcome = polished.outcome._replace(curvature=convex, consistent=_consistent(qp, point, active, allowed))
        best = map_leaves(partial(select, failed), Solution(point.step, point.multipliers, outcome), polished)
        return best._replace(outcome=best.outcome._replace(bent=unsolved))

    return when(unsolved, from_the_interior, found)


def _by_working_sets(
    qp: Subproblem, solver: sparse.Solver, curvature: Curvature, guess: _WorkingSet, allowed: Tensor, wanted: Tensor
) -> _Pass:
    def one_pass(last: _Pass) -> tuple[_Pass, Tensor]:
        guess, curvature = last.guess, last.found.outcome.curvature
        penalty, multipliers = _in_working_set(guess.active, qp.penalty, guess.multipliers)
        kkt = convexified(qp, solver, curvature, penalty, on_bound(guess.step, qp.lower, qp.upper), wanted)
        point = kkt.corrected(kkt.at(guess.step, multipliers))
        confirmed = _confirmed(last.unsolved, _next_guess(qp, guess, point, allowed)[2])
        point = kkt.refined(point, confirmed)
        following, inside, changes = _next_guess(qp, guess, point, allowed)
        consistent = _consistent(qp, point, guess.active, allowed)
        stalled, bent, unsolved, count, again = _judged(changes, consistent, confirmed, kkt.stalled(point), last.count)
        found = Solution(inside, following.multipliers, Outcome(kkt.curvature, consistent, stalled, bent, unsolved))
        return _Pass(following, found, unsolved, count), again

    nothing = Solution(guess.step, guess.multipliers, Outcome(curvature, *[wanted] * 4))
    return repeat(wanted, one_pass, _Pass(guess, nothing, wanted, rows.filled(curvature.damping, 0.0)))


def _next_guess(
    qp: Subproblem, guess: _WorkingSet, point: Point, allowed: Tensor
) -> tuple[_WorkingSet, Tensor, Tensor]:
    """Also the point's step within its bounds, and the number of changes to the working set."""
    size = total(energy(point.step, qp.metric), energy(point.multipliers, qp.compliance), over(qp.gradient, qp.metric))
    step, inside, moved = _next_bounds(guess.step, point.step, point.slope, qp.lower, qp.upper, qp.metric, size)
    scales = qp.compliance, allowed, size
    active, multipliers, switched = _next_rows(
        guess.active, point.constraints, point.multipliers, qp.inequality, *scales
    )
    return _WorkingSet(step, multipliers, active), inside, total(moved, switched)


def _consistent(qp: Subproblem, point: Point, active: Tensor, allowed: Tensor) -> Tensor:
    violation = over(rows.violated(qp.constraints, qp.inequality), qp.compliance)
    sizes = total(energy(point.step, qp.metric), violation), total(over(qp.gradient, qp.metric))
    left = gaps(point.constraints, point.multipliers, qp.restoring)
    return _none(total(_unmet(left, active, allowed, qp.compliance, *sizes)), qp.restoring)


@pointwise
def on_bound(step: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    return (step == lower) | (step == upper)


@pointwise
def _first_guess(
    multipliers: Tensor, constraints: Tensor, inequality: Tensor, restoring: Tensor
) -> tuple[Tensor, Tensor]:
    multipliers = torch.where(restoring | (inequality & (multipliers < 0)), 0, multipliers)
    return multipliers, ~inequality | (multipliers > 0) | (constraints > 0)


@pointwise
def _in_working_set(active: Tensor, penalty: Tensor, multipliers: Tensor) -> tuple[Tensor, Tensor]:
    return torch.where(active, penalty, 0), torch.where(active & (penalty > 0), multipliers, 0)


@pointwise
def _confirmed(running: Tensor, changes: Tensor) -> Tensor:
    return running & (changes == 0)


@pointwise
def _next_bounds(
    start: Tensor, step: Tensor, slope: Tensor, lower: Tensor, upper: Tensor, metric: Tensor, size: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The next guess, the step within its bounds, and a one for each coordinate that is newly held or released."""
    slack, inside = _SIGN * (size / metric).sqrt(), step.clamp(lower, upper)
    pulled = ((start == lower) & (slope < -slack * metric)) | ((start == upper) & (slope > slack * metric))
    released = pulled & (lower < upper)
    # Where in the interior a free coordinate starts does not matter.
    away = (start - slope / metric).clamp((start + lower) / 2, (start + upper) / 2)
    return (
        torch.where(released, away, inside),
        inside,
        torch.where(released | ((step - inside).abs() > slack), 1.0, 0.0),
    )


@pointwise
def _next_rows(
    active: Tensor,
    constraints: Tensor,
    multipliers: Tensor,
    inequality: Tensor,
    compliance: Tensor,
    allowed: Tensor,
    size: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """The next guess, its multipliers, and a one for each row that enters or leaves."""
    enters = ~active & (constraints > (_SIGN * (size * compliance).sqrt()).minimum(allowed))
    leaves = inequality & (multipliers * compliance.sqrt() < -_SIGN * size.sqrt())
    multipliers = torch.where(inequality & (multipliers < 0), 0, multipliers)
    return (active | enters) & ~leaves, multipliers, torch.where(enters | leaves, 1.0, 0.0)


@pointwise
def _unmet(left: Tensor, active: Tensor, allowed: Tensor, compliance: Tensor, step: Tensor, gradient: Tensor) -> Tensor:
    met = left.abs() <= allowed + _UNMET * (compliance * (step + _UNMET * gradient)).sqrt()
    return torch.where(met | ~active, 0.0, 1.0)


@pointwise
def _none(unmet: Tensor, restoring: Tensor) -> Tensor:
    return (unmet == 0) | restoring


@pointwise
def _judged(changes: Tensor, consistent: Tensor, refined: Tensor, stalled: Tensor, count: Tensor) -> tuple[Tensor, ...]:
    """The multipliers of a working set that contradicts itself say nothing about the next, so there is none."""
    again = (changes > 0) & consistent & (count + 1 < _PASSES)
    return refined & stalled, count > 0, (changes > 0) | ~consistent, count + 1, again
