"""The vector kernels, on every instruction set that this processor has."""

import itertools
import math
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from solver._program import pointwise
from tests.program.compare import needs_extension, random, trace_of

pytestmark = needs_extension

UNARY = "exp expm1 log log1p sin cos tan asin acos atan tanh sqrt floor round abs"
NUMPY_NAMES = {"asin": "arcsin", "acos": "arccos", "atan": "arctan", "atan2": "arctan2", "round": "rint"}
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


def run(function, *columns):
    trace = trace_of(function, *(column[0] for column in columns))
    return trace.compile(trace.outputs)([c[None] for c in columns], [None] * len(columns), 1, len(columns[0]))[0][0]


def samples(dtype, seed=0):
    """Ordinary numbers, numbers of every magnitude, near multiples of pi / 2, and the special ones."""
    info, noise = torch.finfo(dtype), random(4, 5000, seed=seed)
    special = [0, 0.5, 1, 1.5, 2.5, 87.5, 88.5, 103, 708.5, 709.7, 745, info.tiny / 8, info.max, math.inf, math.nan]
    special = torch.tensor(special, dtype=torch.float64)
    wide = noise[2] * (noise[3] * math.log(info.max) / 3).exp()
    turns = torch.arange(1, 5000, dtype=torch.float64) * math.pi / 2
    return torch.cat([noise[0], 30 * noise[1], 1 + noise[1] / 1000, wide, turns, special, -special]).to(dtype)


def assert_accurate(name, *columns):
    if np.finfo(np.longdouble).eps >= torch.finfo(columns[0].dtype).eps:
        pytest.skip("there is no wider type to compute the reference in")
    actual = run(getattr(torch, name), *columns).numpy()
    with np.errstate(all="ignore"):
        exact = getattr(np, NUMPY_NAMES.get(name, name))(*(column.numpy().astype(np.longdouble) for column in columns))
        rounded = exact.astype(actual.dtype)
        finite = np.isfinite(rounded)
        np.testing.assert_array_equal(actual[~finite], rounded[~finite])
        ulps = abs(actual - exact)[finite] / np.spacing(abs(rounded[finite]))
    assert ulps.max() <= (4 if name == "tan" else 3)


@dtypes
@pytest.mark.parametrize("name", UNARY.split())
def test_accuracy(name, dtype):
    assert_accurate(name, samples(dtype))


@dtypes
def test_accuracy_of_atan2(dtype):
    special = samples(dtype)[-30:]
    y, x = torch.cartesian_prod(special, special).T
    assert_accurate("atan2", torch.cat([samples(dtype), y]), torch.cat([samples(dtype, 1).roll(2500), x]))


@dtypes
def test_a_result_does_not_depend_on_position_count_or_threads(dtype):
    def function(x):
        mixed = (x.sin() * x.flip(0) + x.tanh()).atan2(x.abs().log1p() - x.exp()) / x.norm()
        return torch.where(x > 0, mixed, x.maximum(-mixed) * x - 1)

    x = samples(dtype)[torch.randperm(25000, generator=torch.Generator().manual_seed(0))].reshape(-1, 5)
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        whole = run(function, x)
        torch.set_num_threads(2)
        for start, count in [(0, 5000), (1, 4999), (3, 1), (5, 3), (11, 9), (17, 16), (2, 31), (7, 70)]:
            part = slice(start, start + count)
            torch.testing.assert_close(run(function, x[part]), whole[part], rtol=0, atol=0, equal_nan=True)
    finally:
        torch.set_num_threads(threads)
    ordinary = random(100, 5, dtype=dtype)
    torch.testing.assert_close(run(function, ordinary), torch.vmap(function)(ordinary))


