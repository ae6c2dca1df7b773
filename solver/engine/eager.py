"""A routine run by torch: the reference for residual programs, and the fallback from them."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from .context import OrdinaryTensors
from .derivatives import central_differences, jacobian
from .mapping import Mapping
from .plan import COST, ERROR, SCALE, Operands, Routine, with_derivative_of


@dataclass(frozen=True)
class EagerKernel:
    routine: Routine
    mapping: Mapping
    reason: str
    captured: tuple[Tensor, ...] = ()
    inference: bool = False  # It may capture tensors that were made in inference mode.
    twice: bool = True  # Autograd can differentiate its backward pass; otherwise differences stand in for that.
    opaque: bool = False  # Its own Jacobians may be computed outside torch.

    def terms(self, order: int, delta: Tensor, operands: Operands) -> list[Tensor]:
        def function(*inputs: Tensor) -> tuple[Tensor, ...]:
            with OrdinaryTensors() if self.inference else nullcontext():
                return self.routine.function(order, *inputs)

        return self.mapping(function, [delta, *operands.gathered()], operands.batch, operands.count)

    def value(self, term: int, operands: Operands) -> Tensor:
        return self.terms(0, operands.zeros(self.routine.dof), operands)[term]

    def _derivative(self, term: int, operands: Operands, at: Tensor) -> tuple[list[Tensor], Tensor]:
        """The terms at the tangent `at`, and the Jacobian of one of them."""
        shape = (operands.batch, operands.count, -1)
        graph = torch.is_grad_enabled() and (
            any(x.requires_grad for x in operands.tensors) or self.value(term, operands).requires_grad
        )
        with torch.enable_grad():
            delta = at.clone().requires_grad_()
            terms = self.terms(1, delta, operands)
            result = jacobian(terms[term].reshape(shape), delta, graph=graph and self.twice, twice=self.twice)
        if not graph:
            return [y.detach() for y in terms], result
        if not self.twice:
            rough = central_differences(lambda h: self.terms(1, h, operands)[term].reshape(shape), at + 1)
            result = with_derivative_of(result, rough)
        return terms, result

    def linearize(self, operands: Operands) -> tuple[Tensor, ...]:
        terms, matrix = self._derivative(ERROR, operands, operands.zeros(self.routine.dof))
        return (terms[SCALE] * terms[ERROR]).contiguous(), (terms[SCALE][..., None] * matrix).contiguous()

    def gradient(self, operands: Operands) -> Tensor:
        return self._derivative(COST, operands, operands.zeros(self.routine.dof))[1][:, :, 0]

    def hessian(self, operands: Operands) -> Tensor:
        delta = operands.zeros(self.routine.dof)
        if self.opaque or not self.twice:
            with torch.no_grad():
                result = central_differences(lambda h: self._derivative(COST, operands, h)[1][:, :, 0], delta + 1)
        else:
            with torch.enable_grad():
                cost = self.terms(2, delta.requires_grad_(), operands)[COST]
                gradient = jacobian(cost[..., None], delta, graph=True, twice=False)[:, :, 0]
                result = jacobian(gradient, delta, graph=False, twice=False)
        return (result + result.mT) / 2

    def ignored(self, operands: Operands, dofs: Sequence[int]) -> list[int]:
        with torch.enable_grad():
            unknowns = [x.detach().requires_grad_() for x in operands.tensors[: len(dofs)]]
            error = self.value(ERROR, operands._replace(tensors=(*unknowns, *operands.tensors[len(dofs) :])))
            if not error.requires_grad:
                return list(range(len(dofs)))
            found = torch.autograd.grad(error.sum(), unknowns, allow_unused=True, retain_graph=True)
        return [i for i, gradient in enumerate(found) if gradient is None]

    def explain(self) -> str:
        return f"eager, {self.mapping.__doc__}: {self.reason}"
