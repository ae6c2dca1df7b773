"""Brings a step that crosses bounds back within them, by projected searches (Lin and Moré, 1999).

Merely cutting a step off at the bounds leaves the other coordinates where they only made sense with the whole of it.
So each pass follows the step's projection onto the bounds as far as the model gains, holds the coordinates that have
reached a bound by then, and solves again for the others. No pass loses any gain, and the first is sure of some.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from solver import _sparse as sparse
from solver._program import absolute, largest, map_leaves, pointwise, select, total, when

from .model import Model, dot, is_positive, plus, product

_PASSES = 6  # Each is a factorisation. Later iterations settle what these leave.


class _Point(NamedTuple):
    """On the path of a search."""

    step: Tensor  # (B, N)
    gain: Tensor  # (B, 1): the decrease of the damped model.
    length: Tensor  # (B, 1): zero at the path's start, and one at its end.


class _Path(NamedTuple):
    """The projection of the line from a feasible step to a `target`. Each array is (B, N)."""

    start: Tensor
    target: Tensor
    clipped: Tensor
    breakpoints: Tensor  # The length at which a coordinate reaches its bound. Above one if it does not.


@dataclass(frozen=True)
class _Subproblem:
    """The damped model, within the bounds."""

    solver: sparse.Solver
    model: Model
    added: Tensor | None  # To the diagonal of JᵀJ.
    clip: Callable[[Tensor], Tensor]

    def crosses(self, step: Tensor) -> Tensor:
        with torch.no_grad():
            return is_positive(largest(absolute(plus(step, self.clip(step), -1.0))))

    def descend(self, start: Tensor, gain: Tensor, target: Tensor, held: Tensor, passes: int) -> Tensor:
        """`target` is the best step that leaves the `held` coordinates as they are in `start`."""
        clipped, tiny = self.clip(target), torch.finfo(target.dtype).tiny
        path = _Path(start, target, clipped, _breakpoints(start, target, clipped, held, tiny))
        best = self._search(path, gain)
        if not passes:
            return best.step
        held, stopped = _stopped(held, path.breakpoints, best)
        jacobian = self.model.jacobian
        descent = plus(self.model.descent, jacobian.apply(stopped), -1.0)
        factor = self.solver.factor(jacobian, self.added, held)
        again = plus(stopped, sparse.solve(factor, jacobian, self.added, descent))
        return when(self.crosses(again), lambda: self.descend(best.step, best.gain, again, held, passes - 1), again)

    def _search(self, path: _Path, gain: Tensor) -> _Point:
        """The best of three points: the path's end, the best point before its first bend, and the geometric mean of the
        end and that bend. The second always gains, and the others stop many coordinates in one pass."""
        bend, midway, end = _lengths(largest(_negated_bends(path.breakpoints)))
        at_bend = self._point(path, bend)
        curvature = self._curvature(plus(at_bend.step, path.start, -1.0))
        length, most = _before_bend(gain, at_bend.gain, curvature, bend, torch.finfo(gain.dtype).tiny)
        best = self._point(path, end)
        for point in self._point(path, midway), _Point(_along(path, length), most, length):
            better = is_positive(plus(point.gain, best.gain, -1.0))
            best = map_leaves(lambda new, old, better=better: select(better, new, old), point, best)
        return best

    def _point(self, path: _Path, length: Tensor) -> _Point:
        step = _along(path, length)
        return _Point(step, plus(dot(self.model.descent, step), self._curvature(step), -0.5), length)

    def _curvature(self, step: Tensor) -> Tensor:
        undamped = self.model.curvature(step)
        return undamped if self.added is None else total(undamped, product(step, step, self.added))


def within_bounds(solver: sparse.Solver, model: Model, added: Tensor | None, direction: Tensor) -> Tensor:
    """`direction` is the damped model's best step outside its active set."""
    bounds, values, active = model.problem.bounds, model.values, model.active
    assert bounds is not None and active is not None
    subproblem = _Subproblem(solver, model, added, lambda step: bounds.clip(values, step))

    def from_zero() -> Tensor:
        zero = product(direction, 0.0)
        return bounds.reaching(values, subproblem.descend(zero, total(zero), direction, active, _PASSES))

    return when(subproblem.crosses(direction), from_zero, direction)


# Unrolled gradients pass through the lengths. So each division gets harmless arguments where its result is not used.


@pointwise
def _breakpoints(start: Tensor, target: Tensor, clipped: Tensor, held: Tensor, tiny: float) -> Tensor:
    crosses = (clipped != target) & ~held
    moves = crosses & ((target - start).abs() > tiny)
    share = torch.where(moves, clipped - start, 0) / torch.where(moves, target - start, 1)
    return torch.where(crosses, share, 2)


@pointwise
def _negated_bends(breakpoints: Tensor) -> Tensor:
    """A coordinate that starts on its bound never moves, and so makes no bend."""
    return -torch.where(breakpoints > 0, breakpoints.clamp(max=1), 1)


@pointwise
def _lengths(negated_bend: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return -negated_bend, (-negated_bend).sqrt(), 0 * negated_bend + 1


@pointwise
def _before_bend(at_start: Tensor, at_bend: Tensor, curvature: Tensor, bend: Tensor, tiny: float) -> tuple[Tensor, ...]:
    """The length and the gain at the vertex of the parabola through two gains, or at the nearer end."""
    rise = at_bend - at_start
    inside = (2 * rise.abs() < curvature) & (curvature > tiny)
    vertex = 0.5 + torch.where(inside, rise, 0) / torch.where(inside, curvature, 1)
    share = torch.where(inside, vertex, torch.where(rise >= 0, 1.0, 0.0))
    return share * bend, at_start + share * (rise + (1 - share) * curvature / 2)


@pointwise
def _along(path: _Path, length: Tensor) -> Tensor:
    return torch.where(path.breakpoints <= length, path.clipped, path.start + length * (path.target - path.start))


@pointwise
def _stopped(held: Tensor, breakpoints: Tensor, point: _Point) -> tuple[Tensor, Tensor]:
    """The coordinates that are held from this point on, and their part of its step."""
    held = held | (breakpoints <= point.length)
    return held, torch.where(held, point.step, 0)
