"""The costs of an inertial measurement unit."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from solver.core import CostFunction, CostWeight
from solver.core.array import specimen
from solver.geometry import SE3, Variable
from solver.lie import se3, so3

from ._arguments import Scalar, data, hold, per_cost, require_class, require_vector, scalar, unless_positive
from .preintegration import GRAVITY, PACKED, Preintegration, predicted


class InertialMotion(CostFunction):
    """Log(X₂⁻¹·X̂₂), where X is a rotation, position and velocity, and X̂₂ is what the samples predict from X₁.

    The poses are SE3s from the body to the world, the velocities Vectors of dof 3 in the world, and `bias` a Vector of
    dof 6: the accelerometer's, then the gyroscope's. The error's order is rotation, position, velocity. `measurement`
    is a `Preintegration`, whose covariance then gives the default weight, or a variable that holds its `packed()`.
    """

    pose1: Any
    vel1: Any
    pose2: Any
    vel2: Any
    bias: Any
    measurement: Variable
    gravity: Variable

    def __init__(
        self,
        pose1: Variable,
        vel1: Variable,
        pose2: Variable,
        vel2: Variable,
        bias: Variable,
        measurement: Preintegration | Variable | Tensor,
        gravity: Sequence[float] | Tensor | Variable = GRAVITY,
        weight: CostWeight | None = None,
        name: str | None = None,
    ) -> None:
        if isinstance(measurement, Preintegration):
            weight, measurement = weight or measurement.weight(), measurement.packed()
        elif weight is None:
            raise ValueError("InertialMotion needs a Preintegration, or its packed() in a variable and a weight.")
        super().__init__(weight, name)
        require_class(self, SE3, pose1=pose1, pose2=pose2)
        require_vector(self, 3, vel1=vel1, vel2=vel2)
        require_vector(self, 6, bias=bias)
        unknowns = {"pose1": pose1, "vel1": vel1, "pose2": pose2, "vel2": vel2, "bias": bias}
        hold(self, unknowns, data(self, measurement=(measurement, PACKED), gravity=(gravity, 3)))

    def dim(self) -> int:
        return 9

    def error(self) -> Tensor:
        start = (v.tensor for v in (self.measurement, self.pose1, self.vel1, self.bias, self.gravity))
        pose, velocity = predicted(*start)
        offset = se3.between(self.pose2.tensor, pose)
        turn = so3.log(offset[..., :3])
        gained = so3.act_inverse(self.pose2.tensor[..., :3], velocity - self.vel2.tensor)
        unwound = so3.right_jacobian_inverse(-turn)
        return torch.cat(
            torch.broadcast_tensors(turn, so3.act(unwound, offset[..., 3]), so3.act(unwound, gained)), dim=1
        )


class BiasRandomWalk(CostFunction):
    """(bias2 − bias1) / √dt, for Vectors of one dof. The weight is the reciprocal of the walk's density."""

    bias1: Any
    bias2: Any
    dt: Variable

    def __init__(
        self, bias1: Variable, bias2: Variable, dt: Scalar, cost_weight: CostWeight, name: str | None = None
    ) -> None:
        super().__init__(cost_weight, name)
        require_vector(self, specimen(bias1).shape[-1], bias1=bias1, bias2=bias2)
        hold(self, {"bias1": bias1, "bias2": bias2}, {"dt": scalar(self, "dt", per_cost(dt))})

    def dim(self) -> int:
        return specimen(self.bias1).dof()

    def error(self) -> Tensor:
        return (self.bias2.tensor - self.bias1.tensor) / self.dt.tensor.sqrt()

    def _fault(self, variable: Variable, value: Tensor) -> str:
        return unless_positive(value) if variable is self.dt else super()._fault(variable, value)
