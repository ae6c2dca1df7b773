"""Linear solvers."""

from .linear_solver import LinearSolver
from .solvers import (
    AutomaticSolver,
    BaspachoSparseSolver,
    BlockCholeskySolver,
    CholeskyDenseSolver,
    CholmodSparseSolver,
    ConjugateGradientSolver,
    DenseSolver,
    LUCudaSparseSolver,
    LUDenseSolver,
)

# isort: split
# The optimizers need the solvers above.
from .linear_optimizer import LinearOptimizer, LinearOptimizerStatus

__all__ = [
    "AutomaticSolver",
    "BaspachoSparseSolver",
    "BlockCholeskySolver",
    "CholeskyDenseSolver",
    "CholmodSparseSolver",
    "ConjugateGradientSolver",
    "DenseSolver",
    "LUCudaSparseSolver",
    "LUDenseSolver",
    "LinearOptimizer",
    "LinearOptimizerStatus",
    "LinearSolver",
]
