"""Solves a task, a part of its batch at a time."""

from __future__ import annotations

import difflib
import math
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from solver._engine import Problem, Summary, Values, detached
from solver._program import map_leaves
from solver.core._planning.layout import Layout
from solver.optimizer.diagnosis import why_failed

from ._losses import BY_NAME
from ._objective import Fitter, Task, evaluating
from ._starts import Starts, best_start, within
from ._uncertainty import Chunk, Uncertainty

_CHUNK = 1 << 24  # Entries of the Jacobians of the problems that are solved together.
_PROGRESS_STEPS = 20  # The fewest steps of a progress bar, where the batch has so many problems.
# These options choose how SciPy gets to the minimum, or stop it sooner than `ftol` does here.
_SCIPY_ONLY = {"method", "jac", "x_scale", "xtol", "gtol", "diff_step", "epsfcn", "factor", "diag", "tr_solver"}
_SCIPY_ONLY |= {"tr_options", "jac_sparsity"}
_ALIASES = {"maxfev": "max_iterations", "max_nfev": "max_iterations", "rel_err_tolerance": "ftol"}


@dataclass(frozen=True)
class Settings:
    """The options of a fit. docs/fitting.md describes them."""

    max_iterations: int = 2000
    ftol: float = 1e-12  # A cost settles to twice as many digits as the solution.
    chunk_size: int | None = None
    progress: bool = False
    verbose: bool = False
    pure: bool = False

    @staticmethod
    def read(front: str, options: Mapping[str, Any]) -> Settings:
        given = {_ALIASES.get(name, name): value for name, value in options.items() if name not in _SCIPY_ONLY}
        known = Settings.__dataclass_fields__
        for name in given.keys() - known.keys():
            nearest = difflib.get_close_matches(name, [*known, "bounds", "loss", "f_scale", "starts"], n=1)
            hint = f"the nearest is {nearest[0]!r}" if nearest else f"its options are {list(known)}"
            raise TypeError(f"{front} has no option {name!r}; {hint}.")
        given = {name: value for name, value in given.items() if value is not None}
        for name in given.keys() & {"max_iterations", "chunk_size"}:
            if not (isinstance(value := given[name], Real) and float(value).is_integer() and float(value) > 0):
                raise ValueError(f"{name} must be a whole number, 1 or more, not {value!r}.")
            given[name] = int(given[name])
        settings = Settings(**given)
        if not settings.ftol >= 0:
            raise ValueError(f"ftol must be zero or more, not {settings.ftol!r}.")
        return settings


class Solved(NamedTuple):
    """A task's solution, with a row for each problem."""

    tensors: list[Tensor]  # Of the unknowns' variables.
    cost: Tensor
    summary: Summary  # Of the whole batch, without values.
    approximate: np.ndarray  # The problems whose gradient uses JᵀJ for the Hessian.
    chunks: list[Chunk]
    failure: str  # Why the first problem that failed did so.
    path: str  # How the residual was evaluated.


def solve(
    task: Task, settings: Settings, starts: tuple[int, Starts] | None, share: Tensor | None, scaled: bool
) -> Solved:
    """Solves the batch in chunks.

    `share`, (B or 1,), is the share of each problem's residuals that is not missing. If `scaled`, the covariance is
    scaled by the variance of the residuals.
    """
    with evaluating(task) as (fitter, layout, whole, start):
        plan, columns = whole.plan, layout.ordered_columns(fitter.unknowns)
        tolerance = max(float(settings.ftol), 16 * torch.finfo(start[0].dtype).eps)
        entries = (plan.residuals + plan.pattern.size) * plan.pattern.size * (starts[0] if starts else 1)
        size = settings.chunk_size or max(1, _CHUNK // entries)
        if settings.progress and not settings.chunk_size:
            size = min(size, math.ceil(whole.batch / _PROGRESS_STEPS))
        fixed = None if task.bounds is None else task.bounds[0] == task.bounds[1]

        def minimize(problem: Problem, values: Values, limit: int) -> Summary:
            return fitter.minimize(problem, values, tolerance, limit).summary

        values, costs, summaries, approximate, chunks, failure = [], [], [], [], [], ""
        for rows in _ranges(whole.batch, size, settings.progress):
            first = tuple(x[rows].clone() for x in start)
            # A copy, since the covariance may be asked for after the caller has written to the data.
            arrays = map_leaves(lambda x, rows=rows: within(x, rows).clone(), whole.arrays())
            problem, near, earlier = whole.with_arrays(arrays, len(first[0])), first, None
            if starts:
                points = starts[1](rows)[:, :, columns.argsort()]
                near, earlier = best_start(minimize, problem, first, points, settings.max_iterations)
            solution = fitter.minimize(problem, near, tolerance, settings.max_iterations)
            summary = solution.summary
            if not failure and summary.failed.any():
                failure = why_failed(layout, summary, None, int(summary.failed.argmax()))
            # If all have failed, even a zero gradient would pass through their NaN.
            found = detached(solution.values) if summary.failed.all() else solution.values
            values.append(found)
            approximate.append(solution.approximate)
            costs.append(_cost(summary, found))
            summaries.append(summary if earlier is None else replace(summary, iterations=earlier + summary.iterations))
            present = plan.residuals if share is None else (plan.residuals * within(share, rows)).round()
            own_fixed = None if fixed is None else within(fixed, rows)
            samples = present if scaled else None
            chunks.append(
                Chunk(Uncertainty(problem, found, first, summary.failed, columns, own_fixed, task.loss, samples))
            )
            # Torch would call the user's function or loss again, whose captured state may change.
            if not (whole.native and task.loss in BY_NAME.values()):
                (chunks[-1].linearize if size >= whole.batch else chunks[-1].finish)()
        tensors = _by_variable(fitter, layout, tuple(map(_joined, zip(*values))))
        path = whole.kernels[0].explain()
        return Solved(tensors, _joined(costs), _merged(summaries), np.concatenate(approximate), chunks, failure, path)


def _joined(parts: Any) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _by_variable(fitter: Fitter, layout: Layout, values: Values) -> list[Tensor]:
    named = layout.named(values)
    return [named[variable] for variable in fitter.unknowns]


def _cost(summary: Summary, values: Values) -> Tensor:
    cost = torch.tensor(summary.cost, dtype=values[0].dtype, device=values[0].device)
    if not any(x.requires_grad for x in values):
        return cost
    problem, values, _ = summary.problem.only(~summary.failed, values)
    return torch.where(torch.from_numpy(summary.failed).to(cost.device), cost, problem.cost(values))


def _merged(summaries: list[Summary]) -> Summary:
    if len(summaries) == 1:
        return summaries[0]
    names = ("cost", "initial_cost", "termination", "iterations")
    joined: dict[str, Any] = {name: np.concatenate([getattr(s, name) for s in summaries]) for name in names}
    return replace(summaries[0], **joined)


def _ranges(count: int, size: int, progress: bool) -> Iterator[slice]:
    """Equal parts of at most `size`, since a short last one would be solved less efficiently."""
    size = math.ceil(count / math.ceil(count / size))
    ranges = [slice(first, min(first + size, count)) for first in range(0, count, size)]
    if not progress:
        yield from ranges
        return
    try:
        from tqdm import tqdm
    except ImportError:
        for rows in ranges:
            yield rows
            print(f"\r{rows.stop:,} of {count:,} fits", end="\n" * (rows.stop == count), file=sys.stderr, flush=True)
        return
    with tqdm(total=count, unit="fit", file=sys.stderr) as bar:
        for rows in ranges:
            yield rows
            bar.update(rows.stop - rows.start)
