"""A pose graph as its file holds it, and the objective that it stands for."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from solver._messages import counted
from solver.core import AutoDiffCostFunction, MatrixCostWeight, Objective
from solver.embodied import Between
from solver.geometry import SE2, SE3, Point2, Point3, Variable
from solver.lie import se2, se3

from ._building import Builder, Device, Solution, information_roots, on_cpu, solved
from ._poses import from_group, to_group
from ._source import warn
from ._starts import anchored, chordal, spanning_tree

STARTS = ("file", "tree", "chordal")


def _empty(*shape: int, dtype: type = np.int64) -> Any:
    return field(default_factory=lambda: np.empty((0, *shape), dtype))


def _sighting_error(optim_vars: Any, aux_vars: Any) -> Tensor:
    (pose, landmark), (measured, *offset) = optim_vars, aux_vars
    seen = pose.transform_to(landmark)
    return (offset[0].transform_to(seen) if offset else seen).tensor - measured.tensor


@dataclass(eq=False, repr=False)
class PoseGraph:
    """N poses and K edges between them, with M landmarks and L sightings of them, in NumPy arrays.

    A pose is (x, y, θ) in 2D, and (x, y, z, qx, qy, qz, qw) or TORO's (x, y, z, roll, pitch, yaw) in 3D. Numbers are
    kept as the file has them. Edges and sightings hold row numbers, not ids, and are in the file's order.

    Attributes:
        ids: (N,) the poses' ids, ascending.
        poses: (N, 3, 6 or 7), NaN for a pose that has no vertex line.
        edges: (K, 2) rows of `poses`.
        measurements: (K, 3, 6 or 7) the second pose in the frame of the first.
        information: (K, 3, 3) or (K, 6, 6), translation first.
        landmark_ids: (M,) ascending.
        landmarks: (M, dim), NaN for a landmark that has no vertex line.
        sightings: (L, 2) a row of `poses` and a row of `landmarks`.
        sighting_measurements: (L, dim) the landmark in the frame of the pose, or in 3D of its sensor.
        sighting_information: (L, dim, dim).
        sighting_offsets: (L,) rows of `offsets`, in 3D.
        offset_ids: (P,) ascending.
        offsets: (P, 7) each sensor's pose in the frame of the robot.
        fixed: The ids that `FIX` names.
        equivalent: (E, 2) the ids that `EQUIV` pairs.
        format: "g2o" or "toro".
        information_order: "toro" or "g2o": the order in which `EDGE2` lines were read, if there were any.
    """

    ids: np.ndarray
    poses: np.ndarray
    edges: np.ndarray
    measurements: np.ndarray
    information: np.ndarray
    landmark_ids: np.ndarray = _empty()
    landmarks: np.ndarray = _empty(0, dtype=float)
    sightings: np.ndarray = _empty(2)
    sighting_measurements: np.ndarray = _empty(0, dtype=float)
    sighting_information: np.ndarray = _empty(0, 0, dtype=float)
    sighting_offsets: np.ndarray = _empty()
    offset_ids: np.ndarray = _empty()
    offsets: np.ndarray = _empty(7, dtype=float)
    fixed: np.ndarray = _empty()
    equivalent: np.ndarray = _empty(2)
    format: str = "g2o"
    information_order: str | None = None

    @property
    def dim(self) -> int:
        """2 or 3."""
        return 2 if self.poses.shape[1] == 3 else 3

    @property
    def odometry(self) -> np.ndarray:
        """(K,) bool: the edges that join poses which are neighbours in the order of ids."""
        return np.abs(self.edges[:, 0] - self.edges[:, 1]) == 1

    def __repr__(self) -> str:
        sizes = [counted(len(self.ids), "pose"), counted(len(self.edges), "edge")]
        if len(self.landmarks):
            sizes += [counted(len(self.landmarks), "landmark"), counted(len(self.sightings), "sighting")]
        order = f", information in {self.information_order} order" if self.information_order else ""
        return f"{self.dim}D pose graph ({self.format}{order}): {', '.join(sizes)}"

    def objective(
        self,
        *,
        init: str = "file",
        loss: str | None = None,
        loss_scale: float | None = None,
        trust_odometry: bool = False,
        dtype: torch.dtype = torch.float64,
        device: Device = None,
    ) -> Objective:
        """½ Σ rᵀΩr, with r = Log(z⁻¹·a⁻¹·b) for an edge and r = (pose·offset)⁻¹·landmark − z for a sighting.

        The unknowns are the arrays "poses" and "landmarks". The data are "measurements", "weights" (W with WᵀW = Ω),
        "sighting_measurements", "sighting_weights" and "offsets". The costs are "edges" and "sightings".

        Args:
            init: "file" keeps the file's values and fills gaps along a spanning tree; "tree" and "chordal" replace all
                that are not held. Held are those in `fixed`, and the first pose of any component without one.
            loss: "huber", "cauchy", "welsch", "tukey", or "gnc" for `th.GraduatedNonConvexity`.
            loss_scale: The norm of a weighted residual at which the loss sets in; by default that of χ² at 99%.
            trust_odometry: Moves the edges in `odometry` to a cost of that name, which has no loss.
        """
        build = Builder(dtype, device, loss, loss_scale)
        if init not in STARTS:
            raise ValueError(f"init is one of {STARTS}, not {init!r}.")
        if not len(self.edges) + len(self.sightings):
            raise ValueError("The graph has no edges, so there is nothing to solve.")
        roots, sighting_roots = self._roots()
        if len(self.equivalent):
            warn(f"{counted(len(self.equivalent), 'EQUIV record')} kept, but no part of the cost, as in GTSAM.")
        count, (group, point) = len(self.ids), (SE2, Point2) if self.dim == 2 else (SE3, Point3)
        ids = np.concatenate([self.ids, self.landmark_ids])
        named = np.isin(ids, self.fixed)
        if absent := set(np.ravel(self.fixed).tolist()).difference(ids[named].tolist()):
            raise ValueError(f"fixed holds ids, not rows, and no pose or landmark has id {min(absent)}.")
        held = anchored(named, np.concatenate([self.edges, self.sightings + [0, count]]))
        measured = to_group(self.measurements)
        start = self._pose_start(init, held[:count], measured, roots)

        objective, poses = build.objective(), build.array(group, start, "poses")
        ranges = self.measurements[:, : self.dim] if len(self.edges) else self.sighting_measurements
        build.check_precision(start.numpy()[:, :2] if self.dim == 2 else start.numpy()[:, :, 3], ranges)
        if len(self.edges):
            z, weights = build.array(group, measured, "measurements"), build.array(Variable, roots, "weights")
            trusted = self.odometry & trust_odometry
            for name, rows in (("odometry", trusted), ("edges", ~trusted)):
                if rows.any():
                    (i, j), (z_rows, w_rows) = self.edges[rows].T, (a if rows.all() else a[rows] for a in (z, weights))
                    cost = Between(poses[i], poses[j], z_rows, MatrixCostWeight(w_rows), name=name)
                    objective.add(cost if name == "odometry" else build.robust(cost))
        if len(self.sightings):
            landmarks = build.array(point, self._landmark_start(init, held[count:], start), "landmarks")
            data = [build.array(point, self.sighting_measurements, "sighting_measurements")]
            if len(self.sighting_offsets):
                data.append(build.array(SE3, to_group(self.offsets), "offsets")[self.sighting_offsets])
            weight = MatrixCostWeight(build.array(Variable, sighting_roots, "sighting_weights"))
            ends = [poses[self.sightings[:, 0]], landmarks[self.sightings[:, 1]]]
            seen = AutoDiffCostFunction(ends, _sighting_error, self.dim, weight, data, name="sightings")
            objective.add(build.robust(seen))
            if held[count:].any():
                objective.fix(landmarks[held[count:]])
        if held[:count].any():
            objective.fix(poses[held[:count]])
        return objective

    def with_solution(self, solution: Solution, element: int = 0) -> PoseGraph:
        """A graph with the poses and landmarks of one batch element of an objective, or of a layer's output."""
        poses = from_group(solved(solution, "poses", len(self.ids), element), self.poses.shape[1])
        if not len(self.sightings):
            return replace(self, poses=poses)
        return replace(self, poses=poses, landmarks=solved(solution, "landmarks", len(self.landmarks), element).numpy())

    def _roots(self) -> tuple[np.ndarray, np.ndarray]:
        (roots, bad), (sighting_roots, more) = map(information_roots, (self.information, self.sighting_information))
        if bad + more:
            warn(
                f"{counted(bad + more, 'information matrix is', 'information matrices are')} indefinite; the "
                "objective uses the nearest semidefinite ones."
            )
        return roots, sighting_roots

    def _start(self) -> tuple[Tensor, Tensor]:
        """The file's poses and landmarks, with the gaps filled."""
        poses = self._filled_poses(to_group(self.measurements))
        if not len(self.sightings):
            return poses, on_cpu(self.landmarks)
        return poses, self._landmark_start("file", np.zeros(len(self.landmarks), bool), poses)

    def _filled_poses(self, measured: Tensor) -> Tensor:
        poses, known = to_group(self.poses), ~np.isnan(self.poses).any(1)
        return poses if known.all() else spanning_tree(poses, known, self.edges, measured)

    def _pose_start(self, init: str, held: np.ndarray, measured: Tensor, roots: np.ndarray) -> Tensor:
        poses, missing = self._filled_poses(measured), self.ids[np.isnan(self.poses).any(1)]
        if 0 < len(missing) < len(self.ids):  # A mistyped id looks just like this.
            warn(
                f"{counted(len(missing), 'pose has', 'poses have')} no vertex line (first: id {missing[0]}); the "
                "starting values come from the edges."
            )
        if init == "file" or not len(self.edges):
            return poses
        held = anchored(held, self.edges)
        if init == "tree":
            return spanning_tree(poses, held, self.edges, measured)
        return chordal(poses, held, self.edges, measured, roots)

    def _landmark_start(self, init: str, held: np.ndarray, poses: Tensor) -> Tensor:
        """Where no value is to be kept, the place of the first sighting."""
        group: Any = se2 if self.dim == 2 else se3
        start = on_cpu(self.landmarks)
        seen, first = np.unique(self.sightings[:, 1], return_index=True)
        wanted = np.isnan(self.landmarks[seen]).any(1) | (~held[seen] & (init != "file"))
        seen, first = seen[wanted], first[wanted]
        points = on_cpu(self.sighting_measurements[first])
        if len(self.sighting_offsets):
            points = se3.act(to_group(self.offsets)[self.sighting_offsets[first]], points)
        start[seen] = group.act(poses[self.sightings[first, 0]], points)
        return start
