"""The diagonal D that scales Levenberg-Marquardt's damping, and what a change in the diagonal of JᵀJ warns of.

D is that diagonal's running maximum (Moré, 1978). So units do not matter, and a parameter whose effect fades stays
damped, and does not run off. The maximum is over the best points alone, and a rejected step leaves it as it was, since
gradients repeat only the accepted steps.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from solver._program import largest, pointwise, total

from .state import History, Scale

# Under light damping D decays, and an undamped step starts it afresh, or it would strand a parameter whose effect
# rightly shrinks: even the least damping would freeze that, and none would be too little.
LIGHT_DAMPING, _DECAY = 1e-3, 0.25
_UNSTABLE = 0.3  # The mean of |new − old| / (new + old) over the diagonal: about a doubling of every entry.
# An entry that has grown so many times shows a pole, such as a camera's plane, with other minima beyond. One that has
# shrunk so many times shows a plateau, from which no step returns.
_POLE, _PLATEAU = 1e8, 1e4
# An entry was round-off if it was below its new size times this power of epsilon. Round-off gives a power of about 2,
# and the poles of a float64 bundle give less than this one.
_ROUND_OFF = 1.25
_WAS_ROUND_OFF, _AT_POLE, _ON_PLATEAU = 3, 2, 1


class Change(NamedTuple):
    """Of the diagonal, since the best point. The fields are (B, 1), and the properties are for pointwise functions."""

    excess: Tensor  # Σ (|new − old| / (new + old) − _UNSTABLE), over the coordinates that some cost touches.
    worst: Tensor  # The highest of _WAS_ROUND_OFF, _AT_POLE and _ON_PLATEAU that some entry shows, or zero.

    @property
    def is_unstable(self) -> Tensor:
        """The diagonal has changed throughout, as when a decay rate runs off to a plateau, or was round-off."""
        return (self.excess > 0) | (self.worst >= _WAS_ROUND_OFF)

    @property
    def ran_off(self) -> Tensor:
        """Some entry shows a plateau or a pole."""
        return self.worst >= _ON_PLATEAU

    @property
    def at_pole(self) -> Tensor:
        return self.worst >= _AT_POLE


def rescaled(diagonal: Tensor, old: Scale, damping: Tensor, moved: Tensor) -> tuple[Scale, Tensor, Change]:
    """`Step.scale`; D, (B, N), with a one wherever nothing touches a coordinate; and the change. Unless it has
    `moved`, an element is back at its best point."""
    scale, metric, changes, signs = _by_coordinate(diagonal, old, damping, moved, torch.finfo(diagonal.dtype).eps)
    with torch.no_grad():
        return scale, metric, Change(total(changes), largest(signs))


@pointwise
def _by_coordinate(
    diagonal: Tensor, old: Scale, damping: Tensor, moved: Tensor, epsilon: float
) -> tuple[Scale, Tensor, Tensor, Tensor]:
    remembered = torch.where(damping < LIGHT_DAMPING, old.metric * _DECAY, old.metric)
    metric = diagonal.maximum(torch.where(damping == 0, 0, remembered))
    new, last = diagonal.detach(), old.diagonal.detach()
    change = torch.where(new + last > 0, (new - last).abs() / (new + last) - _UNSTABLE, 0)
    sign = torch.where(_PLATEAU * new < last, _ON_PLATEAU, 0 * change)
    sign = torch.where((last > 0) & (new > _POLE * last), _AT_POLE, sign)
    sign = torch.where(_was_round_off(last, new, epsilon), _WAS_ROUND_OFF, sign)
    floor = torch.where(moved, 0, old.floor)
    floored = torch.where(floor > metric, floor, metric)
    return Scale(new, metric, old.metric, floor), torch.where(floored == 0, 1, floored), change, sign


def _was_round_off(old: Tensor, new: Tensor, epsilon: float) -> Tensor:
    """Whether a column of J was mere round-off, as that of an ellipse's angle is at a circle. Its square is then about
    epsilon² times its true size, and a step moves that coordinate anywhere."""
    return (old > 0) & (old < epsilon**_ROUND_OFF * new) & new.isfinite()


@pointwise
def kept_scale(history: History, new: Scale, old: Scale, epsilon: float) -> Scale:
    """The next `State.scale`. A column that was round-off at the best point is damped there by the size that it has
    shown since. A pole looks the same, so that size is not handed on, or it would freeze a sound coordinate."""
    shown = torch.where(_was_round_off(old.diagonal, new.diagonal, epsilon), new.diagonal, old.floor)
    best = Scale(*[torch.where(history.from_best, a, b) for a, b in zip(new, old._replace(floor=shown))])
    return best._replace(metric=torch.where(history.accepted, best.metric, best.inherited))
