"""Evaluates and minimises a plan, and differentiates the solution. It knows no names. See docs/architecture.md."""

from .bounds import Bounds
from .context import apart_from_hooks, ordinary, solving
from .evaluate.derivatives import central_differences, step_scale
from .evaluate.eager import EagerKernel
from .evaluate.kernels import eager_jacobian
from .evaluate.problem import Problem
from .plan import COST, REPORTED, CostGroup, Operands, Plan, ResidualFunction, Terms, Values, VariableBlock

__all__ = [
    "COST",
    "REPORTED",
    "Bounds",
    "CostGroup",
    "EagerKernel",
    "Operands",
    "Plan",
    "Problem",
    "ResidualFunction",
    "Terms",
    "Values",
    "VariableBlock",
    "apart_from_hooks",
    "central_differences",
    "eager_jacobian",
    "ordinary",
    "solving",
    "step_scale",
]
