"""A batch in which each element has a sparsity of its own.

Tensors keep their batch axis. In memory such a batch is one block-diagonal problem, and the kernels treat it as that.
The trees of its elimination forest share nothing, so each element gets the factor that it would get alone.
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
    """Is given (B, K, slots) groups. Its own are (K, B, slots), and its `columns` are (B, K, d)."""

    def __init__(self, block_sizes: np.ndarray, groups: Sequence[np.ndarray]) -> None:
        super().__init__(block_sizes, [group[0] for group in groups])
        self.batch, self.groups = len(groups[0]), tuple(group.swapaxes(0, 1) for group in groups)

    def __reduce__(self) -> tuple:
        return PatternPerElement, (self.block_sizes, [group.swapaxes(0, 1) for group in self.groups])

    @functools.cached_property
    def union(self) -> Pattern:
        """The disjoint union of the elements' graphs."""
        firsts = len(self.block_sizes) * np.arange(self.batch)[:, None]
        groups = [(group + firsts).swapaxes(0, 1).reshape(-1, group.shape[2]) for group in self.groups]
        return Pattern(np.tile(self.block_sizes, self.batch), groups)

    def take(self, rows: np.ndarray) -> PatternPerElement:
        return PatternPerElement(self.block_sizes, [group.swapaxes(0, 1)[rows] for group in self.groups])

    def columns(self, g: int, device: torch.device | str = "cpu") -> Tensor:
        return self.union.columns(g, device).unflatten(0, (self.batch, -1)) % self.size

    def repeats(self, g: int) -> bool:
        return self.union.repeats(g)

    def gather(self, x: Tensor) -> tuple[Tensor, ...]:
        return tuple(part[0].unflatten(0, (self.batch, -1)) for part in self.union.gather(_joined(x)))

    def scatter(self, parts: Sequence[Tensor]) -> Tensor:
        return self.union.scatter(_joined(parts)).view(self.batch, self.size)


def _joined(x: Any) -> Any:
    """(B, n, ...) as (1, B·n, ...), also for each in a sequence. A contiguous tensor keeps its memory."""
    if isinstance(x, Tensor):
        return x.flatten(0, 1)[None]
    return x and [_joined(part) for part in x]


class JoinedProducts:
    """The `Products` of the union, for tensors with a batch axis."""

    def __init__(self, union: Products) -> None:
        self._union = union

    def matvec(self, blocks: list[Tensor], x: Tensor, out: list[Tensor], batch: int, threads: int) -> None:
        self._union.matvec(_joined(blocks), _joined(x), _joined(out), 1, threads)

    def rmatvec(
        self, blocks: list[Tensor], residuals: list[Tensor], gradient: Any, diagonal: Any, batch: int, threads: int
    ) -> None:
        self._union.rmatvec(_joined(blocks), _joined(residuals), _joined(gradient), _joined(diagonal), 1, threads)


class JoinedFactoring:
    """The `Factoring` of the union, for tensors with a batch axis."""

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
        system = _joined(blocks), _joined(hessians), _joined(damping), _joined(fixed)
        self._union.factor(*system, tolerance, self._stored(values), _joined(singular), ok[:1], 1, threads)
        ok.copy_(~singular.any(1))

    def solve(self, values: Tensor, rhs: Tensor, x: Tensor, batch: int, threads: int) -> None:
        self._union.solve(self._stored(values), _joined(rhs), _joined(x), 1, threads)

    def _stored(self, values: Tensor) -> Tensor:
        return _joined(values)[:, : self._union.storage]
