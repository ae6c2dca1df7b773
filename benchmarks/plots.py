"""The figures. Matplotlib is imported late, to keep the measuring process small."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any


def _figure(width: float, height: float) -> Any:
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), dpi=110, layout="constrained")


def _save(figure: Any, path: Path) -> None:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def curves(label: str, xs: Sequence[int], panels: Mapping[str, Mapping[str, Sequence[float]]], path: Path) -> None:
    """Panels with the same named curves. One that spans over a factor of 100 is logarithmic."""
    figure = _figure(3 * len(panels), 3.4)
    for axes, (title, named) in zip(figure.subplots(1, len(panels)), panels.items()):
        for (name, ys), marker in zip(named.items(), "os^vDPX"):
            axes.semilogx(xs, ys, marker=marker, fillstyle="none", label=name)
        values = [y for ys in named.values() for y in ys]
        scale = {"yscale": "log"} if max(values) > 100 * min(values) > 0 else {"ylim": (0, 1.08 * max(values))}
        axes.set(title=title, xlabel=label, **scale)
        axes.set_xticks(xs, map(str, xs))
        axes.set_xticks([], minor=True)
        axes.grid(alpha=0.3)
    handles, names = axes.get_legend_handles_labels()
    figure.legend(handles, names, loc="outside lower center", ncols=len(names), frameon=False)
    _save(figure, path)
