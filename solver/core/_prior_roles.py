"""Finds which of a prior's elements move with its reference pose, from how the problem lets them move together."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from solver.geometry._perturbation import is_flat

from ._prior_chart import CARRIED, STILL, TURNED, Run, carries, element, motions, space_of

# A pose that follows the reference by this share of a rigid motion is carried. An old pose on a long path follows a new
# one only in part, and must not be parted from its neighbours. A calibration follows by chance, and by far less.
_FOLLOWS = 0.1
# Earlier roles hold until the matrix resists them so many times more than fresh ones. It soon does for a lever arm that
# seemed to be a landmark while the robot stood at the origin.
_INERTIA = 10.0
# The role of each of a vector's candidates. The second and third follow only the reference's position, which is linear.
_ROLES = (STILL, STILL, STILL, CARRIED, -CARRIED, TURNED, -TURNED)

Earlier = Sequence[tuple[list[int], Tensor]]
"""For each prior that a new one takes in: the places in the new one of the elements that stay, and their roles."""


@torch.no_grad()
def roles_of(
    runs: Sequence[Run], reference: int, matrix: Tensor, covariance: Tensor, own: Tensor, earlier: Earlier
) -> Tensor:
    """(B, elements), for the prior's (B, m, N) matrix. `covariance`, (B, N, dof), is that of the tangents with the
    reference's, and `own` the reference's, both in float64.

    A chart's error grows with the motion that it does not carry. So a vector first takes the role that leaves it the
    least variance relative to the reference. Vectors that are tied to each other must not part, so each then takes the
    role in which the matrix least resists the motion of all. What an `earlier` prior carried mostly stays carried,
    since an old landmark follows a reference less and less as that moves away.
    """
    runs, wide = [Run(run.kind, *[run.points.double()] * 2) for run in runs], matrix.double()
    pose, shapes = element(runs, reference), [(run.points.shape[1], run.kind.dof()) for run in runs]

    def by_run(x: Tensor) -> list[Tensor]:
        """(B, N, c) as (B, n, d, c) for each run."""
        return [part.unflatten(1, shape) for part, shape in zip(x.split([n * d for n, d in shapes], dim=1), shapes)]

    def best(changes: Tensor, stiffness: Tensor, slope: Tensor) -> Tensor:
        """(B, n): which of the (C, B, n, d, dof) changes to a vector's motion leaves the least mean square."""
        return (changes * (stiffness @ changes @ own[:, None] + 2 * slope)).sum((3, 4)).argmin(0)

    roles, taken, vectors = [], [], {}
    for k, (run, columns, cross) in enumerate(zip(runs, by_run(wide.mT), by_run(covariance))):
        role, motion, stiffness = torch.full_like(cross[:, :, 0, 0], STILL), 0 * cross, columns @ columns.mT
        if carries(pose.kind, run.kind) and is_flat(run.kind):
            candidates = _candidates(run, pose)
            vectors[k] = candidates, stiffness
            first = best(candidates, stiffness, -stiffness @ cross)
            motion = candidates.take_along_dim(first[None, :, :, None, None], 0)[0]
        elif carries(pose.kind, run.kind):
            role, motion = _of_poses(run, pose, stiffness, cross, own)
        roles.append(role)
        taken.append(motion)
    if vectors:
        slopes = by_run(wide.mT @ (wide @ torch.cat([x.flatten(1, 2) for x in taken], dim=1)) @ own)
        for k, (candidates, stiffness) in vectors.items():
            roles[k] = own.new_tensor(_ROLES)[best(candidates - taken[k], stiffness, slopes[k])]
    found = torch.cat(roles, dim=1).to(matrix.dtype)
    if earlier:
        kept = found.clone()
        for places, before in earlier:
            kept[:, places] = torch.where(before.abs() == CARRIED, before, kept[:, places])
        old, new = (_resistance(runs, pose, x.double(), wide, own) for x in (kept, found))
        found = torch.where(old <= _INERTIA * new, kept, found)
    found[:, reference] = STILL  # Measured from itself, it would only gain round-off.
    return found


def staying(keys: Sequence[int], roles: Tensor, places: Mapping[int, int]) -> tuple[list[int], Tensor]:
    """An entry of `Earlier`, from a key for each of an old prior's elements, and the keys' places in the new one."""
    kept = {key: k for k, key in enumerate(keys) if key in places}
    return [places[key] for key in kept], roles[:, list(kept.values())]


def _resistance(runs: Sequence[Run], pose: Run, roles: Tensor, matrix: Tensor, own: Tensor) -> Tensor:
    """(B, 1): the mean square of the prior's error, as the reference moves and the elements follow in these roles."""
    parts = []
    for run, role in zip(runs, roles.split([run.points.shape[1] for run in runs], dim=1)):
        shape = *role.shape, run.kind.dof(), own.shape[2]
        parts.append(motions(run, pose, role) if carries(pose.kind, run.kind) else own.new_zeros(shape))
    errors = matrix @ torch.cat([x.flatten(1, 2) for x in parts], dim=1)
    return (errors @ own * errors).sum((1, 2))[:, None]


def _of_poses(run: Run, pose: Run, stiffness: Tensor, cross: Tensor, own: Tensor) -> tuple[Tensor, Tensor]:
    """Their roles, and the motions in those. All go the same way, to the world or from it."""
    ways = own.new_tensor([CARRIED, -CARRIED])[:, None, None]
    forces = stiffness @ (rigid := motions(run, pose, ways))
    whole, followed = (forces * (rigid @ own[:, None])).sum((3, 4)), (forces * cross).sum((3, 4))
    follows = followed > _FOLLOWS * whole
    explained = torch.where(follows, followed.square() / whole, 0).sum(2, keepdim=True)
    backwards = explained[1] > explained[0]
    roles = torch.where(backwards, ways[1] * follows[1], ways[0] * follows[0])
    return roles, torch.where(backwards[..., None, None], rigid[1], rigid[0]) * roles.abs()[..., None, None]


def _candidates(run: Run, pose: Run) -> Tensor:
    """(C, B, n, d, dof): how vectors would follow the reference pose's tangent, in each of `_ROLES`."""
    found = motions(run, pose, run.points.new_tensor(_ROLES[2:])[:, None, None])
    # The part of its tangent that moves the pose without turning it, if it goes to the world and if it goes from it.
    adjoint, part = pose.joined(pose.points).adjoint(), (torch.arange(pose.kind.dof()) < space_of(pose.kind)).to(found)
    shifts = found[1] * part, found[2] @ torch.linalg.solve_ex(adjoint, part[:, None] * adjoint)[0][:, None]
    return torch.cat([found[:1], torch.stack(shifts), found[1:]])
