"""Costs on trajectories: motion models, their Gaussian-process weight, and limits."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from solver.core import CostFunction, CostWeight, as_variable
from solver.core.array import specimen
from solver.core.cost_weight import _batched
from solver.core.information import matrix_fault, upper_root
from solver.core.number import Numbers
from solver.geometry import SE2, Variable, Vector

from ._arguments import (
    Scalar,
    hold,
    mismatch,
    require_alike,
    require_class,
    require_positive,
    require_vector,
    scalar,
    unless_positive,
)


class DoubleIntegrator(CostFunction):
    """[pose1.local(pose2) − dt·vel1; vel2 − vel1]: the departure from constant velocity over a step of `dt`.

    The poses lie on one manifold of dimension d, the velocities are Vectors of dof d, and there are 2d residuals.
    """

    pose1: Any
    vel1: Any
    pose2: Any
    vel2: Any
    dt: Variable

    def __init__(
        self,
        pose1: Variable,
        vel1: Variable,
        pose2: Variable,
        vel2: Variable,
        dt: Scalar,
        cost_weight: CostWeight,
        name: str | None = None,
    ) -> None:
        super().__init__(cost_weight, name)
        require_alike(self, pose1=pose1, pose2=pose2)
        require_vector(self, specimen(pose1).dof(), vel1=vel1, vel2=vel2)
        hold(self, {"pose1": pose1, "vel1": vel1, "pose2": pose2, "vel2": vel2}, {"dt": scalar(self, "dt", dt)})

    def dim(self) -> int:
        return 2 * specimen(self.pose1).dof()

    def error(self) -> Tensor:
        drift = self.pose1.local(self.pose2) - self.dt.tensor * self.vel1.tensor
        return torch.cat(torch.broadcast_tensors(drift, self.vel2.tensor - self.vel1.tensor), dim=1)


class GPCostWeight(CostWeight):
    """The upper Cholesky factor of [[12Q/dt³, −6Q/dt²], [−6Q/dt², 4Q/dt]], with Q = `Qc_inv`.

    That matrix is the information of a `DoubleIntegrator`'s residual when the acceleration is white noise of power
    spectral density Q⁻¹. Q is positive definite, of shape (d, d) or (B, d, d), and dt > 0.
    """

    Qc_inv: Variable
    dt: Variable

    def __init__(self, Qc_inv: Tensor | Variable, dt: Scalar, name: str | None = None) -> None:
        super().__init__(name)
        Qc_inv = _batched(Qc_inv, 2)
        if len(shape := specimen(Qc_inv).shape) != 3 or shape[1] != shape[2] or not Qc_inv.dtype.is_floating_point:
            raise mismatch(self, "Qc_inv", "a floating-point tensor of shape (d, d) or (B, d, d)", Qc_inv)
        matrix = Qc_inv.tensor.detach()
        slack = torch.finfo(matrix.dtype).eps ** 0.5 * matrix.abs().amax((-1, -2), keepdim=True)
        if ((matrix - matrix.mT).abs() > slack).any() or torch.linalg.cholesky_ex(matrix).info.any():
            raise ValueError(f"Qc_inv of GPCostWeight {self.name!r} must be symmetric and positive definite.")
        hold(self, {}, {"Qc_inv": Qc_inv, "dt": scalar(self, "dt", dt)})
        require_positive(self, "dt", self.dt)

    def weight_error(self, error: Tensor) -> Tensor:
        # The matrix is the Kronecker product of a 2 × 2 matrix and Q, so its factor is the product of theirs.
        root, dt = upper_root(self.Qc_inv.tensor), self.dt.tensor
        self._check_width(2 * root.shape[2], error)
        drift, change = ((root * half[:, None]).sum(2) for half in error.chunk(2, dim=1))
        parts = torch.broadcast_tensors(math.sqrt(3) * (2 * drift / dt - change), change)
        return torch.cat(parts, dim=1) / dt.sqrt()

    def _fault(self, variable: Variable, value: Tensor) -> str:
        return matrix_fault(value) if variable is self.Qc_inv else unless_positive(value) if variable is self.dt else ""

    def is_zero(self) -> Tensor:
        return ~self.Qc_inv.tensor.flatten(1).any(1)


class GPMotionModel(DoubleIntegrator):
    """A `DoubleIntegrator` whose weight is a `GPCostWeight`: the smoothness prior of GPMP2."""

    def __init__(
        self,
        pose1: Variable,
        vel1: Variable,
        pose2: Variable,
        vel2: Variable,
        dt: Scalar,
        cost_weight: GPCostWeight,
        name: str | None = None,
    ) -> None:
        super().__init__(pose1, vel1, pose2, vel2, dt, cost_weight, name)
        if not isinstance(cost_weight, GPCostWeight):
            raise mismatch(self, "cost_weight", "a GPCostWeight (DoubleIntegrator takes any weight)", cost_weight)


class HingeCost(CostFunction):
    """How far each component of `vector` lies outside [lo, hi] = [down_limit + threshold, up_limit − threshold].

    A residual is x − hi if x > hi, else lo − x if x < lo, else 0. The limits and the threshold are numbers, (d,) or
    (B, d), and a limit may be infinite.
    """

    vector: Any
    down_limit: Variable
    up_limit: Variable
    threshold: Variable

    def __init__(
        self,
        vector: Variable,
        down_limit: Scalar,
        up_limit: Scalar,
        threshold: Scalar,
        cost_weight: CostWeight,
        name: str | None = None,
    ) -> None:
        super().__init__(cost_weight, name)
        require_class(self, Vector, vector=vector)
        dof, data = specimen(vector).dof(), {}
        for key, suffix, value in (
            ("down_limit", "downlimit", down_limit),
            ("up_limit", "uplimit", up_limit),
            ("threshold", "thres", threshold),
        ):
            label = f"{self.name}__{suffix}"
            if isinstance(value, Tensor) and value.shape in ((), (dof,)):
                value = value.expand(1, dof)
            data[key] = Numbers([[value] * dof], label) if isinstance(value, Real) else as_variable(value, name=label)
            if specimen(data[key]).shape[1:] != (dof,):
                raise mismatch(self, key, f"a number or of shape (B, {dof})", data[key])
        hold(self, {"vector": vector}, data)
        self._count()
        down, up = (v.tensor.reshape(v.shape[0], -1, dof) for v in (self.down_limit, self.up_limit))
        if (down > up).any():
            raise ValueError(f"down_limit of HingeCost {self.name!r} exceeds its up_limit.")
        if (self.threshold.tensor < 0).all():
            raise ValueError(f"threshold of HingeCost {self.name!r} is negative; it is a margin inside the limits.")

    def dim(self) -> int:
        return specimen(self.vector).dof()

    def error(self) -> Tensor:
        above = self.vector.tensor - (self.up_limit.tensor - self.threshold.tensor)
        below = (self.down_limit.tensor + self.threshold.tensor) - self.vector.tensor
        return torch.where(above > 0, above, below.relu())


class Nonholonomic(CostFunction):
    """The sideways speed of a planar vehicle, which wheels keep at zero. `vel` is (vx, vy, ω).

    With an SE2 `pose`, `vel` is in the body's frame and the residual is vy. With a Vector `pose` (x, y, θ), `vel` is in
    the world's frame and the residual is vy·cos θ − vx·sin θ.
    """

    pose: Any
    vel: Any

    def __init__(self, pose: Variable, vel: Variable, cost_weight: CostWeight, name: str | None = None) -> None:
        super().__init__(cost_weight, name)
        if not isinstance(element := specimen(pose), (SE2, Vector)) or element.dof() != 3:
            raise mismatch(self, "pose", "a th.SE2 or a th.Vector of dof 3", pose)
        require_vector(self, 3, vel=vel)
        hold(self, {"pose": pose, "vel": vel}, {})

    def dim(self) -> int:
        return 1

    def error(self) -> Tensor:
        pose, vel = self.pose.tensor, self.vel.tensor
        if isinstance(self.pose, SE2):
            return torch.broadcast_tensors(vel[:, 1:2], pose[:, :1])[0].clone()
        return vel[:, 1:2] * pose[:, 2:].cos() - vel[:, :1] * pose[:, 2:].sin()
