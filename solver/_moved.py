"""Lets pickles without a format version, which name a class by its defining module, find modules that have moved."""

from __future__ import annotations

import functools
import importlib
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# From a module's former path to a module that has its classes now. A package that is gone needs a row of its own.
MOVED = {
    "solver.engine": "solver._engine",
    "solver.engine.minimize": "solver._engine.solve",
}


class MovedModules:
    """An import finder and loader that makes each former path a module whose attributes are the present module's."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Asks for an ordinary, empty module."""

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = functools.partial(getattr, importlib.import_module(MOVED[module.__name__]))
