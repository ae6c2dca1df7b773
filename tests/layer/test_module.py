"""The layer in a training loop: graphs, contexts, copies and conversions."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
from torch import nn

import solver as th
from tests.problems import F64, exponential, exponential_data, tensor, vector_problem

MODES = ["unroll", "implicit", "truncated", "dlm"]


def options(mode):
    return {"backward_mode": mode, "backward_num_iterations": 2}


def fit_layer(native, iterations=4):
    objective = vector_problem(exponential, [[1.0, 1.0]], 6, native, {"y": exponential_data(2)})
    return th.TheseusLayer(th.GaussNewton(objective, max_iterations=iterations))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.offset = nn.Parameter(torch.linspace(0, 0.1, 6))

    def forward(self, optim_vars, aux_vars):
        return exponential(optim_vars[0].tensor, aux_vars[0].tensor) + self.offset


class Model(nn.Module):
    """Learns through an input, through a module that is the err_fn, and through a Parameter given once."""

    def __init__(self, native=True, mode="implicit"):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.prior, self.mode = nn.Linear(6, 6), nn.Parameter(torch.tensor([0.3])), mode
        nn.init.eye_(self.net.weight), nn.init.zeros_(self.net.bias)
        x, objective = th.Vector(tensor=torch.ones(1, 2), name="x"), th.Objective(native=native)
        objective.add(th.AutoDiffCostFunction([x], Residual(), 6, aux_vars=[th.Variable(torch.zeros(1, 6), "y")]))
        objective.add(th.Difference(x, th.Vector(2), th.ScaleCostWeight(self.prior)))
        self.layer = th.TheseusLayer(th.LevenbergMarquardt(objective, max_iterations=5))

    def forward(self, y):
        y = self.net(y).to(self.layer.dtype)
        return self.layer({"y": y, "x": y.new_ones(len(y), 2)}, options(self.mode))[0]["x"]


def step(model, y):
    """The output, and every parameter's gradient."""
    model.zero_grad()
    x = model(y)
    x.square().sum().backward()
    assert all(p.grad.abs().sum() > 0 for p in model.parameters())
    return x.detach(), {name: p.grad.clone() for name, p in model.named_parameters()}


def train(model, y):
    result = step(model, y)
    torch.optim.SGD(model.parameters(), lr=0.01).step()
    return result


@pytest.mark.parametrize("mode", MODES)
def test_calls_side_by_side_and_chained(native, mode):
    def run(layers):
        y, start = exponential_data(2).requires_grad_(), torch.ones(2, 2, dtype=F64)
        first = layers[0]({"y": y, "x": start}, options(mode))[0]["x"]
        beside = layers[1]({"y": 2 * y[:1], "x": start[:1]}, options(mode))[0]["x"]
        chained = layers[2]({"y": y * first[:, :1], "x": start}, options(mode))[0]["x"]
        return torch.autograd.grad((first + beside + chained).square().sum(), y)

    torch.testing.assert_close(run([fit_layer(native)] * 3), run([fit_layer(native) for _ in range(3)]))


@pytest.mark.parametrize("mode", MODES)
def test_what_a_freed_solve_left_is_detached(native, mode):
    layer, a, b = fit_layer(native), exponential_data(2).requires_grad_(), nn.Parameter(tensor([[0.1]]))
    layer.objective.cost_functions["fit"].weight = th.ScaleCostWeight(th.Variable(b))
    layer({"y": a.square().sqrt()}, options(mode))[0]["x"].sum().backward()
    for _ in range(2):
        a.grad = b.grad = None
        layer({}, options(mode))[0]["x"].sum().backward()
        assert a.grad is None and b.grad is not None


def test_a_retained_graph_stays_connected(native):
    layer, y = fit_layer(native, 1), exponential_data(2).requires_grad_()
    layer({"y": y.square().sqrt()})[0]["x"].sum().backward(retain_graph=True)
    found = torch.autograd.grad(layer()[0]["x"].sum(), y)
    torch.testing.assert_close(
        found, torch.autograd.grad(fit_layer(native, 2)({"y": y.square().sqrt()})[0]["x"].sum(), y)
    )


