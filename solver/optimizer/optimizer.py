"""The base of all optimizers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from solver._messages import counted
from solver._uncompiled import uncompiled
from solver.core import Objective, Vectorize
from solver.core import _access as access
from solver.core.structure import Opaque
from solver.geometry import switches

from . import recomputation


@dataclass
class OptimizerInfo:
    """The outcome of a solve: the best values by name, if they were kept, and each batch element's status."""

    best_solution: dict[str, Tensor] | None
    status: np.ndarray


class Optimizer(Opaque, ABC):
    """The base of all optimizers. A subclass gives `_optimize_impl(**kwargs)`, which returns an `OptimizerInfo`."""

    def __init__(self, objective: Objective, *args: Any, vectorize: bool = False, **kwargs: Any) -> None:
        self.objective = objective
        self._objectives_version = objective.current_version
        if vectorize:
            Vectorize(objective)

    @uncompiled
    def optimize(self, **kwargs: Any) -> Any:
        """Starts from the variables' present values, leaves the result in them, and returns an info object."""
        if self._objectives_version != self.objective.current_version:
            raise RuntimeError(
                "Costs were added to or erased from the objective after its optimizer was made; make a new optimizer, "
                "and a new layer if it has one."
            )
        recomputation.check_start(self.objective)
        grad_enabled, check = torch.is_grad_enabled(), switches._state.check
        try:
            info = self._optimize_impl(**kwargs)
        except BaseException:  # Ctrl-C can strike as a context that changes one of them is being left.
            torch.set_grad_enabled(grad_enabled)
            switches._state.check = check
            raise
        recomputation.note_results(self.objective)
        return info

    @abstractmethod
    def _optimize_impl(self, **kwargs: Any) -> OptimizerInfo: ...

    def explain(self) -> str:
        """How the objective is evaluated: its groups of like costs, the path that each takes, and why."""
        with access.evaluating(self.objective) as (layout, problem, _):
            lines = [f"{counted(layout.plan.pattern.size, 'unknown')}, batch {problem.batch}, "]
            lines[0] += counted(len(layout.members), "group")
            for members, group, kernel in zip(layout.members, layout.plan.groups, problem.kernels):
                cost = members.costs[0]
                lines.append(f"  {group.count} x {type(cost).__name__} (first: {cost.name!r}): {kernel.explain()}")
        return "\n".join(lines)
