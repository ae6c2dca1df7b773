"""Turns measured numbers into Markdown tables, and puts them between a page's markers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from .harness import Result, Setup


@dataclass(frozen=True)
class Target:
    """A figure and its bound, which is a lower one unless `at_most`. Without a bound it is only reported."""

    value: float
    bound: float | None = None
    at_most: bool = False
    unit: str = "×"

    @property
    def missed(self) -> bool:
        if self.bound is None:
            return False
        return not (self.value <= self.bound if self.at_most else self.value >= self.bound)

    def cells(self) -> list[str]:
        measured = number(self.value) + self.unit
        if self.bound is None:
            return [measured, "", ""]
        bound = f"{'≤' if self.at_most else '≥'} {number(self.bound)}{self.unit}"
        return [measured, bound, "**missed**" if self.missed else "met"]


@dataclass(frozen=True)
class Row:
    cells: Sequence[str]
    target: Target | None = None


@dataclass(frozen=True)
class Table:
    """Where the rows have targets, the last heading is that of the measured figure."""

    title: str
    headings: Sequence[str]
    rows: Sequence[Row]

    def markdown(self, *, targets: bool = True) -> str:
        """The manual leaves out the targets, which are the project's and not its reader's."""
        shown = 3 if targets else 1
        headings = [*self.headings, *(["Target", "Result"] if targets and any(row.target for row in self.rows) else [])]
        body = [[*row.cells, *(row.target.cells()[:shown] if row.target else [])] for row in self.rows]
        widths = [max(4, *map(len, column)) for column in zip(headings, *body, strict=True)]
        rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
        lines = [
            "| " + " | ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]) + " |"
            for first, *rest in (headings, rule, *body)
        ]
        return f"**{self.title}**\n\n" + "\n".join(lines)

    def misses(self) -> list[str]:
        return [
            "{}, {}: {} against {}".format(self.title, row.cells[0], *row.target.cells())
            for row in self.rows
            if row.target and row.target.missed
        ]


@dataclass(frozen=True)
class Section:
    """`measure` gives raw results, which are stored. `tables` checks them, raising `Mismatch`, and lays them out."""

    measure: Callable[[Setup], Result]
    tables: Callable[[Result], list[Table]]
    plot: Callable[[Result, Path], None] | None = None


def number(value: float) -> str:
    """Three significant digits or all the whole ones, with no exponent and no zeros at the end of a fraction."""
    if value == 0 or not math.isfinite(value):
        return f"{value:g}"
    text = f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value))))}f}"
    return text.rstrip("0").rstrip(".") if "." in text else text


def seconds(value: float) -> str:
    return f"{number(value)} s" if value >= 1 else f"{number(value * 1e3)} ms"


def megabytes(value: float) -> str:
    return f"{number(value)} MB"


def splice(page: str, name: str, text: str) -> str:
    """Replaces what lies between the markers of that name, if the page has them, and nothing else."""
    begin, end = f"<!-- begin {name} -->", f"<!-- end {name} -->"
    before, found, rest = page.partition(begin)
    return f"{before}{begin}\n\n{text}\n\n{rest[rest.index(end) :]}" if found else page
