"""Graphs whose loops are closed by landmarks alone, and whose odometry drifts by whole turns."""

import dataclasses

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import solver as th


def laps(dim, seed, count=240, drift=0.1, robots=1):
    """Three laps of a circle, with the truth as its values. Several robots share only landmarks."""
    rng, angle = np.random.default_rng(seed), np.linspace(0, 6 * np.pi, count)
    turns, places = (
        Rotation.from_rotvec(np.outer(angle, [0, 0, 1])),
        20 * np.c_[np.sin(angle), -np.cos(angle), 0 * angle],
    )
    marks = (places[rng.integers(count, size=30)] + rng.uniform(-4, 4, (30, 3))) * [1, 1, dim - 2]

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
        np.arange(count), pose(turns, places), *odometry, count + np.arange(30), marks[:, :dim], *sightings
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
