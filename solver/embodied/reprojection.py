"""The reprojection error of bundle adjustment."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from solver.core import CostFunction, CostWeight, ScaleCostWeight
from solver.core.number import Numbers
from solver.geometry import SE3, Variable

from ._arguments import Scalar, hold, require_class, require_vector, scalar


def _zero(name: str) -> Numbers:
    zero = Numbers([[0.0]], name)
    zero.renamable = True
    return zero


class Reprojection(CostFunction):
    """f·(1 + k1·n + k2·n²)·p − feature, with P = R·point + t, p = −(Px, Py)/Pz and n = ‖p‖².

    This is the camera of Bundler and the BAL data sets, which looks down its −z axis. `camera_pose` is an SE3 from the
    world to the camera, `world_point` a Point3 and `image_feature_point` a Point2. The calibration is (B, 1) data.
    Without k1 or k2 the cost holds a zero named "calib_k1" or "calib_k2", which gains a suffix if its objective has
    that name already.
    """

    camera_pose: Any
    world_point: Any
    image_feature_point: Any
    focal_length: Variable
    calib_k1: Variable
    calib_k2: Variable

    def __init__(
        self,
        camera_pose: Variable,
        world_point: Variable,
        image_feature_point: Variable,
        focal_length: Scalar,
        calib_k1: Scalar | None = None,
        calib_k2: Scalar | None = None,
        weight: CostWeight | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(ScaleCostWeight(1.0) if weight is None else weight, name)
        require_class(self, SE3, camera_pose=camera_pose)
        require_vector(self, 3, world_point=world_point)
        require_vector(self, 2, image_feature_point=image_feature_point)
        data = {"focal_length": scalar(self, "focal_length", focal_length), "image_feature_point": image_feature_point}
        for key, value in (("calib_k1", calib_k1), ("calib_k2", calib_k2)):
            data[key] = _zero(key) if value is None else scalar(self, key, value)
        hold(self, {"camera_pose": camera_pose, "world_point": world_point}, data)

    def dim(self) -> int:
        return 2

    def error(self) -> Tensor:
        seen = self.camera_pose.transform_from(self.world_point).tensor
        p = -seen[:, :2] / seen[:, 2:]
        n = p.square().sum(1, keepdim=True)
        distortion = 1 + n * (self.calib_k1.tensor + n * self.calib_k2.tensor)
        return self.focal_length.tensor * distortion * p - self.image_feature_point.tensor
