"""x.retract(δ) for a δ that only serves to differentiate at zero, at most twice.

A second-order expansion then does as well as the exponential, in a tenth of the torch calls. A first-order one would
give the right Jacobians and a wrong Hessian.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from solver.geometry._matrix_group import MatrixGroup
from solver.geometry.manifold import Manifold
from solver.geometry.vector import Vector
from solver.lie import se2, se3, sim3, so2, so3


def _basis(group: Any) -> np.ndarray:
    return group.hat(torch.eye(group.DOF, dtype=torch.float64, device="cpu")).numpy()


def _planar_basis() -> np.ndarray:
    """The slopes of (x, y, cos θ, sin θ) are (cos θ·ux − sin θ·uy, sin θ·ux + cos θ·uy, −sin θ·ω, cos θ·ω)."""
    ux, uy, omega = basis = np.zeros((3, 4, 4))
    ux[2:, :2], uy[2:, :2], omega[2:, 2:] = np.eye(2), [[0, 1], [-1, 0]], [[0, 1], [-1, 0]]
    return basis


# For each group, the Gᵢ with x·Exp(δ) = x @ exp(Σ δᵢGᵢ), where x is the storage as a matrix or a row.
_GENERATORS = {so2: _planar_basis()[2:, 2:, 2:], se2: _planar_basis(), **{g: _basis(g) for g in (so3, se3, sim3)}}
_TRANSLATIONS = {se2: (0, 1), se3: (3, 7, 11), sim3: (3, 7, 11)}


def _retracts_as(element: Any, base: type) -> bool:
    methods = ("retract", "_retract_impl", "_compose_impl", "exp_map")
    inherited = (inspect.getattr_static(element, name) is inspect.getattr_static(base, name) for name in methods)
    return isinstance(element, base) and all(inherited)


def is_flat(element: Any) -> bool:
    """Whether its retraction is addition."""
    return _retracts_as(element, Vector)


def translation_entries(element: Any) -> tuple[int, ...]:
    """Where a built-in pose stores its translation, among its flattened entries. Empty for anything else."""
    return _TRANSLATIONS.get(element._lie, ()) if _retracts_as(element, MatrixGroup) else ()


def _expanded(element: MatrixGroup, delta: Tensor) -> Tensor:
    x, generators = element.tensor, _GENERATORS[element._lie]
    size = generators.shape[-1]
    # Made at each call, since a residual program would take a stored tensor for an input.
    basis = torch.tensor(generators.reshape(-1, size * size), dtype=x.dtype, device="cpu")
    algebra = (delta @ basis.to(x.device, non_blocking=True)).view(-1, size, size)
    rows = x if x.ndim == 3 else x.unsqueeze(1)
    moved = rows + torch.add(rows, rows @ algebra, alpha=0.5) @ algebra
    return moved if x.ndim == 3 else moved.squeeze(1)


def perturbation(element: Manifold) -> Callable[[Any, Tensor], Tensor]:
    """The function from a value of this kind, and δ, to the tensor of the moved value."""
    if is_flat(element):
        return lambda x, delta: x.tensor + delta
    if _retracts_as(element, MatrixGroup):
        return _expanded
    return lambda x, delta: x.retract(delta).tensor
