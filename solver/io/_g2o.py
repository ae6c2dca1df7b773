"""The g2o, TORO and iSAM formats. They differ only in their tags, so one file may mix them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from solver._messages import counted

from ._factors import KINDS, Factors, warn_asymmetric
from ._pose_graph import PoseGraph
from ._poses import widened
from ._records import (
    NOISES,
    RECORDS,
    TORO_ORDER,
    information_order,
    symmetric,
    tag_of,
    to_information,
    to_sigmas,
    upper_triangles,
)
from ._source import Source, warn
from ._text import Lines, format_rows, require, require_rotations, shown

_LISTED_KINDS = 30  # Of skipped records. A file that is no graph at all would have one for each line.


class Rows(NamedTuple):
    lines: np.ndarray
    ids: np.ndarray
    values: np.ndarray
    noise: np.ndarray  # NaN where a line states none.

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
    columns = "i" * record.ids + "f" * record.width
    bare = (lines.counts == len(columns)) & (record.dof > 0)
    if bare.any() and not bare.all():
        return _joined([_parse(tag, lines[bare]), _parse(tag, lines[~bare])])
    ids, reals = lines.table(columns + "f" * (0 if bare.any() else record.noise_width), tag)
    if bare.any():
        reals = np.pad(reals, ((0, 0), (0, record.noise_width)), constant_values=np.nan)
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
                skipped[shown(tag) if len(skipped) < _LISTED_KINDS or shown(tag) in skipped else "others"] += len(rows)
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


def _read_noise(source: Source, records: dict[str, Rows], noise: str | None) -> str | None:
    """Turns every record's noise into information, by rows. Returns the order in which TORO's 2D edges held it."""
    stated = {tag: ~np.isnan(rows.noise[:, 0]) for tag, rows in records.items() if RECORDS[tag].dof}
    open_tags = [tag for tag in stated if RECORDS[tag].dialect != "g2o" and not RECORDS[tag].sigmas]
    if noise not in (None, "information") and not open_tags:
        warn(f"{source.path}: noise={noise!r} changes nothing, since the file's records define their own.")
    order, planar = None, [tag for tag in ("EDGE2", "EDGE") if tag in records]
    if planar and noise == "sqrt-information":  # Only iSAM writes roots, and it does so by rows.
        order = "g2o"
    elif planar and (order := information_order(np.concatenate([records[tag].noise for tag in planar]))) == "g2o":
        warn(f"{source.path}: {planar[0]}'s information is read in g2o's order; in TORO's it is not positive definite.")
    for tag, given in stated.items():
        record, rows = RECORDS[tag], records[tag]
        numbers, lines = rows.noise[given], rows.lines[given]
        if tag in open_tags and record.dialect == "isam" and noise is None and len(lines):
            raise source.error(
                f"nothing tells what the last {record.noise_width} numbers of {tag} are; pass noise= (--noise) with "
                f"one of {', '.join(NOISES)}. GTSAM's files hold a covariance, and iSAM's a square root.",
                lines[0],
            )
        meaning = "sigmas" if record.sigmas else noise if noise and tag in open_tags else "information"
        information = np.tile(upper_triangles(np.eye(record.dof)[None]), (len(given), 1))
        information[given] = to_information(
            numbers[:, TORO_ORDER] if tag in planar and order == "toro" else numbers, meaning
        )
        cause = f"the {meaning} of {tag} must be positive{'' if record.sigmas else ' definite'}, and within range."
        require(np.isfinite(information).all(1), source, rows.lines, cause)
        if not given.all():
            bare = counted(int((~given).sum()), f"{tag} record has", f"{tag} records have")
            warn(f"{source.path}: {bare} no information (first: line {rows.lines[~given][0]}); the identity is used.")
        records[tag] = rows._replace(noise=information)
    return order


def _separate_landmarks(source: Source, records: dict[str, Rows]) -> None:
    """iSAM and GTSAM number landmarks apart from poses. Where the two clash, the landmarks get new ids.

    In g2o's own files a clash is a mistake, so there each such id must have a vertex line of both kinds.
    """
    columns, declared = defaultdict[str, list[np.ndarray]](list), defaultdict[str, set[int]](set)
    for tag, rows in records.items():
        role = RECORDS[tag].role
        for end, column in zip(KINDS[role].ends if role in KINDS else [role] * 2, rows.ids.T):
            columns[end].append(column)
    if not (columns["poses"] and columns["landmarks"]):
        return
    taken, seen = np.concatenate(columns["poses"]), np.concatenate(columns["landmarks"])
    for tag, rows in records.items():
        if RECORDS[tag].role in ("poses", "landmarks"):
            declared[RECORDS[tag].role].update(rows.ids[:, 0].tolist())
    isam = any(RECORDS[tag].dialect == "isam" and RECORDS[tag].role != "edges" for tag in records)
    clashes = set(np.intersect1d(seen, taken).tolist())
    meant = (isam and not declared["landmarks"]) or clashes <= declared["poses"] & declared["landmarks"]
    shift = 10 ** len(str(int(taken.max()) - min(int(seen.min()), 0)))
    if clashes and meant and shift + max(int(seen.max()), 0) < 2**63:
        for column in columns["fixed"] + columns["equivalent"]:  # An id that both have is the pose's.
            column[np.isin(column, seen) & ~np.isin(column, taken)] += shift
        for column in columns["landmarks"]:
            column += shift
        warn(f"{source.path}: landmarks and poses share ids, so {shift} is added to every landmark's.")


def _role(records: dict[str, Rows], role: str, dim: int) -> Rows:
    """All records of a role in the file's order, with 3D poses in one form."""
    tags = [tag for tag in records if RECORDS[tag].role == role]
    if not tags:
        usual = RECORDS[tag_of(role, 3 if role == "offsets" else dim, "g2o")]
        reals = (np.empty((0, size)) for size in (usual.width, usual.noise_width))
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