def test_a_warm_start_from_a_freed_earlier_solve(native):
    layer, y = fit_layer(native, 1), exponential_data(2).requires_grad_()
    first = layer({"y": y})[0]["x"]
    layer()
    first.sum().backward()
    y.grad = None
    layer()[0]["x"].sum().backward()
    assert y.grad.abs().sum() > 0


def test_a_copy_of_a_solved_objective_stays_in_the_graph(native):
    first, y = fit_layer(native, 1), exponential_data(2).requires_grad_()
    first({"y": y.exp().log1p()})
    second = th.TheseusLayer(th.GaussNewton(first.objective.copy(), max_iterations=1))
    late = th.TheseusLayer(th.GaussNewton(first.objective.copy(), max_iterations=1))
    found = torch.autograd.grad(second()[0]["x"].sum(), y)
    torch.testing.assert_close(
        found, torch.autograd.grad(fit_layer(native, 2)({"y": y.exp().log1p()})[0]["x"].sum(), y)
    )
    assert not late()[0]["x"].requires_grad


def live_tensors():
    gc.collect()
    return sum(type(o) is torch.Tensor for o in gc.get_objects())


@pytest.mark.parametrize("mode", MODES)
def test_memory_is_flat_and_returns(native, mode):
    y = exponential_data(2).float()
    train(Model(native, mode), y)
    before, model, counts = live_tensors(), Model(native, mode), []
    for _ in range(2):
        for _ in range(3):
            train(model, y)
        counts.append(live_tensors())
    model(y)  # A graph that is never freed.
    del model
    assert counts[0] == counts[1] and live_tensors() == before


def test_info_and_caches_hold_no_graph(native):
    layer, y = fit_layer(native), exponential_data(2).requires_grad_()
    given = y.exp().log()
    out, info = layer(
        {"y": given}, {f"track_{what}": True for what in ("best_solution", "err_history", "state_history")}
    )
    held = [*info.best_solution.values(), *info.state_history.values(), *vars(info).values()]
    assert not any(getattr(value, "requires_grad", False) for value in held)
    references = [weakref.ref(given), weakref.ref(out["x"])]
    del given, out
    with torch.no_grad():
        layer({"y": y.detach()})
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_any_autograd_context_and_training_afterwards(native, context, mode):
    model = Model(native, mode)
    with context():
        x = model(exponential_data(2).float())
    expected = step(Model(native, mode), exponential_data(2).float())
    torch.testing.assert_close((x, step(model, exponential_data(2).float())), (expected[0], expected))


def test_built_and_captured_in_inference_mode(native):
    with torch.inference_mode():
        gain, index = tensor([2.0, 4.0]), torch.tensor([1, 0])
        layer = th.TheseusLayer(
            th.GaussNewton(
                vector_problem(
                    lambda x, y: (gain * x)[:, index] - y, [[0.0, 0.0]], 2, native, {"y": tensor([[8.0, 2.0]])}
                )
            )
        )
        assert layer()[0]["x"][0].tolist() == pytest.approx([1, 2])
    y = tensor([[4.0, 4.0]]).requires_grad_()
    assert torch.autograd.grad(layer({"y": y})[0]["x"].sum(), y)[0][0].tolist() == pytest.approx([0.25, 0.5])


@pytest.mark.parametrize("mode", MODES)
def test_autocast_keeps_the_dtype(native, mode):
    matrix, y = torch.randn(3, 5), torch.randn(2, 5, requires_grad=True)
    layer = th.TheseusLayer(
        th.GaussNewton(vector_problem(lambda x, y: x @ matrix - y, torch.zeros(2, 3), 5, native, {"y": y}))
    )
    with torch.autocast("cpu", torch.bfloat16):
        x = layer({}, {**options(mode), "dlm_epsilon": 1e-3})[0]["x"]
    expected = y @ matrix.pinverse()
    torch.testing.assert_close(x, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(z.sum(), y) for z in (x, expected)), atol=1e-2 if mode == "dlm" else 1e-5, rtol=0
    )


