import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import solver as th
from tests.problems import F64, Graph, directional_check, tensor


@given(st.sampled_from([th.SE2, th.SE3, th.Point2]), st.integers(0, 999))
def test_an_array_cost_equals_its_costs_one_by_one(kind, seed):
    graph, objective = Graph(kind, n=4, seed=seed), th.Objective(dtype=F64)
    poses, radius = [kind(tensor=x) for x in graph.start.unbind(1)], th.Variable(tensor([[-1.0]]))
    for i, j, z in zip(graph.first, graph.second, graph.measured.unbind(1)):
        edge = th.Between(poses[i], poses[j], kind(tensor=z), th.ScaleCostWeight(2.0))
        objective.add(th.RobustCostFunction(edge, th.HuberLoss, radius))
    arrays = graph.objective(loss=th.HuberLoss, anchored=False)
    single, together = th.DenseLinearization(objective), th.DenseLinearization(arrays)
    torch.testing.assert_close((together.A, together.b, arrays.error()), (single.A, single.b, objective.error()))
    assert arrays.dim() == objective.dim()
    torch.testing.assert_close(next(iter(arrays)).weighted_error().flatten(1), objective.error())


def test_jacobians_of_an_array_cost():
    edges = next(iter(Graph(th.SE3, n=3).objective()))
    (_, second), error = edges.jacobians()
    expected = []
    th.SE3.exp_map(error.flatten(0, 1), expected)
    torch.testing.assert_close(second.flatten(0, 1), expected[0].inverse())


def test_the_same_unknown_twice_in_one_cost(native):
    def product(optim_vars, aux_vars):
        return optim_vars[0].tensor * optim_vars[1].tensor

    x, array = th.Vector(tensor=tensor([[3.0]])), th.Array(th.Vector, tensor([[[3.0]]]))
    for arguments in ([x, x], [array[0], array[0]]):
        objective = th.Objective(dtype=F64, native=native)
        objective.add(th.AutoDiffCostFunction(arguments, product, 1))
        assert th.DenseLinearization(objective).A.item() == 6
        assert th.CholeskyDenseSolver(objective).solve().item() == pytest.approx(-1.5)


def test_arrays_and_variables_of_one_class_together(native):
    points, centre = th.Array(th.Point2, torch.zeros(1, 3, 2, dtype=F64), "points"), th.Point2(name="centre", dtype=F64)
    goals, objective = torch.randn(4, 3, 2, dtype=F64), th.Objective(dtype=F64, native=native)
    objective.add(th.Difference(points, th.Array(th.Point2, goals), th.ScaleCostWeight(1.0)))
    objective.add(th.Between(centre, points, th.Point2(dtype=F64), th.ScaleCostWeight(1.0)))
    out, mean = th.TheseusLayer(th.GaussNewton(objective))()[0], goals.mean(1)
    torch.testing.assert_close(out, {"points": (goals + mean[:, None]) / 2, "centre": mean})


@pytest.mark.parametrize("index", [1, np.int64(1), torch.tensor(1)])
def test_any_integer_writes_one_element(index):
    array, values = th.Array(th.Vector, torch.zeros(2, 3, 4)), torch.rand(2, 4)
    array[index] = values
    assert torch.equal(array.tensor[:, 1], values) and not array.tensor[:, [0, 2]].any()


def test_masked_jacobians_with_a_graph_for_each_element():
    array, index = th.Array(th.Vector, torch.arange(6.0).view(2, 3, 1)), th.Index([[0, 1], [2, 1]])
    cost = th.Difference(array[index], th.Vector(1), th.ScaleCostWeight(1.0))
    assert th.masked_jacobians(cost, torch.tensor([False, True]))[1][..., 0].tolist() == [[0, 0], [5, 4]]


def test_bad_arrays():
    poses = th.Array(th.SE2, th.SE2.rand(5).tensor[None], "poses")
    with pytest.raises(ValueError, match=r"\(batch, N, \*storage\).*tensor\[None\]"):
        th.Array(th.SE3, th.SE3.rand(5).tensor)
    with pytest.raises(IndexError, match="Index 5 is out of range for array 'poses'"):
        poses[[0, 5]]
    with pytest.raises(IndexError, match="flat sequence of integers"):
        poses[[0.5]]
    with pytest.raises(ValueError, match="equally long.*gives 2.*gives 3"):
        th.Objective().add(th.Between(poses[:2], poses[:3], th.SE2(), th.ScaleCostWeight(1.0)))


