"""Constraints c = 0 and c ≤ 0, by an augmented Lagrangian.

A constraint is a group whose residual is √μ·c + λ/√μ, cut at zero for an inequality. Whenever a batch element has
minimised that sum, its multipliers λ and penalty μ are updated and it takes part in another round.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from solver._sparse import BlockJacobian, Solver, conjugate_gradients

from ..evaluate.problem import Problem
from ..host import to_device, to_host
from ..minimize.loop import iterate
from ..minimize.state import Learnable, MinimizerOptions, Observer, Summary, Termination
from ..plan import ERROR, REPORTED, Values

_ROUNDS = 40
# The penalty's exponent is rounded a little off the half, so that round-off cannot tip a ratio such as √10 either way.
_ROUNDING_OFFSET = 0.47


def constraint_groups(problem: Problem) -> list[int]:
    return [g for g, group in enumerate(problem.plan.groups) if group.relation is not None]


def _positions(problem: Problem, g: int) -> tuple[int, int]:
    """Where a constraint's multipliers and penalty root lie in the data."""
    multipliers, root = problem.plan.groups[g].sources[-2:]
    return multipliers - len(problem.plan.variable_blocks), root - len(problem.plan.variable_blocks)


def _with(problem: Problem, multipliers: Sequence[Tensor], root: Tensor) -> Problem:
    data = list(problem.data)
    for g, estimate in zip(constraint_groups(problem), multipliers):
        where = _positions(problem, g)
        data[where[0]], data[where[1]] = estimate, root
    return replace(problem, data=tuple(data))


def _state(problem: Problem) -> tuple[list[Tensor], Tensor]:
    positions = [_positions(problem, g) for g in constraint_groups(problem)]
    return [problem.data[i] for i, _ in positions], problem.data[positions[0][1]]


def _shifted(problem: Problem, values: Values) -> list[Tensor]:
    errors = problem.evaluate(ERROR, values)
    return [errors[g] for g in constraint_groups(problem)]


