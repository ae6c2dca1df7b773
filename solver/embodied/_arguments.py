"""Checks on the arguments of ready-made costs."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from solver.core import CostFunction
from solver.core.array import specimen
from solver.core.function import Function
from solver.core.number import as_scalar
from solver.geometry import Manifold, Variable, Vector

Scalar = float | Tensor | Variable


def _describe(value: Any) -> str:
    element = specimen(value)
    return f"a {type(element).__name__}" + (f" of dof {element.dof()}" if isinstance(element, Manifold) else "")


def hold(cost: CostFunction, unknowns: dict[str, Variable], data: dict[str, Variable]) -> None:
    """Stores and registers each argument under its parameter's name."""
    vars(cost).update(unknowns, **data)
    cost.register_optim_vars(list(unknowns))
    cost.register_aux_vars(list(data))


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


def require_class(cost: CostFunction, kind: type[Manifold], **variables: Variable) -> None:
    """The arguments, or their elements, must be of this class."""
    for name, variable in variables.items():
        if not isinstance(specimen(variable), kind):
            raise mismatch(cost, name, f"a th.{kind.__name__}", variable)


def require_vector(cost: CostFunction, dof: int, **variables: Variable) -> None:
    """The arguments, or their elements, must be Vectors of this dof."""
    for name, variable in variables.items():
        element = specimen(variable)
        if not isinstance(element, Vector) or element.dof() != dof:
            raise mismatch(cost, name, f"a th.Vector of dof {dof}", variable)


def mismatch(cost: CostFunction, name: str, needed: str, value: Any) -> ValueError:
    return ValueError(f"{name} of {type(cost).__name__} {cost.name!r} must be {needed}, but is {_describe(value)}.")


def scalar(function: Function, name: str, value: Scalar) -> Variable:
    """The argument as a variable of shape (B, 1)."""
    return as_scalar(value, f"{name} of {type(function).__name__} {function.name!r}")