def weighted(weight, error, native=True):
    objective = th.Objective(dtype=F64, native=native)
    objective.add(th.Difference(th.Vector(tensor=error), th.Vector(error.shape[1], dtype=F64), weight))
    return objective


@given(st.integers(1, 6), st.integers(0, 3), st.integers(0, 999))
def test_information_weights_give_the_quadratic_form(size, missing, seed):
    generator = torch.Generator().manual_seed(seed)
    root, error = (torch.randn(*shape, dtype=F64, generator=generator) for shape in ((2, size, size), (2, size)))
    root[:, :, :missing] = 0
    information = root.mT @ root
    expected = 0.5 * torch.einsum("bi,bij,bj->b", error, information, error)
    for weight in (th.MatrixCostWeight(root), th.MatrixCostWeight.from_information(information)):
        torch.testing.assert_close(weighted(weight, error).error_metric(), expected)


def test_information_is_live_and_differentiable(native):
    objective = weighted(
        th.MatrixCostWeight.from_information(th.Variable(torch.eye(2, dtype=F64), "omega")),
        tensor([[1.0, 2.0]]),
        native,
    )
    assert objective.error_metric({"omega": tensor([[[2.0, 1.0], [1.0, 3.0]]])}).item() == pytest.approx(9)
    assert (
        directional_check(lambda omega: objective.error({"omega": omega}), [tensor([[[2.0, 1.0], [1.0, 3.0]]])]) < 1e-8
    )
    assert not native or "native" in th.GaussNewton(objective).explain()


@pytest.mark.parametrize(
    ("matrix", "fault"),
    [([[1, 2], [2, 1]], "semidefinite"), ([[0, 1], [1, 0]], "semidefinite"), ([[1, 1], [0, 1]], "symmetric")],
)
def test_bad_information(matrix, fault):
    with pytest.raises(ValueError, match=fault):
        th.MatrixCostWeight.from_information(tensor(matrix))


def test_python_floats_take_the_objectives_dtype_in_full():
    for weight in (th.ScaleCostWeight(0.1), th.DiagonalCostWeight([[0.1]]), th.ScaleCostWeight(th.as_variable(0.1))):
        assert weighted(weight, tensor([[1.0]])).error().item() == 0.1


LOSSES = {
    th.HuberLoss: lambda s, c: s if s <= c else 2 * math.sqrt(c * s) - c,
    th.WelschLoss: lambda s, c: c * (1 - math.exp(-s / c)),
    th.HingeLoss: lambda s, c: max(0, math.sqrt(s) - math.sqrt(c)),
    th.CauchyLoss: lambda s, c: c * math.log(1 + s / c),
    th.TukeyLoss: lambda s, c: c / 3 * (1 - max(0, 1 - s / c) ** 3),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_losses_and_their_slopes(loss):
    s, log_radius = tensor([0, 1e-9, 0.4, 1.9, 30]).requires_grad_(), tensor(math.log(1.5))
    rho = loss.evaluate(s, log_radius)
    assert rho.tolist() == pytest.approx([LOSSES[loss](v, 1.5) for v in s.tolist()], abs=1e-14)
    torch.testing.assert_close(loss.linearize(s, log_radius), torch.autograd.grad(rho.sum(), s)[0])


@pytest.mark.parametrize(("dtype", "unit"), [(torch.float32, 1e-18), (F64, 1e-60), (F64, 1e60)])
@pytest.mark.parametrize("loss", [*LOSSES, th.GemanMcClureLoss, th.BarronLoss])
def test_a_loss_has_the_same_shape_in_any_unit(loss, dtype, unit):
    s, shape = torch.tensor([0, 0.4, 1.9, 30], dtype=dtype), [torch.ones((), dtype=dtype)] * (loss not in LOSSES)
    growth = unit**0.5 if loss is th.HingeLoss else unit
    for function, factor in ((loss.evaluate, growth), (loss.linearize, growth / unit)):
        found = function(s * unit, s.new_tensor(math.log(unit)), *shape) / factor
        torch.testing.assert_close(found, function(s, s.new_zeros(()), *shape), atol=0, rtol=1e-4)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        (2, lambda s: s),
        (1, lambda s: 2 * (1 + s).sqrt() - 2),
        (0, lambda s: 2 * (s / 2).log1p()),
        (-2, lambda s: 4 * s / (4 + s)),
    ],
)
def test_barron_at_its_named_shapes(shape, expected):
    s, alpha = tensor([0, 0.01, 0.4, 30]).requires_grad_(), tensor(shape)
    rho = th.BarronLoss.evaluate(s, tensor(0), alpha)
    torch.testing.assert_close(rho, expected(s))
    torch.testing.assert_close(th.BarronLoss.linearize(s, tensor(0), alpha), torch.autograd.grad(rho.sum(), s)[0])
    assert directional_check(lambda a: th.BarronLoss.evaluate(s.detach(), tensor(0), a), [alpha], step=1e-8) < 1e-4


