"""Batched block-sparse linear algebra for the normal equations. See docs/internals/cholesky.md."""

from .autograd import solve
from .choice import choose
from .factor import Factor, Factoriser
from .matrix import BlockHessian, BlockJacobian
from .pattern import Pattern
from .solvers.dense import dense_cholesky, dense_lu
from .solvers.iterative import conjugate_gradient
from .solvers.libraries import cholmod, scipy_lu
from .solvers.steady import single_attempt
from .solvers.supernodal import block_cholesky

__all__ = [
    "BlockHessian",
    "BlockJacobian",
    "Factor",
    "Factoriser",
    "Pattern",
    "block_cholesky",
    "cholmod",
    "choose",
    "conjugate_gradient",
    "dense_cholesky",
    "dense_lu",
    "scipy_lu",
    "single_attempt",
    "solve",
]
