"""Problems of a given size. `mb` is the peak memory above what the imports took."""

from __future__ import annotations

import os
from collections.abc import Callable

import torch

import solver as th

from ..harness import Result
from .meters import best, peak_mb, timed
from .problems import EXACT, Trajectory, scene, standard

_BASELINE = peak_mb()


@torch.no_grad()
def _from_scratch(objective: Callable[[], th.Objective], size: int) -> Result:
    """Building, analysis and ten iterations. Memory is the first solve's, before any garbage can pile up."""

    def solve() -> None:
        info = th.LevenbergMarquardt(objective(), max_iterations=10, **EXACT).optimize()
        if int(info.iterations) != 10 or not info.last_err < info.initial_err:
            raise RuntimeError(f"the solve did not do the work that is timed:\n{info.summary()}")

    first, _ = timed(solve)
    return {"size": size, "mb": peak_mb() - _BASELINE, "best": min(first, best(solve, at_least=1))}


def trajectory(poses: int) -> Result:
    return _from_scratch(Trajectory.generate(poses).objective, poses)


def bundle(observations: int) -> Result:
    return _from_scratch(scene(observations).objective, observations)


def training(workloads: str, poses: int, batch: int, budget: float = 1) -> Result:
    """A step of `train_pose_graph`. With no budget, only the first."""
    step = standard(workloads)["train_pose_graph"](poses, batch)
    return {
        "size": batch,
        "poses": poses,
        "best": best(step, budget, at_least=2 if budget else 1),
        "mb": peak_mb() - _BASELINE,
        "peak_mb": peak_mb(),
        "machine_gb": os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30,
    }


@torch.no_grad()
def converged_trajectory(poses: int) -> Result:
    """Building, analysis and the solve, until an iteration gains less than 10⁻⁴ of the cost."""
    graph = Trajectory.generate(poses)
    seconds, info = timed(
        lambda: th.LevenbergMarquardt(graph.objective(), max_iterations=50, rel_err_tolerance=1e-4).optimize()
    )
    return {
        "size": poses,
        "seconds": seconds,
        "peak_mb": peak_mb(),
        "iterations": int(info.iterations),
        "cost": float(info.last_err),
        "expected": graph.expected_cost,
        "phases": info.seconds,
    }
