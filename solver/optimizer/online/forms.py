"""What a window's pools and tables compute. Unlike their contents, that is the same from one update to the next."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from solver._engine import Kernel, NativeKernel, ResidualFunction, with_derivative_of
from solver.core import Array, CostFunction, Objective
from solver.core import _access as access
from solver.core._planning.functions import cost_function, manifold_functions
from solver.core._planning.grouping import Members, kind_of
from solver.core._planning.residual import Residual
from solver.core.array import owner, prototype
from solver.core.number import Numbers
from solver.core.structure import rebuild
from solver.geometry import Variable
from solver.geometry._matrix_group import MatrixGroup

from .captures import Watch

# The square of the first is a tenth of the pivot that a float32 factor takes for a gauge's.
_DRIFT = {torch.float32: 1e-6, torch.float64: 1e-12}


def array_of(like: Variable, values: Tensor) -> Array:
    """Of elements like this variable, or like this array's."""
    array, element = Array._wrap(values), prototype(like)
    array._prototype = Variable(element.tensor) if type(element) is Numbers else element
    return array


class Space:
    """The manifold of a pool."""

    def __init__(self, like: Variable) -> None:
        values = owner(like).tensor
        self.empty = array_of(like, values.new_zeros(1, 0, *values.shape[2 if isinstance(like, Array) else 1 :]))
        self.maps, self.retraction = manifold_functions(self.empty, kind_of(self.empty))

    def entered(self, values: Tensor) -> Tensor:
        """New (B, n, *storage) values, put back on their group if they have drifted. In float32, a hundred poses that
        are each composed from the last drift so far that a window without an anchor would seem to have one. A start
        that is extrapolated from the last two more than doubles the drift each time."""
        element = self.maps.prototype
        if not isinstance(element, MatrixGroup):
            return values
        if element._are_members(rows := values.detach().flatten(0, 1), _DRIFT[values.dtype]):
            return values
        return with_derivative_of(element.normalize(rows).view_as(values), values)


@dataclass(eq=False)
class Form:
    """The function of a table's costs. Its inputs are their unknowns, and then their data."""

    name: str  # Of the first such cost.
    template: CostFunction  # Over `inputs`, which hold no values.
    inputs: list[Variable]
    kinds: list[Hashable]  # For each unknown, the key of its pool.
    large: list[bool]  # For each datum, whether it is as large as a map, and so is not copied for each cost.
    residual: Residual
    function: ResidualFunction
    watch: Watch
    held: object  # The objects whose ids the table's key holds.
    kernel: NativeKernel | None = None  # Of a built-in function, once it has been solved as programs.

    @functools.cached_property
    def runs(self) -> list[tuple[Hashable, slice]]:
        """Each run of unknowns of one kind."""
        ends = list(itertools.accumulate([len(list(run)) for _, run in itertools.groupby(self.kinds)], initial=0))
        return [(self.kinds[start], slice(start, end)) for start, end in itertools.pairwise(ends)]

    @staticmethod
    def of(members: Members, large: list[bool], name: str) -> Form:
        slots, unknowns = members.slots[0], len(members.slots[0]) - len(large)
        cost = rebuild(members.costs[0], {id(v): v for v in slots}, fresh=True)
        if members.builtin:
            residual, function = cost_function(members, {})
        else:  # An objective looks for the mistakes that a user's cost can hold.
            first = owner(slots[0])
            objective = Objective(first.dtype).to(first.device)
            objective.add(cost)
            with access.evaluating(objective) as (layout, _, _):
                residual, function = layout.groups[0].residual, layout.groups[0].function
        inputs, kinds = [prototype(v) for v in slots], [kind_of(v).key for v in slots[:unknowns]]
        template = rebuild(cost, {id(v): new for v, new in zip(slots, inputs)})
        return Form(name, template, inputs, kinds, large, residual, function, Watch(name), members.held)

    def check(self, kernel: Kernel) -> None:
        """Refuses a function that reads names, and keeps the kernel of a built-in one."""
        if self.residual.name_reads:
            raise ValueError(
                f"A {type(self.template._innermost()).__name__} reads its own name or a variable's, which a smoother "
                "does not keep. Hold what it looks up in an attribute, or in an auxiliary variable."
            )
        if self.function.pure and isinstance(kernel, NativeKernel):
            self.kernel = kernel

    def cost(self, unknowns: Sequence[Variable], data: Sequence[Tensor]) -> CostFunction:
        """One cost over arrays, which stands for a table."""
        likes = self.inputs[len(unknowns) :]
        held = [v._result(x[:, 0]) if large else array_of(v, x) for v, x, large in zip(likes, data, self.large)]
        cost = rebuild(self.template, {id(v): new for v, new in zip(self.inputs, [*unknowns, *held])}, fresh=True)
        vars(cost)["_name"] = f"{self.name}, as {Variable._default_name()}"
        return cost


def joined(parts: list[Tensor]) -> Tensor:
    """A copy of (B or 1, n, ...) tensors, end to end."""
    if len(batches := {part.shape[0] for part in parts}) > 1:
        parts = [x.expand(max(batches), *x.shape[1:]) for x in parts]
    return torch.cat(parts, 1)
