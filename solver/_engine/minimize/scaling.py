"""The diagonal D that scales Levenberg-Marquardt's damping, and what a change in the diagonal of JᵀJ warns of.

D is that diagonal's running maximum (Moré, 1978). So units do not matter, and a parameter whose effect fades stays
damped, and does not run off.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from solver._program import largest, pointwise, total

from .state import Scale

# Under light damping D may decay, or it would strand a parameter whose effect rightly shrinks.
LIGHT_DAMPING, _DECAY = 1e-3, 0.25
_UNSTABLE = 0.3  # The mean of |new − old| / (new + old) over the diagonal: about a doubling of every entry.
# An entry that has grown so many times shows a pole, such as a camera's plane, with other minima beyond. One that has
# shrunk so many times shows a plateau, from which no step returns.
_POLE, _PLATEAU = 1e8, 1e4
_AT_POLE, _ON_PLATEAU = 2, 1


class Change(NamedTuple):
    """Of the diagonal, since the best point. The fields are (B, 1), and the properties are for pointwise functions."""

    excess: Tensor  # Σ (|new − old| / (new + old) − _UNSTABLE), over the coordinates that some cost touches.
    worst: Tensor  # What some entry shows: _AT_POLE, or else _ON_PLATEAU, or else zero.

    @property
    def is_unstable(self) -> Tensor:
        """The diagonal has changed throughout, as when a decay rate runs off to a plateau."""
        return self.excess > 0

    @property
    def ran_off(self) -> Tensor:
        """Some entry shows a plateau or a pole."""
        return self.worst >= _ON_PLATEAU

    @property
    def at_pole(self) -> Tensor:
        return self.worst >= _AT_POLE


def rescaled(diagonal: Tensor, old: Scale, damping: Tensor) -> tuple[Scale, Tensor, Change]:
    """The next `State.scale`; D, (B, N), with a one wherever nothing touches a coordinate; and the change."""
    scale, metric, changes, signs = _by_coordinate(diagonal, old, damping)
    with torch.no_grad():
        return scale, metric, Change(total(changes), largest(signs))


@pointwise
def _by_coordinate(diagonal: Tensor, old: Scale, damping: Tensor) -> tuple[Scale, Tensor, Tensor, Tensor]:
    metric = diagonal.maximum(torch.where(damping < LIGHT_DAMPING, old.metric * _DECAY, old.metric))
    new, last = diagonal.detach(), old.diagonal.detach()
    change = torch.where(new + last > 0, (new - last).abs() / (new + last) - _UNSTABLE, 0)
    sign = torch.where(_PLATEAU * new < last, _ON_PLATEAU, 0 * change)
    sign = torch.where((last > 0) & (new > _POLE * last), _AT_POLE, sign)
    return Scale(new, metric), torch.where(metric == 0, 1, metric), change, sign
