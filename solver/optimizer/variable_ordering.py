"""The order of the variables in the matrices and steps that users see."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from solver.core import Objective
from solver.core import _access as access


class VariableOrdering:
    """Orders the columns of `A`, `AtA` and δ. The sparse solver finds its own elimination order regardless."""

    def __init__(self, objective: Objective, default_order: bool = True) -> None:
        self.objective = objective
        self._variables: list[Any] = list(objective.optim_vars.values()) if default_order else []
        self._positions = {variable.name: i for i, variable in enumerate(self._variables)}

    def append(self, var: Any) -> None:
        """Puts an optimisation variable of the objective last."""
        access.unknown(self.objective, var)
        if var.name in self._positions:
            raise ValueError(f"Variable {var.name!r} is already in the ordering.")
        self._positions[var.name] = len(self._variables)
        self._variables.append(var)

    def extend(self, variables: Iterable[Any]) -> None:
        """Appends each of the variables."""
        for variable in variables:
            self.append(variable)

    def remove(self, var: Any) -> None:
        """Takes a variable out."""
        if var.name not in self._positions:
            raise ValueError(f"Variable {var.name!r} is not in the ordering.")
        del self._variables[self._positions[var.name]]
        self._positions = {variable.name: i for i, variable in enumerate(self._variables)}

    def index_of(self, key: str) -> int:
        """The position of the variable of this name."""
        return self._positions[key]

    @property
    def complete(self) -> bool:
        """Whether it holds every optimisation variable of the objective."""
        return self._positions.keys() == self.objective.optim_vars.keys()

    def __getitem__(self, index: int) -> Any:
        return self._variables[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._variables)

    def __len__(self) -> int:
        return len(self._variables)
