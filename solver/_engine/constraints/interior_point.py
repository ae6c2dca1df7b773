"""Mehrotra's predictor-corrector method (1992) for a subproblem, which it first makes convex.

The constraints and both bounds are the rows of one system, r + Gd + s = (y − y₀)/ρ, with slacks s. On the right
is the regularisation of the KKT matrix, about the present multipliers. With it, there is a solution even where the
linearised constraints contradict each other. Bounds have no such term, and equalities no slack.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from solver import _sparse as sparse
from solver._program import join, largest, pointwise, repeat, total

from ..minimize.model import dot, plus
from . import rows
from .kkt import Curvature, Point, convexified
from .subproblem import Subproblem

_ITERATIONS = 60
_TO_BOUNDARY = 0.995

# It stops when Σ s·y, which bounds the error in the objective, is this share of the step's size or of the subproblem's.
_GAP, _LEAST_GAP = 1e-4, 1e-14
_INFEASIBILITY = 1e-5  # The share of the starting residuals that may be left.


class _Rows(NamedTuple):
    """Each is (B, M + 2N)."""

    present: Tensor  # bool
    slack: Tensor  # bool: it is present, and an inequality.
    elasticity: Tensor  # 1/ρ
    compliance: Tensor
    centre: Tensor  # y₀


class _Iterate(NamedTuple):
    step: Tensor
    multipliers: Tensor
    slacks: Tensor
    constraints: Tensor  # c + Ad
    infeasibility: Tensor  # The share of the starting residuals that is left.
    iterations: Tensor


def interior_point(
    qp: Subproblem, solver: sparse.Solver, curvature: Curvature, centre: Tensor, wanted: Tensor
) -> tuple[Point, Tensor, Curvature]:
    """The solution, with its active bounds met exactly; its active constraints; and the curvature that was used."""
    count, size = qp.constraints.shape[1], qp.gradient.shape[1]
    fixed, zeros, *sides = _bound_rows(qp.lower, qp.upper, qp.metric)
    equalities, of_constraints = _constraint_rows(qp.inequality, qp.penalty, qp.compliance, centre)
    every = _Rows(*map(join, zip(of_constraints, *sides)))
    convex = convexified(qp, solver, curvature, equalities, fixed, wanted)

    def split(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return x.narrow(1, 0, count).contiguous(), x.narrow(1, count, size), x.narrow(1, count + size, size)

    def values(constraints: Tensor, step: Tensor) -> Tensor:
        return join([constraints, *_beyond(step, qp.lower, qp.upper)])

    first = values(qp.constraints, zeros)
    scale = total(_steepness(qp.gradient, qp.metric, fixed), _violation(every, first))
    pairs = total(_count(every.slack, first))

    multipliers, slacks = _start(every, first, scale)
    own, below, above = split(multipliers)
    first_slope = _with_bounds(convex.at(zeros, own).slope, below, above)

    def iterate(now: _Iterate) -> tuple[_Iterate, Tensor]:
        y, s = now.multipliers, now.slacks
        residual, penalty, products = _linearised(every, values(now.constraints, now.step), y, s)
        penalties = split(penalty)
        kkt = convex.with_penalties(penalties[0], plus(*penalties[1:]))

        def direction(target: Tensor | float) -> tuple[Tensor, ...]:
            """Towards s·y = target. The last result is the reciprocal of the longest step."""
            aims = split(_aim(every.slack, residual, target, y))
            step, *changes = kkt.correction(_pulled(first_slope, now.infeasibility, penalties[1:], aims[1:]), aims[0])
            dy = join([changes[0], *_of_bounds(step, penalties[1:], aims[1:])])
            ds, ratios = _of_slacks(every.slack, y, s, dy, target)
            return step, dy, ds, changes[1], largest(ratios)

        _, dy, ds, _, ratio = direction(0.0)
        predicted = total(_products(y, s, dy, ds, ratio))
        *changes, ratio = direction(_target(dy, ds, total(products), predicted, pairs))
        length, *counters = _length(ratio, total(changes[0]), now.infeasibility, now.iterations)
        new = _Iterate(*[_moved(x, change, length) for x, change in zip(now, changes)], *counters)
        gap, stride = dot(new.multipliers, new.slacks), dot(new.step, new.step, qp.metric)
        return new, _unfinished(gap, stride, scale, length, *counters)

    counters = rows.filled(scale, 1.0), rows.filled(scale, 0.0)
    last = repeat(wanted, iterate, _Iterate(zeros, multipliers, slacks, qp.constraints, *counters))
    active, multipliers = _active(every, last.multipliers, last.slacks)
    active, low, high = split(active)
    step, active = (
        _snapped(last.step, low, high, qp.lower, qp.upper),
        _or_equality(active, qp.inequality, qp.constraints, qp.penalty),
    )
    return Point(step, split(multipliers)[0], zeros, last.constraints), active, convex.curvature


@pointwise
def _bound_rows(lower: Tensor, upper: Tensor, metric: Tensor) -> tuple[Tensor, Tensor, _Rows, _Rows]:
    zeros, present = torch.where(metric > 0, 0.0, 0.0), [x.isfinite() & (lower < upper) for x in (lower, upper)]
    return lower == upper, zeros, *(_Rows(x, x, zeros, 1 / metric, zeros) for x in present)  # type: ignore[return-value]


@pointwise
def _constraint_rows(inequality: Tensor, penalty: Tensor, compliance: Tensor, centre: Tensor) -> tuple[Tensor, _Rows]:
    present = penalty > 0
    return torch.where(inequality, 0, penalty), _Rows(present, present & inequality, 1 / penalty, compliance, centre)


@pointwise
def _beyond(step: Tensor, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
    return lower - step, step - upper


@pointwise
def _steepness(gradient: Tensor, metric: Tensor, fixed: Tensor) -> Tensor:
    return torch.where(fixed, 0, gradient * gradient / metric)


@pointwise
def _violation(every: _Rows, values: Tensor) -> Tensor:
    return torch.where(every.present & (~every.slack | (values > 0)), values * values / every.compliance, 0)


@pointwise
def _count(mask: Tensor, like: Tensor) -> Tensor:
    return torch.where(mask, 1.0, 0.0)


@pointwise
def _start(every: _Rows, values: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Perfectly centred, and as far inside as the whole subproblem is large."""
    scale = scale.clamp(min=torch.finfo(torch.float64).tiny ** 0.5)
    slacks = (-values).maximum((scale * every.compliance).sqrt())
    multipliers = torch.where(every.slack, scale / slacks, torch.where(every.present, every.centre, 0))
    return multipliers, torch.where(every.slack, slacks, 0)


