"""Implicit gradients of a loss that does not depend on the gauge, against those of the anchored problem."""

import itertools
import warnings

import pytest
import torch

import solver as th
from solver.lie import se3

F64 = torch.float64


def projected(poses, points):
    seen = se3.act(poses, points)
    return 500 * seen[..., :2] / seen[..., 2:]


@pytest.mark.parametrize("anchors", [0, 1])
def test_the_scale_of_a_monocular_bundle_is_held(anchors):
    """Round-off gives that scale a pivot above the threshold in about a third of these scenes."""
    torch.manual_seed(0)
    scenes, (camera, point) = 40, torch.cartesian_prod(torch.arange(4), torch.arange(15)).T
    poses = se3.exp(torch.randn(scenes, 4, 6, dtype=F64) * torch.tensor([1, 1, 0.5, 0.2, 0.2, 0.2]))
    poses[..., 2, 3] += 7
    points = torch.randn(scenes, 15, 3, dtype=F64)
    pixels = (projected(poses[:, camera], points[:, point]) + torch.randn(scenes, 60, 2)).requires_grad_()

    def error(optim_vars, aux_vars):
        return projected(*(v.tensor for v in optim_vars)) - aux_vars[0].tensor

    def gradient(anchors):
        x, p, objective = th.Array(th.SE3, poses), th.Array(th.Point3, points, "p"), th.Objective(F64)
        objective.add(th.AutoDiffCostFunction([x[camera], p[point]], error, 2, aux_vars=[th.Array(th.Point2, pixels)]))
        for anchor in [(x[0],), (p[0], [0])][:anchors]:
            objective.fix(*anchor)
        layer = th.TheseusLayer(th.LevenbergMarquardt(objective, max_iterations=100, rel_err_tolerance=1e-14))
        found, info = layer(None, {"backward_mode": "implicit"})
        assert not info.gauss_newton_fallback.any()
        lengths = found["p"].diff(dim=1).norm(dim=2)
        return torch.autograd.grad((lengths[:, 1] / lengths[:, 3]).sum(), pixels)[0].flatten(1)

    found, expected = gradient(anchors), gradient(2)
    assert ((found - expected).norm(dim=1) < 1e-3 * expected.norm(dim=1)).all()


def test_a_soft_mode_is_not_held():
    """A line over a tenth of a second of Unix time. Its slope is linear in the samples."""
    t, y = 1.7e9 + torch.linspace(0, 0.1, 30, dtype=F64), torch.linspace(0, 1, 30, dtype=F64).square().requires_grad_()
    slope = th.curve_fit(lambda t, a, b: a * t + b, t, y, torch.zeros(2, dtype=F64)).x[0]
    centred = (t - 1.7e9) - (t - 1.7e9).mean()
    torch.testing.assert_close(torch.autograd.grad(slope, y)[0], centred / centred.square().sum(), rtol=0, atol=1e-3)


@pytest.mark.parametrize("dtype", [F64, torch.float32])
def test_a_symmetry_that_turns_the_residuals_is_held(dtype):
    """Chordal errors are in the world's frame, so JᵀJ has no null direction for a rotation of the whole graph."""
    torch.manual_seed(0)
    first = torch.arange(8).repeat(2)
    second, truth = (first + torch.tensor([1, 3]).repeat_interleave(8)) % 8, se3.exp(torch.randn(20, 8, 6, dtype=F64))
    noise = se3.exp(0.2 * torch.randn(20, 16, 6, dtype=F64))
    measured = se3.compose(se3.between(truth[:, first], truth[:, second]), noise)

    def error(optim_vars, aux_vars):
        return (se3.compose(optim_vars[0].tensor, aux_vars[0].tensor) - optim_vars[1].tensor).flatten(1)

    def gradient(dtype, anchored):
        x, objective = th.Array(th.SE3, truth.to(dtype), "x"), th.Objective(dtype)
        weights = torch.ones(20, 16, 1, dtype=dtype, requires_grad=True)
        weight, data = th.ScaleCostWeight(th.Array(th.Variable, weights)), [th.Array(th.SE3, measured.to(dtype))]
        objective.add(th.AutoDiffCostFunction([x[first], x[second]], error, 12, weight, data))
        if anchored:
            objective.fix(x[0])
        layer = th.TheseusLayer(th.LevenbergMarquardt(objective, max_iterations=100))
        found = layer(None, {"backward_mode": "implicit"})[0]["x"]
        return torch.autograd.grad(se3.between(found[:, 1], found[:, 2]).sum(), weights)[0].flatten(1)

    found, expected = gradient(dtype, False), gradient(F64, True)
    assert ((found - expected).norm(dim=1) < 2e-3 * expected.norm(dim=1)).all()


