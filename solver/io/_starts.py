"""Starting values and anchors of a pose graph."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from scipy.sparse import csgraph, csr_matrix
from torch import Tensor

from solver._sparse import BlockJacobian, Pattern, choose
from solver.lie import se2, se3, so3


def components(count: int, pairs: np.ndarray) -> np.ndarray:
    """The first vertex of each vertex's connected component.

    By hooking and pointer jumping, since on a small graph SciPy takes longer to check its argument than this takes.
    """
    first = np.arange(count)
    a, b = pairs.T
    while (apart := a != b).any():
        a, b = a[apart], b[apart]
        np.minimum.at(first, np.maximum(a, b), np.minimum(a, b))
        for _ in range(count.bit_length()):
            first = first[first]
        a, b = first[a], first[b]
    return first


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


def parts(poses: Tensor) -> tuple[Tensor, Tensor]:
    """Rotation matrices and translations."""
    matrices = se2.to_matrix(poses)[:, :2] if poses.ndim == 2 else poses
    return matrices[:, :, :-1], matrices[:, :, -1]


def _linear_fit(
    pattern: Pattern, start: Tensor, held: np.ndarray, turns: Tensor, steps: Tensor, trust: np.ndarray
) -> Tensor:
    """The (N, d, R) x that minimises Σ trust·‖xⱼ − turn·xᵢ − step‖² over the edges, and equals `start` where held."""
    # The floor keeps a pose attached whose only edge has no information.
    weight = torch.from_numpy(np.sqrt(np.maximum(trust / max(trust.max(), 1e-300), 1e-8)))[:, None, None]
    identity = torch.eye(start.shape[1], dtype=start.dtype, device=start.device).expand_as(turns)
    jacobian = BlockJacobian(pattern, [(weight * torch.cat([-turns, identity], 2))[None]])
    i, j = pattern.groups[0].T.copy()
    residuals = weight * (start[j] - turns @ start[i] - steps)
    gradient = torch.stack([jacobian.rmatvec([column[None]]) for column in residuals.unbind(2)], 2)
    fixed = torch.from_numpy(held.repeat(start.shape[1]))[None]
    factor = choose(pattern, 1, start.dtype, start.device)(jacobian, fixed=fixed)
    return start - factor.solve(gradient).reshape(start.shape)


def chordal(poses: Tensor, held: np.ndarray, edges: np.ndarray, measured: Tensor, information: np.ndarray) -> Tensor:
    """Fits Rⱼ = Rᵢ·Z over all matrices, projects onto rotations, and then fits the translations: two linear solves."""
    (rotations, translations), (turns, steps) = parts(poses), parts(measured)
    dim, trust = steps.shape[1], np.abs(information.diagonal(0, 1, 2))
    pattern = Pattern(np.full(len(poses), dim), [edges])
    fitted = _linear_fit(pattern, rotations.mT, held, turns.mT, torch.zeros_like(turns), trust[:, dim:].mean(1)).mT
    rotations = _nearest_rotations(fitted)
    steps, same = rotations[edges[:, 0]] @ steps[:, :, None], torch.diag_embed(torch.ones_like(steps))
    translations = _linear_fit(pattern, translations[:, :, None], held, same, steps, trust[:, :dim].mean(1))[:, :, 0]
    result = _poses(rotations, translations)
    result[held] = poses[held]
    return result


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
