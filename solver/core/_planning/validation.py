"""Finds the mistakes that would otherwise give a wrong answer in silence: in a cost at its first evaluation, and in the
unknowns' values and the eager kernels at each."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import suppress

import torch
from torch import Tensor

from solver._engine import ERROR, SCALE, EagerKernel, Problem, Values
from solver._messages import caller
from solver.geometry import Manifold, switches

from ..array import Array
from ..cost_function import CostFunction, common_batch
from ..cost_weight import CostWeight
from ..robust_cost_function import RobustCostFunction
from .layout import Layout
from .stack import Stack


def validate(layout: Layout, problem: Problem, values: Values) -> None:
    for p, (manifolds, pool, x) in enumerate(zip(layout.manifolds, layout.pools, values)):
        if manifolds.retraction and layout.groups and not (manifolds.reported or layout.untouched.covers(p)):
            manifolds.reported = _warn_if_off_manifold(manifolds.maps.prototype, pool, x)
    for g, group in enumerate(layout.groups):
        members, kernel = group.members, problem.kernels[g]
        for fault in _faults(kernel) if isinstance(kernel, EagerKernel) else ():
            if fault not in group.warned:
                group.warned.add(fault)
                warnings.warn(f"Cost {members.costs[0].name!r} {fault}", stacklevel=caller())
        if members.builtin or group.validated:
            continue
        _check_outside_reads(layout, problem, values, g)
        group.validated = True
        cost, residual = members.costs[0], group.residual
        if lost := problem.lost_derivative(g, values):
            warnings.warn(
                f"The Jacobian of cost {cost.name!r} is wrong: it {lost}. Or use autograd_mode='numeric'.",
                stacklevel=caller(),
            )
        if not residual.states_jacobians and _reweights(cost._innermost()):
            warnings.warn(
                f"The weight of cost {cost.name!r} depends on the error. The solver differentiates its weight_error, "
                "and ignores its weight_jacobians_and_error. Use a th.RobustCostFunction, or write jacobians().",
                stacklevel=caller(),
            )
        if residual.states_jacobians and _overrides_an_error(cost) and _states_another_error(problem, values, g):
            warnings.warn(
                f"Cost {cost.name!r} gives another error with its Jacobians than alone. Override error and jacobians "
                "in one class, where super().jacobians() is of the parent's error; and in a weight, both weight_error "
                "and weight_jacobians_and_error.",
                stacklevel=caller(),
            )
        if method := _ignored_override(cost):
            warnings.warn(
                f"The solver ignores {method} of cost {cost.name!r}, and applies its loss to the cost that it wraps. "
                "Override that cost's methods, or write a th.RobustLoss.",
                stacklevel=caller(),
            )
        with torch.no_grad():
            ignored = problem.ignored_inputs(g, values)
        for slot in ignored:
            warnings.warn(
                f"The Jacobian of cost {cost.name!r} for variable {members.slots[0][slot].name!r} is always zero. If "
                "the residual passes through NumPy, .item() or detach(), use autograd_mode='numeric' or write "
                "jacobians(); if it does not use the variable, remove that from the cost. DCEM needs no Jacobian.",
                stacklevel=caller(),
            )


def _faults(kernel: EagerKernel) -> Iterator[str]:
    """Those that can appear at any call, as when a module is put in training mode, or other data is learned."""
    if kernel.random:
        yield (
            "draws random numbers, so each evaluation sees another function, and the solve cannot find a "
            "minimum. A seed does not help, since like costs are evaluated together. Call .eval() on a module with "
            "dropout, or draw the numbers outside and pass them as an auxiliary variable."
        )
    if not (kernel.twice or kernel.opaque):
        yield (
            "uses an operation without a second derivative, such as a custom Function whose backward pass is not "
            "computed in torch from its saved inputs. "
            + ("" if kernel.pushes else "Its Jacobian takes a pass for each residual. ")
            + "Gradients through it use finite differences, which are wrong near kinks and to second order. Write "
            "that step in differentiable operations, or upgrade torch if the operation is torch's own."
        )


def _overrides_an_error(cost: CostFunction) -> bool:
    """Whether the cost or its weight replaces a method for its error that a parent had written."""
    parts = (cost._innermost(), "error", CostFunction), (cost.weight, "weight_error", CostWeight)
    return any(sum(name in vars(k) and k is not base for k in type(part).__mro__) > 1 for part, name, base in parts)


def _ignored_override(cost: CostFunction) -> str:
    """The method, if any, in which a subclass of a robust cost changes its results."""
    while isinstance(cost, RobustCostFunction):
        for name in ("weighted_error", "weighted_jacobians_error"):
            if getattr(type(cost), name) is not getattr(RobustCostFunction, name):
                return f"{type(cost).__name__}.{name}"
        cost = cost.cost_function
    return ""


@torch.no_grad()
def _states_another_error(problem: Problem, values: Values, g: int) -> bool:
    own = problem.evaluate(SCALE, values)[g] * problem.evaluate(ERROR, values)[g]
    return _differ(problem.linearize(values)[0][g], own)


def _differ(a: Tensor, b: Tensor) -> bool:
    return bool((a - b).norm() > torch.finfo(a.dtype).eps ** 0.5 * a.norm())


@torch.no_grad()
def _reweights(cost: CostFunction) -> bool:
    """Whether a user's weight does something else to a Jacobian than the derivative of what it does to the error."""
    weight = cost.weight
    own = getattr(weight.weight_jacobians_and_error, "__module__", "")
    if own.startswith("solver.") or any(isinstance(v, Array) for v in cost._all_variables()):
        return False
    like = cost._variables(True)[0].tensor
    error = like.new_ones(common_batch(list(cost._all_variables())), cost.dim())
    blocks = [like.new_ones(*error.shape, v.dof()) for v in cost._variables(True)]
    with suppress(Exception):  # This is only advice, and the solve makes no such calls for this cost.
        stated = weight.weight_jacobians_and_error(blocks, error.clone())[0][0][..., 0]
        return _differ(stated, torch.autograd.functional.jvp(lambda e: weight.weight_error(e.clone()), error, error)[1])
    return False


