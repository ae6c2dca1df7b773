"""A group whose costs differ between batch elements. Those that are present are evaluated side by side, as one
element, and the absent ones give zeros. So the work follows the former, and the latter's data is never read."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from torch import Tensor

from solver._sparse import pack, spread


class Presence:
    """`mask` is bool (B, K). `rows` holds, for each input, the (B, K) rows that the instances read."""

    def __init__(self, mask: Tensor, rows: Sequence[Tensor]) -> None:
        self.mask, self.rows = mask, tuple(rows)
        self._indices: dict[tuple[int, int], Tensor] = {}

    @functools.cached_property
    def places(self) -> Tensor:
        """Of the present instances, among all B·K."""
        return self.mask.flatten().nonzero()[:, 0]

    def take(self, elements: Tensor) -> Presence:
        return Presence(self.mask[elements], [rows[elements] for rows in self.rows])

    def index(self, i: int, x: Tensor) -> Tensor:
        """The row of each present instance in input i, once the first two axes of its tensor x have been joined."""
        stride = 0 if len(x) == 1 else x.shape[1]
        if (i, stride) not in self._indices:
            self._indices[i, stride] = self.packed(self.rows[i])[0] + self.places // self.mask.shape[1] * stride
        return self._indices[i, stride]

    def packed(self, x: Tensor) -> Tensor:
        """(B, K, ...) to (1, present, ...)."""
        return pack(x, self.places)

    def spread(self, x: Tensor) -> Tensor:
        """(1, present, ...) to (B, K, ...)."""
        return spread(x, self.places, self.mask.shape)
