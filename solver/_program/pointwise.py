"""Branch-free functions that are written once, in torch, and run on tensors or placeholders as one program."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from solver._messages import NO_FORWARD_MODE
from solver._program.extension import BUILT, native
from solver._program.placeholder import FUSING, RECORDING, Placeholder
from solver._program.program import Program, available
from solver._program.trees import Outline, flatten, leaves, map_leaves, unflatten
from solver._torch import may_be_in_forward_mode

F = TypeVar("F", bound=Callable[..., Any])


def pointwise(function: F) -> F:
    """Compiles a function of (B or 1, n or 1) arrays, whose results are (B, n) arrays, bool or of the one dtype.

    Arguments and results may be nested in tuples. An array with a third axis arrives as the sequence of its entries
    along that, and a list of results becomes such an array. Arguments that are not arrays are constants of the program,
    and must be hashable. The function may use what `Symbol` offers. Where a result needs a gradient, or there is no
    interpreter, torch runs it as it stands.
    """

    @functools.wraps(function)
    def run(*arguments: Any) -> Any:
        arrays, outlines = flatten(arguments, leading=2) if BUILT else (leaves(arguments), None)
        batch, count = map(max, zip(*[x.shape[:2] for x in arrays]))
        like = next((x for x in arrays if x.dtype is not torch.bool), None)
        assert like is not None, "it needs a floating array, for its dtype"
        if not isinstance(like, Placeholder) and (_differentiated(arrays) or not available(like.device)):
            results = function(*map_leaves(lambda x: x if x.ndim == 2 else x.unbind(2), arguments))
            return map_leaves(functools.partial(_as_array, (batch, count), like.dtype), results, kind=(Tensor, list))
        program, results, forms = _compile(function, outlines)
        outputs = [
            like.new_empty(batch, count, *axis, dtype=torch.bool if mask else like.dtype) for axis, mask in forms
        ]
        program.launch([x.contiguous() for x in arrays], [None] * len(arrays), outputs, batch, count)
        return unflatten(results, outputs)

    return cast(F, run)


def _as_array(shape: tuple[int, int], dtype: torch.dtype, result: Tensor | list[Tensor]) -> Tensor:
    if isinstance(result, list):
        return torch.stack([_as_array(shape, dtype, entry) for entry in result], 2)
    result = result if result.dtype is torch.bool else result.to(dtype)
    return result if result.shape == shape else result.expand(shape)  # A view would add a node to the autograd graph.


def _differentiated(tensors: list[Tensor]) -> bool:
    """Whether the results need a graph. A forward-mode tangent is refused, since the kernels would drop it."""
    if may_be_in_forward_mode() and any(unpack_dual(x).tangent is not None for x in tensors):
        raise NotImplementedError(NO_FORWARD_MODE)
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


@functools.lru_cache(1024)
def number(value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """(1, 1). Passed as that, a size is an operand, where as a constant it would make a program for each problem."""
    with torch.inference_mode(False):
        return torch.full((1, 1), value, dtype=dtype, device="cpu" if device in (RECORDING, FUSING) else device)


@functools.lru_cache(1024)
def _compile(function: Callable[..., Any], outlines: Any) -> tuple[Program, Any, list[tuple[tuple[int, ...], bool]]]:
    """The program, the outlines of its results, and for each of those its third axis and whether it is bool."""
    graph, operands, inputs, outputs, forms = native.Graph(), [], [], [], list[tuple[tuple[int, ...], bool]]()

    def add_input(outline: Outline) -> None:
        dtype, shape = outline
        operands.append(graph.inputs(shape))
        symbols = [Symbol(graph, node, dtype is torch.bool) for node in operands[-1].ravel().tolist()]
        inputs.append(symbols if shape else symbols[0])

    map_leaves(add_input, outlines, kind=Outline)

    def add_output(result: Symbol | list[Symbol]) -> Outline:
        entries, axis = (result, (len(result),)) if isinstance(result, list) else ([result], ())
        outputs.append(np.array([entry.node for entry in entries]).reshape(axis))
        forms.append((axis, entries[0].boolean))
        return Outline()

    results = map_leaves(add_output, function(*unflatten(outlines, inputs)), kind=(Symbol, list))
    return Program(graph, operands, outputs), results, forms


def _operator(name: str, *, swapped: bool = False, boolean: bool = False) -> Callable[[Symbol, Any], Symbol]:
    def method(self: Symbol, other: Any) -> Symbol:
        return self.apply(name, *((other, self) if swapped else (self, other)), boolean=boolean)

    return method


class Symbol:
    """A scalar of a program that is being written. It has a tensor's operators, a few of its methods, and
    `torch.where`. Unlike tracing torch's own operations, that takes only a microsecond for each."""

    __slots__ = ("boolean", "graph", "node")

    def __init__(self, graph: native.Graph, node: int, boolean: bool) -> None:
        self.graph, self.node, self.boolean = graph, node, boolean

    def apply(self, name: str, *operands: Any, boolean: bool = False) -> Symbol:
        nodes = [x.node if type(x) is Symbol else self.graph.constant(x) for x in operands]
        return Symbol(self.graph, self.graph.make(native.OPCODES[name], *nodes), boolean)

    __add__ = __radd__ = _operator("Add")
    __mul__ = __rmul__ = _operator("Mul")
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", swapped=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", swapped=True)
    __lt__, __gt__ = _operator("Less", boolean=True), _operator("Less", swapped=True, boolean=True)
    __le__, __ge__ = _operator("LessEqual", boolean=True), _operator("LessEqual", swapped=True, boolean=True)
    __eq__, __ne__ = _operator("Equal", boolean=True), _operator("NotEqual", boolean=True)  # type: ignore[assignment]
    __and__ = __rand__ = _operator("Mul", boolean=True)
    __or__ = __ror__ = _operator("Max", boolean=True)
    maximum = _operator("Max")

    def __invert__(self) -> Symbol:
        return self == 0

    def __neg__(self) -> Symbol:
        return self.apply("Neg", self)

    def __bool__(self) -> bool:
        raise TypeError("a pointwise function cannot branch on a value; use torch.where")

    def abs(self) -> Symbol:
        return self.apply("Abs", self)

    def sqrt(self) -> Symbol:
        return self.apply("Sqrt", self)

    def sign(self) -> Symbol:
        return (self > 0) - (self < 0)

    def isfinite(self) -> Symbol:
        return self.abs() < math.inf

    def detach(self) -> Symbol:
        return self

    def minimum(self, other: Any) -> Symbol:
        return -(-self).maximum(-other)

    def clamp(self, min: Any = None, max: Any = None) -> Symbol:
        above = self if min is None else self.maximum(min)
        return above if max is None else above.minimum(max)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not torch.where:
            return NotImplemented
        boolean = all(type(x) is bool or (type(x) is Symbol and x.boolean) for x in args[1:])
        return args[0].apply("Select", *args, boolean=boolean)


@pointwise
def absolute(x: Tensor) -> Tensor:
    """|x|, without a gradient."""
    return x.detach().abs()


def select(mask: Any, chosen: Any, other: Any) -> Any:
    """torch.where, for a mask over the leading axes. One of the choices may be a number."""
    like = other if isinstance(chosen, (int, float)) else chosen
    if not isinstance(like, Placeholder):
        return torch.where(mask.reshape(mask.shape + (1,) * (like.ndim - mask.ndim)), chosen, other)
    chosen, other = [number(x, like.dtype, like.device) if isinstance(x, (int, float)) else x for x in (chosen, other)]
    like.recorder.select(mask, chosen, other, result := like.new_empty(*like.shape))
    return result
