"""The format of pickles: a version, and names that do not depend on where the code lies.

Pickle names a class by the module that defines it. `register` makes the instances of a package's classes, and of their
subclasses, store a call of `solver.resolve_stored(version, name)` instead, which gives the class when it is loaded.
"""

from __future__ import annotations

import copyreg
import importlib
import pickle
import pkgutil
from types import FunctionType
from typing import Any

# Raise it when an earlier release would misread what is stored. Pickles without a version count as 0.
FORMAT = 1

# What stored objects hold, though no package exports it: from its name in the format, which is for good, to its place.
_UNEXPORTED = {
    "solver:annealing info": "solver.optimizer.nonlinear.gnc:GNCInfo",
    "solver:attribute names": "solver.core.structure:Names",
    "solver:default tolerance": "solver.optimizer.nonlinear.nonlinear_optimizer:DefaultTolerance",
    "solver:diagonal information weight": "solver.core.cost_weight:DiagonalInformationCostWeight",
    "solver:information weight": "solver.core.cost_weight:InformationCostWeight",
    "solver:numbers": "solver.core.number:Numbers",
    "solver:parameter view": "solver.geometry._parameter_view:ParameterView",
    "solver:selection": "solver.core.array:Selection",
    "solver:sparse structure": "solver.optimizer.linearization:SparseStructure",
    "solver.embodied:field of a cost": "solver.embodied.collision:_FieldView",
    "solver.embodied:link mount": "solver.embodied.kinematics:_Mount",
    "solver.io:bearing range error": "solver.io._factors:bearing_range_error",
    "solver.io:position error": "solver.io._factors:position_error",
    "solver.io:prior error": "solver.io._factors:prior_error",
    "solver.io:sighting error": "solver.io._factors:sighting_error",
}


class Reference:
    """Stands for a class or function in what is pickled, and is loaded as that class or function."""

    def __init__(self, target: Any, name: str | None = None) -> None:
        self.target, self.name = target, name

    def __reduce__(self) -> tuple[Any, ...]:
        return resolve_stored, (FORMAT, self.name or self.target)

    def __call__(self, *args: Any) -> Any:
        """`copy.copy` calls what `__reduce_ex__` returns without loading it."""
        return self.target(*map(dereferenced, args))


_targets: dict[str, Any] = {}
# By the target's id. Pickle writes each of these once, however many objects use it.
_references = {id(new): Reference(new) for new in [vars(copyreg)["__newobj__"]]}


def referenced(value: Any) -> Any:
    """The reference to one of the library's classes or functions, and any other value as it is."""
    return _references.get(id(value), value)


def dereferenced(value: Any) -> Any:
    return value.target if type(value) is Reference else value


def resolve_stored(version: int, name: Any) -> Any:
    """The class or function that a pickle of format `version` calls `name`. Pickles call this as they are loaded."""
    if version > FORMAT:
        raise pickle.UnpicklingError(
            f"This object was stored in format {version}, by a newer release of solver than this one, which reads "
            f"formats up to {FORMAT}. Upgrade solver to open it."
        )
    if not isinstance(name, str):  # A user's class, which pickle has found by itself.
        return name
    package = name.partition(":")[0]
    if name not in _targets and package.startswith("solver."):
        importlib.import_module(package)  # Some packages are imported on first use.
    if name not in _targets:
        raise pickle.UnpicklingError(
            f"This object holds a {name!r}, which this release of solver does not have. Upgrade solver to open it."
        )
    return _targets[name]


resolve_stored.__module__ = "solver"


def register(package: str) -> None:
    """Gives names in the format to the classes and functions of a package that has set its `__all__`."""
    places = {f"{package}:{name}": f"{package}:{name}" for name in importlib.import_module(package).__all__}
    places |= {name: place for name, place in _UNEXPORTED.items() if name.startswith(f"{package}:")}
    for name, place in places.items():
        if isinstance(target := pkgutil.resolve_name(place), (type, FunctionType)):
            _targets[name] = target
            if id(target) not in _references:
                _references[id(target)] = Reference(target, name)
                if isinstance(target, type):
                    _reduce_by_reference(target)


def _reduce_by_reference(cls: Any) -> None:
    own = vars(cls).get("__reduce_ex__")

    def __reduce_ex__(self: Any, protocol: int) -> Any:
        reduced = own(self, protocol) if own else super(cls, self).__reduce_ex__(protocol)
        # A string names a global. A reference was put there by a registered base class.
        if isinstance(reduced, str) or type(reduced[0]) is Reference:
            return reduced
        make, args, *state = reduced
        return _references.get(id(make)) or Reference(make), tuple(map(referenced, args)), *state

    cls.__reduce_ex__ = __reduce_ex__
