"""Runs a user's function on one problem, to learn the size of its result and to find what would spoil a fit."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from solver._messages import caller
from solver._program import LostDerivatives
from solver._program.captures import tensors_in
from solver._program.indexing import INDEXING, name_of_call

from ._arrays import needs_double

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


def _is_large_integer(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype is torch.int64 and bool(needs_double(x))


class _Watch(TorchFunctionMode):
    """Counts the calls that make a tensor, and refuses those that would drop a derivative, or digits, in silence."""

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
        single = isinstance(result, Tensor) and result.dtype is torch.float32
        if single and name_of_call(func) not in INDEXING and any(map(_is_large_integer, args)):
            raise ValueError(
                f"{self.name} turns integers above 2²⁴, such as time stamps, into float32, which rounds them. Torch "
                "does that when they meet a Python float. Convert them with .double() first, or pass them as floats."
            )
        self.calls += isinstance(result, Tensor)
        return result


def trial(
    name: str, function: Callable[..., Tensor], start: Sequence[Tensor], data: Sequence[Tensor], warn: bool = False
) -> Tensor:
    """`function` of the first row of each tensor of the unknowns' `start` and of the `data`."""
    with torch.inference_mode(False), torch.enable_grad():
        leaves = [x[:1].detach().clone().requires_grad_(x.is_floating_point()) for x in (*start, *data)]
        inputs = [x.clone() for x in leaves]
        try:
            with LostDerivatives(leaves[: len(start)]) as lost, _Watch(name) as watch:
                result = function(*inputs)
        except TypeError as error:
            if "numpy.ndarray" not in str(error):  # Torch refuses an array before any mode sees the call.
                raise
            raise TypeError(f"{name} {_TO_NUMPY}.") from error
    if lost.fault:
        raise TypeError(f"{name} {lost.fault}.")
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
