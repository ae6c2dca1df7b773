"""Ready-made costs for robotics and vision, and kinematics."""

from .differences import Between, Local
from .reprojection import Reprojection

__all__ = ["Between", "Local", "Reprojection"]
