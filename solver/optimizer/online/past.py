"""Without a lag: the graph as it was last solved in whole, which later updates see only through its marginals.

Its costs are held as a Gaussian around that solution, with the information H = JᵀJ factored once. When a new cost
touches one of its unknowns, a solve with that factor gives the unknown's columns of H⁻¹. The recalled unknowns'
covariance Σ then makes a prior, which is all that the new costs need to know of the old. On a linear problem that is
exact. Otherwise the error is of second order in the moves since, plus a share of those moves from the curvature that
JᵀJ leaves out, as of a robust loss. The next solve of the whole graph removes both, and comes at once if the old costs
are found to depart from their Gaussian.
"""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from solver import _engine as engine
from solver import _sparse as sparse

from .priors import Priors, Reference, reference_among
from .window import Key, Window, rows_at

_PRIOR = Key("past")  # Of the prior's table.
_MISFIT = 0.01  # The share of its predicted rise by which the past's cost may depart from that. Moves err by as much.
_MOST_RECALLED = 16  # Unknowns. The prior is dense, so with more an update takes as long as its share of a whole solve.


@dataclass(frozen=True, eq=False)
class Gaussian:
    """A solved window, and its costs' Jacobian."""

    window: Window
    jacobian: sparse.BlockJacobian  # In float64.
    factored: Callable[[], sparse.Factor]  # Factors H at the first call, which some pasts never get.

    @staticmethod
    def of(window: Window, problem: engine.Problem, solver: sparse.Solver) -> Gaussian:
        pattern, blocks = problem.plan.pattern, problem.linearize(window.values)[1].blocks
        constant = sparse.BlockJacobian(pattern, engine.detached(blocks))
        factored = functools.cache(lambda: solver.precise.factor(constant, None, None).widest)
        jacobian = sparse.BlockJacobian(pattern, [J.double() for J in blocks])
        return Gaussian(window, jacobian, factored)

    @property
    def factor(self) -> sparse.Factor:
        return self.factored()

    @functools.cached_property
    def is_regular(self) -> bool:
        return bool(self.factor.ok.all())

    @functools.cached_property
    def problem(self) -> engine.Problem:
        return self.window.problem(self.window.batch, torch.is_inference_mode_enabled())[0]

    @functools.cached_property
    def cost(self) -> Tensor:
        """(B, 1)."""
        return self.problem.cost_column(self.window.values)

    def detached(self) -> Gaussian:
        jacobian = sparse.BlockJacobian(self.jacobian.pattern, engine.detached(self.jacobian.blocks))
        return replace(self, window=self.window.detached(), jacobian=jacobian)

    def solve(self, rhs: Tensor) -> Tensor:
        """H⁻¹ rhs, for (B, N, R)."""
        if torch.is_grad_enabled() and any(x.requires_grad for x in self.jacobian.blocks):
            return torch.stack([sparse.solve(self.factor, self.jacobian, None, x) for x in rhs.unbind(2)], dim=2)
        return self.factor.solve(rhs)


