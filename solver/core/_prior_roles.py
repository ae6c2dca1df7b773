"""Finds which of a prior's elements move with its reference pose, from how the problem lets them move together."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from solver.geometry._perturbation import is_flat

from ._prior_chart import CARRIED, STILL, TURNED, Run, carries, element, motions, space_of

# The role of each candidate. The second and third follow only the reference's position, and so move linearly.
_ROLES = (STILL, STILL, STILL, CARRIED, -CARRIED, TURNED, -TURNED)


@torch.no_grad()
def roles_of(runs: Sequence[Run], reference: int, matrix: Tensor, covariance: Tensor, own: Tensor) -> Tensor:
    """(B, elements), for the prior's (B, m, N) matrix. `covariance`, (B, N, dof), is that of the tangents with the
    reference's, and `own` the reference's, both in float64.

    A chart's error grows with the motion that it does not carry. So each element first takes the role that leaves it
    the least variance relative to the reference. Elements that are tied to each other must not part, so each then takes
    the role in which the matrix least resists the motion of all.
    """
    runs, wide = [Run(run.kind, *[run.points.double()] * 2) for run in runs], matrix.double()
    pose, shapes = element(runs, reference), [(run.points.shape[1], run.kind.dof()) for run in runs]

    def by_run(x: Tensor) -> list[Tensor]:
        """(B, N, c) as (B, n, d, c) for each run."""
        return [part.unflatten(1, shape) for part, shape in zip(x.split([n * d for n, d in shapes], dim=1), shapes)]

    def best(changes: Tensor, stiffness: Tensor, slope: Tensor) -> Tensor:
        """(B, n): which of the (C, B, n, d, dof) changes to an element's motion leaves the least mean square."""
        return (changes * (stiffness @ changes @ own[:, None] + 2 * slope)).sum((3, 4)).argmin(0)

    candidates, stiffnesses = [_candidates(run, pose) for run in runs], [x @ x.mT for x in by_run(wide.mT)]
    taken = [
        each.take_along_dim(best(each, stiffness, -stiffness @ cross)[None, :, :, None, None], 0)[0]
        for each, stiffness, cross in zip(candidates, stiffnesses, by_run(covariance))
    ]
    slopes = by_run(wide.mT @ (wide @ torch.cat([x.flatten(1, 2) for x in taken], dim=1)) @ own)
    choices = [best(each - first, *rest) for each, first, *rest in zip(candidates, taken, stiffnesses, slopes)]
    roles = matrix.new_tensor(_ROLES)[torch.cat(choices, dim=1)]
    roles[:, reference] = STILL  # Measured from itself, it would only gain round-off.
    return roles


def _candidates(run: Run, pose: Run) -> Tensor:
    """(C, B, n, d, dof): how the elements would follow the reference pose's tangent, for the first C of `_ROLES`."""
    dof, (batch, count) = pose.kind.dof(), pose.points.shape[:1] + run.points.shape[1:2]
    if not carries(pose.kind, run.kind):
        return run.points.new_zeros(1, batch, count, run.kind.dof(), dof)
    found = motions(run, pose, run.points.new_tensor(_ROLES[2 : 7 if is_flat(run.kind) else 5])[:, None, None])
    # The part of its tangent that moves the pose without turning it, if it goes to the world and if it goes from it.
    adjoint, part = pose.joined(pose.points).adjoint(), (torch.arange(dof) < space_of(pose.kind)).to(found)
    shifts = found[1] * part, found[2] @ torch.linalg.solve_ex(adjoint, part[:, None] * adjoint)[0][:, None]
    return torch.cat([found[:1], torch.stack(shifts), found[1:]])
