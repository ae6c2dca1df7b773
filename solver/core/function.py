"""What costs and weights have in common: a name, registered variables, and copying."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from solver.geometry import Manifold, Variable
from solver.geometry._parameter_view import follow_parameters, follow_twin
from solver.geometry.variable import CUT_GRAPH, _restored, _storable

from ._version import Watched, set_watchers
from .array import Array, Selection, owner
from .index import Index
from .structure import Names, Node, loose_parts, rebuild

F = TypeVar("F", bound="Function")


@functools.lru_cache(1024)
def _registered(optim_names: Names, aux_names: Names, new: tuple[str, ...], optim: bool) -> Names:
    """The names of one role with `new` added. The cache lets thousands of like costs share them."""
    for i, name in enumerate(new):
        if not isinstance(name, str):
            raise ValueError("registers variables by attribute name; use register_vars for objects.")
        if name in (*optim_names, *aux_names, *new[:i]):
            raise ValueError(f"has already registered its attribute {name!r}.")
    return Names((optim_names if optim else aux_names) + new)


class Function(Node, Watched):
    """The base of costs and weights: a named object, some of whose attributes are registered variables."""

    _ids = itertools.count()
    _optim_names, _aux_names = Names(), Names()
    _aliases: dict[str, str] = {}  # From a variable's name to its attribute. Replaced, never changed.
    # On the stand-ins through which a group is evaluated: notes that the code read a name, which members do not share.
    _name_reads: list[bool] | None = None

    def __init__(self, name: str | None = None) -> None:
        held = self.__dict__
        if "_name" not in held:  # Reading an unset slot raises, which would slow down `Objective.add`.
            set_watchers(self, ())
        held["_name"] = name or f"{type(self).__name__}__{next(Function._ids)}"

    @property
    def name(self) -> str:
        """Its name, which no other cost of an objective may have."""
        if self._name_reads is not None:
            self._name_reads[:] = [True]
        return self._name

    @name.setter
    def name(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        if name not in self._aliases:
            # Looking again raises the original error, which a property's own would otherwise be hidden behind.
            return object.__getattribute__(self, name)
        if self._name_reads is not None:
            self._name_reads[:] = [True]
        return getattr(self, self._aliases[name])

    def __setattr__(self, name: str, value: Any) -> None:
        name = self._aliases.get(name, name)
        if name in self.__dict__:
            self._report_edit()
        object.__setattr__(self, name, value)

    def _register(self, attributes: Iterable[str], optim: bool) -> None:
        held, attributes = self.__dict__, tuple(attributes)
        try:
            names = _registered(self._optim_names, self._aux_names, attributes, optim)
        except ValueError as error:
            raise ValueError(f"{self._name!r} {error}") from None
        for attribute in attributes:
            # `isinstance` with an abstract class takes twice as long, which shows in building a large graph.
            if attribute in held and Manifold not in type(held[attribute]).__mro__:
                self._check_variable(held[attribute], attribute, optim)
        held["_optim_names" if optim else "_aux_names"] = names
        if not optim:
            follow_parameters([owner(held[attribute]) for attribute in attributes if attribute in held], joining=True)

    def _check_variable(self, variable: Any, attribute: str, optim: bool) -> None:
        if isinstance(variable, Index):
            raise ValueError(
                f"Index {variable.name!r} of {self._name!r} chooses from an array; give the cost array[index]."
            )
        kind = variable.kind if isinstance(variable, Array) else type(variable)
        if not issubclass(kind, Manifold if optim else Variable):
            needed = "a th.Vector or another Manifold, to be optimised" if optim else "a th.Variable"
            raise ValueError(f"{attribute!r} of {self._name!r} must be {needed}, but is a {kind.__name__}.")

    def register_optim_var(self, attr_name: str) -> None:
        """Marks the variable in this attribute as one to optimise."""
        self._register([attr_name], True)

    def register_aux_var(self, attr_name: str) -> None:
        """Marks the variable in this attribute as data."""
        self._register([attr_name], False)

    def register_optim_vars(self, variable_names: Sequence[str]) -> None:
        """Marks the variables in these attributes as ones to optimise."""
        self._register(variable_names, True)

    def register_aux_vars(self, aux_var_names: Sequence[str]) -> None:
        """Marks the variables in these attributes as data."""
        self._register(aux_var_names, False)

    def register_vars(self, vars: Iterable[Variable], is_optim_vars: bool = False) -> None:
        """Registers variables, each of which becomes an attribute under its own name."""
        for variable in vars:
            if hasattr(self, variable.name) and not isinstance(variable, Selection):
                raise RuntimeError(f"{self._name!r} already has an attribute {variable.name!r}; rename the variable.")
            self._hold(variable, is_optim_vars)

    def _hold(self, variable: Variable, optim: bool) -> None:
        # The attribute goes by position, so that costs over differently named variables still compare equal.
        attribute = f"_variable_{len(self._optim_names) + len(self._aux_names)}"
        vars(self)[attribute] = variable
        self._register([attribute], optim)
        if not hasattr(self, variable.name):
            vars(self)["_aliases"] = {**self._aliases, variable.name: attribute}

    def _places(self, optim: bool) -> list[tuple[Function, str]]:
        """The object and attribute that hold each variable of a role."""
        return [(self, name) for name in (self._optim_names if optim else self._aux_names)]

    def _variables(self, optim: bool) -> list[Any]:
        return [getattr(self, name) for name in (self._optim_names if optim else self._aux_names)]

    def _all_variables(self) -> Iterator[Variable]:
        return iter(self._variables(True) + self._variables(False))

    @property
    def optim_vars(self) -> Iterator[Manifold]:
        """The optimisation variables, in the order of their registration."""
        yield from self._variables(True)

    @property
    def aux_vars(self) -> Iterator[Variable]:
        """The auxiliary variables, in the order of their registration. A cost's leave out those of its weight."""
        yield from self._variables(False)

    def _place(self, optim: bool, index: int) -> tuple[Function, str]:
        places = self._places(optim)
        if not -len(places) <= index < len(places):
            role = "optimisation" if optim else "auxiliary"
            raise ValueError(f"{self._name!r} has {len(places)} {role} variables, and none at index {index}.")
        return places[index]

    def optim_var_at(self, index: int) -> Manifold:
        """The optimisation variable at this position."""
        return getattr(*self._place(True, index))

    def aux_var_at(self, index: int) -> Variable:
        """The auxiliary variable at this position."""
        return getattr(*self._place(False, index))

    def set_optim_var_at(self, index: int, variable: Manifold) -> None:
        """Replaces the optimisation variable at this position."""
        self._replace(*self._place(True, index), variable)

    def set_aux_var_at(self, index: int, variable: Variable) -> None:
        """Replaces the auxiliary variable at this position."""
        self._replace(*self._place(False, index), variable)

    @staticmethod
    def _replace(holder: Function, attribute: str, variable: Variable) -> None:
        """Replaces a variable in its attribute, and in the helpers that hold it too."""
        holder._check_variable(variable, attribute, attribute in holder._optim_names)
        old, registered = getattr(holder, attribute), holder._optim_names + holder._aux_names
        new = {id(holder): holder, **{id(v): v for v in holder._all_variables()}, id(old): variable}
        twin = rebuild(holder, new)
        for name, value in vars(twin).items():
            if name not in registered and not isinstance(value, Function):
                vars(holder)[name] = value
        setattr(holder, attribute, variable)

    def num_optim_vars(self) -> int:
        """The number of optimisation variables."""
        return len(self._places(True))

    def num_aux_vars(self) -> int:
        """The number of auxiliary variables."""
        return len(self._places(False))

    def to(self, *args: Any, **kwargs: Any) -> None:
        """Converts the variables in place, with the arguments of `torch.Tensor.to`."""
        for variable in self._all_variables():
            variable.to(*args, **kwargs)

    def copy(self: F, new_name: str | None = None, keep_variable_names: bool = False) -> F:
        """A copy over clones of the variables, which stay connected to the graph. Named "{name}_copy" by default."""
        twin = Copier(lambda v: v.copy(v.name if keep_variable_names else None)).function(self)
        vars(twin)["_name"] = new_name or f"{self._name}_copy"
        return twin

    def detach(self: F) -> F:
        """An independent copy with the same names, cut from the graph."""
        return Copier.detaching().function(self)

    def _copy_impl(self: F, new_name: str | None = None) -> F:
        """A new instance over copies of the variables. Override it only if copying the attributes is not enough."""
        twin = Copier(lambda v: v.copy()).around(self, self)
        vars(twin)["_name"] = new_name or f"{self._name}_copy"
        return twin

    def __deepcopy__(self: F, memo: dict[Any, Any]) -> F:
        if not memo.get(CUT_GRAPH):
            twin = Copier(lambda v: v.copy(), memo).function(self)
            vars(twin)["_name"] = f"{self._name}_copy"
            return twin
        twin = memo[id(self)] = object.__new__(type(self))
        for part in loose_parts(self):
            if isinstance(part, torch.Tensor) and not part.is_leaf:
                memo.setdefault(id(part), part.detach().clone())
        vars(twin).update({name: copy.deepcopy(value, memo) for name, value in vars(self).items()})
        twin._report_edit()  # As in `__setstate__`.
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return {name: _storable(value) for name, value in vars(self).items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({name: _restored(value) for name, value in state.items()})
        self._report_edit()  # A cost that refers to its objective may be restored after it, and was empty until now.
        if (number := self._name.rpartition("__")[2].replace("_copy", "")).isdecimal():
            Function._ids = itertools.count(max(next(Function._ids), int(number) + 1))

    def __repr__(self) -> str:
        return f"{type(self).__name__}(name={self._name!r})"


class Copier:
    """Copies costs, weights and variables so that whatever they share is shared among the copies."""

    def __init__(self, duplicate: Callable[[Variable], Variable], memo: dict[int, Any] | None = None) -> None:
        self.duplicate = duplicate
        self.memo = {} if memo is None else memo
        self.cuts = False
        self._drafts: list[Any] = []  # Kept alive, since the memo goes by id.

    @staticmethod
    def detaching() -> Copier:
        """A copier whose copies keep their names, and are cut from the graph."""
        copier = Copier(lambda v: v.detach())
        copier.cuts = True
        return copier

    def variable(self, variable: Variable) -> Any:
        if id(variable) not in self.memo:
            self.memo[id(variable)] = (
                variable._over(self.variable(variable.array), self.variable)
                if isinstance(variable, Selection)
                else follow_twin(variable, self.duplicate(variable), self.memo)
            )
        return self.memo[id(variable)]

    def function(self, function: F) -> F:
        """The copy, under the same name."""
        if id(function) not in self.memo:
            draft = function
            if type(function)._copy_impl is not Function._copy_impl:
                draft = function._copy_impl(new_name=function._name)
                self._check(function, draft)
            self.memo[id(function)] = self.around(draft, function)
            vars(self.memo[id(function)])["_name"] = function._name
        return self.memo[id(function)]

    def around(self, draft: F, original: F) -> F:
        """`draft`, rebuilt around the copies of what the original holds."""
        self._drafts.append(draft)
        for mine, theirs in zip(draft._all_variables(), original._all_variables()):
            self.memo[id(mine)] = self.variable(theirs)
        for name, part in vars(original).items():
            if name in ("_weight", "cost_function") and isinstance(part, Function):
                self.memo[id(vars(draft)[name])] = self.function(part)
        if self.cuts:
            for part in loose_parts(draft):
                if isinstance(part, Variable):
                    self.variable(part)
                elif isinstance(part, torch.Tensor) and part.requires_grad:
                    self.memo.setdefault(id(part), part.detach().clone())
        return rebuild(draft, self.memo, fresh=True)

    @staticmethod
    def _check(original: Function, draft: Function) -> None:
        theirs, mine = ([owner(v) for v in f._all_variables()] for f in (original, draft))
        where = f"{type(original).__name__}._copy_impl"
        if shared := set(theirs) & set(mine):
            raise RuntimeError(f"{where} must copy every variable, but its result shares {shared.pop().name!r}.")
        if len(mine) != len(theirs):
            raise RuntimeError(f"{where} gave {len(mine)} variables in place of {len(theirs)}.")
