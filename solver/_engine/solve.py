"""A whole solve: the loop, then the gradient in the chosen backward mode."""

from __future__ import annotations

import enum
from dataclasses import dataclass, replace

import numpy as np
import torch

from solver import _sparse as sparse
from solver._messages import member

from .constraints.lagrangian import AugmentedLagrangian, constraint_groups
from .constraints.multipliers import with_best_multipliers
from .evaluate.problem import Problem
from .gradients.dlm import dlm
from .gradients.implicit import implicit
from .gradients.replay import Log, replay
from .minimize.loop import iterate
from .minimize.model import Factoring
from .minimize.progress import Method, Observer, Progress, feasible
from .plan import Values, detached


class BackwardMode(enum.Enum):
    """How gradients pass back through a solve. The forward values are the same in every mode."""

    UNROLL = 0
    IMPLICIT = 1
    TRUNCATED = 2
    DLM = 3
    FIRST_ORDER = 4

    @staticmethod
    def resolve(key: str | BackwardMode) -> BackwardMode:
        return member(BackwardMode, key, "backward mode")


@dataclass(frozen=True)
class Backward:
    mode: BackwardMode = BackwardMode.UNROLL
    steps: int = 0  # truncated
    epsilon: float = 1e-2  # dlm
    gauss_newton: bool = False  # implicit


@dataclass(frozen=True, eq=False)
class Solution:
    values: Values
    progress: Progress
    approximate: np.ndarray  # Elements whose implicit gradient fell back on the Gauss-Newton matrix.
    reaches_start: bool  # Gradients reach every element's starting values.


def minimize(problem: Problem, start: Values, method: Method, backward: Backward, observe: Observer | None) -> Solution:
    mode, wanted = backward.mode, torch.is_grad_enabled()
    unrolled = mode in (BackwardMode.UNROLL, BackwardMode.FIRST_ORDER)
    if mode is BackwardMode.FIRST_ORDER:
        method = replace(method, constant_directions=True)
    constrained, log = bool(constraint_groups(problem)), None
    if constrained and mode in (BackwardMode.TRUNCATED, BackwardMode.DLM):
        raise ValueError(f"backward_mode={mode.name.lower()!r} does not work with constraints; use 'implicit'.")
    if wanted and not constrained and (unrolled or mode is BackwardMode.TRUNCATED):
        log = Log(problem.batch, max(1, method.max_iterations if unrolled else backward.steps))
    with torch.set_grad_enabled(wanted and unrolled):
        values = feasible(problem, start if torch.is_grad_enabled() else detached(start))
        if constrained:
            observe = lagrangian = AugmentedLagrangian(problem, values, method, observe)
            problem = lagrangian.problem
        progress = iterate(problem, values, method, observe, log)
    if constrained:
        progress.problem = with_best_multipliers(progress)

    values, approximate = progress.values, np.zeros(problem.batch, bool)
    spoilt = progress.tainted or progress.failed.any()
    if not wanted or progress.failed.all():
        values = detached(values)
    elif mode is BackwardMode.IMPLICIT or (constrained and spoilt):  # The multipliers' updates cannot be replayed.
        values, approximate = implicit(progress, start, backward.gauss_newton)
    elif mode is BackwardMode.DLM:
        like = start[0]
        chosen = sparse.choose(problem.plan.pattern, problem.batch, like.dtype, like.device)
        factorize = method.solve.factorize if isinstance(method.solve, Factoring) else chosen
        values = dlm(progress, start, factorize, backward.epsilon)
    elif log is not None and (not unrolled or spoilt):
        values = replay(progress, method, start, log)
    if wanted and mode is not BackwardMode.FIRST_ORDER and not any(x.requires_grad for x in values):
        # No step was taken. The gradient is then zero, and a training loop should get that and not an error.
        inputs = (*problem.data, *(x for kernel in problem.kernels for x in kernel.captured))
        if nothing := [x.flatten()[:0].to(values[0]) for x in inputs if x.requires_grad]:
            values = tuple(x + torch.cat(nothing).sum() for x in values)
    progress.clock("preparing gradients")
    return Solution(values, progress, approximate, not log.cut.any() if log else unrolled and not spoilt)
