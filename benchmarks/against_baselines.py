"""Against the specialised code that users solve small problems with: a library for that problem, or plain torch."""

from __future__ import annotations

from functools import partial

from . import peers
from .harness import Result, Setup, fastest, job, require_same
from .report import Row, Section, Table, Target, seconds

# The problem, whether its residual is declared pure, and the least speed as a multiple of the baseline's.
_WORK = {
    "`OnePose`": ("OnePose", False, 0.2),
    "`OnePose`, pure": ("OnePose", True, None),
    "`Spots`": ("Spots", False, 4),
}


def _measure(setup: Setup) -> Result:
    python, path = peers.python_with(setup, "poselib"), setup.program("baselines.py")
    return {
        name: fastest(
            1 if setup.quick else 3,
            solver=partial(job, "baselines.ours", path=path, problem=problem, pure=pure),
            baseline=partial(job, "baselines.theirs", python=python, path=path, problem=problem),
        )
        for name, (problem, pure, _) in _WORK.items()
    }


def _tables(results: Result) -> list[Table]:
    rows = []
    for name, runs in results.items():
        ours, theirs = runs["solver"], runs["baseline"]
        require_same(f"{name}, final cost on solver and on the baseline", ours["cost"], theirs["cost"], 1e-4)
        cells = [name, f"{ours['cost']:.6g}", seconds(theirs["best"]), seconds(ours["best"])]
        rows.append(Row(cells, Target(theirs["best"] / ours["best"], _WORK[name][2])))
    return [Table("A warm solve on one thread", ["Work", "Cost", "Baseline", "solver", "Times faster"], rows)]


BASELINES = Section(_measure, _tables)
