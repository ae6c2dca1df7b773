"""The Gaussian priors that stand in a window for the costs outside it."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from solver import _engine as engine
from solver.core import Array, LinearPrior
from solver.core._marginalization import in_bands
from solver.core._planning.grouping import group
from solver.core._prior_chart import Run, frame_of
from solver.core.information import _vanishing
from solver.geometry import Variable

from .forms import Form
from .window import Table, Window, rows_at


def _padded(count: int) -> int:
    """How many unknowns a prior over `count` is padded to. A short prior takes much less time to run than to trace, so
    short ones have the fewest shapes: 1, 4, 8, 16, 24, 32, 48, 64, 96, …"""
    power = 1 << (count - 1).bit_length()
    return next(size for size in (1, 4, 8, 16, power * 3 // 4, power) if count <= size)


@functools.lru_cache(256)
def _padded_columns(widths: tuple[tuple[int, int], ...], device: torch.device) -> Tensor:
    """Of [A b 0], to widen each kind's columns of A from the first of its `widths` to the second."""
    size, columns, start = sum([width for width, _ in widths]), list[int](), 0
    for width, padded in widths:
        columns += [*range(start, start + width), *[size + 1] * (padded - width)]
        start += width
    return torch.tensor([*columns, size], device=device)


class Priors:
    """Makes tables of priors. Each shape of prior is traced apart, so the unknowns of each kind are padded to one of a
    few counts, with repeats of the last one, which the matrix ignores."""

    def __init__(self) -> None:
        self._forms: dict[Hashable, tuple[Hashable, Form]] = {}

    def table(
        self, window: Window, rows: Mapping[Hashable, list[int]], matrix: Tensor, offset: Tensor
    ) -> tuple[Hashable, Table]:
        """The key and the table of a `LinearPrior` on these rows of the window's pools, at their values."""
        serials, points, widths = list[list[int]](), [], []
        for kind, own in rows.items():
            pool, padded = window.pools[kind], own + own[-1:] * (_padded(len(own)) - len(own))
            serials.append([pool.serials[row] for row in padded])
            points.append(rows_at(pool.values, padded))
            widths.append((len(own) * pool.space.maps.dof, len(padded) * pool.space.maps.dof))
        system = pad(torch.cat([matrix, offset[:, :, None]], dim=2), (0, 1))
        bands = in_bands(system.index_select(2, _padded_columns(tuple(widths), matrix.device)))
        likes = [window.pools[kind].space.empty._prototype for kind in rows]
        frame = frame_of(list(map(Run, likes, points, points)), bands.flatten(1, 2)[..., :-1])
        if (shape := (frame, *zip(rows, map(len, serials)))) not in self._forms:
            variables = [like._result(x) for like, point in zip(likes, points) for x in point.detach().unbind(1)]
            prior = LinearPrior(variables, Array(Variable, bands[..., :-1]), Array(Variable, bands[..., -1]), "prior")
            prior._frame = frame
            (members,) = group([(prior, None)], ())
            self._forms[shape] = members.key, Form.of(members, [False] * 4)
        (key, form), count = self._forms[shape], bands.shape[1]
        point = torch.cat([x.flatten(1) for x in points], dim=1)[:, None].expand(-1, count, -1)
        data = tuple([x.contiguous() for x in (bands[..., :-1], bands[..., -1], point, bands.new_ones(1, count, 1))])
        return (key,), Table(form, np.concatenate(serials)[None].repeat(count, 0), ["prior"] * count, data)

    def marginalized(self, window: Window, clique: engine.Clique, leaving: np.ndarray) -> Window:
        """With a prior in place of the clique, and without the `leaving` blocks."""
        rest, blocks, starts = window.without(leaving, clique.instances), clique.blocks[clique.stays], window.starts
        if not len(blocks):
            return rest
        parts = zip(window.pools, np.split(blocks, blocks.searchsorted(starts[1:-1])), starts)
        rows = {kind: (part - start).tolist() for kind, part, start in parts if len(part)}
        like = window.values[0]
        return rest.with_table(*self.table(window, rows, *clique.eliminated(like.dtype, _vanishing(like))))
