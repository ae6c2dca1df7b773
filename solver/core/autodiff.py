"""A cost that is given as a function."""

from __future__ import annotations

import enum
import inspect
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from solver._engine import central_differences, largest_scale, step_scale
from solver._messages import member
from solver.geometry import Variable, Vector

from .cost_function import CostFunction, ErrFnType, Jacobians, common_batch
from .cost_weight import CostWeight, ScaleCostWeight


class AutogradMode(enum.Enum):
    """The first three are Theseus's, and mean the same here: exact derivatives, by the fastest way that works."""

    DENSE = 0
    LOOP_BATCH = 1
    VMAP = 2
    NUMERIC = 3

    @staticmethod
    def resolve(key: str | AutogradMode) -> AutogradMode:
        return member(AutogradMode, key, "autograd mode")


def _is_positional(err_fn: Any, cost: str) -> bool:
    """Whether `err_fn` takes its arguments by position, and not by Theseus's names."""
    function = err_fn.forward if isinstance(err_fn, nn.Module) else err_fn
    # A signature takes longer to read than the rest of a cost takes to build.
    if inspect.isfunction(function) and function.__code__.co_varnames[:2] == ("optim_vars", "aux_vars"):
        return function.__code__.co_posonlyargcount > 0
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):  # A compiled function may have none.
        return False
    try:
        signature.bind(optim_vars=(), aux_vars=())
    except TypeError:
        names = list(signature.parameters)
        if names[:1] == ["aux_vars"] or names[1:2] == ["optim_vars"]:
            raise ValueError(
                f"err_fn of {cost!r} takes {names}, but is given the optimisation variables first. Swap its "
                "parameters, or name them optim_vars and aux_vars."
            ) from None
        return True
    return False


class AutoDiffCostFunction(CostFunction):
    """The residual `err_fn(optim_vars, aux_vars)`, of shape (B, dim). Its two parameters may have any names.

    `err_fn` gets tuples of temporary variables of the original classes. It is fastest if it keeps batch elements apart.
    Tensors and modules that it captures are read afresh at every solve, and get gradients.

    `autograd_mode="numeric"` takes Jacobians by central differences, for a function that leaves torch. The other
    `autograd_*` options are accepted for programs written for Theseus, and do not change any result.

    `pure=True` promises that `err_fn` has no side effects, and that its result depends only on its arguments, on the
    attributes of this cost and on the tensors that it captures. A warm solve then reuses its program without calling
    it. Captured tensors are still read afresh and get gradients; other Python state, such as a captured number, flag
    or NumPy array, keeps the value that it had when `err_fn` last ran.
    """

    _positional = False

    def __init__(
        self,
        optim_vars: Sequence[Variable],
        err_fn: ErrFnType,
        dim: int,
        cost_weight: CostWeight | None = None,
        aux_vars: Sequence[Variable] | None = None,
        name: str | None = None,
        autograd_create_graph: bool = True,
        autograd_strict: bool = False,
        autograd_vectorize: bool = False,
        autograd_strategy: str = "reverse-mode",
        autograd_mode: str | AutogradMode = AutogradMode.VMAP,
        pure: bool = False,
    ) -> None:
        super().__init__(ScaleCostWeight(1.0) if cost_weight is None else cost_weight, name)
        self._err_fn, self._dim = err_fn, int(dim)
        if _is_positional(err_fn, self._name):
            self._positional = True
        self.pure = bool(pure) or self.pure
        self._autograd_mode = AutogradMode.resolve(autograd_mode)
        for role, variables in (("optim_vars", optim_vars), ("aux_vars", aux_vars)):
            if isinstance(variables, (Variable, Tensor)):
                raise ValueError(f"{role} of {self._name!r} must be a list of variables; write {role}=[...].")
            for variable in variables or ():
                self._check_variable(variable, role, role == "optim_vars")
                self._hold(variable, role == "optim_vars")
        if not self._optim_names:
            raise ValueError(f"Cost {self._name!r} needs at least one optimisation variable.")

    def dim(self) -> int:
        return self._dim

    def error(self) -> Tensor:
        return self._evaluate(self._variables(True))

    def _evaluate(self, unknowns: Sequence[Variable]) -> Tensor:
        temporary = [tuple(unknowns), tuple(self._variables(False))]
        # The function may write to its arguments. Those of a stand-in that is evaluated once are temporary already.
        if self._name_reads is None or self._states_jacobians():
            temporary = [tuple(v._like(v.tensor.clone()) for v in role) for role in temporary]
        error = self._call(*temporary)
        self._check_error(error)
        return error

    def _call(self, optim_vars: Sequence[Variable], aux_vars: Sequence[Variable]) -> Tensor:
        if self._positional:
            return self._err_fn(optim_vars, aux_vars)
        return self._err_fn(optim_vars=optim_vars, aux_vars=aux_vars)

    def jacobians(self) -> Jacobians:
        if self._autograd_mode is not AutogradMode.NUMERIC:
            return super().jacobians()
        error, unknowns, jacobians = self._as_parent().error(), self._variables(True), []
        batch = max(len(error), common_batch(list(self._all_variables())))
        for i, x in enumerate(unknowns):
            size = step_scale(x.tensor) if isinstance(x, Vector) else x.tensor.new_ones(1, x.dof())

            def moved(step: Tensor, i: int = i) -> Tensor:
                return self._evaluate([*unknowns[:i], unknowns[i].retract(step), *unknowns[i + 1 :]])

            scale = size.expand(batch, -1)
            jacobians.append(central_differences(moved, scale, error, largest_scale(error, scale)))
        return jacobians, error

    def _states_jacobians(self) -> bool:
        return self._autograd_mode is AutogradMode.NUMERIC or self._overrides_jacobians(AutoDiffCostFunction)
