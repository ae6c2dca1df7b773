"""What the objectives of all formats share: arrays, robust losses, weights, and reading a solution back."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from solver import core
from solver.geometry import Variable, no_lie_group_check

from ._source import warn

LOSSES: dict[str, Any] = {
    "huber": core.HuberLoss,
    "cauchy": core.CauchyLoss,
    "welsch": core.WelschLoss,
    "tukey": core.TukeyLoss,
    "gnc": core.GemanMcClureLoss,
}
# The 99% quantiles of χ², by the number of residuals.
_CHI_SQUARED = {2: 9.21034037197618, 3: 11.344866730144373, 6: 16.811893829770927}

Solution = core.Objective | Mapping[str, Tensor] | tuple[Mapping[str, Tensor], Any]
Device = torch.device | str | None


@dataclass(frozen=True)
class Builder:
    dtype: torch.dtype
    device: Device
    loss: str | None
    loss_scale: float | None

    def __post_init__(self) -> None:
        if self.loss is not None and self.loss not in LOSSES:
            raise ValueError(f"loss is None or one of {list(LOSSES)}, not {self.loss!r}.")
        if self.loss_scale is not None and not (self.loss and 0 < self.loss_scale < math.inf):
            raise ValueError(f"loss_scale must be positive and go with a loss, but is {self.loss_scale!r}.")

    @property
    def _place(self) -> torch.device | str:
        return torch.get_default_device() if self.device is None else self.device

    def objective(self) -> core.Objective:
        return core.Objective(dtype=self.dtype).to(self._place)

    def tensor(self, values: np.ndarray | Tensor) -> Tensor:
        """A copy with a batch axis, so that learning never changes the stored data."""
        source = torch.from_numpy(np.array(values)) if isinstance(values, np.ndarray) else values
        return source.to(self._place, self.dtype).unsqueeze(0)

    def array(self, kind: type[Variable], values: np.ndarray | Tensor, name: str) -> core.Array:
        with no_lie_group_check(silent=True):  # Poses were made from angles and normalised quaternions.
            return core.Array(kind, self.tensor(values), name=name)

    def check_precision(self, positions: np.ndarray, ranges: np.ndarray) -> None:
        """Warns if (N, dim) positions are rounded by much, against the (K, dim) vectors measured between them."""
        if not (len(positions) and len(ranges)):
            return
        distance, typical = np.sort(_largest(positions))[(len(positions) - 1) // 2], _largest(ranges).mean()
        if 0 < typical < 1e3 * (resolution := torch.finfo(self.dtype).eps * distance):
            warn(
                f"{self.dtype} rounds coordinates near {distance:.3g} by up to {resolution / 2:.2g}, which is too "
                f"coarse for measurements of about {typical:.2g}; use float64, or move the origin to the data."
            )

    def robust(self, cost: core.CostFunction) -> core.CostFunction:
        """The cost under the loss, with the cost's name."""
        if self.loss is None:
            return cost
        log_radius = math.log(_CHI_SQUARED[cost.dim()]) if self.loss_scale is None else 2 * math.log(self.loss_scale)
        radius = Variable(self.tensor(np.array([log_radius])), name=f"{cost.name}_log_radius")
        if self.loss != "gnc":
            return core.RobustCostFunction(cost, LOSSES[self.loss], radius, name=cost.name)
        control = Variable(self.tensor(np.ones(1)), name=f"{cost.name}_gnc_control")
        return core.GNCRobustCostFunction(cost, LOSSES[self.loss], radius, control, name=cost.name)


def _largest(vectors: np.ndarray) -> np.ndarray:
    """Each row's largest magnitude. NumPy reduces along a short axis quickly only where that is the outer one."""
    return np.abs(vectors.T, order="C").max(0)


def on_cpu(values: np.ndarray) -> Tensor:
    """A float64 copy, whatever torch's default device."""
    return torch.from_numpy(np.array(values, dtype=float))


def information_roots(information: np.ndarray) -> tuple[np.ndarray, int]:
    """W with WᵀW the semidefinite matrix nearest to each of (K, d, d), and how many were indefinite."""
    matrices = on_cpu(information)
    lower, failed = torch.linalg.cholesky_ex(matrices)
    roots, rest = lower.mT.contiguous(), failed.numpy() > 0
    if not rest.any():
        return roots.numpy(), 0
    scale = matrices[rest].abs().amax((1, 2), keepdim=True).clamp(min=1e-300)
    values, vectors = torch.linalg.eigh(matrices[rest] / scale)
    roots[rest] = values.clamp(min=0).sqrt()[:, :, None] * vectors.mT * scale.sqrt()
    return roots.numpy(), int((values[:, 0] < -1e-14).sum())


def solved(solution: Solution, name: str, count: int, element: int) -> Tensor:
    """One batch element of a variable, in float64 on the CPU."""
    if isinstance(solution, tuple):  # A layer's values and info.
        solution = solution[0]
    found: Any = (solution.optim_vars if isinstance(solution, core.Objective) else solution).get(name)
    if found is None:
        raise ValueError(f"The solution has no variable {name!r}; pass the objective made from this data.")
    tensor = found.tensor if isinstance(found, Variable) else found
    if tensor.ndim < 3 or tensor.shape[1] != count:
        raise ValueError(f"{name!r} should have shape (B, {count}, ...) for this data, not {tuple(tensor.shape)}.")
    return tensor[element].detach().to("cpu", torch.float64, copy=True)
