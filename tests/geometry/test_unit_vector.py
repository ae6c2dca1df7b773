import math

import pytest
import torch

import solver as th
from tests.problems import F64


def directions(size, count=200, dtype=F64):
    """Random ones, and the axes, where a basis of the tangent is hardest to choose."""
    drawn = torch.cat([torch.randn(count, size, dtype=dtype), torch.eye(size), -torch.eye(size)])
    return th.UnitVector(tensor=th.UnitVector.normalize(drawn))


@pytest.mark.parametrize("size", [2, 3, 5])
@pytest.mark.parametrize("angle", [0, 1e-9, 1e-3, 0.05, 0.06, 0.3, 2, 3.1])
@pytest.mark.parametrize(("dtype", "slack"), [(F64, 1e-13), (torch.float32, 3e-5)])
def test_a_step_turns_by_its_length_and_local_undoes_it(size, angle, dtype, slack):
    torch.manual_seed(size)
    x = directions(size, dtype=dtype)
    delta = angle * torch.nn.functional.normalize(torch.randn(len(x.tensor), size - 1, dtype=dtype))
    y = x.retract(delta)
    assert (y.tensor.norm(dim=1) - 1).abs().max() < slack
    assert ((y.tensor - x.tensor).norm(dim=1) - 2 * math.sin(angle / 2)).abs().max() < slack
    assert (x.local(y) - delta).abs().max() < slack


def test_the_antipode_is_half_a_turn_away():
    x = th.UnitVector(tensor=torch.eye(3, dtype=F64))
    torch.testing.assert_close(x.retract(x.local(th.UnitVector(tensor=-x.tensor))).tensor, -x.tensor)


@pytest.mark.parametrize("angle", [0, 0.04, 1.0])
def test_derivatives_match_finite_differences(angle):
    torch.manual_seed(0)
    x = th.UnitVector(tensor=directions(3).tensor[:3])
    y, delta = x.retract(torch.full((1, 2), angle, dtype=F64)), torch.zeros(3, 2, dtype=F64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda d: x.local(y.retract(d)), delta)
    assert torch.autograd.gradgradcheck(lambda d: x.retract(d).local(y), delta)


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("mode", ["implicit", "unroll"])
def test_the_normal_of_a_plane_is_the_least_singular_vector(native, mode):
    torch.manual_seed(0)
    points = (torch.randn(4, 30, 3, dtype=F64) * torch.tensor([0.1, 1, 2])).requires_grad_()
    normal = th.UnitVector(tensor=th.UnitVector.normalize(torch.tensor([[1, 0.3, 0.2]], dtype=F64)), name="n")

    def height(optim_vars, aux_vars):
        return (optim_vars[0].tensor * aux_vars[0].tensor).sum(1, keepdim=True)

    objective = th.Objective(dtype=F64, native=native)
    objective.add(th.AutoDiffCostFunction([normal], height, 1, aux_vars=[th.Array(th.Point3, points)]))
    optimizer = th.GaussNewton(objective, max_iterations=15, abs_err_tolerance=0, rel_err_tolerance=0)
    found = th.TheseusLayer(optimizer)({}, {"backward_mode": mode})[0]["n"]
    expected = torch.linalg.svd(points, full_matrices=False).Vh[:, -1]
    both = [(n, *torch.autograd.grad(n.sum(), points)) for n in (found, expected * expected[:, :1].sign())]
    torch.testing.assert_close(*both)
    assert ("native" in optimizer.explain()) == native


def test_other_lengths_are_normalised_or_refused():
    with pytest.warns(UserWarning, match="normalized"):
        x = th.UnitVector(tensor=torch.tensor([[3e30, 4e30], [0, 0]]))
    torch.testing.assert_close(x.tensor, torch.tensor([[0.6, 0.8], [0, 1]]))
    with pytest.raises(ValueError, match="not a valid UnitVector"):
        th.UnitVector(tensor=torch.ones(1, 3), strict_checks=True)
    with pytest.raises(ValueError, match="tensor="):
        th.UnitVector(torch.ones(1, 3))


@pytest.mark.parametrize("native", [True, False])
def test_a_solve_leaves_the_antipode_of_its_target(native):
    target, objective = directions(3, 0), th.Objective(dtype=F64, native=native)
    x = th.UnitVector(tensor=-target.tensor)
    objective.add(th.Difference(x, target, th.ScaleCostWeight(1.0)))
    th.LevenbergMarquardt(objective).optimize()
    torch.testing.assert_close(x.tensor, target.tensor, atol=1e-4, rtol=0)
