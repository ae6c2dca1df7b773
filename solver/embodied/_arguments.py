"""Checks on the arguments of ready-made costs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from solver.core import Array, CostFunction
from solver.core.array import specimen
from solver.core.cost_weight import _batched
from solver.core.function import Function
from solver.core.number import Numbers, as_scalar
from solver.geometry import Manifold, Variable, Vector

Scalar = float | Tensor | Variable
Data = Sequence[float] | Tensor | Variable


def _describe(value: Any) -> str:
    element = specimen(value)
    kind = f"a {type(element).__name__}"
    if isinstance(element, Manifold):
        return f"{kind} of dof {element.dof()}"
    return f"{kind} of shape {tuple(value.shape)} and {value.dtype}" if isinstance(value, (Variable, Tensor)) else kind


def _role(holder: object, name: str) -> str:
    return f"{name} of {type(holder).__name__}" + (f" {holder._name!r}" if isinstance(holder, Function) else "")


def mismatch(holder: object, name: str, needed: str, value: Any) -> ValueError:
    return ValueError(f"{_role(holder, name)} must be {needed}, but is {_describe(value)}.")


def hold(function: Function, unknowns: dict[str, Variable], data: dict[str, Variable]) -> None:
    """Stores and registers each argument under its parameter's name. Numbers take the first argument's dtype."""
    vars(function).update(unknowns, **data)
    function.register_optim_vars(list(unknowns))
    function.register_aux_vars(list(data))
    for variable in data.values():
        if type(variable) is Numbers:
            like = specimen(next(iter((unknowns or data).values())))
            variable.to(like.device, like.dtype)


def require_alike(cost: CostFunction, **variables: Variable) -> None:
    """The arguments, or their elements, must lie on one manifold."""
    (first_name, first), *others = variables.items()
    model = specimen(first)
    for name, variable in others:
        if not (isinstance(model, Manifold) and model._same_space(specimen(variable))):
            raise ValueError(
                f"{type(cost).__name__} {cost.name!r} needs variables of one class and dof, but {first_name} is "
                f"{_describe(first)} and {name} is {_describe(variable)}."
            )


def require_class(holder: object, kind: type[Manifold], /, **variables: Variable) -> None:
    """The arguments, or their elements, must be of this class."""
    for name, variable in variables.items():
        if not isinstance(specimen(variable), kind):
            raise mismatch(holder, name, f"a th.{kind.__name__}", variable)


def require_vector(holder: object, dof: int, /, **variables: Variable) -> None:
    """The arguments, or their elements, must be Vectors of this dof."""
    for name, variable in variables.items():
        element = specimen(variable)
        if not isinstance(element, Vector) or element.dof() != dof:
            raise mismatch(holder, name, f"a th.Vector of dof {dof}", variable)


def unless_positive(values: Tensor) -> str:
    return "" if (values > 0).all() else f"must be positive, but holds {float(values.detach().min()):g}"


def require_positive(holder: object, name: str, variable: Variable) -> None:
    if fault := unless_positive(variable.tensor):
        raise ValueError(f"{_role(holder, name)} {fault}.")


def scalar(holder: object, name: str, value: Scalar, label: str | None = None) -> Variable:
    """The argument as a variable of shape (B, 1). If it is not one already, the variable is named `label`."""
    if isinstance(value, Vector):
        if value.dof() != 1:
            raise mismatch(holder, name, "a number, a (B, 1) tensor or a th.Vector of dof 1", value)
        return value
    return as_scalar(value, _role(holder, name), label)


def per_cost(value: Any, axes: int = 1) -> Any:
    """The value, or an array if it is a tensor with another axis between the batch and the `axes` of one element."""
    return Array(Variable, value) if isinstance(value, Tensor) and value.ndim == axes + 2 else value


def data(cost: CostFunction, /, **arguments: tuple[Any, int]) -> dict[str, Variable]:
    """Each (value, size) as a variable of shape (B, size). A value may be a sequence, a tensor or a variable. A
    tensor of shape (B, K, size) gives an array."""
    variables = {name: _batched(per_cost(value), 1) for name, (value, _) in arguments.items()}
    for name, (_, size) in arguments.items():
        if specimen(variables[name]).shape[1:] != (size,):
            raise mismatch(
                cost, name, f"of shape ({size},) or (B, {size}), or (B, K, {size}) for K costs", variables[name]
            )
    return variables
