"""Reprojection through a calibrated pinhole camera, as in visual odometry and localisation."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from solver.core import CostFunction, CostWeight, ScaleCostWeight
from solver.geometry import SE3, Variable
from solver.lie import se3

from ._arguments import Data, data, hold, require_class, require_vector


def _projected(point: Tensor, intrinsics: Tensor) -> Tensor:
    return intrinsics[:, :2] * point[:, :2] / point[:, 2:] + intrinsics[:, 2:]


class KnownPointReprojection(CostFunction):
    """(fx·Px/Pz + cx, fy·Py/Pz + cy) − pixel, with P = pose·point: the cost of perspective-n-point.

    `pose` is an SE3 from the world to the camera, and the only unknown. `point` is (B, 3), `pixel` is (B, 2), and
    `intrinsics` is (B, 4): fx, fy, cx, cy.
    """

    pose: Any
    point: Variable
    pixel: Variable
    intrinsics: Variable

    def __init__(
        self,
        pose: Variable,
        point: Data,
        pixel: Data,
        intrinsics: Data,
        weight: CostWeight | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(ScaleCostWeight(1.0) if weight is None else weight, name)
        require_class(self, SE3, pose=pose)
        hold(self, {"pose": pose}, data(self, point=(point, 3), pixel=(pixel, 2), intrinsics=(intrinsics, 4)))

    def dim(self) -> int:
        return 2

    def error(self) -> Tensor:
        return _projected(se3.act(self.pose.tensor, self.point.tensor), self.intrinsics.tensor) - self.pixel.tensor


class InverseDepthReprojection(CostFunction):
    """Where a pixel of the host camera, at an inverse depth d, lands in the target camera, less `target_pixel`.

    With (R, t) = target_pose·host_pose⁻¹, and the ray ((u − cx)/fx, (v − cy)/fy, 1) through `host_pixel`, it lands on
    the projection of R·ray + t·d. So a point at infinity, where d is zero, is an ordinary one. The poses are SE3s from
    the world to each camera, and `inverse_depth` is a Vector of dof 1. The pixels are (B, 2), and `intrinsics`, which
    both cameras share, is (B, 4): fx, fy, cx, cy.
    """

    host_pose: Any
    target_pose: Any
    inverse_depth: Any
    host_pixel: Variable
    target_pixel: Variable
    intrinsics: Variable

    def __init__(
        self,
        host_pose: Variable,
        target_pose: Variable,
        inverse_depth: Variable,
        host_pixel: Data,
        target_pixel: Data,
        intrinsics: Data,
        weight: CostWeight | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(ScaleCostWeight(1.0) if weight is None else weight, name)
        require_class(self, SE3, host_pose=host_pose, target_pose=target_pose)
        require_vector(self, 1, inverse_depth=inverse_depth)
        known = data(self, host_pixel=(host_pixel, 2), target_pixel=(target_pixel, 2), intrinsics=(intrinsics, 4))
        hold(self, {"host_pose": host_pose, "target_pose": target_pose, "inverse_depth": inverse_depth}, known)

    def dim(self) -> int:
        return 2

    def error(self) -> Tensor:
        host, target, intrinsics, d = (
            v.tensor for v in (self.host_pose, self.target_pose, self.intrinsics, self.inverse_depth)
        )
        pixel = self.host_pixel.tensor.to(d.dtype)  # Integers would wrap around, or be divided in float32.
        ray = torch.nn.functional.pad((pixel - intrinsics[:, 2:]) / intrinsics[:, :2], (0, 1), value=1)
        # The point is homogeneous, (ray, d). Moving it twice takes less work than composing the poses.
        in_world = ((ray - host[:, :, 3] * d)[:, :, None] * host[:, :, :3]).sum(1)
        seen = (target[:, :, :3] * in_world[:, None]).sum(2) + target[:, :, 3] * d
        return _projected(seen, intrinsics) - self.target_pixel.tensor
