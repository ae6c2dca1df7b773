"""Fuses all the launches of a function into one program, in which each batch element is one lane.

That suits a large batch of tiny problems. Their Jacobians never leave the registers, and their linear systems are
solved across the vector lanes. It works on placeholders, as recording does, and gives each one nodes of a graph.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from solver._program.extension import native
from solver._program.placeholder import FUSING, Placeholder, Recorder
from solver._program.program import Program
from solver._program.scalars import Scalars
from solver._program.trees import flatten, unflatten

T = TypeVar("T")


class Fuser(Recorder):
    """Takes the same calls as a `Recorder`, and computes their results symbolically."""

    device = FUSING

    def __init__(self) -> None:
        super().__init__()
        self.graph, self._nodes = native.Graph(), []  # type: ignore[var-annotated]

    def new(self, shape: tuple[int, ...], dtype: torch.dtype) -> Placeholder:
        self._nodes.append(np.zeros(math.prod(shape), np.int64))
        return super().new(shape, dtype)

    def read(self, x: Any) -> Scalars:
        """Its entries, without the batch axis. Writing to them writes the placeholder."""
        return Scalars(self.graph, self._nodes[x.number].reshape(x.shape[1:]))

    def _entries(self, x: Any) -> np.ndarray:
        return self._nodes[x.number] if isinstance(x, Placeholder) else self.graph.constants(x.double().numpy()).ravel()

    def copy(self, source: Placeholder, start: int, target: Placeholder, to: int, count: int, repeat: int) -> None:
        part = self._nodes[source.number][start : start + count]
        self._nodes[target.number][to : to + count * repeat] = part.repeat(repeat)

    def sum(self, parts: Sequence[Placeholder], target: Placeholder) -> None:
        self._nodes[target.number][:] = self.graph.sum(np.concatenate([self._nodes[x.number] for x in parts]))

    def largest(self, x: Placeholder, target: Placeholder) -> None:
        maximum = functools.partial(self.graph.make, native.OPCODES["Max"])
        self._nodes[target.number][:] = functools.reduce(maximum, self._nodes[x.number].tolist())

    def select(self, mask: Placeholder, chosen: Any, other: Any, target: Placeholder) -> None:
        size = target.numel()
        operands = [self._entries(x).repeat(size // x.numel()) for x in (mask, chosen, other)]
        self._nodes[target.number][:] = self.graph.apply(native.OPCODES["Select"], operands)

    def run(
        self, code: Any, operands: Sequence[Any], indices: Sequence[Any], outputs: Sequence[Any], count: int
    ) -> None:
        rows = [self._entries(x).reshape(x.shape[1], -1) for x in operands]
        gathered = [
            np.broadcast_to(x, (count, x.shape[1])) if i is None else x[i.numpy()] for x, i in zip(rows, indices)
        ]
        for output, nodes in zip(outputs, self.graph.splice(code, gathered, count)):
            self._nodes[output.number][:] = nodes.ravel()

    def skip_unless(self, mask: Placeholder, section: Callable[[], object]) -> None:
        """Lanes cannot branch, so a section is computed in all of them."""
        section()


def fused(function: Callable[..., T], arguments: tuple[Any, ...], dtype: torch.dtype) -> T:
    """`function(*arguments, fuser)` on placeholders, recorded as one launch. Its arrays are bool, or of this dtype."""
    fuser, (given, outlines), inner = Fuser(), flatten(arguments), []
    for x in given:
        inner.append(fuser.new(x.shape, x.dtype))
        fuser.read(inner[-1])[...] = Scalars(fuser.graph, fuser.graph.inputs(x.shape[1:]))
    results, outlines = flatten(function(*unflatten(outlines, inner), fuser))
    unchanged = {x.number: outer for x, outer in zip(inner, given)}
    made = [y for y in results if y.number not in unchanged]
    program = Program(fuser.graph, *([fuser.read(x).nodes for x in arrays] for arrays in (inner, made)))
    outputs = iter(program([x.to(dtype).reshape(1, 1, -1) for x in given], [None] * len(given), 1, 1))
    arrays = [unchanged[y.number] if y.number in unchanged else next(outputs).to(y.dtype) for y in results]
    return unflatten(outlines, [x.reshape(*y.shape) for x, y in zip(arrays, results)])
