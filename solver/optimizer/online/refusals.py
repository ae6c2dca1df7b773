"""Says in the user's own names why a smoother cannot take an update, or give a covariance."""

from __future__ import annotations

import torch

from solver._engine import COST, Summary
from solver._sparse import Factor
from solver.core import Array, CostFunction
from solver.core.registry import Registry

from .window import Window


@torch.no_grad()
def why_refused(given: Registry, window: Window, summary: Summary) -> str:
    """`given` holds the update's costs."""
    element, problem = int(summary.failed.argmax()), summary.problem
    where = f" for batch element {element}" * (problem.batch > 1)
    costs, (residuals, jacobian) = problem.evaluate(COST, summary.values), problem.linearize(summary.values)
    for what, parts in (("Cost", costs), ("The Jacobian of cost", jacobian.blocks), ("The error of cost", residuals)):
        for table, part in zip(window.tables.values(), parts):
            if len(bad := (~part[element].isfinite()).nonzero()):
                cause = _blame(given.get_cost_function(name := table.names[int(bad[0, 0])]))
                return f"{what} {name!r} is not finite{where}, so the update is refused; {cause}."
    largest = [J[element].abs().flatten(1).amax(1).max(0) for J in jacobian.blocks]
    table, (_, row) = max(zip(window.tables.values(), largest), key=lambda pair: pair[1].values)
    return (
        f"The sum of the costs or of their curvatures overflows{where}, so the update is refused; scale the weights "
        f"down, above all that of cost {table.names[int(row)]!r}."
    )


def why_no_covariance(window: Window, factor: Factor) -> str:
    element = int(factor.ok.byte().argmin())
    block = factor.pattern.offsets.searchsorted(int(factor.singular[element].byte().argmax()), "right") - 1
    label = window.column(lambda pool: pool.records)[block].label(window.column(lambda pool: pool.serials)[block])
    return (
        f"Batch element {element} has no covariance, since the costs do not determine {label}. Anchor the problem "
        "with a prior, such as th.Difference, or add measurements. After a very long drift on odometry alone, "
        "round-off hides an earlier anchor; add a position fix."
    )


def _blame(cost: CostFunction | None) -> str:
    for variable in [] if cost is None else [*cost.aux_vars, *cost.weight.aux_vars]:
        assert cost is not None
        values = variable.tensor.flatten(0, 1) if isinstance(variable, Array) else variable.tensor
        if not values.isfinite().all():
            return f"its input {variable.name!r} holds {'NaN' if values.isnan().any() else 'infinity'}"
        if fault := next(filter(None, (cost._fault(variable, value) for value in values)), ""):
            return f"its input {variable.name!r} {fault}"
    return "start its variables from values at which it has a derivative"
