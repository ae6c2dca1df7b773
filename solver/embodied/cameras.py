"""Reprojection through cameras whose intrinsics are unknowns."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from solver.core import CostFunction, CostWeight, ScaleCostWeight
from solver.core.array import specimen
from solver.geometry import SE3, Variable, Vector
from solver.lie import se3

from ._arguments import hold


def _radial(p: Tensor, coefficients: Tensor) -> Tensor:
    """(1 + k₁r² + k₂r⁴ + ...)·p, with r = ‖p‖."""
    r2, series = p.square().sum(-1, keepdim=True), 0
    for k in reversed(coefficients.split(1, -1)):
        series = (series + k) * r2
    return (1 + series) * p


def _bal(p: Tensor, c: Tensor) -> Tensor:
    return -c[..., :1] * _radial(p, c[..., 1:])


def _simple_pinhole(p: Tensor, c: Tensor) -> Tensor:
    return c[..., :1] * p + c[..., 1:]


def _pinhole(p: Tensor, c: Tensor) -> Tensor:
    return c[..., :2] * p + c[..., 2:]


def _radial_pinhole(p: Tensor, c: Tensor) -> Tensor:
    return _simple_pinhole(_radial(p, c[..., 3:]), c[..., :3])


def _opencv(p: Tensor, c: Tensor) -> Tensor:
    t = c[..., 6:]
    tangential = 2 * t * p[..., :1] * p[..., 1:] + t.flip(-1) * (p.square().sum(-1, keepdim=True) + 2 * p.square())
    return _pinhole(_radial(p, c[..., 4:6]) + tangential, c[..., :4])


class CameraModel(NamedTuple):
    parameters: tuple[str, ...]
    pixel: Callable[[Tensor, Tensor], Tensor]  # From the point on the plane z = 1, and the parameters.


MODELS = {
    "BAL": CameraModel(("f", "k1", "k2"), _bal),
    "SIMPLE_PINHOLE": CameraModel(("f", "cx", "cy"), _simple_pinhole),
    "PINHOLE": CameraModel(("fx", "fy", "cx", "cy"), _pinhole),
    "SIMPLE_RADIAL": CameraModel(("f", "cx", "cy", "k"), _radial_pinhole),
    "RADIAL": CameraModel(("f", "cx", "cy", "k1", "k2"), _radial_pinhole),
    "OPENCV": CameraModel(("fx", "fy", "cx", "cy", "k1", "k2", "p1", "p2"), _opencv),
}


class CameraReprojection(CostFunction):
    """project(pose·point; intrinsics) − pixel. `pose` maps the world to the camera; `pixel` is the only datum.

    With P = pose·point, p = (Px, Py)/Pz, r = ‖p‖ and d = 1 + k₁r² + k₂r⁴, the models' intrinsics and projections are:

        BAL             f, k1, k2                        −f·d·p (the camera looks along −z)
        SIMPLE_PINHOLE  f, cx, cy                        f·p + c
        PINHOLE         fx, fy, cx, cy                   f ⊙ p + c
        SIMPLE_RADIAL   f, cx, cy, k                     f·d·p + c, with k₂ = 0
        RADIAL          f, cx, cy, k1, k2                f·d·p + c
        OPENCV          fx, fy, cx, cy, k1, k2, p1, p2   f ⊙ (d·p + t) + c

    where t = (2p₁xy + p₂(r² + 2x²), 2p₂xy + p₁(r² + 2y²)). A point behind the camera is projected like any other.
    """

    pose: Any
    intrinsics: Any
    point: Any
    pixel: Any

    def __init__(
        self,
        pose: Variable,
        intrinsics: Variable,
        point: Variable,
        pixel: Variable,
        model: str,
        cost_weight: CostWeight | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(ScaleCostWeight(1.0) if cost_weight is None else cost_weight, name)
        if model not in MODELS:
            raise ValueError(f"The camera model of {self._name!r} is one of {list(MODELS)}, not {model!r}.")
        for role, value, kind, shape in (
            ("pose", pose, SE3, (3, 4)),
            ("intrinsics", intrinsics, Vector, (len(MODELS[model].parameters),)),
            ("point", point, Vector, (3,)),
            ("pixel", pixel, Variable, (2,)),
        ):
            element = specimen(value)
            if not isinstance(element, kind) or element.shape[1:] != shape:
                raise ValueError(
                    f"The {role} of {model} camera cost {self._name!r} must be a th.{kind.__name__} of shape "
                    f"{('B', *shape)}, not a {type(element).__name__} of shape {tuple(getattr(element, 'shape', ()))}."
                )
        self.model = model
        hold(self, {"pose": pose, "intrinsics": intrinsics, "point": point}, {"pixel": pixel})

    def dim(self) -> int:
        return 2

    def error(self) -> Tensor:
        seen = se3.act(self.pose.tensor, self.point.tensor)
        plane = seen[:, :2] * torch.reciprocal(seen[:, 2:])
        return MODELS[self.model].pixel(plane, self.intrinsics.tensor) - self.pixel.tensor
