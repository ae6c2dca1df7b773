"""Rows and columns of an eager Jacobian that are taken many at a time equal torch's, one by one."""

import pytest
import torch

from solver._engine.evaluate.derivatives import jacobian


class _SineInNumpy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, cotangent):
        return torch.from_numpy(cotangent.numpy() * ctx.saved_tensors[0].detach().cos().numpy())


@pytest.mark.parametrize(("rows", "columns"), [(12, 20), (50, 10), (500, 300), (3, 2)])
def test_values_and_derivatives(rows, columns):
    A = torch.randn(columns, rows, dtype=torch.float64, requires_grad=True)
    x = (torch.randn(2, 1, columns, dtype=torch.float64) / columns).requires_grad_()
    found, expected = jacobian((x @ A).sin(), x, graph=True, by_columns=True), (x @ A).cos()[..., None] * A.T
    torch.testing.assert_close(*((J, *torch.autograd.grad(J.square().sum(), (A, x))) for J in (found, expected)))


def test_a_backward_pass_that_cannot_be_mapped():
    x = torch.randn(2, 1, 20, dtype=torch.float64, requires_grad=True)
    torch.testing.assert_close(jacobian(_SineInNumpy.apply(x), x, graph=False, by_columns=False), x.cos().diag_embed())
