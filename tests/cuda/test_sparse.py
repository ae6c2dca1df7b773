"""The sparse kernels equal a dense float64 reference, whatever the order of threads and blocks."""

import itertools
import re
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse as sp
import torch

from solver import _cuda
from solver import _sparse as sparse
from solver._sparse import BlockHessian, BlockJacobian, Pattern, symbolic
from tests.sparse import problems as p

PATTERNS = {
    **p.AWKWARD,
    "long lists": lambda: p.bundle_pattern(cameras=4, points=200),
    "tall panels": lambda: Pattern(np.array([5, 40, 90]), [np.array([[0, 1, 2]])]),
}


def moved(matrix, device):
    return type(matrix)(matrix.pattern, [block.to(device) for block in matrix.blocks])


def solve_on(device, matrix, damping, rhs, fixed=None, tolerance=0.0):
    damping, rhs, fixed = (t if t is None else t.to(device) for t in (damping, rhs, fixed))
    factor = sparse.block_cholesky(moved(matrix, device), damping, fixed=fixed, tolerance=tolerance)
    return factor.solve(rhs).cpu(), factor.singular.cpu(), factor.ok.cpu()


def check_solve(kernels, jacobian, hessian=False, fix=False, seed=0):
    damping, rhs = p.random_damping(jacobian), p.random_vector(jacobian, 2)
    fixed = torch.rand(damping.shape) < 0.2 if fix else None
    matrix = BlockHessian(jacobian.pattern, jacobian.squares()) if hessian else jacobian
    with kernels(seed) as device:
        x, singular, ok = solve_on(device, matrix, damping, rhs, fixed)
    p.assert_near(x, p.dense_inverse(p.dense_system(jacobian, damping), fixed) @ rhs.double())
    assert ok.all() and not singular.any() and (fixed is None or (x[fixed] == 0).all())


def check_products(kernels, jacobian):
    dense, x = p.dense_jacobian(jacobian), p.random_vector(jacobian)
    rs = [torch.randn(block.shape[:3], dtype=block.dtype) for block in jacobian.blocks]
    with kernels() as device:
        matrix, there = moved(jacobian, device), [r.to(device) for r in rs]
        product = torch.cat([part.flatten(1) for part in matrix.matvec(x.to(device))], 1)
        gradient, diagonal = matrix.rmatvec_and_diagonal(there)
        assert torch.equal(gradient, matrix.rmatvec(there)) and torch.equal(diagonal, matrix.diagonal())
        scattered = matrix.pattern.scatter([(b * r[..., None]).sum(2) for b, r in zip(matrix.blocks, there)])
    p.assert_near(product.cpu(), (dense @ x.double()[..., None])[..., 0])
    p.assert_near(diagonal.cpu(), dense.square().sum(1))
    for actual in gradient, scattered:
        p.assert_near(actual.cpu(), (torch.cat([r.flatten(1) for r in rs], 1).double()[:, None] @ dense)[:, 0])


@pytest.mark.parametrize("seed", range(24))
def test_random_patterns(kernels, seed):
    dtype, hessian, fix = list(itertools.product([torch.float32, torch.float64], *[[False, True]] * 2))[seed % 8]
    jacobian = p.random_jacobian(p.random_pattern(seed, 2 + 2 * seed), batch=1 + seed % 3, dtype=dtype)
    check_solve(kernels, jacobian, hessian, fix, seed)
    check_products(kernels, jacobian)


@pytest.mark.parametrize("name", PATTERNS)
def test_awkward_patterns(kernels, name):
    jacobian = p.random_jacobian(PATTERNS[name]())
    check_solve(kernels, jacobian)
    check_solve(kernels, jacobian, hessian=True, fix=True)
    check_products(kernels, jacobian)


def test_tall_costs(kernels):
    jacobian = p.random_jacobian(Pattern(np.array([2, 3]), [np.array([[0, 1, 0]] * 3)]), rows=2500)
    check_solve(kernels, jacobian)
    check_products(kernels, jacobian)


def test_many_groups(kernels):
    jacobian = p.random_jacobian(Pattern(np.full(9, 2), [np.array([[g % 9, g * g % 9]]) for g in range(70)]))
    check_solve(kernels, jacobian)
    check_products(kernels, jacobian)


