"""Walks the attributes of costs and weights, to compare two of them or to rebuild one around other variables.

Both walks enter the same things: containers, bound methods and small plain objects. Anything else is opaque: it is
compared by identity, and shared by the rebuilt object.
"""

from __future__ import annotations

import copy
import enum
import functools
import types
from collections import OrderedDict
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from solver.geometry import Variable

_ATOMS = {type(None), bool, int, str, bytes, torch.dtype, torch.device, torch.Size, range, slice}
_LARGEST_ENTERED = 256  # Parts. A cost may point at a whole application, which must not be walked once per cost.


class Node:
    """An object that registers variables: a cost or a weight."""

    _UNCOMPARED = frozenset({"_name", "_aliases"})

    def _all_variables(self) -> Iterator[Variable]:
        raise NotImplementedError


class Opaque:
    """A base for objects that the walks never enter."""


def is_builtin(kind: type) -> bool:
    return kind.__module__.startswith("solver.")


def _is_builtin_constant(value: Any) -> bool:
    """Whether it is one of the library's own classes, enum members or module-level functions."""
    if type(value) is types.FunctionType:  # Its `__module__` may have been copied by `functools.wraps`.
        return value.__closure__ is None and value.__globals__.get("__name__", "").startswith("solver.")
    return is_builtin(value) if isinstance(value, type) else isinstance(value, enum.Enum) and is_builtin(type(value))


def _has_plain_state(kind: type) -> bool:
    """Whether all of an instance's state is in its __dict__."""
    if kind is types.SimpleNamespace:
        return True
    if kind is object or issubclass(kind, (torch.nn.Module, Variable, Opaque)):
        return False
    return kind.__new__ is object.__new__ and not any(vars(base).get("__slots__") for base in kind.__mro__)


_is_plain: Callable[[type], bool] = functools.lru_cache(1024)(_has_plain_state)


def _parts(value: Any) -> Mapping[Any, Any] | None:
    kind = type(value)
    if kind is list or kind is tuple or (isinstance(value, tuple) and hasattr(kind, "_make")):
        return dict(enumerate(value))
    if kind is dict or kind is OrderedDict:
        return value
    if kind is types.MethodType:
        return {0: value.__func__, 1: value.__self__}
    if kind is functools.partial:
        return {0: value.func, 1: value.args, 2: value.keywords}
    return getattr(value, "__dict__", None) if _is_plain(kind) else None


def _assemble(like: Any, parts: dict[Any, Any]) -> Any:
    kind = type(like)
    if kind is list or kind is tuple:
        return kind(parts.values())
    if isinstance(like, tuple):
        return kind._make(parts.values())
    if isinstance(like, dict):
        return kind(parts)
    if kind is types.MethodType:
        return types.MethodType(parts[0], parts[1])
    if kind is functools.partial:
        return functools.partial(parts[0], *parts[1], **parts[2])
    new = types.SimpleNamespace() if kind is types.SimpleNamespace else object.__new__(kind)
    vars(new).update(parts)
    return new


def _entered(value: Any, known: Container[int]) -> Mapping[Any, Any] | None:
    """The parts of a value that is not a Node, if the walks enter it."""
    parts = _parts(value)
    if not parts or type(value) is types.MethodType:
        return parts
    pending, budget = [parts], _LARGEST_ENTERED
    while pending:
        for part in pending.pop().values():
            budget -= id(part) not in known
            if budget < 0:
                return None
            if type(part) not in _ATOMS and not isinstance(part, Node) and (inner := _parts(part)):
                pending.append(inner)
    return parts


def _belongs(node: Node, known: Container[int]) -> bool:
    """Whether a nested cost or weight is part of the one being walked, and not just a neighbour that it points at.
    A built-in one points at no others, so one shared variable is enough."""
    shared = [id(variable) in known for variable in node._all_variables()]
    return all(shared) or (any(shared) and is_builtin(type(node)))


