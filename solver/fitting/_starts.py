"""Several starts for each problem, of which the losers are dropped early."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from solver._engine import Problem, Summary, Values

from ._arrays import Argument, Converter, broadcast
from ._unknowns import Unknowns

_FIRST_ROUND = 10  # Iterations: enough for most starts to show which minimum they are heading for.
_FINALISTS = 4  # They run to convergence, since costs that are close early on may yet part.

Starts = Callable[[slice], Tensor]
"""For a range of the batch, S starts, (range or 1, S, dof), of which the first is the given one. A group element's
coordinates are its tangent at that."""


def within(rows: Tensor, part: slice) -> Tensor:
    """A range of (B or 1, ...) rows."""
    return rows if len(rows) == 1 else rows[part]


def read_starts(
    starts: Any, unknowns: Unknowns, bounds: tuple[Tensor, Tensor] | None, convert: Converter
) -> tuple[int, Starts] | None:
    """The number of starts and their points, or None for a single start."""
    if starts is None:
        return None
    origin = unknowns.origin()
    if isinstance(starts, Integral):
        if starts < 1:
            raise ValueError(f"starts must be 1 or more, not {starts}.")
        return None if starts == 1 else (int(starts), _spread(int(starts) - 1, origin, bounds))
    (part, *others), given = unknowns.parts, convert("starts", starts).detach()
    if others or unknowns.named or part.group is not None:
        raise ValueError(f"{unknowns.name} is not a plain array, so starts must be a number.")
    if (
        given.ndim < 2
        or given.shape[-1:] != part.shape
        or broadcast(given.shape[:-2], unknowns.batch) != unknowns.batch
    ):
        raise ValueError(
            f"starts is a number, or has the shape (..., S, {part.shape[-1]}), whose leading axes broadcast to the "
            f"batch {unknowns.batch}. It has the shape {tuple(given.shape)}."
        )
    given = given.to(given.dtype.to_complex()) if part.is_complex else given
    points = Argument.cut("", given, given.ndim - 2, unknowns.batch).rows.unflatten(1, (-1, origin.shape[1]))
    return points.shape[1] + 1, lambda rows: _after(within(origin, rows), within(points, rows))


def _spread(count: int, origin: Tensor, bounds: tuple[Tensor, Tensor] | None) -> Starts:
    """`count` further starts: uniform between finite bounds, and elsewhere normal about the start.

    The points are a fixed Sobol sequence, so a fit can be repeated, and each problem of a batch gets the starts that it
    would get alone.
    """
    size, sobol = origin.shape[1], torch.quasirandom.SobolEngine
    unit = sobol(min(size, sobol.MAXDIM), scramble=True, seed=0).draw(count, dtype=torch.float64)
    normal, unit = (
        x[:, torch.arange(size, device=x.device) % x.shape[1]].to(origin) for x in (torch.special.ndtri(unit), unit)
    )

    def starts(rows: slice) -> Tensor:
        centre = within(origin, rows)[:, None]
        points = centre + normal * torch.where(centre == 0, 1, centre.abs())
        if bounds is not None:  # Those beyond a single bound are mirrored in it, or they would pile up there.
            lower, upper = (within(side.detach(), rows)[:, None] for side in bounds)
            points = torch.where(
                points < lower, 2 * lower - points, torch.where(points > upper, 2 * upper - points, points)
            )
            points = torch.where((upper - lower).isfinite(), lower + unit * (upper - lower), points)
        return _after(centre[:, 0], points)

    return starts


def _after(origin: Tensor, points: Tensor) -> Tensor:
    batch = max(len(origin), len(points))
    return torch.cat([origin[:, None].expand(batch, -1, -1), points.expand(batch, -1, -1)], dim=1)


@torch.no_grad()
def best_start(
    minimize: Callable[[Problem, Values, int], Summary], problem: Problem, values: Values, points: Tensor, limit: int
) -> tuple[Values, np.ndarray]:
    """The best of the minima that the (B or 1, S, N) `Starts` lead to, and the iterations that it took.

    By successive halving (Jamieson and Talwalkar, 2016): each round keeps the better half, and runs twice as long.
    """
    batch, count, budget, device = problem.batch, points.shape[1], _FIRST_ROUND, points.device
    owners = torch.arange(batch, device=device).repeat_interleave(count)
    # By way of zero, since a step from a large start to a small one would round that away.
    zeros = problem.retract(values, -(points := points.expand(batch, -1, -1))[:, 0])
    values = problem.take(owners).retract(tuple(x[owners] for x in zeros), points.flatten(0, 1))
    iterations = np.zeros(batch * count, np.int64)
    while count > 1:
        last = count <= _FINALISTS
        summary = minimize(problem.take(owners), values, limit if last else min(budget, limit))
        costs = np.where(summary.failed, np.inf, summary.cost).reshape(batch, count)
        kept = 1 if last else max(_FINALISTS, count // 2)
        rows = (costs.argsort(1, kind="stable")[:, :kept] + count * np.arange(batch)[:, None]).ravel()
        index = torch.from_numpy(rows).to(device)
        values, owners = tuple(x[index] for x in summary.values), owners[index]
        iterations, count, budget = (iterations + summary.iterations)[rows], kept, 2 * budget
    return values, iterations
