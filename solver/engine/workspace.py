"""Where the loop gets its models and trial costs."""

from __future__ import annotations

from functools import cached_property
from typing import cast

from torch import Tensor

from solver.sparse import BlockJacobian

from .model import Model
from .native import NativeKernel
from .plan import COST, Point, per_element
from .problem import Problem, total


class Evaluator:
    """Makes new tensors each time, which a graph may keep."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    def model(self, point: Point) -> Model:
        return Model.at(self.problem, point)

    def cost(self, point: Point, taken: bool) -> Tensor:
        """`taken`: the next model will be at this point, and the present one's Jacobian is no longer needed."""
        return self.problem.cost(point)


class _Programs:
    """One program for each group, and the tensors that it writes. The last of those is the cost."""

    def __init__(self, problem: Problem, kind: int | str, like: Tensor) -> None:
        self.problem = problem
        self.programs = [cast(NativeKernel, kernel).program(kind) for kernel in problem.kernels]
        pairs = zip(self.programs, problem.plan.groups)
        self.outputs = [program.outputs(like, problem.batch, group.count) for program, group in pairs]
        self.costs = [outputs[-1] for outputs in self.outputs]

    def run(self, point: Point) -> None:
        for (kernel, operands, padding), program, outputs in zip(self.problem.each(point), self.programs, self.outputs):
            program.write(outputs, *cast(NativeKernel, kernel).arguments(operands))
            if padding is not None:
                for output in outputs:
                    output.masked_fill_(per_element(padding.mask, output), 0)


class Workspace(Evaluator):
    """For native kernels and no graph: each model overwrites the one before.

    A large solve then holds one Jacobian and touches no new pages, and a small one skips most of its calls into torch.
    """

    def __init__(self, problem: Problem, like: Tensor) -> None:
        super().__init__(problem)
        self._linearize, self._ahead = _Programs(problem, "linearize", like), False
        self._residuals, blocks, _ = zip(*self._linearize.outputs)
        self._jacobian = BlockJacobian(problem.plan.pattern, blocks)
        self._reduce = self._jacobian.reduction(self._residuals)

    @cached_property
    def _measure(self) -> _Programs:
        return _Programs(self.problem, COST, self._residuals[0])

    def model(self, point: Point) -> Model:
        if not self._ahead:
            self._linearize.run(point)
        self._ahead = False
        return Model.of(self.problem, point, self._residuals, self._jacobian, *self._reduce())

    def cost(self, point: Point, taken: bool) -> Tensor:
        # The next Jacobian's program gives the cost on the way.
        programs, self._ahead = self._linearize if taken else self._measure, taken
        programs.run(point)
        return total(programs.costs)
