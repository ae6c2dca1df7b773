"""Large generated bundles against Ceres's best solver: the time to reach the cost at which we stop."""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from . import peers
from .harness import THREADS, Mismatch, Result, Setup, require_same, run
from .report import Row, Section, Table, Target, seconds

_VIEWS = 5
_SAME_COST = 1e-6
_MOST_ITERATIONS = 64
_CERES_SOLVERS = ("bal-iterative", "bal")


def write_scene(path: Path, kind: str, cameras: int, points: int) -> None:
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


def _ceres_to(driver: Path, method: str, path: Path, cost: float, limit: float) -> Result | None:
    """The first of ever longer runs that reaches the cost, unless they exceed `limit` seconds before."""
    iterations = 2
    while iterations <= _MOST_ITERATIONS:
        result = run([driver, method, path, iterations, THREADS], peer=True)
        if result["final"] <= cost * (1 + _SAME_COST):
            return result | {"method": method}
        if result["seconds"] > limit:
            break
        iterations += max(1, iterations // 4)
    return None


def _measure(setup: Setup) -> Result:
    driver, results = peers.ceres(setup), {}
    with tempfile.TemporaryDirectory() as folder:
        for kind in ("collection", "street"):
            write_scene(path := Path(folder, kind), kind, *((200, 4000) if setup.quick else (1000, 100_000)))
            ours, best = run([sys.executable, "-m", "solver", "solve", path, "--json", "--quiet"]), None
            for method in _CERES_SOLVERS:
                found = _ceres_to(driver, method, path, ours["final_cost"], best["seconds"] if best else np.inf)
                best = min(filter(None, (best, found)), key=lambda result: result["seconds"], default=None)
            results[kind] = {"solver": ours, "ceres": best}
    return results


def _tables(results: Result) -> list[Table]:
    rows = []
    for kind, runs in results.items():
        if (theirs := runs["ceres"]) is None:
            raise Mismatch(f"{kind}: Ceres does not reach our cost in {_MOST_ITERATIONS} iterations")
        require_same(f"{kind}, starting cost", (ours := runs["solver"])["initial_cost"], theirs["initial"], 1e-8)
        a, b = theirs["seconds"], ours["solve_seconds"]
        rows.append(
            Row([kind, f"{ours['final_cost']:.8g}", theirs["method"], seconds(a), seconds(b)], Target(a / b, 3))
        )
    return [
        Table("Time to the same cost", ["Scene", "Cost", "Ceres's solver", "Ceres", "solver", "Times faster"], rows)
    ]


BUNDLES = Section(_measure, _tables)
