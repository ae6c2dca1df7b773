"""Central differences find a step that suits each parameter of each batch element."""

import pytest
import torch

import solver as th

F32, F64 = torch.float32, torch.float64


def peak(t, p):
    return p[:, :1] * (-(((t - p[:, 1:2]) / p[:, 2:]) ** 2)).exp()


def grid(centre, width):
    return centre + width * torch.linspace(-3, 3, 13, dtype=F64)


CASES = {
    "X-ray line": (F32, peak, grid(5900, 2.5), [[100, 5899, 2.5], [1, 5901, 20]]),
    "second in Unix time": (F64, peak, grid(1.7e9, 1), [[3, 1.7e9, 1], [3, 1.7e9 + 1, 400]]),
    "nanosecond pulse": (F32, peak, grid(0, 1e-9), [[1, 0, 1e-9], [1, 1e-9, 2e-9]]),
    "decay": (F64, lambda t, p: (-t / p).exp(), grid(3e-9, 1e-9), [[1e-9], [1e-8]]),
    "cross section": (F64, lambda t, p: (-t * p).exp(), grid(3e22, 1e22), [[1e-22], [0]]),
    "odd at zero": (F32, lambda t, p: (t * p).sin(), grid(0, 1e9), [[0], [1e-9]]),
    "logarithm": (F64, lambda t, p: t * p.log(), grid(0, 1), [[1e-12], [1e12]]),
    "small offset beside large data": (F64, lambda t, p: 1e6 * t.cos() + t * p, grid(0, 1), [[0], [0.01]]),
    "the same in float32": (F32, lambda t, p: 1e3 * t.cos() + t * p, grid(0, 1), [[0], [0.1]]),
    "kink nearby": (F64, lambda t, p: 10 * t.cos() + t * (p - 1).abs(), grid(0, 1), [[1 - 1e-4], [1 + 1e-3]]),
    "ordinary": (F32, peak, grid(0, 1), [[1, 0, 1], [2, 1e-7, 3]]),
}


def cost_of(model, t, p, mode):
    return th.AutoDiffCostFunction(
        [th.Vector(tensor=p)], lambda x, _: model(t, x[0].tensor), len(t), autograd_mode=mode
    )


@pytest.mark.parametrize("case", CASES)
def test_numeric_jacobians_equal_autograd(case):
    dtype, model, t, p = CASES[case]
    t, p = t.to(dtype), torch.tensor(p, dtype=dtype)
    found, expected = (cost_of(model, t, p, mode).jacobians()[0][0] for mode in ("numeric", "vmap"))
    gap = (found - expected).abs().amax(1) / expected.abs().amax(1)
    assert gap.max() < (3e-3 if dtype is F32 else 1e-7)
    torch.testing.assert_close(cost_of(model, t, p[1:], "numeric").jacobians()[0][0], found[1:])


@pytest.mark.parametrize("mode", ["unroll", "implicit"])
@pytest.mark.parametrize(("origin", "unit"), [(0, 1e-9), (1e6, 1)])
def test_gradients_through_a_residual_outside_torch(mode, origin, unit):
    t, noise = grid(origin, unit), 0.05 * torch.randn(1, 13, dtype=F64)
    truth = torch.tensor([[1, origin, unit]], dtype=F64)

    def slope(autograd_mode):
        cut = torch.Tensor.detach if autograd_mode == "numeric" else torch.Tensor.clone
        y, objective = (peak(t, truth) + noise).requires_grad_(), th.Objective(F64)
        p = th.Vector(tensor=truth + 0.1 * truth[:, [0, 2, 2]], name="p")
        residual = lambda p, y: peak(t, cut(p[0].tensor)) - cut(y[0].tensor)  # noqa: E731
        objective.add(th.AutoDiffCostFunction([p], residual, 13, None, [th.Variable(y)], autograd_mode=autograd_mode))
        found = th.TheseusLayer(th.GaussNewton(objective, max_iterations=2 if mode == "unroll" else 8))(
            None, {"backward_mode": mode}
        )[0]["p"]
        return torch.autograd.grad(found[0, 1] / unit, y)[0]

    torch.testing.assert_close(slope("numeric"), slope("vmap"), atol=1e-4, rtol=0)


TIMES = grid(2, 2 / 3)


def decay(p):
    return p[:, :1] * (-p[:, 1:2] * TIMES.to(p.dtype)).exp() + p[:, 2:]


def slopes_of_decay(p):
    unit = (-p[:, 1:2] * TIMES.to(p.dtype)).exp()
    return torch.stack([unit, -p[:, :1] * TIMES.to(p.dtype) * unit, torch.ones_like(unit)], dim=2)


def outside(function, p):
    return torch.from_numpy(function(torch.from_numpy(p.detach().numpy())).numpy())


class Decay(torch.autograd.Function):
    @staticmethod
    def forward(ctx, p):
        ctx.save_for_backward(p)
        return outside(decay, p)

    @staticmethod
    def backward(ctx, cotangent):
        return (cotangent.detach()[..., None] * outside(slopes_of_decay, *ctx.saved_tensors)).sum(1)


class OwnJacobian(th.AutoDiffCostFunction):
    def jacobians(self):
        return [outside(slopes_of_decay, self.optim_var_at(0).tensor)], self.error()


