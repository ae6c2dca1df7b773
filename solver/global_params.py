"""Options that apply to the whole process."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

__all__ = ["set_global_params"]


@dataclass
class _GlobalParams:
    fast_approx_local_jacobians: bool = False
    # How far RᵀR may be from I. In float64 this still admits data made in float32 or printed with six digits.
    so2_matrix_eps_float32: float = 4e-4
    so2_matrix_eps_float64: float = 2e-5
    so3_matrix_eps_float32: float = 4e-4
    so3_matrix_eps_float64: float = 2e-5


_params = _GlobalParams()

# Theseus's switches between approximations. The formulas here are accurate at every angle and have none to tune.
_WITHOUT_EFFECT = [
    f"{name}_eps_{dtype}"
    for name in (
        "so2_norm",
        "se2_near_zero",
        "se2_d_near_zero",
        "so3_to_quaternion_sqrt",
        "so3_near_pi",
        "so3_near_zero",
        "so3_d_near_zero",
        "so3_quat",
        "so3_hat",
        "se3_hat",
    )
    for dtype in ("float32", "float64")
]


def set_global_params(options: Mapping[str, Any]) -> None:
    """Sets options for the whole process. If one is unknown or invalid, none is set.

    - `fast_approx_local_jacobians` (False): `Local` costs take the identity for their Jacobian.
    - `so2_matrix_eps_float32`, `so3_matrix_eps_float64` and so on: the tolerance of the on-manifold check for planar
      and spatial groups.

    Theseus's other tolerances, such as `se2_near_zero_eps_float32`, are accepted and have no effect.
    """
    known = [field.name for field in fields(_params)] + _WITHOUT_EFFECT
    accepted: dict[str, float | bool] = {}
    for key, value in options.items():
        if key not in known:
            nearest = difflib.get_close_matches(str(key), known, n=1, cutoff=0)[0]
            raise ValueError(f"Unknown global parameter {key!r}. The nearest known one is {nearest!r}.")
        if key == "fast_approx_local_jacobians":
            accepted[key] = bool(value)
        elif not float(value) >= 0:
            raise ValueError(f"Global parameter {key!r} is a tolerance and must be at least 0, but got {value!r}.")
        elif key not in _WITHOUT_EFFECT:
            accepted[key] = float(value)
    vars(_params).update(accepted)
