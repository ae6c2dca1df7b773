"""The interpreter kernel equals torch and the CPU's interpreter."""

import math

import pytest
import torch

from solver import lie
from solver._program import pointwise, sum_rows, take_rows
from solver._program.extension import native
from tests.cuda.test_counts import Operations
from tests.program.compare import masked_products, random, special_values, trace_of

dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
UNARY = "abs floor round sqrt exp expm1 log log1p sin cos tan asin acos sinh cosh tanh asinh acosh atanh erf erfc neg"
BINARY = "add sub mul div copysign maximum lt le eq ne fmod hypot pow atan2"


def everything(x):
    a, b, c, d, e, f = x
    parts = [getattr(torch, name)(a) for name in UNARY.split()]
    parts += [getattr(torch, name)(a, b) for name in BINARY.split()]
    parts += [-c - d, -c * d, a * e + c, b * e - c, c - d * e, -c * e - d, torch.where(a < b, c, f), f.float()]
    return torch.stack([part.to(x.dtype) for part in parts])


def compiled(function, *inputs):
    trace = trace_of(function, *inputs)
    return trace.compile(trace.outputs)


def opcodes(program):
    return set(program.code.instructions[:, 0].tolist())


@dtypes
def test_every_opcode(kernels, dtype):
    x = random(300, 6, dtype=dtype)
    x[:6, 0], x[6, 1] = torch.tensor([0, 1, 2.5, math.inf, -math.inf, math.nan]), x[6, 0]
    program = compiled(everything, x[7])
    masked = trace_of(lambda x: torch.where(x[0] > 0, x[0] * x[1], 1).sqrt().where(x[1] > 0, 2), x[7])
    slopes = masked.compile([masked.jacobian(masked.outputs[0], masked.inputs[0])])
    (products, in_torch), special = masked_products(), special_values(dtype)
    used = opcodes(program) | opcodes(slopes) | opcodes(products)
    unused = {name for name, code in native.OPCODES.items() if code not in used}
    assert unused <= ({"Stop"} if dtype == torch.float64 else {"Stop", "Narrow"})
    with kernels() as device:
        values, derivatives = (run([x[None].to(device)], [None], 1, 300)[0].cpu() for run in (program, slopes))
        found = products([special.to(device)], [None], *special.shape[:2])[0].cpu()
    torch.testing.assert_close(found, in_torch(special), equal_nan=True)
    torch.testing.assert_close(values[0], everything(x.T).T, equal_nan=True)
    torch.testing.assert_close(derivatives, slopes([x[None]], [None], 1, 300)[0], equal_nan=True)


def between(a, b, measured, weight):
    return weight * lie.se3.log(lie.se3.between(measured, lie.se3.between(a, b)))


def test_indexed_and_shared_operands_with_two_derivatives(kernels):
    poses, measured, weight = lie.se3.exp(random(2, 5, 6) / 3), lie.se3.exp(random(1, 45, 6) / 3), random(2, 1, 6)
    i, j = torch.randint(4, (2, 45))
    program = compiled(between, poses[0, 0], poses[0, 1], measured[0, 0], weight[0, 0])

    def derivatives(function, device):
        inputs = [x.to(device).clone().requires_grad_() for x in (poses, measured, weight)]
        y = function(*inputs, i.to(device), j.to(device))
        first = torch.autograd.grad(y.sin().sum(), inputs, create_graph=True)
        return [y, *first, *torch.autograd.grad(sum(g.square().sum() for g in first), inputs)]

    expected = derivatives(lambda x, z, w, i, j: between(x[:, i], x[:, j], z, w), "cpu")
    with kernels() as device:
        actual = derivatives(lambda x, z, w, i, j: program([x, x, z, w], [i, j, None, None], 2, 45)[0], device)
    torch.testing.assert_close(actual, expected, check_device=False)


@pytest.mark.parametrize("size", [300, 600])
def test_blocks_of_fewer_threads_keep_long_programs_in_shared_memory(kernels, size):
    x = random(1, 21, size)
    program = compiled(lambda x: x.square() - x.square().mean(), x[0, 0])
    assert size <= program.code.registers < 768
    with kernels() as device, Operations() as operations:
        actual = program([x.to(device)], [None], 1, 21)[0]
        operations.largest = 0
        program([x.to(device)], [None], 1, 21)
    assert operations.largest == actual.nbytes
    torch.testing.assert_close(actual.cpu(), x.square() - x.square().mean(2, keepdim=True))


def test_more_operands_and_outputs_than_the_argument_holds(kernels):
    function = pointwise(lambda xs, flag: (*[torch.where(flag, x, -x) for x in xs], xs[-1] > 0))
    xs, flag = tuple(random(70, 2, 3)), random(2, 3) > 0
    with kernels() as device:
        actual = function(tuple(x.to(device) for x in xs), flag.to(device))
    torch.testing.assert_close([y.cpu() for y in actual], list(function.__wrapped__(xs, flag)))


def test_registers_that_outgrow_shared_memory_and_then_the_spill(kernels):
    def centred(x):
        y = x.square()
        return y - y.mean()

    x = random(1, 2300, 4000)
    program = compiled(centred, x[0, 0])
    assert program.code.registers * 8 * x.shape[1] > 64 << 20
    with kernels() as device:
        actual = program([x.to(device)], [None], 1, x.shape[1])[0].cpu()
    torch.testing.assert_close(actual, x.square() - x.square().mean(2, keepdim=True))


def test_indices_are_checked_again_when_they_change(kernels):
    x, program = random(1, 3, 2), compiled(torch.sin, random(2))
    with kernels() as device:
        there, index = x.to(device), torch.tensor([2, 0], device=device)
        assert program([there], [index[:0]], 1, 0)[0].shape == (1, 0, 2)
        for first in 2, 1:
            index[0] = first
            torch.testing.assert_close(program([there], [index], 1, 2)[0].cpu(), x[:, [first, 0]].sin())
        with pytest.raises(ValueError, match="has 1 rows, but its index holds 1"):
            program([there[:, :1]], [index], 1, 2)
        with pytest.raises(ValueError, match="index of the wrong size"):
            program([there], [index], 1, 3)
        with pytest.raises(ValueError, match="must hold 2 values in each row"):
            program([there[..., :1]], [index], 1, 2)
        index[1] = -1
        with pytest.raises(ValueError, match="its index holds -1"):
            program([there], [index], 1, 2)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Forward mode imports torch.jit.
def test_taking_and_summing_rows(kernels):
    index = torch.cat([torch.randint(6, (40,)), torch.full((300,), 4)])
    values, x = random(2, 340, 3, 2), random(2, 8, 3, 2)
    with kernels() as device:
        there, leaf = index.to(device), x.to(device).clone().requires_grad_()
        total = sum_rows(values.to(device), there, 8)
        take_rows(leaf, there).backward(values.to(device))
        assert torch.equal(leaf.grad, total)
        both = lambda x: sum_rows(take_rows(x, there).sin(), there, 8)  # noqa: E731
        assert torch.autograd.gradcheck(both, [leaf], check_forward_ad=True, fast_mode=True)
    torch.testing.assert_close(total.cpu(), torch.zeros_like(x).index_add_(1, index, values))
