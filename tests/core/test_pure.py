"""A residual that is declared pure does not run in a warm solve, and is never stale."""

import collections
import pickle
import types

import pytest
import torch
from torch import nn

import solver as th
from tests.problems import F64, TIGHT, tensor, vector_problem


def counted(residual, start, dim, **options):
    """A function that solves for "x", and gives it with the number of times that the residual ran."""
    calls = []
    objective = vector_problem(lambda *args: calls.append(1) or residual(*args), start, dim, pure=True, **options)
    layer = th.TheseusLayer(th.GaussNewton(objective, max_iterations=8, **TIGHT))

    def solve(inputs=None, **options):
        calls.clear()
        return layer(inputs, options)[0]["x"], len(calls)

    solve.layer = layer
    return solve


def test_a_warm_fit_of_an_ode_runs_no_python():
    """Euler's method on y' = −k·y + c gives y = c/k + (1 − c/k)(1 − k·h)ⁿ."""

    def residual(p, measured):
        y, path = torch.ones_like(p[:, :1]), []
        for _ in range(200):
            path.append(y := y + 0.01 * (p[:, 1:] - p[:, :1] * y))
        return torch.cat(path[19::20], dim=1) - measured

    def path(k, c):
        return c / k + (1 - c / k) * (1 - 0.01 * k) ** torch.arange(20, 201, 20, dtype=F64)[None]

    solve = counted(residual, [[1.0, 0.5]], 10, data={"y": path(1.2, 0.4)})
    assert solve()[1] > 0
    x, calls = solve({"y": path(1.5, 0.3)})
    assert calls == 0
    torch.testing.assert_close(x, tensor([[1.5, 0.3]]))


@pytest.mark.parametrize("dtype", [torch.float32, F64])
@pytest.mark.parametrize("mode", ["unroll", "implicit", "dlm"])
def test_a_captured_parameter_is_read_and_differentiated_at_every_call(mode, dtype):
    gain = nn.Parameter(torch.tensor([2.0], dtype=dtype))
    solve, trainer = counted(lambda x: x - gain**2, [[0.0]], 1), torch.optim.SGD([gain], 0.125)
    solve.layer.optimizer.set_params(abs_err_tolerance=1e-20)
    with torch.inference_mode():
        solve()
    for value in (2, 1.5, 1.125):
        trainer.zero_grad()
        x, calls = solve({"x": tensor([[0.0]])}, backward_mode=mode, dlm_epsilon=1e-6)
        x.sum().backward()
        assert (x.item(), gain.grad.item(), calls) == pytest.approx((value**2, 2 * value, 0), rel=1e-3)
        trainer.step()


