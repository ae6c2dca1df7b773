"""Runs a user's function on one problem, to learn the size of its result and to find what would spoil a fit."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from solver._messages import caller
from solver._program.captures import tensors_in

from ._arrays import Argument, Shape, broadcast
from ._unknowns import Unknowns

_LONG = 4000  # Torch calls. Tracing so many takes some seconds.
_TO_NUMPY = (
    "passes a tensor to NumPy, through which no derivative can be taken. Write it in torch (torch.exp for np.exp, "
    "torch.stack for np.array), and convert the arrays that it captures with torch.as_tensor"
)
_TO_PYTHON = (
    "turns a tensor into a Python number, which has no derivative. Write it in torch (torch.exp for math.exp, and no "
    "float() or .item()), or detach() the tensor first if that is meant"
)
_FROM_LIST = (
    "builds a tensor from a list of tensors, which drops their derivatives. Use torch.stack, or return the list"
)
_LEAKS: dict[Any, str] = {
    **dict.fromkeys([Tensor.__array__, Tensor.numpy], _TO_NUMPY),
    **dict.fromkeys([Tensor.__float__, Tensor.__complex__, Tensor.item, Tensor.tolist], _TO_PYTHON),
}
_BUILDERS = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)


class _Watch(TorchFunctionMode):
    """Counts the calls that make a tensor, and refuses those that would drop a derivative in silence."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name, self.calls = name, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        read = args[:1] if func in _LEAKS else [x for x in args if func in _BUILDERS and isinstance(x, (list, tuple))]
        if any(x.requires_grad for x in tensors_in(read)):
            raise TypeError(f"{self.name} {_LEAKS.get(func, _FROM_LIST)}.")
        if func is Tensor.__getitem__ and isinstance(args[1], str):
            raise TypeError(
                f"{self.name} looks up {args[1]!r} in a tensor. A table reaches it as one tensor; to keep the names "
                "of its columns, pass dict(table)."
            )
        try:
            result = func(*args, **(kwargs or {}))
        except RuntimeError as error:
            if not {torch.float32, torch.float64} <= {x.dtype for x in args if isinstance(x, Tensor)}:
                raise
            raise ValueError(  # An operator would take a TypeError for NotImplemented.
                f"{self.name} mixes float32 and float64 tensors: {error}. Its arguments have the widest dtype of the "
                "fit's, which for lists and NumPy arrays is float64. Convert what it captures, or pass tensors."
            ) from error
        self.calls += isinstance(result, Tensor)
        return result


def trial(name: str, function: Callable[..., Tensor], rows: Sequence[Tensor], warn: bool = False) -> Tensor:
    """`function` of the first row of each tensor."""
    with torch.inference_mode(False), torch.enable_grad():
        inputs = [x[:1].detach().clone().requires_grad_(x.is_floating_point()).clone() for x in rows]
        try:
            with _Watch(name) as watch:
                result = function(*inputs)
        except TypeError as error:
            if "numpy.ndarray" not in str(error):  # Torch refuses an array before any mode sees the call.
                raise
            raise TypeError(f"{name} {_TO_NUMPY}.") from error
    if warn and watch.calls > _LONG:
        warnings.warn(
            f"{name} makes {watch.calls:,} torch calls, so tracing it will take some seconds, and it runs once more "
            "at every later fit. Replace its loop by operations on whole tensors, such as cumsum, cumprod or "
            "matrix_exp, or take fewer, longer steps. With pure=True, later fits reuse the trace without running it.",
            stacklevel=caller(),
        )
    return result.detach()


def as_residuals(name: str, result: Any) -> Tensor:
    """What a user's function returned, as one tensor."""
    if isinstance(result, Tensor):
        return result
    if isinstance(result, (list, tuple)) and result:
        return torch.cat([as_residuals(name, part).reshape(-1) for part in result])
    remedy = "Write it in torch." if isinstance(result, (np.ndarray, np.number)) else ""
    raise TypeError(f"{name} must return a tensor, or a list of them, not a {type(result).__name__}. {remedy}".strip())


Array = tuple[str, Tensor, Any]  # A name, a tensor, and the group that it stands for or None.


def _choices(array: Array, batch: Shape) -> list[int]:
    """How many of an array's leading axes could be the batch's, from the most to none."""
    _, tensor, group = array
    most = min(len(batch), tensor.ndim - (0 if group is None else group.ndim - 1))
    return [axes for axes in range(most, -1, -1) if broadcast(tensor.shape[:axes], batch) == batch]


def cut(arrays: Sequence[Array], axes: Sequence[int], batch: Shape) -> list[Argument]:
    return [Argument.cut(name, x, n, batch, group) for (name, x, group), n in zip(arrays, axes)]


def batch_axes(
    name: str, function: Callable[..., Tensor], unknowns: Unknowns, arrays: Sequence[Array], inner: Iterable[int]
) -> list[int]:
    """For each array, how many of its leading axes are the batch's. `function(start, values)` is one problem's.

    All the axes that fit the batch are taken to be its. If the function then fails, one array may be read with fewer,
    as the (2, M) predictors that two curves share are. Where a length of the batch also occurs within a problem, an
    array may fit by chance, and it is refused if the function makes as much sense of either reading. `inner` gives
    more such lengths than the arrays and the result show.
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
        arguments = cut(own, [0] * len(own), ())

        def call(*rows: Tensor) -> Tensor:
            return function(rows[: len(start)], [a.values(x) for a, x in zip(arguments, rows[len(start) :])])

        try:
            return tuple(trial(name, call, [*start, *(a.rows for a in arguments)]).shape)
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
        within = {*found, *inner, *(size for (_, x, _), n in zip(arrays, usual) for size in x.shape[n:])} - {1}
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
