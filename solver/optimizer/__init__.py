"""Optimizers, linearizations and linear solvers."""

from solver.geometry import ManifoldGaussian, local_gaussian, retract_gaussian

from . import linear, nonlinear
from .linearization import DenseLinearization, Linearization, SparseLinearization
from .optimizer import Optimizer, OptimizerInfo
from .variable_ordering import VariableOrdering

__all__ = [
    "DenseLinearization",
    "Linearization",
    "ManifoldGaussian",
    "Optimizer",
    "OptimizerInfo",
    "SparseLinearization",
    "VariableOrdering",
    "linear",
    "local_gaussian",
    "nonlinear",
    "retract_gaussian",
]
