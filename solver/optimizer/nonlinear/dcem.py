"""The differentiable cross-entropy method, which needs the objective's values but not its Jacobians."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from solver import _sparse as sparse
from solver._engine import (
    REPORTED,
    BackwardMode,
    Bounds,
    Problem,
    Solution,
    Stopwatch,
    Summary,
    Termination,
    Tolerances,
    Values,
    detached,
    dlm,
    minimum_near,
    ordinary,
    select_values,
    solving,
    to_device,
    to_host,
    with_derivative_of,
    without_failures,
)
from solver.core import Objective
from solver.core import _access as access
from solver.core.array import specimen
from solver.geometry import Vector

from ..options import Options
from ..variable_ordering import VariableOrdering
from .call import Call, read_backward
from .info import NonlinearOptimizerInfo
from .nonlinear_optimizer import NonlinearOptimizer

Coordinates = float | Sequence[float] | Tensor
_NARROWEST = 1e-3  # Of `init_sigma`: the samples that check convergence lie on all scales from that to this share.
_MARGIN = 10  # Tolerances by which one of those must be better. Ordinary searches end a few from the minimum.


class DCEM(NonlinearOptimizer):
    """The cross-entropy method with a differentiable choice of elites, for objectives over `Vector` variables.

    Each iteration draws `n_sample` points Xᵢ ~ N(μ, σ²) and scores them by fᵢ = E(Xᵢ), standardised if `normalize`.
    With wᵢ = sigmoid(ν − temp·fᵢ), and ν such that Σw = `n_elite`, it sets μ = ΣwᵢXᵢ/Σw and σ² = Σwᵢ(Xᵢ − μ)²/Σw.
    The weights are a softmax for one elite, and pick the best samples outright if `temp` is None or infinite. Samples
    whose score is not finite are left out. E is the objective's `error_metric`, which may be your own.

    `init_sigma`, `lb` and `ub` broadcast against (B, N), with columns in `ordering`; `optimize` takes `init_sigma` too.
    The start, every sample and the result keep to `lb` and `ub`, and to the objective's bounds and fixed values.
    ν is found to round-off, so `lml_verbose` and `lml_eps` have no effect. The backward modes are unroll and dlm, which
    differentiates the minimum near the result. An element stops once the mean's cost has settled, and no sample is
    better by more than the tolerance. If a wider sample is much better, it has stalled.
    """

    def __init__(
        self,
        objective: Objective,
        vectorize: bool = False,
        max_iterations: int = 50,
        n_sample: int = 100,
        n_elite: int = 5,
        temp: float | Tensor | None = 1.0,
        init_sigma: Coordinates = 1.0,
        lb: Coordinates | None = None,
        ub: Coordinates | None = None,
        lml_verbose: bool = False,
        lml_eps: float = 1e-3,
        normalize: bool = True,
        abs_err_tolerance: float = 1e-6,
        rel_err_tolerance: float = 1e-4,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            objective,
            vectorize=vectorize,
            abs_err_tolerance=abs_err_tolerance,
            rel_err_tolerance=rel_err_tolerance,
            max_iterations=max_iterations,
            **kwargs,
        )
        self.ordering = VariableOrdering(objective)
        self.n_samples, self.n_elite, self.temp, self.normalize = n_sample, n_elite, temp, normalize
        self.init_sigma, self.lb, self.ub = init_sigma, lb, ub
        self._check()

    def _check(self) -> None:
        samples, elites = self.n_samples, self.n_elite
        if not (isinstance(samples, Integral) and isinstance(elites, Integral) and 1 <= elites < samples):
            raise ValueError(f"DCEM needs whole numbers 1 <= n_elite < n_sample, but got {elites!r} and {samples!r}.")
        if self.temp is not None and not self.temp > 0:
            raise ValueError(f"temp must be positive, or None to pick the best samples outright, not {self.temp!r}.")
        for name, variable in self.objective.optim_vars.items():
            if not isinstance(element := specimen(variable), Vector):
                raise ValueError(
                    f"DCEM samples Vector variables only, but {name!r} is a {type(element).__name__}. "
                    "Optimise a Vector, and apply exp_map to it in the cost."
                )
        if self.objective.constraints:
            raise ValueError("DCEM keeps to bounds, but not to constraints; add them as costs with a large weight.")

    def _optimize_impl(self, **kwargs: Any) -> NonlinearOptimizerInfo:
        self._check()
        options, (max_iterations, tolerances) = Options(kwargs, type(self).__name__), self._stopping()
        mode = BackwardMode.resolve(options.get("backward_mode", "unroll"))
        if mode is not BackwardMode.UNROLL and (mode is not BackwardMode.DLM or access.error_metric_fn(self.objective)):
            raise NotImplementedError(
                f"DCEM has no backward mode {mode.name.lower()!r} for this objective; use 'unroll'. "
                "Without an error_metric_fn, 'dlm' works too."
            )
        backward, inference = read_backward(options, max_iterations), torch.is_inference_mode_enabled()
        with solving(self.objective.device):
            search = _Search(self, options, max_iterations, inference)
            sigma = search.coordinates("init_sigma", options.get("init_sigma", self.init_sigma))
            if not (sigma.isfinite() & (sigma >= 0)).all():
                raise ValueError(f"init_sigma must be finite and not negative, but holds {float(sigma.min())}.")
            options.warn_unknown()
            if not search.layout.plan.groups:
                return search.finish(search.unsolved(), "no samples", None, None)
            with torch.set_grad_enabled(search.grad_enabled and mode is BackwardMode.UNROLL):
                summary = search.minimize(sigma, max_iterations, tolerances)
            values = summary.values
            if not search.grad_enabled or summary.failed.all():
                values = detached(values)
            elif mode is BackwardMode.DLM:
                pattern = search.layout.plan.pattern
                solver = sparse.Solver(
                    pattern, sigma.dtype, sparse.choose(pattern, len(sigma), sigma.dtype, sigma.device)
                )
                nearest = replace(summary, values=minimum_near(summary, solver))
                surrogate = dlm(nearest, search.start, solver.precise, backward.epsilon)
                values = without_failures(summary, tuple(map(with_derivative_of, values, surrogate)))
            solution = Solution(values, summary, np.zeros(len(sigma), bool), True)
            return search.finish(solution, f"{self.n_samples} samples", None, None)


class _Search(Call):
    """One call of DCEM. Means, deviations and samples are (..., B, N) tensors in the engine's order."""

    def __init__(self, optimizer: DCEM, options: Options, max_iterations: int, inference: bool) -> None:
        super().__init__(optimizer, options, max_iterations, inference)
        self.order = self.layout.ordered_columns(optimizer.ordering).argsort()
        self.problem = self.bounded(self.problem)

    def for_callback(self, summary: Summary) -> dict[str, Tensor]:
        return {name: variable.tensor for name, variable in self.objective.optim_vars.items()}

    def coordinates(self, name: str, value: Coordinates) -> Tensor:
        like, shape = self.start[0], (self.problem.batch, len(self.order))
        tensor = ordinary(torch.as_tensor(value, dtype=like.dtype, device=like.device))
        try:
            return tensor.expand(shape)[:, self.order]
        except RuntimeError:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}, and must broadcast to {shape}.") from None

    def split(self, flat: Tensor) -> Values:
        return tuple(block.part(flat) for block in self.layout.plan.variable_blocks)

    def bounded(self, problem: Problem) -> Problem:
        """The problem with `lb` and `ub` among its limits. Fixed values stay as they are, even outside them."""
        lb, ub, variable_blocks = self.optimizer.lb, self.optimizer.ub, problem.plan.variable_blocks
        if lb is None and ub is None:
            return problem
        bounds = problem.bounds or Bounds(variable_blocks, None, (None,) * len(variable_blocks))
        lower = self.coordinates("lb", -math.inf if lb is None else lb)
        upper = self.coordinates("ub", math.inf if ub is None else ub)
        if bounds.fixed is not None:
            lower, upper = lower.masked_fill(bounds.fixed, -math.inf), upper.masked_fill(bounds.fixed, math.inf)
        boxes = tuple(
            (low, up) if own is None else (low.maximum(own[0]), up.minimum(own[1]))
            for low, up, own in zip(self.split(lower), self.split(upper), bounds.boxes)
        )
        if not all((low <= up).all() for low, up in boxes):
            raise ValueError("lb and ub leave no room: one is NaN, or they cross each other or the objective's bounds.")
        return replace(problem, bounds=bounds._replace(boxes=boxes))

    def metric(self, problem: Problem, flat: Tensor) -> Tensor:
        """E, (S, B), at (S, B, N) values. The problem's batch is S·B."""
        values, own = self.split(flat.flatten(0, 1)), access.error_metric_fn(self.objective)
        if own is None:
            return problem.cost(values).view(flat.shape[:2])
        errors = self.layout.by_cost(problem.evaluate(REPORTED, values), values[0]).unflatten(0, flat.shape[:2])
        try:
            # The function may hold tensors with a batch axis, so it must see one batch of B.
            scores = torch.vmap(own, randomness="different")(errors) if len(errors) > 1 else own(errors[0])[None]
        except RuntimeError:
            scores = torch.stack([own(error) for error in errors])
        if scores.shape != flat.shape[:2]:
            raise ValueError(f"error_metric_fn must return shape ({flat.shape[1]},), not {tuple(scores.shape[1:])}.")
        return scores

    def scorer(self, problem: Problem, values: Values) -> Callable[[Tensor], Tensor]:
        """`metric` for all samples at once, as one batch of S·B."""

        def in_turn(samples: Tensor) -> Tensor:
            """For a function that depends on the batch, and so takes no other batch size."""
            return torch.cat([self.metric(problem, sample) for sample in samples.split(1)])

        if not problem.separable:
            return in_turn

        def tiled(x: Tensor) -> Tensor:
            return x.expand(self.optimizer.n_samples, *x.shape).flatten(0, 1)

        values, data = tuple(map(tiled, values)), tuple(x if len(x) == 1 else tiled(x) for x in problem.data)
        wide = Problem.bind(problem.plan, values, data, None, native=self.objective.native, inference=self.inference)
        return (lambda samples: self.metric(wide, samples)) if wide.separable else in_turn

    def measure(self, problem: Problem, values: Values) -> np.ndarray:
        with torch.no_grad():
            return to_host(self.metric(problem, _flat(values)[None]))[0]

    def sampling(self, summary: Summary) -> tuple[Problem, Values, _Sampler]:
        """Failed elements repeat a sound one, since their NaN would reach the gradients of shared parameters."""
        problem, values, _ = summary.problem.only(~summary.failed, summary.values)
        return problem, values, _Sampler(self.optimizer, self.scorer(problem, values), problem.bounds)

    def minimize(self, sigma: Tensor, max_iterations: int, tolerances: Tolerances) -> Summary:
        values, clock = self.problem.feasible(self.start), Stopwatch()
        cost = self.measure(self.problem, values)
        termination = np.where(np.isfinite(cost), Termination.RUNNING, Termination.BAD_START)
        done = np.zeros(len(cost), np.int64)
        summary = Summary(self.problem, values, cost, cost, termination, done, 0, seconds=clock.seconds)
        self.observe(summary)
        sampler, widest = None, sigma.detach()
        while (running := summary.termination == Termination.RUNNING).any() and summary.iteration < max_iterations:
            if sampler is None:
                problem, values, sampler = self.sampling(summary)
            noise = torch.randn(self.optimizer.n_samples, *sigma.shape, dtype=sigma.dtype, device=sigma.device)
            mean, spread, enough, least = sampler.refit(_flat(values), sigma, noise[..., self.order])
            candidate = self.split(mean)
            cost = self.measure(problem, candidate)
            accepted = running & np.isfinite(cost) & enough.cpu().numpy()
            moved = to_device(accepted, sigma)
            values, sigma = select_values(moved, candidate, values), torch.where(moved[:, None], spread, sigma / 2)
            reasons = _termination(tolerances, summary.cost, cost, least.cpu().numpy())
            summary = replace(
                summary,
                values=select_values(to_device(summary.failed, sigma), detached(summary.values), values),
                cost=np.where(accepted, cost, summary.cost),
                termination=np.where(accepted, reasons, summary.termination),
                iterations=summary.iterations + running,
                iteration=summary.iteration + 1,
            )
            clock.book("samples")
            if (changed := self.observe(summary)) is not None:
                bounded, sampler = self.bounded(changed[0]), None
                inside = bounded.feasible(changed[1])
                summary = replace(summary, problem=bounded, values=inside, cost=self.measure(bounded, inside))
            clock.book("callbacks")
        termination = np.where(running, Termination.ITERATION_LIMIT, summary.termination)
        if (settled := summary.converged & (termination != Termination.SMALL_COST)).any():
            if sampler is None:
                problem, values, sampler = self.sampling(summary)
            wider = sampler.least_around(_flat(values), widest * noise[..., self.order])
            relative = max(tolerances.relative, torch.finfo(sigma.dtype).eps * _MARGIN)
            stalled = summary.cost - wider > _MARGIN * np.maximum(tolerances.absolute, relative * np.abs(summary.cost))
            termination = np.where(settled & stalled, Termination.COLLAPSED, termination)
        return replace(summary, termination=termination)


