"""The figures. Matplotlib is imported late, to keep the measuring process small."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .report import Table, number


def _figure(width: float, height: float) -> Any:
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), dpi=110, layout="constrained")


def _save(figure: Any, path: Path) -> None:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def bars(table: Table, path: Path) -> None:
    """Each row's figure as a bar, with its target as a tick."""
    rows = [(row.cells[0].replace("`", ""), row.target) for row in table.rows if row.target]
    figure = _figure(8, 1.2 + 0.35 * len(rows))
    axes = figure.subplots()
    colours = ["tab:orange" if target.missed else "tab:blue" for _, target in rows]
    axes.barh([name for name, _ in rows], [target.value for _, target in rows], 0.65, color=colours)
    for y, (_, target) in enumerate(rows):
        if target.bound is not None:
            axes.vlines(target.bound, y - 0.42, y + 0.42, color="black")
        end = (max(target.value, target.bound or 0), y)
        axes.annotate(number(target.value) + target.unit, end, (5, 0), textcoords="offset points", va="center")
    axes.set(title=table.title, xlabel=f"{table.headings[-1]} (black ticks are the targets)")
    axes.margins(x=0.1)
    axes.invert_yaxis()
    _save(figure, path)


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
