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
from .number import Numbers, as_scalar, as_variable


class CostWeight(Function, ABC):
    """A linear map of the residual. A subclass registers its data as auxiliary variables and gives `weight_error`."""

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
        """As for a cost."""
        return ""

    def _check_width(self, width: int, error: Tensor) -> None:
        if width != error.shape[1]:
            raise ValueError(f"Weight {self._name!r} is for {width} residuals, but its cost has {error.shape[1]}.")


class _Scaling(CostWeight):
    def _factors(self) -> Tensor:
        return self.aux_var_at(0).tensor

    def weight_error(self, error: Tensor) -> Tensor:
        factors = self._factors()
        if factors.shape[1] != 1:
            self._check_width(factors.shape[1], error)
        return error * factors

    def weight_jacobians_and_error(self, jacobians: Sequence[Tensor], error: Tensor) -> tuple[list[Tensor], Tensor]:
        return [J * self._factors()[:, :, None] for J in jacobians], self.weight_error(error)

    def is_zero(self) -> Tensor:
        return ~self._factors().any(1)


class ScaleCostWeight(_Scaling):
    """scale · error. `scale` is a number, or holds one value for each batch element: (B,) or (B, 1)."""

    def __init__(self, scale: float | Tensor | Variable, name: str | None = None) -> None:
        super().__init__(name)
        self.scale = as_scalar(scale, f"The scale of {self._name!r}")
        self.register_aux_var("scale")


def _batched(value: Any, axes: int) -> Variable:
    """`value` as a variable, with a batch axis added if it has only the `axes` of one element."""
    variable = Numbers(value) if isinstance(value, (list, tuple)) else as_variable(value)
    if not isinstance(variable, Array) and variable.ndim == axes:
        variable.tensor = variable.tensor[None]
    return variable


class DiagonalCostWeight(_Scaling):
    """diagonal ⊙ error, with `diagonal` of shape (B, m)."""

    def __init__(self, diagonal: Sequence[float] | Tensor | Variable, name: str | None = None) -> None:
        super().__init__(name)
        if getattr(diagonal, "ndim", None) == 1 or (isinstance(diagonal, Sequence) and isinstance(diagonal[0], float)):
            warnings.warn(f"The 1-D diagonal of {self._name!r} is taken as (1, m): a batch of 1.", stacklevel=caller())
        self.diagonal = _batched(diagonal, 1)
        if len(shape := specimen(self.diagonal).shape) != 2:
            raise ValueError(f"The diagonal of {self._name!r} must have shape (B, m), but has {tuple(shape)}.")
        self.register_aux_var("diagonal")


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

    def weight_error(self, error: Tensor) -> Tensor:
        root = self._root()
        self._check_width(root.shape[2], error)
        return (root * error[:, None]).sum(2)

    def weight_jacobians_and_error(self, jacobians: Sequence[Tensor], error: Tensor) -> tuple[list[Tensor], Tensor]:
        root = self._root()
        return [root @ J for J in jacobians], self.weight_error(error)

    def is_zero(self) -> Tensor:
        return ~self.aux_var_at(0).tensor.flatten(1).any(1)


class InformationCostWeight(MatrixCostWeight):
    """What `MatrixCostWeight.from_information` returns."""

    def __init__(self, information: Tensor | Variable, name: str | None = None) -> None:
        CostWeight.__init__(self, name)
        self.information = self._square(information)
        self.register_aux_var("information")
        matrix = self.information.tensor.detach()
        slack = torch.finfo(matrix.dtype).eps ** 0.5 * matrix.abs().amax((-1, -2), keepdim=True)
        for bad, fault in (
            ((matrix - matrix.mT).abs() > slack, "is not symmetric; fill in both triangles"),
            (~upper_root(matrix).isfinite() & matrix.isfinite(), "is not positive semidefinite; clip its eigenvalues"),
        ):
            if bad.any():
                raise ValueError(f"Information matrix {bad.nonzero()[0, :-2].tolist()} of {self._name!r} {fault}.")

    @property
    def matrix(self) -> Variable:  # type: ignore[override]
        root = self._root()
        return Array(Variable, root) if isinstance(self.information, Array) else Variable(root)

    def _root(self) -> Tensor:
        return upper_root(self.information.tensor)


def upper_root(matrix: Tensor) -> Tensor:
    """The upper triangular U with UᵀU = matrix, for a positive semidefinite (..., m, m) matrix; else not finite.

    Unlike `torch.linalg.cholesky` it takes singular matrices, and it traces into a residual program.
    """
    rest, rows = (matrix + matrix.mT) / 2, []
    diagonal = matrix.detach().diagonal(dim1=-2, dim2=-1).abs()
    noise = (
        1024 * torch.finfo(matrix.dtype).eps if matrix.dtype == torch.float64 else 16 * torch.finfo(matrix.dtype).eps
    )
    for j in range(matrix.shape[-1]):
        top, floor = rest[..., 0, :], noise * diagonal[..., j : j + 1]
        flat = (top[..., :1].abs() <= floor) & (top.square() <= floor * diagonal[..., j:]).all(-1, keepdim=True)
        row = torch.where(flat, 0, top / torch.where(flat, 1, top[..., :1]).sqrt())
        rows.append(torch.nn.functional.pad(row, (j, 0)))
        rest = rest[..., 1:, 1:] - row[..., 1:, None] * row[..., None, 1:]
    return torch.stack(rows, dim=-2)
