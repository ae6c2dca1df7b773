"""The diagonal D that scales Levenberg-Marquardt's damping, and what a change in the diagonal of JᵀJ warns of.

D is that diagonal's running maximum (Moré, 1978). So units do not matter, and a parameter whose effect fades stays
damped, and does not run off.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from solver._program import as_number, pointwise, total

from .state import Scale

# Under light damping D may decay, or it would strand a parameter whose effect rightly shrinks.
_LIGHT_DAMPING, _DECAY = 1e-3, 0.25
_UNSTABLE = 0.3  # The mean of |new − old| / (new + old) over the diagonal: about a doubling of every entry.
_POLE = 1e8  # An entry that has grown so many times shows a pole, such as a camera's plane, with other minima beyond.


class Change(NamedTuple):
    """Of the diagonal, since the best point. The fields are (B, 1), and the properties are for pointwise functions."""

    relative: Tensor  # The sum of |new − old| / (new + old).
    poles: Tensor  # How many entries show a pole.
    size: Tensor

    @property
    def is_unstable(self) -> Tensor:
        """The diagonal has changed throughout, as when a decay rate runs off to a plateau."""
        return self.relative > _UNSTABLE * self.size


def rescaled(diagonal: Tensor, old: Scale, damping: Tensor) -> tuple[Scale, Tensor, Change]:
    """The next `State.scale`; D, (B, N), with a one wherever nothing touches a coordinate; and the change."""
    scale, metric, changes, poles = _by_coordinate(diagonal, old, damping)
    with torch.no_grad():
        return scale, metric, Change(total(changes), total(poles), as_number(metric.shape[1], metric))


@pointwise
def _by_coordinate(diagonal: Tensor, old: Scale, damping: Tensor) -> tuple[Scale, Tensor, Tensor, Tensor]:
    metric = diagonal.maximum(torch.where(damping < _LIGHT_DAMPING, old.metric * _DECAY, old.metric))
    new, last = diagonal.detach(), old.diagonal.detach()
    change = torch.where(new + last > 0, (new - last).abs() / (new + last), 0)
    pole = torch.where((last > 0) & (new > _POLE * last), 1, 0 * change)
    return Scale(new, metric), torch.where(metric == 0, 1, metric), change, pole
