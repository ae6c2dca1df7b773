"""The front of the engine's loop, which every least-squares optimizer shares."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from solver._engine.context import solving
from solver._engine.minimize.policies import Policy
from solver._engine.minimize.progress import Method
from solver.core import Objective
from solver.core import _access as access
from solver.geometry import Variable

from ..linear.linear_solver import LinearSolver
from ..linear.solvers import AutomaticSolver, CholeskyDenseSolver, CholmodSparseSolver
from ..linearization import DenseLinearization, Linearization
from ..options import Options, per_element
from ..uncertainty import covariance
from .call import Call, read_backward
from .hooks import Hook, OwnStep
from .info import NonlinearOptimizerInfo
from .nonlinear_optimizer import DefaultTolerance, NonlinearOptimizer


class NonlinearLeastSquares(NonlinearOptimizer):
    """Linearises, finds a step δ, and retracts by `step_size`·δ, until each batch element has converged.

    An element converges when its cost E, or the change in E, is below `abs_err_tolerance`, or the relative change is
    below `rel_err_tolerance` (by default 1e-8, and 2e-6 in float32). The linear solver is chosen from the structure
    and the device unless `linear_solver_cls` names one. A subclass may give its own `compute_delta`.
    """

    _builtin_step: Callable[[], Tensor] | None = None

    def __init__(
        self,
        objective: Objective,
        linear_solver_cls: type[LinearSolver] | None = None,
        vectorize: bool = False,
        linearization_cls: type[Linearization] | None = None,
        linearization_kwargs: dict[str, Any] | None = None,
        linear_solver_kwargs: dict[str, Any] | None = None,
        abs_err_tolerance: float = 1e-10,
        rel_err_tolerance: float = DefaultTolerance(1e-8),
        max_iterations: int = 20,
        step_size: float | Tensor = 1.0,
        **kwargs: Any,
    ) -> None:
        if access.error_metric_fn(objective) is not None:
            raise ValueError(f"{type(self).__name__} minimises the sum of squares; for an error_metric_fn, use DCEM.")
        if linearization_cls is not None and linearization_cls.linearize is not Linearization.linearize:
            raise ValueError(
                f"{linearization_cls.__name__} overrides linearize(), which the solver's loop does not call. Put the "
                "change into a cost's jacobians(), a LinearSolver's solve() or an optimizer's compute_delta()."
            )
        super().__init__(
            objective,
            vectorize=vectorize,
            abs_err_tolerance=abs_err_tolerance,
            rel_err_tolerance=rel_err_tolerance,
            max_iterations=max_iterations,
            step_size=step_size,
            **kwargs,
        )
        if linear_solver_cls is None:
            dense = "check_singular" in (linear_solver_kwargs or {})
            dense |= issubclass(linearization_cls or Linearization, DenseLinearization)
            linear_solver_cls = CholeskyDenseSolver if dense else AutomaticSolver
        self.linear_solver = linear_solver_cls(
            objective,
            linearization_cls=linearization_cls,
            linearization_kwargs=linearization_kwargs,
            **(linear_solver_kwargs or {}),
        )
        self.ordering = self.linear_solver.linearization.ordering
        self._warned: set[tuple[str, str]] = set()

    def reset(self, **kwargs: Any) -> None:
        """Is called at the start of each solve, with its options."""
        self.linear_solver.reset(**kwargs)

    def compute_delta(self, **kwargs: Any) -> Tensor:
        """The step δ, (B, N), for `linear_solver.linearization`."""
        if self._builtin_step is not None:
            return self._builtin_step()
        options = Options({**kwargs, "geodesic_acceleration": False}, type(self).__name__)  # `solve` keeps no factor.
        system = self.linear_solver.linearization._current()
        like = system.model.gradient
        policy, hook = self._policy(options, like), Hook(self.linear_solver, system.layout, kwargs)
        delta = policy.propose(system.model, policy.start(len(like)), hook)[0].delta
        if hook.error is not None:
            raise hook.error
        return delta[:, system.columns]

    def _policy(self, options: Options, like: Tensor) -> Policy:
        """`like` has the batch size, dtype and device."""
        return Policy()

    def _has_builtin_solver(self) -> bool:
        solver = self.linear_solver
        return type(solver).solve in (AutomaticSolver.solve, CholmodSparseSolver.solve) and "solve" not in vars(solver)

    def _optimize_impl(self, **kwargs: Any) -> NonlinearOptimizerInfo:
        options, (max_iterations, absolute, relative) = Options(kwargs, type(self).__name__), self._stopping()
        backward, solver = read_backward(options, max_iterations), self.linear_solver
        solver.linearization._system = None
        self.reset(**kwargs)
        inference = torch.is_inference_mode_enabled()
        with solving(self.objective.device):
            call = Call(self, options, max_iterations, inference)
            like, policy = call.start[0], self._policy(options, call.start[0])
            own_step = type(self).compute_delta is not NonlinearLeastSquares.compute_delta
            hook = Hook(solver, call.layout, kwargs) if own_step or not self._has_builtin_solver() else None
            solve: Any = hook
            name = type(solver).__name__
            if self._has_builtin_solver():
                assert isinstance(solver, AutomaticSolver)
                solve = solver._factoring(call.layout.plan.pattern, like)
                name = solve.factorize.__name__
            if hook is not None and own_step:
                policy = OwnStep(policy, hook, self)
            step_size = per_element("step_size", options.get("step_size", self.params.step_size), len(like), like)
            transform = self._transform(options.get("step_callback"), call)
            slack = options.get("constraint_tolerance", 1e-8 if like.dtype == torch.float64 else 1e-4)
            method = Method(policy, solve, max_iterations, absolute, relative, step_size, transform, slack)
            if hook is None and type(self).reset is NonlinearLeastSquares.reset:
                options.warn_unknown()  # Otherwise they may be meant for the user's own code.
            solution = call.run(method, backward, {"step_size": step_size, "damping": kwargs.get("damping")})
            return call.finish(solution, name, hook.error if hook else None)

    def _transform(self, callback: Callable[..., Tensor] | None, call: Call) -> Callable[[Tensor, int], Tensor] | None:
        if callback is None:
            return None
        columns = self.linear_solver.linearization._columns(call.layout)
        back, fixed = columns.argsort(), call.problem.bounds.fixed if call.problem.bounds else None

        def transform(step: Tensor, iteration: int) -> Tensor:
            new = callback(step[:, columns], iteration)
            if not isinstance(new, Tensor) or new.shape != step.shape:
                raise ValueError(f"step_callback(step, iteration) must return a tensor of shape {tuple(step.shape)}.")
            return new[:, back] if fixed is None else new[:, back].masked_fill(fixed, 0)

        return transform

    def covariance(self, variable: Variable | str, other: Variable | str | None = None) -> Tensor:
        """The block of (AᵀA)⁻¹ for a variable, (B, d, d), or for two, (B, d, e), at the variables' present values.

        It is the covariance in the right tangent space if the weights whiten the residuals. Arrays and selections give
        (B, K, d, e), one block for each element. Fixed coordinates and active bounds have zero variance.
        """
        return covariance(self.linear_solver, variable, other)

    def explain(self) -> str:
        """How the objective is solved: its groups of like costs, the path that each takes and why, and the solver."""
        solver = self.linear_solver
        name = type(solver).__name__
        if isinstance(solver, AutomaticSolver) and self._has_builtin_solver():
            with access.evaluating(self.objective) as (layout, _, values):
                name += f", by {solver._factoriser(layout.plan.pattern, values[0]).__name__}"
        return f"{super().explain()}\nlinear solver: {name}"
