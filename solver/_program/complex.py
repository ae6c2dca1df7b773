"""Complex aten operations, in terms of the real and imaginary parts. The conventions are those of `elementwise`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from solver._program import linalg, reductions
from solver._program.elementwise import exp, log, maximum, sqrt, tanh
from solver._program.scalars import ZERO, Scalars

_HALF = 32  # Bits. One integer holds the nodes of both parts, so that operations which move data need not know.
_MAX_POWER = 16  # Larger integer powers go by the logarithm.


@dataclass(frozen=True, eq=False)
class Complex:
    """An array of complex numbers, as the nodes of its two parts."""

    re: Scalars
    im: Scalars

    @staticmethod
    def unpacked(both: Scalars) -> Complex:
        return Complex(both.moved(np.bitwise_and, (1 << _HALF) - 1), both.moved(np.right_shift, _HALF))

    @property
    def nodes(self) -> np.ndarray:
        """Both parts, packed. A real number's node is also that of the complex number."""
        return np.asarray(self.re.nodes | self.im.nodes << _HALF)

    def lift(self, value: Any) -> Complex:
        if isinstance(value, Scalars):
            return Complex(value, value * 0)
        return value if isinstance(value, Complex) else Complex(self.re.lift(value.real), self.re.lift(value.imag))

    def each(self, function: Callable[[Scalars], Scalars]) -> Complex:
        return Complex(function(self.re), function(self.im))

    def stop(self) -> Complex:
        return self.each(Scalars.stop)

    def with_gradient_of(self, other: Complex) -> Complex:
        return Complex(self.re.with_gradient_of(other.re), self.im.with_gradient_of(other.im))

    def conj(self) -> Complex:
        return Complex(self.re, -self.im)

    def __neg__(self) -> Complex:
        return Complex(-self.re, -self.im)

    def __abs__(self) -> Scalars:
        return self.re.apply("Hypot", self.im)

    def __add__(self, other: Any) -> Complex:
        other = self.lift(other)
        return Complex(self.re + other.re, self.im + other.im)

    def __sub__(self, other: Any) -> Complex:
        return self + -self.lift(other)

    def __mul__(self, other: Any) -> Complex:
        return _bilinear(Scalars.__mul__)(self, self.lift(other))

    def __truediv__(self, other: Any) -> Complex:
        other = self.lift(other)
        if (other.im.nodes == ZERO).all():
            return self.each(lambda part: part / other.re)
        # Any common factor gives the same quotient. This one keeps the squares from overflowing.
        scale = 1 / maximum(abs(other.re), abs(other.im)).stop()
        unit = other.each(lambda part: part * scale)
        inverse = 1 / (other.re * unit.re + other.im * unit.im)
        return (self * unit.conj()).each(lambda part: part * inverse)


def where(condition: Scalars, x: Complex, y: Any) -> Complex:
    y = x.lift(y)
    return Complex(condition.select(x.re, y.re), condition.select(x.im, y.im))


def _linear(rule: Callable[..., Scalars]) -> Callable[..., Complex]:
    return lambda z, *args, **kwargs: z.each(lambda part: rule(part, *args, **kwargs))


def _bilinear(rule: Callable[..., Scalars]) -> Callable[..., Complex]:
    return lambda a, b: Complex(rule(a.re, b.re) - rule(a.im, b.im), rule(a.re, b.im) + rule(a.im, b.re))


def _affine(product: Callable[..., Complex]) -> Callable[..., Complex]:
    return lambda x, a, b, beta=1, alpha=1: x * beta + product(a, b) * alpha


def _polar(size: Scalars, angle: Scalars) -> Complex:
    return Complex(size * angle.apply("Cos"), size * angle.apply("Sin"))


def _angle(z: Complex) -> Scalars:
    return z.im.apply("Atan2", z.re)


def _log(z: Complex) -> Complex:
    return Complex(log(abs(z)), _angle(z))


