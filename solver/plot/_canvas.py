"""Figures, axes and the colours that all pictures share."""

from __future__ import annotations

from typing import Any

import numpy as np
from torch import Tensor

try:
    from matplotlib.collections import EllipseCollection, LineCollection
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator
    from mpl_toolkits.mplot3d.art3d import Line3DCollection
except ImportError as error:
    raise ImportError("Pictures need matplotlib: `pip install matplotlib`, which is the extra [plot].") from error

__all__ = ["EllipseCollection", "Figure"]

# Okabe and Ito's palette, which readers with any colour vision can tell apart.
BLUE, SKY, ORANGE, RED, GREEN, GREY = "#0072b2", "#56b4e9", "#e69f00", "#d55e00", "#009e73", "#555555"


def to_numpy(values: Any) -> np.ndarray:
    if isinstance(values, (list, tuple)):
        return np.array([to_numpy(x) for x in values])
    return np.asarray(values.detach().cpu() if isinstance(values, Tensor) else values)


def new_figure(panels: int = 1) -> Figure:
    return Figure(figsize=(5.2 * panels + 0.6, 5.4), dpi=130, layout="constrained")


def panel(figure: Figure, count: int, index: int, dim: int) -> Any:
    return figure.add_subplot(1, count, index + 1, projection="3d" if dim == 3 else None)


def axes(ax: Any, dim: int = 2) -> Any:
    if ax is None:
        return panel(new_figure(), 1, 0, dim)
    if (ax.name == "3d") != (dim == 3):
        raise ValueError(f"This picture needs axes made {'with' if dim == 3 else 'without'} projection='3d'.")
    return ax


def plain(text: str) -> dict[str, Any]:
    """The arguments that set any text as it is: no TeX, and an escape for what has no glyph."""
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    return {"text": shown, "parse_math": False, "usetex": False}


def finish(ax: Any, title: str | None) -> Figure:
    if title is not None:
        ax.set_title(" ").set(**plain(title))
    if len(ax.get_legend_handles_labels()[0]) > 1:
        legend = ax.legend(loc="upper center", bbox_to_anchor=(0.5, -0.1), ncols=3, frameon=False, fontsize="small")
        for handle in legend.legend_handles:
            handle.set(alpha=1, linewidth=1.5)
    return ax.figure


def segments(ax: Any, ends: Any, **style: Any) -> None:
    """Draws (K, 2, dim) straight lines."""
    if len(ends):
        ax.add_collection((Line3DCollection if ends.shape[2] == 3 else LineCollection)(ends, **style), autolim=False)


def frame(ax: Any, points: np.ndarray, names: str = "xyz") -> None:
    """Equal scales on all axes, around (N, dim) points."""
    low, high = points.min(0), points.max(0)
    size = np.maximum(high - low, 0.25 * (high - low).max() or 1) * 1.08
    limits = (low + high)[:, None] / 2 + size[:, None] * [-0.5, 0.5]
    if len(size) == 2:
        ax.update_datalim(limits.T)
        ax.set_aspect("equal", adjustable="datalim")
        ax.autoscale_view()
    else:
        ax.set(xlim=limits[0], ylim=limits[1], zlim=limits[2], zlabel=names[2])
        ax.set_box_aspect(size, zoom=0.9)
        for axis, share in zip((ax.xaxis, ax.yaxis, ax.zaxis), size / size.max()):
            axis.set_major_locator(MaxNLocator(max(2, round(6 * share))))
    ax.set(xlabel=names[0], ylabel=names[1])


def count_along_x(ax: Any) -> None:
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
