"""Manifolds with a group structure."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from solver.geometry import _jacobians
from solver.geometry._jacobians import OptionalJacobians
from solver.geometry.manifold import _DTYPES, Manifold
from solver.lie._blocks import matmul

if TYPE_CHECKING:
    from collections.abc import Callable

    from typing_extensions import Self


class LieGroup(Manifold):
    """A variable in a Lie group. Perturbations act on the right: `x.retract(δ)` is x·Exp(δ).

    Given an empty list as `jacobians`, a method appends one (B, out, dof) Jacobian for each operand, `self` first.

    A subclass supplies `_init_tensor`, `dof`, `exp_map`, `_log_map_impl`, `_compose_impl` and `_inverse_impl`.
    The adjoint and the Jacobians come from autograd unless it supplies them.
    """

    @classmethod
    @abstractmethod
    def exp_map(cls, tangent_vector: Tensor, jacobians: OptionalJacobians = None) -> Self:
        """Exp(v) of a (B, dof) tensor. The Jacobian is Jr(v)."""

    @abstractmethod
    def _log_map_impl(self, jacobians: OptionalJacobians = None) -> Tensor: ...

    @abstractmethod
    def _compose_impl(self, variable2: Any) -> Self: ...

    @abstractmethod
    def _inverse_impl(self) -> Self: ...

    def _between_impl(self, variable2: Any) -> Self:
        return self._inverse_impl()._compose_impl(variable2)

    def _adjoint_impl(self) -> Tensor:
        def conjugated(delta: Tensor) -> Tensor:
            return self._compose_impl(self.exp_map(delta))._compose_impl(self._inverse_impl()).log_map()

        return _jacobians.at_zero(conjugated, self.dof(), self.tensor)

    def _right_jacobian(self, tangent: Tensor) -> Tensor:
        """Jr(tangent), whether or not `exp_map` supplies it."""
        if found := _jacobians.supplied(lambda out: self.exp_map(tangent, out)):
            return found[0]
        start = self.exp_map(tangent)
        return _jacobians.at_zero(lambda delta: start.local(self.exp_map(tangent + delta)), self.dof(), tangent)

    def _retract_impl(self, delta: Tensor) -> Self:
        return self._compose_impl(self.exp_map(delta))

    def _local_impl(self, variable2: Any, jacobians: OptionalJacobians = None) -> Tensor:
        difference = self._between_impl(variable2)
        tangent = difference.log_map(jacobians)
        if jacobians is not None:
            jacobians.insert(0, matmul(-jacobians[0], difference._inverse_impl().adjoint()))
        return tangent

    def log_map(self, jacobians: OptionalJacobians = None) -> Tensor:
        """Log(x), of shape (B, dof), with the principal angle. The Jacobian is Jr⁻¹(Log x)."""
        _jacobians.check_empty(jacobians)
        tangent = self._log_map_impl(None)
        if jacobians is not None:
            jacobians.extend(
                _jacobians.supplied(self._log_map_impl)
                or [_jacobians.at_zero(lambda delta: self.retract(delta).log_map(), self.dof(), tangent)]
            )
        return tangent

    def adjoint(self) -> Tensor:
        """The (B, dof, dof) matrix with x·Exp(δ) = Exp(Ad(x)·δ)·x."""
        return self._adjoint_impl()

    def compose(self, variable2: LieGroup, jacobians: OptionalJacobians = None) -> Self:
        """a·b. The Jacobians are Ad(b⁻¹) and I."""
        self._check_operand("compose", variable2)
        _jacobians.check_empty(jacobians)
        result = self._compose_impl(variable2)
        if jacobians is not None:
            first = _jacobians.with_batch(variable2._inverse_impl().adjoint(), result.shape[0])
            jacobians += [first, _jacobians.identity(self.dof(), result.tensor)]
        return result

    def inverse(self, jacobian: OptionalJacobians = None) -> Self:
        """x⁻¹. The Jacobian is −Ad(x)."""
        _jacobians.check_empty(jacobian)
        if jacobian is not None:
            jacobian.append(-self.adjoint())
        return self._inverse_impl()

    def between(self, variable2: LieGroup, jacobians: OptionalJacobians = None) -> Self:
        """a⁻¹·b. The Jacobians are −Ad(b⁻¹·a) and I."""
        self._check_operand("between", variable2)
        _jacobians.check_empty(jacobians)
        result = self._between_impl(variable2)
        if jacobians is not None:
            jacobians += [-result._inverse_impl().adjoint(), _jacobians.identity(self.dof(), result.tensor)]
        return result

    def to_matrix(self) -> Tensor:
        """The element as a matrix."""
        raise NotImplementedError(f"{type(self).__name__} does not define to_matrix().")

    @classmethod
    def rand(
        cls,
        *size: int,
        generator: torch.Generator | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        requires_grad: bool = False,
    ) -> Self:
        """Coordinates uniform in [0, 1) and rotations uniform. `size` is (B, dof) for Vector, otherwise (B,)."""
        return cls._random(torch.rand, size, generator, dtype, device, requires_grad)

    @classmethod
    def randn(
        cls,
        *size: int,
        generator: torch.Generator | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        requires_grad: bool = False,
    ) -> Self:
        """Coordinates standard normal and rotations Exp(π·n), with n standard normal. `size` is as for `rand`."""
        return cls._random(torch.randn, size, generator, dtype, device, requires_grad)

    @classmethod
    def _random(
        cls,
        source: Callable[..., Tensor],
        size: tuple[int, ...],
        generator: torch.Generator | None,
        dtype: torch.dtype | None,
        device: torch.device | str | None,
        requires_grad: bool,
    ) -> Self:
        def draw(*shape: int) -> Tensor:
            return source(shape, generator=generator, dtype=dtype, device=device)

        if dtype is not None and dtype not in _DTYPES:
            raise ValueError(f"{cls.__name__} holds float32 or float64, but got {dtype}.")
        return cls._wrap(cls._sample(draw, size, source is torch.rand).requires_grad_(requires_grad))

    @classmethod
    def _sample(cls, draw: Callable[..., Tensor], size: tuple[int, ...], uniform: bool) -> Tensor:
        """Random storage, from `draw(*shape)`, which gives uniform or normal numbers."""
        raise NotImplementedError(f"{cls.__name__} does not define rand() and randn().")

    @classmethod
    def _batch_size(cls, size: tuple[int, ...]) -> int:
        if len(size) != 1:
            raise ValueError(f"The size of a random {cls.__name__} is its batch size alone, but got {size}.")
        return size[0]


def adjoint(variable: LieGroup) -> Tensor:
    """`variable.adjoint()`."""
    return variable.adjoint()


def between(variable1: LieGroup, variable2: LieGroup, jacobians: OptionalJacobians = None) -> LieGroup:
    """`variable1.between(variable2, jacobians)`."""
    return variable1.between(variable2, jacobians)


def compose(variable1: LieGroup, variable2: LieGroup, jacobians: OptionalJacobians = None) -> LieGroup:
    """`variable1.compose(variable2, jacobians)`."""
    return variable1.compose(variable2, jacobians)


def inverse(variable1: LieGroup, jacobian: OptionalJacobians = None) -> LieGroup:
    """`variable1.inverse(jacobian)`."""
    return variable1.inverse(jacobian)


def log_map(variable: LieGroup, jacobians: OptionalJacobians = None) -> Tensor:
    """`variable.log_map(jacobians)`."""
    return variable.log_map(jacobians)


def exp_map(variable: LieGroup, tangent_vector: Tensor, jacobians: OptionalJacobians = None) -> LieGroup:
    """Exp(tangent_vector) in the class of `variable`, whose value is not used."""
    _jacobians.check_empty(jacobians)
    result = variable.exp_map(tangent_vector)
    if jacobians is not None:
        jacobians.append(variable._right_jacobian(tangent_vector))
    return result
