"""Aten operations along axes, in terms of scalar instructions. The conventions are those of `elementwise`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from solver._program.elementwise import exp, is_nan, log, maximum, sqrt
from solver._program.scalars import Scalars, stack
from solver._program.tape import Unsupported


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    """Turns a function of the last axis into a rule with torch's `dim` and `keepdim`."""

    def rule(x: Scalars, dim: Any = None, keepdim: bool = False, dtype: Any = None, **options: Any) -> Any:
        rank = len(x.shape)
        axes = [dim] if isinstance(dim, int) else dim
        axes = sorted(axis % rank for axis in axes) if axes and rank else list(range(rank))
        kept = [axis for axis in range(rank) if axis not in axes]
        shape = [x.shape[axis] for axis in kept]
        rows = x.nodes.transpose(kept + axes).reshape(*shape, math.prod(x.shape[axis] for axis in axes))
        if keepdim:
            shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        result = function(Scalars(x.graph, rows), **options)
        if isinstance(result, tuple):
            return tuple(part.moved(np.reshape, shape) for part in result)
        return result.moved(np.reshape, shape)

    return rule


def _along(function: Callable[[Scalars], Scalars]) -> Callable[..., Scalars]:
    """Turns a function of the last axis that keeps the shape into a rule with torch's `dim`."""

    def rule(x: Scalars, dim: int, half_to_float: bool = False, dtype: Any = None) -> Scalars:
        if not x.nodes.size:
            return x
        rows = x.moved(np.atleast_1d).moved(np.swapaxes, dim, -1)
        return function(rows).moved(np.swapaxes, dim, -1).moved(np.reshape, x.shape)

    return rule


def _scan(function: Callable[[Scalars, Scalars], Scalars]) -> Callable[..., Scalars]:
    def running(x: Scalars) -> Scalars:
        totals = [x[..., 0]]
        for k in range(1, x.shape[-1]):
            totals.append(function(totals[-1], x[..., k]))
        return stack(totals)

    return _along(running)


def _mean(x: Scalars) -> Scalars:
    return x.sum() / x.shape[-1]


def _peak(x: Scalars) -> Scalars:
    return x.stop().fold(maximum, -math.inf)


def _largest(x: Scalars) -> Scalars:
    return _shared(_peak(x), x)


def _shared(chosen: Scalars, x: Scalars) -> Scalars:
    """A value chosen from the last axis, whose gradient the entries equal to it share."""
    ties = x.equals(chosen[..., None])
    return chosen.with_gradient_of(ties.select(x, 0).sum() / ties.sum())


def _first_largest(x: Scalars) -> tuple[Scalars, Scalars]:
    """The maximum and its first position. NaN counts as largest."""
    best, position = x[..., 0], x.lift(np.zeros(x.shape[:-1]))
    for k in range(1, x.shape[-1]):
        keep = (x[..., k] <= best) | is_nan(best)
        best, position = keep.select(best, x[..., k]), keep.select(position, k)
    return best, position


def _first_smallest(x: Scalars) -> tuple[Scalars, Scalars]:
    best, position = _first_largest(-x)
    return -best, position


