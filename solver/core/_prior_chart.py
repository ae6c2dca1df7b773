"""The coordinates δ in which a `LinearPrior` is linear.

To first order δᵢ = pᵢ.local(xᵢ), for the linearisation point p. If that held exactly, a turn of the whole scene would
leave the directions that the matrix is blind to, and the prior would gain from sliding a loosely anchored map. So an
element that moves with the scene is measured from a reference pose: δᵢ is what that pose's tangent carries along, plus
the motion relative to it. This is the idea of the invariant Kalman filter's error.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from solver.geometry import SE2, SE3, LieGroup
from solver.geometry._perturbation import is_flat

# An element's role: it stays where it is, as a calibration does; it is carried along, as a pose or a landmark is; or it
# only turns, as a velocity does. The last two are negated where poses go from the world, as a camera's extrinsics do.
STILL, CARRIED, TURNED = 0, 1, 2


class Run(NamedTuple):
    """Neighbouring elements of one kind. The tensors are (B, n, *storage)."""

    kind: Any
    points: Tensor
    values: Tensor

    def joined(self, x: Tensor) -> Any:
        """A variable whose batch is B·n, from a (B, n or 1, *storage) tensor."""
        return self.kind._like(x.expand_as(self.points).flatten(0, 1))

    def split(self, x: Tensor) -> Tensor:
        return x.unflatten(0, self.points.shape[:2])

    def local(self) -> Tensor:
        return self.split(self.joined(self.points).local(self.joined(self.values)))


def is_pose(kind: Any) -> bool:
    return isinstance(kind, LieGroup) and not is_flat(kind)


def space_of(pose: Any) -> int:
    """The size of the vectors that it moves rigidly, or zero."""
    return 2 if isinstance(pose, SE2) else 3 if isinstance(pose, SE3) else 0


def carries(pose: Any, kind: Any) -> bool:
    """Whether a reference pose can move elements of this kind: those of its group, and vectors of its space."""
    return kind.dof() == space_of(pose) if is_flat(kind) else pose._same_space(kind)


def times(matrix: Tensor, vectors: Tensor) -> Tensor:
    """(B, ..., m), for a matrix (B, ..., m, n) and vectors (B, ..., n). The tracer would take a large matrix product
    for a network's layer, and leave it to torch."""
    return (matrix * vectors.unsqueeze(-2)).sum(-1)


def tangents(runs: Sequence[Run], reference: int | None, roles: Tensor) -> Tensor:
    """δ, (B, N). `reference` is the number of the reference pose among the elements, and `roles` (B or 1, elements)."""
    if reference is None:
        return torch.cat([run.local().flatten(1) for run in runs], dim=1)
    parts, twist = [], (pose := element(runs, reference)).local()
    for run, role in zip(runs, roles.split([run.points.shape[1] for run in runs], dim=1)):
        carried = carries(pose.kind, run.kind)
        parts.append(times(motions(run, pose, role), twist) + _relative(run, pose, role) if carried else run.local())
    return torch.cat([part.flatten(1) for part in parts], dim=1)


def element(runs: Sequence[Run], k: int) -> Run:
    """The element of this number, as a run."""
    (kind, points, values), *later = runs
    count = points.shape[1]
    return Run(kind, points[:, k : k + 1], values[:, k : k + 1]) if k < count else element(later, k - count)


def motions(run: Run, reference: Run, roles: Tensor) -> Tensor:
    """(..., B, n, d, dof): how the elements follow the reference's tangent, for (..., B or 1, n or 1) roles."""
    dof, sign = reference.kind.dof(), roles.sign()[..., None, None]
    identity = torch.eye(dof, dtype=run.points.dtype, device=run.points.device)
    if not is_flat(run.kind):
        adjoints = run.split(run.joined(run.points).between(run.joined(reference.points)).adjoint())
        return torch.where(sign > 0, adjoints, -sign * identity)
    frame, generators = _matrix(reference, reference.points), reference.kind.hat(identity)[:, :-1]
    seen, weight = _seen(frame, run.points, roles), _homogeneous(roles)
    seen = torch.where(sign[..., 0] > 0, seen, run.points)
    moved = times(generators[..., :-1], seen.unsqueeze(-2)) + generators[..., -1] * weight.unsqueeze(-1)
    return torch.where(sign > 0, times(frame[:, :, None, :, :-1], moved).mT, sign * moved.mT)


def _relative(run: Run, reference: Run, roles: Tensor) -> Tensor:
    """(B, n, d): the elements' tangents, once the reference has been taken back to its linearisation point."""
    sign = roles.sign().reshape(*roles.shape, *[1] * (run.points.ndim - 2))
    change = reference.joined(reference.points).between(reference.joined(reference.values))
    if not is_flat(run.kind):
        old, new = (
            run.split(run.joined(pose).between(run.joined(x)).tensor) for pose, x in zip(reference[1:], run[1:])
        )
        back = run.split(run.joined(run.values).compose(run.joined(change.inverse().tensor[:, None])).tensor)
        new = torch.where(sign > 0, new, torch.where(sign < 0, back, run.values))
        return Run(run.kind, torch.where(sign > 0, old, run.points), new).local()
    before, now, between = (_matrix(reference, x) for x in (reference.points, reference.values, change.tensor[:, None]))
    moved = times(before[..., :-1], _seen(now, run.values, roles) - _seen(before, run.points, roles))
    back = times(between[..., :-1], run.values) + between[..., -1] * _homogeneous(roles)
    return torch.where(sign > 0, moved, torch.where(sign < 0, back, run.values) - run.points)


def _matrix(reference: Run, pose: Tensor) -> Tensor:
    """[R t], (B, 1, d, d + 1)."""
    return reference.joined(pose).to_matrix()[:, None, :-1]


def _homogeneous(roles: Tensor) -> Tensor:
    """The vectors' last homogeneous coordinate: one for a point, and zero for a direction."""
    return (roles.abs() == CARRIED).to(roles.dtype).unsqueeze(-1)


def _seen(frame: Tensor, vectors: Tensor, roles: Tensor) -> Tensor:
    """The vectors in a frame [R t] that goes to the world."""
    return times(frame[..., :-1].mT, vectors - frame[..., -1] * _homogeneous(roles))
