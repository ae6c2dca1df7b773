"""The sections that need no peer: marginals, threads, growth, the largest problems, and reading files."""

from __future__ import annotations

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from .harness import Result, Setup, fastest, job, require_same
from .report import Row, Section, Table, Target, megabytes, number, seconds

_LADYBUG = "bal/problem-49-7776-pre.txt"


def _measure_marginals(setup: Setup) -> Result:
    return {"sphere2500": job("algebra.marginals", path=setup.data("posegraph/sphere2500.g2o"))}


def _marginal_tables(results: Result) -> list[Table]:
    rows = []
    for name, r in results.items():
        for found, expected in zip(*r["checks"], strict=True):
            require_same(f"{name}, a covariance from the marginals and from a solve", found, expected, 1e-6)
        cells = [f"{name}, {r['count']:,} poses", seconds(r["factorisation"]), seconds(r["best"])]
        rows.append(Row(cells, Target(r["best"] / r["factorisation"], 5, at_most=True)))
    return [Table("All marginal covariances", ["Graph", "Factorisation", "Marginals", "In factorisations"], rows)]


def _measure_threads(setup: Setup) -> Result:
    batch = 2 if setup.quick else 32
    return {
        "threads": job("threads.gains", workloads=setup.program("workloads.py"), batch=batch),
        "workers": job("threads.workers", batch=batch),
    }


def _thread_tables(results: Result) -> list[Table]:
    gains, crowded = [], []
    for name, r in results["threads"].items():
        for threads, value in r["values"].items():
            require_same(f"{name}, on {threads} threads and on one", value, r["values"]["1"], 1e-8)
        one, two, eight = (r["seconds"][threads] for threads in "128")
        dense = r["dense"]["1"] / r["dense"]["2"]
        cells = [name, seconds(one), seconds(two), f"{number(one / two)}×", f"{number(dense)}×"]
        gains.append(Row(cells, Target(100 * one / two / dense, 85, unit="%")))
        cells = [f"{name}: 8 threads against 2", seconds(two), seconds(eight)]
        crowded.append(Row(cells, Target(eight / two, 2, at_most=True)))
    parent, worker = results["workers"]["parent"], results["workers"]["worker"]
    require_same("the cost in a worker and in its parent", worker["value"], parent["value"], 1e-8)
    cells = ["2 forked `DataLoader` workers against 1 thread", seconds(parent["best"]), seconds(worker["best"])]
    crowded.append(Row(cells, Target(worker["best"] / parent["best"], 2, at_most=True)))
    return [
        Table("A second thread", ["Work", "1 thread", "2 threads", "Gain", "Dense product's gain", "Share"], gains),
        Table("Crowded cores", ["Work", "Usual", "Crowded", "Slowdown"], crowded),
    ]


def _measure_growth(setup: Setup) -> Result:
    shrink, workloads = 10 if setup.quick else 1, setup.program("workloads.py")

    def both(name: str, size: str, small: int, **others: Any) -> list[Result]:
        runs = {str(n): partial(job, name, **{size: n // shrink}, **others) for n in (small, 10 * small)}
        return list(fastest(1 if setup.quick else 3, **runs).values())

    return {
        "poses": both("growth.trajectory", "poses", 10_000),
        "observations": both("growth.bundle", "observations", 30_000),
        "batch elements": both("growth.training", "batch", 20, workloads=workloads, poses=256),
    }


def _tenfold(name: str, small: Result, large: Result) -> list[Row]:
    return [
        Row(
            [f"{name}: {what}", show(small[key]), show(large[key])],
            Target(large[key] / small[key], 12, at_most=True),
        )
        for what, key, show in (("time", "best", seconds), ("memory", "mb", megabytes))
    ]


def _growth_tables(results: Result) -> list[Table]:
    rows = []
    for noun, (small, large) in results.items():
        rows += _tenfold(f"{small['size']:,} to {large['size']:,} {noun}", small, large)
    return [Table("Ten times the size", ["Problem", "Smaller", "Larger", "Growth"], rows)]


def _measure_large(setup: Setup) -> Result:
    poses, length, batch = (20_000, 128, 8) if setup.quick else (1_000_000, 2048, 256)
    workloads = setup.program("workloads.py")
    return {
        "graph": job("growth.converged_trajectory", poses=poses),
        "training": job("growth.training", workloads=workloads, poses=length, batch=batch, budget=0),
    }


def _large_tables(results: Result) -> list[Table]:
    graph, training = results["graph"], results["training"]
    require_same("the generated graph's final cost and the mean of ½χ²", graph["cost"], graph["expected"], 0.03)
    solved = f"{graph['size']:,} poses, {graph['iterations']} iterations"
    trained = f"a training step on {training['poses']:,} poses at batch {training['size']}"
    rows = [
        Row([f"{solved}: time"], Target(graph["seconds"], 60, True, " s")),
        Row([f"{solved}: peak memory"], Target(graph["peak_mb"] / 1024, 8, True, " GB")),
        Row([f"{trained}: time"], Target(training["best"], unit=" s")),
        Row([f"{trained}: peak memory"], Target(training["peak_mb"] / 1024, training["machine_gb"], True, " GB")),
    ]
    return [Table("The largest problems", ["Problem", "Measured"], rows)]


def _measure_reading(setup: Setup) -> Result:
    files = ["posegraph/torus3D.g2o", "posegraph/manhattanOlson3500.g2o", "colmap/crane_mast_8imgs", _LADYBUG]
    results = {
        Path(file).name: job("reading.read", path=setup.data(file)) for file in files[-1 if setup.quick else 0 :]
    }
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "tenfold.txt"))
        job("reading.write_tenfold", source=setup.data(_LADYBUG), path=path)
        return results | {"ten copies of that problem": job("reading.read", path=path)}


def _reading_tables(results: Result) -> list[Table]:
    rows = [
        Row([name, megabytes(r["file_mb"]), seconds(r["best"])], Target(r["file_mb"] / r["best"], 30, unit=" MB/s"))
        for name, r in results.items()
    ]
    growth = _tenfold("Ladybug-49 to ten copies", *list(results.values())[-2:])
    return [
        Table("Reading", ["File", "Size", "Time", "Rate"], rows),
        Table("Reading ten times as much", ["File", "Smaller", "Larger", "Growth"], growth),
    ]


MARGINALS = Section(_measure_marginals, _marginal_tables)
THREADS = Section(_measure_threads, _thread_tables)
GROWTH = Section(_measure_growth, _growth_tables)
LARGE = Section(_measure_large, _large_tables)
READING = Section(_measure_reading, _reading_tables)
