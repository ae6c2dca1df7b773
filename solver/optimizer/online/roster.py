"""Which of a smoother's unknowns each of the user's variables is.

Variables go by name. A name is remembered while one of its elements is in the window, or a variable that the smoother
has seen under it is alive. So a variable that has left is recognised, and yet memory does not grow with time.
"""

from __future__ import annotations

from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np

from solver.core.array import Array, Selection, length, owner
from solver.geometry import Variable
from solver.geometry.variable import _reserve_name

UNSEEN = -1


class Record:
    """The serial number of each element of a variable or array."""

    __slots__ = ("__weakref__", "is_array", "name", "serials")

    def __init__(self, name: str, is_array: bool, serials: np.ndarray) -> None:
        self.name, self.is_array, self.serials = name, is_array, serials

    def label(self, serial: int) -> str:
        return repr(self.name) + (f"[{np.flatnonzero(self.serials == serial)[0]}]" if self.is_array else "")


class Roster:
    def __init__(self, resumed: list[Record]) -> None:
        self._resumed = resumed  # The variables of a stored smoother may be alive without its having seen them.
        self._by_name = WeakValueDictionary({record.name: record for record in resumed})
        self._by_variable: WeakKeyDictionary[Variable, Record] = WeakKeyDictionary()
        for record in resumed:
            _reserve_name(record.name)

    def records(self) -> list[Record]:
        return list(self._by_name.values())

    def named(self, name: str) -> Record | None:
        return self._by_name.get(name)

    def find(self, variable: Variable) -> tuple[Record, np.ndarray]:
        """The record of a variable, array or selection, and its rows in that."""
        if not isinstance(variable, Variable):
            raise ValueError(f"A smoother takes variables, arrays and selections, but got a {type(variable).__name__}.")
        whole = owner(variable)
        size = length(whole)
        if (record := self._by_name.get(whole.name)) is None:
            record = self._by_name[whole.name] = Record(whole.name, isinstance(whole, Array), np.full(size, UNSEEN))
        self._by_variable[whole] = record
        if size > len(record.serials):  # Doubling keeps the cost of an array that grows row by row constant.
            record.serials = np.append(record.serials, np.full(size, UNSEEN))
        rows = variable.rows if isinstance(variable, Selection) else np.arange(size)
        if rows.ndim > 1:
            raise ValueError(f"A smoother has one graph for the whole batch, but an Index of {whole.name!r} differs.")
        return record, rows
