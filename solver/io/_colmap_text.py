"""COLMAP's text files."""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np

from ._colmap import Cameras, Images, Place, Points
from ._source import Source
from ._text import Lines, read_lines, require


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
    for line in _each_line(source, names=True):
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


def read_rig_sizes(source: Source) -> Iterator[tuple[int, int | None]]:
    """Each rig's number of sensors, and its line."""
    for piece in read_lines(source):
        yield from zip(piece.words(0, 2).table("ii", "a rig")[0][:, 1].tolist(), piece.numbers.tolist())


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
        line = Lines.of(Source("", 0), head)
        if re.search(r"[\r\n\0\ufeff]|(^|\s)#", name) or not _is_image(line) or line.words(9).text() != name:
            raise ValueError(f"The image name {name!r} cannot be kept in a text file; use format='colmap-binary'.")
        yield head
        x, y = images.keypoints[end - count : end].T.tolist()
        yield _line(*("{} {} {}".format(*row) for row in zip(x, y, images.point_ids[end - count : end].tolist())))


def write_points(points: Points) -> Iterator[bytes]:
    yield b"# POINT3D_ID X Y Z R G B ERROR TRACK[] as (IMAGE_ID POINT2D_IDX)\n"
    for point, position, color, error, length, end in zip(*points[:5], points.lengths.cumsum()):
        track = points.tracks[end - length : end].ravel().tolist()
        yield _line(point, *position.tolist(), *color.tolist(), float(error), *track)
