"""Costs, weights and the objective."""

from solver.geometry import Variable, masked_variables

from .array import Array
from .autodiff import AutoDiffCostFunction, AutogradMode
from .cost_function import CostFunction, masked_jacobians
from .cost_function import ErrFnType as ErrFnType
from .cost_weight import CostWeight, DiagonalCostWeight, MatrixCostWeight, ScaleCostWeight
from .index import Index
from .linear_prior import LinearPrior
from .number import as_variable
from .objective import Objective, Vectorize
from .robust_cost_function import GNCRobustCostFunction, RobustCostFunction
from .robust_loss import (
    BarronLoss,
    CauchyLoss,
    GemanMcClureLoss,
    GNCRobustLoss,
    HingeLoss,
    HuberLoss,
    RobustLoss,
    TukeyLoss,
    WelschLoss,
)

__all__ = [
    "Array",
    "AutoDiffCostFunction",
    "AutogradMode",
    "BarronLoss",
    "CauchyLoss",
    "CostFunction",
    "CostWeight",
    "DiagonalCostWeight",
    "GNCRobustCostFunction",
    "GNCRobustLoss",
    "GemanMcClureLoss",
    "HingeLoss",
    "HuberLoss",
    "Index",
    "LinearPrior",
    "MatrixCostWeight",
    "Objective",
    "RobustCostFunction",
    "RobustLoss",
    "ScaleCostWeight",
    "TukeyLoss",
    "Variable",
    "Vectorize",
    "WelschLoss",
    "as_variable",
    "masked_jacobians",
    "masked_variables",
]
