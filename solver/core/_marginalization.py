"""Replaces some unknowns of an objective, and the costs that touch them, by a prior on their neighbours."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from solver._engine import Clique, Problem, Values, damped_covariance
from solver.geometry import Variable

from ._planning.layout import Layout
from ._prior_chart import carries, is_pose, space_of
from ._prior_roles import staying
from .array import Array, Selection, elements_of, length, owner, specimen
from .cost_function import CostFunction
from .information import _vanishing
from .linear_prior import LinearPrior
from .structure import rebuild

if TYPE_CHECKING:
    from .objective import Objective

# A prior's program grows with the entries of its matrix. Cut into bands of rows, which are like costs, it has a shorter
# program. There are at least enough bands to fill a vector register, and at most the interpreter's widest block.
_BAND_ENTRIES, _FEWEST_BANDS, _MOST_BANDS = 1200, 8, 64
_WIDEST_WHOLE = 66  # Coordinates. Eleven SE3 poses still fit in one program.


def blocks_of(layout: Layout, variables: Iterable[Variable]) -> np.ndarray:
    """Marks the blocks of the layout's pattern that these variables, arrays or selections are."""
    pattern = layout.plan.pattern
    marked = np.zeros(len(pattern.block_sizes), bool)
    for variable in variables:
        marked[pattern.offsets.searchsorted(layout.columns(variable)[:, 0])] = True
    return marked


def elements_at(layout: Layout, blocks: np.ndarray) -> list[tuple[Any, int]]:
    """The variable or array behind each block, and the element."""
    return [layout.coordinate_at(column)[:2] for column in layout.plan.pattern.offsets[blocks].tolist()]


def instances_by_cost(layout: Layout, clique: Clique) -> dict[CostFunction, list[int]]:
    """The costs in the clique, and which of those that each stands for."""
    touched: dict[CostFunction, list[int]] = {}
    for g, instances in clique.instances.items():
        ends = np.cumsum(layout.counts[g])
        for i, k in zip(ends.searchsorted(instances, "right").tolist(), instances.tolist()):
            touched.setdefault(layout.members[g].costs[i], []).append(k - ends[i] + layout.counts[g][i])
    return touched


