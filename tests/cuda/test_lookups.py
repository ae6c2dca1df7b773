"""Look-ups give on the device what they give on the CPU."""

import math

import pytest
import torch

from tests.engine import test_lookups as engine
from tests.program.compare import random, trace_of
from tests.program.test_lookups import INDEXING, NEAREST, sampler

FUNCTIONS = {
    "grid_sample": (sampler(align_corners=False), (1, 2, 5, 4)),
    "index": (INDEXING["separated axes"], (4, 5, 3)),
    "out of range": (lambda x, t: t[(3 * x).long()], (4,)),
    "searchsorted": (lambda x, t: torch.searchsorted(t, x), (9,)),
    "nearest": (NEAREST["norm"], (40, 2)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_two_derivatives(kernels, name, dtype):
    function, shape = FUNCTIONS[name]
    x, tables, index = random(2, 50, 2, dtype=dtype), random(2, 3, *shape, dtype=dtype, seed=1), torch.arange(50) % 3
    x[0, 0], x[1, 1, 0] = 0.1, math.nan
    trace = trace_of(function, x[0, 0], tables[0, 0])
    program = trace.compile(trace.outputs)

    def run(device):
        leaves = [t.clone().to(device).requires_grad_() for t in (x, tables)]
        (y,) = program(leaves, [None, index.to(device)], 2, 50)
        first = torch.autograd.grad(y[0].nan_to_num(0).sin().sum(), leaves, create_graph=True)
        second = torch.autograd.grad(sum(g[0].nan_to_num(0).square().sum() for g in first), leaves)
        return [t.detach().cpu() for t in (y, *first, *second)]

    with kernels() as device:
        found = run(device)
    tolerance = 1e-3 if dtype is torch.float32 else 1e-10
    torch.testing.assert_close(found, run("cpu"), equal_nan=True, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("mode", ["unroll", "implicit"])
@pytest.mark.parametrize("change", [engine.padded, engine.own_graphs])
def test_images_by_index(kernels, change, mode):
    change(given := engine.inputs())
    with kernels() as device:
        layer, moved = engine.aligner().to(device), {name: x.to(device) for name, x in given.items()}
        found = [x.detach().cpu() for x in engine.solved(layer, moved, {"backward_mode": mode})]
        assert "native" in layer.optimizer.explain()
    torch.testing.assert_close(found, list(engine.solved(engine.aligner(), given, {"backward_mode": mode})))
