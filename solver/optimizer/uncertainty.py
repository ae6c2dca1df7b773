"""The Gaussian around a solution, whose precision is AᵀA: samples from it, and blocks of its covariance."""

from __future__ import annotations

import warnings
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from solver import _sparse as sparse
from solver._engine import Conditioned, Model, covariance_blocks, samples, slope_at_solution, solving, to_device
from solver._messages import caller
from solver.core import Array
from solver.core import _access as access
from solver.core._planning.layout import Layout
from solver.geometry import Variable

from .diagnosis import coordinate_name, why_singular
from .linear.linear_solver import LinearSolver
from .linearization import System


def _factor(solver: LinearSolver, system: System, fixed: Tensor | None) -> sparse.Factor:
    """A factor of AᵀA in the precision fallback, since a float32 inverse is several percent off on a long graph."""
    jacobian = system.model.jacobian
    return solver._bind(jacobian.pattern, system.model.descent).precise.factor(jacobian, None, fixed)


def _first_singular(system: System, factor: sparse.Factor, purpose: str) -> str:
    element = int(factor.ok.byte().argmin())
    cause = why_singular(system.layout, system.model, element, factor.singular[element], damping_helps=False)
    return f"Batch element {element} has no {purpose}: {cause}"


def draw_samples(solver: LinearSolver, count: int, temperature: float) -> Tensor:
    if count < 1 or not temperature >= 0:
        raise ValueError(f"n_samples must be positive and temperature not negative, but got {count} and {temperature}.")
    system = solver.linearization._current()
    with solving(system.layout.device):
        factor = _factor(solver, system, system.model.active)
        draws = samples(system.model, factor, count, temperature)
        if not factor.ok.all():
            raise RuntimeError(_first_singular(system, factor, "distribution to sample"))
        named = system.layout.named(tuple(torch.stack(xs, dim=-1) for xs in zip(*draws)))
        return torch.cat([named[v].reshape(len(named[v]), -1, count) for v in solver.linearization.ordering], dim=1)


def _system(solver: LinearSolver, ignore_bounds: bool) -> tuple[System, Conditioned | None]:
    linearization = solver.linearization
    with access.evaluating(linearization.objective) as (layout, problem, values):
        conditioned = Conditioned.at(problem, values, ignore_bounds) if layout.plan.constraints else None
        model = conditioned.model if conditioned else Model.at(problem, values)
        if problem.bounds and problem.bounded and not (conditioned or ignore_bounds):
            slope = slope_at_solution(problem, values, solver._bind(layout.plan.pattern, values[0]).precise)
            model = model.with_active(problem.bounds.active_set(values, slope))
    if conditioned and len(found := conditioned.pressed.nonzero()):
        element, row = found[0].tolist()
        warnings.warn(
            f"In batch element {element}, the inequality {_constraint_name(layout, row)} is active, and the covariance "
            "is that given it as an equality. For the one without it, pass ignore_bounds=True.",
            RuntimeWarning,
            stacklevel=caller(),
        )
    return System(model, layout, linearization._columns(layout)), conditioned


def _constraint_name(layout: Layout, row: int) -> str:
    for g in layout.plan.constraints:
        group = layout.plan.groups[g]
        if row < group.count * group.function.dim:
            break
        row -= group.count * group.function.dim
    return repr(layout.cost_at(g, row // group.function.dim)[0].name)


def covariance(
    solver: LinearSolver, first: Variable | str, second: Variable | str | None, ignore_bounds: bool
) -> Tensor:
    objective = solver.linearization.objective
    variables = [access.unknown(objective, v) for v in (first, first if second is None else second)]
    system, conditioned = _system(solver, ignore_bounds)
    rows, columns = (system.layout.columns(v) for v in variables)
    if rows.ndim > 2 or columns.ndim > 2:
        raise ValueError(
            "covariance takes the same elements in the whole batch; ask for the array, and index the result."
        )
    check_pairs(rows, columns)
    model, bounds = system.model, system.model.problem.bounds
    if bounds and bounds.bounded and model.active is not None:
        fixed = torch.zeros_like(model.active) if bounds.fixed is None else bounds.fixed.expand_as(model.active)
        if ignore_bounds:
            system = System(model._replace(active=fixed), system.layout, system.columns)
        else:
            _warn_of_bounds(system, model.active & ~fixed, [*rows.ravel(), *columns.ravel()])
    with solving(system.layout.device):
        factor = _factor(solver, system, system.model.active)
        if conditioned is None:
            blocks = covariance_blocks(*_of_regular(solver, system, factor), rows, columns)
        else:
            blocks = covariance_blocks(model.jacobian, factor, rows, columns)
            blocks = blocks - conditioned.reduction(factor, rows, columns)
    blocks = where_regular(blocks, factor, lambda: _first_singular(system, factor, "covariance"))
    if system.layout.untouched.masks:  # Untouched unknowns were held still, though nothing is known of them.
        untouched = system.layout.untouched.blocks.repeat(factor.pattern.block_sizes, axis=1)
        unknown = torch.from_numpy(untouched[:, rows[:, 0]] | untouched[:, columns[:, 0]])
        blocks = blocks.masked_fill(unknown.to(blocks.device)[:, :, None, None], torch.nan)
    return blocks if any(isinstance(v, Array) for v in variables) else blocks[:, 0]


def _of_regular(
    solver: LinearSolver, system: System, factor: sparse.Factor
) -> tuple[sparse.BlockJacobian, sparse.Factor]:
    """The Jacobian and its factor. Where there are gradients, each singular element is replaced by a regular one, since
    a zero cotangent would not stop its NaN."""
    model = system.model
    if not any(J.requires_grad for J in model.jacobian.stored) or (ok := factor.ok.cpu().numpy()).all() or not ok.any():
        return model.jacobian, factor
    problem, values, rows = model.problem.only(ok, model.values)
    active = None if model.active is None else model.active.expand(len(ok), -1)[to_device(rows, values[0])]
    system = System(Model.at(problem, values), system.layout, system.columns)
    return system.model.jacobian, _factor(solver, system, active)


def check_pairs(rows: np.ndarray, columns: np.ndarray) -> None:
    if len(rows) != len(columns) and 1 not in (len(rows), len(columns)):
        raise ValueError(f"covariance pairs elements one to one, but got {len(rows)} and {len(columns)} of them.")


def where_regular(blocks: Tensor, factor: sparse.Factor, why: Callable[[], str]) -> Tensor:
    """The (B, K, d, e) blocks, with NaN and a warning for the singular batch elements, or an error if all are."""
    if not factor.ok.any():
        raise RuntimeError(why())
    if factor.ok.all():
        return blocks
    message = f"The covariance is NaN for {int((~factor.ok).sum())} of {len(factor.ok)} batch elements. "
    warnings.warn(message + why(), RuntimeWarning, stacklevel=caller())
    return blocks.masked_fill(~factor.ok[:, None, None, None], torch.nan)


def _warn_of_bounds(system: System, at_bound: Tensor, asked: list[int]) -> None:
    if len(found := at_bound[:, asked].nonzero()):
        element, place = found[0].tolist()
        warnings.warn(
            f"In batch element {element}, {coordinate_name(system.layout, asked[place])} is held by its bound, so its "
            "variance is zero, and the others' are those given its value. For the covariance that the residuals alone "
            "give, pass ignore_bounds=True.",
            RuntimeWarning,
            stacklevel=caller(),
        )
