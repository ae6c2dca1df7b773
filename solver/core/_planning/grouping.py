"""Sorts costs into groups that provably compute the same function."""

from __future__ import annotations

import functools
import operator
from collections.abc import Container, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from solver.geometry import Manifold, Variable

from ..array import Array, owner
from ..cost_function import CostFunction
from ..number import Numbers
from ..structure import Signature, is_builtin

LARGE = 16_000  # Values. Costs over different images or maps stay apart, since a group copies data for each member.
_VALUE_ATTRIBUTES = frozenset({"tensor", "name"})


class Kind(NamedTuple):
    """A variable's class, element shape, kind of dtype and attributes: all that a cost can see but its value.

    The last three fields are as in `Signature`.
    """

    key: Any
    alone: int | None  # The id of a variable that is too large to be stacked with others.
    watched: bool = True
    builtin: bool = True
    pure: bool = True


def kind_of(variable: Variable, held: list[Any] | None = None) -> Kind:
    """`held` gains the objects whose ids the key holds."""
    tensor = owner(variable).tensor
    element, leading = (variable._prototype, 2) if isinstance(variable, Array) else (variable, 1)
    kind, is_large = _kind_without_attributes(type(element), tensor.shape[leading:], tensor.dtype)  # type: ignore[arg-type]
    if type(element) is Numbers or (kind.builtin and len(vars(element)) == len(_VALUE_ATTRIBUTES)):
        return kind._replace(alone=id(variable)) if is_large else kind
    signature = Signature({})
    key = (signature.attributes(element, _VALUE_ATTRIBUTES), kind.key[1])
    if held is not None:
        held += signature.held
    return Kind(key, id(variable) if is_large else None, signature.watched, signature.builtin, signature.pure)


@functools.lru_cache(1024)
def _kind_without_attributes(cls: type, shape: torch.Size, dtype: torch.dtype) -> tuple[Kind, bool]:
    """Also whether such a variable is too large to be stacked."""
    layout = shape, None if dtype.is_floating_point else dtype.is_complex or dtype  # The precision is the objective's.
    kind = Kind(((Variable if cls is Numbers else cls,), layout), None, builtin=is_builtin(cls))
    return kind, shape.numel() > LARGE and not issubclass(cls, Manifold)


@dataclass(eq=False)
class Members:
    """The costs of one group, and each one's distinct variables, the unknowns first.

    `key` identifies their function. `held` and the three flags are as in `Signature`, and cover the variables too.
    """

    relation: str | None
    key: Hashable
    held: list[Any]
    watched: bool
    builtin: bool
    pure: bool
    costs: list[CostFunction] = field(default_factory=list)
    slots: list[list[Variable]] = field(default_factory=list)

    def same_function(self, other: Members) -> bool:
        # Equal containers are not enough, since a function goes on reading the very ones that it was made around.
        return (self.key, self.pure) == (other.key, other.pure) and all(map(operator.is_, self.held, other.held))


def group(costs: Iterable[tuple[CostFunction, str | None]], apart: Container[type]) -> list[Members]:
    """Groups (cost, constraint relation) pairs. Instances of the classes in `apart` each stand alone."""
    groups: dict[Hashable, Members] = {}
    numbers: dict[Kind, int] = {}
    number_of: dict[Variable, int] = {}
    for cost, relation in costs:
        slots = list(dict.fromkeys(cost._all_variables()))
        for variable in slots:
            if variable not in number_of:
                number_of[variable] = numbers.setdefault(kind_of(variable), len(numbers))
        signature = Signature({id(v): i for i, v in enumerate(slots)})
        form = (signature.node(cost), relation, cost.dim())
        key = (form, tuple([number_of[v] for v in slots]), type(cost) in apart and id(cost))
        members = groups.get(key)
        if members is None:
            keys, _, watched, builtin, pure = zip(*[kind_of(v, signature.held) for v in slots])
            members = groups[key] = Members(
                relation,
                (form, keys, cost._innermost()._states_jacobians()),
                signature.held,
                signature.watched and all(watched),
                signature.builtin and all(builtin),
                signature.pure and all(pure),
            )
        members.costs.append(cost)
        members.slots.append(slots)
    return list(groups.values())
