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
