"""Poses as files hold them: (x, y, θ), (x, y, z, roll, pitch, yaw) or (x, y, z, qx, qy, qz, qw), told by width."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from solver.lie import se3


def to_group(values: np.ndarray) -> Tensor:
    """The storage of SE2, (N, 4), or of SE3, (N, 3, 4), in float64."""
    values = values.astype(float)
    if values.shape[1] == 3:
        return torch.from_numpy(np.column_stack([values[:, :2], np.cos(values[:, 2]), np.sin(values[:, 2])]))
    return se3.from_position_quaternion(torch.from_numpy(widened(values, 7)[:, [0, 1, 2, 6, 3, 4, 5]]))


def from_group(poses: Tensor, width: int) -> np.ndarray:
    if width == 3:
        x, y, cos, sin = poses.numpy().T
        return np.column_stack([x, y, np.arctan2(sin, cos)])
    if width == 7:
        return se3.to_position_quaternion(poses).numpy()[:, [0, 1, 2, 4, 5, 6, 3]]
    R = poses.numpy()
    yaw = np.arctan2(R[:, 1, 0], R[:, 0, 0])
    cos, sin = np.cos(yaw), np.sin(yaw)
    # Reading roll from Rz(yaw)ᵀR keeps the rotation right at a pitch of ±90°, where yaw is arbitrary.
    roll = np.arctan2(sin * R[:, 0, 2] - cos * R[:, 1, 2], cos * R[:, 1, 1] - sin * R[:, 0, 1])
    pitch = np.arctan2(-R[:, 2, 0], np.hypot(R[:, 0, 0], R[:, 1, 0]))
    return np.column_stack([R[:, :, 3], roll, pitch, yaw])


def widened(values: np.ndarray, width: int) -> np.ndarray:
    """The same poses in the form of that width; untouched if they are in it already."""
    if values.shape[1] == width:
        return values
    if width == 6:
        return from_group(to_group(values), 6)
    (cr, cp, cy), (sr, sp, sy) = np.cos(values[:, 3:] / 2).T, np.sin(values[:, 3:] / 2).T
    x, y = sr * cp * cy - cr * sp * sy, cr * sp * cy + sr * cp * sy
    z, w = cr * cp * sy - sr * sp * cy, cr * cp * cy + sr * sp * sy
    return np.column_stack([values[:, :3], x, y, z, w])
