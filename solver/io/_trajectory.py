"""Trajectories in the text formats of the TUM RGB-D and KITTI odometry benchmarks."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from solver.core import Array
from solver.geometry import SE2, SE3, Variable
from solver.lie import se3, so3

from ._output import compression_by_name, format_by_name, write_file
from ._pose_graph import PoseGraph
from ._poses import from_group, to_group
from ._source import MAX_BYTES, PathLike, Source
from ._text import format_rows, read_lines, require

_FORMATS = ("tum", "kitti")
_ROWS = {8: "a TUM pose (time x y z qx qy qz qw)", 12: "a KITTI pose (a 3 x 4 matrix, row by row)"}
_SLACK = 0.02  # By which a rotation that was printed with two decimals can miss being one.
# A w and then an x under one prefix, as in "w x", "rw(1) rx(1)" or EuRoC's "q_RS_w [], q_RS_x []"; "q0 q1" or "qr qi",
# whose first is the scalar by convention; or "wxyz". "w x h" is an image's size.
_SCALAR_FIRST = re.compile(
    rb"(?<![\w.])(?:([\w.]*)w[\W\d]+\1x(?!\W+\1h\b)|(q_?)(?:0\W+\2[1]|r\W+\2i)|\w*wxyz)\b", re.IGNORECASE
)
_TUM_COLUMNS = re.compile(rb"^\W*timestamp\W+tx\W+ty\W+tz\W+qx\W+qy\W+qz\W+qw\W*$", re.IGNORECASE)


class _Source(Source):
    """Keeps the file's first block, since `read_lines` drops the comment that names the columns."""

    head = b""

    def blocks(self) -> Iterator[bytes]:
        for block in super().blocks():
            self.head = self.head or block
            yield block


def _scalar_first(comments: list[bytes]) -> int | None:
    """The number of a line that names the quaternion's columns with w first, unless one names TUM's own."""
    if any(_TUM_COLUMNS.search(line) for line in comments):
        return None
    return next((number for number, line in enumerate(comments, 1) if _SCALAR_FIRST.search(line)), None)


def read_trajectory(path: PathLike, *, max_bytes: int = MAX_BYTES) -> tuple[Array, Tensor | None]:
    """The poses of a TUM or KITTI file, as a float64 array of SE3, and their (N,) times, which KITTI does not have.

    The format is told by the number of columns. Rotations are normalised.
    """
    source, width, rows, numbers = _Source(str(path), max_bytes), 0, [], []
    for lines in read_lines(source):
        if (width := width or int(lines.counts[0])) not in _ROWS:
            lines[:1].values("f")  # A word that is no number is the likelier cause.
            raise lines.error(f"this line has {width} numbers, but {_ROWS[8]} has 8, and {_ROWS[12]} 12.")
        rows.append(lines.table("f" * width, _ROWS[width])[1])
        numbers.append(lines.numbers)
    if not rows:
        raise source.error("the file holds no poses.")
    table, places = np.concatenate(rows), np.concatenate(numbers)
    if width == 8:
        if line := _scalar_first(source.head.splitlines()[: places[0] - 1]):
            raise source.error(
                f"this comment puts the quaternion's w first; reorder the columns as in {_ROWS[8]}.", line
            )
        length = np.linalg.norm(table[:, 4:].clip(-1e9, 1e9), axis=1)
        cause = f"the quaternion has length {{:g}}, and not 1; check that this is {_ROWS[8]}."
        require(np.abs(length - 1) < _SLACK, source, places, cause, length)
        return Array(SE3, to_group(table[:, 1:])[None]), torch.from_numpy(table[:, 0].copy())
    matrices = torch.from_numpy(table).view(-1, 3, 4)
    poses = se3.normalize(matrices)
    cause = f"the matrix is not a rotation and a position; check that this is {_ROWS[12]}."
    require(((poses - matrices).abs().amax((1, 2)) < _SLACK).numpy(), source, places, cause)
    return Array(SE3, poses[None]), None


