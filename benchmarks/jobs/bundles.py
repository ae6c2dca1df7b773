"""Generated bundles."""

from __future__ import annotations

import numpy as np
from scipy.spatial.transform import Rotation

from ..harness import Result

_VIEWS = 5


def write_scene(path: str, kind: str, cameras: int, points: int) -> Result:
    """A BAL file. In a "collection" any cameras share points; along a "street" only neighbours do."""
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
    with open(path, "w") as file:
        print(cameras, points, len(point), file=file)
        np.savetxt(file, np.column_stack([camera, point, pixels]), "%d %d %.4f %.4f")
        np.savetxt(file, np.r_[np.column_stack(start).ravel(), rng.normal(places, 0.05).ravel()], "%.10g")
    return {"observations": len(point)}
