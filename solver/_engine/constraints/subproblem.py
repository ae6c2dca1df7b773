"""The quadratic program whose solution is an iteration's step.

    minimise gᵀd + ½ dᵀHd    subject to    c + Ad = 0 or ≤ 0,    lower ≤ d ≤ upper

H is the Hessian of the Lagrangian. While feasibility is being restored, the cost is left out, and the constraints are
elastic: the program is then the model of half the squared violation. All of it is in float64, whatever the dtype.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from solver._program import diagonals, pointwise, select, total
from solver._sparse import BlockJacobian

from ..evaluate.native import NativeKernel
from ..evaluate.problem import Problem
from ..minimize.model import divided, product
from ..minimize.state import Learnable
from ..minimize.trial import ROUNDING
from ..plan import Plan, Values
from . import rows
from .blocks import scatter, squared, weighted, without_rows
from .metric import completed

# How much stiffer than the cost each constraint is in the factor. A pass of iterative refinement then gains about as
# many digits as the factor loses. In float32, so many times the round-off of two constraints that repeat each other
# would swamp their multipliers.
_STIFFNESS = {torch.float64: 1e8, torch.float32: 1e6}
# Refinement stalls where soft unknowns are held only through a long chain of constraints. The compliance then counts
# each unknown as at least a share of the mean metric. That share, the floor, starts at zero and rises by these steps.
_FLOOR_STEP, HIGHEST_FLOOR = 1e3, 1e3
_ROUND_OFF = 1e-20  # A smaller share is that of a column of J that should be zero.


class Subproblem(NamedTuple):
    plan: Plan
    dtype: torch.dtype  # The problem's.
    errors: tuple[Tensor, ...]  # For each group, (B, K, m).
    jacobian: BlockJacobian  # J of the costs, and A of the constraints.
    normals: BlockJacobian  # A alone: the costs' blocks have no rows.
    hessians: tuple[Tensor, ...]  # For each group, (B, K, d, d). An affine one has no rows, and its JᵀJ serves.
    ones: tuple[Tensor, ...]  # For each group, (B, K, 1).
    gradient: Tensor  # (B, N)
    lower: Tensor  # (B, N), and like `upper` zero at a fixed coordinate
    upper: Tensor
    constraints: Tensor  # (B, M)
    inequality: Tensor  # bool (B, M)
    sizes: Tensor  # (B, M): of the terms that cancel in each constraint.
    restoring: Tensor  # bool (B, 1)
    proximal: Tensor | float  # (B, N): the variable damping, which is added to H.
    # With these scales, metric·d², c²/compliance and compliance·y² are all in units of the cost.
    metric: Tensor  # (B, N): the diagonal of JᵀJ or of H, whichever is larger. For the rest, see `metric.py`.
    mean_metric: Tensor  # (B, 1)
    compliance: Any = None  # (B, M): the diagonal of A (metric)⁻¹ Aᵀ. Zero for a constraint that no step can change.
    penalty: Any = None  # (B, M): the reciprocal of the KKT matrix's regularisation, or zero with the compliance.

    @staticmethod
    def at(
        problem: Problem, values: Values, multipliers: Tensor, restoring: Tensor, floor: Tensor, learnable: Learnable
    ) -> Subproblem:
        plan, dtype, (narrow, jacobian) = problem.plan, values[0].dtype, problem.linearize(values)
        errors, jacobian = [r.double() for r in narrow], jacobian.double()
        constraints, inequality = rows.gather(plan, errors), rows.inequalities(plan, errors)
        multipliers = select(restoring, rows.violated(constraints, inequality), multipliers)
        hessians = _hessians(rows.with_multipliers(problem, multipliers.to(dtype)), values, jacobian)
        of_costs, of_constraints = _shares(restoring, floor)
        gradient = product(jacobian.rmatvec(rows.spread(plan, rows.filled(constraints, 0.0), errors)), of_costs)
        lower, upper = (x.double() for x in _room(problem, values, gradient.to(dtype)))
        if (share := learnable.share()) is not None:  # The shortened step must reach a bound, whatever the rounding.
            share = share if isinstance(share, float) else share.double()
            lower, upper = (divided(x, share, 1 + ROUNDING * torch.finfo(dtype).eps) for x in (lower, upper))

        squares, ones, weights, curvatures = squared(jacobian), [], [], []
        for group, error, hessian in zip(plan.groups, errors, hessians):
            ones.append(rows.filled(error.flatten(1).narrow(1, 0, group.count), 1.0).reshape(-1, group.count, 1))
            weights.append(
                _broadcast(error.flatten(1), of_constraints if group.relation else of_costs).reshape(*error.shape)
            )
            own = diagonals(hessian) if hessian.numel() else hessian
            curvatures.append(own if group.relation else weighted(own, of_costs))
        diagonal = squares.rmatvec(weights)
        larger, touched = _larger(diagonal, scatter(jacobian, curvatures, ones), lower, upper)
        mean = _mean(total(larger), total(touched))
        magnitudes, normal_squares = problem.magnitudes(values).double(), _normals(plan, squares)
        sizes = _sizes(rows.gather(plan, normal_squares.matvec(product(magnitudes, magnitudes))), constraints)
        qp = Subproblem(
            plan,
            dtype,
            tuple(errors),
            jacobian,
            _normals(plan, jacobian),
            hessians,
            tuple(ones),
            gradient,
            lower,
            upper,
            constraints,
            inequality,
            sizes,
            restoring,
            _variable_damping(learnable, diagonal, of_costs),
            completed(larger, diagonal, mean, plan, normal_squares),
            mean,
        )
        return qp.with_floor(floor, normal_squares)

    def with_floor(self, floor: Tensor, normal_squares: BlockJacobian | None = None) -> Subproblem:
        """With its compliance and penalty."""
        reciprocal = _reciprocal(self.metric, self.mean_metric, floor, self.lower, self.upper)
        compliance = rows.gather(self.plan, (normal_squares or squared(self.normals)).matvec(reciprocal))
        return self._replace(
            compliance=compliance, penalty=_penalty(compliance, self.restoring, _STIFFNESS[self.dtype])
        )

    def shortened(self, reach: Tensor) -> Subproblem:
        """With g and the violation times `reach`, (B, 1). Its solution is that share of the whole step, bent by the
        bounds and inequalities, as on the projection arc of a projected Newton method."""
        constraints = _shortened(self.constraints, self.inequality, reach)
        return self._replace(gradient=product(self.gradient, reach), constraints=constraints)

    def rows_times(self, step: Tensor) -> Tensor:
        """A step."""
        return rows.gather(self.plan, self.normals.matvec(step))

    def columns_times(self, multipliers: Tensor) -> Tensor:
        """Aᵀ multipliers."""
        nothing = [multipliers.new_empty(*x.shape[:2], 0) for x in self.normals.blocks]
        return self.normals.rmatvec(rows.spread(self.plan, multipliers, nothing))


def safe_floor(dtype: torch.dtype) -> float:
    """The floor beyond which the factor loses digits: the mean itself, or more under float32's softer penalty."""
    return _STIFFNESS[torch.float64] / _STIFFNESS[dtype]


