"""The laws that every factoriser obeys."""

import functools
import importlib.util
import sys
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from solver import _sparse as sparse
from solver._missing import warn_not_built
from solver._sparse import BlockHessian, BlockJacobian, Pattern, memory, symbolic
from solver._sparse.factor import through_cpu
from solver._sparse.solvers.dense import dense_qr
from tests.sparse import problems as p

DIRECT = [
    sparse.block_cholesky,
    sparse.dense_cholesky,
    sparse.dense_lu,
    sparse.scipy_lu,
    pytest.param(
        sparse.cholmod, marks=pytest.mark.skipif(not importlib.util.find_spec("sksparse"), reason="no scikit-sparse")
    ),
]
direct = pytest.mark.parametrize("factorise", DIRECT)
every = pytest.mark.parametrize(
    "factorise", [*DIRECT, pytest.param(functools.partial(sparse.conjugate_gradient, relative_tolerance=0), id="cg")]
)


def check_solve(factorise, jacobian, hessian=False, fix=False):
    damping, rhs = p.random_damping(jacobian), p.random_vector(jacobian, 2)
    fixed = torch.rand(damping.shape) < 0.2 if fix else None
    matrix = BlockHessian(jacobian.pattern, jacobian.squares()) if hessian else jacobian
    factor = factorise(matrix, damping, fixed=fixed)
    expected = p.dense_inverse(p.dense_system(jacobian, damping), fixed) @ rhs.double()
    x = factor.solve(rhs)
    p.assert_near(x, expected)
    p.assert_near(factor.solve(rhs[..., 1]), expected[..., 1])
    assert x.dtype == rhs.dtype and factor.ok.all() and not factor.singular.any()
    assert fixed is None or (x[fixed] == 0).all()


@every
@settings(max_examples=15)
@given(st.integers(0, 10**6), st.sampled_from([torch.float32, torch.float64]), st.booleans(), st.booleans())
def test_solve_equals_dense(factorise, seed, dtype, hessian, fix):
    check_solve(factorise, p.random_jacobian(p.random_pattern(seed, 2 + seed % 50), dtype=dtype), hessian, fix)


@every
@pytest.mark.parametrize("name", p.AWKWARD)
def test_awkward_patterns(factorise, name):
    jacobian = p.random_jacobian(p.AWKWARD[name]())
    check_solve(factorise, jacobian)
    check_solve(factorise, jacobian, hessian=True, fix=True)


@direct
@pytest.mark.parametrize("name", ["grid", "bundle with split cameras", "wide blocks", "repeated pair"])
def test_inverse_and_its_blocks(factorise, name):
    matrix = p.random_jacobian(p.AWKWARD[name]())
    pattern, damping = matrix.pattern, p.random_damping(matrix)
    fixed = torch.rand(damping.shape) < 0.1
    factor, inverse = factorise(matrix, damping, fixed=fixed), p.dense_inverse(p.dense_system(matrix, damping), fixed)
    found = factor.solve(torch.eye(pattern.size, dtype=torch.float64).expand(2, -1, -1))
    p.assert_near(found, inverse)
    for size in np.unique(pattern.block_sizes):
        everything = np.flatnonzero(pattern.block_sizes == size)[::-1]
        for blocks in everything, everything[[0, 0]]:
            expected = [inverse[:, i : i + size, i : i + size] for i in pattern.offsets[blocks]]
            p.assert_near(factor.inverse_blocks(blocks), torch.stack(expected, 1))


@settings(max_examples=15)
@given(st.integers(0, 10**6), st.booleans())
def test_qr_equals_dense(seed, fix):
    check_solve(dense_qr, p.random_jacobian(p.random_pattern(seed, 2 + seed % 5)), fix=fix)


