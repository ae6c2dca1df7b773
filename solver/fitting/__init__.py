"""SciPy's `curve_fit` and `least_squares`, batched and differentiable."""

from ._fronts import curve_fit, least_squares
from ._result import CurveFit, Fit

__all__ = ["CurveFit", "Fit", "curve_fit", "least_squares"]
