"""How an objective learns that one of its costs has been edited, without looking at each of them at every call."""

from __future__ import annotations

import threading
import weakref

_lock = threading.Lock()  # Objectives that are built in different threads may share a weight.


class Watched:
    """A part of objectives that reports its edits to them: a cost, a weight, or a variable that may be renamed."""

    # A slot lies outside `vars()`, so comparisons, copies and pickles leave it out. In a copy it is unset.
    __slots__ = ("_watchers",)
    _watchers: tuple[weakref.ref[Version], ...]

    def _report_edit(self) -> None:
        for watcher in getattr(self, "_watchers", ()):
            if (version := watcher()) is not None:
                version.edited = True


_slot = vars(Watched)["_watchers"]
_get_watchers, set_watchers = _slot.__get__, _slot.__set__  # They bypass a cost's own, slower attribute hooks.


class Version:
    """The state of one objective's structure. Its parts refer to it weakly, so they keep no objective alive.

    Attributes:
        number: Rises with every change that outdates a layout.
        edited: A watched part has been edited since the objective registered its variables.
        erased: A cost has been erased, and is still watched.
    """

    def __init__(self, number: int = 0) -> None:
        self.number, self.edited, self.erased = number, False, False
        self._alone = (weakref.ref(self),)  # Shared by all the parts that belong to no other objective.

    def watch(self, root: Watched) -> None:
        """Watches `root` and the parts in its attributes, such as a weight or a wrapped cost."""
        alone, pending = self._alone, [root]
        with _lock:
            for part in pending:
                try:
                    watchers = _get_watchers(part)
                except AttributeError:
                    watchers = ()
                if alone[0] in watchers:
                    continue
                set_watchers(part, (*[w for w in watchers if w() is not None], *alone) if watchers else alone)
                for value in part.__dict__.values():
                    if issubclass(type(value), Watched):
                        pending.append(value)
