"""What implicit differentiation needs of a minimum without constraints: its gradient, and its Hessian's inverse."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from solver import _sparse as sparse
from solver._program import select

from ..evaluate.problem import Problem
from ..minimize.evaluator import negligible_change
from ..minimize.model import Model, dot
from ..minimize.state import Tolerances
from ..minimize.trial import ROUNDING, resolution
from ..plan import Values, detached

Inverse = Callable[[Tensor], Tensor]
SLIGHT = 1e-3  # Of the cost. A step that gains less changes the residuals, and so their curvature, by under 3%.


def _inverse(factor: sparse.Factor) -> Inverse:
    return lambda v: factor.solve(v.to(factor.dtype)).to(v.dtype)


class Stationarity:
    """`Sensitivity` is its counterpart with constraints."""

    def __init__(self, problem: Problem, values: Values, tolerances: Tolerances) -> None:
        self.problem, self.values, self._tolerances = problem, values, tolerances

    def conditions(self, step: Tensor | None) -> Tensor:
        return self.problem.gradient(self.values if step is None else self.problem.retract(self.values, step))

    @functools.cached_property
    def _second_order(self) -> Problem:
        return self.problem.to_second_order(detached(self.values))

    @functools.cached_property
    def _hessian(self) -> sparse.BlockHessian:
        return self._second_order.hessian(detached(self.values))

    @functools.cached_property
    def _model(self) -> Model:
        return Model.at(self.problem, detached(self.values))

    @functools.cached_property
    def _rounding(self) -> Tensor:
        """(B,): the cost of rounding the values."""
        errors = torch.finfo(self.values[0].dtype).eps * self.problem.magnitudes(detached(self.values)).double()
        return (self._hessian.diagonal() * errors.square()).sum(1)

    @functools.cached_property
    def noisy(self) -> Tensor:
        """bool (B,): rounding the values shows in the cost, as under a stiff cost far from the origin. The residuals
        then give the Hessian a false curvature, which no pivot need betray."""
        return self._rounding > torch.finfo(self.values[0].dtype).eps * self.problem.cost(detached(self.values)).abs()

    def factor(self, solver: sparse.Solver, exact: bool, held: Tensor | None) -> tuple[Inverse, sparse.Factor]:
        if exact:
            factor = solver.factor_hessian(self._hessian, held, gauge_fixed=False)
        else:
            factor = sparse.factor_with_gauge(solver, self._model.jacobian, held)
        return _inverse(factor), factor

    def inverse_with_gauge(
        self, solver: sparse.Solver, held: Tensor, gauss_newton: Inverse, isolated: Tensor, clear: Tensor
    ) -> tuple[Inverse, Tensor]:
        """The inverse Hessian without the `held` coordinates, and the batch elements that have one. They fix the gauge
        of those that are not `isolated`. The `clear` ones had no doubtful pivot.

        If the Hessian is still not definite, its symmetries are held too. So they are in a definite one at a refined
        float32 solution: the loss is blind to a symmetry at the returned values, and not quite there, which the inverse
        magnifies.
        """
        hessian = self._hessian_without_slope(solver, gauss_newton, clear)
        factor = solver.factor_hessian(hessian, held, gauge_fixed=True)
        if not solver.is_direct:
            return _inverse(factor), factor.ok
        if (suspect := ~(clear if solver.dtype is torch.float32 else factor.ok)).any():
            symmetries = sparse.symmetries(solver, hessian, self._model.jacobian, held, factor.ok) & suspect[:, None]
            if symmetries.any():
                factor = solver.factor_hessian(hessian, held | symmetries, gauge_fixed=True)
        # Only a small system's JᵀJ has a more precise factor to fall back on.
        return _inverse(factor), factor.ok & (isolated | sparse.resolves(factor, hessian) if solver.is_small else True)

    def _hessian_without_slope(
        self, solver: sparse.Solver, gauss_newton: Inverse, clear: Tensor
    ) -> sparse.BlockHessian:
        """The Hessian with the residuals that a last Gauss-Newton step would leave.

        Those have no slope, so that Hessian is exactly flat along a gauge. With the slope that a tolerance leaves it is
        not, and holding a coordinate that the gauge hardly moves would magnify the difference by the inverse square of
        that coordinate's share. A stiff cost's round-off likewise gives a false curvature, which swamps the soft modes.
        A step that offers much, as where J loses rank, is no correction, and is left out. Where the pivots were
        `clear`, so is any that removes more than round-off.
        """
        problem, model = self.problem, self._model
        step, cost = gauss_newton(model.descent), problem.cost_column(model.values).abs()
        least = resolution(cost, model.noise(), torch.finfo(solver.dtype).eps, problem.plan.residuals_by_element(cost))
        slight = negligible_change(self._tolerances, cost, least.maximum(SLIGHT * cost))
        offer = dot(model.descent, step, 0.5)
        chosen = (~clear | (self.noisy & (offer[:, 0] <= ROUNDING**2 * self._rounding)))[:, None] & (offer <= slight)
        if not chosen.any():
            return self._hessian
        changes = model.jacobian.matvec(select(chosen, step, 0))
        blocks = self._second_order.with_changed_residuals(self._hessian.blocks, model.values, changes)
        return sparse.BlockHessian(problem.plan.pattern, blocks)