def raised_floor(floor: Tensor) -> Tensor:
    return (floor * _FLOOR_STEP).clamp(1 / _FLOOR_STEP, HIGHEST_FLOOR)


def _normals(plan: Plan, jacobian: BlockJacobian) -> BlockJacobian:
    pairs = zip(plan.groups, jacobian.blocks)
    return BlockJacobian(plan.pattern, [x if group.relation else without_rows(x) for group, x in pairs])


def _hessians(problem: Problem, values: Values, jacobian: BlockJacobian) -> tuple[Tensor, ...]:
    blocks = []
    for like, (kernel, operands, finished) in zip(jacobian.blocks, problem.to_second_order(values).each(values)):
        affine = isinstance(kernel, NativeKernel) and kernel.affine
        blocks.append(without_rows(like) if affine else finished(kernel.hessian(operands)).double())
    return tuple(blocks)


def _variable_damping(learnable: Learnable, diagonal: Tensor, weight: Tensor) -> Tensor | float:
    given = learnable.variable_damping, learnable.relative_variable_damping
    absolute, relative = (0.0 if x is None else x.double() for x in given)
    return 0.0 if all(x is None for x in given) else _proximal(absolute, relative, diagonal, weight)


def _room(problem: Problem, values: Values, like: Tensor) -> tuple[Tensor, Tensor]:
    """The least and the greatest step."""
    ends = rows.filled(like, -torch.inf), rows.filled(like, torch.inf)
    if not (bounds := problem.bounds):
        return ends
    lower, upper = (bounds.clip(values, end) for end in ends)
    return (lower, upper) if bounds.fixed is None else _unless(bounds.fixed, lower, upper)


@pointwise
def _unless(fixed: Tensor, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
    return torch.where(fixed, 0, lower), torch.where(fixed, 0, upper)


@pointwise
def _shortened(constraints: Tensor, inequality: Tensor, reach: Tensor) -> Tensor:
    return torch.where(inequality & (constraints < 0), constraints, reach * constraints)


@pointwise
def _broadcast(like: Tensor, value: Tensor) -> Tensor:
    return torch.where(like > 0, value, value)


@pointwise
def _shares(restoring: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
    """The weights of the costs' squares and of the constraints' in what is being minimised."""
    return torch.where(restoring, 0.0, 1.0), torch.where(restoring, 1.0, 0.0)


@pointwise
def _larger(diagonal: Tensor, exact: Tensor | float, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
    """The metric of the free coordinates that a cost touches, and a one for each of them."""
    touched = (diagonal > 0) & (lower < upper)
    larger = diagonal if isinstance(exact, float) else diagonal.maximum(exact.abs())
    return torch.where(touched, torch.where(larger.isfinite(), larger, diagonal), 0), torch.where(touched, 1.0, 0.0)


@pointwise
def _mean(summed: Tensor, count: Tensor) -> Tensor:
    return torch.where(count > 0, summed / count, 1)


@pointwise
def _sizes(squares: Tensor, constraints: Tensor) -> Tensor:
    return squares.sqrt().maximum(constraints.abs())


@pointwise
def _proximal(absolute: Any, relative: Any, diagonal: Tensor, weight: Tensor) -> Tensor:
    return weight * (absolute + relative * diagonal)


@pointwise
def _reciprocal(metric: Tensor, mean: Tensor, floor: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    return torch.where(lower < upper, 1 / metric.maximum(floor.clamp(min=_ROUND_OFF) * mean), 0)


@pointwise
def _penalty(compliance: Tensor, restoring: Tensor, stiffness: float) -> Tensor:
    penalty = torch.where(restoring, 1, stiffness / compliance)
    return torch.where((compliance > 0) & penalty.isfinite(), penalty, 0)
