"""The smoother against GTSAM's iSAM2 and its fixed-lag smoother."""

from __future__ import annotations

import math
from functools import partial

from . import peers
from .harness import Result, Setup, fastest, job
from .report import Row, Section, Table, Target, seconds

_GRAPHS = [(name, lag) for lag in (25, None) for name in ("intel", "manhattanOlson3500")]
_CHECKS = 300  # Poses whose estimate on arrival is compared with the batch optimum. Fewer miss the errors after a loop.


def _distance(run: Result, optima: Result) -> float:
    squares = [math.dist(run["positions"][int(row)], position) ** 2 for row, position in optima.items()]
    return math.sqrt(sum(squares) / len(squares))


def _measure(setup: Setup) -> Result:
    python, graphs = peers.python_with(setup, "gtsam"), {}
    for name, lag in _GRAPHS:
        work = {"program": setup.program("baselines.py"), "path": setup.data(f"posegraph/{name}.g2o"), "lag": lag}
        work["poses"] = 100 if setup.quick else None
        optima = job("online.optima", python=python, checks=_CHECKS, **work)
        runs = fastest(
            1 if setup.quick else 3,
            solver=partial(job, "online.ours", **work),
            gtsam=partial(job, "online.theirs", python=python, **work),
        )
        graphs[f"{name}, " + (f"lag {lag}" if lag else "no lag")] = {
            who: {**run, "positions": None, "distance": _distance(run, optima)} for who, run in runs.items()
        }
    work = {"folder": setup.data("vio"), "images": 41 if setup.quick else None}
    flight = {"solver": job("online.flight", peer=False, **work)}
    return {"graphs": graphs, "flight": {**flight, "gtsam": job("online.flight", python=python, peer=True, **work)}}


def _tables(results: Result) -> list[Table]:
    rows = []
    for name, runs in results["graphs"].items():
        ours, theirs = runs["solver"], runs["gtsam"]
        times = map(seconds, (theirs["best"], ours["best"], ours["median"], ours["worst"]))
        cells = [name, f"{theirs['distance']:.1e}", f"{ours['distance']:.1e}", *times]
        rows.append(Row(cells, Target(theirs["best"] / ours["best"], 1 / 1.5)))
    heads = ["Graph", "GTSAM's distance, m", "Ours", "GTSAM", "solver", "Median update", "Worst", "Times faster"]
    ours, theirs = results["flight"]["solver"], results["flight"]["gtsam"]
    cells = [seconds(ours["flown"]), *map(seconds, (theirs["best"], ours["best"]))]
    cells += [f"{theirs['error']:.3f}", f"{ours['error']:.3f}"]
    return [
        Table("Pose by pose, on one thread", heads, rows),
        Table(
            "Visual-inertial odometry, on one thread",
            ["Flight", "GTSAM", "solver", "GTSAM's error, m", "Ours", "Times more accurate"],
            [Row(cells, Target(theirs["error"] / ours["error"], 1 / 1.2))],
        ),
    ]


ONLINE = Section(_measure, _tables)
