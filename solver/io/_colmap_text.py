"""COLMAP's text files."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ._colmap import Cameras, Frame, Images, Place, Points, Rig, Sensor
from ._rigs import SENSOR_TYPES
from ._source import Source
from ._text import Lines, read_lines, require, shown

_FIELDS_BEFORE_NAME = 9
_EXTENSION = re.compile(rb"\.[A-Za-z]\w{1,4}$")
_IMAGE = re.compile(rb"\.(jpe?g|png|tiff?|bmp|webp|exr|p[bgp]m|jp2|gif|hei[cf]|dng)$", re.IGNORECASE)


def _each_line(source: Source, *, names: bool = False) -> Iterator[Lines]:
    for piece in read_lines(source, names=names):
        yield from piece.each()


def read_cameras(source: Source) -> tuple[Cameras, Place]:
    heads, models, parameters, numbers = [], [], [], []
    for line in _each_line(source):
        if line.counts[0] < 5:
            raise line.error("a camera needs an id, a model, a width, a height and parameters.")
        heads.append(line.read(line.firsts + [0, 2, 3], "i"))
        models.append(line.words(1, 2).text().upper())
        parameters.append(line.words(4).values("f"))
        numbers.append(line.numbers[0])
    whole = np.array(heads, np.int64).reshape(-1, 3)
    return Cameras(whole[:, 0], models, whole[:, 1:], parameters), Place(source, np.array(numbers))


def _uncommented(line: Lines) -> Lines:
    """A # begins a comment after keypoints or after an image's extension, and is otherwise part of its name."""
    if b"#" not in (text := line.texts()[0]):
        return line
    words, reals = text.split(), line.reals[line.firsts[0] :][: line.counts[0]]
    numeric = np.isfinite(reals).cumprod().sum()
    # A name may begin with numbers, as a date does. An image's line begins with an id, and keypoints with a pixel.
    in_name = numeric >= _FIELDS_BEFORE_NAME and reals[0].is_integer() and _EXTENSION.search(text)
    for count, word in enumerate(words):
        if word.startswith(b"#") and (not in_name if count == numeric else _IMAGE.search(words[count - 1])):
            return line.words(0, count)
    return line


def _is_image(line: Lines) -> bool:
    """Editors strip the empty line of an image without keypoints, so the order of lines cannot tell."""
    count = int(line.counts[0])
    if count <= 10:
        return count == 10
    # A name with spaces, or else keypoints, which end in an id.
    first, last = int(line.firsts[0]), int(line.firsts[0]) + count - 1
    return count < 64 and bool(np.isnan(line.reals[last]) and np.isfinite(line.reals[first : first + 9]).all())


