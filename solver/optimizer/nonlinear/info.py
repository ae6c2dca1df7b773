"""What a solve reports."""

from __future__ import annotations

import enum
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from solver._engine import Summary, Termination, Values, detached, select_values, to_device
from solver.core._planning.layout import Layout

from ..optimizer import OptimizerInfo


class NonlinearOptimizerStatus(enum.Enum):
    """How a batch element's solve ended. `info.reason` says more.

    `STALLED`: it can make no progress, and is not known to be at a minimum. `INFEASIBLE`: its constraints cannot be met
    near its values. `FAIL`: a value was not finite, or its linear system was singular.
    """

    START = 0
    CONVERGED = 1
    MAX_ITERATIONS = 2
    FAIL = -1
    INFEASIBLE = 3
    STALLED = 4


_MEANINGS = {
    Termination.RUNNING: (NonlinearOptimizerStatus.START, "still running"),
    Termination.SMALL_COST: (NonlinearOptimizerStatus.CONVERGED, "the cost is zero, or below abs_err_tolerance"),
    Termination.SMALL_CHANGE: (NonlinearOptimizerStatus.CONVERGED, "the cost changed by less than abs_err_tolerance"),
    Termination.SMALL_RELATIVE_CHANGE: (
        NonlinearOptimizerStatus.CONVERGED,
        "the cost changed by less than rel_err_tolerance",
    ),
    Termination.ROUND_OFF: (NonlinearOptimizerStatus.CONVERGED, "no decrease is left that the dtype can resolve"),
    Termination.SECOND_ORDER: (NonlinearOptimizerStatus.CONVERGED, "the exact Hessian shows a minimum"),
    Termination.ITERATION_LIMIT: (NonlinearOptimizerStatus.MAX_ITERATIONS, "max_iterations was reached"),
    Termination.STALLED: (
        NonlinearOptimizerStatus.STALLED,
        "no step lowers the cost, though the model says that one should. That happens at a kink, on a plateau, "
        "beside a far stiffer cost, with data far from its origin and with a wrong Jacobian; "
        "smooth the residual, start elsewhere, use float64, centre the data, or run th.utils.check_jacobians",
    ),
    Termination.NO_MULTIPLIERS: (
        NonlinearOptimizerStatus.STALLED,
        "the multipliers grow without limit, since an active constraint has no slope here, and the point may not be a "
        "minimum. That happens at the apex of a squared cone; write the constraint with a norm, or as linear pieces",
    ),
    Termination.COLLAPSED: (
        NonlinearOptimizerStatus.STALLED,
        "the samples have shrunk to a point, though wider ones find a lower cost; raise init_sigma or n_elite, or "
        "solve again from here",
    ),
    Termination.BAD_START: (NonlinearOptimizerStatus.FAIL, "the cost is not finite at the starting values"),
    Termination.BAD_JACOBIAN: (NonlinearOptimizerStatus.FAIL, "a Jacobian is not finite"),
    Termination.SINGULAR: (NonlinearOptimizerStatus.FAIL, "the linear system is singular"),
    Termination.BAD_STEP: (NonlinearOptimizerStatus.FAIL, "a step led to a cost that is not finite"),
    Termination.INFEASIBLE: (NonlinearOptimizerStatus.INFEASIBLE, "the constraints cannot be met near this point"),
}
# Row t holds the status and the reason of termination t. Negative codes index from the end.
OUTCOMES = np.empty((2 * len(Termination), 2), dtype=object)
OUTCOMES[[int(stop) for stop in _MEANINGS]] = list(_MEANINGS.values())