@dataclass(frozen=True, eq=False)
class Past:
    """A `Gaussian`, and which of its unknowns later costs have touched. The smoother's window holds those costs, their
    unknowns, and the prior."""

    gaussian: Gaussian
    recalled: dict[Hashable, list[int]]  # Rows of its pools, in the order of the prior.
    coordinates: np.ndarray  # The recalled unknowns' columns of H, in the order in which they were recalled.
    kinds: list[int]  # For each of those, the place of its pool in `recalled`.
    covariance: Tensor | None  # Σ, over `coordinates`.
    updates: float = 0  # How many have come since the whole graph was solved.

    @staticmethod
    def of(window: Window, problem: engine.Problem, solver: sparse.Solver) -> Past:
        return Past(Gaussian.of(window, problem, solver), {}, np.zeros(0, np.int64), [], None)

    @property
    def window(self) -> Window:
        return self.gaussian.window

    @property
    def is_due(self) -> bool:
        """Whether `detached` has asked for a solve of the whole graph."""
        return self.updates == math.inf

    def detached(self) -> Past:
        """The past without its autograd graph. If a cost captures a parameter, the next update solves the whole graph,
        since only that reads the parameter's new value and gives it a gradient."""
        covariance = None if self.covariance is None else self.covariance.detach()
        captures = any(table.form.watch.has_parameters for table in self.window.tables.values())
        updates = math.inf if captures else self.updates
        return replace(self, gaussian=self.gaussian.detached(), covariance=covariance, updates=updates)

    def recall(self, wanted: dict[Hashable, list[int]], recent: Window, priors: Priors) -> tuple[Past, Window] | None:
        """Brings the unknowns in these rows into the recent window. None if that is not worth it, or if they have no
        covariance, as in a graph without an anchor."""
        if recent.batch > self.window.batch:
            return None
        if not wanted:
            return replace(self, updates=self.updates + 1), recent
        gaussian, recalled = self.gaussian, dict(self.recalled)
        for kind, rows in wanted.items():
            recalled[kind] = recalled.get(kind, []) + rows
        if sum(map(len, recalled.values())) > _MOST_RECALLED or not gaussian.is_regular:
            return None
        parts = {
            list(recalled).index(kind): self.window.coordinates(kind, rows).ravel() for kind, rows in wanted.items()
        }
        kinds = self.kinds + [place for place, part in parts.items() for _ in part]
        coordinates, factor = np.concatenate([self.coordinates, *parts.values()]), gaussian.factor
        new, like = coordinates[len(self.coordinates) :], self.window.values[0]
        units = np.zeros((factor.batch, factor.pattern.size, len(new)))
        units[:, new, np.arange(len(new))] = 1
        covariance = rows_at(gaussian.solve(engine.to_device(units, like)), coordinates)
        if self.covariance is not None:
            left = torch.cat([self.covariance, covariance[:, : len(self.coordinates)].mT], dim=1)
            covariance = torch.cat([left, covariance], dim=2)
        if (root := _information_root(covariance)) is None:
            return None
        past = Past(gaussian, recalled, coordinates, kinds, covariance, self.updates + 1)
        matrix = rows_at(root.mT, past._order()).mT.to(like.dtype)
        for kind, rows in wanted.items():
            recent = recent.with_unknowns(kind, self.window.pools[kind].only(rows))
        table = priors.table(self.window, recalled, matrix, matrix.new_zeros(matrix.shape[:2]), past._reference())[1]
        return past, Window(recent.pools, {**recent.tables, _PRIOR: table})

    def _order(self) -> np.ndarray:
        """For each column of the prior, its place among `coordinates`."""
        return np.array(self.kinds).argsort(kind="stable")

    def _reference(self) -> Reference | None:
        """The newest recalled pose, since a calibration is old."""
        newest = [(kind, min(rows)) for kind, rows in self.recalled.items()]
        newest.sort(key=lambda pose: self.window.pools[pose[0]].serials[pose[1]])
        if self.covariance is None or (pose := reference_among(self.window, newest, self.recalled)) is None:
            return None
        own = (self.coordinates == self.window.coordinates(pose[0], [pose[1]]).T).argmax(1)
        columns = rows_at(self.covariance.detach(), own).mT
        return Reference(*pose, rows_at(columns, self._order()), rows_at(columns, own))

    def wholes(self, recent: Window) -> Iterator[Window]:
        """The whole graph, from two starts. In the first the past has followed the recalled unknowns. A prior knows
        nothing of where its costs are defined, so in the second the past is where it was."""
        newest = min([pool.serials[0] for pool in self.window.pools.values()])
        for whole in (self.window.with_values(self._followed(recent)[0]), self.window):
            for kind, pool in recent.pools.items():
                if rows := range(bisect.bisect_left(pool.serials, newest)):
                    whole = whole.with_unknowns(kind, pool.only(rows))
            for key, table in recent.tables.items():
                whole = whole if key == _PRIOR else whole.with_table(key, table)
            yield whole

    @torch.no_grad()
    def holds(self, recent: Window, tolerance: float) -> bool:
        """Whether the old costs rise as the Gaussian predicts, once they have followed the recalled unknowns. They do
        not after a long loop has closed, or where a hinge has begun to bind."""
        if self.covariance is None:
            return True
        (values, predicted), cost = self._followed(recent), self.gaussian.cost
        misfit = self.gaussian.problem.cost_column(values) - cost - predicted
        # The second term allows for the slope that the whole solve left, within its tolerance.
        return bool((misfit.abs() <= _MISFIT * predicted + tolerance / _MISFIT * cost).all())

    @torch.no_grad()
    def _followed(self, recent: Window) -> tuple[engine.Values, Tensor | float]:
        """The past's values by back-substitution, and the (B, 1) rise of its Gaussian's cost. With E the recalled
        coordinates' columns of the identity, δ = H⁻¹ E Σ⁻¹ Eᵀδ. A batch that has grown has no one past to follow it."""
        gaussian, values = self.gaussian, self.window.values
        if self.covariance is None or recent.batch > self.window.batch:
            return values, 0.0
        moves = []
        for kind, rows in self.recalled.items():
            old, new = self.window.pools[kind], recent.pools[kind]
            pair = rows_at(old.values, rows), rows_at(new.values, [new.serials.index(old.serials[row]) for row in rows])
            moves.append(old.space.maps.local(*[x.flatten(0, 1) for x in pair]).reshape(len(pair[0]), -1))
        moved = rows_at(torch.cat(moves, dim=1), self._order().argsort()).double()
        forces = moved.new_zeros(len(moved), gaussian.factor.pattern.size)
        lower = torch.linalg.cholesky(self.covariance)  # A batch of LU factorisations can hang in MKL.
        forces[:, self.coordinates] = pull = torch.cholesky_solve(moved[..., None], lower)[..., 0]
        step = gaussian.factor.solve(forces).to(values[0].dtype)
        return gaussian.problem.retract(values, step), (pull * moved).sum(1, keepdim=True) / 2


def _information_root(covariance: Tensor) -> Tensor | None:
    """A, with AᵀA = Σ⁻¹. None if rounding Σ has cost that half of its digits, as beside a very stiff cost."""
    lower, failed = torch.linalg.cholesky_ex(covariance)
    pivots, diagonal = lower.diagonal(0, 1, 2).square(), covariance.diagonal(0, 1, 2)
    if failed.any() or not (pivots > sparse.PIVOTS[torch.float64].doubtful * diagonal).all():
        return None
    identity = torch.eye(lower.shape[1], dtype=lower.dtype, device=lower.device)
    return torch.linalg.solve_triangular(lower, identity, upper=False)
