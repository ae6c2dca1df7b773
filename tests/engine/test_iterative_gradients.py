"""Gradients through conjugate gradients, against those through a factor."""

import pytest
import torch

import solver as th
from solver.lie import se2

F64 = torch.float64


def assert_same_gradient(objective, loss, leaf, tolerance, **options):
    start = {name: x.tensor for name, x in objective.optim_vars.items()}
    layers = [
        th.TheseusLayer(th.LevenbergMarquardt(objective, linear_solver_cls=solver))
        for solver in (th.ConjugateGradientSolver, th.BlockCholeskySolver)
    ]
    found, expected = (torch.autograd.grad(loss(layer(start, options)[0]), leaf)[0] for layer in layers)
    assert (found - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize(("dtype", "tolerance"), [(F64, 1e-5), (torch.float32, 1e-2)])
@pytest.mark.parametrize("options", [{}, {"backward_mode": "implicit", "implicit_hessian": "gauss_newton"}])
def test_a_ring_without_an_anchor(dtype, tolerance, options):
    first = torch.arange(6).repeat(2)
    second = (first + torch.tensor([1, 2]).repeat_interleave(6)) % 6
    truth, noise = se2.exp(torch.randn(8, 6, 3, dtype=dtype)), se2.exp(0.02 * torch.randn(8, 12, 3, dtype=dtype))
    measured = th.Array(th.SE2, se2.compose(se2.between(truth[:, first], truth[:, second]), noise))
    x, objective = th.Array(th.SE2, truth, "x"), th.Objective(dtype=dtype)
    weights = torch.ones(8, 12, 1, dtype=dtype, requires_grad=True)
    objective.add(th.Between(x[first], x[second], measured, th.ScaleCostWeight(th.Array(th.Variable, weights))))
    assert_same_gradient(
        objective, lambda v: (v["x"][:, 0, :2] - v["x"][:, 3, :2]).square().sum(), weights, tolerance, **options
    )


def test_a_landmark_that_is_hardly_observed():
    point = torch.arange(60).repeat_interleave(3)
    pose, seen = (point + torch.arange(180) % 3) % 8, torch.randn(1, 180, 2, dtype=F64, requires_grad=True)
    poses, points = (th.Array(th.Vector, torch.zeros(1, n, 2, dtype=F64), name) for n, name in ((8, "x"), (60, "p")))
    weights, objective = (
        th.Array(th.Variable, torch.where(point == 7, 1e-12, 1.0).to(F64)[None, :, None]),
        th.Objective(F64),
    )
    objective.add(th.Between(poses[pose], points[point], th.Array(th.Vector, seen), th.ScaleCostWeight(weights)))
    objective.fix(poses[0])
    assert_same_gradient(objective, lambda v: v["p"].square().sum(), seen, 1e-4)


@pytest.mark.parametrize(("dtype", "weight"), [(F64, 1e6), (torch.float32, 1e3)])
def test_a_soft_mode_is_not_taken_for_a_gauge(dtype, weight):
    x, objective = th.Array(th.Vector, torch.zeros(1, 20, 1, dtype=dtype), "x"), th.Objective(dtype)
    target = torch.full((1, 1), 5, dtype=dtype, requires_grad=True)
    objective.add(th.Difference(x[0], th.Vector(tensor=target), th.ScaleCostWeight(1.0)))
    objective.add(th.Between(x[:-1], x[1:], th.Vector(tensor=torch.ones_like(target) / 10), th.ScaleCostWeight(weight)))
    last = th.TheseusLayer(th.GaussNewton(objective, linear_solver_cls=th.ConjugateGradientSolver))()[0]["x"][0, -1, 0]
    assert [last.item(), torch.autograd.grad(last, target)[0].item()] == pytest.approx([6.9, 1], abs=1e-2)
