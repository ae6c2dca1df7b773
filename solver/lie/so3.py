"""Rotations of space. An element is a 3×3 matrix R; a tangent vector is a rotation vector ω, of length θ."""

import torch
from torch import Tensor

from solver.lie import _quaternion
from solver.lie._blocks import dot, eye, matmul, matrix, matvec, outer
from solver.lie._series import stumpff

SHAPE = (3, 3)
DOF = 3
DIM = 3

# Enough to separate eigenvalues that differ by 1e-8 relative; closer than that, either answer is as near.
_SQUARINGS = 32


def identity(*size: int, dtype: torch.dtype | None = None, device: torch.device | str | None = None) -> Tensor:
    """The identity, of shape (*size, 3, 3)."""
    return torch.eye(3, dtype=dtype, device=device).repeat(*size, 1, 1)


def _combine(omega: Tensor, diagonal: Tensor, skew: Tensor | float, axial: Tensor) -> Tensor:
    """diagonal·I + skew·[ω]× + axial·ω·ωᵀ, the form of every function of [ω]×. Coefficients are (..., 1)."""
    return diagonal.unsqueeze(-1) * eye(3, omega) + hat(skew * omega) + outer(axial * omega, omega)


def exp(tangent: Tensor) -> Tensor:
    """Exp(ω), by Rodrigues' formula."""
    return _combine(tangent, *stumpff(dot(tangent, tangent), 2))


def log(x: Tensor) -> Tensor:
    """The rotation vector of length at most π."""
    v, k, _, _ = _quaternion.log_terms(x)
    return (2 * k) * v


def compose(a: Tensor, b: Tensor) -> Tensor:
    """a·b."""
    return matmul(a, b)


def inverse(x: Tensor) -> Tensor:
    """x⁻¹, in storage of its own."""
    return x.transpose(-1, -2).clone(memory_format=torch.contiguous_format)


def between(a: Tensor, b: Tensor) -> Tensor:
    """a⁻¹·b."""
    return matmul(a.transpose(-1, -2), b)


def act(x: Tensor, point: Tensor) -> Tensor:
    """R·p."""
    return matvec(x, point)


def act_inverse(x: Tensor, point: Tensor) -> Tensor:
    """Rᵀ·p."""
    return matvec(x.transpose(-1, -2), point)


def point_jacobian(point: Tensor) -> Tensor:
    """∂(Exp(δ)·p)/∂δ at δ = 0, of shape (..., 3, 3)."""
    return hat(-point)


def adjoint(x: Tensor) -> Tensor:
    """Ad(R) = R."""
    return x.clone()


def right_jacobian(tangent: Tensor) -> Tensor:
    """The (..., 3, 3) matrix with Exp(ω + δ) ≈ Exp(ω)·Exp(Jr·δ)."""
    _, a, b, c = stumpff(dot(tangent, tangent), 3)
    return _combine(tangent, a, -b, c)


def right_jacobian_inverse(tangent: Tensor) -> Tensor:
    """The inverse of `right_jacobian`, for θ < 2π."""
    _, a, b, c, d = stumpff(dot(tangent, tangent), 4)
    return _combine(tangent, a / (2 * b), 0.5, (c - 2 * d) / (2 * b))


def project(x: Tensor, gradient: Tensor) -> Tensor:
    """A derivative with respect to the stored entries, as one with respect to the right tangent."""
    return 2 * vee(between(x, gradient))


def hat(tangent: Tensor) -> Tensor:
    """[ω]×, the matrix with [ω]×·p = ω × p."""
    (x, y, z), (minus_x, minus_y, minus_z) = tangent.unbind(-1), (-tangent).unbind(-1)
    zero = torch.zeros_like(x)
    return matrix([zero, minus_z, y], [z, zero, minus_x], [minus_y, x, zero])


def vee(algebra: Tensor) -> Tensor:
    """The inverse of `hat`, applied to the antisymmetric part."""
    skew = algebra - algebra.transpose(-1, -2)
    return 0.5 * torch.stack([skew[..., 2, 1], skew[..., 0, 2], skew[..., 1, 0]], -1)


def to_matrix(x: Tensor) -> Tensor:
    """The (..., 3, 3) rotation matrix, in storage of its own."""
    return x.clone()


def from_quaternion(quaternion: Tensor) -> Tensor:
    """The rotation of a (..., 4) quaternion (w, x, y, z) of any non-zero length."""
    return matrix(*_quaternion.rotation_rows(*quaternion.unbind(-1)))


def to_quaternion(x: Tensor) -> Tensor:
    """The (..., 4) unit quaternion (w, x, y, z) with w ≥ 0."""
    quaternion = _quaternion.dominant_row(_quaternion.outer_rows(x))
    norm = dot(quaternion, quaternion).sqrt()
    return quaternion / torch.where(quaternion[..., :1] < 0, -norm, norm)


def normalize(x: Tensor) -> Tensor:
    """The rotation nearest to a 3×3 matrix in the Frobenius norm; the identity where the matrix is zero.

    Its quaternion is the dominant eigenvector of Davenport's matrix, found here by repeated squaring. An SVD would
    have no derivative at repeated singular values, which is to say at every rotation.
    """
    norm2 = (x * x).sum((-2, -1))
    power = torch.stack(_quaternion.outer_rows(x, torch.where(norm2 == 0, 1.0, norm2).sqrt()), -2)
    for _ in range(_SQUARINGS):
        power = matmul(power, power) / (power * power).sum((-2, -1), keepdim=True)
    return from_quaternion(_quaternion.dominant_row(list(power.unbind(-2))))
