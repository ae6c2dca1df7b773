"""Pose graphs and bundle adjustment problems, from files to objectives and back."""

from ._files import read
from ._pose_graph import PoseGraph
from ._source import MAX_BYTES, DataWarning, FormatError

__all__ = ["MAX_BYTES", "DataWarning", "FormatError", "PoseGraph", "read"]
