"""Checks a cost's own Jacobians."""

from __future__ import annotations

from typing import Any

import torch

from solver.geometry import Manifold, Variable, Vector

from .array import prototype, specimen
from .cost_function import CostFunction
from .structure import rebuild


def _random(variable: Variable) -> Variable:
    element: Any = specimen(variable)
    value = prototype(variable)._like(element.tensor[:1].detach())
    if isinstance(value, Manifold) and not isinstance(value, Vector):
        return value.retract(torch.randn(1, value.dof(), dtype=value.dtype, device=value.device))
    if value.dtype.is_floating_point or value.dtype.is_complex:
        return value._like(torch.rand_like(value.tensor))
    return value  # Integers and masks are kept, since a random index could be out of range.


def check_jacobians(cf: CostFunction, num_checks: int = 1, tol: float = 1e-3) -> None:
    """Compares `cf.jacobians()` with autograd on `cf.error()`, at random values of the cost's variables.

    Raises RuntimeError if an entry differs by more than `tol`. The variables themselves are not changed.
    """
    cost = cf._innermost()
    for _ in range(num_checks):
        kept = {id(v): v for v in cost._all_variables()}
        trial = rebuild(cost, kept | {id(v): _random(v) for v in (*cost.optim_vars, *cost.aux_vars)})
        with torch.no_grad():
            stated, expected = trial.jacobians()[0], CostFunction.jacobians(trial)[0]
        if [J.shape for J in stated] != [J.shape for J in expected]:
            found, wanted = ([tuple(J.shape) for J in blocks] for blocks in (stated, expected))
            raise RuntimeError(f"The Jacobians of cost {cf.name!r} have shapes {found}, and should have {wanted}.")
        for variable, mine, theirs in zip(cost.optim_vars, stated, expected):
            if not (gap := float((mine - theirs).abs().max())) <= tol:
                raise RuntimeError(
                    f"The Jacobian of cost {cf.name!r} for variable {variable.name!r} is {gap:.3g} away from "
                    "autograd's. Jacobians are unweighted, and by right perturbation."
                )
