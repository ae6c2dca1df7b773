"""The command line's picture: before, after and convergence."""

from __future__ import annotations

from collections.abc import Sequence
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np

from solver.io import PoseGraph

from . import _canvas as canvas
from ._geometry import graph, scene
from ._solve import convergence

_FORMATS = ("png", "svg", "pdf", "jpg", "jpeg")


def picture_format(path: str) -> str:
    if (suffix := Path(path).suffix.lower()[1:]) not in _FORMATS:
        raise ValueError(f"The picture's name, {path}, must end in one of .{', .'.join(_FORMATS)}.")
    return suffix


def report(
    before: Any, after: Any, rejected: np.ndarray | None, costs: Sequence[float], title: str, format: str
) -> bytes:
    figure, dim = canvas.new_figure(3), getattr(before, "dim", 3)
    for index, (data, name, outliers) in enumerate([(before, "before", None), (after, "after", rejected)]):
        ax = canvas.panel(figure, 3, index, dim)
        if isinstance(data, PoseGraph):
            graph(data, rejected=outliers, ax=ax, title=name)
        else:
            scene(data, ax=ax, title=name)
    convergence(costs, ax=canvas.panel(figure, 3, 2, 2), title=f"cost {costs[0]:.7g} to {costs[-1]:.7g}")
    figure.suptitle(" ").set(**canvas.plain(title))
    picture = BytesIO()
    figure.savefig(picture, format=format)
    return picture.getvalue()
