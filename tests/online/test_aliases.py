"""Whatever a smoother could mistake for something else, or see change behind its back, is refused by name."""

import copy
import pickle
import types
from functools import partial

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import solver as th

F64 = torch.float64
ONE = th.ScaleCostWeight(1.0)


def vector(value, name=None):
    return th.Vector(tensor=torch.tensor([[value]], dtype=F64), name=name)


def value(smoother, variable):
    return smoother.estimate(variable).tensor.item()


@pytest.mark.parametrize("start", [vector(0.0, "x"), th.Array(th.Vector, torch.zeros(1, 1, 1, dtype=F64), "x")])
def test_two_copies_of_a_variable_are_not_taken_for_one(start):
    smoother, first = th.Smoother(dtype=F64), start.copy()
    smoother.update(th.Difference(first, vector(1.0), ONE))
    for use in (lambda v: smoother.update(th.Difference(v, vector(5.0), ONE)), smoother.estimate):
        with pytest.raises(ValueError, match="both named 'x_copy'"):
            use(start.copy())
    smoother.update(th.Difference(smoother.estimate(first).detach(), vector(3.0), ONE))
    smoother.update(th.Difference(second := start.copy("y"), start.copy(), ONE))
    resumed = pickle.loads(pickle.dumps(smoother))
    assert [value(resumed, first), value(resumed, second)] == pytest.approx([2, 0])
    with pytest.raises(ValueError, match="both named 'x_copy'"):
        resumed.estimate(start.copy())


@pytest.mark.parametrize("order", [1, -1])
def test_a_deep_copy_knows_the_variables_that_were_copied_with_it(order):
    smoother, x = th.Smoother(5, F64), vector(0.0)
    smoother.update(th.Difference(x, vector(1.0), ONE))
    twin, last = copy.deepcopy(copy.deepcopy([smoother, smoother.estimate(x)][::order]))[::order]
    twin.update(th.Difference(vector(0.0), last, ONE))
    twin.update(th.Difference(last, vector(3.0), ONE))
    assert [value(twin, last), value(smoother, x)] == pytest.approx([2, 1])


def test_estimates_may_appear_beside_their_variable():
    smoother, x, y = th.Smoother(dtype=F64), vector(0.0), vector(0.0)
    smoother.update(th.Difference(x, vector(1.0), ONE))
    unknowns = x, smoother.estimate(x), smoother.estimate(x)
    costs = [th.Difference(v, vector(target), ONE) for v, target in zip(unknowns, (2.0, 3.0, 6.0))]
    smoother.update([*costs, th.Difference(y, smoother.estimate(x), ONE)])
    assert len(smoother) == 2 and [value(smoother, x), value(smoother, y)] == pytest.approx([3, 1])


def test_an_unknown_is_not_read_as_data():
    smoother, x, y = th.Smoother(dtype=F64), vector(0.0, "x"), vector(0.0)
    marks = th.Array(th.Vector, torch.full((1, 2, 1), 7.0, dtype=F64), "marks")
    smoother.update([th.Difference(v, vector(3.0), ONE) for v in (x, marks[0])])
    for cost, words in [
        (th.Difference(y, x, ONE, "tie"), "'tie' has the unknown 'x' as data"),
        (th.Difference(y, vector(1.0), th.ScaleCostWeight(x)), "unknown 'x' as data"),
        (th.Difference(y, marks[0], ONE), "unknown 'marks' as data"),
        (th.AutoDiffCostFunction([y], lambda v, _: v[0].tensor - x.tensor, 1), "reads the unknown 'x' from outside"),
    ]:
        with pytest.raises(ValueError, match=words):
            smoother.update(cost)
    start = x.tensor
    fixed = th.AutoDiffCostFunction([y], lambda v, _: v[0].tensor - start, 1)
    smoother.update([th.Difference(y, smoother.estimate(x), ONE), th.Difference(y, marks[1], ONE), fixed])
    assert value(smoother, y) == pytest.approx((3 + 7 + 0) / 3)