class Signature:
    """Makes a key that two costs share only if they compute the same function of their variables.

    `slots` numbers the cost's variables by id. A key that is not `builtin` may hold ids, which mean something only
    while `held` is alive.
    """

    def __init__(self, slots: Mapping[int, int]) -> None:
        self.slots = slots
        self.watched = True  # It can only change by assignment to a Node's attribute, which is counted.
        self.builtin = True  # It runs none of the user's code, and reads nothing but its variables.
        self.pure = True  # Whatever is not built in belongs to a cost, weight or variable that is declared pure.
        self.held: list[Any] = []  # The opaque values and the containers that the walk has met.
        self._holder: Any = None
        self._seen: dict[int, int] = {}

    def node(self, node: Node) -> object:
        """The key of a cost or weight."""
        if id(node) in self._seen:
            return ("again", self._seen[id(node)])
        self._seen[id(node)] = len(self._seen)
        return self.attributes(node, Node._UNCOMPARED)

    def attributes(self, holder: Any, ignored: Container[str]) -> object:
        """The key of an object's class and attributes."""
        outer, self._holder = self._holder, holder
        if not is_builtin(type(holder)):
            self.watched = False
            self._note_users_part()
        slots = self.slots
        key: list[object] = [type(holder)]
        for name, value in vars(holder).items():
            if name not in ignored:
                slot = slots.get(id(value))
                key.append((name, self.of(value)) if slot is None else (name, slot, None))
        self._holder = outer
        return tuple(key)

    def of(self, value: Any) -> object:
        """The key of any value."""
        kind = type(value)
        if kind is Names:
            return value
        if id(value) in self.slots:
            return ("slot", self.slots[id(value)])
        if kind in _ATOMS or kind is float or kind is complex:
            return (kind, repr(value))
        if isinstance(value, np.number):  # Its repr follows NumPy's print options.
            return (kind, value.tobytes())
        if isinstance(value, Node):
            if id(value) in self._seen or _belongs(value, self.slots):
                return self.node(value)
        elif _is_builtin_constant(value):
            return value
        elif (parts := _entered(value, self.slots)) is not None:
            self.held.append(value)
            if kind is not tuple and (parts or not is_builtin(kind)):
                self.watched = False
                self._note_users_part()
            return (kind, *[(name, self.of(part)) for name, part in parts.items()])
        self.held.append(value)
        self._note_users_part()
        return id(value)

    def _note_users_part(self) -> None:
        self.builtin = False
        self.pure &= getattr(self._holder, "pure", False) is True


class Names(tuple[str, ...]):
    """Attribute names, which the walks take as they are."""

    __slots__ = ()


def rebuild(node: Any, new: dict[int, Any], *, fresh: bool = False) -> Any:
    """A shallow copy of `node` in which every object whose id is in `new` is replaced.

    `new` gains what was rebuilt, so that whatever is shared stays shared. Helpers that hold nothing replaced are
    shared with the original; with `fresh`, containers are not.
    """
    twin = new[id(node)] = object.__new__(type(node))
    vars(twin).update({name: _rebuilt(value, new, fresh) for name, value in vars(node).items()})
    return twin


def _rebuilt(value: Any, new: dict[int, Any], fresh: bool) -> Any:
    if id(value) in new:
        return new[id(value)]
    if type(value) in _ATOMS or type(value) is Names:
        return value
    if isinstance(value, Node):
        return rebuild(value, new, fresh=fresh) if _belongs(value, new) else value
    parts = _entered(value, new)
    if parts is None:
        return value
    replaced = {name: _rebuilt(part, new, fresh) for name, part in parts.items()}
    if any(replaced[name] is not part for name, part in parts.items()):
        new[id(value)] = _assemble(value, replaced)
        return new[id(value)]
    return copy.copy(value) if fresh and isinstance(value, (list, dict)) else value


def loose_parts(node: Node) -> Iterator[Any]:
    """The opaque values that a cost or weight holds, such as tensors and modules."""
    known = {id(variable) for variable in node._all_variables()}
    pending, seen = [vars(node)], {id(node)}
    while pending:
        for value in pending.pop().values():
            if type(value) in _ATOMS or type(value) is Names or id(value) in known or id(value) in seen:
                continue
            seen.add(id(value))
            parts = (
                (vars(value) if _belongs(value, known) else None) if isinstance(value, Node) else _entered(value, known)
            )
            if parts is None:
                yield value
            else:
                pending.append(parts)  # type: ignore[arg-type]
