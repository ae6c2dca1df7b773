"""Arrays of graph nodes, with NumPy's operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from solver._program.extension import native

ZERO = 0  # The node of the constant 0 in every graph, so that operations which pad with zeros need no translation.


def _operator(name: str, swapped: bool = False) -> Callable[[Scalars, Any], Scalars]:
    def method(self: Scalars, other: Any) -> Scalars:
        return self.lift(other).apply(name, self) if swapped else self.apply(name, other)

    return method


class Scalars:
    """An array of nodes of one graph. Arithmetic adds nodes to the graph; truth values are 0 and 1."""

    __slots__ = ("graph", "nodes")
    __array_ufunc__ = None

    def __init__(self, graph: native.Graph, nodes: Any) -> None:
        self.graph = graph
        self.nodes: np.ndarray = np.asarray(nodes)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.nodes.shape

    def lift(self, value: Any) -> Scalars:
        """Numbers as constants of this graph."""
        return value if isinstance(value, Scalars) else Scalars(self.graph, self.graph.constants(value))

    def apply(self, opcode: str, *others: Any) -> Scalars:
        operands = [self.nodes, *(self.lift(other).nodes for other in others)]
        if any(operand.shape != self.shape for operand in operands):
            shape = np.broadcast(*operands).shape
            operands = [np.full(shape, operand) for operand in operands]
        return Scalars(self.graph, self.graph.apply(native.OPCODES[opcode], operands))

    def moved(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Scalars:
        """The result of a NumPy function that only rearranges entries."""
        return Scalars(self.graph, function(self.nodes, *args, **kwargs))

    def __getitem__(self, index: Any) -> Scalars:
        return Scalars(self.graph, self.nodes[index])

    def __setitem__(self, index: Any, value: Scalars) -> None:
        self.nodes[index] = value.nodes

    __add__, __radd__ = _operator("Add"), _operator("Add", True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", True)
    __pow__, __rpow__ = _operator("Pow"), _operator("Pow", True)
    __lt__, __gt__ = _operator("Less"), _operator("Less", True)
    __le__, __ge__ = _operator("LessEqual"), _operator("LessEqual", True)
    equals, differs = _operator("Equal"), _operator("NotEqual")

    def __neg__(self) -> Scalars:
        return self.apply("Neg")

    def __abs__(self) -> Scalars:
        return self.apply("Abs")

    def __invert__(self) -> Scalars:
        return self.equals(0)

    def __and__(self, other: Scalars) -> Scalars:
        return self.select(other.differs(0), 0)

    def __or__(self, other: Scalars) -> Scalars:
        return self.select(1, other.differs(0))

    def __matmul__(self, other: Scalars) -> Scalars:
        return (self[..., :, None, :] * other.transposed()[..., None, :, :]).sum()

    def __bool__(self) -> bool:
        raise TypeError("a node has no value yet")

    def select(self, if_true: Any, if_false: Any) -> Scalars:
        return self.apply("Select", if_true, if_false)

    def stop(self) -> Scalars:
        """The same values, through which no gradient flows."""
        return self.apply("Stop")

    def with_gradient_of(self, other: Scalars) -> Scalars:
        """These values with the derivatives of `other`, wherever that is finite."""
        return self.stop() + (abs(other) < np.inf).select(other - other.stop(), 0)

    def transposed(self) -> Scalars:
        return self.moved(np.swapaxes, -1, -2)

    def sum(self) -> Scalars:
        """The sum over the last axis."""
        return Scalars(self.graph, self.graph.sum(self.nodes))

    def fold(self, function: Callable[[Scalars, Scalars], Scalars], empty: float) -> Scalars:
        """An associative function over the last axis, applied as a tree."""
        rest = self
        if not self.shape[-1]:
            return self.lift(np.full(self.shape[:-1], empty))
        while (size := rest.shape[-1]) > 1:
            pairs = function(rest[..., 0 : size - 1 : 2], rest[..., 1::2])
            rest = Scalars(self.graph, np.concatenate([pairs.nodes, rest.nodes[..., size - size % 2 :]], -1))
        return rest[..., 0]


def stack(arrays: Sequence[Scalars], axis: int = -1) -> Scalars:
    return Scalars(arrays[0].graph, np.stack([array.nodes for array in arrays], axis))
