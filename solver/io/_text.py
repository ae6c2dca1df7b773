"""Text files as lines of words. Numbers are checked in bulk; only a word that fails is looked at alone."""

from __future__ import annotations

import codecs
import io
import itertools
import math
import re
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

import numpy as np

from ._foreign import foreign_format
from ._scan import scan
from ._source import Source

MAX_LINE = 64 << 20
_COMMENT, _COMMENT_LINE = re.compile(r"#.*"), re.compile(r"^[ \t]*#.*", re.MULTILINE)
_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?", re.ASCII)


def shown(word: str) -> str:
    """A word from a file, safe to print."""
    return ascii(word if len(word) <= 40 else word[:37] + "...")


@dataclass
class Lines:
    """Lines that are not blank. Line i is the file's `numbers[i]`, and has `counts[i]` words from `firsts[i]` on.

    Word j is `data[spans[j, 0] : spans[j, 1]]`, and its value is `reals[j]`.
    """

    source: Source
    data: bytes
    reals: np.ndarray
    spans: np.ndarray
    firsts: np.ndarray
    counts: np.ndarray
    numbers: np.ndarray

    @classmethod
    def of(cls, source: Source, data: bytes, first_number: int = 1) -> Lines:
        reals, spans, firsts, lines = scan(data)
        firsts, numbers = firsts.astype(np.int64), lines.astype(np.int64) + first_number
        return cls(source, data, reals, spans.reshape(-1, 2), firsts, np.diff(firsts, append=len(reals)), numbers)

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: slice | np.ndarray) -> Lines:
        return replace(self, firsts=self.firsts[rows], counts=self.counts[rows], numbers=self.numbers[rows])

    def each(self) -> Iterator[Lines]:
        return (self[row : row + 1] for row in range(len(self)))

    def words(self, start: int, stop: int = MAX_LINE) -> Lines:
        """The same lines, cut to those of their words."""
        return replace(self, firsts=self.firsts + start, counts=np.maximum(np.minimum(self.counts, stop) - start, 0))

    def texts(self) -> list[bytes]:
        """Each line from its first word to its last."""
        starts, ends = self.spans[self.firsts, 0].tolist(), self.spans[self.firsts + self.counts - 1, 1].tolist()
        return [self.data[start:end] for start, end in zip(starts, ends)]

    def text(self) -> str:
        """The first line."""
        return self[:1].texts()[0].decode(errors="surrogateescape")

    def error(self, cause: str) -> Exception:
        return self.source.error(cause, self.numbers[0])

    def table(self, columns: str, what: str) -> tuple[np.ndarray, np.ndarray]:
        """The integer and the real columns of lines that each hold `columns`, such as "iifff"."""
        if len(wrong := self[self.counts != len(columns)]):
            wrong[:1].values("f")  # A word that is no number is the likelier cause.
            raise wrong.error(f"{what} needs {len(columns)} numbers, but has {wrong.counts[0]}.")
        kinds = np.array(list(columns))
        whole, reals = (self.read(self.firsts[:, None] + np.flatnonzero(kinds == kind), kind) for kind in "if")
        return whole, reals

    def values(self, kind: str) -> np.ndarray:
        """All the numbers, integer ("i") or real ("f"), however they are spread over the lines."""
        shifts = self.firsts - (self.counts.cumsum() - self.counts)
        return self.read(shifts.repeat(self.counts) + np.arange(self.counts.sum()), kind)

    def read(self, words: np.ndarray, kind: str) -> np.ndarray:
        """The values of the words with these numbers."""
        values = self.reals[words]
        good = np.isfinite(values) if kind == "f" else (np.abs(values) < 2**53) & (values == np.floor(values))
        if kind == "i":
            values = np.where(good, values, 0).astype(np.int64)
        if not good.all():
            lines = self.numbers[np.searchsorted(self.firsts, words[~good], "right") - 1].tolist()
            texts = (self.data[a:b].decode(errors="replace") for a, b in self.spans[words[~good]].tolist())
            values[~good] = [self._value(text, kind, line) for text, line in zip(texts, lines)]
        return values

    def _value(self, word: str, kind: str, line: int) -> Any:
        if not _NUMBER.fullmatch(word):
            if word.lower().lstrip("+-").startswith(("nan", "inf")):
                cause = "is not a finite number"
            elif _NUMBER.fullmatch(word.replace(",", ".")) and not word.endswith(","):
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


def _decoded(source: Source) -> Iterator[str]:
    blocks = source.blocks()
    first = next(blocks, b"")
    if cause := foreign_format(first):
        raise source.error(cause)
    encoding = "utf-16" if first[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8"
    # Bytes that are not UTF-8 are harmless in a comment, and are kept in a name.
    inner = codecs.getincrementaldecoder(encoding)("surrogateescape" if encoding == "utf-8" else "replace")
    decoder = io.IncrementalNewlineDecoder(inner, translate=True)
    for block in itertools.chain([first], blocks):
        yield decoder.decode(block)
    yield decoder.decode(b"", final=True)


def read_lines(source: Source, *, names: bool = False) -> Generator[Lines, None, None]:
    """The file in pieces, none of them empty. Afterwards `source.line` is the last line that held anything.

    With `names`, the file holds file names, so a no-break space is an ordinary character, and so is a # that does
    not begin its line.
    """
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
        body = body if names else body.replace("\xa0", " ")
        body = (_COMMENT_LINE if names else _COMMENT).sub("", body) if "#" in body else body
        if lines := Lines.of(source, body.encode(errors="surrogateescape"), first):
            last = int(lines.numbers[-1])
            yield lines
    source.line = last


def require(good: np.ndarray, source: Source, lines: np.ndarray | None, cause: str, *values: np.ndarray) -> None:
    """Raises at the first row that is not good, with that row's `values` formatted into `cause`."""
    if not good.all():
        row = int(good.argmin())
        raise source.error(cause.format(*(v[row] for v in values)), None if lines is None else lines[row])


def are_rotations(quaternions: np.ndarray) -> np.ndarray:
    size = np.abs(quaternions).max(1, initial=0)
    return (size > 1e-6) & (size < 1e6)


def require_rotations(quaternions: np.ndarray, source: Source, lines: np.ndarray | None) -> None:
    require(are_rotations(quaternions), source, lines, "the quaternion is zero or huge, so it is not a rotation.")


def format_rows(tag: str, *columns: np.ndarray) -> Iterator[bytes]:
    """One line a row. `repr` gives the shortest digits that read back as the same number."""
    for start in range(0, len(columns[0]), 8192):
        parts: list[Sequence[Any]] = []
        for column in columns:
            part = column[start : start + 8192]
            parts += part.reshape(len(part), -1).T.tolist()
        line = (tag + " " if tag else "") + " ".join(["%r"] * len(parts)) + "\n"
        yield "".join(line % row for row in zip(*parts)).encode()
