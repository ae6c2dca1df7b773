"""Directions: the points of a sphere."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from solver.geometry._jacobians import OptionalJacobians
from solver.geometry.manifold import Manifold, _describe
from solver.lie._series import near_zero, polynomial, stumpff

if TYPE_CHECKING:
    from typing_extensions import Self

_LENGTH_SLACK = {torch.float32: 4e-4, torch.float64: 2e-5}  # Of the squared length, as for a rotation's columns.
_ARCTANGENT = [(-1) ** k / (2 * k + 1) for k in range(7)]  # arctan(x) / x, as a series in x².


class UnitVector(Manifold):
    """A (B, size) vector of length one, such as a bearing, a normal or gravity's direction. It has size − 1 dof.

    `retract` follows a great circle by the angle ‖δ‖. The tangent's basis is the image of the first size − 1 axes under
    the Householder reflection that takes the last axis to ±x. The default value is the last axis of three.
    """

    def __init__(
        self,
        size: int = 3,
        tensor: Tensor | None = None,
        name: str | None = None,
        dtype: torch.dtype | None = None,
        strict_checks: bool = False,
        disable_checks: bool = False,
    ) -> None:
        super().__init__(
            size, tensor=tensor, name=name, dtype=dtype, strict_checks=strict_checks, disable_checks=disable_checks
        )

    @staticmethod
    def _init_tensor(size: int) -> Tensor:
        if not isinstance(size, int) or size < 2:
            got = _describe(size) if isinstance(size, Tensor) else repr(size)
            raise ValueError(f"UnitVector's first argument is its size, 2 or more, not {got}. Pass data as tensor=...")
        return torch.eye(size)[-1:].clone()

    @classmethod
    def _check_shape(cls, shape: torch.Size) -> None:
        if len(shape) != 2 or shape[1] < 2:
            raise ValueError(f"{cls.__name__} holds a tensor of shape (B, 2 or more), but got {tuple(shape)}.")

    @staticmethod
    def _check_tensor_impl(tensor: Tensor) -> bool:
        return bool(((tensor.square().sum(1) - 1).abs() <= _LENGTH_SLACK[tensor.dtype]).all())

    @classmethod
    def normalize(cls, tensor: Tensor) -> Tensor:
        """Each row scaled to length one. A row of zeros becomes the last axis."""
        largest = tensor.detach().abs().amax(1, keepdim=True)
        last = torch.arange(tensor.shape[1], device=tensor.device) == tensor.shape[1] - 1
        return _unit(torch.where(largest == 0, last, tensor / torch.where(largest == 0, 1, largest)))

    def dof(self) -> int:
        return self.tensor.shape[1] - 1

    def _reflected(self, y: Tensor) -> Tensor:
        """y under the Householder reflection, which is its own inverse. Its sign keeps the divisor from zero."""
        x = self.tensor
        pole = torch.where(x[:, -1:] < 0, -1, 1)
        normal = torch.cat([x[:, :-1], x[:, -1:] + pole], dim=1)
        return y - normal * ((normal * y).sum(1, keepdim=True) / (1 + pole * x[:, -1:]))

    def _retract_impl(self, delta: Tensor) -> Self:
        cosine, sinc, _ = stumpff(delta.square().sum(1, keepdim=True), 2)
        tangent = self._reflected(torch.nn.functional.pad(delta, (0, 1)))
        return self._result(_unit(cosine * self.tensor + sinc * tangent))

    def _local_impl(self, variable2: UnitVector, jacobians: OptionalJacobians = None) -> Tensor:
        across, along = self._reflected(variable2.tensor)[:, :-1], (self.tensor * variable2.tensor).sum(1, keepdim=True)
        square = across.square().sum(1, keepdim=True)
        near, opposite = near_zero(square, 0.05, 0.003) & (along > 0), (square == 0) & (along < 0)
        cosine, sine = torch.where(near, along, 1), torch.where(near | opposite, 1, square).sqrt()
        series = polynomial(torch.where(near, square, 0) / cosine.square(), _ARCTANGENT) / cosine
        tangent = across * torch.where(near, series, torch.atan2(sine, along) / sine)
        # Every great circle leads to the antipode. The slope along the chosen one lets a solve leave that point.
        first = torch.arange(across.shape[1], device=across.device) == 0
        return torch.where(opposite & first, torch.pi - across, tangent)


def _unit(x: Tensor) -> Tensor:
    return x / x.square().sum(1, keepdim=True).sqrt()
