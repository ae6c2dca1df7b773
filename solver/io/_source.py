"""Opens input files, whatever their compression, and bounds what they may expand to."""

from __future__ import annotations

import bz2
import gzip
import os
import warnings
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from solver._messages import caller

MAX_BYTES = 8 << 30
_BLOCK = 1 << 18  # Small enough that a block's strings stay in the cache.

PathLike = str | os.PathLike[str]


class FormatError(ValueError):
    """A file that cannot be read. `line` counts from 1, and is None for a binary file or a whole folder."""

    def __init__(self, path: str, line: int | None, cause: str) -> None:
        super().__init__(path, line, cause)
        self.path, self.line, self.cause = path, None if line is None else int(line), cause

    def __str__(self) -> str:
        return f"{self.path}{'' if self.line is None else f', line {self.line}'}: {self.cause}"


class DataWarning(UserWarning):
    """Something in a file was repaired, assumed or left out."""


def warn(message: str) -> None:
    warnings.warn(message, DataWarning, stacklevel=caller())


@dataclass
class Source:
    """A file being read. `line` is where a text reader has got to."""

    path: str
    max_bytes: int
    line: int | None = None

    def error(self, cause: str, line: Any = None) -> FormatError:
        return FormatError(self.path, self.line if line is None else line, cause)

    def blocks(self) -> Iterator[bytes]:
        """The decompressed content, piece by piece."""
        with ExitStack() as stack:
            raw = stack.enter_context(open(self.path, "rb"))
            magic, stream = raw.peek(4)[:4], raw
            # The third byte matters: a binary COLMAP file starts with a count, which can be anything.
            if magic[:3] == b"\x1f\x8b\x08" or (magic[:3] == b"BZh" and magic[3:].isdigit()):
                stream = stack.enter_context((bz2 if magic[:1] == b"B" else gzip).open(raw))
            size = 0
            while True:
                try:
                    block = stream.read(_BLOCK)
                except (EOFError, OSError, zlib.error) as error:
                    if stream is raw:
                        raise
                    raise self.error(f"the compressed data is truncated or damaged ({error}).") from None
                size += len(block)
                if size > self.max_bytes:
                    raise self.error(
                        f"the content exceeds the limit of {self.max_bytes:,} bytes; if it is meant to be that "
                        "large, raise max_bytes (--max-bytes)."
                    )
                if not block:
                    return
                yield block
