"""Data of other dtypes, and complex residuals."""

import pytest
import torch

import solver as th
from tests.problems import F64, TIGHT, directional_check, tensor, vector_problem

GAIN, TARGET = (
    torch.tensor([1, 1j], dtype=torch.complex128),
    torch.tensor([[1, 3j], [2 + 1j, 6j]], dtype=torch.complex128),
)


def layer_of(objective):
    return th.TheseusLayer(th.LevenbergMarquardt(objective, max_iterations=30, **TIGHT))


@pytest.mark.parametrize("mode", ["unroll", "implicit"])
@pytest.mark.parametrize("batch", [2, 1100])
def test_integer_and_boolean_data(native, mode, batch):
    """x is the mean of the valid n·y."""
    n, valid = torch.randint(1, 5, (batch, 3), dtype=torch.int32), torch.rand(batch, 3) < torch.tensor([2, 0.5, 0.5])
    y = torch.randn(batch, 3, dtype=F64, requires_grad=True)
    data = {"n": torch.ones_like(n), "valid": torch.ones_like(valid), "y": y}
    objective = vector_problem(lambda x, n, m, y: torch.where(~m, 0, x - n * y), [[0.0]], 3, native, data)
    layer = layer_of(objective)
    x = layer({"n": n, "valid": valid}, {"backward_mode": mode})[0]["x"][:, 0]
    expected = (valid * n * y).sum(1) / valid.sum(1)
    torch.testing.assert_close(x, expected)
    torch.testing.assert_close(*(torch.autograd.grad(v.sum(), y)[0] for v in (x, expected)))
    assert ("native" if native else "eager") in layer.optimizer.explain()


@pytest.mark.parametrize("dtype", [torch.float32, F64])
def test_large_integers_are_exact(native, dtype):
    stamps = 1_700_000_000_000_000_001 + torch.tensor([[0, 3]])
    start = torch.zeros(1, 1, dtype=dtype)
    for residual in (lambda x, t: x - (t[:, 1:] - t[:, :1]), lambda x, t: x - 3 * (t[:, 1:] > t[:, :1])):
        assert vector_problem(residual, start, 1, native, {"t": stamps}).error().item() == -3


def test_converting_an_objective_keeps_the_kind_of_its_data():
    data = {"n": torch.tensor([[2]]), "m": torch.tensor([[True]]), "z": TARGET[:1]}
    layer = layer_of(vector_problem(lambda x, n, m, z: x - n * m * z.abs().sum(), [[0.0]], 1, data=data)).float()
    assert [layer.objective.aux_vars[name].dtype for name in data] == [torch.int64, torch.bool, torch.complex64]
    assert layer()[0]["x"].item() == pytest.approx(8)
    with pytest.raises(ValueError, match="'n' is torch.float32, but its variable is torch.int64"):
        layer({"n": torch.ones(1, 1)})


def test_like_costs_with_data_of_different_dtypes(native):
    def err_fn(optim_vars, aux_vars):
        return optim_vars[0].tensor - (aux_vars[0].tensor + aux_vars[0].tensor).float()

    objective = th.Objective(native=native)
    for dtype in (torch.bool, torch.int64, torch.float32):
        objective.add(
            th.AutoDiffCostFunction([th.Vector(1)], err_fn, 1, aux_vars=[th.Variable(torch.ones(1, 1, dtype=dtype))])
        )
    assert objective.error().tolist() == [[-1, -2, -2]]


def test_a_sentinel_is_masked_in_the_hessian_of_a_float32_objective(native):
    y = torch.tensor([[1.0, -999.9, 3.0]], requires_grad=True)
    objective = vector_problem(lambda x, y: (x - y) * (y != -999.9), torch.zeros(1, 1), 3, native, {"y": y})
    layer_of(objective)(None, {"backward_mode": "implicit"})[0]["x"].backward()
    torch.testing.assert_close(y.grad, torch.tensor([[0.5, 0, 0.5]]))


@pytest.mark.parametrize("mode", ["unroll", "implicit", "dlm"])
def test_lazily_negated_tensors_and_cotangents(native, mode):
    target, captured = TARGET[1:, :1].conj().imag.requires_grad_(), TARGET[1:, :1].conj().imag
    objective = vector_problem(lambda x, a: x - a - 2 * captured, [[0.0]], 1, native, {"a": target})
    x = layer_of(objective)(None, {"backward_mode": mode})[0]["x"]
    assert (x.item(), torch.autograd.grad(x, target, captured)[0].item()) == pytest.approx(
        (-3, -1), abs=0.1 if mode == "dlm" else 1e-6
    )


@pytest.mark.parametrize("dim", [2, 4], ids=["entries", "residuals"])
@pytest.mark.parametrize("autograd_mode", ["vmap", "numeric"])
def test_a_complex_entry_is_two_residuals(native, dim, autograd_mode):
    def solve(z):
        return layer({"z": torch.view_as_complex(z), "x": start}, {"backward_mode": "implicit"})[0]["x"]

    start, data = torch.zeros(2, 1, dtype=F64), {"z": TARGET}
    objective = vector_problem(lambda x, z: x * GAIN - z, start, dim, native, data, autograd_mode=autograd_mode)
    layer = layer_of(objective)
    torch.testing.assert_close(objective.error(), -torch.view_as_real(TARGET).flatten(1))
    torch.testing.assert_close(solve(torch.view_as_real(TARGET)), tensor([[2.0], [4.0]]))
    assert directional_check(solve, [torch.view_as_real(TARGET)]) < 1e-4 and objective.dim() == 4
    assert ("native" in layer.optimizer.explain()) == (native and autograd_mode == "vmap")
    (jacobian,), error = objective.cost_functions["fit"].jacobians()
    expected = GAIN if error.is_complex() else torch.view_as_real(GAIN).flatten()
    torch.testing.assert_close(jacobian[0, :, 0], expected)


