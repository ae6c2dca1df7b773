"""Unknowns that no cost touches. In a graph that is an input they are no mistake, and may hold anything."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from solver._engine import Values
from solver._program import select
from solver.geometry import Variable

from .stack import Stack


class Untouched:
    """The unknowns that no cost of the present graph touches.

    `touched` holds, for each group, the (K, slots) or (B, K, slots) blocks of its costs, or -1.

    Attributes:
        blocks: bool (B or 1, all the pools' rows).
        masks: For each variable with such an element, bool (B or 1, elements).
    """

    def __init__(self, pools: Sequence[Stack], touched: Sequence[np.ndarray]) -> None:
        batch = max([len(blocks) for blocks in touched if blocks.ndim == 3], default=1)
        idle = np.ones((batch, sum(pool.rows for pool in pools) + 1), bool)  # A -1 goes to the spare last column.
        for blocks in touched:
            idle[np.arange(batch)[:, None, None], blocks] = False
        self.blocks = idle[:, :-1]
        self._by_pool = np.split(self.blocks, np.cumsum([pool.rows for pool in pools])[:-1], axis=1)
        self.masks: dict[Variable, np.ndarray] = {}
        for pool, mask in zip(pools, self._by_pool):
            parts = np.split(mask, np.cumsum(pool.lengths)[:-1], axis=1) if mask.any() else []
            self.masks |= {variable: part for variable, part in zip(pool.variables, parts) if part.any()}

    def covers(self, pool: int) -> bool:
        return bool(self.masks) and bool(self._by_pool[pool].all())

    def replaced(self, values: Values) -> Values:
        """The values with a finite, touched one in the place of each untouched one, which the engine still retracts."""
        return tuple(_replaced(x, mask) if mask.any() and len(x) else x for x, mask in zip(values, self._by_pool))

    def restored(self, variable: Variable, new: Tensor) -> Tensor:
        """A variable's new value, with those elements as the variable has them. It may have further axes at the end."""
        if variable not in self.masks:
            return new
        old = (variable.tensor if new.requires_grad else variable.tensor.detach()).to(new.device)
        mask = torch.from_numpy(self.masks[variable]).to(new.device)
        return select(mask, old.reshape(old.shape + (1,) * (new.ndim - old.ndim)), new)


def _replaced(x: Tensor, untouched: np.ndarray) -> Tensor:
    """If no value is touched, the first serves. Ones stand for padding of NaN or zeros: their retraction is finite."""
    mask, rows = torch.from_numpy(untouched).to(x.device), x.detach().flatten(0, 1)
    sound = ~mask & x.detach().flatten(2).isfinite().all(2)
    donor = rows.index_select(0, sound.flatten().byte().argmax()[None])[None]
    return select(mask, torch.where(donor.isfinite().all() & donor.any(), donor, 1), x)