def _exp(z: Complex) -> Complex:
    return _polar(exp(z.re), z.im)


def _sqrt(z: Complex) -> Complex:
    left, side = z.re < 0, (z.im < 0).select(-1, 1)
    larger = sqrt((abs(z) + left.select(-z.re, z.re)) / 2)
    smaller = z.im / (2 * larger.select(larger, 1))
    return where(left, Complex(side * smaller, side * larger), Complex(larger, smaller))


def _power(z: Complex, w: Any) -> Complex:
    if isinstance(w, (int, float)) and abs(w) <= _MAX_POWER and w == int(w):
        product = z.lift(1) + z * 0
        for _ in range(abs(int(w))):
            product = product * z
        return product if w >= 0 else z.lift(1) / product
    w = z.lift(w)
    return where(z.re.differs(0) | z.im.differs(0) | (w.re <= 0), _exp(w * _log(z)), 0)


def _turned(z: Complex) -> Complex:
    """i·z."""
    return Complex(-z.im, z.re)


def _sinh(z: Complex) -> Complex:
    return Complex(z.re.apply("Sinh") * z.im.apply("Cos"), z.re.apply("Cosh") * z.im.apply("Sin"))


def _cosh(z: Complex) -> Complex:
    return Complex(z.re.apply("Cosh") * z.im.apply("Cos"), z.re.apply("Sinh") * z.im.apply("Sin"))


def _tanh(z: Complex) -> Complex:
    a, b = tanh(z.re), z.im.apply("Tan")
    return Complex(a, b) / Complex(a.lift(1), a * b)


def _equal(z: Complex, w: Any) -> Scalars:
    return z.re.equals(z.lift(w).re) & z.im.equals(z.lift(w).im)


_mm, _dot = _bilinear(Scalars.__matmul__), _bilinear(linalg.PRODUCTS["dot"])

# Every tensor arrives as `Complex`, apart from a mask and the operands of `complex` and `polar`.
RULES: dict[str, Callable[..., Any]] = {
    "complex": Complex,
    "polar": _polar,
    "add": lambda z, w, alpha=1: z + z.lift(w) * alpha,
    "sub": lambda z, w, alpha=1: z - z.lift(w) * alpha,
    "rsub": lambda z, w, alpha=1: z.lift(w) - z * alpha,
    "mul": Complex.__mul__,
    "div": Complex.__truediv__,
    "neg": Complex.__neg__,
    "reciprocal": lambda z: z.lift(1) / z,
    "conj_physical": Complex.conj,
    "_conj_physical": Complex.conj,
    "abs": abs,
    "angle": _angle,
    "sgn": lambda z: z / abs(z).select(abs(z), np.inf),
    "exp": _exp,
    "log": _log,
    "log10": lambda z: _log(z) / np.log(10),
    "sqrt": _sqrt,
    "pow": _power,
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "sin": lambda z: -_turned(_sinh(_turned(z))),
    "cos": lambda z: _cosh(_turned(z)),
    "tan": lambda z: -_turned(_tanh(_turned(z))),
    "eq": _equal,
    "ne": lambda z, w: ~_equal(z, w),
    "isnan": lambda z: z.re.differs(z.re) | z.im.differs(z.im),
    "where": where,
    "masked_fill": lambda z, mask, value: where(~mask, z, value),
    **{name: _linear(reductions.RULES[name]) for name in ("sum", "mean", "cumsum")},
    "linalg_vector_norm": lambda z, *args, **kwargs: reductions.RULES["linalg_vector_norm"](abs(z), *args, **kwargs),
    "trace": _linear(linalg.PRODUCTS["trace"]),
    "mm": _mm,
    "bmm": _mm,
    "mv": _dot,
    "dot": _dot,
    "vdot": lambda z, w: _dot(z.conj(), w),
    "addmm": _affine(_mm),
    "baddbmm": _affine(_mm),
}
