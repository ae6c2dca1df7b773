"""Puts a user's own linear solver, or `compute_delta`, inside the engine's loop."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from solver._engine import Damping, Model, State, Step, StepSolver, Strategy
from solver.core._planning.layout import Layout

from ..linear.linear_solver import LinearSolver
from ..linearization import System


class Hook:
    """Calls a user's function for a step while the solver's linearization shows the engine's model."""

    def __init__(self, solver: LinearSolver, layout: Layout, options: dict[str, Any]) -> None:
        self.solver, self.layout, self.options = solver, layout, options
        self.columns = solver.linearization._columns(layout)
        self.error: RuntimeError | None = None

    def step(self, model: Model, function: Callable[[], Tensor], who: str) -> Step:
        """The step that `function` gives, in the engine's order. A RuntimeError fails it, and is kept in `error`."""
        system, shape = System(model, self.layout, self.columns), model.descent.shape
        try:
            with self.solver.linearization._showing(system):
                delta = function()
        except RuntimeError as error:
            if isinstance(error, NotImplementedError):
                raise
            self.error, delta = error, torch.full_like(model.descent, torch.nan)
        if not isinstance(delta, Tensor) or delta.shape != shape:
            found = tuple(delta.shape) if isinstance(delta, Tensor) else type(delta).__name__
            raise ValueError(f"{who} must return a tensor of shape {tuple(shape)}, not {found}.")
        delta = system.free(system.to_engine(delta)[:, None])[:, 0]
        return Step(delta, delta.isfinite().all(1, keepdim=True))

    def __call__(self, model: Model, damping: Damping | None) -> Step:
        """The user's `LinearSolver.solve`, as the engine's `StepSolver`."""
        arguments: dict[str, Any] = {}
        if damping is not None:
            strength = damping.strength
            if isinstance(strength, Tensor):
                strength = strength[:, 0].expand(model.problem.batch)
            arguments = {"damping": strength, "ellipsoidal_damping": damping.scale is not None}
            arguments["damping_eps"] = damping.floor
        return self.step(model, lambda: self.solver.solve(**arguments), f"{type(self.solver).__name__}.solve")

    def compute_delta(self, optimizer: Any, strategy: Strategy, model: Model, state: State, solve: StepSolver) -> Step:
        """The optimizer's `compute_delta`, which may ask for the strategy's step, in place of that."""
        builtin: list[Step] = []

        def builtin_step() -> Tensor:
            builtin.append(strategy.compute_step(model, state, solve))
            return builtin[-1].direction[:, self.columns]

        # The variables show the present iterate, as `compute_delta` may read them.
        before = {variable: variable.tensor for variable in self.layout.pool_of}
        try:
            for variable, tensor in self.layout.named(model.values).items():
                variable.tensor = tensor
            optimizer._builtin_step = builtin_step
            who = f"{type(optimizer).__name__}.compute_delta"
            step = self.step(model, lambda: optimizer.compute_delta(**self.options), who)
        finally:
            optimizer._builtin_step = None
            for variable, tensor in before.items():
                variable.tensor = tensor
        if not builtin and state.scale is not None:  # The strategy keeps track of the model all the same.
            builtin.append(strategy.compute_step(model, state, lambda *_: step))
        return (
            builtin[-1]._replace(direction=step.direction, regular=step.regular & builtin[-1].regular)
            if builtin
            else step
        )
