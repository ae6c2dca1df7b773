"""Position fixes, ranges, bearings and stereo views. Every pose here goes from the body to the world."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from solver.core import CostFunction, CostWeight, ScaleCostWeight
from solver.core.array import specimen
from solver.geometry import SE2, SE3, SO2, UnitVector, Variable, Vector
from solver.lie import se3, so2

from ._arguments import Data, Scalar, data, hold, mismatch, per_cost, require_class, require_vector, scalar


def _dimension(cost: CostFunction, name: str, variable: Variable, points: bool = False) -> int:
    """The dimension of the space in which a pose lies or, given `points`, a point."""
    element = specimen(variable)
    if isinstance(element, (SE2, SE3)):
        return 2 if isinstance(element, SE2) else 3
    if not (points and isinstance(element, Vector)):
        raise mismatch(cost, name, "a th.SE2 or th.SE3" + ", or a point" * points, variable)
    return element.dof()


def _position(variable: Any) -> Tensor:
    x = variable.tensor
    return x if isinstance(variable, Vector) else x[:, :2] if isinstance(variable, SE2) else x[:, :, 3]


def _length(x: Tensor, along: Tensor | float = 0.0) -> Tensor:
    """Each row's norm. A beacon may well start where the robot does. The slope there is that of `along`, a coordinate
    of x. With a slope of zero, a solve would never move the beacon."""
    square = x.square().sum(1, keepdim=True)
    return torch.where(square == 0, along, torch.where(square == 0, 1, square).sqrt())


def planar_bearing_range(seen: Tensor, bearing: Tensor, distance: Tensor) -> Tensor:
    """`BearingRange`'s error for a point (B, 2) in the frame of an SE2. The measurements are (B, 1)."""
    (x, y), cos, sin = seen.split(1, dim=1), bearing.cos(), bearing.sin()
    ahead = cos * x + sin * y
    length = _length(seen, ahead)
    return _side_by_side(torch.atan2(cos * y - sin * x, torch.where(length == 0, 1, ahead)), length - distance)


def _side_by_side(angle: Tensor, excess: Tensor) -> Tensor:
    batch = max(len(angle), len(excess))
    return torch.cat([angle.expand(batch, -1), excess.expand(batch, -1)], dim=1)


class PositionFix(CostFunction):
    """pose·lever_arm − position: a receiver at `lever_arm` in the frame of an SE2 or SE3, zero by default, has been
    located at `position` in the world."""

    pose: Any
    position: Variable
    lever_arm: Variable

    def __init__(
        self,
        pose: Variable,
        position: Data,
        lever_arm: Data | None = None,
        weight: CostWeight | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(weight or ScaleCostWeight(1.0), name)
        size = _dimension(self, "pose", pose)
        arm = [0.0] * size if lever_arm is None else lever_arm
        hold(self, {"pose": pose}, data(self, position=(position, size), lever_arm=(arm, size)))

    def dim(self) -> int:
        return specimen(self.position).shape[1]

    def error(self) -> Tensor:
        return self.pose.transform_from(self.lever_arm.tensor).tensor - self.position.tensor


class Range(CostFunction):
    """The distance between two unknowns, each a pose or a point, less the measured `distance`."""

    origin: Any
    target: Any
    distance: Variable

    def __init__(
        self,
        origin: Variable,
        target: Variable,
        distance: Scalar,
        weight: CostWeight | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(weight or ScaleCostWeight(1.0), name)
        if (size := _dimension(self, "origin", origin, True)) != _dimension(self, "target", target, True):
            raise mismatch(self, "target", f"a pose or a point in {size} dimensions, like origin", target)
        hold(self, {"origin": origin, "target": target}, {"distance": scalar(self, "distance", per_cost(distance))})

    def dim(self) -> int:
        return 1

    def error(self) -> Tensor:
        offset = _position(self.target) - _position(self.origin)
        return _length(offset, offset.sum(1, keepdim=True) / offset.shape[1] ** 0.5) - self.distance.tensor


class BearingRange(CostFunction):
    """The angle from the measured `bearing` to that of `point` in the frame of `pose`, and then its excess distance.

    For an SE2 the bearing is an angle from the x axis, or an SO2. For an SE3 it is a vector of any length, (B, 3), and
    its error has two entries, in the tangent basis of `th.UnitVector`; weight them alike.
    """

    pose: Any
    point: Any
    bearing: Variable
    distance: Variable

    def __init__(
        self,
        pose: Variable,
        point: Variable,
        bearing: Scalar | Data,
        distance: Scalar,
        weight: CostWeight | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(weight or ScaleCostWeight(1.0), name)
        require_vector(self, size := _dimension(self, "pose", pose), point=point)
        seen: Any = bearing
        if size == 3:
            seen = data(self, bearing=(bearing, 3))["bearing"]
        elif not isinstance(specimen(seen), SO2):
            seen = scalar(self, "bearing", per_cost(bearing))
        measured = {"bearing": seen, "distance": scalar(self, "distance", per_cost(distance))}
        hold(self, {"pose": pose, "point": point}, measured)

    def dim(self) -> int:
        return specimen(self.point).dof()

    def error(self) -> Tensor:
        seen, bearing = self.pose.transform_to(self.point).tensor, self.bearing.tensor
        if self.dim() == 2:
            angle = so2.log(bearing) if isinstance(self.bearing, SO2) else bearing
            return planar_bearing_range(seen, angle, self.distance.tensor)
        angle = UnitVector._wrap(bearing / _length(bearing)).local(UnitVector._wrap(seen / _length(seen)))
        return _side_by_side(angle, _length(seen) - self.distance.tensor)


class StereoReprojection(CostFunction):
    """(fx·Px/Pz + cx, fx·(Px − baseline)/Pz + cx, fy·Py/Pz + cy) − pixels, with P = pose⁻¹·point.

    `pose` is an SE3 from the left camera of a rectified pair to the world. `pixels` is (B, 3): the left and the right
    column, and the row. `intrinsics` is (B, 4): fx, fy, cx, cy.
    """

    pose: Any
    point: Any
    pixels: Variable
    intrinsics: Variable
    baseline: Variable

    def __init__(
        self,
        pose: Variable,
        point: Variable,
        pixels: Data,
        intrinsics: Data,
        baseline: Scalar,
        weight: CostWeight | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(weight or ScaleCostWeight(1.0), name)
        require_class(self, SE3, pose=pose)
        require_vector(self, 3, point=point)
        given = data(self, pixels=(pixels, 3), intrinsics=(intrinsics, 4))
        hold(self, {"pose": pose, "point": point}, {**given, "baseline": scalar(self, "baseline", baseline)})

    def dim(self) -> int:
        return 3

    def error(self) -> Tensor:
        x, y, z = se3.act_inverse(self.pose.tensor, self.point.tensor).split(1, dim=1)
        fx, fy, cx, cy = self.intrinsics.tensor.split(1, dim=1)
        seen = fx * x / z + cx, fx * (x - self.baseline.tensor) / z + cx, fy * y / z + cy
        return torch.cat(torch.broadcast_tensors(*seen), dim=1) - self.pixels.tensor
