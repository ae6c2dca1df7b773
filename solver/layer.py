"""An optimizer as a torch module."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from solver._uncompiled import uncompiled
from solver.core import Objective, Vectorize
from solver.core import _access as access
from solver.core.checks import check_jacobians
from solver.geometry.variable import CUT_GRAPH
from solver.optimizer import Optimizer, recomputation
from solver.optimizer.linear import LinearSolver
from solver.optimizer.uncertainty import draw_samples


class TheseusLayer(nn.Module):
    """Solves an objective in the forward pass, and passes gradients back through the solution.

    Each `err_fn` that is an `nn.Module` becomes a submodule. The variables' values are not part of the state dict.
    `vectorize` and `empty_cuda_cache` are accepted for programs written for Theseus.
    """

    @uncompiled
    def __init__(self, optimizer: Optimizer, vectorize: bool = True, empty_cuda_cache: bool = False) -> None:
        super().__init__()
        if not hasattr(optimizer, "objective"):
            found = f"the class {optimizer.__name__}" if isinstance(optimizer, type) else type(optimizer).__name__
            raise ValueError(f"TheseusLayer takes an optimizer, as in th.LevenbergMarquardt(objective), not {found}.")
        self.optimizer = optimizer
        self.objective: Objective = optimizer.objective
        if vectorize:
            Vectorize(self.objective)
        self.cost_modules = nn.ModuleList(self._modules_in_costs())

    def _modules_in_costs(self) -> list[nn.Module]:
        if not self.objective.optim_vars:
            return []
        groups = access.layout(self.objective).all_members
        # Other modules that a cost reaches may own this layer, and torch cannot walk a cycle of modules.
        functions = (vars(group.costs[0]._innermost()).get("_err_fn") for group in groups)
        return list(dict.fromkeys(function for function in functions if isinstance(function, nn.Module)))

    @property
    def device(self) -> torch.device:
        """The objective's device."""
        return self.objective.device

    @property
    def dtype(self) -> torch.dtype:
        """The objective's dtype."""
        return self.objective.dtype

    @uncompiled
    def forward(
        self, input_tensors: Mapping[str, Tensor] | None = None, optimizer_kwargs: Mapping[str, Any] | None = None
    ) -> tuple[dict[str, Tensor], Any]:
        """Gives `input_tensors` to the variables of those names, and solves with the options `optimizer_kwargs`.

        Returns each optimisation variable's final value by name, and the optimizer's info. Values persist: a
        variable that is left out starts from the previous solution.
        """
        objective = self.optimizer.objective
        recomputation.check_inputs(objective, input_tensors or ())
        with access.given(objective, input_tensors):
            info = self.optimizer.optimize(**optimizer_kwargs or {})
        values = {name: variable.tensor for name, variable in objective.optim_vars.items()}
        for variable in access.fixed(objective):  # A wholly fixed variable still holds the tensor that it was given.
            values[variable.name] = variable.tensor.expand(len(info.status), *variable.shape[1:]).clone()
        return values, info

    @uncompiled
    def compute_samples(
        self, linear_solver: LinearSolver | None = None, n_samples: int = 10, temperature: float = 1.0
    ) -> Tensor | None:
        """Draws x.retract(δ + ε), where δ is the Gauss-Newton step and ε has covariance temperature·(AᵀA)⁻¹.

        The result is (B, S, n_samples): the S stored entries of all variables, in the solver's ordering. Batch
        elements are drawn independently. Without a solver it is None.
        """
        return None if linear_solver is None else draw_samples(linear_solver, n_samples, temperature)

    def verify_jacobians(self, num_checks: int = 1, tol: float = 1e-3) -> None:
        """Compares each cost's `jacobians()` with autograd at random values, and prints the outcome."""
        failures = 0
        for cost in self.objective:
            try:
                check_jacobians(cost, num_checks, tol)
            except RuntimeError as error:
                failures += 1
                print(f"The Jacobians of cost {cost.name!r} failed their check: {error}")
        if not failures:
            print("Jacobians check were successful!")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> TheseusLayer:
        """What `.to()`, `.double()` and the like call, on this module or on a parent."""
        access.convert(self.objective, fn)
        return super()._apply(fn, recurse)

    def __deepcopy__(self, memo: dict[Any, Any]) -> TheseusLayer:
        twin = memo[id(self)] = object.__new__(type(self))
        memo[CUT_GRAPH] = True
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin
