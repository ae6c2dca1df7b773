"""Rotations and poses in the plane."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from solver.geometry import _jacobians
from solver.geometry._jacobians import OptionalJacobians
from solver.geometry._matrix_group import Rotation, Transformation, as_rows
from solver.geometry.vector import Point2
from solver.lie import se2, so2


def _random_rotation(numbers: Tensor, uniform: bool) -> Tensor:
    return so2.exp(math.pi * (2 * numbers - 1 if uniform else numbers))


class SO2(Rotation):
    """A rotation of the plane, stored as (B, 2): cos θ, sin θ. The tangent is θ.

    Give `theta`, of shape (B,) or (B, 1), or `tensor`, or neither for the identity.
    """

    _lie = so2
    _COORDINATES = "theta"

    def __init__(
        self,
        theta: Tensor | None = None,
        tensor: Tensor | None = None,
        name: str | None = None,
        dtype: torch.dtype | None = None,
        strict_checks: bool = False,
        disable_checks: bool = False,
    ) -> None:
        super().__init__(theta, tensor, name, dtype, strict_checks, disable_checks)

    @classmethod
    def _from_coordinates(cls, coordinates: Tensor) -> Tensor:
        if isinstance(coordinates, Tensor) and coordinates.ndim == 1:
            coordinates = coordinates.unsqueeze(1)
        return so2.exp(as_rows("theta", coordinates, 1))

    @staticmethod
    def _is_member(entries: Sequence[Any], tolerance: float) -> Any:
        cos, sin = entries
        return abs(cos * cos + sin * sin - 1) <= tolerance

    @classmethod
    def _sample(cls, draw: Callable[..., Tensor], size: tuple[int, ...], uniform: bool) -> Tensor:
        return _random_rotation(draw(cls._batch_size(size), 1), uniform)

    def theta(self) -> Tensor:
        """The angle in [−π, π], of shape (B, 1)."""
        return so2.log(self.tensor)

    def to_cos_sin(self) -> tuple[Tensor, Tensor]:
        """cos θ and sin θ, each of shape (B,)."""
        return self.tensor[..., 0], self.tensor[..., 1]

    def update_from_angle(self, theta: Tensor) -> None:
        """Takes the value of `SO2(theta)`."""
        self.update(self._from_coordinates(theta))


class SE2(Transformation):
    """A pose in the plane, stored as (B, 4): x, y, cos θ, sin θ. The tangent is (ux, uy, θ).

    Give `x_y_theta`, of shape (B, 3), or `tensor`, or neither for the identity.
    """

    _lie = se2
    _COORDINATES = "x_y_theta"

    def __init__(
        self,
        x_y_theta: Tensor | None = None,
        tensor: Tensor | None = None,
        name: str | None = None,
        dtype: torch.dtype | None = None,
        strict_checks: bool = False,
        disable_checks: bool = False,
    ) -> None:
        super().__init__(x_y_theta, tensor, name, dtype, strict_checks, disable_checks)

    @classmethod
    def _from_coordinates(cls, coordinates: Tensor) -> Tensor:
        x, y, theta = as_rows("x_y_theta", coordinates, 3).unbind(1)
        return torch.stack([x, y, theta.cos(), theta.sin()], 1)

    @staticmethod
    def _is_member(entries: Sequence[Any], tolerance: float) -> Any:
        return SO2._is_member(entries[2:], tolerance)

    @classmethod
    def _sample(cls, draw: Callable[..., Tensor], size: tuple[int, ...], uniform: bool) -> Tensor:
        numbers = draw(cls._batch_size(size), 3)
        return se2.from_parts(_random_rotation(numbers[:, 2:], uniform), numbers[:, :2])

    @property
    def rotation(self) -> SO2:
        """R."""
        return SO2._wrap(self.tensor[..., 2:].clone())

    @property
    def translation(self) -> Point2:
        """(x, y)."""
        return Point2._wrap(self.tensor[..., :2].clone())

    def theta(self, jacobians: OptionalJacobians = None) -> Tensor:
        """The angle in [−π, π], of shape (B, 1). The Jacobian is [0 0 1]."""
        _jacobians.check_empty(jacobians)
        if jacobians is not None:
            jacobians.append(_jacobians.identity(3, self.tensor)[:, 2:])
        return so2.log(self.tensor[..., 2:])

    def xy(self, jacobians: OptionalJacobians = None) -> Point2:
        """The translation. The Jacobian is [R 0]."""
        _jacobians.check_empty(jacobians)
        if jacobians is not None:
            rotation = so2.to_matrix(self.tensor[..., 2:])
            jacobians.append(torch.cat([rotation, torch.zeros_like(rotation[..., :1])], -1))
        return self.translation

    def update_from_x_y_theta(self, x_y_theta: Tensor) -> None:
        """Takes the value of `SE2(x_y_theta)`."""
        self.update(self._from_coordinates(x_y_theta))

    def update_from_rot_and_trans(self, rotation: SO2, translation: Point2) -> None:
        """Takes the given rotation and translation."""
        self._check_parts(rotation, SO2, translation)
        self.update(se2.from_parts(rotation.tensor, translation.tensor))
