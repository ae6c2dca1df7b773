"""Derivatives that exist are found on both paths, although the chain rule meets 0 × ∞. Those that do not, are not."""

import pytest
import torch

import solver as th
from tests.problems import F64, tensor, vector_problem

# Each is constant in its parameters at t = 0.
AT_ZERO = {
    "root": lambda t, a, k, n: a * (k * t).sqrt() + n,
    "power": lambda t, a, k, n: a * (k * t) ** 0.3 + n * (t / k) ** 1.5,
    "dose response": lambda t, a, k, n: a / (1 + (t / k) ** n),
    "inverted dose response": lambda t, a, k, n: a / (1 + (k / t) ** n),
    "logarithmic dose": lambda t, a, k, n: a / (1 + 10 ** ((t.log10() - k) * n)),
    "stretched exponential": lambda t, a, k, n: a * torch.exp(-((t / k) ** n)),
    "Chapman-Richards": lambda t, a, k, n: a * (1 - torch.exp(-k * t)) ** n,
    "Arrhenius": lambda t, a, k, n: a * torch.exp(-k * n / t),
    "log-normal": lambda t, a, k, n: a * ((t.log() - k) / n).erf(),
    "nested": lambda t, a, k, n: (a * (k * t**n).sqrt()).sqrt(),
    "in place": lambda t, a, k, n: (k * t).mul_(a).sqrt_() + n,
    "matrix": lambda t, a, k, n: a * (torch.cat([k, n], 1) @ torch.stack([t, t * t])).sqrt(),
    "Poisson deviance": lambda t, a, k, n: torch.xlogy(t, t / (a * k)) + n,
    "arc": lambda t, a, k, n: a * (k * n * t / 4).cos().acos(),
}


def derivatives(model, t, start, native):
    """The Jacobian, the cost's Hessian, and the gradient of the Jacobian's sum."""
    start = start.clone().requires_grad_()
    objective = vector_problem(lambda p: model(t, *p.split(1, 1)) - 0.3, start, len(t), native)
    jacobian = th.DenseLinearization(objective).A
    with objective._evaluating() as (_, problem, values), torch.no_grad():
        hessian = problem.hessian(values).blocks[0]
    assert problem.native == native
    return jacobian, hessian[:, 0].to(t.dtype), torch.autograd.grad(jacobian.sum(), start)[0]


def reference(model, t, start):
    def residual(p):
        return (model(t, *p.split(1, 1)) - 0.3)[0]

    def jacobian(p):
        return torch.autograd.functional.jacobian(residual, p, create_graph=True)[:, 0]

    hessian = torch.autograd.functional.hessian(lambda p: residual(p).square().sum() / 2, start)[0, :, 0]
    return jacobian(start)[None], hessian[None], torch.autograd.functional.jacobian(lambda p: jacobian(p).sum(), start)


@pytest.mark.parametrize("samples", [3, 8], ids=["by rows", "by columns"])
@pytest.mark.parametrize("name", AT_ZERO)
def test_a_sample_at_zero(native, name, samples):
    """The limit as the sample approaches zero."""
    t, start = torch.linspace(0, 2, samples, dtype=F64), tensor([[2.0, 1.5, 1.0 if samples == 3 else 0.7]])
    near = t.clone()
    near[0] = 1e-6 if name in ("Chapman-Richards", "arc") else 1e-40
    tolerance = 0.03 if name in ("Chapman-Richards", "arc") else 1e-3 if name == "nested" else 1e-8
    expected = reference(AT_ZERO[name], near, start)
    torch.testing.assert_close(derivatives(AT_ZERO[name], t, start, native), expected, atol=tolerance, rtol=0)


