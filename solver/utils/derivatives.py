"""Derivatives by central differences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from solver.geometry import Manifold


def numeric_jacobian(
    function: Callable[[list[Any]], Manifold],
    group_args: Sequence[Manifold],
    function_dim: int | None = None,
    delta_mag: float = 1e-3,
) -> list[Tensor]:
    """The (B, m, dof) Jacobian of `function(group_args)` for each argument, by right perturbation.

    Column k is f(x.retract(−h·eₖ)).local(f(x.retract(h·eₖ))) / 2h, with h = `delta_mag`. The function returns a
    variable of dof m, which must equal `function_dim` if that is given.
    """

    def moved(i: int, step: Tensor) -> Manifold:
        x = group_args[i]
        value = function([*group_args[:i], x.retract(step.expand(x.shape[0], -1)), *group_args[i + 1 :]])
        if not isinstance(value, Manifold):
            raise ValueError(
                f"numeric_jacobian needs a function that returns a variable, not a {type(value).__name__}; "
                "wrap a (B, m) tensor in th.Vector(tensor=...)."
            )
        if function_dim not in (None, value.dof()):
            raise ValueError(f"function_dim is {function_dim}, but the function's result has dof {value.dof()}.")
        return value.copy()  # The function may return one variable every time, updated in place.

    jacobians = []
    for i, x in enumerate(group_args):
        steps = delta_mag * torch.eye(x.dof(), dtype=x.dtype, device=x.device)
        jacobians.append(torch.stack([moved(i, -h).local(moved(i, h)) for h in steps], dim=2) / (2 * delta_mag))
    return jacobians


def numeric_grad(f: Callable[[np.ndarray], Any], h: float = 1e-4) -> Callable[[np.ndarray], np.ndarray]:
    """The gradient of a scalar function of a 1-D array, as a function: entry k is (f(x + h·eₖ) − f(x − h·eₖ)) / 2h."""

    def gradient(x: np.ndarray) -> np.ndarray:
        x = np.asarray(x)
        if x.ndim != 1:
            raise ValueError(f"numeric_grad takes a 1-D array, but got shape {x.shape}.")
        result = np.zeros(len(x), dtype=x.dtype if x.dtype.kind == "f" else float)
        for k in range(len(x)):
            step = np.zeros_like(result)
            step[k] = h
            result[k : k + 1] = (f(x + step) - f(x - step)) / (2 * h)
        return result

    return gradient
