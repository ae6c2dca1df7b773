"""Conjugate gradients on the native Schur complement, and the factor that takes over from them."""

import math

import numpy as np
import pytest
import torch

import solver as th
from benchmarks.jobs import bundles
from solver import _sparse as sparse
from solver._sparse import BlockHessian, BlockJacobian, Pattern
from solver._sparse.solvers import budgeted, schur
from tests.sparse import problems as p

CPU = torch.device("cpu")


def mixed_pattern():
    """Shared intrinsics, costs between cameras, priors on points, and a point that is in one cost twice."""
    rng, point = np.random.default_rng(0), 7 + np.arange(200).repeat(2)
    camera, points = rng.integers(5, size=400), np.unique(point)[:, None]
    groups = [
        np.column_stack([camera, 5 + camera % 2, point]),
        np.array([[0, 1], [3, 2], [4, 4]]),
        points,
        np.array([[9, 9]]),
    ]
    return Pattern(np.r_[[6] * 5, 4, 4, [3] * 200], groups)


@pytest.mark.parametrize("budget", [0, 500, math.inf])
@pytest.mark.parametrize("hessian", [False, True])
def test_solves_equal_dense_ones(monkeypatch, hessian, budget):
    monkeypatch.setattr(budgeted, "_budget", lambda *_: budget)
    jacobian = p.random_jacobian(mixed_pattern(), rows=2)
    assert schur.layout(jacobian.pattern, CPU).size == 38
    damping, rhs = p.random_damping(jacobian), p.random_vector(jacobian)
    fixed = torch.rand(damping.shape) < 0.1
    expected = p.dense_inverse(p.dense_system(jacobian, damping), fixed) @ rhs[..., None]
    deleted = jacobian.pattern.gather(fixed)
    blocks = [block.masked_fill(gone[:, :, None], torch.nan) for block, gone in zip(jacobian.blocks, deleted)]
    matrix = BlockJacobian(jacobian.pattern, blocks)
    factor = budgeted.iterative_schur(
        BlockHessian(matrix.pattern, matrix.squares()) if hessian else matrix, damping, fixed=fixed
    )
    p.assert_near(factor.solve(rhs), expected[..., 0], 1e-8)
    assert factor.ok.all() and ("_factor" in vars(factor)) == (budget == 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("camera_size", range(1, 21))
def test_blocks_of_any_size(camera_size, dtype):
    """The kernels cut a block into segments, and a landmark's rows into threes."""
    point_size, rows, point = 1 + camera_size % 7, 1 + camera_size % 5, 4 + np.arange(24).repeat(2)
    camera = (point + np.arange(48) % 2) % 4
    pattern = Pattern(np.r_[[camera_size] * 4, [point_size] * 24], [np.column_stack([camera, point])])
    jacobian = BlockJacobian(pattern, [torch.randn(1, 48, rows, camera_size + point_size, dtype=dtype)])
    assert schur.layout(pattern, CPU).size == 4 * camera_size
    dense, x = jacobian.to_dense().double(), torch.randn(1, pattern.size, dtype=dtype)
    product, tolerance = (dense.mT @ dense @ x.double()[..., None])[..., 0], 1e-3 if dtype is torch.float32 else 1e-8
    p.assert_near(jacobian.apply(x).double(), product, tolerance)
    for method in (sparse.block_cholesky, sparse.conjugate_gradient):
        p.assert_near(method(jacobian, torch.ones_like(x)).solve(product.to(dtype) + x), x, tolerance)


@pytest.fixture(scope="module")
def scene():
    return bundles.scene("collection", 240, 2400)


def test_a_gauge_is_flagged_as_by_the_factor(monkeypatch):
    """Each cost sees only the differences between a camera and a point."""
    monkeypatch.setattr(budgeted, "_budget", lambda *_: 500)
    pattern = p.bundle_pattern(camera_sizes=(3,))
    half = torch.randn(1, len(pattern.groups[0]), 2, 3, dtype=torch.float64)
    factor = budgeted.iterative_schur(BlockJacobian(pattern, [torch.cat([half, -half], 3)]), tolerance=1e-8)
    assert factor.singular.sum() == 3 and not factor.ok


def test_the_choice_follows_the_predicted_time(scene):
    for data, name in ((scene, "iterative_schur"), (bundles.scene("street", 240, 2400), "block_cholesky")):
        pattern = Pattern(np.r_[[9] * 240, [3] * 2400], [data.observations + [0, 240]])
        assert sparse.choose(pattern, 1, torch.float64, CPU).__name__ == name


def test_a_bundle_whose_factor_does_not_fit_is_solved_without_it(monkeypatch):
    scene = bundles.scene("collection", 30, 400)

    def solved(**options):
        with torch.no_grad():
            return th.LevenbergMarquardt(scene.objective(), **options).optimize()

    expected = solved(linear_solver_cls=th.BlockCholeskySolver)
    monkeypatch.setattr(budgeted.memory, "capacity", lambda _: 1e4)
    assert (info := solved()).status[0].name == "CONVERGED"
    p.assert_near(info.last_err, expected.last_err, 1e-7)


def test_inexact_steps_reach_the_optimum_and_gradients_stay_exact(monkeypatch, scene):
    def solved(**options):
        objective = scene.objective(hold="intrinsics")
        objective.fix(objective.optim_vars["poses"][np.arange(5)])
        layer = th.TheseusLayer(th.LevenbergMarquardt(objective, rel_err_tolerance=1e-14, **options))
        pixels = objective.aux_vars["pixels"].tensor.clone().requires_grad_()
        values, info = layer({"pixels": pixels}, {"backward_mode": "implicit"})
        assert info.status[0].name == "CONVERGED"
        return info.last_err, torch.autograd.grad(values["points"].square().sum(), pixels)[0]

    expected = solved(linear_solver_cls=th.BlockCholeskySolver)
    monkeypatch.setattr(budgeted, "_budget", lambda *_: 200)
    monkeypatch.setattr(budgeted, "block_cholesky", None)
    for actual, wanted in zip(solved(), expected):
        p.assert_near(actual, wanted, 1e-7)


@pytest.mark.parametrize("kind", [th.GaussNewton, th.LinearOptimizer])
def test_steps_that_no_cost_judges_are_exact(monkeypatch, scene, kind):
    def stepped(**options):
        objective = scene.objective(hold="intrinsics")
        objective.fix(objective.optim_vars["poses"][np.arange(5)])
        start = objective.optim_vars["points"].tensor.clone()
        with torch.no_grad():
            kind(objective, **options, **({"max_iterations": 1} if kind is th.GaussNewton else {})).optimize()
        return objective.optim_vars["points"].tensor - start

    expected = stepped(linear_solver_cls=th.BlockCholeskySolver)
    assert expected.abs().max() > 1e-3
    asked = []
    monkeypatch.setattr(budgeted, "_budget", lambda *_: 200)
    monkeypatch.setattr(budgeted, "block_cholesky", None)
    monkeypatch.setattr(budgeted, "check_arguments", lambda *_: asked.append(True))
    p.assert_near(stepped(), expected, 1e-7)
    assert asked
