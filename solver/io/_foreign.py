"""Names the formats that are often given to us and that we do not read."""

from __future__ import annotations

import re

_UNPACK = "unpack it first; only gzip and bzip2 are read directly"
_NO_MEASUREMENTS = "it holds no measurements to optimise"
_RAW_DATA = "give the pose graph that a SLAM system makes of it"

# How a file begins, what it then is, and what to do about it.
_SIGNATURES = [
    (rb"NVM_V\d", "a VisualSFM NVM file", "export it as Bundler's .out or as a COLMAP model"),
    (rb"#\s*Bundle file v0\.[124-9]", "a Bundler file of another version than 0.3", "export it as version 0.3"),
    (rb"ply\s+format ", "a PLY mesh or point cloud", _NO_MEASUREMENTS),
    (rb"# \.PCD|VERSION [\d.]+\s+FIELDS", "a PCD point cloud", _NO_MEASUREMENTS),
    (rb"LASF", "a LAS point cloud", _NO_MEASUREMENTS),
    (rb"SQLite format 3", "an SQLite database", "give COLMAP's sparse model folder, or RTAB-Map's export as g2o"),
    (rb"#ROSBAG|\x89MCAP", "a ROS bag or MCAP recording", _RAW_DATA),
    (rb"(#.*\n\s*)*(PARAM \w+ |(ODOM|FLASER|ROBOTLASER\d) )", "a CARMEN log", _RAW_DATA),
    (rb"VERTEX_SE[23](:QUAT)? [\d.]+ [A-Z]\d+ ", "a PyFactorGraph (.pyfg) file", "convert it to g2o"),
    (rb"22 serialization::archive", "a Boost archive, as GTSAM's serialize writes", "save the graph with writeG2o"),
    (rb"(?s)(<[?!].*?)?<robot[\s>]", "a URDF robot", "read it with th.eb.UrdfRobotModel"),
    (rb"(?s)(<[?!].*?)?<(sdf|mujoco)[\s>]", "an SDF or MuJoCo model", "convert it to URDF, for th.eb.UrdfRobotModel"),
    (rb"(?i)<(!doctype )?html", "a web page", "download the raw file, and not the page that shows it"),
    (rb"<[?!A-Za-z]", "an XML file", "export the scene as a COLMAP model"),
    (rb"%YAML", "a YAML file, as OpenCV writes", _NO_MEASUREMENTS),
    (rb"(#.*\n\s*)*(mtllib |(o .*\n\s*)?v +-?\d)", "a Wavefront OBJ mesh", _NO_MEASUREMENTS),
    (rb"#timestamp.*,", "a EuRoC table of poses or sensor readings", _RAW_DATA),
    (rb'(\[\s*)?\{\s*"', "a JSON file, as OpenMVG, OpenSfM and Meshroom write", "export the scene as a COLMAP model"),
    (rb"MATLAB \d", "a MATLAB file", "load its arrays, and make a th.io.PoseGraph or BALProblem of them"),
    (rb"\x89HDF", "an HDF5 file", "load its arrays, and make a th.io.PoseGraph or BALProblem of them"),
    (rb"\x93NUMPY", "a NumPy file", "load its arrays, and make a th.io.PoseGraph or BALProblem of them"),
    (rb"PK\x03\x04", "a zip archive", _UNPACK),
    (rb"\xfd7zXZ", "an xz archive", _UNPACK),
    (rb"\x28\xb5\x2f\xfd", "a Zstandard archive", _UNPACK),
    (rb"7z\xbc\xaf", "a 7z archive", _UNPACK),
    (rb"(?s).{257}ustar(\x00|  \x00)", "a tar archive", _UNPACK),
    (rb"version https://git-lfs", "a Git LFS pointer", "fetch the file itself with `git lfs pull`"),
]
_TRAJECTORIES = {8: "TUM", 12: "KITTI"}  # By the numbers on a line.


def foreign_format(beginning: bytes) -> str | None:
    """Why a file that begins so is not read, if its format is known."""
    beginning = beginning[:4096].removeprefix(b"\xef\xbb\xbf").lstrip()
    for signature, name, remedy in _SIGNATURES:
        if re.match(signature, beginning):
            return f"this is {name}, which is not a format that is read here; {remedy}."
    return None


def foreign_table(columns: int) -> str | None:
    """The same, for a file whose first line has that many numbers."""
    name = _TRAJECTORIES.get(columns)
    return name and f"with {columns} numbers on a line this looks like a {name} trajectory; {_NO_MEASUREMENTS}."
