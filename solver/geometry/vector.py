"""Euclidean variables."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from solver.geometry import _jacobians
from solver.geometry._jacobians import OptionalJacobians
from solver.geometry.lie_group import LieGroup
from solver.geometry.manifold import Manifold, _check_batches, _describe

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

    from typing_extensions import Self


class Vector(LieGroup):
    """A (B, dof) tensor, as a group under addition. Give either `dof`, for zeros, or `tensor`."""

    def __init__(
        self,
        dof: int | None = None,
        tensor: Tensor | None = None,
        name: str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if (dof is None) == (tensor is None):
            raise ValueError("Vector needs exactly one of `dof` and `tensor`.")
        if isinstance(tensor, Tensor) and tensor.ndim == 1:
            tensor = tensor.unsqueeze(0)
        Manifold.__init__(self, dof, tensor=tensor, name=name, dtype=dtype)

    @staticmethod
    def _init_tensor(dof: int) -> Tensor:
        if isinstance(dof, Tensor) and dof.ndim or not hasattr(dof, "__index__") or dof < 0:
            got = _describe(dof) if isinstance(dof, Tensor) else repr(dof)
            raise ValueError(f"Vector's first argument is its dof, a count, but got {got}. Pass data as tensor=...")
        return torch.zeros(1, dof)

    @classmethod
    def _check_shape(cls, shape: torch.Size) -> None:
        if len(shape) != 2:
            raise ValueError(f"{cls.__name__} holds a tensor of shape (B, dof), but got {tuple(shape)}.")

    @classmethod
    def _sample(cls, draw: Callable[..., Tensor], size: tuple[int, ...], uniform: bool) -> Tensor:
        if len(size) != 2:
            raise ValueError(f"The size of a random {cls.__name__} is (batch size, dof), but got {size}.")
        return draw(*size)

    def dof(self) -> int:
        return self.tensor.shape[-1]

    def _same_space(self, other: Any) -> bool:
        return isinstance(other, Vector) and other.dof() == self.dof()

    @classmethod
    def exp_map(cls, tangent_vector: Tensor, jacobians: OptionalJacobians = None) -> Self:
        cls._check_storage(tangent_vector)
        _jacobians.check_empty(jacobians)
        if jacobians is not None:
            jacobians.append(_jacobians.identity(tangent_vector.shape[1], tangent_vector))
        return cls._wrap(tangent_vector.clone())

    def _log_map_impl(self, jacobians: OptionalJacobians = None) -> Tensor:
        if jacobians is not None:
            jacobians.append(self._adjoint_impl())
        return self.tensor.clone()

    def _compose_impl(self, variable2: Vector) -> Self:
        return self._result(self.tensor + variable2.tensor)

    def _inverse_impl(self) -> Self:
        return self._result(-self.tensor)

    def _adjoint_impl(self) -> Tensor:
        return _jacobians.identity(self.dof(), self.tensor)

    def _project_impl(self, euclidean_grad: Tensor, is_sparse: bool = False) -> Tensor:
        if type(self)._retract_impl is not LieGroup._retract_impl:
            return super()._project_impl(euclidean_grad, is_sparse)
        return euclidean_grad.clone()

    def to_matrix(self) -> Tensor:
        """A clone of the (B, dof) tensor."""
        return self.tensor.clone()

    def __add__(self, other: Vector) -> Self:
        self._check_operand("+", other)
        return self._result(self.tensor + other.tensor)

    def __sub__(self, other: Vector) -> Self:
        self._check_operand("-", other)
        return self._result(self.tensor - other.tensor)

    def __neg__(self) -> Self:
        return self._result(-self.tensor)

    def _factor(self, operation: str, other: Any) -> Tensor:
        factor = other.tensor if isinstance(other, Vector) else other
        if not isinstance(factor, Tensor):
            raise ValueError(f"{operation} takes a Vector or a tensor, but got {_describe(other)}. Use torch.tensor().")
        if factor.ndim > 2 or (factor.ndim and self.dof() != 1 and factor.shape[-1] not in (1, self.dof())):
            raise ValueError(f"{operation} cannot broadcast {_describe(other)} to {_describe(self)}.")
        if factor.ndim == 2:
            _check_batches(operation, self.tensor, factor)
        return factor

    def __mul__(self, other: Vector | Tensor) -> Self:
        return self._result(self.tensor * self._factor("*", other))

    __rmul__ = __mul__

    def __truediv__(self, other: Vector | Tensor) -> Self:
        return self._result(self.tensor / self._factor("/", other))

    def _check_matrix(self, matrix: Any, axis: int) -> None:
        if not isinstance(matrix, Tensor) or matrix.ndim != 3 or matrix.shape[axis] != self.dof():
            raise ValueError(
                f"@ on {_describe(self)} needs a 3-D tensor whose axis {axis} has size {self.dof()}, "
                f"but got {_describe(matrix)}."
            )
        _check_batches("@", self.tensor, matrix)

    def __matmul__(self, other: Tensor) -> Tensor:
        """vᵀ·T for a (B, dof, m) tensor, of shape (B, m)."""
        self._check_matrix(other, 1)
        return (self.tensor.unsqueeze(1) @ other).squeeze(1)

    def __rmatmul__(self, other: Tensor) -> Tensor:
        """T·v for a (B, m, dof) tensor, of shape (B, m)."""
        self._check_matrix(other, 2)
        return (other @ self.tensor.unsqueeze(2)).squeeze(2)

    def abs(self) -> Self:
        """The absolute value of each entry."""
        return self._result(self.tensor.abs())

    __abs__ = abs

    def dot(self, other: Vector) -> Tensor:
        """The inner product, of shape (B,)."""
        self._check_operand("dot", other)
        return (self.tensor * other.tensor).sum(-1)

    inner = dot

    def outer(self, other: Vector) -> Tensor:
        """a·bᵀ, of shape (B, dof, dof)."""
        self._check_operand("outer", other)
        return self.tensor.unsqueeze(-1) * other.tensor.unsqueeze(-2)

    def norm(self, *args: Any, **kwargs: Any) -> Tensor:
        """`torch.norm` of the whole tensor, batch included. Pass `dim=1` for one norm for each batch element."""
        return torch.norm(self.tensor, *args, **kwargs)

    def cat(self, vecs: Vector | Iterable[Vector]) -> Vector:
        """A Vector of these entries followed by those of `vecs`."""
        parts = [self, vecs] if isinstance(vecs, Vector) else [self, *vecs]
        for part in parts:
            if not isinstance(part, Vector):
                raise ValueError(f"cat takes Vectors, but got {_describe(part)}.")
        widest = next((part.tensor for part in parts if part.shape[0] != 1), self.tensor)
        for part in parts:
            _check_batches("cat", widest, part.tensor)
        return Vector._wrap(torch.cat([part.tensor.expand(widest.shape[0], -1) for part in parts], 1))

    def allclose(self, other: Vector, *args: Any, **kwargs: Any) -> bool:
        """`torch.allclose` of the two tensors."""
        self._check_operand("allclose", other)
        return torch.allclose(self.tensor, other.tensor, *args, **kwargs)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(dof={self.dof()}, tensor={self.tensor}, name={self.name})"


class _Point(Vector):
    """A Vector whose class fixes its dof."""

    _DOF: ClassVar[int]

    def __init__(self, tensor: Tensor | None = None, name: str | None = None, dtype: torch.dtype | None = None) -> None:
        if isinstance(tensor, Tensor) and tensor.ndim == 1:
            tensor = tensor.unsqueeze(0)
        Manifold.__init__(self, self._DOF, tensor=tensor, name=name, dtype=dtype)

    @classmethod
    def _check_shape(cls, shape: torch.Size) -> None:
        if len(shape) != 2 or shape[1] != cls._DOF:
            raise ValueError(f"{cls.__name__} holds a tensor of shape (B, {cls._DOF}), but got {tuple(shape)}.")

    @classmethod
    def _sample(cls, draw: Callable[..., Tensor], size: tuple[int, ...], uniform: bool) -> Tensor:
        return draw(cls._batch_size(size), cls._DOF)

    def x(self) -> Tensor:
        """The first coordinate, of shape (B,)."""
        return self.tensor[..., 0]

    def y(self) -> Tensor:
        """The second coordinate, of shape (B,)."""
        return self.tensor[..., 1]


class Point2(_Point):
    """A Vector of shape (B, 2); the origin by default."""

    _DOF = 2


class Point3(_Point):
    """A Vector of shape (B, 3); the origin by default."""

    _DOF = 3

    def z(self) -> Tensor:
        """The third coordinate, of shape (B,)."""
        return self.tensor[..., 2]
