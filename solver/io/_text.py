"""Lines of numbers. NumPy's parser reads them in bulk; where it objects, a slow pass says which field is wrong."""

from __future__ import annotations

import codecs
import io
import itertools
import math
import re
import warnings
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np

from ._source import Source

MAX_LINE = 64 << 20
COMMENT = re.compile(r"#.*")
NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?", re.ASCII)


def shown(word: str) -> str:
    """A word from a file, safe to print."""
    return ascii(word if len(word) <= 40 else word[:37] + "...")


@dataclass
class Lines:
    """Lines that are not blank, without comments or surrounding space, and their numbers in the file."""

    source: Source
    text: list[str]
    numbers: np.ndarray

    def __len__(self) -> int:
        return len(self.text)

    def __getitem__(self, part: slice) -> Lines:
        return Lines(self.source, self.text[part], self.numbers[part])

    def table(self, columns: str, what: str) -> tuple[np.ndarray, np.ndarray]:
        """The integer and the real columns of lines that each hold `columns`, such as "iifff"."""
        dtype = np.dtype([("", np.int64 if kind == "i" else np.float64) for kind in columns])
        rows = _bulk(self.text, dtype) if all(self.text) else None
        if rows is not None and (parts := _split(rows, columns)) and np.isfinite(parts[1]).all():
            return parts
        parsed = []
        for line, number in zip(self.text, self.numbers):
            words = line.split()
            parsed.append(tuple(self._value(word, kind, number) for word, kind in zip(words, columns)))
            if len(words) != len(columns):
                raise self.source.error(f"{what} needs {len(columns)} numbers, but has {len(words)}.", number)
        return _split(np.array(parsed, dtype), columns)

    def values(self, kind: str) -> np.ndarray:
        """All the numbers, integer ("i") or real ("f"), however they are spread over the lines."""
        dtype = np.dtype(np.int64 if kind == "i" else np.float64)
        found = _bulk([" ".join(self.text)], dtype) if any(self.text) else None
        if found is not None and np.isfinite(found).all():
            return found
        pairs = zip(self.text, self.numbers)
        return np.array([self._value(word, kind, number) for line, number in pairs for word in line.split()], dtype)

    def counts(self) -> np.ndarray:
        """The number of words on each line."""
        return np.fromiter(map(len, map(str.split, self.text)), np.int64, len(self))

    def _value(self, word: str, kind: str, line: int) -> Any:
        if not NUMBER.fullmatch(word):
            if word.lower().lstrip("+-").startswith(("nan", "inf")):
                cause = "is not a finite number"
            elif NUMBER.fullmatch(word.replace(",", ".")) and not word.endswith(","):
                cause = "has a comma; write numbers with a decimal point, and without separators"
            else:
                cause = "is not a number" + ("; separate fields with spaces" if {",", ";"} & set(word) else "")
        elif not math.isfinite(value := float(word)):
            cause = "is not a finite number"
        elif kind == "f":
            return value
        elif value != int(value):
            cause = "should be a whole number"
        # Ids above 2⁵³ do not survive a float; tools such as savetxt write whole numbers as 1.0e+00.
        elif -(2**63) <= (whole := int(value if abs(value) < 2**53 else Decimal(word))) < 2**63:
            return whole
        else:
            cause = "is out of range: whole numbers must fit in a signed 64-bit integer"
        raise self.source.error(f"{shown(word)} {cause}.", line)


def _bulk(text: list[str], dtype: np.dtype) -> np.ndarray | None:
    if not text:
        return None
    with warnings.catch_warnings():
        warnings.simplefilter("error", DeprecationWarning)  # Older NumPy truncates 1.5 to an integer, and only warns.
        try:
            return np.loadtxt(text, dtype, comments=None, ndmin=1)
        except (ValueError, DeprecationWarning):
            return None


def _split(rows: np.ndarray, columns: str) -> tuple[np.ndarray, np.ndarray]:
    cells, whole = rows.view(np.int64).reshape(len(rows), len(columns)), np.array([c == "i" for c in columns])
    return cells.compress(whole, axis=1), cells.compress(~whole, axis=1).view(np.float64)


def _decoded(source: Source) -> Iterator[str]:
    blocks = source.blocks()
    first = next(blocks, b"")
    encoding = "utf-16" if first[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8"
    # Bytes that are not UTF-8 are harmless in a comment, and are kept in a name.
    inner = codecs.getincrementaldecoder(encoding)("surrogateescape" if encoding == "utf-8" else "replace")
    decoder = io.IncrementalNewlineDecoder(inner, translate=True)
    for block in itertools.chain([first], blocks):
        yield decoder.decode(block)
    yield decoder.decode(b"", final=True)


def read_lines(source: Source, comment: re.Pattern[str] = COMMENT) -> Generator[Lines, None, None]:
    """The file in pieces, none of them empty. Afterwards `source.line` is the last line that held anything."""
    source.line = last = 1
    unfinished: list[str] = []
    for piece in itertools.chain(_decoded(source), ["\n"]):
        if "\0" in piece:
            line = source.line + piece.count("\n", 0, piece.index("\0"))
            raise source.error("this is binary data, not text; only gzip and bzip2 are unpacked.", line)
        body, newline, rest = piece.rpartition("\n")
        if not newline:
            unfinished.append(piece)
            if sum(map(len, unfinished)) > MAX_LINE:
                raise source.error(f"the line is longer than {MAX_LINE:,} characters.")
            continue
        body, unfinished = "".join([*unfinished, body]), [rest]
        first = source.line
        source.line += body.count("\n") + 1
        body = body.replace("\ufeff", "")  # Joined files have byte-order marks in the middle.
        body = comment.sub("", body) if "#" in body else body
        if not body or body.isspace():
            continue
        text = list(map(str.strip, body.split("\n")))
        numbers = np.arange(first, first + len(text))
        if not all(text):
            numbers, text = numbers[np.fromiter(map(bool, text), bool, len(text))], list(filter(None, text))
        last = int(numbers[-1])
        yield Lines(source, text, numbers)
    source.line = last


def require(good: np.ndarray, source: Source, lines: np.ndarray | None, cause: str, *values: np.ndarray) -> None:
    """Raises at the first row that is not good, with that row's `values` formatted into `cause`."""
    if not good.all():
        row = int(good.argmin())
        raise source.error(cause.format(*(v[row] for v in values)), None if lines is None else lines[row])


def require_rotations(quaternions: np.ndarray, source: Source, lines: np.ndarray | None) -> None:
    size = np.abs(quaternions).max(1, initial=0)
    require((size > 1e-6) & (size < 1e6), source, lines, "the quaternion is zero or huge, so it is not a rotation.")


def format_rows(tag: str, *columns: np.ndarray) -> Iterator[bytes]:
    """One line a row. `repr` gives the shortest digits that read back as the same number."""
    for start in range(0, len(columns[0]), 8192):
        parts: list[Sequence[Any]] = []
        for column in columns:
            part = column[start : start + 8192]
            parts += part.reshape(len(part), -1).T.tolist()
        line = (tag + " " if tag else "") + " ".join(["%r"] * len(parts)) + "\n"
        yield "".join(line % row for row in zip(*parts)).encode()
