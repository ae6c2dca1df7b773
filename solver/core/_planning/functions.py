"""Gives each group and manifold its function, which for built-in ones is made and traced once a process."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Hashable
from typing import Any

from solver._engine import ResidualFunction
from solver._messages import caller
from solver.geometry import Variable

from ..array import specimen
from .captures import guard
from .grouping import Kind, Members
from .residual import Residual, Retraction

_KEPT = 256  # Functions: as many as the traces that lowering keeps.


@functools.lru_cache(_KEPT)
def _shared(key: Hashable) -> dict[str, Any]:
    """What all objectives share of one function. Its key holds no ids, and its template no tensors.

    Threads that fill it at once only repeat each other's work.
    """
    return {"cache": {}}


def _last_guards(members: Members) -> dict[int, Any]:
    """Are shared by the costs that run the same code on inputs of the same shapes, in any objective."""
    cost = members.costs[0]._innermost()
    function = vars(cost).get("_err_fn")
    code = getattr(function, "__code__", type(function))
    key: Any = type(members.costs[0]), type(cost), code, *[specimen(v).shape[1:] for v in members.slots[0]]
    return _shared(key)["cache"]


def _guard(source: Members | Kind) -> Any:
    return guard if source.pure and not source.builtin else None


def _warn(culprit: str, message: str) -> None:
    warnings.warn(f"{culprit} {message}", stacklevel=caller())


def cost_function(members: Members, cache: dict[Any, Any]) -> tuple[Residual, ResidualFunction]:
    """`cache` is what the engine has learned about the group, for a function that is not built in."""
    entry: dict[str, Any] = _shared(members.key) if members.builtin else {"cache": cache}
    # A function that has never run may yet raise an error, which must name the cost of this objective.
    if "made" in entry and entry["cache"]:
        return entry["made"]
    residual = Residual(members.costs[0], members.slots[0], members.relation)
    function = ResidualFunction(
        residual,
        sum(residual.dofs),
        residual.dim,
        members.builtin,
        residual.states_jacobians,
        entry["cache"],
        _guard(members),
        None if members.builtin else residual.part(),
        functools.partial(_warn, f"Cost {members.costs[0]._name!r}"),
        {} if members.builtin else _last_guards(members),
    )
    entry["made"] = residual, function
    return residual, function


def manifold_functions(variable: Variable, kind: Kind) -> tuple[Retraction, ResidualFunction | None]:
    """The function is None where the retraction is addition."""
    entry = _shared(kind.key) if kind.builtin else {}
    if "made" not in entry:
        element = specimen(variable)
        maps = Retraction(element)
        warn = functools.partial(_warn, f"The retraction of {type(element).__name__}")
        size = element.shape[1:].numel()
        function = ResidualFunction(maps, maps.dof, size, kind.builtin, guard=_guard(kind), warn=warn)
        entry["made"] = maps, None if maps.flat else function
    return entry["made"]
