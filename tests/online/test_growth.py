"""A smoother with a lag stays small, however many scenes it holds and however often it is copied."""

import copy
import gc
import pickle

import pytest
import torch
from torch.testing import assert_close

import solver as th
from tests.online.test_smoother import F64, TIGHT, draw, fed


def offset_fix(unknowns, data):
    return unknowns[0].tensor + unknowns[1].tensor - data[0].tensor


def tracks(measured):
    """The updates of independent walks, measured as (B, T, K, 2, 2) by one sensor with an unknown offset."""
    weight, offset, last = th.ScaleCostWeight(2.0), th.Point2(dtype=F64, name="offset"), None
    for step, seen in (pair.unbind(2) for pair in measured.unbind(1)):
        x, step = th.Array(th.Point2, torch.zeros_like(step)), th.Array(th.Point2, step)
        fix = th.AutoDiffCostFunction([x, offset], offset_fix, 2, aux_vars=[th.Array(th.Variable, seen)])
        yield x, [fix, th.Difference(x, step, weight) if last is None else th.Between(last, x, step, weight)], offset
        last = x


def tracked(measured, lag):
    smoother = th.Smoother(lag, F64, relinearize_every=1)
    for _, costs, offset in (updates := list(tracks(measured))):
        assert smoother.update(costs, keep=offset).all()
    x = updates[-1][0]
    return smoother, (smoother.estimate(x).tensor, smoother.covariance(x[0], x[-1]), smoother.covariance(offset))


def test_independent_targets_equal_the_whole_problem():
    measured = draw(2, 8, 70, 2, 2).requires_grad_()
    results = [tracked(measured, lag)[1] for lag in (1, None)]
    assert_close(*results, **TIGHT)
    assert_close(*[torch.autograd.grad(sum(x.sin().sum() for x in parts), measured) for parts in results], **TIGHT)


@torch.no_grad()
def test_independent_targets_take_room_in_proportion():
    few, many = (len(pickle.dumps(tracked(draw(1, 8, count, 2, 2), 1)[0])) for count in (100, 400))
    assert many < 4.5 * few


@torch.no_grad()
def test_independent_robots_equal_the_whole_problem_to_second_order():
    def run(lag):
        smoother, weight = th.Smoother(lag, F64, relinearize_every=1), th.ScaleCostWeight(1.0)
        poses = [th.Array(th.SE2, start.tensor[None])]
        fed(smoother, [[th.Difference(poses[0], poses[0].copy(), weight)]])
        for steps in links:
            poses.append(th.Array(th.SE2, poses[0].tensor))
            fed(smoother, [[th.Between(x, poses[-1], z, weight) for x, z in zip(poses[-3:-1], steps)]])
        return smoother.estimate(poses[-1]).tensor

    start = th.SE2.exp_map(10 * draw(40, 3))
    links = [[th.Array(th.SE2, th.SE2.exp_map(1e-3 * draw(40, 3)).tensor[None]) for _ in range(2)] for _ in range(12)]
    assert_close(run(2), run(None), rtol=0, atol=1e-6)


@pytest.mark.parametrize("arrays", [False, True])
@torch.no_grad()
def test_going_on_with_a_copy_at_each_step(arrays):
    def new():
        return th.Array(th.Point2, draw(1, 2, 2))[1] if arrays else th.Point2(draw(1, 2))

    smoother, step, weight, sizes = th.Smoother(2, F64), th.Point2(draw(1, 2)), th.ScaleCostWeight(1.0), []
    first = last = new()
    smoother.update(th.Difference(first, step, weight))
    for _ in range(3):
        for _ in range(18):
            smoother = copy.deepcopy(smoother)
            smoother.update(th.Between(last, x := new(), step, weight))
            last = smoother.estimate(x).detach()
        gc.collect()
        sizes.append(len(pickle.dumps(smoother)))
    assert sizes[2] < sizes[0] + 100
    assert_close(last.tensor.flatten(), 55 * step.tensor[0])
    with pytest.raises(ValueError, match="has left the smoother"):
        smoother.update(th.Difference(first, step, weight))


