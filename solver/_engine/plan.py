"""The frozen description of a problem: what is computed, and from where. It holds no values."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

import numpy as np
from torch import Tensor

from solver._program import Part, as_number, select, take_rows
from solver._sparse import Pattern, PatternPerElement

from .evaluate.presence import Presence

Values = tuple[Tensor, ...]
"""A value of all the unknowns: one (B, n, *storage) tensor for each variable block."""


class Terms(NamedTuple):
    """What a cost contributes, for n instances. It is linearised as scale * error, with scale held constant."""

    error: Tensor  # (n, m), weighted
    scale: Tensor  # (n or 1, m or 1), the root of the robust loss's slope
    cost: Tensor  # (n,)
    reported: Tensor  # (n, m), whose half squared norm is the cost


ERROR, SCALE, COST, REPORTED = range(4)


@dataclass(frozen=True, eq=False)
class ResidualFunction:
    """A function that is mapped over instances, and differentiated in a tangent vector at zero.

    `terms(order, delta, *inputs)` takes tensors with one leading axis. Its result must be right in `delta`, of
    shape (n, dof), up to the derivative of the given order.
    """

    terms: Callable[..., Terms]
    dof: int
    dim: int
    pure: bool  # It reads nothing but its arguments, so one trace serves for ever, and in every objective.
    own_jacobians: bool = False  # Its first derivative is stated by the user, not found by us.
    cache: dict[Any, Any] = field(default_factory=dict)
    # Of a function that the user declares pure. `guard(function, inputs, captured)` gives a check that the
    # trace made just now still holds, or None if only running the function can tell.
    guard: Callable[..., Callable[[], bool] | None] | None = None
    part: Part | None = None  # Where all the rest of `terms` is built in: the user's code, as `record` takes it.
    warn: Callable[[str], None] = lambda message: None  # Tells the user what is wrong with it, after its name.
    last_guards: dict[int, Any] = field(default_factory=dict)  # By order, of the same code in any objective.
    dofs: tuple[int, ...] = ()  # Of a cost's unknowns, which are its first inputs.
    constrains: bool = False  # Its cost is yᵀc: see `CostGroup.relation`.


class Operands(NamedTuple):
    """The inputs of batch x count instances: (batch or 1, n, ...) tensors, and each instance's row in them."""

    tensors: tuple[Tensor, ...]
    indices: tuple[Tensor | None, ...]  # None: n is count, or 1 for a value that all share
    batch: int
    count: int  # type: ignore[assignment]

    def gathered(self) -> list[Tensor]:
        """The inputs as (batch or 1, count or 1, ...)."""
        return [t if i is None else take_rows(t, i) for t, i in zip(self.tensors, self.indices)]

    def first(self) -> list[Tensor]:
        """The inputs of the first instance, as (1, ...)."""
        pairs = zip(self.tensors, self.indices)
        return [t[:1, 0] if i is None else t[0].index_select(0, i[:1]) for t, i in pairs]

    def first_cost(self) -> list[Tensor]:
        """The inputs of the first instance of each batch element, as (batch or 1, ...)."""
        return [(t if i is None else t.index_select(1, i[:1]))[:, 0] for t, i in zip(self.tensors, self.indices)]

    def form(self) -> tuple[int, ...]:
        """The batch size, and that of each input."""
        return self.batch, *[t.shape[0] for t in self.tensors]

    def elements(self, start: int, stop: int) -> Operands:
        """A range of the batch."""
        tensors = tuple(t if t.shape[0] == 1 else t[start:stop] for t in self.tensors)
        return self._replace(tensors=tensors, batch=min(stop, self.batch) - start)

    def zeros(self, *shape: int) -> Tensor:
        return self.tensors[0].new_zeros(self.batch, self.count, *shape)


