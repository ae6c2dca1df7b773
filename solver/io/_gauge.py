"""A pose graph's freedom to move as a whole: its priors say where it belongs, and what they leave free is held."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from solver._sparse import components
from solver.core import Objective
from solver.lie import se2, se3

from ._factors import KINDS
from ._poses import to_group
from ._starts import parts, rigid_fit

if TYPE_CHECKING:
    from ._pose_graph import PoseGraph

# Vertices are moved by this much before the priors' rank is taken. A start is often straight or flat by accident, and
# would hide what the priors determine at the solution.
_JITTER = 1e-2
_NO_INFORMATION = 1e-7  # Of the largest singular value. The root of a singular information matrix is this inexact.


def _connections(graph: PoseGraph, count: int) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Among the first `count` vertices, with the landmarks after the poses: the first vertex of each one's connected
    component, and the vertex of each prior by kind."""
    pairs, priors = [np.empty((0, 2), np.int64)], {}
    for name, table in graph._all_factors().items():
        vertices = table.vertices + [len(graph.poses) * (end == "landmarks") for end in KINDS[name].ends]
        if vertices.max() < count and vertices.shape[1] == 2:
            pairs.append(vertices)
        elif vertices.max() < count:
            priors[name] = vertices[:, 0]
    return components(count, np.concatenate(pairs)), priors


def tied_to_world(graph: PoseGraph, held_landmarks: np.ndarray) -> bool:
    return bool(held_landmarks.any()) or any(len(KINDS[name].ends) == 1 for name in graph._all_factors())


def onto_priors(graph: PoseGraph, poses: Tensor, landmarks: Tensor, held: np.ndarray) -> tuple[Tensor, Tensor]:
    """Moves each connected component in which no pose is `held` onto its priors and held landmarks, as a whole.

    Given no landmarks, the components are those that the edges make.
    """
    held_poses, held_landmarks = np.split(held, [len(poses)])
    if not tied_to_world(graph, held_landmarks):
        return poses, landmarks
    lie: Any = se2 if graph.dim == 2 else se3
    first, priors = _connections(graph, len(poses) + len(landmarks))
    demands = [_demands(graph, name, poses, landmarks) for name in priors]
    owners = first[np.concatenate([np.empty(0, np.int64), *priors.values()])]
    if held_landmarks.any():  # A sighting of a held landmark is a prior on its pose.
        vertices, points, trust = graph._sightings()
        (at, seen), rows = vertices.T, held_landmarks[vertices[:, 1]]
        sighted, information = lie.act(poses[at], points).numpy(), np.outer(trust, np.ones(graph.dim))
        demand = sighted, landmarks.numpy()[seen], information, np.zeros((len(at), graph.dim, graph.dim))
        demands.append(tuple(column[rows] for column in demand))
        owners = np.r_[owners, first[at[rows]]]
    columns = [np.concatenate(column) for column in zip(*demands)]
    poses, landmarks = poses.clone(), landmarks.clone()
    for root in np.setdiff1d(owners, first[np.flatnonzero(held_poses)]):
        own, wanted, information, turning = (column[owners == root] for column in columns)
        motion = rigid_fit(own, wanted, information, turning.sum(0))
        its_poses, its_landmarks = np.split((first == root) & ~held, [len(poses)])
        poses[its_poses] = lie.compose(motion, poses[its_poses])
        if its_landmarks.any():
            landmarks[its_landmarks] = lie.act(motion, landmarks[its_landmarks])
    return poses, landmarks


def _demands(graph: PoseGraph, name: str, poses: Tensor, landmarks: Tensor) -> tuple[np.ndarray, ...]:
    """What each prior of a kind asks of the motion: the arguments of `rigid_fit`, before `turning` is summed."""
    lie: Any = se2 if graph.dim == 2 else se3
    dim, kind, table = graph.dim, KINDS[name], graph.factors[name]
    at, diagonal = table.vertices[:, 0], table.information.diagonal(0, 1, 2).clip(0)
    if kind.measures_pose:
        sensors = lie.compose(poses[at], to_group(graph.offsets)[table.offsets]) if len(table.offsets) else poses[at]
        (turns, own), (wanted_turns, wanted) = parts(sensors), parts(to_group(table.measurements))
        turning = diagonal[:, dim:].min(1)[:, None, None] / 2 * (wanted_turns @ turns.mT).numpy()
        return own.numpy(), wanted.numpy(), diagonal[:, :dim], turning
    own = (parts(poses)[1] if kind.ends == ("poses",) else landmarks)[at]
    measured, information = (np.pad(x, [(0, 0), (0, dim - x.shape[1])]) for x in (table.measurements, diagonal))
    return own.numpy(), measured, information, np.zeros((len(at), dim, dim))


