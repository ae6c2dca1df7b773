"""Generated problems, and the standard workloads at other sizes."""

from __future__ import annotations

import runpy
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

import solver as th
from solver import io
from solver.lie import se3, so3

F64 = torch.float64
EXACT: dict[str, Any] = {"abs_err_tolerance": 0.0, "rel_err_tolerance": 0.0}
SIGMA = 0.002  # Of each coordinate of a measured pose.


def standard(path: str) -> dict[str, Callable[..., Callable[[], float]]]:
    """The functions of workloads.py. It is a script that reads its library from the command line."""
    with mock.patch.object(sys, "argv", [path, "solver"]):
        functions = runpy.run_path(path)
    torch.manual_seed(0)
    return functions


@dataclass(frozen=True)
class Trajectory:
    """A chain of poses in which every fifth also sees one of the ten before it. The start is a perturbed truth."""

    first: np.ndarray
    second: np.ndarray
    start: Tensor
    measured: Tensor

    @staticmethod
    def generate(poses: int, batch: int = 1) -> Trajectory:
        rng = np.random.default_rng(0)

        def normal(count: int, size: int, scale: float) -> Tensor:
            return torch.from_numpy(scale * rng.standard_normal((batch, count, size)))

        closing = np.arange(10, poses, 5)
        first = np.concatenate([np.arange(poses - 1), closing - rng.integers(2, 11, len(closing))])
        second = np.concatenate([np.arange(1, poses), closing])
        truth = se3.from_parts(so3.exp(normal(poses, 3, 0.5)), normal(poses, 3, 0.2).cumsum(1))
        measured = se3.compose(se3.between(truth[:, first], truth[:, second]), se3.exp(normal(len(first), 6, SIGMA)))
        return Trajectory(first, second, se3.compose(truth, se3.exp(normal(poses, 6, 0.05))), measured)

    def objective(self) -> th.Objective:
        objective, poses = th.Objective(dtype=F64), th.Array(th.SE3, self.start, name="poses")
        weight = th.ScaleCostWeight(1 / SIGMA)
        objective.add(th.Between(poses[self.first], poses[self.second], th.Array(th.SE3, self.measured), weight))
        objective.fix(poses[:1])
        return objective

    @property
    def expected_cost(self) -> float:
        """At the optimum, twice the cost is χ² with one degree of freedom for each residual beyond the unknowns."""
        return 6 * (len(self.first) - (self.start.shape[1] - 1)) / 2


def scene(observations: int, cameras: int = 50) -> io.BALProblem:
    """A cloud in front of the cameras, each of whose points is seen by four of them."""
    rng, count = np.random.default_rng(0), observations // 4
    points, centres = rng.normal([0, 0, -10], 1, (count, 3)), rng.normal(0, 1, (cameras, 3))
    camera = (rng.integers(cameras, size=(count, 1)) + rng.integers(1, 5, (count, 4)).cumsum(1)).ravel() % cameras
    point = np.repeat(np.arange(count), 4)
    seen = points[point] + centres[camera]
    pixels = -500 * seen[:, :2] / seen[:, 2:] + rng.normal(0, 1, (len(seen), 2))
    parameters = np.hstack([np.zeros((cameras, 3)), centres, np.tile([500, 0, 0], (cameras, 1))])
    return io.BALProblem(parameters, rng.normal(points, 0.05), np.column_stack([camera, point]), pixels)
