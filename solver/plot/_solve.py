"""How a solve went, and the structure that it had."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from solver.core import Objective
from solver.core import _access as access
from solver.optimizer.nonlinear import NonlinearOptimizerInfo

from . import _canvas as canvas
from ._canvas import Figure

_CELLS = 400


def convergence(
    history: NonlinearOptimizerInfo | Sequence[float] | np.ndarray | Tensor, *, ax: Any = None, title: str | None = None
) -> Figure:
    """The cost at each iteration: from the info of a solve with `track_err_history=True`, or (T,) or (B, T) costs."""
    values = history.err_history if isinstance(history, NonlinearOptimizerInfo) else history
    if values is None:
        raise ValueError("The info holds no history; solve with the option track_err_history=True.")
    costs = np.atleast_2d(canvas.to_numpy(values)).astype(float)
    if costs.ndim != 2:
        raise ValueError(f"The costs must have shape (T,) or (B, T), not {costs.shape}.")
    ax, finite = canvas.axes(ax), np.isfinite(costs)
    for row, kept in zip(costs, finite):
        marker, alpha = "o" if kept.sum() <= 50 else None, max(len(costs) ** -0.5, 0.1)
        ax.plot(np.flatnonzero(kept), row[kept], color=canvas.BLUE, marker=marker, markersize=3, alpha=alpha)
    if len(positive := costs[finite & (costs > 0)]) and positive.max() > 10 * positive.min():
        ax.set_yscale("log")
    ax.set(xlabel="iteration", ylabel="cost")
    ax.grid(alpha=0.3)
    canvas.count_along_x(ax)
    return canvas.finish(ax, title)


def sparsity(objective: Objective, *, ax: Any = None, title: str | None = None) -> Figure:
    """The blocks of JᵀJ that are not zero, with the unknowns in the objective's order. No dense matrix is formed."""
    with access.evaluating(objective) as (layout, _, _):
        pattern, columns = layout.plan.pattern, layout.ordered_columns(objective.optim_vars.values()).cpu().numpy()
    cells = min(pattern.size, _CELLS)
    first = np.argsort(columns)[pattern.offsets[:-1]]
    low, high = first * cells // pattern.size, (first + pattern.block_sizes - 1) * cells // pattern.size + 1
    # Each block marks its four corners with ±1, and summing along both axes fills the rectangles.
    corners = np.zeros((cells + 1) ** 2, np.int64)
    for group in pattern.groups:
        slots = group.reshape(-1, group.shape[-1]).T
        for i, j in ((i, j) for i in slots for j in slots):
            for rows, cols, sign in ((low, low, 1), (low, high, -1), (high, low, -1), (high, high, 1)):
                corners += sign * np.bincount(rows[i] * (cells + 1) + cols[j], minlength=len(corners))
    filled = corners.reshape(cells + 1, -1).cumsum(0).cumsum(1)[:-1, :-1] > 0
    ax, extent = canvas.axes(ax), (0, pattern.size, pattern.size, 0)
    ax.imshow(filled, cmap="Blues", vmin=0, vmax=1.15, extent=extent, interpolation="nearest")
    ax.set(xlabel="unknown", ylabel="unknown")
    return canvas.finish(ax, title)
