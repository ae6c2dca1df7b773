"""A complex entry of an error counts as two residuals: its real part, and then its imaginary part.

A cost's `dim()` may count either the entries or the residuals. In the first case only running the cost shows that it
has twice as many residuals, and the objective is then planned again.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


class ComplexError(Exception):
    """The residual function in `args[0]` gave complex entries, where as many real ones were planned for."""


def in_parts(rows: Tensor) -> Tensor:
    """(B, m, ...) as the real (B, 2m, ...)."""
    parts = (rows.real, rows.imag) if rows.is_complex() else (rows, torch.zeros_like(rows))
    return torch.stack(parts, dim=2).flatten(1, 2)


def mark_complex(costs: Iterable[Any]) -> None:
    for cost in costs:
        vars(cost)["_is_complex"] = True


def width_of(cost: Any) -> int:
    """The number of real residuals."""
    return cost.dim() * (2 if vars(cost).get("_is_complex") else 1)
