"""What follows from an iteration's step: the next damping and phase, and which elements stop.

CONVERGED is a claim that the point is feasible and meets the first-order conditions: to round-off, or to the tolerance
after an undamped step. INFEASIBLE is a claim that the undamped model of the squared violation has no decrease left.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from solver._program import pointwise

from ..minimize.state import History, Termination, Tolerances
from ..minimize.trial import ROUNDING
from .active_set import Outcome
from .kkt import least_damping
from .line_search import Expectation, Landing
from .subproblem import HIGHEST_FLOOR, raised_floor

_SHORT = 0.25  # After a step of at most this length the damping rises, and after a whole one it falls.
_RAISE, _LOWER, _FIRST_DAMPING = 10.0, 0.1, 1e-3
_EXHAUSTED = 1e8  # A damping that leaves nothing of a step.
_BLOCKED = 0.03  # A shorter step calls for restoration,
_RESTORED = 0.1  # which ends at this share of the violation.
# The metric itself. After restoration it stands in for the constraints' curvature, whose multipliers are unknown.
_HEAVY_DAMPING = 1.0
# JᵀJ leaves a shallow maximum only slowly, and a Hessian that is just mended does so at once. So the mending grows
# while it fails, and shrinks while it works. Beyond the most, JᵀJ is the better model.
FIRST_MENDING, _MENDING_FACTOR, _LEAST_MENDING, _MOST_MENDING = 0.01, 3.0, 1e-4, 0.5
# Towards a point where an active constraint has no slope, each step doubles its multiplier, and with that the metric.
# The residual then shrinks though the forces never balance. A metric that grows by this much has not settled.
_UNSETTLED = 1.5


class Controls(NamedTuple):
    """Each is (B, 1)."""

    damping: Tensor
    mending: Tensor  # See `Curvature`.
    reach: Tensor  # See `Subproblem.shortened`.
    goal: Tensor  # The violation at which restoration ends. Zero outside it.
    floor: Tensor  # See `raised_floor`.
    growth: Tensor  # The last `Conditions.growth`.
    first_extent: Tensor  # The first Σ metric·x² above zero. It is the only measure of a solution at zero.


class Conditions(NamedTuple):
    """Of the point that a step has reached. Each is (B, 1), and the first three are in units of the cost."""

    residual: Tensor  # See `stationarity`. It is infinite where the point is not feasible.
    extent: Tensor  # Σ metric·x²
    forces: Tensor  # Σ compliance·y²
    growth: Tensor  # Of the mean metric in that step, as a factor.


@pointwise
def next_controls(
    controls: Controls,
    outcome: Outcome,
    expected: Expectation,
    landing: Landing,
    growth: Tensor,
    extent: Tensor,
    safe_floor: float,
    epsilon: float,
) -> Controls:
    (damping, mending, reach, goal, floor, _, first), length, restoring = controls, landing.length, expected.restoring
    accepted, used = length > 0, outcome.curvature.damping
    violation = torch.where(accepted, landing.reached.violation, expected.start.violation)
    feasible = torch.where(accepted, landing.feasible, expected.feasible)
    retried = ~expected.defined | (expected.whole & ~accepted)
    # Where the Jacobian is not finite, the step that led there is taken back, and so is the doubling that it earned.
    shorter = torch.where(expected.defined, reach / 2, reach / 4)

    too_soft = outcome.stalled & ~restoring & (floor < HIGHEST_FLOOR) & (outcome.curvature.exact | (used <= damping))
    # A step that raises the cost serves to meet the constraints. More damping would only inflate the multipliers.
    futile = (length <= _SHORT) & (expected.decrease < 0) & (used >= _HEAVY_DAMPING)
    stuck = (length < _BLOCKED) | futile | ~outcome.consistent
    blocked = stuck & ~(restoring | feasible | retried | too_soft)
    restored = restoring & (feasible | (violation <= goal))

    lowered = torch.where(restoring, _LOWER * _LOWER, _LOWER + 0 * damping) * damping
    lowered = torch.where(lowered < least_damping(restoring, damping), 0, lowered)
    raised = (_RAISE * damping.maximum(used)).clamp(min=_FIRST_DAMPING)
    damping = torch.where(length == 1, lowered, torch.where((length <= _SHORT) & ~retried & ~too_soft, raised, damping))
    damping = torch.where(_at_rest(expected, epsilon), 0, damping)
    # A penalty that is too soft also passes for a contradiction, which would come back after every restoration.
    # That is mere suspicion, so the floor rises only from below `safe_floor`.
    stiffer = too_soft | (blocked & ~outcome.consistent & (floor < safe_floor))
    smaller = torch.where(used == mending, mending / _MENDING_FACTOR, mending)
    mending = torch.where(outcome.curvature.exact, smaller, mending * _MENDING_FACTOR)
    return Controls(
        torch.where(blocked, _FIRST_DAMPING, torch.where(restored, _HEAVY_DAMPING, damping)),
        mending.clamp(_LEAST_MENDING, _MOST_MENDING),
        torch.where(retried, shorter, torch.where(blocked, 1, (2 * reach).clamp(max=1))),
        torch.where(blocked, _RESTORED * violation, torch.where(restored, 0, goal)),
        torch.where(stiffer, raised_floor(floor), torch.where(blocked, 0, floor)),
        growth,
        torch.where(first > 0, first, extent),
    )


def _at_rest(expected: Expectation, epsilon: float) -> Tensor:
    """Restoration has nothing left to gain, at its present damping."""
    violation = expected.start.violation
    return expected.restoring & (expected.decrease.abs() <= epsilon**0.75 * violation * violation)


@pointwise
def next_history(
    tolerances: Tolerances,
    max_iterations: int,
    rounds: int,
    history: History,
    controls: Controls,
    outcome: Outcome,
    expected: Expectation,
    landing: Landing,
    conditions: Conditions,
    epsilon: float,
) -> History:
    """An element whose Jacobian is not finite goes back to its last point, whose cost is `history.best_cost`."""
    iterations, accepted, defined = history.iterations + 1, landing.length > 0, expected.defined
    last_cost = torch.where(defined, history.cost, history.best_cost)
    cost = torch.where(accepted, landing.reached.cost, torch.where(last_cost.isfinite(), last_cost, history.cost))

    # Of the terminations that apply, the last in this list counts.
    outcomes = [(iterations >= rounds * max_iterations, Termination.ITERATION_LIMIT)]
    if tolerances.absolute or tolerances.relative:
        (residual, extent, forces, growth), size = conditions, cost.abs()
        noise = (ROUNDING * epsilon) ** 2 * (2 * size + forces + epsilon * (extent + controls.first_extent))
        # The residual understates what a soft mode has left, so it must be well below the tolerance: a little after a
        # negligible step, and far after any other. A Newton step squares the error, and soon meets either.
        share = torch.where(expected.negligible, tolerances.relative**1.5 * size, tolerances.relative**2 * size)
        # The softest modes do not show in it at all. Only the subproblem's whole step settles them, and only undamped.
        solved = expected.negligible | (~outcome.rough & (landing.length * expected.reach == 1))
        newton = solved & (outcome.curvature.damping == 0)
        # A stiff cost's round-off hides the soft modes' slope from the residual, but not from a damped step's dᵀHd.
        flat = (expected.decrease + expected.pull).abs() * outcome.curvature.damping <= epsilon * size
        flat = flat | (size <= (ROUNDING * epsilon) ** 2 * (extent + controls.first_extent))
        at_round_off, relative = residual.isfinite() & (residual <= noise) & solved & flat, (residual < share) & newton
        absolute, settled = (
            expected.negligible & (residual < tolerances.absolute),
            (growth < _UNSETTLED) | (residual == 0),
        )
        # On the way into a small feasible set the multipliers grow too, and a loose tolerance must not cut that short.
        vanished = at_round_off | ((relative | absolute) & (residual < epsilon**0.75 * size))
        outcomes += [
            (~accepted & (controls.damping >= _EXHAUSTED), Termination.STALLED),
            (vanished & (controls.growth >= _UNSETTLED), Termination.NO_MULTIPLIERS),
            (at_round_off & settled, Termination.ROUND_OFF),
            (relative & settled, Termination.SMALL_RELATIVE_CHANGE),
            (absolute & settled, Termination.SMALL_CHANGE),
            (residual.isfinite() & (size < tolerances.absolute), Termination.SMALL_COST),
        ]
    else:  # Nothing can converge, so the later rounds serve only to meet the constraints.
        feasible = torch.where(accepted, landing.feasible, expected.feasible)
        outcomes += [((iterations >= max_iterations) & feasible, Termination.ITERATION_LIMIT)]
    outcomes += [
        (_at_rest(expected, epsilon) & (controls.damping == 0) & ~expected.feasible, Termination.INFEASIBLE),
        (defined & ~expected.decrease.isfinite(), Termination.SINGULAR),
        (~last_cost.isfinite(), Termination.BAD_JACOBIAN),
    ]
    termination = history.iterations * 0 + Termination.RUNNING.value
    for applies, reason in outcomes:
        termination = torch.where(applies, reason.value, termination)
    flags = accepted, defined, history.met_undefined | ~defined
    return History(termination, iterations, cost, last_cost, history.best_iteration, history.least_decrement, *flags)
