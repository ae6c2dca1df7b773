"""Lie groups as pure functions on tensors.

Each of `so2`, `se2`, `so3`, `se3` and `sim3` offers the same functions. Leading axes are arbitrary and broadcast;
the trailing axes are `SHAPE` for a group element, `(DOF,)` for a tangent vector and `(DIM,)` for a point.
Perturbations act on the right. Nothing here checks its input, reads a value into Python or writes in place, so every
function runs under `torch.vmap`, can be traced, and can be differentiated to any order.
"""

from solver.lie import se2, se3, sim3, so2, so3

__all__ = ["se2", "se3", "sim3", "so2", "so3"]