def test_qr_keeps_the_digits_that_the_normal_equations_lose():
    """Läuchli's matrix: JᵀJ rounds to all ones."""
    block = torch.cat([torch.ones(1, 3), 1e-9 * torch.eye(3)]).double()
    matrix, e = BlockJacobian(Pattern(np.array([3]), [np.array([[0]])]), (block[None, None],)), block[1, 0].item()
    assert not sparse.dense_cholesky(matrix).ok.any()
    x = dense_qr(matrix).solve(torch.tensor([[1.0, -1.0, 0.0]], dtype=torch.float64))
    torch.testing.assert_close(x * e**2, torch.tensor([[1.0, -1.0, 0.0]], dtype=torch.float64), rtol=0, atol=1e-6)


def gauge_free(side=5, size=3):
    """Differences between neighbours, so that shifting every block alike changes nothing."""
    pattern = p.grid_pattern(side, size)
    weights = torch.randn(2, len(pattern.groups[0]), size + 2, size, dtype=torch.float64)
    return BlockJacobian(pattern, (torch.cat([weights, -weights], 3),))


@direct
@pytest.mark.parametrize("side", [2, 6])
def test_gauge_freedom_is_pinned_and_the_system_solved(factorise, side):
    matrix = gauge_free(side)
    rhs, factor = matrix.apply(p.random_vector(matrix)), factorise(matrix, tolerance=1e-10)
    x = factor.solve(rhs)
    assert factor.singular.sum(1).tolist() == [3, 3] and not factor.ok.any() and (x[factor.singular] == 0).all()
    p.assert_near(matrix.apply(x), rhs)
    found = factor.solve(torch.eye(matrix.pattern.size, dtype=torch.float64).expand(2, -1, -1))
    p.assert_near(found, p.dense_inverse(p.dense_system(matrix), factor.singular))


@direct
def test_an_exactly_zero_pivot(factorise):
    chain = Pattern(np.ones(60, int), [np.stack([np.arange(0, 60, 2), np.arange(1, 60, 2)], 1)])
    factor = factorise(BlockJacobian(chain, (torch.ones(1, 30, 1, 2, dtype=torch.float64),)))
    assert (factor.singular.view(30, 2).sum(1) == 1).all()
    assert torch.equal(factor.solve(torch.ones(1, 60, dtype=torch.float64)), (~factor.singular).double())


def test_a_batch_of_large_systems_is_solved_by_lu_on_several_threads():
    jacobian, before = p.random_jacobian(p.grid_pattern(6), rows=12), torch.get_num_threads()
    rhs = p.random_vector(jacobian, 1)
    torch.set_num_threads(2)
    try:
        found = sparse.dense_lu(jacobian).solve(rhs)
    finally:
        torch.set_num_threads(before)
    p.assert_near(p.dense_system(jacobian) @ found, rhs, 1e-8)


@direct
def test_an_indefinite_element_is_flagged(factorise):
    jacobian = p.random_jacobian(p.grid_pattern(5), rows=12)
    system = p.dense_system(jacobian)
    shift = torch.linalg.eigvalsh(system)[:, :1] * torch.tensor([[-0.9], [-1.5]])
    damping, rhs = shift.expand(-1, 150), p.random_vector(jacobian, 1)
    factor = factorise(BlockHessian(jacobian.pattern, jacobian.squares()), damping)
    assert factor.ok.tolist() == [True, False]
    p.assert_near(factor.solve(rhs), p.dense_inverse(system + torch.diag_embed(damping), factor.singular) @ rhs, 1e-8)


@every
def test_untouched_coordinates_are_flagged_unless_fixed(factorise):
    matrix = p.random_jacobian(Pattern(np.array([2, 2, 50]), [np.array([[0, 2]])]), rows=80)
    fixed = torch.zeros(2, 54, dtype=torch.bool)
    fixed[1, 2:4] = True
    factor = factorise(matrix, fixed=fixed)
    assert factor.singular.nonzero().tolist() == [[0, 2], [0, 3]] and factor.ok.tolist() == [False, True]