def hold_gauge(objective: Objective, graph: PoseGraph, poses: Tensor, landmarks: Tensor) -> None:
    """Holds the ids in `FIX`. In each connected component without one, holds what its priors leave free of one pose."""
    count, held = len(poses), graph._fixed_vertices()
    first, priors = _connections(graph, len(held))
    loose = first == np.arange(len(held))
    loose[first[held]] = False
    for root in {int(root) for vertices in priors.values() for root in first[vertices] if loose[root]}:
        loose[root] = False
        if root < count:  # A component with a pose begins with one.
            rows = {name: np.flatnonzero(first[at] == root) for name, at in priors.items()}
            pivot = min(
                (priors[name][r[0]] for name, r in rows.items() if len(r) and priors[name][r[0]] < count), default=root
            )
            jacobians = [_motion_jacobian(graph, n, r, poses, landmarks, pivot) for n, r in rows.items() if len(r)]
            if (free := _free_coordinates(np.concatenate(jacobians), graph.dim)) and "poses" in objective.optim_vars:
                objective.fix(objective.optim_vars["poses"][[int(pivot)]], free)
    for name, mask in zip(("poses", "landmarks"), np.split(held | loose, [count])):
        if mask.any() and name in objective.optim_vars:
            objective.fix(objective.optim_vars[name][mask])


@torch.inference_mode(False)
@torch.enable_grad()
def _motion_jacobian(
    graph: PoseGraph, name: str, rows: np.ndarray, poses: Tensor, landmarks: Tensor, pivot: int
) -> np.ndarray:
    """(n, dof): the slopes of what those priors measure, as the whole graph moves along the tangent of pose `pivot`."""
    lie: Any = se2 if graph.dim == 2 else se3
    (group, point), kind, factors = graph._classes(), KINDS[name], graph.factors[name]
    noise = _JITTER * np.random.default_rng(0).normal(size=(len(poses) + len(landmarks), 3 * graph.dim - 3))
    at, jitter = factors.vertices[rows, 0], torch.from_numpy(noise)
    motion = torch.zeros_like(jitter[at], requires_grad=True)
    frame = lie.compose(poses[[pivot]], lie.exp(jitter[[pivot]]))
    moved = lie.compose(lie.compose(frame, lie.exp(motion)), lie.inverse(frame))
    if kind.ends == ("poses",):
        vertex = group._wrap(lie.compose(moved, lie.compose(poses[at], lie.exp(jitter[at]))))
    else:
        vertex = point._wrap(lie.act(moved, landmarks[at] + jitter[len(poses) + at, : graph.dim]))
    measured_class, measured = graph._measured(name, factors)
    data = [measured_class._wrap(measured[rows])]
    if len(factors.offsets):
        data.append(group._wrap(to_group(graph.offsets)[factors.offsets[rows]]))
    assert kind.error is not None
    slopes = [torch.autograd.grad(e.sum(), motion, retain_graph=True)[0] for e in kind.error([vertex], data).T]
    least = _NO_INFORMATION**2 * np.median(graph.information.diagonal(0, 1, 2)) if len(graph.edges) else 0
    directions = _measured_directions(factors.information[rows], least)
    return (directions @ torch.stack(slopes, 1).numpy()).reshape(-1, motion.shape[1])


def _measured_directions(information: np.ndarray, least: float) -> np.ndarray:
    """(K, d, d): rows of length one or zero that span what each matrix measures. How well it does so must not count,
    or a stiff prior on a position would hide a weak one on the heading. Below the `least` that the edges let a solve
    resolve, an entry stands for none."""
    scale = np.sqrt(np.where((diagonal := information.diagonal(0, 1, 2)) > least, diagonal, 0))
    products = scale[:, :, None] * scale[:, None]
    values, vectors = np.linalg.eigh(np.divide(information, products, np.zeros_like(products), where=products > 0))
    projector = (vectors * (values > _NO_INFORMATION**2)[:, None]) @ vectors.swapaxes(1, 2)
    rows = np.where(np.abs(projector) > _NO_INFORMATION, projector, 0) * scale[:, None]
    lengths = np.linalg.norm(rows, axis=2, keepdims=True)
    return rows / np.where(lengths > 0, lengths, 1)


def _free_coordinates(jacobian: np.ndarray, dim: int) -> list[int]:
    """As many coordinates as the Jacobian has null directions, chosen to stop all of them.

    Only a whole translation or a whole rotation can be held, so a part of either is left free.
    """
    # A long lever arm would make the turns about the pivot look as if they were all that is measured.
    shifts, turns = np.abs(jacobian[:, :dim]).max(), np.abs(jacobian[:, dim:]).max()
    if turns > shifts > _NO_INFORMATION**2 * turns:
        jacobian = np.column_stack([jacobian[:, :dim], jacobian[:, dim:] * shifts / turns])
    _, values, directions = np.linalg.svd(np.linalg.qr(np.nan_to_num(jacobian), mode="r"))
    null, free = directions[(values > _NO_INFORMATION * values[0]).sum() :], []
    for _ in range(len(null)):  # QR with column pivoting.
        free.append(int(np.square(null).sum(0).argmax()))
        column = null[:, free[-1]]
        null = null - np.outer(column, column @ null) / (column @ column)
    return [i for part in (range(dim), range(dim, null.shape[1])) if set(part) <= set(free) for i in part]