OVERFLOWING = {
    "logistic": lambda t, a, k, mid: a / (1 + torch.exp(-k * (t - mid))),
    "growth": lambda t, a, k, mid: a / (1 + a * torch.exp(k * (mid - t))),
    "Richards": lambda t, a, k, mid: a * (1 + torch.exp(-k * (t - mid))) ** (-1 / a),
    "Gompertz": lambda t, a, k, mid: a * torch.exp(-torch.exp(-k * (t - mid))),
    "soliton": lambda t, a, k, mid: a / torch.cosh(k * (t - mid)) ** 2,
}


@pytest.mark.parametrize("name", OVERFLOWING)
def test_a_tail_that_overflows(native, name):
    """In float32, against float64, in which nothing overflows."""
    t, start = torch.linspace(0, 300, 101), torch.tensor([[2.0, 1, 150.5]])
    expected = [x.float() for x in reference(OVERFLOWING[name], t.double(), start.double())]
    torch.testing.assert_close(list(derivatives(OVERFLOWING[name], t, start, native)), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sqrt(),
        lambda x: x.sqrt() * x.sqrt(),
        lambda x: x.sqrt().cos(),
        lambda x: (x * x).sqrt(),
        lambda x: (x**2).sqrt(),
        lambda x: 1 / (1 + 2 / x),
        lambda x: (x * tensor([2.0])).sqrt() ** 2,
    ],
)
def test_an_unknown_at_a_pole_is_never_given_the_slope_zero(native, function, rows):
    objective = vector_problem(lambda x: (function(x) - 0.5).repeat(1, rows), [[0.0]], rows, native)
    assert not th.DenseLinearization(objective).A.isfinite().any()


def test_values_that_are_finite_in_torch():
    a, b = (x.contiguous() for x in torch.randn(50, 1, dtype=F64).expand(2, -1, -1))
    for function in (
        lambda a, b: (a * a - b * b).sqrt(),
        lambda a, b: (a * 0.1 + 0.3 == b * 0.1 + 0.3) + (a * a > b * b).double(),
        lambda a, b: torch.exp(-1 / (a - b)) + torch.exp(-1 / (b - a)),
    ):
        objective = vector_problem(lambda x, a, b, f=function: x + f(a, b), 0 * a, 1, data={"a": a, "b": b})
        assert torch.equal(objective.error(), function(a, b))


def test_a_step_onto_a_pole_at_a_bound_is_rejected(native):
    """The model is flat at a range of zero, and a zero slope there would pass for convergence."""
    h = torch.linspace(2, 30, 15, dtype=F64)

    def model(x):
        return x[:, 1:] * (1 - torch.exp(-3 * h / x[:, :1]))

    truth = torch.tensor([[3, 1.2]], dtype=F64)
    seen = model(truth)
    objective = vector_problem(lambda x: model(x) - seen, [[30.0, 1.2]], 15, native)
    objective.set_bounds("x", [0.0, 0], [30, 1.5])
    torch.testing.assert_close(th.TheseusLayer(th.LevenbergMarquardt(objective, max_iterations=50))()[0]["x"], truth)


@pytest.mark.parametrize("native", [True, False])
def test_a_masked_look_up_at_no_position(native):
    """Each depth's sample lies at x / depth in an image whose value is its own coordinate. One depth is a hole."""
    ramp, depth = torch.linspace(-1, 1, 5).expand(1, 1, 5, 5), torch.tensor([[1.0, 0.0, 2.0]])

    def residual(optim_vars, aux_vars):
        position = optim_vars[0].tensor / depth
        grid = torch.stack([position, position], dim=2)[None]
        found = torch.nn.functional.grid_sample(ramp, grid, align_corners=True)[0, 0]
        return torch.where(depth > 0, found - 0.3, 0)

    objective = th.Objective(native=native)
    objective.add(th.AutoDiffCostFunction([th.Vector(1, name="x")], residual, 3))
    assert th.TheseusLayer(th.LevenbergMarquardt(objective))()[0]["x"].item() == pytest.approx(
        0.3 * 1.5 / 1.25, abs=1e-4
    )
