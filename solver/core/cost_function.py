"""The base of all costs."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from types import MethodType
from typing import Any, Protocol

import torch
from torch import Tensor

from solver._engine import Operands, ResidualFunction, Terms, eager_jacobian, ordinary, solving
from solver._uncompiled import uncompiled
from solver.geometry import Variable, masked_variables, no_lie_group_check

from .array import Array, indices_of, length, owner, prototype
from .complex_errors import in_parts
from .cost_weight import CostWeight
from .function import Function
from .structure import Names, Signature, is_builtin, rebuild

Jacobians = tuple[list[Tensor], Tensor]


class ErrFnType(Protocol):
    """An `err_fn`: from a tuple of optimisation variables and one of auxiliary variables to the (B, dim) error."""

    def __call__(self, optim_vars: Any, aux_vars: Any) -> Tensor: ...


def common_batch(variables: list[Variable], indices: Sequence[Variable] = ()) -> int:
    """The batch size of variables and indices, each of which has that size or 1."""
    variables = variables + [index for index in indices if index.ndim == 2]
    sizes = {owner(v).tensor.shape[:1]: v for v in reversed(variables)}
    if scalar := sizes.get(torch.Size()):
        raise ValueError(f"Variable {scalar.name!r} holds a 0-d tensor; give it a batch axis, as in tensor.view(1, 1).")
    larger = [v for size, v in sizes.items() if size != (1,)]
    if len(larger) > 1:
        a, b = (f"{v.name!r} has shape {tuple(owner(v).shape)}" for v in larger[:2])
        raise ValueError(
            f"Batch sizes clash: {a} and {b}. Axis 0 is always the batch, and must be 1 or the same everywhere. "
            "Data that all batch elements share, such as an (N, 3) point cloud, needs a leading axis: (1, N, 3). "
            "A variable that a call leaves out keeps its last value, solution included; pass it again."
        )
    return owner(larger[0]).shape[0] if larger else 1


def _described(variable: Variable) -> str:
    return repr(variable.name) + "".join(f"[{index.name!r}]" for index in indices_of([variable]))


def _over_arrays(method: Callable[..., Any]) -> Callable[..., Any]:
    """Lets a method that is written for one cost run on K, with results of shape (B, K, ...)."""

    @functools.wraps(method)
    def wrapper(self: CostFunction, *args: Any, **kwargs: Any) -> Any:
        variables = list(self._all_variables())
        if not any(isinstance(v, Array) for v in variables):
            return method(self, *args, **kwargs)
        shape = (common_batch(variables, indices_of(variables)), self._count())

        def flat(v: Variable) -> Variable:
            values = v.tensor if isinstance(v, Array) else v.tensor[:, None]
            return prototype(v)._like(values.expand(*shape, *values.shape[2:]).flatten(0, 1))

        result = method(rebuild(self, {id(v): flat(v) for v in variables}), *args, **kwargs)
        if isinstance(result, Tensor):
            return result.unflatten(0, shape)
        return [J.expand(len(result[1]), -1, -1).unflatten(0, shape) for J in result[0]], result[1].unflatten(0, shape)

    return wrapper


def _without_spare_axes(method: Callable[..., Any]) -> Callable[..., Any]:
    """Takes a (1, B, m, d) Jacobian for (B, m, d), as Theseus does by broadcasting."""

    @functools.wraps(method)
    def wrapper(self: CostFunction, *args: Any, **kwargs: Any) -> Jacobians:
        jacobians, error = method(self, *args, **kwargs)
        return [J[0] if J.ndim == 4 and J.shape[0] == 1 else J for J in jacobians], error

    return wrapper


class CostFunction(Function, ABC):
    """½‖weight(error)‖², a function of the registered variables.

    A subclass stores its variables as attributes, registers them, and gives `dim` and `error`. Jacobians, copying and
    evaluation together with like costs are inherited. Given `th.Array` arguments it stands for K costs; `error` is
    still written for one, and the results of calling it have shape (B, K, ...).
    """

    pure = False  # A subclass sets it to promise what `AutoDiffCostFunction(pure=True)` does, for all its methods.

    def __init__(self, cost_weight: CostWeight, name: str | None = None) -> None:
        super().__init__(name)
        self.weight = cost_weight

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in ("error", "jacobians", "weighted_error", "weighted_jacobians_error"):
            if name in vars(cls):
                method = vars(cls)[name]
                setattr(cls, name, _over_arrays(_without_spare_axes(method) if "jacobians" in name else method))

    @property
    def weight(self) -> CostWeight:
        """The linear map that the error passes through."""
        return self._weight

    @weight.setter
    def weight(self, weight: CostWeight) -> None:
        if not isinstance(weight, CostWeight):
            raise ValueError(
                f"The weight of {self._name!r} must be a CostWeight, such as th.ScaleCostWeight(1.0), "
                f"but is a {type(weight).__name__}."
            )
        self._weight = weight

    @abstractmethod
    def dim(self) -> int:
        """m, the number of residuals."""

    @abstractmethod
    def error(self) -> Tensor:
        """The unweighted (B, m) residual."""

    @_over_arrays
    @uncompiled
    def jacobians(self) -> Jacobians:
        """The unweighted (B, m, dof) Jacobian for each optimisation variable, by right perturbation, and the error."""
        if (parent := self._as_parent()) is not self:
            return CostFunction.jacobians(parent)
        variables = list(self._all_variables())
        unknowns, batch = self._variables(True), common_batch(variables)
        if len(set(unknowns)) < len(unknowns):
            # Each argument has its own Jacobian, even where one variable is given twice.
            twin = rebuild(self, {id(v): v for v in variables})
            for (holder, name), v in zip(twin._places(True), unknowns):
                vars(holder)[name] = v._like(v.tensor)
            return CostFunction.jacobians(twin)

        def error_at(steps: Sequence[Tensor]) -> Tensor:
            new: dict[int, Any] = {
                id(v): v._like(ordinary(v.tensor).expand(batch, *v.shape[1:]).clone()) for v in variables
            }
            new.update({id(v): v._like(new[id(v)].retract(step).tensor) for v, step in zip(unknowns, steps)})
            return rebuild(self, new)._bare_error()

        def terms(order: int, delta: Tensor, _: Tensor) -> Terms:
            moved = error_at(delta.split(dofs, dim=1))
            moved = in_parts(moved) if moved.is_complex() else moved
            return Terms(moved, moved.new_ones(1, 1), moved[:, 0], moved)

        dofs = [v.dof() for v in unknowns]
        signature = Signature({id(v): i for i, v in enumerate(variables)})
        signature.node(self)
        with solving(unknowns[0].device), no_lie_group_check(silent=True):
            error = error_at(())
            function = ResidualFunction(terms, sum(dofs), self.dim(), signature.builtin)
            # `terms` captures the variables. The one operand gives the dtype, and says whether a graph is wanted.
            like = unknowns[0].tensor.new_zeros(1, 1, 1, requires_grad=error.requires_grad)
            with torch.set_grad_enabled(error.requires_grad):
                matrix = eager_jacobian(function, Operands((like,), (None,), len(error), 1))
        matrix = torch.complex(matrix[:, 0, ::2], matrix[:, 0, 1::2]) if error.is_complex() else matrix[:, 0]
        return list(matrix.split(dofs, dim=2)), error

    def _as_parent(self) -> CostFunction:
        """What `super().jacobians()` differentiates in a class that overrides both `error` and `jacobians`: a twin with
        the parent's `error` and `dim`, and a ready-made parent's own unknowns. For any other cost, itself."""
        classes = type(self).__mro__
        own = [k for k, kind in enumerate(classes) if {"error", "jacobians"} <= {*vars(kind)} and not is_builtin(kind)]
        if not own or "error" in vars(self):
            return self
        parent: Any = next(kind for kind in classes[own[-1] + 1 :] if issubclass(kind, CostFunction))
        if parent.error is CostFunction.error:
            return self
        twin = object.__new__(type(self))
        unknowns = Names(name for name in self._optim_names if is_builtin(parent) and name in parent.__annotations__)
        methods = {
            name: MethodType(getattr(parent, name), twin) for name in {"error", "dim"} - parent.__abstractmethods__
        }
        vars(twin).update(vars(self), **methods, _optim_names=unknowns or self._optim_names)
        return twin

    def _bare_error(self) -> Tensor:
        error = self.error()
        self._check_error(error)
        return self._as_counted(error)

    def _as_counted(self, rows: Tensor) -> Tensor:
        """An error or Jacobian in real parts, if `dim` counts each complex entry twice."""
        return in_parts(rows) if rows.is_complex() and 2 * rows.shape[1] == self.dim() else rows

    def _check_error(self, error: Tensor) -> None:
        matrix = isinstance(error, Tensor) and error.ndim == 2
        if not matrix or self.dim() not in (error.shape[1], error.shape[1] * (1 + error.is_complex())):
            found = f"shape {tuple(error.shape)}" if isinstance(error, Tensor) else f"a {type(error).__name__}"
            raise ValueError(f"Cost {self._name!r} must return a tensor of shape (batch, {self.dim()}), not {found}.")

    @_over_arrays
    def weighted_error(self) -> Tensor:
        """weight(error), of shape (B, m)."""
        return self.weight.weight_error(self._bare_error())

    @_over_arrays
    def weighted_jacobians_error(self) -> Jacobians:
        """The (B, m, dof) Jacobians of `weighted_error`, and that error."""
        jacobians, error = self.jacobians()
        return self.weight.weight_jacobians_and_error([self._as_counted(J) for J in jacobians], self._as_counted(error))

    def _all_variables(self) -> Iterator[Variable]:
        return iter(self._variables(True) + self._variables(False) + self.weight._variables(False))

    def _count(self) -> int:
        """How many costs this object stands for."""
        lengths = {length(v): v for v in self._all_variables()}
        if len(longer := [f"{_described(v)} gives {n}" for n, v in lengths.items() if n != 1]) > 1:
            raise ValueError(f"The arrays of cost {self._name!r} must be equally long, but {' and '.join(longer)}.")
        return 0 if 0 in lengths else max(lengths)

    def _fault(self, variable: Variable, value: Tensor) -> str:
        """Why `value`, one finite element of `variable`, makes the cost NaN, as in "must be positive"; or nothing.

        Values are judged when they are used, since a variable may hold a placeholder until then.
        """
        return self.weight._fault(variable, value)

    def _states_jacobians(self) -> bool:
        """Whether the solver must call `jacobians`, and not differentiate `error` itself."""
        return self._overrides_jacobians(CostFunction)

    @classmethod
    def _overrides_jacobians(cls, base: Any) -> bool:
        return cls.jacobians is not base.jacobians or cls.weighted_jacobians_error is not base.weighted_jacobians_error

    def _innermost(self) -> CostFunction:
        """The cost without its robust losses."""
        return self

    def _robustify(self, error: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From the innermost cost's weighted error: the factor that linearises this cost, twice its value for each
        of the m residuals or for all together, and its `weighted_error`."""
        return error.new_ones(1, 1), error.square(), error


def masked_jacobians(cost_fn: CostFunction, mask: Tensor) -> Jacobians:
    """`cost_fn.jacobians()` for the batch elements where `mask` is true, and zeros for the others."""
    variables = list(cost_fn._all_variables())
    batched = [*map(owner, variables), *(index for index in indices_of(variables) if index.ndim == 2)]
    with masked_variables(batched, mask):
        jacobians, error = cost_fn.jacobians()

    def spread(part: Tensor) -> Tensor:
        full = part.new_zeros(len(mask), *part.shape[1:])
        full[mask] = part
        return full

    return [spread(J) for J in jacobians], spread(error)
