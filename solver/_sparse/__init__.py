"""Batched block-sparse linear algebra for the normal equations. See docs/internals/cholesky.md."""

from .autograd import solve
from .factor import Factor, Factoriser, random_rhs
from .gauge import factor_with_gauge, resolves, symmetries
from .matrix import BlockHessian, BlockJacobian
from .normal_equations import Cotangents, NormalEquations, Source
from .ordering import block_graph, components
from .pattern import Pattern
from .per_element import PatternPerElement, pack, spread
from .precision import PIVOTS
from .solver import Solver, choose
from .solvers.dense import dense_cholesky, dense_lu
from .solvers.iterative import conjugate_gradient
from .solvers.libraries import cholmod, scipy_lu
from .solvers.supernodal import analysis_to_bind, block_cholesky
from .symbolic import AnyPattern, keep_order_if_cheap

__all__ = [
    "PIVOTS",
    "AnyPattern",
    "BlockHessian",
    "BlockJacobian",
    "Cotangents",
    "Factor",
    "Factoriser",
    "NormalEquations",
    "Pattern",
    "PatternPerElement",
    "Solver",
    "Source",
    "analysis_to_bind",
    "block_cholesky",
    "block_graph",
    "cholmod",
    "choose",
    "components",
    "conjugate_gradient",
    "dense_cholesky",
    "dense_lu",
    "factor_with_gauge",
    "keep_order_if_cheap",
    "pack",
    "random_rhs",
    "resolves",
    "scipy_lu",
    "solve",
    "spread",
    "symmetries",
]
