"""Starts and solutions at which a constraint has next to no slope, or repeats a bound."""

import pytest
import scipy.optimize
import torch

import solver as th
from tests.constraints.problems import constrain, double_integrator
from tests.problems import F64, tensor, vector_problem

Status = th.NonlinearOptimizerStatus
pytestmark = pytest.mark.parametrize("dtype", [F64, torch.float32])


def projection(goal, start, function, relation):
    objective = vector_problem(lambda x, goal: x - goal, start, goal.shape[1], data={"goal": goal})
    constrain(objective, function, 1, relation, "c")
    return objective


def solve(objective, **options):
    with torch.no_grad():
        return th.TheseusLayer(th.LevenbergMarquardt(objective))({}, options)


def outside_circle(x):
    return 1 - x.square().sum(1, keepdim=True)


@pytest.mark.parametrize("relation", ["==", "<="])
@pytest.mark.parametrize("distance", [1e-3, 1e-5, 1e-9])
def test_a_start_beside_an_obstacle_s_centre(dtype, relation, distance):
    goal, start = torch.randn(2, 50, 2, dtype=dtype)
    out, info = solve(projection(goal, distance * start, outside_circle, relation))
    length = goal.norm(dim=1, keepdim=True)
    assert set(info.status) == {Status.CONVERGED}
    expected = goal / (length if relation == "==" else length.clamp(max=1))
    torch.testing.assert_close(out["x"], expected, rtol=0, atol=1e-3)


def test_huge_starting_multipliers_do_not_hold_the_start(dtype):
    objective = projection(tensor([[0, 2]]).to(dtype), tensor([[1, 0]]).to(dtype), outside_circle, "==")
    out, info = solve(objective, multipliers={"c": tensor([[-1e14]]).to(dtype)})
    assert info.status[0] is Status.CONVERGED and out["x"][0].tolist() == pytest.approx([0, 1], abs=1e-3)


def test_the_apex_of_a_squared_cone_is_not_claimed(dtype):
    goal, start = torch.randn(60, 3, dtype=dtype), tensor([[0, 0, 1]]).to(dtype).repeat(60, 1)
    objective = projection(goal, start, lambda f: f[:, :2].square().sum(1, keepdim=True) - f[:, 2:].square(), "<=")
    objective.set_bounds("x", lower=[None, None, 0])
    out, info = solve(objective)
    across, up = goal[:, :2].norm(dim=1, keepdim=True), goal[:, 2:]
    on_surface = ((across + up) / 2).clamp(min=0) * torch.cat([goal[:, :2] / across, torch.ones_like(up)], dim=1)
    converged, expected = info.status == Status.CONVERGED, torch.where(across <= up, goal, on_surface)
    assert converged[up[:, 0] > 0].all() and all("grow without limit" in r for r in info.reason[~converged])
    torch.testing.assert_close(out["x"][converged], expected[converged], rtol=0, atol=1e-3)


def test_an_equality_on_a_bound(dtype):
    """A mass that moves from rest to rest never goes backwards, so forbidding that changes nothing."""
    bounded = double_integrator(20, 1, dtype)
    bounded.set_bounds("x", lower=[None, 0])
    (out, info), (expected, _) = solve(bounded), solve(double_integrator(20, 1, dtype))
    assert info.status[0] is Status.CONVERGED and info.iterations.item() <= 3
    torch.testing.assert_close(out, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("weight", [1e-2, 1e-3])
def test_a_cheap_input_that_saturates(dtype, weight):
    """A constraint seems easy to meet through such an input, and so gets too soft a penalty."""
    steps, rate, starts = 15, 1.2, torch.linspace(0.5, 0.95, 10, dtype=F64)
    x = th.Array(th.Vector, starts.to(dtype)[:, None, None] * torch.eye(steps + 1, 1, dtype=dtype), "x")
    u, objective = th.Array(th.Vector, torch.zeros(10, steps, 1, dtype=dtype), "u"), th.Objective(dtype=dtype)
    for variable, scale in ((x, 10.0), (u, weight)):
        objective.add(th.Difference(variable, th.Vector(1, dtype=dtype), th.ScaleCostWeight(scale)))

    def dynamics(optim_vars, aux_vars):
        state, force, following = (v.tensor for v in optim_vars)
        return rate * state + 0.2 * force - following

    objective.add_constraint(th.AutoDiffCostFunction([x[:-1], u, x[1:]], dynamics, 1))
    objective.fix(x[0])
    objective.set_bounds(u, -1, 1)
    out, info = solve(objective)
    assert set(info.status) == {Status.CONVERGED}
    times = torch.arange(steps, dtype=F64)
    matrix = torch.cat([2 * (rate ** (times[:, None] - times)).tril(), weight * torch.eye(steps)])
    for start, found in zip(starts, out["u"]):
        free = torch.cat([10 * start * rate ** (times + 1), 0 * times])
        expected = scipy.optimize.lsq_linear(matrix.numpy(), -free.numpy(), (-1, 1), "bvls").x
        assert found[:, 0].tolist() == pytest.approx(expected, abs=1e-3)


def test_a_step_to_the_pole_of_a_root_is_not_the_end(dtype):
    shares = tensor([[0.9, 0.05, 0.03, 0.01, 0.01]]).to(dtype)
    objective = vector_problem(lambda x: x.sqrt() - shares.sqrt(), torch.full_like(shares, 0.2), 5)
    constrain(objective, lambda x: x.sum(1, keepdim=True) - 1, 1)
    objective.set_bounds("x", lower=1e-12)
    torch.testing.assert_close(solve(objective)[0]["x"], shares, rtol=1e-3, atol=0)


def test_a_bound_that_an_exact_fit_just_touches_is_a_kink(dtype):
    spectra, shares = torch.rand(5, 10, dtype=dtype), torch.rand(20, 5, dtype=dtype) + 0.1
    shares[10:, 3:] = 0
    mixed = ((shares / shares.sum(1, keepdim=True)) @ spectra).requires_grad_()
    objective = vector_problem(lambda x, y: x @ spectra - y, torch.full_like(shares, 0.2), 10, data={"y": mixed})
    constrain(objective, lambda x: x.sum(1, keepdim=True) - 1, 1)
    objective.set_bounds("x", lower=0)
    info = th.TheseusLayer(th.LevenbergMarquardt(objective))()[1]
    assert info.differentiable.tolist() == [True] * 10 + [False] * 10


@pytest.mark.parametrize("relation", ["==", "<="])
@pytest.mark.parametrize("matrix", [True, False])
def test_a_row_without_information_does_not_bind(native, matrix, relation, dtype):
    information, goal = (
        torch.tensor([[1, 0, 1]], dtype=dtype),
        torch.tensor([[3, 4, 5]], dtype=dtype, requires_grad=True),
    )
    weight = th.DiagonalCostWeight.from_information(information)
    weight = th.MatrixCostWeight.from_information(information.diag_embed()) if matrix else weight
    x, objective = th.Vector(3, dtype=dtype), th.Objective(dtype, native=native)
    objective.add(th.Difference(x, th.Vector(tensor=goal), th.ScaleCostWeight(1.0)))
    objective.add_constraint(th.Difference(x, th.Vector(tensor=torch.ones_like(information)), weight), relation)
    assert th.LevenbergMarquardt(objective).optimize().status[0].name == "CONVERGED"
    found = torch.cat([x.tensor, *torch.autograd.grad(x.tensor.sum(), goal)])
    torch.testing.assert_close(found, torch.tensor([[1, 4, 1], [0, 1, 0]], dtype=dtype))
