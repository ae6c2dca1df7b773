"""Large generated bundles against Ceres's best solver: the time to reach the cost at which we stop."""

from __future__ import annotations

import math
import sys
import tempfile
from pathlib import Path

from . import peers
from .harness import THREADS, Mismatch, Result, Setup, job, require_same, run
from .report import Row, Section, Table, Target, seconds

_SAME_COST = 1e-6
_MOST_ITERATIONS = 64
_CERES_SOLVERS = ("bal-iterative", "bal")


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
            path, (cameras, points) = Path(folder, kind), (200, 4000) if setup.quick else (1000, 100_000)
            job("bundles.write_scene", path=str(path), kind=kind, cameras=cameras, points=points)
            ours, best = run([sys.executable, "-m", "solver", "solve", path, "--json", "--quiet"]), None
            for method in _CERES_SOLVERS:
                found = _ceres_to(driver, method, path, ours["final_cost"], best["seconds"] if best else math.inf)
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
