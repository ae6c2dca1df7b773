"""What optimizers, the layer and the plots need of an objective beyond its public interface.

Code outside `solver.core` uses these functions, and no private member of `Objective`. A solve calls `bind`, runs the
engine on the result, and calls `store`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager

import numpy as np
import torch
from torch import Tensor

from solver._engine import Problem, Values
from solver.geometry import Variable
from solver.geometry._parameter_view import ParameterView, is_parameter

from ._planning.layout import Layout
from .array import elements_of, owner
from .objective import Inputs, Objective


def layout(objective: Objective) -> Layout:
    """The plan of the objective's present structure, and where its variables and costs lie in it."""
    return objective._current_layout()


def bind(objective: Objective, *, inference: bool) -> tuple[Layout, Problem, Values]:
    """The engine's view of the present values. Call it within `solving`; `inference` is torch's mode outside that."""
    return objective._bind(inference=inference)


def evaluating(
    objective: Objective, inputs: Inputs | None = None
) -> AbstractContextManager[tuple[Layout, Problem, Values]]:
    """A context that enters `solving`, and gives the result of `bind`. The inputs hold only while it lasts."""
    return objective._evaluating(inputs)


def store(objective: Objective, layout: Layout, values: Values, data: Iterable[Tensor]) -> None:
    """Leaves `values` in the variables. They and the solve's `data` are detached once its graph has been freed."""
    objective._store(layout, values, data)


def given(objective: Objective, inputs: Inputs | None) -> AbstractContextManager[None]:
    """A context that assigns the inputs by name, and takes them back if its body fails."""
    return objective._given(inputs)


def unknown(objective: Objective, variable: Variable | str) -> Variable:
    """The optimisation variable, array or selection that is given or named. Raises ValueError if there is none."""
    return objective._find(variable, optim=True)


def fixed(objective: Objective) -> Mapping[Variable, np.ndarray]:
    """Each variable with a fixed coordinate, and its boolean (B or 1, elements, dof) mask, as of the last `bind`."""
    return {} if objective._fixed is None else objective._fixed.masks


def marginalized(objective: Objective, variable: Variable) -> list[int]:
    """The elements of an array or selection that have been marginalised, and stay in it as constants."""
    return sorted(objective._marginalized.get(owner(variable), set()).intersection(elements_of(variable)))


def indices(objective: Objective) -> Mapping[str, Variable]:
    """Each `Index` by which its costs or `fix` select, by name."""
    return objective._indices()


def has_bounds(objective: Objective) -> bool:
    return bool(objective._bounds)


def has_inequalities(objective: Objective) -> bool:
    """Bounds count as such."""
    return has_bounds(objective) or any(relation != "==" for _, relation in objective.constraints.values())


def is_restricted(objective: Objective) -> bool:
    """Whether it has fixed values, bounds or constraints."""
    return bool(objective._fixings or objective._bounds or objective.constraints)


def error_metric_fn(objective: Objective) -> Callable[[Tensor], Tensor] | None:
    """The user's replacement for the sum of squares."""
    return objective._error_metric_fn


def is_warm_start(objective: Objective, variable: Variable) -> bool:
    """Whether the variable holds what an earlier solve left in it, still in that solve's graph."""
    return objective._stale_graphs.holds_solution(variable)


def has_cut_solution(objective: Objective) -> bool:
    """Whether some unknown holds what a solve left in it, and a backward pass has since freed that solve's graph."""
    return objective._stale_graphs.has_cut_solution()


def convert(objective: Objective, fn: Callable[[Tensor], Tensor]) -> None:
    """Converts the objective in place, with the function that `nn.Module._apply` is given."""
    objective._adopt(fn)
    objective._stale_graphs.release()
    for variable in objective._held_variables():
        view = ParameterView.of(variable.tensor)
        parameter = variable.tensor if view is None else view.parameter
        if is_parameter(parameter):
            # Like a module's own, a Parameter is converted in place, so that its owner and optimiser keep it.
            with torch.no_grad():
                parameter.data = fn(parameter.data)
                if parameter.grad is not None:
                    parameter.grad.data = fn(parameter.grad.data)
            if view := ParameterView.of(variable.tensor):
                variable.tensor = view.in_place_of(variable.tensor).tensor()
    objective.to(objective.device, objective.dtype)
