"""A function that passes its trace guards has the recording that it would get afresh."""

import functools
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from solver._program import record
from solver._program import recording as _record
from tests.program.compare import random
from tests.program.test_record import OBSTACLES, Reversal
from tests.program.test_record import recorded as afresh


class Recorder:
    """Records each function with the guards of the one before."""

    guards = None

    def __call__(self, function, x=None):
        recording = record(lambda x: (function(x),), [random(3) if x is None else x], self.guards)
        self.guards = recording.guards or self.guards
        return recording


@pytest.fixture
def recorded():
    return Recorder()


def assert_as_afresh(recorded, function, x=None):
    found, expected = recorded(function, x), afresh(function, x)
    assert found.key == expected.key
    assert list(map(id, found.captured)) == list(map(id, expected.captured))
    torch.testing.assert_close(found.outputs, expected.outputs, rtol=0, atol=0, equal_nan=True)


def test_a_known_function_is_not_taped_and_shows_its_new_values(recorded, monkeypatch):
    def make(seed):
        layer, shift, x = torch.nn.Linear(3, 3).double(), random(3, seed=seed), random(2, 3, seed=seed + 1)
        return (lambda x: layer(x + shift)[:, [2, 0]].tanh() * np.float64(0.5)), x, [shift, layer.weight, layer.bias]

    key = recorded(*make(0)[:2]).key
    function, x, captured = make(5)
    monkeypatch.delattr(_record, "_Recorder")
    again = recorded(function, x)
    assert again.key == key
    assert set(map(id, again.captured)) == set(map(id, captured))
    torch.testing.assert_close(again.outputs[0], function(x), rtol=0, atol=0)


def with_default_dtype(x):
    torch.set_default_dtype(torch.float64)
    try:
        return x * (torch.ones(3) / 3)
    finally:
        torch.set_default_dtype(torch.float32)


A, B, INDEX, OTHER = random(3, seed=1), random(3, seed=2), torch.tensor([0, 1, 1]), torch.tensor([0, 2, 1])
STEPS = [
    *(lambda x, c=c: x * c for c in (1, 1.0, True, 0.0, -0.0, 2, float("nan"), np.float32(0.1), 0.1, np.int64(2))),
    *(lambda x, c=c: x + c for c in (A, B, A.float(), A[:1], random(6)[::2], INDEX, OTHER, INDEX.int())),
    *(lambda x, c=c: x[c] for c in (INDEX, OTHER, [0, 1, 1], [0, 2, 1], ..., slice(None), slice(0, 3, 1))),
    *(lambda x, c=c: x * torch.tensor(c) for c in (2.0, 3.0, 2, [2.0], np.full(3, 2.0), np.full(3, 3.0))),
    *(lambda x, c=c: torch.add(x, x, alpha=c) for c in (1, 2)),
    lambda x: x * (torch.ones(3) / 3),
    with_default_dtype,
    lambda x: x.clamp(min=0.5),
    lambda x: x.clamp(max=0.5),
    lambda x: x * (2 if x.requires_grad else 1),
    lambda x: x.detach() * 1,
    lambda x: x.data * 1,
    torch.no_grad()(lambda x: x * 1),
]


@given(st.lists(st.sampled_from(STEPS), max_size=4), st.lists(st.sampled_from(STEPS), min_size=2, max_size=6))
def test_a_change_after_a_common_start(start, endings):
    recorded = Recorder()
    for ending in endings:
        assert_as_afresh(recorded, lambda x, steps=(*start, ending): functools.reduce(lambda y, f: f(y), steps, x))


def test_every_step_after_every_other():
    inputs, expected = [random(3)], [afresh(step) for step in STEPS]
    for guards in filter(None, (recording.guards for recording in expected)):
        for step, recording in zip(STEPS, expected):
            assert record(lambda x, step=step: (step(x),), inputs, guards).key == recording.key


def test_a_constant_that_is_changed_in_place(recorded):
    index = torch.tensor([0, 1])
    for last in (1, 2, 1):
        index.numpy()[1] = last
        assert_as_afresh(recorded, lambda x: x[index])


def test_an_array_that_is_changed_in_place(recorded):
    array = np.array([0, 1, 2])
    for last in (1, 2, 1):
        array[2] = last
        for use in (torch.tensor, torch.as_tensor, torch.from_numpy, A.new_tensor, A.__getitem__):
            assert_as_afresh(recorded, lambda x, use=use: x * use(array))


def test_which_tensor_is_returned_or_used_again(recorded):
    for pick in (0, 1, 0, 1):
        assert_as_afresh(recorded, lambda x, pick=pick: (x.sin(), x.cos())[pick])
        assert_as_afresh(recorded, lambda x, pick=pick: (x + A) * (A, B)[pick])


@pytest.mark.parametrize("name", OBSTACLES)
def test_an_obstacle_that_appears_later_is_seen(recorded, name):
    def function(x):
        y = x * 1
        if obstructed:
            OBSTACLES[name][0](y)
        return y

    for obstructed in (False, False, True, True, False):
        assert (recorded(function).obstacle is not None) == obstructed


def test_a_custom_backward_is_not_taken_for_its_forward(recorded):
    class Sine(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.sin())

    for plain, custom in ((torch.no_grad()(lambda x: x.sin()), Sine.apply), (lambda x: x, Reversal.apply)):
        assert not recorded(plain).custom_backward
        assert recorded(custom).custom_backward


def test_operations_that_no_python_call_shows(recorded):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        unit = torch.jit.CompilationUnit("def double(x):\n  return x.mul_(2)\ndef triple(x):\n  return x.mul_(3)\n")
    for hidden in (lambda x: x, unit.double, unit.triple, unit.double, lambda x: x):
        assert_as_afresh(recorded, lambda x, hidden=hidden: hidden(x + 1).sin())
    for hidden in (lambda x: x, unit.double):
        assert_as_afresh(recorded, lambda x, hidden=hidden: hidden(x).sin())


def test_an_operator_that_runs_the_users_python(recorded, request):
    library = torch.library.Library("guards_test", "DEF")
    request.addfinalizer(library._destroy)
    library.define("scale(Tensor x) -> Tensor")
    library.impl("scale", lambda x: x * factor, "CompositeImplicitAutograd")
    for factor in (2, 3):  # noqa: B007
        assert_as_afresh(recorded, lambda x: torch.ops.guards_test.scale(x))


def test_a_run_that_fails_a_guard_is_not_interrupted(recorded):
    network = torch.nn.Dropout()

    def function(x):
        network.eval()
        torch.set_grad_enabled(False)
        scale = x.abs().sum() * factor
        torch.set_grad_enabled(True)
        network.train()
        return x / scale

    for factor in (2, 3):  # noqa: B007
        assert_as_afresh(recorded, function)
        assert network.training


def test_a_captured_tensor_that_turns_up_from_inference_mode(recorded):
    for inference in (False, True):
        with torch.inference_mode(inference):
            weight = random(3)
        assert_as_afresh(recorded, lambda x, weight=weight: x * weight)
