"""The projections of BAL's and COLMAP's cameras. `CameraReprojection` lists the formulas."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from solver.lie._series import near_zero, polynomial, stumpff

_ARCTANGENT = [(-1) ** k / (2 * k + 1) for k in range(8)]


def _plane(point: Tensor) -> Tensor:
    return point[..., :2] * torch.reciprocal(point[..., 2:])


def _square(p: Tensor) -> Tensor:
    return p.square().sum(-1, keepdim=True)


def _series(x: Tensor, coefficients: Tensor) -> Tensor:
    """1 + k₁x + k₂x² + ..."""
    total: Tensor | int = 0
    for k in reversed(coefficients.split(1, -1)):
        total = (total + k) * x
    return 1 + total  # type: ignore[return-value]


def _radial(p: Tensor, coefficients: Tensor) -> Tensor:
    return _series(_square(p), coefficients) * p if coefficients.shape[-1] else p


def _tangential(p: Tensor, t: Tensor) -> Tensor:
    return 2 * t * p[..., :1] * p[..., 1:] + t.flip(-1) * (_square(p) + 2 * p.square())


def _arctangent_ratio(square: Tensor) -> Tensor:
    """atan(r)/r from r², by its series near the optical axis, where the closed form has no derivative."""
    small = near_zero(square, single=0.1, double=0.005)
    r = torch.where(small, 1.0, square).sqrt()
    return torch.where(small, polynomial(torch.where(small, square, 0.0), _ARCTANGENT), r.atan() / r)


def _equidistant(point: Tensor) -> Tensor:
    p = _plane(point)
    return p * _arctangent_ratio(_square(p))


def _perspective(point: Tensor, k: Tensor) -> Tensor:
    return _radial(_plane(point), k)


def _fisheye(point: Tensor, k: Tensor) -> Tensor:
    return _radial(_equidistant(point), k)


def _opencv(point: Tensor, k: Tensor) -> Tensor:
    p = _plane(point)
    return _radial(p, k[..., :2]) + _tangential(p, k[..., 2:])


def _full_opencv(point: Tensor, k: Tensor) -> Tensor:
    p = _plane(point)
    return _radial(p, torch.cat([k[..., :2], k[..., 4:5]], -1)) / _series(_square(p), k[..., 5:]) + _tangential(
        p, k[..., 2:4]
    )


def _thin_prism(point: Tensor, k: Tensor) -> Tensor:
    q = _equidistant(point)
    return _radial(q, torch.cat([k[..., :2], k[..., 4:6]], -1)) + _tangential(q, k[..., 2:4]) + k[..., 6:] * _square(q)


def _radial_then_thin_prism(point: Tensor, k: Tensor) -> Tensor:
    u = _fisheye(point, k[..., :6])
    square = _square(u)
    return u + _tangential(u, k[..., 6:8].flip(-1)) + (k[..., 8::2] + k[..., 9::2] * square) * square


def _field_of_view(point: Tensor, omega: Tensor) -> Tensor:
    cos, sinc, _ = stumpff(omega.square() / 4, 2)
    p = _plane(point) * (sinc / cos)  # 2·tan(ω/2)/ω, which is 1 at ω = 0.
    return p * _arctangent_ratio(_square(p) * omega.square())


def _division(point: Tensor, k: Tensor) -> Tensor:
    across, depth = point[..., :2], point[..., 2:]
    return 2 * across / (depth + (depth.square() - 4 * k * _square(across)).sqrt())


def _unified(point: Tensor, k: Tensor) -> Tensor:
    across, depth, alpha, beta = point[..., :2], point[..., 2:], k[..., :1], k[..., 1:]
    return across / (alpha * (beta * _square(across) + depth.square()).sqrt() + (1 - alpha) * depth)


def _bal_error(point: Tensor, c: Tensor, pixel: Tensor) -> Tensor:
    return -c[..., :1] * _perspective(point, c[..., 1:]) - pixel


def _equirectangular_error(point: Tensor, size: Tensor, pixel: Tensor) -> Tensor:
    (x, y, z), (width, height), (u, v) = point.unbind(-1), size.unbind(-1), pixel.unbind(-1)
    measured = (u / width - 0.5) * math.tau
    cos, sin = measured.cos(), measured.sin()
    longitude, latitude = torch.atan2(cos * x - sin * z, cos * z + sin * x), torch.atan2(y, (x * x + z * z).sqrt())
    return torch.stack([longitude / math.tau * width, (latitude / math.pi + 0.5) * height - v], -1)


class CameraModel(NamedTuple):
    parameters: tuple[str, ...]
    error: Callable[
        [Tensor, Tensor, Tensor], Tensor
    ]  # From the point in the camera's frame, the parameters, the pixel.


def _lens(focal: str, distortion: str, distort: Callable[[Tensor, Tensor], Tensor]) -> CameraModel:
    """f·distort(point, coefficients) + c."""
    n = len(focal.split())

    def error(point: Tensor, c: Tensor, pixel: Tensor) -> Tensor:
        return c[..., :n] * distort(point, c[..., n + 2 :]) + c[..., n : n + 2] - pixel

    return CameraModel((*focal.split(), "cx", "cy", *distortion.split()), error)


# After BAL's, in the order of COLMAP's model numbers.
MODELS = {
    "BAL": CameraModel(("f", "k1", "k2"), _bal_error),
    "SIMPLE_PINHOLE": _lens("f", "", _perspective),
    "PINHOLE": _lens("fx fy", "", _perspective),
    "SIMPLE_RADIAL": _lens("f", "k", _perspective),
    "RADIAL": _lens("f", "k1 k2", _perspective),
    "OPENCV": _lens("fx fy", "k1 k2 p1 p2", _opencv),
    "OPENCV_FISHEYE": _lens("fx fy", "k1 k2 k3 k4", _fisheye),
    "FULL_OPENCV": _lens("fx fy", "k1 k2 p1 p2 k3 k4 k5 k6", _full_opencv),
    "FOV": _lens("fx fy", "omega", _field_of_view),
    "SIMPLE_RADIAL_FISHEYE": _lens("f", "k", _fisheye),
    "RADIAL_FISHEYE": _lens("f", "k1 k2", _fisheye),
    "THIN_PRISM_FISHEYE": _lens("fx fy", "k1 k2 p1 p2 k3 k4 sx1 sy1", _thin_prism),
    "RAD_TAN_THIN_PRISM_FISHEYE": _lens("fx fy", "k0 k1 k2 k3 k4 k5 p0 p1 s0 s1 s2 s3", _radial_then_thin_prism),
    "SIMPLE_DIVISION": _lens("f", "k", _division),
    "DIVISION": _lens("fx fy", "k", _division),
    "SIMPLE_FISHEYE": _lens("f", "", _fisheye),
    "FISHEYE": _lens("fx fy", "", _fisheye),
    "EUCM": _lens("fx fy", "alpha beta", _unified),
    "EQUIRECTANGULAR": CameraModel(("w", "h"), _equirectangular_error),
}
