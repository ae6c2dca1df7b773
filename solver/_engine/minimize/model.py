"""The quadratic model of the cost around a point, and the damped steps that minimise it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from solver import _sparse as sparse

from ..evaluate.problem import Problem
from ..plan import ERROR, SCALE, Values

_PASSES = 6
FLAT_PIVOT = 1e-11  # A pivot this small, beside its diagonal entry, has too few digits to divide by.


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
    # For a step that bends: the straight step, which the model predicts.
    tangent: Tensor | None = None
    marked: Tensor | None = None  # bool (B,): whatever the policy wants to know again when it judges the step
    extended: bool = False  # `resolve` can see curvature below the dtype's epsilon.
    restraint: Tensor | None = None  # (B,): see `Model.restraint`


class LinearSolver(Protocol):
    def __call__(self, model: Model, damping: Damping | None) -> Direction: ...


class Model(NamedTuple):
    """cost(retract(point, h)) ≈ cost(point) + gradientᵀh + ½‖jacobian h‖²."""

    problem: Problem
    values: Values
    residuals: tuple[Tensor, ...]
    jacobian: sparse.BlockJacobian
    gradient: Tensor  # (B, N), zero in the held coordinates
    diagonal: Tensor  # (B, N), of JᵀJ
    held: Tensor | None  # bool (B, N)

    @staticmethod
    def at(problem: Problem, values: Values) -> Model:
        residuals, jacobian = problem.linearize(values)
        return Model.of(problem, values, residuals, jacobian, *jacobian.reduction(residuals)())

    @staticmethod
    def of(
        problem: Problem,
        values: Values,
        residuals: tuple[Tensor, ...],
        jacobian: sparse.BlockJacobian,
        gradient: Tensor,
        diagonal: Tensor,
    ) -> Model:
        held = problem.bounds.held(values, gradient) if problem.bounds else None
        if held is not None:
            gradient = gradient.masked_fill(held, 0)
        return Model(problem, values, residuals, jacobian, gradient, diagonal, held)

    def curvature(self, step: Tensor) -> Tensor:
        """‖jacobian step‖², (B,)."""
        first, *rest = [(part * part).sum((1, 2)) for part in self.jacobian.matvec(step)]
        return sum(rest, first)

    def decrease(self, step: Tensor) -> Tensor:
        return (self.gradient * step).sum(1).add(self.curvature(step), alpha=0.5).neg()

    def second_derivative(self, step: Tensor) -> list[Tensor]:
        """Of the residuals along the step, by a finite difference over a tenth of it."""
        scales = self.problem.evaluate(SCALE, self.values)
        errors = self.problem.evaluate(ERROR, self.problem.retract(self.values, 0.1 * step))
        parts = zip(scales, errors, self.residuals, self.jacobian.matvec(step))
        return [200 * (scale * error - residual) - 20 * slope for scale, error, residual, slope in parts]

    @torch.no_grad()
    def round_off(self) -> Tensor:
        """(B,): the cost of the error that merely storing the point makes."""
        sizes = self.problem.magnitudes(self.values)
        return (self.diagonal * sizes.square()).sum(1) * torch.finfo(sizes.dtype).eps ** 2

    @torch.no_grad()
    def restraint(self, resolve: Callable[[Tensor], Tensor], added: Tensor) -> Tensor:
        """(B,): how much the damping λ holds back the response to these residuals and to arbitrary ones.

        A mode of curvature c adds about c/λ if it is softer than the damping, and (λ/c)³ if it is stiffer. A flat
        one, whose c is round-off, thus adds next to nothing.
        """
        generator = torch.Generator().manual_seed(0)
        squares = torch.cat([r.flatten(1) for r in self.residuals], dim=1).square().mean(1)
        to_unit = squares.rsqrt().nan_to_num(0, 0)[:, None, None]
        probe = [
            r * to_unit + torch.randn(r.shape[1:], generator=generator, device="cpu").to(r) for r in self.residuals
        ]
        response = resolve(added * resolve(self.jacobian.rmatvec(probe)))
        return (added * response.square()).sum(1)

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
        added, tolerance = self._terms(model, damping)
        factor, delta = self._solve(model, added, model.held, tolerance, -model.gradient)
        if model.problem.bounds and model.problem.bounds.bounded:
            return Direction(self._within_bounds(model, added, delta), factor.ok, factor.singular)
        resolve = partial(sparse.solve, factor, model.jacobian, added)
        return Direction(delta, factor.ok, factor.singular, resolve, extended=factor.extended)

    def _terms(self, model: Model, damping: Damping | None) -> tuple[Tensor | None, float]:
        """What is added to the diagonal, and the tolerance for pivots."""
        damping = self.default if damping is None else damping
        return model.added_diagonal(damping), round_off_pivot(model.gradient.dtype) if damping is None else 0.0

    def repeater(self, model: Model, damping: Damping | None, rhs: Tensor) -> Callable[[], Tensor | None] | None:
        """For a model that is overwritten in place and has no bounds: a function that solves its present system, and
        gives None if that needs more care. None: the factoriser has no such function."""
        added, tolerance = self._terms(model, damping)
        factor = self._spare = self.factorize(model.jacobian, added, fixed=model.held, tolerance=tolerance)
        renew = factor.renewal(model.jacobian, added, model.held, tolerance)
        if renew is None:
            return None
        solve, varies = factor.solver(rhs), damping is not None and damping.scale is not None

        def repeat() -> Tensor | None:
            if varies and added is not None:
                added[...] = self._terms(model, damping)[0]  # type: ignore[assignment]
            return solve() if renew() else None

        return repeat

    def _solve(
        self, model: Model, added: Tensor | None, held: Tensor | None, tolerance: float, rhs: Tensor
    ) -> tuple[sparse.Factor, Tensor]:
        factor = self._spare
        renew = None if factor is None else factor.renewal(model.jacobian, added, held, tolerance)
        if factor is None or renew is None or not renew():
            factor = self.factorize(model.jacobian, added, fixed=held, tolerance=tolerance, reuse=factor)
        delta = sparse.solve(factor, model.jacobian, added, rhs)
        self._spare = None if delta.requires_grad else factor
        return factor, delta

    def _within_bounds(self, model: Model, added: Tensor | None, delta: Tensor) -> Tensor:
        """Stops the coordinates that cross a bound there, and solves again for the others, while the model gains.

        Merely cutting a step short leaves the others where they only made sense with the whole of it.
        """
        bounds, values, held = model.problem.bounds, model.values, model.held
        assert bounds is not None and held is not None
        best, clipped = delta, bounds.clip(values, delta)
        with torch.no_grad():
            gain = model.decrease(clipped).clamp(min=0)
        for _ in range(_PASSES if delta.is_cpu else 1):  # Asking whether to go on would make the host wait.
            crossing = (clipped != delta) & ~held
            if delta.is_cpu and not crossing.any():
                break
            held = held | crossing
            stopped = torch.where(held, clipped, 0)
            delta = stopped + self._solve(model, added, held, 0.0, -model.gradient - model.jacobian.apply(stopped))[1]
            clipped = bounds.clip(values, delta)
            with torch.no_grad():
                new = model.decrease(clipped)
                better, gain = new > gain, torch.fmax(new, gain)
            best = torch.where(better[:, None], bounds.landing(values, clipped), best)
        return best