def read_pattern(path):
    lines = path.read_text().splitlines()
    edges = np.array([line.split()[1:3] for line in lines if line.startswith("EDGE")], int)
    return Pattern(np.full(edges.max() + 1, 6), [edges])


@pytest.mark.parametrize("name", ["tinyGrid3D", "smallGrid3D"])
def test_real_pose_graphs(kernels, data, name):
    jacobian = p.random_jacobian(read_pattern(data(f"posegraph/{name}.g2o")), batch=1)
    damping, rhs = p.random_damping(jacobian), p.random_vector(jacobian)
    with kernels() as device:
        x = solve_on(device, jacobian, damping, rhs)[0]
    p.assert_near(x, torch.linalg.solve(p.dense_system(jacobian, damping), rhs))


def sphere_pattern(side):
    count = side * side
    return Pattern(np.full(count, 6), [np.r_[np.c_[: count - 1, 1:count], np.c_[: count - side, side:count]]])


LARGE = {"as sphere2500": lambda: sphere_pattern(50), "as Ladybug-49": lambda: p.bundle_pattern(49, 7776, views=4)}


@pytest.mark.parametrize("name", LARGE)
def test_large_problems(kernels, name):
    """Too large for a dense reference, so SciPy makes the right-hand side of a known solution."""
    pattern = LARGE[name]()
    jacobian = p.random_jacobian(pattern, batch=1)
    damping, expected, blocks = p.random_damping(jacobian), p.random_vector(jacobian), jacobian.blocks[0][0]
    columns = pattern.columns(0)[:, None].expand(blocks.shape).flatten().numpy()
    j = sp.csr_matrix((blocks.flatten().numpy(), columns, np.arange(0, blocks.numel() + 1, blocks.shape[2])))
    rhs = torch.from_numpy(j.T @ (j @ expected[0].numpy())) + damping * expected
    with kernels() as device:
        p.assert_near(solve_on(device, jacobian, damping, rhs)[0], expected)


@pytest.mark.parametrize("name", ["grid", "long lists"])
def test_bits_depend_on_neither_the_order_nor_the_batch(kernels, name):
    matrix = p.random_jacobian(PATTERNS[name](), batch=3, dtype=torch.float32)
    damping, rhs = p.random_damping(matrix), p.random_vector(matrix)
    last = BlockJacobian(matrix.pattern, [block[2:] for block in matrix.blocks])
    with kernels(1) as device:
        first = solve_on(device, matrix, damping, rhs)[0]
    with kernels(2) as device:
        assert torch.equal(solve_on(device, matrix, damping, rhs)[0], first)
        assert torch.equal(solve_on(device, last, damping[2:], rhs[2:])[0], first[2:])


def test_bits_do_not_depend_on_where_the_top_begins(kernels):
    """In a larger batch one block walks more of the levels."""
    matrix = p.random_jacobian(Pattern(np.full(200, 3), [np.c_[:199, 1:200]]), batch=24, dtype=torch.float32)
    damping, rhs = p.random_damping(matrix), p.random_vector(matrix)
    with kernels() as device:
        alone = solve_on(device, BlockJacobian(matrix.pattern, [matrix.blocks[0][:1]]), damping[:1], rhs[:1])[0]
        assert torch.equal(solve_on(device, matrix, damping, rhs)[0][:1], alone)


@pytest.mark.parametrize("trouble", ["gauge", "indefinite", "nan", "infinity", "fixed nan", "untouched", "subnormal"])
def test_pinning_equals_the_cpus(kernels, trouble):
    pattern = p.grid_pattern(7)
    blocks, damping, fixed = p.random_jacobian(pattern, rows=12).blocks[0], torch.zeros(2, pattern.size).double(), None
    column = pattern.columns(0)[20, 3]
    if trouble == "gauge":
        blocks[1, ..., 6:] = -blocks[1, ..., :6]
    elif trouble == "indefinite":
        damping[1, ::37] = -1e3
    elif trouble in ("untouched", "subnormal"):
        blocks[1] *= pattern.columns(0)[:, None] != column
        damping[1, column] = 1e-310 if trouble == "subnormal" else 0
    else:
        blocks[1, 20, 0, 3] = torch.inf if trouble == "infinity" else torch.nan
        fixed = (torch.arange(pattern.size) == column).expand(2, -1) if trouble == "fixed nan" else None
    matrix = BlockJacobian(pattern, [blocks])
    rhs = p.random_vector(matrix)
    expected = solve_on("cpu", matrix, damping, rhs, fixed, 1e-10)
    with kernels() as device:
        x, singular, ok = solve_on(device, matrix, damping, rhs, fixed, 1e-10)
    assert ok.tolist() == expected[2].tolist() == [True, trouble == "fixed nan"]
    assert torch.equal(singular, expected[1]) and (x[singular] == 0).all()
    p.assert_near(x, expected[0])


