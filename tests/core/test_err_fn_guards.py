"""A warm call runs only `err_fn`, once, and sees every change in it and in the built-in cost around it."""

import math

import pytest
import torch

import solver as th
from tests.problems import F64, tensor


class Scaled:
    """The residual gain · (x − y). A change of `gain` gives the cost a new function, with the old one's guards."""

    def __init__(self):
        self.gain = 1.0

    def __call__(self, optim_vars, aux_vars):
        return self.gain * (optim_vars[0].tensor - aux_vars[0].tensor)


def cost_of(err_fn, weight=None, y=None):
    x, y = th.Vector(tensor=tensor([[3.0, 4.0]]), name="x"), y or th.Variable(tensor([[0.0, 0.0]]), name="y")
    return th.AutoDiffCostFunction([x], err_fn, 2, weight or th.ScaleCostWeight(tensor([[1.0]])), [y])


def objective_of(cost):
    objective = th.Objective(dtype=F64)
    objective.add(cost)
    return objective


def test_a_warm_call_runs_err_fn_once_and_not_the_loss(monkeypatch):
    calls, gain = [], tensor([1.0]).requires_grad_()
    cost = cost_of(lambda optim_vars, aux_vars: calls.append(1) or gain * optim_vars[0].tensor)
    objective = objective_of(th.RobustCostFunction(cost, th.HuberLoss, tensor([[0.0]])))
    objective.error_metric()
    calls.clear()
    monkeypatch.setattr(th.HuberLoss, "evaluate", None)
    gain = tensor([2.0]).requires_grad_()
    value = objective.error_metric()  # ½(2·5·gain − 1)
    assert len(calls) == 1
    assert value.item() == pytest.approx(9.5)
    assert torch.autograd.grad(value, gain)[0].item() == pytest.approx(5)


def test_the_cost_around_an_unchanged_err_fn_is_changed():
    err_fn = Scaled()
    cost = th.RobustCostFunction(cost_of(err_fn), th.HuberLoss, tensor([[math.log(1.0)]]))
    objective = objective_of(cost)
    for gain, flatten, expected in ((1.0, False, 4.5), (1.0, True, 6), (2.0, True, 13), (2.0, False, 9.5)):
        err_fn.gain = gain
        vars(cost)["flatten_dims"] = flatten  # Unwatched, so that the group keeps what it has learned.
        for _ in range(2):
            assert objective.error_metric().item() == pytest.approx(expected)


def test_err_fn_changes_which_argument_it_reads_and_writes_to_it():
    def err_fn(optim_vars, aux_vars):
        return (optim_vars, aux_vars)[pick][0].tensor.add_(1)

    objective = objective_of(cost_of(err_fn))
    for pick in (0, 0, 1, 1, 0):
        torch.testing.assert_close(objective.error(), tensor([[[4.0, 5.0]], [[1.0, 1.0]]][pick]))


def test_a_variable_that_is_given_twice_and_is_also_the_weight():
    y = th.Variable(tensor([[2.0, 3.0]]), name="y")
    x = th.Vector(tensor=tensor([[3.0, 4.0]]), name="x")

    def err_fn(optim_vars, aux_vars):
        return optim_vars[0].tensor * optim_vars[1].tensor - aux_vars[0].tensor

    objective = objective_of(th.AutoDiffCostFunction([x, x], err_fn, 2, th.DiagonalCostWeight(y), [y]))
    for _ in range(2):
        torch.testing.assert_close(objective.error(), tensor([[14.0, 39.0]]))


def test_a_name_that_is_first_read_in_a_warm_call():
    def err_fn(optim_vars, aux_vars):
        return optim_vars[0].tensor * (2.0 if reads and optim_vars[0].name == "b" else 1.0)

    objective = th.Objective(dtype=F64)
    for name in "ab":
        objective.add(th.AutoDiffCostFunction([th.Vector(tensor=tensor([[1.0]]), name=name)], err_fn, 1))
    for reads in (False, False, True, True):
        torch.testing.assert_close(objective.error(), tensor([[1.0, 1.0 + reads]]))
