"""What a solve is asked to do, and where it stands."""

from __future__ import annotations

import enum
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from solver import _cuda

from ..evaluate.problem import Problem
from ..plan import Values
from .model import LinearSolver
from .policies import Policy, State


class Stop(enum.IntEnum):
    """Why a batch element stopped. Failures are negative."""

    RUNNING = 0
    SMALL_COST = 1
    SMALL_CHANGE = 2
    SMALL_RELATIVE_CHANGE = 3
    ROUND_OFF = 4
    ITERATION_LIMIT = 5
    BAD_START = -1
    BAD_JACOBIAN = -2
    SINGULAR = -3
    BAD_STEP = -4
    INFEASIBLE = -5


RUNNING_CODE = int(Stop.RUNNING)  # NumPy compares with an enum member several times more slowly.


@dataclass(frozen=True, eq=False)
class Method:
    """How to step, and when to stop."""

    policy: Policy
    solve: LinearSolver
    max_iterations: int
    absolute_tolerance: float
    relative_tolerance: float
    step_size: Tensor | float = 1.0  # (B or 1, 1)
    transform: Callable[[Tensor, int], Tensor] | None = None  # Of each step and its iteration.
    constraint_tolerance: float = 0.0
    constant_directions: bool = False  # Gradients pass through the retractions alone.

    def tolerance(self, cost: np.ndarray) -> np.ndarray:
        return np.maximum(self.absolute_tolerance, self.relative_tolerance * cost)


class Step(NamedTuple):
    """What it takes to repeat an iteration."""

    iteration: int
    problem: Problem
    values: Values
    state: State
    accepted: np.ndarray


@dataclass(eq=False)
class Progress:
    """Where a solve stands. The arrays have one entry for each batch element."""

    problem: Problem
    values: Values
    cost: np.ndarray
    initial_cost: np.ndarray
    stop: np.ndarray
    iterations: np.ndarray
    allowed: np.ndarray  # The count of iterations at which an element stops.
    state: State
    unpenalised: np.ndarray | None = None  # Under constraints, the cost without their terms.
    iteration: int = 0  # How many the batch has finished.
    delta: Tensor | None = None  # The latest direction.
    singular: dict[int, Tensor] = field(default_factory=dict)  # For an element that failed so, the (N,) mask.
    tainted: bool = False  # Some element's model was not finite, so its graph must not be differentiated.
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    _clock: float = field(default_factory=time.perf_counter)

    @property
    def failed(self) -> np.ndarray:
        return self.stop < 0

    @property
    def converged(self) -> np.ndarray:
        return (self.stop > Stop.RUNNING.value) & (self.stop < Stop.ITERATION_LIMIT.value)

    @property
    def reported(self) -> np.ndarray:
        return self.cost if self.unpenalised is None else self.unpenalised

    def resume(self, elements: np.ndarray, method: Method) -> None:
        """Starts some elements on another minimisation, from where they are."""
        self.stop[elements] = Stop.RUNNING
        self.allowed[elements] = self.iterations[elements] + method.max_iterations
        control = np.where(elements[:, None], method.policy.start(len(elements)).control, self.state.control)
        self.state = self.state._replace(control=control)

    def clock(self, phase: str) -> None:
        """Books the time since the last call."""
        before, self._clock = self._clock, time.perf_counter()
        self.seconds[phase] += self._clock - before


Observer = Callable[[Progress], tuple[Problem, Values] | None]
"""Is called at the start and after each iteration. It may give another problem and point to go on with."""


def to_host(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().numpy().astype(np.float64)


def all_to_host(*rows: Tensor | None) -> list[np.ndarray | None]:
    """Like-shaped tensors without a graph, the first floating, as float64 or bool arrays. One transfer at most."""
    assert rows[0] is not None
    if _cuda.on_host(rows[0]):
        arrays = [row if row is None else row.numpy() for row in rows]
        return arrays if rows[0].dtype is torch.float64 else [_widened(array) for array in arrays]
    found = iter(to_host(torch.stack([row.to(rows[0].dtype) for row in rows if row is not None])))
    return [None if row is None else next(found) > 0 if row.dtype is torch.bool else next(found) for row in rows]


def _widened(array: np.ndarray | None) -> np.ndarray | None:
    return array if array is None or array.dtype == bool else array.astype(np.float64)


def to_device(array: np.ndarray, like: Tensor) -> Tensor:
    return torch.from_numpy(array).to(like.device, non_blocking=True)


def feasible(problem: Problem, values: Values) -> Values:
    return problem.bounds.project(values) if problem.bounds else values
