"""Graduated non-convexity: rejects outliers without a good starting point."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from solver._engine import following_start
from solver.core import GemanMcClureLoss, GNCRobustCostFunction
from solver.core import _access as access
from solver.core.array import Array, owner, present
from solver.core.complex_errors import width_of
from solver.geometry import Variable

from ..optimizer import Optimizer
from .info import NonlinearOptimizerInfo
from .info import NonlinearOptimizerStatus as Status
from .nonlinear_least_squares import NonlinearLeastSquares

_LAST_SOLVE_ONLY = ("backward_", "implicit_", "dlm_", "track_")


@dataclass
class GNCInfo(NonlinearOptimizerInfo):
    """The info of the last solve, except that `initial_err` and `iterations` cover the whole schedule.

    Attributes:
        inliers: Cost name to bool: the squared weighted error is within the radius. The shape is (B,), or (B, K) for a
            cost over arrays, with one more axis for the residuals under `flatten_dims`. An absent cost is no inlier,
            but one whose weight is zero is.
        annealed: (B,) bool. The result is the schedule's; otherwise a direct solve from the start was as good.
    """

    inliers: dict[str, Tensor] = field(default_factory=dict)
    annealed: Tensor | None = None


class GraduatedNonConvexity(Optimizer):
    """Runs an optimizer while lowering μ, the `gnc_control_val` of every cost with `GemanMcClureLoss`, to 1.

    Each batch element starts from μ = 2·max(s/c) over its squared weighted errors s and radii c, where the loss is
    nearly quadratic, takes up to `stage_iterations` steps, and divides μ by `factor`. That needs no good start, but it
    also throws one away, and many outliers can then bend the solution for good. So each element is also solved
    directly at μ = 1, and takes the route that ends at the lower cost, unless that one alone has failed or is
    infeasible.

    The last solve of that route has the optimizer's own settings, and is the one that gradients pass through.
    None reaches the start of a free unknown. Afterwards the control values are 1.

        layer = th.TheseusLayer(th.GraduatedNonConvexity(th.LevenbergMarquardt(objective)))
        solution, info = layer(inputs, {"backward_mode": "implicit"})
        info.inliers["loop_closures"]
    """

    def __init__(self, optimizer: NonlinearLeastSquares, factor: float = 1.4, stage_iterations: int = 2) -> None:
        if not isinstance(optimizer, NonlinearLeastSquares):
            raise ValueError(f"Pass an optimizer such as th.LevenbergMarquardt(...), not a {type(optimizer).__name__}.")
        if not (factor > 1 and stage_iterations >= 1):
            raise ValueError(f"Need factor > 1 and stage_iterations >= 1, but got {factor} and {stage_iterations}.")
        super().__init__(optimizer.objective)
        self.optimizer, self.factor, self.stage_iterations = optimizer, factor, stage_iterations
        if not self._costs():
            raise ValueError("The objective has no th.GNCRobustCostFunction with th.GemanMcClureLoss to anneal.")

    def explain(self) -> str:
        return self.optimizer.explain()

    def _costs(self) -> dict[str, GNCRobustCostFunction]:
        return {
            name: cost
            for name, cost in self.objective.cost_functions.items()
            if isinstance(cost, GNCRobustCostFunction) and issubclass(cost.loss_cls, GemanMcClureLoss)
        }

    def _optimize_impl(self, **kwargs: Any) -> GNCInfo:
        controls = list(dict.fromkeys(owner(cost.gnc_control_val) for cost in self._costs().values()))
        starts, report, done = self._values(), kwargs.get("progress_callback"), 0

        def progress(iteration: int, costs: Any) -> None:
            nonlocal done
            if report is not None and (iteration or not done):
                done += iteration > 0
                report(done, costs)

        options = kwargs if report is None else {**kwargs, "progress_callback": progress}
        trial = {name: value for name, value in options.items() if not name.startswith(_LAST_SOLVE_ONLY)}
        try:
            with torch.no_grad():
                _assign(controls, torch.ones(1))
                direct = self.optimizer.optimize(**trial)
                _restore(starts)
                iterations, staged = self._anneal(controls, trial), self._values()
                _assign(controls, torch.ones(1))
                gradual = self.optimizer.optimize(**trial)
                # The margin keeps round-off from choosing between two routes to one minimum.
                lower = gradual.last_err < direct.last_err * (1 - 1e-5)
                works, worked = (_is_sound(info).to(lower.device) for info in (gradual, direct))
                annealed = torch.where(works == worked, lower, works)
                _restore(staged)
                _restore(starts, ~annealed)
            self._reconnect_fixed(starts)
            last = self.optimizer.optimize(**options)
        except BaseException:
            _restore(starts)
            _assign(controls, torch.ones(1))
            raise
        with torch.no_grad():
            inliers = {name: ratio <= 1 for name, ratio in self._ratios(controls, absent=torch.inf).items()}
        iterations = sum((info.iterations for info in (direct, gradual, last)), iterations)
        whole = {**vars(last), "initial_err": direct.initial_err, "iterations": iterations}
        return GNCInfo(**whole, inliers=inliers, annealed=annealed.cpu())

    def _values(self) -> dict[Variable, Tensor]:
        return {variable: variable.tensor for variable in self.objective.optim_vars.values()}

    def _ratios(self, controls: list[Variable], absent: float) -> dict[str, Tensor]:
        """s/c for each cost, or the value `absent`. With a huge μ the loss is s itself, so one evaluation of the
        objective gives them all."""
        _assign(controls, torch.tensor([torch.finfo(self.objective.dtype).eps ** -2]))
        try:
            squares = self.objective.error().square()
        finally:
            _assign(controls, torch.ones(1))
        every, ratios = self.objective.cost_functions, {}
        parts = dict(zip(every, squares.split([cost._count() * width_of(cost) for cost in every.values()], dim=1)))
        for name, cost in self._costs().items():
            radius = cost.log_loss_radius.tensor.exp()
            ratio = parts[name].unflatten(1, (cost._count(), width_of(cost))) / radius.flatten(1)[:, :, None]
            ratio = ratio.where(present(cost._all_variables()).to(ratio.device)[:, :, None], absent)
            ratio = ratio if cost.flatten_dims else ratio.sum(2)
            ratios[name] = ratio if any(isinstance(v, Array) for v in cost._all_variables()) else ratio[:, 0]
        return ratios

    def _anneal(self, controls: list[Variable], options: dict[str, Any]) -> Tensor:
        """The stages with μ above 1. Returns each element's number of iterations."""
        parts = [ratio[:, None].flatten(1) for ratio in self._ratios(controls, absent=0).values()]
        ratios = torch.nn.functional.pad(torch.cat(parts, dim=1), (0, 1))  # The graph may be empty.
        mu = (2 * ratios.amax(1)).nan_to_num(1, posinf=1).to("cpu", torch.float64)
        iterations, params = torch.zeros_like(mu, dtype=torch.long), self.optimizer.params
        self.optimizer.params = replace(params, max_iterations=min(self.stage_iterations, params.max_iterations))
        try:
            while (active := mu > 1).any():
                _assign(controls, mu.clamp(min=1))
                before = self._values()
                iterations = iterations + self.optimizer.optimize(**options).iterations * active
                # An element whose schedule has ended waits, so that it gets the result that it would get alone.
                _restore(before, ~active)
                mu = mu / self.factor
        finally:
            self.optimizer.params = params
        return iterations

    def _reconnect_fixed(self, starts: dict[Variable, Tensor]) -> None:
        """Puts the fixed values back in the graph: the stages ran without one, but the solution depends on them."""
        layout = access.layout(self.objective)
        blocks = {v: block for pool, block in zip(layout.pools, layout.plan.variable_blocks) for v in pool.variables}
        for variable, fixed in access.fixed(self.objective).items():
            start = starts[variable]
            if fixed.all():  # It may be a Parameter, which the variable must go on following.
                variable.tensor = start
            elif start.requires_grad:
                now, start = (x if isinstance(variable, Array) else x[:, None] for x in (variable.tensor, start))
                mask = torch.from_numpy(fixed).to(start.device)
                variable.tensor = following_start(blocks[variable], mask, now.detach(), start).view_as(variable.tensor)


def _is_sound(info: NonlinearOptimizerInfo) -> Tensor:
    """bool (B,): the solve has not failed, and has met any constraints."""
    return torch.from_numpy((info.status != Status.FAIL) & (info.status != Status.INFEASIBLE))


def _restore(values: dict[Variable, Tensor], elements: Tensor | None = None) -> None:
    """Gives the variables these values: for some batch elements, or for all."""
    if elements is None or elements.any():
        for variable, tensor in values.items():
            if elements is not None:
                chosen = elements.to(tensor.device).view(-1, *[1] * (tensor.ndim - 1))
                tensor = torch.where(chosen, tensor, variable.tensor)
            variable.tensor = tensor


def _assign(controls: list[Variable], mu: Tensor) -> None:
    for control in controls:
        shape = control.shape[1:]
        control.tensor = mu.to(control.tensor).view(-1, *[1] * len(shape)).repeat(1, *shape)
