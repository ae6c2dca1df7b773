"""COLMAP's rigs and frames: sensors that are mounted together, and the poses that they share."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from solver.lie import se3

from ._poses import from_group, to_group

SENSOR_TYPES = ("CAMERA", "IMU")  # In the order of their numbers.
CAMERA = 0
IDENTITY = (0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 1.0)


@dataclass(eq=False)
class Rigs:
    """R rigs of S sensors in all, and F frames: the moments at which a rig's sensors took D data.

    A frame's pose is not stored, since it follows from the pose of any of its images.

    Attributes:
        ids: (R,).
        sensors: (S, 3) the rig's id, the type (0 for a camera, 1 for an IMU) and the sensor's id. A rig's first
            sensor is its reference.
        sensor_poses: (S, 7) rig to sensor, as (x, y, z, qx, qy, qz, qw); NaN if unknown.
        frames: (F, 2) the frame's id and its rig's.
        data: (D, 4) the frame's id, the sensor's type and id, and the datum's id, which for a camera is an image's.
    """

    ids: np.ndarray
    sensors: np.ndarray
    sensor_poses: np.ndarray
    frames: np.ndarray
    data: np.ndarray

    @property
    def references(self) -> np.ndarray:
        """(S,) bool: each rig's first sensor."""
        return np.isin(np.arange(len(self.sensors)), np.unique(self.sensors[:, 0], return_index=True)[1])

    @property
    def ties_images(self) -> bool:
        """Whether any camera is mounted relative to another sensor. Otherwise each image is a frame of its own."""
        return bool(((self.sensors[:, 1] == CAMERA) & ~self.references).any())


class Mounts(NamedTuple):
    """Each image's row of the frames and of the sensors."""

    frame: np.ndarray
    sensor: np.ndarray


def mounts(rigs: Rigs, image_ids: np.ndarray, camera_ids: np.ndarray) -> Mounts:
    """For images with these ids and cameras. Raises ValueError if the rigs do not place one of them."""
    frames = {frame: (row, rig) for row, (frame, rig) in enumerate(rigs.frames.tolist())}
    sensors = {tuple(sensor): row for row, sensor in enumerate(rigs.sensors.tolist())}
    taken = {(image, camera): frame for frame, kind, camera, image in rigs.data.tolist() if kind == CAMERA}
    known, rows = np.isfinite(rigs.sensor_poses).all(1), []
    for image, camera in zip(image_ids.tolist(), camera_ids.tolist()):
        if taken.get((image, camera)) not in frames:
            raise ValueError(f"no frame holds image {image} of camera {camera}")
        frame, rig = frames[taken[image, camera]]
        if (sensor := sensors.get((rig, CAMERA, camera))) is None or not known[sensor]:
            raise ValueError(f"image {image} is in a frame of rig {rig}, which has no pose for its camera {camera}")
        rows.append((frame, sensor))
    return Mounts(*np.array(rows, np.int64).reshape(-1, 2).T)


def image_poses(rigs: Rigs, at: Mounts, frame_poses: np.ndarray) -> np.ndarray:
    """(I, 7) world to camera. A reference sensor's image has its frame's very numbers."""
    poses, mounted = frame_poses[at.frame], ~rigs.references[at.sensor]
    poses[mounted] = from_group(
        se3.compose(to_group(rigs.sensor_poses[at.sensor[mounted]]), to_group(poses[mounted])), 7
    )
    return poses


def frame_poses(rigs: Rigs, at: Mounts, poses: np.ndarray) -> np.ndarray:
    """(F, 7) world to rig: the inverse of `image_poses`. Raises ValueError if a frame's images disagree."""
    order = np.argsort(at.sensor, kind="stable")  # So a reference sensor's image comes first.
    frames, first = np.unique(at.frame[order], return_index=True)
    own, sensors = poses[order[first]], at.sensor[order[first]]
    mounted = ~rigs.references[sensors]
    own[mounted] = from_group(se3.between(to_group(rigs.sensor_poses[sensors[mounted]]), to_group(own[mounted])), 7)
    result = np.tile(IDENTITY, (len(rigs.frames), 1))
    result[frames] = own
    if (apart := poses_differ(image_poses(rigs, at, result), poses, 1e-9)).any():
        raise ValueError(
            f"the poses of the images in frame {rigs.frames[at.frame[apart.argmax()], 0]} do not fit its rig"
        )
    return result


def poses_differ(found: np.ndarray, given: np.ndarray, tolerance: float) -> np.ndarray:
    """(I,) bool: by more than that share of the given pose's largest entry."""
    a, b = to_group(found).numpy(), to_group(given).numpy()
    return np.abs(a - b).max((1, 2), initial=0) > tolerance * np.abs(b).max((1, 2), initial=1)


class Rigging(NamedTuple):
    """A scene's images as (S, 3, 4) `sensor_poses` after (F, 3, 4) `poses`, with each sensor's rig."""

    poses: Tensor
    at: Mounts
    sensor_poses: Tensor
    references: np.ndarray
    sensor_rigs: np.ndarray

    def with_baseline(self, images: np.ndarray) -> set[int]:
        """The rigs that took two of these images from different places in one frame, which shows a scene's scale."""
        frame, sensor = self.at.frame[images], self.at.sensor[images]
        centres = se3.inverse(self.sensor_poses)[:, :, 3].numpy()[sensor]
        _, first, place = np.unique(frame, return_index=True, return_inverse=True)
        return set(self.sensor_rigs[sensor[~np.isclose(centres, centres[first[place]]).all(1)]].tolist())
