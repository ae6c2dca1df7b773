"""A weight or a bound that views a Parameter follows it through whatever a training run does to that."""

import copy
import pickle
import random

import pytest
import torch
from torch import nn
from torch.nn.utils import vector_to_parameters

import solver as th


class Model(nn.Module):
    """Minimises ‖x − 1‖² + ‖a x‖² + ‖b x‖² + ‖M x‖², and pushes z against an upper bound."""

    def __init__(self):
        super().__init__()
        self.pair, self.bound = nn.Parameter(torch.rand(2)), nn.Parameter(torch.rand(2, 3)[:, 2])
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
        p.data = torch.rand(p.shape, dtype=p.dtype).t()  # With other strides, as a Cholesky factor has.
    return model


def flattened(model):
    vector_to_parameters(torch.rand(8, dtype=model.pair.dtype), model.parameters())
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


def shrinking(weight):
    """A layer whose solution is x = 1 / (1 + Σw²) for a weight of one row."""
    x, objective = th.Vector(1, name="x"), th.Objective()
    objective.add(th.Difference(x, th.Vector(tensor=torch.ones(1, 1), name="y"), th.ScaleCostWeight(1.0)))
    objective.add(th.Difference(x, th.Vector(1), weight, name="shrink"))
    layer = th.TheseusLayer(th.GaussNewton(objective))
    return lambda **inputs: layer({"x": torch.zeros(1, 1), **inputs})[0]["x"]


def assert_learns(solve, w):
    for value in (1.0, 2.0, 3.0):
        with torch.no_grad():
            w.fill_(value)
        x = solve()
        found = x.item(), torch.autograd.grad(x, w)[0].item()
        assert found == pytest.approx((1 / (1 + value**2), -2 * value / (1 + value**2) ** 2), rel=1e-4)


def test_a_leaf_that_is_itself_a_view():
    w = torch.ones(3, 1)[1].requires_grad_()
    assert_learns(shrinking(th.ScaleCostWeight(w)), w)


def test_data_that_is_replaced_before_the_objective_is_built():
    weight = th.ScaleCostWeight(w := nn.Parameter(torch.ones(1)))
    w.data = torch.ones(3)[2:]
    assert_learns(shrinking(weight), w)


def test_data_that_no_view_can_follow_is_refused_unless_it_is_given_again():
    w = nn.Parameter(torch.ones(1))
    solve = shrinking(th.ScaleCostWeight(th.Variable(w[None], "w")))
    solve().backward()
    w.data, w.grad = torch.full((2,), 2.0), None
    with pytest.raises(ValueError, match="as an input at every call"):
        solve()
    assert solve(w=w[:1, None]).item() == pytest.approx(0.2)


def test_an_input_that_was_made_without_gradients_passes_none():
    w, y = nn.Parameter(torch.ones(1)), torch.ones(1, 1, requires_grad=True)
    with torch.no_grad():
        view = w[None]
    shrinking(th.ScaleCostWeight(th.Variable(torch.ones(1, 1), "w")))(w=view, y=y).backward()
    assert w.grad is None and y.grad.item() == pytest.approx(0.5)


@pytest.mark.filterwarnings("error")
def test_a_weight_that_is_computed_only_once_draws_a_warning():
    w = nn.Parameter(torch.ones(1, 1))
    solve = shrinking(th.ScaleCostWeight(th.Variable(w.abs(), "w")))
    assert_learns(lambda: solve(w=w.abs()), w)
    with torch.no_grad():
        solve()
    with pytest.warns(UserWarning, match="'w' of cost 'shrink' was computed before the last backward pass"):
        solve()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("converted", [False, True])
def test_a_fixed_value_that_is_computed_only_once_draws_a_warning(converted):
    w = nn.Parameter(torch.zeros(1, 1))
    a, b, objective = th.Vector(tensor=w.exp(), name="a"), th.Vector(1, name="b"), th.Objective()
    objective.add(th.Between(a, b, th.Vector(1), th.ScaleCostWeight(1.0), name="tie"))
    objective.fix(a)
    layer = th.TheseusLayer(th.GaussNewton(objective))
    for _ in range(2):
        layer({"a": w.exp()})
        assert torch.autograd.grad(layer()[0]["b"].sum(), w)[0].item() == pytest.approx(1)
    if converted:
        layer.double()
    with pytest.warns(UserWarning, match="'a' of cost 'tie' was computed before the last backward pass"):
        layer()


