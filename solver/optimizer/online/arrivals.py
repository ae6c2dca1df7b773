"""Checks the costs that an update brings, before the smoother takes any of them."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from solver._messages import NO_TRANSFORMS
from solver._torch import in_func_transform
from solver.core import Array, CostFunction, Objective
from solver.core import _access as access
from solver.core.array import owner
from solver.core.cost_function import common_batch
from solver.core.registry import Registry
from solver.geometry import Variable
from solver.geometry._parameter_view import follow_parameters

from .roster import Roster
from .state import State


class _Arrivals(Registry):
    _OWNER = "Smoother"
    roster: Roster

    def _key(self, variable: Variable) -> str:
        """Several variables may stand for an unknown that has entered. Of arrays only estimates may, since nothing
        else would keep one cost from taking two arrays for one."""
        roster, is_array = self.roster, isinstance(variable, Array)
        may_repeat = variable in roster.estimates if is_array else roster.has_entered(variable.name)
        return f"{variable.name} at {id(variable)}" if may_repeat else variable.name


def listed(costs: CostFunction | Iterable[CostFunction]) -> list[CostFunction]:
    if isinstance(costs, Objective) and access.is_restricted(costs):
        raise ValueError(
            "A smoother takes costs alone, and would ignore this objective's fixed values, bounds and constraints. "
            "Give stiff costs, such as th.Difference, in their place."
        )
    return [costs] if isinstance(costs, CostFunction) else list(costs)


def admitted(costs: list[CostFunction], dtype: torch.dtype, state: State, roster: Roster) -> Registry:
    """A registry of the new costs, which checks their names, dtypes and shapes."""
    if in_func_transform():
        raise NotImplementedError(NO_TRANSFORMS)
    given, pools = _Arrivals(dtype), state.pools
    given.roster = roster
    if pools:
        given.device = pools[0].values.device
    elif first := next((v for cost in costs if isinstance(cost, CostFunction) for v in cost.optim_vars), None):
        given.device = owner(first).device
    for cost in costs:
        given.add(cost)
    variables, held = [*given.optim_vars.values(), *given.aux_vars.values()], state.batch
    common_batch(variables)
    follow_parameters(variables)
    for v in variables:
        if (tensor := v.tensor).device != given.device:
            raise ValueError(f"Variable {v.name!r} is on {v.device}, but the smoother is on {given.device}.")
        if (batch := tensor.shape[0]) != 1 and (not batch or held not in (1, batch)):
            raise ValueError(f"Variable {v.name!r} has a batch of {batch}, but the smoother's is {held}.")
    for cost in costs:
        _check_roles(cost, roster)
    return given


def _check_roles(cost: CostFunction, roster: Roster) -> None:
    by_name: dict[str, Variable] = {}
    for v in cost._variables(True):
        if by_name.setdefault(v.name, v) is not v and not isinstance(v, Array):
            raise ValueError(
                f"Cost {cost.name!r} is on two variables named {v.name!r}, which the smoother would take for one "
                "unknown. Give each new variable its own name."
            )
    for v in cost._variables(False) + cost.weight._variables(False):
        if roster.is_stale(v):
            raise ValueError(
                f"Cost {cost.name!r} has the unknown {v.name!r} as data, and would not see it move. Optimise both "
                "in one cost, such as th.Between. For a constant, give smoother.estimate(variable) itself or a copy()."
            )
