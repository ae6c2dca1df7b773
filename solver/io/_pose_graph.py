"""A pose graph as its file holds it, and the objective that it stands for."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from solver._messages import counted
from solver.core import Array, AutoDiffCostFunction, CostFunction, MatrixCostWeight, Objective
from solver.embodied import Between
from solver.geometry import SE2, SE3, Point2, Point3, Variable
from solver.lie import se2, se3

from ._building import Builder, Device, Solution, information_roots, on_cpu, solved
from ._factors import KINDS, Factors, warn_asymmetric
from ._factors import sighting_error as _sighting_error  # noqa: F401  Pickles without a version look for it here.
from ._gauge import hold_gauge, onto_priors, tied_to_world
from ._poses import from_group, to_group
from ._source import warn
from ._starts import Sightings, anchored, chordal, spanning_tree, translations

STARTS = ("auto", "file", "aligned", "tree", "chordal")


def _empty(*shape: int, dtype: type = np.int64) -> Any:
    return field(default_factory=lambda: np.empty((0, *shape), dtype))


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
        offsets: (P, 7), or (P, 3) in 2D: each sensor's pose in the frame of the robot.
        fixed: The ids that `FIX` names.
        equivalent: (E, 2) the ids that `EQUIV` pairs.
        format: "g2o" or "toro".
        information_order: "toro" or "g2o": the order in which `EDGE2` lines were read, if there were any.
        factors: The other measurements that the file has, by kind: "priors", "positions", "horizontal_positions",
            "landmark_priors" and "bearing_ranges".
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
    factors: dict[str, Factors] = field(default_factory=dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"factors": {}} | state)

    @property
    def dim(self) -> int:
        """2 or 3."""
        return 2 if self.poses.shape[1] == 3 else 3

    @property
    def odometry(self) -> np.ndarray:
        """(K,) bool: the edges that join poses which are neighbours in the order of ids. A gap in the ids that could
        hold all the poses separates two robots or sessions."""
        first, second = np.sort(self.edges.astype(np.int64) % max(len(self.ids), 1), axis=1).T
        gaps = np.abs(np.diff(self.ids.astype(np.int64)).astype(float))
        breaks = np.flatnonzero(gaps > len(self.ids) * np.median(gaps)) if len(gaps) else gaps
        return (second == first + 1) & ~np.isin(first, breaks)

    def __repr__(self) -> str:
        sizes = [counted(len(self.ids), "pose"), counted(len(self.edges), "edge")]
        if len(self.landmarks):
            sizes.append(counted(len(self.landmarks), "landmark"))
        others = {name: len(factors.vertices) for name, factors in self._all_factors().items() if name != "edges"}
        sizes += [counted(count, name[:-1].replace("_", " ")) for name, count in others.items()]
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
        Each kind in `factors` is named likewise: the cost "priors" has "prior_measurements" and "prior_weights".

        Args:
            init: "file" keeps the file's values and fills gaps along a spanning tree; "aligned" moves those onto the
                priors as a whole; "tree" and "chordal" replace all that are not held. Held are those in `fixed`, and
                the first pose of any component that has neither one of those nor a prior. "auto" takes the cheapest
                of "file", "aligned" and, with no loss or "huber", "chordal".
            loss: "huber", "cauchy", "welsch", "tukey", or "gnc" for `th.GraduatedNonConvexity`.
            loss_scale: The norm of a weighted residual at which the loss sets in; by default that of χ² at 99%.
            trust_odometry: Moves the edges in `odometry` to a cost of that name, which has no loss.
        """
        return self._build(Builder(dtype, device, loss, loss_scale), init, trust_odometry)[0]

    def _build(self, build: Builder, init: str, trust_odometry: bool) -> tuple[Objective, str, float | None]:
        """The objective, the name of its start, and the cost of the file's start if several were compared."""
        if init not in STARTS:
            raise ValueError(f"init is one of {STARTS}, not {init!r}.")
        if not (factors := self._all_factors()):
            raise ValueError("The graph has no edges, so there is nothing to solve.")
        roots = _roots(factors)
        if len(self.equivalent):
            warn(f"{counted(len(self.equivalent), 'EQUIV record')} kept, but no part of the cost, as in GTSAM.")
        if 0 < len(missing := self.ids[np.isnan(self.poses).any(1)]) < len(self.ids):  # As a mistyped id would.
            warn(
                f"{counted(len(missing), 'pose has', 'poses have')} no vertex line (first: id {missing[0]}); the "
                "starting values come from the edges."
            )
        starts = {name: self._start(name) for name in (self._candidates(build) if init == "auto" else [init])}
        (group, point), ((poses, landmarks), *_) = self._classes(), starts.values()
        places = translations([*starts.values()][-1][0])  # The last start lies on the priors, as the solution will.
        ranges = (self.measurements if len(self.edges) else self.sighting_measurements)[:, : self.dim]
        build.check_precision(places.numpy(), ranges)

        objective, arrays = build.objective(), {"poses": build.array(group, poses, "poses")}
        if len(landmarks):
            arrays["landmarks"] = build.array(point, landmarks, "landmarks")
        if any(len(table.offsets) for table in factors.values()):
            arrays["offsets"] = build.array(group, to_group(self.offsets), "offsets")
        for name, table in factors.items():
            for cost in self._costs(build, name, table, roots[name], arrays, trust_odometry):
                objective.add(build.robust(cost) if KINDS[name].robust and cost.name != "odometry" else cost)
        hold_gauge(objective, self, poses, landmarks)
        return (
            (objective, next(iter(starts)), None)
            if len(starts) == 1
            else (objective, *_take_cheapest(objective, starts))
        )

    def with_solution(self, solution: Solution, element: int = 0) -> PoseGraph:
        """A graph with the poses and landmarks of one batch element of an objective, or of a layer's output."""
        used, found = {end for name in self._all_factors() for end in KINDS[name].ends}, {}
        for name in sorted(used, reverse=True):
            values = solved(solution, name, len(getattr(self, name)), element)
            found[name] = from_group(values, self.poses.shape[1]) if name == "poses" else values.numpy()
        return replace(self, **found)  # type: ignore[arg-type]

    def _all_factors(self) -> dict[str, Factors]:
        """Each kind of measurement that the graph has any of."""
        if unknown := set(self.factors) - (set(KINDS) - {"edges", "sightings"}):
            raise ValueError(f"The keys of factors are among {list(KINDS)[2:]}, but one is {min(unknown)!r}.")
        sightings = Factors(
            self.sightings, self.sighting_measurements, self.sighting_information, self.sighting_offsets
        )
        every = {"edges": Factors(self.edges, self.measurements, self.information), "sightings": sightings}
        return {name: factors for name, factors in (every | self.factors).items() if len(factors.vertices)}

    def _classes(self) -> tuple[Any, Any]:
        return (SE2, Point2) if self.dim == 2 else (SE3, Point3)

    def _measured(self, name: str, factors: Factors) -> tuple[Any, Tensor]:
        """The class of a kind's measurements, and their values in its storage."""
        if KINDS[name].measures_pose:
            return self._classes()[0], to_group(factors.measurements)
        values = torch.tensor(factors.measurements, dtype=torch.float64, device="cpu")
        return Point2 if values.shape[1] == 2 else Point3, values

    def _costs(
        self, build: Builder, name: str, factors: Factors, roots: np.ndarray, arrays: dict[str, Array], trust: bool
    ) -> Iterator[CostFunction]:
        kind, prefix = KINDS[name], "" if name == "edges" else name[:-1] + "_"
        z = build.array(*self._measured(name, factors), prefix + "measurements")
        weights = build.array(Variable, roots, prefix + "weights")
        if kind.error is not None:
            ends = [arrays[end][rows] for end, rows in zip(kind.ends, factors.vertices.T)]
            data = [z, arrays["offsets"][factors.offsets]] if len(factors.offsets) else [z]
            yield AutoDiffCostFunction(ends, kind.error, roots.shape[1], MatrixCostWeight(weights), data, name=name)
            return
        trusted, poses = self.odometry if trust else np.zeros(len(self.edges), bool), arrays["poses"]
        for part, rows in (("odometry", trusted), ("edges", ~trusted)):
            if rows.any():
                (i, j), (z_rows, w_rows) = self.edges[rows].T, (a if rows.all() else a[rows] for a in (z, weights))
                yield Between(poses[i], poses[j], z_rows, MatrixCostWeight(w_rows), name=part)

    def _candidates(self, build: Builder) -> list[str]:
        """The starts that "auto" compares. False edges bend a chordal one, and a loss that levels off keeps it so."""
        tied = tied_to_world(self, self._fixed_vertices()[len(self.poses) :])
        return ["file", *["aligned"] * tied, *["chordal"] * (build.loss in (None, "huber"))]

    def _fixed_vertices(self) -> np.ndarray:
        """A mask over the poses, followed by the landmarks."""
        ids = np.concatenate([self.ids, self.landmark_ids])
        named = np.isin(ids, self.fixed)
        if absent := set(np.ravel(self.fixed).tolist()).difference(ids[named].tolist()):
            raise ValueError(f"fixed holds ids, not rows, and no pose or landmark has id {min(absent)}.")
        return named

    def _start(self, init: str = "file") -> tuple[Tensor, Tensor]:
        """The poses and landmarks to start from."""
        poses, known = to_group(self.poses), ~np.isnan(self.poses).any(1)
        held, sightings = self._fixed_vertices(), self._sightings()
        fixed, fixed_landmarks = np.split(held, [len(poses)])
        if not known.all():
            poses = self._chained(poses, known, known)
        if init == "tree" and len(self.edges):
            poses = self._chained(poses, anchored(fixed, self.edges), fixed)
        landmarks = self._landmark_start(fixed_landmarks | (init in ("file", "aligned")), poses, sightings)
        if init == "chordal" and len(self.edges) + len(sightings.vertices):
            edges = self.edges, to_group(self.measurements), self.information
            poses, fitted = chordal(poses, landmarks, fixed, *edges, sightings)
            landmarks = torch.where(torch.from_numpy(fixed_landmarks)[:, None], landmarks.view_as(fitted), fitted)
        return (poses, landmarks) if init == "file" else onto_priors(self, poses, landmarks, held)

    def _chained(self, poses: Tensor, roots: np.ndarray, held: np.ndarray) -> Tensor:
        """Along a spanning tree from the roots. Each trajectory without a held pose is moved onto its own priors."""
        poses = spanning_tree(poses, roots, self.edges, to_group(self.measurements))
        return onto_priors(self, poses, poses.new_empty(0), held)[0]

    def _sightings(self) -> Sightings:
        group: Any = se2 if self.dim == 2 else se3
        found = [Sightings(np.empty((0, 2), np.int64), on_cpu(np.empty((0, self.dim))), np.empty(0))]
        for name, factors in self._all_factors().items():
            if (locate := KINDS[name].locate) is not None:
                points = on_cpu(locate(factors.measurements))
                if len(factors.offsets):
                    points = group.act(to_group(self.offsets)[factors.offsets], points)
                found.append(Sightings(factors.vertices, points, np.abs(factors.information.diagonal(0, 1, 2)).min(1)))
        vertices, places, trust = zip(*found)
        return Sightings(np.concatenate(vertices), torch.cat(places), np.concatenate(trust))

    def _landmark_start(self, keep: np.ndarray, poses: Tensor, sightings: Sightings) -> Tensor:
        """Where no value is to be kept, the place of the first sighting, or else of a prior."""
        group: Any = se2 if self.dim == 2 else se3
        start = self.landmarks.astype(float)
        placed = keep & ~np.isnan(start).any(1)
        if not placed.all():
            if (priors := self._all_factors().get("landmark_priors")) is not None:
                seen, first = np.unique(priors.vertices[:, 0], return_index=True)
                start[seen] = priors.measurements[first]
            seen, first = np.unique(sightings.vertices[:, 1], return_index=True)
            start[seen] = group.act(poses[sightings.vertices[first, 0]], sightings.points[first]).numpy()
            start[placed] = self.landmarks[placed]
        return torch.from_numpy(start)


@torch.no_grad()
def _take_cheapest(objective: Objective, starts: dict[str, tuple[Tensor, Tensor]]) -> tuple[str, float]:
    """Moves the objective to the start that costs least, the first in a tie. Gives its name, and the first's cost."""
    unknowns, values, costs = objective.optim_vars, {}, {}
    for name, start in starts.items():
        values[name] = {
            k: x.to(unknowns[k].tensor)[None] for k, x in zip(("poses", "landmarks"), start) if k in unknowns
        }
        costs[name] = objective.error_metric(values[name]).item()
    objective.update(values[cheapest := min(costs, key=costs.__getitem__)])
    return cheapest, next(iter(costs.values()))


def _roots(factors: dict[str, Factors]) -> dict[str, np.ndarray]:
    for name, table in factors.items():
        warn_asymmetric(name, np.asarray(table.information), "lower")
    found = {name: information_roots(table.information) for name, table in factors.items()}
    if bad := sum(count for _, count in found.values()):
        warn(
            f"{counted(bad, 'information matrix is', 'information matrices are')} indefinite; the objective uses the "
            "nearest semidefinite ones."
        )
    return {name: roots for name, (roots, _) in found.items()}
