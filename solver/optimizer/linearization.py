"""The linear system A δ ≈ b at the variables' values, as matrices that are made on demand."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from solver._engine import Model
from solver._uncompiled import uncompiled
from solver.core import Objective
from solver.core import _access as access
from solver.core._planning.layout import Layout
from solver.core.array import length, specimen

from .variable_ordering import VariableOrdering


class Linearization:
    """The linear least-squares problem A δ ≈ b that approximates an objective at its variables' values.

    A is the weighted Jacobian and b the negated weighted error, both rescaled by the robust losses.

    Rows follow the costs and columns the ordering. The matrices are those of the latest `linearize()` or, when a solve
    has run since, of the variables' present values. A fixed coordinate has a zero column, and a one on the diagonal of
    `AtA`.
    """

    def __init__(self, objective: Objective, ordering: VariableOrdering | None = None, **kwargs: Any) -> None:
        self.objective = objective
        self.ordering = VariableOrdering(objective) if ordering is None else ordering
        if not self.ordering.complete:
            missing = [name for name in objective.optim_vars if name not in self.ordering._positions]
            raise ValueError(f"The ordering must hold every optimisation variable, but lacks {missing[:5]}.")
        self._system: System | None = None

    @property
    def var_dims(self) -> list[int]:
        """Each variable's number of columns, in the ordering."""
        return [length(v) * specimen(v).dof() for v in self.ordering]

    @property
    def var_start_cols(self) -> list[int]:
        """Each variable's first column, in the ordering."""
        return [0, *itertools.accumulate(self.var_dims)][:-1]

    @property
    def num_cols(self) -> int:
        """N, the number of unknowns."""
        return sum(self.var_dims)

    @property
    def num_rows(self) -> int:
        """M, the number of residuals."""
        return self.objective.dim()

    @uncompiled
    def linearize(self) -> None:
        """Linearises at the variables' present values, and keeps the result."""
        self._system = self._fresh()

    def _columns(self, layout: Layout) -> Tensor:
        """For each column in the ordering, the engine's."""
        return layout.ordered_columns(self.ordering)

    def _current(self) -> System:
        return self._fresh() if self._system is None else self._system

    def _fresh(self) -> System:
        if self.objective.constraints:
            raise ValueError("An objective with constraints has no single linear system; solve it with an optimizer.")
        with access.evaluating(self.objective) as (layout, problem, values):
            return System(Model.at(problem, values), layout, self._columns(layout))

    @contextmanager
    def _showing(self, system: System) -> Iterator[None]:
        """A context in which the matrices are those of `system`."""
        before, self._system = self._system, system
        try:
            yield
        finally:
            self._system = before

    @property
    def A(self) -> Tensor:
        """The weighted Jacobian, (B, M, N)."""
        system = self._current()
        return system.layout.in_order(system.free(system.model.jacobian.to_dense()))[:, :, system.columns]

    @property
    def b(self) -> Tensor:
        """The negated weighted error, (B, M)."""
        system = self._current()
        return -system.by_cost(system.model.residuals)

    @property
    def AtA(self) -> Tensor:
        """AᵀA, (B, N, N)."""
        system = self._current()
        gram, active = system.model.jacobian.gram(), system.model.active
        if active is not None:
            gram = system.free(system.free(gram).mT) + torch.diag_embed(active.to(gram))
        return gram[:, system.columns][:, :, system.columns]

    @property
    def Atb(self) -> Tensor:
        """Aᵀb, (B, N, 1)."""
        system = self._current()
        return system.model.descent[:, system.columns, None]

    def Av(self, v: Tensor) -> Tensor:
        """A v, from (B, N) to (B, M)."""
        system = self._current()
        v = system.free(system.to_engine(v.expand(system.model.problem.batch, -1))[:, None])[:, 0]
        return system.by_cost(system.model.jacobian.matvec(v))

    def diagonal_scaling(self, v: Tensor) -> Tensor:
        """diag(AᵀA) ⊙ v."""
        system = self._current()
        return system.model.diagonal[:, system.columns] * v

    def hessian_approx(self) -> Tensor:
        """The same as `AtA`."""
        return self.AtA

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_system": None}


class DenseLinearization(Linearization):
    """A `Linearization` which, given to an optimizer without a solver class, selects `CholeskyDenseSolver`."""


class SparseLinearization(Linearization):
    """A `Linearization` that also offers A in compressed sparse rows."""

    def _entries(self) -> tuple[System, Tensor, Tensor, Tensor]:
        """Each stored entry's row and column, and the order that sorts the engine's entries by both."""
        system, rows, columns, start = self._current(), [], [], 0
        if system.layout.plan.per_element:
            raise ValueError("Each batch element has a graph of its own, so they share no sparse structure; use A.")
        for g, block in enumerate(system.model.jacobian.blocks):
            count, dim, _ = shape = block.shape[1:]
            rows.append(torch.arange(start, start + count * dim, device=block.device).view(count, dim, 1).expand(shape))
            columns.append(system.layout.plan.pattern.columns(g, block.device)[:, None].expand(shape))
            start += count * dim
        row = system.layout.rows.argsort()[torch.cat([part.flatten() for part in rows])]
        column = system.columns.argsort()[torch.cat([part.flatten() for part in columns])]
        return system, row, column, (row * len(system.columns) + column).argsort(stable=True)

    @property
    def A_val(self) -> Tensor:
        """The stored entries of A, (B, entries), row by row."""
        system, _, column, order = self._entries()
        values = torch.cat([block.flatten(1) for block in system.model.jacobian.blocks], dim=1)
        active = system.model.active
        return (values if active is None else values.masked_fill(active[:, system.columns[column]], 0))[:, order]

    @property
    def A_col_ind(self) -> np.ndarray:
        """The column of each stored entry."""
        _, _, column, order = self._entries()
        return column[order].cpu().numpy()

    @property
    def A_row_ptr(self) -> np.ndarray:
        """(M + 1,): where each row begins among the stored entries."""
        return np.concatenate([[0], self._entries()[1].bincount().cumsum(0).cpu().numpy()])

    def structure(self) -> SparseStructure:
        """Where A's stored entries lie, which is the same for every batch element."""
        return SparseStructure(self.A_col_ind, self.A_row_ptr, self.num_rows, self.num_cols)


class SparseStructure(NamedTuple):
    """The pattern of a matrix in compressed sparse rows."""

    col_ind: np.ndarray
    row_ptr: np.ndarray
    num_rows: int
    num_cols: int


class System:
    """The engine's model, with the maps between its order and the user's."""

    def __init__(self, model: Model, layout: Layout, columns: Tensor) -> None:
        self.model, self.layout, self.columns = model, layout, columns

    def to_engine(self, vector: Tensor) -> Tensor:
        """A (B, N) vector in the user's order, in the engine's."""
        return torch.zeros_like(vector).index_copy(1, self.columns, vector)

    def by_cost(self, parts: Any) -> Tensor:
        return self.layout.by_cost(parts, self.model.descent)

    def free(self, matrix: Tensor) -> Tensor:
        """(B, any, N) with the active set's columns cleared."""
        return matrix if self.model.active is None else matrix.masked_fill(self.model.active[:, None], 0)
