"""Checkpoints, function transforms and interrupts: right, or refused in our own words."""

import contextlib
import itertools
import sys

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import solver as th

ONE = torch.ones(1, 1, dtype=torch.float64)


def make_layer(native=True):
    def residual(x, a):
        return torch.cat([x[0].tensor ** 2 - a[0].tensor, x[0].tensor - 3], 1)

    objective = th.Objective(ONE.dtype, native=native)
    objective.add(
        th.AutoDiffCostFunction([th.Vector(tensor=ONE, name="x")], residual, 2, None, [th.Variable(ONE, "a")])
    )
    return th.TheseusLayer(th.LevenbergMarquardt(objective, max_iterations=1))


def through_optimizer(layer, inputs):
    layer.objective.update(inputs)
    layer.optimizer.optimize()
    return layer.objective.optim_vars["x"].tensor


def through_layer(layer, inputs):
    return layer(inputs)[0]["x"]


def gradient(program, reentrant):
    a = ONE.clone().requires_grad_()
    wrap = (lambda f, *x: f(*x)) if reentrant is None else lambda f, *x: checkpoint(f, *x, use_reentrant=reentrant)
    program(wrap, make_layer(), a).sum().backward()
    return a.grad


def chained(wrap, layer, a):
    def twice(x, a):
        return through_layer(layer, {"x": through_layer(layer, {"x": x, "a": a}), "a": 2 * a})

    return wrap(twice, wrap(twice, a + 1, a), a)


RIGHT = {
    "start given": lambda wrap, layer, a: wrap(lambda a: through_layer(layer, {"x": ONE, "a": a}), a),
    "start updated": lambda wrap, layer, a: wrap(lambda a: through_optimizer(layer, {"x": ONE, "a": a}), a),
    "layer built within": lambda wrap, _, a: wrap(lambda a: through_layer(make_layer(), {"a": a}), a),
    "chained": chained,
}
REFUSED = {
    "stored start": lambda wrap, layer, a: wrap(lambda a: through_layer(layer, {"a": a * 1}), a),
    "no layer": lambda wrap, layer, a: wrap(lambda a: through_optimizer(layer, {"a": a * 1}), a),
    "stored data": lambda wrap, layer, a: (
        wrap(lambda a: through_layer(layer, {"x": a}), a) + through_layer(layer, {"x": ONE, "a": 5 * ONE}).detach()
    ),
}


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("case", RIGHT)
def test_checkpoint_that_repeats_the_solve_is_right(case, reentrant):
    torch.testing.assert_close(gradient(RIGHT[case], reentrant), gradient(RIGHT[case], None))


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("case", REFUSED)
def test_checkpoint_that_would_solve_another_problem_is_refused(case, reentrant):
    with pytest.raises(RuntimeError, match="checkpoint, but .*'[xa]'.* pass the start"):
        gradient(REFUSED[case], reentrant)


@pytest.mark.parametrize("size", [3, 8])
@pytest.mark.parametrize("mode", ["unroll", "implicit", "truncated"])
def test_checkpoint_repeats_an_eager_solve_only_in_the_backward_pass(mode, size):
    def residual(x, a):
        return torch.cat([a[0].tensor * x[0].tensor + (x[0].tensor @ matrix).tanh() - 1, x[0].tensor], 1)

    def function(a):
        runs.append(1)
        for data in (a, 3 * a):
            layer({"x": 0 * a.detach(), "a": data}, {"backward_mode": mode, "backward_num_iterations": 2})
        return objective.error_metric().sum() + layer.optimizer.covariance("x").sum()

    a, matrix = (torch.randn(n, size, dtype=ONE.dtype, requires_grad=True) for n in (2, size))
    objective, x, runs = th.Objective(ONE.dtype, native=False), th.Vector(size, name="x", dtype=ONE.dtype), []
    objective.add(th.AutoDiffCostFunction([x], residual, 2 * size, None, [th.Variable(a.detach(), "a")]))
    layer = th.TheseusLayer(th.LevenbergMarquardt(objective, max_iterations=4))
    found = checkpoint(function, a, use_reentrant=False)
    assert len(runs) == 1
    found = found, *torch.autograd.grad(found, (a, matrix))
    assert len(runs) == 2
    torch.testing.assert_close(found, (expected := function(a), *torch.autograd.grad(expected, (a, matrix))))