def write_trajectory(
    path: PathLike,
    poses: Variable | Tensor | np.ndarray | Sequence[Variable | Tensor | np.ndarray] | PoseGraph,
    times: Tensor | np.ndarray | Sequence[float] | None = None,
    *,
    format: str | None = None,
) -> None:
    """Writes poses from the body to the world, as `format` "tum" or "kitti".

    By default a name ending in .tum or .kitti decides, and otherwise it is "tum" if there are times.
    `poses` is an array or a sequence of SE2 or SE3 with a batch of one, their (N, 4) or (N, 3, 4) tensor, (N, 4, 4)
    matrices, a list of the rows of those, or a `PoseGraph`. Planar poses lie at z = 0.
    Without `times`, those of a TUM file count the poses.
    """
    named = [suffix[1:] for suffix in map(str.lower, Path(path).suffixes) if suffix[1:] in _FORMATS]  # As in a.tum.txt.
    format = format_by_name(path, format, _FORMATS, named[-1] if named else "kitti" if times is None else "tum")
    if format not in _FORMATS:
        raise ValueError(f"A trajectory's format is 'tum' or 'kitti', not {format!r}.")
    spatial = _spatial(_stacked(poses).detach().cpu().double())
    stamps = np.arange(len(spatial), dtype=float) if times is None else _stamps(times)
    if stamps.shape != (len(spatial),):
        raise ValueError(f"times must hold one number for each of the {len(spatial)} poses, not {stamps.shape}.")
    if not (finite := spatial.isfinite().flatten(1).all(1).numpy() & np.isfinite(stamps)).all():
        raise ValueError(f"Pose {finite.argmin()}, or its time, is not finite; leave it out.")
    columns = (stamps, from_group(spatial, 7)) if format == "tum" else (spatial.numpy(),)
    write_file(path, format_rows("", *columns), compression_by_name(path))


def _stamps(times: Any) -> np.ndarray:
    if not isinstance(times, Tensor) and (times := np.array(times)).dtype.kind not in "biuf":
        raise ValueError(f"times must be numbers of seconds, not {times.dtype}; convert dates to Unix times.")
    given = torch.as_tensor(times).detach().cpu()
    if given.dtype is torch.float32 and given.numel():
        resolution = given.abs().max() * torch.finfo(given.dtype).eps
        steps = given.flatten().sort().values.diff()
        if resolution > 1 or (len(steps) and resolution > steps.median()):
            raise ValueError("float32 cannot tell times as large as these apart; keep them in float64 throughout.")
    # Whole nanoseconds need all their 64 bits.
    return (given.double() if given.is_floating_point() or given.dtype is torch.bool else given).numpy()


def _stacked(poses: Any) -> Tensor:
    if isinstance(poses, Tensor):
        return poses
    if isinstance(poses, np.ndarray):
        return torch.from_numpy(poses.copy())
    if isinstance(poses, PoseGraph):
        return to_group(poses.poses)
    parts = [poses] if isinstance(poses, Variable) else list(poses)
    if parts and all(isinstance(part, (Tensor, np.ndarray)) for part in parts):
        if len(shapes := {tuple(part.shape) for part in parts}) > 1:
            raise ValueError(f"A trajectory's poses all have one shape, but these have {sorted(shapes)}.")
        return torch.stack([_stacked(part).squeeze(0) for part in parts])
    for part in parts:
        kind = part.kind if isinstance(part, Array) else type(part)
        if not issubclass(kind, (SE2, SE3)):
            raise ValueError(f"A trajectory's poses are th.SE2 or th.SE3, but got {kind.__name__}.")
        if part.shape[0] != 1:
            raise ValueError(
                f"A file holds one trajectory, but {part.name!r} has a batch of {part.shape[0]}; index it."
            )
    tensors = [part.tensor[0] if isinstance(part, Array) else part.tensor for part in parts]
    if len({tensor.ndim for tensor in tensors}) > 1:
        raise ValueError("A trajectory's poses are all th.SE2 or all th.SE3, but these are mixed.")
    return torch.cat(tensors or [torch.empty(0)])


def _spatial(poses: Tensor) -> Tensor:
    if not len(poses) or poses.shape[1:] not in ((4,), (3, 4), (4, 4)):
        raise ValueError(
            f"A trajectory is one or more poses, (N, 4), (N, 3, 4) or (N, 4, 4), but has {tuple(poses.shape)}."
        )
    if poses.shape[1:] == (4, 4):
        if len(bad := ((poses[:, 3] - poses.new_tensor([0, 0, 0, 1])).abs() >= _SLACK).nonzero()):
            raise ValueError(f"The last row of pose {int(bad[0, 0])} is not (0, 0, 0, 1); is its matrix transposed?")
        poses = poses[:, :3]
    error = poses[:, 2:].norm(dim=1) - 1 if poses.ndim == 2 else (se3.normalize(poses.nan_to_num(0, 0, 0)) - poses)
    if len(bad := (error.abs() >= _SLACK).nonzero()):
        raise ValueError(
            f"Pose {int(bad[0, 0])} holds no rotation. A tensor of poses is (N, 4), with x, y, cos and sin, or "
            "(N, 3, 4), with a rotation matrix and a position."
        )
    if poses.ndim == 3:
        return poses
    turn = torch.nn.functional.pad(torch.atan2(poses[:, 3:], poses[:, 2:3]), (2, 0))
    return se3.from_parts(so3.exp(turn), torch.nn.functional.pad(poses[:, :2], (0, 1)))
