"""The sum of costs to minimise."""

from __future__ import annotations

import copy
import difflib
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from solver._engine import REPORTED, Problem, Values, apart_from_hooks, solving
from solver._messages import NO_TRANSFORMS, caller
from solver._program import leaves
from solver._torch import in_func_transform
from solver._uncompiled import uncompiled
from solver.geometry import Variable
from solver.geometry._parameter_view import follow_parameters
from solver.geometry.variable import CUT_GRAPH, dtype_in

from ._marginalization import marginalize
from ._planning.layout import Layout
from ._planning.stack import Misshapen, Stack
from ._planning.validation import validate
from ._version import Version
from .array import Array, indices_of, length, specimen
from .complex_errors import ComplexError, mark_complex
from .cost_function import common_batch
from .function import Copier
from .index import Index
from .linear_prior import LinearPrior
from .restrictions import Restrictions
from .stale_graphs import StaleGraphs, warn_outdated

Inputs = Mapping[str, Tensor]


def _is_resized_table(variable: Variable, new: Tensor) -> bool:
    """Plain data of two or more axes, such as an image, may have another size at each call, as in a pyramid."""
    kind, leading = (variable.kind, 2) if isinstance(variable, Array) else (type(variable), 1)
    return kind is Variable and new.ndim == variable.ndim >= leading + 2 and new.dtype == variable.dtype


