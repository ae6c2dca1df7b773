import gc
import weakref

import numpy as np
import pytest
import torch

from solver._sparse import BlockJacobian, NormalEquations, Pattern, block_cholesky, dense_lu, solve
from tests.sparse import problems as p

PATTERN = Pattern(np.array([2, 1, 2]), [np.array([[0, 2], [2, 2]]), np.array([[1, 0]])])


def inputs(batch=2):
    matrix = p.random_jacobian(PATTERN, batch)
    return [t.requires_grad_() for t in (p.random_damping(matrix), p.random_vector(matrix), *matrix.blocks)]


def solution(damping, rhs, *blocks, factorise=block_cholesky, fixed=None):
    matrix = BlockJacobian(PATTERN, blocks)
    return solve(factorise(matrix, damping, fixed=fixed), matrix, damping, rhs)


@pytest.mark.parametrize("factorise", [block_cholesky, dense_lu])
@pytest.mark.parametrize("fixed", [None, torch.eye(2, 5, dtype=torch.bool)])
def test_two_orders_of_derivatives(factorise, fixed):
    def function(*tensors):
        return solution(*tensors, factorise=factorise, fixed=fixed)

    assert torch.autograd.gradcheck(function, inputs())
    assert torch.autograd.gradgradcheck(function, inputs())


def test_third_order_without_damping():
    def gradient(*tensors):
        return torch.autograd.grad(solution(None, *tensors).sin().sum(), tensors, create_graph=True)

    matrix = p.random_jacobian(PATTERN, 1, rows=5)
    tensors = [t.requires_grad_() for t in (p.random_vector(matrix), *matrix.blocks)]
    assert torch.autograd.gradgradcheck(gradient, tensors, fast_mode=True)


@pytest.mark.parametrize("factorise", [block_cholesky, dense_lu])
def test_a_failed_element_with_zero_cotangent_has_zero_gradient(factorise):
    tensors = inputs()
    with torch.no_grad():
        tensors[1][1], tensors[2][1, 0, 0, 0] = float("nan"), float("nan")
    gradients = torch.autograd.grad(solution(*tensors, factorise=factorise)[0].sum(), tensors)
    alone = [t[:1] for t in tensors]
    for gradient, expected in zip(gradients, torch.autograd.grad(solution(*alone).sum(), alone)):
        p.assert_near(gradient[:1], expected)
        assert (gradient[1] == 0).all()


@pytest.mark.parametrize("name", ["repeated pair", "pair in some costs", "empty groups"])
@pytest.mark.parametrize("used", [(0, 1), (2,), (1, 2), (0, 1, 2, 3)])
def test_two_derivatives_of_the_gradient_the_diagonal_and_the_steps(name, used):
    matrix = p.random_jacobian(p.AWKWARD[name]())
    count, residuals = len(matrix.blocks), [r.sin() for r in matrix.matvec(p.random_vector(matrix))]

    def function(damping, *tensors):
        jacobian = BlockJacobian(matrix.pattern, tensors[:count])
        equations = NormalEquations(jacobian, tensors[count:])
        steps = [equations.solve(block_cholesky(jacobian, d), d, -equations.gradient) for d in (damping, 2 * damping)]
        return sum([equations.gradient, equations.diagonal, *steps][k].mul(k + 1).sin() for k in used)

    tensors = [x.requires_grad_() for x in (p.random_damping(matrix), *matrix.blocks, *residuals)]
    assert torch.autograd.gradcheck(function, tensors, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, tensors, fast_mode=True)


def test_the_factor_lives_exactly_as_long_as_the_graph():
    damping, rhs, *blocks = inputs()
    matrix = BlockJacobian(PATTERN, blocks)
    gc.disable()
    try:
        for run_backward in True, False:
            factor = block_cholesky(matrix, damping)
            x, alive = solve(factor, matrix, damping, rhs), weakref.ref(factor)
            del factor
            (gradient,) = torch.autograd.grad(x, rhs, rhs.detach(), retain_graph=True)
            assert torch.equal(gradient, x) and alive() is not None
            if run_backward:
                x.sum().backward()
            else:
                del x
            assert alive() is None
    finally:
        gc.enable()
