"""The quadratic model of the cost around a point, and the damped steps that minimise it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from solver import sparse

from .plan import ERROR, SCALE, Point
from .problem import Problem


def round_off_pivot(dtype: torch.dtype) -> float:
    """The fraction of its diagonal entry below which a pivot of the normal equations is nothing but round-off."""
    return 1e-13 if dtype == torch.float64 else 2e-7


class Damping(NamedTuple):
    """Adds strength * scale + floor to the diagonal of JᵀJ."""

    strength: Tensor | float  # (B or 1, 1)
    scale: Tensor | None = None  # (B, N); None: ones
    floor: float = 0.0


class Direction(NamedTuple):
    delta: Tensor  # (B, N)
    ok: Tensor  # bool (B,): the system could be solved
    singular: Tensor | None = None  # bool (B, N): where it could not
    resolve: Callable[[Tensor], Tensor] | None = None  # Solves the same system for another right-hand side.
    # For a step that bends: the straight step, which the model predicts, and bool (B,) where it bent too far.
    tangent: Tensor | None = None
    doubtful: Tensor | None = None


class LinearSolver(Protocol):
    def __call__(self, model: Model, damping: Damping | None) -> Direction: ...


@dataclass(frozen=True, eq=False)
class Model:
    """cost(retract(point, h)) ≈ cost(point) + gradientᵀh + ½‖jacobian h‖²."""

    problem: Problem
    point: Point
    residuals: tuple[Tensor, ...]
    jacobian: sparse.BlockJacobian
    gradient: Tensor  # (B, N), zero in the held coordinates
    diagonal: Tensor  # (B, N), of JᵀJ
    held: Tensor | None  # bool (B, N)

    @staticmethod
    def at(problem: Problem, point: Point) -> Model:
        residuals, jacobian = problem.linearize(point)
        gradient, diagonal = jacobian.gradient_and_diagonal(residuals)
        held = problem.limits.held(point, gradient) if problem.limits else None
        if held is not None:
            gradient = gradient.masked_fill(held, 0)
        return Model(problem, point, residuals, jacobian, gradient, diagonal, held)

    def curvature(self, step: Tensor) -> Tensor:
        """‖jacobian step‖², (B,)."""
        first, *rest = [part.square().sum((1, 2)) for part in self.jacobian.matvec(step)]
        return sum(rest, first)

    def decrease(self, step: Tensor) -> Tensor:
        return -(self.gradient * step).sum(1) - 0.5 * self.curvature(step)

    def second_derivative(self, step: Tensor) -> list[Tensor]:
        """Of the residuals along the step, by a finite difference over a tenth of it."""
        scales = self.problem.values(SCALE, self.point)
        errors = self.problem.values(ERROR, self.problem.retract(self.point, 0.1 * step))
        parts = zip(scales, errors, self.residuals, self.jacobian.matvec(step))
        return [200 * (scale * error - residual) - 20 * slope for scale, error, residual, slope in parts]

    @torch.no_grad()
    def round_off(self) -> Tensor:
        """(B,): the cost of the error that merely storing the point makes."""
        total = torch.zeros_like(self.gradient[:, 0])
        for space, x in zip(self.problem.plan.spaces, self.point):
            size = x if space.retraction is None else x.flatten(2).abs().amax(2, keepdim=True)
            total += (space.part(self.diagonal) * size.square()).sum((1, 2))
        return total * torch.finfo(total.dtype).eps ** 2

    def added_diagonal(self, damping: Damping | None) -> Tensor | None:
        if damping is None:
            return None
        added = damping.strength * (torch.ones_like(self.gradient) if damping.scale is None else damping.scale)
        return added + damping.floor if damping.floor else added


class Factoring:
    """The `LinearSolver` that factors the normal equations. It serves one solve, recycling its factor's memory."""

    def __init__(self, factorize: sparse.Factoriser, default: Damping | None = None) -> None:
        self.factorize, self.default = factorize, default
        self._spare: sparse.Factor | None = None

    def __call__(self, model: Model, damping: Damping | None) -> Direction:
        damping = self.default if damping is None else damping
        added = model.added_diagonal(damping)
        tolerance = round_off_pivot(model.gradient.dtype) if damping is None else 0.0
        factor = self.factorize(model.jacobian, added, fixed=model.held, tolerance=tolerance, reuse=self._spare)
        resolve = partial(sparse.solve, factor, model.jacobian, added)
        delta = resolve(-model.gradient)
        self._spare = None if delta.requires_grad else factor
        return Direction(delta, factor.ok, factor.singular, resolve)