@dataclass
class NonlinearOptimizerInfo(OptimizerInfo):
    """The outcome for each of the B batch elements. Nothing in it holds a graph. T is `max_iterations`,
    or the number of steps where constraints took more.

    Attributes:
        best_solution: Name to CPU tensor at the lowest cost, with `track_best_solution`.
        status: (B,) array of `NonlinearOptimizerStatus`.
        converged_iter: (B,) one-based iteration of convergence, or -1.
        best_iter: (B,) zero-based iteration that gave the lowest cost, with `track_best_solution`.
        err_history: (B, T + 1) costs from the start on, padded with inf, with `track_err_history`.
        last_err: (B,) final cost.
        best_err: (B,) lowest cost, with `track_best_solution`.
        state_history: Name to (B, *storage, T + 1) values, padded with inf, with `track_state_history`.
        initial_err: (B,) cost at the start.
        iterations: (B,) number of trial steps.
        reason: (B,) array of plain-text reasons for stopping.
        gauss_newton_fallback: (B,) bool. The Hessian was indefinite, so the implicit gradient uses JᵀJ.
        multipliers: Constraint name to its Lagrange multipliers, shaped like its error.
        violation: (B,) largest constraint violation, where there are constraints.
        seconds: Where the time went.
        differentiable: (B,) bool, where a constrained solution has a gradient attached: it is a true derivative. It is
            not if the solve did not converge, the solution is not isolated, or an inequality or a bound holds with a
            multiplier of zero.
    """

    converged_iter: Tensor
    best_iter: Tensor
    err_history: Tensor | None
    last_err: Tensor
    best_err: Tensor | None
    state_history: dict[str, Tensor] | None
    initial_err: Tensor | None = None
    iterations: Tensor | None = None
    reason: np.ndarray | None = None
    gauss_newton_fallback: Tensor | None = None
    multipliers: dict[str, Tensor] = field(default_factory=dict)
    violation: Tensor | None = None
    seconds: dict[str, float] = field(default_factory=dict)
    _heading: str = field(default="", repr=False)
    differentiable: Tensor | None = None

    def summary(self) -> str:
        """A short report: sizes, solver, costs, iterations, reasons for stopping, and where the time went."""
        lines = [self._heading] if self._heading else []
        if (
            self.initial_err is not None
            and self.iterations is not None
            and self.reason is not None
            and len(self.reason)
        ):
            mean = " (batch mean)" if len(self.status) > 1 else ""
            fewest, most = int(self.iterations.min()), int(self.iterations.max())
            lines.append(f"cost: {self.initial_err.nanmean():.8g} -> {self.last_err.nanmean():.8g}{mean}")
            lines.append(f"iterations: {most}" if fewest == most else f"iterations: {fewest} to {most}")
            outcomes = Counter(zip(self.status, self.reason)).most_common(5)
            lines += [f"{count} x {status.name}: {reason}" for (status, reason), count in outcomes]
        if self.violation is not None:
            lines.append(f"largest constraint violation: {self.violation.max():.3g}")
        if self.gauss_newton_fallback is not None and self.gauss_newton_fallback.any():
            lines.append(f"{int(self.gauss_newton_fallback.sum())} x implicit gradient from the Gauss-Newton matrix")
        if self.differentiable is not None and not self.differentiable.all():
            lines.append(
                f"{int((~self.differentiable).sum())} x no derivative: unconverged, not isolated, or at a kink"
            )
        if self.seconds:
            phases = ", ".join(f"{phase} {1e3 * spent:.1f}" for phase, spent in self.seconds.items())
            lines.append(f"time: {1e3 * sum(self.seconds.values()):.1f} ms ({phases})")
        return "\n".join(lines)


def _like(costs: np.ndarray, like: Tensor) -> Tensor:
    return to_device(costs.astype(np.float32 if like.dtype is torch.float32 else np.float64), like)


class Tracker:
    """Keeps the histories and the best point that the options ask for, and makes the info."""

    def __init__(self, layout: Layout, iterations: int, best: bool, costs: bool, states: bool) -> None:
        self.layout, self.length = layout, iterations + 1
        self.tracks_best, self.constrained = best, bool(layout.plan.constraints)
        self.costs: list[np.ndarray] | None = [] if costs else None
        self.states: list[Values] | None = [] if states else None
        self.best: tuple[Values, np.ndarray, np.ndarray] | None = None

    @property
    def needed(self) -> bool:
        return self.tracks_best or self.costs is not None or self.states is not None

    def note(self, summary: Summary) -> None:
        if self.costs is not None:
            self.costs.append(summary.cost)
        if self.states is not None:
            self.states.append(tuple(x.cpu() for x in detached(summary.values)))
        if self.tracks_best:
            values = detached(summary.values)
            best, cost, when = self.best or (values, summary.cost, np.zeros_like(summary.iterations))
            # Under constraints a lower cost may just be a less feasible point, so the latest counts as the best.
            has_stepped = (summary.iterations == summary.iteration) & (summary.iteration > 0)
            better = (summary.cost < cost) | (self.constrained & has_stepped)
            best = select_values(to_device(better, values[0]), values, best)
            self.best = (
                best,
                np.where(better, summary.cost, cost),
                np.where(better, summary.iteration - 1, when),
            )

    def _by_name(self, values: Values) -> dict[str, Tensor]:
        return {variable.name: tensor for variable, tensor in self.layout.named(values).items()}

    def _padded(self, frames: list[Tensor]) -> Tensor:
        padding = [torch.full_like(frames[0], torch.inf)] * (self.length - len(frames))
        return torch.stack(frames + padding, dim=-1)

    def info(self, summary: Summary) -> NonlinearOptimizerInfo:
        like, stops = summary.values[0], summary.termination
        info = NonlinearOptimizerInfo(
            best_solution=None,
            status=OUTCOMES[:, 0].take(stops),
            converged_iter=torch.from_numpy(np.where(summary.converged, summary.iterations, -1)),
            best_iter=torch.from_numpy(np.zeros(len(stops), np.int64)),
            err_history=None,
            last_err=_like(summary.cost, like),
            best_err=None,
            state_history=None,
            initial_err=_like(summary.initial_cost, like),
            iterations=torch.from_numpy(summary.iterations.copy()),
            reason=OUTCOMES[:, 1].take(stops),
            seconds=dict(summary.seconds),
        )
        if self.best is not None:
            info.best_solution = self._by_name(tuple(x.cpu() for x in self.best[0]))
            info.best_err = _like(self.best[1], like)
            info.best_iter = torch.tensor(self.best[2], device="cpu")
        if self.costs is not None:
            info.err_history = self._padded([torch.from_numpy(c).to(torch.get_default_dtype()) for c in self.costs])
        if self.states is not None:
            info.state_history = self._by_name(tuple(self._padded(list(frames)) for frames in zip(*self.states)))
        return info
