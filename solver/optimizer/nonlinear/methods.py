"""The least-squares optimizers. Each reads its own options into a step strategy of the one loop."""

from __future__ import annotations

import warnings

import torch
from torch import Tensor

from solver import _engine as engine
from solver._messages import caller
from solver.core import _access as access

from ..options import Options, number, per_element
from .nonlinear_least_squares import NonlinearLeastSquares

_THESEUS_OPTIONS = {
    "ellipsoidal_damping": False,
    "damping_eps": 1e-8,
    "down_damping_ratio": 9.0,
    "up_damping_ratio": 11.0,
    "damping_accept": 0.1,
}


class GaussNewton(NonlinearLeastSquares):
    """Takes the undamped step. With `line_search=True`, the default under bounds, halves it until the cost falls."""

    def _strategy(self, options: Options, like: Tensor) -> tuple[engine.Strategy, Tensor | float]:
        searches = options.get("line_search", access.has_bounds(self.objective))
        return engine.Backtracking() if searches else engine.Strategy(), 0.0


class LevenbergMarquardt(NonlinearLeastSquares):
    """Damps each batch element's step as far as its progress demands. The option `damping` only starts it.

    Passing `adaptive_damping`, true or false, selects Theseus's rule instead, with the options `damping` (1e-3),
    `ellipsoidal_damping` (False), `damping_eps` (1e-8), `down_damping_ratio` (9), `up_damping_ratio` (11) and
    `damping_accept` (0.1). So does a linear solver of your own, which then gets a float as Theseus would give it.
    """

    def _strategy(self, options: Options, like: Tensor) -> tuple[engine.Strategy, Tensor | float]:
        adaptive = options.get("adaptive_damping")
        theseus = adaptive is not None or not self._has_builtin_solver()
        usual = 1e-3 if theseus else engine.INITIAL_DAMPING
        damping = per_element("damping", options.get("damping", usual), len(like), like)
        lowest, highest = map(float, damping.detach().aminmax()) if isinstance(damping, Tensor) else (damping, damping)
        if not 0 <= lowest <= highest < torch.inf:
            raise ValueError(f"damping must be finite and not negative, but is {highest if lowest >= 0 else lowest}.")
        settings = {name: options.get(name, default) for name, default in _THESEUS_OPTIONS.items()}
        ellipsoidal, epsilon = bool(settings["ellipsoidal_damping"]), torch.finfo(like.dtype).eps
        floor = number("damping_eps", settings["damping_eps"]) if theseus and ellipsoidal else 0.0
        if theseus and not adaptive:
            return engine.FixedDamping(ellipsoidal, floor), damping
        if not lowest:  # A damping of zero could never grow.
            damping = damping + epsilon
        if theseus:
            rule = [number(name, settings[name]) for name in list(settings)[2:]]
            return engine.AdaptiveDamping(ellipsoidal, floor, *rule), damping
        for name in _THESEUS_OPTIONS.keys() & options.given.keys():
            if name not in ("ellipsoidal_damping", "damping_eps") or settings[name] is False:
                warnings.warn(
                    f"{name} only applies to Theseus's rule; select that with adaptive_damping.", stacklevel=caller()
                )
        asked = options.get("geodesic_acceleration")
        accelerates = (asked is None or bool(asked)) and self._takes_steps_as_proposed(options)
        return engine.LevenbergMarquardt(epsilon, accelerates, bool(asked)), damping

    def _takes_steps_as_proposed(self, options: Options) -> bool:
        step_size = options.get("step_size", self.params.step_size)
        altered = isinstance(step_size, Tensor) or step_size != 1 or options.get("step_callback")
        return not (altered or self._has_own_step())


class TrustRegion(NonlinearLeastSquares):
    """The base of `Dogleg`."""


class Dogleg(TrustRegion):
    """Powell's dogleg step in a Euclidean trust region, whose radius each batch element adapts.

    Options: `trust_region_init` (0.5), `accept_threshold` (0), `shrink_threshold` (0.25), `expand_threshold` (0.75),
    `shrink_ratio` (0.25), `expand_ratio` (2), `min_trust_region` (1e-5) and `max_trust_region` (1e5).
    """

    def _strategy(self, options: Options, like: Tensor) -> tuple[engine.Strategy, Tensor | float]:
        defaults = {
            "trust_region_init": 0.5,
            "accept_threshold": 0.0,
            "shrink_threshold": 0.25,
            "expand_threshold": 0.75,
            "shrink_ratio": 0.25,
            "expand_ratio": 2.0,
            "min_trust_region": 1e-5,
            "max_trust_region": 1e5,
        }
        dogleg = engine.Dogleg(*[number(name, options.get(name, default)) for name, default in defaults.items()])
        if not dogleg.accept < dogleg.shrink_below < dogleg.expand_above:
            raise ValueError("Dogleg needs accept_threshold < shrink_threshold < expand_threshold.")
        if not (0 < dogleg.shrink <= 1 <= dogleg.expand and dogleg.radius > 0):
            raise ValueError("Dogleg needs 0 < shrink_ratio <= 1 <= expand_ratio, and a positive trust_region_init.")
        return dogleg, 0.0
