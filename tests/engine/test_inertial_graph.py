"""Inertial motion and satellite fixes: costs whose weights differ by 10⁵, in a frame that may be a map's."""

import pytest
import torch

import solver as th
from solver.lie import se3
from tests.problems import F64, tensor

CONVERGED = th.NonlinearOptimizerStatus.CONVERGED
UTM, NOISE, DT = tensor([5e5, 5e6, 100.0]), {"gyroscope_noise": 2e-4, "accelerometer_noise": 2e-3}, 0.005


def drive(states, origin=0.0, batch=4, constrained=False):
    """Five seconds, started at the truth. Gives the objective and the fixes. The constraint never binds."""
    torch.manual_seed(0)
    t = DT * torch.arange(1000, dtype=F64).view(1, states, -1)
    rates = torch.stack([0.2 * t.sin(), 0.2 * (1.3 * t).cos(), 0.3 + 0 * t], 3)
    forces = torch.stack([(2 * t).sin(), t.cos(), 9.81 + 0.5 * (3 * t).sin()], 3)
    path = [(th.SE3(dtype=F64), th.Vector(tensor=tensor([[2.0, 0, 0]])))]
    for k in range(states):
        path.append(th.eb.preintegrate(rates[:, k], forces[:, k], DT, **NOISE).predict(*path[-1]))
    poses, speeds = (torch.stack([x.tensor for x in part], 1) for part in zip(*path))
    poses[..., 3] += origin
    rates, forces = (
        x + size / DT**0.5 * torch.randn(batch, *x.shape[1:], dtype=F64)
        for x, size in zip((rates, forces), NOISE.values())
    )
    arm = tensor([[0.3, 0.1, 0.5]])
    fixes = (se3.act(poses, arm[None]) + torch.randn(batch, states + 1, 3, dtype=F64))[:, ::5].requires_grad_()
    x, v, bias = th.Array(th.SE3, poses, "x"), th.Array(th.Vector, speeds), th.Vector(6, dtype=F64)
    objective, motion = th.Objective(dtype=F64), th.eb.preintegrate(rates, forces, DT, **NOISE)
    objective.add(th.eb.InertialMotion(x[:-1], v[:-1], x[1:], v[1:], bias, motion))
    objective.add(th.Difference(bias, th.Vector(6, dtype=F64), th.DiagonalCostWeight(tensor([[20.0] * 3 + [1e3] * 3]))))
    objective.add(th.eb.PositionFix(x[::5], fixes, arm))
    if constrained:
        limit = th.Vector(tensor=torch.full((1, 6), 1e3, dtype=F64))
        objective.add_constraint(th.Difference(bias, limit, th.ScaleCostWeight(1.0)), "<=")
    return objective, fixes


@torch.no_grad()
def test_a_step_that_raises_the_stiff_costs_ten_million_times_is_no_divergence():
    """The heading is barely determined. Gauss-Newton's steps along it go far uphill, and then settle."""
    bold, damped = (
        m(drive(100, batch=8)[0], max_iterations=50).optimize() for m in (th.GaussNewton, th.LevenbergMarquardt)
    )
    assert (bold.status == CONVERGED).all()
    as_quick = (damped.iterations <= 2 * bold.iterations + 5) & (damped.last_err < bold.last_err * (1 + 1e-6))
    assert as_quick.sum() >= 7  # One never goes uphill, and crawls.


@pytest.mark.parametrize("constrained", [False, True])
def test_a_map_s_coordinates_change_neither_the_minimum_nor_its_gradient(constrained):
    def solved(objective, fixes, optimizer):
        values, info = th.TheseusLayer(optimizer(objective, max_iterations=25))({}, {"backward_mode": "implicit"})
        return info, torch.autograd.grad(values["x"][:, -1, :, 3].sum(), fixes)[0].flatten(1)

    near, expected = solved(*drive(50), th.GaussNewton)
    far, found = solved(*drive(50, UTM, constrained=constrained), th.LevenbergMarquardt)
    done = torch.from_numpy(far.status == CONVERGED)
    assert done.sum() >= 3
    torch.testing.assert_close(far.last_err[done], near.last_err[done], rtol=1e-5, atol=0)
    assert ((found - expected).norm(dim=1) < 2e-3 * expected.norm(dim=1))[done].all()
