"""Makes autograd find the derivatives that exist although the chain rule meets 0 × ∞, as residual programs do.

A sample at t = 0 in √(k·t), or an overflow in 1 / (1 + eˣ), gives torch a NaN where the derivative is zero. `Watch`
notes whether a run met such a point. Under `ZeroTimesInfinity`, the elementary functions have a backward pass in which
a zero factor cancels any other, to every order.

That alone would also give √x·√x the slope 0 at x = 0. So a pole sends a NaN back whatever its cotangent, which only a
zero nearer to the unknowns cancels.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from solver import _torch
from solver._program import name_of_call


class _Rule(NamedTuple):
    value: Callable[..., Tensor]
    slopes: tuple[Callable[..., Tensor], ...]  # For each argument, a function of the value and the arguments.
    # Given the cotangent and the arguments: for each of those, where its derivative does not exist.
    poles: Callable[..., tuple[Tensor | None, ...]] | None = None


class _Elementary(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(name: str, *args: Tensor) -> Tensor:
        return _RULES[name].value(*args)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        ctx.name = inputs[0]
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        rule, args = _RULES[ctx.name], ctx.saved_tensors
        value, gradients = _apply(ctx.name, *args), []  # Made again, since the function may have written to it.
        poles = rule.poles(cotangent, *args) if rule.poles else [None] * len(args)
        for slope, pole, needed in zip(rule.slopes, poles, ctx.needs_input_grad[1:]):
            gradient = _chain(cotangent, slope(value, *args)) if needed else None
            if gradient is not None and pole is not None:
                gradient = gradient + torch.zeros_like(pole, dtype=gradient.dtype).masked_fill(pole, math.nan)
            gradients.append(gradient)
        return None, *gradients


def _apply(name: str, *args: Any) -> Tensor:
    like = next(x for x in args if isinstance(x, Tensor))
    dtype = torch.result_type(*args) if len(args) > 1 else like.dtype
    device = next((x.device for x in args if isinstance(x, Tensor) and not x.is_cpu), like.device)
    tensors = [
        x.to(device, dtype) if isinstance(x, Tensor) else torch.full((), x, dtype=dtype, device=device) for x in args
    ]
    return _Elementary.apply(name, *torch.broadcast_tensors(*tensors))


def _chain(a: Any, b: Any) -> Tensor:
    return _apply("chain", a, b)


def _over(a: Any, b: Any) -> Tensor:
    return _apply("div", a, b)


def _flat(slope: Tensor, x: Tensor) -> Tensor:
    """A slope that has underflowed at a huge argument has no derivative either."""
    return torch.where((slope == 0) & (x * x).isinf(), 0, slope)


def _bell(x: Tensor) -> Tensor:
    return _apply("exp", -_chain(x, x)) * (2 / math.sqrt(math.pi))


def _arc_slope(x: Tensor, sign: int) -> Tensor:
    return _apply("pow", sign * _chain(1 - x, 1 + x), -0.5)


def _at_ends(cotangent: Tensor, x: Tensor) -> tuple[Tensor]:
    return (x.abs() == 1,)


_PRODUCT = (lambda y, a, b: b, lambda y, a, b: a)
_RULES = {
    "chain": _Rule(lambda a, b: torch.where((a == 0) | (b == 0), 0, a * b), _PRODUCT),
    # The zero slope of x·x or x² at 0 is not that of a constant, so it lets a pole's NaN pass.
    "mul": _Rule(torch.mul, _PRODUCT, lambda g, a, b: (g.isnan() & (a == 0) & (b == 0),) * 2),
    "pow": _Rule(
        torch.pow,
        (lambda y, a, b: _flat(_chain(b, _apply("pow", a, b - 1)), a), lambda y, a, b: _chain(y, _apply("log", a))),
        lambda g, a, b: ((a == 0) & (b != 0) & ((b < 1) | g.isnan()), None),
    ),
    "div": _Rule(
        torch.div,
        (lambda y, a, b: _over(1, b), lambda y, a, b: _flat(-_chain(y, _over(1, b)), b)),
        lambda g, a, b: (None, (b == 0) & (a != 0)),
    ),
    "log": _Rule(torch.log, (lambda y, x: _over(1, x),), lambda g, x: (x == 0,)),
    "log1p": _Rule(torch.log1p, (lambda y, x: _over(1, 1 + x),), lambda g, x: (x == -1,)),
    "exp": _Rule(torch.exp, (lambda y, x: y,)),
    "expm1": _Rule(torch.expm1, (lambda y, x: _apply("exp", x),)),
    "sinh": _Rule(torch.sinh, (lambda y, x: _apply("cosh", x),)),
    "cosh": _Rule(torch.cosh, (lambda y, x: _apply("sinh", x),)),
    "tanh": _Rule(torch.tanh, (lambda y, x: _chain(1 - y, 1 + y),)),
    "sigmoid": _Rule(torch.sigmoid, (lambda y, x: _chain(y, 1 - y),)),
    "atan": _Rule(torch.atan, (lambda y, x: _flat(_over(1, 1 + _chain(x, x)), x),)),
    "erf": _Rule(torch.erf, (lambda y, x: _bell(x),)),
    "erfc": _Rule(torch.erfc, (lambda y, x: -_bell(x),)),
    "asin": _Rule(torch.asin, (lambda y, x: _arc_slope(x, 1),), _at_ends),
    "acos": _Rule(torch.acos, (lambda y, x: -_arc_slope(x, 1),), _at_ends),
    "acosh": _Rule(torch.acosh, (lambda y, x: _arc_slope(x, -1),), _at_ends),
    "sqrt": _Rule(torch.sqrt, (lambda y, x: 0.5 * _apply("pow", x, -0.5),), lambda g, x: (x == 0,)),
}


def _xlogy(a: Any, b: Any) -> Tensor:
    logarithm = _apply("log", b if isinstance(b, Tensor) else torch.full_like(a, b))
    return torch.where(torch.as_tensor(b != b, device=logarithm.device), math.nan, _chain(a, logarithm))


_XLOGY = {"xlogy", "special_xlogy"}
# Torch's spellings, as functions of their positional arguments.
_CALLS: dict[str, Callable[..., Tensor]] = {
    **{name: lambda *args, name=name: _apply(name, *args) for name in _RULES.keys() - {"chain"}},
    **dict.fromkeys(["multiply", "__rmul__", "__imul__"], lambda a, b: _apply("mul", a, b)),
    **dict.fromkeys(["divide", "true_divide", "__itruediv__", "__idiv__"], _over),
    **dict.fromkeys(["__rtruediv__", "__rdiv__"], lambda a, b: _apply("mul", _over(1, a), b)),
    **dict.fromkeys(["__pow__", "__ipow__"], lambda a, b: _apply("pow", a, b)),
    **{f"arc{name[1:]}": lambda x, name=name: _apply(name, x) for name in ("asin", "acos", "acosh", "atan")},
    **dict.fromkeys(_XLOGY, _xlogy),
    "__rpow__": lambda a, b: _apply("pow", b, a),
    "reciprocal": lambda x: _over(1, x),
    "square": lambda x: _apply("pow", x, 2),
    "rsqrt": lambda x: _apply("pow", x, -0.5),
    "exp2": lambda x: _apply("pow", 2, x),
    "log2": lambda x: _apply("log", x) / math.log(2),
    "log10": lambda x: _apply("log", x) / math.log(10),
}
_MATRIX_PRODUCTS = {"matmul", "__matmul__", "mm", "bmm", "mv"}
_ROOTS = {"sqrt", "pow", "__pow__", "__ipow__"}
_ARCS = {"asin", "acos", "acosh", "arcsin", "arccos", "arccosh"}
_GROWING = {"exp", "expm1", "exp2", "sinh", "cosh", "__rpow__"}


def unwrapped(tensor: Tensor) -> Tensor:
    """All the instances' values, of a tensor under vmap."""
    while _torch.is_func_wrapper(tensor):
        tensor = _torch.unwrap_func(tensor)
    return tensor


