"""Weights. A weight multiplies the residual, so it is a square root of the information."""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from solver._messages import caller
from solver.geometry import Variable

from .array import Array, specimen
from .function import Function
from .information import diagonal_root, is_vanished, largest_at_zero, matrix_fault, upper_root
from .number import Numbers, as_scalar, as_variable, refuse_learned


class CostWeight(Function, ABC):
    """A linear map of the residual. A subclass registers its data as auxiliary variables and gives `weight_error`."""

    _is_information = False  # The cost is linear in the weight's variable, and so has a slope where that is zero.

    @abstractmethod
    def weight_error(self, error: Tensor) -> Tensor:
        """The weighted (B, m) error."""

    def weight_jacobians_and_error(self, jacobians: Sequence[Tensor], error: Tensor) -> tuple[list[Tensor], Tensor]:
        """The weighted (B, m, d) Jacobians, and the weighted error."""
        weighted = [torch.stack([self.weight_error(column) for column in J.unbind(2)], dim=2) for J in jacobians]
        return weighted, self.weight_error(error)

    def is_zero(self) -> Tensor:
        """bool (B,): where the weight is zero. There the cost is left out, even if its data is NaN."""
        raise NotImplementedError

    def _fault(self, variable: Variable, value: Tensor) -> str:
        """Why a value of one of its variables makes the cost NaN, or nothing. See `CostFunction._fault`."""
        return ""

    def _check_width(self, width: int, error: Tensor) -> None:
        if width != error.shape[1]:
            raise ValueError(f"Weight {self._name!r} is for {width} residuals, but its cost has {error.shape[1]}.")


def _present(weights: Tensor, values: Tensor) -> Tensor:
    """A (B, m) error or (B, m, d) Jacobian, with zeros for what is missing where the (B, m) `weights` are zero.
    Missing data is not finite, or is a huge marker such as 1e10."""
    used = (weights if values.ndim == 2 else weights[:, :, None]) != 0
    return torch.where(used | (values.abs() < largest_at_zero(values.dtype)), values, 0)


class _Scaling(CostWeight):
    """A weight that multiplies the error entry by entry."""

    def _factors(self) -> Tensor:
        return self.aux_var_at(0).tensor

    def _scaled(self, values: Tensor) -> Tensor:
        factors = self._factors()
        if factors.shape[1] != 1:
            self._check_width(factors.shape[1], values)
        if factors.shape[1] != 1 or self._is_information:  # Otherwise a zero leaves out the whole cost.
            values = _present(self.aux_var_at(0).tensor, values)
        return values * (factors if values.ndim == 2 else factors[:, :, None])

    def weight_error(self, error: Tensor) -> Tensor:
        return self._scaled(error)

    def weight_jacobians_and_error(self, jacobians: Sequence[Tensor], error: Tensor) -> tuple[list[Tensor], Tensor]:
        return [self._scaled(J) for J in jacobians], self._scaled(error)

    def is_zero(self) -> Tensor:
        return ~self.aux_var_at(0).tensor.any(1)


class ScaleCostWeight(_Scaling):
    """scale · error. `scale` is a number, or holds one value for each batch element: (B,) or (B, 1)."""

    def __init__(self, scale: float | Tensor | Variable, name: str | None = None) -> None:
        super().__init__(name)
        self.scale = as_scalar(scale, f"The scale of {self._name!r}")
        self.register_aux_var("scale")


def _batched(value: Any, axes: int) -> Variable:
    """`value` as a variable, with a batch axis added if it has only the `axes` of one element."""
    refuse_learned(value)
    variable = Numbers(value) if isinstance(value, (list, tuple)) else as_variable(value)
    if not isinstance(variable, Array) and variable.ndim == axes:
        variable.tensor = variable.tensor[None]
    return variable


class DiagonalCostWeight(_Scaling):
    """diagonal ⊙ error, with `diagonal` of shape (B, m). Where an entry is zero, the error may be NaN."""

    def __init__(self, diagonal: Sequence[float] | Tensor | Variable, name: str | None = None) -> None:
        super().__init__(name)
        if getattr(diagonal, "ndim", None) == 1 or (isinstance(diagonal, Sequence) and isinstance(diagonal[0], float)):
            warnings.warn(f"The 1-D diagonal of {self._name!r} is taken as (1, m): a batch of 1.", stacklevel=caller())
        self.diagonal = self._rows(diagonal)
        self.register_aux_var("diagonal")

    def _rows(self, value: Sequence[float] | Tensor | Variable) -> Variable:
        variable = _batched(value, 1)
        if len(shape := specimen(variable).shape) != 2:
            raise ValueError(f"The diagonal of {self._name!r} must have shape (B, m), but has {tuple(shape)}.")
        return variable

    @staticmethod
    def from_information(
        information: Sequence[float] | Tensor | Variable, name: str | None = None
    ) -> DiagonalCostWeight:
        """The weight that makes the cost ½ Σ cᵢ eᵢ², for confidences c ≥ 0 of shape (m,) or (B, m).

        c itself is the auxiliary variable, `.information`. Unlike with a weight of √c, its gradient is right at zero.
        """
        return DiagonalInformationCostWeight(information, name)


