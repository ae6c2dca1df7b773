"""Repeats some of a solve's steps with a graph: the last few, or those of the elements that did not fail."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from solver import _sparse as sparse
from solver._program import join, largest, map_leaves, select

from ..evaluate.problem import Problem
from ..host import to_device
from ..minimize.loop import Stopwatch
from ..minimize.state import Learnable, MinimizerOptions, Outcome, State, Summary
from ..minimize.step import propose
from ..minimize.trial import ROUNDING
from ..plan import Values, detached, select_values, with_derivative_of

_SLIGHT = 1e-3  # Of a coordinate's way from the start. Repeated steps that end nearer than that count as the same.


class _Entry(NamedTuple):
    problem: Problem
    state: State  # Before the step.
    from_best: np.ndarray


class Log:
    """For each batch element, the last `depth` steps on the way to its present values. Those of an excursion that was
    given up are not among them."""

    def __init__(self, batch: int, depth: int) -> None:
        self.entries: dict[int, _Entry] = {}
        # Iteration numbers, oldest first, or -1. The first row only tells that there were earlier steps.
        self._path = self._path_to_best = np.full((depth + 1, batch), -1)

    @property
    def recent(self) -> np.ndarray:
        return self._path[1:]

    @property
    def cut(self) -> np.ndarray:
        """The elements that took earlier steps, too."""
        return self._path[0] >= 0

    def __call__(self, iteration: int, problem: Problem, before: State, ran: np.ndarray, outcome: Outcome) -> None:
        accepted, from_best = outcome.accepted, outcome.from_best
        self._path_to_best = np.where(ran & (from_best | (before.best_values is None)), self._path, self._path_to_best)
        longer = np.vstack([self._path[1:], np.full(len(ran), iteration)])
        self._path = np.where(ran, np.where(accepted, longer, self._path_to_best), self._path)
        self.entries[iteration] = _Entry(problem, before._replace(best_values=None), from_best)
        if iteration >= len(self.recent):
            uses = np.bincount(1 + np.concatenate([self.recent, self._path_to_best[1:]]).ravel())[1:]
            self.entries = {i: self.entries[i] for i in uses.nonzero()[0].tolist()}

    def rounds(self, kept: np.ndarray, aligned: bool) -> Iterator[np.ndarray]:
        """The iteration that each element repeats in each round, or -1. Aligned, `depth` rounds serve all elements,
        however far apart they stopped; that needs every iteration to have computed the same function."""
        recent = np.where(kept, self.recent, -1)
        rounds = recent if aligned else [np.where((recent == i).any(0), i, -1) for i in np.unique(recent)]
        return (chosen for chosen in rounds if chosen.max() >= 0)

    def states(self, iterations: np.ndarray) -> tuple[State, np.ndarray]:
        """Each element's state before its iteration, without a graph, and whether it was at its best point."""
        state, from_best = self.entries[iterations.max()][1:]
        for i in np.unique(iterations[iterations >= 0])[:-1]:
            mask, entry = to_device(iterations == i, state.values[0]), self.entries[i]
            state = map_leaves(lambda new, old, mask=mask: select(mask, new, old), entry.state, state)
            from_best = np.where(iterations == i, entry.from_best, from_best)
        return map_leaves(Tensor.detach, state), from_best


def replay(
    summary: Summary, options: MinimizerOptions, learnable: Learnable, solver: sparse.Solver, start: Values, log: Log
) -> tuple[Values, bool]:
    """The solution, differentiated through the logged steps of the elements that did not fail. Also whether the user's
    code has made some element end elsewhere this time, as it does if it moves the unknowns, or has a state."""
    kept, like, problem = ~summary.failed, start[0], summary.problem
    values, metric = problem.feasible(start), like.new_zeros(problem.batch, problem.plan.pattern.size)
    if log.cut.any():
        oldest, cut = log.states(np.where(log.cut, log.recent[0], -1))[0], to_device(log.cut, like)
        resumed = oldest.values
        if problem.bounds:
            with torch.no_grad():
                gradient = problem.gradient(resumed)
            resumed = problem.bounds.attach(resumed, start, gradient)
        values = select_values(cut, resumed, values)
        metric = select(cut, oldest.scale.metric, metric) if oldest.scale else metric

    aligned = options.transform is None and len({entry.problem for entry in log.entries.values()}) == 1
    for chosen in log.rounds(kept, aligned):
        logged, from_best = log.states(chosen)
        inner, _, rows = log.entries[chosen.max()].problem.only(chosen >= 0, values)
        scale = logged.scale and logged.scale._replace(metric=metric)
        state = logged._replace(values=values, scale=scale, learnable=learnable)
        if not (chosen >= 0).all():
            state = map_leaves(lambda x, rows=rows: x if len(x) == 1 else x[to_device(rows, x)], state)
        proposal = propose(inner, state, options, solver, Stopwatch(), int(chosen.max()))
        values = select_values(to_device(chosen >= 0, like), inner.move(state.values, proposal.delta), values)
        if proposal.step.scale:
            metric = select(to_device((chosen >= 0) & from_best, like), proposal.step.scale.metric, metric)
    surrogate = select_values(to_device(kept, like), values, detached(summary.values))
    strayed = (options.calls_user or options.keeps_direction) and _differ(surrogate, summary.values, start)
    # A failed element's last good value may itself be NaN, and must not be touched by arithmetic.
    attached = tuple(map(with_derivative_of, summary.values, surrogate))
    return select_values(to_device(kept, like), attached, surrogate), strayed


@torch.no_grad()
def _differ(found: Values, solution: Values, start: Values) -> bool:
    """By more than round-off, and than a slight share of the way from the start."""
    a, b, first = map(join, (found, solution, start))
    epsilon, way = torch.finfo(b.dtype).eps, (b - first).abs()
    return bool(((a - b).abs() > _SLIGHT * way + largest(epsilon**0.5 * way + ROUNDING * epsilon * b.abs())).any())
