"""The normal equations (JᵀJ + diag(damping)) x = −Jᵀr, differentiated without forming a cotangent for each use of J.

A step's share of J's cotangent has rank two, and is known from two vectors. So the backward pass carries those, and
the source of J and r turns them into its own gradients in one pass, together with the cotangents of Jᵀr and of JᵀJ's
diagonal.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, Protocol

import torch
from torch import Tensor

from solver._messages import NO_FORWARD_MODE

from .autograd import released, saved_factor, solve, solve_and_save
from .factor import Factor
from .matrix import BlockJacobian
from .pattern import Pattern


class Cotangents(NamedTuple):
    """Those of J and r are the derivatives of gradientᵀ Jᵀr + diagonalᵀ diag(JᵀJ) − (J adjoint)ᵀ(J step + r).

    Each is (B, N), or None if its term is absent.
    """

    gradient: Tensor | None
    diagonal: Tensor | None
    step: Tensor | None
    adjoint: Tensor | None  # The system's solution for the step's cotangent.


class Source(Protocol):
    """J and r as functions of some tensors. It does not hold those, so that autograd can free them."""

    def jacobian(self, tensors: Sequence[Any]) -> BlockJacobian:
        """J, with a graph."""

    def pull_back(self, tensors: Sequence[Any], needed: Sequence[bool], given: Cotangents) -> Sequence[Tensor | None]:
        """The tensors' gradients, which can be differentiated again."""


@dataclass(frozen=True)
class _Stored:
    """The source whose tensors are J's blocks and then the residuals."""

    pattern: Pattern

    def jacobian(self, tensors: Sequence[Tensor]) -> BlockJacobian:
        return BlockJacobian(self.pattern, tensors[: len(self.pattern.groups)])

    def pull_back(self, tensors: Sequence[Tensor], needed: Sequence[bool], given: Cotangents) -> list[Tensor | None]:
        matrix, residuals = self.jacobian(tensors), tensors[len(self.pattern.groups) :]
        of_gradient, of_blocks = given.gradient, []
        if given.step is not None and given.adjoint is not None:
            of_gradient = -given.adjoint if of_gradient is None else of_gradient - given.adjoint
        of_residuals = () if of_gradient is None else matrix.matvec(of_gradient)
        if of_gradient is not None and any(needed[: len(residuals)]):
            us, vs = [residuals], [of_gradient]
            if given.step is not None and given.adjoint is not None:
                moved = matrix.matvec(given.step)
                if given.gradient is None:
                    us, vs = [list(map(torch.add, residuals, moved)), of_residuals], [of_gradient, given.step]
                else:
                    of_blocks.append(matrix.outer([moved, matrix.matvec(given.adjoint)], [-given.adjoint, -given.step]))
            of_blocks.append(matrix.outer(us, vs))
        if given.diagonal is not None:
            of_blocks.append(matrix.pull_back_diagonal(given.diagonal))
        absent = [None] * len(residuals)
        return [
            *([functools.reduce(torch.add, parts) for parts in zip(*of_blocks)] or absent),
            *(of_residuals or absent),
        ]


class NormalEquations:
    """Of J and r at one point. `source` gives them from its tensors; without one, they are themselves saved.

    Attributes:
        gradient, diagonal: Jᵀr and the diagonal of JᵀJ, (B, N).
    """

    def __init__(
        self, jacobian: BlockJacobian, residuals: Sequence[Tensor], source: tuple[Source, Sequence[Any]] | None = None
    ) -> None:
        self._jacobian, self._ports = jacobian, None
        if not (torch.is_grad_enabled() and any(x.requires_grad for x in (*jacobian.stored, *residuals))):
            self.gradient, self.diagonal = jacobian.rmatvec_and_diagonal(residuals)
            return
        self._source: Source = source[0] if source else _Stored(jacobian.pattern)
        self._tensors: Sequence[Any] = source[1] if source else (*jacobian.blocks, *residuals)
        self.gradient, self.diagonal, *self._ports = _Products.apply(
            self._source, (jacobian, residuals), *self._tensors
        )

    def solve(self, factor: Factor, damping: Tensor | None, descent: Tensor) -> Tensor:
        """The step, given the system's factor. `descent` is −Jᵀr, except at the coordinates that the factor deletes."""
        if self._ports is None or not torch.is_grad_enabled():
            return solve(factor, self._jacobian, damping, descent)
        ports, self._ports = self._ports, None  # Autograd would add up the vectors of two steps.
        return _Step.apply(factor, self._source, self._tensors, descent.detach(), damping, *ports)


class _Products(torch.autograd.Function):
    """Gives the gradient, the diagonal, and two ports: outputs without a value, which only receive a step's vectors."""

    @staticmethod
    def forward(ctx: Any, source: Source, known: Any, *tensors: Any) -> tuple[Tensor, ...]:
        ctx.source, (jacobian, residuals) = source, known
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        gradient, diagonal = jacobian.rmatvec_and_diagonal(residuals)
        return gradient, diagonal, torch.empty_like(gradient), torch.empty_like(gradient)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        needed, tensors, source = ctx.needs_input_grad[2:], ctx.saved_tensors, released(ctx, "source")
        if all(cotangent is None for cotangent in cotangents):
            return (None,) * (2 + len(needed))
        return None, None, *source.pull_back(tensors, needed, Cotangents(*cotangents))

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        raise NotImplementedError(NO_FORWARD_MODE)


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, factor: Factor, source: Source, tensors: Any, descent: Tensor, damping: Tensor | None, *ports: Tensor
    ) -> Tensor:
        ctx.source = source
        return solve_and_save(ctx, factor, descent, damping, *tensors)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        step, damping, *tensors = ctx.saved_tensors
        (factor, finite), source = saved_factor(ctx), released(ctx, "source")
        if torch.is_grad_enabled():
            adjoint = solve(factor, source.jacobian(tensors), damping, cotangent)
        else:
            adjoint = factor.solve(cotangent)
        step, adjoint = finite(step), finite(adjoint)
        return None, None, None, None, -step * adjoint if ctx.needs_input_grad[4] else None, step, adjoint
