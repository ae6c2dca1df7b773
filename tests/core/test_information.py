"""Weights that are zero or singular, and weights made from information."""

import math
import pickle

import pytest
import torch

import solver as th

F32, F64 = torch.float32, torch.float64
DIAGONAL, MATRIX = th.DiagonalCostWeight.from_information, th.MatrixCostWeight.from_information
TARGET, START = [[2.0, 0.5, 1.5]], [[0.5, 0.1, -0.2]]


def layer_for(weight, dtype, native=True, target=TARGET, prior=True, optimizer=th.GaussNewton, iterations=2):
    x, objective = th.Vector(tensor=torch.tensor(START, dtype=dtype), name="x"), th.Objective(dtype, native=native)
    y = th.Variable(torch.tensor(target, dtype=dtype), "y")
    objective.add(th.AutoDiffCostFunction([x], lambda x, y: x[0].tensor.exp() - y[0].tensor, 3, weight, [y]))
    if prior:
        objective.add(th.Difference(x, th.Vector(3, dtype=dtype), th.ScaleCostWeight(1.0)))
    return th.TheseusLayer(optimizer(objective, max_iterations=iterations))


def gauss_newton(information, iterations):
    """The same problem by its normal equations, which take no root."""
    x, information = torch.tensor(START[0], dtype=F64), (information + information.T).double() / 2
    for _ in range(iterations):
        J, e = x.exp().diag(), x.exp() - torch.tensor(TARGET[0], dtype=F64)
        x = x - torch.linalg.solve(J.T @ information @ J + torch.eye(3), J.T @ information @ e + x)
    return x


def singular(rank, dtype):
    root = torch.randn(3, rank, dtype=dtype)
    return root @ root.T


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize(("mode", "iterations"), [("unroll", 2), ("implicit", 40)])
def test_singular_information_has_the_gradient_of_the_normal_equations(native, dtype, mode, iterations):
    diagonals = [torch.tensor(c, dtype=dtype) for c in ([1, 0, 2], [0, 0, 0])]
    cases = [(DIAGONAL, c) for c in diagonals] + [(MATRIX, c.diag()) for c in diagonals]
    for make, value in cases + [(MATRIX, singular(rank, dtype)) for rank in (1, 2)]:
        value = value.clone().requires_grad_()
        layer = layer_for(make(value), dtype, native, iterations=iterations)
        layer.optimizer.set_params(rel_err_tolerance=0)
        found = layer(None, {"backward_mode": mode})[0]["x"][0]
        expected = gauss_newton(value.diag() if make is DIAGONAL else value, iterations).to(dtype)
        results = [(x, *torch.autograd.grad(x.sin().sum(), value)) for x in (found, expected)]
        torch.testing.assert_close(*results, atol=1e-4 if dtype is F32 else 1e-9, rtol=0)
        assert not native or "eager" not in layer.optimizer.explain()


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("mode", ["unroll", "implicit"])
def test_unknown_with_no_information_is_untouched(dtype, mode):
    c = torch.tensor([1, 0, 2], dtype=dtype, requires_grad=True)
    layer = layer_for(DIAGONAL(c), dtype, prior=False, optimizer=th.LevenbergMarquardt, iterations=20)
    x = layer(None, {"backward_mode": mode})[0]["x"]
    torch.testing.assert_close(x[0], torch.tensor([math.log(2), 0.1, math.log(1.5)], dtype=dtype))
    assert torch.autograd.grad(x.sum(), c)[0].isfinite().all()
    with pytest.raises(RuntimeError, match="no residual depends on coordinate 1"):
        layer_for(DIAGONAL(c), dtype, prior=False)()


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("size", [2, 3, 6])
def test_matrices_that_are_semidefinite_up_to_round_off_are_accepted(dtype, size):
    for rank in range(1, size):
        factor = torch.randn(500, size, size - rank, dtype=dtype) * torch.randn(500, size, 1, dtype=dtype).mul(3).exp()
        null, root = torch.linalg.qr(factor).Q, torch.randn(500, size, rank, dtype=dtype)
        for information in (torch.eye(size, dtype=dtype) - null @ null.mT, root @ root.mT):
            found = MATRIX(information).matrix.tensor
            gap = (found.mT @ found - information).abs().amax((1, 2)) / information.diagonal(0, 1, 2).sum(1)
            assert gap.max() < (1e-5 if dtype is F32 else 1e-12)


def test_small_information_beside_large_is_kept():
    information = torch.tensor([1e12, 0, 1e-12], dtype=F64)
    found = MATRIX(information.diag()).matrix.tensor[0]
    torch.testing.assert_close((found.T @ found).diagonal(), information, atol=0, rtol=1e-14)


