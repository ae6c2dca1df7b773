"""The base of the iterative optimizers."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from solver._engine import Tolerances
from solver.core import Objective

from ..optimizer import Optimizer
from ..options import Options, number


class DefaultTolerance(float):
    """A tolerance that the user did not choose. It shows Theseus's number, and stands for what suits the dtype."""

    __slots__ = ()


@dataclass
class NonlinearOptimizerParams:
    """An optimizer's tolerances, iteration limit and step size, as `set_params` changes them."""

    abs_err_tolerance: float
    rel_err_tolerance: float
    max_iterations: int
    step_size: float | Tensor

    def update(self, params_dict: dict[str, Any]) -> None:
        """Sets fields by name. If a name is unknown, none is set."""
        names = [f.name for f in fields(self)]
        if unknown := [name for name in params_dict if name not in names]:
            raise ValueError(f"{unknown[0]!r} is not a parameter of an optimizer; choose from {names}.")
        vars(self).update(params_dict)

    def __getstate__(self) -> tuple[dict[str, Any]]:
        return (vars(self),)

    def __setstate__(self, state: tuple[dict[str, Any]] | dict[str, Any]) -> None:
        """A bare dict is from a pickle without a format version, whose default absolute tolerance is a plain float."""
        vars(self).update(state if isinstance(state, dict) else state[0])
        if isinstance(state, dict) and self.abs_err_tolerance == 1e-10:
            self.abs_err_tolerance = DefaultTolerance(1e-10)


class NonlinearOptimizer(Optimizer):
    """The base of the iterative optimizers, which holds their `params`."""

    def __init__(
        self,
        objective: Objective,
        *args: Any,
        vectorize: bool = False,
        abs_err_tolerance: float = DefaultTolerance(1e-10),
        rel_err_tolerance: float = DefaultTolerance(1e-8),
        max_iterations: int = 20,
        step_size: float | Tensor = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(objective, vectorize=vectorize)
        self.params = NonlinearOptimizerParams(abs_err_tolerance, rel_err_tolerance, max_iterations, step_size)
        otherwise = "; the options of a solve go to optimize(), or in a layer's optimizer_kwargs"
        options = Options(kwargs, f"The constructor of {type(self).__name__}", otherwise)
        options.known = [*vars(self.params), "linear_solver_cls", "linearization_cls", "linear_solver_kwargs"]
        options.warn_unknown()

    def set_params(self, **kwargs: Any) -> None:
        """Changes the tolerances, `max_iterations` or `step_size`."""
        self.params.update(kwargs)

    def _stopping(self) -> tuple[int, Tolerances]:
        """The iteration limit and the tolerances. Those that the user gave are held against the change in the cost."""
        params, absolute, relative = self.params, self.params.abs_err_tolerance, self.params.rel_err_tolerance
        if not (limit := number("max_iterations", params.max_iterations)).is_integer() or limit < 0:
            raise ValueError(f"max_iterations must be a whole number, zero or more, not {params.max_iterations!r}.")
        for name in ("abs_err_tolerance", "rel_err_tolerance"):
            if not number(name, getattr(params, name)) >= 0:
                raise ValueError(f"{name} must be zero or more, not {getattr(params, name)!r}.")
        if isinstance(absolute, DefaultTolerance):  # Any absolute one would make the outcome depend on the units.
            absolute = 0.0
        checked = isinstance(relative, DefaultTolerance) and not float(absolute)
        if isinstance(relative, DefaultTolerance):
            relative = max(relative, 16 * torch.finfo(self.objective.dtype).eps)
        return int(limit), Tolerances(float(absolute), float(relative), checked)