@pytest.mark.parametrize("marker", [1e10, 1e20, 1e36])
@pytest.mark.parametrize("loss", [th.WelschLoss, th.TukeyLoss, th.CauchyLoss])
def test_a_marker_of_missing_data_does_not_pull_a_redescending_loss(loss, marker):
    """The other two values are symmetric about 1.1."""
    y = th.Array(th.Vector, torch.tensor([[[1.0], [1.2], [marker]]], dtype=F64))
    x, objective = th.Vector(tensor=torch.ones(1, 1, dtype=F64)), th.Objective(dtype=F64)
    objective.add(th.RobustCostFunction(th.Difference(x, y, th.ScaleCostWeight(1.0)), loss, 2.0))
    th.LevenbergMarquardt(objective, rel_err_tolerance=1e-15).optimize()
    assert x.tensor.item() == pytest.approx(1.1, abs=1e-6)


def test_a_number_that_was_converted_in_inference_mode_can_be_written_to():
    weight = th.ScaleCostWeight(1.0)
    with torch.inference_mode():
        th.Objective(dtype=F64).add(th.Difference(th.Vector(1, dtype=F64), th.Vector(1, dtype=F64), weight))
    assert weight.scale.tensor.fill_(2).dtype is F64


def _robust_mean(loss, values, native, mode):
    x, log_radius, objective = (
        th.Vector(1, name="x"),
        torch.tensor([[-1.0]], requires_grad=True),
        th.Objective(native=native),
    )
    y = torch.tensor(values).view(1, -1, 1).requires_grad_()
    objective.add(
        th.RobustCostFunction(th.Difference(x, th.Array(th.Vector, y), th.ScaleCostWeight(1.0)), loss, log_radius)
    )
    layer = th.TheseusLayer(th.GaussNewton(objective, abs_err_tolerance=0, rel_err_tolerance=0))
    found = layer({}, {"backward_mode": mode})[0]["x"]
    of_y, of_radius = torch.autograd.grad(found.sum(), (y, log_radius))
    return found, of_y.flatten(), of_radius


@pytest.mark.parametrize("loss", [th.WelschLoss, th.TukeyLoss])
@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("mode", ["unroll", "implicit"])
@pytest.mark.parametrize("marker", [1.5e19, 1e30])
def test_an_outlier_whose_square_overflows_leaves_the_gradients_as_they_are_without_it(loss, native, mode, marker):
    x, of_y, of_radius = _robust_mean(loss, [0.1, -0.2, 0.3], native, mode)
    expected = x, torch.cat([of_y, torch.zeros(1)]), of_radius
    torch.testing.assert_close(_robust_mean(loss, [0.1, -0.2, 0.3, marker], native, mode), expected)


def test_the_gradient_in_the_tail_of_a_welsch_loss_keeps_its_digits():
    y, objective = torch.tensor([[6.0]], dtype=torch.float64, requires_grad=True), th.Objective(torch.float64)
    error = th.Difference(th.Vector(1, dtype=y.dtype), th.Vector(tensor=y), th.ScaleCostWeight(1.0))
    objective.add(th.RobustCostFunction(error, th.WelschLoss, 0.0))
    torch.testing.assert_close(
        torch.autograd.grad(objective.error_metric(), y)[0], y * (-y * y).exp(), rtol=1e-12, atol=0
    )
