"""The cost of a 3D g2o file by the Ceres driver's residual, which is not ours. It uses none of our own code.

For the error pose z⁻¹a⁻¹b, that residual is the translation and twice the quaternion's vector part, not the logarithm.
"""

from __future__ import annotations

from pathlib import Path

import numpy as np

from ..harness import Result


def _unit(q: np.ndarray) -> np.ndarray:
    return q / np.linalg.norm(q, axis=1, keepdims=True)


def _between(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """a⁻¹b, for rows of (x, y, z, qx, qy, qz, qw)."""
    (u, s), (v, w) = (np.split(_unit(pose[:, 3:]), [3], axis=1) for pose in (a, b))
    t = b[:, :3] - a[:, :3]
    t = t + 2 * np.cross(u, np.cross(u, t) - s * t)
    return np.hstack([t, s * v - w * u - np.cross(u, v), s * w + (u * v).sum(1, keepdims=True)])


def _cost(vertex_file: str, edge_file: str) -> float:
    def records(file: str, tag: str) -> np.ndarray:
        return np.array(
            [line.split()[1:] for line in Path(file).read_text().splitlines() if line.startswith(tag)], float
        )

    poses = {row[0]: row[1:] for row in records(vertex_file, "VERTEX_SE3:QUAT")}
    edges = records(edge_file, "EDGE_SE3:QUAT")
    a, b = (np.array([poses[i] for i in ends]) for ends in edges[:, :2].T)
    residuals = _between(edges[:, 2:9], _between(a, b))[:, :6] * [1, 1, 1, 2, 2, 2]
    rows, columns = np.triu_indices(6)
    return float((np.where(rows == columns, 0.5, 1) * edges[:, 9:] * residuals[:, rows] * residuals[:, columns]).sum())


def costs(initial: str, final: str) -> Result:
    """Of the poses of each file, both against the edges of the first."""
    return {"initial": _cost(initial, initial), "final": _cost(final, initial)}
