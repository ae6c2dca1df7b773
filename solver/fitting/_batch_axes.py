"""Finds the arrays among a function's arguments, and which of their leading axes are the batch's."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from solver.geometry import Variable

from ._arrays import Argument, Converter, Shape, broadcast, is_array, ungrouped
from ._memo import MEMO
from ._objective import Residual
from ._trial import trial
from ._unknowns import Unknowns

NamedArray = tuple[str, Tensor, Any]  # A name, a tensor, and the group that it stands for or None.


def arrays_among(
    named: Mapping[str, Any], convert: Converter, keep_integers: bool
) -> tuple[list[NamedArray], Callable[[Sequence[Any]], Iterator[Any]]]:
    """The arrays among the values, and a function that gives all the values, with others in the arrays' places."""
    arrays: list[NamedArray] = [
        (name, *ungrouped(x, convert)) if isinstance(x, Variable) else (name, convert(name, x, keep_integers), None)
        for name, x in named.items()
        if is_array(x)
    ]
    places = {name: i for i, (name, _, _) in enumerate(arrays)}
    template = [(places.get(name), None if name in places else x) for name, x in named.items()]
    return arrays, lambda values: (x if place is None else values[place] for place, x in template)


def constants_among(named: Mapping[str, Any], arrays: Sequence[NamedArray]) -> Hashable:
    """A key for the values that are not arrays, which are passed on as they are."""
    others = named.keys() - {name for name, _, _ in arrays}
    return tuple((name, _constant(x)) for name, x in named.items() if name in others)


def _constant(value: Any) -> Hashable:
    if type(value) in (dict, list, tuple):
        return id(value), *map(_constant, value.values() if type(value) is dict else value)
    return repr(value) if np.isscalar(value) else id(value)


def cut_along_batch(
    name: str,
    function: Any,
    key: Hashable,
    residual: Residual,
    unknowns: Unknowns,
    arrays: Sequence[NamedArray],
    inner: Iterable[int] = (),
) -> list[Argument]:
    """The arrays as rows of the batch. Their batch axes are remembered for this function, key and shapes."""
    batch = unknowns.batch
    if not batch:
        return _cut(arrays, [0] * len(arrays), batch)
    key = (key, batch, *[part.form for part in unknowns.parts], *[(x.shape, type(group)) for _, x, group in arrays])
    if (axes := MEMO.take(function, key)) is None:
        axes = _batch_axes(name, residual, unknowns, arrays, inner)
    MEMO.put(function, key, axes)
    return _cut(arrays, axes, batch)


def _choices(array: NamedArray, batch: Shape) -> list[int]:
    """How many of an array's leading axes could be the batch's, from the most to none."""
    _, tensor, group = array
    most = min(len(batch), tensor.ndim - (0 if group is None else group.ndim - 1))
    return [axes for axes in range(most, -1, -1) if broadcast(tensor.shape[:axes], batch) == batch]


def _cut(arrays: Sequence[NamedArray], axes: Sequence[int], batch: Shape) -> list[Argument]:
    return [Argument.cut(name, x, n, batch, group) for (name, x, group), n in zip(arrays, axes)]


def _batch_axes(
    name: str, function: Callable[..., Tensor], unknowns: Unknowns, arrays: Sequence[NamedArray], inner: Iterable[int]
) -> list[int]:
    """For each array, how many of its leading axes are the batch's. `function(start, values)` is one problem's.

    All the axes that fit the batch are taken to be its. If the function then fails, one array may be read with fewer,
    as the (2, M) predictors that two curves share are. Where a length of the batch also occurs within a problem, an
    array may fit by chance, and it is refused if the function makes as much sense of either reading. `inner` gives
    more such lengths than the arrays, the unknowns and the result show.
    """
    batch, dof, start = unknowns.batch, sum(unknowns.sizes), [x for tensors in unknowns.tensors() for x in tensors]
    choices = [_choices(array, batch) for array in arrays]
    usual = [own[0] for own in choices]
    others = [(i, [*usual[:i], n, *usual[i + 1 :]]) for i, own in enumerate(choices) for n in own[1:]]

    def shape_given(axes: list[int]) -> Shape | Exception:
        own = [
            (key, x[(0,) * n] if x.shape[:n].numel() else x.new_ones(x.shape[n:]), g)
            for (key, x, g), n in zip(arrays, axes)
        ]
        arguments = _cut(own, [0] * len(own), ())

        def call(*rows: Tensor) -> Tensor:
            return function(rows[: len(start)], [a.values(x) for a, x in zip(arguments, rows[len(start) :])])

        try:
            return tuple(trial(name, call, start, [a.rows for a in arguments]).shape)
        except (RuntimeError, IndexError, ValueError, TypeError) as error:
            return error

    if not others:
        return usual
    found = shape_given(usual)
    if isinstance(found, Exception):
        readings = [(i, axes) for i, axes in others if not isinstance(shape_given(axes), Exception)]
        if not readings:  # The caller will meet the error, which is clearer if no array has been cut into numbers.
            return [n if n < x.ndim else 0 for n, (_, x, _) in zip(usual, arrays)]
        if len(readings) == 1:
            return readings[0][1]
        i = readings[0][0]
    else:
        shapes = [x.shape[n:] for (_, x, _), n in zip(arrays, usual)] + [part.shape for part in unknowns.parts]
        within = {*found, *inner, *(size for shape in shapes for size in shape)} - {1}
        scarce = math.prod(found) < dof
        for i, axes in others:
            if dropped := set(arrays[i][1].shape[axes[i] : usual[i]]) - {1}:
                other = shape_given(axes) if dropped <= within or (scarce and not found) else None
                if other == found or (scarce and isinstance(other, tuple) and math.prod(other) >= dof):
                    break
        else:
            return usual
    key, shape = arrays[i][0], tuple(arrays[i][1].shape)
    shared = (1,) * len(batch) + shape
    raise ValueError(
        f"{key} has shape {shape} and the batch has shape {batch}, so it is ambiguous whether each problem has its own "
        f"part of {key}, or all share the whole of it. To share it, give it the shape {shared}, or let {name} capture "
        f"it. Otherwise give it a last axis of length one."
    )
