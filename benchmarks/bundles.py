"""Bundles against Ceres's best solver, by the time to reach the same cost; and their growth with the observations."""

from __future__ import annotations

import sys
import tempfile
from functools import partial
from pathlib import Path

from . import peers
from .harness import THREADS, Mismatch, Result, Setup, in_turns, job, require_same, run
from .report import Row, Section, Table, Target, megabytes, seconds

_SAME_COST = 1e-6  # Above the lowest that we reach.
_MOST_ITERATIONS, _MOST_SECONDS = 1000, 60
_SCHUR = {"bal-iterative": "iterative", "bal-sparse": "sparse", "bal": "dense"}
_RADII = (1e8, 1e4)  # Of the first trust region: nearly Gauss-Newton, which suits good starts, and Ceres's default.
# Each of Ceres's runs ends once it is slower than the best before it, so the likely winner goes first.
_LIKELY_BEST = {"collection": "bal-iterative", "street": "bal-sparse", "Ladybug-49": "bal"}


def _race(setup: Setup, name: str, path: str) -> Result:
    """Each side is timed up to its first iteration that reaches the cost."""
    whole = job("bundles.solve", path=path)
    goal = min(whole["costs"]) * (1 + _SAME_COST)
    iterations = next(i for i, cost in enumerate(whole["costs"]) if cost <= goal)

    def ceres(method: str, radius: float, limit: float = _MOST_SECONDS) -> Result:
        return run([peers.ceres(setup), method, path, _MOST_ITERATIONS, THREADS, radius, goal, limit], peer=True)

    best, least = None, _MOST_SECONDS
    for method in sorted(_SCHUR, key=lambda method: method != _LIKELY_BEST[name]):
        for radius in _RADII:
            if (result := ceres(method, radius, least)) and result["final"] <= goal and result["seconds"] < least:
                best, least = (method, radius), result["seconds"]
    if best is None:
        raise Mismatch(f"{name}: Ceres does not reach a cost of {goal} in {_MOST_SECONDS} s")
    command = [sys.executable, "-m", "solver", "solve", path, "--json", "--quiet", "--iterations", iterations]
    runs = in_turns(1 if setup.quick else 3, solver=partial(run, command), ceres=partial(ceres, *best))
    return {"goal": goal, "best": best, "whole": whole, **runs}


def _measure(setup: Setup) -> Result:
    peers.ceres(setup)
    results, (cameras, points) = {}, (50, 1000) if setup.quick else (1000, 100_000)
    ladybug = setup.data("bal/problem-49-7776-pre.txt")
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "scene"))
        for kind in ("collection", "street"):
            job("bundles.write_scene", path=path, kind=kind, cameras=cameras, points=points)
            results[kind] = _race(setup, kind, path)
            job("bundles.write_scene", path=path, kind=kind, cameras=10 * cameras, points=10 * points)
            iterations = len(results[kind]["whole"]["costs"]) - 1
            results[kind]["tenfold"] = job("bundles.solve", path=path, iterations=iterations)
    return results if setup.quick else results | {"Ladybug-49": _race(setup, "Ladybug-49", ladybug)}


def _race_row(name: str, runs: Result) -> Row:
    ours = min(runs["solver"], key=lambda result: result["solve_seconds"])
    theirs = min(runs["ceres"], key=lambda result: result["seconds"])
    require_same(f"{name}, starting cost", ours["initial_cost"], theirs["initial"], 1e-8)
    if not max(ours["final_cost"], theirs["final"]) <= runs["goal"]:
        raise Mismatch(f"{name}: {ours['final_cost']} and {theirs['final']} are not both below {runs['goal']}")
    a, b, whole = theirs["seconds"], ours["solve_seconds"], runs["whole"]
    times = (a, theirs["iterations"]), (b, ours["iterations"]), (whole["seconds"], len(whole["costs"]) - 1)
    cells = [name, f"{runs['goal']:.8g}", _SCHUR[runs["best"][0]], *(f"{seconds(t)} ({n})" for t, n in times)]
    return Row(cells, Target(a / b, 3))


def _growth_rows(name: str, small: Result, large: Result) -> list[Row]:
    # At the optimum the cost is that of the noise, which is proportional to the scene.
    require_same(f"{name}, a tenth of the larger scene's cost", min(large["costs"]) / 10, min(small["costs"]), 0.1)
    times = [f"{seconds(r['seconds'])} ({len(r['costs']) - 1})" for r in (small, large)]
    sizes = [megabytes(r["memory"]) for r in (small, large)]
    return [
        Row([f"{name}, {what}", *cells], Target(large[key] / small[key], 12, at_most=True))
        for what, key, cells in (("time", "seconds", times), ("memory", "memory", sizes))
    ]


def _tables(results: Result) -> list[Table]:
    headings = ["Scene", "Cost", "Ceres's best", "Ceres", "solver", "solver, to its own stop", "Times faster"]
    grown = [(name, runs["whole"], runs["tenfold"]) for name, runs in results.items() if "tenfold" in runs]
    return [
        Table("Time to the same cost (iterations)", headings, [_race_row(*item) for item in results.items()]),
        Table(
            "Ten times the cameras, points and observations, for as many iterations",
            ["Scene", "Once", "Ten times", "Growth"],
            [row for scene in grown for row in _growth_rows(*scene)],
        ),
    ]


BUNDLES = Section(_measure, _tables)
