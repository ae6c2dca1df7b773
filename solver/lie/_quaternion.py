"""Between rotation matrices, quaternions (w, x, y, z) of any length, and angles."""

import math
from typing import Any

import torch
from torch import Tensor

from solver.lie._blocks import dot
from solver.lie._series import near_zero, polynomial

# (1 − atan(t)/t)/t² in powers of t².
_ATAN_REMAINDER = (1 / 3, -1 / 5, 1 / 7, -1 / 9, 1 / 11)


def rotation_rows(w: Any, x: Any, y: Any, z: Any) -> list[list[Any]]:
    """The entries of the rotation matrix of a non-zero quaternion, for tensors and Python floats alike."""
    scale = 2 / (w * w + x * x + y * y + z * z)
    sx, sy, sz = scale * x, scale * y, scale * z
    wx, wy, wz, xx, xy, xz, yy, yz, zz = w * sx, w * sy, w * sz, x * sx, x * sy, x * sz, y * sy, y * sz, z * sz
    return [[1 - (yy + zz), xy - wz, xz + wy], [xy + wz, 1 - (xx + zz), yz - wx], [xz - wy, yz + wx, 1 - (xx + yy)]]


def outer_rows(rotation: Tensor, shift: Tensor | float = 1.0) -> list[Tensor]:
    """The rows of Davenport's symmetric 4×4 matrix plus `shift`·I: for a rotation and shift 1, that is 4·q·qᵀ."""
    r00, r01, r02, r10, r11, r12, r20, r21, r22 = rotation.reshape(*rotation.shape[:-2], 9).unbind(-1)
    plus, minus, total, difference = shift + r22, shift - r22, r00 + r11, r00 - r11
    wx, wy, wz, xy, xz, yz = r21 - r12, r02 - r20, r10 - r01, r01 + r10, r02 + r20, r12 + r21
    return [
        torch.stack([plus + total, wx, wy, wz], -1),
        torch.stack([wx, minus + difference, xy, xz], -1),
        torch.stack([wy, xy, minus - difference, yz], -1),
        torch.stack([wz, xz, yz, plus - total], -1),
    ]


def dominant_row(rows: list[Tensor]) -> Tensor:
    """Of the rows of a multiple of q·qᵀ, one whose diagonal entry is at least a quarter of the trace."""
    w, x, y, z = rows
    ww, xx, yy, zz = w[..., :1], x[..., 1:2], y[..., 2:3], z[..., 3:]
    return torch.where(xx + yy > ww + zz, torch.where(yy > xx, y, x), torch.where(zz > ww, z, w))


def log_terms(rotation: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """(v, k, f, g) with Log(R) = 2k·v and V⁻¹ = f·I − k·[v]× + g·v·vᵀ; k, f and g have shape (..., 1).

    All are ratios in the quaternion (w, v), so it is never normalised, and f = (θ/2)·cot(θ/2) needs no trigonometry.
    """
    quaternion = dominant_row(outer_rows(rotation))
    w, v = quaternion[..., :1], quaternion[..., 1:]
    norm2 = dot(v, v)
    # This is 4·sin²θ when the first row was chosen, in which case w ≥ 1, and at least 1 otherwise.
    small = near_zero(norm2, 0.5, 0.016)

    reciprocal = torch.where(small, w, 1.0).reciprocal()
    reciprocal2 = reciprocal * reciprocal
    g_near = polynomial(norm2 * reciprocal2, _ATAN_REMAINDER) * reciprocal2
    k_near = (1 - g_near * norm2) * reciprocal

    norm2 = torch.where(small, 1.0, norm2)
    norm = norm2.sqrt()
    half = torch.atan2(norm, w)
    k = torch.where(small, k_near, torch.where(w < 0, half - math.pi, half) / norm)
    f = k * w
    return v, k, f, torch.where(small, g_near, (1 - f) / norm2)
