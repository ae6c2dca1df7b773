"""The same programs on both libraries: the standard workloads, and wide residuals."""

from __future__ import annotations

import sys
from functools import partial
from typing import NamedTuple

from . import peers
from .harness import ROOT, Result, Setup, fastest, job, require_close, require_same, run
from .report import Row, Section, Table, Target, megabytes, seconds


class Workload(NamedTuple):
    """`memory` is the largest share of Theseus's allowed; `tolerance` is relative, on the printed `value`."""

    function: str
    file: str | None
    speed: float
    cold_start: float | None = 1
    memory: float | None = None
    tolerance: float = 1e-6
    flags: tuple[str, ...] = ()
    rounds: int = 1  # Of processes. A short one can fall wholly within a slow spell of the machine.


WORKLOADS = {
    "`pose_graph` sphere2500": Workload("pose_graph", "posegraph/sphere2500.g2o", 20, 4),
    "`pose_graph` parking-garage": Workload("pose_graph", "posegraph/parking-garage.g2o", 40, 4),
    "`bundle` Ladybug-49": Workload("bundle", "bal/problem-49-7776-pre.txt", 50, 4),
    "`train_pose_graph`": Workload("train_pose_graph", None, 12, memory=1 / 3),
    "`curve_fit`": Workload("curve_fit", None, 15, rounds=3),
    "`smoother`": Workload("smoother", None, 30, memory=1 / 4),
    "`tiny_fit`": Workload("tiny_fit", None, 15, rounds=3),
    "inverse kinematics": Workload("inverse_kinematics", "urdf/panda.urdf", 10, None),
    "the same, own Jacobians": Workload(
        "inverse_kinematics", "urdf/panda.urdf", 10, None, flags=("--analytic",), rounds=3
    ),
}


def _measure_workloads(setup: Setup) -> Result:
    python, results = peers.python_with(setup, "theseus"), {}
    for name in ["`tiny_fit`"] if setup.quick else WORKLOADS:
        workload = WORKLOADS[name]
        arguments = [setup.data(workload.file), *workload.flags] if workload.file else []
        if workload.function == "inverse_kinematics":
            script = str(ROOT / "benchmarks/inverse_kinematics.py")
        else:
            script, arguments = setup.program("workloads.py"), [workload.function, *arguments]
        results[name] = fastest(
            1 if setup.quick else workload.rounds,
            solver=partial(run, [sys.executable, script, "solver", *arguments]),
            theseus=partial(run, [python, script, "theseus", *arguments], peer=True),
        )
    return results


def _workload_tables(results: Result) -> list[Table]:
    speed, cold, memory = [], [], []
    for name, pair in results.items():
        workload, ours, theirs = WORKLOADS[name], pair["solver"], pair["theseus"]
        require_same(f"{name}, value on solver and on Theseus", ours["value"], theirs["value"], workload.tolerance)
        gradients = ours.get("gradient", []), theirs.get("gradient", [])
        require_close(f"{name}, gradient on solver and on Theseus", *gradients, 1e-5)
        a, b = theirs["best"], ours["best"]
        speed.append(Row([name, f"{ours['value']:.7g}", seconds(a), seconds(b)], Target(a / b, workload.speed)))
        a, b = (result["build"] + result["first"] for result in (theirs, ours))
        cold.append(Row([name, seconds(a), seconds(b)], Target(a / b, workload.cold_start)))
        a, b = theirs["peak_mb"], ours["peak_mb"]
        memory.append(Row([name, megabytes(a), megabytes(b)], Target(b / a, workload.memory, at_most=True)))
    return [
        Table("Fastest call", ["Workload", "Value", "Theseus", "solver", "Times faster than Theseus"], speed),
        Table("Cold start: building, and the first call", ["Workload", "Theseus", "solver", "Times faster"], cold),
        Table("Peak memory of the process", ["Workload", "Theseus", "solver", "Share"], memory),
    ]


def _measure_wide(setup: Setup) -> Result:
    python = peers.python_with(setup, "theseus")
    small, large, points = (16, 64, 100) if setup.quick else (64, 256, 1000)
    compared: dict[str, Result] = {
        f"6 unknowns, {small}×{small} image": {"problem": "image", "size": small},
        f"network, {points:,} points": {"problem": "network", "size": points},
    }
    return {
        "compared": {
            name: {
                "solver": job("wide.solve", library="solver", **case),
                "theseus": job("wide.solve", python=python, library="theseus", **case),
            }
            for name, case in compared.items()
        },
        "alone": {
            f"6 unknowns, {large}×{large} image, batch {batch}": job(
                "wide.solve", library="solver", problem="image", size=large, batch=batch
            )
            for batch in (1, 17)
        },
    }


def _wide_tables(results: Result) -> list[Table]:
    speed = []
    for name, pair in results["compared"].items():
        ours, theirs = pair["solver"], pair["theseus"]
        require_same(f"{name}, cost on solver and on Theseus", ours["cost"], theirs["cost"], 1e-6)
        cells = [name, megabytes(theirs["mb"]), megabytes(ours["mb"]), seconds(theirs["best"]), seconds(ours["best"])]
        speed.append(Row(cells, Target(theirs["best"] / ours["best"], 3)))
    one, many = results["alone"].values()
    memory = [
        Row(
            [name, seconds(r["best"]), megabytes(r["jacobian_mb"]), megabytes(r["mb"])],
            Target(r["mb"] / r["jacobian_mb"]),
        )
        for name, r in results["alone"].items()
    ]
    jacobian, used = (many[key] - one[key] for key in ("jacobian_mb", "mb"))
    added = ["the difference", "", megabytes(jacobian), megabytes(used)]
    memory.append(Row(added, Target(used / jacobian, 4, at_most=True)))
    headings = ["Residual", "Theseus, memory", "solver, memory", "Theseus", "solver", "Times faster"]
    return [
        Table("Wide residuals", headings, speed),
        Table("Beyond Theseus's memory", ["Residual", "Time", "Jacobian", "Memory", "In Jacobians"], memory),
    ]


STANDARD = Section(_measure_workloads, _workload_tables)
WIDE = Section(_measure_wide, _wide_tables)
