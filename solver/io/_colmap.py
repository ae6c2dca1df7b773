"""What COLMAP's text and binary files both hold, and the checks that tie the three files together."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from solver.embodied.cameras import MODELS

from ._bundle import Reconstruction
from ._source import Source
from ._text import require, require_rotations, shown

# The names and parameter counts of COLMAP's models, in the order of their numbers.
CAMERA_MODELS = {
    "SIMPLE_PINHOLE": 3,
    "PINHOLE": 4,
    "SIMPLE_RADIAL": 4,
    "RADIAL": 5,
    "OPENCV": 8,
    "OPENCV_FISHEYE": 8,
    "FULL_OPENCV": 12,
    "FOV": 5,
    "SIMPLE_RADIAL_FISHEYE": 4,
    "RADIAL_FISHEYE": 5,
    "THIN_PRISM_FISHEYE": 12,
    "RAD_TAN_THIN_PRISM_FISHEYE": 16,
}
_SUPPORTED = [model for model in CAMERA_MODELS if model in MODELS]
_LARGEST_ID = 2**32 - 2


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
        if model not in _SUPPORTED and not skip_unknown:
            raise place.source.error(
                f"camera model {shown(model)} is not one of {', '.join(_SUPPORTED)}; to leave its images out of the "
                "objective, pass skip_unknown=True (--skip-unknown).",
                line,
            )
        if len(parameters) != CAMERA_MODELS.get(model, len(parameters)):
            raise place.source.error(f"{model} needs {CAMERA_MODELS[model]} parameters, not {len(parameters)}.", line)


def assemble(
    cameras: Cameras, images: Images, points: Points, places: list[Place], skip_unknown: bool, format: str
) -> Reconstruction:
    for ids, place, largest in zip(
        (cameras.ids, images.ids, points.ids), places, (_LARGEST_ID, _LARGEST_ID, 2**63 - 1)
    ):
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
        poses=images.poses[:, [4, 5, 6, 1, 2, 3, 0]],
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
    poses, counts = model.poses[:, [6, 3, 4, 5, 0, 1, 2]], np.diff(model.keypoint_starts)
    camera_ids, lengths = model.camera_ids[model.image_cameras], np.bincount(point, minlength=len(model.points))
    tracks = np.column_stack([model.image_ids[image], keypoint - model.keypoint_starts[image]])
    return (
        Cameras(model.camera_ids, model.camera_models, model.camera_sizes, model.camera_parameters),
        Images(model.image_ids, poses, camera_ids, model.image_names, counts, model.keypoints, point_ids),
        Points(model.point_ids, model.points, model.colors, model.errors, lengths, tracks),
    )
