"""The Gaussian around a solution, whose precision is AᵀA: samples from it, and blocks of its covariance."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from solver import _sparse as sparse
from solver._engine import covariance as posterior
from solver._engine.context import solving
from solver._engine.minimize.model import FLAT_PIVOT, round_off_pivot
from solver.core import _access as access
from solver.geometry import Variable

from ..core.array import Array
from .diagnosis import why_singular
from .linear.linear_solver import LinearSolver
from .linear.solvers import AutomaticSolver, BlockCholeskySolver, DenseSolver
from .linearization import System


def _factor(solver: LinearSolver, system: System, purpose: str) -> tuple[sparse.BlockJacobian, sparse.Factor]:
    """Both in float64. What float32 keeps of an inverse is enough for a step, but is percents off on a long graph."""
    model = system.model
    jacobian = model.jacobian.double()
    # Both uses need a Cholesky factor, whichever solver takes the steps.
    if isinstance(solver, DenseSolver):
        factorize: Any = sparse.dense_cholesky
    elif isinstance(solver, BlockCholeskySolver):
        factorize = sparse.block_cholesky
    else:
        factorize = AutomaticSolver._factoriser(solver, model.jacobian.pattern, model.gradient)  # type: ignore[arg-type]
    if model.jacobian.dtype == torch.float64:
        factor = factorize(jacobian, fixed=model.held, tolerance=round_off_pivot(torch.float64))
    else:
        factor = sparse.single_attempt(factorize)(jacobian, fixed=model.held, tolerance=FLAT_PIVOT)
    if not factor.ok.all():
        element = int(factor.ok.byte().argmin())
        cause = why_singular(system.layout, model, element, factor.singular[element], damping_helps=False)
        raise RuntimeError(f"Batch element {element} has no {purpose}: {cause}")
    return jacobian, factor


def draw_samples(solver: LinearSolver, count: int, temperature: float) -> Tensor:
    if count < 1 or not temperature >= 0:
        raise ValueError(f"n_samples must be positive and temperature not negative, but got {count} and {temperature}.")
    system = solver.linearization._current()
    with solving(system.layout.device):
        points = posterior.samples(system.model, *_factor(solver, system, "distribution to sample"), count, temperature)
        named = system.layout.named(tuple(torch.stack(xs, dim=-1) for xs in zip(*points)))
        return torch.cat([named[v].reshape(len(named[v]), -1, count) for v in solver.linearization.ordering], dim=1)


def covariance(solver: LinearSolver, first: Variable | str, second: Variable | str | None) -> Tensor:
    objective = solver.linearization.objective
    variables = [access.unknown(objective, v) for v in (first, first if second is None else second)]
    system = solver.linearization._fresh()
    rows, columns = (system.layout.columns(v) for v in variables)
    if len(rows) != len(columns) and 1 not in (len(rows), len(columns)):
        raise ValueError(f"covariance pairs elements one to one, but got {len(rows)} and {len(columns)} of them.")
    with solving(system.layout.device):
        blocks = posterior.covariance(*_factor(solver, system, "covariance"), rows, columns).to(objective.dtype)
    return blocks if any(isinstance(v, Array) for v in variables) else blocks[:, 0]
