"""The step evaluator: which batch elements take their step, and which stop. No function here branches on a value.

CONVERGED is a claim that the undamped model has no decrease left beyond the tolerance, or none that the dtype can
resolve. That decrease, ½ gᵀ(JᵀJ)⁻¹g, is the decrement. It depends on neither the units of the unknowns nor the damping.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from solver._program import pointwise

from .decrement import Check
from .state import History, Termination, Tolerances
from .strategy import Strategy
from .trial import EXACT_GAIN, Trial, resolution

# Iterations. After a step is taken back, raising the damping and making up the loss takes about so many. With fewer
# left the step stands, or a short solve would return its start. One that ran off stands only if no other can follow.
_RECOVERY = 9


def negligible_change(tolerances: Tolerances, cost: Tensor, least: Tensor) -> Tensor:
    """The largest change in the cost that is within the tolerance, or that the dtype cannot resolve."""
    return (tolerances.relative * cost.abs()).clamp(min=tolerances.absolute).maximum(least)


@pointwise
def known_decrement(tolerances: Tolerances, trial: Trial, decrement: Any, altered: Any) -> tuple[Check, Tensor, Tensor]:
    """What the step itself tells; whether it was small enough to suggest convergence but tells nothing; and how small
    a change must be for that. `altered` is None, or how far the step size and the user's code have changed the step."""
    known = trial.regular & trial.undamped & (altered is None or altered == 0)
    negligible = negligible_change(tolerances, trial.cost, trial.resolution)
    small = trial.progress.maximum(trial.predicted.abs()) <= negligible
    decrement = torch.where(known, torch.inf if decrement is None else decrement, torch.inf)
    zero = 0 * trial.residuals
    return Check(decrement, trial.regular, zero, zero), trial.valid & small & ~decrement.isfinite(), negligible


@pointwise
def evaluate_step(
    strategy: Strategy,
    tolerances: Tolerances,
    max_iterations: int,
    history: History,
    memory: Any,
    trial: Trial,
    check: Check | None,
    falls_back: bool,
) -> tuple[History, Any]:
    """The next history and the next memory of the strategy.

    Without a `check`, the change in the cost decides alone. `falls_back`: a small pivot calls for more precision.
    """
    iterations = history.iterations + 1
    if trial.taken_back is not False:
        in_time = iterations + torch.where(trial.ran_off, 1, _RECOVERY) <= max_iterations
        trial = trial._replace(taken_back=trial.taken_back & in_time)
    accepted, memory, exhausted = strategy.update(memory, trial)
    best_iteration = torch.where(trial.from_best & history.accepted, history.iterations, history.best_iteration)
    least = history.least_decrement

    # Of the terminations that apply, the last in this list counts.
    outcomes = [(iterations >= max_iterations, Termination.ITERATION_LIMIT)]
    if tolerances.absolute or tolerances.relative:
        decrement = torch.where(accepted, 0, trial.predicted.abs()) if check is None else check.decrement
        # Below the noise the decrement shows progress by falling. On a robust loss's shoulder it grows instead, and a
        # step gains more than its model offers.
        stuck = trial.below_noise & decrement.isfinite() & (decrement >= least)
        stuck = stuck & (trial.actual <= trial.predicted.abs())
        least = torch.where(trial.best_cost - trial.new_cost > trial.resolution, torch.inf, least.minimum(decrement))
        pinned = ~trial.regular & trial.undamped  # Less damping cannot free it.
        outcomes.append((exhausted | (stuck & (~history.accepted | pinned)), Termination.STALLED))
        # An element that starts at its optimum still takes one step, or unrolling would give it no gradient.
        eligible = trial.valid & (accepted | (best_iteration > 0))
        if strategy.rejects:
            eligible = eligible & trial.from_best
        convergence = _convergence(tolerances, trial, decrement, stuck, ~history.accepted, check)
        outcomes += [(eligible & met, reason) for met, reason in convergence]
    outcomes += _failures(strategy, trial)
    if falls_back:
        regular = trial.regular if check is None else trial.regular & check.regular
        outcomes.append((trial.defined & ~regular, Termination.IMPRECISE))
    termination = history.iterations * 0 + Termination.RUNNING.value
    for applies, outcome in outcomes:
        termination = torch.where(applies, outcome.value, termination)

    accepted, fallback_cost = accepted & (termination >= 0), trial.cost
    if strategy.rejects:  # It ends at its best point.
        accepted = accepted & ((termination == 0) | (trial.reached <= trial.best_cost))
        fallback_cost = torch.where(trial.best_cost.isfinite(), trial.best_cost, trial.cost)
    cost, undefined = torch.where(accepted, trial.reached, fallback_cost), history.met_undefined | ~trial.defined
    undefined = undefined | ((termination == Termination.IMPRECISE.value) & ~trial.valid)
    flags = accepted, trial.from_best, undefined
    return History(termination, iterations, cost, trial.best_cost, best_iteration, least, *flags), memory


