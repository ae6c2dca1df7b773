"""Lets one recorded step serve a run of small problems whose graphs all differ, as those of a sliding window do.

Recording a step takes longer than solving such a problem. A recording fixes the sizes of the arrays, but reads the
graph from its indices and its symbolic analysis. So each problem is padded to round sizes, and its graph is written
into those of an earlier one. The spare unknowns are fixed, and the spare costs are padding.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable
from dataclasses import replace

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
_KEPT = 32  # Plans.


@functools.lru_cache(1024)
def capacity(count: int) -> int:
    """The least of 1, 2, 4, 8, 12, 16, 24, 32, 48, … that is not below `count`."""
    power = 1 << (count - 1).bit_length()
    return power * 3 // 4 if 8 < count <= power * 3 // 4 else power


@functools.lru_cache(1024)
def _filling(count: int) -> tuple[np.ndarray, Tensor, Tensor]:
    """For each slot, the row that it holds, as an array and as a tensor, and whether it is spare, (1, slots)."""
    slots = np.arange(capacity(count))
    rows = slots.clip(max=count - 1)
    return rows, torch.from_numpy(rows), torch.from_numpy(slots[None] >= count)


def _padded(x: Tensor) -> Tensor:
    return x if capacity(x.shape[1]) == x.shape[1] else x.index_select(1, _filling(x.shape[1])[1])


class Slots:
    """The plans that have been recorded for one run of problems. Threads must not share it."""

    def __init__(self) -> None:
        self._plans: dict[Hashable, tuple[Plan, list[np.ndarray]]] = {}

    @staticmethod
    def serve(problem: Problem, values: Values, options: MinimizerOptions, solver: sparse.Solver) -> bool:
        """The problem must have no bounds or constraints, an index for each cost's unknowns, and none for data."""
        small = problem.batch * problem.plan.pattern.size <= _LARGEST
        return small and problem.native and solver.is_native and _cuda.on_host(values[0]) and not fuses(problem, solver)

    def iterate(
        self, problem: Problem, values: Values, options: MinimizerOptions, learnable: Learnable, solver: sparse.Solver
    ) -> Summary:
        """As `loop.iterate`."""
        plan, fixed, paddings = self._holding(problem.plan), [], []
        for block in problem.plan.variable_blocks:
            fixed.append(np.arange(capacity(block.count) * block.dof) >= block.count * block.dof)
        for group, padding in zip(problem.plan.groups, problem.paddings):
            spare = _filling(group.count)[2]
            paddings.append(spare.expand(problem.batch, -1) if padding is None else _padded(padding) | spare)
        bounds = Bounds(plan.variable_blocks, torch.from_numpy(np.concatenate(fixed)[None]), (None,) * len(fixed))
        data = tuple(map(_padded, problem.data))
        padded = Problem(plan, data, problem.batch, problem.kernels, tuple(paddings), problem.retractions, bounds)
        solver = sparse.Solver(plan.pattern, solver.dtype, sparse.block_cholesky)
        summary = iterate(padded, tuple(map(_padded, values)), options, learnable, solver)
        found = [x[:, : old.shape[1]].contiguous() for x, old in zip(summary.values, values)]
        return replace(summary, problem=problem, values=tuple(found))

    def _holding(self, plan: Plan) -> Plan:
        """A plan of round sizes, which has this one's graph."""
        dofs, counts = zip(*[(block.dof, capacity(block.count)) for block in plan.variable_blocks])
        spare = [slots - block.count for slots, block in zip(counts, plan.variable_blocks)]
        firsts, shifts = np.cumsum([0, *counts]), np.cumsum([0, *spare])
        pools = [list(group.sources[: blocks.shape[1]]) for group, blocks in zip(plan.groups, plan.pattern.groups)]
        touched = [blocks[_filling(len(blocks))[0]] + shifts[p] for blocks, p in zip(plan.pattern.groups, pools)]
        pattern = sparse.Pattern(np.repeat(dofs, counts), touched)
        analysis = symbolic.analyse(pattern)
        storage = 1 << analysis.storage.bit_length()
        key = dofs, counts, storage, *[(g.function.dim, capacity(g.count), g.sources) for g in plan.groups]
        if (known := self._plans.get(key)) is None:
            if len(self._plans) >= _KEPT:
                del self._plans[next(iter(self._plans))]
            analysis.reserve(storage)
            known = self._plans[key] = _blank(plan, pattern)
        else:
            symbolic.analyse(known[0].pattern).assign(analysis)
        for indices, blocks, p in zip(known[1], touched, pools):
            indices[...] = (blocks - firsts[p]).T
        return known[0]


def _blank(like: Plan, pattern: sparse.Pattern) -> tuple[Plan, list[np.ndarray]]:
    """A plan of the pattern's sizes, and for each group the (unknowns, slots) array of which its indices are views."""
    blocks, groups, start = [], [], 0
    for block in like.variable_blocks:
        blocks.append(replace(block, count=capacity(block.count), start=start))
        start += capacity(block.count) * block.dof
    arrays = [np.zeros(touched.shape[::-1], np.int64) for touched in pattern.groups]
    for group, array in zip(like.groups, arrays):
        indices = *torch.from_numpy(array).unbind(), *group.indices[len(array) :]
        groups.append(replace(group, count=len(array.T), indices=indices))
    return Plan(tuple(blocks), tuple(groups), pattern), arrays
