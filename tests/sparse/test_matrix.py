import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from solver._sparse import BlockHessian, BlockJacobian, Pattern, block_cholesky, symbolic
from tests.sparse import problems as p


def check_products(matrix):
    dense, x = p.dense_jacobian(matrix), p.random_vector(matrix)
    rs = [torch.randn(block.shape[:3], dtype=matrix.dtype) for block in matrix.blocks]
    gram, gradient = dense.mT @ dense, (torch.cat([r.flatten(1) for r in rs], 1)[..., None] * dense).sum(1)
    p.assert_near(matrix.to_dense(), dense)
    p.assert_near(torch.cat([r.flatten(1) for r in matrix.matvec(x)], 1), (dense * x[:, None]).sum(2))
    p.assert_near(matrix.rmatvec(rs), gradient)
    for actual, expected in zip(matrix.rmatvec_and_diagonal(rs), (gradient, gram.diagonal(0, 1, 2))):
        p.assert_near(actual, expected)
    for system in matrix, BlockHessian(matrix.pattern, matrix.squares()):
        p.assert_near(system.gram(), gram)
        p.assert_near(system.diagonal(), gram.diagonal(0, 1, 2))
        p.assert_near(system.apply(x), (gram * x[:, None]).sum(2))


@given(st.integers(0, 10**6), st.sampled_from([torch.float32, torch.float64]), st.booleans())
def test_products_equal_dense(seed, dtype, differentiable):
    matrix = p.random_jacobian(p.random_pattern(seed, blocks=2 + seed % 20, costs=1 + seed % 13), dtype=dtype)
    matrix.blocks[0].requires_grad_(differentiable)
    assert matrix.diagonal().requires_grad == differentiable
    check_products(matrix)


@pytest.mark.parametrize("name", p.AWKWARD)
def test_products_on_awkward_patterns(name):
    check_products(p.random_jacobian(p.AWKWARD[name](), rows=7))


def test_strided_blocks():
    pattern = p.grid_pattern(3)
    check_products(BlockJacobian(pattern, (torch.randn(1, 12, 12, 4, dtype=torch.float64).mT.expand(3, -1, -1, -1),)))


def test_columns_and_scatter():
    pattern = Pattern(np.array([2, 1, 2]), [np.array([[2, 1], [0, 1]])])
    assert pattern.size == 5 and pattern.offsets.tolist() == [0, 2, 3, 5]
    assert pattern.columns(0, "cpu").tolist() == [[3, 4, 2], [0, 1, 2]]
    assert pattern.scatter([torch.tensor([[[1.0, 2, 3], [4, 5, 6]]])]).tolist() == [[4, 5, 9, 1, 2]]


def test_a_pattern_first_used_in_inference_mode_still_gives_gradients():
    matrix = p.random_jacobian(p.grid_pattern(2))
    with torch.inference_mode():
        matrix.gram()
    x = p.random_vector(matrix).requires_grad_()
    assert torch.autograd.gradcheck(matrix.apply, x)


def test_an_analysed_pattern_can_be_copied_and_shared_by_threads():
    matrix = p.random_jacobian(p.grid_pattern(8))
    damping, rhs = p.random_damping(matrix), p.random_vector(matrix)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: block_cholesky(matrix, damping).solve(rhs), range(8)))
    for pattern in copy.deepcopy(matrix.pattern), pickle.loads(pickle.dumps(matrix.pattern)):
        results.append(block_cholesky(BlockJacobian(pattern, matrix.blocks), damping).solve(rhs))
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize(
    ("sizes", "group", "message"),
    [
        ([2, 2], [[0, 1], [0, 2]], "out of range"),
        ([2, 2], [[-1]], "out of range"),
        ([2, 3], [[0], [1]], "mixes block sizes"),
        ([2, 0], [[0]], "size"),
    ],
)
def test_the_kernels_refuse_bad_patterns(sizes, group, message):
    with pytest.raises(ValueError, match=message):
        symbolic.structure(Pattern(np.array(sizes), [np.array(group)]))


def test_bad_blocks_are_refused():
    pattern, good = Pattern(np.array([2]), [np.array([[0]])] * 2), torch.zeros(1, 1, 3, 2)
    for blocks, message in [
        ([good], "each of 2 groups"),
        ([good, good[..., :1]], "group 1 needs blocks"),
        ([good, good.double()], "group 1 is torch.float64"),
        ([good.half()] * 2, "float32 or float64"),
    ]:
        with pytest.raises(ValueError, match=message):
            BlockJacobian(pattern, blocks)
    with pytest.raises(ValueError, match="square"):
        BlockHessian(pattern, [good] * 2)
    with pytest.raises(ValueError, match="group 1 needs residuals"):
        BlockJacobian(pattern, [good] * 2).rmatvec([torch.zeros(1, 1, 3), torch.zeros(1, 3, 1)])
