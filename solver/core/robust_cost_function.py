"""Costs that pass through a robust loss."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor

from solver._messages import caller
from solver.geometry import Variable

from .complex_errors import in_parts
from .cost_function import CostFunction, Jacobians
from .cost_weight import CostWeight
from .function import Function
from .number import as_scalar
from .robust_loss import GNCRobustLoss, RobustLoss, with_floor

# Added to ρ, so that the reported error, its root, has two finite derivatives at zero.
_FLOOR = {torch.float32: 1e-20, torch.float64: 1e-100}


class RobustCostFunction(CostFunction):
    """½ρ(s), where s is the squared norm of the wrapped cost's weighted error.

    `log_loss_radius`, (B, 1), is the logarithm of the threshold on s. With `flatten_dims` each residual passes
    through the loss alone. Over arrays, the loss applies to each of the K costs.
    """

    def __init__(
        self,
        cost_function: CostFunction,
        loss_cls: type[RobustLoss],
        log_loss_radius: Variable | Tensor | float,
        flatten_dims: bool = False,
        name: str | None = None,
    ) -> None:
        Function.__init__(self, name)
        if not (isinstance(loss_cls, type) and issubclass(loss_cls, RobustLoss)):
            raise ValueError(f"loss_cls of {self._name!r} must be a class such as th.HuberLoss, not {loss_cls!r}.")
        if issubclass(loss_cls, GNCRobustLoss) != isinstance(self, GNCRobustCostFunction):
            right = "GNCRobustCostFunction" if issubclass(loss_cls, GNCRobustLoss) else "RobustCostFunction"
            raise RuntimeError(f"{type(self).__name__} cannot take {loss_cls.__name__}; use th.{right}.")
        self.cost_function, self.loss_cls, self.loss = cost_function, loss_cls, loss_cls()
        self.flatten_dims = flatten_dims
        self.log_loss_radius = as_scalar(log_loss_radius, f"log_loss_radius of {self._name!r}")
        self.register_aux_var("log_loss_radius")

    @property
    def weight(self) -> CostWeight:
        return self.cost_function.weight

    @weight.setter
    def weight(self, weight: CostWeight) -> None:
        self.cost_function.weight = weight

    def _places(self, optim: bool) -> list[tuple[Function, str]]:
        return self.cost_function._places(optim) + super()._places(optim)

    def _variables(self, optim: bool) -> list[Any]:
        return self.cost_function._variables(optim) + super()._variables(optim)

    def dim(self) -> int:
        return self.cost_function.dim()

    def _innermost(self) -> CostFunction:
        return self.cost_function._innermost()

    def _fault(self, variable: Variable, value: Tensor) -> str:
        return self.cost_function._fault(variable, value)

    def _parameters(self) -> list[Tensor]:
        return [self.log_loss_radius.tensor]

    def _robustify(self, error: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        scale, squares, _ = self.cost_function._robustify(error)
        if self.flatten_dims:
            squares = (squares / (error.shape[1] // squares.shape[1])).expand(-1, error.shape[1])
        else:
            squares = squares.sum(1, keepdim=True)
        rho, slope = self.loss.evaluate(squares, *self._parameters()), self.loss.linearize(squares, *self._parameters())
        floor = _FLOOR.get(rho.dtype, _FLOOR[torch.float32])
        reported = (rho / (error.shape[1] // rho.shape[1]) + floor).sqrt().expand(-1, error.shape[1])
        weight = with_floor(slope, squares)  # Zero where the squares overflow, and a root has no derivative there.
        return scale * torch.where(weight == 0, 0, torch.where(weight == 0, 1, weight).sqrt()), rho, reported

    def weighted_error(self) -> Tensor:
        """Residuals whose squares sum to ρ."""
        error = self._innermost().weighted_error()
        return self._robustify(in_parts(error) if error.is_complex() else error)[2]

    def weighted_jacobians_error(self) -> Jacobians:
        """The wrapped cost's weighted Jacobians and error, times √ρ′."""
        jacobians, error = self._innermost().weighted_jacobians_error()
        if error.is_complex():
            jacobians, error = [in_parts(J) for J in jacobians], in_parts(error)
        scale = self._robustify(error)[0]
        return [scale[..., None] * J for J in jacobians], scale * error

    def error(self) -> Tensor:
        warnings.warn(f"Robust cost {self._name!r} gives only its weighted error.", stacklevel=caller())
        return self.weighted_error()

    def jacobians(self) -> Jacobians:
        warnings.warn(f"Robust cost {self._name!r} gives only its weighted Jacobians.", stacklevel=caller())
        return self.weighted_jacobians_error()


class GNCRobustCostFunction(RobustCostFunction):
    """A robust cost whose loss has a second parameter, `gnc_control_val`, of shape (B, 1)."""

    def __init__(
        self,
        cost_function: CostFunction,
        loss_cls: type[GNCRobustLoss],
        log_loss_radius: Variable | Tensor | float,
        gnc_control_val: Variable | Tensor | float,
        flatten_dims: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(cost_function, loss_cls, log_loss_radius, flatten_dims, name)
        self.gnc_control_val = as_scalar(gnc_control_val, f"gnc_control_val of {self._name!r}")
        self.register_aux_var("gnc_control_val")

    def _parameters(self) -> list[Tensor]:
        return [self.log_loss_radius.tensor, self.gnc_control_val.tensor]
