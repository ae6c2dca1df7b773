"""Differentiable nonlinear least squares for PyTorch: `import solver as th`."""

import importlib as _importlib
import sys as _sys
from types import ModuleType as _ModuleType

from . import _moved, _pickling, _theseus_modules, constants, core, embodied, geometry, optimizer
from ._pickling import resolve_stored
from .core import *  # noqa: F403
from .embodied import Between, Local
from .fitting import curve_fit, least_squares
from .geometry import *  # noqa: F403
from .global_params import set_global_params
from .layer import TheseusLayer
from .optimizer import DenseLinearization, Linearization, OptimizerInfo, SparseLinearization, VariableOrdering
from .optimizer.linear import *  # noqa: F403
from .optimizer.nonlinear import *  # noqa: F403
from .optimizer.online import Smoother

__version__ = "0.1.0"

eb = embodied
Difference = Local
DeviceType = constants.DeviceType

__all__ = [
    "Between",
    "DenseLinearization",
    "DeviceType",
    "Difference",
    "Linearization",
    "Local",
    "OptimizerInfo",
    "Smoother",
    "SparseLinearization",
    "TheseusLayer",
    "VariableOrdering",
    "curve_fit",
    "eb",
    "least_squares",
    "resolve_stored",
    "set_global_params",
]
__all__ += core.__all__
__all__ += geometry.__all__
__all__ += optimizer.linear.__all__
__all__ += optimizer.nonlinear.__all__

_pickling.register(__name__)
_pickling.register(optimizer.__name__)
_pickling.register(embodied.__name__)
_theseus_modules.install()
_sys.meta_path.append(_moved.MovedModules())


def __getattr__(name: str) -> _ModuleType:
    if name in ("io", "plot", "utils"):  # Imported on first use, since most programs need none of them.
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
