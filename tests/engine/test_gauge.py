"""Implicit gradients of a loss that does not depend on the gauge, against those of the anchored problem."""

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
