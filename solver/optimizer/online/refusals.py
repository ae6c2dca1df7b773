"""Says in the user's own names why a smoother cannot take an update."""

from __future__ import annotations

import torch

from solver._engine import COST, Summary
from solver.core import Array, CostFunction, Objective
from solver.core._planning.layout import Layout

from .window import Window


def check_names_unread(layout: Layout) -> None:
    """A table's costs are evaluated under one name, and their variables under those of its arrays."""
    for group in layout.groups:
        if group.residual.name_reads:
            raise ValueError(
                f"A {type(group.members.costs[0]._innermost()).__name__} reads its own name or a variable's, which a "
                "smoother does not keep. Hold what it looks up in an attribute, or in an auxiliary variable."
            )


@torch.no_grad()
def why_refused(window: Window, given: Objective, layout: Layout, summary: Summary) -> str:
    """`given` holds the update's costs."""
    element, problem = int(summary.failed.argmax()), summary.problem
    where = f" for batch element {element}" * (problem.batch > 1)
    names = {table.form.cost: table.names for table in window.tables.values()}
    costs, jacobians = problem.evaluate(COST, summary.values), problem.linearize(summary.values)[1].blocks
    for what, parts in (("Cost", costs), ("The Jacobian of cost", jacobians)):
        for g, part in enumerate(parts):
            if len(bad := (~part[element].isfinite()).nonzero()):
                form, row = layout.cost_at(g, int(bad[0, 0]))
                cause = _blame(given.get_cost_function(name := names[form][row]))
                return f"{what} {name!r} is not finite{where}, so the update is refused; {cause}."
    return f"The sum of the costs overflows{where}, so the update is refused; scale the weights down."


def _blame(cost: CostFunction | None) -> str:
    for variable in [] if cost is None else [*cost.aux_vars, *cost.weight.aux_vars]:
        assert cost is not None
        values = variable.tensor.flatten(0, 1) if isinstance(variable, Array) else variable.tensor
        if not values.isfinite().all():
            return f"its input {variable.name!r} holds {'NaN' if values.isnan().any() else 'infinity'}"
        if fault := next(filter(None, (cost._fault(variable, value) for value in values)), ""):
            return f"its input {variable.name!r} {fault}"
    return "start its variables from values at which it has a derivative"