def test_weights_and_losses_of_a_complex_residual(native):
    x, objective = th.Vector(1, name="x", dtype=F64), th.Objective(dtype=F64, native=native)
    weight = th.DiagonalCostWeight(tensor([[1.0, 2.0]]))
    cost = th.AutoDiffCostFunction([x], lambda x, _: x[0].tensor * GAIN - TARGET[:1], 2, weight)
    objective.add(robust := th.RobustCostFunction(cost, th.HuberLoss, 0.0))
    expected = (2 * 37**0.5 - 1) / 2
    assert objective.error_metric().item() == pytest.approx(expected)
    assert robust.weighted_error().square().sum().item() / 2 == pytest.approx(expected)
    assert layer_of(objective)()[0]["x"].item() == pytest.approx(13 / 5)


def test_the_multipliers_of_a_complex_constraint_start_the_next_solve():
    x, objective = th.Vector(2, dtype=F64), th.Objective(dtype=F64)
    objective.add(th.Difference(x, x.copy(), th.ScaleCostWeight(1.0)))
    objective.add_constraint(th.AutoDiffCostFunction([x], lambda x, _: x[0].tensor * GAIN - TARGET[:1], 2, name="c"))
    optimizer = th.LevenbergMarquardt(objective)
    info = optimizer.optimize(multipliers=optimizer.optimize().multipliers)
    torch.testing.assert_close(info.multipliers["c"][:, [0, 3]], tensor([[-1.0, -3.0]]))


@pytest.mark.parametrize(
    "feature",
    [
        lambda t: (t * 10).floor(),
        lambda t: (t / 0.1).long() % 2,
        lambda t: t - 0.2 >= 0.5,
        lambda t: (t * 5) % 1,
        lambda t: torch.arange(11.0).square()[(t * 10).long()],
        lambda t: (10 * t.clamp(max=0.1)).acos(),
    ],
    ids=["bins", "parity", "step", "sawtooth", "table", "domain"],
)
@pytest.mark.parametrize("offset", [0, 300], ids=["plain", "refined"])
def test_float32_data_on_the_edge_of_a_bin_stays_there_in_the_implicit_gradient(feature, offset):
    """The Hessian is computed in float64. The fit is linear, so its gradient is a row of the pseudoinverse."""
    t, y = (torch.arange(50) / 50)[None], torch.randn(1, 50, requires_grad=True)

    def residual(p, t, y):
        return p[:, :1] + p[:, 1:] * (feature(t) + offset) - y

    layer = th.TheseusLayer(
        th.LevenbergMarquardt(vector_problem(residual, torch.zeros(1, 2), 50, data={"t": t, "y": y}))
    )
    (gradient,) = torch.autograd.grad(layer(None, {"backward_mode": "implicit"})[0]["x"][0, 1], y)
    exact = torch.linalg.pinv(torch.stack([torch.ones(50), feature(t)[0].float()], 1).double())[1]
    assert "native" in layer.optimizer.explain() and (gradient[0] - exact).norm() < 1e-3 * exact.norm()


def test_large_integers_are_rounded_in_the_implicit_gradient_as_in_the_solve():
    stamps, y = 1_700_000_000 + 20 * torch.arange(50)[None], torch.randn(1, 50, requires_grad=True)

    def residual(p, stamps, y):
        return p[:, :1] + p[:, 1:] * (stamps.float() - 1.7e9) - y

    objective = vector_problem(residual, torch.zeros(1, 2), 50, data={"t": stamps, "y": y})
    slope = th.TheseusLayer(th.LevenbergMarquardt(objective))(None, {"backward_mode": "implicit"})[0]["x"][0, 1]
    exact = torch.linalg.pinv(torch.stack([torch.ones(50), stamps[0].float() - 1.7e9], 1).double())[1]
    assert (torch.autograd.grad(slope, y)[0][0] - exact).norm() < 1e-3 * exact.norm()


def test_a_masked_root_of_an_exponential_that_underflows_has_its_gradient():
    t, y = torch.linspace(0, 1, 20)[None].requires_grad_(), torch.randn(1, 20)

    def model(t):
        bell = (-150 * t * t).exp()
        return 1 + bell.sqrt() * (bell > 1e-3)

    objective = vector_problem(lambda p, t, y: p * model(t) - y, torch.zeros(1, 1), 20, data={"t": t, "y": y})
    found = th.TheseusLayer(th.LevenbergMarquardt(objective))(None, {"backward_mode": "implicit"})[0]["x"]
    exact = ((column := model(t.double())) * y).sum() / column.square().sum()
    torch.testing.assert_close(*[torch.autograd.grad(x.sum(), t)[0] for x in (found, exact)], atol=1e-4, rtol=1e-4)


def test_a_fixed_value_on_the_edge_of_a_domain_gives_no_nan():
    """10 · 0.7 is 7 in float32, and just below it in float64."""
    y = torch.ones(1, 1, requires_grad=True)

    def residual(x, y):
        return x[:, :1] * (7 + (10 * x[:, 1:].detach() - 7).sqrt()) - y

    objective = vector_problem(residual, torch.tensor([[0, 0.7]]), 1, data={"y": y})
    objective.fix("x", [1])
    with pytest.warns(UserWarning, match="uses JᵀJ"):
        x = th.TheseusLayer(th.LevenbergMarquardt(objective))(None, {"backward_mode": "implicit"})[0]["x"]
    assert torch.autograd.grad(x[0, 0], y)[0].item() == pytest.approx(1 / 7)
