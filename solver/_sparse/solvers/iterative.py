"""Preconditioned conjugate gradients, for systems whose factor would be too slow or too large."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from solver._messages import caller

from ..factor import Factor, check_arguments, largest_entry, random_rhs
from ..matrix import BlockHessian, Matrix
from ..ordering import block_graph, landmarks
from ..pattern import Pattern, add_at
from ..precision import PIVOTS
from . import schur
from .dense import pinned_cholesky

RELATIVE_TOLERANCE = {torch.float32: 1e-5, torch.float64: 1e-10}
_MAX_ITERATIONS = 10_000
# The most that the landmarks count in a right-hand side's squared norm, as a multiple of the rest. A cotangent on a
# landmark that is hardly observed would otherwise hide all the others.
_LANDMARKS_SHARE = 1e4


@dataclass(frozen=True)
class _Kind:
    """The blocks of one size that are all landmarks, or all not."""

    blocks: np.ndarray
    size: int
    landmark: bool


def conjugate_gradient(
    matrix: Matrix,
    damping: Tensor | None = None,
    *,
    fixed: Tensor | None = None,
    tolerance: float = 0.0,
    iterations: int | None = None,
    relative_tolerance: float | None = None,
    origin: torch.dtype | None = None,
) -> Factor:
    """Block-Jacobi conjugate gradients, on the Schur complement where most blocks are landmarks; see `Factoriser`.

    Each batch element stops once its residual, in the preconditioner's norm, is `relative_tolerance` times its
    right-hand side's (by default 1e-10, or 1e-5 in float32), or after `iterations`. With the default limit, reaching
    it gives a warning. It also stops at a direction whose curvature is round-off in the matrix's dtype, or in the
    `origin` from which that was widened.

    Only the preconditioner's pivots are tested here. Gauge freedom is thus not flagged, though a consistent system is
    still solved. Curvature that is not positive shows during a solve, which then updates `singular` and `ok`.
    `certify` finds both beforehand, at the price of a solve.
    The factor refers to `matrix.blocks`, which must not change while it is in use.
    """
    check_arguments(matrix, damping, fixed, tolerance)
    if iterations is not None and iterations < 1:
        raise ValueError(f"iterations must be 1 or more, not {iterations}")
    if relative_tolerance is None:
        relative_tolerance = RELATIVE_TOLERANCE[matrix.dtype]
    if not 0 <= relative_tolerance < 1:
        raise ValueError(f"relative_tolerance must be at least 0 and below 1, not {relative_tolerance}")
    return IterativeFactor(matrix, damping, fixed, tolerance, iterations, relative_tolerance, origin)


class IterativeFactor(Factor):
    def __init__(
        self,
        matrix: Matrix,
        damping: Tensor | None,
        fixed: Tensor | None,
        tolerance: float,
        iterations: int | None,
        accuracy: float,
        origin: torch.dtype | None,
    ) -> None:
        self._noise = PIVOTS[origin or matrix.dtype].singular_in_fallback
        self._iterations, self._accuracy, self._tolerance = iterations, accuracy, tolerance
        self._matrix = type(matrix)(matrix.pattern, [block.detach().contiguous() for block in matrix.blocks])
        zeros = self._matrix.blocks[0].new_zeros(matrix.batch, matrix.pattern.size)
        self._damping = zeros if damping is None else damping.detach().clone()
        self._fixed = zeros.bool() if fixed is None else fixed.clone()
        system, kernels = (
            (self._matrix, self._damping, self._fixed, tolerance),
            schur.layout(matrix.pattern, matrix.device),
        )
        self._system: schur.ReducedSystem = (
            _BlockJacobi(*system) if kernels is None else schur.SchurComplement(kernels, *system)
        )
        super().__init__(matrix, self._system.deleted & ~self._fixed)

    def _solve(self, rhs: Tensor) -> Tensor:
        if not rhs.numel():
            return torch.empty_like(rhs)
        if rhs.ndim == 3:
            return torch.stack([self._solve(column) for column in rhs.unbind(2)], 2)
        x, unfinished, culprit = self._iterate(rhs, self._iterations or _MAX_ITERATIONS)
        self._mark(culprit)
        if self._iterations is None and unfinished.any():
            warnings.warn(
                f"conjugate gradients did not converge in {_MAX_ITERATIONS:,} iterations; raise `iterations` or "
                "`relative_tolerance`, add damping, or use BlockCholeskySolver",
                RuntimeWarning,
                stacklevel=caller(),
            )
        return x

    def certify(self) -> None:
        """Marks a coordinate of each element that has a gauge or negative curvature, as a direct factor would."""
        self._mark(self._random_solve(self._iterations or _MAX_ITERATIONS)[1])

    def _mark(self, culprit: Tensor) -> None:
        self.singular, self.ok = self.singular | culprit, self.ok & ~culprit.any(1)

    def _random_solve(self, limit: int) -> tuple[Tensor, Tensor]:
        """Iterations see no mode that their right-hand side does not excite, and a random one excites them all."""
        return self._iterate(random_rhs(self._matrix.diagonal() + self._damping), limit, self._tolerance)[1:]

    def _iterate(self, rhs: Tensor, limit: int, least: float = 0.0) -> tuple[Tensor, Tensor, Tensor]:
        """As `conjugate_gradients`, for the whole system."""
        system, rhs = self._system, rhs.masked_fill(self._system.deleted, 0)
        scale = rhs.abs().amax(1, keepdim=True).clamp_min(torch.finfo(self.dtype).tiny)  # Keeps squares in range.
        reduced = system.reduce(rhs / scale)
        x, unfinished, culprit = conjugate_gradients(system, reduced, self._accuracy, limit, least, self._noise)
        x = (reduced.expand(x) * scale).to(self.dtype).masked_fill_(system.deleted, 0)
        return x, unfinished, system.coordinates(culprit)


class _BlockJacobi:
    """The `ReducedSystem` in torch's own operations, for any device and pattern. Its vectors keep all the unknowns."""

    def __init__(self, matrix: Matrix, damping: Tensor, fixed: Tensor, tolerance: float) -> None:
        self.deleted = fixed.clone()
        self._landmarks: list[tuple[Tensor, Tensor]] = []  # Coordinates (n, d), and inverses (B, n, d, d).
        self._others: list[tuple[Tensor, Tensor]] = []
        eliminated: list[tuple[_Kind, Tensor]] = []
        pattern = matrix.pattern
        for kind in pattern.cached("kinds", lambda: _kinds(pattern)):
            coordinates = torch.from_numpy(pattern.offsets[kind.blocks, None] + np.arange(kind.size)).to(matrix.device)
            squares = _sum_blocks(matrix, kind, kind)[2] + torch.diag_embed(damping[:, coordinates])
            threshold = tolerance * squares.diagonal(0, 2, 3).abs()
            for landmark, inverses in [] if kind.landmark else eliminated:
                rows, columns, links = _sum_blocks(matrix, kind, landmark)
                links.masked_fill_(inverses.diagonal(0, 2, 3)[:, columns, None] == 0, 0)  # Deleted, perhaps NaN.
                _add_blocks(squares, rows, -links @ inverses[:, columns] @ links.mT)
            lower, pinned = pinned_cholesky(*(t.flatten(0, 1) for t in (squares, threshold, fixed[:, coordinates])))
            inverses = torch.cholesky_inverse(lower).masked_fill(pinned[:, None], 0).view(squares.shape)
            self.deleted[:, coordinates] = pinned.view(threshold.shape)
            (self._landmarks if kind.landmark else self._others).append((coordinates, inverses))
            if kind.landmark:
                eliminated.append((kind, inverses))
        self._matrix = _without(matrix, self.deleted) if self.deleted.any() else matrix
        self._damping = damping.masked_fill(self.deleted, 0)

    def apply(self, x: Tensor) -> Tensor:
        return self._matrix.apply(x).addcmul_(self._damping, x)

    def precondition(self, residual: Tensor) -> Tensor:
        """Moves the landmarks to their optimum for the others' step, so that iterating on A is iterating on its Schur
        complement, which is never formed."""
        step = _multiply(self._others, residual)
        return step.add_(_multiply(self._landmarks, residual - self.apply(step))) if self._landmarks else step

    def reduce(self, rhs: Tensor) -> schur.Reduction:
        x = _multiply(self._landmarks, rhs)
        norm = _dot(rhs, x + _multiply(self._others, rhs))
        return schur.Reduction(rhs - self.apply(x) if self._landmarks else rhs, norm, x.add)

    def coordinates(self, marks: Tensor) -> Tensor:
        return marks


