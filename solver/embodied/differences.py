"""Priors and relative measurements on any manifold."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from solver.core import CostFunction, CostWeight
from solver.core.array import specimen
from solver.core.cost_function import Jacobians
from solver.geometry import Variable
from solver.global_params import _params

from ._arguments import hold, require_alike


class Local(CostFunction):
    """Log(target⁻¹·var), the difference of `var` from `target` in the tangent space. Also named `Difference`."""

    var: Any
    target: Any

    def __init__(self, var: Variable, target: Variable, cost_weight: CostWeight, name: str | None = None) -> None:
        super().__init__(cost_weight, name)
        require_alike(self, var=var, target=target)
        hold(self, {"var": var}, {"target": target})

    def dim(self) -> int:
        return specimen(self.var).dof()

    def error(self) -> Tensor:
        return self.target.local(self.var)

    def jacobians(self) -> Jacobians:
        if not _params.fast_approx_local_jacobians:
            return super().jacobians()
        error = self._as_parent().error()
        return [torch.eye(self.dim(), dtype=error.dtype, device=error.device).repeat(len(error), 1, 1)], error

    def _states_jacobians(self) -> bool:
        return _params.fast_approx_local_jacobians or self._overrides_jacobians(Local)


class Between(CostFunction):
    """Log(measurement⁻¹·v0⁻¹·v1): how far the motion from `v0` to `v1` is from the measured one."""

    v0: Any
    v1: Any
    measurement: Any

    def __init__(
        self, v0: Variable, v1: Variable, measurement: Variable, cost_weight: CostWeight, name: str | None = None
    ) -> None:
        super().__init__(cost_weight, name)
        require_alike(self, v0=v0, v1=v1, measurement=measurement)
        hold(self, {"v0": v0, "v1": v1}, {"measurement": measurement})

    def dim(self) -> int:
        return specimen(self.v0).dof()

    def error(self) -> Tensor:
        return self.measurement.local(self.v0.between(self.v1))


class MovingFrameBetween(CostFunction):
    """Log(measurement⁻¹·(frame1⁻¹·pose1)⁻¹·(frame2⁻¹·pose2)): `Between` for poses that are seen from a moving frame."""

    frame1: Any
    frame2: Any
    pose1: Any
    pose2: Any
    measurement: Any

    def __init__(
        self,
        frame1: Variable,
        frame2: Variable,
        pose1: Variable,
        pose2: Variable,
        measurement: Variable,
        cost_weight: CostWeight,
        name: str | None = None,
    ) -> None:
        super().__init__(cost_weight, name)
        unknowns = {"frame1": frame1, "frame2": frame2, "pose1": pose1, "pose2": pose2}
        require_alike(self, **unknowns, measurement=measurement)
        hold(self, unknowns, {"measurement": measurement})

    def dim(self) -> int:
        return specimen(self.frame1).dof()

    def error(self) -> Tensor:
        return self.measurement.local(self.frame1.between(self.pose1).between(self.frame2.between(self.pose2)))
