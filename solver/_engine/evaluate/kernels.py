"""Chooses, at every call, how a residual function runs: as programs where that is provably right, else eagerly."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch

from solver import _program as program
from solver import _torch
from solver._missing import warn_not_built

from ..context import apart_from_hooks, ordinary, overwrites_saved
from ..plan import Operands, ResidualFunction
from . import mapping
from .batch import is_independent, whole_batch
from .eager import EagerKernel, as_leaves
from .native import NativeKernel
from .second_derivatives import can_push_forward, hides_dependence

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
    if guarded and guarded[0] == operands.form() and guarded[1]():
        return replace(guarded[2], extras=_extras(guarded[2].captured, like))
    kernel = _choose(function, operands, native, inference, order)
    if function.pure and isinstance(kernel, NativeKernel):
        function.cache[key] = kernel
    elif function.guard and guarded is not None and isinstance(kernel, NativeKernel):
        terms = partial(function.terms, order)
        holds = function.guard(terms, _first_instance(function, operands), kernel.captured)
        function.cache["guarded", key] = holds and (operands.form(), holds, replace(kernel, extras=()))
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
    return tuple([program.as_operand(ordinary(c), like.dtype).to(like.device).reshape(1, 1, -1) for c in captured])


def _record(function: ResidualFunction, inputs: list[torch.Tensor], order: int) -> program.Recording:
    """A failed guard runs the function twice, so one that has guards of its own is checked only against those."""
    guards = function.cache.get(("guards", order), function.last_guards.get(order))
    recording = program.record(partial(function.terms, order), inputs, guards, function.part)
    function.cache["guards", order] = function.last_guards[order] = recording.guards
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
    if run and run.differentiated:
        function = _with_autograd(function, run)
    whole = whole_batch(function, operands, run, order)
    if whole or run is None or any(y.shape[0] != 1 for y in run.outputs):
        # A guarded run would not check its indices.
        function.cache["guards", order] = function.last_guards[order] = None
        reason, expands = whole or ("it only works on the whole batch", False)
        opaque, captured = function.own_jacobians and (run is None or run.reads_values), run.captured if run else ()
        inference = inference or any(c.is_inference() for c in captured)
        kernel = EagerKernel(function, mapping.by_cost, reason, captured, inference, opaque=opaque)
        kernel = replace(kernel, random=bool(run and run.random), may_couple=whole is not None, expands=expands)
        return _probed(kernel, operands, run)

    if not isinstance(run, program.Recording):
        reason = f"torch {torch.__version__} cannot be traced" if native else "residual programs are switched off"
    elif not program.available(like.device):
        reason = f"this build has no interpreter for {like.device.type} tensors"
        if like.is_cpu:
            warn_not_built()
    else:
        try:
            converts = like.dtype if any(x.dtype is not like.dtype for x in operands.tensors) else None
            return NativeKernel(program.lower(run), run.captured, _extras(run.captured, like), converts)
        except program.Unsupported as obstacle:
            reason = str(obstacle)

    inference = inference or any(c.is_inference() for c in run.captured)
    opaque = function.own_jacobians and run.reads_values
    kernel = EagerKernel(
        function, mapping.by_instance, reason, run.captured, inference, opaque=opaque, random=run.random
    )
    # What a function that reads values does for one instance says nothing about the next, so it is never mapped.
    # Nor is one with side effects, the only other obstacle, which under vmap can crash the process.
    if run.reads_values or (run.obstacle and not (run.random or run.custom_backward)):
        return _probed(kernel, operands, run)
    key = (run.key, operands.batch > 1, [x.requires_grad for x in (*run.captured, *operands.tensors)])
    known = function.cache.get("eager")
    if known is None or known[0] != key:
        kernel = _probed(replace(kernel, mapping=_fastest_mapping(kernel, operands, run)), operands, run)
        known = function.cache["eager"] = (key, kernel.mapping, kernel.pushes, kernel.twice, kernel.overwrites)
    return replace(kernel, mapping=known[1], pushes=known[2], twice=known[3], overwrites=known[4])


def _with_autograd(function: ResidualFunction, run: program.Observation) -> ResidualFunction:
    """A function that calls `torch.autograd.grad` needs a graph even where the solve does not."""
    if torch.is_grad_enabled() and not run.differentiated.isdisjoint(map(id, run.captured)):
        raise ValueError(
            "A residual calls torch.autograd.grad in a tensor that it captures. The solution depends on that tensor "
            "too, so the derivative would pass through the solve. Pass the tensor as an argument or an auxiliary "
            "variable."
        )
    return replace(function, terms=partial(program.with_autograd, function.terms, run.captured))


def _fastest_mapping(kernel: EagerKernel, operands: Operands, run: program.Observation) -> mapping.Mapping:
    """Under vmap each instance is alone by construction. In one large batch, the function's structure must show it."""
    operands = operands.elements(0, 2)
    if not run.custom_backward:
        with suppress(Exception), torch.no_grad():  # A checkpoint fails under vmap only in the backward pass.
            replace(kernel, mapping=mapping.vectorised, overwrites=True, pushes=False).gradient(operands)
            return mapping.vectorised
    return mapping.stacked if is_independent(kernel.function, operands) else mapping.by_instance


def _probed(kernel: EagerKernel, operands: Operands, run: program.Observation | None) -> EagerKernel:
    """The kernel, with the fields set that say where autograd falls short on its function."""
    if kernel.function.pure:
        return kernel
    operands = kernel.sample(operands)
    with torch.enable_grad():
        if run is None or run.may_write:
            delta, learned = operands.zeros(kernel.function.dof).requires_grad_(), as_leaves(operands)
            kernel = replace(kernel, overwrites=overwrites_saved(partial(kernel.terms, 1, delta, learned)))
        pushes = can_push_forward(graph := kernel.near(operands, 0))
        twice = pushes and not hides_dependence(graph, partial(kernel.near, operands))
    numeric = []
    if kernel.opaque and torch.is_grad_enabled():
        numeric, unknowns = kernel.disconnected_inputs(operands), len(kernel.function.dofs)
        if in_torch := set(range(unknowns)).difference(numeric):  # The error's Jacobian may still come from outside.
            twice &= in_torch.isdisjoint(kernel.disconnected_inputs(operands, unknowns, slope=True))
    return replace(kernel, pushes=pushes, twice=twice, numeric_inputs=tuple(numeric))
