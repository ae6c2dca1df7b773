"""Graphs whose loops are closed by landmarks alone, and whose odometry drifts by whole turns."""

import dataclasses

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import solver as th


def laps(dim, seed, count=240, drift=0.1, robots=1, radius=20, rounds=3, landmarks=30):
    """Laps of a circle, with the truth as its values. Several robots share only landmarks."""
    rng, angle = np.random.default_rng(seed), np.linspace(0, 2 * np.pi * rounds, count)
    turns, places = (
        Rotation.from_rotvec(np.outer(angle, [0, 0, 1])),
        radius * np.c_[np.sin(angle), -np.cos(angle), 0 * angle],
    )
    marks = (places[rng.integers(count, size=landmarks)] + rng.uniform(-4, 4, (landmarks, 3))) * [1, 1, dim - 2]

    def pose(turn, place):
        return np.c_[place, turn.as_quat()] if dim == 3 else np.c_[place[:, :2], turn.as_rotvec()[:, 2]]

    i = np.flatnonzero(np.arange(1, count) % (count // robots))
    slip = Rotation.from_rotvec(rng.normal(0, drift, (len(i), 3)) * [dim - 2, dim - 2, 1])
    steps = pose(turns[i].inv() * turns[i + 1] * slip, rng.normal(turns[i].inv().apply(places[i + 1] - places[i]), 0.1))
    at, mark = np.nonzero(np.linalg.norm(places[:, None] - marks, axis=2) < 8)
    seen = rng.normal(turns[at].inv().apply(marks[mark] - places[at]), 0.3)[:, :dim]
    information = np.diag([100.0] * dim + [drift**-2] * (2 * dim - 3))
    odometry = np.c_[i, i + 1], steps, np.tile(information, (len(i), 1, 1))
    sightings = np.c_[at, mark], seen, np.tile(np.eye(dim) / 0.3**2, (len(at), 1, 1))
    return th.io.PoseGraph(
        np.arange(count), pose(turns, places), *odometry, count + np.arange(landmarks), marks[:, :dim], *sightings
    )


@torch.no_grad()
def optimum(graph, init):
    return th.LevenbergMarquardt(graph.objective(init=init), max_iterations=100).optimize().last_err.item()


def without_values(graph):
    return dataclasses.replace(graph, poses=graph.poses * np.nan, landmarks=graph.landmarks * np.nan)


@pytest.mark.parametrize("robots", [1, 3])
@pytest.mark.parametrize("dim", [2, 3])
def test_the_default_start_ends_where_the_truth_does(dim, robots):
    graph = laps(dim, 0, drift=0.2, robots=robots)
    assert optimum(without_values(graph), "auto") == pytest.approx(optimum(graph, "file"), rel=1e-6)


@pytest.mark.parametrize("init", ["aligned", "tree", "chordal", "auto"])
@pytest.mark.parametrize("dim", [2, 3])
def test_a_start_is_moved_onto_the_landmarks_that_are_held(dim, init):
    """Surveyed beacons are in the world's frame, and the vertex lines of all else in the robot's."""
    truth, turn = laps(dim, 0, drift=1e-3), Rotation.from_rotvec([0, 0, 3])
    poses, landmarks, matrix = truth.poses.copy(), truth.landmarks.copy(), turn.as_matrix()[:dim, :dim]
    poses[:, :dim], landmarks[8:] = poses[:, :dim] @ matrix.T + 500, landmarks[8:] @ matrix.T + 500
    poses[:, dim:] = (turn * Rotation.from_quat(poses[:, 3:])).as_quat() if dim == 3 else poses[:, 2:] + 3
    graph = dataclasses.replace(truth, poses=poses, landmarks=landmarks, fixed=truth.landmark_ids[:8])
    start = graph.with_solution(graph.objective(init=init))
    np.testing.assert_array_equal(start.landmarks[:8], truth.landmarks[:8])
    np.testing.assert_allclose(start.poses[:, :dim], truth.poses[:, :dim], 0, 3 * 0.1 * 240**0.5)  # 3σ of odometry.


@pytest.mark.parametrize("dim", [2, 3])
def test_the_chordal_start_needs_no_edges(dim):
    """Exact sightings tie the poses together, as a scanner's targets do."""
    truth, (at, mark) = laps(dim, 0, count=5), np.indices((5, 30)).reshape(2, -1)
    turns = Rotation.from_quat(truth.poses[:, 3:]) if dim == 3 else Rotation.from_rotvec(truth.poses * [0, 0, 1])
    seen = np.einsum("lji,lj->li", turns.as_matrix()[at, :dim, :dim], truth.landmarks[mark] - truth.poses[at, :dim])
    odometry = truth.edges[:0], truth.measurements[:0], truth.information[:0]
    sightings = np.c_[at, mark], seen, np.tile(np.eye(dim), (len(at), 1, 1))
    graph = th.io.PoseGraph(truth.ids, truth.poses, *odometry, truth.landmark_ids, truth.landmarks, *sightings)
    assert without_values(graph).objective(init="chordal").error_metric() < 1e-12


def test_a_long_loop_is_not_folded():
    graph = laps(2, 0, count=2500, drift=0.02, radius=350, rounds=1.15, landmarks=250)
    assert optimum(without_values(graph), "auto") == pytest.approx(optimum(graph, "file"), rel=1e-6)