@dtypes
@pytest.mark.parametrize("seed", range(4))
def test_work_that_instances_share_gives_the_bits_that_each_would_get_alone(dtype, seed):
    def function(pose, gain, table, point):
        turn = (pose.sin() * gain).outer(pose.cos())
        nearest = table[(table - turn[0, :3] - turn[1, :3] * point).square().sum(1).argmin()[None]][0]
        return torch.cat([turn[:, :3] @ point + pose, turn[2], nearest * gain.exp(), point[:1]])

    generator = torch.Generator().manual_seed(seed)
    runs = torch.randint(1, 900, (8,), generator=generator)
    edges, count = torch.randint(3, (8,), generator=generator).repeat_interleave(runs), int(runs.sum())
    pixels = torch.cat([torch.arange(run) for run in runs])
    shapes = (1 + seed % 2, 3, 5), (2, 1, 1), (1, 3, 40, 3), (1 + seed // 2, 900, 3)
    operands = [random(*shape, seed=seed + k, dtype=dtype) for k, shape in enumerate(shapes)]
    indices, trace = [edges, None, edges, pixels], trace_of(function, *(x[0, 0] for x in operands))
    program, order = trace.compile(trace.outputs), torch.randperm(count, generator=generator)
    (together,) = program(operands, indices, 2, count)
    (shuffled,) = program(operands, [i if i is None else i[order] for i in indices], 2, count)
    assert torch.equal(together[:, order], shuffled)
    each = [
        (x if i is None else x[:, i]).expand(2, count, *x.shape[2:]).flatten(0, 1) for x, i in zip(operands, indices)
    ]
    pose, gain, table, point = each
    turn = (pose.sin() * gain)[:, :, None] * pose.cos()[:, None]
    expected = torch.cat([(turn[:, :, :3] @ point[:, :, None])[:, :, 0] + pose, turn[:, 2]], 1)
    torch.testing.assert_close(together.flatten(0, 1)[:, :10], expected)


@dtypes
@pytest.mark.parametrize("seed", range(4))
def test_gradients_of_shared_operands_are_torchs_whatever_the_threads(dtype, seed):
    def function(pose, gain, point):
        turn = (pose.sin() * gain)[..., None] * pose.cos()[..., None, :] / (2 + gain[..., None].tanh())
        moved = (turn * point[..., None, :]).sum(-1) - pose
        return torch.where(pose > 0, moved.sin(), pose - moved) + gain

    generator = torch.Generator().manual_seed(seed)
    runs = torch.randint(1, 1500, (7,), generator=generator)
    edges, count = torch.randint(3, (7,), generator=generator).repeat_interleave(runs), int(runs.sum())
    shapes = (1 + seed % 2, 3, 3), (1 + seed // 2, 1, 1), (2, count, 3)
    pose, gain, point = inputs = [random(*s, seed=seed + k, dtype=dtype).requires_grad_() for k, s in enumerate(shapes)]
    trace = trace_of(function, *(x[0, 0] for x in inputs))
    program, threads = trace.compile(trace.outputs), torch.get_num_threads()

    def two_orders(y):
        first = torch.autograd.grad(y.cos().mean(), inputs, create_graph=True)
        return *first, *torch.autograd.grad(sum(x.sin().sum() for x in first), inputs)

    cotangent, found = random(2, count, 3, dtype=dtype), []
    try:
        for used in 1, 3:
            torch.set_num_threads(used)
            found.append(program.pull_back(inputs, [edges, None, None], 2, count, {0: cotangent}, [True])[0])
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*found)
    expected = two_orders(function(pose[:, edges], gain, point))
    torch.testing.assert_close(two_orders(program(inputs, [edges, None, None], 2, count)[0]), expected)


@dtypes
@pytest.mark.parametrize(("batch", "count"), [(1, 3), (7, 5), (3, 700), (2, 1024), (1500, 1), (600, 3)])
def test_numbers_and_masks_broadcast_as_in_torch(dtype, batch, count):
    def function(x, y, mask):
        return torch.where(mask, x, y), mask & (x > y)

    shapes = list(itertools.product((1, batch), (1, count)))
    for of_y, of_mask in itertools.product(shapes, shapes):
        arguments = random(batch, count, dtype=dtype), random(*of_y, seed=1, dtype=dtype), random(*of_mask, seed=2) > 0
        torch.testing.assert_close(pointwise(function)(*arguments), function(*arguments), rtol=0, atol=0)


@pytest.mark.parametrize("isa", ["portable", "avx2"])
@pytest.mark.slow
def test_narrower_instruction_sets(isa):
    script = f"""
import sys, pytest
from solver._program import _native
assert _native.isa() in ({isa!r}, "portable")
tests = "(test_interpreter and not narrower) or indexed or infinities or single_precision"
status = pytest.main(["-q", "-p", "no:cacheprovider", {os.path.dirname(__file__)!r}, "-k", tests])
sys.exit(status or "torch._dynamo" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | {"SOLVER_ISA": isa})
