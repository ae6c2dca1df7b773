"""The kernel of a group that has lost all its instances, as when only a failed batch element had any."""

from __future__ import annotations

from torch import Tensor

from ..plan import COST, Operands
from .eager import EagerKernel


class AbsentKernel(EagerKernel):
    """Gives empty results. A program runs on no instances like on any others, but a user's function need not."""

    def value(self, term: int, operands: Operands) -> Tensor:
        return operands.zeros() if term == COST else operands.zeros(self.function.dim)

    def linearize(self, operands: Operands) -> tuple[Tensor, ...]:
        return operands.zeros(self.function.dim), operands.zeros(self.function.dim, self.function.dof)

    def gradient(self, operands: Operands) -> Tensor:
        return operands.zeros(self.function.dof)

    def hessian(self, operands: Operands) -> Tensor:
        return operands.zeros(self.function.dof, self.function.dof)

    def error_hessian(self, operands: Operands, multipliers: Tensor) -> Tensor:
        return self.hessian(operands)