def _termination(tolerances: Tolerances, before: np.ndarray, after: np.ndarray, least: np.ndarray) -> np.ndarray:
    """Each element's reason to stop. There is no model to check, but a mean that moves on a plateau has not converged
    while the `least` of the samples' scores is lower."""
    with np.errstate(invalid="ignore"):
        change = np.maximum(np.abs(before - after), after - least)
    reasons = {
        Termination.SMALL_COST: (np.abs(after) < tolerances.absolute) | ((after == 0) & (tolerances.relative > 0)),
        Termination.SMALL_CHANGE: change < tolerances.absolute,
        Termination.SMALL_RELATIVE_CHANGE: change < tolerances.relative * np.abs(before),
    }
    return np.select(list(reasons.values()), [int(reason) for reason in reasons], Termination.RUNNING)


def _flat(values: Values) -> Tensor:
    return torch.cat([x.flatten(1) for x in values], dim=1)


@dataclass(frozen=True)
class _Sampler:
    """One iteration of the cross-entropy method: it draws and scores samples, and refits the Gaussian."""

    settings: DCEM
    score: Callable[[Tensor], Tensor]
    bounds: Bounds | None

    def allowed(self, values: Tensor, mean: Tensor) -> Tensor:
        """(..., B, N) values within the bounds, and with the mean's fixed coordinates."""
        if self.bounds is None:
            return values
        rows, boxes = values.flatten(0, -2), []
        for block, box in zip(self.bounds.variable_blocks, self.bounds.boxes):
            shape = (*values.shape[:-1], block.count, block.dof)
            boxes.append(box and (box[0].expand(shape).flatten(0, -3), box[1].expand(shape).flatten(0, -3)))
        parts = tuple(block.part(rows) for block in self.bounds.variable_blocks)
        values = _flat(self.bounds._replace(boxes=tuple(boxes)).project(parts)).reshape(values.shape)
        return values if self.bounds.fixed is None else torch.where(self.bounds.fixed, mean, values)

    def refit(self, mean: Tensor, sigma: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The next mean and deviation, which batch elements had enough finite scores for them, and the least score."""
        samples = self.allowed(mean + sigma * noise, mean)
        scores = self.score(samples)
        finite = scores.isfinite()
        if not finite.all():  # A zero weight would not keep NaN out of the gradients, so score a sound point instead.
            first = finite.byte().argmax(0)[None, :, None].expand(1, -1, mean.shape[1])
            sound = torch.where(finite.any(0)[:, None], samples.gather(0, first), mean)
            samples = torch.where(finite[..., None], samples, sound.detach())
            scores = self.score(samples)
        enough = finite.sum(0) > self.settings.n_elite
        weights = self.weights(scores, finite | ~enough)[..., None]
        weights = weights / weights.sum(0)
        centre = self.allowed((weights * samples).sum(0), mean)
        return centre, _root((weights * (samples - centre).square()).sum(0)), enough, scores.detach().amin(0)

    @torch.no_grad()
    def least_around(self, mean: Tensor, offsets: Tensor) -> np.ndarray:
        """(B,): the least score at (S, B, N) offsets from the mean, each of which is made shorter than the last."""
        shares = torch.logspace(0, math.log10(_NARROWEST), len(offsets)).to(offsets)[:, None, None]
        try:
            scores = self.score(self.allowed(mean + shares * offsets, mean))
        except Exception:  # The function's domain ends among them, which tells nothing.
            return np.full(len(mean), np.inf)
        return to_host(scores.nan_to_num(math.inf, math.inf, math.inf).amin(0, keepdim=True))[0]

    def weights(self, scores: Tensor, counted: Tensor) -> Tensor:
        """(S, B): each sample's share in the elite, which is zero where it is not `counted`."""
        elites, temp = self.settings.n_elite, self.settings.temp
        if temp is None or temp == math.inf:
            best = scores.masked_fill(~counted, math.inf).topk(elites, dim=0, largest=False).indices
            return torch.zeros_like(scores).scatter_(0, best, 1)
        if self.settings.normalize:
            count = counted.sum(0)
            scores = (scores - (scores * counted).sum(0) / count) * counted
            scale = scores.detach().abs().amax(0).clamp(min=1)  # Keeps the squares from overflowing.
            scores = scores / (scale * _root((scores / scale).square().sum(0) / (count - 1)) + 1e-6)
        logits = (-temp * scores).masked_fill(~counted, -math.inf)
        return logits.softmax(0) if elites == 1 else _soft_top(logits, elites)


def _root(x: Tensor) -> Tensor:
    """√x, with derivative zero at zero, where bounds and fixed values put the variance."""
    return torch.where(x > 0, torch.where(x > 0, x, 1).sqrt(), 0)


def _soft_top(logits: Tensor, count: int) -> Tensor:
    """sigmoid(ν + logits), with ν such that each column sums to `count`."""
    edge = logits.detach().topk(count + 1, dim=0).values[-2:]
    logits, epsilon = logits - edge[0], torch.finfo(logits.dtype).eps
    with torch.no_grad():  # Newton's method within a bracket.
        margin = math.log(len(logits))
        low, high = torch.full_like(edge[0], -margin), edge[0] - edge[1] + margin
        shift = (low + high) / 2
        for _ in range(100):
            weights = (logits + shift).sigmoid()
            total, slope = weights.sum(0), (weights * (1 - weights)).sum(0).clamp(min=epsilon)
            unsettled = (total - count).abs() > 8 * epsilon * count
            if not unsettled.any():
                break
            low, high = torch.where(total < count, shift, low), torch.where(total > count, shift, high)
            newton = shift - (total - count) / slope
            better = torch.where((low < newton) & (newton < high), newton, (low + high) / 2)
            shift = torch.where(unsettled, better, shift)
    for _ in range(2 if logits.requires_grad else 0):  # Each step is zero, and makes one more derivative of ν right.
        total = (logits + shift).sigmoid().sum(0)
        shift = shift - (total - total.detach()) / slope
    return (logits + shift).sigmoid()
