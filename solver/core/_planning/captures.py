"""Tells whether the trace of a residual that is declared pure still holds, without running the residual.

A trace refers to the captured tensors themselves, so it sees their present values. It would not see another tensor put
in the place of one. So the references that lead from the residual to each tensor are noted, and checked at every call.
"""

from __future__ import annotations

import functools
import types
from collections import ChainMap, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from solver._program import outside_reads

from ..structure import Opaque

_LIBRARIES = {"abc", "builtins", "numpy", "solver", "torch"}  # Their classes and globals hold no tensor of the user's.
_DEAD_ENDS = (Tensor, types.ModuleType, Opaque)
_WRAPPERS = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
_SEARCHED = 20_000  # References, the nearest first. A residual may point at a whole application.

Reference = tuple[Any, Any, Any]  # The holder, the key in its `_referents`, and the value.


def guard(
    function: Callable[..., object], inputs: Sequence[Tensor], captured: Sequence[Tensor]
) -> Callable[[], bool] | None:
    """A check that `function` still has the trace that it has now, or None where only running it can tell."""
    if not all(tensor.is_leaf for tensor in captured):  # Keeping such a tensor would keep its graph.
        return None
    _, outside = outside_reads(function, [x.detach().clone() for x in inputs])
    tensors = {id(tensor): tensor for tensor in (*captured, *outside)}
    references = _references_to(tensors, function)
    if references is None:
        return None
    layouts = [(tensor, _layout(tensor)) for tensor in tensors.values()]
    # A trace holds integers as constants.
    copies = [(x, x.clone()) for x in tensors.values() if not (x.is_floating_point() or x.is_complex())]
    return lambda: (
        all(_referents(holder).get(key) is value for holder, key, value in references)
        and all(_layout(tensor) == layout for tensor, layout in layouts)
        and all(torch.equal(tensor, copy) for tensor, copy in copies)
    )


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device, tensor.is_leaf


def _references_to(tensors: Mapping[int, Tensor], root: Any) -> list[Reference] | None:
    """The references on every way from `root` to the tensors, and to modules' modes. None if a tensor has no way."""
    incoming: dict[int, list[Reference]] = {id(root): []}
    holders, budget = [root], _SEARCHED
    for holder in holders:
        referents = _referents(holder)
        if len(referents) > budget:
            continue
        budget -= len(referents)
        for key, value in list(referents.items()):
            if id(value) not in incoming:
                holders.append(value)
            incoming.setdefault(id(value), []).append((holder, key, value))
    if not tensors.keys() <= incoming.keys():
        return None
    modules = [holder for holder in holders if issubclass(type(holder), torch.nn.Module)]
    found = [(module, "training", module.training) for module in modules]
    pending = [*tensors, *map(id, modules)]
    while pending:
        references = incoming.pop(pending.pop(), [])
        found += references
        pending += [id(holder) for holder, _, _ in references]
    return found


def _referents(holder: Any) -> Mapping[Any, Any]:
    """What code can reach from an object in one step."""
    kind = type(holder)  # `isinstance` and `getattr` would run the code of a proxy or a lazy import.
    if issubclass(kind, dict):
        return holder
    if issubclass(kind, (list, tuple, deque)):
        return {(i, len(holder)): item for i, item in enumerate(holder)}  # Appending changes what holder[-1] is.
    if kind in _WRAPPERS:
        return {name: getattr(holder, name) for name in _WRAPPERS[kind]}
    if kind is types.FunctionType:
        return _free_variables(holder)
    if issubclass(kind, _DEAD_ENDS):
        return {}
    own: dict[str, Any] = {}
    if issubclass(kind, type):
        kind = holder
    else:
        with suppress(AttributeError):
            own = object.__getattribute__(holder, "__dict__")
    classes: list[Any] = [vars(base) for base in kind.__mro__ if _is_users(base.__module__)]
    return ChainMap(own, *classes) if classes else own


def _is_users(module: Any) -> bool:
    return str(module).partition(".")[0] not in _LIBRARIES


def _free_variables(function: types.FunctionType) -> dict[Any, Any]:
    found: dict[Any, Any] = {"defaults": function.__defaults__, "keywords": function.__kwdefaults__}
    for i, cell in enumerate(function.__closure__ or ()):
        with suppress(ValueError):  # The cell is empty.
            found[i] = cell.cell_contents
    scope = function.__globals__
    codes = [function.__code__] if _is_users(scope.get("__name__")) else []
    for code in codes:
        codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
        found.update({("global", name): scope[name] for name in code.co_names if name in scope})
    return found