class Watch(TorchFunctionMode):
    """Notes, without waiting for the device, whether an elementary function had a slope that may not be finite."""

    def __init__(self) -> None:
        super().__init__()
        self._sums: list[Tensor] = []

    def met_singularity(self) -> bool:
        return bool(self._sums) and not math.isfinite(sum(self._sums))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.compiler.is_dynamo_compiling() or (name := name_of_call(func)) not in _CALLS:
            return result
        if isinstance(result, Tensor) and (y := unwrapped(result)).requires_grad and y.is_floating_point():
            y = y.detach()
            if name in _ARCS:
                y = unwrapped(args[0] if args else kwargs["input"]).detach().abs() - 1
            if name in _XLOGY and len(args) > 1 and isinstance(args[1], Tensor):
                y = unwrapped(args[1]).detach().log()
            if name in _ARCS or (name in _ROOTS and not (len(args) > 1 and type(args[1]) is int)):
                y = y + 1 / y
            # A second derivative multiplies two slopes, and so overflows long before the value does.
            self._sums.append(y.square().sum() if name in _GROWING or name in _ROOTS else y.sum())
        return result


class ZeroTimesInfinity(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        if (name := name_of_call(func)) == "grid_sample":  # A position that is not finite passes nothing back.
            args = args[0], torch.where(args[1].isfinite(), args[1], args[1].detach()), *args[2:]
        if kwargs:
            return func(*args, **kwargs)
        if name in _MATRIX_PRODUCTS:  # A row of zeros in the data holds a result still.
            reach = func(*[torch.ones_like(x) if unwrapped(x).requires_grad else (x != 0).to(x.dtype) for x in args])
            return torch.where(reach != 0, result := func(*args), result.detach())
        if name not in _CALLS:
            return func(*args)
        tensors = [x for x in args if isinstance(x, Tensor)]
        real = all(isinstance(x, (int, float)) or (isinstance(x, Tensor) and not x.is_complex()) for x in args)
        if not (real and torch.is_grad_enabled() and any(unwrapped(x).requires_grad for x in tensors)):
            return func(*args)
        if name.startswith("__i") or func.__name__ != name:
            return args[0].copy_(_CALLS[name](args[0].clone(), *[x.clone() if x is args[0] else x for x in args[1:]]))
        return _CALLS[name](*args)