class _Information(CostWeight):
    """A weight that is the root of its only variable."""

    information: Variable
    _is_information = True

    def _hold_information(self, information: Variable, given: object) -> None:
        if not information.tensor.is_floating_point():
            raise ValueError(f"The information of {self._name!r} is {information.dtype}; convert it with .float().")
        self.information = information
        self.register_aux_var("information")
        # A variable may hold a placeholder, and is judged when a solve uses it.
        if not isinstance(given, Variable) and (fault := self._fault(information, information.tensor.detach())):
            raise ValueError(f"The information of {self._name!r} {fault}.")

    @abstractmethod
    def _vanished_rows(self) -> Tensor:
        """bool (B, m or 1): those of the root that stand for zero."""

    def _as_variable(self, root: Tensor) -> Variable:
        return Array(Variable, root) if isinstance(self.information, Array) else Variable(root)


class DiagonalInformationCostWeight(_Information, DiagonalCostWeight):
    """√information ⊙ error. `DiagonalCostWeight.from_information` makes one."""

    def __init__(self, information: Sequence[float] | Tensor | Variable, name: str | None = None) -> None:
        CostWeight.__init__(self, name)
        self._hold_information(self._rows(information), information)

    @property
    def diagonal(self) -> Variable:  # type: ignore[override]
        return self._as_variable(self._factors())

    def _factors(self) -> Tensor:
        return diagonal_root(self.information.tensor)

    def _vanished_rows(self) -> Tensor:
        return self.information.tensor == 0

    def _fault(self, variable: Variable, value: Tensor) -> str:
        return "is negative; clamp it at zero" if variable is self.information and (value < 0).any() else ""


class MatrixCostWeight(CostWeight):
    """matrix @ error, with `matrix` of shape (m, m) or (B, m, m). The information is matrixᵀ matrix."""

    def __init__(self, matrix: Tensor | Variable, name: str | None = None) -> None:
        super().__init__(name)
        self.matrix = self._square(matrix)
        self.register_aux_var("matrix")

    def _square(self, value: Tensor | Variable) -> Variable:
        variable = _batched(value, 2)
        if len(shape := specimen(variable).shape) != 3 or shape[1] != shape[2]:
            raise ValueError(
                f"The matrix of {self._name!r} must have shape (m, m) or (B, m, m), or be a th.Array of shape "
                f"(B, K, m, m), but has {tuple(variable.shape)}."
            )
        return variable

    @staticmethod
    def from_information(information: Tensor | Variable, name: str | None = None) -> MatrixCostWeight:
        """The weight that makes the cost ½ eᵀ Ω e, for a positive semidefinite Ω of shape (m, m) or (B, m, m).

        Ω itself is the auxiliary variable, `.information`, so it can be updated and learned.
        """
        return InformationCostWeight(information, name)

    def _root(self) -> Tensor:
        return self.matrix.tensor

    def _masked(self, values: Tensor) -> Tensor:
        """The error or Jacobian as it is. Hiding NaN under a zero column, as `InformationCostWeight` does, would
        lengthen the program of every pose graph by a quarter.
        """
        return values

    def weight_error(self, error: Tensor) -> Tensor:
        root = self._root()
        self._check_width(root.shape[2], error)
        return (root * self._masked(error)[:, None]).sum(2)

    def weight_jacobians_and_error(self, jacobians: Sequence[Tensor], error: Tensor) -> tuple[list[Tensor], Tensor]:
        root, weighted = self._root(), MatrixCostWeight.weight_error(self, error)
        return [root @ self._masked(J) for J in jacobians], weighted

    def is_zero(self) -> Tensor:
        return ~self.aux_var_at(0).tensor.flatten(1).any(1)


class InformationCostWeight(_Information, MatrixCostWeight):
    """U @ error, where UᵀU is the information. `MatrixCostWeight.from_information` makes one."""

    def __init__(self, information: Tensor | Variable, name: str | None = None) -> None:
        CostWeight.__init__(self, name)
        self._hold_information(self._square(information), information)

    @property
    def matrix(self) -> Variable:  # type: ignore[override]
        return self._as_variable(self._root())

    def _root(self) -> Tensor:
        return upper_root(self.information.tensor)

    def _vanished_rows(self) -> Tensor:
        return is_vanished(self._root().diagonal(dim1=1, dim2=2))

    def _masked(self, values: Tensor) -> Tensor:
        return _present(self.information.tensor.diagonal(dim1=1, dim2=2), values)

    def _fault(self, variable: Variable, value: Tensor) -> str:
        return matrix_fault(value) if variable is self.information else ""
