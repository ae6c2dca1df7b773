"""The part of an objective that restricts its unknowns: fixed values, bounds and constraints."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from solver._engine import Bounds, ordinary
from solver._messages import caller
from solver.geometry import Variable, Vector
from solver.geometry._parameter_view import follow_parameters

from ._planning.layout import Layout
from .array import Array, Selection, specimen
from .cost_function import CostFunction
from .fixing import Fixing
from .number import Numbers, refuse_learned
from .registry import Registry

Bound = float | Sequence[float] | Tensor | Variable | None


def _check_order(variable: Variable, lower: Tensor, upper: Tensor) -> None:
    if not (lower <= upper).all():
        raise ValueError(f"A lower bound of {variable.name!r} is above its upper bound, or one of them is NaN.")


class Restrictions(Fixing):
    """The part of `Objective` that holds bounds and constraints."""

    def __init__(self, dtype: torch.dtype | None) -> None:
        super().__init__(dtype)
        self._bounds: dict[Variable, tuple[Variable, Variable]] = {}
        self._named_bounds: dict[Variable, list[Variable]] = {}  # Those given as variables, which inputs can update.

    def set_bounds(self, vector: Variable | str, lower: Bound = None, upper: Bound = None) -> None:
        """Keeps every iterate of a Vector, or an Array of them, within lower ≤ x ≤ upper. None is no bound.

        A bound is a number or a tensor that broadcasts against the variable's tensor, and gets gradients where it is
        active. A bound given as a Variable becomes an auxiliary variable, which inputs can update by name.
        """
        found = self._find(vector, True)
        if isinstance(found, Selection) or not isinstance(specimen(found), Vector):
            raise ValueError(
                f"Bounds apply to a Vector or a whole Array of them, which {found.name!r} is not. Bound some elements "
                "with ±inf for the others, and a pose with add_constraint(cost, '<=')."
            )
        bounds = (self._as_bound(lower, -math.inf), self._as_bound(upper, math.inf))
        follow_parameters(bounds, joining=True)
        expanded = self._expanded(found, bounds)
        named = [bound for bound in (lower, upper) if isinstance(bound, Variable)]
        if not named:  # A variable may hold a placeholder, and is judged when a solve uses it.
            _check_order(found, *expanded)
        self._enter([], named, f"the bounds of {found.name!r}")
        self._leave(self._named_bounds.pop(found, []))
        self._bounds.pop(found, None)
        if lower is not None or upper is not None:
            self._bounds[found], self._named_bounds[found] = bounds, named

    def _as_bound(self, bound: Bound, absent: float) -> Variable:
        if isinstance(bound, (Variable, Tensor)):
            return bound if isinstance(bound, Variable) else Variable(bound)
        refuse_learned(bound)
        values = np.array(bound, dtype=object)
        return Numbers(np.where(np.equal(values, np.array(None)), absent, values).tolist())

    def _expanded(self, variable: Variable, bounds: tuple[Variable, Variable]) -> list[Tensor]:
        """The lower and upper bounds as (B or 1, elements, dof)."""
        shape, both = variable.shape[1:], []
        for bound in bounds:
            if type(bound) is Numbers:
                bound.to(self.device, self.dtype)
            tensor = ordinary(bound.tensor).to(self.device, self.dtype)
            given, by_row = tuple(tensor.shape), tensor.ndim == 2 < variable.ndim and len(tensor) > 1
            remedy = (
                f" For a bound for each batch element, give it the shape {(given[0], 1, given[1])}." if by_row else ""
            )
            try:
                tensor = tensor.expand(len(tensor) if tensor.ndim == variable.ndim else 1, *shape)
            except RuntimeError:
                message = f"A bound of shape {given} does not fit {variable.name!r}, of shape {('B', *shape)}."
                raise ValueError(message + remedy) from None
            if by_row and any(bound is named for named in self._named_bounds.get(variable, ())):
                warnings.warn(
                    f"The rows of the bound {bound.name!r} go to the elements of {variable.name!r}, although a "
                    f"variable's axis 0 is otherwise the batch. If that is meant, give it the shape {(1, *given)}."
                    + remedy,
                    stacklevel=caller(),
                )
            both.append(tensor if isinstance(variable, Array) else tensor[:, None])
        return both

    def add_constraint(self, cost: CostFunction, relation: str = "==") -> None:
        """Requires each entry of the cost's weighted error to be zero ("==") or at most zero ("<=")."""
        if relation not in ("==", "<="):
            raise ValueError(f"A constraint's relation is '==' or '<=', not {relation!r}. For '>=', negate the error.")
        if isinstance(cost, CostFunction) and cost._innermost() is not cost:
            raise ValueError(f"Constraint {cost.name!r} has a robust loss, which has no sign; pass the cost it wraps.")
        if self._admit(cost):
            self.constraints[cost.name] = (cost, relation)

    def _enter_all(self) -> None:
        super()._enter_all()
        for variable, named in self._named_bounds.items():
            self._enter([], named, f"the bounds of {variable.name!r}")

    def erase(self, name: str) -> None:
        super().erase(name)
        for variable in [v for v in (*self._fixings, *self._bounds) if v.name not in self.optim_vars]:
            self._fixings.pop(variable, None)
            self._bounds.pop(variable, None)
            self._leave(self._named_bounds.pop(variable, []))

    erase.__doc__ = Registry.erase.__doc__

    def _engine_bounds(self, layout: Layout) -> Bounds | None:
        """The fixed coordinates and the bounds in the engine's form, or None if there are none."""
        fixed = self._fixed_in(layout)
        if fixed.columns is None and not self._bounds:
            return None
        boxes = tuple(self._pool_bounds(pool.variables, fixed.masks) for pool in layout.pools)
        return Bounds(layout.plan.variable_blocks, fixed.columns, boxes)

    def _pool_bounds(self, variables: list[Variable], masks: dict[Variable, np.ndarray]) -> Any:
        """One pool's lower and upper bounds, each (B or 1, rows, dof), or None if it has none."""
        if not self._bounds or not any(v in self._bounds for v in variables):
            return None
        unbounded, parts = (Numbers(-math.inf), Numbers(math.inf)), []
        for variable in variables:
            lower, upper = self._expanded(variable, self._bounds.get(variable, unbounded))
            if variable in masks:  # A fixed value stays as it is, even outside its bounds.
                fixed = torch.from_numpy(masks[variable]).to(self.device)
                lower, upper = lower.masked_fill(fixed, -math.inf), upper.masked_fill(fixed, math.inf)
            _check_order(variable, lower, upper)
            parts.append((lower, upper))
        batches = {len(side): v for v, pair in zip(variables, parts) for side in pair if len(side) != 1}
        if len(batches) > 1:
            raise ValueError(f"The bounds of {[v.name for v in batches.values()]} have batch sizes {list(batches)}.")
        batch = max(batches, default=1)
        return tuple(torch.cat([t.expand(batch, -1, -1) for t in side], dim=1) for side in zip(*parts))
