"""Pose graphs and bundle adjustment problems, from files to objectives and back. See docs/files.md."""

from solver import _pickling

from ._bundle import BALProblem, Reconstruction
from ._files import read, write
from ._pose_graph import PoseGraph
from ._source import MAX_BYTES, DataWarning, FormatError
from ._trajectory import read_trajectory, write_trajectory

__all__ = ["MAX_BYTES", "BALProblem", "DataWarning", "FormatError", "PoseGraph", "Reconstruction", "read", "write"]
__all__ += ["read_trajectory", "write_trajectory"]

_pickling.register(__name__)
