"""The part of an objective that holds some coordinates of its unknowns still."""

from __future__ import annotations

from collections.abc import Hashable, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch

from solver.geometry import LieGroup, Variable
from solver.geometry._parameter_view import follow_parameters

from ._planning.layout import Layout
from .array import Array, Selection, elements_of, length, owner, specimen
from .cost_function import CostFunction
from .registry import Registry

Rule = tuple[Variable, tuple[int, ...], bool]
"""A variable or selection, some coordinates of its tangent, and whether they become fixed or free."""


class Fixing(Registry):
    """The part of `Objective` that holds fixed values."""

    _marginalized: MutableMapping[Variable, set[int]]  # The elements of each variable or array that have gone.

    def __init__(self, dtype: torch.dtype | None) -> None:
        super().__init__(dtype)
        # For each variable, the calls of `fix` and `free` in order. A selection's meaning can change with the inputs.
        self._fixings: dict[Variable, dict[Hashable, Rule]] = {}
        self._fixed: Fixed | None = None

    def fix(self, variable: Variable | str, coordinates: Sequence[int] | None = None) -> None:
        """Holds a variable, or `array[indices]`, at whatever value it has when a solve starts.

        `coordinates` limits that to some coordinates of the tangent. A fixed value still gets gradients.
        """
        self._set_fixed(variable, coordinates, True)

    def free(self, variable: Variable | str, coordinates: Sequence[int] | None = None) -> None:
        """Undoes `fix`. What has been marginalised becomes a new unknown, even if no cost is on its array yet."""
        found = variable if isinstance(variable, Variable) else self._find(variable, True)
        gone = self._marginalized.get(owner(found))
        if gone is None or coordinates is not None or self.has_optim_var(found.name):
            self._set_fixed(found, coordinates, False)
        if gone:
            gone.difference_update(elements_of(found))

    def _admit(self, cost: CostFunction) -> bool:
        """An array loses its fixings with its last cost. If it returns, its marginalised elements are fixed again."""
        returning: dict[Any, set[int]] = {}
        for variable in cost._variables(True) if self._marginalized and isinstance(cost, CostFunction) else ():
            if (gone := self._marginalized.get(owner(variable))) and not self.has_optim_var(variable.name):
                if touched := gone.intersection(elements_of(variable)):
                    element = f"[{min(touched)}]" if isinstance(variable, Array) else ""
                    raise ValueError(
                        f"Cost {cost.name!r} is on {variable.name!r}{element}, which has been marginalised, and would "
                        "enter as a new unknown that nothing else holds. Add the cost before marginalising. To use "
                        "the variable for another unknown, first call objective.free on it."
                    )
                returning[owner(variable)] = gone
        admitted = super()._admit(cost)
        for array, gone in returning.items():
            self.fix(array[sorted(k for k in gone if k < len(array))])
        return admitted

    def _set_fixed(self, variable: Variable | str, coordinates: Sequence[int] | None, value: bool) -> None:
        found = self._find(variable, True)
        dof = specimen(found).dof()
        columns = np.arange(dof) if coordinates is None else np.atleast_1d(coordinates)
        if columns.dtype.kind not in "iu" or ((columns < -dof) | (columns >= dof)).any():
            raise ValueError(f"The coordinates of {found.name!r} are 0 to {dof - 1}, but got {coordinates}.")
        self._add_rule((found, tuple(columns.tolist()), value))
        if follow_parameters([owner(found)], joining=value):
            self._followers = None

    def _add_rule(self, rule: Rule) -> None:
        chosen, columns, _ = rule
        key = (chosen._key() if isinstance(chosen, Selection) else (), columns)
        rules = self._fixings.setdefault(owner(chosen), {})
        rules.pop(key, None)  # The new rule overrides it wherever it applied.
        rules[key], self._fixed = rule, None
        if isinstance(chosen, Selection) and chosen.index is not None:
            self._version.number += 1

    def _adopt_masks(self, masks: dict[Variable, np.ndarray]) -> None:
        """Turns the (elements, dof) masks that older pickles hold for each variable into rules."""
        for variable, mask in masks.items():
            for column in np.flatnonzero(mask.any(0)).tolist():
                rows = mask[:, column]
                self._add_rule((variable if rows.all() else variable[np.flatnonzero(rows)], (column,), True))  # type: ignore[arg-type]

    def _fixed_selections(self) -> list[Variable]:
        return [rule[0] for rules in self._fixings.values() for rule in rules.values()]

    def _fixed_in(self, layout: Layout) -> Fixed:
        if self._fixed is None or self._fixed.layout is not layout:
            self._fixed = Fixed(layout, self._fixings)
        return self._fixed


