"""Against the C++ libraries: Ceres for each iteration, GTSAM to the optimum, and CHOLMOD for one factorisation."""

from __future__ import annotations

import sys
import tempfile
from functools import partial
from pathlib import Path

from . import peers
from .harness import THREADS, Mismatch, Result, Setup, in_turns, job, require_same, run
from .report import Row, Section, Table, Target, number, seconds

_CERES = {
    "sphere2500": ("g2o", "posegraph/sphere2500.g2o", 2.5),
    "torus3D": ("g2o", "posegraph/torus3D.g2o", 2.5),
    "parking-garage": ("g2o", "posegraph/parking-garage.g2o", 1.5),
    "Ladybug-49": ("bal", "bal/problem-49-7776-pre.txt", 1.5),
}
_GTSAM = [
    "tinyGrid3D.g2o",
    "w100.graph",
    "CSAIL.g2o",
    "smallGrid3D.g2o",
    "intel.g2o",
    "manhattanOlson3500.g2o",
    "parking-garage.g2o",
    "sphere2500.g2o",
    "torus3D.g2o",
]
_CHORDAL = "torus3D.g2o"  # From the file's own start, both libraries end in local minima.
_STOP = 1e-5  # GTSAM's default tolerances, given to both.
_CHOLMOD = ["parking-garage", "sphere2500", "torus3D"]


def _arguments(path: object, *options: object) -> list[str]:
    """The start is the file's, as the peer's is, unless the options name another."""
    return [str(word) for word in ("solve", path, "--json", "--quiet", "--init", "file", *options)]


def _solve(path: object, *options: object) -> Result:
    return run([sys.executable, "-m", "solver", *_arguments(path, *options)])


def _measure_ceres(setup: Setup) -> Result:
    driver, results = peers.ceres(setup), {}
    with tempfile.TemporaryDirectory() as folder:
        solution = Path(folder, "solution.g2o")
        for name in ["parking-garage", "Ladybug-49"] if setup.quick else _CERES:
            kind, path = _CERES[name][0], setup.data(_CERES[name][1])
            output = ["-o", solution] if kind == "g2o" else []
            runs = in_turns(
                1 if setup.quick else 3,
                solver=partial(_solve, path, "--iterations", 10, "--tolerance", 0, *output),
                ceres=partial(run, [driver, kind, path, 10, THREADS], peer=True),
            )
            last = runs["solver"][-1]
            costs = {"initial": last["initial_cost"], "final": last["final_cost"]}
            if kind == "g2o":
                costs = job("ceres_cost.costs", initial=path, final=str(solution))
            results[name] = {**runs, "ours_by_ceres_residual": costs}
    return results


def _ceres_tables(results: Result) -> list[Table]:
    rows = []
    for name, runs in results.items():
        ours, theirs = runs["ours_by_ceres_residual"], runs["ceres"][-1]
        require_same(f"{name}, starting cost on solver and on Ceres", ours["initial"], theirs["initial"], 1e-8)
        # Ten iterations do not converge on every file, so ending lower is allowed, and ending higher is not.
        if not ours["final"] <= theirs["final"] * (1 + 1e-4):
            raise Mismatch(f"{name}: solver ends at a cost of {ours['final']}, above Ceres's {theirs['final']}")
        a = min(r["seconds"] / r["iterations"] for r in runs["ceres"])
        b = min(r["solve_seconds"] / r["iterations"] for r in runs["solver"])
        cells = [name, f"{theirs['final']:.6g}", f"{ours['final']:.6g}", seconds(a), seconds(b)]
        rows.append(Row(cells, Target(a / b, _CERES[name][2])))
    headings = ["File", "Ceres, cost", "solver, cost", "Ceres", "solver", "Times faster"]
    return [Table("Time per iteration, analysis included", headings, rows)]


def _measure_gtsam(setup: Setup) -> Result:
    python, results = peers.python_with(setup, "gtsam"), {}
    with tempfile.TemporaryDirectory() as folder:
        for file in _GTSAM[:3] if setup.quick else _GTSAM:
            name, path = Path(file).stem, setup.data(f"posegraph/{file}")
            if file == _CHORDAL:
                _solve(path, "--init", "chordal", "--iterations", 0, "-o", Path(folder, file))
                name, path = f"{name}, chordal start", str(Path(folder, file))
            results[name] = in_turns(
                1 if setup.quick else 3,
                solver=partial(_solve, path, "--tolerance", _STOP),
                again=partial(job, "command.again", arguments=_arguments(path, "--tolerance", _STOP)),
                gtsam=partial(job, "rivals.gtsam_solve", python=python, path=path, tolerance=_STOP),
            )
    return results


def _gtsam_tables(results: Result) -> list[Table]:
    first, second = [], []
    for name, runs in results.items():
        ours, theirs = (min(runs[side], key=lambda r: r["solve_seconds"]) for side in ("solver", "gtsam"))
        require_same(f"{name}, optimum on solver and on GTSAM", ours["final_cost"], theirs["final_cost"], 1e-4)
        for rows, run_of_ours in (first, ours), (second, min(runs["again"], key=lambda r: r["solve_seconds"])):
            times = [f"{seconds(r['solve_seconds'])} ({r['iterations']})" for r in (theirs, run_of_ours)]
            ratio = theirs["solve_seconds"] / run_of_ours["solve_seconds"]
            rows.append(Row([name, f"{ours['final_cost']:.6g}", *times], Target(ratio, 1)))
    headings = ["File", "Cost", "GTSAM", "solver", "Times faster"]
    return [
        Table("Time to the optimum (iterations): a process's first solve", headings, first),
        Table("Its second solve, building included", headings, second),
    ]


def _measure_cholmod(setup: Setup) -> Result:
    python, results = peers.python_with(setup, "sksparse"), {}
    with tempfile.TemporaryDirectory() as folder:
        matrix = str(Path(folder, "matrix.npz"))
        for name in _CHOLMOD[:1] if setup.quick else _CHOLMOD:
            results[name] = {
                "solver": job("algebra.factorisation", path=setup.data(f"posegraph/{name}.g2o"), export=matrix),
                "cholmod": job("rivals.cholmod_factorisation", python=python, path=matrix),
            }
    return results


def _cholmod_tables(results: Result) -> list[Table]:
    rows = []
    for name, pair in results.items():
        ours, theirs = pair["solver"], pair["cholmod"]
        require_same(f"{name}, 1ᵀA⁻¹1 by solver and by CHOLMOD", ours["check"], theirs["check"], 1e-6)
        rates = map(number, (ours["gflop"], ours["gflop"] / ours["best"], ours["dense_gflops"]))
        times = [f"{seconds(theirs['best'])} ({theirs['mode']})", seconds(ours["best"])]
        rows.append(Row([name, *rates, *times], Target(theirs["best"] / ours["best"], 2)))
    headings = ["Matrix", "Gflop", "solver, Gflop/s", "Dense product, Gflop/s", "CHOLMOD", "solver", "Times faster"]
    return [Table("One numeric factorisation", headings, rows)]


CERES = Section(_measure_ceres, _ceres_tables)
GTSAM = Section(_measure_gtsam, _gtsam_tables)
CHOLMOD = Section(_measure_cholmod, _cholmod_tables)
