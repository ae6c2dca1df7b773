"""The one implementation of the built-in groups, each of which names its module of `solver.lie`."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from solver.geometry import _jacobians
from solver.geometry._jacobians import OptionalJacobians
from solver.geometry.lie_group import LieGroup
from solver.geometry.manifold import Manifold, _check_batches, _describe, _unwrapped
from solver.geometry.vector import Point2, Point3, Vector
from solver.global_params import _params
from solver.lie._blocks import matmul

if TYPE_CHECKING:
    from collections.abc import Sequence

    from typing_extensions import Self

# Up to this batch size, checking Python floats row by row is quicker than the few dozen torch calls.
_FEW_ROWS = 32


def check_shape(what: str, tensor: Any, shape: tuple[int, ...]) -> None:
    if not isinstance(tensor, Tensor) or tensor.shape[1:] != shape:
        raise ValueError(
            f"{what} must be a tensor of shape (B, {', '.join(map(str, shape))}), but got {_describe(tensor)}."
        )


def as_rows(what: str, tensor: Any, width: int) -> Tensor:
    """`tensor` as (B, width); a single row gains a batch axis."""
    tensor = _unwrapped(tensor)
    if isinstance(tensor, Tensor) and tensor.shape == (width,):
        tensor = tensor.unsqueeze(0)
    check_shape(what, tensor, (width,))
    if not tensor.is_floating_point():
        raise ValueError(f"{what} must be float32 or float64, but got {tensor.dtype}. Convert it with .to().")
    return tensor


class MatrixGroup(LieGroup):
    """A Lie group whose operations are those of the module `_lie`."""

    _lie: Any  # a module of solver.lie
    # The constructor's first argument, from which `_from_coordinates` makes the storage.
    _COORDINATES: ClassVar[str]

    def __init__(
        self,
        coordinates: Tensor | None,
        tensor: Tensor | None,
        name: str | None,
        dtype: torch.dtype | None,
        strict_checks: bool,
        disable_checks: bool,
    ) -> None:
        if coordinates is not None:
            if tensor is not None:
                raise ValueError(f"{type(self).__name__} takes `{self._COORDINATES}` or `tensor`, but not both.")
            tensor, dtype, disable_checks = self._from_coordinates(coordinates), None, True
        Manifold.__init__(
            self, tensor=tensor, name=name, dtype=dtype, strict_checks=strict_checks, disable_checks=disable_checks
        )

    @classmethod
    @abstractmethod
    def _from_coordinates(cls, coordinates: Tensor) -> Tensor: ...

    @staticmethod
    @abstractmethod
    def _is_member(entries: Sequence[Any], tolerance: float) -> Any:
        """Whether the stored entries, given as Python floats or as (B,) tensors, are those of a group element."""

    @classmethod
    def _init_tensor(cls) -> Tensor:
        return cls._lie.identity(1)

    @classmethod
    def _check_shape(cls, shape: torch.Size) -> None:
        if shape[1:] != cls._lie.SHAPE:
            expected = ", ".join(map(str, cls._lie.SHAPE))
            remedy = f"{cls.__name__}({cls._COORDINATES}=...).tensor makes one from coordinates."
            if (shape[-2:], cls._lie.SHAPE) == ((4, 4), (3, 4)):
                remedy = "Of a homogeneous matrix, pass the first three rows."
            raise ValueError(
                f"{cls.__name__} holds a tensor of shape (B, {expected}), but got {tuple(shape)}. {remedy}"
            )

    @classmethod
    def _check_tensor_impl(cls, tensor: Tensor) -> bool:
        return cls._are_members(
            tensor, getattr(_params, f"so{cls._lie.DIM}_matrix_eps_float{8 * tensor.element_size()}")
        )

    @classmethod
    def _are_members(cls, tensor: Tensor, tolerance: float) -> bool:
        if tensor.shape[0] <= _FEW_ROWS:
            return all(cls._is_member(row, tolerance) for row in tensor.flatten(1).tolist())
        return bool(cls._is_member(tensor.detach().flatten(1).unbind(1), tolerance).all())

    @classmethod
    def normalize(cls, tensor: Tensor) -> Tensor:
        """The nearest tensor that is a group element, in the Frobenius norm."""
        cls._check_storage(tensor)
        return cls._lie.normalize(tensor)

    def dof(self) -> int:
        return self._lie.DOF

    def _same_space(self, other: Any) -> bool:
        return getattr(other, "_lie", None) is self._lie

    @classmethod
    def exp_map(cls, tangent_vector: Tensor, jacobians: OptionalJacobians = None) -> Self:
        tangent = as_rows(f"A tangent vector of {cls.__name__}", tangent_vector, cls._lie.DOF)
        _jacobians.check_empty(jacobians)
        if jacobians is not None:
            jacobians.append(cls._lie.right_jacobian(tangent))
        return cls._wrap(cls._lie.exp(tangent))

    def _log_map_impl(self, jacobians: OptionalJacobians = None) -> Tensor:
        tangent = self._lie.log(self.tensor)
        if jacobians is not None:
            jacobians.append(self._lie.right_jacobian_inverse(tangent))
        return tangent

    def _compose_impl(self, variable2: MatrixGroup) -> Self:
        return self._result(self._lie.compose(self.tensor, variable2.tensor))

    def _between_impl(self, variable2: MatrixGroup) -> Self:
        return self._result(self._lie.between(self.tensor, variable2.tensor))

    def _inverse_impl(self) -> Self:
        return self._result(self._lie.inverse(self.tensor))

    def _adjoint_impl(self) -> Tensor:
        return self._lie.adjoint(self.tensor)

    def _project_impl(self, euclidean_grad: Tensor, is_sparse: bool = False) -> Tensor:
        if type(self)._retract_impl is not LieGroup._retract_impl:
            return super()._project_impl(euclidean_grad, is_sparse)
        extra = euclidean_grad.ndim - self.ndim if is_sparse else 0
        return self._lie.project(self.tensor[(slice(None), *[None] * extra)], euclidean_grad)

    def to_matrix(self) -> Tensor:
        """The rotation matrix, or the homogeneous matrix for a group with translations."""
        return self._lie.to_matrix(self.tensor)

    @classmethod
    def hat(cls, tangent_vector: Tensor) -> Tensor:
        """The matrix whose exponential is `exp_map(tangent_vector).to_matrix()`."""
        return cls._lie.hat(as_rows(f"A tangent vector of {cls.__name__}", tangent_vector, cls._lie.DOF))

    @classmethod
    def vee(cls, matrix: Tensor) -> Tensor:
        """The (B, dof) tangent vector of a matrix made by `hat`."""
        size = cls._lie.DIM + issubclass(cls, Transformation)
        check_shape(f"The argument of {cls.__name__}.vee", matrix, (size, size))
        return cls._lie.vee(matrix)

    def _act(self, point: Vector | Tensor, jacobians: OptionalJacobians, inverse: bool) -> Any:
        lie, dim = self._lie, self._lie.DIM
        points = point.tensor if isinstance(point, Vector) else point
        shape = points.shape if isinstance(points, Tensor) else ()
        if len(shape) not in (2, 3) or shape[-1] != dim:
            raise ValueError(
                f"{type(self).__name__} acts on a Point{dim} or a tensor of shape (B, {dim}) or (B, N, {dim}), "
                f"but got {_describe(point)}."
            )
        _check_batches(f"{type(self).__name__} acting on points", self.tensor, points)
        _jacobians.check_empty(jacobians)

        x = self.tensor if len(shape) == 2 else self.tensor.unsqueeze(1)
        moved = lie.act_inverse(x, points) if inverse else lie.act(x, points)
        if jacobians is not None:
            linear = lie.to_matrix(lie.inverse(x) if inverse else x)[..., :dim, :dim]
            jacobians.append(-lie.point_jacobian(moved) if inverse else matmul(linear, lie.point_jacobian(points)))
            jacobians.append(linear.expand(*moved.shape, dim).contiguous())
        return (Point2 if dim == 2 else Point3)._wrap(moved) if len(shape) == 2 else moved


class Rotation(MatrixGroup):
    """The base of `SO2` and `SO3`."""

    def rotate(self, point: Vector | Tensor, jacobians: OptionalJacobians = None) -> Any:
        """R·p: a Point for a Point or (B, n) tensor, and a (B, N, n) tensor for a (B, N, n) cloud.

        The Jacobians are with respect to the rotation and the point; for a cloud they have the axes (B, N) in front.
        """
        return self._act(point, jacobians, inverse=False)

    def unrotate(self, point: Vector | Tensor, jacobians: OptionalJacobians = None) -> Any:
        """Rᵀ·p, with the shapes of `rotate`."""
        return self._act(point, jacobians, inverse=True)


class Transformation(MatrixGroup):
    """The base of the groups with a translation: `SE2`, `SE3` and `Sim3`."""

    def transform_from(self, point: Vector | Tensor, jacobians: OptionalJacobians = None) -> Any:
        """x·p, from the body's frame to the world's: a Point for a Point or (B, n) tensor, a tensor for (B, N, n).

        The Jacobians are with respect to the pose and the point; for a cloud they have the axes (B, N) in front.
        """
        return self._act(point, jacobians, inverse=False)

    def transform_to(self, point: Vector | Tensor, jacobians: OptionalJacobians = None) -> Any:
        """x⁻¹·p, from the world's frame to the body's, with the shapes of `transform_from`."""
        return self._act(point, jacobians, inverse=True)

    def _check_parts(self, rotation: Any, rotation_class: type[Rotation], translation: Any) -> None:
        dim = self._lie.DIM
        if not (isinstance(rotation, rotation_class) and isinstance(translation, Vector) and translation.dof() == dim):
            raise ValueError(
                f"{type(self).__name__} is made of an {rotation_class.__name__} and a Point{dim}, "
                f"but got {_describe(rotation)} and {_describe(translation)}."
            )
        _check_batches("update_from_rot_and_trans", rotation.tensor, translation.tensor)
