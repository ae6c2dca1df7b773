"""Rotations of the plane. An element is (cos θ, sin θ); a tangent vector is (θ,)."""

import torch
from torch import Tensor

from solver.lie._blocks import dot, matrix

SHAPE = (2,)
DOF = 1
DIM = 2


def identity(*size: int, dtype: torch.dtype | None = None, device: torch.device | str | None = None) -> Tensor:
    """The identity, of shape (*size, 2)."""
    return torch.eye(2, dtype=dtype, device=device)[0].repeat(*size, 1)


def exp(tangent: Tensor) -> Tensor:
    """Exp(θ) = (cos θ, sin θ)."""
    return torch.cat([tangent.cos(), tangent.sin()], -1)


def log(x: Tensor) -> Tensor:
    """The angle in [−π, π], of shape (..., 1)."""
    return torch.atan2(x[..., 1:], x[..., :1])


def compose(a: Tensor, b: Tensor) -> Tensor:
    """a·b."""
    (cos, sin), (x, y) = a.unbind(-1), b.unbind(-1)
    return torch.stack([cos * x - sin * y, sin * x + cos * y], -1)


def inverse(x: Tensor) -> Tensor:
    """x⁻¹."""
    return torch.cat([x[..., :1], -x[..., 1:]], -1)


def between(a: Tensor, b: Tensor) -> Tensor:
    """a⁻¹·b."""
    (cos, sin), (x, y) = a.unbind(-1), b.unbind(-1)
    return torch.stack([cos * x + sin * y, cos * y - sin * x], -1)


def act(x: Tensor, point: Tensor) -> Tensor:
    """R·p."""
    return compose(x, point)


def act_inverse(x: Tensor, point: Tensor) -> Tensor:
    """Rᵀ·p."""
    return between(x, point)


def point_jacobian(point: Tensor) -> Tensor:
    """∂(Exp(δ)·p)/∂δ at δ = 0, of shape (..., 2, 1)."""
    x, y = point.unbind(-1)
    return matrix([-y], [x])


def adjoint(x: Tensor) -> Tensor:
    """Ad(x) = 1, of shape (..., 1, 1)."""
    return torch.ones_like(x[..., :1, None])


def right_jacobian(tangent: Tensor) -> Tensor:
    """Jr = 1, of shape (..., 1, 1)."""
    return torch.ones_like(tangent[..., None])


def right_jacobian_inverse(tangent: Tensor) -> Tensor:
    """Jr⁻¹ = 1, of shape (..., 1, 1)."""
    return right_jacobian(tangent)


def project(x: Tensor, gradient: Tensor) -> Tensor:
    """A derivative with respect to the stored entries, as one with respect to the right tangent."""
    return between(x, gradient)[..., 1:]


def hat(tangent: Tensor) -> Tensor:
    """[[0, −θ], [θ, 0]]."""
    theta = tangent[..., 0]
    zero = torch.zeros_like(theta)
    return matrix([zero, -theta], [theta, zero])


def vee(algebra: Tensor) -> Tensor:
    """The inverse of `hat`, applied to the antisymmetric part."""
    return 0.5 * (algebra[..., 1, :1] - algebra[..., 0, 1:])


def to_matrix(x: Tensor) -> Tensor:
    """The (..., 2, 2) rotation matrix."""
    cos, sin = x.unbind(-1)
    return matrix([cos, -sin], [sin, cos])


def normalize(x: Tensor) -> Tensor:
    """`x` scaled to unit length; the identity where it is zero."""
    x = torch.where(dot(x, x) == 0, identity(dtype=x.dtype, device=x.device), x)
    return x / dot(x, x).sqrt()
