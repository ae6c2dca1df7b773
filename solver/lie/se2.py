"""Rigid motions of the plane. An element is (x, y, cos θ, sin θ); a tangent vector is (ux, uy, θ)."""

import torch
from torch import Tensor

from solver.lie import so2
from solver.lie._blocks import append_column, append_row, eye, matrix
from solver.lie._series import near_zero, polynomial, stumpff

SHAPE = (4,)
DOF = 3
DIM = 2

# (θ/2)·cot(θ/2) in powers of θ².
_HALF_COT = (1.0, -1 / 12, -1 / 720, -1 / 30240, -1 / 1209600, -1 / 47900160, -691 / 1307674368000)


def identity(*size: int, dtype: torch.dtype | None = None, device: torch.device | str | None = None) -> Tensor:
    """The identity, of shape (*size, 4)."""
    return torch.eye(4, dtype=dtype, device=device)[2].repeat(*size, 1)


def from_parts(rotation: Tensor, translation: Tensor) -> Tensor:
    """The pose with the given (..., 2) rotation and (..., 2) translation."""
    if rotation.shape != translation.shape:
        rotation, translation = torch.broadcast_tensors(rotation, translation)
    return torch.cat([translation, rotation], -1)


def exp(tangent: Tensor) -> Tensor:
    """Exp(u, θ): rotation by θ and translation V(θ)·u."""
    ux, uy, theta = tangent.unbind(-1)
    cos, a, b = stumpff(theta * theta, 2)
    b = b * theta
    return torch.stack([a * ux - b * uy, b * ux + a * uy, cos, a * theta], -1)


def log(x: Tensor) -> Tensor:
    """The inverse of `exp`, with θ in [−π, π]."""
    tx, ty, cos, sin = x.unbind(-1)
    theta = torch.atan2(sin, cos)
    half, theta2 = 0.5 * theta, theta * theta
    small, obtuse = near_zero(theta2), cos < 0
    # cot(θ/2) is both (1 + cos)/sin and sin/(1 − cos): take the one that does not cancel.
    cot = torch.where(obtuse, sin, 1 + cos) / torch.where(obtuse, 1 - cos, torch.where(small, 1.0, sin))
    f = torch.where(small, polynomial(theta2, _HALF_COT), half * cot)
    return torch.stack([f * tx + half * ty, f * ty - half * tx, theta], -1)


def compose(a: Tensor, b: Tensor) -> Tensor:
    """a·b."""
    (tx, ty, cos, sin), (x, y, c, s) = a.unbind(-1), b.unbind(-1)
    return torch.stack([cos * x - sin * y + tx, sin * x + cos * y + ty, cos * c - sin * s, sin * c + cos * s], -1)


def inverse(x: Tensor) -> Tensor:
    """x⁻¹."""
    return torch.cat([-so2.act_inverse(x[..., 2:], x[..., :2]), so2.inverse(x[..., 2:])], -1)


def between(a: Tensor, b: Tensor) -> Tensor:
    """a⁻¹·b."""
    return torch.cat([act_inverse(a, b[..., :2]), so2.between(a[..., 2:], b[..., 2:])], -1)


def act(x: Tensor, point: Tensor) -> Tensor:
    """R·p + t."""
    return so2.act(x[..., 2:], point) + x[..., :2]


def act_inverse(x: Tensor, point: Tensor) -> Tensor:
    """Rᵀ·(p − t)."""
    return so2.act_inverse(x[..., 2:], point - x[..., :2])


def point_jacobian(point: Tensor) -> Tensor:
    """∂(Exp(δ)·p)/∂δ at δ = 0, of shape (..., 2, 3)."""
    return append_column(eye(2, point), so2.point_jacobian(point)[..., 0])


def adjoint(x: Tensor) -> Tensor:
    """The (..., 3, 3) matrix with x·Exp(δ) = Exp(Ad(x)·δ)·x."""
    tx, ty, cos, sin = x.unbind(-1)
    return append_row(matrix([cos, -sin, ty], [sin, cos, -tx]), 1.0)


def right_jacobian(tangent: Tensor) -> Tensor:
    """The (..., 3, 3) matrix with Exp(v + δ) ≈ Exp(v)·Exp(Jr·δ)."""
    ux, uy, theta = tangent.unbind(-1)
    _, a, b, c = stumpff(theta * theta, 3)
    skew, c = b * theta, c * theta
    return append_row(matrix([a, skew, c * ux - b * uy], [-skew, a, b * ux + c * uy]), 1.0)


def right_jacobian_inverse(tangent: Tensor) -> Tensor:
    """The inverse of `right_jacobian`, for |θ| < 2π."""
    ux, uy, theta = tangent.unbind(-1)
    _, a, b, c, d = stumpff(theta * theta, 4)
    f, g, half = a / (2 * b), theta * (c - 2 * d) / (2 * b), 0.5 * theta
    return append_row(matrix([f, -half, g * ux + 0.5 * uy], [half, f, g * uy - 0.5 * ux]), 1.0)


def project(x: Tensor, gradient: Tensor) -> Tensor:
    """A derivative with respect to the stored entries, as one with respect to the right tangent."""
    rotation = x[..., 2:]
    return torch.cat([so2.act_inverse(rotation, gradient[..., :2]), so2.project(rotation, gradient[..., 2:])], -1)


def hat(tangent: Tensor) -> Tensor:
    """The (..., 3, 3) matrix whose exponential is `to_matrix(exp(tangent))`."""
    return append_row(append_column(so2.hat(tangent[..., 2:]), tangent[..., :2]), 0.0)


def vee(algebra: Tensor) -> Tensor:
    """The inverse of `hat`."""
    return torch.cat([algebra[..., :2, 2], so2.vee(algebra[..., :2, :2])], -1)


def to_matrix(x: Tensor) -> Tensor:
    """The (..., 3, 3) homogeneous matrix."""
    return append_row(append_column(so2.to_matrix(x[..., 2:]), x[..., :2]), 1.0)


def normalize(x: Tensor) -> Tensor:
    """`x` with (cos θ, sin θ) scaled to unit length."""
    return torch.cat([x[..., :2], so2.normalize(x[..., 2:])], -1)
