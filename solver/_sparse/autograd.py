"""The linear solve as a differentiable operation."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from solver._torch import backward_retains_graph, may_be_view

from .factor import Factor
from .matrix import BlockJacobian


def solve(factor: Factor, matrix: BlockJacobian, damping: Tensor | None, rhs: Tensor) -> Tensor:
    """x = (JᵀJ + diag(damping))⁻¹ rhs, (B, N), given that matrix's factor.

    Differentiable to every order in `matrix.blocks`, `damping` and `rhs`, with no further factorisation.
    """
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (rhs, damping, *matrix.stored)):
        matrix.check_vector("rhs", rhs)
        return _Solve.apply(factor, damping, rhs, *matrix.blocks)
    return factor.solve(rhs)


def solve_and_save(ctx: Any, factor: Factor, rhs: Tensor, *others: Tensor | None) -> Tensor:
    """A solve's forward pass. The solution is saved first, and then the others."""
    x = factor.solve(rhs)
    if may_be_view(x):  # Autograd forbids changing a Function's output in place if it is a view.
        x = x.clone()
    ctx.factor = factor
    ctx.save_for_backward(x, *others)
    return x


def released(ctx: Any, name: str) -> Any:
    """An attribute for a backward pass, which the node then drops unless the graph is retained. Autograd frees only
    saved tensors, and the node lives as long as the loss does."""
    value = getattr(ctx, name)
    if not backward_retains_graph():
        setattr(ctx, name, None)
    return value


def saved_factor(ctx: Any) -> tuple[Factor, Callable[[Tensor], Tensor]]:
    """For its backward pass: the factor, and a function that takes NaN out of the batch elements that failed, since a
    zero cotangent would not stop that."""
    factor = released(ctx, "factor")
    # Testing `ok` would make the host wait for an accelerator.
    healthy = factor.device.type == "cpu" and bool(factor.ok.all())

    def finite(t: Tensor) -> Tensor:
        return t if healthy else torch.where(t.isfinite() | factor.ok.view(-1, *[1] * (t.ndim - 1)), t, 0)

    return factor, finite


class _Solve(torch.autograd.Function):
    """With y = A⁻¹ x̄, the cotangents are y for rhs, −x ∘ y for damping, and −(J x) yᵀ − (J y) xᵀ for J."""

    @staticmethod
    def forward(ctx: Any, factor: Factor, damping: Tensor | None, rhs: Tensor, *blocks: Tensor) -> Tensor:
        return solve_and_save(ctx, factor, rhs, damping, *blocks)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        x, damping, *blocks = ctx.saved_tensors
        factor, finite = saved_factor(ctx)
        matrix = BlockJacobian(factor.pattern, [finite(block) for block in blocks])
        x, y = finite(x), finite(solve(factor, matrix, damping, cotangent))
        _, wants_damping, _, *wants_block = ctx.needs_input_grad
        of_blocks: Sequence[Tensor | None] = [None] * len(blocks)
        if any(wants_block):
            of_blocks = matrix.outer([list(map(finite, matrix.matvec(v))) for v in (x, y)], [-y, -x])
        return None, -x * y if wants_damping else None, y, *of_blocks