def _flat(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([part.flatten(1) for part in parts], dim=1)


def _all_active(problem: Problem, values: Values) -> BlockJacobian:
    """The Jacobian in which every constraint appears, with a penalty of one."""
    old, root = _state(problem)
    return _with(problem, [torch.full_like(m, 1e15) for m in old], torch.ones_like(root)).linearize(values)[1]


def _sizes(problem: Problem, values: Values, jacobian: BlockJacobian) -> Tensor:
    """(B, constraints): Σ |∂c/∂x| |x|, the size of the terms that cancel in each."""
    parts = BlockJacobian(jacobian.pattern, [block.abs() for block in jacobian.blocks]).matvec(
        problem.magnitudes(values)
    )
    return _flat([parts[g] for g in constraint_groups(problem)])


class AugmentedLagrangian:
    """The multipliers and the penalty, from round to round."""

    def __init__(self, problem: Problem, values: Values, options: MinimizerOptions) -> None:
        self.options = options
        self.growth = np.ones(problem.batch)  # Of the penalty, over its base.
        self.rounds = np.zeros(problem.batch, np.int64)
        self.last_gap = np.full(problem.batch, np.inf)
        with torch.no_grad():
            jacobian, errors = _all_active(problem, values), problem.evaluate(REPORTED, values)
        self.base_penalty = self._balanced_penalty(problem, jacobian)
        starts = [errors[g] for g in constraint_groups(problem)]
        self.first_size = torch.maximum(_flat(starts).abs(), _sizes(problem, values, jacobian))
        self.problem = _with(problem, [torch.zeros_like(c) for c in starts], self._root(values[0]))

    @staticmethod
    def _balanced_penalty(problem: Problem, jacobian: BlockJacobian) -> np.ndarray:
        """A power of ten that makes the constraints somewhat stiffer than the costs, whatever their units."""
        stiffness = np.zeros((2, problem.batch))
        for group, block in zip(problem.plan.groups, jacobian.blocks):
            row = int(group.relation is not None)
            stiffness[row] = np.maximum(stiffness[row], to_host(block.square().sum(2).amax((1, 2)))[0])
        with np.errstate(all="ignore"):
            exponent = np.nan_to_num(np.log10(stiffness[0] / stiffness[1]), nan=0, posinf=0, neginf=0)
        return 10 ** (np.floor(exponent.clip(-12, 12) + _ROUNDING_OFFSET) + 1)

    @torch.no_grad()
    def _judge(self, values: Values, gaps: Tensor) -> tuple[np.ndarray, ...]:
        """Each element's largest gap, whether all are within tolerance, and whether one is far beyond round-off.

        The tolerance shrinks for a constraint whose terms are small, and never asks for less than their round-off.
        """
        sizes, epsilon = _sizes(self.problem, values, _all_active(self.problem, values)), torch.finfo(gaps.dtype).eps
        typical = torch.maximum(sizes, self.first_size)
        allowed = self.options.constraint_tolerance * torch.where(typical > 0, typical.clamp(max=1), 1)
        met, gross = gaps <= torch.maximum(allowed, 16 * epsilon * sizes), gaps > epsilon**0.5 * sizes
        largest, all_met, any_gross = to_host(gaps.amax(1), met.all(1), (gross & ~met).any(1))
        return largest, all_met > 0, any_gross > 0

    def _root(self, like: Tensor) -> Tensor:
        return to_device(np.sqrt(self.base_penalty * self.growth)[:, None, None], like).to(like.dtype)

    def soften(self, values: Values, ended: np.ndarray) -> np.ndarray:
        """Lowers the penalty of the elements whose constraints have become far steeper than it assumed, in their first
        round. Gives those elements.

        A start near a stationary point of a constraint asks for a huge penalty. Steps would then crawl, and the
        multipliers, which are the penalty times the violation, would be round-off.
        """
        if not (due := ended & (self.rounds == 0)).any():
            return due
        with torch.no_grad():
            balanced = self._balanced_penalty(self.problem, _all_active(self.problem, values))
        softer = due & (balanced < self.base_penalty / 30)
        self.base_penalty[softer] = balanced[softer]
        self.problem = _with(self.problem, _state(self.problem)[0], self._root(values[0]))
        return softer

    def next_round(self, values: Values, termination: np.ndarray, ended: np.ndarray) -> np.ndarray:
        """Updates the multipliers of the elements that need another round, and gives those. Corrects `termination`."""
        like, (old, root), options = values[0], _state(self.problem), self.options
        with torch.set_grad_enabled(torch.is_grad_enabled() and not options.constant_directions):
            new = [root * error for error in _shifted(self.problem, values)]
        # How far the constraints are from holding, or their multipliers from vanishing where they have slack.
        gap, met, gross = self._judge(values, _flat([(a - b) / root.square() for a, b in zip(new, old)]).abs())
        self.rounds += ended
        unmet = ended & ~met
        hopeless = unmet & (self.growth >= torch.finfo(like.dtype).eps ** -0.6) & ~(gap < 0.9 * self.last_gap)
        # Running out of iterations at a feasible point is no solution either, unless that is the only way to stop.
        may_converge = bool(options.tolerances.absolute or options.tolerances.relative)
        cut_short = ended & (termination == Termination.ITERATION_LIMIT) & may_converge
        again = (unmet | cut_short) & ~hopeless & (self.rounds < _ROUNDS) & (options.max_iterations > 0)
        termination[unmet] = Termination.ITERATION_LIMIT
        termination[hopeless & gross] = Termination.INFEASIBLE
        self.growth[again & unmet & (gap > 0.1 * self.last_gap)] *= 10
        self.last_gap[again] = gap[again]
        mask = to_device(again, like)[:, None, None]
        self.problem = _with(self.problem, [torch.where(mask, a, b) for a, b in zip(new, old)], self._root(like))
        return again


def minimize_constrained(
    problem: Problem,
    values: Values,
    options: MinimizerOptions,
    learnable: Learnable,
    solver: Solver,
    observe: Observer | None,
) -> Summary:
    """Runs the rounds. The costs that it and the observer get are without the constraints' terms."""
    lagrangian, waiting = AugmentedLagrangian(problem, values, options), np.ones(problem.batch, bool)
    past: Summary | None = None

    def overall(part: Summary) -> Summary:
        with torch.no_grad():
            (cost,) = to_host(part.problem.unpenalised_cost(part.values))
        whole = replace(part, cost=cost, initial_cost=initial_cost)
        if past is None:
            return whole
        stages = past.seconds | part.seconds
        return replace(
            whole,
            termination=np.where(waiting, part.termination, past.termination),
            iterations=part.iterations + past.iterations,
            iteration=part.iteration + past.iteration,
            met_undefined=part.met_undefined or past.met_undefined,
            fell_back=part.fell_back or past.fell_back,
            seconds={stage: past.seconds.get(stage, 0) + part.seconds.get(stage, 0) for stage in stages},
        )

    def observe_round(part: Summary) -> tuple[Problem, Values] | None:
        assert observe is not None
        if past is not None and not part.iteration:
            return None
        seen = overall(part)  # The end of a round is not yet the end.
        changed = observe(replace(seen, termination=np.where(waiting & ~seen.failed, 0, seen.termination)))
        if changed is None:
            return None
        lagrangian.problem = _with(changed[0], *_state(lagrangian.problem))
        return lagrangian.problem, changed[1]

    with torch.no_grad():
        (initial_cost,) = to_host(problem.unpenalised_cost(values))
    while True:
        watch = observe_round if observe else None
        past = overall(iterate(lagrangian.problem, values, options, learnable, solver, watch, None, waiting))
        values, ended = past.values, waiting & ~past.failed
        softer = lagrangian.soften(values, ended)
        waiting = softer | lagrangian.next_round(values, past.termination, ended & ~softer)
        if not waiting.any():
            return past


@torch.no_grad()
def multipliers(problem: Problem, values: Values) -> dict[int, Tensor]:
    """For each constraint group, (B, K, m): the λ with ∇cost + Σ λ ∇c = 0."""
    root = _state(problem)[1]
    return {g: root * error for g, error in zip(constraint_groups(problem), _shifted(problem, values))}


def without_graph_of_multipliers(problem: Problem) -> Problem:
    old, root = _state(problem)
    return _with(problem, [m.detach() for m in old], root)


def with_shifted_errors(problem: Problem, shift: Tensor) -> Problem:
    """The problem whose multipliers add `shift`, (B, constraints), to the constraints' residuals."""
    old, root = _state(problem)
    changes = shift.split([m[0].numel() for m in old], dim=1)
    return _with(problem, [m + root * change.reshape(m.shape) for m, change in zip(old, changes)], root)


def optimality(problem: Problem, values: Values, unknowns: Tensor | None) -> Tensor:
    """The KKT conditions, up to constants, after a step in the point and the multipliers: (B, N + constraints)."""
    moved = problem
    if unknowns is not None:
        size = problem.plan.pattern.size
        values, moved = problem.retract(values, unknowns[:, :size]), with_shifted_errors(problem, unknowns[:, size:])
    return torch.cat([moved.gradient(values), *(error.flatten(1) for error in _shifted(problem, values))], dim=1)


def invert_kkt(
    inverse: Callable[[Tensor], Tensor], jacobian: BlockJacobian, groups: list[int]
) -> Callable[[Tensor], Tensor]:
    """Solves [[M, Aᵀ], [A, 0]], given M⁻¹, by conjugate gradients on A M⁻¹ Aᵀ. Since M holds AᵀA, with A scaled by
    the penalty, that matrix is near the identity on the active constraints."""
    shapes = [block.shape[:3] for block in jacobian.blocks]
    sizes, size = [shapes[g][1] * shapes[g][2] for g in groups], jacobian.pattern.size
    active = _flat([jacobian.blocks[g].any(3) for g in groups])

    def forward(x: Tensor) -> Tensor:
        parts = jacobian.matvec(x)
        return _flat([parts[g] for g in groups])

    def back(y: Tensor) -> Tensor:
        parts = dict(zip(groups, y.split(sizes, dim=1)))
        return jacobian.rmatvec(
            [parts[g].reshape(s).contiguous() if g in parts else y.new_zeros(s) for g, s in enumerate(shapes)]
        )

    def solve(v: Tensor) -> Tensor:
        top = v[:, :size].contiguous()
        residual = forward(inverse(top)) - v[:, size:] * active
        goal, limit = residual.square().sum(1, keepdim=True) * torch.finfo(v.dtype).eps ** 1.5, 10 + 4 * sum(sizes)
        y = conjugate_gradients(lambda d: forward(inverse(back(d))), lambda r: r, residual, goal, limit)[0]
        return torch.cat([inverse(top - back(y)), y], dim=1)

    return solve
