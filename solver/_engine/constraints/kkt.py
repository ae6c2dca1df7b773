"""Solves the KKT system of a subproblem's working set.

    [ H   Aᵀ ] [d]     [g]
    [ A  −1/ρ] [y] = − [c]

With the regularisation 1/ρ the matrix is quasi-definite (Vanderbei, 1995), and may be factored in any order. With the
multipliers first, what remains is H + AᵀρA. That has the pattern of the normal equations, so the same analysis and
kernels serve. It is positive definite if H is so on the constraints' null space, which is the test of the inertia, and
whether or not the constraints are independent. Iterative refinement then removes the regularisation from the solution.
"""

from __future__ import annotations

import copy
from typing import NamedTuple

import torch
from torch import Tensor

from solver import _sparse as sparse
from solver._program import pointwise, repeat, total

from ..minimize.model import is_positive, plus
from ..minimize.trial import ROUNDING
from . import rows
from .blocks import rows_weighted, scatter, weighted
from .subproblem import Subproblem

# Dampings are shares of the metric. Less than the first would be lost beside the constraints' stiffness, which
# restoration does without.
_LEAST_DAMPING, _LEAST_WHILE_RESTORING, _MOST_DAMPING = 1e-5, 1e-12, 1e16
_RAISE = 100.0
_ACCURACY = 1e-28  # Of refinement, in squared norms.
_CONTRACTION = 0.5  # Refinement that gains less in a pass has met round-off, or has stalled.
_LEFT = 1e-11  # A row that keeps more than this share of the solution's size shows that it has stalled.


class Curvature(NamedTuple):
    """What stands for H: the Lagrangian's Hessian or JᵀJ, plus damping·metric. Each field is (B, 1)."""

    exact: Tensor  # bool
    damping: Tensor
    mending: Tensor  # The damping that an indefinite Hessian is given, before JᵀJ takes its place.


class Point(NamedTuple):
    step: Tensor  # (B, N)
    multipliers: Tensor  # (B, M)
    slope: Tensor  # (B, N): g + Hd + Aᵀy. At a held coordinate it is the bound's multiplier.
    constraints: Tensor  # (B, M): c + Ad