def test_inverse_blocks(kernels):
    matrix = p.random_jacobian(p.grid_pattern(4))
    damping = p.random_damping(matrix)
    with kernels() as device:
        factor = sparse.block_cholesky(moved(matrix, device), damping.to(device))
        actual = factor.inverse_blocks(np.array([5, 0])).cpu()
    inverse = p.dense_inverse(p.dense_system(matrix, damping))
    p.assert_near(actual, torch.stack([inverse[:, 30:36, 30:36], inverse[:, :6, :6]], 1))


def test_two_derivatives_of_the_solve(kernels):
    matrix = p.random_jacobian(Pattern(np.array([2, 2, 1]), [np.array([[0, 1], [1, 1]]), np.array([[2, 0]])]), batch=1)

    def solution(damping, rhs, *blocks):
        jacobian = BlockJacobian(matrix.pattern, blocks)
        return sparse.solve(sparse.block_cholesky(jacobian, damping), jacobian, damping, rhs + jacobian.diagonal())

    with kernels() as device:
        inputs = (p.random_damping(matrix), p.random_vector(matrix), *matrix.blocks)
        inputs = [x.to(device).requires_grad_() for x in inputs]
        assert torch.autograd.gradcheck(solution, inputs, fast_mode=True)
        assert torch.autograd.gradgradcheck(solution, inputs, fast_mode=True)


def test_the_boundary_refuses_bad_sizes_and_indices(kernels):
    matrix = p.random_jacobian(p.grid_pattern(3))
    analysis, shapes = symbolic.analyse(matrix.pattern), np.array([[12, 12]])
    names = ("permutation", "rows", "supernodes", "tiles", "terms")
    with kernels() as device:
        factor = sparse.block_cholesky(moved(matrix, device))
        with _cuda.queue(factor.device) as queue:
            for name in names:
                tables = {key: getattr(analysis, key).copy() for key in names}
                tables[name][-1] = 10**6
                with pytest.raises(ValueError, match="inconsistent"):
                    _cuda.extension().Cholesky(queue, shapes, SimpleNamespace(**tables), int)
            native, x = _cuda.extension().Cholesky(queue, shapes, analysis, int), p.random_vector(matrix).to(device)
            with pytest.raises(ValueError, match="values holds 108 values"):
                native.solve(queue, x, x, x, 2, 1)
            with pytest.raises(ValueError, match="rhs is on the wrong device"):
                native.solve(queue, x, x.to("meta"), x, 2, 1)


@pytest.mark.cuda
def test_work_goes_on_the_current_stream(gpu):
    matrix = moved(p.random_jacobian(p.grid_pattern(5), rows=12), gpu)
    rhs, stream = p.random_vector(matrix).to(gpu), torch.cuda.Stream()
    expected = sparse.block_cholesky(matrix).solve(rhs)
    late = BlockJacobian(matrix.pattern, [torch.zeros_like(matrix.blocks[0])])
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)  # A kernel on any other stream would find the blocks still zero.
        late.blocks[0].copy_(matrix.blocks[0])
        assert torch.equal(sparse.block_cholesky(late).solve(rhs), expected)


def test_every_barrier_is_needed_and_its_removal_is_noticed(host):
    barriers = [
        (path.name, number)
        for path in sorted(host.KERNELS.iterdir())
        for number, line in enumerate(path.read_text().splitlines(), 1)
        if re.search(r"__syncthreads\(\)", line)
    ]
    jacobian = p.random_jacobian(PATTERNS["long lists"](), batch=1)
    assert len(barriers) >= 5
    check_solve(host.serving, jacobian)
    for barrier in barriers:
        with host.without_barrier(*barrier), pytest.raises(AssertionError):
            check_solve(host.serving, jacobian)
