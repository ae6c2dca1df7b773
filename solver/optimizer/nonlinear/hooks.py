"""Puts a user's own linear solver, or `compute_delta`, inside the engine's loop."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from solver._engine.minimize import model as engine
from solver._engine.minimize.model import Damping, Direction, Model
from solver._engine.minimize.policies import Policy, State, Trial, Verdict
from solver.core._planning.layout import Layout

from ..linear.linear_solver import LinearSolver
from ..linearization import System


class Hook:
    """Calls a user's function for a step while the solver's linearization shows the engine's model."""

    def __init__(self, solver: LinearSolver, layout: Layout, options: dict[str, Any]) -> None:
        self.solver, self.layout, self.options = solver, layout, options
        self.columns = solver.linearization._columns(layout)
        self.error: RuntimeError | None = None

    def direction(self, model: Model, function: Callable[[], Tensor], who: str) -> Direction:
        system, shape = System(model, self.layout, self.columns), model.gradient.shape
        try:
            with self.solver.linearization._showing(system):
                delta = function()
        except RuntimeError as error:
            if isinstance(error, NotImplementedError):
                raise
            self.error, delta = error, torch.full_like(model.gradient, torch.nan)
        if not isinstance(delta, Tensor) or delta.shape != shape:
            found = tuple(delta.shape) if isinstance(delta, Tensor) else type(delta).__name__
            raise ValueError(f"{who} must return a tensor of shape {tuple(shape)}, not {found}.")
        delta = system.free(system.to_engine(delta)[:, None])[:, 0]
        return Direction(delta, delta.isfinite().all(1))

    def __call__(self, model: Model, damping: Damping | None) -> Direction:
        """The user's `LinearSolver.solve`, as the engine's linear solver."""
        arguments: dict[str, Any] = {}
        if damping is not None:
            strength = damping.strength
            if isinstance(strength, Tensor):
                strength = strength[:, 0].expand(model.problem.batch)
            arguments = {"damping": strength, "ellipsoidal_damping": damping.scale is not None}
            arguments["damping_eps"] = damping.floor
        return self.direction(model, lambda: self.solver.solve(**arguments), f"{type(self.solver).__name__}.solve")


class OwnStep(Policy):
    """A built-in policy whose steps come from the optimizer's `compute_delta`, which may ask for the built-in step."""

    def __init__(self, base: Policy, hook: Hook, optimizer: Any) -> None:
        self.base, self.hook, self.optimizer = base, hook, optimizer
        self.survives_overflow, self.survives_singularity = base.survives_overflow, base.survives_singularity

    def start(self, batch: int) -> State:
        return self.base.start(batch)

    def propose(self, model: Model, state: State, solve: engine.LinearSolver) -> tuple[Direction, Tensor | None]:
        proposals = []

        def builtin() -> Tensor:
            proposals.append(self.base.propose(model, state, solve))
            return proposals[-1][0].delta[:, self.hook.columns]

        # The variables show the present iterate, as `compute_delta` may read them.
        before = {variable: variable.tensor for variable in self.hook.layout.pool_of}
        try:
            for variable, tensor in self.hook.layout.named(model.values).items():
                variable.tensor = tensor
            self.optimizer._builtin_step = builtin
            who = f"{type(self.optimizer).__name__}.compute_delta"
            direction = self.hook.direction(model, lambda: self.optimizer.compute_delta(**self.hook.options), who)
        finally:
            self.optimizer._builtin_step = None
            for variable, tensor in before.items():
                variable.tensor = tensor
        if not proposals:
            return direction, None
        inner, scale = proposals[-1]
        return Direction(direction.delta, direction.ok & inner.ok, inner.singular, restraint=inner.restraint), scale

    def predict(self, model: Model, state: State, step: Tensor) -> Tensor | None:
        return self.base.predict(model, state, step)

    def judge(self, state: State, trial: Trial) -> Verdict:
        return self.base.judge(state, trial)