def _warn_if_off_manifold(element: Manifold, pool: Stack, values: Tensor) -> bool:
    """Inputs are not checked as they are given, and steps keep a value as far off its manifold as it starts."""

    def valid(x: Tensor) -> bool:
        rows = x.detach().flatten(0, 1)
        # NaN is reported as a failure.
        return element._check_tensor_impl(rows) or element._check_tensor_impl(rows[rows.flatten(1).isfinite().all(1)])

    if not switches._state.check[0] or valid(values):
        return False
    name = next(v.name for v, x in zip(pool.variables, values.split(pool.lengths, 1)) if not valid(x))
    kind = type(element).__name__
    warnings.warn(
        f"The value of {name!r} is not a valid {kind}, and a solve will not make it one. Build it with exp_map or from "
        f"a quaternion, or pass it through {kind}.normalize, as a start that is extrapolated from earlier "
        "solutions needs too.",
        stacklevel=caller(),
    )
    return True


def _check_outside_reads(layout: Layout, problem: Problem, values: Values, g: int) -> None:
    """A residual that reaches an unknown through a closure would see its starting value at every iteration."""
    captured = {id(tensor) for tensor in problem.kernels[g].captured}
    suspects = {v: v.tensor for v in layout.pool_of if id(v.tensor) in captured} if captured else {}
    if not suspects:
        return
    # It may just as well capture the tensor from which the variable started. Only an alias tells the two apart.
    try:
        for variable, tensor in suspects.items():
            variable.tensor = tensor.detach()
        again = Problem.bind(problem.plan, values, problem.data, None, native=False, inference=True).kernels[g]
        culprits = [v for v in suspects if any(v.tensor is tensor for tensor in again.captured)]
    finally:
        for variable, tensor in suspects.items():
            variable.tensor = tensor
    if culprits:
        raise ValueError(
            f"Cost {layout.members[g].costs[0].name!r} reads the optimisation variable {culprits[0].name!r} from "
            "outside, and would only ever see its starting value. Register it with the cost, and read it from "
            "err_fn's optim_vars or from the cost's own attribute."
        )
