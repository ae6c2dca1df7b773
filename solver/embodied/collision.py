"""Costs that look up a signed distance field."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from solver.core import CostFunction, CostWeight
from solver.core.array import specimen
from solver.geometry import SE2, Point2, Variable

from ._arguments import Scalar, hold, mismatch, require_class, scalar, unless_positive
from .signed_distance_field import SignedDistanceField2D, field_variables


def _of_cost(attribute: str) -> Any:
    return property(lambda view: getattr(view._cost, attribute), lambda view, new: setattr(view._cost, attribute, new))


class _FieldView(SignedDistanceField2D):
    """A cost's own variables as a field. Having no state, it cannot fall out of step with the cost."""

    origin = _of_cost("sdf_origin")
    sdf_data = _of_cost("sdf_data")
    cell_size = _of_cost("sdf_cell_size")
    sdf_boundary_value = _of_cost("_boundary_value")

    def __init__(self, cost: _FieldCost) -> None:
        self._cost = cost


class _FieldCost(CostFunction):
    """A cost of one residual that holds the variables of a signed distance field."""

    sdf_origin: Variable
    sdf_data: Variable
    sdf_cell_size: Variable

    def __init__(self, cost_weight: CostWeight, name: str | None) -> None:
        super().__init__(cost_weight, name)
        self._boundary_value = 0.0

    def _field(self, origin: Tensor | Variable, data: Tensor | Variable, cell_size: Scalar) -> dict[str, Variable]:
        return dict(zip(("sdf_origin", "sdf_data", "sdf_cell_size"), field_variables(self, origin, data, cell_size)))

    @property
    def sdf(self) -> SignedDistanceField2D:
        """The field, which reads and writes this cost's variables."""
        return _FieldView(self)

    def dim(self) -> int:
        return 1

    def _fault(self, variable: Variable, value: Tensor) -> str:
        return unless_positive(value) if variable is self.sdf_cell_size else super()._fault(variable, value)

    def _distance(self, point: Point2) -> Tensor:
        return self.sdf.signed_distance(point.tensor[:, :, None])[0]


class Collision2D(_FieldCost):
    """max(cost_eps − sdf(x, y), 0): how far a Point2 or SE2 `pose` is inside a margin of `cost_eps` around obstacles.

    The field's arguments are those of `SignedDistanceField2D`. Outside the grid the distance is 0. To keep one copy of
    the grid for many costs, give them all the same `th.Variable`.
    """

    pose: Any
    cost_eps: Variable

    def __init__(
        self,
        pose: Variable,
        sdf_origin: Tensor | Variable,
        sdf_data: Tensor | Variable,
        sdf_cell_size: Scalar,
        cost_eps: Scalar,
        cost_weight: CostWeight,
        name: str | None = None,
    ) -> None:
        super().__init__(cost_weight, name)
        if not isinstance(specimen(pose), (Point2, SE2)):
            raise mismatch(self, "pose", "a th.Point2 or a th.SE2", pose)
        field = self._field(sdf_origin, sdf_data, sdf_cell_size)
        hold(self, {"pose": pose}, {**field, "cost_eps": scalar(self, "cost_eps", cost_eps)})

    def error(self) -> Tensor:
        distance = self._distance(self.pose.xy() if isinstance(self.pose, SE2) else self.pose)
        return (self.cost_eps.tensor - distance).clamp(min=0)


class EffectorObjectContactPlanar(_FieldCost):
    """|sdf(obj⁻¹·eff) − eff_radius|: how far a round effector is from touching an object. Both poses are SE2.

    The field is the object's, in its own frame, with the arguments of `SignedDistanceField2D`.
    """

    obj: Any
    eff: Any
    eff_radius: Variable

    def __init__(
        self,
        obj: Variable,
        eff: Variable,
        sdf_origin: Tensor | Variable,
        sdf_data: Tensor | Variable,
        sdf_cell_size: Scalar,
        eff_radius: Scalar,
        cost_weight: CostWeight,
        name: str | None = None,
        use_huber_loss: bool = False,
    ) -> None:
        super().__init__(cost_weight, name)
        if use_huber_loss:
            raise NotImplementedError("use_huber_loss is not supported; wrap the cost in a th.RobustCostFunction.")
        require_class(self, SE2, obj=obj, eff=eff)
        field = self._field(sdf_origin, sdf_data, sdf_cell_size)
        hold(self, {"obj": obj, "eff": eff}, {**field, "eff_radius": scalar(self, "eff_radius", eff_radius)})

    def error(self) -> Tensor:
        gap = self._distance(self.obj.transform_to(self.eff.xy())) - self.eff_radius.tensor
        # Unlike `abs`, this keeps a Jacobian at exact contact, where the cost is smooth and has full curvature.
        return torch.where(gap < 0, -gap, gap)
