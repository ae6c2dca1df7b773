"""Evaluates and minimises a plan, and differentiates the solution. It knows no names. See docs/architecture.md."""

from .bounds import Bounds
from .context import apart_from_hooks, ordinary, saving_copies, solving
from .evaluate.derivatives import central_differences, jacobian, step_scale, twice_differentiable
from .evaluate.eager import EagerKernel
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
    "jacobian",
    "ordinary",
    "saving_copies",
    "solving",
    "step_scale",
    "twice_differentiable",
]
