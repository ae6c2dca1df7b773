"""What a smoother holds between two updates, and how a window with new costs becomes the next of those."""

from __future__ import annotations

import math
import warnings
from collections.abc import Hashable, Iterable
from typing import NamedTuple

import numpy as np
import torch

from solver import _engine as engine
from solver import _sparse as sparse
from solver._messages import caller
from solver._torch import in_backward

from .past import Past
from .priors import Priors, cliques_of
from .window import EMPTY, Pool, Rows, Window

# Unknowns that have left stay in the solve until they are this share of it, and are then marginalised together. That
# takes about as long as for one, and they have settled further by then.
_SHARE_LEFT = 1 / 2
_FEW = 64  # Unknowns. Up to so many, solving them all is as quick as recalling some.
_IMPLICIT = engine.Backward(engine.BackwardMode.IMPLICIT)


class NotFinite(Exception):
    """Its arguments are a window, and the summary of the solve in which one of its costs was not finite."""


class State(NamedTuple):
    """With a `past`, the window holds only what has come since."""

    window: Window = EMPTY
    past: Past | None = None
    horizon: float = -math.inf  # The unknowns whose time is before this have left.
    differentiable: bool = True  # Gradients were enabled in the last update.
    settled: bool = False  # The last solve converged, for every batch element.

    @property
    def older(self) -> Window:
        return EMPTY if self.past is None else self.past.window

    @property
    def pools(self) -> list[Pool]:
        return [*self.older.pools.values(), *self.window.pools.values()]

    @property
    def batch(self) -> int:
        return pools[0].values.shape[0] if (pools := self.pools) else 1

    def count(self) -> int:  # type: ignore[override]
        held = sum([time >= self.horizon for pool in self.pools for time in pool.times])
        return held - (sum(map(len, self.past.recalled.values())) if self.past else 0)

    def find(self, window: Window, kind: Hashable, serials: list[int]) -> list[int | None]:
        """The rows of these unknowns in a window's pool. None for each that is not there, or has left."""
        pool = window.pools.get(kind)
        return [None if pool is None else pool.row(serial, self.horizon) for serial in serials]

    def detached(self) -> State:
        return State(self.window.detached(), self.past and self.past.detached(), self.horizon, False, self.settled)


class Updater:
    """Solves windows. It keeps the priors' functions from one update to the next."""

    def __init__(self) -> None:
        self._priors, self._has_warned = Priors(), False
        self.made_in_backward = in_backward()  # Not stored: it tells of this object, and not of its copies.

    def advance(
        self,
        state: State,
        window: Window,
        wanted: Rows | None,
        horizon: float,
        options: engine.MinimizerOptions,
        relinearize_every: int,
        inference: bool,
    ) -> tuple[State, np.ndarray]:
        """The next state, and which batch elements have converged.

        `window` is the state's, with the new costs. `wanted` is what those touch in the past, and the window lacks.
        None asks for a solve of the whole graph.
        """
        starts: Iterable[Window] = [window]
        past, lagged = state.past, horizon > -math.inf
        if past is not None:
            fresh = past.updates + 1 < relinearize_every and not lagged
            if fresh and wanted is not None and (recalled := past.recall(wanted, window, self._priors)):
                past, starts = recalled[0], [window := recalled[1]]
            else:
                starts, past, wanted = past.wholes(window), None, None
        summarises = not lagged and past is None and relinearize_every > 1
        outgrown = window.size > _FEW if summarises else _leaving(window, horizon) is not None
        if wanted == {} and not outgrown and _agrees(window, state):
            return State(window, past, horizon, torch.is_grad_enabled(), True), np.ones(state.batch, bool)
        for window in starts:
            if not window.tables:
                return state._replace(horizon=horizon), np.ones(state.batch, bool)
            problem, start = window.problem(state.batch, inference)
            solver = solver_for(problem, start[0])
            solution = engine.solve_problem(problem, start, options, engine.Learnable(), solver, _IMPLICIT, None)
            if not np.count_nonzero(solution.summary.failed):
                break
        else:
            raise NotFinite(window, solution.summary)
        window, converged = window.with_values(solution.values), solution.summary.converged
        if past is not None and not past.holds(window, options.tolerances.relative):
            return self.advance(state._replace(past=past), window, None, horizon, options, relinearize_every, inference)
        if not self._has_warned and np.count_nonzero(approximate := solution.approximate & converged):
            self._has_warned = True
            warnings.warn(
                f"The Hessian of batch element {approximate.argmax()} is singular or indefinite after this update, so "
                "its gradient uses JᵀJ, and is approximate. That happens where weak costs place what stiff ones tie "
                "together. If the window can move as a whole, anchor it with a prior.",
                stacklevel=caller(),
            )
        settled = np.count_nonzero(converged) == len(converged)
        if (leaving := _leaving(window, horizon)) is not None:
            cliques = cliques_of(window, problem, leaving)
            if any(clique.undefined() for _, clique in cliques):  # The last step of a solve is not linearised.
                raise NotFinite(window, solution.summary)
            window = self._priors.marginalized(window, problem, cliques, leaving)
        elif summarises and window.size > _FEW and settled:
            window, past = EMPTY, Past.of(window, problem, solver)
        return State(window, past, horizon, torch.is_grad_enabled(), bool(settled)), converged


def solver_for(problem: engine.Problem, like: torch.Tensor) -> sparse.Solver:
    sparse.keep_order_if_cheap(pattern := problem.plan.pattern)
    return sparse.Solver(pattern, like.dtype, sparse.choose(pattern, problem.batch, like.dtype, like.device))


def _leaving(window: Window, horizon: float) -> np.ndarray | None:
    """The blocks that have left, if it is time to marginalise them."""
    if horizon == -math.inf or not window.pools:
        return None
    left = np.array(window.column(lambda pool: pool.times)) < horizon
    return left if np.count_nonzero(left) >= _SHARE_LEFT * len(left) else None


def _agrees(window: Window, before: State) -> bool:
    """Whether the new costs' residuals are round-off, as when a pose starts from its odometry. They then add nothing to
    the gradient, so the last solution stands. Only a solve can attach gradients, or see what a user's code does now."""
    forms = [table.form for table in window.tables.values()]
    if not before.settled or not all(form.function.pure and not any(form.large) for form in forms):
        return False
    tensors = [*window.values, *[x for table in window.tables.values() for x in table.data]]
    if not tensors or not tensors[0].is_cpu or any(x.requires_grad for x in tensors):
        return False
    if {x.shape[0] for x in window.values} != {batch := before.batch} or window.batch != batch:
        return False
    for key, table in window.tables.items():
        known = len(before.window.tables[key].names) if key in before.window.tables else 0
        if known < len(table.names) and not (table.form.kernel and window.is_met(table, known)):
            return False
    return True
