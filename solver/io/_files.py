"""Chooses the reader by a file's content."""

from __future__ import annotations

import os

from ._g2o import read_graph
from ._pose_graph import PoseGraph
from ._source import MAX_BYTES, PathLike, Source
from ._text import read_lines


def read(path: PathLike, *, skip_unknown: bool = False, max_bytes: int = MAX_BYTES) -> PoseGraph:
    """Reads a g2o or TORO file."""
    source = Source(os.fspath(path), max_bytes)
    return read_graph(source, read_lines(source), skip_unknown)