def _extreme(overall: Callable[..., Any], first: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, dim=None, keepdim=False: _reduction(overall if dim is None else first)(x, dim, keepdim)


def _sorted(x: Scalars, descending: bool = False) -> tuple[Scalars, Scalars]:
    """A stable sort of the last axis, by odd-even transposition: the values and their positions. NaN is largest."""
    size = x.shape[-1]
    both = stack([x, x.lift(np.broadcast_to(np.arange(size), x.shape))], 0)
    for turn in range(size):
        left, right = np.s_[..., turn % 2 : size - 1 : 2], np.s_[..., turn % 2 + 1 :: 2]
        low, high = (both[0][right], both[0][left]) if descending else (both[0][left], both[0][right])
        keep = (low <= high) | is_nan(high)
        both[left], both[right] = keep.select(both[left], both[right]), keep.select(both[right], both[left])
    return both[0], both[1]


def _sort(x: Scalars, dim: int = -1, descending: bool = False, stable: Any = None, k: Any = None) -> tuple:
    parts = _sorted(x.moved(np.swapaxes, dim, -1), descending)
    return tuple(part[..., :k].moved(np.swapaxes, dim, -1) for part in parts)


def _topk(x: Scalars, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple:
    if not sorted:
        raise Unsupported("it calls topk with sorted=False, whose order is not defined")
    return _sort(x, dim, largest, k=k)


def _middle(x: Scalars) -> tuple[Scalars, ...]:
    """The lower median and its position; NaN if any entry is."""
    values, positions = _sorted(x)
    spoilt, middle = is_nan(values[..., -1]), (x.shape[-1] - 1) // 2
    first_nan = _first_largest(x)
    return tuple(spoilt.select(bad, part[..., middle]) for bad, part in zip(first_nan, (values, positions)))


def _logsumexp(x: Scalars) -> Scalars:
    peak = _peak(x)
    shift = abs(peak).equals(math.inf).select(0, peak)
    return log(exp(x - shift[..., None]).sum()) + shift


def _softmax(x: Scalars) -> Scalars:
    weights = exp(x - _peak(x)[..., None])
    return weights * (1 / weights.sum())[..., None]


def _log_softmax(x: Scalars) -> Scalars:
    shifted = x - _peak(x)[..., None]
    return shifted - log(exp(shifted).sum())[..., None]


def _root(total: Scalars, order: float = 2) -> Scalars:
    """The root of a sum of powers, with torch's zero gradient at zero."""
    return total.select(total.select(total, 1) ** (1 / order), 0)


def _norm(x: Scalars, order: float) -> Scalars:
    if order == 0:
        return x.differs(0).sum()
    if order == 1:
        return abs(x).sum()
    if abs(order) == math.inf:
        return _largest(abs(x)) if order > 0 else -_largest(-abs(x))
    if order < 1:
        return _root(x.select(abs(x) ** order, 0 if order > 0 else math.inf).sum(), order)
    return _root(((x if order % 2 == 0 else abs(x)) ** order).sum(), order)


def _variance(x: Scalars, correction: float | None = None) -> Scalars:
    freedom = max(x.shape[-1] - (1 if correction is None else correction), 0)
    return ((x - _mean(x)[..., None]) ** 2).sum() / freedom


def _layer_norm(x: Scalars, shape: list[int], weight: Any, bias: Any, eps: float) -> tuple[Scalars, None, None]:
    rows = x.moved(np.reshape, (-1, math.prod(shape)))
    result = ((rows - _mean(rows)[:, None]) * (1 / sqrt(_variance(rows, 0) + eps))[:, None]).moved(np.reshape, x.shape)
    return result * (1 if weight is None else weight) + (0 if bias is None else bias), None, None


def _smallest(x: Scalars) -> Scalars:
    return -_largest(-x)


def _vector_norm(x: Scalars, ord: float | None = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    return _reduction(_norm)(x, dim, keepdim, order=2 if ord is None else ord)


RULES: dict[str, Callable[..., Any]] = {
    "sum": _reduction(Scalars.sum),
    "nansum": _reduction(lambda x: is_nan(x).select(0, x).sum()),
    "mean": _reduction(_mean),
    "prod": _reduction(lambda x: x.fold(Scalars.__mul__, 1)),
    "any": _reduction(lambda x: x.differs(0).fold(Scalars.__or__, 0)),
    "all": _reduction(lambda x: x.differs(0).fold(Scalars.__and__, 1)),
    "count_nonzero": _reduction(lambda x: x.differs(0).sum()),
    "amax": _reduction(_largest),
    "amin": _reduction(_smallest),
    "max": _extreme(_largest, _first_largest),
    "min": _extreme(_smallest, _first_smallest),
    "median": _extreme(lambda x: _shared(_middle(x)[0], x), _middle),
    "sort": _sort,
    "topk": _topk,
    "argmax": _reduction(lambda x: _first_largest(x)[1]),
    "argmin": _reduction(lambda x: _first_largest(-x)[1]),
    "logsumexp": _reduction(_logsumexp),
    "var": _reduction(_variance),
    "std": _reduction(lambda x, correction=None: _root(_variance(x, correction))),
    "linalg_vector_norm": _vector_norm,
    "norm": _vector_norm,
    "dist": lambda x, y, p=2: _vector_norm(x - y, p),
    "_cdist_forward": lambda x, y, p, mode=None: _norm(x[..., :, None, :] - y[..., None, :, :], p),
    "cumsum": _scan(Scalars.__add__),
    "cumprod": _scan(Scalars.__mul__),
    "_softmax": _along(_softmax),
    "_log_softmax": _along(_log_softmax),
    "native_layer_norm": _layer_norm,
}
