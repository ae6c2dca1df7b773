"""Progress on standard error: a bar on a terminal where tqdm is installed, and otherwise a line an iteration."""

from __future__ import annotations

import shutil
import sys
from typing import Any

import numpy as np


class Progress:
    """A `progress_callback` that also keeps the costs. `total` is None where the number of iterations is open."""

    def __init__(self, total: int | None, quiet: bool) -> None:
        self.costs: list[float] = []
        self._quiet, self._bar = quiet, None if quiet or not sys.stderr.isatty() else _bar(total)

    def __call__(self, iteration: int, costs: np.ndarray) -> None:
        self.costs.append(float(costs[0]))
        if self._bar is not None:
            self._bar.set_postfix_str(f"cost {costs[0]:.8g}", refresh=not iteration)
            self._bar.update(iteration - self._bar.n)
        elif not self._quiet:
            print(f"iteration {iteration:3}  cost {costs[0]:.9g}", file=sys.stderr)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def _bar(total: int | None) -> Any:
    try:
        from tqdm import tqdm
    except ImportError:
        return None
    # Most solves stop long before the cap, so an estimate of the time left would mislead.
    count = "{n_fmt}" if total is None else "|{bar:20}| {n_fmt} of at most {total_fmt}"
    layout = count + " iterations, {elapsed}{postfix}"
    columns, rows = shutil.get_terminal_size()  # Left to itself, tqdm hides the bar where a terminal reports no size.
    return tqdm(total=total, file=sys.stderr, leave=False, bar_format=layout, ncols=columns or 80, nrows=rows or 24)
