"""Branch-free functions that are written once, in torch, and run on tensors or placeholders as one program."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from solver import _cuda
from solver._program.extension import native
from solver._program.placeholder import Placeholder
from solver._program.program import Program, available
from solver._program.trees import Outline, flatten, map_leaves, unflatten
from solver._torch import may_be_in_forward_mode

F = TypeVar("F", bound=Callable[..., Any])


def pointwise(function: F) -> F:
    """Compiles a function of (B or 1, n or 1) arrays, whose results are (B, n) arrays, bool or of the one dtype.

    Arguments and results may be nested in tuples. An array with a third axis arrives as the list of its entries along
    that. Arguments that are not arrays are constants of the program, and must be hashable. The function may use what
    `Symbol` offers. Where a result needs a gradient, or there is no interpreter, torch runs it as it stands.
    """

    @functools.wraps(function)
    def run(*arguments: Any) -> Any:
        arrays: list[Any] = []
        outlines = flatten(arguments, arrays, leading=2)
        like = next((x for x in arrays if x.dtype is not torch.bool), None)
        assert like is not None, "it needs a floating array, for its dtype"
        batch, count = max([x.shape[0] for x in arrays]), max([x.shape[1] for x in arrays])
        graph = torch.is_grad_enabled() and any(x.requires_grad for x in arrays)
        if not isinstance(like, Placeholder) and (graph or not available(like.device)):
            results = function(*map_leaves(lambda x: x if x.ndim == 2 else x.unbind(2), arguments))
            return map_leaves(
                lambda y: (y if y.dtype is torch.bool else y.to(like.dtype)).expand(batch, count), results
            )
        program, symbols, symbols_in_order = _compile(function, outlines)
        if _cuda.serves(like.device) and not may_be_in_forward_mode():  # There each conversion would be a launch.
            dtypes = [torch.bool if y.boolean else like.dtype for y in symbols_in_order]
            written = [like.new_empty(batch, count, dtype=dtype) for dtype in dtypes]
            program.launch([x.contiguous() for x in arrays], [None] * len(arrays), written, batch, count)
            return map_leaves(lambda _: written.pop(0), symbols, kind=Symbol)
        operands = [x.to(like.dtype) if x.dtype is torch.bool else x for x in arrays]
        outputs = iter(program(operands, [None] * len(arrays), batch, count))
        return map_leaves(lambda y: next(outputs).to(torch.bool) if y.boolean else next(outputs), symbols, kind=Symbol)

    return cast(F, run)


@functools.lru_cache(1024)
def _compile(function: Callable[..., Any], outlines: Any) -> tuple[Program, Any, list[Symbol]]:
    graph, operands, inputs, outputs = native.Graph(), [], [], list[Symbol]()

    def add_input(outline: Outline) -> None:
        dtype, shape = outline
        operands.append(graph.inputs(shape))
        symbols = [Symbol(graph, node, dtype is torch.bool) for node in operands[-1].ravel().tolist()]
        inputs.append(symbols if shape else symbols[0])

    map_leaves(add_input, outlines, kind=Outline)
    results = function(*unflatten(outlines, inputs))
    map_leaves(outputs.append, results, kind=Symbol)
    return Program(graph, operands, [np.array(y.node) for y in outputs]), results, outputs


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
def _where(mask: Tensor, chosen: Any, other: Any) -> Tensor:
    return torch.where(mask, chosen, other)


def select(mask: Any, chosen: Any, other: Any) -> Any:
    """torch.where, for a mask over the leading axes. One of the choices may be a number."""
    like = other if isinstance(chosen, (int, float)) else chosen
    if not isinstance(like, Placeholder):
        return torch.where(mask.reshape(mask.shape + (1,) * (like.ndim - mask.ndim)), chosen, other)
    mask, dtype = mask.reshape(1, -1), torch.float32 if like.dtype is torch.bool else like.dtype
    if 1 < mask.numel() < like.numel():
        mask = mask.repeat_interleave(like.numel() // mask.numel(), 1)
    choices = map_leaves(lambda x: x.reshape(1, -1).to(dtype), (chosen, other))
    return _where(mask, *choices).to(like.dtype).reshape(*like.shape)