WAYS = {
    "torch": (th.AutoDiffCostFunction, decay, "vmap"),
    "numeric": (th.AutoDiffCostFunction, lambda p: outside(decay, p), "numeric"),
    "own Jacobian": (OwnJacobian, lambda p: outside(decay, p), "vmap"),
    "custom Function": (th.AutoDiffCostFunction, Decay.apply, "vmap"),
}


@pytest.mark.filterwarnings("ignore:.*without a second derivative")
@pytest.mark.parametrize("loss", [None, th.CauchyLoss])
@pytest.mark.parametrize("way", list(WAYS)[1:])
@pytest.mark.parametrize(("dtype", "unit"), [(F64, 1e-8), (F64, 1), (F64, 1e10), (F32, 1), (F32, 1e5)])
def test_an_implicit_gradient_by_differences_does_not_depend_on_units(dtype, unit, way, loss):
    """The baseline is near zero, so its own size says nothing of the step that it needs."""
    data = decay(torch.tensor([[1.0, 1, 0]], dtype=F64)) + 0.01 * torch.randn(4, 13, dtype=F64)

    def slope(way, dtype, unit):
        (kind, model, mode), y = WAYS[way], data.clone().requires_grad_()
        p = th.Vector(tensor=torch.tensor([[0.9 * unit, 1.1, 0.01 * unit]], dtype=dtype), name="p")
        residual, given = lambda p, y: model(p[0].tensor) - y[0].tensor, [th.Variable((y * unit).to(dtype))]
        weight = th.ScaleCostWeight(torch.tensor(1 / unit, dtype=dtype))
        cost, objective = kind([p], residual, 13, weight, given, autograd_mode=mode), th.Objective(dtype)
        objective.add(th.RobustCostFunction(cost, loss, -7.0, flatten_dims=True) if loss else cost)
        optimizer = th.LevenbergMarquardt(objective, max_iterations=60, rel_err_tolerance=1e-13)
        found, info = th.TheseusLayer(optimizer)(None, {"backward_mode": "implicit"})
        assert not info.gauss_newton_fallback.any()
        return torch.autograd.grad(found["p"][:, 1].sum(), y)[0]

    found, expected = slope(way, dtype, unit), slope("torch", F64, 1)
    assert ((found - expected).norm(dim=1) / expected.norm(dim=1)).max() < (1e-2 if dtype is F32 else 1e-5)


def test_a_step_grows_only_within_the_functions_domain():
    def model(t, p):
        if ((p < 0) | (p > 1)).any():
            raise ValueError("not a fraction")
        return 1e7 + t * p

    found = cost_of(model, TIMES, torch.tensor([[0.4]], dtype=F64), "numeric").jacobians()[0][0]
    torch.testing.assert_close(found.flatten(), TIMES, rtol=0, atol=1e-6)


@pytest.mark.parametrize("baseline", [6e4, 1e5, 5e6])
def test_a_large_baseline_does_not_take_the_hessians_steps_across_kinks(baseline):
    def stick(p):
        return p[:, :1] * (TIMES - p[:, 1:2]).relu() + p[:, 2:]

    class Stick(th.AutoDiffCostFunction):
        def jacobians(self):
            p = torch.from_numpy(self.optim_var_at(0).tensor.detach().numpy())
            beyond = TIMES - p[:, 1:2]
            return [torch.stack([beyond.relu(), -p[:, :1] * (beyond > 0), torch.ones_like(beyond)], 2)], self.error()

    start = torch.tensor([[1, 1.85, baseline]], dtype=F64)
    data = stick(start) + 0.02 * torch.randn(30, 13, dtype=F64)

    def slope(kind):
        p, y, objective = th.Vector(tensor=start, name="p"), data.clone().requires_grad_(), th.Objective(F64)
        objective.add(kind([p], lambda p, y: stick(p[0].tensor) - y[0].tensor, 13, None, [th.Variable(y)]))
        found = th.TheseusLayer(th.LevenbergMarquardt(objective))(None, {"backward_mode": "implicit"})[0]["p"]
        return torch.autograd.grad(found[:, 1].sum(), y)[0]

    torch.testing.assert_close(slope(Stick), slope(th.AutoDiffCostFunction), rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    "model",
    [
        lambda p: 1.7e9 + p[:, :1] + p[:, 1:] * TIMES,
        lambda p: (1 + p[:, :1].float() + (1 + p[:, 1:].float()) * TIMES.float()).double(),
        lambda p: (p[:, :1] + p[:, 1:] * TIMES).round(decimals=6),
    ],
    ids=["large", "float32 inside", "printed"],
)
def test_a_start_at_zero_is_left_though_the_first_step_changes_nothing(model):
    truth, objective = torch.tensor([[2, 0.5]], dtype=F64), th.Objective(F64)
    p, y = th.Vector(2, dtype=F64), model(truth)
    objective.add(th.AutoDiffCostFunction([p], lambda p, _: model(p[0].tensor) - y, 13, autograd_mode="numeric"))
    th.LevenbergMarquardt(objective).optimize()
    torch.testing.assert_close(p.tensor, truth, rtol=0, atol=1e-5)


@pytest.mark.parametrize(("dtype", "band", "beside"), [(F64, 1e-4, 1), (F64, 0.01, 1e4), (F32, 0.5, 1e3)])
def test_a_dead_zone_has_no_slope(dtype, band, beside):
    def model(t, p):
        return torch.nn.functional.softshrink(p, band) + t

    cost = cost_of(model, torch.tensor([0, beside], dtype=dtype), torch.zeros(1, 1, dtype=dtype), "numeric")
    assert not cost.jacobians()[0][0].any()
