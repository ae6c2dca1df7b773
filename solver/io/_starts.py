"""Starting values and anchors of a pose graph."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from scipy.sparse import csgraph, csr_matrix
from torch import Tensor

from solver.core import Array, AutoDiffCostFunction, Objective, ScaleCostWeight
from solver.geometry import Variable, Vector
from solver.lie import se2, se3, so3
from solver.optimizer.nonlinear import GaussNewton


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


def _rotation_error(optim_vars: Any, aux_vars: Any) -> Tensor:
    return optim_vars[1].tensor - (optim_vars[0].tensor[:, :, None] * aux_vars[0].tensor).sum(1)


def _translation_error(optim_vars: Any, aux_vars: Any) -> Tensor:
    return optim_vars[1].tensor - optim_vars[0].tensor - aux_vars[0].tensor


def _linear_fit(error: Any, start: Tensor, held: np.ndarray, edges: np.ndarray, data: Tensor, trust: Tensor) -> Tensor:
    # The floor keeps a pose attached whose only edge has no information.
    weight = (trust / trust.max().clamp(min=1e-300)).clamp(min=1e-8).sqrt()
    unknowns, objective = Array(Vector, start.contiguous()), Objective(dtype=start.dtype)
    ends, scale = [unknowns[edges[:, 0]], unknowns[edges[:, 1]]], Array(Variable, weight[None, :, None])
    objective.add(
        AutoDiffCostFunction(ends, error, start.shape[2], ScaleCostWeight(scale), [Array(Variable, data[None])])
    )
    objective.fix(unknowns[held])
    with torch.no_grad():
        GaussNewton(objective, max_iterations=1).optimize()
    return unknowns.tensor


def chordal(poses: Tensor, held: np.ndarray, edges: np.ndarray, measured: Tensor, roots: np.ndarray) -> Tensor:
    """Fits Rⱼ = Rᵢ·Z over all matrices, projects onto rotations, and then fits the translations: two linear solves."""
    (rotations, translations), (turns, steps) = parts(poses), parts(measured)
    dim, trust = steps.shape[1], torch.from_numpy(roots).square().sum(1)
    # The rows of the matrices are independent problems, hence a batch.
    rows = _linear_fit(_rotation_error, rotations.transpose(0, 1), held, edges, turns, trust[:, dim:].mean(1))
    fitted = rows.transpose(0, 1)
    if dim == 3:
        rotations = so3.normalize(fitted)
    else:
        angle = torch.atan2(fitted[:, 1, 0] - fitted[:, 0, 1], fitted[:, 0, 0] + fitted[:, 1, 1])
        rotations = torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], 1).view(-1, 2, 2)
    steps = (rotations[edges[:, 0]] * steps[:, None]).sum(2)
    translations = _linear_fit(_translation_error, translations[None], held, edges, steps, trust[:, :dim].mean(1))[0]
    result = se3.from_parts(rotations, translations) if dim == 3 else se2.from_parts(rotations[:, :, 0], translations)
    result[held] = poses[held]
    return result