@every
@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
@pytest.mark.parametrize("name", ["grid", "bundle"])
def test_poison_stays_in_its_coordinate(factorise, poison, name):
    matrix = p.random_jacobian(p.AWKWARD[name](), batch=3)
    damping, rhs = p.random_damping(matrix), p.random_vector(matrix, 1)
    system, deleted = p.dense_system(matrix, damping), torch.zeros(damping.shape, dtype=torch.bool)
    columns = matrix.pattern.columns(0)[7, [1, -2]]
    matrix.blocks[0][1:, 7, 0, [1, -2]], rhs[1:, columns], deleted[1:, columns] = poison, poison, True
    fixed = deleted & torch.tensor([[False], [False], [True]])
    factor = factorise(matrix, damping, fixed=fixed)
    assert factor.ok.tolist() == [True, False, True] and torch.equal(factor.singular, deleted & ~fixed)
    p.assert_near(factor.solve(rhs), p.dense_inverse(system, deleted) @ rhs.nan_to_num(0, 0))


@every
def test_no_graph_is_recorded(factorise):
    matrix = p.random_jacobian(p.grid_pattern(3))
    matrix.blocks[0].requires_grad_()
    factor = factorise(matrix, p.random_damping(matrix).requires_grad_())
    assert not factor.solve(p.random_vector(matrix).requires_grad_()).requires_grad


