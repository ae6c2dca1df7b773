"""Sizes that depend on the graph, so that one recording serves every graph. See `Size` in csrc/common/frame.h."""

from __future__ import annotations

from typing import Any


class Size:
    """A constant plus multiples of the graph's counts, which `terms` lists as (the count's number, the factor).

    Comparisons and quotients use its `value` in the graph at hand. So a step may only compare it with 0, 1 or another
    size of the same things, unless the recording's key holds the outcome. It is no int, so that any further use is an
    error, and not a number fixed for all graphs.
    """

    __slots__ = ("constant", "terms", "value")

    def __init__(self, value: int, constant: int, terms: tuple[tuple[int, int], ...]) -> None:
        self.value, self.constant, self.terms = value, constant, terms

    def __add__(self, other: Size | int) -> Size:
        if isinstance(other, Size):
            return Size(self.value + other.value, self.constant + other.constant, self.terms + other.terms)
        return Size(self.value + other, self.constant + other, self.terms) if type(other) is int else NotImplemented

    def __mul__(self, factor: int) -> Size | int:
        if type(factor) is not int:
            return NotImplemented
        return factor and Size(
            factor * self.value, factor * self.constant, tuple([(i, factor * x) for i, x in self.terms])
        )

    __radd__, __rmul__ = __add__, __mul__

    def __floordiv__(self, other: Size | int) -> int:
        return self.value // value_of(other)

    def __rfloordiv__(self, other: int) -> int:
        return other // self.value

    def __eq__(self, other: Any) -> bool:
        return self.value == value_of(other)

    def __lt__(self, other: Size | int) -> bool:
        return self.value < value_of(other)

    def __gt__(self, other: Size | int) -> bool:
        return self.value > value_of(other)

    def __le__(self, other: Size | int) -> bool:
        return not self > other


def value_of(size: Any) -> int:
    return size.value if isinstance(size, Size) else size
