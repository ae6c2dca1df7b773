"""The built-in linear solvers. Each names a factoriser; damping, gradients and failures are common to all."""

from __future__ import annotations

import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from solver import _sparse as sparse
from solver._engine import Damping, Learnable, solve_damped, solving
from solver._messages import caller
from solver.core import Objective

from ..diagnosis import why_singular
from ..linearization import DenseLinearization, Linearization, SparseLinearization
from ..options import Options, per_element
from .linear_solver import LinearSolver


class AutomaticSolver(LinearSolver):
    """The default: dense or sparse Cholesky, or conjugate gradients, chosen from the structure and the device."""

    _default_linearization: type[Linearization] = SparseLinearization
    _check_singular = False
    _damping = 0.0  # What `solve` adds to the diagonal when it is given no damping.

    def __init__(
        self,
        objective: Objective,
        linearization_cls: type[Linearization] | None = None,
        linearization_kwargs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(objective, linearization_cls, linearization_kwargs)
        Options(kwargs, type(self).__name__).warn_unknown()

    def solve(
        self,
        damping: float | Tensor | None = None,
        ellipsoidal_damping: bool = True,
        damping_eps: float = 1e-8,
        **kwargs: Any,
    ) -> Tensor:
        system = self.linearization._current()
        model, added = system.model, None
        with solving(model.descent.device):
            if damping is not None:
                strength = per_element("damping", damping, model.problem.batch, model.descent)
                added = Damping(strength, model.diagonal, damping_eps) if ellipsoidal_damping else Damping(strength)
            solver = self._bind(model.jacobian.pattern, model.descent)
            step = solve_damped(solver, self._damping, Learnable(), model, added)
            if solver.falls_back and not step.regular.all():
                step = solve_damped(solver := solver.precise, self._damping, Learnable(), model, added)
        delta, ok = step.direction, step.regular[:, 0]
        if damping is not None or self._damping:  # A damped step leaves alone what the dtype cannot resolve.
            damped = torch.as_tensor(self._damping if added is None else added.strength).flatten().to(ok.device) > 0
            ok = ok | (damped & model.noise()[:, 0].isfinite())
        if not ok.all():
            element = int(ok.byte().argmin())
            singular = solver.factor(model.jacobian, None, model.active).singular
            cause = why_singular(system.layout, model, element, singular[element])
            if not self._check_singular:
                raise RuntimeError(f"The linear system of batch element {element} cannot be solved: {cause}")
            warnings.warn(f"Batch element {element} gets a zero step: {cause}", RuntimeWarning, stacklevel=caller())
            delta = torch.where(ok[:, None], delta, 0)
        return delta[:, system.columns]


class DenseSolver(AutomaticSolver):
    """The base of the dense solvers. With `check_singular`, `solve` warns of a singular element, whose step is zero."""

    _default_linearization = DenseLinearization

    def __init__(
        self,
        objective: Objective,
        linearization_cls: type[Linearization] | None = None,
        linearization_kwargs: dict[str, Any] | None = None,
        check_singular: bool = False,
        **kwargs: Any,
    ) -> None:
        if linearization_cls is not None and not issubclass(linearization_cls, DenseLinearization):
            raise RuntimeError(f"{type(self).__name__} needs DenseLinearization, not {linearization_cls.__name__}.")
        super().__init__(objective, linearization_cls, linearization_kwargs, **kwargs)
        self._check_singular = check_singular

    _method = staticmethod(sparse.dense_cholesky)


class CholeskyDenseSolver(DenseSolver):
    """Dense Cholesky factorisation."""


class LUDenseSolver(DenseSolver):
    """Dense LU factorisation."""

    _method = staticmethod(sparse.dense_lu)


class BlockCholeskySolver(AutomaticSolver):
    """The batched supernodal block Cholesky factorisation, on the tensors' device."""

    _method = staticmethod(sparse.block_cholesky)


class BaspachoSparseSolver(BlockCholeskySolver):
    """Theseus's name, served by `BlockCholeskySolver`."""

    def __init__(
        self,
        objective: Objective,
        linearization_cls: type[Linearization] | None = None,
        linearization_kwargs: dict[str, Any] | None = None,
        num_solver_contexts: int | None = None,
        batch_size: int | None = None,
        auto_reset: bool = True,
        dev: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(objective, linearization_cls, linearization_kwargs, **kwargs)


class LUCudaSparseSolver(BaspachoSparseSolver):
    """Theseus's name, served by `BlockCholeskySolver` on any device. Its pool of contexts is not needed."""


class CholmodSparseSolver(AutomaticSolver):
    """CHOLMOD, through scikit-sparse: the extra `[cholmod]`. `damping` is added to the diagonal of undamped solves."""

    def __init__(
        self,
        objective: Objective,
        linearization_cls: type[Linearization] | None = None,
        linearization_kwargs: dict[str, Any] | None = None,
        damping: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(objective, linearization_cls, linearization_kwargs, **kwargs)
        self._damping = float(damping)

    _method = staticmethod(sparse.cholmod)

    def solve(
        self,
        damping: float | Tensor | None = None,
        ellipsoidal_damping: bool = False,
        damping_eps: float = 1e-8,
        **kwargs: Any,
    ) -> Tensor:
        return super().solve(damping, ellipsoidal_damping, damping_eps)


class ConjugateGradientSolver(AutomaticSolver):
    """Conjugate gradients with a block-Jacobi preconditioner, on the Schur complement where there is one.

    It stores no factor. `max_iterations` and `tolerance` (relative to the right-hand side) end each step's solve.
    """

    _method = staticmethod(sparse.conjugate_gradient)

    def __init__(
        self,
        objective: Objective,
        linearization_cls: type[Linearization] | None = None,
        linearization_kwargs: dict[str, Any] | None = None,
        max_iterations: int | None = None,
        tolerance: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(objective, linearization_cls, linearization_kwargs, **kwargs)
        given = {"iterations": max_iterations, "relative_tolerance": tolerance}
        self._settings: dict[str, Any] = {name: value for name, value in given.items() if value is not None}

    def _bind(self, pattern: sparse.Pattern, like: Tensor) -> sparse.Solver:
        return replace(super()._bind(pattern, like), step_limits=tuple(self._settings.items()))
