"""Distances to obstacles, interpolated on a grid."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from solver.core import as_variable
from solver.core.array import specimen
from solver.core.number import Numbers
from solver.geometry import Point2, Variable

from ._arguments import Scalar, mismatch, require_positive, scalar


def _grid(holder: object, name: str, value: Tensor | Variable) -> Variable:
    grid = as_variable(value)
    if len(shape := specimen(grid).shape) != 3 or 0 in shape:
        raise mismatch(holder, name, "of shape (B, rows, cols)", grid)
    return grid


def field_variables(
    holder: object, origin: Tensor | Variable, sdf_data: Tensor | Variable, cell_size: Scalar
) -> tuple[Variable, Variable, Variable]:
    """The checked arguments that define a field, as variables."""
    if isinstance(origin, Tensor) and origin.shape[-1:] == (2,) and origin.ndim <= 2:
        origin = Point2(origin)
    if not isinstance(origin, Variable) or specimen(origin).shape[1:] != (2,):
        raise mismatch(holder, "The origin", "a th.Point2 or a tensor of shape (B, 2)", origin)
    data, size = _grid(holder, "sdf_data", sdf_data), scalar(holder, "The cell size", cell_size)
    if not data.dtype.is_floating_point:
        raise mismatch(holder, "sdf_data", "floating-point distances", data)
    if type(size) is Numbers:
        size.to(data.device, data.dtype)
        require_positive(holder, "The cell size", size)  # A tensor may be a placeholder.
    return origin, data, size


def _cells_to_boundary(occupied: np.ndarray) -> np.ndarray:
    """In cells: the distance to an occupied cell, less the distance to a free one."""
    from scipy.ndimage import distance_transform_edt  # Slow to import, and seldom needed.

    if occupied.all() or not occupied.any():
        return np.full(occupied.shape, (-2.0 if occupied.any() else 2.0) * max(occupied.shape))
    return distance_transform_edt(~occupied) - distance_transform_edt(occupied)


class SignedDistanceField2D:
    """The distance to the nearest obstacle, negative inside one, interpolated bilinearly on a grid.

    Entry [row, col] of the (B, rows, cols) `sdf_data` is the distance at origin + cell_size·(col, row). Outside the
    grid the distance is `sdf_boundary_value`. In place of `sdf_data`, give an `occupancy_map` of the same shape, whose
    cells above `occupancy_threshold` are obstacles. Its distances are computed once, so make the field again if the
    cell size changes. A map with no obstacle gives 2·cell_size·max(rows, cols) everywhere, and a map with no free cell
    the negative of that. Where the cell size is not positive, the distance is NaN.
    """

    def __init__(
        self,
        origin: Tensor | Variable,
        cell_size: Scalar,
        sdf_data: Tensor | Variable | None = None,
        occupancy_map: Tensor | Variable | None = None,
        occupancy_threshold: float = 0.75,
        sdf_boundary_value: float = 0.0,
    ) -> None:
        self.sdf_boundary_value = sdf_boundary_value
        if sdf_data is not None and occupancy_map is None:
            self.update_data(origin, sdf_data, cell_size)
        elif occupancy_map is not None and sdf_data is None:
            occupancy = _grid(self, "occupancy_map", occupancy_map).tensor
            cells = np.stack([_cells_to_boundary(m) for m in (occupancy > occupancy_threshold).cpu().numpy()])
            dtype = origin.dtype if isinstance(origin, (Tensor, Variable)) else None
            self.update_data(origin, torch.as_tensor(cells, dtype=dtype, device=occupancy.device), cell_size)
            require_positive(self, "The cell size", self.cell_size)
            self.sdf_data.tensor = self.sdf_data.tensor * self.cell_size.tensor[:, :, None]
        else:
            raise ValueError("SignedDistanceField2D needs exactly one of sdf_data and occupancy_map.")

    def update_data(self, origin: Tensor | Variable, sdf_data: Tensor | Variable, cell_size: Scalar) -> None:
        """Replaces the three variables. The grid may change its size."""
        self.origin, self.sdf_data, self.cell_size = field_variables(self, origin, sdf_data, cell_size)

    def to(self, *args: Any, **kwargs: Any) -> None:
        """Converts the variables in place, with the arguments of `torch.Tensor.to`."""
        for variable in (self.origin, self.sdf_data, self.cell_size):
            variable.to(*args, **kwargs)

    def convert_points_to_cell(self, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For (B, 2, P) points: the fractional row and column, and whether they are outside the grid, each (B, P)."""
        if not isinstance(points, Tensor) or points.ndim != 3 or points.shape[1] != 2:
            raise mismatch(self, "points", "a tensor of shape (B, 2, P)", points)
        size, origin = self.cell_size.tensor[:, :, None], self.origin.tensor[:, :, None]
        col, row = ((points - origin) / torch.where(size > 0, size, torch.nan)).unbind(1)
        rows, cols = self.sdf_data.shape[1:]
        # A point on the last grid line is inside, whichever way its coordinates were rounded.
        across, down = (2 * torch.finfo(row.dtype).eps * (origin.abs() / size + max(rows, cols))).unbind(1)
        return row, col, (row < 0) | (row > rows - 1 + down) | (col < 0) | (col > cols - 1 + across)

    def signed_distance(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """For (B, 2, P) points: the (B, P) distance and its (B, P, 2) gradient, which is zero outside the grid."""
        row, col, outside = self.convert_points_to_cell(points)
        grid = self.sdf_data.tensor
        (top, bottom, down), (left, right, across) = _bracket(row, grid.shape[1]), _bracket(col, grid.shape[2])
        # Under vmap, indexing keeps a shared grid shared. The backward pass of `gather` would copy it for each cost.
        batch = torch.arange(len(grid), device=grid.device)[:, None]
        a, b, c, d = (grid[batch, i, j] for i in (top, bottom) for j in (left, right))
        upper, lower = a + across * (b - a), c + across * (d - c)
        distance = upper + down * (lower - upper)
        slopes = torch.stack([(b - a) + down * ((d - c) - (b - a)), lower - upper], dim=2)
        gradient = slopes / self.cell_size.tensor[:, :, None]
        return torch.where(outside, self.sdf_boundary_value, distance), torch.where(outside[:, :, None], 0, gradient)


def _bracket(position: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """The grid lines before and after a position, and how far it is from the first. NaN is kept only in the last."""
    inside = position.clamp(0, size - 1)
    before = inside.detach().nan_to_num(0).long().clamp(max=size - 1)
    return before, (before + 1).clamp(max=size - 1), inside - before
