"""Which of a smoother's unknowns each of the user's variables is.

Variables go by name. A name is remembered while one of its elements is in the window, or a variable that the smoother
has seen under it is alive. So a variable that has left is recognised, and yet memory does not grow with time.
Names that are numbered in turn, such as x0, x1, x2, are remembered for good, since a range holds them all.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

from solver.core.array import Array, Selection, elements_of, length, owner
from solver.geometry import Variable
from solver.geometry.variable import _reserve_name

Stem = tuple[str, int, str]  # The text before a name's number, how many digits that has, and the text after it.

UNSEEN = -1  # All serial numbers are lower.
_LEFT = 0  # The serial number of a variable that is known only to have left.
_NUMBERED = re.compile(r"(\D*)(\d+)(\D*)", re.ASCII)


def _stem(name: re.Match[str]) -> Stem:
    return name[1], len(name[2]), name[3]


class Record:
    """The serial number of each element of a variable or array.

    Attributes:
        source: Gives the variable from which an element last entered, while that is alive.
    """

    __slots__ = ("__weakref__", "claimed", "is_array", "name", "serials", "source")

    def __init__(self, name: str, is_array: bool, serials: list[int]) -> None:
        self.name, self.is_array, self.serials = name, is_array, serials
        self.claimed = False  # `name` is the very string that some variable holds, and not one from a pickle.
        self.source: Callable[[], Variable | None] = lambda: None

    def label(self, serial: int) -> str:
        return repr(self.name) + (f"[{self.serials.index(serial)}]" if self.is_array else "")

    def assign(self, elements: Sequence[int], serials: Iterable[int]) -> None:
        for element, serial in zip(elements, serials):
            self.serials[element] = serial

    def is_other_copy(self, name: str) -> bool:
        """Each `copy()` makes its name anew, whereas an estimate or a detached variable holds the same string."""
        return self.claimed and name is not self.name and name.endswith("_copy")


class Alias(str):
    """The name of a selection's estimate. It keeps its record alive, so a variable that takes over the name, as by
    `detach` or `flatten`, stands for the same unknowns after the estimate itself has gone."""

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)


class Roster:
    """`numbered` has, for each stem, the last unbroken run of numbers that plain variables had."""

    def __init__(self, resumed: list[Record], numbered: dict[Stem, range]) -> None:
        self.numbered = numbered
        self._resumed = resumed  # The variables of a stored smoother may be alive without its having seen them.
        self._by_name = WeakValueDictionary({record.name: record for record in resumed})
        self._by_variable: WeakKeyDictionary[Variable, Record] = WeakKeyDictionary()
        self._by_alias: WeakKeyDictionary[Alias, Record] = WeakKeyDictionary()
        self.estimates: WeakSet[Variable] = WeakSet()
        for record in resumed:
            _reserve_name(record.name)

    def records(self) -> list[Record]:
        return list(self._by_name.values())

    def variables(self) -> list[Variable]:
        """Those that it has seen, and that are alive."""
        return list(self._by_variable)

    def follow(self, original: Roster, copies: dict[Variable, Variable]) -> None:
        """For a copy's roster: knows the original's variables and their copies, and so forgets names as that does."""
        for variable, new in copies.items():
            self.find(variable)
            self.find(new)
            if variable in original.estimates:
                self.estimates.add(new)
        self._by_alias.update({alias: self._by_name[record.name] for alias, record in original._by_alias.items()})
        unseen = {record.name for record in original._resumed}
        self._resumed = [record for record in self._resumed if record.name in unseen]

    def named(self, name: str) -> Record | None:
        if (record := self._by_name.get(name)) is None and (match := _NUMBERED.fullmatch(name)):
            return Record(name, False, [_LEFT]) if int(match[2]) in self.numbered.get(_stem(match), ()) else None
        return record

    def has_entered(self, name: str) -> bool:
        """Whether some element of that name is an unknown, or has been one."""
        return (record := self._by_name.get(name)) is not None and any(serial < UNSEEN for serial in record.serials)

    def remember(self, record: Record) -> None:
        """Call it when a variable has entered."""
        if not record.is_array and (match := _NUMBERED.fullmatch(record.name)):
            number, run = int(match[2]), self.numbered.get(stem := _stem(match))
            ends = (run[0], run[-1], number) if run and run.start - 1 <= number <= run.stop else (number,)
            self.numbered[stem] = range(min(ends), max(ends) + 1)

    def find(self, variable: Variable) -> tuple[Record, Sequence[int]]:
        """The record of a variable, array or selection, and its elements in that."""
        if not isinstance(variable, Variable):
            raise ValueError(f"A smoother takes variables, arrays and selections, but got a {type(variable).__name__}.")
        whole = owner(variable)
        name, size, is_array = whole.name, length(whole), isinstance(whole, Array)
        name = str(name) if isinstance(name, Alias) else name  # An alias as a key would keep its record for ever.
        if (record := self._by_name.get(name)) is None:
            record = self._by_name[name] = self.named(name) or Record(name, is_array, [])
        elif record.is_array != is_array and all(serial == UNSEEN for serial in record.serials):
            record.is_array, record.serials = is_array, []
        elif record.is_array != is_array and max(size, len(record.serials)) > 1:
            raise ValueError(
                f"An array and a plain variable are both named {name!r}, and the smoother would take the variable "
                "for the array's first element. Rename one. In place of array[k].flatten(), give array[k], or "
                "smoother.estimate(array[k]).flatten()."
            )
        elif record.is_other_copy(name) and self.has_entered(name):
            raise ValueError(
                f"Two copies of one variable are both named {name!r}, and the smoother would take them for one "
                "unknown. Give each its own name, with copy(new_name)."
            )
        self._by_variable[whole], record.name, record.claimed = record, name, True
        record.serials += [UNSEEN] * (size - len(record.serials))
        if not isinstance(variable, Selection):
            return record, range(size)
        if (rows := variable.rows).ndim > 1:
            raise ValueError(f"A smoother has one graph for the whole batch, but an Index of {name!r} differs.")
        return record, rows.tolist()

    def note_estimate(self, estimate: Variable, serials: list[int], of_selection: bool) -> None:
        """A selection's estimate has a new name, yet stands for the same unknowns."""
        record, elements = self.find(estimate)
        record.assign(elements, serials)
        self.estimates.add(estimate)
        if of_selection:
            estimate.name = alias = Alias(estimate.name)
            self._by_alias[alias] = record

    def is_stale(self, data: Variable) -> bool:
        """Whether an auxiliary variable stands for an unknown, whose estimate it does not hold."""
        whole = owner(data)
        if (record := self._by_name.get(whole.name)) is None or record.is_other_copy(whole.name):
            return False
        serials, rows = record.serials, elements_of(data)
        is_estimate = whole in self.estimates or isinstance(whole.name, Alias)
        return not is_estimate and any(k < len(serials) and serials[k] != UNSEEN for k in rows)
