"""Runs each measurement in a fresh process, and checks that the results can be compared.

Nothing outside `jobs` imports torch: on Linux a child's peak memory starts from its parent's.
"""

from __future__ import annotations

import json
import math
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .data import ROOT, folder

THREADS = 2
TIME_LIMIT = 300  # Seconds for one process.

Result = dict[str, Any]


class Skipped(Exception):
    """A peer or a file is missing."""


class Failed(Exception):
    """A process crashed or ran out of time."""


class Mismatch(Exception):
    """Two runs did not solve the same problem, so their times say nothing."""


@dataclass(frozen=True)
class Setup:
    """Where things are. `quick` shrinks every section, to see that it runs."""

    peers_venv: Path = ROOT / "build/peers"
    ceres_driver: Path = ROOT / "build/ceres/driver"
    datasets: Path = field(default_factory=folder)
    quick: bool = False

    def program(self, name: str) -> str:
        return str(ROOT / "benchmarks/programs" / name)

    def data(self, name: str) -> str:
        if not (path := self.datasets / name).exists():
            raise Skipped(f"{path} is missing; run `make data`, or set SOLVER_DATA to a folder that holds it")
        return str(path)


def run(command: Sequence[object], *, peer: bool = False) -> Result:
    """The JSON object on the last line that a command prints."""
    words = [str(word) for word in command]
    settings = {"OMP_NUM_THREADS": str(THREADS), "MKL_NUM_THREADS": str(THREADS), "PYTHONPATH": str(ROOT)}
    settings["OPENBLAS_NUM_THREADS"] = "1" if peer else str(THREADS)  # More BLAS threads slow CHOLMOD.
    settings["OMP_THREAD_LIMIT"] = str(THREADS)  # CHOLMOD asks for four threads, however few the cores.
    try:
        done = subprocess.run(
            words, cwd=ROOT, env=os.environ | settings, capture_output=True, text=True, timeout=TIME_LIMIT
        )
    except subprocess.TimeoutExpired:
        raise Failed(f"`{' '.join(words)}` took more than {TIME_LIMIT} s") from None
    if done.returncode:
        raise Failed(f"`{' '.join(words)}` ended with status {done.returncode}:\n{done.stderr[-2000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def job(name: str, /, *, python: str | None = None, **arguments: Any) -> Result:
    """Calls `module.function` of `benchmarks.jobs`, in our Python unless a peer's is given."""
    command = [python or sys.executable, "-m", "benchmarks.jobs", name, json.dumps(arguments)]
    return run(command, peer=python is not None)


def in_turns(rounds: int, **runs: Callable[[], Result]) -> dict[str, list[Result]]:
    """Alternates between the runs, so that a slow spell of the machine hits them all."""
    results: dict[str, list[Result]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, once in runs.items():
            results[name].append(once())
    return results


def fastest(rounds: int, **runs: Callable[[], Result]) -> dict[str, Result]:
    """Of each run's results `in_turns`, the one with the lowest `best` time."""
    return {name: min(found, key=lambda r: r["best"]) for name, found in in_turns(rounds, **runs).items()}


def require_same(what: str, ours: float, theirs: float, tolerance: float) -> None:
    if not (math.isfinite(ours) and math.isclose(ours, theirs, rel_tol=tolerance)):
        raise Mismatch(f"{what}: {ours!r} and {theirs!r} differ by more than {tolerance:g} of their size")


def require_close(what: str, ours: Sequence[float], theirs: Sequence[float], tolerance: float) -> None:
    """As vectors."""
    if len(ours) != len(theirs) or not math.dist(ours, theirs) <= tolerance * math.hypot(*theirs):
        raise Mismatch(f"{what}: {ours[:4]}... and {theirs[:4]}... differ by more than {tolerance:g} of their norm")
