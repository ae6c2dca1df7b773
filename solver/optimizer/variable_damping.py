"""Reads the options that give each unknown a damping of its own."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from solver._engine import ordinary
from solver.core import Array, Objective
from solver.core import _access as access
from solver.core._planning.layout import Layout
from solver.core.array import Selection


def read_variable_damping(option: str, given: Any, objective: Objective, layout: Layout, like: Tensor) -> Tensor | None:
    """(B or 1, N), in the engine's order and zero for the variables that are not named. `like` has the batch size."""
    if given is None:
        return None
    if not isinstance(given, Mapping):
        raise ValueError(f"{option} maps variables' names to values, as in {{'depths': 0.1}}, but is {given!r:.40}.")
    total = None
    for name, value in given.items():
        variable = access.unknown(objective, name)
        if isinstance(variable, Selection):
            raise ValueError(f"{option} takes the whole of array {variable.name!r}; give zero for its other elements.")
        columns = layout.columns(variable)
        try:  # Torch would drop the gradients of tensors in a list, which NumPy refuses.
            tensor = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value, np.float64))
        except (TypeError, ValueError, RuntimeError):
            raise ValueError(
                f"The {option} of {variable.name!r} must be numbers or one tensor, but is a {type(value).__name__}. "
                "Join several tensors with torch.stack, and give a variable's .tensor."
            ) from None
        tensor = ordinary(tensor).to(like)
        shape = columns.shape if isinstance(variable, Array) or tensor.ndim == 3 else columns.shape[1:]
        batch = len(tensor) if tensor.ndim > len(shape) and len(tensor) == len(like) else 1
        try:
            part = tensor.expand(batch, *shape).flatten(1)
        except RuntimeError:
            raise ValueError(
                f"The {option} of {variable.name!r} has shape {tuple(tensor.shape)}, which does not broadcast to "
                f"{(len(like), *shape)}: the batch, then the elements of an array, then the tangent's coordinates."
            ) from None
        if (untouched := layout.untouched.masks.get(variable)) is not None:  # Their damping may be any padding.
            part = torch.where(torch.from_numpy(untouched.repeat(columns.shape[1], axis=1)).to(like.device), 0, part)
        lowest, highest = map(float, part.detach().aminmax()) if part.numel() else (0, 0)
        if not 0 <= lowest <= highest < torch.inf:
            raise ValueError(
                f"The {option} of {variable.name!r} must be finite and not negative, but holds "
                f"{highest if lowest >= 0 else lowest}. Pass a network's output through softplus."
            )
        before = int(columns[0, 0]) if columns.size else 0  # A variable's columns are consecutive.
        spread = torch.nn.functional.pad(part, (before, layout.plan.pattern.size - before - columns.size))
        total = spread if total is None else total + spread
    return total