def read_graph(source: Source, pieces: Iterable[Lines], skip_unknown: bool, noise: str | None) -> PoseGraph:
    records = _scan(source, pieces, skip_unknown)
    dim, order = _dimension(source, records), _read_noise(source, records, noise)
    _separate_landmarks(source, records)
    present = {"edges", "sightings", *(RECORDS[tag].role for tag in records)}
    measured = {name: _role(records, name, dim) for name in KINDS if name in present}
    ends = [(rows, column, end) for name, rows in measured.items() for column, end in enumerate(KINDS[name].ends)]
    declared = {role: _role(records, role, dim) for role in ("poses", "landmarks", "offsets")}
    ids, values = {}, {}
    for role, rows in declared.items():
        ids[role], values[role] = _vertices(source, rows, *(r.ids[:, column] for r, column, end in ends if end == role))

    def check(rows: Rows, column: int, among: np.ndarray, present: bool, cause: str) -> None:
        require(np.isin(rows.ids[:, column], among) == present, source, rows.lines, cause, rows.ids[:, column])

    for rows, column, end in ends:
        if end == "poses":
            check(rows, column, declared["landmarks"].ids, False, "id {} is a landmark, but a pose is needed here.")
    for rows, column, end in [(declared["landmarks"], 0, "landmarks"), *ends]:
        if end == "landmarks":
            check(rows, column, ids["poses"], False, "id {} is a pose, so it cannot be a landmark too.")
    fixed, equivalent = _role(records, "fixed", dim), _role(records, "equivalent", dim)
    known = np.concatenate([ids["poses"], ids["landmarks"]])
    if skip_unknown and not (held := np.isin(fixed.ids[:, 0], known)).all():  # It may name a skipped vertex.
        warn(f"{source.path}, line {fixed.lines[~held][0]}: skipped FIX of an id that no known vertex or edge has.")
        fixed = fixed.take(held)
    for rows, column in ((fixed, 0), (equivalent, 0), (equivalent, 1)):
        check(rows, column, known, True, "no vertex or edge has id {}.")
    factors = {}
    for name, rows in measured.items():
        vertices = np.column_stack([np.searchsorted(ids[end], at) for end, at in zip(KINDS[name].ends, rows.ids.T)])
        if (sensors := rows.ids[:, vertices.shape[1] :].ravel()).size:
            check(rows, -1, ids["offsets"], True, "no PARAMS_SE3OFFSET has id {}.")
        factors[name] = Factors(vertices, rows.values, symmetric(rows.noise), np.searchsorted(ids["offsets"], sensors))
    edges, sightings = factors.pop("edges"), factors.pop("sightings")
    # Converted noise is written as g2o, whose records cannot be converted a second time.
    toro = any(RECORDS[tag].dialect == "toro" for tag in records) and noise in (None, "information")
    return PoseGraph(
        ids=ids["poses"],
        poses=values["poses"],
        edges=edges.vertices,
        measurements=edges.measurements,
        information=edges.information,
        landmark_ids=ids["landmarks"],
        landmarks=values["landmarks"],
        sightings=sightings.vertices,
        sighting_measurements=sightings.measurements,
        sighting_information=sightings.information,
        sighting_offsets=sightings.offsets,
        offset_ids=ids["offsets"],
        offsets=values["offsets"],
        fixed=np.unique(fixed.ids),
        equivalent=equivalent.ids,
        format="toro" if toro else "g2o",
        information_order=order,
        factors=factors,
    )


def graph_text(graph: PoseGraph, dialect: str) -> Iterator[bytes]:
    ids = {"offsets": graph.offset_ids, "poses": graph.ids, "landmarks": graph.landmark_ids}
    for role in ids:
        tag, values = tag_of(role, graph.dim, dialect), getattr(graph, role)
        if (known := ~np.isnan(values).all(1)).any():
            values = widened(values, RECORDS[tag].width) if role == "poses" else values
            yield from format_rows(tag, ids[role][known], values[known])
    for name, factors in graph._all_factors().items():
        tag = tag_of(name, graph.dim, dialect)
        record, kind = RECORDS[tag], KINDS[name]
        ends = [ids[end][rows] for end, rows in zip(kind.ends, factors.vertices.T)]
        if record.ids > len(ends):
            ends.append(graph.offset_ids[factors.offsets])
        warn_asymmetric(name, factors.information, "upper")
        noise = (to_sigmas if record.sigmas else upper_triangles)(factors.information)
        if tag == "EDGE2":
            noise = noise[:, np.argsort(TORO_ORDER)]
            if information_order(noise) != "toro":
                raise ValueError("These indefinite information matrices would be misread in a TORO file; write g2o.")
        values = widened(factors.measurements, record.width) if kind.measures_pose else factors.measurements
        yield from format_rows(tag, *ends, values, noise)
    yield from format_rows("FIX", graph.fixed)
    yield from format_rows("EQUIV", graph.equivalent)
