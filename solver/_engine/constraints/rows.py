"""The constraints' rows of all groups as one (B, M) vector, such as their values or their multipliers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from solver._program import join, pointwise, total

from ..evaluate.problem import Problem
from ..plan import COST, ERROR, Plan, Values


@pointwise
def filled(like: Tensor, value: float) -> Tensor:
    return torch.where(like > 0, value, value)


@pointwise
def _inequality(like: Tensor, relation: str | None) -> Tensor:
    return torch.where(like > 0, relation == "<=", relation == "<=")


@pointwise
def violated(constraints: Tensor, inequality: Tensor) -> Tensor:
    """The part of each constraint's value that should be zero."""
    return torch.where(inequality & (constraints < 0), 0, constraints)


def gather(plan: Plan, parts: Sequence[Tensor]) -> Tensor:
    """(B, M), from an array for each group."""
    return join([parts[g] for g in plan.constraints])


def spread(plan: Plan, rows: Tensor, others: Sequence[Tensor]) -> list[Tensor]:
    """An array for each group: (B, K, m) of the `rows` for constraints, and the one in `others` for costs."""
    parts, start = list(others), 0
    for g in plan.constraints:
        count, dim = plan.groups[g].count, plan.groups[g].function.dim
        part = rows if count * dim == rows.shape[1] else rows.narrow(1, start, count * dim)
        parts[g], start = part.reshape(-1, count, dim), start + count * dim
    return parts


def inequalities(plan: Plan, errors: Sequence[Tensor]) -> Tensor:
    """bool (B, M), given the errors of all groups."""
    return join([_inequality(errors[g].flatten(1), plan.groups[g].relation) for g in plan.constraints])


def with_multipliers(problem: Problem, multipliers: Tensor) -> Problem:
    """The problem whose cost is the Lagrangian, cost + multipliersᵀc."""
    plan, data = problem.plan, list(problem.data)
    parts = spread(plan, multipliers, [multipliers] * len(plan.groups))
    for g in plan.constraints:
        data[plan.groups[g].sources[-1] - len(plan.variable_blocks)] = parts[g]
    return replace(problem, data=tuple(data))


def constraint_values(problem: Problem, values: Values) -> Tensor:
    pairs = zip(problem.plan.groups, problem.each(values))
    return join([finished(kernel.value(ERROR, x)) for group, (kernel, x, finished) in pairs if group.relation])


def cost_and_constraints(problem: Problem, values: Values) -> tuple[Tensor, Tensor]:
    """(B, 1) and (B, M)."""
    constraints, pairs = constraint_values(problem, values), zip(problem.plan.groups, problem.each(values))
    costs = [finished(kernel.value(COST, x)) for group, (kernel, x, finished) in pairs if group.relation is None]
    return total(*costs or [filled(constraints, 0.0)]), constraints
