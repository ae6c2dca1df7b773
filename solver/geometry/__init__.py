"""Variables: named tensors, vectors, manifolds and Lie groups."""

from solver.geometry._jacobians import OptionalJacobians
from solver.geometry.gaussian import ManifoldGaussian, local_gaussian, retract_gaussian
from solver.geometry.lie_group import LieGroup, adjoint, between, compose, exp_map, inverse, log_map
from solver.geometry.lie_group_tensor import LieGroupTensor
from solver.geometry.manifold import Manifold, local, retract
from solver.geometry.planar import SE2, SO2
from solver.geometry.spatial import SE3, SO3, Sim3
from solver.geometry.switches import (
    enable_lie_group_check,
    enable_lie_tangent,
    no_lie_group_check,
    no_lie_tangent,
    set_lie_group_check_enabled,
    set_lie_tangent_enabled,
)
from solver.geometry.unit_vector import UnitVector
from solver.geometry.variable import Variable, masked_variables
from solver.geometry.vector import Point2, Point3, Vector

rand_vector, randn_vector = Vector.rand, Vector.randn
rand_point2, randn_point2 = Point2.rand, Point2.randn
rand_point3, randn_point3 = Point3.rand, Point3.randn
rand_so2, randn_so2 = SO2.rand, SO2.randn
rand_se2, randn_se2 = SE2.rand, SE2.randn
rand_so3, randn_so3 = SO3.rand, SO3.randn
rand_se3, randn_se3 = SE3.rand, SE3.randn
rand_sim3, randn_sim3 = Sim3.rand, Sim3.randn

__all__ = [
    "LieGroup",
    "LieGroupTensor",
    "Manifold",
    "ManifoldGaussian",
    "OptionalJacobians",
    "Point2",
    "Point3",
    "SE2",
    "SE3",
    "SO2",
    "SO3",
    "Sim3",
    "UnitVector",
    "Variable",
    "Vector",
    "adjoint",
    "between",
    "compose",
    "enable_lie_group_check",
    "enable_lie_tangent",
    "exp_map",
    "inverse",
    "local",
    "local_gaussian",
    "log_map",
    "masked_variables",
    "no_lie_group_check",
    "no_lie_tangent",
    "rand_point2",
    "rand_point3",
    "rand_se2",
    "rand_se3",
    "rand_sim3",
    "rand_so2",
    "rand_so3",
    "rand_vector",
    "randn_point2",
    "randn_point3",
    "randn_se2",
    "randn_se3",
    "randn_sim3",
    "randn_so2",
    "randn_so3",
    "randn_vector",
    "retract",
    "retract_gaussian",
    "set_lie_group_check_enabled",
    "set_lie_tangent_enabled",
]
