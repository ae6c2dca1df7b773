"""Which unknowns each cost touches: the structure that every iteration and batch element shares."""

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from solver import _cuda
from solver._program import sum_rows, take_rows

T = TypeVar("T")


class Pattern:
    """The block structure of a Jacobian.

    Unknown i is a block of `block_sizes[i]` consecutive scalars, starting at `offsets[i]`; there are `size` scalars.
    `groups[g]` is a (K, slots) array of block numbers: K = `counts[g]` like costs that each touch `slots` blocks. The
    blocks in one slot have one size, `slot_sizes[g][slot]`, and these sum to d = `widths[g]`. A cost may touch a block
    twice.
    """

    def __init__(self, block_sizes: np.ndarray, groups: Sequence[np.ndarray]) -> None:
        self.block_sizes, self.groups = _frozen(block_sizes), tuple(map(_frozen, groups))
        self.counts, self.size = tuple(map(len, self.groups)), int(np.add.reduce(self.block_sizes))
        self.slot_sizes = tuple(
            [self.block_sizes[group[0]] if len(group) else np.zeros(group.shape[1], np.int64) for group in self.groups]
        )
        self.widths = tuple([sum(sizes.tolist()) for sizes in self.slot_sizes])
        self._cache: dict[Hashable, Any] = {}
        self._lock = threading.RLock()

    @functools.cached_property
    def offsets(self) -> np.ndarray:
        return np.concatenate([[0], self.block_sizes.cumsum()])

    @functools.cached_property
    def is_relative(self) -> bool:
        """Whether each cost touches several blocks, so that none is a prior on one."""
        return all(group.shape[1] > 1 for group in self.groups)

    @functools.cached_property
    def _in_order(self) -> bool:
        """Whether it has one group, whose costs touch each block once and in turn."""
        blocks = self.groups[0].ravel() if len(self.groups) == 1 else ()
        return len(blocks) == len(self.block_sizes) > 0 and bool((np.diff(blocks) == 1).all())

    def __reduce__(self) -> tuple:
        return Pattern, (self.block_sizes, self.groups)

    def cached(self, key: Hashable, make: Callable[[], T]) -> T:
        """`make()`, computed once for this pattern. The result must not refer to the pattern."""
        if key not in self._cache:
            # An inference tensor could not be used later by a caller who wants gradients.
            with self._lock, torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
                if key not in self._cache:
                    self._cache[key] = make()
        return self._cache[key]

    def columns(self, g: int, device: torch.device | str = "cpu") -> Tensor:
        """(K, d) int64: the scalar unknown behind each column of each Jacobian block of group g."""

        def make() -> Tensor:
            sizes = self.slot_sizes[g]
            within = np.arange(self.widths[g]) - np.repeat(np.cumsum(sizes) - sizes, sizes)
            columns = np.repeat(self.offsets[self.groups[g]], sizes, axis=1) + within
            return torch.from_numpy(columns).contiguous().to(device)

        return self.cached(("columns", g, device), make)

    def layouts(self, g: int, batch: int) -> tuple[tuple[int, ...], ...]:
        """The first two axes that values for group g's costs may have: as `spread` and as `packed` give them."""
        return ((batch, self.counts[g]),)

    def packed(self, parts: Sequence[Tensor]) -> Sequence[Tensor]:
        """Each group's values as the kernels take them. That differs only where each element has its own graph."""
        return parts

    def spread(self, parts: Sequence[Tensor]) -> Sequence[Tensor]:
        """Each group's values as (B, K, ...)."""
        return parts

    def repeats(self, g: int) -> bool:
        """Whether some cost of group g touches a block twice."""

        def make() -> bool:
            slots = np.ascontiguousarray(self.groups[g].T)
            return any((slots[:k] == slots[k]).any() for k in range(1, len(slots)))

        return self.cached(("repeats", g), make)

    def _flat_columns(self, g: int, device: torch.device) -> Tensor:
        """Always the same tensor, because the CUDA kernels keep their tables with it."""
        return self.cached(("flat columns", g, device), lambda: self.columns(g, device).flatten())

    def gather(self, x: Tensor) -> tuple[Tensor, ...]:
        """The (B, K, d) values of x (B, N) that each group's costs see."""
        return tuple(
            take_rows(x, self._flat_columns(g, x.device)).view(len(x), len(group), self.widths[g])
            for g, group in enumerate(self.groups)
        )

    def scatter(self, parts: Sequence[Tensor]) -> Tensor:
        """Sums one (B, K, d) tensor for each group into (B, N): the transpose of `gather`."""
        if len(parts) != len(self.groups) or not parts:
            raise ValueError(f"scatter needs one tensor for each of the {len(self.groups)} groups, not {len(parts)}")
        if self._in_order:
            return parts[0].flatten(1)
        total = parts[0].new_zeros(len(parts[0]), self.size, dtype=torch.float64)  # See `add_at`.
        for g, part in enumerate(parts):
            columns, values = self._flat_columns(g, part.device), part.flatten(1)
            if _cuda.serves(part.device):
                total = total + sum_rows(values, columns, self.size)
            else:
                total = add_at(total, columns, values)
        return total.to(parts[0].dtype)


def add_at(total: Tensor, index: Tensor, values: Tensor) -> Tensor:
    """total[:, index] += values, for an index (n,) or (B, n), in place, with repeats summed in a fixed order.

    The terms are added one after another, so only a float64 total keeps a long sum of float32 terms accurate.
    """
    values = values.to(total.dtype)
    if total.is_cuda:  # There `scatter_add_` uses atomics, and `index_put_` sorts.
        return total.index_put_(
            (torch.arange(len(total), device=total.device)[:, None], index), values, accumulate=True
        )
    return total.scatter_add_(1, index.expand(len(total), -1), values)


def _frozen(values: np.ndarray) -> np.ndarray:
    array = np.array(values, np.int64, order="C")
    array.setflags(write=False)
    return array
