"""Evaluates and minimises a plan, and differentiates the solution. It knows no names. See docs/architecture.md."""

from solver._program import Part

from .bounds import Bounds, following_start
from .constraints.covariance import Conditioned
from .constraints.optimality import CONSTRAINT_TOLERANCE
from .constraints.rows import spread
from .constraints.sqp import Sqp
from .context import apart_from_hooks, ordinary, solving
from .covariance import covariance_blocks, samples
from .evaluate.differences import central_differences, largest_scale, step_scale
from .evaluate.eager import EagerKernel
from .evaluate.kernels import Kernel, eager_jacobian
from .evaluate.mapping import by_cost
from .evaluate.native import NativeKernel
from .evaluate.presence import Presence
from .evaluate.problem import Problem
from .gradients.dlm import dlm, minimum_near
from .gradients.implicit import without_failures
from .host import to_device, to_host
from .marginal import Clique, damped_covariance, touching
from .minimize.active_set import slope_at_solution
from .minimize.dogleg import Dogleg
from .minimize.levenberg_marquardt import INITIAL_DAMPING, LevenbergMarquardt
from .minimize.linear import Damping, Step, StepSolver, solve_damped
from .minimize.loop import Stopwatch, initial_state
from .minimize.model import Model
from .minimize.state import Learnable, MinimizerOptions, State, Summary, Termination, Tolerances
from .minimize.strategy import Backtracking, Strategy
from .minimize.theseus_damping import AdaptiveDamping, FixedDamping
from .plan import (
    COST,
    ERROR,
    REPORTED,
    SCALE,
    CostGroup,
    Operands,
    Plan,
    ResidualFunction,
    Terms,
    Values,
    VariableBlock,
    detached,
    select_values,
    with_derivative_of,
)
from .solve import Backward, BackwardMode, Solution, solve_problem, unsolved

__all__ = [
    "CONSTRAINT_TOLERANCE",
    "COST",
    "ERROR",
    "INITIAL_DAMPING",
    "REPORTED",
    "SCALE",
    "AdaptiveDamping",
    "Backtracking",
    "Backward",
    "BackwardMode",
    "Bounds",
    "Clique",
    "Conditioned",
    "CostGroup",
    "Damping",
    "Dogleg",
    "EagerKernel",
    "FixedDamping",
    "Kernel",
    "Learnable",
    "LevenbergMarquardt",
    "MinimizerOptions",
    "Model",
    "NativeKernel",
    "Operands",
    "Part",
    "Plan",
    "Presence",
    "Problem",
    "ResidualFunction",
    "Solution",
    "Sqp",
    "State",
    "Step",
    "StepSolver",
    "Stopwatch",
    "Strategy",
    "Summary",
    "Termination",
    "Terms",
    "Tolerances",
    "Values",
    "VariableBlock",
    "apart_from_hooks",
    "by_cost",
    "central_differences",
    "covariance_blocks",
    "damped_covariance",
    "touching",
    "detached",
    "dlm",
    "minimum_near",
    "eager_jacobian",
    "following_start",
    "initial_state",
    "ordinary",
    "samples",
    "select_values",
    "slope_at_solution",
    "solve_damped",
    "solve_problem",
    "solving",
    "spread",
    "unsolved",
    "step_scale",
    "largest_scale",
    "to_device",
    "to_host",
    "with_derivative_of",
    "without_failures",
]
