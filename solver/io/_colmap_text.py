"""COLMAP's text files."""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np

from ._colmap import Cameras, Images, Place, Points
from ._source import Source
from ._text import NUMBER, Lines, read_lines, require

_SPACED_COMMENT = re.compile(r"#(?<!\S#).*")  # A file name may hold a #.
_WORD = re.compile(r"[^\W\d_]", re.UNICODE)


def _each_line(source: Source, *comment: re.Pattern[str]) -> Iterator[tuple[str, int]]:
    for piece in read_lines(source, *comment):
        yield from zip(piece.text, piece.numbers.tolist())


def read_cameras(source: Source) -> tuple[Cameras, Place]:
    heads, models, parameters, numbers = [], [], [], []
    for line, number in _each_line(source):
        words = line.split()
        if len(words) < 5:
            raise source.error("a camera needs an id, a model, a width, a height and parameters.", number)
        heads.append(" ".join([words[0], *words[2:4]]))
        models.append(words[1].upper())
        parameters.append(Lines(source, [" ".join(words[4:])], np.array([number])).values("f"))
        numbers.append(number)
    whole = Lines(source, heads, np.array(numbers)).table("iii", "a camera")[0]
    return Cameras(whole[:, 0], models, whole[:, 1:], parameters), Place(source, np.array(numbers))


def _is_image(line: str) -> bool:
    """Editors strip the empty line of an image without keypoints, so the order of lines cannot tell."""
    words = line.split(None, 10)
    return len(words) == 10 or (len(words) > 10 and len(line) < 4096 and _is_name(line.rsplit(None, 1)[1]))


def _is_name(word: str) -> bool:
    return not NUMBER.fullmatch(word) and bool(_WORD.search(word)) and word.lower().lstrip("+-") not in ("nan", "inf")


def _keypoints(lines: Lines) -> tuple[np.ndarray, np.ndarray]:
    values = lines.values("f")
    if len(values) % 3:
        cause = f"keypoints need 3 numbers each (x, y, point id), but the line has {len(values)}."
        raise lines.source.error(cause, lines.numbers[0])
    ids = values[2::3]
    if ((ids != ids.round()) | (np.abs(ids) >= 2**53)).any():  # Read them again, exactly.
        words = ["-1" if word == str(2**64 - 1) else word for word in lines.text[0].split()[2::3]]
        ids = Lines(lines.source, [" ".join(words)], lines.numbers).values("i")
    return values.reshape(-1, 3)[:, :2], ids.astype(np.int64)


def read_images(source: Source) -> tuple[Images, Place]:
    heads, names, numbers, counts = [], [], [], []
    keypoints, point_ids = [np.empty((0, 2))], [np.empty(0, np.int64)]
    for line, number in _each_line(source, _SPACED_COMMENT):
        if counts and not counts[-1] and not _is_image(line):
            pixels, ids = _keypoints(Lines(source, [line], np.array([number])))
            keypoints.append(pixels)
            point_ids.append(ids)
            counts[-1] = len(ids)
            continue
        *head, name = line.split(None, 9)
        if len(head) < 9:
            cause = f"an image needs 10 fields (id, quaternion, translation, camera, name), but has {len(head) + 1}."
            raise source.error(cause, number)
        heads.append(" ".join(head))
        names.append(name)
        numbers.append(number)
        counts.append(0)
    whole, poses = Lines(source, heads, np.array(numbers)).table("ifffffffi", "an image")
    seen = np.array(counts, np.int64), np.concatenate(keypoints), np.concatenate(point_ids)
    return Images(whole[:, 0], poses, whole[:, 1], names, *seen), Place(source, np.array(numbers))


def _point_rows(piece: Lines) -> tuple[np.ndarray, ...]:
    words = [line.split(None, 8) for line in piece.text]
    heads = Lines(piece.source, [" ".join(row[:8]) for row in words], piece.numbers)
    tails = Lines(piece.source, [row[8] if len(row) > 8 else "" for row in words], piece.numbers)
    whole, reals = heads.table("ifffiiif", "a point (id, position, colour, error)")
    tracks, counts = tails.values("i"), tails.counts()
    require(counts % 2 == 0, piece.source, piece.numbers, "a track needs pairs of numbers (image, keypoint).")
    return piece.numbers, whole[:, 0], reals[:, :3], whole[:, 1:], reals[:, 3], counts // 2, tracks.reshape(-1, 2)


def read_points(source: Source) -> tuple[Points, Place]:
    parts = list(map(_point_rows, read_lines(source))) or [_point_rows(Lines(source, [], np.empty(0, np.int64)))]
    numbers, *columns = map(np.concatenate, zip(*parts))
    return Points(*columns), Place(source, numbers)


def read_rig_sizes(source: Source) -> Iterator[tuple[int, int | None]]:
    """Each rig's number of sensors, and its line."""
    for line, number in _each_line(source):
        head = Lines(source, [" ".join(line.split()[:2])], np.array([number]))
        yield int(head.table("ii", "a rig")[0][0, 1]), number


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
        text = head.decode(errors="surrogateescape")[:-1]
        if not name or name != name.strip() or re.search(r"[\r\n\0\ufeff]|\s#", text) or not _is_image(text):
            raise ValueError(f"The image name {name!r} cannot be kept in a text file; use format='colmap-binary'.")
        yield head
        x, y = images.keypoints[end - count : end].T.tolist()
        yield _line(*("{} {} {}".format(*row) for row in zip(x, y, images.point_ids[end - count : end].tolist())))


def write_points(points: Points) -> Iterator[bytes]:
    yield b"# POINT3D_ID X Y Z R G B ERROR TRACK[] as (IMAGE_ID POINT2D_IDX)\n"
    for point, position, color, error, length, end in zip(*points[:5], points.lengths.cumsum()):
        track = points.tracks[end - length : end].ravel().tolist()
        yield _line(point, *position.tolist(), *color.tolist(), float(error), *track)
