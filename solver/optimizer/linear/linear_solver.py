"""The base of the solvers for the normal equations."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor

from solver import _sparse as sparse
from solver.core import Objective
from solver.core.structure import Opaque

from ..linearization import DenseLinearization, Linearization


class LinearSolver(Opaque, ABC):
    """Solves (AᵀA + D) δ = Aᵀb for its `linearization`. A subclass gives `solve`."""

    _default_linearization: type[Linearization] = DenseLinearization
    _method: Any = None  # The factoriser. None: the one that suits the structure and the device.

    def __init__(
        self,
        objective: Objective,
        linearization_cls: type[Linearization] | None = None,
        linearization_kwargs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self.linearization = (linearization_cls or self._default_linearization)(
            objective, **(linearization_kwargs or {})
        )

    def _bind(self, pattern: sparse.Pattern, like: Tensor) -> sparse.Solver:
        """The engine's solver, for the batch size, dtype and device of `like`. It serves gradients and covariances,
        and the steps too unless a subclass gives its own `solve`."""
        method = self._method or sparse.choose(pattern, len(like), like.dtype, like.device)
        return sparse.Solver(pattern, like.dtype, method)

    def reset(self, **kwargs: Any) -> None:  # noqa: B027
        """A hook that is called at the start of each solve."""

    @abstractmethod
    def solve(
        self,
        damping: float | Tensor | None = None,
        ellipsoidal_damping: bool = True,
        damping_eps: float = 1e-8,
        **kwargs: Any,
    ) -> Tensor:
        """δ, (B, N). For damping λ, a float or (B,), D is λ·diag(AᵀA) + damping_eps if ellipsoidal, and else λ."""
