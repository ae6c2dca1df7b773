"""The residuals and the covariance of a solved part of a batch, which are computed when they are asked for."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from solver import _sparse as sparse
from solver._engine import REPORTED, Problem, Terms, Values, covariance_blocks

from ._losses import Loss, PoissonCost, curvature_ratio

_ERROR = Terms._fields.index("error")
_ROUND_OFF = 16  # Epsilons: what a sum of a few terms loses.


@functools.lru_cache(64)
def _one_block(size: int) -> sparse.Pattern:
    return sparse.Pattern(np.array([size]), [np.zeros((1, 1), np.int64)])


class Linearized(NamedTuple):
    """The problems linearised at their solutions, a row each. Columns are the unknowns' coordinates, in their order."""

    residuals: Tensor  # (B, m)
    jacobian: Tensor  # (B, m, P), such that JᵀJ is the information.
    cost: Tensor  # (B,)
    magnitudes: Tensor  # (B, P), of the solution.
    starting_magnitudes: Tensor


@dataclass(eq=False)
class Uncertainty:
    """A solved part of a batch, and all that its covariance needs."""

    problem: Problem
    values: Values
    start: Values
    failed: np.ndarray
    columns: Tensor  # Where each coordinate lies in the engine's tangent vector.
    fixed: Tensor | None  # bool (B or 1, P): the coordinates whose two bounds are equal.
    loss: Loss
    samples: Tensor | int | None  # (B or 1,) residuals that are present, if the cost is to estimate their variance.

    def linearize(self) -> Linearized:
        both = self.values + self.start
        problem, both = self.problem.only(~self.failed | self.failed.all(), both)[:2]
        values, start = both[: len(self.start)], both[len(self.start) :]
        (residuals,), blocks = problem.linearize(values)
        residuals, jacobian, cost = residuals.flatten(1), blocks.blocks[0].flatten(1, 2), problem.cost(values)
        if self.loss is not None:
            residuals = problem.evaluate(_ERROR, values)[0].flatten(1)
            counts = problem.data[0][:, 0] if self.loss is PoissonCost else residuals
            jacobian = jacobian * curvature_ratio(self.loss, residuals, counts).sqrt()[..., None]
        if self.loss is PoissonCost:
            residuals = problem.evaluate(REPORTED, values)[0].flatten(1)
        sizes = [problem.magnitudes(x)[:, self.columns] for x in (values, start)]
        return Linearized(self._without_failures(residuals), jacobian, cost, *sizes)

    def _without_failures(self, rows: Tensor) -> Tensor:
        if not self.failed.any():
            return rows
        failed = torch.from_numpy(self.failed).to(rows.device)
        return rows.masked_fill(failed.view(-1, *[1] * (rows.ndim - 1)), torch.nan)

    def covariance(self, at: Linearized) -> Tensor:
        """(B, P, P): NaN where the data do not determine the unknowns, and infinite if no residual is left over to
        estimate their variance. As in SciPy, a bound that holds makes no difference."""
        batch, _, size = at.jacobian.shape
        pattern, whole = _one_block(size), np.arange(size)[None]
        fixed = None if self.fixed is None else self.fixed.expand(batch, -1).contiguous()
        jacobian = sparse.BlockJacobian(pattern, [at.jacobian[:, None]])
        factor = sparse.Solver(pattern, jacobian.dtype, sparse.dense_cholesky).precise.factor(jacobian, None, fixed)
        vanished = _vanished(at, jacobian)
        known = factor.ok & ~(vanished if fixed is None else vanished & ~fixed).any(1)
        covariance = covariance_blocks(jacobian, factor, whole, whole)[:, 0]
        # An overflow must not meet the cost, whose gradient it would spoil even under a zero cotangent.
        known = known & covariance.isfinite().flatten(1).all(1)
        covariance = covariance.masked_fill(~known[:, None, None], 0)
        if self.samples is not None:
            free = size if fixed is None else (~fixed).sum(1)
            spare = (torch.zeros_like(at.cost) + self.samples - free)[:, None, None]
            covariance = (covariance * 2 * at.cost[:, None, None] / spare.clamp(min=1)).masked_fill(
                spare < 1, torch.inf
            )
        return self._without_failures(covariance.masked_fill(~known[:, None, None], torch.nan))


class Chunk:
    """The residuals and covariance of a part of the batch, computed lazily since they cost as much as its solve."""

    def __init__(self, uncertainty: Uncertainty) -> None:
        self._uncertainty: Uncertainty | None = uncertainty
        self._linearized: Linearized | None = None
        self._graph = any(x.requires_grad for x in uncertainty.values)

    def linearize(self) -> None:
        if self._uncertainty is not None and self._linearized is None:
            with torch.inference_mode(False), torch.set_grad_enabled(self._graph):
                self._linearized = self._uncertainty.linearize()

    def finish(self) -> tuple[Tensor, Tensor]:
        """The residuals and the covariance. The problem and its Jacobian are then dropped."""
        self.linearize()
        if self._uncertainty is not None and self._linearized is not None:
            with torch.inference_mode(False), torch.set_grad_enabled(self._graph):
                self._results = self._linearized.residuals, self._uncertainty.covariance(self._linearized)
            self._uncertainty = self._linearized = None
        return self._results


@torch.no_grad()
def _vanished(at: Linearized, jacobian: sparse.BlockJacobian) -> Tensor:
    """bool (B, P): the unknowns whose whole size moves the residuals by no more than their round-off.

    A curve without a signal has such a rate. Its amplitude and its residuals fall together, so that neither a pivot
    nor the variance shows anything. A solve ends when all terms have vanished beside the round-off of the start's.
    Where noise is left, the variance does show it, and a size near zero, as on a bound, is not taken for a scale.
    """
    norms, epsilon = jacobian.diagonal().sqrt(), torch.finfo(jacobian.dtype).eps
    sizes = at.magnitudes.maximum(at.starting_magnitudes)
    terms = (norms * at.magnitudes.maximum(epsilon * sizes)).amax(1, keepdim=True)
    noisy = at.residuals.norm(dim=1, keepdim=True) > epsilon**0.5 * terms
    sizes = torch.where(noisy, sizes.clamp(min=1), sizes)
    return (at.starting_magnitudes > 0) & (norms * sizes <= _ROUND_OFF * epsilon * terms)
