"""The g2o and TORO formats. They differ only in their tags, so one file may mix them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from solver._messages import counted

from ._pose_graph import PoseGraph
from ._poses import widened
from ._source import Source, warn
from ._text import Lines, format_rows, require, require_rotations, shown


class Record(NamedTuple):
    """What follows a tag: ids, a value, and the upper triangle of an information matrix of `dof` rows."""

    role: str
    dim: int | None
    ids: int
    width: int = 0
    dof: int = 0
    toro: bool = False


RECORDS = {
    "VERTEX_SE2": Record("pose", 2, 1, 3),
    "EDGE_SE2": Record("edge", 2, 2, 3, 3),
    "VERTEX_SE3:QUAT": Record("pose", 3, 1, 7),
    "EDGE_SE3:QUAT": Record("edge", 3, 2, 7, 6),
    "VERTEX_XY": Record("landmark", 2, 1, 2),
    "EDGE_SE2_XY": Record("sighting", 2, 2, 2, 2),
    "VERTEX_TRACKXYZ": Record("landmark", 3, 1, 3),
    "EDGE_SE3_TRACKXYZ": Record("sighting", 3, 3, 3, 3),
    "PARAMS_SE3OFFSET": Record("offset", 3, 1, 7),
    "FIX": Record("fix", None, 1),
    "VERTEX2": Record("pose", 2, 1, 3, toro=True),
    "EDGE2": Record("edge", 2, 2, 3, 3, toro=True),
    "VERTEX3": Record("pose", 3, 1, 6, toro=True),
    "EDGE3": Record("edge", 3, 2, 6, 6, toro=True),
    "EQUIV": Record("equivalent", None, 2),
}
_TORO_ORDER = [0, 1, 4, 2, 5, 3]  # Where xx xy xθ yy yθ θθ stand in TORO's xx xy yy θθ xθ yθ.
_IDENTITY = np.eye(6)[np.triu_indices(6)]


class Rows(NamedTuple):
    lines: np.ndarray
    ids: np.ndarray
    values: np.ndarray
    triangles: np.ndarray

    def take(self, rows: np.ndarray) -> Rows:
        return Rows(*(column[rows] for column in self))


def _joined(parts: list[Rows]) -> Rows:
    rows = Rows(*map(np.concatenate, zip(*parts)))
    return rows if (np.diff(rows.lines) >= 0).all() else rows.take(np.argsort(rows.lines, kind="stable"))


def _parse(tag: str, lines: Lines) -> Rows:
    record, numbers = RECORDS[tag], lines.numbers
    if tag == "FIX":
        require(lines.counts > 0, lines.source, numbers, "FIX needs at least one id.")
        ids = lines.values("i")[:, None]
        return Rows(numbers.repeat(lines.counts), ids, np.empty((len(ids), 0)), np.empty((len(ids), 0)))
    if tag == "EDGE3" and (bare := lines.counts == 8).any():
        ids, reals = lines[bare].table("iiffffff", tag)
        return _joined([Rows(numbers[bare], ids, reals, np.tile(_IDENTITY, (len(ids), 1))), _parse(tag, lines[~bare])])
    ids, reals = lines.table("i" * record.ids + "f" * (record.width + record.dof * (record.dof + 1) // 2), tag)
    if record.width == 7:
        require_rotations(reals[:, 3:7], lines.source, numbers)
    return Rows(numbers, ids, reals[:, : record.width], reals[:, record.width :])


def _scan(source: Source, pieces: Iterable[Lines], skip_unknown: bool) -> dict[str, Rows]:
    found: dict[str, list[Rows]] = defaultdict(list)
    skipped: Counter[str] = Counter()
    for piece in pieces:
        by_tag: dict[bytes, list[int]] = defaultdict(list)
        for row, word in enumerate(piece.words(0, 1).texts()):
            by_tag[word].append(row)
        for word, rows in by_tag.items():
            spelling = word.decode(errors="replace")
            if (tag := spelling.upper()) in RECORDS:
                found[tag].append(_parse(tag, piece[np.array(rows)].words(1)))
            elif skip_unknown:
                skipped[shown(tag) if len(skipped) < 10 or shown(tag) in skipped else "others"] += len(rows)
            else:
                remedy = "to leave such records out, pass skip_unknown=True (--skip-unknown)"
                if {",", ";"} & set(spelling):
                    remedy = "separate fields with spaces"
                raise source.error(f"unknown record {shown(spelling)}; {remedy}.", piece.numbers[rows[0]])
    if skipped:
        listed = ", ".join(f"{count:,} x {tag}" for tag, count in skipped.items())
        warn(f"{source.path}: skipped {counted(skipped.total(), 'unknown record')} ({listed}).")
    return {tag: _joined(parts) for tag, parts in found.items()}


def _dimension(source: Source, records: dict[str, Rows]) -> int:
    tags = sorted((rows.lines[0], tag) for tag, rows in records.items() if RECORDS[tag].dim)
    if not tags:
        raise source.error("the file holds no vertices or edges.")
    dim = RECORDS[tags[0][1]].dim
    for line, tag in tags:
        if RECORDS[tag].dim != dim:
            raise source.error(f"{tag} does not fit the {dim}D graph that line {tags[0][0]} began.", line)
    assert dim is not None
    return dim


def _symmetric(triangles: np.ndarray) -> np.ndarray:
    size = int((2 * triangles.shape[1]) ** 0.5)
    place = np.empty((size, size), int)
    i, j = np.triu_indices(size)
    place[i, j] = place[j, i] = np.arange(len(i))
    return triangles.take(place, axis=1)


def _information_order(triangles: np.ndarray) -> str:
    """The order of EDGE2's six numbers under which more matrices are positive definite; in a tie, TORO's."""

    def definite(numbers: np.ndarray) -> int:
        a, b, c, d, e, f = numbers.T
        with np.errstate(all="ignore"):
            minor = a * d - b * b
            return int(((a > 0) & (minor > 0) & (f * minor - a * e * e - d * c * c + 2 * b * c * e > 0)).sum())

    return "g2o" if definite(triangles) > definite(triangles[:, _TORO_ORDER]) else "toro"


def _role(records: dict[str, Rows], role: str, dim: int) -> Rows:
    """All records of a role in the file's order, with 3D poses in one form."""
    tags = [tag for tag in records if RECORDS[tag].role == role]
    if not tags:
        usual = next(r for r in RECORDS.values() if r.role == role and (r.dim in (dim, None) or role == "offset"))
        reals = (np.empty((0, size)) for size in (usual.width, usual.dof * (usual.dof + 1) // 2))
        return Rows(np.empty(0, np.int64), np.empty((0, usual.ids), np.int64), *reals)
    width = max(RECORDS[tag].width for tag in tags)
    return _joined([records[tag]._replace(values=widened(records[tag].values, width)) for tag in tags])


def _vertices(source: Source, rows: Rows, *mentioned: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sorted ids that are declared or mentioned, and their values."""
    declared, first, place = np.unique(rows.ids[:, 0], return_index=True, return_inverse=True)
    same = (rows.values == rows.values[first[place]]).all(1)
    require(same, source, rows.lines, "id {} has other values on line {}.", rows.ids[:, 0], rows.lines[first[place]])
    ids = np.unique(np.concatenate([declared, *(m.ravel() for m in mentioned)]))
    values = np.full((len(ids), rows.values.shape[1]), np.nan)
    values[np.searchsorted(ids, declared)] = rows.values[first]
    return ids, values


def read_graph(source: Source, pieces: Iterable[Lines], skip_unknown: bool) -> PoseGraph:
    records = _scan(source, pieces, skip_unknown)
    dim, order = _dimension(source, records), None
    if (planar := records.get("EDGE2")) is not None:
        order = _information_order(planar.triangles)
        if order == "toro":
            records["EDGE2"] = planar._replace(triangles=planar.triangles[:, _TORO_ORDER])
        else:
            warn(f"{source.path}: EDGE2's information is read in g2o's order; in TORO's it is not positive definite.")
    vertices, edges, points, sightings, sensors, fixed, equivalent = (
        _role(records, role, dim) for role in ("pose", "edge", "landmark", "sighting", "offset", "fix", "equivalent")
    )
    ids, poses = _vertices(source, vertices, edges.ids, sightings.ids[:, 0])
    landmark_ids, landmarks = _vertices(source, points, sightings.ids[:, 1])
    offset_ids, offsets = _vertices(source, sensors)

    def check(rows: Rows, column: int, among: np.ndarray, present: bool, cause: str) -> None:
        require(np.isin(rows.ids[:, column], among) == present, source, rows.lines, cause, rows.ids[:, column])

    for rows, column in ((edges, 0), (edges, 1), (sightings, 0)):
        check(rows, column, points.ids, False, "id {} is a landmark, but a pose is needed here.")
    for rows, column in ((points, 0), (sightings, 1)):
        check(rows, column, ids, False, "id {} is a pose, so it cannot be a landmark too.")
    for rows, column in ((fixed, 0), (equivalent, 0), (equivalent, 1)):
        check(rows, column, np.concatenate([ids, landmark_ids]), True, "no vertex or edge has id {}.")
    if dim == 3:
        check(sightings, 2, offset_ids, True, "no PARAMS_SE3OFFSET has id {}.")
    return PoseGraph(
        ids=ids,
        poses=poses,
        edges=np.searchsorted(ids, edges.ids),
        measurements=edges.values,
        information=_symmetric(edges.triangles),
        landmark_ids=landmark_ids,
        landmarks=landmarks,
        sightings=np.column_stack([np.searchsorted(a, b) for a, b in zip((ids, landmark_ids), sightings.ids.T)]),
        sighting_measurements=sightings.values,
        sighting_information=_symmetric(sightings.triangles),
        sighting_offsets=np.searchsorted(offset_ids, sightings.ids[:, 2:].ravel()),
        offset_ids=offset_ids,
        offsets=offsets,
        fixed=np.unique(fixed.ids),
        equivalent=equivalent.ids,
        format="toro" if any(RECORDS[tag].toro for tag in records) else "g2o",
        information_order=order,
    )


def _triangles(matrices: np.ndarray) -> np.ndarray:
    i, j = np.triu_indices(matrices.shape[1])
    return matrices[:, i, j]


def graph_text(graph: PoseGraph, toro: bool) -> Iterator[bytes]:
    """Records that only one of the two formats has are written in both, so that nothing is lost."""
    tags = {r.role: tag for tag, r in RECORDS.items() if r.dim in (graph.dim, None) and r.toro <= toro}
    width, triangles = RECORDS[tags["pose"]].width, _triangles(graph.information)
    if tags["edge"] == "EDGE2":
        triangles = triangles[:, np.argsort(_TORO_ORDER)]
        if _information_order(triangles) != "toro":
            raise ValueError("These indefinite information matrices would be misread in a TORO file; write g2o.")
    if len(graph.offsets):
        yield from format_rows(tags["offset"], graph.offset_ids, graph.offsets)
    for role, ids, values in (
        ("pose", graph.ids, widened(graph.poses, width)),
        ("landmark", graph.landmark_ids, graph.landmarks),
    ):
        known = ~np.isnan(values).all(1)
        yield from format_rows(tags[role], ids[known], values[known])
    yield from format_rows(tags["edge"], graph.ids[graph.edges], widened(graph.measurements, width), triangles)
    ends = [graph.ids[graph.sightings[:, 0]], graph.landmark_ids[graph.sightings[:, 1]]]
    ends += [graph.offset_ids[graph.sighting_offsets]] if graph.dim == 3 else []
    yield from format_rows(tags["sighting"], *ends, graph.sighting_measurements, _triangles(graph.sighting_information))
    yield from format_rows("FIX", graph.fixed)
    yield from format_rows("EQUIV", graph.equivalent)