def _keypoints(line: Lines) -> tuple[np.ndarray, np.ndarray]:
    values = line.values("f")
    if len(values) % 3:
        raise line.error(f"keypoints need 3 numbers each (x, y, point id), but the line has {len(values)}.")
    seen, ids = values[2::3] != 2.0**64, np.full(len(values) // 3, -1)  # Some writers print -1 as unsigned.
    ids[seen] = line.read(line.firsts[0] + 2 + 3 * np.flatnonzero(seen), "i")
    return values.reshape(-1, 3)[:, :2], ids


def read_images(source: Source) -> tuple[Images, Place]:
    heads, poses, names, numbers = [], [], [], []
    counts: list[int] = []
    keypoints, point_ids = [np.empty((0, 2))], [np.empty(0, np.int64)]
    for line in map(_uncommented, _each_line(source, names=True)):
        if counts and not counts[-1] and not _is_image(line):
            pixels, ids = _keypoints(line)
            keypoints.append(pixels)
            point_ids.append(ids)
            counts[-1] = len(ids)
            continue
        if (count := line.counts[0]) < 10:
            line.words(0, count - 1).values("f")  # A word that is no number is the likelier cause.
            raise line.error(f"an image needs 10 fields (id, quaternion, translation, camera, name), but has {count}.")
        heads.append(line.read(line.firsts + [0, 8], "i"))
        poses.append(line.words(1, 8).values("f"))
        names.append(line.words(9).text())
        numbers.append(line.numbers[0])
        counts.append(0)
    ids, cameras = np.array(heads, np.int64).reshape(-1, 2).T
    seen = np.array(counts, np.int64), np.concatenate(keypoints), np.concatenate(point_ids)
    return Images(ids, np.array(poses).reshape(-1, 7), cameras, names, *seen), Place(source, np.array(numbers))


def _point_rows(piece: Lines) -> tuple[np.ndarray, ...]:
    whole, reals = piece.words(0, 8).table("ifffiiif", "a point (id, position, colour, error)")
    tracks, counts = piece.words(8).values("i"), piece.counts - 8
    require(counts % 2 == 0, piece.source, piece.numbers, "a track needs pairs of numbers (image, keypoint).")
    return piece.numbers, whole[:, 0], reals[:, :3], whole[:, 1:], reals[:, 3], counts // 2, tracks.reshape(-1, 2)


def read_points(source: Source) -> tuple[Points, Place]:
    parts = list(map(_point_rows, read_lines(source))) or [_point_rows(Lines.of(source, b""))]
    numbers, *columns = map(np.concatenate, zip(*parts))
    return Points(*columns), Place(source, numbers)


class _Fields:
    """Reads the words of one line in turn."""

    def __init__(self, line: Lines, noun: str) -> None:
        self.line, self.noun, self.at = line, noun, 0

    def _next(self, count: int) -> Lines:
        self.at += count
        if self.at > self.line.counts[0]:
            raise self.line.error(f"the line ends within the {self.noun} that it promises.")
        return self.line.words(self.at - count, self.at)

    def numbers(self, kind: str, count: int = 1) -> list[Any]:
        return self._next(count).values(kind).tolist()

    def sensor(self) -> Sensor:
        if (kind := self._next(1).text().upper()) not in SENSOR_TYPES:
            raise self.line.error(f"the sensor type {shown(kind)} is not one of {', '.join(SENSOR_TYPES)}.")
        if not 0 <= (number := self.numbers("i")[0]) < 2**32:
            raise self.line.error(f"id {number} is out of range.")
        return SENSOR_TYPES.index(kind), number


def _read_records(source: Source, noun: str, parse: Callable[[_Fields], Any]) -> tuple[list[Any], Place]:
    records, numbers = [], []
    for line in _each_line(source):
        records.append(parse(fields := _Fields(line, noun)))
        if fields.at < line.counts[0]:
            raise line.error(f"the line goes on after the {noun} that it promises.")
        numbers.append(line.numbers[0])
    return records, Place(source, np.array(numbers, np.int64))


def _rig(fields: _Fields) -> Rig:
    rig = Rig(fields.numbers("i")[0], [], [])
    for index in range(*fields.numbers("i")):
        rig.sensors.append(fields.sensor())
        if index:
            rig.poses.append(fields.numbers("f", 7) if fields.numbers("i")[0] else None)
    return rig


def _frame(fields: _Fields) -> Frame:
    (frame, rig), pose = fields.numbers("i", 2), fields.numbers("f", 7)
    return Frame(frame, rig, pose, [(*fields.sensor(), *fields.numbers("i")) for _ in range(*fields.numbers("i"))])


def read_rigs(source: Source) -> tuple[list[Rig], Place]:
    return _read_records(source, "sensors", _rig)


def read_frames(source: Source) -> tuple[list[Frame], Place]:
    return _read_records(source, "pose and data", _frame)


def _line(*fields: object) -> bytes:
    return (" ".join(map(str, fields)) + "\n").encode(errors="surrogateescape")


def write_cameras(cameras: Cameras) -> Iterator[bytes]:
    yield b"# CAMERA_ID MODEL WIDTH HEIGHT PARAMS[]\n"
    for camera, model, size, parameters in zip(*cameras):
        yield _line(camera, model, *size.tolist(), *parameters.tolist())


def write_images(images: Images) -> Iterator[bytes]:
    yield b"# IMAGE_ID QW QX QY QZ TX TY TZ CAMERA_ID NAME\n# POINTS2D[] as (X Y POINT3D_ID)\n"
    for image, pose, camera, name, count, end in zip(*images[:5], images.counts.cumsum()):
        head = _line(image, *pose.tolist(), camera, name)
        line = _uncommented(Lines.of(Source("", 0), head))
        if re.search(r"[\r\n\0\ufeff]", name) or not _is_image(line) or line.words(9).text() != name:
            raise ValueError(f"The image name {name!r} cannot be kept in a text file; use format='colmap-binary'.")
        yield head
        x, y = images.keypoints[end - count : end].T.tolist()
        yield _line(*("{} {} {}".format(*row) for row in zip(x, y, images.point_ids[end - count : end].tolist())))


def write_points(points: Points) -> Iterator[bytes]:
    yield b"# POINT3D_ID X Y Z R G B ERROR TRACK[] as (IMAGE_ID POINT2D_IDX)\n"
    for point, position, color, error, length, end in zip(*points[:5], points.lengths.cumsum()):
        track = points.tracks[end - length : end].ravel().tolist()
        yield _line(point, *position.tolist(), *color.tolist(), float(error), *track)


def write_rigs(rigs: list[Rig]) -> Iterator[bytes]:
    yield b"# RIG_ID NUM_SENSORS REF_SENSOR_TYPE REF_SENSOR_ID SENSORS[] as (TYPE ID HAS_POSE [QW QX QY QZ TX TY TZ])\n"
    for rig, sensors, poses in rigs:
        mounts: list[Any] = [[]] + [[1, *pose] if pose else [0] for pose in poses]
        yield _line(
            rig, len(sensors), *(x for (kind, n), at in zip(sensors, mounts) for x in (SENSOR_TYPES[kind], n, *at))
        )


def write_frames(frames: list[Frame]) -> Iterator[bytes]:
    yield b"# FRAME_ID RIG_ID QW QX QY QZ TX TY TZ NUM_DATA_IDS DATA_IDS[] as (SENSOR_TYPE SENSOR_ID DATA_ID)\n"
    for frame, rig, pose, data in frames:
        yield _line(frame, rig, *pose, len(data), *(x for kind, *ids in data for x in (SENSOR_TYPES[kind], *ids)))
