"""A function as a graph of scalars, to be differentiated and compiled."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from solver._program.extension import native
from solver._program.program import Program, tables_among, within_limits
from solver._program.scalars import Scalars


class Trace:
    """A graph of scalars. Its nodes are passed around as integer arrays, which may be sliced, reshaped and joined.

    Attributes:
        inputs: The nodes of each input and then of each captured tensor, in that tensor's shape. A table has
            just one, which only stands for it.
        tables: The numbers of the inputs that are read in place.
        outputs: The nodes of each output.
        derived: What its users have made from it, such as programs.
    """

    def __init__(self, graph: native.Graph, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> None:
        self._graph = graph
        self.inputs = tuple(inputs)
        self.outputs = tuple(outputs)
        self.derived: dict[Hashable, Any] = {}
        self.tables = tables_among(graph, inputs)
        for nodes in self.inputs + self.outputs:
            nodes.flags.writeable = False  # A trace is shared by everyone who records the same function.

    def jacobian(self, y: np.ndarray, x: np.ndarray) -> np.ndarray:
        """dy/dx, of shape (y.size, x.size), where x holds nodes of inputs. y may itself come from `jacobian`."""
        with within_limits():
            return self._graph.jacobian(y, x)

    def derivative_along(self, y: np.ndarray, x: np.ndarray, direction: np.ndarray) -> np.ndarray:
        """`jacobian(y, x) @ direction`, in y's shape, at the cost of one column."""
        with within_limits():
            return self._graph.derivative_along(y, x, direction)

    @functools.cached_property
    def widened(self) -> Trace:
        """A float32 function, for programs that run in float64. What it decides without its first input, such as a bin
        or a mask, it still decides as in float32, where 0.7 · 10 is 7 and not just below."""
        graph = self._graph.copy()
        outputs = graph.narrow_decisions(self.outputs, self.inputs[0])
        return self if all(map(np.array_equal, outputs, self.outputs)) else Trace(graph, self.inputs, outputs)

    def with_inputs(self, shapes: Sequence[tuple[int, ...]]) -> Trace:
        """A copy with more inputs after its own."""
        graph = self._graph.copy()
        return Trace(graph, [*self.inputs, *map(graph.inputs, shapes)], self.outputs)

    def scalars(self, nodes: np.ndarray) -> Scalars:
        """The nodes, for arithmetic."""
        return Scalars(self._graph, nodes)

    def multiply(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """The elementwise product, with broadcasting."""
        return (Scalars(self._graph, a) * Scalars(self._graph, b)).nodes

    def compile(self, outputs: Sequence[np.ndarray], zero: int | None = None) -> Program:
        """A program that computes `outputs`. Input number `zero` is fixed at 0 and is not among its operands.

        Raises:
            Unsupported: The derivatives take millions of operations.
        """
        operands = list(self.inputs)
        zeros = np.zeros(0, np.int64) if zero is None else operands.pop(zero)
        # On a copy, so that a program does not depend on what was compiled before it.
        graph = self._graph.copy()
        with within_limits():
            return Program(graph, operands, graph.resolve(outputs, zeros))
