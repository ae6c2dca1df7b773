"""Constrained solves: a cart-pole's swing-up against IPOPT, and linear control against Riccati's recursion in torch."""

from __future__ import annotations

import math
from functools import partial

from . import peers
from .harness import Mismatch, Result, Setup, fastest, job, require_close
from .report import Row, Section, Table, Target, seconds

_WORK = {
    "`CartPole`, seed 11": ("CartPole", 11),
    "`CartPole`, seed 12": ("CartPole", 12),
    "`LinearControl`, with its backward pass": ("LinearControl", 0),
}
_LEAST_MATCHED = 20  # Of the 24 swing-ups, which have several local minima.


def _measure(setup: Setup) -> Result:
    python, path = peers.python_with(setup, "casadi"), setup.program("baselines.py")
    return {
        name: fastest(
            1 if setup.quick else 3,
            solver=partial(job, "control.ours", path=path, problem=problem, seed=seed),
            baseline=partial(job, "control.theirs", python=python, path=path, problem=problem, seed=seed),
        )
        for name, (problem, seed) in _WORK.items()
    }


def _agreement(name: str, ours: list[float], theirs: list[float]) -> str:
    if _WORK[name][0] == "LinearControl":
        require_close(f"{name}, gradient", ours, theirs, 1e-8)
        return "the same gradient"
    matched = sum(a <= 1.001 * b for a, b in zip(ours, theirs))
    if matched < _LEAST_MATCHED or not all(map(math.isfinite, ours)):
        raise Mismatch(f"{name}: {matched} reach IPOPT's cost, and {sum(map(math.isinf, ours))} are infeasible")
    return f"{matched} of {len(ours)} at IPOPT's cost"


def _tables(results: Result) -> list[Table]:
    rows = []
    for name, runs in results.items():
        ours, theirs = runs["solver"], runs["baseline"]
        cells = [
            name,
            _agreement(name, ours["result"], theirs["result"]),
            seconds(theirs["best"]),
            seconds(ours["best"]),
        ]
        rows.append(Row(cells, Target(theirs["best"] / ours["best"], 1)))
    return [Table("A batch on one thread", ["Work", "Outcome", "Baseline", "solver", "Times faster"], rows)]


CONTROL = Section(_measure, _tables)