def in_bands(system: Tensor) -> Tensor:
    """A prior's [A b], (B, m, n + 1) with m ≤ n, as (B, K, n / K, n + 1). The added rows are zero."""
    size = system.shape[2] - 1
    bands = min(max(size**2 // _BAND_ENTRIES, _FEWEST_BANDS), _MOST_BANDS, size)
    return pad(system, (0, 0, 0, size + -size % bands - system.shape[1])).unflatten(1, (bands, -1))


def prior_of(clique: Clique, neighbours: Sequence[Variable], like: Tensor, name: str | None) -> LinearPrior | None:
    if not neighbours:
        return None
    matrix, offset = clique.eliminated(like.dtype, _vanishing(like))
    if offset.shape[1] <= _WIDEST_WHOLE:
        return LinearPrior(neighbours, matrix, offset, name)
    rows = in_bands(torch.cat([matrix, offset[:, :, None]], dim=2))
    return LinearPrior(neighbours, Array(Variable, rows[..., :-1]), Array(Variable, rows[..., -1]), name)


def _reference(variables: Sequence[Variable], costs: np.ndarray, held: Sequence[bool]) -> int | None:
    """The pose that is least like a calibration, which an earlier prior has `held`, has many `costs`, is in no long
    array, and was added early. None if no pose could carry another variable."""
    kinds = list(map(specimen, variables))
    poses = [k for k, kind in enumerate(kinds) if is_pose(kind) and sum(carries(kind, x) for x in kinds) > 1]
    if not (poses := [k for k in poses if space_of(kinds[k])] or poses):
        return None
    usual = np.median(costs[poses])
    return max(poses, key=lambda k: (not held[k], costs[k] <= usual, length(owner(variables[k])), k))


def _choose_chart(
    prior: LinearPrior,
    replaced: Iterable[CostFunction],
    layout: Layout,
    clique: Clique,
    problem: Problem,
    values: Values,
) -> None:
    """Sets the prior's reference pose and roles. The poses' anchors are left out of the covariance, since they may be
    lifted later."""
    variables, counts = prior._variables(True), [block.count for block in layout.plan.variable_blocks]
    costs = np.bincount(np.concatenate([blocks.ravel() for blocks in layout.plan.pattern.groups]))
    columns = [layout.columns(v)[0] for v in variables]
    places, earlier = {int(own[0]): k for k, own in enumerate(columns)}, []
    for cost in replaced:
        if isinstance(cost, LinearPrior) and cost._inferred:
            firsts = [int(layout.columns(v)[0, 0]) for v in cost._variables(True)]
            earlier.append(staying(firsts, cost._roles.tensor, places))
    held = [any(k in own for own, _ in earlier) for k in range(len(variables))]
    if (reference := _reference(variables, costs[clique.blocks[clique.stays]], held)) is None:
        return
    loose = np.repeat([is_pose(specimen(pool.variables[0])) for pool in layout.pools], counts)
    covariances = damped_covariance(problem, values, np.concatenate(columns), columns[reference], loose)
    prior._measure_from(reference, *covariances, earlier)


def marginalize(objective: Objective, variables: Any, name: str | None) -> LinearPrior | None:
    given = [variables] if isinstance(variables, (str, Variable)) else list(variables)
    objective._follow_edits()
    leaving = [objective._find(variable, optim=True) for variable in given]
    if name in objective.cost_functions or name in objective.constraints:
        raise ValueError(f"The objective already has a cost named {name!r}; give the prior another name.")
    with objective._evaluating() as (layout, problem, values):
        if layout.plan.per_element or any(isinstance(v, Selection) and v.rows.ndim > 1 for v in leaving):
            raise ValueError("marginalize needs one graph for the whole batch, but an Index differs between elements.")
        marked = blocks_of(layout, leaving)
        if not any(marked[blocks].any() for blocks in layout.plan.pattern.groups):
            return None
        clique = Clique.at(problem, values, marked)
        _check(objective, layout, clique)
        neighbours = [v[k] if isinstance(v, Array) else v for v, k in elements_at(layout, clique.blocks[clique.stays])]
        prior = prior_of(clique, neighbours, values[0], name)
        replaced = instances_by_cost(layout, clique)
        if prior is not None:
            _choose_chart(prior, replaced, layout, clique, problem, values)

    objective._had_indices |= bool(layout.indices)
    # The prior comes first, so that its variables never leave, and keep their order, bounds and fixed coordinates.
    if prior is not None:
        objective.add(prior)
        data = [owner(variable) for variable in prior._variables(False)]  # They share the last solves' graphs.
        objective._stale_graphs.note([variable.tensor for variable in data], data, ())
    for cost, instances in replaced.items():
        if len(instances) == cost._count():
            objective.erase(cost.name)
        else:  # It has the same arrays, so the objective's register of variables still holds.
            objective.cost_functions[cost.name] = _without(cost, instances)
            objective._renew_version()
            objective.current_version += 1
    for variable in leaving:
        objective._marginalized.setdefault(owner(variable), set()).update(elements_of(variable))
        if isinstance(variable, Array) and objective.has_optim_var(variable.name):
            objective.fix(_frozen(variable, slice(None)))
    return prior


def _check(objective: Objective, layout: Layout, clique: Clique) -> None:
    for g, instances in clique.instances.items():
        if layout.members[g].relation is not None:
            cost = layout.cost_at(g, int(instances[0]))[0]
            raise ValueError(
                f"Constraint {cost.name!r} touches a variable that is to be marginalised, and a Gaussian prior cannot "
                "stand for it. Erase it, or add it as a cost with a large weight."
            )
    if objective._bounds:
        for variable, _ in elements_at(layout, clique.blocks[~clique.stays]):
            if variable in objective._bounds:
                raise ValueError(
                    f"{variable.name!r} has bounds, which a Gaussian prior cannot stand for. Remove them with "
                    "set_bounds(variable) before marginalising it."
                )
    if place := clique.undefined():
        raise ValueError(
            f"Cost {layout.cost_at(*place)[0].name!r}, or its Jacobian, is not finite at the present values, so it "
            "cannot be marginalised. Erase it, or look for NaN in its inputs."
        )


def _frozen(variable: Any, rows: np.ndarray | slice) -> Selection:
    """These of the elements that an array or selection has now, whatever becomes of its `Index` or its length."""
    return owner(variable)[np.array(elements_of(variable))[rows]]  # type: ignore[return-value]


def _without(cost: CostFunction, instances: list[int]) -> CostFunction:
    """A cost over arrays, without some of the costs that it stands for."""
    count = cost._count()
    rest = np.setdiff1d(np.arange(count), instances)
    return rebuild(cost, {id(v): _frozen(v, rest) if length(v) == count else v for v in cost._all_variables()})
