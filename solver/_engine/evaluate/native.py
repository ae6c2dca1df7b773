"""A routine run as residual programs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from solver._program import ZERO, Program, Trace, Unsupported, as_operand

from ..plan import COST, ERROR, SCALE, Operands

_LONGEST = 100_000  # Instructions. This also leaves room for the programs that are derived from it.
_ROUNDING = 4  # Epsilons. Composing two poses, and comparing the result with them, leaves this much.


def _outputs(trace: Trace, kind: int | str) -> list[np.ndarray]:
    if isinstance(kind, int):
        return [trace.outputs[kind][0, ...]]
    delta = trace.inputs[0]
    if kind == "linearize":
        error, scale = trace.outputs[ERROR][0], trace.outputs[SCALE][0]
        jacobian = trace.multiply(scale[:, None], trace.jacobian(error, delta))
        return [trace.multiply(scale, error), jacobian]
    if kind == "gradient":
        return [trace.jacobian(trace.outputs[COST], delta)[0]]
    return [_hessian(trace, trace.outputs[COST])]


def _hessian(trace: Trace, scalar: np.ndarray) -> np.ndarray:
    hessian = trace.jacobian(trace.jacobian(scalar, trace.inputs[0])[0], trace.inputs[0])
    # Mirroring one triangle makes the other dead code, and the result exactly symmetric.
    return np.where(np.tri(len(hessian), dtype=bool), hessian, hessian.T)


def _error_hessian(trace: Trace) -> Program:
    """Of multipliersᵀ error. It takes the multipliers after the trace's own operands."""
    trace = trace.with_inputs([(error := trace.outputs[ERROR][0]).shape])
    pairing = (trace.scalars(trace.inputs[-1]) * trace.scalars(error)).sum()
    return trace.compile([_hessian(trace, pairing.nodes)], zero=0)


def program_of(trace: Trace, kind: Any, make: Callable[[], Program] | None = None) -> Program:
    """The program for one of the `Terms` or a derivative, or else the one that `make` gives. It is made once."""
    if kind not in trace.derived:
        trace.derived[kind] = make() if make else trace.compile(_outputs(trace, kind), zero=0)
    return trace.derived[kind]


def _is_affine(trace: Trace) -> bool:
    delta, error = trace.inputs[0], trace.outputs[ERROR][0]
    if (trace.multiply(trace.outputs[SCALE][0], error) != error).any():  # It has a robust loss.
        return False
    try:
        return all((trace.jacobian(row, delta) == ZERO).all() for row in trace.jacobian(error, delta))
    except Unsupported:
        return False


def _beyond_round_off(trace: Trace, unknowns: int, epsilon: float) -> Program:
    """Zero if each error is within what rounding the stored unknowns can make of it, to first order, and the cost,
    its curvature and a robust loss's weights are finite."""
    error, scale, cost = [trace.scalars(trace.outputs[term].ravel()) for term in (ERROR, SCALE, COST)]
    stored = trace.scalars(np.concatenate([x.ravel() for x in trace.inputs[1 : 1 + unknowns]]))
    slopes = trace.scalars(trace.jacobian(error.nodes, stored.nodes))
    noise, curvature = _ROUNDING * epsilon * abs(slopes * stored).sum(), (slopes * slopes).sum()  # By row.
    within = (abs(error) <= noise) & (noise + curvature + abs(scale) + abs(cost) < np.inf)
    return trace.compile([((~within).sum() > 0).nodes], zero=0)


@dataclass(frozen=True)
class NativeKernel:
    trace: Trace
    captured: tuple[Tensor, ...]
    extras: tuple[Tensor, ...]  # The captured tensors as operands.
    converts_to: torch.dtype | None = None  # The program's dtype, if some operand has another.

    def __post_init__(self) -> None:
        if (size := self.program("linearize").size) > _LONGEST:
            raise Unsupported(f"its Jacobian takes {size} instructions, which torch's own kernels run faster")

    def program(self, kind: int | str) -> Program:
        return program_of(self.trace, kind)

    def _in_float64(self, dtype: torch.dtype) -> Trace:
        """The trace for programs that run in float64, on operands of this dtype."""
        return self.trace.widened if dtype is torch.float32 else self.trace

    def hessian_program(self, dtype: torch.dtype) -> Program:
        """For operands of this dtype. It runs in float64."""
        return program_of(self._in_float64(dtype), "hessian")

    def double(self) -> NativeKernel:
        """A float32 kernel for float64 values. One with tables still computes in float32, which copies none."""
        if self.trace.tables:
            return replace(self, converts_to=torch.float32)
        extras = tuple([x.double() for x in self.extras])
        return replace(self, trace=self.trace.widened, extras=extras, converts_to=torch.float64)

    def arguments(self, operands: Operands) -> Operands:
        """What its programs take."""
        tensors, dtype = operands.tensors, self.converts_to
        if not (self.extras or dtype):
            return operands
        if dtype:
            tensors = tuple([x if x.dtype is dtype else as_operand(x, dtype) for x in tensors])
        indices = operands.indices + (None,) * len(self.extras)
        return Operands(tensors + self.extras, indices, operands.batch, operands.count)

    def _run(self, kind: int | str, operands: Operands) -> tuple[Tensor, ...]:
        outputs = self.program(kind)(*self.arguments(operands))
        return tuple([y.to(operands.tensors[0].dtype) for y in outputs]) if self.converts_to else outputs

    def value(self, term: int, operands: Operands) -> Tensor:
        return self._run(term, operands)[0]

    def linearize(self, operands: Operands) -> tuple[Tensor, ...]:
        return self._run("linearize", operands)

    def gradient(self, operands: Operands) -> Tensor:
        return self._run("gradient", operands)[0]

    def hessian(self, operands: Operands) -> Tensor:
        tensors, indices, batch, count = self.arguments(operands)
        return self.hessian_program(tensors[0].dtype)([x.double() for x in tensors], indices, batch, count)[0]

    def error_hessian(self, operands: Operands, multipliers: Tensor) -> Tensor:
        tensors, indices, batch, count = self.arguments(operands)
        trace = self._in_float64(tensors[0].dtype)
        program = program_of(trace, "error's hessian", lambda: _error_hessian(trace))
        return program([x.double() for x in (*tensors, multipliers)], (*indices, None), batch, count)[0]

    def beyond_round_off(self, operands: Operands, unknowns: int) -> Tensor:
        """(batch, count): zero for the instances whose error is round-off. Its first inputs are so many unknowns."""
        epsilon = torch.finfo(operands.tensors[0].dtype).eps
        program = program_of(
            self.trace, ("round-off", unknowns, epsilon), lambda: _beyond_round_off(self.trace, unknowns, epsilon)
        )
        return program(*self.arguments(operands))[0]

    @property
    def affine(self) -> bool:
        """Whether its Hessian is JᵀJ, or for a constraint zero, whatever the values."""
        if "affine" not in self.trace.derived:
            self.trace.derived["affine"] = _is_affine(self.trace)
        return self.trace.derived["affine"]

    def ignored(self, dofs: Sequence[int]) -> list[int]:
        zero = np.split(self.program("linearize").is_zero(1).all(0), np.cumsum(dofs)[:-1])
        return [i for i, columns in enumerate(zero) if columns.all()]

    def explain(self) -> str:
        return f"native: a program of {self.program('linearize').size} instructions"