def test_hooks_still_get_what_an_eager_residual_saves():
    def residual(x, _):
        return (x[0].tensor * torch.ones(1, 37, dtype=ONE.dtype) * a).tanh().sum(1, keepdim=True) - 9

    a, objective, shapes = ONE.clone().requires_grad_(), th.Objective(ONE.dtype, native=False), []
    objective.add(th.AutoDiffCostFunction([th.Vector(tensor=0 * ONE)], residual, 1))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: shapes.append(x.shape) or x.detach(), lambda x: x):
        th.GaussNewton(objective).optimize()
    assert any(37 in shape for shape in shapes)


@pytest.mark.filterwarnings("error")
def test_a_covariance_warns_if_its_gradient_would_lack_the_solutions():
    a, x, objective = ONE.clone().requires_grad_(), th.Vector(tensor=ONE, name="x"), th.Objective(ONE.dtype)
    objective.add(th.AutoDiffCostFunction([x], lambda x, _: a * x[0].tensor ** 2 - 3, 1))
    solution = through_layer(layer := th.TheseusLayer(th.GaussNewton(objective)), {})
    layer.optimizer.covariance("x").backward(retain_graph=True)
    solution.backward()
    late = layer.optimizer.covariance("x")
    with pytest.warns(RuntimeWarning, match="takes the solution for a constant"):
        late.backward()


@pytest.mark.parametrize("mode", ["unroll", "implicit", "dlm"])
@pytest.mark.filterwarnings("ignore:backward_mode='dlm'")
def test_transforms_are_refused_with_advice_that_works(native, mode):
    layer = make_layer(native)

    def solve(a):
        return layer({"a": a, "x": ONE}, {"backward_mode": mode})[0]["x"].sum()

    expected = torch.autograd.functional.jacobian(solve, ONE)
    for function in (solve, lambda a: layer.objective.error_metric({"a": a}).sum()):
        for transform in (torch.func.grad, torch.func.jacrev, torch.func.jacfwd, torch.func.hessian):
            with pytest.raises(NotImplementedError, match="torch.func do not pass through a solve"):
                transform(function)(ONE)
        with pytest.raises(NotImplementedError, match="batch axis"):
            torch.vmap(function)(ONE[None])
    with pytest.raises(NotImplementedError, match="Leave out vectorize=True"):
        torch.autograd.functional.jacobian(solve, ONE, vectorize=True)
    result = solve(a := ONE.clone().requires_grad_())
    with pytest.raises(NotImplementedError, match="outside vmap"):
        torch.vmap(lambda v: torch.autograd.grad(result, a, v))(ONE[0])
    assert torch.equal(torch.autograd.functional.jacobian(solve, ONE), expected)


@pytest.mark.parametrize("context", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
def test_interrupt_leaves_the_grad_mode_alone(native, context):
    """Python takes a signal as a function starts. It does harm where the grad mode is about to be restored."""
    layer, a = make_layer(native), ONE.clone().requires_grad_()

    def solve():
        return layer({"a": a, "x": ONE}, {"backward_mode": "implicit"})[0]["x"]

    def interrupted(place):
        calls = itertools.count()

        def trace(frame, event, argument):
            if frame.f_code.co_name == "__exit__" and "grad_mode" in frame.f_code.co_filename and next(calls) == place:
                raise KeyboardInterrupt

        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            solve()
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(previous)
        return False

    expected = solve()
    with context():
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        for place in itertools.takewhile(interrupted, itertools.count()):
            assert (torch.is_grad_enabled(), torch.is_inference_mode_enabled()) == modes, place
    assert place > 0 and torch.equal(solve(), expected)
