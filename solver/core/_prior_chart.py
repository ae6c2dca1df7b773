"""The coordinates δ in which a `LinearPrior` is linear.

To first order δᵢ = pᵢ.local(xᵢ), for the linearisation point p. Beyond that, the elements of one Lie group are measured
from the first of them, and so are the landmarks beside poses: δᵢ is what the first's tangent δ₀ carries along, plus the
motion relative to it. A common motion then changes δ only along the directions that it did at p. In other coordinates a
prior would gain from sliding a loosely anchored map.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from solver.geometry import SE2, SE3, LieGroup, Point2, Point3
from solver.geometry._perturbation import is_flat

# The frames: poses go from the body to the world, or as a camera's extrinsics do, or there are no landmarks to measure.
TO_WORLD, FROM_WORLD, NO_FRAME = 1, -1, 0
_LANDMARKS: dict[type | None, type] = {SE2: Point2, SE3: Point3}
_CANCELLED = 0.5  # Halfway between terms that cancel and terms that are unrelated.


class Run(NamedTuple):
    """Neighbouring variables of one kind. The tensors are (B, n, *storage)."""

    kind: Any
    points: Tensor
    values: Tensor

    def joined(self, x: Tensor) -> Any:
        return self.kind._like(x.flatten(0, 1))

    def from_first(self, x: Tensor) -> Any:
        return self.joined(x[:, :1].expand_as(x[:, 1:])).between(self.joined(x[:, 1:]))

    def carried(self, first: Tensor) -> Tensor:
        """(B, n, dof): Ad(pᵢ⁻¹p₀)·δ₀, for the (B, dof) tangent δ₀ of a group's first element."""
        if self.points.shape[1] == 1:
            return first[:, None]
        adjoints = self.from_first(self.points).inverse().adjoint().unflatten(0, (len(first), -1))
        return torch.cat([first[:, None], (adjoints * first[:, None, None]).sum(3)], dim=1)

    def tangents(self) -> Tensor:
        """(B, n, dof). On a Lie group δᵢ = Ad(pᵢ⁻¹p₀)·δ₀ + (p₀⁻¹pᵢ).local(x₀⁻¹xᵢ)."""
        _, points, values = self
        if values.shape[1] == 1 or is_flat(self.kind) or not isinstance(self.kind, LieGroup):
            return self.joined(points).local(self.joined(values)).unflatten(0, values.shape[:2])
        first = self.joined(points[:, :1]).local(self.joined(values[:, :1]))
        relative = self.from_first(points).local(self.from_first(values)).unflatten(0, (len(values), -1))
        return self.carried(first) + torch.nn.functional.pad(relative, (0, 0, 1, 0))


def times(matrix: Tensor, vectors: Tensor) -> Tensor:
    """(B, ..., m), for a matrix (B, ..., m, n) and vectors (B, ..., n). The tracer would take a large matrix product
    for a network's layer, and leave it to torch."""
    return (matrix * vectors.unsqueeze(-2)).sum(-1)


def tangents(runs: Sequence[Run], frame: int) -> Tensor:
    """δ, (B, N)."""
    if frame == NO_FRAME:
        return _side_by_side([run.tangents() for run in runs])
    scene = _Scene(runs, frame)
    poses = scene.poses.tangents()
    return scene.joined(poses, lambda run: scene.carried(run, poses[:, 0]) + scene.relative(run))


@torch.no_grad()
def frame_of(runs: Sequence[Run], matrix: Tensor) -> int:
    """Which way the poses go beside landmarks, judged by the (B, m, N) matrix that marginalising has made.

    That is nearly blind to a turn of the whole scene, so the terms of its product with such a turn cancel. With the
    wrong direction, or with points such as a lever arm, the square of their sum is about the sum of their squares.
    """
    kinds = [type(run.kind) for run in runs]
    if _LANDMARKS.get(next((kind for kind in kinds if kind in _LANDMARKS), None)) not in kinds:
        return NO_FRAME
    shares = {NO_FRAME: _CANCELLED}
    for frame in (TO_WORLD, FROM_WORLD):
        terms = matrix * _Scene(runs, frame).turns()[:, :, None]
        shares[frame] = float(terms.sum(3).square().sum() / terms.square().sum())
    return min(shares, key=shares.__getitem__)


def _side_by_side(parts: list[Tensor]) -> Tensor:
    return torch.cat([part.flatten(1) for part in parts], dim=1)


class _Scene:
    """The first run of poses, taken from the body to the world, and the landmarks as the first of those sees them."""

    def __init__(self, runs: Sequence[Run], frame: int) -> None:
        self._runs, self._frame = runs, frame
        self._given = self.poses = given = next(run for run in runs if type(run.kind) in _LANDMARKS)
        if frame == FROM_WORLD:
            self.poses = Run(given.kind, *[given.joined(x).inverse().tensor.reshape(x.shape) for x in given[1:]])
        self._old, self._new = (given.joined(x[:, :1]).to_matrix()[:, None, :-1] for x in self.poses[1:])

    def _seen(self, pose: Tensor, points: Tensor) -> Tensor:
        return times(pose[..., :-1].mT, points - pose[..., -1])

    def carried(self, landmarks: Run, twist: Tensor) -> Tensor:
        """The first-order motion of landmarks that are fixed to the first pose."""
        hat = self.poses.kind.hat(twist)[:, None, :-1]
        return times(self._old[..., :-1], times(hat[..., :-1], self._seen(self._old, landmarks.points)) + hat[..., -1])

    def relative(self, landmarks: Run) -> Tensor:
        moved = self._seen(self._new, landmarks.values) - self._seen(self._old, landmarks.points)
        return times(self._old[..., :-1], moved)

    def joined(self, poses: Tensor, landmarks: Callable[[Run], Tensor]) -> Tensor:
        """δ, from the tangents of `self.poses`, those that the function gives for landmarks, and the others' own."""
        if self._frame == FROM_WORLD:
            poses = -times(self.poses.joined(self.poses.points).adjoint().unflatten(0, poses.shape[:2]), poses)
        point = _LANDMARKS[type(self.poses.kind)]
        return _side_by_side(
            [poses if r is self._given else landmarks(r) if type(r.kind) is point else r.tangents() for r in self._runs]
        )

    def turns(self) -> Tensor:
        """(1 or 3, B, N): δ for a unit turn of the poses and landmarks about each axis of the first pose. The values
        must be at the linearisation point, where the other tangents are zero."""
        batch, _, size, _ = self._old.shape
        twists = torch.eye(self.poses.kind.dof()).to(self._old)[size:, None].expand(-1, batch, -1)
        turns = [self.joined(self.poses.carried(x), partial(self.carried, twist=x)) for x in twists]
        return torch.stack(turns)
