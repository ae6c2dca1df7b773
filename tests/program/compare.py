"""Holds a program equal to torch."""

import numpy as np
import pytest
import torch

from solver._program import available, lower, record
from solver._program.extension import native
from solver._program.pointwise import Symbol
from solver._program.program import Program

needs_extension = pytest.mark.skipif(not available(torch.device("cpu")), reason="the native extension is not built")


def random(*shape, seed=0, dtype=torch.float64):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def trace_of(function, *inputs):
    return lower(record(lambda *args: (function(*args),), inputs))


def run_once(program, *operands):
    outputs = program([operand[None, None] for operand in operands], [None] * len(operands), 1, 1)
    return [output[0, 0] for output in outputs]


def _jacobian(y, x):
    rows = [
        torch.autograd.grad(entry, x, create_graph=True, materialize_grads=True)[0] if entry.requires_grad else x * 0
        for entry in y.reshape(-1)
    ]
    return torch.stack(rows).reshape(y.numel(), x.numel())


def assert_matches_torch(function, x, order=2, tolerance=1e-10):
    """Compares the value and derivatives, wherever torch's derivatives are finite, on a trace made somewhere else."""
    weights = random(function(x.clone()).numel(), seed=1, dtype=x.dtype)
    recording = record(lambda x: (function(x), (function(x).reshape(-1) * weights).sum()), [x * 0.99 + 0.001])
    trace = lower(recording)
    (y, total), nodes = trace.outputs, trace.inputs[0]
    wanted = [y, trace.jacobian(y, nodes), trace.jacobian(trace.jacobian(total, nodes), nodes)][: order + 1]
    actual = run_once(trace.compile(wanted), x, *(tensor.detach().to(x.dtype) for tensor in recording.captured))

    x = x.clone().requires_grad_()
    value = function(x.clone()).to(x.dtype)
    torch.testing.assert_close(actual[0], value.detach(), rtol=tolerance, atol=tolerance, equal_nan=True)
    expected = [_jacobian(value, x)] if order else []
    if order > 1:
        expected.append(_jacobian(weights @ expected[0], x))
    for ours, theirs in zip(actual[1:], expected):
        finite = theirs.isfinite()
        assert finite.any()
        torch.testing.assert_close(ours[finite], theirs.detach()[finite], rtol=tolerance, atol=tolerance)


def masked_products():
    """A program of five numbers with each instruction of the product for which 0 × ∞ = 0, and the same in torch."""

    def function(product, a, b, c, d, e):
        return [
            product(a, b),
            -product(a, c),
            product(a, d) + e,
            product(b, c) - e,
            e - product(b, d),
            -product(c, d) - e,
        ]

    def in_torch(x):
        return torch.stack(function(lambda a, b: torch.where((a == 0) | (b == 0), 0, a * b), *x.unbind(-1)), -1)

    graph = native.Graph()
    inputs = graph.inputs((5,))
    symbols = [Symbol(graph, node, False) for node in inputs.tolist()]
    outputs = function(lambda a, b: a.apply("MaskedMul", a, b), *symbols)
    return Program(graph, [inputs], [np.array([y.node for y in outputs])]), in_torch


def special_values(dtype):
    """(1, n, 5): all combinations of zero, infinity, NaN and two ordinary numbers."""
    return torch.cartesian_prod(*[torch.tensor([0, torch.inf, torch.nan, 1.5, -0.3], dtype=dtype)] * 5)[None]