@pytest.mark.filterwarnings("error")
def test_a_solution_that_is_then_fixed_draws_no_warning():
    y = nn.Parameter(torch.ones(1, 1))
    a, b, objective = th.Vector(1, name="a"), th.Vector(1, name="b"), th.Objective()
    objective.add(th.Difference(a, th.Vector(tensor=y), th.ScaleCostWeight(1.0)))
    objective.add(th.Between(a, b, th.Vector(tensor=y), th.ScaleCostWeight(1.0)))
    layer = th.TheseusLayer(th.GaussNewton(objective))
    layer()
    objective.fix(a)
    slopes = [torch.autograd.grad(layer()[0]["b"].sum(), y)[0].item() for _ in range(2)]
    assert slopes == pytest.approx([2, 1])


def test_a_parameter_in_a_list_is_refused():
    w, x, objective = nn.Parameter(torch.tensor(2.0)), th.Vector(2), th.Objective()
    objective.add(th.Difference(x, th.Vector(2), th.ScaleCostWeight(1.0)))
    for use in (lambda: th.DiagonalCostWeight([[w, 1.0]]), lambda: objective.set_bounds(x, upper=[None, w])):
        with pytest.raises(ValueError, match="would not follow it"):
            use()


@pytest.mark.parametrize("shape", [(), (1, 1)])
def test_a_copied_module_that_holds_a_weight_trains_its_own_parameter(shape):
    model = nn.Module()
    model.w = nn.Parameter(torch.ones(shape))
    model.weight = th.ScaleCostWeight(model.w)
    twin = copy.deepcopy(model)
    assert_learns(shrinking(twin.weight), twin.w)
    assert model.w.grad is None


def test_a_fixed_view_follows_its_parameter():
    w = nn.Parameter(torch.ones(1), requires_grad=False)
    a, b, objective = th.Vector(tensor=w[None]), th.Vector(1, name="b"), th.Objective()
    objective.add(th.Between(a, b, th.Vector(1), th.ScaleCostWeight(1.0)))
    objective.fix(a)
    w.requires_grad_().data = torch.full((1,), 3.0)
    assert objective.detach().error().item() == -3
    (found := th.TheseusLayer(th.GaussNewton(objective))()[0]["b"]).backward()
    assert (found.item(), w.grad.item()) == pytest.approx((3, 1))


class Scaled(torch.autograd.Function):
    """The identity, whose gradient is scaled. Its result is a view."""

    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(ctx, cotangent):
        return ctx.factor * cotangent, None


def test_a_view_with_a_backward_pass_of_its_own_keeps_it():
    y = nn.Parameter(torch.ones(1, 1))
    shrinking(th.ScaleCostWeight(1.0))(y=Scaled.apply(y, torch.tensor(-3.0))).backward()
    assert y.grad.item() == pytest.approx(-1.5)


@pytest.mark.filterwarnings("error")
def test_a_bound_that_is_set_anew_at_every_step_draws_no_warning():
    w, x, objective = nn.Parameter(torch.zeros(1)), th.Vector(1, name="x"), th.Objective()
    objective.add(th.Difference(x, th.Vector(1), th.ScaleCostWeight(1.0)))
    layer = th.TheseusLayer(th.GaussNewton(objective))
    for _ in range(3):
        objective.set_bounds(x, w.exp(), None)
        assert torch.autograd.grad(layer(None, {"backward_mode": "implicit"})[0]["x"], w)[0].item() == pytest.approx(1)


def test_a_view_never_loses_its_custom_backward_pass_in_silence():
    class Reversal(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.view_as(x)

        @staticmethod
        def backward(ctx, g):
            return -g

    parameter, objective = torch.nn.Parameter(torch.ones(1, 2)), th.Objective()
    target = th.Vector(tensor=Reversal.apply(parameter), name="target")
    objective.add(th.Difference(th.Vector(2, name="x"), target, th.ScaleCostWeight(1.0)))
    layer, optimizer = th.TheseusLayer(th.GaussNewton(objective)), torch.optim.SGD([parameter], 0.1)
    layer()[0]["x"].sum().backward()
    assert parameter.grad.tolist() == [[-1, -1]]
    optimizer.step()
    with pytest.warns(UserWarning, match="'target' .* gets no more gradients"):
        assert not layer()[0]["x"].requires_grad
    solution = layer({"target": Reversal.apply(parameter)})[0]["x"]
    assert torch.autograd.grad(solution.sum(), parameter)[0].tolist() == [[-1, -1]]
    optimizer.step()
    pickle.dumps(copy.deepcopy(layer))
    layer({"target": Reversal.apply(parameter)})
    for twin in (copy.deepcopy, pickle.dumps):
        with pytest.warns(UserWarning, match="without that Function's backward pass"):
            twin(layer)
    nn.init.constant_(parameter, 5)
    with pytest.warns(UserWarning, match="without that Function's backward pass"):
        assert layer()[0]["x"].tolist() == [[5, 5]]
