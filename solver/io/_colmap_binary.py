"""COLMAP's binary files. Every count is checked against the bytes that are left before it is used."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from ._colmap import CAMERA_MODELS, Cameras, Frame, Images, Place, Points, Rig
from ._rigs import SENSOR_TYPES
from ._source import FormatError, Source

# Unsigned 64-bit fields are read as signed, which turns COLMAP's "no point" into -1.
_COUNT, _CAMERA, _IMAGE = struct.Struct("<Q"), struct.Struct("<Iiqq"), struct.Struct("<I7dI")
_PAIR, _SENSOR, _DATUM = struct.Struct("<II"), struct.Struct("<iI"), struct.Struct("<iIq")
_FLAG, _POSE, _FRAME = struct.Struct("<?"), struct.Struct("<7d"), struct.Struct("<II7dI")
_KEYPOINT = np.dtype([("pixel", "<f8", 2), ("point", "<i8")])
_POINT = np.dtype([("id", "<i8"), ("position", "<f8", 3), ("color", "u1", 3), ("error", "<f8"), ("length", "<i8")])


class _Cursor:
    def __init__(self, source: Source, noun: str) -> None:
        self.source, self.noun, self.at = source, noun, 0
        self.data = b"".join(source.blocks())

    def truncated(self) -> FormatError:
        return self.source.error(
            f"the file ends at byte {len(self.data):,}, within the {self.noun} that it promises from byte {self.at:,} "
            "on; it is truncated, or a count is wrong."
        )

    def skip(self, size: int) -> int:
        if not 0 <= size <= len(self.data) - self.at:
            raise self.truncated()
        self.at += size
        return self.at - size

    def unpack(self, layout: struct.Struct) -> tuple[Any, ...]:
        return layout.unpack_from(self.data, self.skip(layout.size))

    def records(self, smallest: int) -> range:
        (count,) = self.unpack(_COUNT)
        if count * smallest > len(self.data) - self.at:
            raise self.truncated()
        return range(count)

    def array(self, dtype: np.dtype, count: int) -> np.ndarray:
        return np.frombuffer(self.data, dtype, count, self.skip(count * dtype.itemsize))

    def sensor(self, layout: struct.Struct) -> Any:
        fields = self.unpack(layout)
        if not 0 <= fields[0] < len(SENSOR_TYPES):
            raise self.source.error(f"the sensor before byte {self.at:,} has the unknown type {fields[0]}.")
        return fields

    def name(self) -> str:
        start = self.skip(self.data.find(b"\0", self.at) - self.at)
        return self.data[start : self.skip(1)].decode(errors="surrogateescape")

    def finish(self, ids: np.ndarray, finite: np.ndarray) -> Place:
        if self.at != len(self.data):
            raise self.source.error(f"the {self.noun} end at byte {self.at:,}, but the file goes on.")
        place = Place(self.source)
        place.require(finite, "the record with id {} holds a number that is not finite.", ids)
        return place


def read_cameras(source: Source) -> tuple[Cameras, Place]:
    cursor, names = _Cursor(source, "cameras"), list(CAMERA_MODELS)
    heads, models, parameters = [], [], []
    for _ in cursor.records(_CAMERA.size):
        camera, model, *size = cursor.unpack(_CAMERA)
        if not 0 <= model < len(names):
            raise source.error(f"camera {camera} has the unknown model number {model}, so its length is unknown.")
        heads.append([camera, *size])
        models.append(names[model])
        parameters.append(cursor.array(np.dtype("<f8"), CAMERA_MODELS[names[model]]).astype(float))
    whole = np.array(heads, np.int64).reshape(-1, 3)
    place = cursor.finish(whole[:, 0], np.array([np.isfinite(p).all() for p in parameters], bool))
    return Cameras(whole[:, 0], models, whole[:, 1:], parameters), place


def read_images(source: Source) -> tuple[Images, Place]:
    cursor = _Cursor(source, "images")
    heads, names, seen = [], [], []
    for _ in cursor.records(_IMAGE.size):
        heads.append(cursor.unpack(_IMAGE))
        names.append(cursor.name())
        seen.append(cursor.array(_KEYPOINT, *cursor.unpack(_COUNT)))
    table, keypoints = np.array(heads).reshape(-1, 9), np.concatenate([np.empty(0, _KEYPOINT), *seen])
    (ids, cameras), counts = table[:, [0, 8]].astype(np.int64).T, np.array(list(map(len, seen)), np.int64)
    place = cursor.finish(
        ids, np.isfinite(table).all(1) & np.array([np.isfinite(k["pixel"]).all() for k in seen], bool)
    )
    pixels, points = keypoints["pixel"].astype(float), keypoints["point"].astype(np.int64)
    return Images(ids, table[:, 1:8], cameras, names, counts, pixels, points), place


def _head_bytes(lengths: np.ndarray) -> np.ndarray:
    """Which bytes of a run of points belong to their fixed parts, and not to their tracks."""
    sizes = np.column_stack([np.full(len(lengths), _POINT.itemsize), 8 * lengths])
    return np.tile([True, False], len(lengths)).repeat(sizes.ravel())


def read_points(source: Source) -> tuple[Points, Place]:
    cursor, found = _Cursor(source, "points"), []
    for _ in cursor.records(_POINT.itemsize):
        (length,) = _COUNT.unpack_from(cursor.data, cursor.skip(_POINT.itemsize) + _POINT.itemsize - _COUNT.size)
        cursor.skip(8 * length)
        found.append(length)
    lengths = np.array(found, np.int64)
    body, mask = np.frombuffer(cursor.data, np.uint8)[_COUNT.size : cursor.at], _head_bytes(lengths)
    heads, tracks = body[mask].view(_POINT), body[~mask].view("<u4").reshape(-1, 2).astype(np.int64)
    ids, positions, errors = heads["id"].astype(np.int64), heads["position"].astype(float), heads["error"].astype(float)
    place = cursor.finish(ids, np.isfinite(positions).all(1) & np.isfinite(errors))
    return Points(ids, positions, heads["color"].astype(np.int64), errors, lengths, tracks), place


def read_rigs(source: Source) -> tuple[list[Rig], Place]:
    cursor, rigs = _Cursor(source, "rigs"), []
    for _ in cursor.records(_PAIR.size):
        number, count = cursor.unpack(_PAIR)
        rigs.append(rig := Rig(number, [], []))
        for index in range(count):
            rig.sensors.append(cursor.sensor(_SENSOR))
            if index:
                rig.poses.append(cursor.unpack(_POSE) if cursor.unpack(_FLAG)[0] else None)
    finite = [all(np.isfinite(pose).all() for pose in rig.poses if pose) for rig in rigs]
    return rigs, cursor.finish(np.array([rig.id for rig in rigs]), np.array(finite, bool))


def read_frames(source: Source) -> tuple[list[Frame], Place]:
    cursor, frames = _Cursor(source, "frames"), []
    for _ in cursor.records(_FRAME.size):
        frame, rig, *pose, count = cursor.unpack(_FRAME)
        frames.append(Frame(frame, rig, pose, [cursor.sensor(_DATUM) for _ in range(count)]))
    finite = [np.isfinite(frame.pose).all() for frame in frames]
    return frames, cursor.finish(np.array([frame.id for frame in frames]), np.array(finite, bool))


def write_rigs(rigs: list[Rig]) -> Iterator[bytes]:
    yield _COUNT.pack(len(rigs))
    for rig in rigs:
        yield _PAIR.pack(rig.id, len(rig.sensors)) + b"".join(_SENSOR.pack(*sensor) for sensor in rig.sensors[:1])
        for sensor, pose in zip(rig.sensors[1:], rig.poses):
            yield _SENSOR.pack(*sensor) + _FLAG.pack(pose is not None) + (_POSE.pack(*pose) if pose else b"")


def write_frames(frames: list[Frame]) -> Iterator[bytes]:
    yield _COUNT.pack(len(frames))
    for frame, rig, pose, data in frames:
        yield _FRAME.pack(frame, rig, *pose, len(data)) + b"".join(_DATUM.pack(*datum) for datum in data)


def write_cameras(cameras: Cameras) -> Iterator[bytes]:
    yield _COUNT.pack(len(cameras.ids))
    for camera, model, size, parameters in zip(*cameras):
        if model not in CAMERA_MODELS:
            raise ValueError(f"The number of camera model {model!r} is not known; use format='colmap-text'.")
        yield _CAMERA.pack(camera, list(CAMERA_MODELS).index(model), *size) + parameters.astype("<f8").tobytes()


def write_images(images: Images) -> Iterator[bytes]:
    keypoints = np.empty(len(images.keypoints), _KEYPOINT)
    keypoints["pixel"], keypoints["point"] = images.keypoints, images.point_ids
    yield _COUNT.pack(len(images.ids))
    for image, pose, camera, name, count, end in zip(*images[:5], images.counts.cumsum()):
        if "\0" in name:
            raise ValueError(f"The image name {name!r} holds a NUL character, which COLMAP's files cannot.")
        yield _IMAGE.pack(image, *pose, camera) + name.encode(errors="surrogateescape") + b"\0" + _COUNT.pack(count)
        yield keypoints[end - count : end].tobytes()


def write_points(points: Points) -> Iterator[bytes]:
    heads, mask = np.empty(len(points.ids), _POINT), _head_bytes(points.lengths)
    for name, column in zip(_POINT.names or (), points):
        heads[name] = column
    body = np.empty(len(mask), np.uint8)
    body[mask], body[~mask] = heads.view(np.uint8), points.tracks.astype("<u4").ravel().view(np.uint8)
    yield _COUNT.pack(len(heads))
    yield body.tobytes()
