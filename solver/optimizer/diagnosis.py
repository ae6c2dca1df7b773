"""Says in the user's own names why a batch element failed, and what to do."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from solver._engine import COST, Model, Problem, Summary, Termination, Values
from solver._messages import counted
from solver._sparse import Solver, components
from solver.core._planning.layout import Layout
from solver.core.array import Array, owner


def _not_finite(
    layout: Layout, problem: Problem, values: Values, parts: Sequence[Tensor], element: int
) -> tuple[str, str]:
    """The first cost whose part is not finite, and the input to blame, if there is one."""
    tensors = values + problem.data
    for g, (group, part) in enumerate(zip(layout.plan.groups, parts)):
        bad = (~part[element].reshape(group.count, -1).isfinite()).any(1).nonzero()
        if not len(bad):
            continue
        instance = int(bad[0])
        cost, k = layout.cost_at(g, instance)
        slots = layout.members[g].slots[layout.members[g].costs.index(cost)]
        name = f"cost {cost.name!r}" + (f" (element {k})" if cost._count() > 1 else "")
        indices = [rows[element] for rows in group.presence.rows] if group.presence else group.indices
        for variable, source, index in zip(slots, group.sources, indices):
            x = tensors[source]
            value = x[element % len(x), instance % x.shape[1] if index is None else index[instance]]
            if not value.isfinite().all():
                return name, f"its input {owner(variable).name!r} holds {'NaN' if value.isnan().any() else 'infinity'}"
            if fault := cost._fault(variable, value):
                return name, f"its input {owner(variable).name!r} {fault}"
        return name, ""
    return "the sum of the costs", "it overflows; scale the weights down"


def coordinate_name(layout: Layout, column: int) -> str:
    variable, k, coordinate = layout.coordinate_at(column)
    return f"coordinate {coordinate} of variable {variable.name!r}" + (f"[{k}]" if isinstance(variable, Array) else "")


def _bad_jacobian(layout: Layout, model: Model, element: int) -> str:
    parts = [torch.cat([r[..., None], J], dim=3) for r, J in zip(model.residuals, model.jacobian.blocks)]
    name, blame = _not_finite(layout, model.problem, model.values, parts, element)
    remedy = "a root, norm or angle of zero has no derivative, so start elsewhere or add a small constant inside it"
    return f"the Jacobian of {name} is not finite; {blame or remedy}."


@torch.no_grad()
def why_singular(layout: Layout, model: Model, element: int, singular: Tensor, damping_helps: bool = True) -> str:
    """The likeliest cause of an element's singular system, and a remedy. `singular` is its bool (N,) pivots."""
    if not (model.descent[element] + model.diagonal[element]).isfinite().all():
        return _bad_jacobian(layout, model, element)
    free = torch.ones_like(singular) if model.active is None else ~model.active[element]
    untouched = ((model.diagonal[element] == 0) & free).nonzero()
    residuals, unknowns = layout.plan.residuals, int(free.sum())
    remedy = "or use LevenbergMarquardt." if damping_helps else "and try again."
    if len(untouched):
        where = coordinate_name(layout, int(untouched[0]))
        return f"no residual depends on {where} here. Add a cost on it, hold it with objective.fix, {remedy}"
    column = int(singular.byte().argmax())
    variable = layout.coordinate_at(column)[0]
    if layout.plan.variable_blocks[layout.pool_of[variable]].retraction is not None and _floats(
        layout, element, column, free
    ):
        example = f"{variable.name}[0]" if isinstance(variable, Array) else repr(variable.name)
        return (
            f"nothing anchors {coordinate_name(layout, column)}: the costs are all relative, so the whole graph can "
            f"move. Fix one pose, as with objective.fix({example}) or a th.Difference prior, {remedy}"
        )
    if residuals < unknowns:
        count = counted(residuals, "residual")
        return f"{count} cannot fix {unknowns} unknowns. Return each residual and not their sum, add costs, {remedy}"
    return (
        f"the Jacobian is rank-deficient, first noticed at {coordinate_name(layout, column)}. Add a prior, hold a "
        f"variable with objective.fix, {'use float64, ' if model.descent.dtype == torch.float32 else ''}{remedy}"
    )


def _floats(layout: Layout, element: int, column: int, free: Tensor) -> bool:
    """Whether the connected part of the problem around a column has no prior and nothing held."""
    sizes, groups = layout.plan.pattern.block_sizes, layout.graph(element)
    block_of = np.repeat(np.arange(len(sizes)), sizes)
    first = np.concatenate([np.repeat(blocks[:, 0], blocks.shape[1]) for blocks in groups])
    second = np.concatenate([blocks.ravel() for blocks in groups])
    component = components(len(sizes), np.column_stack([first, second]))
    anchors = np.concatenate([block_of[~free.cpu().numpy()], *(b[:, 0] for b in groups if b.shape[1] == 1)])
    return component[block_of[column]] not in component[anchors]


@torch.no_grad()
def why_failed(layout: Layout, summary: Summary, solver: Solver | None, element: int) -> str:
    """Why a batch element failed, and a remedy. Without a `solver`, a singular system is not looked for."""
    problem, values, stop = summary.problem, summary.values, summary.termination[element]
    if stop == Termination.BAD_START:
        name, blame = _not_finite(layout, problem, values, problem.evaluate(COST, values), element)
        return f"{name} is not finite at the starting values; {blame or 'start from values at which it is defined'}."
    if stop == Termination.BAD_STEP:
        return "a step led to a cost that is not finite. Use LevenbergMarquardt, or GaussNewton with line_search=True."
    if stop == Termination.BAD_JACOBIAN:
        return _bad_jacobian(layout, Model.at(problem, values), element)
    if solver is not None:
        model = Model.at(problem, values)
        factor = solver.precise.factor(model.jacobian, None, model.active)
        factor.solve(model.descent)  # Conjugate gradients find a singular system only as they solve it.
        if not factor.ok[element]:
            return why_singular(layout, model, element, factor.singular[element])
    return "the linear solver gave no finite step."
