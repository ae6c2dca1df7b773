"""Constraints that are flat where they hold, and limits that are infinite."""

import pytest
import torch

import solver as th
from tests.problems import F64, tensor


def nearest(goal, constraint, relation):
    x, objective = th.Vector(tensor=tensor([[0.0, 0], [5, 1]]), name="x"), th.Objective(dtype=F64)
    objective.add(th.Difference(x, th.Vector(tensor=tensor([goal])), th.ScaleCostWeight(1.0)))
    objective.add_constraint(th.AutoDiffCostFunction([x], lambda v, _: constraint(v[0].tensor), 1), relation)
    assert (th.LevenbergMarquardt(objective).optimize().status == th.NonlinearOptimizerStatus.CONVERGED).all()
    return x.tensor


@pytest.mark.parametrize("relation", ["==", "<="])
def test_a_solution_on_the_edge_of_a_hinge_is_found(relation):
    found = nearest([3.0, 4], lambda x: (x[:, :1] - 1).relu(), relation)
    torch.testing.assert_close(found, tensor([[1.0, 4]] * 2), rtol=0, atol=1e-7)


def test_an_infinite_limit_always_holds():
    torch.testing.assert_close(nearest([3.0, 4], lambda x: x[:, :1] - torch.inf, "<="), tensor([[3.0, 4]] * 2))
