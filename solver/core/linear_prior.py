"""A Gaussian over several variables, in the tangent spaces of the point at which it was made."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from solver.geometry import SE2, SE3, Point2, Point3, Variable

from ._planning.grouping import kind_of
from ._prior_chart import CARRIED, STILL, Run, is_pose, tangents, times
from ._prior_roles import Earlier, roles_of
from .array import Array, Selection, specimen
from .cost_function import CostFunction, common_batch
from .cost_weight import ScaleCostWeight, _batched


class LinearPrior(CostFunction):
    """matrix·δ + offset, where δ joins the variables' tangents from their linearisation point.

    `matrix` is (m, n) or (B, m, n), and may be singular; the information is matrixᵀ·matrix. `offset` is (m,) or (B, m),
    and zero by default. The linearisation point is the variables' values when the prior is made. An array or a
    selection among the variables stands for its elements, in order. Given as arrays, `matrix` and `offset` are K bands
    of m rows each.

    To first order δᵢ is `pointᵢ.local(xᵢ)`. Beyond that, poses are measured from the first of them, so that a matrix
    which is blind to their common motion stays so wherever they move. A prior that marginalising has made does so with
    whatever it finds to move with the poses, such as landmarks and velocities.
    """

    _inferred = False  # Marginalising has found its roles.

    def __init__(
        self,
        variables: Sequence[Variable],
        matrix: Tensor | Variable,
        offset: Tensor | Variable | None = None,
        name: str | None = None,
    ) -> None:
        held = _batched(matrix, 2)
        super().__init__(ScaleCostWeight(Variable(held.tensor.new_ones(1, 1))), name)
        elements = [x for v in ([variables] if isinstance(variables, Variable) else variables) for x in _elements(v)]
        if not elements:
            raise ValueError(f"Prior {self._name!r} needs at least one variable.")
        names = [f"_variable_{i}" for i in range(len(elements))]
        vars(self).update(zip(names, elements))
        self.register_optim_vars(names)
        self.matrix, size = held, sum(specimen(v).dof() for v in elements)
        if len(shape := specimen(self.matrix).shape) != 3 or shape[2] != size:
            raise ValueError(
                f"The matrix of {self._name!r} must have shape (m, {size}) or (B, m, {size}), with a column for each "
                f"coordinate of its variables, but has {tuple(held.shape)}."
            )
        self._dim = shape[1]
        self.offset = _batched(self.matrix.tensor.new_zeros(self._dim) if offset is None else offset, 1)
        if specimen(self.offset).shape[1:] != (self._dim,):
            raise ValueError(
                f"The offset of {self._name!r} must have shape ({self._dim},) or (B, {self._dim}), with an entry for "
                f"each row of its matrix, but has {tuple(self.offset.shape)}."
            )
        batch = common_batch(elements)
        self._point = Variable(torch.cat([v.tensor.flatten(1).expand(batch, -1) for v in elements], dim=1))
        self.register_aux_vars(["matrix", "offset", "_point"])
        # Neighbours of one kind are taken together: where each such run ends.
        self._ends = tuple(itertools.accumulate(len(list(run)) for _, run in itertools.groupby(elements, kind_of)))
        self._measure_from_first_pose()

    def _measure_from_first_pose(self) -> None:
        kinds = [specimen(v) for v in self._variables(True)]
        first = next((k for k, kind in enumerate(kinds) if is_pose(kind)), len(kinds))
        roles = [CARRIED if k > first and kinds[first]._same_space(kind) else STILL for k, kind in enumerate(kinds)]
        self._reference = first if CARRIED in roles else None  # The variable from which the others are measured.
        self._roles = Variable(self._point.tensor.new_tensor([roles]))
        self.register_aux_var("_roles")

    def _measure_from(self, reference: int, covariance: Tensor, own: Tensor, earlier: Earlier) -> None:
        """Takes this variable as the reference pose, given what `roles_of` takes."""
        runs = [Run(specimen(run[0]), points, points) for run, points in self._runs()]
        self._reference, self._inferred = reference, True
        self._roles.tensor = roles_of(runs, reference, self.matrix.tensor.flatten(1, -2), covariance, own, earlier)

    @property
    def linearization_point(self) -> list[Variable]:
        """For each of `optim_vars`, a variable of its class that holds the value at which δ is zero."""
        elements = [specimen(v) for v in self._variables(True)]
        parts = self._point.tensor.split([x.numel() for x in elements], dim=1)
        return [x._result(part.reshape(-1, *x.shape[1:]).clone()) for x, part in zip(elements, parts)]

    def dim(self) -> int:
        return self._dim

    def error(self) -> Tensor:
        batch, runs = common_batch([*self._variables(True), self._point, self._roles]), []
        for run, points in self._runs():
            values = torch.stack([v.tensor.expand(batch, *v.shape[1:]) for v in run], dim=1)
            runs.append(Run(run[0], points.expand_as(values), values))
        return times(self.matrix.tensor, tangents(runs, self._reference, self._roles.tensor)) + self.offset.tensor

    def _runs(self) -> Iterator[tuple[list[Variable], Tensor]]:
        """Each run of variables of one kind, and its (B, n, *storage) linearisation points."""
        start = 0
        for first, end in itertools.pairwise((0, *self._ends)):
            run = self._variables(True)[first:end]
            storage = specimen(run[0]).shape[1:]
            points = self._point.tensor.narrow(1, start, len(run) * storage.numel())
            yield run, points.unflatten(1, (len(run), *storage))
            start += points.shape[1]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_roles" not in state:  # An older prior may have one signed role for all its poses and points.
            self._measure_from_first_pose()
            if role := vars(self).pop("_frame", STILL):
                kinds = [specimen(v) for v in self._variables(True)]
                self._reference = first = next(k for k, kind in enumerate(kinds) if isinstance(kind, (SE2, SE3)))
                moves = [k != first and isinstance(kind, (SE2, SE3, Point2, Point3)) for k, kind in enumerate(kinds)]
                self._roles.tensor = role * self._roles.tensor.new_tensor([moves])


def _elements(variable: Variable) -> list[Variable]:
    if not isinstance(variable, Array) or (isinstance(variable, Selection) and len(variable) == 1):
        return [variable]
    return [variable[k] for k in range(len(variable))]
