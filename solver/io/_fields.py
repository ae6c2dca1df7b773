"""Checks a graph or a scene before it is written. Its fields are open to editing, and the writers trust them."""

from __future__ import annotations

import dataclasses
import os
from typing import Any

import numpy as np

from ._bundle import BALProblem, BundlerProblem, Reconstruction
from ._colmap import CAMERA_MODELS, LARGEST_ID
from ._factors import KINDS
from ._pose_graph import PoseGraph
from ._records import RECORDS, tag_of
from ._source import warn
from ._text import are_rotations

Data = PoseGraph | BALProblem | Reconstruction
_Table = tuple[str, int]  # Its name and its length.
_INT64 = np.iinfo(np.int64)


def _require(good: Any, cause: str) -> None:
    if not np.all(good):
        raise ValueError(f"Nothing was written, because {cause}.")


class _Fields:
    """A copy of a dataclass. Each method checks one field, and puts whole numbers into int64."""

    def __init__(self, data: Any, label: str = "{}") -> None:
        self.data, self._label = dataclasses.replace(data), label.format
        for field in dataclasses.fields(data):
            if field.type == "np.ndarray" and not isinstance(value := getattr(data, field.name), np.ndarray):
                raise TypeError(
                    f"Nothing was written, because {self._label(field.name)} is a {type(value).__name__}, not a NumPy "
                    "array."
                )

    def real(self, name: str, count: int | None, *row: int, may_be_absent: bool = False) -> int:
        """Requires `count` rows of this shape, or any number for None, and gives how many there are. A row that is
        absent is all NaN."""
        value = getattr(self.data, name)
        shape = (len(np.atleast_1d(value)) if count is None else count, *row)
        fits = value.shape == shape or value.shape[:1] == shape[:1] == (0,)
        _require(fits, f"{self._label(name)} has shape {value.shape}, where the other fields call for {shape}")
        setattr(self.data, name, value := value.reshape(shape))  # An empty table may have any shape.
        present = value[~np.isnan(value).all(1)] if may_be_absent and len(value) else value
        _require(np.isfinite(present), f"{self._label(name)} holds a number that is not finite")
        return shape[0]

    def poses(self, name: str, count: int | None, width: int, *, may_be_absent: bool = False) -> int:
        """As `real`, for poses, which have a quaternion if their width is 7."""
        count, value = self.real(name, count, width, may_be_absent=may_be_absent), getattr(self.data, name)
        if width == 7:
            rotations = are_rotations(np.nan_to_num(value[:, 3:], nan=1))
            _require(rotations, f"{self._label(name)} holds a quaternion that is zero or huge")
        return count

    def whole(self, name: str, count: int | None, *row: int, low: Any = 0, high: Any = _INT64.max, what: str) -> int:
        """As `real`, for whole numbers from `low` to `high`, which may differ between columns."""
        count, value = self.real(name, count, *row), getattr(self.data, name)
        if len(bad := value[(value < low) | (value > high) | (value % 1 != 0) | (value.dtype == bool)]):
            _require(False, f"{self._label(name)} holds {bad[0]}, which is not {what}")
        setattr(self.data, name, value.astype(np.int64))
        return count

    def ids(self, name: str, low: int = _INT64.min, high: int = _INT64.max) -> int:
        count = self.whole(name, None, low=low, high=high, what="a valid id")
        values, uses = np.unique(getattr(self.data, name), return_counts=True)
        _require(uses == 1, f"{name} holds {values[uses > 1][:1].tolist()} twice")
        return count

    def rows(self, name: str, count: int | None, tables: _Table | list[_Table], *, wraps: bool = False) -> int:
        """Row numbers in a table, or a column of them for each of a list. If it `wraps`, they may be negative."""
        row, tables = ([len(tables)], tables) if isinstance(tables, list) else ([], [tables])
        sizes = np.array([size for _, size in tables])
        what = "the number of a row of " + " or ".join(f"the {size} {table}" for table, size in dict(tables).items())
        return self.whole(name, count, *row, low=-sizes * wraps, high=sizes - 1, what=what)


def checked(data: Data) -> Data:
    """The data as the writers take it. Raises if its file would be unreadable, or would mean something else."""
    fields = _Fields(data)
    if isinstance(data, PoseGraph):
        _check_graph(fields)
    elif isinstance(data, Reconstruction):
        _check_model(fields)
    else:
        cameras, points = fields.real("cameras", None, 9), fields.real("points", None, 3)
        count = fields.real("pixels", fields.rows("observations", None, [("cameras", cameras), ("points", points)]), 2)
        if isinstance(data, BundlerProblem):
            fields.whole("keys", count, low=_INT64.min, what="a whole number")
            _check_colors(fields, points)
    return fields.data


