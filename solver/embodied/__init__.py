"""Ready-made costs for robotics and vision, and kinematics."""

from .differences import Between, Local

__all__ = ["Between", "Local"]