@pointwise
def _linearised(every: _Rows, values: Tensor, y: Tensor, s: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The rows' residuals without their slacks, their penalties, and s·y."""
    penalty = 1 / (every.elasticity + torch.where(every.slack, s / y, 0))
    residual = values - every.elasticity * (y - every.centre)
    return torch.where(every.present, residual, 0), torch.where(every.present, penalty, 0), s * y


@pointwise
def _aim(slack: Tensor, residual: Tensor, target: Tensor | float, y: Tensor) -> Tensor:
    return residual + torch.where(slack, target / y, 0)


@pointwise
def _with_bounds(slope: Tensor, below: Tensor, above: Tensor) -> Tensor:
    return slope - below + above


@pointwise
def _pulled(first_slope: Tensor, left: Tensor, penalties: tuple, aims: tuple) -> Tensor:
    """The slope is linear in the iterate, so each step has removed its own share of it."""
    return left * first_slope - penalties[0] * aims[0] + penalties[1] * aims[1]


@pointwise
def _of_bounds(step: Tensor, penalties: tuple, aims: tuple) -> tuple[Tensor, Tensor]:
    return penalties[0] * (aims[0] - step), penalties[1] * (aims[1] + step)


@pointwise
def _of_slacks(slack: Tensor, y: Tensor, s: Tensor, dy: Tensor, target: Tensor | float) -> tuple[Tensor, Tensor]:
    ds = torch.where(slack, (target - s * dy) / y - s, 0)
    return ds, torch.where(slack, (-ds / s).maximum(-dy / y), 0)


@pointwise
def _products(y: Tensor, s: Tensor, dy: Tensor, ds: Tensor, ratio: Tensor) -> Tensor:
    length = _longest(ratio)
    return (s + length * ds) * (y + length * dy)


def _longest(ratio: Tensor) -> Tensor:
    return _TO_BOUNDARY / ratio.clamp(min=_TO_BOUNDARY)


@pointwise
def _target(dy: Tensor, ds: Tensor, gap: Tensor, predicted: Tensor, pairs: Tensor) -> Tensor:
    share = (predicted / gap).clamp(max=1)
    return share * share * share * gap / pairs - ds * dy


@pointwise
def _length(ratio: Tensor, summed: Tensor, infeasibility: Tensor, iterations: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    length = torch.where((ratio + summed).isfinite(), _longest(ratio), 0)
    return length, infeasibility * (1 - length), iterations + 1


@pointwise
def _moved(x: Tensor, change: Tensor, length: Tensor) -> Tensor:
    return torch.where(length > 0, x + length * change, x)


@pointwise
def _unfinished(
    gap: Tensor, stride: Tensor, scale: Tensor, length: Tensor, infeasibility: Tensor, iterations: Tensor
) -> Tensor:
    return (
        ((gap > _GAP * stride + _LEAST_GAP * scale) | (infeasibility > _INFEASIBILITY))
        & (length > 0)
        & (iterations < _ITERATIONS)
    )


@pointwise
def _active(every: _Rows, y: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
    active = every.present & (~every.slack | (y * every.compliance > s))
    return active, torch.where(active, y, 0)


@pointwise
def _snapped(step: Tensor, low: Tensor, high: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    return torch.where(low, lower, torch.where(high, upper, step.clamp(lower, upper)))


@pointwise
def _or_equality(active: Tensor, inequality: Tensor, constraints: Tensor, penalty: Tensor) -> Tensor:
    """A row that no step can change is active too, unless it has slack."""
    return active | ((penalty == 0) & (~inequality | (constraints > 0)))