def _pose_width(values: np.ndarray, dim: int) -> int:
    return 3 if dim == 2 else 6 if values.shape[1:] == (6,) else 7


def _check_graph(fields: _Fields) -> None:
    graph, sizes = fields.data, {}
    _require(graph.poses.shape[1:] in ((3,), (6,), (7,)), f"poses has shape {graph.poses.shape}, not (N, 3, 6 or 7)")
    dim = graph.dim
    sizes["poses"] = fields.poses("poses", fields.ids("ids"), _pose_width(graph.poses, dim), may_be_absent=True)
    sizes["landmarks"] = fields.real("landmarks", fields.ids("landmark_ids"), dim, may_be_absent=True)
    offsets = fields.poses("offsets", fields.ids("offset_ids"), 3 if dim == 2 else 7)
    _require(~np.isin(graph.landmark_ids, graph.ids), "ids and landmark_ids share an id")
    for name, row in (("fixed", ()), ("equivalent", (2,))):
        fields.whole(name, None, *row, low=_INT64.min, what="a valid id")
        absent = np.setdiff1d(getattr(graph, name), np.concatenate([graph.ids, graph.landmark_ids]))
        _require(not len(absent), f"{name} holds {absent[:1].tolist()}, which is the id of no pose or landmark")

    def check(fields: _Fields, kind: str, vertices: str, prefix: str) -> None:
        ends, values = KINDS[kind].ends, getattr(fields.data, prefix + "measurements")
        count = fields.rows(vertices, None, [(end, sizes[end]) for end in ends], wraps=True)
        record = RECORDS[tag_of(kind, dim, "g2o")]
        width = _pose_width(values, dim) if KINDS[kind].measures_pose else record.width
        fields.poses(prefix + "measurements", count, width)
        fields.real(prefix + "information", count, record.dof, record.dof)
        if record.ids > len(ends):
            fields.rows(prefix + "offsets", count, ("offsets", offsets), wraps=True)

    check(fields, "edges", "edges", "")
    check(fields, "sightings", "sightings", "sighting_")
    present, graph.factors = graph._all_factors(), dict(graph.factors)
    for kind in graph.factors.keys() & present:
        check(table := _Fields(present[kind], f"factors[{kind!r}].{{}}"), kind, "vertices", "")
        graph.factors[kind] = table.data


def _check_colors(fields: _Fields, count: int) -> None:
    fields.whole("colors", count, 3, high=255, what="a whole number from 0 to 255")


def _check_model(fields: _Fields) -> None:
    model = fields.data
    cameras, images = fields.ids("camera_ids", 0, LARGEST_ID), fields.ids("image_ids", 0, LARGEST_ID)
    for name, count in (("camera_models", cameras), ("camera_parameters", cameras), ("image_names", images)):
        _require(len(getattr(model, name)) == count, f"{name} does not have {count} entries, one for each id")
    model.image_names = [os.fspath(name) if isinstance(name, os.PathLike) else name for name in model.image_names]
    model.camera_parameters = [np.asarray(parameters, float) for parameters in model.camera_parameters]
    for row, (name, parameters) in enumerate(zip(model.camera_models, model.camera_parameters)):
        if name not in CAMERA_MODELS:
            warn(f"camera_models[{row}] is {name!r}, which is none of COLMAP's {', '.join(CAMERA_MODELS)}.")
        needed = CAMERA_MODELS.get(name, parameters.size)
        cause = f"camera_parameters[{row}] is not the {needed} finite numbers of {name!r}"
        _require(parameters.shape == (needed,) and np.isfinite(parameters).all(), cause)
    fields.whole("camera_sizes", cameras, 2, what="a whole number of pixels")
    fields.rows("image_cameras", images, ("cameras", cameras), wraps=True)
    fields.poses("poses", images, 7)
    points, keypoints = fields.real("points", fields.ids("point_ids", 0), 3), fields.real("keypoints", None, 2)
    fields.real("errors", points)
    _check_colors(fields, points)
    fields.whole("keypoint_starts", images + 1, high=keypoints, what=f"from 0 to the {keypoints} keypoints")
    starts = model.keypoint_starts
    in_order = starts[0] == 0 and starts[-1] == keypoints and (np.diff(starts) >= 0).all()
    _require(in_order, f"keypoint_starts does not rise from 0 to the {keypoints} keypoints")
    count = fields.rows("observations", None, [("images", images), ("points", points)])
    fields.rows("observed_keypoints", count, ("keypoints", keypoints))
    image, keypoint = model.observations[:, 0], model.observed_keypoints
    own = (starts[image] <= keypoint) & (keypoint < starts[image + 1])
    _require(own, "observed_keypoints gives an observation a keypoint of another image")
    _require(np.bincount(keypoint) < 2, "observed_keypoints gives two observations the same keypoint")
