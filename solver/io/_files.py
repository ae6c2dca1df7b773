"""Chooses the reader by a file's content, and the writer by the data and the file's name."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from . import _colmap_binary, _colmap_text
from ._bal import bal_text, read_bal
from ._bundle import BALProblem, BundlerProblem, Reconstruction
from ._bundler import bundler_text, read_bundler
from ._colmap import assemble, attach_rigs, disassemble, rig_tables
from ._fields import Data, checked
from ._foreign import foreign_table
from ._g2o import graph_text, read_graph
from ._output import SUFFIXES, compression_by_name, format_by_name, write_file, write_folder
from ._pose_graph import PoseGraph
from ._records import NOISES
from ._source import MAX_BYTES, FormatError, PathLike, Source
from ._text import read_lines

FORMATS = {
    "g2o": PoseGraph,
    "toro": PoseGraph,
    "bal": BALProblem,
    "bundler": BundlerProblem,
    "colmap-binary": Reconstruction,
    "colmap-text": Reconstruction,
}
# Where a folder holds both forms, COLMAP reads the binary one.
_FORMS: dict[str, tuple[str, Any]] = {"colmap-binary": (".bin", _colmap_binary), "colmap-text": (".txt", _colmap_text)}
_PARTS = ("cameras", "images", "points3D")
_PACKED = ("", *SUFFIXES.values())
_MODEL_FILES = ["".join(name) for name in itertools.product([*_PARTS, "rigs", "frames"], (".bin", ".txt"), _PACKED)]


def read(path: PathLike, *, skip_unknown: bool = False, max_bytes: int = MAX_BYTES, noise: str | None = None) -> Data:
    """Reads a g2o, TORO, iSAM, BAL or Bundler file, or a COLMAP folder. Format and compression are told by content.

    Args:
        skip_unknown: Leaves out records of unknown kinds, with a warning, where by default they are refused.
        max_bytes: The most that one file may hold once decompressed.
        noise: What the matrices of `ODOMETRY`, `LANDMARK` and TORO's edges are: "information", "covariance" or
            "sqrt-information". The first two records need it, and for TORO's the default is the information.

    Raises:
        FormatError: With the file, the line and the cause.
        OSError: If the file cannot be opened.
    """
    if noise not in (None, *NOISES):
        raise ValueError(f"noise is None or one of {NOISES}, not {noise!r}.")
    if os.path.isdir(path):
        return _read_folder(Path(path), skip_unknown, max_bytes)
    source = Source(os.fspath(path), max_bytes)
    if Path(path).name in _MODEL_FILES and os.path.exists(path):
        named = "colmap-binary" if ".bin" in Path(path).suffixes else "colmap-text"
        return _read_folder(Path(path).parent, skip_unknown, max_bytes, (named,))
    pieces = read_lines(source)
    try:
        if (first := next(pieces, None)) is None:
            raise source.error("the file is empty, or holds only comments.")
        if first.text()[0] in "+-0123456789":
            if cause := foreign_table(int(first.counts[0])):
                raise first.error(cause)
            return (read_bundler if first.counts[0] == 2 else read_bal)(source, first, pieces)
        return read_graph(source, itertools.chain([first], pieces), skip_unknown, noise)
    finally:
        pieces.close()


def _read_folder(folder: Path, skip_unknown: bool, max_bytes: int, formats: Iterable[str] = _FORMS) -> Reconstruction:
    def find(name: str) -> Source | None:
        paths = (folder / (name + packed) for packed in _PACKED)
        return next((Source(str(path), max_bytes) for path in paths if path.is_file()), None)

    missing = {}
    for format in formats:
        suffix, form = _FORMS[format]
        sources = [find(part + suffix) for part in _PARTS]
        missing[format] = [part + suffix for part, source in zip(_PARTS, sources) if source is None]
        if missing[format]:
            continue
        readers = (form.read_cameras, form.read_images, form.read_points)
        (cameras, images, points), places = zip(*(reader(source) for reader, source in zip(readers, sources)))
        model = assemble(cameras, images, points, list(places), skip_unknown, format)
        if (rigs := find("rigs" + suffix)) is None:
            return model
        frames = find("frames" + suffix)
        return attach_rigs(model, form.read_rigs(rigs), form.read_frames(frames) if frames else None, skip_unknown)
    inner = next((name for name in ("0", "sparse/0") if (folder / name).is_dir()), None)
    absent = min(reversed(missing.values()), key=len)
    hint = f"; try {folder / inner}" if inner else ""
    raise FormatError(
        str(folder), None, f"a folder is read as a COLMAP model, but this one lacks {', '.join(absent)}{hint}."
    )


def choose_format(path: PathLike, data: Data, format: str | None) -> str:
    if not isinstance(data, Data):
        raise TypeError(f"write(path, data) takes what read() returns, not a {type(data).__name__}.")
    format = format_by_name(path, format, FORMATS, data.format)
    if not isinstance(data, FORMATS.get(format, ())):
        choices = " or ".join(name for name, kind in FORMATS.items() if isinstance(data, kind))
        raise ValueError(f"A {type(data).__name__} is written as {choices}, not as {format!r}.")
    return format


def write(path: PathLike, data: Data, *, format: str | None = None, compression: str | None = None) -> None:
    """Writes a file, or for a `Reconstruction` a folder, whole or not at all. Numbers keep every digit.

    Args:
        format: "g2o", "toro", "bal", "bundler", "colmap-text" or "colmap-binary". By default a name ending in .g2o,
            .toro or .bal decides, and otherwise the format that the data was read from.
        compression: "gzip" or "bzip2". By default a file's name decides, by ending in .gz or .bz2.
    """
    format = choose_format(path, data, format)
    if compression not in (None, *SUFFIXES):
        raise ValueError(f"compression is None, 'gzip' or 'bzip2', not {compression!r}.")
    data = checked(data)
    if isinstance(data, Reconstruction):
        suffix, form = _FORMS[format]
        suffix += SUFFIXES[compression] if compression else ""
        writers = (form.write_cameras, form.write_images, form.write_points)
        files = {part + suffix: writer(table) for part, writer, table in zip(_PARTS, writers, disassemble(data))}
        if (tables := rig_tables(data)) is not None:
            files |= {"rigs" + suffix: form.write_rigs(tables[0]), "frames" + suffix: form.write_frames(tables[1])}
        # COLMAP would prefer the poses in an older model's frames, or its binary files, to the new ones.
        write_folder(path, files, _MODEL_FILES, compression)
        return
    if isinstance(data, PoseGraph):
        text = graph_text(data, format)
    else:
        text = bundler_text(data) if isinstance(data, BundlerProblem) and format == "bundler" else bal_text(data)
    write_file(path, text, compression or compression_by_name(path))
