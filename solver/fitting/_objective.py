"""The objective of a fit, which is kept for the next call with the same function."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from solver import _engine as engine
from solver.core import Array, AutoDiffCostFunction, Objective, ScaleCostWeight
from solver.core import _access as access
from solver.core._planning.layout import Layout
from solver.geometry import Variable
from solver.optimizer.linear import CholeskyDenseSolver
from solver.optimizer.nonlinear import LevenbergMarquardt
from solver.optimizer.options import Options

from ._arrays import Argument
from ._losses import Loss, PoissonCost, robustified
from ._memo import MEMO
from ._trial import trial
from ._unknowns import Unknowns

# A network's weights share one unit, and a damping scaled by JᵀJ's diagonal lets those with little effect run off. So
# it gets Levenberg's, in small factors since its valleys are long. The second value is the starting damping.
_NETWORK_RULE = engine.AdaptiveDamping(False, 0.0, down=3.0, up=4.0, accept=1e-3, smallest=1e-30, largest=1e30), 0.01


Residual = Callable[[Sequence[Tensor], Sequence[Any]], Tensor]
"""A function of one problem: of its unknowns' tensors, and of its data's values."""


@dataclass(frozen=True, eq=False)
class Task:
    """A batch of least-squares problems, as `curve_fit` or `least_squares` has read it from its arguments."""

    name: str  # What messages call the user's function.
    function: Any  # The user's function.
    residual: Residual
    constants: Hashable  # All else on which the residual depends.
    unknowns: Unknowns
    data: Sequence[Argument]
    bounds: tuple[Tensor, Tensor] | None
    loss: Loss
    f_scale: Tensor | None  # (B or 1, 1), under a robust loss.
    pure: bool

    def error(self, unknowns: Sequence[Tensor], data: Sequence[Tensor]) -> Tensor:
        """One problem's real (1, m) residuals, from one row of each tensor."""
        error = self.residual(unknowns, [argument.values(x) for argument, x in zip(self.data, data)])
        return (torch.view_as_real(error.resolve_conj()) if error.dtype.is_complex else error).reshape(1, -1)

    def inputs(self) -> list[Tensor]:
        """The tensors of the objective's variables, in the order of `Fitter.names`."""
        found = [x for tensors in self.unknowns.tensors() for x in tensors] + [argument.rows for argument in self.data]
        if self.f_scale is not None:
            found.append(1 / self.f_scale)
        if self.bounds is not None:
            sides = [side.split(self.unknowns.sizes, dim=1) for side in self.bounds]
            found += [x for part, *pair in zip(self.unknowns.parts, *sides) if part.group is None for x in pair]
        return found


class Fitter(LevenbergMarquardt):
    """Levenberg-Marquardt on a task's objective of one cost. It solves any part of the batch, and gives no warnings."""

    def __init__(self, task: Task) -> None:
        parts, inputs = task.unknowns.variables(), task.inputs()
        self.unknowns = [variable for part in parts for variable in part]
        count, rest = len(self.unknowns), (x[:1].detach().clone() for x in inputs[len(self.unknowns) :])
        # The cost reaches its task through this list, which is empty between calls, so that it holds no data.
        current: list[Task] = []

        def err_fn(optim_vars: Sequence[Variable], aux_vars: Sequence[Variable]) -> Tensor:
            return current[0].error([v.tensor for v in optim_vars], [v.tensor for v in aux_vars])

        def error(*rows: Tensor) -> Tensor:
            return task.error(rows[:count], rows[count:])

        one_cost = [argument.rows.flatten(0, -2) for argument in task.data]
        dim = trial(task.name, error, inputs[:count], one_cost, warn=True).shape[1]
        if not dim:
            raise ValueError(f"{task.name} returned no residual.")
        data = [Variable(x, a.name) if x.ndim == 2 else Array(Variable, x, a.name) for a, x in zip(task.data, rest)]
        scales = [] if task.f_scale is None else [Variable(next(rest), "1 / f_scale")]
        kind = PoissonCost if task.loss is PoissonCost else AutoDiffCostFunction
        weight = ScaleCostWeight(scales[0] if scales else 1.0)
        cost = robustified(kind(self.unknowns, err_fn, dim, weight, data, task.name, pure=task.pure), task.loss)
        cost.pure = task.pure
        objective, limits = Objective(inputs[0].dtype).to(inputs[0].device), list[Variable]()
        objective.add(cost)
        for part, variables in zip(task.unknowns.parts, parts):
            if task.bounds is not None and part.group is None:
                limits += [Variable(next(rest), f"{side} bound of {part.name}") for side in ("lower", "upper")]
                objective.set_bounds(variables[0], *limits[-2:])
        self.is_network = task.unknowns.module is not None
        # Torch forms JᵀJ from the long, dense Jacobian of a network faster than the native assembly does.
        super().__init__(objective, CholeskyDenseSolver if self.is_network else None)
        self.names, self.current = [v.name for v in (*self.unknowns, *data, *scales, *limits)], current

    def minimize(
        self, problem: engine.Problem, start: engine.Values, tolerance: float, max_iterations: int
    ) -> engine.Solution:
        strategy, damping = _NETWORK_RULE if self.is_network else self._strategy(Options({}, ""), start[0])
        options = engine.MinimizerOptions(strategy, engine.Tolerances(0.0, tolerance, True), max_iterations)
        solver = self.linear_solver._bind(problem.plan.pattern, start[0])
        backward = engine.Backward(engine.BackwardMode.IMPLICIT)
        return engine.solve_problem(problem, start, options, engine.Learnable(1.0, damping), solver, backward, None)


_Binding = tuple[Fitter, Layout, engine.Problem, engine.Values]


@contextmanager
def evaluating(task: Task) -> Iterator[_Binding]:
    """The task's optimizer, and the engine's view of its objective, which holds while the context lasts."""
    inputs, unknowns = task.inputs(), task.unknowns
    forms = [argument.form for argument in (*unknowns.parts, *task.data)]
    key = (task.constants, task.loss, task.bounds is None, task.pure, inputs[0].device, unknowns.named, *forms)

    def bind(fitter: Fitter) -> _Binding:
        if not (task.pure and fitter.current):  # The guards of a pure function follow the references to its tensors.
            fitter.current[:] = [task]
        with access.evaluating(fitter.objective, dict(zip(fitter.names, inputs))) as view:
            return fitter, *view

    found = None
    if (fitter := MEMO.take(task.function, key)) is not None:
        try:
            found = bind(fitter)
        except ValueError:  # A captured tensor may have changed its size. A new fitter meets any real fault again.
            fitter = None
    found = found or bind(Fitter(task))
    if name := unknowns.weight_among(found[2].kernels[0].captured):
        raise ValueError(
            f"{task.name} reads the weight {name!r} through a saved reference, and would only ever see its starting "
            "value. Read it from the module that the function is given or, if its start is meant, copy it beforehand."
        )
    with engine.solving(inputs[0].device):
        yield found
    if not task.pure:
        found[0].current.clear()
    MEMO.put(task.function, key, found[0])
