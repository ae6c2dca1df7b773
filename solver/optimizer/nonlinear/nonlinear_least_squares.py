"""The front of the engine's loop, which every least-squares optimizer shares."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from solver._engine import (
    CONSTRAINT_TOLERANCE,
    FixedDamping,
    Learnable,
    MinimizerOptions,
    Sqp,
    Strategy,
    Tolerances,
    initial_state,
    solving,
)
from solver._uncompiled import uncompiled
from solver.core import Objective
from solver.core import _access as access
from solver.geometry import Variable

from ..linear.linear_solver import LinearSolver
from ..linear.solvers import AutomaticSolver, CholeskyDenseSolver, CholmodSparseSolver
from ..linearization import DenseLinearization, Linearization
from ..options import Options, number, per_element
from ..uncertainty import covariance
from ..variable_damping import read_variable_damping
from .call import Call, read_backward
from .constraints import starting_multipliers
from .hooks import Hook
from .info import NonlinearOptimizerInfo
from .nonlinear_optimizer import DefaultTolerance, NonlinearOptimizer


def _read_sqp(options: Options, dtype: torch.dtype) -> Sqp:
    tolerance = number("constraint_tolerance", options.get("constraint_tolerance", CONSTRAINT_TOLERANCE[dtype]))
    rounds = options.get("constraint_rounds", 40)
    if not number("constraint_rounds", rounds).is_integer() or float(rounds) < 1:
        raise ValueError(f"constraint_rounds must be a whole number, one or more, not {rounds!r}.")
    return Sqp(tolerance, int(rounds))


class NonlinearLeastSquares(NonlinearOptimizer):
    """Linearises, finds a step δ, and retracts by `step_size`·δ, until each batch element has converged.

    An element converges when its cost E changes by less than `rel_err_tolerance`·E (by default 1e-8, and 2e-6 in
    float32), and the undamped model has no more than that left; or when the dtype can resolve no more. Given an
    `abs_err_tolerance`, it also converges when E, or its change, is below that. The linear solver is chosen from the
    structure and the device unless `linear_solver_cls` names one. A subclass may give its own `compute_delta`.
    """

    _builtin_step: Callable[[], Tensor] | None = None
    _fell_back = False  # The last solve needed the precision fallback.
    _constraint_tolerance = 0.0  # That of the last solve.

    @uncompiled
    def __init__(
        self,
        objective: Objective,
        linear_solver_cls: type[LinearSolver] | None = None,
        vectorize: bool = False,
        linearization_cls: type[Linearization] | None = None,
        linearization_kwargs: dict[str, Any] | None = None,
        linear_solver_kwargs: dict[str, Any] | None = None,
        abs_err_tolerance: float = DefaultTolerance(1e-10),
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
        if type(objective).retract_vars_sequence is not Objective.retract_vars_sequence:
            raise ValueError(
                f"{type(objective).__name__} overrides retract_vars_sequence(), which the solver's loop does not call. "
                "Put the change into a manifold's _retract_impl() or an optimizer's compute_delta()."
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
        """A hook that is called at the start of each solve, with its options."""
        self.linear_solver.reset(**kwargs)

    def compute_delta(self, **kwargs: Any) -> Tensor:
        """The step δ, (B, N), for `linear_solver.linearization`."""
        if self._builtin_step is not None:
            return self._builtin_step()
        options = Options({**kwargs, "geodesic_acceleration": False}, type(self).__name__)  # `solve` keeps no factor.
        system = self.linear_solver.linearization._current()
        model, hook = system.model, Hook(self.linear_solver, system.layout, kwargs)
        strategy, damping = self._strategy(options, model.descent)
        settings = MinimizerOptions(strategy, Tolerances(0, 0, False), 1)
        state = initial_state(model.problem, model.values, settings, Learnable(damping=damping))
        delta = strategy.compute_step(model, state, hook).direction
        if hook.error is not None:
            raise hook.error
        return delta[:, system.columns]

    def _strategy(self, options: Options, like: Tensor) -> tuple[Strategy, Tensor | float]:
        """The strategy and its starting damping. `like` has the batch size, dtype and device."""
        return Strategy(), 0.0

    def _has_own_step(self) -> bool:
        return type(self).compute_delta is not NonlinearLeastSquares.compute_delta

    def _has_builtin_solver(self) -> bool:
        solver = self.linear_solver
        return type(solver).solve in (AutomaticSolver.solve, CholmodSparseSolver.solve) and "solve" not in vars(solver)

    def _optimize_impl(self, **kwargs: Any) -> NonlinearOptimizerInfo:
        options, (max_iterations, tolerances) = Options(kwargs, type(self).__name__), self._stopping()
        backward, front = read_backward(options, max_iterations), self.linear_solver
        front.linearization._system = None
        self.reset(**kwargs)
        inference = torch.is_inference_mode_enabled()
        with solving(self.objective.device):
            call = Call(self, options, max_iterations, inference)
            like, builtin = call.start[0], self._has_builtin_solver()
            (strategy, damping), solver = self._strategy(options, like), front._bind(call.layout.plan.pattern, like)
            hook = Hook(front, call.layout, kwargs) if self._has_own_step() or not builtin else None
            step_size = per_element("step_size", options.get("step_size", self.params.step_size), len(like), like)
            by_variable = [
                read_variable_damping(name, options.get(name), self.objective, call.layout, like)
                for name in ("variable_damping", "relative_variable_damping")
            ]
            if not builtin and any(x is not None for x in by_variable):
                raise ValueError(f"{type(front).__name__}.solve takes no variable damping; use a built-in solver.")
            # Given tolerances, Theseus's rules stop where Theseus does. All others confirm convergence by the model.
            checked = tolerances.checked or (strategy.rejects and not isinstance(strategy, FixedDamping))
            sqp = _read_sqp(options, like.dtype)
            multipliers = starting_multipliers(options.get("multipliers"), call.layout, like)
            settings = MinimizerOptions(
                sqp if call.layout.plan.constraints else strategy,
                tolerances._replace(checked=checked),
                max_iterations,
                default_damping=front._damping if isinstance(front, AutomaticSolver) else 0.0,
                keeps_direction=call.callback is not None,
                own_solver=None if builtin else hook,
                own_step=partial(hook.compute_delta, self) if hook and self._has_own_step() else None,
                transform=self._transform(options.get("step_callback"), call),
            )
            if hook is None and type(self).reset is NonlinearLeastSquares.reset:
                options.warn_unknown()  # Otherwise unknown options may be meant for the user's own code.
            learnable = Learnable(step_size, damping, by_variable[0], by_variable[1], multipliers)
            solution = call.run(settings, learnable, solver, backward)
            front.linearization._system = None  # A callback may have linearised at an earlier point.
            self._fell_back, self._constraint_tolerance = solution.summary.fell_back, sqp.tolerance
            name = solver.describe(self._fell_back) if builtin else type(front).__name__
            return call.finish(solution, name, solver if builtin else None, hook.error if hook else None)

    def _transform(self, callback: Callable[..., Tensor] | None, call: Call) -> Callable[[Tensor, int], Tensor] | None:
        """The user's `step_callback`, as a function of steps in the engine's order."""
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

    @uncompiled
    def covariance(
        self, variable: Variable | str, other: Variable | str | None = None, *, ignore_bounds: bool = False
    ) -> Tensor:
        """The block of (AᵀA)⁻¹ for a variable, (B, d, d), or for two, (B, d, e), at the variables' present values.

        It is the covariance in the right tangent space if the weights whiten the residuals. Arrays and selections give
        (B, K, d, e), one block for each element. Fixed coordinates have zero variance. So do those that a bound holds,
        with a warning, unless `ignore_bounds`. Under constraints it is the covariance given that they hold, and an
        active inequality counts as a bound does. A singular batch element gets NaN, with a warning.
        """
        return covariance(self.linear_solver, variable, other, ignore_bounds, self._constraint_tolerance)

    def explain(self) -> str:
        """How the objective is solved: its groups of like costs, the path that each takes and why, and the solver."""
        solver = self.linear_solver
        name = type(solver).__name__
        if isinstance(solver, AutomaticSolver) and self._has_builtin_solver():
            with access.evaluating(self.objective) as (layout, _, values):
                name += f", by {solver._bind(layout.plan.pattern, values[0]).describe(self._fell_back)}"
        return f"{super().explain()}\nlinear solver: {name}"