CHANGES = {
    "written": lambda outside: outside.tensor.add_(1),
    "written through NumPy": lambda outside: outside.tensor.numpy().fill(9),
    "replaced": lambda outside: setattr(outside, "tensor", outside.tensor + 1),
    "number": lambda outside: setattr(outside, "number", 2.5),
    "array": lambda outside: outside.array.fill(9),
}


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_what_a_cost_reads_from_outside_may_not_change(change, eager):
    outside = types.SimpleNamespace(tensor=torch.ones(1, 1, dtype=F64), number=1.5, array=np.ones(1))

    def error(optim_vars, aux_vars):
        x = optim_vars[0].tensor
        sign = -1 if eager and x.sum().item() > 1e9 else 1
        return sign * x - outside.tensor - outside.number - torch.tensor(outside.array)

    smoother, x = th.Smoother(3, F64), vector(0.0)
    smoother.update(th.AutoDiffCostFunction([x], error, 1, name="first"))
    outside.tensor = outside.tensor.clone()
    smoother.update([])
    CHANGES[change](outside)
    with pytest.raises(ValueError, match="'first' reads .* from outside that has changed"):
        smoother.update(th.AutoDiffCostFunction([vector(0.0)], error, 1))
    with pytest.raises(ValueError, match="'first' reads .* from outside that has changed"):
        smoother.covariance(x)
    assert value(smoother, x) == pytest.approx(3.5)


def test_a_parameter_may_change():
    gain, smoother, x = torch.ones((), dtype=F64, requires_grad=True), th.Smoother(dtype=F64), vector(0.0)
    smoother.update(th.AutoDiffCostFunction([x], lambda v, _: v[0].tensor - gain, 1))
    with torch.no_grad():
        gain += 1
    smoother.detach().update([])
    assert value(smoother, x) == pytest.approx(2)


