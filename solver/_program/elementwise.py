"""Elementwise aten operations in terms of scalar instructions.

Each rule has its operation's name and signature, with `Scalars` for tensors. The branches are arranged so that the
derivative at a kink is the running torch's, and NaN goes in and out as it does in torch.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from solver._program.scalars import Scalars
from solver._program.tape import Unsupported


def _instruction(opcode: str) -> Callable[..., Scalars]:
    return lambda x, *others: x.apply(opcode, *others)


exp, expm1, log, log1p, sqrt, floor = map(_instruction, ["Exp", "Expm1", "Log", "Log1p", "Sqrt", "Floor"])
tanh, maximum = map(_instruction, ["Tanh", "Max"])


def minimum(x: Scalars, y: Scalars) -> Scalars:
    return -maximum(-x, -y)


def is_nan(x: Scalars) -> Scalars:
    return x.differs(x)


def sign(x: Scalars) -> Scalars:
    return (x > 0) - (x < 0)


def trunc(x: Scalars) -> Scalars:
    return (x < 0).select(-floor(-x), floor(x))


def _sigmoid(x: Scalars) -> Scalars:
    # Neither branch can overflow, so the derivatives are finite too.
    small = exp((x < 0).select(x, -x))
    return (x < 0).select(small, 1) / (1 + small)


def _softplus(x: Scalars, beta: float = 1, threshold: float = 20) -> Scalars:
    return (x * beta > threshold).select(x, log1p(exp(x * beta)) / beta)


def _logaddexp(x: Scalars, y: Scalars) -> Scalars:
    high, low = (x < y).select(y, x), (x < y).select(x, y)
    return (abs(high).equals(math.inf) & x.equals(y)).select(high, high + log1p(exp(low - high)))


@functools.cache
def _torch_slopes(name: str, point: tuple[float | None, ...], tensors: tuple[bool, ...]) -> list[float]:
    """The derivatives that this torch gives an operation at a kink. Its releases differ in them."""
    with torch.enable_grad():
        args = [torch.tensor(v, device="cpu", requires_grad=True) if t else v for v, t in zip(point, tensors)]
        leaves = [x for x in args if isinstance(x, torch.Tensor)]
        result = getattr(torch.ops.aten, name)(*args)
        return [slope.item() for slope in torch.autograd.grad(result, leaves, materialize_grads=True)]


def _at_kink(value: Scalars, name: str, point: tuple[float, ...], *args: Any) -> Scalars:
    """`value`, with the derivatives in `args` that torch has at `point`, which is a kink of the same kind."""
    given = tuple(None if x is None else float(v) for v, x in zip(point, args))
    slopes = _torch_slopes(name, given, tuple(isinstance(x, Scalars) for x in args))
    terms = [
        x if slope == 1 else slope * x for slope, x in zip(slopes, [x for x in args if isinstance(x, Scalars)]) if slope
    ]
    if len(terms) == 1 and terms[0] is value:
        return value
    return value.with_gradient_of(sum(terms, value.lift(0)))


def _clamp(x: Scalars, min: Any = None, max: Any = None) -> Scalars:
    def kink(value: Scalars, *point: float) -> Scalars:
        return _at_kink(value, "clamp", point, x, min, max)

    y = x
    if min is not None:
        low = x.lift(min)
        y = ((x < low) | is_nan(low)).select(low, x.equals(low).select(kink(x, 0, 0, 1), x))
    if max is not None:
        high = x.lift(max)
        y = ((y > high) | is_nan(high)).select(high, x.equals(high).select(kink(x, 1, 0, 1), y))
    if min is not None and max is not None:
        pinched = (x < low).select(kink(low, 0, 1, 1), x.equals(low).select(kink(x, 1, 1, 1), y))
        y = low.equals(high).select(pinched, (low > high).select(is_nan(x).select(x, high), y))
    return y


def _extreme(name: str, wins: Callable[[Scalars, Scalars], Scalars]) -> Callable[..., Scalars]:
    return lambda x, y: (wins(x, y) | is_nan(y)).select(x.equals(y).select(_at_kink(x, name, (0, 0), x, y), x), y)


def _hardswish(x: Scalars) -> Scalars:
    y = x * _hardtanh(x + 3, 0, 6) / 6
    for end in (-3, 3):
        y = x.equals(end).select(_at_kink(y, "hardswish", (end,), x), y)
    return y


def _hardtanh(x: Scalars, min_val: float = -1, max_val: float = 1) -> Scalars:
    return (x <= min_val).select(min_val, (x >= max_val).select(max_val, x))


def _elu(x: Scalars, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Scalars:
    below = x.select(expm1(x * input_scale), x * input_scale)  # torch gives it no curvature at 0.
    return (x > 0).select(x * scale, below * (alpha * scale))


def _gelu(x: Scalars, approximate: str = "none") -> Scalars:
    if approximate == "tanh":
        return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return 0.5 * x * (1 + (x * math.sqrt(0.5)).apply("Erf"))


def _remainder(x: Scalars, y: Any) -> Scalars:
    rest = x.apply("Fmod", y)
    return (rest.differs(0) & (rest < 0).differs(x.lift(y) < 0)).select(rest + y, rest)


# These rules take `rounded`, which rounds to the operation's dtype, since the last bit of a step can move their result.
ROUND_WITHIN = {"div", "round"}
Rounding = Callable[[Scalars], Scalars]


def _exact(x: Scalars) -> Scalars:
    return x


def _divide(x: Scalars, y: Any, rounding_mode: str | None = None, rounded: Rounding = _exact) -> Scalars:
    if rounding_mode is None:
        return x / y
    if rounding_mode == "trunc":
        return trunc(rounded(x / y))
    exact = (x.lift(y).differs(0) & (abs(x.lift(y)) < math.inf)).select(x - _remainder(x, y), x)
    return (exact / y).apply("Round")


def _round(x: Scalars, decimals: int = 0, rounded: Rounding = _exact) -> Scalars:
    scale = 10.0 ** abs(decimals)
    return rounded(x * scale).apply("Round") / scale if decimals >= 0 else rounded(x / scale).apply("Round") * scale


def _sinc(x: Scalars) -> Scalars:
    angle = math.pi * x
    return x.equals(0).select(1 - angle**2 / 6 + angle**4 / 120, angle.apply("Sin") / angle)


def _logit(x: Scalars, eps: float | None = None) -> Scalars:
    x = x if eps is None else (x > 1 - eps).select(1 - eps, (x < eps).select(eps, x))
    return log(x / (1 - x))


def _xlog(logarithm: Callable[[Scalars], Scalars], singular: float) -> Callable[..., Scalars]:
    return lambda x, y: (x.equals(0) & ((x.lift(y) <= singular) | x.lift(y).equals(math.inf))).select(
        0, x * logarithm(x.lift(y))
    )


def _nan_to_num(x: Scalars, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Scalars:
    if posinf is None or neginf is None:
        raise Unsupported("it calls nan_to_num on integers")
    return is_nan(x).select(nan or 0, x.equals(math.inf).select(posinf, x.equals(-math.inf).select(neginf, x)))


def _shrink(x: Scalars, lambd: float, outside: Scalars) -> Scalars:
    return (abs(x) <= lambd).select(0, outside)


def _loss(pointwise: Callable[..., Scalars]) -> Callable[..., Scalars]:
    def rule(x: Scalars, target: Scalars, reduction: int = 1, *args: Any) -> Scalars:
        losses = pointwise(x - target, *args)
        total = Scalars(x.graph, losses.nodes.reshape(-1)).sum()
        return (losses, total / losses.nodes.size, total)[reduction]

    return rule


def _huber(error: Scalars, delta: float = 1) -> Scalars:
    return (abs(error) < delta).select(0.5 * error * error, delta * (abs(error) - 0.5 * delta))


_INSTRUCTIONS = """Abs Neg Sqrt Exp Expm1 Log Log1p Sin Cos Tan Asin Acos Atan2 Sinh Cosh Tanh Asinh Acosh Atanh
    Erf Erfc Floor Fmod Hypot CopySign Pow Mul"""

# The first operand is always `Scalars`; the others may be Python numbers.
RULES: dict[str, Callable[..., Any]] = {
    **{opcode.lower(): _instruction(opcode) for opcode in _INSTRUCTIONS.split()},
    "add": lambda x, y, alpha=1: x + x.lift(y) * alpha if alpha != 1 else x + y,
    "sub": lambda x, y, alpha=1: x - x.lift(y) * alpha if alpha != 1 else x - y,
    "rsub": lambda x, y, alpha=1: y - x * alpha,
    "div": _divide,
    "floor_divide": lambda x, y: _divide(x, y, "floor"),
    "remainder": _remainder,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / sqrt(x),
    "addcmul": lambda x, y, z, value=1: x + value * y * z,
    "addcdiv": lambda x, y, z, value=1: x + value * y / z,
    "lerp": lambda x, y, w: (abs(x.lift(w)) < 0.5).select(x + w * (y - x), y - (y - x) * (1 - w)),
    "atan": lambda x: x.apply("Atan2", 1),
    "exp2": lambda x: 2**x,
    "log2": lambda x: log(x) / math.log(2),
    "log10": lambda x: log(x) / math.log(10),
    "logaddexp": _logaddexp,
    "xlogy": _xlog(log, 0),
    "special_xlog1py": _xlog(log1p, -1),
    "logit": _logit,
    "sinc": _sinc,
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    "ceil": lambda x: -floor(-x),
    "trunc": trunc,
    "round": _round,
    "frac": lambda x: x - trunc(x),
    "sign": sign,
    "sgn": sign,
    "signbit": lambda x: x.lift(1).apply("CopySign", x) < 0,
    "heaviside": lambda x, y: x.equals(0).select(y, x > 0).stop(),
    "maximum": maximum,
    "minimum": minimum,
    "fmax": _extreme("fmax", Scalars.__ge__),
    "fmin": _extreme("fmin", Scalars.__le__),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, max: _clamp(x, None, max),
    "where": lambda condition, x, y: condition.select(x, y),
    "masked_fill": lambda x, mask, value: mask.select(value, x),
    "nan_to_num": _nan_to_num,
    "lt": lambda x, y: x < y,
    "le": lambda x, y: x <= y,
    "gt": lambda x, y: x > y,
    "ge": lambda x, y: x >= y,
    "eq": Scalars.equals,
    "ne": Scalars.differs,
    "isnan": is_nan,
    "isinf": lambda x: abs(x).equals(math.inf),
    "isposinf": lambda x: x.equals(math.inf),
    "isneginf": lambda x: x.equals(-math.inf),
    "logical_not": lambda x: ~x,
    "logical_and": lambda x, y: x & x.lift(y),
    "logical_or": lambda x, y: x | x.lift(y),
    "logical_xor": lambda x, y: x.differs(0).differs(x.lift(y).differs(0)),
    "relu": lambda x: (x <= 0).select(0, x),
    "threshold": lambda x, threshold, value: (x <= threshold).select(value, x),
    "leaky_relu": lambda x, negative_slope=0.01: (x > 0).select(x, x * negative_slope),
    "_prelu_kernel": lambda x, weight: (x > 0).select(x, x * weight),
    "hardtanh": _hardtanh,
    "hardsigmoid": lambda x: _hardtanh(x + 3, 0, 6) / 6,
    "hardswish": _hardswish,
    "hardshrink": lambda x, lambd=0.5: _shrink(x, lambd, x),
    "softshrink": lambda x, lambd=0.5: _shrink(x, lambd, x - sign(x) * lambd),
    "sigmoid": _sigmoid,
    "log_sigmoid_forward": lambda x: (-_logaddexp(x.lift(0), -x), None),
    "silu": lambda x: x * _sigmoid(x),
    "softplus": _softplus,
    "mish": lambda x: x * tanh(_logaddexp(x.lift(0), x)),
    "elu": _elu,
    "celu": lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
    "gelu": _gelu,
    "mse_loss": _loss(lambda error: error * error),
    "huber_loss": _loss(_huber),
    "smooth_l1_loss": _loss(lambda error, beta=1: _huber(error, beta) / beta if beta else abs(error)),
}
