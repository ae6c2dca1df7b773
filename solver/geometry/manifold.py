"""The base of everything that can be optimised."""

from __future__ import annotations

import math
import warnings
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from solver._messages import caller
from solver.geometry import _jacobians
from solver.geometry._jacobians import OptionalJacobians
from solver.geometry.switches import _may_read_values, _state
from solver.geometry.variable import Variable
from solver.lie._blocks import matmul

if TYPE_CHECKING:
    from typing_extensions import Self

_DTYPES = (torch.float32, torch.float64)


def _check_batches(operation: str, first: Tensor, second: Tensor) -> None:
    a, b = first.shape[0], second.shape[0]
    if a != b and a != 1 and b != 1:
        raise ValueError(f"{operation} got batch sizes {a} and {b}. They must be equal, or one of them 1.")


def _unwrapped(value: Any) -> Any:
    """Theseus takes a variable in many places that ask for a tensor."""
    return value.tensor if isinstance(value, Variable) else value


def _describe(value: Any) -> str:
    """`value` as an error message names it."""
    if isinstance(value, Variable):
        return f"{type(value).__name__} {value.name!r} of shape {tuple(value.shape)}"
    return f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__


class Manifold(Variable, ABC):
    """A variable on a manifold of dimension `dof()`, in float32 or float64.

    Without `tensor` the value is `_init_tensor(*args)`. A tensor off the manifold is normalised with a warning, or is
    a ValueError under `strict_checks`; `disable_checks` takes it as it is.

    A subclass supplies `_init_tensor`, `dof`, `_retract_impl` and `_local_impl`; and, if not every tensor is a valid
    value, `_check_tensor_impl` and `normalize`. Jacobians and `project` come from autograd unless it supplies them.
    """

    def __init__(
        self,
        *args: Any,
        tensor: Tensor | None = None,
        name: str | None = None,
        dtype: torch.dtype | None = None,
        strict_checks: bool = False,
        disable_checks: bool = False,
    ) -> None:
        if tensor is None:
            tensor = self._init_tensor(*args).to(dtype or torch.get_default_dtype())
            self._check_storage(tensor)
        else:
            tensor = _unwrapped(tensor)
            self._check_storage(tensor)
            if dtype is not None and dtype != tensor.dtype:
                warnings.warn(
                    f"The tensor's dtype {tensor.dtype} overrides the given dtype {dtype}.", stacklevel=caller()
                )
            if not disable_checks and self._check_tensor_impl is not Manifold._check_tensor_impl:
                tensor = self._on_manifold(tensor, name, strict_checks)
        self.tensor = tensor
        self.name = name or self._default_name()

    @classmethod
    def _check_storage(cls, tensor: Tensor) -> None:
        if not isinstance(tensor, Tensor):
            raise ValueError(f"{cls.__name__} holds a torch.Tensor, but got {_describe(tensor)}.")
        if tensor.dtype not in _DTYPES:
            raise ValueError(f"{cls.__name__} holds float32 or float64, but got {tensor.dtype}. Convert it with .to().")
        cls._check_shape(tensor.shape)

    @classmethod
    def _check_shape(cls, shape: torch.Size) -> None:
        if not shape:
            raise ValueError(f"{cls.__name__} holds a tensor whose axis 0 is the batch, but got a scalar.")

    def _on_manifold(self, tensor: Tensor, name: str | None, strict: bool) -> Tensor:
        enabled, silent, silence_internal = _state.check
        kind = type(self).__name__
        if not (enabled or silent):
            remedy = "To hide this warning, turn it off with th.no_lie_group_check(silent=True)."
            warnings.warn(f"The on-manifold check is off for {kind}. {remedy}", RuntimeWarning, stacklevel=caller())
        if not _may_read_values() or tensor.is_meta or self._check_tensor_impl(tensor):
            return tensor
        problem = f"The tensor{f' of {name!r}' if name else ''} is not a valid {kind}"
        if strict:
            raise ValueError(f"{problem}. {kind}.normalize(tensor) gives the nearest one that is.")
        if not silence_internal:
            warnings.warn(f"{problem} and has been normalized.", stacklevel=caller())
        return self.normalize(tensor)

    @staticmethod
    @abstractmethod
    def _init_tensor(*args: Any, **kwargs: Any) -> Tensor:
        """The default value, with batch size 1."""

    @staticmethod
    def _check_tensor_impl(tensor: Tensor) -> bool:
        """Whether every batch element is on the manifold."""
        return True

    @classmethod
    def normalize(cls, tensor: Tensor) -> Tensor:
        """The nearest tensor on the manifold."""
        if cls._check_tensor_impl is not Manifold._check_tensor_impl:
            raise NotImplementedError(f"{cls.__name__} defines _check_tensor_impl, so it must define normalize too.")
        return tensor

    @abstractmethod
    def dof(self) -> int:
        """The dimension of the tangent space."""

    def numel(self) -> int:
        """The number of scalars stored for each batch element."""
        return math.prod(self.tensor.shape[1:])

    def _same_space(self, other: Any) -> bool:
        related = isinstance(other, Manifold) and (isinstance(other, type(self)) or isinstance(self, type(other)))
        return related and other.dof() == self.dof()

    def _check_operand(self, operation: str, other: Any) -> None:
        if not self._same_space(other):
            raise ValueError(
                f"{operation} needs two variables of the same class and dof, "
                f"but got {_describe(self)} and {_describe(other)}."
            )
        _check_batches(operation, self.tensor, other.tensor)

    def retract(self, delta: Tensor) -> Self:
        """The value moved by the (B, dof) tangent vector `delta`. On a Lie group, x·Exp(δ)."""
        if isinstance(delta, Tensor) and delta.ndim == 1:
            delta = delta.unsqueeze(0)
        if not isinstance(delta, Tensor) or delta.shape[1:] != (self.dof(),):
            raise ValueError(
                f"retract on {_describe(self)} needs a tensor of shape (B, {self.dof()}), but got {_describe(delta)}."
            )
        _check_batches("retract", self.tensor, delta)
        return self._retract_impl(delta)

    @abstractmethod
    def _retract_impl(self, delta: Tensor) -> Self: ...

    def local(self, variable2: Manifold, jacobians: OptionalJacobians = None) -> Tensor:
        """The (B, dof) tangent vector that `retract` takes to `variable2`. On a Lie group, Log(a⁻¹·b).

        Appends its Jacobians with respect to both operands to `jacobians`.
        """
        self._check_operand("local", variable2)
        _jacobians.check_empty(jacobians)
        tangent = self._local_impl(variable2, None)
        if jacobians is not None:
            found = _jacobians.supplied(lambda out: self._local_impl(variable2, out)) or [
                _jacobians.at_zero(lambda delta: self.retract(delta).local(variable2), self.dof(), tangent),
                _jacobians.at_zero(lambda delta: self.local(variable2.retract(delta)), self.dof(), tangent),
            ]
            jacobians.extend(_jacobians.with_batch(jacobian, tangent.shape[0]) for jacobian in found)
        return tangent

    @abstractmethod
    def _local_impl(self, variable2: Any, jacobians: OptionalJacobians = None) -> Tensor: ...

    def project(self, euclidean_grad: Tensor, is_sparse: bool = False) -> Tensor:
        """A derivative G with respect to the stored entries, in the tangent space: ⟨G, ∂retract(δ)/∂δₖ⟩ for each k.

        Takes (..., B, *storage) to (..., B, dof), or with `is_sparse` (B, ..., *storage) to (B, ..., dof).
        """
        storage = self.tensor.shape[1:]
        leading = euclidean_grad.ndim - len(storage)
        if leading < 0 or euclidean_grad.shape[leading:] != storage:
            raise ValueError(
                f"project on {_describe(self)} needs a tensor whose last axes are {tuple(storage)}, "
                f"but got {_describe(euclidean_grad)}."
            )
        if leading:
            _check_batches("project", self.tensor, euclidean_grad.movedim(0 if is_sparse else leading - 1, 0))
        return self._project_impl(euclidean_grad, is_sparse)

    def _project_impl(self, euclidean_grad: Tensor, is_sparse: bool = False) -> Tensor:
        shape = (self.tensor.shape[0], self.numel())
        basis = _jacobians.at_zero(lambda delta: self.retract(delta).tensor.reshape(shape), self.dof(), self.tensor)
        leading = euclidean_grad.shape[: euclidean_grad.ndim - self.ndim + 1]
        if is_sparse:
            basis = basis[(slice(None), *[None] * (len(leading) - 1))]
        return matmul(euclidean_grad.reshape(*leading, 1, self.numel()), basis).squeeze(-2)


def local(variable1: Manifold, variable2: Manifold, jacobians: OptionalJacobians = None) -> Tensor:
    """`variable1.local(variable2, jacobians)`."""
    return variable1.local(variable2, jacobians)


def retract(variable: Manifold, delta: Tensor) -> Manifold:
    """`variable.retract(delta)`."""
    return variable.retract(delta)
