"""Residuals with thousands of rows, through the Theseus interface, so that the same lines time both libraries."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..harness import Result
from .meters import best, peak_mb

F64 = torch.float64
ITERATIONS = 3

Model = Callable[[Tensor], Tensor]


def _image(size: int) -> tuple[Model, int]:
    """An image under an affine warp of 6 unknowns, sampled bilinearly."""
    axis = torch.linspace(-1, 1, size, dtype=F64)
    y, x = torch.meshgrid(axis, axis, indexing="ij")
    image = (torch.sin(5 * x + 2 * y) * torch.cos(4 * y - x * x) + x * y).flatten()
    grid = torch.stack([x.flatten(), y.flatten(), torch.ones(size * size, dtype=F64)])

    def warped(p: Tensor) -> Tensor:
        at = ((0.8 * grid[:2] + p.view(-1, 2, 3) @ grid + 1) * (size - 1) / 2).clamp(0, size - 1.001)
        corner = at.detach().floor()
        (u, v), index = (at - corner).unbind(1), (corner[:, 1] * size + corner[:, 0]).long()
        upper = image[index] * (1 - u) + image[index + 1] * u
        lower = image[index + size] * (1 - u) + image[index + size + 1] * u
        return upper * (1 - v) + lower * v

    return warped, 6


def _network(size: int) -> tuple[Model, int]:
    """A shape's code of 8 unknowns, decoded at `size` points by a network with two hidden layers of 32."""
    nn = torch.nn
    decoder = nn.Sequential(nn.Linear(11, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)).double()
    points = 3 * torch.randn(size, 3, dtype=F64)

    def decoded(code: Tensor) -> Tensor:
        return decoder(torch.cat([code[:, None].expand(-1, size, -1), points.expand(len(code), -1, -1)], 2))[..., 0]

    return decoded, 8


@torch.no_grad()
def solve(library: str, problem: str, size: int, batch: int = 1) -> Result:
    """Three Gauss-Newton iterations. The noise keeps the cost away from zero, where it could not be compared."""
    th = importlib.import_module(library)
    baseline = peak_mb()
    torch.manual_seed(0)
    model, unknowns = {"image": _image, "network": _network}[problem](size)
    seen = model(0.03 * torch.randn(batch, unknowns, dtype=F64))
    seen += 0.01 * torch.randn_like(seen)

    def residual(optim_vars: Any, aux_vars: Any) -> Tensor:
        return model(optim_vars[0].tensor) - aux_vars[0].tensor

    objective, weight = th.Objective(dtype=F64), th.ScaleCostWeight(torch.tensor(1.0, dtype=F64))
    p = th.Vector(unknowns, name="p", dtype=F64)
    objective.add(th.AutoDiffCostFunction([p], residual, seen.shape[1], weight, [th.Variable(seen, name="seen")]))
    optimizer = th.GaussNewton(objective, max_iterations=ITERATIONS, abs_err_tolerance=0, rel_err_tolerance=0)
    layer = th.TheseusLayer(optimizer)
    seconds = best(lambda: layer.forward({"p": torch.zeros(batch, unknowns, dtype=F64)}))
    return {
        "best": seconds,
        "cost": objective.error_metric().sum().item(),
        "mb": peak_mb() - baseline,
        "jacobian_mb": seen.numel() * unknowns * F64.itemsize / 2**20,
    }
