"""Derivative checks, timing and small helpers."""

from solver import _pickling, _theseus_modules
from solver.core.checks import check_jacobians

from .derivatives import numeric_grad, numeric_jacobian
from .tensors import build_mlp, gather_from_rows_cols
from .timing import Profiler, Timer

__all__ = [
    "Profiler",
    "Timer",
    "build_mlp",
    "check_jacobians",
    "gather_from_rows_cols",
    "numeric_grad",
    "numeric_jacobian",
]

_pickling.register(__name__)
_theseus_modules.provide(__name__, "utils")
