"""Time and memory. Needs only the standard library, as the peers' Python uses it too."""

from __future__ import annotations

import resource
import sys
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def timed(work: Callable[[], T]) -> tuple[float, T]:
    began = time.perf_counter()
    result = work()
    return time.perf_counter() - began, result


def best(work: Callable[[], object], budget: float = 2, at_least: int = 2) -> float:
    """The fastest of the calls that it takes to spend `budget` seconds. A shared machine's slow spells last seconds."""
    times: list[float] = []
    while len(times) < at_least or sum(times) < budget:
        times.append(timed(work)[0])
    return min(times)
