"""A plan that starts at rest at the origin has a constraint whose terms are all zero: that of its first position."""

import pytest
import torch

import solver as th


def pendulum(optim_vars, aux_vars):
    state, torque, following = (v.tensor for v in optim_vars)
    return state + 0.1 * torch.cat([state[:, 1:], torque - state[:, :1].sin()], dim=1) - following


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_round_off_in_a_constraint_of_zeros_is_no_violation(dtype):
    x, u = (th.Array(th.Vector, torch.zeros(1, *shape, dtype=dtype)) for shape in ((31, 2), (30, 1)))
    goals = torch.linspace(-2, 2, 32, dtype=dtype)[:, None] * torch.tensor([1, 0])
    objective = th.Objective(dtype=dtype)
    objective.add(th.Difference(x[1:], th.Vector(tensor=goals), th.ScaleCostWeight(1.0)))
    objective.add(th.Difference(u, th.Vector(1, dtype=dtype), th.ScaleCostWeight(0.1)))
    objective.add_constraint(th.AutoDiffCostFunction([x[:-1], u, x[1:]], pendulum, 2))
    objective.fix(x[0])
    objective.set_bounds(u, -1, 1)
    optimizer = th.LevenbergMarquardt(objective, max_iterations=10)
    cold = optimizer.optimize(constraint_rounds=1)
    warm = optimizer.optimize(multipliers=cold.multipliers)
    assert {*cold.status, *warm.status} == {th.NonlinearOptimizerStatus.CONVERGED}
    assert warm.iterations.max() <= 2
