"""Records the step once for a structure, and binds that recording to each graph.

A structure is the functions, the options and the shapes of the elements. The step is called on a plan whose counts are
`Size`s and whose indices are placeholders. Binding puts a graph's own in their place, in native code, so a new graph,
such as each update of a smoother brings, costs little more than its symbolic analysis.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from torch import Tensor

from solver import _sparse as sparse
from solver._program import RecordedStep, Recorder, Runner, flatten, fused, rare_work, select

from ..evaluate.problem import Problem
from ..plan import Plan
from .state import MinimizerOptions, State, Termination
from .step import step

T = TypeVar("T")
# A step that ends so leaves its element as it was, for the precision fallback or the whole fused form to repeat it.
DISCARDED = Termination.IMPRECISE.value
_RUNNERS, _STRUCTURES = 16, 128  # That are kept for each pattern, and in the process.
_recorded: dict[Any, RecordedStep] = {}


class Form(enum.Enum):
    """Of a recorded step. A fused one has a node for each number, and so serves only its own graph."""

    SEPARATE = enum.auto()  # A launch for each kernel.
    FUSED = enum.auto()  # One program.
    FUSED_USUAL = enum.auto()  # That, without the rare work under `when`. An iteration that needs any is discarded.


def runner_for(
    problem: Problem, state: State, options: MinimizerOptions, solver: sparse.Solver, form: Form
) -> tuple[Runner, list[Tensor], list[Tensor]]:
    """The runner, and its constants and state. It serves any values and any batch size. It is kept with the pattern,
    and so must not refer to that."""
    plan, arguments = problem.plan, (problem.arrays(), state)
    (constants, of_constants), (fields, of_state) = map(flatten, arguments)
    structure = problem.recipe(), options, solver.method, solver.is_precise
    indices = [index for group in plan.groups for index in group.indices if index is not None]

    def bound() -> Runner:
        if form is not Form.SEPARATE:
            return Runner(_fused(problem, arguments, options, solver, form), [], [], None, state)
        analysis = sparse.analysis_to_bind(plan.pattern, solver.dtype)
        counts = [analysis.storage, plan.pattern.size**2, *[block.count for block in plan.variable_blocks]]
        counts += [*plan.pattern.counts, *[x.shape[1] for x in constants + fields]]
        key = (
            structure,
            solver.is_small,
            flatten(arguments, leading=2)[1],
            *[min(count, 2) for count in counts],
        )
        recorded = _kept(_recorded, _STRUCTURES, key, lambda: _separate(problem, arguments, options, solver, counts))
        return Runner(recorded, counts, indices, analysis, state)

    key = structure, form, of_constants, of_state, *indices
    return _kept(plan.pattern.cached("runners", dict), _RUNNERS, key, bound), constants, fields


def _kept(cache: dict[Any, T], most: int, key: Any, make: Callable[[], T]) -> T:
    if (found := cache.get(key)) is None:
        for oldest in list(cache)[: -most + 1]:
            cache.pop(oldest, None)
        found = cache[key] = make()
    return found


def _separate(
    problem: Problem, arguments: tuple[Any, State], options: MinimizerOptions, solver: sparse.Solver, counts: list[int]
) -> RecordedStep:
    recorder = Recorder(counts)
    plan = _for_any_graph(problem.plan, recorder)
    general, solver = replace(problem, plan=plan), replace(solver, pattern=plan.pattern)

    def separately(arrays: Any, state: State) -> State:
        return step(general.with_arrays(arrays, 1), state, options, solver, recorder, 0)

    return RecordedStep(recorder, separately, *arguments, DISCARDED)


def _for_any_graph(plan: Plan, recorder: Recorder) -> Plan:
    """It takes the recorder's counts in the order in which `runner_for` lists them."""
    storages, blocks, size, groups = (recorder.next_count(), recorder.next_count()), [], 0, []
    for block in plan.variable_blocks:
        blocks.append(replace(block, count=recorder.next_count(), start=size))
        size += blocks[-1].count * block.dof
    for group in plan.groups:
        count = recorder.next_count()
        indices: Any = tuple([None if index is None else recorder.index(count) for index in group.indices])
        groups.append(replace(group, count=count, indices=indices))
    pattern = sparse.AnyPattern(size, [group.count for group in groups], plan.pattern, *storages)
    return Plan(tuple(blocks), tuple(groups), pattern)


def _fused(
    problem: Problem, arguments: tuple[Any, State], options: MinimizerOptions, solver: sparse.Solver, form: Form
) -> RecordedStep:
    recorder = Recorder()

    def in_lanes(arrays: Any, state: State, fuser: Any) -> State:
        with rare_work(skip=form is Form.FUSED_USUAL) as skipped:
            new = step(problem.with_arrays(arrays, 1), state, options, solver, fuser, 0)
        termination = new.history.termination
        for mask in skipped:
            termination = select(mask, DISCARDED, termination)
        return new._replace(history=new.history._replace(termination=termination))

    def together(arrays: Any, state: State) -> State:
        new = fused(in_lanes, (arrays, state), solver.dtype)
        recorder.book("fused iterations")
        return new

    return RecordedStep(recorder, together, *arguments, DISCARDED)