class Shift(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(tensor([1.0]))
        self.register_buffer("offset", tensor([0.0]))

    def forward(self, x):
        return x - self.weight - self.offset - (0 if self.training else 10)


@pytest.mark.parametrize(
    "change, expected",
    [
        (lambda module: module.load_state_dict({"weight": tensor([2.0]), "offset": tensor([3.0])}), 5),
        (lambda module: module.load_state_dict({"weight": tensor([2.0]), "offset": tensor([3.0])}, assign=True), 5),
        (lambda module: module.float().offset.add_(3), 4),
        (lambda module: module.float().double().offset.add_(3), 4),
        (lambda module: setattr(module.weight, "data", tensor([[7.0]])), 7),
        (lambda module: module.eval(), 11),
    ],
)
def test_changes_to_a_captured_module_are_seen(change, expected):
    module = Shift()
    solve = counted(module, [[0.0]], 1)
    with torch.no_grad():
        assert solve()[0].item() == 1 and solve()[1] == 0
        change(module)
        assert solve()[0].item() == pytest.approx(expected) and solve()[1] == 0


GOAL = tensor([1.0])


def test_a_tensor_put_in_the_place_of_a_captured_one_is_seen(monkeypatch):
    cell, history, table = tensor([1.0]), [tensor([1.0])], {"goal": tensor([1.0])}
    old = [cell, *history, *table.values()]  # They stay alive, as in a graph or an optimiser.
    solve = counted(lambda x: x - cell - history[-1] - table["goal"] - GOAL, [[0.0]], 1)
    results = [solve()[0].item()]
    cell = old[0] + 1
    results.append(solve()[0].item())
    for change in (
        history.append,
        lambda new: table.update(goal=new),
        lambda new: monkeypatch.setitem(globals(), "GOAL", new),
    ):
        change(tensor([2.0]))
        results.append(solve()[0].item())
    assert results == [4, 5, 6, 7, 8] and solve()[1] == 0


def test_captured_indices_are_seen():
    values, index = tensor([1.0, 2.0]), torch.tensor([0])
    solve = counted(lambda x: x[:, [0]] - values[index], [[0.0]], 1)
    assert solve()[0].item() == 1 and solve()[1] == 0
    index.numpy()[0] = 1
    assert solve()[0].item() == 2


def test_a_tensor_whose_place_is_unknown_makes_it_run_at_every_solve():
    settings = types.ModuleType("settings")
    solve = counted(lambda x: x - settings.goal, [[0.0]], 1)
    for goal in (1.0, 2.0, 3.0):
        settings.goal = tensor([goal])
        x, calls = solve()
        assert x.item() == goal and calls > 0


def test_a_captured_tensor_with_a_graph_is_never_kept():
    gain = nn.Parameter(tensor([3.0]))
    solve = counted(lambda x: x - square, [[0.0]], 1)
    for _ in range(3):
        square = gain**2
        assert torch.autograd.grad(solve(backward_mode="implicit")[0], gain)[0].item() == pytest.approx(6)


def test_captured_rows_that_start_equal_are_still_read_by_position():
    y = torch.zeros(4, 2, dtype=F64)
    solve = counted(lambda x: x - y[: len(x)], [[0.0, 0.0]], 2)
    for batch in (1, 4):
        solve({"x": torch.ones(batch, 2, dtype=F64)})
    y += torch.arange(8).view(4, 2)
    torch.testing.assert_close(solve()[0], y)


class Pull(th.CostFunction):
    pure = True
    calls = 0

    def __init__(self, x, goal, weight=None):
        super().__init__(weight or th.ScaleCostWeight(1.0))
        self.x, self.goal = x, goal
        self.register_optim_var("x")

    def dim(self):
        return 1

    def error(self):
        Pull.calls += 1
        return self.x.tensor - self.goal[0]


def objective_of(cost):
    objective = th.Objective(dtype=F64)
    objective.add(cost)
    return objective


@pytest.mark.parametrize("robust", [False, True])
def test_a_pure_class_runs_again_only_when_its_attributes_change(robust):
    cost = Pull(th.Vector(1, dtype=F64), [1.0])
    objective = objective_of(th.RobustCostFunction(cost, th.HuberLoss, 9.0) if robust else cost)
    for change, goal in [
        (lambda: None, 1),
        (lambda: cost.goal.__setitem__(0, 2.0), 2),
        (lambda: setattr(cost, "goal", [tensor([3.0])]), 3),
        (lambda: cost.goal[0].add_(1), 4),
        (lambda: cost.goal.clear() or cost.goal.append(tensor([5.0])), 5),
    ]:
        change()
        assert objective.error_metric().item() == pytest.approx(goal**2 / 2)
        calls = Pull.calls
        assert objective.error_metric().item() == pytest.approx(goal**2 / 2) and Pull.calls == calls


def test_the_promise_does_not_cover_a_weight_of_the_users():
    gain = [1.0]

    class Gain(th.CostWeight):
        def weight_error(self, error):
            return gain[0] * error

    objective = objective_of(Pull(th.Vector(1, dtype=F64), [1.0], Gain()))
    for gain[0] in (1.0, 2.0):
        assert objective.error().item() == -gain[0]


@pytest.mark.parametrize("pure", [False, True])
def test_a_manifold_of_the_users_makes_its_own_promise(pure):
    calls = []

    class Stretched(th.Vector):
        def _retract_impl(self, delta):
            calls.append(1)
            return self._like(self.tensor + self.stretch * delta)

    Stretched.pure = pure
    x = Stretched(1, dtype=F64)
    x.stretch = 1.0
    objective = objective_of(Pull(x, [6.0]))
    for x.stretch in (1.0, 2.0):
        assert th.DenseLinearization(objective).A.item() == x.stretch
        x.update(tensor([[0.0]]))
        calls.clear()
        assert th.TheseusLayer(th.GaussNewton(objective))()[0][x.name].item() == 6 and bool(calls) != pure


def test_the_promise_can_be_withdrawn():
    goal = [1.0]
    solve = counted(lambda x: x - goal[0], [[0.0]], 1)
    solve()
    goal[0] = 2.0
    assert solve()[0].item() == 1
    solve.layer.objective.cost_functions["fit"].pure = False
    assert solve()[0].item() == 2


def test_common_mistakes_are_still_found():
    with pytest.warns(UserWarning, match="is always zero"):
        vector_problem(lambda x: x.detach() - 1, [[0.0]], 1, pure=True).error()
    x = th.Vector(1, name="x", dtype=F64)
    cost = th.AutoDiffCostFunction([x], lambda optim_vars, aux_vars: optim_vars[0].tensor * x.tensor, 1, pure=True)
    objective = objective_of(cost)
    for _ in range(2):
        with pytest.raises(ValueError, match="reads the optimisation variable 'x' from outside"):
            objective.error()


def minus_one(optim_vars, aux_vars):
    return optim_vars[0].tensor - 1


def test_a_stored_cost_keeps_its_promise_and_one_without_the_attribute_makes_none():
    cost = th.AutoDiffCostFunction([th.Vector(1, dtype=F64)], minus_one, 1, pure=True)
    assert pickle.loads(pickle.dumps(cost)).pure
    del cost.pure
    opened = pickle.loads(pickle.dumps(cost))
    assert not opened.pure and objective_of(opened).error().item() == -1


def test_appending_to_a_deque_is_seen():
    recent = collections.deque([first := tensor([1.0])], maxlen=3)
    solve = counted(lambda x: x - (recent[-1] - first), [[1.0]], 1)
    assert solve()[0].item() == 0
    recent.append(tensor([5.0]))
    assert solve()[0].item() == 4
