"""Generated bundles."""

from __future__ import annotations

import numpy as np
import torch
from scipy.spatial.transform import Rotation

import solver as th

from ..harness import Result
from .meters import peak_mb, timed

_VIEWS = 5


def scene(kind: str, cameras: int, points: int) -> th.io.BALProblem:
    """In a "collection" any cameras share points; along a "street" only neighbours do."""
    rng, point = np.random.default_rng(0), np.arange(points).repeat(_VIEWS)
    if kind == "collection":
        turns, places = Rotation.random(cameras, rng), rng.normal(size=(points, 3))
        shifts, first, reach = rng.normal([0, 0, -10], 0.5, (cameras, 3)), rng.integers(cameras, size=points), cameras
    else:
        turns, reach = Rotation.from_rotvec(rng.normal(0, 0.1, (cameras, 3))), 20
        centres = rng.normal(0, 0.5, (cameras, 3)) + np.outer(np.arange(cameras) - cameras / 2, [0.5, 0, 0])
        shifts, first = -turns.apply(centres), np.sort(rng.integers(-1, cameras - reach, size=points))
        places = centres[first + reach // 3] + rng.normal([0, 0, -12], 2, (points, 3))
    camera = (first[:, None] + rng.integers(1, reach // _VIEWS, (points, _VIEWS)).cumsum(1)).ravel() % cameras
    focal, seen = rng.normal(800, 50, cameras), turns[camera].apply(places[point]) + shifts[camera]
    pixels = -focal[camera, None] * seen[:, :2] / seen[:, 2:] + rng.normal(size=(len(point), 2))
    error = Rotation.from_rotvec(rng.normal(0, 0.01, (cameras, 3)))
    start = [
        (error * turns).as_rotvec(),
        rng.normal(error.apply(shifts), 0.05),
        rng.normal(focal, 5),
        np.zeros((cameras, 2)),
    ]
    return th.io.BALProblem(np.column_stack(start), rng.normal(places, 0.05), np.column_stack([camera, point]), pixels)


def write_scene(path: str, kind: str, cameras: int, points: int) -> Result:
    th.io.write(path, scene(kind, cameras, points))
    return {}


@torch.no_grad()
def solve(path: str, iterations: int = 200) -> Result:
    """As `solver solve` does, with the cost after each iteration and the memory that the problem and its solve take."""
    torch.set_default_dtype(torch.float64)  # Of the history.
    before, data = peak_mb(), th.io.read(path)
    seconds, info = timed(
        lambda: th.LevenbergMarquardt(data.objective(), max_iterations=iterations).optimize(track_err_history=True)
    )
    costs = info.err_history[0, : int(info.iterations) + 1].tolist()
    return {"seconds": seconds, "costs": costs, "memory": peak_mb() - before}
