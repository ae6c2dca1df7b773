"""What COLMAP's text and binary files both hold, and the checks that tie the files together."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from solver._messages import counted
from solver.embodied.cameras import MODELS

from ._bundle import Reconstruction
from ._rigs import CAMERA, Rigs, frame_poses, image_poses, mounts, poses_differ
from ._source import FormatError, Source, warn
from ._text import require, require_rotations, shown

# The names and parameter counts of COLMAP's models, in the order of their numbers.
CAMERA_MODELS = {name: len(model.parameters) for name, model in MODELS.items() if name != "BAL"}
LARGEST_ID = 2**32 - 2
_PRINTED = 1e-4  # The share by which two forms of one pose may differ, if they were printed with six digits.
_FROM_FILE, _TO_FILE = (
    [4, 5, 6, 1, 2, 3, 0],
    [6, 3, 4, 5, 0, 1, 2],
)  # The files have the quaternion first, scalar first.


class Cameras(NamedTuple):
    ids: np.ndarray
    models: list[str]
    sizes: np.ndarray
    parameters: list[np.ndarray]


class Images(NamedTuple):
    ids: np.ndarray
    poses: np.ndarray  # qw qx qy qz x y z
    camera_ids: np.ndarray
    names: list[str]
    counts: np.ndarray
    keypoints: np.ndarray
    point_ids: np.ndarray  # For each keypoint; -1 for none.


class Points(NamedTuple):
    ids: np.ndarray
    positions: np.ndarray
    colors: np.ndarray
    errors: np.ndarray
    lengths: np.ndarray
    tracks: np.ndarray  # Image id and keypoint number, point after point.


Sensor = tuple[int, int]  # Its type and its id.


class Rig(NamedTuple):
    id: int
    sensors: list[Sensor]
    poses: list[Sequence[float] | None]  # qw qx qy qz x y z, for each sensor after the first.


class Frame(NamedTuple):
    id: int
    rig: int
    pose: Sequence[float]
    data: list[tuple[int, ...]]  # A sensor, and the id of its datum.


class Place(NamedTuple):
    """Where each record of a file stands; binary files have no lines."""

    source: Source
    lines: np.ndarray | None = None

    def require(self, good: Any, cause: str, *values: np.ndarray) -> None:
        require(good, self.source, self.lines, cause, *values)

    def repeat(self, counts: np.ndarray) -> Place:
        return self if self.lines is None else Place(self.source, self.lines.repeat(counts))


def _firsts(values: np.ndarray) -> np.ndarray:
    mask = np.zeros(len(values), bool)
    mask[np.unique(values, return_index=True)[1]] = True
    return mask


def _rows(ids: np.ndarray, wanted: np.ndarray, place: Place, noun: str) -> np.ndarray:
    place.require(np.isin(wanted, ids), f"there is no {noun} with id {{}}.", wanted)
    order = np.argsort(ids)
    return order[np.searchsorted(ids[order], wanted)]


def _check_cameras(cameras: Cameras, place: Place, skip_unknown: bool) -> None:
    place.require((cameras.sizes >= 0).all(1), "the size of camera {} is out of range.", cameras.ids)
    for row, (model, parameters) in enumerate(zip(cameras.models, cameras.parameters)):
        line = None if place.lines is None else place.lines[row]
        if model not in CAMERA_MODELS and not skip_unknown:
            raise place.source.error(
                f"camera model {shown(model)} is not one of {', '.join(CAMERA_MODELS)}; to leave its images out of the "
                "objective, pass skip_unknown=True (--skip-unknown).",
                line,
            )
        if len(parameters) != CAMERA_MODELS.get(model, len(parameters)):
            raise place.source.error(f"{model} needs {CAMERA_MODELS[model]} parameters, not {len(parameters)}.", line)


def assemble(
    cameras: Cameras, images: Images, points: Points, places: list[Place], skip_unknown: bool, format: str
) -> Reconstruction:
    for ids, place, largest in zip((cameras.ids, images.ids, points.ids), places, (LARGEST_ID, LARGEST_ID, 2**63 - 1)):
        place.require((ids >= 0) & (ids <= largest), "id {} is out of range.", ids)
        place.require(_firsts(ids), "id {} is used twice.", ids)
    at_camera, at_image, at_point = places
    _check_cameras(cameras, at_camera, skip_unknown)
    require_rotations(images.poses[:, :4], *at_image)
    at_point.require(((points.colors >= 0) & (points.colors < 256)).all(1), "a colour is out of the range 0 to 255.")

    at_track, starts = at_point.repeat(points.lengths), np.concatenate([[0], images.counts.cumsum()])
    (image_ids, number), point = points.tracks.T, np.arange(len(points.ids)).repeat(points.lengths)
    image = _rows(images.ids, image_ids, at_track, "image")
    inside = (number >= 0) & (number < images.counts[image])
    cause = "keypoint {} is out of range; image {} has {}."
    at_track.require(inside, cause, number, image_ids, images.counts[image])
    keypoint = starts[image] + number
    cause = "point {} claims keypoint {} of image {}, which the images file gives to point {}."
    owners = images.point_ids[keypoint]
    at_track.require(owners == points.ids[point], cause, points.ids[point], number, image_ids, owners)
    at_track.require(_firsts(keypoint), "keypoint {} of image {} is in the track twice.", number, image_ids)
    unclaimed = images.point_ids != -1
    unclaimed[keypoint] = False
    if unclaimed.any():
        at_image.repeat(images.counts).require(
            ~unclaimed,
            "image {} sees point {}, but no track in the points file says so; is that file truncated?",
            images.ids.repeat(images.counts),
            images.point_ids,
        )
    return Reconstruction(
        *cameras,
        image_ids=images.ids,
        image_names=images.names,
        image_cameras=_rows(cameras.ids, images.camera_ids, at_image, "camera"),
        poses=images.poses[:, _FROM_FILE],
        keypoints=images.keypoints,
        keypoint_starts=starts,
        point_ids=points.ids,
        points=points.positions,
        colors=points.colors.astype(np.uint8),
        errors=points.errors,
        observations=np.column_stack([image, point]),
        observed_keypoints=keypoint,
        format=format,
    )


def disassemble(model: Reconstruction) -> tuple[Cameras, Images, Points]:
    order = np.argsort(model.observations[:, 1], kind="stable")
    (image, point), keypoint = model.observations[order].T, model.observed_keypoints[order]
    point_ids = np.full(len(model.keypoints), -1)
    point_ids[keypoint] = model.point_ids[point]
    poses, counts = model.poses[:, _TO_FILE], np.diff(model.keypoint_starts)
    camera_ids, lengths = model.camera_ids[model.image_cameras], np.bincount(point, minlength=len(model.points))
    tracks = np.column_stack([model.image_ids[image], keypoint - model.keypoint_starts[image]])
    return (
        Cameras(model.camera_ids, model.camera_models, model.camera_sizes, model.camera_parameters),
        Images(model.image_ids, poses, camera_ids, model.image_names, counts, model.keypoints, point_ids),
        Points(model.point_ids, model.points, model.colors, model.errors, lengths, tracks),
    )


def _rig_arrays(rigs: list[Rig], frames: list[Frame]) -> Rigs:
    def table(rows: list[Any], width: int) -> np.ndarray:
        return np.array(rows, np.int64).reshape(-1, width)

    poses = [pose or [np.nan] * 7 for rig in rigs if rig.sensors for pose in [[1.0] + [0.0] * 6, *rig.poses]]
    return Rigs(
        ids=np.array([rig.id for rig in rigs], np.int64),
        sensors=table([(rig.id, *sensor) for rig in rigs for sensor in rig.sensors], 3),
        sensor_poses=np.array(poses).reshape(-1, 7)[:, _FROM_FILE],
        frames=table([frame[:2] for frame in frames], 2),
        data=table([(frame.id, *datum) for frame in frames for datum in frame.data], 4),
    )


def attach_rigs(
    model: Reconstruction,
    rig_file: tuple[list[Rig], Place],
    frame_file: tuple[list[Frame], Place] | None,
    skip_unknown: bool,
) -> Reconstruction:
    """The model with its rigs. As in COLMAP, the poses are then those of the frames."""
    (rig_rows, at_rig), (frame_rows, at_frame) = rig_file, frame_file or ([], rig_file[1])
    rigs = _rig_arrays(rig_rows, frame_rows)
    if frame_file is None:
        lengths = np.array([len(rig.sensors) for rig in rig_rows], np.int64)
        if not skip_unknown:
            remedy = "to treat the images as independent, pass skip_unknown=True (--skip-unknown)"
            at_rig.require(
                lengths < 2, f"rig {{}} has several sensors, but the frames file is missing; {remedy}.", rigs.ids
            )
        elif (lengths > 1).any():
            warn(f"{at_rig.source.path}: skipped the rigs, which have no frames; their images are independent.")
        return model
    for ids, place in ((rigs.ids, at_rig), (rigs.frames[:, 0], at_frame)):
        place.require((ids >= 0) & (ids <= LARGEST_ID), "id {} is out of range.", ids)
        place.require(_firsts(ids), "id {} is used twice.", ids)
    _rows(rigs.ids, rigs.frames[:, 1], at_frame, "rig")
    poses = np.array([frame.pose for frame in frame_rows]).reshape(-1, 7)
    require_rotations(poses[:, :4], *at_frame)
    at_sensor = at_rig.repeat(np.array([len(rig.sensors) for rig in rig_rows], np.int64))
    require_rotations(np.nan_to_num(rigs.sensor_poses[:, 3:], nan=1), *at_sensor)
    try:
        at = mounts(rigs, model.image_ids, model.camera_ids[model.image_cameras])
    except ValueError as error:
        cause = f"{error}. If the images were edited, remove the rigs and frames files, which COLMAP would prefer."
        raise FormatError(at_frame.source.path, None, cause) from None
    poses = image_poses(rigs, at, poses[:, _FROM_FILE])
    if (moved := poses_differ(poses, model.poses, _PRINTED)).any():
        warn(
            f"{at_frame.source.path}: the poses of {counted(int(moved.sum()), 'image')} (first: id "
            f"{model.image_ids[moved.argmax()]}) differ from the images file's. As in COLMAP the frames' are used; for "
            "the others, remove the rigs and frames files."
        )
    return replace(model, rigs=rigs, poses=poses)


def rig_tables(model: Reconstruction) -> tuple[list[Rig], list[Frame]] | None:
    """The rigs, and the frames that have an image; None if the images can do without."""
    if (rigs := model.rigs) is None:
        return None
    cameras = rigs.sensors[rigs.sensors[:, 1] == CAMERA, 2]
    try:
        if len(lost := np.setdiff1d(cameras, model.camera_ids)):
            raise ValueError(f"a rig holds camera {lost[0]}, which the model lacks")
        at = mounts(rigs, model.image_ids, model.camera_ids[model.image_cameras])
        poses = frame_poses(rigs, at, model.poses)[:, _TO_FILE]
    except ValueError as error:
        if rigs.ties_images:
            raise ValueError(f"Nothing was written, because {error}; to untie the images, set rigs to None.") from None
        return None  # COLMAP makes a rig for each camera and a frame for each image by itself.
    rig_rows = {rig: Rig(rig, [], []) for rig in rigs.ids.tolist()}
    for (rig, kind, sensor), pose in zip(rigs.sensors.tolist(), rigs.sensor_poses[:, _TO_FILE]):
        if rig_rows[rig].sensors:
            rig_rows[rig].poses.append(pose.tolist() if np.isfinite(pose).all() else None)
        rig_rows[rig].sensors.append((kind, sensor))
    used = np.unique(at.frame)
    frames = {
        frame: Frame(frame, rig, pose, [])
        for (frame, rig), pose in zip(rigs.frames[used].tolist(), poses[used].tolist())
    }
    for frame, *datum in rigs.data[(rigs.data[:, 1] != CAMERA) | np.isin(rigs.data[:, 3], model.image_ids)].tolist():
        if frame in frames:
            frames[frame].data.append(tuple(datum))
    return list(rig_rows.values()), list(frames.values())
