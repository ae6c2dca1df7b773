"""Compiling and running programs."""

import weakref

import numpy as np
import pytest
import torch

from solver._program import lower, record
from solver.lie import se3
from tests.program.compare import masked_products, needs_extension, random, run_once, special_values, trace_of

pytestmark = needs_extension


def model(x, w, s):
    return (x * w).sin() * s + x.flip(0) ** 2, (x @ w).exp()


@pytest.fixture(scope="module")
def program():
    trace = lower(record(model, [random(5), random(5), random()]))
    return trace.compile(trace.outputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("batch", "count"), [(1, 1), (3, 1), (1, 5), (2, 9), (7, 33), (0, 3), (2, 0)])
def test_operands_are_indexed_shared_or_taken_in_turn(program, batch, count, dtype):
    x, w = random(batch, 5, 4, dtype=dtype).mT, random(1, count, 5, seed=1, dtype=dtype)
    s, index = random(batch, 1, seed=2, dtype=dtype), (torch.arange(2 * count) * 3 // 2 % 4)[::2]
    first, second = program([x, w, s], [index, None, None], batch, count)
    torch.testing.assert_close(first, (x[:, index] * w).sin() * s[..., None] + x[:, index].flip(-1) ** 2)
    torch.testing.assert_close(second, (x[:, index] * w).sum(-1).exp())


def test_gradients_of_every_order(program):
    index = torch.tensor([1, 1, 0])
    operands = [(random(*shape) / 2).requires_grad_() for shape in [(2, 3, 5), (1, 3, 5), (2, 1)]]

    def run(*operands):
        return program(operands, [index, None, None], 2, 3)

    def gradient(*operands):
        return torch.autograd.grad(run(*operands)[0].square().sum(), operands, create_graph=True)

    assert torch.autograd.gradcheck(run, operands)
    assert torch.autograd.gradgradcheck(run, operands)
    assert torch.autograd.gradgradcheck(gradient, operands, fast_mode=True)
    assert torch.autograd.gradcheck(lambda w: run(operands[0].detach(), w, operands[2].detach())[1], operands[1])


def test_stop_gradients_survive_substitution_and_differentiation():
    trace = trace_of(lambda delta, x: (x + delta).detach() * (x + delta) ** 3, random(), random())
    program = trace.compile([trace.jacobian(trace.outputs[0], trace.inputs[0])], zero=0)
    x = torch.tensor(2.0, requires_grad=True)
    slope = run_once(program, x)[0].sum()
    (second,) = torch.autograd.grad(slope, x, create_graph=True)
    assert (slope.item(), second.item(), torch.autograd.grad(second, x)[0].item()) == (3 * 2 * 4, 6 * 2 * 2, 6 * 2)


def between(delta, a, b, measured):
    a, b = se3.compose(a, se3.exp(delta[:6])), se3.compose(b, se3.exp(delta[6:]))
    return se3.log(se3.between(measured, se3.between(a, b)))


def test_the_pose_graph_program_is_right_and_small():
    delta, poses = torch.zeros(12, dtype=torch.float64), se3.exp(random(3, 6))
    trace = trace_of(between, delta, *poses)
    residual, tangent = trace.outputs[0], trace.inputs[0]
    jacobian = trace.jacobian(residual, tangent)
    program = trace.compile([residual, jacobian], zero=0)
    assert program.size < 1500
    assert program.code.registers < 128
    expected = torch.autograd.functional.jacobian(lambda delta: between(delta, *poses), delta)
    torch.testing.assert_close(run_once(program, *poses)[1], expected, rtol=1e-12, atol=1e-12)
    assert np.array_equal(program.is_zero(1), expected == 0)

    curvature = trace.compile(
        [trace.jacobian(trace.jacobian(trace.multiply(residual, residual)[0], tangent), tangent)], 0
    )
    expected = torch.autograd.functional.hessian(lambda delta: between(delta, *poses)[0] ** 2, delta)
    torch.testing.assert_close(run_once(curvature, *poses)[0], expected, rtol=1e-11, atol=1e-11)


def test_a_long_curve_fit_needs_few_registers():
    p, t, y = random(3), random(1000, seed=1), random(1000, seed=2)
    trace = trace_of(lambda p, t, y: p[0] * (p[1] * t).exp() + p[2] - y, p, t, y)
    program = trace.compile([trace.outputs[0], trace.jacobian(trace.outputs[0], trace.inputs[0])])
    assert program.code.registers < 64  # One output at a time would take over 1,000.
    growth = (p[1] * t).exp()
    torch.testing.assert_close(run_once(program, p, t, y)[1], torch.stack([growth, p[0] * t * growth, t**0], 1))


def test_the_hessian_of_a_long_fit_needs_few_registers_and_keeps_its_digits():
    def cost(p, t, y):
        return (p[0] * (p[1] * t).exp() + p[2] - y).square().sum()

    inputs = random(3), random(2000, seed=1), random(2000, seed=2)
    trace = trace_of(cost, *[x.float() for x in inputs])
    program = trace.compile([trace.jacobian(trace.jacobian(trace.outputs[0], trace.inputs[0]), trace.inputs[0])])
    assert program.code.registers < 500  # With each entry summed in one chain it would take several for each point.
    expected = torch.autograd.functional.hessian(lambda p: cost(p, *inputs[1:]), inputs[0])
    found = run_once(program, *[x.float() for x in inputs])[0]
    torch.testing.assert_close(found.double(), expected, rtol=5e-7, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_masked_product_is_fused_with_its_sign_and_its_sum(dtype):
    (program, in_torch), x = masked_products(), special_values(dtype)
    assert program.size == 5 + 6 + 6  # One instruction for each input, result and output.
    torch.testing.assert_close(program([x], [None], *x.shape[:2])[0], in_torch(x), equal_nan=True)


def test_a_trace_is_weakly_referenceable():
    trace = trace_of(torch.sin, random(2))
    assert weakref.WeakKeyDictionary({trace: 1})[trace_of(torch.sin, random(2, seed=1))] == 1


@pytest.mark.parametrize(
    ("x", "index", "message"),
    [
        (torch.ones(2, 4, 5), torch.tensor([0, 4, 1]), "index holds 4"),
        (torch.ones(2, 4, 5), torch.tensor([0, -1, 1]), "index holds -1"),
        (torch.ones(2, 4, 5), torch.tensor([0, 1]), "holds 2 values, not 3"),
        (torch.ones(2, 4, 5), torch.tensor([0, 1, 2], dtype=torch.int32), "dtype"),
        (torch.ones(2, 4, 5), None, "4 rows, not 1 or 3"),
        (torch.ones(3, 3, 5), None, "batch size 3"),
        (torch.ones(2, 3, 4), None, "5 values in each row"),
        (torch.ones(5), None, "batch axis"),
        (torch.ones(2, 3, 5).double(), None, "dtype"),
        (torch.ones(2, 3, 5).half(), None, "dtype"),
        (torch.ones(2, 3, 5, device="meta"), None, "device"),
    ],
)
def test_bad_operands_are_refused(program, x, index, message):
    with pytest.raises(ValueError, match=message):
        program([x, torch.ones(1, 1, 5), torch.ones(1, 1)], [index, None, None], 2, 3)


def test_a_forward_mode_tangent_is_refused_and_not_dropped(program):
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="Forward-mode autograd"):
        x = torch._make_dual(torch.ones(1, 1, 5), torch.ones(1, 1, 5), 0)
        program([x, torch.ones(1, 1, 5), torch.ones(1, 1)], [None] * 3, 1, 1)


def test_foreign_nodes_are_refused():
    trace = trace_of(torch.sin, random(2))
    with pytest.raises(ValueError, match="not a node"):
        trace.compile([np.array([10**6])])
    with pytest.raises(ValueError, match="not an input"):
        trace.jacobian(trace.outputs[0], trace.outputs[0])
