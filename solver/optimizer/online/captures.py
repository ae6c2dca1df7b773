"""Keeps a cost from changing its meaning while a smoother holds it.

A smoother copies the costs' auxiliary variables. It cannot copy what a residual reads from outside, and does not copy
maps, so it watches those. Only parameters, the leaves that require a gradient, are expected to change.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from solver._engine import Kernel, NativeKernel
from solver._torch import version_of
from solver.core._planning.grouping import LARGE
from solver.geometry import Variable

_REMEDY = "Give it to the cost as an auxiliary variable, which the smoother copies"


def _is_parameter(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or (tensor.is_leaf and tensor.requires_grad)


def _version(tensor: Tensor) -> object:
    return None if tensor.is_inference() else version_of(tensor)


class _Seen(NamedTuple):
    tensor: Tensor
    version: object
    copy: Tensor | None  # Of a small tensor, since a write through NumPy leaves the version as it was.

    @staticmethod
    def of(tensor: Tensor) -> _Seen:
        return _Seen(tensor, _version(tensor), None if tensor.numel() > LARGE else tensor.detach().clone())

    def still(self, tensor: Tensor) -> bool:
        if _is_parameter(tensor) and _is_parameter(self.tensor):
            return tensor is self.tensor
        if tensor is not self.tensor and (tensor.requires_grad or self.tensor.requires_grad):
            return False
        if self.copy is None:
            alike = tensor.shape == self.tensor.shape and tensor.data_ptr() == self.tensor.data_ptr()
            return alike and (type(self.version) is not int or _version(tensor) == self.version)
        alike = tensor.shape == self.copy.shape and tensor.dtype == self.copy.dtype
        return alike and (torch.equal(tensor, self.copy) or torch.allclose(tensor, self.copy, 0, 0, equal_nan=True))


def _constants(kernel: Kernel) -> tuple[bytes, ...] | None:
    """A program holds the Python numbers and arrays that its residual read."""
    if not isinstance(kernel, NativeKernel):
        return None
    code = kernel.program("linearize").code
    return code.instructions.tobytes(), code.constants.tobytes()


class Watch:
    """What the costs of one table read, besides their copied data, when the first of them was solved."""

    def __init__(self, name: str, maps: Sequence[Variable]) -> None:
        self._name, self._maps = name, [(v.name, _Seen.of(v.tensor)) for v in maps]
        self._first: tuple[Any, list[_Seen]] | None = None

    def check(self, kernel: Kernel, sources: Callable[[], Iterable[Variable]], again: Callable[[], Kernel]) -> None:
        """`sources` gives the variables from which unknowns have entered, and `again` runs the residual once more."""
        for name, seen in self._maps:
            if not seen.still(seen.tensor):
                raise ValueError(
                    f"{name!r} has been written to since cost {self._name!r} entered, and is too large for the "
                    "smoother to have copied it. Give later costs a new tensor, and leave that one as it was."
                )
        constants = _constants(kernel)
        if self._first is None or (self._first[0] is None) != (constants is None):
            if kernel.captured:
                self._check_unknowns(kernel, sources(), again)
            self._first = constants, [_Seen.of(tensor) for tensor in kernel.captured]
        elif len(kernel.captured) != len(self._first[1]) or not all(map(_Seen.still, self._first[1], kernel.captured)):
            self._refuse("a tensor")
        elif constants != self._first[0]:
            self._refuse("a number, a flag or an array")

    def _refuse(self, what: str) -> NoReturn:
        raise ValueError(
            f"Cost {self._name!r} reads {what} from outside that has changed since the cost entered, which would "
            f"change the past. {_REMEDY}. Only a parameter, which requires a gradient, may change."
        )

    def _check_unknowns(self, kernel: Kernel, sources: Iterable[Variable], again: Callable[[], Kernel]) -> None:
        """A residual may also capture the tensor from which a variable started. Only an alias tells the two apart."""
        captured = {id(tensor) for tensor in kernel.captured}
        if not (suspects := {v: v.tensor for v in sources if id(v.tensor) in captured}):
            return
        try:
            for variable, tensor in suspects.items():
                variable.tensor = tensor.detach()
            culprits = [v for tensor in again().captured for v in suspects if v.tensor is tensor]
        finally:
            for variable, tensor in suspects.items():
                variable.tensor = tensor
        if culprits:
            raise ValueError(
                f"Cost {self._name!r} reads the unknown {culprits[0].name!r} from outside, and would only ever see "
                "its starting value. Make it one of the cost's optimisation variables."
            )

    @property
    def has_parameters(self) -> bool:
        return self._first is not None and any(_is_parameter(seen.tensor) for seen in self._first[1])

    def check_detachable(self) -> None:
        if self._first and any(seen.tensor.grad_fn is not None for seen in self._first[1]):
            raise ValueError(
                f"Cost {self._name!r} reads a computed tensor from outside, whose graph detach() cannot cut. "
                f"{_REMEDY} and cuts, or compute it within the residual."
            )
