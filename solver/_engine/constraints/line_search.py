"""The filter line search of Wächter and Biegler (2005), which IPOPT uses too.

A step must lower the violation or the cost, and not return to where an earlier iterate was better in both. One whose
gain in cost is the main thing must lower the cost, by Armijo's rule. Unlike a merit function, that needs no weight
between the two.

Near a curved constraint, a good step can raise both (the Maratos effect). So it may pass Armijo's test on the
Lagrangian instead (Ulbrich, 2004).
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from solver._program import join, pointwise, repeat, select, total

from ..evaluate.problem import Problem
from ..minimize.model import dot, product
from ..minimize.state import Tolerances
from ..minimize.strategy import SUFFICIENT_DECREASE
from ..minimize.trial import ROUNDING
from ..plan import Values
from . import edges, rows
from .active_set import Outcome, Solution
from .subproblem import Subproblem

FILTER_SIZE = 16  # Older entries are forgotten.
_MARGIN = 1e-4  # The share of an entry's violation by which a step must improve on it.
_REPAIR = 0.25  # A step that raises the cost must remove this share of the violation that the model says it will.
_CEILING = 10  # Of the violation, over the size of the constraints' terms.
_LEAST_REACH = 0.25
_SHORTEST = 1e-12


class Measure(NamedTuple):
    """Of a point, (B, 1), or of the filter's entries, (B, FILTER_SIZE)."""

    cost: Tensor
    violation: Tensor  # The Euclidean norm.


class Expectation(NamedTuple):
    """What is known of a step before it is tried. Each array is (B, 1)."""

    start: Measure
    feasible: Tensor  # bool: the start is.
    defined: Tensor  # bool: the Jacobian there is finite, and has lost no row that the last step needed.
    restoring: Tensor  # bool
    reach: Tensor  # See `Subproblem.shortened`.
    decrease: Tensor  # Of the cost or, while restoring, of half the squared violation: to first order.
    repair: Tensor  # The squared violation, in units of the cost.
    pull: Tensor  # yᵀc, with the subproblem's multipliers.
    ceiling: Tensor  # Of the violation.
    negligible: Tensor  # bool: it is too small for the cost to judge.
    # bool: it is taken whole or not at all. A step that bounds have bent is a poor direction for a shorter one, since
    # that need not meet them. The next iteration finds one of less reach.
    whole: Tensor


class Landing(NamedTuple):
    length: Tensor  # Zero if no step was acceptable.
    reached: Measure
    feasible: Tensor  # bool
    by_cost: Tensor  # bool: it passed Armijo's test, and so leaves no entry in the filter.


class _Sums(NamedTuple):
    of_cost: Tensor  # −gᵀd
    of_violation: Tensor  # −cᵀAd, over the violated rows
    repair: Tensor
    pull: Tensor
    work: Tensor  # Σ|y·c|
    terms: Tensor  # The size of the terms that cancel in the Lagrangian.
    seen: Tensor  # The squared size of the constraints' terms.
    overshot: Tensor


def expectation(
    qp: Subproblem,
    magnitudes: Tensor,
    cost: Tensor,
    found: Solution,
    step: Tensor,
    reach: Tensor,
    allowed: Tensor,
    seen: Tensor,
    pressed: Tensor,
    tolerances: Tolerances,
) -> Expectation:
    violation = rows.violated(qp.constraints, qp.inequality)
    repair, work, terms = _of_rows(qp.constraints, violation, found.multipliers, qp.compliance, qp.sizes)
    slopes = dot(qp.gradient, step, -1.0), dot(violation, qp.rows_times(step), -1.0)
    sums = _Sums(
        *slopes,
        total(repair),
        dot(found.multipliers, qp.constraints),
        total(work),
        total(terms, _size(qp.gradient, magnitudes)),
        dot(seen, seen),
        total(edges.overshot(pressed, qp.compliance)),
    )
    start, feasible = _measure(cost, violation, allowed)
    return _expected(start, feasible, qp.restoring, reach, found.outcome, sums, tolerances, torch.finfo(qp.dtype).eps)


def move(problem: Problem, values: Values, step: Tensor, length: Tensor) -> Values:
    step, bounds = product(step, length.to(step.dtype)), problem.bounds
    if torch.is_grad_enabled():  # A failed element's step may be NaN, which a zero cotangent would not stop.
        step = select(length > 0, step, 0)
    return problem.move(values, bounds.reaching(values, step) if bounds and bounds.bounded else step)


def search(
    problem: Problem,
    values: Values,
    step: Tensor,
    multipliers: Tensor,
    expected: Expectation,
    entries: Measure,
    inequality: Tensor,
    allowed: Tensor,
) -> Landing:
    def attempt(last: Landing) -> tuple[Landing, Tensor]:
        cost, constraints = rows.cost_and_constraints(problem, move(problem, values, step, last.length))
        constraints = constraints.double()
        reached, feasible = _measure(cost.double(), rows.violated(constraints, inequality), allowed)
        return _judge(
            expected,
            last.length,
            reached,
            dot(multipliers, constraints),
            feasible,
            total(_dominating(entries, reached)),
        )

    first = Landing(
        select(expected.defined, 1.0, rows.filled(expected.reach, 0.0)), expected.start, *[expected.defined] * 2
    )
    return repeat(expected.defined, attempt, first)


