"""Differentiable nonlinear least squares for PyTorch: `import solver as th`."""

import torch as _torch

from . import core, embodied, geometry, optimizer, utils
from .core import *  # noqa: F403
from .embodied import Between, Local
from .geometry import *  # noqa: F403
from .global_params import set_global_params
from .layer import TheseusLayer
from .optimizer import DenseLinearization, Linearization, OptimizerInfo, SparseLinearization, VariableOrdering
from .optimizer.linear import *  # noqa: F403
from .optimizer.nonlinear import *  # noqa: F403

__version__ = "0.1.0"

eb = embodied
Difference = Local
DeviceType = str | _torch.device | None
