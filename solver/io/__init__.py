"""Pose graphs and bundle adjustment problems, from files to objectives and back. See docs/files.md."""

from solver import _pickling

from ._bundle import BALProblem, BundlerProblem, Reconstruction
from ._factors import Factors
from ._files import read, write
from ._pose_graph import PoseGraph
from ._rigs import Rigs
from ._source import MAX_BYTES, DataWarning, FormatError
from ._trajectory import read_trajectory, write_trajectory

__all__ = [
    "MAX_BYTES",
    "BALProblem",
    "BundlerProblem",
    "DataWarning",
    "Factors",
    "FormatError",
    "PoseGraph",
    "Reconstruction",
    "Rigs",
    "read",
    "read_trajectory",
    "write",
    "write_trajectory",
]

_pickling.register(__name__)
