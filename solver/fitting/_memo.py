"""What is kept from one fit to the next with the same function."""

from __future__ import annotations

import functools
import operator
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from types import MethodType
from typing import Any

_KEPT = 64  # Entries for functions and shapes. None holds data, nor a function unless that is declared pure.


class Memo:
    """What has been learned about users' functions. An entry is taken out while it is used, so threads share none."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, tuple[Callable[[], Any], Any]] = OrderedDict()
        self._lock = threading.Lock()

    @staticmethod
    def _identity(function: Any, key: Hashable) -> tuple[Any, Hashable]:
        """A bound method is a new object at every look-up, and is known by its object and its function."""
        owner, method = (function.__self__, function.__func__) if type(function) is MethodType else (function, None)
        return owner, (id(owner), method, key)

    def take(self, function: Any, key: Hashable) -> Any:
        owner, key = self._identity(function, key)
        with self._lock:
            entry = self._entries.pop(key, None)
        return entry[1] if entry and entry[0]() is owner else None

    def put(self, function: Any, key: Hashable, value: Any) -> None:
        owner, key = self._identity(function, key)
        try:
            reference: Callable[[], Any] = weakref.ref(owner)
        except TypeError:
            reference = functools.partial(operator.getitem, (owner,), 0)
        with self._lock:
            self._entries[key] = reference, value
            if len(self._entries) > _KEPT:
                self._entries.popitem(last=False)


MEMO = Memo()
