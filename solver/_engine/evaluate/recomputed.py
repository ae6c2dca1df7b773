"""The backward pass of a linearisation by programs, which needs neither J nor its cotangent in memory.

A step's gradient is that of a scalar in which J occurs only times two vectors. Each such product is a directional
derivative of the residual, so one adjoint program finds the gradient from the group's own inputs.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from solver._program import Program, Trace, saveable
from solver._sparse import BlockJacobian, Cotangents, Pattern

from ..plan import ERROR, SCALE, Operands, Plan
from .native import program_of


class _Group(NamedTuple):
    trace: Trace
    unknowns: tuple[int, ...]  # The variable block of each of its first inputs.
    packed: bool  # The present costs of all batch elements run as one element.
    batch: int
    count: int  # type: ignore[assignment]
    span: slice  # Of the source's tensors: its operands, and then as many indices.


def _scalar(trace: Trace, dofs: tuple[int, ...], given: tuple[bool, ...]) -> Program:
    """One instance's share of the scalar that `Cotangents` stands for. After the trace's own operands it takes, for
    each vector that is given, the part of each unknown."""
    own = len(trace.inputs)
    trace = trace.with_inputs([(dof,) for _ in range(sum(given)) for dof in dofs])
    parts = iter(trace.inputs[own:])
    gradient, diagonal, step, adjoint = [np.concatenate([next(parts) for _ in dofs]) if x else None for x in given]
    delta, error, scale = trace.inputs[0], trace.outputs[ERROR][0], trace.scalars(trace.outputs[SCALE][0])
    residual, total = scale * trace.scalars(error), scale.lift(0)

    if diagonal is None:

        def along(vector: np.ndarray) -> Any:
            return scale * trace.scalars(trace.derivative_along(error, delta, vector))
    else:  # The diagonal takes all of J anyway.
        jacobian = scale[:, None] * trace.scalars(trace.jacobian(error, delta))
        total = (jacobian * jacobian * trace.scalars(diagonal)).sum().sum()

        def along(vector: np.ndarray) -> Any:
            return (jacobian * trace.scalars(vector)).sum()

    if gradient is not None:
        total = total + (along(gradient) * residual).sum()
    if step is not None and adjoint is not None:
        total = total - (along(adjoint) * (along(step) + residual)).sum()
    return trace.compile([total.nodes], zero=0)


@dataclass(frozen=True)
class Recomputed:
    """The `Source` of a problem whose groups are all programs."""

    pattern: Pattern
    dofs: tuple[int, ...]  # These two are of the variable blocks.
    parts: tuple[Callable[[Tensor], Tensor], ...]
    groups: tuple[_Group, ...]

    @staticmethod
    def of(plan: Plan, traces: Sequence[Trace], arguments: Sequence[Operands]) -> tuple[Recomputed, list[Any]]:
        """The source, and its tensors."""
        blocks, groups, tensors = plan.variable_blocks, [], list[Any]()
        for group, trace, operands in zip(plan.groups, traces, arguments):
            unknowns = tuple([source for source in group.sources if source < len(blocks)])
            span = slice(len(tensors), len(tensors) + 2 * len(operands.tensors))
            groups.append(_Group(trace, unknowns, group.presence is not None, operands.batch, operands.count, span))
            tensors += [x if x is None else saveable(x) for x in operands.tensors + operands.indices]
        dofs, parts = zip(*[(block.dof, block.part) for block in blocks])
        return Recomputed(plan.pattern, dofs, parts, tuple(groups)), tensors

    def _each(self, tensors: Sequence[Any]) -> Iterator[tuple[_Group, Sequence[Tensor], Sequence[Tensor | None]]]:
        for group in self.groups:
            own = tensors[group.span]
            yield group, own[: len(own) // 2], own[len(own) // 2 :]

    def jacobian(self, tensors: Sequence[Any]) -> BlockJacobian:
        blocks = [
            program_of(group.trace, "linearize")(operands, indices, group.batch, group.count)[1]
            for group, operands, indices in self._each(tensors)
        ]
        return BlockJacobian(self.pattern, blocks)

    def pull_back(self, tensors: Sequence[Any], needed: Sequence[bool], given: Cotangents) -> list[Tensor | None]:
        vectors = [[part(x).contiguous() for part in self.parts] for x in given if x is not None]
        terms, one = tuple([x is not None for x in given]), vectors[0][0].new_ones(1, 1)
        gradients: list[Tensor | None] = []
        for group, operands, indices in self._each(tensors):
            dofs = tuple([self.dofs[block] for block in group.unknowns])
            program = program_of(group.trace, (dofs, terms), lambda: _scalar(group.trace, dofs, terms))  # noqa: B023
            parts = [vector[block] for vector, block in itertools.product(vectors, group.unknowns)]
            if group.packed:
                parts = [x.flatten(0, 1)[None] for x in parts]
            rows = [*indices, *list(indices[: len(dofs)]) * len(vectors)]
            gradients += program.pull_back(
                [*operands, *parts], rows, group.batch, group.count, {0: one}, needed[group.span]
            )
        return gradients
