"""The format of "Bundle Adjustment in the Large"."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from ._bundle import BALProblem
from ._source import Source
from ._text import Lines, format_rows, require


def read_bal(source: Source, first: Lines, pieces: Iterator[Lines]) -> BALProblem:
    """Nothing is allocated on the header's word: arrays grow only with what the file really holds."""
    sizes = first[:1].table("iii", "a BAL header (cameras, points, observations)")[0][0].tolist()
    if min(sizes) < 1:
        raise source.error(f"a BAL header needs three positive counts, but has {sizes}.", first.numbers[0])
    cameras, points, promised = sizes
    indices, pixels, values = [], [], []
    observed, held, needed = 0, 0, 9 * cameras + 3 * points
    for piece in itertools.chain([first[1:]], pieces):
        lines, rest = piece[: promised - observed], piece[promised - observed :]
        if lines:
            pairs, seen = lines.table("iiff", f"each of the header's {promised:,} observations (camera, point, u, v)")
            for column, size, noun in zip(pairs.T, sizes, ("camera", "point")):
                cause = f"{noun} index {{}} is out of range; the header allows 0 to {size - 1}."
                require((column >= 0) & (column < size), source, lines.numbers, cause, column)
            indices.append(pairs)
            pixels.append(seen)
            observed += len(lines)
        if rest:
            values.append(rest.values("f"))
            if held + len(values[-1]) > needed:
                cause = f"the file holds more than the header on line {first.numbers[0]} promises; check its counts."
                require(held + rest.counts.cumsum() <= needed, source, rest.numbers, cause)
            held += len(values[-1])
    if observed < promised:
        raise source.error(f"the file ends after {observed:,} of the {promised:,} observations in its header.")
    if held < needed:
        raise source.error(
            f"the file ends after {held:,} of the {needed:,} numbers that its header promises for {cameras:,} cameras "
            f"and {points:,} points."
        )
    parameters, places = np.split(np.concatenate(values), [9 * cameras])
    return BALProblem(parameters.reshape(-1, 9), places.reshape(-1, 3), np.concatenate(indices), np.concatenate(pixels))


def bal_text(problem: BALProblem) -> Iterator[bytes]:
    yield f"{len(problem.cameras)} {len(problem.points)} {len(problem.observations)}\n".encode()
    yield from format_rows("", problem.observations, problem.pixels)
    yield from format_rows("", problem.cameras.ravel())
    yield from format_rows("", problem.points.ravel())