class Fixed:
    """The coordinates that a solve holds still: those that the user has fixed, and those that no cost touches.

    Attributes:
        layout: The layout for which it was made.
        masks: For each variable with such a coordinate, bool (B or 1, elements, dof).
        wholly: The variables of which the user has fixed everything.
        columns: All such coordinates in the engine's order, bool (B or 1, N). None if there are none.
    """

    def __init__(self, layout: Layout, fixings: dict[Variable, dict[Hashable, Rule]]) -> None:
        self.layout, self.masks = layout, dict[Variable, np.ndarray]()
        chosen = {v: _mask(v, list(rules.values())) for v, rules in fixings.items() if v in layout.pool_of}
        self.wholly = [variable for variable, mask in chosen.items() if mask.size and mask.all()]
        for variable in dict.fromkeys([*chosen, *layout.untouched.masks]):
            mask = chosen.get(variable, np.zeros((1, 1, specimen(variable).dof()), bool))
            if variable in layout.untouched.masks:
                mask = mask | layout.untouched.masks[variable][:, :, None]
            if mask.any():
                self.masks[variable] = mask
        whole = np.zeros((max(map(len, self.masks.values()), default=1), layout.plan.pattern.size), bool)
        for variable, mask in self.masks.items():
            whole[:, layout.columns(variable)] = mask
            if layout.plan.variable_blocks[layout.pool_of[variable]].retraction is not None:
                _check_holdable(variable, mask.reshape(-1, mask.shape[2]))
        with torch.inference_mode(False):
            self.columns = torch.from_numpy(whole).to(layout.device) if self.masks else None


def _mask(variable: Variable, rules: list[Rule]) -> np.ndarray:
    size = length(variable)
    rows = [np.atleast_2d(chosen.rows if isinstance(chosen, Selection) else np.arange(size)) for chosen, _, _ in rules]
    batch = max(map(len, rows))
    mask = np.zeros((batch, size + 1, specimen(variable).dof()), bool)  # An absent -1 goes to the spare last row.
    for chosen, (_, columns, value) in zip(rows, rules):
        mask[np.arange(batch)[:, None, None], chosen[:, :, None], columns] = value
    return mask[:, :size]


def _check_holdable(variable: Variable, fixed: np.ndarray) -> None:
    """On a manifold, steps in the free coordinates must not add up to a move in the fixed ones."""
    partly = fixed.any(1) & ~fixed.all(1)
    if not partly.any():
        return
    rows = np.unique(fixed[partly], axis=0)
    element = specimen(variable)
    start = element._like(element.tensor[:1].detach().expand(len(rows), *element.shape[1:]))
    # A group's own value may be NaN padding, so it is tested at the identity.
    origin = (
        start._like(start.exp_map(start.tensor.new_zeros(rows.shape)).tensor) if isinstance(start, LieGroup) else start
    )
    steps = torch.from_numpy(np.random.default_rng(0).uniform(-0.5, 0.5, (2, *rows.shape)) * ~rows).to(start.tensor)
    drift = origin.local(origin.retract(steps[0]).retract(steps[1])).cpu().numpy() * rows
    if (bad := np.abs(drift).max(1) > 1e-4).any():
        raise ValueError(
            f"Coordinates {np.flatnonzero(rows[bad][0]).tolist()} of {variable.name!r} cannot be fixed alone: steps in "
            "the others would add up to a move in them. Fix all of the translation, all of the rotation or the whole "
            "value, or state what you mean with objective.add_constraint."
        )
