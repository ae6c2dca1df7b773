"""Chooses, at every call, how a residual function runs: as programs where that is provably right, else eagerly."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import torch

from solver import _program as program
from solver import _torch
from solver._missing import warn_not_built

from ..context import apart_from_hooks, ordinary, overwrites_saved
from ..plan import ERROR, Operands, ResidualFunction
from . import mapping
from .derivatives import twice_differentiable
from .eager import EagerKernel
from .native import NativeKernel

Kernel = NativeKernel | EagerKernel


def bind(function: ResidualFunction, operands: Operands, *, native: bool, inference: bool, order: int = 1) -> Kernel:
    """A kernel for the function as it behaves now. Without `native`, nothing is traced.

    `inference` says that the caller was in inference mode. A function with its own Jacobians is traced to the given
    `order`; any other is right to the second.
    """
    like = operands.tensors[0]
    key = (like.dtype, like.device, program.available(like.device), native, order)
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
        holds = function.guard(terms, _first_instance(function, operands), kernel.captured, operands.batch)
        function.cache["guarded", key] = holds and (operands.batch, holds, replace(kernel, extras=()))
    return kernel


def eager_jacobian(function: ResidualFunction, operands: Operands) -> torch.Tensor:
    """The (batch, count, dim, dof) Jacobian of a function that is differentiated once, and so is not worth mapping."""
    with apart_from_hooks():
        kernel = _probed(EagerKernel(function, mapping.by_cost, "it is evaluated once"), operands, None)
        return kernel.linearize(operands)[1]


def _first_instance(function: ResidualFunction, operands: Operands) -> list[torch.Tensor]:
    return [operands.tensors[0].new_zeros(1, function.dof), *operands.first()]


def _extras(captured: tuple[torch.Tensor, ...], like: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Made at each call, since a converted copy would go stale, and a graph would be freed."""
    return tuple([ordinary(c).to(like).reshape(1, 1, -1) for c in captured])


def _record(function: ResidualFunction, inputs: list[torch.Tensor], order: int) -> program.Recording:
    """A failed guard runs the function twice, so the function is checked only against its own guards."""
    guards = function.cache.get(("guards", order))
    recording = program.record(partial(function.terms, order), inputs, guards, function.part)
    function.cache["guards", order] = recording.guards
    return recording


def _choose(function: ResidualFunction, operands: Operands, native: bool, inference: bool, order: int) -> Kernel:
    like, inputs = operands.tensors[0], _first_instance(function, operands)
    if native and _torch.MISSING:
        _torch.warn_unsupported()
    run: program.Observation | None
    try:
        if native and not _torch.MISSING:
            run = _record(function, inputs, order)
        else:
            run = program.observe(partial(function.terms, order), inputs)
    except Exception:
        if operands.batch == 1:
            raise
        run = None  # If the whole batch fails as well, the user sees that error.
    if run is None or any(y.shape[0] != 1 for y in run.outputs) or _heeds_position(function, operands, run):
        opaque = function.own_jacobians and (run is None or run.reads_values)
        reason = "it only works on the whole batch"
        return _probed(
            EagerKernel(function, mapping.by_cost, reason, inference=inference, opaque=opaque), operands, run
        )

    if not isinstance(run, program.Recording):
        reason = f"torch {torch.__version__} cannot be traced" if native else "residual programs are switched off"
    elif not program.available(like.device):
        reason = f"this build has no interpreter for {like.device.type} tensors"
        if like.is_cpu:
            warn_not_built()
    else:
        try:
            return NativeKernel(program.lower(run), run.captured, _extras(run.captured, like))
        except program.Unsupported as obstacle:
            reason = str(obstacle)

    inference = inference or any(c.is_inference() for c in run.captured)
    opaque = function.own_jacobians and run.reads_values
    kernel = EagerKernel(function, mapping.by_instance, reason, run.captured, inference, opaque=opaque)
    # What a function that reads values does for one instance says nothing about the next, so it is never mapped.
    # Nor is one with side effects, the only other obstacle, which under vmap can crash the process.
    if run.reads_values or (run.obstacle and not (run.random or run.custom_backward)):
        return _probed(kernel, operands, run)
    key = (run.key, operands.batch > 1, [x.requires_grad for x in run.captured])
    known = function.cache.get("eager")
    if known is None or known[0] != key:
        kernel = _probed(replace(kernel, mapping=_fastest_mapping(kernel, operands, run)), operands, run)
        known = function.cache["eager"] = (key, kernel.mapping, kernel.twice, kernel.overwrites)
    return replace(kernel, mapping=known[1], twice=known[2], overwrites=known[3])


def _fastest_mapping(kernel: EagerKernel, operands: Operands, run: program.Observation) -> mapping.Mapping:
    """The first mapping that runs, and that gives the first instance the result that it has alone."""

    def first_error(how: mapping.Mapping, operands: Operands) -> torch.Tensor:
        return replace(kernel, mapping=how).terms(1, operands.zeros(kernel.function.dof), operands)[ERROR][0, 0]

    alone = Operands(tuple(x[None] for x in operands.first()), (None,) * len(operands.tensors), 1, 1)
    operands = operands.elements(0, 2)
    for candidate in (mapping.stacked,) if run.custom_backward else (mapping.vectorised, mapping.stacked):
        try:
            with torch.no_grad():
                found = first_error(candidate, operands)
                if run.random or _close(found, first_error(mapping.by_instance, alone)):
                    return candidate
        except Exception:
            continue
    return mapping.by_instance


def _heeds_position(function: ResidualFunction, operands: Operands, run: program.Observation) -> bool:
    """Whether equal batch elements get different results, as from `x - captured[: len(x)]`, which also runs on one."""
    key, batch = (run.key, operands.batch), operands.batch
    if batch == 1 or function.pure or run.random:
        return False
    if function.cache.get("alike") == key and not any(batch in c.shape for c in run.captured):
        return False
    inputs = [x[None] for x in _first_instance(function, operands)]
    try:
        with torch.no_grad():
            errors = mapping.by_cost(partial(function.terms, 0), inputs, batch, 1)[ERROR]
    except Exception:  # The function only works on one element, and so will be given one at a time.
        errors = None
    if errors is not None and not _close(errors, errors[0]):
        return True
    function.cache["alike"] = key
    return False


def _close(found: torch.Tensor, expected: torch.Tensor) -> bool:
    slack = 1000 * torch.finfo(expected.dtype).eps * float(expected.nan_to_num(0, 0, 0).abs().max() + 1)
    return torch.allclose(found, expected, 0, slack, equal_nan=True)


def _probed(kernel: EagerKernel, operands: Operands, run: program.Observation | None) -> EagerKernel:
    """The kernel, with the fields set that say where autograd falls short on its function."""
    if kernel.function.pure:
        return kernel
    operands = kernel.sample(operands)
    with torch.enable_grad():
        delta = operands.zeros(kernel.function.dof).requires_grad_()
        if run is None or run.may_write:
            learned = operands._replace(tensors=tuple(x.detach().requires_grad_() for x in operands.tensors))
            kernel = replace(kernel, overwrites=overwrites_saved(partial(kernel.terms, 1, delta, learned)))
        twice = twice_differentiable(kernel.terms(1, delta, operands)[ERROR], delta)
    numeric = kernel.disconnected_inputs(operands) if kernel.opaque and torch.is_grad_enabled() else []
    return replace(kernel, twice=twice, numeric_inputs=tuple(numeric))
