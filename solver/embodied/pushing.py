"""The mechanics of pushing an object over a table."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from solver.core import CostFunction, CostWeight
from solver.geometry import SE2, Variable

from ._arguments import Scalar, hold, require_class, scalar


class QuasiStaticPushingPlanar(CostFunction):
    """[vx − ω·py − ux, vy + ω·px − uy, px·vy − py·vx − c²·ω]: a sticking push, with an ellipsoidal limit surface.

    The object moves from `obj1` to `obj2` while the effector moves from `eff1` to `eff2`, all SE2. In the frame of
    `obj2`, p is the position of `eff2`, and v and u are the object's and the effector's displacements. ω is the angle
    through which the object turns, and `c_square` the squared ratio of the largest friction torque and force.
    """

    obj1: Any
    obj2: Any
    eff1: Any
    eff2: Any
    c_square: Variable

    def __init__(
        self,
        obj1: Variable,
        obj2: Variable,
        eff1: Variable,
        eff2: Variable,
        c_square: Scalar,
        cost_weight: CostWeight,
        name: str | None = None,
    ) -> None:
        super().__init__(cost_weight, name)
        poses = {"obj1": obj1, "obj2": obj2, "eff1": eff1, "eff2": eff2}
        require_class(self, SE2, **poses)
        hold(self, poses, {"c_square": scalar(self, "c_square", c_square, f"csquare_{self.name}")})

    def dim(self) -> int:
        return 3

    def error(self) -> Tensor:
        def in_object_frame(start: SE2, end: SE2) -> tuple[Tensor, ...]:
            return self.obj2.rotation.unrotate(end.xy() - start.xy()).tensor.split(1, dim=1)

        px, py = in_object_frame(self.obj2, self.eff2)
        vx, vy = in_object_frame(self.obj1, self.obj2)
        ux, uy = in_object_frame(self.eff1, self.eff2)
        omega = self.obj1.between(self.obj2).theta()
        rows = vx - omega * py - ux, vy + omega * px - uy, px * vy - py * vx - self.c_square.tensor * omega
        return torch.cat(torch.broadcast_tensors(*rows), dim=1)
