"""Recording: keys, captured tensors, in-place writes and obstacles."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from solver._program import Unsupported, captured_by, lower, record
from tests.program.compare import assert_matches_torch, needs_extension, random, run_once, trace_of


def recorded(function, x=None):
    return record(lambda x: (function(x),), [random(3) if x is None else x])


def test_the_key_ignores_the_values_of_inputs_and_captured_tensors():
    def key(seed):
        weight = random(3, seed=seed + 10)
        return recorded(lambda x: (x * weight + float("nan")).sin(), random(3, seed=seed)).key

    assert key(0) == key(1)
    assert hash(key(0)) == hash(key(1))


def test_the_key_tells_different_functions_apart():
    first, second = torch.tensor([0, 1]), torch.tensor([0, 2])
    functions = [
        lambda x: x * 2,
        lambda x: x * 3,
        lambda x: x * 0.0,
        lambda x: x * -0.0,
        lambda x: x[first],
        lambda x: x[second],
        lambda x: x * torch.tensor(2.0),
        lambda x: x * torch.tensor(3.0),
        lambda x: x * torch.from_numpy(np.ones(3)),
        lambda x: x * torch.from_numpy(np.zeros(3)),
        lambda x: x * first.sum().item(),
        lambda x: x.detach() * 2,
        torch.no_grad()(lambda x: x * 2),
    ]
    recordings = [recorded(function) for function in functions]
    assert [recording.obstacle for recording in recordings] == [None] * len(functions)
    assert len({recording.key for recording in recordings}) == len(functions)


def test_captured_tensors_are_the_very_objects_in_order_of_use():
    layer, shift, index = torch.nn.Linear(3, 3).double(), torch.ones(3), torch.tensor([1])
    recording = recorded(lambda x: (x + shift).mv(layer.weight[0]) + layer.bias[index] + shift[0], random(3, 3))
    assert [id(tensor) for tensor in recording.captured] == [id(shift), id(layer.weight), id(layer.bias)]
    assert not recording.outputs[0].requires_grad


@needs_extension
def test_captured_tensors_are_live_whatever_their_strides():
    matrix, column = random(3, 2).T, random(3, 50)[:, 7]
    assert_matches_torch(lambda x: matrix.T.view(-1)[:3] * x * column + matrix.data[0], random(3))
    trace = trace_of(lambda x: x * column, random(3))
    assert run_once(trace.compile(trace.outputs), torch.ones(3), torch.arange(3.0))[0].tolist() == [0, 1, 2]


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_context_does_not_matter(context):
    def key():
        matrix, index = torch.eye(3), torch.tensor([1, 0])
        recording = recorded(lambda x: (matrix @ x)[index].exp(), torch.ones(3))
        assert recording.obstacle is None
        assert [id(tensor) for tensor in recording.captured] == [id(matrix)]
        return recording.key

    with context():
        inside = key()
    assert inside == key()


def fill_columns(x):
    out = torch.zeros(2, 3, dtype=x.dtype)
    out[:, 0] = x[:2].sin()
    out[1] += x * x
    out[0, 1:].mul_(3).add_(x[2])
    out.T[2, 0] = 5
    return out


def overlap(x):
    y = x.clone()
    view = y[1:]
    y[:2] = (view * view.clone()).exp().detach() * x[:2]
    y.unsqueeze_(0)
    return view + y[0, 0]


def write_the_input(x):
    x[0] = x[1] + x[2]
    return x.square()


def write_through_masks(x):
    y = torch.empty_like(x).fill_(2) * x
    y[x > 0] = 0.5
    y[torch.tensor([False, True, False])] = x[:1] ** 3
    return y.clamp_(max=0.4)


def scale_without_gradient(x):
    with torch.no_grad():
        scale = x.abs().max()
        scale += 1
        head = x[0]
    return x * x / scale * head.detach()


def write_under_no_grad(x):
    y = x * 2
    with torch.no_grad():
        y.mul_(x).add_(1)
    return y * y


def truncate_into_integers(x):
    counts = torch.zeros(3, dtype=torch.long)
    counts[:] = 3 * x
    return counts * x


@needs_extension
@pytest.mark.parametrize(
    "function",
    [fill_columns, overlap, write_through_masks, scale_without_gradient, write_under_no_grad, truncate_into_integers],
)
def test_in_place_writes(function):
    assert_matches_torch(function, random(3))


@needs_extension
def test_an_input_may_be_written_and_the_original_is_not():
    x = torch.tensor([1.0, 2, 3])
    trace = trace_of(write_the_input, x)
    assert x.tolist() == [1, 2, 3]
    assert run_once(trace.compile(trace.outputs), x)[0].tolist() == [25, 4, 9]


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def hooked(x):
    x.register_hook(lambda gradient: 2 * gradient)
    return x * 1


def assign_data(x):
    parameter = torch.nn.Parameter(torch.zeros(3, dtype=x.dtype))
    parameter.data = x
    return parameter * 2


def write_through_numpy(x):
    scale = torch.zeros(3)
    scale.numpy()[0] = 2
    return x * scale


STATE = torch.ones(3, dtype=torch.float64)
OBSTACLES = {
    "item": (lambda x: x * x[0].item(), "reads_values"),
    "branch": (lambda x: x if x[0] > 0 else -x, "reads_values"),
    "tolist": (lambda x: x * x.tolist()[0], "reads_values"),
    "numpy": (lambda x: torch.from_numpy(x.numpy() * 2), "reads_values"),
    "array": (lambda x: x * float(np.asarray(x.detach()).sum()), "reads_values"),
    "pointer": (lambda x: x * bool(x.data_ptr()), "reads_values"),
    "captured value": (lambda x: x * float(STATE[0]), "reads_values"),
    "captured list": (lambda x: x * STATE.tolist()[0], "reads_values"),
    "list": (lambda x: torch.tensor([x.detach()[0], x.detach()[1]]), "reads_values"),
    "index list": (lambda x: x[[x.argmax(), 0], ...], "reads_values"),
    "mask": (lambda x: x[x > 0], "reads_values"),
    "nonzero": (lambda x: x.nonzero(), "reads_values"),
    "equal": (lambda x: x * torch.equal(x, x), "reads_values"),
    "filled constant": (lambda x: x * torch.zeros(3).copy_(x).detach()[0].item(), "reads_values"),
    "function": (Doubling.apply, "custom_backward"),
    "identity function": (Reversal.apply, "custom_backward"),
    "node hook": (lambda x: (x.grad_fn.register_prehook(lambda gradients: None), x)[1], "custom_backward"),
    "detach in place": (lambda x: (x * 2).detach_(), None),
    "inference": (torch.inference_mode()(torch.sin), None),
    "hook": (hooked, "custom_backward"),
    "autograd": (lambda x: torch.autograd.grad(x.square().sum(), x, create_graph=True)[0], "custom_backward"),
    "random": (lambda x: x + torch.randn(3), "random"),
    "dropout": (lambda x: torch.dropout(x, 0.5, True), "random"),
    "captured write": (lambda x: x * STATE[:].mul_(1), None),
    "data": (assign_data, None),
    "numpy write": (write_through_numpy, None),
}


@pytest.mark.parametrize("name", OBSTACLES)
def test_obstacles(name):
    function, flag = OBSTACLES[name]
    recording = recorded(function)
    flags = [flag for flag in ("reads_values", "custom_backward", "random") if getattr(recording, flag)]
    assert flags == ([flag] if flag else [])
    assert len(recording.outputs) == 1
    with pytest.raises(Unsupported) as error:
        lower(recording)
    assert str(error.value) == recording.obstacle


def test_reading_constants_is_harmless():
    sizes = torch.tensor([1, 2])
    recording = recorded(lambda x: x[: sizes.tolist()[1]] * torch.ones_like(x).sum().item() * int(sizes.numpy()[0]))
    assert recording.obstacle is None


def write_behind_detach(x):
    y = x * 2
    y.detach().mul_(3)
    return y


@needs_extension
@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (torch.lgamma, "lgamma"),
        (lambda x: x.index_fill(0, x.argmax()[None], 1), "depend on tensor values"),
        (lambda x: x.half().double(), "float16"),
        (lambda x: x.view(torch.int64), "reinterprets"),
        (lambda x: (x[0] * torch.ones(256, 256)).sin(), "too wide"),
        (lambda x: x.repeat(20) @ torch.ones(60, 60, dtype=x.dtype), "too wide"),
        (lambda x: (x * 1j).asin().real, "complex"),
        (write_behind_detach, "detached alias"),
        (lambda x: x + torch.empty(3), "no torch operation wrote"),
    ],
)
def test_what_cannot_be_lowered_says_why(function, reason):
    for _ in range(2):
        with pytest.raises(Unsupported, match=reason):
            lower(recorded(function))


@needs_extension
def test_double_precision_inside_a_single_precision_function_is_not_dropped():
    with pytest.raises(Unsupported, match="float64"):
        lower(recorded(lambda x: (x.double() + 1e9 - 1e9).float(), torch.ones(3)))


def test_exceptions_propagate_and_leave_no_mode_behind():
    with pytest.raises(ZeroDivisionError):
        recorded(lambda x: x * (1 / 0))
    assert torch._C._len_torch_dispatch_stack() == torch._C._len_torch_function_stack() == 0


@needs_extension
def test_threads_share_one_trace():
    def work(seed):
        x = random(4, seed=seed)
        trace = trace_of(lambda x: (x * 1.2345).sin(), x)
        (slopes,) = run_once(trace.compile([trace.jacobian(trace.outputs[0], trace.inputs[0])]), x)
        torch.testing.assert_close(slopes, torch.diag(1.2345 * (x * 1.2345).cos()))
        return trace

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(work, range(32)))) == 1
    assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode()


def test_captured_by_finds_what_needs_a_gradient():
    weight, computed, plain = torch.ones(3, requires_grad=True), torch.ones(3, requires_grad=True) * 2, torch.ones(3)
    found = captured_by(lambda: torch.vmap(lambda row: (row * weight).exp() * computed + weight)(plain.expand(2, 3)))
    assert [id(tensor) for tensor in found] == [id(weight), id(computed)]
    assert captured_by(lambda: torch.tensor([1.0], requires_grad=True) * torch.ones(1).requires_grad_()) == ()


def test_dynamo_is_never_imported_and_recording_needs_no_extension():
    script = """
import sys, torch
sys.modules["solver._program._native"] = None
from solver._program import *
weight = torch.ones(3, requires_grad=True)
recording = record(lambda x: (x.exp() @ weight,), [torch.ones(3)])
assert recording.obstacle is None and captured_by(lambda: weight * 2)[0] is weight
assert not available(torch.device("cpu")) and "torch._dynamo" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