class Objective(Restrictions):
    """E = ½ Σ ‖weighted error‖² over the added costs, for a batch of problems.

    `error_metric_fn` replaces E by another function of the (B, M) error, for optimizers that do not linearise. With
    `native=False` every cost is evaluated by torch itself, which is slower but can be stepped through in a debugger.
    """

    _had_indices = False  # Marginalising may have frozen the last `Index`. Its arrays may still have spare elements.

    def __init__(
        self,
        dtype: torch.dtype | None = None,
        error_metric_fn: Callable[[Tensor], Tensor] | None = None,
        *,
        native: bool = True,
    ) -> None:
        super().__init__(dtype)
        self.native = native
        self._error_metric_fn = error_metric_fn
        self._batch_size: int | None = None
        self._vectorized = False
        self._forget()

    def _forget(self) -> None:
        """Drops what is derived, and what ties the objective to a graph."""
        self._layout: Layout | None = None
        self._layout_version = -1
        # Classes whose code reads a cost's or a variable's name, so that no two are alike.
        self._apart: set[type] = set()
        self._fixed, self._named_indices = None, (-1, dict[str, Index]())
        self._stale_graphs, self._followers = StaleGraphs(), None
        self._marginalized = WeakKeyDictionary()
        self._version = Version()
        self._renew_version()

    @property
    def batch_size(self) -> int | None:
        """B, or None before the first update."""
        return self._batch_size

    @property
    def vectorized(self) -> bool:
        """Kept for programs written for Theseus. Like costs are always evaluated together."""
        return self._vectorized

    def disable_vectorization(self) -> None:
        """Kept for programs written for Theseus. It only clears `vectorized`."""
        self._vectorized = False

    def _held_variables(self) -> list[Variable]:
        bounds = [bound for pair in self._bounds.values() for bound in pair]
        return list(dict.fromkeys([*self.optim_vars.values(), *self.aux_vars.values(), *bounds]))

    def _common_batch(self) -> int:
        return common_batch([*self.optim_vars.values(), *self.aux_vars.values()], list(self._indices().values()))

    def _indices(self) -> dict[str, Index]:
        """Those by which the costs and `fix` select, by name."""
        if self._named_indices[0] != self._version.number:
            found: dict[str, Index] = {}
            if any(isinstance(v, Array) for v in (*self.optim_vars.values(), *self.aux_vars.values())):
                selections = [v for cost, _ in self._terms() for v in cost._all_variables()]
                for index in indices_of(selections + self._fixed_selections()):
                    name = index.name
                    if found.setdefault(name, index) is not index or name in self.optim_vars or name in self.aux_vars:
                        raise ValueError(f"Index {name!r} has the name of another input; rename one of them.")
            self._named_indices = self._version.number, found
        return self._named_indices[1]

    def update(self, input_tensors: Inputs | None = None, batch_ignore_mask: Tensor | None = None) -> None:
        """Gives values to variables, by name. They persist. If one does not fit, none is changed."""
        with self._given(input_tensors, batch_ignore_mask):
            self._batch_size = self._common_batch()

    @contextmanager
    def _given(self, inputs: Inputs | None, mask: Tensor | None = None, *, keep: bool = True) -> Iterator[None]:
        """Assigns the inputs, and takes them back if the body fails or they are not to be kept."""
        self._follow_edits()
        self._stale_graphs.release()
        before: dict[Variable, Tensor] = {}
        batch_size, dtype, plain = self._batch_size, self.dtype, mask is None and self.device.type == "cpu"
        try:
            for name, tensor in (inputs or {}).items():
                variable = self.optim_vars.get(name) or self.aux_vars.get(name) or self._indices().get(name)
                if variable is None:
                    self._warn_unknown(name)
                    continue
                old = before[variable] = variable.tensor
                # There may be tens of thousands of inputs, and nearly always each is just like the one it replaces.
                if plain and type(tensor) is Tensor and type(variable).update is Variable.update:
                    shape = tensor.shape
                    if shape == old.shape and len(shape) > 1 and tensor.dtype is dtype is old.dtype and tensor.is_cpu:
                        variable.tensor = tensor
                        continue
                if type(variable) is not Index:
                    tensor = tensor.tensor if isinstance(tensor, Variable) else tensor
                    self._check_input(name, tensor, old.dtype)
                if mask is None and _is_resized_table(variable, tensor):
                    variable.tensor = tensor
                else:
                    variable.update(tensor, mask)
            yield
        except BaseException:
            keep = False
            raise
        finally:
            if not keep:
                self._batch_size = batch_size
                for variable, tensor in before.items():
                    variable.tensor = tensor

    def _warn_unknown(self, name: str) -> None:
        nearest = difflib.get_close_matches(str(name), [*self._indices(), *self.optim_vars, *self.aux_vars][:5000], n=1)
        hint = f"; the nearest name is {nearest[0]!r}" if nearest else ""
        warnings.warn(f"The objective has no variable {name!r}, so that input is ignored{hint}.", stacklevel=caller())

    def _check_input(self, name: str, tensor: Tensor, held: torch.dtype) -> None:
        if not isinstance(tensor, Tensor) or tensor.ndim < 2:
            found = (
                f"has shape {tuple(tensor.shape)}" if isinstance(tensor, Tensor) else f"is a {type(tensor).__name__}"
            )
            raise ValueError(f"Input {name!r} {found}, but must be a tensor with a batch axis and at least one more.")
        if held != tensor.dtype and not held.is_floating_point:
            raise ValueError(f"Input {name!r} is {tensor.dtype}, but its variable is {held}; convert it with .to().")
        if tensor.dtype != dtype_in(self.dtype, held) or tensor.device != self.device:
            self._refuse(name, tensor)

    def _refuse(self, name: str, tensor: Tensor) -> None:
        raise ValueError(
            f"{name!r} is {tensor.dtype} on {tensor.device}, but the objective is {self.dtype} on {self.device}. "
            "Convert the tensor, or the objective or layer, with .to()."
        )

    def _current_layout(self) -> Layout:
        """The layout of the present version. Users' classes can change unwatched, so `refresh` reads them again."""
        version = self._version
        if self._layout is not None and self._layout_version == version.number and not version.edited:
            if not self._layout.fits(self._common_batch):
                self._layout = self._layout.with_topology(self._common_batch())
            version.edited |= not self._layout.refresh()
        self._follow_edits()
        if self._version.erased:
            self._renew_version()
        if self._layout is None or self._layout_version != self._version.number:
            if not self.optim_vars:
                raise ValueError("The objective has no costs; add one with objective.add(cost).")
            batch, unknowns, indices = self._common_batch(), self.optim_vars.values(), self._indices().values()
            settings = self._apart, self.device, batch, self._layout, self._had_indices
            self._layout = Layout(unknowns, self._terms(), indices, *settings)
            self._layout_version = self._version.number
        return self._layout

    def _bind(self, *, inference: bool) -> tuple[Layout, Problem, Values]:
        """The engine's view of the present values. Call it within `solving`."""
        if in_func_transform():
            raise NotImplementedError(NO_TRANSFORMS)
        self._stale_graphs.release()
        self._followers = follow_parameters(self._held_variables() if self._followers is None else self._followers)
        layout = self._current_layout()
        try:
            values, data, bounds = self._gather(layout)
        except Misshapen:
            self._common_batch()
            self._version.number += 1
            layout = self._current_layout()
            try:
                values, data, bounds = self._gather(layout)
            except Misshapen as error:
                raise ValueError(f"The variables and bounds do not fit together: {error}.") from None
        with apart_from_hooks():  # How often a residual is traced or probed depends on what earlier calls found.
            try:
                problem = Problem.bind(layout.plan, values, data, bounds, native=self.native, inference=inference)
            except ComplexError as found:
                mark_complex(layout.members[layout.residuals.index(found.args[0])].costs)
                self._version.number += 1
                return self._bind(inference=inference)
            pairs = zip(layout.members, layout.residuals)
            if named := {type(m.costs[0]) for m, residual in pairs if residual.name_reads and len(m.costs) > 1}:
                self._apart |= named
                self._version.number += 1
                return self._bind(inference=inference)
            validate(layout, problem, values)
        self._batch_size = problem.batch
        return layout, problem, values

    def _gather(self, layout: Layout) -> tuple[Values, tuple[Tensor, ...], Any]:
        try:
            bounds = self._engine_bounds(layout)
            sizes = [len(x) for x in leaves(bounds[1:])] if bounds else []
            values, data = layout.gather(sizes)
            for x in values + data:
                if (x.dtype != self.dtype and x.dtype != dtype_in(self.dtype, x.dtype)) or x.device != self.device:
                    raise Misshapen("their dtypes or devices differ")
        except Misshapen:
            for name, variable in (*self.optim_vars.items(), *self.aux_vars.items()):
                if variable.dtype != dtype_in(self.dtype, variable.dtype) or variable.device != self.device:
                    self._refuse(name, variable.tensor)
            raise
        return values, data, bounds

    def _store(self, layout: Layout, values: Values, data: Iterable[Tensor]) -> None:
        """Leaves a solve's result in the variables."""
        kept = {v: v.tensor for v in self._fixed_in(layout).wholly}  # A fixed tensor may be a Parameter.
        for variable, tensor in (layout.named(values) | kept).items():
            variable.tensor = tensor
        if torch.is_grad_enabled() and (outdated := self._stale_graphs.take_outdated(self._held_variables)):
            warn_outdated(outdated, [cost for cost, _ in self._terms()])
        if any(x.requires_grad for x in values):
            stacks = [stack for stack, x in zip(layout.data, data) if x.requires_grad and isinstance(stack, Stack)]
            bounds = [bound for pair in self._bounds.values() for bound in pair]
            given = dict.fromkeys(v for v in kept if not self._stale_graphs.holds_solution(v))
            learned = [*(v for stack in stacks for v in stack.variables), *bounds, *given]
            self._stale_graphs.note(values, (v for v in layout.pool_of if v not in given), learned)
            if self._followers is not None:
                self._followers = list(dict.fromkeys(self._followers + follow_parameters(learned)))
        self._stale_graphs.release()

    @contextmanager
    def _evaluating(self, inputs: Inputs | None = None, keep: bool = False) -> Iterator[tuple[Layout, Problem, Values]]:
        inference = torch.is_inference_mode_enabled()
        with self._given(inputs, keep=keep or not inputs), solving(self.device):
            yield self._bind(inference=inference)

    @uncompiled
    def error(self, input_tensors: Inputs | None = None, also_update: bool = False) -> Tensor:
        """The weighted errors of all costs, in order, as (B, M). The inputs persist only if `also_update`."""
        with self._evaluating(input_tensors, also_update) as (layout, problem, values):
            return layout.by_cost(problem.evaluate(REPORTED, values), values[0])

    @uncompiled
    def error_metric(self, input_tensors: Inputs | None = None, also_update: bool = False) -> Tensor:
        """E, of shape (B,)."""
        if self._error_metric_fn is not None:
            return self._error_metric_fn(self.error(input_tensors, also_update))
        with self._evaluating(input_tensors, also_update) as (_, problem, values):
            return problem.cost_without_constraints(values)

    @uncompiled
    def marginalize(
        self, variables: Variable | str | Iterable[Variable | str], name: str | None = None
    ) -> LinearPrior | None:
        """Replaces the variables, and the costs that touch them, by a prior on the other variables of those costs.

        The costs are linearised at the present values, so solve first. Gives the prior, or None if there is no other
        variable. Elements of an array stay in it, fixed. As after `add`, an optimizer must be made again.
        """
        return marginalize(self, variables, name)

    def retract_vars_sequence(
        self, delta: Tensor, ordering: Iterable[Any], ignore_mask: Tensor | None = None, force_update: bool = False
    ) -> None:
        """Moves each variable by its slice of the (B, N) `delta`, except where `ignore_mask` is true."""
        variables = list(ordering)
        widths = [length(v) * specimen(v).dof() for v in variables]
        if delta.ndim != 2 or delta.shape[1] != sum(widths):
            raise ValueError(f"delta must have shape (B, {sum(widths)}) for these variables, not {tuple(delta.shape)}.")
        for variable, step in zip(variables, delta.split(widths, dim=1)):
            if isinstance(variable, Array):
                batch = max(len(step), len(variable.tensor))
                start = variable._like(variable.tensor.expand(batch, *variable.shape[1:])).flatten()
                moved = start.retract(step.expand(batch, -1).reshape(-1, variable.dof())).tensor.unflatten(
                    0, (batch, -1)
                )
            else:
                moved = variable.retract(step).tensor
            variable.update(moved, None if force_update else ignore_mask)

    def to(self, *args: Any, **kwargs: Any) -> Objective:
        """Converts everything in place, with the arguments of `torch.Tensor.to`.

        Integer and boolean data keeps its dtype, and complex data stays complex.
        """
        self._follow_edits()
        self._stale_graphs.release()
        self._adopt(lambda tensor: tensor.to(*args, **kwargs))
        kept = {v: v.tensor for v in self.aux_vars.values() if not v.tensor.is_floating_point()}
        for variable, tensor in kept.items():
            variable.tensor = tensor.real  # The conversions below would warn of a lost imaginary part.
        for cost, _ in self._terms():
            cost.to(*args, **kwargs)
        for variable in self._held_variables():
            variable.to(*args, **kwargs)
        for variable, tensor in kept.items():
            variable.tensor = tensor.to(self.device, dtype_in(self.dtype, tensor.dtype))
        self._stale_graphs = self._stale_graphs.carried(lambda v: v)
        return self

    def _adopt(self, convert: Callable[[Tensor], Tensor]) -> None:
        """Takes the dtype and the device that `convert` gives to a tensor."""
        sample = convert(torch.empty(0, dtype=self.dtype, device=self.device))
        if sample.dtype not in (torch.float32, torch.float64):
            raise ValueError(
                f"An objective is float32 or float64, not {sample.dtype}. Under autocast it stays as it is."
            )
        if sample.device != self.device:
            self._version.number += 1
        self.dtype, self.device = sample.dtype, sample.device

    def copy(self) -> Objective:
        """Independent objects with the same names and sharing, whose tensors are clones that stay in the graph."""
        return self._connected_copy({})

    def detach(self) -> Objective:
        """Independent objects with the same names and sharing, cut from the graph. Closures stay shared."""
        return self._copied(Copier.detaching())

    def _connected_copy(self, memo: dict[int, Any]) -> Objective:
        self._stale_graphs.release()
        copier = Copier(lambda v: v.copy(v.name), memo)
        twin = self._copied(copier)
        twin._stale_graphs = self._stale_graphs.carried(copier.variable)
        return twin

    def _copied(self, copier: Copier) -> Objective:
        self._follow_edits()
        follow_parameters(self._held_variables())
        twin, variable = object.__new__(type(self)), copier.variable
        vars(twin).update(vars(self), _uses=self._uses.copy())
        twin.optim_vars = {name: variable(v) for name, v in self.optim_vars.items()}
        twin.aux_vars = {name: variable(v) for name, v in self.aux_vars.items()}
        twin.cost_functions = {name: copier.function(cost) for name, cost in self.cost_functions.items()}
        twin.constraints = {name: (copier.function(cost), how) for name, (cost, how) in self.constraints.items()}
        twin._fixings = {
            variable(v): {key: (variable(chosen), *rest) for key, (chosen, *rest) in rules.items()}  # type: ignore[misc]
            for v, rules in self._fixings.items()
        }
        twin._bounds = {variable(v): (variable(low), variable(up)) for v, (low, up) in self._bounds.items()}
        twin._named_bounds = {variable(v): list(map(variable, named)) for v, named in self._named_bounds.items()}
        twin._forget()
        return twin

    def __deepcopy__(self, memo: dict[Any, Any]) -> Objective:
        if not memo.get(CUT_GRAPH):
            return self._connected_copy(memo)
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        self._follow_edits()
        derived = ("_layout", "_layout_version", "_apart", "_fixed", "_named_indices", "_stale_graphs", "_version")
        return {
            name: value for name, value in vars(self).items() if name not in (*derived, "_followers", "_marginalized")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_fixings": {}, **state})
        self._forget()
        self._adopt_masks(state.get("_fixed", {}))


class Vectorize:
    """Kept for programs written for Theseus. Like costs are always evaluated together, so it changes no result."""

    def __init__(self, objective: Objective, empty_cuda_cache: bool = False) -> None:
        objective._vectorized = True
