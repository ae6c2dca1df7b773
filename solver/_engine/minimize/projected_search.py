"""Brings a step that crosses bounds back within them.

Merely cutting a step off at the bounds leaves the other coordinates where they only made sense with the whole of it.
So each pass stops some of the coordinates that cross a bound there, and solves again for the others. Those that reach
their bounds first are stopped first, since the others may cross only because of them.

Such a solution can be worse than no step at all. It is therefore only the target of a projected search (Lin and Moré,
1999) from the best step so far. No search loses any gain, and but for round-off the first leads downhill.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from solver import _sparse as sparse
from solver._program import largest, pointwise, total, when

from .model import Model, dot, is_positive, plus, product

_PASSES = 6  # Each is a factorisation. Later iterations settle what these leave.
_WIDENING = 3.0  # Of the window of coordinates that a pass stops. The last pass stops all that cross.


class _Path(NamedTuple):
    """The projection of the line from a feasible step to a `target`, at lengths from 0 to 1. Each array is (B, N)."""

    start: Tensor
    target: Tensor
    end: Tensor
    breakpoints: Tensor  # The length at which each coordinate arrives at its end.


class _Parabola(NamedTuple):
    """The model gains slope·t − ½·curvature·t² along a line. Each array is (B, 1)."""

    slope: Tensor
    curvature: Tensor


def within_bounds(solver: sparse.Solver, model: Model, added: Tensor | None, direction: Tensor) -> Tensor:
    """`direction` is the best step outside the model's active set, with `added` on the diagonal of JᵀJ."""
    bounds, values = model.problem.bounds, model.values
    assert bounds is not None and model.active is not None

    def refine(target: Tensor, clipped: Tensor, active: Tensor, best: Tensor | None, passes: int) -> Tensor:
        """`best` is None in the first pass, which searches only if its `target` crosses a bound."""
        with torch.no_grad():
            most = largest(overshoot := _overshoot(target, clipped, active))

        def solve_again() -> Tensor:
            so_far = _search(model, added, None, target, clipped) if best is None else best
            held, stopped = _stopped(clipped, active, overshoot, most, _WIDENING ** (1 - passes))
            factor = solver.factor(model.jacobian, added, held)
            descent = plus(model.descent, model.jacobian.apply(stopped), -1.0)
            again = plus(stopped, sparse.solve(factor, model.jacobian, added, descent))
            found = _search(model, added, so_far, again, inside := bounds.clip(values, again))
            found = refine(again, inside, held, found, passes - 1) if passes > 1 else found
            return bounds.reaching(values, found) if best is None else found

        return when(is_positive(most), solve_again, target if best is None else best)

    return refine(direction, bounds.clip(values, direction), model.active, None, _PASSES)


@pointwise
def _overshoot(direction: Tensor, clipped: Tensor, active: Tensor) -> Tensor:
    """The share of each free coordinate's step that lies beyond its bound. It counts double where the coordinate
    starts on that bound: the step then need not lead downhill at all, and tells nothing of which others to stop."""
    crossing = ((clipped < direction) | (clipped > direction)) & ~active
    return torch.where(crossing, torch.where(clipped == 0, 2, 1 - clipped / direction), 0)


@pointwise
def _stopped(clipped: Tensor, active: Tensor, overshoot: Tensor, most: Tensor, window: float) -> tuple[Tensor, Tensor]:
    """The active set with the coordinates that reach their bounds first, and the step within that set."""
    active = active | ((overshoot > 0) & (overshoot >= (1 - window) * most))
    return active, torch.where(active, clipped, 0)


def _search(model: Model, added: Tensor | None, start: Tensor | None, target: Tensor, end: Tensor) -> Tensor:
    """The path's best point up to its first bend, or else its end. The end also wins where the two differ only by the
    round-off of what `start` has gained, since that best point's derivative would be meaningless."""
    tiny, epsilon = torch.finfo(end.dtype).tiny, torch.finfo(end.dtype).eps
    if start is None:
        start, descent = product(end, 0.0), model.descent
    else:
        descent = plus(model.descent, model.jacobian.apply(start), -1.0)
        descent = descent if added is None else plus(descent, product(added, start), -1.0)
    breakpoints, negated_bends = _breakpoints(start, target, end, tiny)
    path, bend = _Path(start, target, end, breakpoints), product(largest(negated_bends), -1.0)

    def towards(point: Tensor) -> _Parabola:
        line = plus(point, path.start, -1.0)
        damping = [] if added is None else [product(line, line, added)]
        return _Parabola(dot(descent, line), total(model.curvature(line), *damping))

    lines, noise = (towards(end), towards(_along(path, bend))), dot(model.descent, start, epsilon)
    return _along(path, _best_length(*lines, bend, noise, tiny))


@pointwise
def _breakpoints(start: Tensor, target: Tensor, end: Tensor, tiny: float) -> tuple[Tensor, Tensor]:
    """`_Path.breakpoints`, and the lengths at which the path bends, negated. A coordinate that starts at its end makes
    no bend. Unrolled gradients pass through here, so the division gets harmless arguments where it is not used."""
    crosses = (end != target) & ((target - start).abs() > tiny)
    lengths = torch.where(crosses, end - start, 1) / torch.where(crosses, target - start, 1)
    return lengths, -torch.where(lengths > 0, lengths, 1)


@pointwise
def _best_length(to_end: _Parabola, to_bend: _Parabola, bend: Tensor, noise: Tensor, tiny: float) -> Tensor:
    slope, curvature = to_bend
    inside = (slope > 0) & (slope < curvature) & (curvature > tiny)
    share = torch.where(inside, slope, torch.where(slope > 0, 1.0, 0.0)) / torch.where(inside, curvature, 1)
    falls_short = to_end.slope - to_end.curvature / 2 + noise < share * (slope - share * curvature / 2)
    return torch.where(falls_short, share * bend, 1)


@pointwise
def _along(path: _Path, length: Tensor) -> Tensor:
    return torch.where(path.breakpoints <= length, path.end, path.start + length * (path.target - path.start))
