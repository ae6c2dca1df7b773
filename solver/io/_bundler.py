"""Bundler's `.out` format, version 0.3."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np
import torch

from solver.lie import so3

from ._bundle import BundlerProblem
from ._source import Source
from ._text import Lines, format_rows, require

_LINES_PER_CAMERA, _LINES_PER_POINT = 5, 3
_ROUNDING = 1e-2  # How far RᵀR may be from the identity, for a rotation that was printed with few digits.


def _cameras(source: Source, numbers: np.ndarray, lines: np.ndarray) -> np.ndarray:
    """(I, 9) as in BAL, from (I, 5, 3) as in the file."""
    matrices, absent = numbers[:, 1:4], np.count_nonzero(numbers[:, 1:4], (1, 2)) == 0
    matrices[absent] = np.eye(3)
    with np.errstate(all="ignore"):
        proper = (np.abs(matrices @ matrices.swapaxes(1, 2) - np.eye(3)).max((1, 2)) < _ROUNDING) & (
            np.linalg.det(matrices) > 0
        )
    require(proper, source, lines[1::_LINES_PER_CAMERA], "the three rows from here on are not a rotation matrix.")
    turns = so3.log(so3.normalize(torch.from_numpy(matrices.copy()))).numpy()
    return np.column_stack([turns, numbers[:, 4], numbers[:, 0]]) * ~absent[:, None]


def _views(lines: Lines, cameras: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each point's number of views, and each view's camera and key, and pixel."""
    lengths = lines.words(0, 1).values("i")
    cause = "a list of {} views needs 4 numbers for each (camera, key, x, y), but has {} in all."
    require((lines.counts - 1) / 4 == lengths, lines.source, lines.numbers, cause, lengths, lines.counts - 1)
    firsts = (lines.firsts + 1 - 4 * (lengths.cumsum() - lengths)).repeat(lengths) + 4 * np.arange(lengths.sum())
    whole, at = lines.read(firsts[:, None] + [0, 1], "i"), lines.numbers.repeat(lengths)
    cause = f"camera index {{}} is out of range; the header allows 0 to {len(cameras) - 1}."
    require((whole[:, 0] >= 0) & (whole[:, 0] < len(cameras)), lines.source, at, cause, whole[:, 0])
    require(
        cameras[whole[:, 0], 6] != 0, lines.source, at, "camera {} sees a point, but is not registered.", whole[:, 0]
    )
    return lengths, whole, lines.read(firsts[:, None] + [2, 3], "f")


def read_bundler(source: Source, first: Lines, pieces: Iterator[Lines]) -> BundlerProblem:
    count, points = sizes = first[:1].table("ii", "a Bundler header (cameras, points)")[0][0].tolist()
    if min(sizes) < 1:
        raise first.error(f"a Bundler header needs two positive counts, but has {sizes}.")
    head, total, done = _LINES_PER_CAMERA * count, _LINES_PER_CAMERA * count + _LINES_PER_POINT * points, 0
    rows, row_lines, parts, cameras = [], [], [], np.empty((0, 9))
    for piece in itertools.chain([first[1:]], pieces):
        if extra := piece[total - done :]:
            raise extra.error(
                f"the file holds more than the header on line {first.numbers[0]} promises; check its counts."
            )
        lines, rest = piece[: max(head - done, 0)], piece[max(head - done, 0) :]
        rows.append(lines.table("fff", "each of a Bundler camera's five lines (f k1 k2; the rows of R; t)")[1])
        row_lines.append(lines.numbers)
        if done < head <= done + len(piece):
            cameras = _cameras(source, np.concatenate(rows).reshape(count, -1, 3), np.concatenate(row_lines))
        role = (max(done - head, 0) + np.arange(len(rest))) % _LINES_PER_POINT
        places, colors = (
            rest[role == 0].table("fff", "a point's position")[1],
            rest[role == 1].table("iii", "a colour")[0],
        )
        cause = "a colour is out of the range 0 to 255."
        require(np.all((colors >= 0) & (colors < 256), axis=1), source, rest[role == 1].numbers, cause)
        parts.append((places, colors, *_views(rest[role == 2], cameras)))
        done += len(piece)
    if done < total:
        raise source.error(
            f"the file ends after {done:,} of the {total:,} lines that its Bundler header promises for {count:,} "
            f"cameras and {points:,} points."
        )
    places, colors, lengths, whole, pixels = map(np.concatenate, zip(*parts))
    observations = np.column_stack([whole[:, 0], np.arange(points).repeat(lengths)])
    return BundlerProblem(cameras, places, observations, pixels, colors.astype(np.uint8), whole[:, 1])


def bundler_text(problem: BundlerProblem) -> Iterator[bytes]:
    yield f"# Bundle file v0.3\n{len(problem.cameras)} {len(problem.points)}\n".encode()
    cameras = problem.cameras
    matrices = problem.camera_from_world().numpy()[:, :, :3].reshape(-1, 9) * (cameras[:, 6:7] != 0)
    yield from format_rows("", np.column_stack([cameras[:, 6:], matrices, cameras[:, 3:6]]).reshape(-1, 3))
    order = np.argsort(problem.observations[:, 1], kind="stable")
    columns = (problem.observations[order, 0], problem.keys[order], *problem.pixels[order].T)
    views = map(" {} {} {} {}".format, *(column.tolist() for column in columns))
    lengths = np.bincount(problem.observations[:, 1], minlength=len(problem.points)).tolist()
    for place, color, length in zip(problem.points.tolist(), problem.colors.tolist(), lengths):
        yield "{} {} {}\n{} {} {}\n{}{}\n".format(
            *place, *color, length, "".join(itertools.islice(views, length))
        ).encode()
