import copy
import pickle
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

import solver as th
from solver.geometry.variable import CUT_GRAPH
from tests.geometry.examples import MANIFOLDS, Positive, draw, normal


def in_training(cls):
    variable = draw(cls, 2)
    leaf = variable.tensor.requires_grad_()
    variable.tensor = leaf * 1
    return variable, leaf


@pytest.mark.parametrize("cls", MANIFOLDS)
def test_copies_stay_in_the_graph_and_the_rest_leave_it(cls):
    x, leaf = in_training(cls)
    cut = [x.detach(), copy.deepcopy(x, {CUT_GRAPH: True}), pickle.loads(pickle.dumps(x))]
    for new in [x.copy(), copy.deepcopy(x), *cut]:
        assert type(new) is cls and vars(new).keys() == vars(x).keys()
        assert torch.equal(new.tensor, x.tensor) and new.tensor.data_ptr() != x.tensor.data_ptr()
        if new in cut:
            assert new.name == x.name and not new.tensor.requires_grad
        else:
            assert new.name == f"{x.name}_copy"
            assert_close(torch.autograd.grad(new.tensor.sum(), leaf, retain_graph=True)[0], torch.ones_like(leaf))
    assert cls is Positive or vars(x).keys() == {"tensor", "name"}


def test_a_model_copy_keeps_parameters_shared():
    parameter = torch.nn.Parameter(torch.ones(1, 2))
    x = th.Vector(tensor=parameter)
    first, second, new = copy.deepcopy([x, x, parameter], {CUT_GRAPH: True})
    assert first is second and first.tensor is new and new is not parameter and isinstance(new, torch.nn.Parameter)


def test_a_subclass_copy_impl_is_honoured():
    class Marked(th.Vector):
        def _copy_impl(self, new_name=None):
            new = Marked(tensor=self.tensor, name=new_name)
            new.marked = True
            return new

    x = Marked(2)
    assert x.copy("y").marked and x.copy("y").name == "y"
    assert x.detach().marked and x.detach().tensor.data_ptr() != x.tensor.data_ptr()


def test_pickles_are_small_and_their_names_stay_unique():
    assert len(pickle.dumps(th.Point3(torch.zeros(10_000, 3)[:1]))) < 2_000
    script = (
        "import pickle, sys; from solver.geometry import SE3; x = pickle.load(sys.stdin.buffer);"
        "assert x.name not in [SE3().name for _ in range(100)]"
    )
    subprocess.run([sys.executable, "-c", script], input=pickle.dumps(th.SE3(name="SE3__50")), check=True)


@pytest.mark.parametrize("view", [lambda t: t, lambda t: t[:, :2], lambda t: t[:1].expand(2, 3)])
def test_assignment_has_right_gradients_and_spares_its_inputs(view):
    def assign(tensor, value):
        x = th.Variable(view(tensor))
        square = x.tensor.square()
        x[:, 0] = value
        x[0, :2] = x[1, :2] * value
        return x.tensor + square

    tensor, value = normal(2, 3).requires_grad_(), normal(2).requires_grad_()
    assert torch.autograd.gradcheck(assign, (tensor, value))
    constant = normal(2, 3)
    assign(constant, value)
    assert_close(torch.vmap(assign, (None, 0))(constant, value.detach()[None])[0], assign(tensor, value))
    assert torch.equal(tensor, normal(2, 3)) and torch.equal(constant, tensor)


def test_plain_assignment_writes_through():
    tensor = torch.zeros(2, 2)
    th.Variable(tensor)[0] = 1.0
    assert tensor.tolist() == [[1, 1], [0, 0]]


def test_update_and_masks():
    x, shared, mask = th.Vector(2, name="x"), th.Vector(2), torch.tensor([True, False, True])
    x.update(th.Variable(torch.ones(3, 2)), batch_ignore_mask=mask)
    assert x[:, 0].tolist() == [0, 1, 0]
    with pytest.raises(KeyError), th.masked_variables([x, x, shared], ~mask):
        assert x.tensor.tolist() == [[1, 1]] and shared.shape == (1, 2)
        raise KeyError
    assert x.shape == (3, 2)
    for bad in [(torch.ones(3, 3),), (torch.ones(3, 2).double(),), ([1.0],), (torch.ones(3, 2), mask[:2])]:
        with pytest.raises(ValueError, match="'x'"):
            x.update(*bad)


def test_as_variable():
    x = th.as_variable(0.1, dtype=torch.float64, name="x")
    assert x.tensor.tolist() == [[0.1]] and x.name == "x" and th.as_variable(x) is x
    assert th.as_variable([1.0, 2.0]).shape == (2,)
