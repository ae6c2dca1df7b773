"""Several steps that a GPU makes without the host waiting for any.

The host queues them as if every element went on, and none needed the rare work under `when`. It then reads how each
step ended, and gives each element the last state that was valid for it. The later ones are thrown away.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from solver import _sparse as sparse
from solver._program import map_leaves, rare_work, select

from ..evaluate.problem import Problem
from ..host import to_device, to_host
from .state import MinimizerOptions, State, Termination
from .step import Clock, step


class Queued(NamedTuple):
    """The arrays are (B,)."""

    state: State
    termination: np.ndarray  # Where it is IMPRECISE, the state is the one before that step.
    taken: np.ndarray  # How many of the steps count.
    missed: np.ndarray  # bool: the next one needs rare work.


def queue_steps(
    problem: Problem, state: State, options: MinimizerOptions, solver: sparse.Solver, clock: Clock, count: int
) -> Queued:
    states, skipped = [state], []
    for _ in range(count):
        with rare_work(skip=True) as masks:
            states.append(step(problem, states[-1], options, solver, clock, 0))
        skipped += masks
    columns = torch.cat([later.history.termination for later in states[1:]])
    if skipped:
        columns = torch.cat([columns, torch.cat(skipped).to(columns.dtype)])
    terminations, wanted = np.split(to_host(columns)[0].reshape(-1, problem.batch).astype(np.int64), [count])
    misses = wanted.reshape(count, len(skipped) // count, problem.batch).sum(1) > 0

    ends = misses | (terminations != Termination.RUNNING.value)
    ends[-1] = True
    last = ends.argmax(0), np.arange(problem.batch)
    missed = misses[last]
    termination = np.where(missed, Termination.RUNNING.value, terminations[last])
    taken = last[0] + ~(missed | (termination == Termination.IMPRECISE.value))
    state = states[taken.max()]
    for fewer in np.unique(taken)[:-1]:
        state = map_leaves(partial(select, to_device(taken == fewer, columns)), states[fewer], state)
    return Queued(state, termination, taken, missed)
