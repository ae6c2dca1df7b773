"""The least-squares optimizers. Each reads its own options into a policy of the one loop."""

from __future__ import annotations

import warnings

import numpy as np
import torch
from torch import Tensor

from solver._engine.minimize import policies
from solver._engine.minimize.progress import to_host
from solver._messages import caller
from solver.core import _access as access

from ..options import Options, per_element
from .nonlinear_least_squares import NonlinearLeastSquares

_FEW_UNKNOWNS, _FEW_RESIDUALS = 32, 1000  # More residuals are usually pixels, whose curvature is noise.
_CLASSIC_OPTIONS = {
    "ellipsoidal_damping": False,
    "damping_eps": 1e-8,
    "down_damping_ratio": 9.0,
    "up_damping_ratio": 11.0,
    "damping_accept": 0.1,
}


class GaussNewton(NonlinearLeastSquares):
    """Takes the undamped step. With `line_search=True`, the default under bounds, halves it until the cost falls."""

    def _policy(self, options: Options, like: Tensor) -> policies.Policy:
        return (
            policies.Backtracking()
            if options.get("line_search", access.has_bounds(self.objective))
            else policies.Policy()
        )


class LevenbergMarquardt(NonlinearLeastSquares):
    """Damps each batch element's step as far as its progress demands. The option `damping` only starts it.

    Passing `adaptive_damping`, true or false, selects Theseus's rule instead, with the options `damping` (1e-3),
    `ellipsoidal_damping` (False), `damping_eps` (1e-8), `down_damping_ratio` (9), `up_damping_ratio` (11) and
    `damping_accept` (0.1). So does a linear solver of your own, which then gets a float as Theseus would give it.
    """

    def _policy(self, options: Options, like: Tensor) -> policies.Policy:
        adaptive = options.get("adaptive_damping")
        classic = adaptive is not None or not self._has_builtin_solver()
        damping = per_element("damping", options.get("damping", 1e-3 if classic else 1e-5), len(like), like)
        initial = to_host(damping)[:, 0] if isinstance(damping, Tensor) else np.array([damping])
        if not (np.isfinite(initial) & (initial >= 0)).all():
            raise ValueError(f"damping must be finite and not negative, but is {initial.min()}.")
        settings = {name: options.get(name, default) for name, default in _CLASSIC_OPTIONS.items()}
        epsilon = torch.finfo(like.dtype).eps
        if (adaptive or not classic) and not initial.all():  # Zero could never grow.
            damping, initial = damping + epsilon, initial + epsilon
        if classic:
            return policies.ClassicLevenbergMarquardt(damping, initial, bool(adaptive), *settings.values())
        for name in _CLASSIC_OPTIONS.keys() & options.given.keys():
            if name not in ("ellipsoidal_damping", "damping_eps") or settings[name] is False:
                warnings.warn(
                    f"{name} only applies to Theseus's rule; select that with adaptive_damping.", stacklevel=caller()
                )
        return policies.LevenbergMarquardt(damping, initial, epsilon, self._bends(options))

    def _bends(self, options: Options) -> bool:
        """Only for small problems, and only if the steps are taken as proposed."""
        step_size = options.get("step_size", self.params.step_size)
        altered = (
            isinstance(step_size, Tensor)
            or step_size != 1
            or options.get("step_callback")
            or access.has_bounds(self.objective)
        )
        if altered or type(self).compute_delta is not NonlinearLeastSquares.compute_delta:
            return False
        plan = access.bound_layout(self.objective).plan
        return options.get(
            "geodesic_acceleration", plan.pattern.size <= _FEW_UNKNOWNS and plan.residuals <= _FEW_RESIDUALS
        )


class TrustRegion(NonlinearLeastSquares):
    """The base of `Dogleg`."""


class Dogleg(TrustRegion):
    """Powell's dogleg step in a Euclidean trust region, whose radius each batch element adapts.

    Options: `trust_region_init` (0.5), `accept_threshold` (0), `shrink_threshold` (0.25), `expand_threshold` (0.75),
    `shrink_ratio` (0.25), `expand_ratio` (2), `min_trust_region` (1e-5) and `max_trust_region` (1e5).
    """

    def _policy(self, options: Options, like: Tensor) -> policies.Policy:
        policy = policies.Dogleg(
            radius=options.get("trust_region_init", 0.5),
            accept=options.get("accept_threshold", 0.0),
            shrink_below=options.get("shrink_threshold", 0.25),
            expand_above=options.get("expand_threshold", 0.75),
            shrink=options.get("shrink_ratio", 0.25),
            expand=options.get("expand_ratio", 2.0),
            smallest=options.get("min_trust_region", 1e-5),
            largest=options.get("max_trust_region", 1e5),
        )
        if not policy.accept < policy.shrink_below < policy.expand_above:
            raise ValueError("Dogleg needs accept_threshold < shrink_threshold < expand_threshold.")
        if not (0 < policy.shrink <= 1 <= policy.expand and policy.radius > 0):
            raise ValueError("Dogleg needs 0 < shrink_ratio <= 1 <= expand_ratio, and a positive trust_region_init.")
        return policy
