"""Ready-made costs for robotics and vision, and kinematics."""

from .cameras import CameraReprojection
from .collision import Collision2D, EffectorObjectContactPlanar
from .differences import Between, Local, MovingFrameBetween
from .kinematics import IdentityModel, KinematicsModel, UrdfRobotModel
from .motion import DoubleIntegrator, GPCostWeight, GPMotionModel, HingeCost, Nonholonomic
from .pinhole import InverseDepthReprojection, KnownPointReprojection
from .pushing import QuasiStaticPushingPlanar
from .reprojection import Reprojection
from .signed_distance_field import SignedDistanceField2D

__all__ = [
    "Between",
    "CameraReprojection",
    "Collision2D",
    "DoubleIntegrator",
    "EffectorObjectContactPlanar",
    "GPCostWeight",
    "GPMotionModel",
    "HingeCost",
    "IdentityModel",
    "InverseDepthReprojection",
    "KinematicsModel",
    "KnownPointReprojection",
    "Local",
    "MovingFrameBetween",
    "Nonholonomic",
    "QuasiStaticPushingPlanar",
    "Reprojection",
    "SignedDistanceField2D",
    "UrdfRobotModel",
]
