"""Observing a function, which traces nothing, finds what a recording finds."""

import warnings

import pytest
import torch

from solver._program import captured_by, observe
from tests.program.compare import random
from tests.program.test_record import OBSTACLES, recorded

# vmap refuses a custom Function that it cannot map, and the other two only stop a function from becoming a program.
ONLY_RECORDED = {"function", "identity function", "inference", "numpy write"}
INDIRECT_READS = {
    "bound of a slice": lambda x: x[: x.argmax() + 1],
    "index": lambda x: x[x.argmax()],
    "where": lambda x: torch.where(x > 0)[0],
    "through a view": lambda x: (y := torch.zeros(3), y[:2].add_(x[:2]), y * y.tolist()[0])[2],
    "through an assignment": lambda x: (y := torch.zeros(3), y.__setitem__(0, x[0]), y * y.tolist()[0])[2],
    "within torch.func": torch.func.grad(lambda x: x.sum() * (2 if x[0] > 0 else 1)),
}
FUNCTIONS = {name: case[0] for name, case in OBSTACLES.items() if name not in ONLY_RECORDED} | INDIRECT_READS


def observed(function):
    return observe(lambda x: (function(x),), [random(3)])


def scripted(module):
    if not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.jit.script(module)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_same_obstacles(name):
    found, expected = observed(FUNCTIONS[name]), recorded(FUNCTIONS[name])
    assert found.obstacle is not None
    for flag in ("reads_values", "custom_backward", "random"):
        assert getattr(found, flag) == getattr(expected, flag)


def test_constants_may_be_read_and_its_own_tensors_written():
    sizes = torch.tensor([1, 2])

    def function(x):
        out = torch.zeros_like(x)
        out[x > 0] = int(sizes[0]) * torch.ones_like(x).sum().item()
        out += x.mul_(2)
        return torch.where(x > 0, out, x)[: sizes.tolist()[1]]

    assert observed(function).obstacle is None


def test_captured_tensors_are_those_that_outlive_the_run():
    shift, weight, layer = random(3), random(3).requires_grad_(), scripted(torch.nn.Tanh())
    with torch.inference_mode():
        frozen = random(3)
    found = observed(lambda x: x.mul_(layer(x + shift)) * torch.vmap(torch.sin)(x) * weight * frozen)
    assert list(map(id, found.captured)) == [id(shift), id(weight), id(frozen)]


def test_captured_by_finds_the_parameters_of_torchscript_but_not_what_lies_behind_a_captured_tensor():
    layer, computed = scripted(torch.nn.Linear(3, 3)), torch.ones(3, requires_grad=True) * 2
    found = captured_by(lambda: layer(torch.ones(3)) * computed)
    assert set(map(id, found)) == {id(computed), id(layer.weight), id(layer.bias)}
