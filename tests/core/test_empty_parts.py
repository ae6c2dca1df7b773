"""A graph that is an input may leave a cost, a constraint or a whole kind of unknown with nothing to do."""

import pickle

import pytest
import torch
from torch.testing import assert_close

import solver as th
from solver import lie
from tests.core.test_index import CONVERGED, FAIL, modes
from tests.problems import F64

ONE = th.ScaleCostWeight(1.0)


def pulled_to(target):
    """An objective that draws an array of scalars from zero to the (B, N) target, and that array."""
    x, objective = th.Array(th.Vector, torch.zeros(*target.shape, 1), "x"), th.Objective()
    objective.add(th.Difference(x, th.Array(th.Vector, target[..., None]), ONE))
    return objective, x


class Offset(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.value = torch.nn.Parameter(torch.randn(1, 1))

    def forward(self, unknowns, _):
        return unknowns[0].tensor - self.value


def test_the_module_of_an_empty_cost_belongs_to_the_layer():
    objective, x = pulled_to(torch.zeros(1, 1))
    objective.add(th.AutoDiffCostFunction([x[th.Index([], "i")]], offset := Offset(), 1))
    layer = th.TheseusLayer(th.GaussNewton(objective))
    assert [id(p) for p in layer.parameters()] == [id(offset.value)]
    layer.load_state_dict({"cost_modules.0.value": torch.tensor([[4.0]])})
    assert_close(layer({"i": torch.tensor([0])})[0]["x"].flatten(), torch.tensor([2.0]))


@pytest.mark.parametrize("padding", [torch.nan, 0.0])
@pytest.mark.parametrize("kind", [th.Point2, th.SE2, th.SE3])
@pytest.mark.filterwarnings("error")
def test_a_kind_of_unknown_that_is_all_padding_comes_back_unchanged(kind, padding):
    objective, _ = pulled_to(target := torch.tensor([[1.0, 2.0]], requires_grad=True))
    objective.add(th.Difference(th.Array(kind, kind().tensor[None], "marks")[th.Index([], "i")], kind(), ONE))
    marks = torch.full((1, 2, *kind().shape[1:]), padding)
    values, info = th.TheseusLayer(th.LevenbergMarquardt(objective))({"marks": marks})
    assert info.status[0] == CONVERGED
    assert_close([values["x"][..., 0], values["marks"]], [target, marks], equal_nan=True)
    assert_close(torch.autograd.grad(values["x"].sum(), target)[0], torch.ones(1, 2))


@modes
@pytest.mark.parametrize("path", ["eager", "mixed"])
@pytest.mark.filterwarnings("ignore:The solve failed")
def test_an_eager_cost_that_only_a_failed_element_has_spoils_no_other(mode, path):
    objective, x = pulled_to(target := torch.tensor([[1.0], [torch.nan]], requires_grad=True))
    objective.native = path == "mixed"
    index = th.Index([[-1], [0]], "i")
    objective.add(th.AutoDiffCostFunction([x[index]], lambda x, _: torch.special.i0(x[0].tensor), 1))
    values, info = th.TheseusLayer(optimizer := th.LevenbergMarquardt(objective))({}, mode)
    assert "eager" in optimizer.explain() and info.status.tolist() == [CONVERGED, FAIL]
    assert_close(torch.autograd.grad(values["x"].sum(), target)[0], torch.tensor([[1.0], [0.0]]), rtol=0.03, atol=0)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.bool])
def test_an_empty_cost_may_have_data_of_any_dtype(dtype):
    objective, x = pulled_to(torch.ones(1, 2))
    grey = th.Array(th.Variable, torch.ones(1, 0, 1, dtype=dtype))
    objective.add(
        th.AutoDiffCostFunction([x[th.Index([], "i")]], lambda x, a: x[0].tensor * a[0].tensor, 1, None, [grey])
    )
    assert_close(th.TheseusLayer(th.GaussNewton(objective))()[0]["x"], torch.ones(1, 2, 1))


def test_an_empty_constraint_beside_a_like_one():
    objective, x = pulled_to(torch.ones(1, 2))
    for name, rows in (("some", [0]), ("none", [])):
        objective.add_constraint(th.Difference(x[th.Index(rows, name)], th.Vector(1), ONE))
    assert_close(th.TheseusLayer(th.GaussNewton(objective))()[0]["x"].flatten(), torch.tensor([0.0, 1.0]))


def test_samples_beside_an_empty_kind_of_unknown():
    objective, _ = pulled_to(torch.ones(1, 1))
    objective.add(th.Difference(th.Array(th.Point2, torch.zeros(1, 0, 2)), th.Point2(), ONE))
    (layer := th.TheseusLayer(th.GaussNewton(objective)))()
    assert_close(layer.compute_samples(layer.optimizer.linear_solver, 2, temperature=0), torch.ones(1, 1, 2))


def test_a_spare_element_stays_spare_once_marginalising_has_frozen_the_indices():
    x, objective = th.Array(th.Vector, torch.zeros(1, 5, 1), "x"), th.Objective()
    i, j = th.Index([0, 1, 2], "i"), th.Index([1, 2, 3], "j")
    objective.add(th.Between(x[i], x[j], th.Vector(tensor=torch.ones(1, 1)), ONE))
    objective.fix(x[0])
    objective.marginalize(x[1])
    for twin in (objective, pickle.loads(pickle.dumps(objective))):
        solved = th.TheseusLayer(th.GaussNewton(twin))()[0]["x"]
        assert_close(solved[0, 2:, 0], torch.tensor([2.0, 3.0, 0.0]))


@pytest.mark.filterwarnings("ignore:The solve failed")
def test_a_failed_element_under_constraints_puts_no_nan_into_a_shared_start():
    def gradient(rows):
        start = lie.se2.exp(torch.full((1, 1, 3), 0.2, dtype=F64)).requires_grad_()
        poses, gain, objective = th.Array(th.SE2, start, "poses"), th.Vector(1, dtype=F64), th.Objective(dtype=F64)
        data = [th.Variable(torch.tensor([[1.0], [torch.nan]], dtype=F64)[: len(rows)])]
        weight = th.ScaleCostWeight(torch.ones(1, dtype=F64))
        objective.add(th.Difference(poses[th.Index(rows, "i")], th.SE2(dtype=F64), weight))
        objective.add(
            th.AutoDiffCostFunction(
                [poses, gain], lambda x, a: x[0].tensor[:, :1] + x[1].tensor - a[0].tensor, 1, weight, data
            )
        )
        objective.add_constraint(th.Difference(gain, th.Vector(1, dtype=F64), weight), "<=")
        values, _ = th.TheseusLayer(th.GaussNewton(objective))({}, {"backward_mode": "first_order"})
        return torch.autograd.grad(values["poses"][0].sum(), start)[0]

    assert_close(gradient([[0, -1], [0, -1]]), gradient([[0, -1]]))


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.filterwarnings("error")
def test_each_element_gathers_from_its_own_table_at_a_shared_position(native):
    x, objective = th.Vector(1, name="x"), th.Objective(native=native)
    data = [th.Variable(torch.tensor([[10.0, 11, 12], [20, 21, 22]])), th.Variable(torch.ones(1, 1))]
    objective.add(
        th.AutoDiffCostFunction(
            [x], lambda x, a: x[0].tensor - a[0].tensor.gather(1, a[1].tensor.long()), 1, None, data
        )
    )
    assert_close(th.TheseusLayer(th.GaussNewton(objective))()[0]["x"], torch.tensor([[11.0], [21.0]]))