class Kkt:
    """The factor of H + Aᵀ(penalty)A, without the `held` coordinates. Rows of zero penalty are absent."""

    def __init__(
        self, qp: Subproblem, solver: sparse.Solver, curvature: Curvature, penalty: Tensor, held: Tensor
    ) -> None:
        self.qp, self.curvature, self._solver, self._held = qp, curvature, solver, held
        self._hessians, self._blocks = [], []
        of_constraints, of_costs, of_curved, of_affine = _shares(curvature, qp.restoring)
        for group, block, hessian in zip(qp.plan.groups, qp.jacobian.blocks, qp.hessians):
            self._hessians.append(weighted(hessian, of_constraints if group.relation else of_costs))
            self._blocks.append(
                block if group.relation else weighted(block, of_curved if hessian.numel() else of_affine)
            )
        self._factorise(penalty, 0.0)

    def _factorise(self, penalty: Tensor, added: Tensor | float) -> None:
        qp, blocks = self.qp, list(self._blocks)
        roots = rows.spread(qp.plan, _root(penalty), blocks)
        for g in qp.plan.constraints:
            blocks[g] = rows_weighted(blocks[g], roots[g])
        jacobian = sparse.BlockJacobian(qp.plan.pattern, blocks)
        diagonal = _diagonal(self.curvature.damping, qp.metric, qp.proximal, added)
        self.penalty, self.factor = penalty, self._solver.factor_sum(jacobian, self._hessians, diagonal, self._held)

    def with_penalties(self, penalty: Tensor, added: Tensor) -> Kkt:
        """The factor for other penalties of the rows, and with `added` on its diagonal."""
        other = copy.copy(self)
        other._factorise(penalty, added)
        return other

    def with_vectors(self, gradient: Tensor, constraints: Tensor) -> Kkt:
        """The same matrix and factor, for another g and c."""
        other = copy.copy(self)
        other.qp = self.qp._replace(gradient=gradient, constraints=constraints, sizes=constraints.abs())
        return other

    def at(self, step: Tensor, multipliers: Tensor) -> Point:
        qp, plan = self.qp, self.qp.plan
        jacobian, hessian = (sparse.BlockJacobian(plan.pattern, x) for x in (self._blocks, self._hessians))
        changes = jacobian.matvec(step)
        parts = (
            jacobian.rmatvec(rows.spread(plan, multipliers, changes)),
            scatter(jacobian, hessian.matvec(step), qp.ones),
        )
        slope = _slope(qp.gradient, *parts, self.curvature.damping, qp.metric, qp.proximal, step)
        return Point(step, multipliers, slope, plus(qp.constraints, rows.gather(plan, changes)))

    def correction(self, slope: Tensor, gaps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The changes in the step, the multipliers and the constraints that cancel these residuals of the regularised
        system."""
        pull = self.qp.columns_times(_penalised(self.penalty, gaps, 0.0))
        step = self.factor.solve(_descent(slope, pull))
        change = self.qp.rows_times(step)
        return step, _penalised(self.penalty, gaps, change), change

    def corrected(self, point: Point) -> Point:
        """The regularised system's solution about a point, which has the held coordinates in place, and no multipliers
        in the absent rows."""
        step, multipliers, _ = self.correction(
            point.slope, gaps(point.constraints, point.multipliers, self.qp.restoring)
        )
        return self.at(plus(point.step, step), plus(point.multipliers, multipliers))

    def refined(self, point: Point, wanted: Tensor) -> Point:
        """Corrects it until it solves the system itself."""

        def one_pass(state: tuple[Point, Tensor]) -> tuple[tuple[Point, Tensor], Tensor]:
            (old, last), new = state, self.corrected(state[0])
            of_step = _squares(old.step, new.step, self.qp.metric)
            size, whole = map(total, of_step, _squares(old.multipliers, new.multipliers, self.qp.compliance))
            return (new, size), _unfinished(size, last, whole)

        return repeat(wanted, one_pass, (point, rows.filled(self.curvature.damping, torch.inf)))[0]

    def stalled(self, point: Point) -> Tensor:
        """bool (B, 1): the constraints contradict each other, or the penalty is too soft for refinement."""
        qp, left = self.qp, gaps(point.constraints, point.multipliers, self.qp.restoring)
        size = total(energy(point.step, qp.metric), over(qp.gradient, qp.metric))
        return is_positive(total(_beyond(left, self.penalty, qp.sizes, qp.compliance, size, torch.finfo(qp.dtype).eps)))


def convexified(
    qp: Subproblem, solver: sparse.Solver, curvature: Curvature, penalty: Tensor, held: Tensor, wanted: Tensor
) -> Kkt:
    """Changes the curvature of the `wanted` elements, of which there must be some, until their inertia is right."""
    made: list[Kkt] = []

    def attempt(curvature: Curvature) -> tuple[Curvature, Tensor]:
        made[:] = [Kkt(qp, solver, curvature, penalty, held)]
        return _more_convex(curvature, made[0].factor.ok.reshape(-1, 1), qp.restoring)

    repeat(wanted, attempt, curvature)
    return made[0]


def least_damping(restoring: Tensor, like: Tensor) -> Tensor:
    return torch.where(restoring, _LEAST_WHILE_RESTORING, 0 * like + _LEAST_DAMPING)


@pointwise
def _more_convex(curvature: Curvature, definite: Tensor, restoring: Tensor) -> tuple[Curvature, Tensor]:
    exact, damping, mending = curvature
    again, mendable = ~definite & (damping < _MOST_DAMPING), exact & (damping < mending)
    raised = torch.where(mendable, mending, (_RAISE * damping).maximum(least_damping(restoring, damping)))
    raised = torch.where(exact & ~mendable, torch.where(damping == mending, 0, damping), raised)
    return Curvature(exact & (mendable | ~again), torch.where(again, raised, damping), mending), again


@pointwise
def gaps(constraints: Tensor, multipliers: Tensor, restoring: Tensor) -> Tensor:
    """What a row of the working set has left. An elastic one is met when it equals its multiplier."""
    return torch.where(restoring, constraints - multipliers, constraints)


@pointwise
def energy(x: Tensor, scale: Tensor) -> Tensor:
    return scale * x * x


@pointwise
def over(x: Tensor, scale: Tensor) -> Tensor:
    """x²/scale."""
    return torch.where(scale > 0, x * x / scale, 0)


@pointwise
def _shares(curvature: Curvature, restoring: Tensor) -> tuple[Tensor, ...]:
    """Of the constraints' Hessians, of the costs', of the J that stands in for these, and of an affine cost's J."""
    masks = curvature.exact, curvature.exact & ~restoring, ~curvature.exact & ~restoring, ~restoring
    return tuple(torch.where(mask, 1.0, 0.0) for mask in masks)


@pointwise
def _root(x: Tensor) -> Tensor:
    return x.sqrt()


@pointwise
def _descent(slope: Tensor, pull: Tensor) -> Tensor:
    return -slope - pull


@pointwise
def _diagonal(damping: Tensor, metric: Tensor, proximal: Tensor | float, added: Tensor | float) -> Tensor:
    return damping * metric + proximal + added


@pointwise
def _slope(
    gradient: Tensor,
    a: Tensor,
    b: Tensor | float,
    damping: Tensor,
    metric: Tensor,
    proximal: Tensor | float,
    step: Tensor,
) -> Tensor:
    return gradient + a + b + (damping * metric + proximal) * step


@pointwise
def _penalised(penalty: Tensor, gaps: Tensor, change: Tensor | float) -> Tensor:
    return torch.where(penalty > 0, penalty * (gaps + change), 0)


@pointwise
def _squares(old: Tensor, new: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    return scale * (new - old) * (new - old), scale * new * new


@pointwise
def _unfinished(size: Tensor, last: Tensor, whole: Tensor) -> Tensor:
    """The next correction is expected to shrink as this one did."""
    return (size * (size / last.minimum(whole)) > _ACCURACY * whole) & (size < _CONTRACTION * last)


@pointwise
def _beyond(left: Tensor, penalty: Tensor, sizes: Tensor, compliance: Tensor, size: Tensor, epsilon: float) -> Tensor:
    noise = 2 * ROUNDING * epsilon * sizes + _LEFT * (compliance * size).sqrt()
    return torch.where((penalty > 0) & (left.abs() > noise), 1.0, 0.0)
