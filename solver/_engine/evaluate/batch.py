"""Finds whether a residual function may be run on each batch element apart."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from solver import _program as program

from ..plan import Operands, ResidualFunction
from .mapping import as_rows


class WholeBatch(NamedTuple):
    """Why a function must be given the whole batch, and whether it needs the shared inputs expanded to that."""

    reason: str
    expands: bool


def _orders(function: ResidualFunction, order: int) -> tuple[int, ...]:
    """Those at which the user's code differs."""
    return (0, order) if function.own_jacobians and order else (0,)


def _logs(function: ResidualFunction, inputs: Sequence[Tensor], order: int) -> list[program.CallLog] | None:
    """None if the function fails on these inputs."""
    try:
        return [program.CallLog(partial(function.terms, k), inputs) for k in _orders(function, order)]
    except Exception:
        return None


def _dependence(
    function: ResidualFunction, inputs: Sequence[Tensor], whole: list[program.CallLog], order: int
) -> program.Dependence | None:
    ones = _logs(function, [x[:1] for x in inputs], order)
    if ones is None or ones[0].outputs[0].shape[0] != 1:
        return program.Dependence("it only works on the whole batch")
    error, *jacobians = [program.dependence(*pair, len(inputs[0])) for pair in zip(ones, whole)]
    # Numeric Jacobians go on while any element needs a smaller step, which looks like mixing and is not.
    return error or next((found._replace(mixes=False) for found in jacobians if found), None)


def is_independent(function: ResidualFunction, operands: Operands) -> bool:
    """Whether each instance gets the result that it would get alone, when all are given as one batch."""
    size = operands.batch * operands.count
    if function.pure or size == 1:
        return True
    rows = as_rows([operands.zeros(function.dof), *operands.gathered()], operands.batch, operands.count)
    inputs = [x.expand(size, *x.shape[1:]) for x in rows]
    whole = _logs(function, inputs, 1)
    return whole is not None and _dependence(function, inputs, whole, 1) is None


def _on_batch(
    function: ResidualFunction, given: list[Tensor], order: int
) -> tuple[program.Dependence | None, bool] | None:
    """How a run on the whole batch depends on it, and whether shared inputs were expanded for that run. None if it
    fails. A dependence that expanding removes is an operation that does not broadcast, as `gather` does not."""
    first = None
    for expands in (False, True):
        inputs = [x.expand(len(given[0]), *x.shape[1:]) for x in given] if expands else given
        if whole := _logs(function, inputs, order):
            if (found := _dependence(function, inputs, whole, order)) is None:
                return None, expands
            first = first or (found, expands)
    return first


def check_packed(function: ResidualFunction, operands: Operands, batches: Sequence[int]) -> None:
    """Warns of a function that depends on the batch, where each element has its own graph and so no cost has a batch.

    `batches` holds each input's batch size. One cost is repeated to those sizes, which the function may rely on.
    """
    if function.pure or function.cache.get("packed") == batches:
        return
    function.cache["packed"] = batches
    given = [x.expand(batch, *x.shape[1:]) for x, batch in zip(operands.first(), batches)]
    # Only the error is judged, since numeric Jacobians go on while any element needs a smaller step.
    ran = _on_batch(function, [given[0].new_zeros(batches[0], function.dof), *given], 0)
    if ran and (found := ran[0]):
        function.warn(
            f"is evaluated on each batch element alone, since each has its own graph. But {found.reason}, so that "
            "differs from calling it on the whole batch. Pass what it needs of the batch as an auxiliary variable."
        )


def whole_batch(
    function: ResidualFunction, operands: Operands, run: program.Observation | None, order: int
) -> WholeBatch | None:
    """None if the function is to be run on each element apart. `run` is that on one instance, if it succeeded."""
    if function.pure or operands.batch == 1:
        return None
    key = (run and run.key, operands.form())
    known = function.cache.get(("batch", order))
    if known is None or known[0] != key or run is None or run.reads_values:
        known = function.cache["batch", order] = key, *_decide(function, operands, run, order)
    if known[2]:
        function.warn(known[2])
    return known[1]


def _decide(
    function: ResidualFunction, operands: Operands, run: program.Observation | None, order: int
) -> tuple[WholeBatch | None, str]:
    """The answer, and a warning if one is due."""
    given = [operands.tensors[0].new_zeros(operands.batch, function.dof), *operands.first_cost()]
    if (ran := _on_batch(function, given, order)) is None:
        if run is None or any(y.shape[0] != 1 for y in run.outputs):
            return WholeBatch("it only works on the whole batch", True), ""  # The user will see its error.
        return None, ""  # It only works on one element.
    found, expands = ran
    if found is None:
        # What a function does after it has read values may change with them, so its structure proves nothing.
        unproved = run is None or run.reads_values
        return WholeBatch(run and run.obstacle or "it only works on the whole batch", expands) if unproved else None, ""
    if found.for_one and run is not None:
        return None, (
            f"is evaluated on each batch element alone, because {found.reason}. That differs from calling it on the "
            "whole batch. Write it for a batch: keep axis 0, and use torch.where in place of a branch."
        )
    # Autograd shows whether the unknowns are among what is mixed, but not through Jacobians that the user states.
    return WholeBatch(found.reason, expands), coupling(found.reason) if found.mixes and function.own_jacobians else ""


def coupling(evidence: str) -> str:
    return (
        f"mixes batch elements: {evidence}. Each element is solved as a problem of its own, so the solution and its "
        "gradients are wrong if one's residual depends on another's unknowns. Put coupled unknowns in one batch "
        "element, or compute a statistic of the batch beforehand and pass it as an auxiliary variable."
    )
