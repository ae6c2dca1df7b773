"""Python numbers given as arguments, which have no dtype until they join an objective."""

from __future__ import annotations

import warnings
from numbers import Real
from typing import Any

import numpy as np
import torch

from solver._messages import caller
from solver._program.captures import tensors_in
from solver.geometry import Manifold, Variable

from ._version import Watched
from .array import Array, specimen


class Numbers(Variable, Watched):
    """A variable that remembers its Python values, so that converting it loses no digits."""

    renamable = False  # The library chose the name, which may gain a suffix where an objective has it already.

    def __init__(self, values: Any, name: str | None = None) -> None:
        super().__init__(torch.tensor(values, dtype=torch.get_default_dtype()), name or Variable._default_name())
        self.values = np.array(values, dtype=np.float64)

    @torch.inference_mode(False)  # The user may write to it later, outside that mode.
    def to(self, *args: Any, **kwargs: Any) -> None:
        old = self.tensor
        super().to(*args, **kwargs)
        if self.dtype != old.dtype and not old.requires_grad:
            exact = torch.from_numpy(self.values.copy())
            if torch.equal(old.flatten(), exact.to(old).flatten()):
                self.tensor = exact.to(self.tensor).reshape(old.shape)


def refuse_learned(values: Any) -> None:
    """A list is read once, so a Parameter in it would keep its first value."""
    if isinstance(values, (list, tuple)) and any(x.requires_grad for x in tensors_in(values)):
        raise ValueError(
            "A list of numbers holds a tensor that requires a gradient, and would not follow it. Give one Parameter "
            "for all of it, or a named th.Variable, and pass torch.stack of the entries as an input at every call."
        )


def as_tensor(value: Any, dtype: torch.dtype | None, device: torch.device | str | None) -> torch.Tensor:
    """As `torch.as_tensor`, which would drop the gradients of the tensors in a list."""
    if isinstance(value, (list, tuple)) and any(x.requires_grad for x in tensors_in(value)):
        return torch.stack([as_tensor(entry, dtype, device) for entry in value])
    return torch.as_tensor(value, dtype=dtype, device=device)


def as_variable(
    value: Any, device: torch.device | str | None = None, dtype: torch.dtype | None = None, name: str | None = None
) -> Variable:
    """A Variable unchanged; a Python float as a (1, 1) Variable; anything else as one of its `torch.as_tensor` shape.

    Without `dtype`, a float takes the dtype of the objective that it joins.
    """
    if isinstance(value, Variable):
        return value
    if isinstance(value, float) and dtype is None:
        number = Numbers([[value]], name)
        number.to(device=device)
        return number
    return Variable(as_tensor([[value]] if isinstance(value, float) else value, dtype, device), name)


def as_scalar(value: Any, what: str, name: str | None = None) -> Variable:
    """A number, tensor, Variable or Array with one value for each batch element, as a variable of shape (B, 1)."""
    variable = as_variable(float(value) if isinstance(value, Real) else value, name=name)
    shape = specimen(variable).shape
    if isinstance(variable, Array):
        if shape[1:] != (1,):
            raise ValueError(
                f"{what} must be an Array of shape (batch, K, 1), but its elements have {tuple(shape[1:])}."
            )
    elif sum(size != 1 for size in shape) > 1 or (isinstance(variable, Manifold) and shape[1:] != (1,)):
        raise ValueError(
            f"{what} must hold one value for each batch element, (B, 1), but has shape {tuple(shape)}. For one for "
            "each of K costs, give a th.Array(th.Variable, tensor) of shape (B, K, 1)."
        )
    elif shape[1:] != (1,):
        if len(shape) > 2 and shape[0] < shape.numel():
            warnings.warn(
                f"{what} has shape {tuple(shape)}, and is taken as a batch of {shape.numel()}. For a value for each "
                "element of an array, pass th.Array(th.Variable, tensor).",
                stacklevel=caller(),
            )
        variable.tensor = variable.tensor.reshape(-1, 1)
    return variable
