"""Batched work on one, two and too many threads, and in forked workers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

import solver as th

from ..harness import Result
from .algebra import dense_product
from .meters import best, timed
from .problems import EXACT, Trajectory, standard

_ROUNDS = 5


def _solving(poses: int, batch: int) -> Callable[[], float]:
    graph = Trajectory.generate(poses, batch)
    layer = th.TheseusLayer(th.LevenbergMarquardt(graph.objective(), max_iterations=10, **EXACT))

    def solve() -> float:
        with torch.no_grad():
            return layer.forward({"poses": graph.start})[1].last_err.sum().item()

    return solve


def gains(workloads: str, batch: int) -> Result:
    """The dense product is timed in turns with each piece of work, so that both meet the same machine."""
    functions, product = standard(workloads), dense_product()
    works = {
        f"256 poses as an array, batch {2 * batch}": _solving(256, 2 * batch),
        f"`train_pose_graph`, batch {batch}": functions["train_pose_graph"](256, batch),
        f"`curve_fit`, batch {128 * batch:,}": functions["curve_fit"](128 * batch),
    }
    results: Result = {name: {"seconds": {}, "dense": {}, "values": {}} for name in works}
    # Eight threads come last, since their pool outlives them and would disturb the other timings.
    for counts in [(1, 2)] * _ROUNDS + [(8, 8, 8)]:
        for name, work in works.items():
            for threads in counts:
                torch.set_num_threads(threads)
                seconds, results[name]["values"][threads] = timed(work)
                for key, value in (("seconds", seconds), ("dense", best(product, budget=0))):
                    results[name][key][threads] = min(value, results[name][key].get(threads, value))
    return results


class _Steps(Dataset[Result]):
    def __init__(self, step: Callable[[], float]) -> None:
        self._step = step

    def __len__(self) -> int:
        return 2

    def __getitem__(self, index: Any) -> Result:
        return {"value": self._step(), "best": best(self._step, at_least=3)}


def workers(batch: int) -> Result:
    """Forks after the parent has used its threads, which is what hangs a careless pool. Gives the slower worker."""
    steps = _Steps(_solving(256, batch))
    steps[0]
    loader = DataLoader(steps, batch_size=None, num_workers=2, multiprocessing_context="fork", timeout=60)
    slower = max(loader, key=lambda result: result["best"])
    torch.set_num_threads(1)
    return {"parent": steps[0], "worker": slower}
