"""The constraints' multipliers and violations, between the user's names and the engine's order."""

from __future__ import annotations

import warnings
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from solver._engine import REPORTED, Summary, Termination, spread
from solver._messages import caller
from solver.core import Array, CostFunction
from solver.core._planning.layout import Layout
from solver.core.complex_errors import width_of

from .info import NonlinearOptimizerInfo


def _over_arrays(cost: CostFunction) -> bool:
    return any(isinstance(v, Array) for v in cost._all_variables())


def _shape(cost: CostFunction, batch: int) -> tuple[int, ...]:
    """Of a constraint's multipliers."""
    return (batch, cost._count(), width_of(cost)) if _over_arrays(cost) else (batch, width_of(cost))


def starting_multipliers(given: Mapping[str, Tensor] | None, layout: Layout, like: Tensor) -> Tensor | None:
    """(B, constraints), from some or all of the entries of an `info.multipliers`. `like` has the batch size."""
    if given is None:
        return None
    if not isinstance(given, Mapping):
        raise ValueError(f"multipliers must map names to tensors, as info.multipliers does, not {given!r}.")
    known = [cost.name for cost, relation in layout.costs if relation]
    if unknown := [name for name in given if name not in known]:
        raise ValueError(
            f"multipliers has {unknown[0]!r}, which is not among the objective's constraints, {known[:5]}."
        )
    batch, parts = len(like), []
    for g in layout.plan.constraints:
        for cost in layout.members[g].costs:
            shape = _shape(cost, batch)
            part = torch.as_tensor(given.get(cost.name, 0.0), dtype=like.dtype, device=like.device).detach()
            try:
                parts.append(part.expand(shape).flatten(1))
            except RuntimeError:
                raise ValueError(
                    f"The multipliers of {cost.name!r} must have shape {shape}, not {tuple(part.shape)}."
                ) from None
    # An element's multipliers are not finite after a failed solve, and then start at zero.
    return torch.cat(parts, dim=1).nan_to_num(0, 0, 0) if parts else None


@torch.no_grad()
def report_constraints(layout: Layout, summary: Summary, info: NonlinearOptimizerInfo) -> None:
    """Fills in `info.multipliers` and `info.violation`, and warns of infeasible elements."""
    like = summary.values[0]  # The plan leaves out a constraint that is absent throughout.
    info.multipliers = {
        cost.name: like.new_zeros(_shape(cost, len(like))) for cost, relation in layout.costs if relation
    }
    if not layout.plan.constraints:
        info.violation = like.new_zeros(len(like))
        return
    errors, excess = summary.problem.evaluate(REPORTED, summary.values), {}
    multipliers = spread(layout.plan, summary.memory.multipliers.to(errors[0].dtype, copy=True), errors)
    for g in layout.plan.constraints:
        members, counts, found = layout.members[g], layout.counts[g], multipliers[g]
        beyond = errors[g].abs() if members.relation == "==" else errors[g].relu()
        for cost, part, error in zip(members.costs, found.split(counts, 1), beyond.split(counts, 1)):
            info.multipliers[cost.name] = part if _over_arrays(cost) else part[:, 0]
            excess[cost.name] = pad(error.flatten(1), (0, 1)).amax(1)  # It may be empty.
    info.violation, worst = torch.stack(list(excess.values())).max(0)
    if len(infeasible := np.flatnonzero(summary.termination == Termination.INFEASIBLE)):
        first = int(infeasible[0])
        warnings.warn(
            f"The constraints of {len(infeasible)} of {summary.problem.batch} batch elements cannot be met, and those "
            f"get no gradient. For element {first}, {list(excess)[int(worst[first])]!r} is still violated by "
            f"{info.violation[first]:.3g}, and no small step lowers that. "
            "Look for constraints that contradict each other, or start elsewhere.",
            RuntimeWarning,
            stacklevel=caller(),
        )
