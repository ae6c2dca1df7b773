"""Checks on the arguments of ready-made costs."""

from __future__ import annotations

from typing import Any

from solver.core import CostFunction
from solver.core.array import specimen
from solver.geometry import Manifold, Variable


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
