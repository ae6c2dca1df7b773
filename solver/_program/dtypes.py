"""Torch's dtypes within a program, which holds every value in one floating dtype."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from solver._program.complex import Complex
from solver._program.elementwise import trunc
from solver._program.scalars import Scalars
from solver._program.tape import Unsupported

Value = Scalars | Complex
_INTEGERS = (torch.int32, torch.int64)  # Narrower ones wrap around in ordinary use.


def as_operand(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A tensor as a program of this dtype reads it. A complex one gains an axis for its two parts."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor.resolve_neg().to(dtype)


def is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype is torch.bool)


def common_dtype(operands: Sequence[tuple[torch.dtype, int] | complex]) -> torch.dtype:
    """The dtype in which torch compares these operands: numbers, and tensors given by dtype and rank."""
    samples: list[Any] = [
        torch.empty([0] * x[1], dtype=x[0], device="cpu") if isinstance(x, tuple) else x for x in operands
    ]
    return torch.result_type(*samples) if len(samples) > 1 else samples[0].dtype


class Precision:
    """Gives values the rounding of torch's dtypes, and refuses what a program in `dtype` cannot compute as torch does.

    A program reads a wider input rounded, which is just what a cast to its dtype gives.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        if dtype not in (torch.float32, torch.float64):
            raise Unsupported(f"it computes in {dtype}")
        self.dtype = dtype
        self.exact = 2 / torch.finfo(dtype).eps  # Smaller integers are held exactly.
        self._integer_inputs = np.zeros(0, np.int64)

    def add_input(self, nodes: np.ndarray, dtype: torch.dtype) -> None:
        if is_integer(dtype) and dtype.itemsize > 2:  # Its products may be inexact here, or overflow in torch.
            self._integer_inputs = np.append(self._integer_inputs, nodes)

    def add_choice(self, chosen: Scalars, options: Scalars, dtype: torch.dtype) -> None:
        """Notes integers that are chosen among `options`, and so are only as exact as those are."""
        if is_integer(dtype) and not self._is_exact(options):
            self.add_input(chosen.nodes, dtype)

    def check(self, dtype: torch.dtype, operands: Sequence[Any], compares: bool = False) -> None:
        """Raises Unsupported unless an operation in `dtype` on these values or numbers is torch's."""
        if is_integer(dtype):
            exact = [self._is_exact(x) for x in operands]
            constant = [not isinstance(x, Scalars) or x.graph.values(x.nodes) is not None for x in operands]
            # Rounding keeps an integer on its side of a small constant.
            if not all(exact) and not (compares and any(map(min, exact, constant))):
                raise Unsupported(f"it computes with {dtype} values, which a program may not hold exactly")
        elif dtype is not torch.bool and dtype.to_real() not in (self.dtype, torch.float32):
            raise Unsupported(f"it computes in {dtype} although its inputs are {self.dtype}")

    def _is_exact(self, x: Any) -> bool:
        if not isinstance(x, Scalars):
            return not isinstance(x, int) or abs(x) < self.exact
        values = x.graph.values(x.nodes)
        if values is None:
            return not np.isin(x.nodes, self._integer_inputs).any()
        return bool((abs(values) < self.exact).all())

    def rounded(self, value: Any, dtype: torch.dtype) -> Any:
        """The result of arithmetic as a tensor of `dtype` would hold it."""
        if isinstance(value, Complex):
            return value.each(lambda part: self.rounded(part, dtype.to_real()))
        if dtype is self.dtype or dtype in _INTEGERS:
            return value
        if dtype in (torch.bool, torch.float32):
            return value.differs(0) if dtype is torch.bool else value.apply("Narrow")
        raise Unsupported(f"it computes in {dtype} although its inputs are {self.dtype}")

    def cast(self, value: Any, source: torch.dtype, target: torch.dtype) -> Any:
        if source is target:
            return value
        if target.is_complex:
            value = value if source.is_complex else Complex(value, value * 0)
            return value.each(lambda part: self.cast(part, source.to_real(), target.to_real()))
        if source.is_complex:
            return self.cast(abs(value) if target is torch.bool else value.re, source.to_real(), target)
        if source is torch.bool or target is torch.float64:
            return value
        if not target.is_floating_point and source is torch.float64:
            self.check(source, ())
        if target in _INTEGERS and source.is_floating_point:
            return trunc(value)
        if target is torch.int32 and source is torch.int64:
            self.check(target, [value])
        # A constant is rounded even in a float32 program, whose Hessian is computed in float64.
        constant = target is torch.float32 and value.graph.values(value.nodes) is not None
        return value.apply("Narrow") if constant else self.rounded(value, target)

    @staticmethod
    def number(value: Any, dtype: torch.dtype) -> Any:
        """An argument as an operation in `dtype` reads it."""
        if dtype.to_real() is not torch.float32 or type(value) not in (int, float, complex):
            return value
        with np.errstate(over="ignore"):
            narrow = np.complex64(value).item() if type(value) is complex else np.float32(value).item()
        return value if narrow == value else narrow