@pytest.mark.parametrize(
    "make",
    [th.DiagonalCostWeight, DIAGONAL, lambda c: MATRIX(c.diag_embed())],
)
@pytest.mark.parametrize("entries", [[1.0, 0.0, 1.0], [0.0, 0.0, 0.0]])
def test_zero_weight_hides_nan(native, make, entries):
    def solved(missing):
        c = torch.tensor([entries], dtype=F64, requires_grad=True)
        layer = layer_for(make(c), F64, native, [[2.0, missing, 1.5]])
        x = layer()[0]["x"]
        slope = torch.autograd.grad(x.sum(), c)[0]
        jacobians, error = next(iter(layer.objective)).weighted_jacobians_error()
        assert slope.isfinite().all() and error.isfinite().all() and jacobians[0].isfinite().all()
        return x, slope * c

    for missing in (math.nan, math.inf, torch.finfo(F64).max):
        torch.testing.assert_close(solved(missing), solved(7.0))
    with pytest.raises(RuntimeError, match="'y' holds NaN"):
        layer_for(make(torch.tensor([[0.0, 1.0, 1.0]], dtype=F64)), F64, native, [[2.0, math.nan, 1.5]])()


@pytest.mark.parametrize(
    ("make", "good", "fault"),
    [(DIAGONAL, torch.ones(1, 3), "negative"), (MATRIX, torch.eye(3)[None], "not positive semidefinite")],
)
def test_information_is_judged_when_it_is_used(make, good, fault):
    with pytest.raises(ValueError, match=fault):
        make(-good)
    weight = pickle.loads(pickle.dumps(make(th.Variable(-good, "c"))))
    layer = layer_for(weight, F32)
    with pytest.raises(RuntimeError, match=f"its input 'c' is {fault}"):
        layer()
    torch.testing.assert_close(layer({"c": good})[0]["x"][0], gauss_newton(torch.eye(3), 2).float())


@pytest.mark.parametrize("loss", [th.HuberLoss, th.CauchyLoss, th.WelschLoss, th.TukeyLoss, th.GemanMcClureLoss])
@pytest.mark.parametrize("log_radius", [60.0, 100.0, math.inf])
def test_huge_radius_is_plain_least_squares(native, loss, log_radius):
    x, objective = th.Vector(1, name="x"), th.Objective(native=native)
    y = torch.tensor([1.0, 2.0, 60.0], requires_grad=True)
    cost = th.AutoDiffCostFunction([x], lambda x, _: x[0].tensor - y, 3)
    robust = th.GNCRobustCostFunction if loss is th.GemanMcClureLoss else th.RobustCostFunction
    objective.add(robust(cost, loss, log_radius, *[1.0] * (loss is th.GemanMcClureLoss)))
    found = th.TheseusLayer(th.LevenbergMarquardt(objective))(None, {"backward_mode": "implicit"})[0]["x"]
    assert found.item() == pytest.approx(21, rel=1e-4)
    torch.testing.assert_close(torch.autograd.grad(found, y)[0], torch.full((3,), 1 / 3))


@pytest.mark.parametrize(
    "loss", [th.HuberLoss, th.CauchyLoss, th.WelschLoss, th.TukeyLoss, th.GemanMcClureLoss, th.BarronLoss]
)
@pytest.mark.parametrize("scale", [1e-12, 1e-9, 1e12])
def test_a_float32_loss_acts_alike_in_any_unit(native, loss, scale):
    def fit(scale, dtype):
        y = torch.tensor([[1.0, 1.1, 0.8, 1.3, 0.95, 4.0, 5.0]], dtype=dtype, requires_grad=True)
        log_radius = torch.tensor([[2 * math.log(0.5 * scale)]], dtype=dtype, requires_grad=True)
        x, objective = th.Vector(tensor=torch.ones(1, 1, dtype=dtype), name="x"), th.Objective(dtype, native=native)
        cost = th.AutoDiffCostFunction([x], lambda x, _: scale * (x[0].tensor - y), 7)
        gnc = issubclass(loss, th.GNCRobustLoss)
        robust = th.GNCRobustCostFunction if gnc else th.RobustCostFunction
        objective.add(robust(cost, loss, th.Variable(log_radius), *[1.0] * gnc, flatten_dims=True))
        found = th.TheseusLayer(th.LevenbergMarquardt(objective))(None, {"backward_mode": "implicit"})[0]["x"]
        return torch.cat([found, *torch.autograd.grad(found, [y, log_radius])], 1).double()

    torch.testing.assert_close(fit(scale, F32), fit(1, torch.float64), atol=2e-3, rtol=0)


@pytest.mark.parametrize("loss", [th.HuberLoss, th.CauchyLoss, th.WelschLoss, th.TukeyLoss])
def test_tiny_squares_survive_an_infinite_radius(loss):
    squares = torch.logspace(-30, 0, 31)
    torch.testing.assert_close(loss.evaluate(squares, torch.tensor(math.inf)), squares, rtol=1e-6, atol=0)
