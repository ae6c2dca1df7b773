"""Bundle adjustment problems as their files hold them, and the objectives that they stand for."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from solver._messages import counted
from solver._sparse import components
from solver.core import Array, Objective, ScaleCostWeight
from solver.embodied.cameras import MODELS, CameraReprojection
from solver.geometry import SE3, Point2, Point3, Variable, Vector
from solver.lie import se3, so3

from ._building import Builder, Device, Solution, on_cpu, solved
from ._poses import from_group, to_group
from ._rigs import IDENTITY, Rigging, Rigs, frame_poses, image_poses, mounts
from ._source import warn

HELD = ("nothing", "principal-point", "intrinsics")
# A pose's tangent turns the world about its origin. From so many of the scene's sizes away, a turn and a shift look
# alike, and their damping slows the solve and lets the scene drift.
_FAR = 10


class _Cameras(NamedTuple):
    """The cameras of one model. `of_image` is each image's row of `parameters`, or -1 if it has another model."""

    model: str
    suffix: str
    parameters: np.ndarray
    of_image: np.ndarray


class Bundle(ABC):
    """What `BALProblem` and `Reconstruction` share: I images, P `points`, and K `observations` (image, point)."""

    points: np.ndarray
    observations: np.ndarray

    @abstractmethod
    def camera_from_world(self) -> Tensor:
        """(I, 3, 4) each image's pose."""

    @abstractmethod
    def _cameras(self) -> list[_Cameras]: ...

    @abstractmethod
    def _pixels(self) -> np.ndarray: ...

    @abstractmethod
    def translated(self, offset: ArrayLike) -> Any:
        """The same scene, with (3,) `offset` added to the position of every point and camera."""

    def _rigging(self) -> Rigging | None:
        """None if every image has a pose of its own."""
        return None

    def _sample(self) -> tuple[np.ndarray, np.ndarray]:
        """The points of up to a thousand observations: in the world, and as their cameras see them."""
        image, point = self.observations[:: len(self.observations) // 1000 + 1].T
        places = on_cpu(self.points[point])
        return places.numpy(), se3.act(self.camera_from_world()[image], places).numpy()

    def objective(
        self,
        *,
        hold: str = "nothing",
        hold_rigs: bool = False,
        anchor: bool = False,
        loss: str | None = None,
        loss_scale: float | None = None,
        dtype: torch.dtype = torch.float64,
        device: Device = None,
    ) -> Objective:
        """½ Σ ‖w·(projection − pixel)‖² over the observations.

        The unknowns are the arrays "poses" (world to camera), "points" and "intrinsics". The data are "pixels" and
        "weights" (w, all 1). The cost is "reprojections". With several camera models in a scene, each has its own
        intrinsics and cost, named like "intrinsics_OPENCV". Where rigs tie images together, "poses" are the frames'
        (world to rig), and "sensor_poses" (rig to camera) are unknowns too.

        Args:
            hold: Keeps the "intrinsics", or only the "principal-point", at the file's values.
            hold_rigs: Keeps the cameras' poses in their rigs at the file's values.
            anchor: Removes the freedom to move, turn and scale each connected part of the scene. Covariances and
                undamped optimizers need that; Levenberg-Marquardt does not.
            loss: "huber", "cauchy", "welsch", "tukey", or "gnc" for `th.GraduatedNonConvexity`.
            loss_scale: The error in pixels at which the loss sets in; by default 3.03, from χ² at 99%.
        """
        build = Builder(dtype, device, loss, loss_scale)
        if hold not in HELD:
            raise ValueError(f"hold is one of {HELD}, not {hold!r}.")
        rigging = self._rigging()
        objective, used = self._objective(build, hold, rigging)
        if not used.all():
            warn(f"{counted(int((~used).sum()), 'observation')} by cameras of unsupported models left out.")
        image, point = self.observations[used].T
        build.check_precision(*(sample := self._sample()))
        if (centre := far_centre(*sample)) is not None:
            offset = ", ".join(f"{x:.9g}" for x in -centre)
            warn(
                "The scene lies far from the origin, about which the poses turn, so a solve may crawl or drift. "
                f"Solve scene.translated([{offset}]), and translate its solution back."
            )
        frame = image if rigging is None else rigging.at.frame[image]
        _fix_unused(objective, objective.optim_vars["poses"], frame)
        _fix_unused(objective, objective.optim_vars["points"], point)
        if rigging is not None:
            sensor = rigging.at.sensor[image]
            _fix_unused(
                objective, objective.optim_vars["sensor_poses"], sensor[~(rigging.references[sensor] | hold_rigs)]
            )
        if anchor:
            self._anchor(objective, image, point, rigging, hold_rigs)
        return objective

    def _objective(self, build: Builder, hold: str, rigging: Rigging | None) -> tuple[Objective, np.ndarray]:
        """The costs, and a mask of the observations in them."""
        groups = [(cameras, rows) for cameras, rows in self._groups() if rows.any()]
        if not groups:
            raise ValueError("The scene has no observations that can be projected, so there is nothing to solve.")
        objective, (image, point) = build.objective(), self.observations.T
        poses = build.array(SE3, self.camera_from_world() if rigging is None else rigging.poses, "poses")
        points = build.array(Point3, self.points, "points")
        frame = image if rigging is None else rigging.at.frame[image]
        sensors: Any = rigging and build.array(SE3, rigging.sensor_poses, "sensor_poses")
        pixels = build.array(Point2, self._pixels(), "pixels")
        weights = build.array(Variable, np.ones((len(image), 1)), "weights")
        for cameras, rows in groups:
            intrinsics = build.array(Vector, cameras.parameters, "intrinsics" + cameras.suffix)
            camera = cameras.of_image[image[rows]]
            pixel, weight = (array if rows.all() else array[rows] for array in (pixels, weights))
            unknowns = poses[frame[rows]], intrinsics[camera], points[point[rows]]
            name, mount = "reprojections" + cameras.suffix, rigging and sensors[rigging.at.sensor[image[rows]]]
            cost = CameraReprojection(*unknowns, pixel, cameras.model, ScaleCostWeight(weight), name, sensor_pose=mount)
            objective.add(build.robust(cost))
            _fix_unused(objective, intrinsics, camera)
            names = MODELS[cameras.model].parameters
            if hold == "intrinsics" or cameras.model == "EQUIRECTANGULAR":  # Its parameters are the image's size.
                objective.fix(intrinsics)
            elif hold == "principal-point" and "cx" in names:
                objective.fix(intrinsics, [names.index("cx"), names.index("cy")])
        return objective, np.any([rows for _, rows in groups], axis=0)

    def _groups(self) -> list[tuple[_Cameras, np.ndarray]]:
        """Each model's cameras, and a mask of their observations."""
        return [(cameras, cameras.of_image[self.observations[:, 0]] >= 0) for cameras in self._cameras()]

    def _anchor(
        self, objective: Objective, image: np.ndarray, point: np.ndarray, rigging: Rigging | None, hold_rigs: bool
    ) -> None:
        """Holds each part's first pose, and for the scale one coordinate of the point that is seen most often."""
        poses, points = objective.optim_vars["poses"], objective.optim_vars["points"]
        centres = se3.inverse(self.camera_from_world())[:, :, 3].numpy()
        frame = image if rigging is None else rigging.at.frame[image]
        labels = components(len(poses) + len(points), np.column_stack([frame, len(poses) + point]))
        views, scaled = np.bincount(point, minlength=len(points)), set[int]()
        for label in np.unique(labels[frame]):
            objective.fix(poses[[label]])
            # A rig's baselines have one length, in whichever parts they are used.
            rigs = set() if rigging is None else rigging.with_baseline(np.unique(image[labels[frame] == label]))
            if not (rigs and (hold_rigs or rigs & scaled)):
                best = int((views * (labels[len(poses) :] == label)).argmax())
                away = self.points[best] - centres[image[frame == label].min()]
                objective.fix(points[[best]], [int(np.abs(away).argmax())])
            scaled |= rigs

    def reprojection_errors(self) -> np.ndarray:
        """(K,) each observation's distance from its projection in pixels; NaN for a camera of an unsupported model."""
        errors, (image, point) = np.full(len(self.observations), np.nan), self.observations.T
        seen = se3.act(self.camera_from_world()[image], torch.from_numpy(self.points[point]))
        for cameras, rows in self._groups():
            parameters = torch.from_numpy(cameras.parameters[cameras.of_image[image[rows]]])
            misses = MODELS[cameras.model].error(seen[rows], parameters, torch.from_numpy(self._pixels()[rows]))
            errors[rows] = np.hypot(*misses.numpy().T)
        return errors


def far_centre(places: np.ndarray, seen: np.ndarray) -> np.ndarray | None:
    """The middle of a scene's `_sample`, if that lies far from the origin."""
    if not len(places):
        return None
    centre = np.median(places, axis=0)
    size = sum(np.median(np.linalg.norm(x, axis=1)) for x in (places - centre, seen))
    return centre if np.linalg.norm(centre) > _FAR * size else None


def _translated(camera_from_world: Tensor, offset: ArrayLike) -> np.ndarray:
    """(I, 3): the poses' translations, once the world's contents have moved by the offset."""
    if np.shape(offset) != (3,):
        raise ValueError(f"offset is three numbers, x, y and z, but has shape {np.shape(offset)}.")
    return se3.act(camera_from_world, -on_cpu(np.asarray(offset))[None]).numpy()


def _fix_unused(objective: Objective, array: Array, used: np.ndarray) -> None:
    if (unused := np.bincount(used, minlength=len(array)) == 0).any():
        objective.fix(array[unused])


@dataclass(eq=False, repr=False)
class BALProblem(Bundle):
    """A problem of "Bundle Adjustment in the Large", where each image has its own camera.

    Attributes:
        cameras: (I, 9) rotation vector, translation, f, k1, k2.
        points: (P, 3).
        observations: (K, 2) a row of `cameras` and a row of `points`.
        pixels: (K, 2).
    """

    cameras: np.ndarray
    points: np.ndarray
    observations: np.ndarray
    pixels: np.ndarray
    format: ClassVar[str] = "bal"

    def __repr__(self) -> str:
        sizes = zip(map(len, (self.cameras, self.points, self.observations)), ("camera", "point", "observation"))
        return f"BAL problem: {', '.join(counted(*size) for size in sizes)}"

    def camera_from_world(self) -> Tensor:
        cameras = on_cpu(self.cameras)
        return se3.from_parts(so3.exp(cameras[:, :3]), cameras[:, 3:6])

    def _cameras(self) -> list[_Cameras]:
        return [_Cameras("BAL", "", self.cameras[:, 6:], np.arange(len(self.cameras)))]

    def _pixels(self) -> np.ndarray:
        return self.pixels

    def translated(self, offset: ArrayLike) -> BALProblem:
        cameras = self.cameras.astype(float)
        registered = cameras.any(1)  # The others stay all zeros.
        cameras[registered, 3:6] = _translated(self.camera_from_world(), offset)[registered]
        return replace(self, cameras=cameras, points=self.points + np.asarray(offset, float))

    def with_solution(self, solution: Solution, element: int = 0) -> BALProblem:
        """A problem with the cameras and points of one batch element of an objective, or of a layer's output."""
        poses, intrinsics = (solved(solution, name, len(self.cameras), element) for name in ("poses", "intrinsics"))
        cameras = torch.cat([so3.log(poses[:, :, :3]), poses[:, :, 3], intrinsics], dim=1)
        points = solved(solution, "points", len(self.points), element)
        return replace(self, cameras=cameras.numpy(), points=points.numpy())


@dataclass(eq=False, repr=False)
class BundlerProblem(BALProblem):
    """A scene in Bundler's format, which has BAL's cameras. One that was not registered is all zeros.

    Attributes:
        colors: (P, 3) uint8.
        keys: (K,) each observation's number among its image's keypoints.
    """

    colors: np.ndarray
    keys: np.ndarray
    format: ClassVar[str] = "bundler"

    def __repr__(self) -> str:
        return super().__repr__().replace("BAL", "Bundler")


@dataclass(eq=False, repr=False)
class Reconstruction(Bundle):
    """A COLMAP model of C cameras, I images with T keypoints in all, P points and K observations, in the files' order.

    Attributes:
        camera_ids: (C,).
        camera_models: C names, such as "OPENCV".
        camera_sizes: (C, 2) width and height.
        camera_parameters: C arrays.
        image_ids: (I,).
        image_names: I names.
        image_cameras: (I,) rows of the cameras.
        poses: (I, 7) world to camera, as (x, y, z, qx, qy, qz, qw).
        keypoints: (T, 2) pixels, image after image.
        keypoint_starts: (I + 1,) where each image's keypoints begin.
        point_ids: (P,).
        points: (P, 3).
        colors: (P, 3) uint8.
        errors: (P,) mean reprojection error, as stored.
        observations: (K, 2) a row of the images and a row of the points.
        observed_keypoints: (K,) rows of `keypoints`.
        format: "colmap-text" or "colmap-binary".
        rigs: The rigs and frames, if the model has them. Set it to None to give every image a pose of its own.
    """

    camera_ids: np.ndarray
    camera_models: list[str]
    camera_sizes: np.ndarray
    camera_parameters: list[np.ndarray]
    image_ids: np.ndarray
    image_names: list[str]
    image_cameras: np.ndarray
    poses: np.ndarray
    keypoints: np.ndarray
    keypoint_starts: np.ndarray
    point_ids: np.ndarray
    points: np.ndarray
    colors: np.ndarray
    errors: np.ndarray
    observations: np.ndarray
    observed_keypoints: np.ndarray
    format: str = "colmap-text"
    rigs: Rigs | None = None

    def __repr__(self) -> str:
        arrays = (self.camera_ids, self.image_ids, self.points, self.observations)
        sizes = zip(map(len, arrays), ("camera", "image", "point", "observation"))
        tied = (
            [(len(self.rigs.ids), "rig"), (len(self.rigs.frames), "frame")]
            if self.rigs and self.rigs.ties_images
            else []
        )
        return f"COLMAP model: {', '.join(counted(*size) for size in [*sizes, *tied])}"

    def _rigging(self) -> Rigging | None:
        if (rigs := self.rigs) is None or not rigs.ties_images:
            return None
        try:
            at = mounts(rigs, self.image_ids, self.camera_ids[self.image_cameras])
            poses = frame_poses(rigs, at, self.poses)
        except ValueError as error:
            raise ValueError(f"In this model {error}; to untie the images, set rigs to None.") from None
        sensor_poses = np.where(np.isnan(rigs.sensor_poses), IDENTITY, rigs.sensor_poses)
        return Rigging(to_group(poses), at, to_group(sensor_poses), rigs.references, rigs.sensors[:, 0])

    def camera_from_world(self) -> Tensor:
        return to_group(self.poses)

    def _members(self) -> dict[str, list[int]]:
        members: dict[str, list[int]] = {}
        for row, model in enumerate(self.camera_models):
            if model in MODELS and model != "BAL":
                members.setdefault(model, []).append(row)
        return members

    def _cameras(self) -> list[_Cameras]:
        members, found = self._members(), []
        for model, rows in members.items():
            place = np.full(len(self.camera_ids), -1)
            place[rows] = np.arange(len(rows))
            parameters = np.array([self.camera_parameters[row] for row in rows], dtype=float)
            found.append(_Cameras(model, f"_{model}" * (len(members) > 1), parameters, place[self.image_cameras]))
        return found

    def _pixels(self) -> np.ndarray:
        return self.keypoints[self.observed_keypoints]

    def translated(self, offset: ArrayLike) -> Reconstruction:
        rigs, rigging = self.rigs, self._rigging()
        if rigs is None or rigging is None:
            poses = np.column_stack([_translated(self.camera_from_world(), offset), self.poses[:, 3:]])
        else:  # Moved one by one, a frame's images would keep the round-off of their old place, and miss the rig.
            frames = np.column_stack([_translated(rigging.poses, offset), from_group(rigging.poses, 7)[:, 3:]])
            poses = image_poses(rigs, rigging.at, frames)
        return replace(self, poses=poses, points=self.points + np.asarray(offset, float))

    def with_solution(self, solution: Solution, element: int = 0) -> Reconstruction:
        """A model with the poses, points and intrinsics of one batch element of an objective, or of a layer's output.

        The points' `errors` are computed afresh.
        """
        parameters, members = list(self.camera_parameters), self._members()
        for cameras, seen in self._groups():
            if seen.any():
                rows = members[cameras.model]
                for row, values in zip(rows, solved(solution, "intrinsics" + cameras.suffix, len(rows), element)):
                    parameters[row] = values.numpy()
        rigs, rigging = self.rigs, self._rigging()
        poses = from_group(solved(solution, "poses", len(self.poses if rigging is None else rigging.poses), element), 7)
        if rigs is not None and rigging is not None:
            mounted = solved(solution, "sensor_poses", len(rigs.sensors), element)
            moved = (mounted != rigging.sensor_poses).flatten(1).any(1).numpy() & ~rigs.references
            moved &= ~np.isnan(rigs.sensor_poses).any(1)
            rigs = replace(rigs, sensor_poses=np.where(moved[:, None], from_group(mounted, 7), rigs.sensor_poses))
            poses = image_poses(rigs, rigging.at, poses)
        points = solved(solution, "points", len(self.points), element).numpy()
        result = replace(self, camera_parameters=parameters, poses=poses, points=points, rigs=rigs)
        errors = result.reprojection_errors()
        point, errors = self.observations[np.isfinite(errors), 1], errors[np.isfinite(errors)]
        totals, counts = (np.bincount(point, weights, len(points)) for weights in (errors, None))
        result.errors = np.where(counts > 0, totals / np.maximum(counts, 1), self.errors)
        return result
