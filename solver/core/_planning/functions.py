"""Gives each group and manifold its function, which for built-in ones is made and traced once a process."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Hashable
from types import CellType, FunctionType
from typing import Any

from solver._engine import ResidualFunction
from solver._messages import caller
from solver.geometry import Variable

from ..array import specimen
from .captures import guard
from .grouping import Kind, Members
from .residual import Residual, Retraction

_EMPTY = CellType()
_KEPT = 256  # Functions: as many as the traces that lowering keeps.


@functools.lru_cache(_KEPT)
def _shared(key: Hashable) -> dict[str, Any]:
    """What all objectives share of one function. Its key holds no ids, and its template no tensors.

    Threads that fill it at once only repeat each other's work.
    """
    return {"cache": {}}


def _outline(value: Any, depth: int = 3) -> Any:
    """A number, or a function's code and the outlines of what it closes over, or else a type. It keeps no tensor."""
    if type(value) is FunctionType and depth:
        cells = [cell.cell_contents for cell in value.__closure__ or () if cell != _EMPTY]
        return value.__code__, *[_outline(x, depth - 1) for x in (*cells, *(value.__defaults__ or ()))]
    return value if isinstance(value, (int, float)) else type(value)


def _last_guards(members: Members) -> dict[int, Any]:
    """The trace guards shared by costs that seem to compute the same, in any objective. A check of them decides."""
    cost = members.costs[0]._innermost()
    shapes = [specimen(v).shape[1:] for v in members.slots[0]]
    key: Any = type(members.costs[0]), type(cost), *map(_outline, vars(cost).values()), *shapes
    return _shared(key)["cache"]


def _guard(source: Members | Kind) -> Any:
    return guard if source.pure and not source.builtin else None


def _warn(culprit: str, message: str) -> None:
    warnings.warn(f"{culprit} {message}", stacklevel=caller())


def cost_function(members: Members, cache: dict[Any, Any]) -> tuple[Residual, ResidualFunction]:
    """The group's residual, and the engine's view of it.

    `cache` is what the engine has learned about the group, for a function that is not built in.
    """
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
        tuple(residual.dofs),
        members.relation is not None,
    )
    entry["made"] = residual, function
    return residual, function


def manifold_functions(variable: Variable, kind: Kind) -> tuple[Retraction, ResidualFunction | None]:
    """A manifold's maps, and the engine's view of its retraction, which is None where that is addition."""
    entry = _shared(kind.key) if kind.builtin else {}
    if "made" not in entry:
        element = specimen(variable)
        maps = Retraction(element)
        warn = functools.partial(_warn, f"The retraction of {type(element).__name__}")
        size = element.shape[1:].numel()
        function = ResidualFunction(maps, maps.dof, size, kind.builtin, guard=_guard(kind), warn=warn)
        entry["made"] = maps, None if maps.flat else function
    return entry["made"]