def conjugate_gradients(
    system: schur.ReducedSystem, reduced: schur.Reduction, accuracy: float, limit: int, least: float, noise: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Iterates until each residual, in the preconditioner's norm, is `accuracy` times its right-hand side.

    Gives x; the (B, 1) elements that `limit` iterations did not finish; and, for each element that met a curvature of
    at most `least` times the preconditioner's and stopped there, a (B, N) mark on that direction's largest entry.
    A right-hand side's round-off along a gauge would make the iterates grow without limit. So an element whose
    curvature is at most `noise` times the preconditioner's stops too, and gives the iterate of least residual.
    """
    residual, whole = reduced.rhs, reduced.norm
    x, culprit = torch.zeros_like(residual), torch.zeros_like(residual, dtype=torch.bool)
    direction = system.precondition(residual)
    error = _dot(residual, direction)
    goal = (accuracy**2 * whole.minimum(_LANDMARKS_SHARE * error)).maximum(torch.finfo(x.dtype).eps ** 2 * whole)
    active, size = error > goal, error  # The direction's squared norm under the preconditioner's inverse.
    best, lowest, flat = x, error, torch.zeros_like(active)
    for _ in range(limit):
        if not active.any():
            break
        product = system.apply(direction)
        curvature = _dot(direction, product)
        if (failed := active & ~(curvature > least * size)).any():
            culprit |= largest_entry(direction, failed)
            active = active & ~failed
        flat = flat | ((active | failed) & (curvature <= noise * size))
        active = active & ~flat
        length = torch.where(active, error / curvature, 0)
        x = torch.where(active, torch.addcmul(x, length, direction), x)
        residual = torch.addcmul(residual, -length, product)
        step, previous = system.precondition(residual), error
        error = _dot(residual, step)
        share = error / previous
        direction, size = torch.addcmul(step, share, direction), torch.addcmul(error, share * share, size)
        best, lowest = torch.where(error < lowest, x, best), torch.fmin(error, lowest)
        active = active & (error > goal)
    return torch.where(flat, best, x), active, culprit


def _kinds(pattern: Pattern) -> list[_Kind]:
    """Landmarks first."""
    marked, sizes = landmarks(block_graph(pattern)), pattern.block_sizes
    return [
        _Kind(np.flatnonzero((marked == landmark) & (sizes == size)), int(size), landmark)
        for landmark in (True, False)
        for size in np.unique(sizes[marked == landmark])
    ]


def _slots(pattern: Pattern, g: int, kind: _Kind) -> Iterator[tuple[slice, np.ndarray]]:
    """The columns of each slot that may hold this kind, and each cost's index among the kind's blocks, or -1."""
    index = np.full(len(pattern.block_sizes), -1)
    index[kind.blocks] = np.arange(len(kind.blocks))
    for slot, end in enumerate(np.cumsum(pattern.slot_sizes[g])):
        if pattern.slot_sizes[g][slot] == kind.size:
            yield slice(end - kind.size, end), index[pattern.groups[g][:, slot]]


def _sum_blocks(matrix: Matrix, first: _Kind, second: _Kind) -> tuple[Tensor, Tensor, Tensor]:
    """The matrix's blocks between two kinds, or on the diagonal if they are one: rows, columns, (B, n, d₁, d₂)."""
    pattern, count = matrix.pattern, len(second.blocks)

    def plan() -> tuple[Tensor, Tensor, list[tuple[int, slice, slice, Tensor, Tensor]]]:
        found = []
        for g in range(len(pattern.groups)):
            for left, rows in _slots(pattern, g, first):
                for right, columns in _slots(pattern, g, second):
                    costs = np.flatnonzero((rows >= 0) & (rows == columns if first is second else columns >= 0))
                    if len(costs):
                        found.append((g, left, right, costs, rows[costs] * count + columns[costs]))
        diagonal = np.arange(count if first is second else 0) * (count + 1)
        keys = np.unique(np.concatenate([diagonal, *(term[4] for term in found)]))

        def move(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array).to(matrix.device)

        terms = [(g, left, right, move(costs), move(keys.searchsorted(k))) for g, left, right, costs, k in found]
        return move(keys // count), move(keys % count), terms

    key = ("links", first.size, first.landmark, second.size, second.landmark, matrix.device)
    rows, columns, terms = pattern.cached(key, plan)
    sums = matrix.blocks[0].new_zeros(matrix.batch, len(rows), first.size, second.size)
    for g, left, right, costs, targets in terms:
        block = matrix.blocks[g]
        if isinstance(matrix, BlockHessian):
            _add_blocks(sums, targets, block[:, costs, left, right])
        else:
            _add_blocks(sums, targets, block[:, costs, :, left].mT @ block[:, costs, :, right])
    return rows, columns, sums


def _add_blocks(sums: Tensor, targets: Tensor, blocks: Tensor) -> None:
    area = sums.shape[2] * sums.shape[3]
    entries = targets[:, None] * area + torch.arange(area, device=sums.device)
    add_at(sums.view(len(sums), sums.shape[1] * area), entries.flatten(), blocks.flatten(1))


def _without(matrix: Matrix, deleted: Tensor) -> Matrix:
    """Zeroes the deleted coordinates' entries, which may be NaN."""
    blocks = []
    for block, gone in zip(matrix.blocks, matrix.pattern.gather(deleted)):
        block = block.masked_fill(gone[:, :, None, :], 0)
        blocks.append(block.masked_fill_(gone[..., None], 0) if isinstance(matrix, BlockHessian) else block)
    return type(matrix)(matrix.pattern, blocks)


def _multiply(inverses: list[tuple[Tensor, Tensor]], x: Tensor) -> Tensor:
    out = torch.zeros_like(x)
    for coordinates, blocks in inverses:
        out[:, coordinates] = (blocks * x[:, coordinates][:, :, None]).sum(3)
    return out


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(1, keepdim=True)
