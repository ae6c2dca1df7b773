"""Rigid motions of space. An element is the 3×4 matrix [R | t]; a tangent vector is (u, ω), translation first."""

import torch
from torch import Tensor

from solver.lie import _quaternion, so3
from solver.lie._blocks import append_column, append_row, block, cross, dot, eye, matmul, outer
from solver.lie._series import stumpff, stumpff_slope

SHAPE = (3, 4)
DOF = 6
DIM = 3


def identity(*size: int, dtype: torch.dtype | None = None, device: torch.device | str | None = None) -> Tensor:
    """The identity, of shape (*size, 3, 4)."""
    return torch.eye(3, 4, dtype=dtype, device=device).repeat(*size, 1, 1)


def from_parts(rotation: Tensor, translation: Tensor) -> Tensor:
    """The pose with the given (..., 3, 3) rotation and (..., 3) translation."""
    return append_column(rotation, translation)


def exp(tangent: Tensor) -> Tensor:
    """Exp(u, ω) = [Exp(ω) | V(ω)·u]."""
    u, omega = tangent[..., :3], tangent[..., 3:]
    cos, a, b, c = stumpff(dot(omega, omega), 3)
    translation = a * u + b * cross(omega, u) + (c * dot(omega, u)) * omega
    return from_parts(so3._combine(omega, cos, a, b), translation)


def log(x: Tensor) -> Tensor:
    """The inverse of `exp`, with ‖ω‖ ≤ π."""
    v, k, f, g = _quaternion.log_terms(x[..., :3])
    t, half = x[..., 3], k * v
    return torch.cat([f * t + cross(t, half) + (g * dot(v, t)) * v, 2 * half], -1)


def compose(a: Tensor, b: Tensor) -> Tensor:
    """a·b."""
    product = matmul(a[..., :3], b)
    return torch.cat([product[..., :3], product[..., 3:] + a[..., 3:]], -1)


def inverse(x: Tensor) -> Tensor:
    """x⁻¹ = [Rᵀ | −Rᵀ·t]."""
    transposed = x[..., :3].transpose(-1, -2)
    return torch.cat([transposed, -matmul(transposed, x[..., 3:])], -1)


def between(a: Tensor, b: Tensor) -> Tensor:
    """a⁻¹·b. The translations are subtracted first, so that poses far from the origin lose no digits."""
    return matmul(a[..., :3].transpose(-1, -2), append_column(b[..., :3], b[..., 3] - a[..., 3]))


def act(x: Tensor, point: Tensor) -> Tensor:
    """R·p + t."""
    return so3.act(x[..., :3], point) + x[..., 3]


def act_inverse(x: Tensor, point: Tensor) -> Tensor:
    """Rᵀ·(p − t)."""
    return so3.act_inverse(x[..., :3], point - x[..., 3])


def point_jacobian(point: Tensor) -> Tensor:
    """∂(Exp(δ)·p)/∂δ at δ = 0, of shape (..., 3, 6)."""
    rotational = so3.point_jacobian(point)
    return torch.cat([eye(3, point).expand(rotational.shape), rotational], -1)


def _triangular(diagonal: Tensor, corner: Tensor) -> Tensor:
    return block([diagonal, corner], [torch.zeros_like(corner), diagonal])


def adjoint(x: Tensor) -> Tensor:
    """Ad(x) = [[R, [t]×·R], [0, R]], of shape (..., 6, 6)."""
    return _triangular(x[..., :3], matmul(so3.hat(x[..., 3]), x[..., :3]))


def _coupling(tangent: Tensor) -> Tensor:
    """The upper right block of Jr(u, ω): the derivative of SO(3)'s Jr at ω in the direction u."""
    u, omega = tangent[..., :3], tangent[..., 3:]
    c, along = stumpff(dot(omega, omega), 5), dot(omega, u)
    diagonal, skew, axial = (along * stumpff_slope(c, k) for k in (1, 2, 3))
    mixed = outer(c[3] * u, omega)
    return so3._combine(omega, diagonal, -skew, axial) - so3.hat(c[2] * u) + mixed + mixed.transpose(-1, -2)


def right_jacobian(tangent: Tensor) -> Tensor:
    """The (..., 6, 6) matrix with Exp(v + δ) ≈ Exp(v)·Exp(Jr·δ)."""
    return _triangular(so3.right_jacobian(tangent[..., 3:]), _coupling(tangent))


def right_jacobian_inverse(tangent: Tensor) -> Tensor:
    """The inverse of `right_jacobian`, for ‖ω‖ < 2π."""
    diagonal = so3.right_jacobian_inverse(tangent[..., 3:])
    return _triangular(diagonal, -matmul(matmul(diagonal, _coupling(tangent)), diagonal))


def project(x: Tensor, gradient: Tensor) -> Tensor:
    """A derivative with respect to the stored entries, as one with respect to the right tangent."""
    local = matmul(x[..., :3].transpose(-1, -2), gradient)
    return torch.cat([local[..., 3], 2 * so3.vee(local[..., :3])], -1)


def hat(tangent: Tensor) -> Tensor:
    """The (..., 4, 4) matrix whose exponential is `to_matrix(exp(tangent))`."""
    return append_row(append_column(so3.hat(tangent[..., 3:]), tangent[..., :3]), 0.0)


def vee(algebra: Tensor) -> Tensor:
    """The inverse of `hat`."""
    return torch.cat([algebra[..., :3, 3], so3.vee(algebra[..., :3, :3])], -1)


def to_matrix(x: Tensor) -> Tensor:
    """The (..., 4, 4) homogeneous matrix."""
    return append_row(x, 1.0)


def from_position_quaternion(pose: Tensor) -> Tensor:
    """The pose of a (..., 7) tensor (x, y, z, qw, qx, qy, qz), whose quaternion has any non-zero length."""
    return from_parts(so3.from_quaternion(pose[..., 3:]), pose[..., :3])


def to_position_quaternion(x: Tensor) -> Tensor:
    """The (..., 7) tensor (x, y, z, qw, qx, qy, qz), with qw ≥ 0."""
    return torch.cat([x[..., 3], so3.to_quaternion(x[..., :3])], -1)


def normalize(x: Tensor) -> Tensor:
    """`x` with its left 3×3 block replaced by the nearest rotation."""
    return from_parts(so3.normalize(x[..., :3]), x[..., 3])
