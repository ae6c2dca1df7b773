"""Reprojection through cameras whose intrinsics are unknowns."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from solver.core import CostFunction, CostWeight, ScaleCostWeight
from solver.core.array import specimen
from solver.geometry import SE3, Variable, Vector
from solver.lie import se3

from ._arguments import hold
from ._camera_models import MODELS

__all__ = ["MODELS", "CameraReprojection"]


class CameraReprojection(CostFunction):
    """project(pose·point; intrinsics) − pixel. `pose` maps the world to the camera; `pixel` is the only datum.

    With a `sensor_pose`, the camera is part of a rig: `pose` maps the world to the rig, and `sensor_pose` the rig to
    the camera. The models are BAL's and COLMAP's, with the intrinsics in the files' order. With P the point in the
    camera's frame, p = (Px, Py)/Pz, r = ‖p‖, q = p·atan(r)/r and d(p) = 1 + k₁r² + k₂r⁴ + ..., the projections are:

        BAL                         f k1 k2                          −f·d(p)·p (the camera looks along −z)
        SIMPLE_PINHOLE, PINHOLE     f cx cy; fx fy cx cy             f·p + c
        SIMPLE_RADIAL, RADIAL       f cx cy k; f cx cy k1 k2         f·d(p)·p + c
        OPENCV                      fx fy cx cy k1 k2 p1 p2          f·(d(p)·p + t(p)) + c
        FULL_OPENCV                 the same, k3 k4 k5 k6            the same, with d over 1 + k₄r² + k₅r⁴ + k₆r⁶
        SIMPLE_FISHEYE, FISHEYE     f cx cy; fx fy cx cy             f·q + c
        SIMPLE_RADIAL_FISHEYE       f cx cy k                        f·d(q)·q + c
        RADIAL_FISHEYE              f cx cy k1 k2                    the same
        OPENCV_FISHEYE              fx fy cx cy k1 k2 k3 k4          the same
        THIN_PRISM_FISHEYE          as OPENCV, k3 k4 sx1 sy1         f·(d(q)·q + t(q) + s‖q‖²) + c
        RAD_TAN_THIN_PRISM_FISHEYE  fx fy cx cy k0-k5 p0 p1 s0-s3    f·(u + t(u) + s‖u‖² + s′‖u‖⁴) + c, u = d(q)·q
        FOV                         fx fy cx cy omega                f·p·atan(2r·tan(ω/2))/(rω) + c
        SIMPLE_DIVISION, DIVISION   f cx cy k; fx fy cx cy k         f·2p/(1 + √(1 − 4kr²)) + c
        EUCM                        fx fy cx cy alpha beta           f·p/(α·√(βr² + 1) + 1 − α) + c
        EQUIRECTANGULAR             w h                              (w·(longitude/2π + ½), h·(latitude/π + ½))

    where t(x, y) = (2p₁xy + p₂(3x² + y²), 2p₂xy + p₁(x² + 3y²)). A point behind the camera is projected like any other.
    An equirectangular error is taken the short way round the image's seam.
    """

    pose: Any
    intrinsics: Any
    point: Any
    pixel: Any
    sensor_pose: Any = None

    def __init__(
        self,
        pose: Variable,
        intrinsics: Variable,
        point: Variable,
        pixel: Variable,
        model: str,
        cost_weight: CostWeight | None = None,
        name: str | None = None,
        *,
        sensor_pose: Variable | None = None,
    ) -> None:
        super().__init__(ScaleCostWeight(1.0) if cost_weight is None else cost_weight, name)
        if model not in MODELS:
            raise ValueError(f"The camera model of {self._name!r} is one of {list(MODELS)}, not {model!r}.")
        mount = {} if sensor_pose is None else {"sensor_pose": sensor_pose}
        for role, value, kind, shape in (
            ("pose", pose, SE3, (3, 4)),
            ("intrinsics", intrinsics, Vector, (len(MODELS[model].parameters),)),
            ("point", point, Vector, (3,)),
            ("pixel", pixel, Variable, (2,)),
            *((role, value, SE3, (3, 4)) for role, value in mount.items()),
        ):
            element: Any = specimen(value)
            if not isinstance(element, kind) or element.shape[1:] != shape:
                raise ValueError(
                    f"The {role} of {model} camera cost {self._name!r} must be a th.{kind.__name__} of shape "
                    f"{('B', *shape)}, not a {type(element).__name__} of shape {tuple(getattr(element, 'shape', ()))}."
                )
        self.model = model
        hold(self, {"pose": pose, "intrinsics": intrinsics, "point": point, **mount}, {"pixel": pixel})

    def dim(self) -> int:
        return 2

    def error(self) -> Tensor:
        seen = se3.act(self.pose.tensor, self.point.tensor)
        if self.sensor_pose is not None:
            seen = se3.act(self.sensor_pose.tensor, seen)
        return MODELS[self.model].error(seen, self.intrinsics.tensor, self.pixel.tensor)
