"""The quadratic model of the cost around a point, and the damped steps that minimise it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from solver import sparse

from .plan import Point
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
        delta = sparse.solve(factor, model.jacobian, added, -model.gradient)
        self._spare = None if delta.requires_grad else factor
        return Direction(delta, factor.ok, factor.singular)