@dataclass(frozen=True, eq=False)
class VariableBlock:
    """`count` unknowns on one manifold, whose tangents are consecutive in the vector of all tangents."""

    count: int
    dof: int
    start: int
    retraction: ResidualFunction | None  # Of (x, step), with the flattened result as its error. None: addition.
    local: Callable[[Tensor, Tensor], Tensor]
    translation: tuple[int, ...]  # Of a pose: the stored entries that the first coordinates of its tangent move.

    def part(self, tangent: Tensor) -> Tensor:
        """This block's (B, count, dof) share of a (B, N) tensor."""
        width = self.count * self.dof
        share = tangent if width == tangent.shape[1] else tangent.narrow(1, self.start, width)
        return share.reshape(-1, self.count, self.dof)


@dataclass(frozen=True, eq=False)
class CostGroup:
    """`count` costs that compute one function. Input i is row indices[i] of (*values, *data)[sources[i]]."""

    function: ResidualFunction
    count: int
    sources: tuple[int, ...]
    indices: tuple[Tensor | None, ...]
    weightless: Callable[[Operands], Tensor | None]  # Which instances have zero weight: (batch or 1, count or 1).
    # For constraints, "==" or "<=". Their last input is the multipliers y, their error is c, and their cost is yᵀc.
    relation: str | None = None
    presence: Presence | None = None  # Where each batch element has its own costs: that, in place of `indices`.


@dataclass(frozen=True, eq=False)
class Plan:
    variable_blocks: tuple[VariableBlock, ...]
    groups: tuple[CostGroup, ...]
    pattern: Pattern

    @functools.cached_property
    def constraints(self) -> tuple[int, ...]:
        """The numbers of the groups that are constraints."""
        return tuple(g for g, group in enumerate(self.groups) if group.relation is not None)

    @functools.cached_property
    def wiring(self) -> Hashable:
        """What each group reads, and which of that by an index. It does not depend on the graph."""
        groups = [(group.sources, group.relation, *[x is None for x in group.indices]) for group in self.groups]
        return *[(block.dof, block.translation) for block in self.variable_blocks], *groups

    @property
    def constraint_rows(self) -> int:
        return sum(self.groups[g].count * self.groups[g].function.dim for g in self.constraints)

    @functools.cached_property
    def residuals(self) -> int:
        return sum(group.count * group.function.dim for group in self.groups)

    def residuals_by_element(self, like: Tensor) -> Tensor:
        """(B or 1, 1), in the dtype of `like`: how many residuals are present."""
        return self._present_residuals.to(like.dtype) if self.per_element else as_number(self.residuals, like)

    @functools.cached_property
    def _present_residuals(self) -> Tensor:
        present = [
            (g.presence.mask.sum(1, keepdim=True) if g.presence else g.count) * g.function.dim for g in self.groups
        ]
        return cast(Tensor, sum(present))

    @property
    def per_element(self) -> bool:
        """Whether each batch element has a graph of its own."""
        return isinstance(self.pattern, PatternPerElement)

    @property
    def idle(self) -> np.ndarray | bool:
        """The batch elements whose graph has no cost."""
        return isinstance(self.pattern, PatternPerElement) and np.hstack(self.pattern.present).sum(1) == 0

    def take(self, rows: Tensor) -> Plan:
        """The plan of these batch elements."""
        if not isinstance(self.pattern, PatternPerElement):
            return self
        groups = tuple(replace(group, presence=group.presence and group.presence.take(rows)) for group in self.groups)
        return Plan(self.variable_blocks, groups, self.pattern.take(rows.cpu().numpy()))


def select_values(mask: Tensor, chosen: Values, other: Values) -> Values:
    return tuple([select(mask, a, b) for a, b in zip(chosen, other)])


def detached(values: Values) -> Values:
    return tuple([x.detach() for x in values])


def with_derivative_of(value: Tensor, surrogate: Tensor) -> Tensor:
    """A tensor equal to `value` that is differentiated as `surrogate` is."""
    return value.detach() + (surrogate - surrogate.detach())
