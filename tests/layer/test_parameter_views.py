"""A weight or a bound that views a Parameter follows it through whatever a training run does to that."""

import copy
import pickle
import random

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import solver as th


class Model(nn.Module):
    """Minimises ‖x − 1‖² + ‖a x‖² + ‖b x‖² + ‖M x‖², and pushes z against an upper bound."""

    def __init__(self):
        super().__init__()
        self.pair, self.bound = nn.Parameter(torch.rand(2)), nn.Parameter(torch.rand(2))
        self.before = nn.ParameterList([torch.rand(2, 2)])  # It is converted before the layer, and the others after.
        x, z, objective = th.Vector(2, name="x"), th.Vector(2, name="z"), th.Objective()
        for weight in (*map(th.ScaleCostWeight, self.pair.unbind()), th.MatrixCostWeight(self.before[0])):
            objective.add(th.Difference(x, th.Vector(2), weight))
        for v, target in ((x, 1.0), (z, 9.0)):
            objective.add(th.Difference(v, th.Vector(tensor=torch.full((1, 2), target)), th.ScaleCostWeight(1.0)))
        objective.set_bounds(z, None, self.bound)
        self.layer = th.TheseusLayer(th.GaussNewton(objective))

    def forward(self):
        start = torch.zeros(1, 2, dtype=self.pair.dtype)
        found = self.layer({"x": start, "z": start}, {"backward_mode": "implicit"})[0]
        return torch.cat([found["x"][0], found["z"][0]])

    def closed_form(self):
        matrix = self.before[0]
        hessian = (1 + self.pair.square().sum()) * torch.eye(2) + matrix.T @ matrix
        return torch.cat([torch.linalg.solve(hessian, torch.ones_like(self.pair)), self.bound])


def validated(model):
    with torch.inference_mode():
        model()
    return model


def stepped(model):
    for p in model.parameters():
        p.detach().uniform_()
    return model


def replaced(model):
    for p in model.parameters():
        p.data = torch.rand_like(p)
    return model


def flattened(model):
    vector_to_parameters(torch.rand_like(parameters_to_vector(model.parameters())), model.parameters())
    return model


def checked(model):
    found, expected = model(), model.closed_form()
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
    assert found.requires_grad == expected.requires_grad
    if expected.requires_grad:
        gradients = [torch.autograd.grad(y.square().sum(), [*model.parameters()]) for y in (found, expected)]
        torch.testing.assert_close(*gradients, atol=1e-4, rtol=0)
    return model


EVENTS = [
    *(validated, stepped, replaced, flattened, checked, copy.deepcopy, nn.Module.double, nn.Module.float),
    *(nn.Module.requires_grad_, lambda model: model.requires_grad_(False)),
    lambda model: pickle.loads(pickle.dumps(model)),
]


@pytest.mark.parametrize("seed", range(40))
def test_any_history_gives_the_closed_form(seed):
    with torch.set_grad_enabled(seed % 4 > 0):
        model = Model()
    for event in random.Random(seed).choices(EVENTS, k=8):
        model = event(model)
    checked(checked(stepped(model)).requires_grad_())


def test_validating_in_inference_mode_does_not_stop_the_training():
    checked(stepped(checked(validated(checked(Model())))))


def test_data_with_other_strides_is_not_read_transposed():
    model = Model()
    model.before[0].data = torch.linalg.cholesky(torch.eye(2) + 0.5)
    with pytest.raises(ValueError, match=r"strides \(1, 2\).*copy_"):
        model()
