"""Sorts costs into groups that provably compute the same function."""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from solver.geometry import Manifold, Variable

from ..array import Array, owner
from ..cost_function import CostFunction
from ..number import Numbers
from ..structure import Signature, is_builtin

_LARGE = 16_000  # Values. Costs over different images or maps stay apart, since a group copies data for each member.
_VALUE_ATTRIBUTES = frozenset({"tensor", "name"})


class Kind(NamedTuple):
    """The class, element shape and attributes of a variable: all that a cost can see of it but its value."""

    key: object
    watched: bool
    pure: bool


def kind_of(variable: Variable) -> Kind:
    if isinstance(variable, Array):
        element, shape = variable._prototype, owner(variable).tensor.shape[2:]
    else:
        element, shape = variable, variable.tensor.shape[1:]
    alone = id(variable) if shape.numel() > _LARGE and not isinstance(element, Manifold) else None
    if type(element) is Numbers:
        return Kind(((Variable,), shape, alone), True, True)
    if len(vars(element)) == len(_VALUE_ATTRIBUTES) and is_builtin(type(element)):
        return Kind(((type(element),), shape, alone), True, True)
    signature = Signature({})
    return Kind((signature.attributes(element, _VALUE_ATTRIBUTES), shape, alone), signature.watched, signature.pure)


@dataclass(eq=False)
class Members:
    """The costs of one group, and each one's distinct variables, the unknowns first."""

    relation: str | None
    watched: bool
    pure: bool
    costs: list[CostFunction] = field(default_factory=list)
    slots: list[list[Variable]] = field(default_factory=list)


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
        kinds = tuple([number_of[v] for v in slots])
        key = (signature.node(cost), kinds, relation, cost.dim(), type(cost) in apart and id(cost))
        members = groups.get(key)
        if members is None:
            used = [kind for kind, number in numbers.items() if number in kinds]
            watched, pure = (
                signature.watched and all(k.watched for k in used),
                signature.pure and all(k.pure for k in used),
            )
            members = groups[key] = Members(relation, watched, pure)
        members.costs.append(cost)
        members.slots.append(slots)
    return list(groups.values())
