"""The Gaussian around a solution, whose precision is AᵀA: samples from it, and blocks of its covariance.

Both use the precision fallback, since a float32 inverse is several percent off on a long graph.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from solver import _sparse as sparse
from solver._engine import (
    Conditioned,
    Model,
    Problem,
    Values,
    covariance_blocks,
    samples,
    slope_at_solution,
    solving,
    to_device,
)
from solver._messages import caller
from solver._program import select
from solver.core import Array
from solver.core import _access as access
from solver.core._planning.layout import Layout
from solver.geometry import Variable

from .diagnosis import coordinate_name, why_singular
from .linear.linear_solver import LinearSolver


def draw_samples(solver: LinearSolver, count: int, temperature: float) -> Tensor:
    if count < 1 or not temperature >= 0:
        raise ValueError(f"n_samples must be positive and temperature not negative, but got {count} and {temperature}.")
    system = solver.linearization._current()
    with solving(system.layout.device):
        layout, precise = system.layout, solver._bind(system.model.jacobian.pattern, system.model.descent).precise
        posterior = _Posterior.of(system.model, None, precise)
        ok = posterior.factor.ok & system.model.descent.isfinite().all(1)
        regular = posterior.only(ok, lambda *point: _Posterior.of(Model.at(*point), None, precise))
        draws = samples(regular.model, regular.factor, count, temperature)
        named = layout.named(tuple(torch.stack(xs, dim=-1) for xs in zip(*draws)))
        filled = [named[v] for v in solver.linearization.ordering if v in named]  # An empty kind has no pool.
        drawn = torch.cat([x.flatten(1, -2) for x in filled], dim=1)
        return where_regular(drawn, ok, "sample", lambda: posterior.why_not(layout, ok, "distribution to sample"))


class _Posterior(NamedTuple):
    """The Gaussian at a point, given the bounds and constraints that hold there."""

    model: Model
    conditioned: Conditioned | None
    solver: sparse.Solver
    factor: sparse.Factor

    @staticmethod
    def of(model: Model, conditioned: Conditioned | None, solver: sparse.Solver) -> _Posterior:
        return _Posterior(model, conditioned, solver, solver.factor(model.jacobian, None, model.active))

    @staticmethod
    def at(
        problem: Problem, values: Values, solver: sparse.Solver, ignore_bounds: bool, tolerance: float
    ) -> _Posterior:
        conditioned = Conditioned.at(problem, values, ignore_bounds, tolerance) if problem.plan.constraints else None
        model = conditioned.model if conditioned else Model.at(problem, values)
        if problem.bounds and problem.bounded and ignore_bounds:
            model = model._replace(active=_fixed(model))
        elif problem.bounds and problem.bounded and not conditioned:
            model = model.with_active(problem.bounds.active_set(values, slope_at_solution(problem, values, solver)))
        return _Posterior.of(model, conditioned, solver)

    def only(self, ok: Tensor, at: Callable[[Problem, Values], _Posterior]) -> _Posterior:
        """Where there are gradients, each element that is not `ok` is replaced by one that is, since a zero cotangent
        would not stop its NaN."""
        model, kept = self.model, ok.cpu().numpy()
        if kept.all() or not kept.any() or not model.descent.requires_grad:
            return self
        return at(*model.problem.only(kept, model.values)[:2])

    def why_not(self, layout: Layout, ok: Tensor, purpose: str) -> str:
        element = int(ok.byte().argmin())
        cause = why_singular(layout, self.model, element, self.factor.singular[element], damping_helps=False)
        return f"Batch element {element} has no {purpose}: {cause}"

    def blocks(self, rows: np.ndarray, columns: np.ndarray) -> Tensor:
        blocks = checked_blocks(self.solver, self.model.jacobian, self.factor, rows, columns)
        return blocks - self.conditioned.reduction(self.factor, rows, columns) if self.conditioned else blocks


def _fixed(model: Model) -> Tensor:
    bounds = model.problem.bounds
    assert bounds is not None and model.active is not None
    return torch.zeros_like(model.active) if bounds.fixed is None else bounds.fixed.expand_as(model.active)


def covariance(
    solver: LinearSolver, first: Variable | str, second: Variable | str | None, ignore_bounds: bool, tolerance: float
) -> Tensor:
    """`tolerance` is that to which the constraints were met."""
    objective = solver.linearization.objective
    variables = [access.unknown(objective, v) for v in (first, first if second is None else second)]
    with access.evaluating(objective) as (layout, problem, values):
        rows, columns = (layout.columns(v) for v in variables)
        if rows.ndim > 2 or columns.ndim > 2:
            raise ValueError(
                "covariance takes the same elements in the whole batch; ask for the array, and index the result."
            )
        check_pairs(rows, columns)
        precise = solver._bind(layout.plan.pattern, values[0]).precise
        at = partial(_Posterior.at, solver=precise, ignore_bounds=ignore_bounds, tolerance=tolerance)
        ok = (posterior := at(problem, values)).factor.ok
        blocks = posterior.only(ok, at).blocks(rows, columns)
    if blocks.requires_grad and access.has_cut_solution(objective):
        blocks.register_hook(_warn_of_cut_solution)
    for variable in dict.fromkeys(variables):
        if gone := access.marginalized(objective, variable):
            warnings.warn(
                f"{variable.name!r}[{gone[0]}] has been marginalised, and stays in its array as a constant, so its "
                "covariance is given as zero. Ask for it before marginalising, or select the other elements.",
                RuntimeWarning,
                stacklevel=caller(),
            )
    if posterior.conditioned:
        _warn_of_inequalities(layout, posterior.conditioned.pressed)
    if problem.bounded and (active := posterior.model.active) is not None:
        _warn_of_bounds(layout, active & ~_fixed(posterior.model), [*rows.ravel(), *columns.ravel()])
    blocks = where_regular(blocks, ok, "covariance", lambda: posterior.why_not(layout, ok, "covariance"))
    if layout.untouched.masks:  # Untouched unknowns were held still, though nothing is known of them.
        untouched = layout.untouched.blocks.repeat(layout.plan.pattern.block_sizes, axis=1)
        unknown = torch.from_numpy(untouched[:, rows[:, 0]] | untouched[:, columns[:, 0]])
        blocks = blocks.masked_fill(unknown.to(blocks.device)[:, :, None, None], torch.nan)
    return blocks if any(isinstance(v, Array) for v in variables) else blocks[:, 0]


def checked_blocks(
    solver: sparse.Solver, jacobian: sparse.BlockJacobian, factor: sparse.Factor, rows: np.ndarray, columns: np.ndarray
) -> Tensor:
    """`covariance_blocks`, with a warning if round-off has spoilt them.

    Digits can be lost over several pivots, none of which is small. But a variance times its diagonal entry of JᵀJ is
    one over the pivot that its coordinate would have if it were eliminated last, so the same threshold serves.
    """
    blocks, scales = covariance_blocks(jacobian, factor, rows, columns), jacobian.diagonal().detach().sqrt()
    left, right = (scales[:, to_device(x, scales)] for x in (rows, columns))
    inflation = blocks.detach().abs() * left[..., None] * right[:, :, None]
    if (spoilt := factor.ok & (inflation * solver.singular_pivot > 1).flatten(1).any(1)).any():
        warnings.warn(
            f"Round-off may have changed the covariance of batch element {int(spoilt.byte().argmax())} by a percent or "
            "much more, since stiff costs tie together what soft ones determine. Use "
            + (
                "float64."
                if blocks.dtype is torch.float32
                else "closer weights, or fewer states that are further apart."
            ),
            RuntimeWarning,
            stacklevel=caller(),
        )
    return blocks


def check_pairs(rows: np.ndarray, columns: np.ndarray) -> None:
    if len(rows) != len(columns) and 1 not in (len(rows), len(columns)):
        raise ValueError(f"covariance pairs elements one to one, but got {len(rows)} and {len(columns)} of them.")


def where_regular(result: Tensor, ok: Tensor, noun: str, why: Callable[[], str]) -> Tensor:
    """The (B, ...) result, with NaN and a warning for the batch elements that are not `ok`, or an error if none is."""
    if not ok.any():
        raise RuntimeError(why())
    if ok.all():
        return result
    message = f"The {noun} is NaN for {int((~ok).sum())} of {len(ok)} batch elements. "
    warnings.warn(message + why(), RuntimeWarning, stacklevel=caller())
    return select(ok, result, torch.nan)


def _warn_of_cut_solution(_: Tensor) -> None:
    warnings.warn(
        "This covariance was asked for after a backward pass had freed the solve's graph, so its gradient takes the "
        "solution for a constant. Ask for it before that pass, or pass retain_graph=True.",
        RuntimeWarning,
        stacklevel=caller(),
    )


def _warn_of_inequalities(layout: Layout, pressed: Tensor) -> None:
    if len(found := pressed.nonzero()):
        element, row = found[0].tolist()
        warnings.warn(
            f"In batch element {element}, the inequality {_constraint_name(layout, row)} is active, and the covariance "
            "is that given it as an equality. For the one without it, pass ignore_bounds=True.",
            RuntimeWarning,
            stacklevel=caller(),
        )


def _constraint_name(layout: Layout, row: int) -> str:
    for g in layout.plan.constraints:
        group = layout.plan.groups[g]
        if row < group.count * group.function.dim:
            break
        row -= group.count * group.function.dim
    return repr(layout.cost_at(g, row // group.function.dim)[0].name)


def _warn_of_bounds(layout: Layout, at_bound: Tensor, asked: list[int]) -> None:
    if len(found := at_bound[:, asked].nonzero()):
        element, place = found[0].tolist()
        warnings.warn(
            f"In batch element {element}, {coordinate_name(layout, asked[place])} is held by its bound, so its "
            "variance is zero, and the others' are those given its value. For the covariance that the residuals alone "
            "give, pass ignore_bounds=True.",
            RuntimeWarning,
            stacklevel=caller(),
        )
