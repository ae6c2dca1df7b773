"""Gradients through a solve equal plain torch's, however a custom Function's backward pass gets its values."""

import warnings

import pytest
import torch

import solver as th

F64 = torch.float64


def plain(x, a):
    return (x * a).exp()


def function(forward, backward):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, a):
            ctx.save_for_backward(x, a)
            ctx.x, ctx.a, ctx.y = x.detach(), a.detach(), forward(x, a)
            return ctx.y.clone()

        @staticmethod
        def backward(ctx, g):
            of_x, of_a = backward(ctx, g, *ctx.saved_tensors)
            return of_x.sum(1, keepdim=True), of_a

    return Custom.apply


def through_numpy(x):
    return torch.from_numpy(x.detach().numpy().copy())


def hinge(x, a):
    return (x * a).relu()


def of_hinge(ctx, g, x, a):
    mask = (ctx.y > 0).to(g.dtype)
    return g * mask * a, g * mask * x


# The function, its backward pass, and whether differences must stand in.
CASES = {
    "saved result": (plain, lambda c, g, x, a: (g * c.y * a, g * c.y * x), True),
    "saved Jacobian": (plain, lambda c, g, x, a: (g * (c.y * c.a), g * (c.y * c.x)), True),
    "NumPy": (plain, lambda c, g, x, a: (g * through_numpy(c.y * a), g * through_numpy(c.y * x)), True),
    "in a sum": (plain, lambda c, g, x, a: (g * (c.y + 0 * x) * a, g * (c.y + 0 * x) * x), True),
    "data alone": (torch.mul, lambda c, g, x, a: (g * c.a, g * x), True),
    "recomputed": (plain, lambda c, g, x, a: (g * plain(x, a) * a, g * plain(x, a) * x), False),
    "shape alone": (torch.mul, lambda c, g, x, a: ((g * a).expand_as(c.y), (g * x).type_as(c.y)), False),
    "mask": (hinge, of_hinge, False),
}


@pytest.mark.parametrize("mode", ["implicit", "unroll"])
@pytest.mark.parametrize("case", CASES)
def test_gradients_equal_plain_torchs(case, mode):
    forward, backward, by_differences = CASES[case]
    data, target = torch.rand(2, 6, dtype=F64) - 0.3, torch.rand(2, 6, dtype=F64) + 1

    def slopes(model):
        x, objective = th.Vector(1, name="x", dtype=F64), th.Objective(F64)
        given = [th.Variable(data, "a"), th.Variable(target)]
        cost = th.AutoDiffCostFunction([x], lambda x, d: model(x[0].tensor, d[0].tensor) - d[1].tensor, 6, None, given)
        objective.add(cost)
        layer = th.TheseusLayer(th.GaussNewton(objective, max_iterations=30, rel_err_tolerance=1e-14))
        with torch.no_grad():  # What is learned of a solve without gradients must not serve one with them.
            layer({"x": 0.5 + 0 * data[:, :1]})
        found = layer({"x": 0.5 + 0 * data[:, :1], "a": (a := data.clone().requires_grad_())}, {"backward_mode": mode})
        return torch.autograd.grad(found[0]["x"].sum() + layer.optimizer.covariance(x).sum(), a)[0]

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = slopes(function(forward, backward))
    torch.testing.assert_close(found, slopes(forward), rtol=1e-6, atol=1e-8)
    assert sum("without a second derivative" in str(w.message) for w in caught) == by_differences


def test_a_random_mask_is_a_constant():
    class Dropout(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mask = (torch.rand_like(x) > 0.5).to(x)
            return x * ctx.mask

        @staticmethod
        def backward(ctx, g):
            return g * ctx.mask

    objective = th.Objective(F64)
    objective.add(
        th.AutoDiffCostFunction([th.Vector(1, dtype=F64)], lambda x, _: Dropout.apply(x[0].tensor.expand(-1, 40)), 40)
    )
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", ".*draws random numbers")
        th.LevenbergMarquardt(objective).optimize()


@pytest.mark.parametrize("mode", ["implicit", "unroll"])
@pytest.mark.parametrize("model", [plain, torch.mul])
def test_an_error_in_torch_with_a_jacobian_from_numpy(model, mode):
    class Own(th.AutoDiffCostFunction):
        def jacobians(self):
            x, a = (through_numpy(v.tensor) for v in (self.optim_var_at(0), self.aux_var_at(0)))
            return [(a * plain(x, a) if model is plain else a)[..., None]], self.error()

    data, target = torch.rand(2, 6, dtype=F64), torch.rand(2, 6, dtype=F64) + 1

    def slopes(kind):
        x, objective = th.Vector(1, dtype=F64), th.Objective(F64)
        given = [th.Variable(a := data.clone().requires_grad_()), th.Variable(target)]
        objective.add(kind([x], lambda x, d: model(x[0].tensor, d[0].tensor) - d[1].tensor, 6, None, given))
        th.GaussNewton(objective, rel_err_tolerance=1e-14).optimize(backward_mode=mode)
        return torch.autograd.grad(x.tensor.sum(), a)[0]

    torch.testing.assert_close(slopes(Own), slopes(th.AutoDiffCostFunction), rtol=1e-6, atol=1e-8)
