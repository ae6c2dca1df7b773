"""One undamped step, which solves a linear problem."""

from __future__ import annotations

import enum
from typing import Any

import numpy as np
from torch import Tensor

from solver.core import Objective
from solver.core import _access as access
from solver.geometry import Variable

from ..linearization import Linearization
from ..nonlinear.info import NonlinearOptimizerStatus
from ..nonlinear.methods import GaussNewton
from ..nonlinear.nonlinear_optimizer import DefaultTolerance
from ..optimizer import Optimizer, OptimizerInfo
from ..options import Options
from .linear_solver import LinearSolver

_STEPS_UNDER_BOUNDS = 200  # A step can change many bounds, so this is only a limit for problems that do not settle.


class LinearOptimizerStatus(enum.Enum):
    """How a batch element's linear solve ended."""

    START = 0
    CONVERGED = 1
    FAIL = -1


class LinearOptimizer(Optimizer):
    """An optimizer that takes one Gauss-Newton step, which solves a linear problem.

    Under bounds or inequalities it takes as many steps as it needs to find which of them are active.
    """

    def __init__(
        self,
        objective: Objective,
        linear_solver_cls: type[LinearSolver] | None = None,
        *,
        vectorize: bool = False,
        linearization_cls: type[Linearization] | None = None,
        linearization_kwargs: dict[str, Any] | None = None,
        linear_solver_kwargs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(objective, vectorize=vectorize)
        Options(kwargs, f"The constructor of {type(self).__name__}").warn_unknown()
        self._step = GaussNewton(
            objective, linear_solver_cls, False, linearization_cls, linearization_kwargs, linear_solver_kwargs, 0, 0, 1
        )
        self.linear_solver = self._step.linear_solver

    def covariance(
        self, variable: Variable | str, other: Variable | str | None = None, *, ignore_bounds: bool = False
    ) -> Tensor:
        """As `GaussNewton.covariance`."""
        return self._step.covariance(variable, other, ignore_bounds=ignore_bounds)

    def _optimize_impl(self, **kwargs: Any) -> OptimizerInfo:
        solved = [NonlinearOptimizerStatus.CONVERGED]
        if access.has_inequalities(self.objective):
            self._step.set_params(rel_err_tolerance=DefaultTolerance(0), max_iterations=_STEPS_UNDER_BOUNDS)
        else:
            self._step.set_params(rel_err_tolerance=0, max_iterations=1)
            solved.append(NonlinearOptimizerStatus.MAX_ITERATIONS)
        outcomes = self._step.optimize(**kwargs).status
        status = [LinearOptimizerStatus.CONVERGED if x in solved else LinearOptimizerStatus.FAIL for x in outcomes]
        solution = {name: v.tensor.detach().cpu().clone() for name, v in self.objective.optim_vars.items()}
        return OptimizerInfo(solution, np.array(status))
