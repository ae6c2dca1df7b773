"""Iterative optimizers."""

from solver._engine import BackwardMode

from .dcem import DCEM
from .gnc import GraduatedNonConvexity
from .info import NonlinearOptimizerInfo, NonlinearOptimizerStatus
from .methods import Dogleg, GaussNewton, LevenbergMarquardt, TrustRegion
from .nonlinear_least_squares import NonlinearLeastSquares
from .nonlinear_optimizer import NonlinearOptimizer, NonlinearOptimizerParams

__all__ = [
    "BackwardMode",
    "DCEM",
    "Dogleg",
    "GaussNewton",
    "GraduatedNonConvexity",
    "LevenbergMarquardt",
    "NonlinearLeastSquares",
    "NonlinearOptimizer",
    "NonlinearOptimizerInfo",
    "NonlinearOptimizerParams",
    "NonlinearOptimizerStatus",
    "TrustRegion",
]
