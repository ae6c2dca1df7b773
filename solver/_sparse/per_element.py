"""A batch in which each element has a sparsity of its own.

Vectors keep their batch axis. The kernels treat such a batch as one block-diagonal problem of just the costs that are
present, whose values lie side by side. The trees of its elimination forest share nothing, so each element gets the
factor that it would get alone.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from .pattern import Pattern

if TYPE_CHECKING:
    from .backend import Factoring, Products


class PatternPerElement(Pattern):
    """Is given (B, K, slots) groups, with -1 throughout a cost that is absent.

    Its own groups are (K, B, slots), and its `columns` (B, K, d). There an absent cost, whose values are all zero, lies
    on the blocks of one that is present. `present[g]` is bool (B, K).
    """

    def __init__(self, block_sizes: np.ndarray, groups: Sequence[np.ndarray], stand_ins: Any = None) -> None:
        self.batch, self.present = len(groups[0]), tuple(group[:, :, 0] >= 0 for group in groups)
        if stand_ins is None:
            stand_ins = [group.reshape(-1, group.shape[2])[[x.argmax()]] for group, x in zip(groups, self.present)]
        super().__init__(block_sizes, stand_ins)
        self._given, self._stand_ins = tuple(groups), stand_ins
        self.groups = tuple(np.where(x < 0, other, x).swapaxes(0, 1) for x, other in zip(groups, stand_ins))
        self.counts = tuple(map(len, self.groups))

    def __reduce__(self) -> tuple:
        return PatternPerElement, (self.block_sizes, self._given, self._stand_ins)

    def _side_by_side(self) -> list[np.ndarray]:
        firsts = len(self.block_sizes) * np.arange(self.batch)[:, None]
        return [(group + firsts).swapaxes(0, 1).reshape(-1, group.shape[2]) for group in self.groups]

    @functools.cached_property
    def union(self) -> Pattern:
        """The disjoint union of the elements' graphs, without the absent costs."""
        groups = [group[present.ravel()] for group, present in zip(self._side_by_side(), self.present)]
        return Pattern(np.tile(self.block_sizes, self.batch), groups)

    @functools.cached_property
    def _padded_union(self) -> Pattern:
        return Pattern(np.tile(self.block_sizes, self.batch), self._side_by_side())

    def take(self, rows: np.ndarray) -> PatternPerElement:
        return PatternPerElement(self.block_sizes, [group[rows] for group in self._given], self._stand_ins)

    def layouts(self, g: int, batch: int) -> tuple[tuple[int, ...], ...]:
        return self.present[g].shape, (1, len(self.union.groups[g]))

    def _places(self, g: int, device: torch.device) -> Tensor:
        return self.cached(("places", g, device), lambda: torch.from_numpy(np.flatnonzero(self.present[g])).to(device))

    def packed(self, parts: Sequence[Tensor]) -> list[Tensor]:
        return [pack(x, self._places(g, x.device)) for g, x in enumerate(parts)]

    def spread(self, parts: Sequence[Tensor]) -> list[Tensor]:
        return [spread(x, self._places(g, x.device), self.present[g].shape) for g, x in enumerate(parts)]

    def columns(self, g: int, device: torch.device | str = "cpu") -> Tensor:
        return self._padded_union.columns(g, device).unflatten(0, (self.batch, -1)) % self.size

    def repeats(self, g: int) -> bool:
        return self.union.repeats(g)

    def gather(self, x: Tensor) -> tuple[Tensor, ...]:
        return tuple(part[0].unflatten(0, (self.batch, -1)) for part in self._padded_union.gather(_joined(x)))

    def scatter(self, parts: Sequence[Tensor]) -> Tensor:
        return self._padded_union.scatter(_joined(parts)).view(self.batch, self.size)


def pack(x: Tensor, places: Tensor) -> Tensor:
    """(B, K, ...) to (1, n, ...): the n costs at these ascending places among all B·K. Packed values stay so."""
    x = x if len(x) == 1 else x.flatten(0, 1)[None]
    return x if x.shape[1] == len(places) else x.index_select(1, places)


def spread(x: Tensor, places: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The inverse, to the `shape` (B, K), with zeros for the other costs."""
    x, count = x.flatten(0, 1), shape[0] * shape[1]
    if len(x) != count:
        x = x.new_zeros(count, *x.shape[1:]).index_copy_(0, places, x)
    return x.unflatten(0, shape)


def _joined(x: Any) -> Any:
    """(B, n, ...) as (1, B·n, ...), also for each in a sequence. A contiguous tensor keeps its memory."""
    if isinstance(x, Tensor):
        return x.flatten(0, 1)[None]
    return x and [_joined(part) for part in x]


class JoinedProducts:
    """The `Products` of the union, for vectors with a batch axis and packed costs."""

    def __init__(self, union: Products) -> None:
        self._union = union

    def matvec(self, blocks: list[Tensor], x: Tensor, out: list[Tensor], batch: int, threads: int) -> None:
        self._union.matvec(blocks, _joined(x), out, 1, threads)

    def rmatvec(
        self, blocks: list[Tensor], residuals: list[Tensor], gradient: Any, diagonal: Any, batch: int, threads: int
    ) -> None:
        self._union.rmatvec(blocks, residuals, _joined(gradient), _joined(diagonal), 1, threads)


class JoinedFactoring:
    """The `Factoring` of the union, likewise."""

    def __init__(self, union: Factoring, batch: int) -> None:
        self._union, self.storage = union, -(-union.storage // batch)

    def factor(
        self,
        blocks: list[Tensor],
        hessians: list[Tensor],
        damping: Tensor | None,
        fixed: Tensor | None,
        tolerance: float,
        values: Tensor,
        singular: Tensor,
        ok: Tensor,
        batch: int,
        threads: int,
    ) -> None:
        system = blocks, hessians, _joined(damping), _joined(fixed)
        self._union.factor(*system, tolerance, self._stored(values), _joined(singular), ok[:1], 1, threads)
        ok.copy_(~singular.any(1))

    def solve(self, values: Tensor, rhs: Tensor, x: Tensor, batch: int, threads: int) -> None:
        self._union.solve(self._stored(values), _joined(rhs), _joined(x), 1, threads)

    def _stored(self, values: Tensor) -> Tensor:
        return _joined(values)[:, : self._union.storage]
