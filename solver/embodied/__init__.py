"""Ready-made costs for robotics and vision, and kinematics."""

from .cameras import CameraReprojection
from .collision import Collision2D, EffectorObjectContactPlanar
from .differences import Between, Local, MovingFrameBetween
from .inertial import BiasRandomWalk, InertialMotion
from .kinematics import IdentityModel, KinematicsModel, UrdfRobotModel
from .motion import DoubleIntegrator, GPCostWeight, GPMotionModel, HingeCost, Nonholonomic
from .pinhole import InverseDepthReprojection, KnownPointReprojection
from .preintegration import Preintegration, preintegrate
from .pushing import QuasiStaticPushingPlanar
from .reprojection import Reprojection
from .sensors import BearingRange, PositionFix, Range, StereoReprojection
from .signed_distance_field import SignedDistanceField2D

__all__ = [
    "BearingRange",
    "Between",
    "BiasRandomWalk",
    "CameraReprojection",
    "Collision2D",
    "DoubleIntegrator",
    "EffectorObjectContactPlanar",
    "GPCostWeight",
    "GPMotionModel",
    "HingeCost",
    "IdentityModel",
    "InertialMotion",
    "InverseDepthReprojection",
    "KinematicsModel",
    "KnownPointReprojection",
    "Local",
    "MovingFrameBetween",
    "Nonholonomic",
    "PositionFix",
    "Preintegration",
    "QuasiStaticPushingPlanar",
    "Range",
    "Reprojection",
    "SignedDistanceField2D",
    "StereoReprojection",
    "UrdfRobotModel",
    "preintegrate",
]
