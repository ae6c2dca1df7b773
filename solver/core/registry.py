"""An objective's costs and variables, by name."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

from solver._messages import caller
from solver.geometry import Variable
from solver.geometry.variable import dtype_in

from ._version import Version
from .array import Array, owner
from .complex_errors import width_of
from .cost_function import CostFunction
from .cost_weight import CostWeight
from .number import Numbers
from .structure import Opaque


def _warn_of_rows_as_batch(cost: CostFunction, count: int) -> None:
    """A row for each of K costs, given as plain data, would silently make K problems."""
    batched = [v for v in cost._all_variables() if owner(v).tensor.shape[:1] == (count,)]
    if batched and not any(isinstance(v, Array) or v in cost._variables(True) for v in batched):
        warnings.warn(
            f"Cost {cost.name!r} stands for {count} costs, and its data {batched[0].name!r} of shape "
            f"{tuple(batched[0].shape)} is taken for a batch of {count} problems, in each of which they all share one "
            "row. For a row for each cost, give th.Array(kind, tensor[None]). If the batch is meant, give the "
            "unknowns that batch too.",
            stacklevel=caller(),
        )


class Registry(Opaque):
    """The part of `Objective` that holds its costs and variables by name, and follows edits to them."""

    _followers: list[Variable] | None = None  # The variables that view a Parameter. None: they must be looked for.
    _OWNER = "Objective"  # The class that errors name.

    def __init__(self, dtype: torch.dtype | None) -> None:
        self.dtype = dtype or torch.get_default_dtype()
        self.device = torch.device("cpu")
        self.optim_vars: dict[str, Any] = {}
        self.aux_vars: dict[str, Variable] = {}
        self.cost_functions: dict[str, CostFunction] = {}
        self.constraints: dict[str, tuple[CostFunction, str]] = {}
        self.current_version = 0
        self._uses: Counter[str] = Counter()
        self._version = Version()

    def _terms(self) -> list[tuple[CostFunction, str | None]]:
        return [*((cost, None) for cost in self.cost_functions.values()), *self.constraints.values()]

    def add(self, cost_function: CostFunction) -> None:
        """Adds a cost, with its variables and its weight's."""
        if self._admit(cost_function):
            self.cost_functions[cost_function.name] = cost_function

    def _admit(self, cost: CostFunction) -> bool:
        """Registers the variables of a cost or constraint. False if it is in the objective already."""
        if not isinstance(cost, CostFunction):
            raise ValueError(f"{self._OWNER} takes costs, one at a time, but got a {type(cost).__name__}.")
        name = cost.name
        present = self.cost_functions.get(name) or self.constraints.get(name, (None,))[0]
        if present is cost:
            warnings.warn(f"Cost {name!r} is already in the objective, and is not added again.", stacklevel=caller())
            return False
        if present is not None:
            raise ValueError(
                f"The {self._OWNER.lower()} already has another cost named {name!r}; give each cost its own name."
            )
        if (count := self._enter_cost(cost)) > 1:
            _warn_of_rows_as_batch(cost, count)
        self._version.watch(cost)
        self._version.number += 1
        self.current_version += 1
        return True

    def _enter_cost(self, cost: CostFunction) -> int:
        """Gives how many costs it stands for."""
        weight = cost.weight
        if weight._optim_names:
            raise RuntimeError(f"The weight of {cost.name!r} has optimisation variables; a weight may only hold data.")
        unknowns, data = cost._variables(True), cost._variables(False) + weight._variables(False)
        if not unknowns:
            raise ValueError(f"Cost {cost.name!r} has no optimisation variable; call register_optim_vars in it.")
        count = next((cost._count() for variable in unknowns + data if isinstance(variable, Array)), 1)
        self._enter(unknowns, data, f"cost {cost._name!r}")
        return count

    def _enter(self, unknowns: list[Variable], data: list[Variable], user: str) -> None:
        """Registers variables: all of them or, if one does not fit, none."""
        new: dict[str, tuple[Variable, dict[str, Any]]] = {}
        again: set[str] = set()
        for variables, mine, other in (
            (unknowns, self.optim_vars, self.aux_vars),
            (data, self.aux_vars, self.optim_vars),
        ):
            for variable in map(owner, variables):
                name = self._key(variable)
                present = mine.get(name)
                if present is variable:
                    again.add(name)
                    continue
                if present is not None and type(variable) is Numbers and variable.renamable:
                    name = variable.name = f"{name}_{Variable._default_name()}"
                    variable._report_edit()
                known, role = new.get(name) or (mine.get(name, variable), mine)
                if known is not variable or other.get(name, variable) is not variable:
                    raise ValueError(f"The variable {name!r} of {user} has the name of another; rename one of them.")
                if role is not mine or name in other:
                    raise ValueError(
                        f"Variable {variable.name!r} of {user} would be both optimised and auxiliary. To hold a value "
                        "still, use objective.fix(variable), or give variable.copy() as the data."
                    )
                if variable.tensor.dtype != self.dtype and type(variable) is not Numbers:
                    self._check_dtype(variable, user, mine is self.aux_vars)
                new[name] = (variable, mine)
        for name, (variable, role) in new.items():
            if type(variable) is Numbers:
                variable.to(self.device, self.dtype)
            role[name] = variable
            self._uses[name] = 1
        self._followers = None
        for name in again:
            self._uses[name] += 1

    def _key(self, variable: Variable) -> str:
        """What no two variables may share."""
        return variable.name

    def _check_dtype(self, variable: Variable, user: str, is_data: bool) -> None:
        needed, precision = dtype_in(self.dtype, variable.dtype) if is_data else self.dtype, variable.dtype.to_real()
        if variable.dtype != needed:
            other = f", or use {self._OWNER}(dtype={precision})" * (precision in (torch.float32, torch.float64))
            raise ValueError(
                f"Variable {variable.name!r} of {user} is {variable.dtype}, but the {self._OWNER.lower()} is "
                f"{self.dtype}. Convert the variable to {needed}{other}."
            )

    def _leave(self, variables: list[Variable]) -> None:
        """Counts one use less of each variable, and drops those that have none left."""
        for name in {variable.name for variable in variables}:
            self._uses[name] -= 1
            if self._uses[name] <= 0:
                del self._uses[name]
                self.optim_vars.pop(name, None)
                self.aux_vars.pop(name, None)

    def erase(self, name: str) -> None:
        """Removes a cost or constraint, and the variables that nothing else uses."""
        self._follow_edits()
        cost = self.cost_functions.pop(name, None) or self.constraints.pop(name, (None,))[0]
        if cost is None:
            warnings.warn(f"The objective has no cost named {name!r}, so nothing is erased.", stacklevel=caller())
            return
        self._leave(list(cost._all_variables()))
        self._version.erased = True
        self._version.number += 1
        self.current_version += 1

    def _renew_version(self) -> None:
        """Starts the next version, which watches only the costs and weights that the objective has now."""
        self._version = Version(self._version.number + 1)
        for cost, _ in self._terms():
            self._version.watch(cost)

    def _follow_edits(self) -> None:
        """Registers the variables anew if one of the costs or weights has been edited since."""
        if self._version.edited:
            before = (dict(self.optim_vars), dict(self.aux_vars), self._uses)
            self.optim_vars, self.aux_vars, self._uses = {}, {}, Counter()
            try:
                self._enter_all()
            except Exception:
                self.optim_vars, self.aux_vars, self._uses = before
                raise
            self.optim_vars = {**{n: self.optim_vars[n] for n in before[0] if n in self.optim_vars}, **self.optim_vars}
            self._renew_version()

    def _enter_all(self) -> None:
        for cost, _ in self._terms():
            self._enter_cost(cost)

    def __iter__(self) -> Iterator[CostFunction]:
        return iter(list(self.cost_functions.values()))

    def get_cost_function(self, name: str) -> CostFunction | None:
        """The cost of this name, or None."""
        return self.cost_functions.get(name)

    def get_optim_var(self, name: str) -> Any:
        """The optimisation variable of this name, or None."""
        return self.optim_vars.get(name)

    def get_aux_var(self, name: str) -> Variable | None:
        """The auxiliary variable of this name, or None."""
        return self.aux_vars.get(name)

    def has_cost_function(self, name: str) -> bool:
        """Whether a cost has this name."""
        return name in self.cost_functions

    def has_optim_var(self, name: str) -> bool:
        """Whether an optimisation variable has this name."""
        return name in self.optim_vars

    def has_aux_var(self, name: str) -> bool:
        """Whether an auxiliary variable has this name."""
        return name in self.aux_vars

    def _find(self, variable: Variable | str, optim: bool) -> Variable:
        """The variable, array or selection meant, which must be in the objective."""
        name = variable if isinstance(variable, str) else variable.name
        found = (self.optim_vars if optim else self.aux_vars).get(name)
        if found is None or not (isinstance(variable, str) or owner(variable) is found):
            role = "an optimisation" if optim else "an auxiliary"
            raise ValueError(f"{name!r} is not {role} variable of this objective; first add a cost that uses it.")
        return found if isinstance(variable, str) else variable

    def _connected(self, variable: Variable | str, optim: bool) -> list[CostFunction | CostWeight]:
        found = owner(self._find(variable, optim))
        functions = dict.fromkeys(f for cost, _ in self._terms() for f in (cost, cost.weight))
        return [f for f in functions if found in map(owner, f._variables(optim))]

    def get_functions_connected_to_optim_var(self, variable: Variable | str) -> list[CostFunction | CostWeight]:
        """The costs and constraints that use this optimisation variable."""
        return self._connected(variable, True)

    def get_functions_connected_to_aux_var(self, aux_var: Variable | str) -> list[CostFunction | CostWeight]:
        """The costs, constraints and weights that use this auxiliary variable."""
        return self._connected(aux_var, False)

    def dim(self) -> int:
        """M, the number of residuals. A complex one counts twice, once the cost has been evaluated."""
        return sum(width_of(cost) * cost._count() for cost in self.cost_functions.values())

    def size(self) -> tuple[int, int]:
        """The numbers of costs and of optimisation variables. An array, or a cost over arrays, counts once."""
        return self.size_cost_functions(), self.size_variables()

    def size_cost_functions(self) -> int:
        """The number of costs. A cost over arrays counts once."""
        return len(self.cost_functions)

    def size_variables(self) -> int:
        """The number of optimisation variables. An array counts once."""
        return len(self.optim_vars)

    def size_aux_vars(self) -> int:
        """The number of auxiliary variables. An array counts once."""
        return len(self.aux_vars)
