"""Chooses, at every call, how a routine runs: as residual programs where that is provably right, else eagerly."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import torch

from solver import _program as program
from solver._missing import warn_not_built

from ..context import ordinary, overwrites_saved
from ..plan import ERROR, Operands, ResidualFunction
from . import mapping
from .derivatives import twice_differentiable
from .eager import EagerKernel
from .native import NativeKernel

Kernel = NativeKernel | EagerKernel


def bind(function: ResidualFunction, operands: Operands, *, native: bool, inference: bool, order: int = 1) -> Kernel:
    """A kernel for the routine as it behaves now. `inference`: the caller was in inference mode. A routine with its own
    Jacobians is traced to the given `order`; any other is right to the second."""
    like = operands.tensors[0]
    key = (like.dtype, like.device, native, order)
    if function.pure and key in function.cache:
        return function.cache[key]
    guarded = function.cache.get(("guarded", key), ())  # None once it has proved impossible to guard.
    if guarded and guarded[0] == operands.batch and guarded[1]():
        return replace(guarded[2], extras=_extras(guarded[2].captured, like))
    kernel = _choose(function, operands, native, inference, order)
    if function.pure and isinstance(kernel, NativeKernel):
        function.cache[key] = kernel
    elif function.guard and guarded is not None and isinstance(kernel, NativeKernel):
        terms = partial(function.terms, order)
        holds = function.guard(terms, _first(function, operands), kernel.captured, operands.batch)
        function.cache["guarded", key] = holds and (operands.batch, holds, replace(kernel, extras=()))
    return kernel


def _first(function: ResidualFunction, operands: Operands) -> list[torch.Tensor]:
    return [operands.tensors[0].new_zeros(1, function.dof), *operands.first()]


def _extras(captured: tuple[torch.Tensor, ...], like: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Made at each call, since a converted copy would go stale, and a graph would be freed."""
    return tuple(ordinary(c).to(like).reshape(1, 1, -1) for c in captured)


def _record(function: ResidualFunction, operands: Operands, order: int) -> program.Recording:
    """A wrong guess runs the function twice, so the function is compared only with its own past."""
    path = function.cache.get(("path", order))
    recording = program.record(partial(function.terms, order), _first(function, operands), path)
    function.cache["path", order] = recording.path
    return recording


def _choose(function: ResidualFunction, operands: Operands, native: bool, inference: bool, order: int) -> Kernel:
    like = operands.tensors[0]
    try:
        recording = _record(function, operands, order)
    except Exception:
        if operands.batch == 1:
            raise
        recording = None  # If the whole batch fails as well, the user sees that error.
    if (
        recording is None
        or any(y.shape[0] != 1 for y in recording.outputs)
        or _heeds_position(function, operands, recording)
    ):
        opaque = function.own_jacobians and (recording is None or recording.reads_values)
        reason = "it only works on the whole batch"
        whole = EagerKernel(function, mapping.by_cost, reason, inference=inference, opaque=opaque)
        return _probed(whole, operands, recording)

    if not native:
        reason = "residual programs are switched off"
    elif not program.available(like.device):
        reason = f"this build has no interpreter for {like.device.type} tensors"
        if like.is_cpu:
            warn_not_built()
    else:
        try:
            return NativeKernel(program.lower(recording), recording.captured, _extras(recording.captured, like))
        except program.Unsupported as obstacle:
            reason = str(obstacle)

    inference = inference or any(c.is_inference() for c in recording.captured)
    opaque = function.own_jacobians and recording.reads_values
    kernel = EagerKernel(function, mapping.by_instance, reason, recording.captured, inference, opaque=opaque)
    # What a function that reads values does for one instance says nothing about the next, so it is never mapped.
    # Nor is one with side effects, the only other obstacle, which under vmap can crash the process.
    if recording.reads_values or (recording.obstacle and not (recording.random or recording.custom_backward)):
        return _probed(kernel, operands, recording)
    key = (recording.key, operands.batch > 1, [x.requires_grad for x in recording.captured])
    known = function.cache.get("eager")
    if known is None or known[0] != key:
        kernel = _probed(replace(kernel, mapping=_fastest_mapping(kernel, operands, recording)), operands, recording)
        known = function.cache["eager"] = (key, kernel.mapping, kernel.twice, kernel.overwrites)
    return replace(kernel, mapping=known[1], twice=known[2], overwrites=known[3])


def _fastest_mapping(kernel: EagerKernel, operands: Operands, recording: program.Recording) -> mapping.Mapping:
    """The first mapping that runs, and that gives the first instance the result that it has alone."""
    operands = operands.elements(0, 2)
    for candidate in (mapping.stacked,) if recording.custom_backward else (mapping.vectorised, mapping.stacked):
        try:
            with torch.no_grad():
                found = replace(kernel, mapping=candidate).terms(1, operands.zeros(kernel.function.dof), operands)
        except Exception:
            continue
        if recording.random or _close(found[ERROR][0, 0], recording.outputs[ERROR][0]):
            return candidate
    return mapping.by_instance


@torch.no_grad()
def _heeds_position(function: ResidualFunction, operands: Operands, recording: program.Recording) -> bool:
    """Whether equal batch elements get different results, as from `x - captured[: len(x)]`, which also runs on one."""
    key, batch = (recording.key, operands.batch), operands.batch
    if batch == 1 or function.pure or recording.random:
        return False
    if function.cache.get("alike") == key and not any(batch in c.shape for c in recording.captured):
        return False
    inputs = [x[None] for x in _first(function, operands)]
    try:
        errors = mapping.by_cost(partial(function.terms, 0), inputs, batch, 1)[ERROR]
    except Exception:  # It only works on one element, and so will be given one at a time.
        errors = None
    if errors is not None and not _close(errors, errors[0]):
        return True
    function.cache["alike"] = key
    return False


def _close(found: torch.Tensor, expected: torch.Tensor) -> bool:
    slack = 1000 * torch.finfo(expected.dtype).eps * float(expected.nan_to_num(0, 0, 0).abs().max() + 1)
    return torch.allclose(found, expected, 0, slack, equal_nan=True)


def _probed(kernel: EagerKernel, operands: Operands, recording: program.Recording | None) -> EagerKernel:
    """The kernel, knowing where autograd falls short on it."""
    if kernel.function.pure:
        return kernel
    operands = kernel.sample(operands)
    with torch.enable_grad():
        delta = operands.zeros(kernel.function.dof).requires_grad_()
        if recording is None or recording.writes:
            learned = operands._replace(tensors=tuple(x.detach().requires_grad_() for x in operands.tensors))
            kernel = replace(kernel, overwrites=overwrites_saved(partial(kernel.terms, 1, delta, learned)))
        twice = twice_differentiable(kernel.terms(1, delta, operands)[ERROR], delta)
    blind = kernel.unseen(operands) if kernel.opaque and torch.is_grad_enabled() else []
    return replace(kernel, twice=twice, blind=tuple(blind))
