"""Iterative optimizers."""

from solver.engine.minimize import BackwardMode

from .info import NonlinearOptimizerInfo, NonlinearOptimizerStatus
from .methods import Dogleg, GaussNewton, LevenbergMarquardt, TrustRegion
from .nonlinear_least_squares import NonlinearLeastSquares
from .nonlinear_optimizer import NonlinearOptimizer, NonlinearOptimizerParams

__all__ = [
    "BackwardMode",
    "Dogleg",
    "GaussNewton",
    "LevenbergMarquardt",
    "NonlinearLeastSquares",
    "NonlinearOptimizer",
    "NonlinearOptimizerInfo",
    "NonlinearOptimizerParams",
    "NonlinearOptimizerStatus",
    "TrustRegion",
]
