"""What implicit differentiation needs of a constrained solution: its KKT conditions, and their Jacobian's inverse."""

from __future__ import annotations

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from solver import _sparse as sparse
from solver._messages import caller
from solver._program import select

from ..evaluate.problem import Problem
from ..gradients.stationarity import SLIGHT
from ..minimize.state import Learnable
from ..minimize.trial import ROUNDING
from ..plan import Values, detached
from . import rows
from .kkt import Curvature, Kkt, Point
from .subproblem import HIGHEST_FLOOR, Subproblem, raised_floor

# A slack or a multiplier counts as zero below this share of the terms that it is made of.
_VANISHING = {torch.float64: 1e-8, torch.float32: 1e-5}


class _Inverse:
    """Of the KKT matrix. The graph keeps it, so it must not refer to the problem's data, which would keep the graph."""

    def __init__(
        self, qp: Subproblem, solver: sparse.Solver, exact: bool, active: Tensor, held: Tensor | None, floor: Tensor
    ) -> None:
        held = torch.zeros_like(qp.gradient, dtype=torch.bool) if held is None else held
        curvature = Curvature(torch.full_like(qp.restoring, exact), *[torch.zeros_like(floor)] * 2)
        self._factor = lambda qp: Kkt(qp, solver, curvature, torch.where(active, qp.penalty, 0), held)
        self.kkt, self._floor = self._factor(qp), floor

    def __call__(self, v: Tensor) -> Tensor:
        top, bottom = (-x.double() for x in v.split([self.kkt.qp.gradient.shape[1], self.kkt.penalty.shape[1]], dim=1))
        origin = Point(torch.zeros_like(top), torch.zeros_like(bottom), top, bottom)
        while True:
            system = self.kkt.with_vectors(top, bottom)
            point = system.refined(system.corrected(origin), ~system.qp.restoring)
            if not (stalled := system.stalled(point)).any():
                break
            if not (stalled := stalled & (self._floor < HIGHEST_FLOOR)).any():
                message = "The constraints are so nearly dependent at the solution that its gradient is inaccurate. "
                warnings.warn(
                    message + "Remove the redundant ones, or use float64.", RuntimeWarning, stacklevel=caller()
                )
                break
            self._floor = torch.where(stalled, raised_floor(self._floor), self._floor)
            self.kkt = self._factor(self.kkt.qp.with_floor(self._floor))
        return torch.cat([point.step, point.multipliers], dim=1).to(v.dtype)


class Sensitivity:
    """The unknowns of the conditions are (B, N + M): a step, and a change in the multipliers."""

    def __init__(self, problem: Problem, values: Values, multipliers: Tensor, floor: Tensor) -> None:
        self.problem, self.values, self.multipliers = problem, values, multipliers
        self._size, self._floor, restoring = problem.plan.pattern.size, floor, torch.zeros_like(floor, dtype=torch.bool)
        with torch.no_grad():
            self._qp = Subproblem.at(problem, detached(values), multipliers, restoring, floor, Learnable())

    def conditions(self, unknowns: Tensor | None) -> Tensor:
        """The Lagrangian's gradient, and the constraints. The inverse ignores the rows of those that are inactive."""
        values, multipliers = self.values, self.multipliers.to(self.values[0].dtype)
        if unknowns is not None:
            values = self.problem.retract(values, unknowns[:, : self._size])
            multipliers = multipliers + unknowns[:, self._size :]
        gradient = rows.with_multipliers(self.problem, multipliers).gradient(values)
        return torch.cat([gradient, rows.constraint_values(self.problem, values)], dim=1)

    @torch.no_grad()
    def factor(
        self, solver: sparse.Solver, exact: bool, held: Tensor | None
    ) -> tuple[Callable[[Tensor], Tensor], sparse.Factor]:
        """Applies the inverse of the KKT matrix, with the exact Hessian or with JᵀJ. Also gives its factor."""
        settings = solver, exact, ~self._qp.inequality | (self.multipliers > 0), held, self._floor
        inverse = _Inverse(self._qp, *settings)
        if exact and not all(map(torch.equal, hessians := self._without_slope(inverse.kkt), self._qp.hessians)):
            inverse = _Inverse(self._qp._replace(hessians=hessians), *settings)
        return inverse, inverse.kkt.factor

    def _without_slope(self, kkt: Kkt) -> tuple[Tensor, ...]:
        """The Hessians at the residuals that a last step would leave, which is free of a stiff cost's round-off. See
        `Stationarity`, which does the same."""
        qp, values = self._qp, detached(self.values)
        slope = qp.gradient + qp.columns_times(self.multipliers)
        step = kkt.correction(slope, torch.zeros_like(self.multipliers))[0]
        x, cost = self.problem.magnitudes(values).double(), self.problem.cost_without_constraints(values).abs()
        noise = (ROUNDING * torch.finfo(qp.dtype).eps) ** 2 * (qp.metric * x * x).sum(1)
        slight = (slope * step).sum(1).abs() / 2 <= SLIGHT * cost + noise
        changes = [change.to(qp.dtype) for change in qp.jacobian.matvec(select(slight, step, 0))]
        return tuple(self.problem.with_changed_residuals(qp.hessians, values, changes))

    @torch.no_grad()
    def strictly_complementary(self) -> Tensor:
        """bool (B,): no inequality or bound holds with a multiplier of zero, where the solution has a kink."""
        qp, y, share = self._qp, self.multipliers, _VANISHING[self.values[0].dtype]
        steepness = torch.where(qp.lower < qp.upper, qp.gradient.square() / qp.metric, 0).sum(1, keepdim=True)
        x = self.problem.magnitudes(self.values).double()
        # At a cost of zero, round-off is all the gradient there is.
        steepness += (ROUNDING * torch.finfo(qp.dtype).eps / share) ** 2 * (qp.metric * x * x).sum(1, keepdim=True)
        least = share * (qp.sizes + (steepness * qp.compliance).sqrt())
        of_rows = qp.inequality & (qp.compliance > 0) & (qp.constraints.abs() <= least) & (y * qp.compliance <= least)
        slope = qp.gradient + qp.columns_times(y)
        least = share * (x + (steepness / qp.metric).sqrt())
        near = (qp.lower < qp.upper) & (torch.minimum(-qp.lower, qp.upper) <= least)
        return ~(of_rows.any(1) | (near & (slope.abs() <= least * qp.metric)).any(1))