def test_a_discarded_copy_leaves_nothing_behind():
    def objects_after(copies):
        for _ in range(copies):
            copy.deepcopy(smoother)
        gc.collect()
        return len(gc.get_objects())

    smoother, x = th.Smoother(2, F64), th.Array(th.Point2, draw(1, 3, 2))
    smoother.update(th.Difference(x, th.Point2(dtype=F64), th.ScaleCostWeight(1.0)))
    held, before = smoother.estimate(x[0]), objects_after(5)
    assert objects_after(50) - before < 50 and held in smoother


@pytest.mark.parametrize("count", [1, 40], ids=["one scene", "many scenes"])
def test_priors_on_a_calibration_alone_are_merged(count):
    """Each point is seen once directly, and once with an offset. So the offset is the mean difference."""
    seen, sizes, last = draw(2, 60, 2, count, 2).requires_grad_(), [], None
    smoother, offset, weight = th.Smoother(1, F64), th.Point2(dtype=F64), th.ScaleCostWeight(1.0)
    for t, (direct, shifted) in enumerate(pair.unbind(1) for pair in seen.unbind(1)):
        x, data = th.Array(th.Point2, torch.zeros_like(direct)), [th.Array(th.Variable, shifted)]
        costs = [th.Difference(x, th.Array(th.Point2, direct), weight)]
        costs.append(th.AutoDiffCostFunction([x, offset], offset_fix, 2, aux_vars=data))
        if count > 1 and t % 5:  # Links of no consequence make tracks, which end after a few updates.
            costs.append(th.Between(last, x, th.Point2(dtype=F64), th.ScaleCostWeight(1e-9)))
        assert smoother.update(costs, keep=offset).all()
        last = x
        sizes.append(sum(len(table.names) for table in smoother._state.window.tables.values()))
    found, expected = smoother.estimate(offset).tensor, (seen[:, :, 1] - seen[:, :, 0]).mean((1, 2))
    assert_close(found, expected, **TIGHT)
    assert_close(*[torch.autograd.grad(x.sin().sum(), seen)[0] for x in (found, expected)], **TIGHT)
    assert_close(smoother.covariance(offset), 2 / (60 * count) * torch.eye(2, dtype=F64).expand(2, 2, 2), **TIGHT)
    assert max(sizes[-20:]) <= max(sizes[:20])


@torch.no_grad()
def test_priors_on_different_calibrations_are_merged_once_that_saves_room():
    """Each of a rig's sensors has an offset, which is the mean of its differences and of its prior's zero."""
    seen, sensors, sizes = draw(600, 2, 1, 2), torch.randint(12, (600,)), []
    smoother, weight = th.Smoother(1, F64), th.ScaleCostWeight(1.0)
    offsets = th.Array(th.Point2, torch.zeros(1, 12, 2, dtype=F64))
    smoother.update(th.Difference(offsets, th.Point2(dtype=F64), th.ScaleCostWeight(0.5**0.5)), keep=offsets)
    for (direct, shifted), sensor in zip(seen, sensors.tolist()):
        x = th.Point2(dtype=F64)
        fix = th.AutoDiffCostFunction([x, offsets[sensor]], offset_fix, 2, aux_vars=[th.Variable(shifted)])
        smoother.update([th.Difference(x, th.Point2(direct), weight), fix])
        sizes.append(sum(len(table.names) for table in smoother._state.window.tables.values()))
    sums = torch.zeros(12, 2, dtype=F64).index_add(0, sensors, (seen[:, 1] - seen[:, 0])[:, 0])
    assert_close(smoother.estimate(offsets).tensor[0], sums / (1 + sensors.bincount()[:, None]), **TIGHT)
    assert max(sizes[300:]) <= max(sizes[:300]) * 1.1
