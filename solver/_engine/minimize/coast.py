"""Runs a small solve's uneventful iterations with next to no Python.

Gauss-Newton and fixed damping take every step. Until an element is about to stop or fail there is nothing to decide,
and an iteration is four prepared native calls. The first eventful one is left for the loop to repeat. The iterates
are exactly the loop's own.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from solver import _cuda

from ..evaluate.native import NativeKernel
from ..evaluate.problem import moving
from ..plan import ERROR, VariableBlock
from .model import Factoring
from .policies import ClassicLevenbergMarquardt, Policy
from .progress import Method, Progress
from .referee import Referee
from .workspace import Workspace

_LARGEST = 1 << 17  # Values in the Jacobian. Beyond that, repeating an iteration costs more than the Python in all.


def can_coast(progress: Progress, method: Method, workspace: Workspace) -> bool:
    problem, policy = progress.problem, method.policy
    return (
        (type(policy) is Policy or (type(policy) is ClassicLevenbergMarquardt and not policy.adaptive))
        and isinstance(method.solve, Factoring)
        and method.transform is None
        and not isinstance(method.step_size, Tensor)
        and not (problem.bounds and problem.bounds.bounded)
        and all(kernel is None or isinstance(kernel, NativeKernel) for kernel in problem.retractions)
        and sum([block.numel() for block in workspace.jacobian.blocks]) <= _LARGEST
        and _cuda.on_host(workspace.values[0])
        and not np.count_nonzero(progress.stop)
    )


class _Mover:
    """Moves one space's unknowns in place, and can take the last move back."""

    def __init__(self, block: VariableBlock, kernel: NativeKernel | None, x: Tensor, solution: np.ndarray) -> None:
        self._now, self._share = x.numpy(), solution[:, block.start : block.start + block.count * block.dof]
        self._before, self._step = np.empty_like(self._now), np.empty(self._share.shape, solution.dtype)
        step = self._step.reshape(-1, block.count, block.dof)
        self._retract: Callable[[], object] = partial(np.add, self._before, step, self._now)
        if kernel is not None:
            operands = kernel.arguments(moving(block, torch.from_numpy(self._before), torch.from_numpy(step)))
            self._retract = kernel.program(ERROR).prepare([x], *operands)

    def move(self, factor: float) -> None:
        self._before[...] = self._now
        np.multiply(self._share, factor, self._step)
        self._retract()

    def undo(self) -> None:
        self._now[...] = self._before


def coast(progress: Progress, method: Method, workspace: Workspace, referee: Referee) -> None:
    assert isinstance(method.solve, Factoring) and not isinstance(method.step_size, Tensor)
    problem, model = progress.problem, workspace.model(progress.values)
    gradient, diagonal = workspace.reduce()
    solve = method.solve.repeater(model, method.policy.damping_of(model, progress.state), gradient)
    if solve is None or (solution := solve()) is None:
        return
    variable_blocks = zip(problem.plan.variable_blocks, problem.retractions, workspace.values)
    movers = [_Mover(block, kernel, x, solution.numpy()) for block, kernel, x in variable_blocks]  # type: ignore[arg-type]
    slopes, squares = gradient.numpy(), diagonal.numpy()
    costs = [cost.numpy() for cost in workspace.linearization.costs]
    with np.errstate(all="ignore"):
        while math.isfinite(np.add.reduce(slopes + squares, None)):
            progress.clock("linear solver")
            for mover in movers:
                mover.move(-method.step_size)
            workspace.linearization.run()
            if not referee.waves_through(np.add.reduce(costs[0] if len(costs) == 1 else np.hstack(costs), 1)):
                for mover in movers:
                    mover.undo()
                break
            if progress.iteration == method.max_iterations:
                break
            workspace.reduce()
            progress.clock("residuals and Jacobians")
            if solve() is None:
                break
    progress.values = tuple([x.clone() for x in workspace.values])
    referee.catch_up()