def through_torch_save(model):
    torch.save(model, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


def through_state_dict(model):
    twin = Model(model.layer.objective.native)
    twin.load_state_dict(model.state_dict())
    return twin


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), through_torch_save, through_state_dict]
)
def test_copies_in_the_middle_of_training_go_on_alike_and_apart(native, duplicate):
    model, y = Model(native), exponential_data(2).float()
    train(model, y)
    model(y)
    twin = duplicate(model)
    assert len(list(twin.parameters())) == 4 and not {*map(id, twin.parameters())} & {*map(id, model.parameters())}
    expected = [train(model, y) for _ in range(2)]
    torch.testing.assert_close([train(twin, y) for _ in range(2)], expected)


@pytest.mark.parametrize(
    "convert", [nn.Module.double, lambda m: m.to(F64), lambda m: m.double().float().to("cpu", F64)]
)
def test_conversion_from_a_parent_in_the_middle_of_training(native, convert):
    model, other, y = Model(native), Model(native), exponential_data(2)
    train(model, y.float()), train(other, y.float())
    convert(model)
    assert model.layer.dtype == F64 and {p.dtype for p in model.parameters()} == {F64}
    found, expected = [train(model, y) for _ in range(2)], [train(other, y.float()) for _ in range(2)]
    torch.testing.assert_close(found, expected, check_dtype=False, atol=2e-3, rtol=2e-3)


def test_inside_a_compiled_model(native):
    y = exponential_data(2).float()
    model = Model(native)
    model.compile(backend="aot_eager")
    torch.testing.assert_close(step(model, y), step(Model(native), y))


def built_inside(y):
    layer = th.TheseusLayer(th.GaussNewton(vector_problem(lambda x, y: x**3 - y, torch.ones_like(y), 2, data={"y": y})))
    layer.optimizer.optimize()
    return layer()[0]["x"].sum() + layer.optimizer.covariance("x").sum() + layer.objective.error_metric().sum()


def fitted(y):
    fit = th.least_squares(lambda x, y: x**3 - y, torch.ones(1, dtype=F64), (y[0],))
    return fit.x.sum() + fit.standard_errors.sum()


def smoothed(y):
    smoother, x = th.Smoother(3, F64), th.Vector(2, dtype=F64)
    smoother.update(th.Difference(x, th.Vector(tensor=y), th.DiagonalCostWeight(y)))
    return smoother.estimate(x).tensor.sum() + smoother.covariance(x).sum()


@pytest.mark.filterwarnings("ignore:Dynamo")
@pytest.mark.parametrize("function", [built_inside, fitted, smoothed])
def test_every_way_to_solve_works_inside_a_compiled_function(function):
    y = tensor([[2.0, 3.0]]).requires_grad_()
    results = [f(y) for f in (torch.compile(function, backend="aot_eager"), function)]
    torch.testing.assert_close(*[(result, torch.autograd.grad(result, y)) for result in results])


class OwnResidual(nn.Module):
    def __init__(self):
        super().__init__()
        self.target, objective = nn.Parameter(torch.tensor([1.0, 2.0])), th.Objective()
        objective.add(th.AutoDiffCostFunction([th.Vector(2, name="x")], self.residual, 2))
        self.layer = th.TheseusLayer(th.GaussNewton(objective))

    def residual(self, optim_vars, aux_vars):
        return optim_vars[0].tensor - self.target


def test_an_err_fn_that_is_a_method_of_the_parent():
    model = copy.deepcopy(OwnResidual()).double().eval()
    model.layer()[0]["x"].sum().backward()
    assert list(model.state_dict()) == ["target"] and model.target.grad.tolist() == pytest.approx([1, 1])
