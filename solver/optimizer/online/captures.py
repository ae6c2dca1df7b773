"""Keeps a cost from changing its meaning while a smoother holds it.

A smoother copies the costs' auxiliary variables. It cannot copy what a residual reads from outside, so it watches that.
Only parameters, the leaves that require a gradient, are expected to change.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple, NoReturn, cast

import torch
from torch import Tensor

from solver import _torch
from solver._engine import COST, EagerKernel, Kernel, NativeKernel, Operands, by_cost
from solver._program import Observation, observe, record
from solver.core._planning.grouping import LARGE
from solver.geometry import Variable
from solver.geometry._parameter_view import is_parameter

_REMEDY = "Give it to the cost as an auxiliary variable, which the smoother copies"


def _version(tensor: Tensor) -> object:
    return None if tensor.is_inference() else _torch.version_of(tensor)


def same_values(a: Tensor, b: Tensor) -> bool:
    if (a.shape, a.dtype, a.layout) != (b.shape, b.dtype, b.layout):
        return False
    if a.layout is not torch.strided:
        a, b = (x.detach().to_sparse().coalesce() for x in (a, b))
        return same_values(a.indices(), b.indices()) and same_values(a.values(), b.values())
    return torch.equal(a, b) or torch.allclose(a, b, 0, 0, equal_nan=True)


class _Seen(NamedTuple):
    tensor: Tensor
    version: object
    copy: Tensor | None  # Of a small or sparse tensor, since a write through NumPy leaves the version as it was.

    @staticmethod
    def of(tensor: Tensor) -> _Seen:
        is_large = tensor.layout is torch.strided and tensor.numel() > LARGE
        return _Seen(tensor, _version(tensor), None if is_large else tensor.detach().clone())

    def still(self, tensor: Tensor) -> bool:
        if is_parameter(tensor) and is_parameter(self.tensor):
            return tensor is self.tensor
        if tensor is not self.tensor and (tensor.requires_grad or self.tensor.requires_grad):
            return False
        if self.copy is None:
            alike = tensor.shape == self.tensor.shape and tensor.data_ptr() == self.tensor.data_ptr()
            return alike and (type(self.version) is not int or _version(tensor) == self.version)
        return same_values(tensor, self.copy)

    def renewed(self) -> _Seen:
        """With a parameter's present value, which it must keep if it is frozen."""
        return _Seen.of(self.tensor) if is_parameter(self.tensor) and _version(self.tensor) != self.version else self


class _Reads(NamedTuple):
    """What a residual reads from outside."""

    captured: tuple[Tensor, ...]
    constants: object  # Its program or its tape, which holds the Python numbers and arrays.
    steering: list[Tensor]  # Copies of the parameters whose values it may have read into Python, and so into its tape.

    @staticmethod
    def of_program(kernel: NativeKernel) -> _Reads:
        codes = [kernel.program(kind).code for kind in ("linearize", COST)]
        return _Reads(kernel.captured, [(code.instructions.tobytes(), code.constants.tobytes()) for code in codes], [])

    @staticmethod
    def of_run(run: Observation) -> _Reads:
        steering = [x.detach().clone() for x in run.captured if run.reads_values and is_parameter(x)]
        return _Reads(run.captured, run.key, steering)


def _rerun(kernel: EagerKernel, operands: Operands) -> Callable[[], Observation]:
    """Runs an eager residual on the inputs that its first cost has now. What it does may depend on their values, so
    only runs on the same inputs can be compared."""
    inputs = [operands.zeros(kernel.function.dof)[:, 0], *[x.detach() for x in operands.first_cost()]]
    if kernel.mapping is not by_cost:
        inputs = [x[:1] for x in inputs]
    elif kernel.expands:
        inputs = [x.expand(operands.batch, *x.shape[1:]) for x in inputs]
    return functools.partial(observe if _torch.MISSING else record, functools.partial(kernel.function.terms, 1), inputs)


class Watch:
    """What the costs of one table read, besides their copied data, when the first of them was solved."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._first: _Reads | None = None
        self._seen: list[_Seen] = []  # Of its captured tensors.
        self._rerun: Callable[[], Observation] | None = None  # Of a residual that has run eagerly.

    def check(
        self,
        kernel: Kernel,
        operands: Callable[[], Operands],
        sources: Callable[[], Iterable[Variable]],
        again: Callable[[], Kernel],
    ) -> None:
        """`sources` gives the variables from which unknowns have entered, and `again` runs the residual once more."""
        rerun, first = self._rerun, self._first
        if rerun is None and isinstance(kernel, EagerKernel):
            rerun, first = _rerun(kernel, operands()), None
        reads = _Reads.of_run(rerun()) if rerun else _Reads.of_program(cast(NativeKernel, kernel))
        if first is None:
            if kernel.captured:
                self._check_unknowns(kernel, sources(), again)
            self._seen = [_Seen.of(tensor) for tensor in reads.captured]
        elif len(reads.captured) != len(self._seen) or not all(map(_Seen.still, self._seen, reads.captured)):
            self._refuse("a tensor")
        elif reads.constants != first.constants and all(map(same_values, reads.steering, first.steering)):
            self._refuse("a number, a flag or an array")
        self._first, self._rerun, self._seen = reads, rerun, [seen.renewed() for seen in self._seen]

    def _refuse(self, what: str) -> NoReturn:
        raise ValueError(
            f"Cost {self._name!r} reads {what} from outside that has changed since the cost entered, which would "
            f"change the past. {_REMEDY}. Only a parameter, which requires a gradient, may change. Call .eval() on a "
            "module before its first cost, since in training mode it may update its buffers."
        )

    def _check_unknowns(self, kernel: Kernel, sources: Iterable[Variable], again: Callable[[], Kernel]) -> None:
        """A residual may also capture the tensor from which a variable started. Only an alias tells the two apart."""
        captured = {id(tensor) for tensor in kernel.captured}
        if not (suspects := {v: v.tensor for v in sources if id(v.tensor) in captured}):
            return
        try:
            for variable, tensor in suspects.items():
                variable.tensor = tensor.detach()
            culprits = [v for tensor in again().captured for v in suspects if v.tensor is tensor]
        finally:
            for variable, tensor in suspects.items():
                variable.tensor = tensor
        if culprits:
            raise ValueError(
                f"Cost {self._name!r} reads the unknown {culprits[0].name!r} from outside, and would only ever see "
                "its starting value. Make it one of the cost's optimisation variables."
            )

    @property
    def has_parameters(self) -> bool:
        return any(is_parameter(seen.tensor) for seen in self._seen)

    def check_detachable(self) -> None:
        if any(seen.tensor.grad_fn is not None for seen in self._seen):
            raise ValueError(
                f"Cost {self._name!r} reads a computed tensor from outside, whose graph detach() cannot cut. "
                f"{_REMEDY} and cuts, or compute it within the residual."
            )
