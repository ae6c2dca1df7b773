"""What a minimisation is asked to do, and where it stands."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from solver._program import pointwise

from ..evaluate.problem import Problem
from ..host import to_host
from ..plan import Values

if TYPE_CHECKING:
    from .linear import Step, StepSolver
    from .model import Model
    from .strategy import Strategy


class Termination(enum.IntEnum):
    """Why a batch element stopped. Failures are negative."""

    RUNNING = 0
    SMALL_COST = 1
    SMALL_CHANGE = 2
    SMALL_RELATIVE_CHANGE = 3
    ROUND_OFF = 4
    SECOND_ORDER = 5
    ITERATION_LIMIT = 6
    STALLED = 7
    IMPRECISE = 8  # Never final: the loop repeats the iteration with the precision fallback.
    NO_MULTIPLIERS = 9
    COLLAPSED = 10
    BAD_START = -1
    BAD_JACOBIAN = -2
    SINGULAR = -3
    BAD_STEP = -4
    INFEASIBLE = -5


class Tolerances(NamedTuple):
    """An element has converged when its cost changes by less than max(absolute, relative * cost). If `checked`, so
    must what the undamped model has left. With both zero it never converges."""

    absolute: float
    relative: float
    checked: bool


@dataclass(frozen=True)
class MinimizerOptions:
    strategy: Strategy
    tolerances: Tolerances
    max_iterations: int
    default_damping: float = 0.0  # Is added to the diagonal where the strategy asks for no damping.
    constant_directions: bool = False  # Gradients pass through the retractions alone.
    keeps_direction: bool = False  # For observers.
    # The user's own code, which must see the whole batch, once in each iteration.
    own_solver: StepSolver | None = None
    own_step: Callable[[Strategy, Model, State, StepSolver], Step] | None = None  # In place of `compute_step`.
    transform: Callable[[Tensor, int], Tensor] | None = None  # Of each step and its iteration.

    @property
    def calls_user(self) -> bool:
        return any((self.own_solver, self.own_step, self.transform))

    def as_taken(self, direction: Tensor, size: Tensor | float, iteration: int) -> Tensor:
        """A strategy's step, after the step size and the user's transform."""
        if not isinstance(size, float) or size != 1:
            direction = _scaled(direction, size)
        return direction if self.transform is None else self.transform(direction, iteration)


@pointwise
def _scaled(direction: Tensor, size: Any) -> Tensor:
    """A direction that is not finite stays so, but gives the step size no gradient."""
    finite = direction.isfinite()
    return torch.where(finite, torch.where(finite, direction, 0) * size, direction)


class Learnable(NamedTuple):
    """The options that may differ between batch elements, and get gradients. Tensors have B rows, or one."""

    step_size: Tensor | float = 1.0
    damping: Tensor | float = 0.0  # At the start.
    variable_damping: Tensor | None = None  # N columns. Every step adds it to the diagonal of JᵀJ,
    relative_variable_damping: Tensor | None = None  # and this multiple of that diagonal.
    multipliers: Tensor | None = None  # Of the constraints, at the start.

    def share(self) -> Tensor | float | None:
        """The step size where it shortens the step, and otherwise one. None: it is one for all."""
        if isinstance(size := self.step_size, float):
            return size if 0 < size < 1 else None
        return _share(size, torch.finfo(size.dtype).eps)


@pointwise
def _share(size: Tensor, epsilon: float) -> Tensor:
    return torch.where(size < 1, size.clamp(min=epsilon), 1)


class History(NamedTuple):
    """What the step evaluator remembers. Each field is a (B or 1, 1) tensor, and starts at its default."""

    termination: Any = 0.0
    iterations: Any = 0.0
    cost: Any = 0.0
    best_cost: Any = math.inf  # Of the best point that had a finite Jacobian. The present one is not counted yet.
    best_iteration: Any = 0.0  # How many iterations had been made when that point was reached.
    least_decrement: Any = math.inf  # Since the best cost last fell by more than round-off.
    accepted: Any = True  # bool: the last step was taken.
    from_best: Any = True  # bool: it started at the best point so far.
    met_undefined: Any = False  # bool: a Jacobian or a discarded step was not finite, which spoils the graph.


class Outcome(NamedTuple):
    """What the host learns of an iteration, in its one wait for the device. Each field is (B,)."""

    termination: np.ndarray
    accepted: np.ndarray
    from_best: np.ndarray

    @staticmethod
    def of(history: History) -> Outcome:
        termination, *flags = to_host(history.termination, history.accepted, history.from_best)
        return Outcome(termination.astype(np.int64), *[flag > 0 for flag in flags])


class Scale(NamedTuple):
    """What Levenberg-Marquardt remembers of its best point. Each field is (B, N)."""

    diagonal: Tensor  # Of JᵀJ.
    metric: Tensor  # The running maximum that the next step starts from.
    inherited: Tensor  # That which the best point started from, and to which a rejected step returns.
    floor: Tensor  # Of the damping's metric, for steps from the best point alone. It is not differentiated.


class State(NamedTuple):
    """All that one iteration hands to the next."""

    history: History
    values: Values
    start: Values | None  # The starting values, which give a solution at zero its scale. None with any manifold.
    best_values: Values | None  # Where a rejected step returns to. None: the strategy takes every step.
    strategy: Any  # Its own (B, 1) tensors, such as the damping or the radius.
    scale: Scale | None
    learnable: Learnable
    direction: Tensor | None  # (B, N): the last step, before its step size.


@dataclass(frozen=True, eq=False)
class Summary:
    """A minimisation as the host sees it. The arrays have one entry for each batch element."""

    problem: Problem
    values: Values
    cost: np.ndarray
    initial_cost: np.ndarray
    termination: np.ndarray
    iterations: np.ndarray
    iteration: int  # How many the batch has finished.
    direction: Tensor | None = None
    met_undefined: bool = False
    fell_back: bool = False  # Some element needed the precision fallback.
    seconds: dict[str, float] = field(default_factory=dict)
    memory: Any = None  # The strategy's.
    least_decrement: Tensor | None = None  # See `History`.

    @property
    def failed(self) -> np.ndarray:
        return self.termination < 0

    @property
    def converged(self) -> np.ndarray:
        return (self.termination > Termination.RUNNING.value) & (self.termination < Termination.ITERATION_LIMIT.value)


Observer = Callable[[Summary], tuple[Problem, Values] | None]
"""Is called at the start and after each iteration. It may give another problem and values to go on with."""
