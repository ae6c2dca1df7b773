"""A stopwatch and a profiler that can be switched off."""

from __future__ import annotations

import cProfile
import os
import pstats
import time
from collections import defaultdict

import torch


class Timer:
    """Measures wall-clock seconds, waiting for the work that is queued on `device`.

        with timer("solve"):
            ...
        timer.elapsed_time, timer.stats()["solve"]

    A time is recorded under the latest caller named, if there has been one. Unless `active`, nothing is measured.
    """

    def __init__(self, device: torch.device | str | None, active: bool = True) -> None:
        self.device, self.active = torch.device(device or "cpu"), active
        self.elapsed_time = 0.0
        self._times: defaultdict[str, list[float]] = defaultdict(list)
        self._caller: str | None = None
        self._skipping = False
        self._started: float | None = None

    def _now(self) -> float:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
        return time.perf_counter()

    def __call__(self, caller: str | None = None, deactivate: bool = False) -> Timer:
        """Names the next measurement; `deactivate` skips it."""
        self._caller, self._skipping = self._caller if caller is None else caller, deactivate
        return self

    def start(self, caller: str | None = None, deactivate: bool = False) -> Timer:
        """Starts a measurement; `deactivate` skips it."""
        self(caller, deactivate)
        if self.active and not deactivate:
            self._started = self._now()
        return self

    def end(self) -> None:
        """Ends the measurement, and sets `elapsed_time`."""
        started, skipping, self._started, self._skipping = self._started, self._skipping, None, False
        if not self.active or skipping:
            return
        if started is None:
            raise RuntimeError("The timer is not running; call start() before end().")
        self.elapsed_time = self._now() - started
        if self._caller is not None:
            self._times[self._caller].append(self.elapsed_time)

    def stats(self) -> dict[str, list[float]]:
        """Each caller's times, in order."""
        return self._times

    def __enter__(self) -> Timer:
        return self.start(deactivate=self._skipping)

    def __exit__(self, *exception: object) -> None:
        self.end()


class Profiler:
    """A `cProfile.Profile` whose methods do nothing unless `active`."""

    def __init__(self, active: bool) -> None:
        self.active = active
        self._profile = cProfile.Profile()

    def enable(self) -> None:
        """Starts profiling."""
        if self.active:
            self._profile.enable()

    def disable(self) -> None:
        """Stops profiling."""
        if self.active:
            self._profile.disable()

    def print(self) -> None:
        """Stops profiling and prints the functions by cumulative time."""
        if self.active:
            pstats.Stats(self._profile).sort_stats("cumulative").print_stats()

    def create_stats(self) -> None:
        """Stops profiling and records the results."""
        if self.active:
            self._profile.create_stats()

    def dump_stats(self, filename: str | os.PathLike[str]) -> None:
        """Writes a file that `pstats` reads."""
        if self.active:
            self._profile.dump_stats(filename)
