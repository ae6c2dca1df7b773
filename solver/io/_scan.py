"""Splits text into words and reads the numbers among them: natively, or else with the same result by NumPy."""

from __future__ import annotations

import math

import numpy as np


def _number(word: bytes) -> float:
    try:
        return math.nan if b"_" in word else float(word)
    except ValueError:
        return math.nan


def scan_portably(data: bytes) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Each word's value (not finite if it could not be read); the start and end of each word, in one flat array; and
    for each line that has words, its first word and its number from 0."""
    codes = np.frombuffer(data, np.uint8)
    space = (codes == 32) | ((codes >= 9) & (codes <= 13))
    spans = np.flatnonzero(np.diff(space, prepend=True, append=True))
    lines, firsts = np.unique(np.searchsorted(np.flatnonzero(codes == 10), spans[::2]), return_index=True)
    return np.fromiter(map(_number, data.split()), float), spans, firsts, lines


try:
    from ._native import scan
except ImportError:
    scan = scan_portably

__all__ = ["scan"]
