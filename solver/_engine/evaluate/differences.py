"""Jacobians of independent instances by central differences, each with a step of its own."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .derivatives import unit_like

_FACTOR, _MOST_STEPS = 8, 32  # Together they reach an argument whose unit is 1e-30 of the first guess.
_ACCEPTED = 100  # Times the error that a difference has at the best step, which is epsilon to the power 2/3.
_RESOLVED = 0.1  # With a smaller error a step is within the function's features, and only round-off can raise it.
_ERROR_LEFT = 0.5  # The share that a larger step may leave at most. At a kink, every step has the same error.


class _Difference(NamedTuple):
    step: Tensor  # (..., 1)
    slopes: Tensor  # (2, ..., m): forward and backward.
    error: Tensor  # (..., 1): see `_error`.

    def replaced(self, mask: Tensor, other: _Difference) -> _Difference:
        return _Difference(*[torch.where(mask, new, old) for new, old in zip(other, self)])


def step_scale(x: Tensor) -> Tensor:
    """A scale for differences in x: its own size, with a floor that keeps them above round-off near zero."""
    return x.detach().abs().clamp(min=torch.finfo(x.dtype).eps ** (1 / 6))


def largest_scale(residuals: Tensor, scale: Tensor) -> Tensor:
    """The `largest` scale for (..., m) residuals. Large ones, or a part that computes coarsely, can hide the step of
    an argument near zero. A larger scale would take a dead zone for that."""
    hidden = _ACCEPTED * torch.finfo(scale.dtype).eps ** (2 / 3) * _size(residuals.detach().nan_to_num(0, 0, 0))
    return hidden.maximum(scale.clamp(min=1))


def central_differences(
    function: Callable[[Tensor], Tensor], scale: Tensor, centre: Tensor | None = None, largest: Tensor | None = None
) -> Tensor:
    """The (..., m, d) Jacobian at zero of a function from (..., d) to (..., m), whose value there is `centre`.

    `scale` is a guess of that on which the argument varies. Each instance's steps shrink until they resolve the
    function, or grow out of its round-off, which may hide all change on any scale below `largest`. A difference is
    one-sided where the function is undefined on the other side.
    """
    centre = function(torch.zeros_like(scale)) if centre is None else centre
    # Powers of two, so that adding a step to a much larger value is exact.
    firsts, lasts = (
        (x * torch.finfo(scale.dtype).eps ** (1 / 3)).log2().round().exp2()
        for x in (scale, scale if largest is None else largest)
    )
    columns = []
    for i, (first, last) in enumerate(zip(firsts.split(1, dim=-1), lasts.split(1, dim=-1))):
        unit = unit_like(scale, i)

        def slopes(step: Tensor, unit: Tensor = unit) -> Tensor:
            both = torch.stack([(function(side * unit) - centre) / side for side in (step, -step)])
            return torch.where(centre.isfinite(), torch.where(both.isfinite(), both, both.flip(0)), 0)

        with torch.no_grad():
            best = _best_step(slopes, first, last)
        columns.append((slopes(best.step) if centre.requires_grad and torch.is_grad_enabled() else best.slopes).mean(0))
    return torch.where(centre.isfinite()[..., None], torch.stack(columns, dim=-1), torch.nan)


def _size(x: Tensor) -> Tensor:
    return x.abs().amax(-1, keepdim=True)


def _error(slopes: Tensor, finer: Tensor) -> Tensor:
    """The relative error of a central difference, or NaN if its slopes are zero.

    It shows against the next smaller step, in the first derivative and in the second. The first counts for nothing at
    a stationary point, and only the second differs where both steps jump over a peak.
    """
    slope = _size(slopes).amax(0)
    bend = _size(slopes[0] - slopes[1] - _FACTOR * (finer[0] - finer[1])) / slope
    return _size((slopes - finer).mean(0)) / slope * (_size(slopes.mean(0)) / slope) + bend.square()


def _best_step(slopes: Callable[[Tensor], Tensor], first: Tensor, last: Tensor) -> _Difference:
    """The difference with the least error. Up to the `last` step, one that is unresolved grows even without gain."""
    accepted, start = _ACCEPTED * torch.finfo(first.dtype).eps ** (2 / 3), slopes(first)
    best, errors = _Difference(first, start, torch.ones_like(first)), list[Tensor]()
    step, found, searching = first, start, _size(start).amax(0) != 0
    while searching.any() and len(errors) < _MOST_STEPS:
        errors.append(error := _error(found, finer := slopes(step / _FACTOR)))
        better = searching & (error < best.error.clamp(max=_RESOLVED))
        best = best.replaced(better, _Difference(step, found, error))
        searching = searching & (best.error > accepted) & (better | (best.error > _RESOLVED))
        step, found, searching = step / _FACTOR, finer, searching & (_size(finer).amax(0) != 0)

    # Where no smaller step was better, the error is round-off, as for an offset near zero beside large data.
    tried, searching = _Difference(first, start, errors[0] if errors else first * torch.nan), best.step == first
    promising = tried.error.isfinite() | (first < last)
    while (searching := searching & promising & (best.error > accepted)).any():
        step = torch.where(searching, tried.step * _FACTOR, first)
        try:
            with np.errstate(all="ignore"):
                coarser = slopes(step)
        except Exception:  # The function's domain ends here.
            break
        new = _Difference(step, coarser, _error(coarser, tried.slopes))
        best = best.replaced(searching & (new.error < best.error.clamp(max=_RESOLVED)), new)
        gained = new.error < _ERROR_LEFT * tried.error.nan_to_num(torch.inf)
        promising, tried = gained | ((best.error > _RESOLVED) & (step < last)), new
    return best
