"""Every threshold on a pivot or a curvature. Each is a fraction of the matrix's diagonal, so none depends on units."""

from typing import NamedTuple

import torch


class Pivots(NamedTuple):
    doubtful: float  # Below this, half of the step's digits may be lost, and the precision fallback takes over.
    soft_mode: float  # Likewise if the curvature along a step is below this, where the step may be off by a tenth.
    singular: float  # Below this, a pivot of the normal equations is their round-off.
    singular_in_fallback: float  # The fallback adds no error of its own. This is what rounding J leaves of a zero.


# By the dtype of the problem.
PIVOTS = {
    torch.float32: Pivots(doubtful=1e-4, soft_mode=5e-7, singular=2e-7, singular_in_fallback=1e-11),
    torch.float64: Pivots(doubtful=1e-8, soft_mode=1e-15, singular=1e-13, singular_in_fallback=1e-25),
}

# A direction with less curvature is flat but for the rounding of a float32 Jacobian.
FLAT_IN_FLOAT32 = torch.finfo(torch.float32).eps ** 2

# The exact Hessian is always factored in float64, and has no fallback. A smaller pivot leaves under five digits.
SINGULAR_IN_HESSIAN = 1e-11
# Of the curvature of JᵀJ, and not of its diagonal. It covers the error of a float32 solution.
FLAT_IN_HESSIAN = 1e-3

# The constraints swell a KKT matrix's diagonal, and its solutions are refined, for which two digits are enough.
SINGULAR_IN_KKT = 1e-14