def _convergence(
    tolerances: Tolerances, trial: Trial, decrement: Tensor, stuck: Tensor, after_rejection: Tensor, check: Check | None
) -> list[tuple[Tensor, Termination]]:
    left, lowest = trial.change.maximum(decrement.abs()), trial.cost.minimum(trial.new_cost)
    # Within the noise, a coordinate near zero could shrink for ever, so steps stop once one misses its predicted gain.
    predicted = trial.predicted.abs()
    mispredicted = ((trial.actual - predicted).abs() >= EXACT_GAIN * predicted) & (2 * predicted >= decrement.abs())
    # The check underrates the softest modes, which only the whole step settles. So the step must be undamped, if the
    # strategy's steps can be, unless a longer one has just been rejected.
    if trial.undamped is not False:
        mispredicted, stuck = mispredicted & trial.undamped, stuck & (trial.undamped | after_rejection)
    at_round_off = (stuck & (left <= trial.resolution)) | (mispredicted & (left <= trial.noise))
    if check is not None and check.moved is not None:
        least = resolution(trial.cost.abs(), check.noise, trial.epsilon, trial.residuals)
        at_round_off = at_round_off & (check.moved <= negligible_change(tolerances, trial.cost, least))
    # Floats never run out near zero, so a coordinate whose solution is zero can shrink with an exact gain for ever.
    at_round_off = at_round_off | (trial.cost.abs() < trial.epsilon * trial.noise)
    if trial.start_noise is not None:
        # Where all have vanished beside their start, its round-off serves. The cost must be epsilon times below that,
        # in case the solution is merely small, and epsilon squared times while the decrement still falls.
        floor = trial.epsilon * trial.start_noise
        at_round_off = at_round_off | (trial.cost.abs() < torch.where(stuck, floor, trial.epsilon * floor))
    to_gain = trial.progress.maximum(decrement.abs())
    return [
        (at_round_off, Termination.ROUND_OFF),
        (to_gain < tolerances.relative * trial.cost.abs(), Termination.SMALL_RELATIVE_CHANGE),
        (to_gain < tolerances.absolute, Termination.SMALL_CHANGE),
        ((trial.new_cost.abs() < tolerances.absolute) | (lowest == 0), Termination.SMALL_COST),
    ]


def _failures(strategy: Strategy, trial: Trial) -> list[tuple[Tensor, Termination]]:
    """A strategy that can reject a step gets past a cost or a Jacobian that is not finite, except at the start."""
    singular = [(~trial.regular, Termination.SINGULAR)] if strategy.needs_full_rank else []
    if strategy.rejects:
        return [*singular, (~trial.best_cost.isfinite(), Termination.BAD_JACOBIAN)]
    return [(~trial.valid, Termination.BAD_STEP), *singular, (~trial.defined, Termination.BAD_JACOBIAN)]
