"""Lets one recorded step serve a run of small problems whose graphs all differ, as those of a sliding window do.

Recording a step takes longer than solving such a problem. A recording fixes the sizes of the arrays, but reads the
graph from its indices and its symbolic analysis. So each problem is padded to round sizes, and its graph is written
into those of an earlier one. The spare unknowns are fixed, and the spare costs are padding.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from solver import _cuda
from solver import _sparse as sparse
from solver._sparse import symbolic

from ..bounds import Bounds
from ..evaluate.problem import Problem
from ..plan import Plan, Values
from .advance import fuses
from .loop import iterate
from .state import Learnable, MinimizerOptions, Summary

_LARGEST = 2000  # Coordinates in the whole batch. Beyond that, iterating on the padding takes longer than recording.
_SPARE = 200  # Coordinates that may be padding, whatever the size. Otherwise at most half of them are.
_LEAST = 8  # Costs, which fill a vector register.
_KEPT = 32  # Plans.


def capacity(count: int) -> int:
    """The least of 1, 2, 3, 4, 6, 8, 12, 16, 24, … that is not below `count`."""
    power = 1 << (count - 1).bit_length()
    return power * 3 // 4 if count <= power * 3 // 4 else power


class _Filling(NamedTuple):
    """How some rows fill more slots: the last one is repeated."""

    rows: np.ndarray
    as_tensor: Tensor
    spare: Tensor  # bool (1, slots)

    def of(self, x: Tensor) -> Tensor:
        return x if x.shape[1] == len(self.rows) else x.index_select(1, self.as_tensor)


@functools.lru_cache(1024)
def _filling(count: int, slots: int) -> _Filling:
    rows = np.arange(slots).clip(max=count - 1)
    return _Filling(rows, torch.from_numpy(rows), torch.from_numpy(np.arange(slots)[None] >= count))


class _Roomy:
    """A plan like a given one, with so many slots for each variable block and then for each group."""

    def __init__(self, like: Plan, slots: list[int]) -> None:
        self.slots = slots
        self.plan: Plan | None = None
        counts, dofs = slots[: len(like.variable_blocks)], [block.dof for block in like.variable_blocks]
        self._sizes, self._firsts = np.repeat(dofs, counts), np.array([0, *itertools.accumulate(counts)])
        starts = [0, *itertools.accumulate(map(operator.mul, dofs, counts))]
        self.blocks = tuple([replace(b, count=n, start=x) for b, n, x in zip(like.variable_blocks, counts, starts)])
        self.size = starts[-1]
        self._pools = [np.array(g.sources[: x.shape[1]]) for g, x in zip(like.groups, like.pattern.groups)]
        self._indices = [np.zeros((len(pools), n), np.int64) for pools, n in zip(self._pools, slots[len(counts) :])]
        self._groups = tuple(
            [
                replace(group, count=len(x.T), indices=(*torch.from_numpy(x).unbind(), *group.indices[len(x) :]))
                for group, x in zip(like.groups, self._indices)
            ]
        )

    def hold(self, given: Plan, fillings: Sequence[_Filling]) -> Plan:
        """Takes the graph of a plan that fits."""
        firsts, touched = np.array([0, *itertools.accumulate([block.count for block in given.variable_blocks])]), []
        for blocks, filling, pools, indices in zip(given.pattern.groups, fillings, self._pools, self._indices):
            indices.T[...] = rows = blocks.take(filling.rows, 0) - firsts[pools]
            touched.append(rows + self._firsts[pools])
        analysis = symbolic.analyse_for_one_solve(self._sizes, touched)
        if self.plan is None or analysis.storage > symbolic.analyse(self.plan.pattern).storage:
            self.plan = Plan(self.blocks, self._groups, sparse.Pattern(self._sizes, touched))
            symbolic.analyse(self.plan.pattern).reserve(4 * analysis.storage)  # Unused room takes no time.
        symbolic.analyse(self.plan.pattern).assign(analysis)
        return self.plan


class PaddedPlans:
    """The plans that have been recorded for one run of problems. Threads must not share it."""

    def __init__(self) -> None:
        self._plans: dict[Hashable, _Roomy] = {}

    @staticmethod
    def serve(problem: Problem, values: Values, solver: sparse.Solver) -> bool:
        """The problem must have no bounds or constraints, an index for each cost's unknowns, and none for data."""
        small = problem.batch * problem.plan.pattern.size <= _LARGEST
        return small and problem.native and solver.is_native and _cuda.on_host(values[0]) and not fuses(problem, solver)

    def iterate(
        self, problem: Problem, values: Values, options: MinimizerOptions, learnable: Learnable, solver: sparse.Solver
    ) -> Summary:
        """As `loop.iterate`."""
        given, pools = problem.plan, len(values)
        counts = [block.count for block in given.variable_blocks] + [group.count for group in given.groups]
        roomy = self._fitting(given, counts)
        fillings = list(map(_filling, counts, roomy.slots))
        plan, fixed = roomy.hold(given, fillings[pools:]), np.ones((1, roomy.size), bool)
        for block, count in zip(plan.variable_blocks, counts):
            fixed[0, block.start : block.start + count * block.dof] = False
        tensors, paddings = [*map(_Filling.of, fillings, values), *problem.data], []
        for group, filling, padding in zip(given.groups, fillings[pools:], problem.paddings):
            spare = filling.spare if problem.batch == 1 else filling.spare.expand(problem.batch, -1)
            paddings.append(spare if padding is None else filling.of(padding) | spare)
            for i in group.sources:
                if i >= pools and tensors[i].shape[1] > 1:  # One row serves any count.
                    tensors[i] = filling.of(tensors[i])
        bounds = Bounds(plan.variable_blocks, torch.from_numpy(fixed), (None,) * pools)
        data, start = tuple(tensors[pools:]), tuple(tensors[:pools])
        padded = Problem(plan, data, problem.batch, problem.kernels, tuple(paddings), problem.retractions, bounds)
        solver = sparse.Solver(plan.pattern, solver.dtype, sparse.block_cholesky)
        summary = iterate(padded, start, options, learnable, solver)
        found = [x.narrow(1, 0, count).contiguous() for x, count in zip(summary.values, counts)]
        return replace(summary, problem=problem, values=tuple(found))

    def _fitting(self, plan: Plan, counts: list[int]) -> _Roomy:
        """Slots only grow, so that a window whose size swings is soon recorded for good."""
        pools, size = len(plan.variable_blocks), plan.pattern.size
        # Only a small problem has a precision fallback in float64, and padding must not take that away.
        most = symbolic.SMALL if (small := size <= symbolic.SMALL) else size + max(size, _SPARE)
        key = small, *[block.dof for block in plan.variable_blocks], *[(g.function.dim, g.sources) for g in plan.groups]
        known = self._plans.pop(key, None)
        if known is None or known.size > most or any(map(operator.gt, counts, known.slots)):
            least = known.slots if known and known.size <= most else [1] * pools + [_LEAST] * len(plan.groups)
            slots = list(map(max, map(capacity, counts), least))
            if (known := _Roomy(plan, slots)).size > most:
                known = _Roomy(plan, counts[:pools] + slots[pools:])
        if len(self._plans) >= _KEPT:
            del self._plans[next(iter(self._plans))]
        return self._plans.setdefault(key, known)