def test_the_tail_of_a_huber_loss_is_no_symmetry():
    """Two measurements that disagree leave the weak prior to decide. No cost touches the second element."""
    target, x = (
        torch.tensor([[0.3]], dtype=F64, requires_grad=True),
        th.Array(th.Vector, torch.full((1, 2, 1), 0.3, dtype=F64), "x"),
    )
    objective = th.Objective(F64)
    for measured in torch.tensor([-1, 1], dtype=F64).view(2, 1, 1):
        cost = th.Difference(x[0], th.Vector(tensor=measured), th.ScaleCostWeight(1.0))
        objective.add(th.RobustCostFunction(cost, th.HuberLoss, -2.0))
    objective.add(th.Difference(x[0], th.Vector(tensor=target), th.ScaleCostWeight(0.01)))
    found = th.TheseusLayer(th.LevenbergMarquardt(objective))(None, {"backward_mode": "implicit"})[0]["x"]
    assert torch.autograd.grad(found[0, 0, 0], target)[0].item() == pytest.approx(1)


@pytest.mark.parametrize(
    ("dtype", "native", "loss"),
    [(F64, True, None), (F64, False, None), (torch.float32, True, None), (F64, True, th.HuberLoss)],
)
def test_a_gauge_that_hardly_moves_the_held_coordinates(dtype, native, loss):
    """A magnetometer: ‖(m − b)A‖ = 48, where A may turn. Near A = I that leaves its diagonal alone, to first order."""
    torch.manual_seed(0)
    fits, identity = 300, torch.eye(3, dtype=F64)
    field = 48 * torch.nn.functional.normalize(torch.randn(fits, 40, 3, dtype=F64), dim=2)
    readings = field @ (identity + 0.02 * torch.randn(fits, 3, 3)) + 30 * torch.randn(fits, 1, 3)
    readings = (readings + 0.3 * torch.randn(fits, 40, 3)).float()

    def error(optim_vars, aux_vars):
        x, m = optim_vars[0].tensor, aux_vars[0].tensor
        return ((m - x[:, :3])[:, None] @ x[:, 3:].unflatten(1, (3, 3))).norm(dim=2) - 48

    def gradient(dtype, triangular):
        m, objective = readings.to(dtype).clone().requires_grad_(), th.Objective(dtype, native=native or triangular)
        x = th.Vector(tensor=torch.cat([m.detach().mean(1), identity.to(dtype).flatten().expand(fits, 9)], 1), name="x")
        cost = th.AutoDiffCostFunction([x], error, 1, aux_vars=[th.Array(th.Variable, m)])
        objective.add(th.RobustCostFunction(cost, loss, -1.0) if loss else cost)
        if triangular:
            objective.fix(x, [6, 9, 10])
        settings = {"rel_err_tolerance": 1e-14} if triangular else {}
        layer = th.TheseusLayer(th.LevenbergMarquardt(objective, max_iterations=100, **settings))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The Hessian")
            found, info = layer(None, {"backward_mode": "implicit"})
        return torch.autograd.grad(found["x"][:, 0].sum(), m)[0].flatten(1), info.gauss_newton_fallback

    (found, flagged), (expected, _) = gradient(dtype, False), gradient(F64, True)
    assert flagged.sum() <= 0.02 * fits
    assert ((found - expected).norm(dim=1) < 2e-3 * expected.norm(dim=1))[~flagged].all()


