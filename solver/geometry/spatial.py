"""Rotations, poses and similarities in space."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from solver._torch import may_be_in_dispatch_mode, may_be_in_forward_mode
from solver.geometry._matrix_group import Rotation, Transformation, as_rows
from solver.geometry.switches import _may_read_values
from solver.geometry.vector import Point3
from solver.lie import se3, sim3, so3
from solver.lie._quaternion import rotation_rows

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from typing_extensions import Self


def _is_rotation(entries: Sequence[Any], width: int, tolerance: float, scaled: bool = False) -> Any:
    """Whether the left 3×3 block of a flattened 3×width matrix is a rotation, or if `scaled` a multiple of one."""
    (a, b, c), (d, e, f), (g, h, i) = entries[:3], entries[width : width + 3], entries[2 * width : 2 * width + 3]
    first, second, third = a * a + b * b + c * c, d * d + e * e + f * f, g * g + h * h + i * i
    unit = (first + second + third) / 3 if scaled else 1.0
    limit = tolerance * unit
    return (
        (abs(first - unit) <= limit)
        & (abs(second - unit) <= limit)
        & (abs(third - unit) <= limit)
        & (abs(a * d + b * e + c * f) <= limit)
        & (abs(a * g + b * h + c * i) <= limit)
        & (abs(d * g + e * h + f * i) <= limit)
        & (a * (e * i - f * h) + b * (f * g - d * i) + c * (d * h - e * g) > 0)
    )


def _is_plain_row(tensor: Tensor) -> bool:
    """Whether `tensor` is one row that nothing differentiates or records, so that Python floats can stand for it."""
    return (
        tensor.shape[0] == 1
        and type(tensor) is Tensor
        and tensor.is_cpu
        and not tensor.requires_grad
        and _may_read_values()
        and not may_be_in_forward_mode()
        and not (torch.compiler.is_compiling() or torch.jit.is_tracing() or may_be_in_dispatch_mode())
    )


def _from_quaternion(rows: Tensor) -> Tensor:
    """R for (B, 4) rows, or [R | t] for (B, 7) rows that begin with t."""
    if _is_plain_row(rows):
        # Pose graphs are built one pose at a time, and thirty torch calls take ten times as long as this.
        *position, w, x, y, z = rows.tolist()[0]
        if w * w + x * x + y * y + z * z != 0:
            matrix = rotation_rows(w, x, y, z)
            for row, coordinate in zip(matrix, position):
                row.append(coordinate)
            return torch.tensor([matrix], dtype=rows.dtype, device=rows.device)
    if _may_read_values() and not rows.is_meta and (zero := rows[:, -4:].square().sum(1) == 0).any():
        raise ValueError(f"The quaternion of batch element {int(zero.nonzero()[0])} is zero. The identity has w = 1.")
    return so3.from_quaternion(rows) if rows.shape[1] == 4 else se3.from_position_quaternion(rows)


class SO3(Rotation):
    """A rotation of space, stored as a (B, 3, 3) matrix. The tangent is the rotation vector.

    Give `quaternion`, of shape (B, 4) in the order w, x, y, z, or `tensor`, or neither for the identity.
    """

    _lie = so3
    _COORDINATES = "quaternion"

    def __init__(
        self,
        quaternion: Tensor | None = None,
        tensor: Tensor | None = None,
        name: str | None = None,
        dtype: torch.dtype | None = None,
        strict_checks: bool = False,
        disable_checks: bool = False,
    ) -> None:
        super().__init__(quaternion, tensor, name, dtype, strict_checks, disable_checks)

    @classmethod
    def _from_coordinates(cls, coordinates: Tensor) -> Tensor:
        return _from_quaternion(as_rows("quaternion", coordinates, 4))

    @staticmethod
    def _is_member(entries: Sequence[Any], tolerance: float) -> Any:
        return _is_rotation(entries, 3, tolerance)

    @classmethod
    def _sample(cls, draw: Callable[..., Tensor], size: tuple[int, ...], uniform: bool) -> Tensor:
        batch = cls._batch_size(size)
        if not uniform:
            return so3.exp(math.pi * draw(batch, 3))
        # Shoemake: a uniform point of the 3-sphere is two uniform phases, whose squared amplitudes split 1 uniformly.
        share, first, second = draw(3, batch)
        a, b, first, second = (1 - share).sqrt(), share.sqrt(), 2 * math.pi * first, 2 * math.pi * second
        return so3.from_quaternion(
            torch.stack([a * first.sin(), a * first.cos(), b * second.sin(), b * second.cos()], 1)
        )

    @classmethod
    def unit_quaternion_to_SO3(cls, quaternion: Tensor) -> Self:
        """The same as `SO3(quaternion)`."""
        return cls._wrap(cls._from_coordinates(quaternion))

    def to_quaternion(self) -> Tensor:
        """The (B, 4) unit quaternion w, x, y, z, with w ≥ 0."""
        return so3.to_quaternion(self.tensor)

    def update_from_unit_quaternion(self, quaternion: Tensor) -> None:
        """Takes the value of `SO3(quaternion)`."""
        self.update(self._from_coordinates(quaternion))


class SE3(Transformation):
    """A pose in space, stored as (B, 3, 4): [R | t]. The tangent is three translations, then three rotations.

    Give `x_y_z_quaternion`, of shape (B, 7): x, y, z, qw, qx, qy, qz; or `tensor`; or neither for the identity.
    """

    _lie = se3
    _COORDINATES = "x_y_z_quaternion"

    def __init__(
        self,
        x_y_z_quaternion: Tensor | None = None,
        tensor: Tensor | None = None,
        name: str | None = None,
        dtype: torch.dtype | None = None,
        strict_checks: bool = False,
        disable_checks: bool = False,
    ) -> None:
        super().__init__(x_y_z_quaternion, tensor, name, dtype, strict_checks, disable_checks)

    @classmethod
    def _from_coordinates(cls, coordinates: Tensor) -> Tensor:
        return _from_quaternion(as_rows("x_y_z_quaternion", coordinates, 7))

    @staticmethod
    def _is_member(entries: Sequence[Any], tolerance: float) -> Any:
        return _is_rotation(entries, 4, tolerance)

    @classmethod
    def _sample(cls, draw: Callable[..., Tensor], size: tuple[int, ...], uniform: bool) -> Tensor:
        batch = cls._batch_size(size)
        return se3.from_parts(SO3._sample(draw, size, uniform), draw(batch, 3))

    @classmethod
    def x_y_z_unit_quaternion_to_SE3(cls, x_y_z_quaternion: Tensor) -> Self:
        """The same as `SE3(x_y_z_quaternion)`."""
        return cls._wrap(cls._from_coordinates(x_y_z_quaternion))

    def rotation(self) -> SO3:
        """R."""
        return SO3._wrap(self.tensor[..., :3].clone())

    def translation(self) -> Point3:
        """t."""
        return Point3._wrap(self.tensor[..., 3].clone())

    def to_x_y_z_quaternion(self) -> Tensor:
        """The (B, 7) tensor x, y, z, qw, qx, qy, qz, with qw ≥ 0."""
        return se3.to_position_quaternion(self.tensor)

    def update_from_x_y_z_quaternion(self, x_y_z_quaternion: Tensor) -> None:
        """Takes the value of `SE3(x_y_z_quaternion)`."""
        self.update(self._from_coordinates(x_y_z_quaternion))

    def update_from_rot_and_trans(self, rotation: SO3, translation: Point3) -> None:
        """Takes the given rotation and translation."""
        self._check_parts(rotation, SO3, translation)
        self.update(se3.from_parts(rotation.tensor, translation.tensor))


class Sim3(Transformation):
    """A similarity p ↦ s·R·p + t, stored as (B, 3, 4): [s·R | t]. The tangent is SE3's, followed by log s.

    Give `x_y_z_quaternion_scale`, of shape (B, 8): x, y, z, qw, qx, qy, qz, s; or `tensor`; or neither for the
    identity. In `rand` and `randn`, log s is drawn like a coordinate.
    """

    _lie = sim3
    _COORDINATES = "x_y_z_quaternion_scale"

    def __init__(
        self,
        x_y_z_quaternion_scale: Tensor | None = None,
        tensor: Tensor | None = None,
        name: str | None = None,
        dtype: torch.dtype | None = None,
        strict_checks: bool = False,
        disable_checks: bool = False,
    ) -> None:
        super().__init__(x_y_z_quaternion_scale, tensor, name, dtype, strict_checks, disable_checks)

    @classmethod
    def _from_coordinates(cls, coordinates: Tensor) -> Tensor:
        rows = as_rows("x_y_z_quaternion_scale", coordinates, 8)
        if _may_read_values() and not rows.is_meta and (rows[:, 7] <= 0).any():
            raise ValueError(f"The scale of a Sim3, its last coordinate, must be positive, but got {rows[:, 7].min()}.")
        return sim3.from_parts(_from_quaternion(rows[:, 3:7]), rows[:, :3], rows[:, 7:])

    @staticmethod
    def _is_member(entries: Sequence[Any], tolerance: float) -> Any:
        return _is_rotation(entries, 4, tolerance, scaled=True)

    @classmethod
    def _sample(cls, draw: Callable[..., Tensor], size: tuple[int, ...], uniform: bool) -> Tensor:
        batch = cls._batch_size(size)
        return sim3.from_parts(SO3._sample(draw, size, uniform), draw(batch, 3), draw(batch, 1).exp())

    def rotation(self) -> SO3:
        """R."""
        return SO3._wrap(sim3.rotation(self.tensor))

    def translation(self) -> Point3:
        """t."""
        return Point3._wrap(self.tensor[..., 3].clone())

    def scale(self) -> Tensor:
        """s, of shape (B, 1)."""
        return sim3.scale(self.tensor)

    def to_x_y_z_quaternion_scale(self) -> Tensor:
        """The (B, 8) tensor x, y, z, qw, qx, qy, qz, s, with qw ≥ 0."""
        return torch.cat([self.tensor[..., 3], self.rotation().to_quaternion(), self.scale()], -1)

    def update_from_x_y_z_quaternion_scale(self, x_y_z_quaternion_scale: Tensor) -> None:
        """Takes the value of `Sim3(x_y_z_quaternion_scale)`."""
        self.update(self._from_coordinates(x_y_z_quaternion_scale))