def next_filter(entries: Measure, expected: Expectation, landing: Landing) -> Measure:
    entry, added, emptied = _entry(expected, landing)
    longer = [select(added, join([new, old.narrow(1, 0, FILTER_SIZE - 1)]), old) for new, old in zip(entry, entries)]
    return Measure(*[select(emptied, torch.inf, x) for x in longer])


def _measure(cost: Tensor, violation: Tensor, allowed: Tensor) -> tuple[Measure, Tensor]:
    """And whether the point is feasible."""
    norm, feasible = _norm(dot(violation, violation), total(_beyond(violation, allowed)))
    return Measure(cost, norm), feasible


@pointwise
def _beyond(violation: Tensor, allowed: Tensor) -> Tensor:
    return torch.where(violation.abs() <= allowed, 0.0, 1.0)


@pointwise
def _norm(squares: Tensor, unmet: Tensor) -> tuple[Tensor, Tensor]:
    return squares.sqrt(), unmet == 0


@pointwise
def _size(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).abs()


@pointwise
def _of_rows(
    constraints: Tensor, violation: Tensor, multipliers: Tensor, compliance: Tensor, sizes: Tensor
) -> tuple[Tensor, ...]:
    repair = torch.where(compliance > 0, violation * violation / compliance, 0)
    return repair, (multipliers * constraints).abs(), multipliers.abs() * sizes


@pointwise
def _expected(
    start: Measure,
    feasible: Tensor,
    restoring: Tensor,
    reach: Tensor,
    outcome: Outcome,
    sums: _Sums,
    tolerances: Tolerances,
    epsilon: float,
) -> Expectation:
    cost = start.cost.abs()
    least = (
        (tolerances.relative * cost).clamp(min=tolerances.absolute).maximum(ROUNDING * epsilon * (cost + sums.terms))
    )
    # This sum bounds the step's dᵀHd.
    negligible = (sums.of_cost.abs() + sums.work <= least) & outcome.consistent & ~restoring
    decrease = torch.where(restoring, sums.of_violation, sums.of_cost)
    ceiling = torch.where(sums.seen > 0, _CEILING * sums.seen.sqrt(), torch.inf)
    whole = outcome.bent & ~restoring & (reach > _LEAST_REACH)
    defined = sums.terms.isfinite() & (sums.overshot == 0)
    return Expectation(
        start, feasible, defined, restoring, reach, decrease, sums.repair, sums.pull, ceiling, negligible, whole
    )


@pointwise
def _dominating(entries: Measure, point: Measure) -> Tensor:
    return torch.where((point.cost >= entries.cost) & (point.violation >= entries.violation), 1.0, 0.0)


@pointwise
def _judge(
    expected: Expectation, length: Tensor, reached: Measure, pull: Tensor, feasible: Tensor, dominating: Tensor
) -> tuple[Landing, Tensor]:
    start, decrease = expected.start, length * expected.decrease
    gained, repaired = start.cost - reached.cost, start.violation - reached.violation
    by_cost = decrease > expected.repair
    either = (repaired > _REPAIR * expected.reach * length * start.violation) | (gained > _MARGIN * expected.repair)
    lowers_cost = gained > SUFFICIENT_DECREASE * decrease
    lowers_lagrangian = gained + (expected.pull - pull) / expected.reach > _REPAIR * decrease
    passes = torch.where(by_cost, lowers_cost | lowers_lagrangian, either)
    passes = passes & (dominating == 0) & (reached.violation <= expected.ceiling)
    passes = passes | (
        expected.negligible & (feasible | (repaired > _REPAIR * expected.reach * length * start.violation))
    )
    restores = repaired * (start.violation + reached.violation) / 2 > SUFFICIENT_DECREASE * decrease.abs()
    accepted = torch.where(expected.restoring, restores, passes) & (reached.cost + reached.violation).isfinite()
    again = ~accepted & ~expected.whole & (length > _SHORTEST)
    length = torch.where(accepted, length, torch.where(again, length / 2, 0))
    return Landing(length, reached, feasible, by_cost), again


@pointwise
def _entry(expected: Expectation, landing: Landing) -> tuple[Measure, Tensor, Tensor]:
    """The step's start, with its margins; whether that enters the filter; and whether the filter is emptied, since it
    may be what blocks a feasible point, from which there is nothing to restore."""
    start, accepted, regular = expected.start, landing.length > 0, expected.defined & ~expected.restoring
    entry = Measure(start.cost - _MARGIN * expected.repair, (1 - _MARGIN) * start.violation)
    added = regular & ~expected.feasible & torch.where(accepted, ~landing.by_cost, ~expected.whole)
    return entry, added, regular & ~accepted & ~expected.whole & expected.feasible
