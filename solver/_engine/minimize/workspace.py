"""Where the loop gets its models and trial costs."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, cast

from torch import Tensor

from solver._sparse import BlockJacobian

from ..evaluate.native import NativeKernel
from ..evaluate.problem import Problem, total
from ..plan import COST, Values, per_element
from .model import Model


class Evaluator:
    """Makes new tensors each time, which a graph may keep."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    def model(self, values: Values) -> Model:
        return Model.at(self.problem, values)

    def cost(self, values: Values, taken: bool) -> Tensor:
        """`taken`: the next model will be at this point, and the present one's Jacobian is no longer needed."""
        return self.problem.cost(values)


class _Programs:
    """One program for each group, and the tensors that it writes. The last of those is the cost."""

    def __init__(self, problem: Problem, kind: int | str, values: Values) -> None:
        self._problem, self._point, self._padded = problem, values, any(problem.paddings)
        self._programs = [cast(NativeKernel, kernel).program(kind) for kernel in problem.kernels]
        pairs = zip(self._programs, problem.plan.groups)
        self.outputs = [program.outputs(values[0], problem.batch, group.count) for program, group in pairs]
        self.costs = [outputs[-1] for outputs in self.outputs]
        self._launches = [] if self._padded else self._prepare()

    def _prepare(self) -> list[Callable[[], Any]]:
        launches: list[Callable[[], Any]] = []
        for (kernel, operands, padding), program, outputs in zip(
            self._problem.each(self._point), self._programs, self.outputs
        ):
            launches.append(program.prepare(outputs, *cast(NativeKernel, kernel).arguments(operands)))
            if padding is not None:
                launches += [partial(y.masked_fill_, per_element(padding.mask, y), 0) for y in outputs]
        return launches

    def run(self) -> None:
        for launch in self._prepare() if self._padded else self._launches:  # Padding works on copies of the point.
            launch()


class Workspace(Evaluator):
    """For native kernels and no graph: programs read one copy of the point, and each model overwrites the last.

    A large solve then holds one Jacobian and touches no new pages, and a small one skips most of its calls into torch.
    """

    def __init__(self, problem: Problem, like: Values) -> None:
        super().__init__(problem)
        self.values = tuple([x.new_empty(*x.shape) for x in like])
        self.linearization = _Programs(problem, "linearize", self.values)
        self._residuals, blocks, _ = zip(*self.linearization.outputs)
        self.jacobian = BlockJacobian(problem.plan.pattern, blocks)
        self.reduce = self.jacobian.reduction(self._residuals)
        self._ahead = False

    @cached_property
    def _measurement(self) -> _Programs:
        return _Programs(self.problem, COST, self.values)

    def _run(self, programs: _Programs, values: Values) -> None:
        for own, x in zip(self.values, values):
            own.copy_(x)
        programs.run()

    def model(self, values: Values) -> Model:
        if not self._ahead:
            self._run(self.linearization, values)
        self._ahead = False
        return Model.of(self.problem, values, self._residuals, self.jacobian, *self.reduce())

    def cost(self, values: Values, taken: bool) -> Tensor:
        # The next Jacobian's program gives the cost on the way.
        programs, self._ahead = self.linearization if taken else self._measurement, taken
        self._run(programs, values)
        return total(programs.costs)
