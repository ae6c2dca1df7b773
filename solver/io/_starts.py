"""Starting values and anchors of a pose graph."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.sparse import csgraph, csr_matrix
from torch import Tensor

from solver._sparse import BlockJacobian, Pattern, choose, components
from solver._sparse.precision import PIVOTS
from solver.lie import se2, se3, so3


def anchored(held: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """The mask `held`, plus the first vertex of each connected component in which nothing is held."""
    first = components(len(held), pairs)
    anchors = first == np.arange(len(held))
    anchors[first[held]] = False
    return held | anchors


def spanning_tree(poses: Tensor, known: np.ndarray, edges: np.ndarray, measured: Tensor) -> Tensor:
    """Chains measurements outwards from the known poses, breadth first. A component with none starts at identity."""
    group: Any = se2 if poses.ndim == 2 else se3
    count, roots = len(poses), anchored(known, edges)
    # One more vertex, the world, is the parent of all roots.
    links = np.concatenate([edges, np.column_stack([np.full(roots.sum(), count), np.flatnonzero(roots)])])
    adjacency = csr_matrix((np.ones(len(links)), (links[:, 0], links[:, 1])), shape=(count + 1, count + 1))
    parent = csgraph.breadth_first_order(adjacency, count, directed=False)[1].astype(np.int64)
    parent[count] = count
    relative = np.repeat(group.identity(1, dtype=poses.dtype, device="cpu").numpy(), count + 1, axis=0)
    relative[:count][known] = poses.numpy()[known]
    for (start, end), motion in ((edges.T[::-1], group.inverse(measured)), (edges.T, measured)):
        rows = np.flatnonzero(parent[end] == start)
        children, first = np.unique(end[rows], return_index=True)
        relative[children] = motion.numpy()[rows[first]]
    chained = torch.from_numpy(relative)
    while (parent != count).any():  # Each round doubles the length of the paths that have been composed.
        chained, parent = group.compose(chained.index_select(0, torch.from_numpy(parent)), chained), parent[parent]
    return chained[:count]


def _matrices(poses: Tensor) -> Tensor:
    return se2.to_matrix(poses)[:, :2] if poses.ndim == 2 else poses


def translations(poses: Tensor) -> Tensor:
    return poses[:, :2] if poses.ndim == 2 else poses[:, :, 3]


def parts(poses: Tensor) -> tuple[Tensor, Tensor]:
    """Rotation matrices and translations."""
    return _matrices(poses)[:, :, :-1], translations(poses)


class Sightings(NamedTuple):
    """Every kind of landmark measurement, as points."""

    vertices: np.ndarray  # (L, 2): a pose and a landmark.
    points: Tensor  # (L, dim), in the pose's frame.
    trust: np.ndarray  # (L,): the information along any axis.


def chordal(
    poses: Tensor,
    landmarks: Tensor,
    held: np.ndarray,
    edges: np.ndarray,
    measured: Tensor,
    information: np.ndarray,
    sightings: Sightings,
) -> tuple[Tensor, Tensor]:
    """Fits Tⱼ = Tᵢ·Z and landmark = T·point over all affine maps T, projects those onto rotations, and then fits the
    positions. The poses that are `held` stay, and so does the first of a component without one.

    Landmarks close loops only through the translations, but those shrink the maps and may fold a long loop. So the
    maps are fitted both with the translations and without, and the rotations that fit better are kept.

    The unknowns are the rows of each T, (dim + 1, dim) when transposed, and then each landmark's (1, dim).
    """
    count, dim = len(poses), sightings.points.shape[1]
    links, diagonal = sightings.vertices + [0, count], np.abs(information.diagonal(0, 1, 2))
    held = anchored(np.r_[held, np.zeros(len(landmarks), bool)], np.concatenate([edges, links]))
    # An error of θ in a rotation is one of √2·θ in its matrix.
    weights = torch.stack([_weight(diagonal[:, dim:].mean(1) / 2)] * dim + [_weight(diagonal[:, :dim].mean(1))], 1)
    identity = torch.eye(dim + 1, dtype=poses.dtype, device=poses.device).expand(len(edges), -1, -1)
    motions = torch.cat([_matrices(measured), identity[:, dim:]], 1)
    one = torch.ones_like(sightings.points[:, :1])
    blocks = [
        weights[:, :, None] * torch.cat([-motions.mT, identity], 2),
        _weight(sightings.trust)[:, None, None] * torch.cat([-sightings.points, -one, one], 1)[:, None],
    ]
    groups = [(group, block[None]) for group, block in zip((edges, links), blocks) if len(group)]
    pattern = Pattern(sizes := np.repeat([dim + 1, 1], [count, len(landmarks)]), [group for group, _ in groups])
    jacobian = BlockJacobian(pattern, [block for _, block in groups])

    given, fixed = torch.cat([_matrices(poses).mT.flatten(0, 1), landmarks.view(-1, dim)]), held.repeat(sizes)
    turns = np.r_[np.tile(np.arange(dim + 1) < dim, count), np.zeros(len(landmarks), bool)]

    def maps(x: Tensor) -> Tensor:
        return x[: count * (dim + 1)].view(count, dim + 1, dim).mT

    fits = [given - _excess(jacobian, given, fixed)] if len(links) else []
    if len(edges):
        rows = [block[:, :, :dim] if group is edges else 0 * block for group, block in groups]
        fits.append(given - _excess(BlockJacobian(pattern, rows), given, fixed | ~turns))
    for x in fits:
        maps(x)[:, :, :dim] = _nearest_rotations(maps(x)[:, :, :dim])
    both = torch.cat(fits, 1)
    both -= _excess(jacobian, both, fixed | turns)
    x = min(both.split(dim, 1), key=lambda x: _misfit(jacobian, x)).contiguous() if len(fits) > 1 else both
    result = _poses(maps(x)[:, :, :dim], maps(x)[:, :, dim])
    result[held[:count]] = poses[held[:count]]
    return result, x[count * (dim + 1) :]


def _weight(trust: np.ndarray) -> Tensor:
    """The floor keeps a vertex attached whose only measurement has no information."""
    return torch.from_numpy(np.sqrt(np.maximum(trust, 1e-8 * (trust.max(initial=0) or 1))))


def _misfit(jacobian: BlockJacobian, x: Tensor) -> float:
    """‖Jx‖², over all the columns of x."""
    groups = zip(jacobian.blocks, jacobian.pattern.gather(x.T.contiguous()))
    return sum(float((block @ own.permute(1, 2, 0)).square().sum()) for block, own in groups)


def _excess(jacobian: BlockJacobian, x: Tensor, fixed: np.ndarray) -> Tensor:
    """What each column of x has beyond the minimum of ‖Jx‖². Coordinates that nothing determines have none."""
    gradient = torch.stack([jacobian.apply(column[None]) for column in x.unbind(1)], 2)
    factorise = choose(jacobian.pattern, 1, x.dtype, x.device)
    factor = factorise(jacobian, fixed=torch.from_numpy(fixed)[None], tolerance=PIVOTS[x.dtype].singular)
    return factor.solve(gradient)[0]


def rigid_fit(own: np.ndarray, wanted: np.ndarray, information: np.ndarray, turning: np.ndarray) -> Tensor:
    """The motion (1, ...) that takes the (K, dim) positions `own` to `wanted`, with that information along each axis.

    `turning` is Σ weight·R over the rotations R that are asked of it. The fit is Kabsch's, under a smooth Huber loss
    so that a false position cannot drag it. It is reweighted until that gains less than one standard deviation.
    """
    measured, weight, turn, cost = information > 0, information, np.eye(own.shape[1]), np.inf
    while True:
        turned = own @ turn.T
        shift = _mean(wanted - turned, weight)
        errors = np.where(measured, wanted - turned - shift, 0)
        deviations = np.sqrt((information * errors**2).sum(1, keepdims=True))
        previous, cost = cost, np.hypot(1, deviations).sum()
        if not cost < previous - 1:
            return _poses(torch.from_numpy(turn)[None], torch.from_numpy(shift)[None])
        weight = information / np.hypot(1, deviations)
        least = np.nan_to_num(np.where(measured, weight, np.inf).min(1, keepdims=True), posinf=0)
        source, target = (x - _mean(x, least) for x in (own, turned + errors))
        moment = turning + (least * target).T @ source
        moment += (1e-9 * np.abs(moment).max() + 1e-100) * turn  # A turn that nothing determines is not made.
        turn = _nearest_rotations(torch.from_numpy(moment / np.abs(moment).max())[None])[0].numpy()


def _mean(rows: np.ndarray, weight: np.ndarray) -> np.ndarray:
    return (weight * rows).sum(0) / np.maximum(weight.sum(0), 1e-300)


def _poses(rotations: Tensor, translations: Tensor) -> Tensor:
    if rotations.shape[1] == 3:
        return se3.from_parts(rotations, translations)
    return se2.from_parts(rotations[:, :, 0], translations)


def _nearest_rotations(matrices: Tensor) -> Tensor:
    if matrices.shape[1] == 3:
        return so3.normalize(matrices)
    angle = torch.atan2(matrices[:, 1, 0] - matrices[:, 0, 1], matrices[:, 0, 0] + matrices[:, 1, 1])
    return torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], 1).view(-1, 2, 2)
