"""Runs compiled programs, differentiably."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from solver import _cuda
from solver._messages import NO_FORWARD_MODE
from solver._program.extension import BUILT, native
from solver._program.placeholder import Placeholder
from solver._program.rows import device_index, sum_rows
from solver._program.scalars import ZERO, Scalars
from solver._program.table_gradients import Reads
from solver._program.tape import Unsupported
from solver._torch import may_be_in_forward_mode

if TYPE_CHECKING:
    from solver._cuda_native import Code


def available(device: torch.device) -> bool:
    """Whether programs can run on this device."""
    return BUILT and (device.type == "cpu" or _cuda.serves(device))


@contextmanager
def within_limits() -> Iterator[None]:
    try:
        yield
    except native.TooLarge as error:
        raise Unsupported(str(error)) from None


def tables_among(graph: native.Graph, operands: Sequence[np.ndarray]) -> tuple[int, ...]:
    return tuple([i for i, nodes in enumerate(operands) if nodes.size == 1 and graph.is_table(nodes.item())])


class Program:
    """Straight-line scalar code that runs on many instances at once. `Trace.compile` makes it.

    Attributes:
        code: The encoded instructions, constants and register count, as `csrc/program/instruction.h` defines them.
        size: The number of instructions, loads and stores included.
    """

    def __init__(
        self,
        graph: native.Graph,
        operands: Sequence[np.ndarray],
        outputs: Sequence[np.ndarray],
        *,
        sums: Sequence[int] = (),
    ) -> None:
        """`sums` marks the first outputs as gradients of operands, as `csrc/program/code.h` explains."""
        self._graph = graph
        self._operands = tuple(operands)
        self._outputs = tuple(outputs)
        self._shapes = [output.shape for output in outputs]
        self._adjoints: dict[tuple[tuple[int, ...], tuple[int, ...]], tuple[Program, dict[int, Reads]]] = {}
        self._on_device: dict[torch.device, Code] = {}
        self.code = graph.copy().assemble(operands, outputs, sums)
        self.size = self.code.size

    def is_zero(self, output: int) -> np.ndarray:
        """Which entries of an output are the constant 0."""
        return np.asarray(self._outputs[output] == ZERO)

    def __call__(
        self, operands: Sequence[Tensor], indices: Sequence[Tensor | None], batch: int, count: int
    ) -> tuple[Tensor, ...]:
        """Runs batch x count instances, and gives each output as a tensor of shape (batch, count, *its shape).

        Args:
            operands: Each of shape (batch or 1, n, ...), all float32 or all float64.
            indices: For each operand, the row of axis 1 that each of the `count` instances reads, or None if n is
                `count` or 1.
        """
        # Under forward-mode autograd the Function refuses a tangent, which running directly would silently drop.
        tangents = may_be_in_forward_mode() and not any(isinstance(x, Placeholder) for x in operands)
        if tangents or (torch.is_grad_enabled() and any(x.requires_grad for x in operands)):
            return _Run.apply(self, tuple(indices), batch, count, *map(saveable, operands))
        if not operands:
            raise ValueError("a program needs at least one operand, to take its dtype and device from")
        return self._evaluate(operands, indices, batch, count)

    def _evaluate(
        self, operands: Sequence[Tensor], indices: Sequence[Tensor | None], batch: int, count: int
    ) -> tuple[Tensor, ...]:
        outputs = tuple([operands[0].new_empty(batch, count, *shape) for shape in self._shapes])
        indices = [index if index is None else index.contiguous() for index in indices]
        self.launch([operand.contiguous() for operand in operands], indices, outputs, batch, count)
        return outputs

    def launch(
        self,
        operands: Sequence[Tensor],
        indices: Sequence[Tensor | None],
        outputs: Sequence[Tensor],
        batch: int,
        count: int,
    ) -> None:
        """Runs, queues or records it, without a graph. Operands and outputs are contiguous, and some may be bool."""
        if isinstance(like := outputs[0], Placeholder):
            like.recorder.run(self.code, operands, indices, outputs, count)
            return
        if not _cuda.serves(like.device):
            self.code.run(operands, indices, outputs, batch, count, torch.get_num_threads())
            return
        device = like.device
        if len(indices) != len(operands) or any(operand.ndim < 2 for operand in operands):
            raise ValueError("each operand needs a batch axis and a row axis, and an index or None")
        tables = [None if i is None else device_index(i, x.shape[1], device) for x, i in zip(operands, indices)]
        with _cuda.queue(device) as queue:
            if device not in self._on_device:
                self._on_device[device] = _cuda.extension().Code(queue, self.code)
            self._on_device[device].run(queue, operands, tables, outputs, batch, count)

    def pull_back(
        self,
        operands: Sequence[Tensor],
        indices: Sequence[Tensor | None],
        batch: int,
        count: int,
        cotangents: dict[int, Tensor],
        needed: Sequence[bool],
    ) -> list[Tensor | None]:
        """The gradients of the `needed` operands, given the cotangents of some outputs, by number. They are themselves
        differentiable."""
        gradients: list[Tensor | None] = [None] * len(needed)
        wanted = tuple([i for i, need in enumerate(needed) if need])
        if not (wanted and cotangents):
            return gradients
        adjoint, reads = self._adjoint(wanted, tuple(cotangents))
        parts = adjoint([*operands, *cotangents.values()], [*indices, *[None] * len(cotangents)], batch, count)
        addresses = dict(zip(reads, parts[len(wanted) :]))
        for i, part in zip(wanted, parts):
            if i in reads:
                gradients[i] = reads[i].gradient(part, addresses[i], operands[i].shape, indices[i])
            else:
                gradients[i] = _gather_gradient(part, operands[i].shape, indices[i])
        return gradients

    def _adjoint(self, wanted: tuple[int, ...], given: tuple[int, ...]) -> tuple[Program, dict[int, Reads]]:
        """The program from the operands and the cotangents of the `given` outputs to the `wanted` gradients, and the
        reads of each wanted table. For a table it gives their cotangents and, after all gradients, their addresses."""
        if (wanted, given) not in self._adjoints:
            graph = self._graph.copy()
            cotangents = [graph.inputs(self._shapes[j]) for j in given]
            pairing = Scalars(graph, _join(cotangents)) * Scalars(graph, _join([self._outputs[j] for j in given]))
            total, tables = pairing.sum().nodes, tables_among(graph, self._operands)
            found = {i: graph.reads_of(self._operands[i].item(), total) for i in wanted if i in tables}
            sources = [found[i][0] if i in found else self._operands[i] for i in wanted]
            with within_limits():
                gradient = graph.jacobian(total, _join(sources))[0]
                parts = graph.resolve(np.split(gradient, np.cumsum([x.size for x in sources])[:-1]), gradient[:0])
                reads = {i: Reads(part, *found[i][1:]) for i, part in zip(wanted, parts) if i in found}
                outputs = [reads[i].cotangents if i in reads else part for i, part in zip(wanted, parts)]
                outputs += [table.addresses for table in reads.values()]
                sums = [-1 if i in reads else i for i in wanted]
                self._adjoints[wanted, given] = (
                    Program(graph, [*self._operands, *cotangents], outputs, sums=sums),
                    reads,
                )
        return self._adjoints[wanted, given]


def _join(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([array.reshape(-1) for array in arrays])


def saveable(tensor: Tensor) -> Tensor:
    """Autograd refuses to save a tensor that was made in inference mode."""
    return tensor.clone() if tensor.is_inference() else tensor


class _Run(torch.autograd.Function):
    """The backward pass runs another program through this same function, which gives every order."""

    @staticmethod
    def forward(
        ctx: Any, program: Program, indices: tuple[Tensor | None, ...], batch: int, count: int, *operands: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*operands, *(index if index is None else saveable(index) for index in indices))
        ctx.call = program, batch, count
        return program._evaluate(operands, indices, batch, count)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        (program, batch, count), needed = ctx.call, ctx.needs_input_grad[4:]
        given = {j: cotangent for j, cotangent in enumerate(cotangents) if cotangent is not None}
        saved = ctx.saved_tensors if given else ()
        gradients = program.pull_back(saved[: len(needed)], saved[len(needed) :], batch, count, given, needed)
        return None, None, None, None, *gradients

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        raise NotImplementedError(NO_FORWARD_MODE)


def _gather_gradient(gradient: Tensor, shape: torch.Size, index: Tensor | None) -> Tensor:
    """Sums per-instance gradients, (batch, count, size), over the instances that read each row of an operand."""
    if shape[0] != gradient.shape[0]:
        gradient = gradient.sum(0, keepdim=True)
    if index is not None:
        gradient = sum_rows(gradient, index, shape[1])
    elif shape[1] != gradient.shape[1]:
        gradient = gradient.sum(1, keepdim=True)
    return gradient.reshape(shape)
