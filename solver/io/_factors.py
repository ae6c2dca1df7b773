"""The kinds of measurement in a pose graph. A new kind is a residual and a row of `KINDS`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from solver.embodied.sensors import planar_bearing_range

from ._source import warn


@dataclass(eq=False)
class Factors:
    """K measurements of one kind in a `PoseGraph`, in the file's order.

    Attributes:
        vertices: (K, 1) or (K, 2) rows of the graph's `poses` or `landmarks`.
        measurements: (K, n) as the file has them.
        information: (K, d, d).
        offsets: (K,) rows of the graph's `offsets`, or empty for a kind that names no sensor.
    """

    vertices: np.ndarray
    measurements: np.ndarray
    information: np.ndarray
    offsets: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))


def warn_asymmetric(kind: str, information: np.ndarray, used: str) -> None:
    """The slack is wide, since the inverse of a covariance is symmetric only to its round-off."""
    slack = 1e-3 * np.abs(information).max((1, 2), keepdims=True)
    if len(bad := (np.abs(information - information.swapaxes(1, 2)) > slack).any((1, 2)).nonzero()[0]):
        warn(f"The information of {kind}[{bad[0]}] is not symmetric, so its {used} triangle is used; fill in both.")


def sighting_error(optim_vars: Any, aux_vars: Any) -> Tensor:
    (pose, landmark), (measured, *offset) = optim_vars, aux_vars
    seen = pose.transform_to(landmark)
    return (offset[0].transform_to(seen) if offset else seen).tensor - measured.tensor


def bearing_range_error(optim_vars: Any, aux_vars: Any) -> Tensor:
    pose, landmark = optim_vars
    return planar_bearing_range(pose.transform_to(landmark).tensor, *aux_vars[0].tensor.split(1, dim=1))


def prior_error(optim_vars: Any, aux_vars: Any) -> Tensor:
    (pose,), (measured, *offset) = optim_vars, aux_vars
    return measured.local(pose.compose(offset[0]) if offset else pose)


def position_error(optim_vars: Any, aux_vars: Any) -> Tensor:
    """The leading coordinates of a pose's or a landmark's position, less the measured ones."""
    vertex, measured = optim_vars[0].tensor, aux_vars[0].tensor
    return (vertex[:, :, 3] if vertex.ndim == 3 else vertex)[:, : measured.shape[1]] - measured


def _from_polar(values: np.ndarray) -> np.ndarray:
    return values[:, 1:] * np.column_stack([np.cos(values[:, 0]), np.sin(values[:, 0])])


class Kind(NamedTuple):
    """A kind with one end is a prior: it ties a vertex to the world."""

    ends: tuple[str, ...]
    error: Callable[..., Tensor] | None  # None for `Between`.
    measures_pose: bool = False
    robust: bool = True
    locate: Callable[[np.ndarray], np.ndarray] | None = None  # From measurements to landmarks in the sensor's frame.


KINDS = {
    "edges": Kind(("poses", "poses"), None, measures_pose=True),
    "sightings": Kind(("poses", "landmarks"), sighting_error, locate=np.asarray),
    "bearing_ranges": Kind(("poses", "landmarks"), bearing_range_error, locate=_from_polar),
    "priors": Kind(("poses",), prior_error, measures_pose=True, robust=False),
    "positions": Kind(("poses",), position_error),
    "horizontal_positions": Kind(("poses",), position_error),
    "landmark_priors": Kind(("landmarks",), position_error, robust=False),
}