@pytest.mark.parametrize(("dtype", "length"), [(torch.float32, 200), (torch.float32, 600)])
def test_a_long_graph_needs_no_anchor(dtype, length):
    """Turning it about one pose moves the others so far that J's round-off gives that pose a large pivot."""
    torch.manual_seed(0)
    steps = se3.exp(torch.eye(6, dtype=F64)[0] + 0.05 * torch.randn(8, length, 6, dtype=F64))
    truth = torch.stack(list(itertools.accumulate(steps.unbind(1), se3.compose)), 1)
    first = torch.cat([torch.arange(length - 1), torch.arange(length - 3)])
    second = torch.cat([torch.arange(1, length), torch.arange(3, length)])
    noise = se3.exp(0.01 * torch.randn(8, len(first), 6, dtype=F64))
    measured = se3.compose(se3.between(truth[:, first], truth[:, second]), noise)

    def solve(dtype, anchored):
        x, objective = th.Array(th.SE3, truth.to(dtype), "x"), th.Objective(dtype)
        weights = torch.ones(8, len(first), 1, dtype=dtype, requires_grad=True)
        weight = th.ScaleCostWeight(th.Array(th.Variable, weights))
        objective.add(th.Between(x[first], x[second], th.Array(th.SE3, measured.to(dtype)), weight))
        if anchored:
            objective.fix(x[0])
        found, info = th.TheseusLayer(th.LevenbergMarquardt(objective))(None, {"backward_mode": "implicit"})
        loss = se3.between(found["x"][:, 0], found["x"][:, -1]).sum()
        return torch.autograd.grad(loss, weights)[0].flatten(1), info

    (found, info), (expected, anchored) = solve(dtype, False), solve(F64, True)
    assert (info.converged_iter > 0).all() and (info.converged_iter <= anchored.converged_iter + 2).all()
    torch.testing.assert_close(info.last_err.double(), anchored.last_err, rtol=1e-5, atol=0)
    assert not info.gauss_newton_fallback.any()
    assert ((found - expected).norm(dim=1) < 1e-3 * expected.norm(dim=1)).all()


@pytest.mark.parametrize("on_two_links", [False, True])
def test_an_anchored_chain_keeps_its_softest_mode(on_two_links):
    """Its curvature is as small as a gauge's round-off. The last link's variance is the prior's."""
    x, objective = th.Array(th.Vector, torch.zeros(1, 3000, 1)), th.Objective()
    prior = th.LinearPrior(x[:2], torch.tensor([[0.5, 0.5]]))
    objective.add(prior if on_two_links else th.Difference(x[0], th.Vector(1), th.ScaleCostWeight(1.0)))
    objective.add(th.Between(x[:-1], x[1:], th.Vector(1), th.ScaleCostWeight(1e5)))
    assert th.GaussNewton(objective).covariance(x[-1]).item() == pytest.approx(1, rel=1e-4)


def test_a_free_bundle_in_float32_off_the_origin():
    """Its soft modes need less damping than float32's own factor could resolve, and more than none."""
    torch.manual_seed(0)
    scenes, (camera, point) = 30, torch.cartesian_prod(torch.arange(5), torch.arange(40)).T
    poses = se3.exp(torch.randn(scenes, 5, 6, dtype=F64) * torch.tensor([0.5, 0.5, 0.2, 0.1, 0.1, 0.1]))
    poses[..., 2, 3] += 7
    points = torch.randn(scenes, 40, 3, dtype=F64)
    pixels = th.Array(th.Point2, projected(poses[:, camera], points[:, point]) + torch.randn(scenes, 200, 2))
    offset = se3.exp(torch.tensor([60, 60, 60, 0, 0, 0], dtype=F64))
    poses, points = se3.compose(poses, se3.inverse(offset)), se3.act(offset, points + 0.02 * torch.randn_like(points))

    def error(optim_vars, aux_vars):
        return projected(*(v.tensor for v in optim_vars)) - aux_vars[0].tensor

    def solve(dtype):
        x, p, objective = th.Array(th.SE3, poses.to(dtype)), th.Array(th.Point3, points.to(dtype)), th.Objective(dtype)
        data = [th.Array(th.Point2, pixels.tensor.to(dtype))]
        objective.add(th.AutoDiffCostFunction([x[camera], p[point]], error, 2, aux_vars=data))
        return th.LevenbergMarquardt(objective, max_iterations=50).optimize()

    found, expected = solve(torch.float32), solve(F64)
    assert (found.converged_iter > 0).all()
    torch.testing.assert_close(found.last_err.double(), expected.last_err, rtol=1e-3, atol=0)
