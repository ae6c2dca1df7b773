"""Aten operations that read a table at computed positions.

Each rule takes a `Reader`, and then its operation's arguments, with a `Table` for the tensor that is looked up.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from solver._program import elementwise
from solver._program.elementwise import floor, is_nan
from solver._program.scalars import Scalars
from solver._program.tables import Reader, Table
from solver._program.tape import Unsupported

# Torch's codes.
_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_CUBIC = -0.75  # The parameter of Keys's kernel.


def _index(reader: Reader, table: Table, indices: Sequence[Scalars | None], wraps: bool = True) -> Scalars:
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    whole = [axis for axis in range(len(table.shape)) if axis not in given]
    rank = max(len(index.shape) for index in given.values())
    # The indices' axes stand where the indexed ones did if those are neighbours, and otherwise first.
    before = min(given) if max(given) - min(given) < len(given) else 0
    positions: dict[int, Any] = {}
    for axis, index in given.items():
        positions[axis] = reader.checked(index, table.shape[axis], wraps)[(..., *[None] * (len(whole) - before))]
    for k, axis in enumerate(whole):
        positions[axis] = np.arange(table.shape[axis]).reshape(-1, *[1] * (len(whole) - 1 - k + rank * (k < before)))
    return reader.take(table, [positions[axis] for axis in range(len(table.shape))])


def _index_select(reader: Reader, table: Table, dim: int, index: Scalars) -> Scalars:
    return _index(reader, table, [*[None] * (dim % len(table.shape)), index.moved(np.reshape, -1)], wraps=False)


def _embedding(
    reader: Reader, table: Table, index: Scalars, padding_idx: int = -1, scaled: bool = False, sparse: bool = False
) -> Scalars:
    if scaled or sparse:
        raise Unsupported("it calls embedding with sparse or scaled gradients")
    rows = _index(reader, table, [index], wraps=False)
    return rows if padding_idx < 0 else index.equals(padding_idx)[..., None].select(rows.stop(), rows)


def _gather(reader: Reader, table: Table, dim: int, index: Scalars, sparse_grad: bool = False) -> Scalars:
    positions: list[Any] = list(np.indices(index.shape, sparse=True))
    positions[dim] = reader.checked(index, table.shape[dim], wraps=False)
    return reader.take(table, positions)


def _searchsorted(
    reader: Reader,
    table: Table,
    values: Any,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Any = None,
) -> Scalars:
    """Torch's own bisection, so that NaN and an unsorted table give what they give there."""
    if sorter is not None:
        raise Unsupported("it calls searchsorted with a sorter")
    values, size = reader.lift(values), table.shape[-1]
    rows = np.indices(values.shape, sparse=True)[: len(table.shape) - 1]
    start, end = (reader.lift(np.full(values.shape, bound)) for bound in (0, size))
    for _ in range(size.bit_length()):
        middle = start + floor((end - start) / 2)
        entry = reader.take(table, [*rows, middle])
        reader.precision.check(table.dtype, [entry, values], compares=True)
        below = (entry > values if right or side == "right" else entry >= values) | start.equals(end)
        start, end = below.select(start, middle + 1), below.select(middle, end)
    return start


def _bucketize(reader: Reader, values: Any, table: Table, out_int32: bool = False, right: bool = False) -> Scalars:
    return _searchsorted(reader, table, values, right=right)


def _padded(x: Scalars, size: int, padding: int, align_corners: bool) -> Scalars:
    """A position in pixels, moved into the image as the padding mode says. At the border its slope is zero."""
    if padding == _ZEROS:
        return x
    low, span = (0, size - 1) if align_corners else (-0.5, size)
    if padding == _REFLECTION and span:
        distance = abs(x - low)
        phase = distance - floor(distance / (2 * span)) * (2 * span)
        x = (phase <= span).select(phase, 2 * span - phase) + low
    return elementwise.RULES["hardtanh"](x, 0, size - 1)


def _cubic(values: Sequence[Scalars], t: Scalars) -> Scalars:
    near = [((_CUBIC + 2) * x - (_CUBIC + 3)) * x * x + 1 for x in (t, 1 - t)]
    far = [((_CUBIC * x - 5 * _CUBIC) * x + 8 * _CUBIC) * x - 4 * _CUBIC for x in (t + 1, 2 - t)]
    return values[0] * far[0] + values[1] * near[0] + values[2] * near[1] + values[3] * far[1]


def _grid_sample(
    reader: Reader,
    table: Table,
    grid: Scalars,
    mode: int = _BILINEAR,
    padding: int = _ZEROS,
    align_corners: bool = True,
) -> Scalars:
    """The defaults are those of cudnn_grid_sampler."""
    sizes = table.shape[2:]
    leading = [index[(..., *[None] * len(sizes))] for index in np.indices(table.shape[:2], sparse=True)]

    def interpolate(corner: list[Scalars]) -> Scalars:
        if (axis := len(corner)) == len(sizes):
            return reader.take(table, [*leading, *corner], pads=True)
        size, x = sizes[axis], grid[:, None, ..., -1 - axis]
        x = (x + 1) * ((size - 1) / 2) if align_corners else (x + 1) * (size / 2) - 0.5
        if mode == _BICUBIC:
            taps = [_padded(floor(x) + k, size, padding, align_corners) for k in range(-1, 3)]
            return _cubic([interpolate([*corner, tap]) for tap in taps], x - floor(x))
        x = _padded(x, size, padding, align_corners)
        if mode == _NEAREST:
            return is_nan(x).select(math.nan, interpolate([*corner, x.apply("Round")]))
        low, high = interpolate([*corner, floor(x)]), interpolate([*corner, floor(x) + 1])
        return low + (x - floor(x)) * (high - low)

    return interpolate([])


RULES: dict[str, Callable[..., Scalars]] = {
    "index": _index,
    "index_select": _index_select,
    "embedding": _embedding,
    "gather": _gather,
    "searchsorted": _searchsorted,
    "bucketize": _bucketize,
    "grid_sampler_2d": _grid_sample,
    "grid_sampler_3d": _grid_sample,
    "cudnn_grid_sampler": _grid_sample,
}
