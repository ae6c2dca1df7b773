"""Repeats some of a solve's accepted steps with a graph: the last few, or those of the elements that did not fail."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ..minimize.loop import remembered, scaled
from ..minimize.model import Model
from ..minimize.policies import State
from ..minimize.progress import Method, Progress, Step, feasible, to_device
from ..plan import Values, detached, select, with_derivative_of


class Log:
    """Each batch element's last `depth` accepted steps."""

    def __init__(self, batch: int, depth: int) -> None:
        self.steps: dict[int, Step] = {}
        self.recent = np.full((depth, batch), -1)  # Iteration numbers, oldest first.
        self.cut = np.zeros(batch, bool)  # The element has taken earlier steps, too.

    def __call__(self, step: Step) -> None:
        moved = step.accepted
        self.cut |= moved & (self.recent[0] >= 0)
        self.recent[:-1, moved] = self.recent[1:, moved]
        self.recent[-1, moved] = step.iteration
        scale = step.state.scale
        state = step.state._replace(scale=None if scale is None else scale.detach())
        self.steps[step.iteration] = step._replace(values=detached(step.values), state=state)
        if self.cut.any():
            self.steps = {i: self.steps[i] for i in np.unique(self.recent) if i >= 0}

    def rounds(self, kept: np.ndarray, aligned: bool) -> Iterator[np.ndarray]:
        """The iteration that each element repeats in each round, or -1. Aligned, `depth` rounds serve all elements,
        however far apart they stopped; that needs every iteration to have computed the same function."""
        recent = np.where(kept, self.recent, -1)
        rounds = recent if aligned else [np.where((recent == i).any(0), i, -1) for i in np.unique(recent)]
        return (chosen for chosen in rounds if chosen.max() >= 0)


def replay(progress: Progress, method: Method, start: Values, log: Log) -> Values:
    """The solution, differentiated through the logged steps of the elements that did not fail."""
    kept, like = ~progress.failed, start[0]
    values, scale = feasible(progress.problem, start), None
    oldest = np.where(log.cut, log.recent[0], -1)
    if log.cut.any():
        resumed = detached(values)
        for i in np.unique(oldest[log.cut]):
            mask, step = to_device(oldest == i, like), log.steps[i]
            resumed = select(mask, step.values, resumed)
            if step.state.scale is not None:
                scale = remembered(oldest == i, step.state.scale, scale)
        if progress.problem.bounds:
            with torch.no_grad():
                gradient = progress.problem.gradient(resumed)
            resumed = progress.problem.bounds.attach(resumed, start, gradient)
        values = select(to_device(log.cut, like), resumed, values)

    aligned = method.transform is None and len({step.problem for step in log.steps.values()}) == 1
    for chosen in log.rounds(kept, aligned):
        values, scale = _repeat(method, log, chosen, values, scale)
    surrogate = select(to_device(kept, like), values, detached(progress.values))
    # A failed element's last good value may itself be NaN, and must not be touched by arithmetic.
    return select(to_device(kept, like), tuple(map(with_derivative_of, progress.values, surrogate)), surrogate)


def _repeat(
    method: Method, log: Log, chosen: np.ndarray, values: Values, scale: Tensor | None
) -> tuple[Values, Tensor | None]:
    latest = log.steps[chosen.max()]
    problem, inner, rows = latest.problem.only(chosen >= 0, values)
    control = np.empty_like(latest.state.control)
    for i in np.unique(chosen[rows]):
        control[chosen[rows] == i] = log.steps[i].state.control[rows[chosen[rows] == i]]
    state = State(control, None if scale is None else scale[to_device(rows, scale)])
    with torch.set_grad_enabled(not method.constant_directions):
        direction, new_scale = method.policy.propose(Model.at(problem, inner), state, method.solve)
    moved = feasible(problem, problem.retract(inner, scaled(method, direction, latest.iteration)))
    if new_scale is not None:
        scale = remembered(chosen >= 0, new_scale, scale)
    return select(to_device(chosen >= 0, values[0]), moved, values), scale
