"""Similarities of space, p ↦ s·R·p + t. An element is [s·R | t]; a tangent vector is (u, ω, σ), with s = exp σ."""

from math import factorial

import torch
from torch import Tensor

from solver.lie import se3, so3
from solver.lie._blocks import append_column, append_row, block, cross, dot, eye, matmul, outer
from solver.lie._series import near_zero, polynomial, stumpff, stumpff_slope

SHAPE = (3, 4)
DOF = 7
DIM = 3

# φ(z) = (exp z − 1)/z in powers of z. The translation of Exp is W·u with W = φ(σ·I + [ω]×), and Jr = φ(−ad).
_PHI = tuple(1 / factorial(k + 1) for k in range(14))


def identity(*size: int, dtype: torch.dtype | None = None, device: torch.device | str | None = None) -> Tensor:
    """The identity, of shape (*size, 3, 4)."""
    return se3.identity(*size, dtype=dtype, device=device)


def from_parts(rotation: Tensor, translation: Tensor, scale: Tensor) -> Tensor:
    """The similarity with the given (..., 3, 3) rotation, (..., 3) translation and positive (..., 1) scale."""
    return append_column(scale.unsqueeze(-1) * rotation, translation)


def _scale2(x: Tensor) -> Tensor:
    """s², of shape (..., 1, 1)."""
    return (x[..., :3] * x[..., :3]).sum((-2, -1), keepdim=True) / 3


def scale(x: Tensor) -> Tensor:
    """s, of shape (..., 1)."""
    return _scale2(x).sqrt()[..., 0]


def rotation(x: Tensor) -> Tensor:
    """R, of shape (..., 3, 3)."""
    return x[..., :3] / _scale2(x).sqrt()


def _phi(sigma: Tensor) -> tuple[Tensor, Tensor]:
    """φ(σ) and φ′(σ)."""
    small = near_zero(sigma * sigma)
    near, far = torch.where(small, sigma, 0.0), torch.where(small, 1.0, sigma)
    growth = far.exp()
    value = torch.where(small, polynomial(near, _PHI), (growth - 1) / far)
    slope = polynomial(near, [k * coefficient for k, coefficient in enumerate(_PHI)][1:])
    return value, torch.where(small, slope, (growth - value) / far)


