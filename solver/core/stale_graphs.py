"""Cuts from the graph what a solve left in an objective, once a backward pass has freed that graph."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from torch import Tensor

from solver._messages import NO_BATCHED_BACKWARD, caller, counted
from solver._torch import backward_retains_graph, in_func_transform, is_batched
from solver.geometry import Variable
from solver.geometry._parameter_view import ParameterView, has_custom_backward

from .array import owner
from .cost_function import CostFunction


class _GraphLifetime:
    """Notes whether a backward pass has freed one solve's graph. It does not keep that graph alive."""

    def __init__(self, outputs: Iterable[Tensor]) -> None:
        self.freed = False

        def notice(cotangents: Any) -> None:
            if in_func_transform() or any(x is not None and is_batched(x) for x in cotangents):
                raise NotImplementedError(NO_BATCHED_BACKWARD)
            self.freed |= not backward_retains_graph()

        self._hook = weakref.ref(notice)
        for output in outputs:
            if output.grad_fn is not None:
                output.grad_fn.register_prehook(notice)

    @property
    def matters(self) -> bool:
        """Whether the graph has been freed, or still could be."""
        return self.freed or self._hook() is not None


class _Entry(NamedTuple):
    lifetimes: list[_GraphLifetime]  # If any of these graphs is freed...
    held: dict[Variable, Tensor]  # ...these tensors can no longer be differentiated.
    is_data: bool


def _still_held(tensors: dict[Variable, Tensor]) -> dict[Variable, Tensor]:
    return tensors and {variable: tensor for variable, tensor in tensors.items() if variable.tensor is tensor}


class StaleGraphs:
    """The tensors that solves have left in an objective's variables, and the graphs on which they depend."""

    def __init__(self) -> None:
        self._entries: list[_Entry] = []
        self._detached_data: dict[Variable, Tensor] = {}
        self._detached_solution: dict[Variable, Tensor] = {}
        self._has_told = False

    def note(self, outputs: Iterable[Tensor], unknowns: Iterable[Variable], data: Iterable[Variable]) -> None:
        """Records what a solve has stored in `unknowns`, and the `data` that it differentiated."""
        lifetime, self._detached_solution = _GraphLifetime(outputs), {}
        earlier = {other: None for entry in self._entries for other in entry.lifetimes if other.matters}
        for lifetimes, variables, is_data in (([lifetime, *earlier], unknowns, False), ([lifetime], data, True)):
            if held := {v: v.tensor for v in variables if v.tensor.requires_grad and not v.tensor.is_leaf}:
                self._entries.append(_Entry(lifetimes, held, is_data))

    def release(self) -> None:
        """Detaches the recorded tensors whose graph has been freed, and forgets those that were replaced."""
        entries = []
        self._detached_data = _still_held(self._detached_data)
        self._detached_solution = _still_held(self._detached_solution)
        for entry in self._entries:
            held = _still_held(entry.held)
            if any(lifetime.freed for lifetime in entry.lifetimes):
                for variable in held:
                    with suppress(ValueError):  # A view that cannot follow its Parameter may yet be replaced.
                        self._cut(variable, entry.is_data)
            elif held and any(lifetime.matters for lifetime in entry.lifetimes):
                entries.append(entry._replace(held=held))
        self._entries = entries

    def _cut(self, variable: Variable, is_data: bool) -> None:
        # A view of a Parameter, as when a weight gains its batch axis, has no graph to free, and goes on following it.
        view = None if has_custom_backward(variable.tensor) else ParameterView.of(variable.tensor)
        variable.tensor = variable.tensor.detach() if view is None else view.tensor()
        if view is None:
            (self._detached_data if is_data else self._detached_solution)[variable] = variable.tensor

    def has_cut_solution(self) -> bool:
        """Whether some variable holds a result that has lost its graph."""
        return bool(_still_held(self._detached_solution))

    def take_outdated(self, held: Callable[[], list[Variable]]) -> list[Variable]:
        """Of the `held` variables, the data that had been detached and not given again at the last `release`.

        It tells of some only once, since a sliding window outdates its newest data at every step.
        """
        outdated, self._detached_data = self._detached_data, {}
        found = [variable for variable in held() if variable in outdated] if outdated and not self._has_told else []
        self._has_told |= bool(found)
        return found

    def holds_solution(self, variable: Variable) -> bool:
        """Whether the variable still holds a recorded result of a solve."""
        return any(entry.held.get(variable) is variable.tensor for entry in self._entries if not entry.is_data)

    def carried(self, twin_of: Callable[[Variable], Variable]) -> StaleGraphs:
        """The same record, for copies of the variables that are connected to the graph."""
        twin = StaleGraphs()
        twin._detached_data = {twin_of(v): twin_of(v).tensor for v in self._detached_data}
        twin._detached_solution = {twin_of(v): twin_of(v).tensor for v in self._detached_solution}
        twin._has_told = self._has_told
        for entry in self._entries:
            twin._entries.append(entry._replace(held={twin_of(v): twin_of(v).tensor for v in entry.held}))
        return twin


def warn_outdated(variables: Sequence[Variable], costs: Iterable[CostFunction]) -> None:
    """Data that was computed once from a Parameter would otherwise stop learning in silence."""
    users = (f" of cost {cost.name!r}" for cost in costs if variables[0] in map(owner, cost._all_variables()))
    others = f" So was the data of {counted(len(variables) - 1, 'other variable')}." * (len(variables) > 1)
    warnings.warn(
        f"Variable {variables[0].name!r}{next(users, '')} was computed before the last backward pass, so it keeps its "
        "old value and gets no more gradients. To learn it, compute it again and pass it as an input at every call. "
        f"Otherwise detach it.{others}",
        stacklevel=caller(),
    )