def test_an_eager_residual_may_follow_its_inputs_and_its_parameters_in_python():
    gain, low, high = torch.ones((), dtype=F64, requires_grad=True), *torch.tensor([1.0, 2.0], dtype=F64)

    def error(optim_vars, aux_vars):
        measured = aux_vars[0].tensor.item()
        return optim_vars[0].tensor - measured * gain.item() - (low if measured < 3 else high)

    smoother = th.Smoother(1, F64)
    for step in range(8):
        with torch.no_grad():
            gain.fill_(1 + step // 2)
        smoother.update(th.AutoDiffCostFunction([x := vector(0.0)], error, 1, aux_vars=[vector(float(step))]))
        assert value(smoother, x) == pytest.approx(step * (1 + step // 2) + (1 if step < 3 else 2))


def test_detach_refuses_a_graph_that_it_cannot_cut():
    gain, smoother, x = torch.ones((), dtype=F64, requires_grad=True), th.Smoother(dtype=F64), vector(0.0)
    output = 3 * gain
    smoother.update(th.AutoDiffCostFunction([x], lambda v, _: v[0].tensor - output, 1, name="learned"))
    with pytest.raises(ValueError, match="'learned' reads a computed tensor"):
        smoother.detach()
    assert_close(torch.autograd.grad(smoother.estimate(x).tensor, gain)[0].item(), 3.0)


def test_a_map_is_copied_and_cut():
    def error(optim_vars, aux_vars):
        return optim_vars[0].tensor - aux_vars[0].tensor[:, :1]

    gain, smoother, x = torch.ones((), dtype=F64, requires_grad=True), th.Smoother(dtype=F64), vector(0.0)
    large = th.Variable(gain * torch.ones(1, 20_000, dtype=F64), "map")
    for _ in range(3):
        smoother.detach().update(th.AutoDiffCostFunction([x], error, 1, aux_vars=[large]))
    assert_close(torch.autograd.grad(smoother.estimate(x).tensor, gain)[0].item(), 1 / 3)
    large.tensor.add_(1)
    smoother.update([])
    assert value(smoother, x) == pytest.approx(1)


def at_one_pixel(optim_vars, aux_vars):
    return optim_vars[0].tensor - aux_vars[0].tensor[:, 3, 4:5]


@pytest.mark.parametrize("lag", [None, 10])
@pytest.mark.parametrize("inference", [False, True])
def test_a_large_buffer_may_be_refilled_without_a_new_version(lag, inference):
    with torch.inference_mode(inference):
        smoother, x, buffer = th.Smoother(lag, F64), vector(0.0), np.zeros((1, 200, 200))
        frame = th.Variable(torch.from_numpy(buffer))
        for buffer[:] in (0, 1, 1, 6):
            smoother.update(th.AutoDiffCostFunction([x], at_one_pixel, 1, aux_vars=[frame]))
        assert value(smoother, x) == pytest.approx(2)


@pytest.mark.parametrize("size", [10, 200])
@pytest.mark.parametrize("frozen", [False, True])
def test_a_learned_map_s_size_and_strides_change_nothing(size, frozen):
    """The first cost enters without a graph, and the map is written to after the second."""
    smoother, x, learned = th.Smoother(10, F64), vector(0.0), torch.ones(1, size, size, dtype=F64).mT
    cost = th.AutoDiffCostFunction([x], at_one_pixel, 1, aux_vars=[th.Variable(learned.requires_grad_(not frozen))])
    with torch.set_grad_enabled(frozen):
        smoother.update(cost)
    learned.requires_grad_()
    for level in (1, 5, 5):
        learned.data.fill_(level)
        smoother.update(cost)
    assert value(smoother, x) == pytest.approx(3)
    assert torch.autograd.grad(smoother.estimate(x).tensor, learned)[0][0, 3, 4].item() == pytest.approx(3 / 4)


def test_a_trained_tensor_may_be_frozen():
    target, smoother, x = torch.ones((), dtype=F64, requires_grad=True), th.Smoother(5, F64), vector(0.0)
    cost = th.AutoDiffCostFunction([x], lambda v, _: v[0].tensor - target, 1)
    smoother.update(cost)
    target.detach().add_(1)
    smoother.detach().update(cost)
    target.requires_grad_(False)
    smoother.update(cost)
    assert value(smoother, x) == pytest.approx(2)


def test_a_name_stands_for_its_variable():
    smoother = th.Smoother(lag=0, dtype=F64)
    smoother.update([th.Difference(vector(0.0, name), vector(1.0), ONE) for name in "ab"], keep="a")
    assert "a" in smoother and "b" in smoother and "c" not in smoother
    smoother.update(th.Difference(vector(0.0, "c"), vector(1.0), ONE))
    assert "a" in smoother and "b" not in smoother and "c" in smoother


def test_errors_of_dtype_name_the_smoother():
    with pytest.raises(ValueError, match=r"use Smoother\(dtype=torch.float64\)"):
        th.Smoother().update(th.Difference(vector(0.0), vector(1.0), ONE))
    with pytest.raises(ValueError, match=r"dtype must be torch\.float32 or"):
        th.Smoother(dtype=np.float64)


@pytest.mark.parametrize(
    "derive", [th.Array.detach, th.Array.flatten, copy.copy, lambda x: x.flatten().detach(), lambda x: x[0].detach()]
)
@pytest.mark.parametrize("stored", [False, True])
def test_what_is_derived_from_a_selection_s_estimate_stands_for_it(derive, stored):
    """Seven equal springs share the 7 by which a fix at 12 disagrees with five steps of 1 from 0."""
    smoother, x = th.Smoother(10, F64), th.Array(th.Vector, torch.zeros(1, 6, 1, dtype=F64), "x")
    smoother.update(th.Difference(x[0], vector(0.0), ONE))
    for t in range(5):
        last = derive(smoother.estimate(x[t]))
        if stored:
            smoother, last = pickle.loads(pickle.dumps((smoother, last)))
        smoother.update(th.Between(last, x[t + 1], vector(1.0), ONE))
    smoother.update(th.Difference(x[5], vector(12.0), ONE))
    assert_close(smoother.estimate(x).tensor.flatten(), torch.arange(1, 12, 2, dtype=F64))


def test_a_selection_s_estimate_is_data_here_and_a_new_unknown_in_another_smoother():
    ours, theirs = th.Smoother(10, F64), th.Smoother(10, F64)
    x, y = (th.Array(th.Vector, torch.zeros(1, 2, 1, dtype=F64), "poses") for _ in range(2))
    ours.update(th.Difference(x, vector(1.0), ONE))
    theirs.update(th.Difference(y, vector(50.0), ONE))
    ours.update(th.Difference(z := vector(0.0), ours.estimate(x[1]).flatten(), ONE))
    ours.update(th.Between(x[0], mate := theirs.estimate(y[1]).flatten(), vector(9.0), ONE))
    assert [value(ours, v) for v in (x[0], x[1], z, mate)] == pytest.approx([1, 1, 1, 10])


def test_estimates_that_have_gone_are_forgotten():
    smoother, x = th.Smoother(10, F64), th.Array(th.Vector, torch.zeros(1, 2, 1, dtype=F64), "x")
    smoother.update(th.Difference(x, vector(0.0), ONE))
    for _ in range(10):
        assert smoother.estimate(x[1]).detach() in smoother
    assert [record.name for record in smoother._roster.records()] == ["x"]


def test_a_flattened_element_is_not_taken_for_its_array_s_first():
    smoother, x = th.Smoother(dtype=F64), th.Array(th.Vector, torch.zeros(1, 3, 1, dtype=F64), "x")
    assert x[1].flatten() not in smoother
    smoother.update(th.Difference(x, vector(1.0), ONE))
    for use in (lambda v: smoother.update(th.Difference(v, vector(3.0), ONE)), smoother.estimate, smoother.covariance):
        for flat in (x[1].flatten(), smoother.estimate(x)[1].flatten(), smoother.estimate(x[1:])[1].flatten()):
            with pytest.raises(ValueError, match="An array and a plain variable are both named"):
                use(flat)
    smoother.update(th.Difference(vector(1.0, "y"), vector(1.0), ONE))
    with pytest.raises(ValueError, match="both named 'y'"):
        smoother.update(th.Difference(th.Array(th.Vector, x.tensor, "y"), vector(1.0), ONE))


def test_what_is_derived_from_an_estimate_may_appear_beside_it_and_its_variable():
    smoother, x, y = th.Smoother(dtype=F64), vector(0.0), th.Array(th.Vector, torch.zeros(1, 2, 1, dtype=F64))
    smoother.update([th.Difference(x, vector(0.0), ONE), th.Difference(y, vector(0.0), ONE)])
    of_x, of_y = smoother.estimate(x), smoother.estimate(y[1])
    pairs = zip([x, of_x, of_x.detach(), of_y.flatten(), of_y.flatten()], [1.0, 2.0, 5.0, 3.0, 6.0])
    smoother.update([th.Difference(v, vector(target), ONE) for v, target in pairs])
    assert [value(smoother, v) for v in (x, y[0], y[1])] == pytest.approx([2, 0, 3]) and len(smoother) == 3
    assert vector(0.0, "new") not in smoother
    with pytest.raises(ValueError, match="has the name of another"):
        smoother.update([th.Difference(vector(0.0, "new"), vector(1.0), ONE) for _ in range(2)])


@pytest.mark.parametrize("entered", [slice(1), slice(2)])
def test_a_cost_on_two_arrays_of_one_name_is_refused(entered):
    smoother, (a, b) = th.Smoother(dtype=F64), [th.Array(th.Vector, torch.zeros(1, 2, 1, dtype=F64), "a") for _ in "ab"]
    smoother.update(th.Difference(a[entered], vector(0.0), ONE))
    with pytest.raises(ValueError, match="has the name of another"):
        smoother.update(th.Between(a[1], b[1], vector(2.0), ONE))


class OwnCheckpoint(torch.autograd.Function):
    """As other libraries write it."""

    @staticmethod
    def forward(ctx, function, u):
        ctx.function, ctx.u = function, u.detach().requires_grad_()
        return function(u)

    @staticmethod
    @torch.enable_grad()
    def backward(ctx, cotangent):
        return None, *torch.autograd.grad(ctx.function(ctx.u), ctx.u, cotangent)


CHECKPOINTS = [OwnCheckpoint.apply, *[partial(checkpoint, use_reentrant=flag) for flag in (False, True)]]


@pytest.mark.parametrize("checkpoint", CHECKPOINTS)
def test_a_checkpoint_does_not_add_an_update_twice(checkpoint):
    smoother, x = th.Smoother(dtype=F64), vector(0.0)
    smoother.update(th.Difference(x, vector(0.0), ONE))

    def step(u):
        smoother.update(th.Difference(x, th.Vector(tensor=u * u), ONE))
        return smoother.estimate(x).tensor.square()

    loss = checkpoint(step, torch.ones(1, 1, dtype=F64, requires_grad=True))
    with pytest.raises(RuntimeError, match="would add its costs twice"):
        loss.backward()
    assert value(smoother, x) == pytest.approx(0.5)


@pytest.mark.parametrize("checkpoint", CHECKPOINTS)
def test_a_checkpoint_may_make_its_own_smoother(checkpoint):
    def mean(u):
        smoother, x = th.Smoother(dtype=F64), vector(0.0)
        for measured in (0 * u, u * u):
            smoother.update(th.Difference(x, th.Vector(tensor=measured), ONE))
        return smoother.estimate(x).tensor

    checkpoint(mean, u := torch.ones(1, 1, dtype=F64, requires_grad=True)).backward()
    assert u.grad.item() == pytest.approx(1)