@every
def test_bad_arguments_are_refused(factorise):
    matrix = p.random_jacobian(p.bundle_pattern())
    damping = p.random_damping(matrix)
    factor = factorise(matrix, damping)
    for call, message in [
        (lambda: factorise(matrix, damping[:1]), "damping must be"),
        (lambda: factorise(matrix, damping.float()), "damping must be"),
        (lambda: factorise(matrix, fixed=damping), "fixed must be"),
        (lambda: factorise(matrix, tolerance=-1), "tolerance"),
        (lambda: factor.solve(damping.T), "rhs must be"),
        (lambda: factor.solve(damping.float()), "rhs is torch.float32"),
        (lambda: factor.inverse_blocks(np.array([0, 10])), "different sizes"),
        (lambda: factor.inverse_blocks(np.array([65])), "there are 65"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_a_factor_made_through_the_cpu():
    check_solve(
        lambda matrix, damping, fixed: through_cpu(sparse.block_cholesky, matrix, damping, fixed, 0.0),
        p.random_jacobian(p.grid_pattern(4)),
        fix=True,
    )


def test_conjugate_gradients_stop_element_by_element():
    matrix = p.random_jacobian(p.grid_pattern(5))
    damping, rhs = p.random_damping(matrix) * torch.tensor([[1e3], [1.0]]), p.random_vector(matrix)
    together = sparse.conjugate_gradient(matrix, damping, relative_tolerance=1e-3).solve(rhs)
    alone = BlockJacobian(matrix.pattern, (matrix.blocks[0][:1],))
    p.assert_near(together[:1], sparse.conjugate_gradient(alone, damping[:1], relative_tolerance=1e-3).solve(rhs[:1]))


def test_conjugate_gradients_precondition_the_schur_complement():
    """With one camera the complement is one block, so a single iteration is exact."""
    matrix = p.random_jacobian(Pattern(np.array([9] + [3] * 20), [np.array([[0, 1 + i // 2] for i in range(40)])]))
    check_solve(functools.partial(sparse.conjugate_gradient, iterations=1), matrix, fix=True)


def test_conjugate_gradients_on_semidefinite_and_indefinite_systems():
    matrix = gauge_free()
    rhs = matrix.apply(p.random_vector(matrix))
    p.assert_near(matrix.apply(sparse.conjugate_gradient(matrix).solve(rhs)), rhs, 1e-8)
    factor = sparse.conjugate_gradient(matrix, torch.tensor([[0.1], [-0.1]]).double().expand_as(rhs))
    assert factor.solve(p.random_vector(matrix)).isfinite().all() and factor.ok.tolist() == [True, False]


def test_conjugate_gradients_warn_at_the_default_limit(monkeypatch):
    monkeypatch.setattr(sparse.solvers.iterative, "_MAX_ITERATIONS", 2)
    matrix = p.random_jacobian(p.grid_pattern(5))
    with pytest.warns(RuntimeWarning, match="did not converge"):
        sparse.conjugate_gradient(matrix, p.random_damping(matrix)).solve(p.random_vector(matrix))


def test_choice_follows_structure_and_memory(monkeypatch):
    def chosen(pattern):
        return sparse.choose(pattern, 4, torch.float64, torch.device("cpu")).__name__

    assert chosen(p.grid_pattern(2)) == chosen(Pattern(np.array([600]), [np.array([[0]])])) == "dense_cholesky"
    assert chosen(p.grid_pattern(10)) == chosen(p.bundle_pattern()) == "block_cholesky"
    monkeypatch.setattr(memory, "capacity", lambda device: 1e5)
    assert chosen(p.grid_pattern(10)) == "conjugate_gradient"
    with pytest.raises(RuntimeError, match="not enough memory.*ConjugateGradientSolver"):
        sparse.block_cholesky(p.random_jacobian(p.grid_pattern(10)))


def test_a_huge_dense_system_is_refused():
    matrix = p.random_jacobian(Pattern(np.full(10**6, 3), [np.array([[0]])]))
    with pytest.raises(RuntimeError, match="not enough memory.*3,000,000 unknowns"):
        sparse.dense_cholesky(matrix)


def test_without_the_extension(monkeypatch):
    monkeypatch.setattr(symbolic, "BUILT", False)
    monkeypatch.delattr(symbolic, "_native")
    warn_not_built.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for pattern in p.grid_pattern(2), p.grid_pattern(17), p.grid_pattern(18):
            factorise, matrix = sparse.choose(pattern, 1, torch.float64, "cpu"), p.random_jacobian(pattern, 1)
            damping, rhs = p.random_damping(matrix), p.random_vector(matrix)
            x = factorise(matrix, damping).solve(rhs)
            p.assert_near(matrix.apply(x) + damping * x, rhs)
    assert factorise is sparse.scipy_lu and len(caught) == 1 and "C++ compiler" in str(caught[0].message)
    with pytest.raises(RuntimeError, match="is not built"):
        sparse.block_cholesky(matrix)


def test_without_scikit_sparse(monkeypatch):
    monkeypatch.setitem(sys.modules, "sksparse", None)
    with pytest.raises(ImportError, match=r'libsuitesparse-dev.*pip install "\.\[cholmod\]".*default solver'):
        sparse.cholmod(p.random_jacobian(p.grid_pattern(2)))


@every
@pytest.mark.parametrize(("side", "batch", "rows", "columns"), [(0, 2, 3, 1), (4, 0, 3, 1), (4, 2, 0, 1), (4, 2, 3, 0)])
def test_empty_axes(factorise, side, batch, rows, columns):
    pattern = p.grid_pattern(side)
    matrix = BlockJacobian(pattern, (torch.zeros(batch, len(pattern.groups[0]), rows, 12, dtype=torch.float64),))
    damping, rhs = p.random_damping(matrix), p.random_vector(matrix, columns)
    p.assert_near(factorise(matrix, damping).solve(rhs), rhs / damping[..., None])


@pytest.mark.parametrize("native", [True, False])
def test_qr_pins_a_light_column_that_is_the_difference_of_heavy_ones(monkeypatch, native):
    """The third column is the second less the first, but for their round-off, which is large beside it."""
    if not native:
        monkeypatch.setattr("solver._sparse.backend.qr", lambda *arguments: None)
    heavy, light, other = torch.randn(3, 20, 1, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    blocks = torch.stack([1e7 * heavy, 1e7 * heavy + light, light, other], 3)
    factor = dense_qr(BlockJacobian(Pattern(np.array([4]), [np.array([[0]])]), [blocks]), tolerance=1e-25)
    assert factor.singular.tolist() == [[False, False, True, False]] * 20
