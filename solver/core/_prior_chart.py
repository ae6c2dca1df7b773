"""The coordinates δ in which a `LinearPrior` is linear.

To first order δᵢ = pᵢ.local(xᵢ), for the linearisation point p. Beyond that, the elements of one Lie group are measured
from the first of them, and so are loosely anchored landmarks: δᵢ is what the first's tangent δ₀ carries along, plus the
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

# The frames: poses go from the body to the world, or as a camera's extrinsics do, or points keep their own coordinates.
TO_WORLD, FROM_WORLD, NO_FRAME = 1, -1, 0
_LANDMARKS: dict[type, type] = {SE2: Point2, SE3: Point3}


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
        return torch.cat([first[:, None], times(adjoints, first[:, None])], dim=1)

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
    return scene.assembled(poses, lambda run: scene.carried(run, poses[:, 0]) + scene.relative(run))


@torch.no_grad()
def frame_of(runs: Sequence[Run], matrix: Tensor) -> int:
    """The frame for a prior with this (B, m, N) matrix, and these runs at their linearisation point.

    Without a frame, δ has an error of second order in a turn of the whole scene. With one, it has that in a turn of the
    first pose among the landmarks. So a frame serves if the prior holds the first turn more loosely than the second.
    That is not so if the map is firmly anchored, or if the poses go the other way.
    """
    kinds = [type(run.kind) for run in runs]
    pose = next((kind for kind in kinds if kind in _LANDMARKS), None)
    if pose is None or (point := _LANDMARKS[pose]) not in kinds:
        return NO_FRAME
    matrix, first, size = matrix.double(), kinds.index(pose), runs[kinds.index(point)].points.shape[2]
    parts = matrix.split([run.points.shape[1] * run.joined(run.points).dof() for run in runs], dim=2)
    others = [part for i, part in enumerate(parts) if i != first and kinds[i] is not point]
    shift, turn, later = parts[first].tensor_split([size, runs[first].kind.dof()], dim=2)
    stiffness = {NO_FRAME: _stiffness(turn, [shift, later, *others])}
    for frame in (TO_WORLD, FROM_WORLD):
        motions = matrix @ _Scene([Run(run.kind, *[run.points.double()] * 2) for run in runs], frame).motions()
        stiffness[frame] = _stiffness(motions[:, :, size:], [motions[:, :, :size], *others])
    return min(stiffness, key=stiffness.__getitem__)


def _stiffness(turns: Tensor, free: list[Tensor]) -> float:
    """Of the softest turn, when the other columns may follow it. It is summed over the batch, which has one frame."""
    columns = torch.cat(free, dim=2)
    return float(torch.linalg.svdvals(turns - columns @ (torch.linalg.pinv(columns) @ turns))[:, -1].sum())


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

    def assembled(self, poses: Tensor, landmarks: Callable[[Run], Tensor]) -> Tensor:
        """δ, from the tangents of `self.poses`, those that the function gives for landmarks, and the others' own."""
        if self._frame == FROM_WORLD:
            poses = -times(self.poses.joined(self.poses.points).adjoint().unflatten(0, poses.shape[:2]), poses)
        point = _LANDMARKS[type(self.poses.kind)]
        return _side_by_side(
            [poses if r is self._given else landmarks(r) if type(r.kind) is point else r.tangents() for r in self._runs]
        )

    def motions(self) -> Tensor:
        """(B, N, dof): δ for each unit twist of the first pose, which carries the poses and landmarks along."""
        twists = torch.eye(self.poses.kind.dof()).to(self._old)[:, None].expand(-1, len(self._old), -1)
        motions = [self.assembled(self.poses.carried(x), partial(self.carried, twist=x)) for x in twists]
        return torch.stack(motions, dim=2)