def _coefficients(theta2: Tensor, sigma: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """(p, q, r) with W = p·I + q·[ω]× + r·[ω]×². In this form q and r are singular only where σ and θ both vanish."""
    radius2 = sigma * sigma + theta2
    small = near_zero(radius2)

    # Horner's rule on the three coefficients, using [ω]×³ = −θ²·[ω]×.
    s, t = torch.where(small, sigma, 0.0), torch.where(small, theta2, 0.0)
    p = q = r = torch.zeros_like(s)
    for coefficient in reversed(_PHI):
        p, q, r = s * p + coefficient, s * q + p - t * r, s * r + q

    cos, a, b = stumpff(theta2, 2)
    p, growth, radius2 = _phi(sigma)[0], sigma.exp(), torch.where(small, 1.0, radius2)
    q = torch.where(small, q, (1 + growth * (sigma * a - cos)) / radius2)
    r = torch.where(small, r, (p + growth * (sigma * b - a)) / radius2)
    return p, q, r


def _inverse_coefficients(theta2: Tensor, sigma: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """As `_coefficients`, for W⁻¹."""
    p, q, r = _coefficients(theta2, sigma)
    real = p - theta2 * r
    modulus2 = real * real + theta2 * q * q
    return 1 / p, -q / modulus2, (q * q - real * r) / (p * modulus2)


def _apply(omega: Tensor, u: Tensor, p: Tensor | float, q: Tensor, r: Tensor) -> Tensor:
    """(p·I + q·[ω]× + r·[ω]×²)·u."""
    turned = cross(omega, u)
    return p * u + q * turned + r * cross(omega, turned)


def _matrix(omega: Tensor, p: Tensor, q: Tensor, r: Tensor) -> Tensor:
    """p·I + q·[ω]× + r·[ω]×²."""
    return so3._combine(omega, p - r * dot(omega, omega), q, r)


def _split(tangent: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return tangent[..., :3], tangent[..., 3:6], tangent[..., 6:]


def exp(tangent: Tensor) -> Tensor:
    """Exp(u, ω, σ) = [exp(σ)·Exp(ω) | W(ω, σ)·u]."""
    u, omega, sigma = _split(tangent)
    return from_parts(so3.exp(omega), _apply(omega, u, *_coefficients(dot(omega, omega), sigma)), sigma.exp())


def log(x: Tensor) -> Tensor:
    """The inverse of `exp`, with ‖ω‖ ≤ π."""
    omega, sigma = so3.log(rotation(x)), scale(x).log()
    return torch.cat([_apply(omega, x[..., 3], *_inverse_coefficients(dot(omega, omega), sigma)), omega, sigma], -1)


def compose(a: Tensor, b: Tensor) -> Tensor:
    """a·b."""
    return se3.compose(a, b)


def inverse(x: Tensor) -> Tensor:
    """x⁻¹."""
    return se3.inverse(x) / _scale2(x)


def between(a: Tensor, b: Tensor) -> Tensor:
    """a⁻¹·b."""
    return se3.between(a, b) / _scale2(a)


def act(x: Tensor, point: Tensor) -> Tensor:
    """s·R·p + t."""
    return se3.act(x, point)


def act_inverse(x: Tensor, point: Tensor) -> Tensor:
    """Rᵀ·(p − t)/s."""
    return se3.act_inverse(x, point) / _scale2(x)[..., 0]


def point_jacobian(point: Tensor) -> Tensor:
    """∂(Exp(δ)·p)/∂δ at δ = 0, of shape (..., 3, 7)."""
    return append_column(se3.point_jacobian(point), point)


def _triangular(top: list[Tensor], middle: Tensor, corner: float) -> Tensor:
    """[[*top], [0, middle, 0], [0, 0, corner]], of shape (..., 7, 7)."""
    zeros = torch.zeros_like(middle)
    return append_row(block(top, [zeros, middle, zeros[..., :1]]), corner)


def adjoint(x: Tensor) -> Tensor:
    """Ad(x) = [[s·R, [t]×·R, −t], [0, R, 0], [0, 0, 1]], of shape (..., 7, 7)."""
    turn = rotation(x)
    return _triangular([x[..., :3], matmul(so3.hat(x[..., 3]), turn), -x[..., 3:]], turn, 1.0)


def _coupling_series(tangent: Tensor) -> Tensor:
    """`_coupling` from the series of φ(−ad)."""
    u, omega, sigma = _split(tangent)
    turn = so3.hat(omega)
    ad = _triangular([turn + sigma.unsqueeze(-1) * eye(3, u), so3.hat(u), -u.unsqueeze(-1)], turn, 0.0)
    rows = eye(7, u)[:3]
    total = _PHI[-1] * rows
    for coefficient in _PHI[-2::-1]:
        total = coefficient * rows - matmul(total, ad)
    return total[..., 3:]


def _coupling(tangent: Tensor) -> Tensor:
    """The upper right 3×4 block of Jr: (s·R)⁻¹·∂(W·u)/∂(ω, σ)."""
    u, omega, sigma = _split(tangent)
    theta2 = dot(omega, omega)
    radius2 = sigma * sigma + theta2
    small = near_zero(radius2)
    radius2, growth = torch.where(small, 1.0, radius2), sigma.exp()
    c = stumpff(theta2, 4)
    cos, a, b = c[:3]
    _, q, r = _coefficients(theta2, sigma)

    p_sigma = _phi(sigma)[1]
    q_sigma = (growth * (sigma * a - cos + a) - 2 * sigma * q) / radius2
    r_sigma = (p_sigma + growth * (sigma * b - a + b) - 2 * sigma * r) / radius2
    # Twice the derivatives with respect to θ².
    q_theta = (growth * (sigma * stumpff_slope(c, 1) + a) - 2 * q) / radius2
    r_theta = (growth * (sigma * stumpff_slope(c, 2) - stumpff_slope(c, 1)) - 2 * r) / radius2

    by_omega = outer(_apply(omega, u, 0.0, q_theta, r_theta), omega)
    by_omega = by_omega - so3.hat(q * u + r * cross(omega, u)) - matmul(so3.hat(r * omega), so3.hat(u))
    derivative = append_column(by_omega, _apply(omega, u, p_sigma, q_sigma, r_sigma))
    closed = so3.between(so3.exp(omega), derivative) / growth.unsqueeze(-1)
    return torch.where(small.unsqueeze(-1), _coupling_series(torch.where(small, tangent, 0.0)), closed)


def right_jacobian(tangent: Tensor) -> Tensor:
    """The (..., 7, 7) matrix with Exp(v + δ) ≈ Exp(v)·Exp(Jr·δ)."""
    _, omega, sigma = _split(tangent)
    first = _matrix(-omega, *_coefficients(dot(omega, omega), -sigma))
    return _triangular([first, _coupling(tangent)], so3.right_jacobian(omega), 1.0)


def right_jacobian_inverse(tangent: Tensor) -> Tensor:
    """The inverse of `right_jacobian`, for ‖ω‖ < 2π."""
    _, omega, sigma = _split(tangent)
    first = _matrix(-omega, *_inverse_coefficients(dot(omega, omega), -sigma))
    middle, coupling = so3.right_jacobian_inverse(omega), -matmul(first, _coupling(tangent))
    return _triangular([first, matmul(coupling[..., :3], middle), coupling[..., 3:]], middle, 1.0)


def project(x: Tensor, gradient: Tensor) -> Tensor:
    """A derivative with respect to the stored entries, as one with respect to the right tangent."""
    radial = (x[..., :3] * gradient[..., :3]).sum((-2, -1))
    return torch.cat([se3.project(x, gradient), radial.unsqueeze(-1)], -1)


def hat(tangent: Tensor) -> Tensor:
    """The (..., 4, 4) matrix whose exponential is `to_matrix(exp(tangent))`."""
    u, omega, sigma = _split(tangent)
    return append_row(append_column(so3.hat(omega) + sigma.unsqueeze(-1) * eye(3, u), u), 0.0)


def vee(algebra: Tensor) -> Tensor:
    """The inverse of `hat`."""
    trace = algebra[..., 0, :1] + algebra[..., 1, 1:2] + algebra[..., 2, 2:3]
    return torch.cat([se3.vee(algebra), trace / 3], -1)


def to_matrix(x: Tensor) -> Tensor:
    """The (..., 4, 4) homogeneous matrix."""
    return se3.to_matrix(x)


def normalize(x: Tensor) -> Tensor:
    """`x` with its left 3×3 block replaced by the nearest scaled rotation; by the identity where it is zero."""
    turn = so3.normalize(x[..., :3])
    size = (turn * x[..., :3]).sum((-2, -1)).unsqueeze(-1) / 3
    return from_parts(turn, x[..., 3], torch.where(size == 0, 1.0, size))
