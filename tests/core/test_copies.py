import copy

import pytest
import torch

import solver as th
from tests.problems import F64, Graph, tensor


class Scaled(th.CostFunction):
    """Holds its variables in a list as well, and has no _copy_impl."""

    def __init__(self, x, y, weight, gain, name=None):
        super().__init__(weight, name)
        self.x, self.y, self.both, self.gain = x, y, [x, y], gain
        self.register_optim_var("x")
        self.register_aux_var("y")

    def dim(self):
        return 2

    def error(self):
        return self.gain * self.both[0].tensor - self.both[1].tensor


class OwnCopy(Scaled):
    def _copy_impl(self, new_name=None):
        twin = OwnCopy(self.x.copy(), self.y.copy(), self.weight.copy(), self.gain, new_name)
        twin.marked = True
        return twin


def build(leaf):
    x, y = th.Point2(tensor=2 * leaf, name="x"), th.Point2(tensor=leaf.exp(), name="y")
    weight, objective = th.DiagonalCostWeight(th.Variable(leaf + 1, "w"), "weight"), th.Objective(dtype=F64)
    objective.add(Scaled(x, y, weight, leaf.sum(), "plain"))
    objective.add(th.RobustCostFunction(OwnCopy(x, y, weight, 3.0, "own"), th.HuberLoss, -2.0, True, "robust"))
    objective.add(
        th.AutoDiffCostFunction(
            [x], lambda optim_vars, aux_vars: optim_vars[0].tensor, 2, weight, name="auto", autograd_mode="numeric"
        )
    )
    return objective


@pytest.mark.parametrize("how", ["copy", "deepcopy", "detach"])
def test_objective(native, how):
    leaf = tensor([[0.3, 0.8]]).requires_grad_()
    objective = build(leaf)
    objective.native = native
    twin = copy.deepcopy(objective) if how == "deepcopy" else getattr(objective, how)()
    plain, robust, auto = twin
    assert [cost.name for cost in twin] == ["plain", "robust", "auto"] and twin.native == native
    assert plain.x is plain.both[0] is robust.optim_var_at(0) is auto.optim_var_at(0) is twin.optim_vars["x"]
    assert plain.weight is robust.weight is auto.weight and plain.weight.diagonal is twin.aux_vars["w"]
    assert robust.cost_function.marked and robust.flatten_dims and auto._autograd_mode is th.AutogradMode.NUMERIC
    expected = objective.error()
    torch.testing.assert_close(twin.error(), expected)
    if how == "detach":
        assert not twin.error().requires_grad
    else:
        torch.testing.assert_close(
            *(torch.autograd.grad(o.error().sum(), leaf, retain_graph=True) for o in (twin, objective))
        )
    with torch.no_grad():
        for variable in (*twin.optim_vars.values(), *twin.aux_vars.values()):
            variable.tensor.zero_()
    assert torch.equal(objective.error(), expected) and objective.error().requires_grad


@pytest.mark.parametrize("index", range(3))
def test_costs_and_weights(index):
    cost = list(build(tensor([[0.3, 0.8]]).requires_grad_()))[index]
    for original in (cost, cost.weight):
        connected, cut, kept = original.copy(), original.detach(), original.copy("new", keep_variable_names=True)
        assert type(connected) is type(cut) is type(original)
        assert (connected.name, cut.name, kept.name) == (f"{original.name}_copy", original.name, "new")
        names = [[v.name for v in (*f.optim_vars, *f.aux_vars)] for f in (original, cut, kept, connected)]
        assert names[0] == names[1] == names[2] == [name.removesuffix("_copy") for name in names[3]] != names[3]
    assert cost.copy().weighted_error().requires_grad and not cost.detach().weighted_error().requires_grad
    torch.testing.assert_close(cost.detach().weighted_error(), cost.weighted_error())


def test_arrays_keep_their_selections_fixed_parts_and_sharing():
    graph = Graph()
    objective = graph.objective(anchored=False)
    poses = objective.optim_vars["poses"]
    objective.fix(poses[2])
    objective.update({"poses": graph.start.clone().requires_grad_()})
    assert poses.copy().tensor.requires_grad and not poses.detach().tensor.requires_grad and poses.copy().kind is th.SE3
    twins = [objective.copy(), objective.detach(), objective]
    assert all(next(iter(o)).v0.array is next(iter(o)).v1.array is o.optim_vars["poses"] for o in twins)
    first, second, expected = (th.TheseusLayer(th.GaussNewton(o))()[0]["poses"] for o in twins)
    torch.testing.assert_close((first, second), (expected, expected))
