"""Without a lag, most updates of a large graph solve only its recent part."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import solver as th
from benchmarks.jobs import online as jobs
from solver.optimizer.online import state
from tests.online.test_smoother import F64, TIGHT, batch_solve, draw, fed

COUNT = 18


@pytest.fixture(autouse=True)
def few(monkeypatch):
    monkeypatch.setattr(state, "_FEW", 4)


def loops(kind, noise, seed=0):
    """A walk from a prior, in which most variables also see a random earlier one. `noise` is (B, COUNT, 2, dof)."""
    random, weight, dtype = np.random.default_rng(seed), th.ScaleCostWeight(2.0), noise.dtype
    truth = [kind.exp_map(torch.from_numpy(random.normal(size=(1, noise.shape[3]))).to(dtype)) for _ in range(COUNT)]
    x = [v.copy(f"x{t}") for t, v in enumerate(truth)]
    updates = [[th.Difference(x[0], truth[0].retract(noise[:, 0, 0]), weight)]]
    for t in range(1, COUNT):
        seen = enumerate([t - 1, random.integers(t)][: 1 + (t % 3 > 0)])
        updates.append(
            [th.Between(x[s], x[t], truth[s].between(truth[t]).retract(noise[:, t, k]), weight) for k, s in seen]
        )
    return x, updates


def arrivals(smoother, x, updates):
    return torch.stack([fed(smoother, [costs]).estimate(v).tensor for v, costs in zip(x[-len(updates) :], updates)])


def test_a_linear_problem_is_solved_exactly():
    noise = draw(2, COUNT, 2, 2).requires_grad_()
    (x, updates), scale = loops(th.Point2, noise), th.Vector(1, dtype=F64)

    def error(optim_vars, aux_vars):
        return optim_vars[0].tensor - optim_vars[1].tensor

    for t in (1, 9, 16):  # Unknowns of two kinds are recalled.
        updates[t].append(th.AutoDiffCostFunction([x[t // 2], scale], error, 2))
    smoother = fed(th.Smoother(dtype=F64, relinearize_every=8), updates)
    online = smoother.estimate(x[-1]).tensor, smoother.covariance(x[-1])
    assert len(smoother._state.past.recalled) == 2
    assert len(smoother) == COUNT + 1 and all(v in smoother for v in x)
    with torch.no_grad():
        every = [smoother.estimate(v).tensor for v in x]
    online = *online, smoother.estimate(x[2]).tensor
    optimizer = batch_solve(updates)
    batch = x[-1].tensor, optimizer.covariance(x[-1]), x[2].tensor
    assert_close((online, every), (batch, [v.tensor for v in x]), **TIGHT)
    losses = [sum(part.sin().sum() for part in parts) for parts in (online, batch)]
    assert_close(*[torch.autograd.grad(loss, noise, retain_graph=True) for loss in losses], **TIGHT)


@pytest.mark.parametrize("dtype", [torch.float32, F64])
def test_the_error_is_of_second_order_until_the_whole_is_solved(dtype):
    noise, errors = draw(1, COUNT, 2, 3).to(dtype), []
    for size in (0.1, 0.01):
        x, updates = loops(th.SE2, size * noise)
        quick, exact = (th.Smoother(dtype=dtype, relinearize_every=every) for every in (32, 1))
        errors.append((arrivals(quick, x, updates) - arrivals(exact, x, updates)).abs().max())
        for smoother in (quick, exact):
            smoother.update([])
        assert_close(*[s.estimate(x[-1]).tensor for s in (quick, exact)], rtol=0, atol=size * 1e-2)
    assert 0 < errors[1] < errors[0] / 50


def test_gradients_match_finite_differences():
    def last(noise):
        x, updates = loops(th.SE2, noise)
        smoother = th.Smoother(dtype=F64, rel_err_tolerance=1e-14)
        found = arrivals(smoother, x[:9], updates[:9])[-1]
        assert smoother._state.past.updates == 4
        return found

    assert torch.autograd.gradcheck(last, [(0.05 * draw(1, COUNT, 2, 3)).requires_grad_()], eps=1e-4, fast_mode=True)


def test_detach_cuts_the_past_off():
    noise = draw(1, COUNT, 2, 2).requires_grad_()
    x, updates = loops(th.Point2, noise)
    smoother = fed(th.Smoother(dtype=F64), updates[:9])
    smoother.estimate(x[8]).tensor.sum().backward()
    fed(smoother.detach(), loops(th.Point2, noise)[1][9:])
    (gradient,) = torch.autograd.grad(smoother.estimate(x[-1]).tensor.sum(), noise)
    assert not gradient[:, :9].any() and gradient[:, 9].any()


def test_after_detach_a_parameter_is_read_again_by_the_past():
    gain, (x, updates) = torch.ones((), dtype=F64, requires_grad=True), loops(th.Point2, draw(1, COUNT, 2, 2))
    updates[1].append(th.AutoDiffCostFunction([x[1]], lambda v, _: v[0].tensor - gain, 2))
    smoother = fed(th.Smoother(dtype=F64), updates[:7]).detach()
    with torch.no_grad():
        gain += 1
    online = fed(smoother, updates[7:9]).estimate(x[8]).tensor
    batch_solve(updates[:9])
    assert_close(*[(y, torch.autograd.grad(y.sum(), gain)) for y in (online, x[8].tensor)], **TIGHT)


class Chain:
    """x[i + 1] = x[i] + gain + shift from zero, so that x[n] has the derivative n in the captured gain."""

    def __init__(self, lag=None):
        self.gain, self.shift = torch.ones((), dtype=F64, requires_grad=True), draw(1, 1).mul(0).requires_grad_()
        self.x, self.smoother = [th.Vector(1, dtype=F64)], th.Smoother(lag, F64)
        self.error = lambda v, data: v[1].tensor - v[0].tensor - self.gain - data[0].tensor
        self.smoother.update(th.Difference(self.x[0], th.Vector(1, dtype=F64), th.ScaleCostWeight(1.0)))

    def grow(self, count):
        """The last estimate, and its derivatives in the gain and the shift."""
        for _ in range(count):
            self.x.append(th.Vector(1, dtype=F64))
            self.smoother.update(th.AutoDiffCostFunction(self.x[-2:], self.error, 1, None, [th.Variable(self.shift)]))
        last = self.smoother.estimate(self.x[-1]).tensor
        slopes = torch.autograd.grad(last, [self.gain, self.shift], retain_graph=True) if last.requires_grad else []
        return [y.item() for y in (last, *slopes)]


@pytest.mark.parametrize("read", ["estimate", "covariance"])
def test_reading_the_past_after_detach_does_not_keep_a_parameter_from_being_read_again(read):
    chain = Chain()
    chain.grow(8)
    getattr(chain.smoother.detach(), read)(chain.x[1])
    chain.gain.data += 1
    assert chain.grow(1) == pytest.approx([18, 9, 1])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("before", [0, 2, 7])
def test_updates_without_gradients_cut_the_data_off_and_no_parameter(mode, before):
    chain = Chain()
    chain.grow(before)
    with mode():
        chain.grow(8 - before)
    assert chain.grow(2) == pytest.approx([10, 10, 2])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("lag", [None, 3])
def test_iterating_on_without_gradients_cuts_nothing(mode, lag):
    chain = Chain(lag)
    chain.grow(8)
    with mode():
        chain.smoother.update([])
    assert chain.grow(1) == pytest.approx([9, 9, 9])


def test_padding_keeps_a_small_problems_precision_fallback():
    """Five vectors of nine would be padded to more coordinates than QR serves."""
    x, start = [th.Vector(9, dtype=F64) for _ in range(5)], th.Vector(tensor=draw(1, 9))
    costs = [th.Between(a, b, th.Vector(9, dtype=F64), th.ScaleCostWeight(1e9)) for a, b in zip(x, x[1:])]
    smoother = fed(th.Smoother(dtype=F64), [[*costs, th.Difference(x[0], start, th.ScaleCostWeight(1.0))]])
    assert_close(smoother.estimate(x[4]).tensor, start.tensor, rtol=0, atol=1e-6)


@pytest.mark.parametrize("trouble", ["no anchor", "stiff", "larger batch"])
def test_a_past_without_a_usable_covariance_is_solved_in_whole(trouble):
    x, updates = loops(th.Point2, draw(1, COUNT, 2, 2))
    if trouble == "no anchor":
        updates[0] = []
    elif trouble == "stiff":
        updates[3][0].weight = th.ScaleCostWeight(2e5)
    else:
        updates[7].append(th.Difference(x[1], th.Point2(draw(3, 2)), th.ScaleCostWeight(1.0)))
    found = []
    for every in (32, 1):
        smoother = fed(th.Smoother(dtype=F64, relinearize_every=every), updates)
        found.append(smoother.estimate(x[-1]).tensor - smoother.estimate(x[-2]).tensor)
    assert_close(*found, rtol=0, atol=1e-6)


def test_a_move_out_of_an_old_costs_domain_is_taken_back():
    x, updates = loops(th.Point2, draw(1, COUNT, 2, 2))
    rate = th.Vector(tensor=torch.ones(1, 1, dtype=F64))
    updates[0].append(th.AutoDiffCostFunction([rate], lambda v, _: v[0].tensor.log(), 1))
    smoother = fed(th.Smoother(dtype=F64, max_iterations=100), updates[:6])
    smoother.update(th.Difference(rate, th.Vector(tensor=-3 * rate.tensor), th.ScaleCostWeight(1.0)))
    assert smoother.update([]).all()
    found = smoother.estimate(rate).tensor.item()
    assert np.log(found) / found + found + 3 == pytest.approx(0, abs=1e-2)


def test_a_refusal_and_a_pickle_lose_nothing():
    x, updates = loops(th.Point2, draw(1, COUNT, 2, 2))
    smoother = fed(th.Smoother(dtype=F64), updates[:9])
    broken = th.Between(x[1], x[9], th.Point2(draw(1, 2) * torch.nan), th.ScaleCostWeight(1.0), "broken")
    with pytest.raises(ValueError, match="'broken' is not finite"):
        smoother.update(broken)
    smoother = fed(pickle.loads(pickle.dumps(fed(smoother, updates[9:12]))), updates[12:])
    batch_solve(updates)
    assert_close(smoother.estimate(x[-1]).tensor, x[-1].tensor, **TIGHT)


def test_a_stored_smoother_goes_on_as_the_one_that_stored_it():
    x, updates = loops(th.SE2, 0.1 * draw(1, COUNT, 2, 3))
    smoother = fed(th.Smoother(dtype=F64), updates[:9])
    resumed = pickle.loads(pickle.dumps(smoother))
    assert_close(*[arrivals(s, x, updates[9:]) for s in (smoother, resumed)], **TIGHT)


def test_an_unasked_solve_of_the_whole_warns_if_it_has_not_converged():
    x, updates = loops(th.SE2, 0.1 * draw(1, COUNT, 2, 3))
    smoother = fed(th.Smoother(dtype=F64), updates[:9])
    smoother.max_iterations = 1
    with pytest.warns(RuntimeWarning, match="element 0 has not converged in max_iterations=1"):
        pickle.dumps(smoother)


@pytest.mark.parametrize("seed", range(2))
def test_a_missing_measurement_of_zero_weight_changes_nothing(seed):
    x, updates = loops(th.SE2, 0.1 * draw(2, COUNT, 2, 3), seed)
    without = arrivals(th.Smoother(dtype=F64, relinearize_every=1), x, updates)
    missing = th.SE2(tensor=torch.full((1, 4), torch.nan, dtype=F64), disable_checks=True)
    updates[5].append(th.Between(x[1], x[5], missing, th.ScaleCostWeight(0.0)))
    assert_close(without, arrivals(th.Smoother(dtype=F64, relinearize_every=1), x, updates), **TIGHT)


def line(smoother, scale, count):
    """Steps of one times the scale, from zero."""
    x, stiff = [th.Vector(1, dtype=F64)], th.ScaleCostWeight(100.0)
    smoother.update(th.Difference(x[0], x[0].copy(), stiff))

    def odometry(optim_vars, _):
        return optim_vars[1].tensor - optim_vars[0].tensor - optim_vars[2].tensor

    for k in range(count):
        x.append(th.Vector(tensor=x[-1].tensor + 1))
        smoother.update(th.AutoDiffCostFunction([x[k], x[k + 1], scale], odometry, 1, stiff))
    return x


@pytest.mark.parametrize("count", [9, 12])
def test_an_old_hinge_that_begins_to_bind_is_obeyed(count):
    smoother, scale = th.Smoother(dtype=F64), th.Vector(tensor=torch.ones(1, 1, dtype=F64))
    limits = th.eb.HingeCost(scale, 0.9, 1.1, 0.0, th.ScaleCostWeight(1e4))
    smoother.update([th.Difference(scale, scale.copy(), th.ScaleCostWeight(1.0)), limits])
    last = line(smoother, scale, count)[-1]
    smoother.update(th.Difference(last, th.Vector(tensor=1.3 * last.tensor), th.ScaleCostWeight(1.0)))
    assert smoother.estimate(scale).tensor.item() == pytest.approx(1.1, abs=1e-4)


def test_the_batch_may_grow_after_old_unknowns_were_recalled():
    smoother, scale = th.Smoother(dtype=F64), th.Vector(tensor=torch.ones(1, 1, dtype=F64))
    smoother.update(th.Difference(scale, scale.copy(), one := th.ScaleCostWeight(1.0)))
    x, steps = line(smoother, scale, 9), torch.tensor([[1.0], [2.0], [3.0]], dtype=F64)
    smoother.update(th.Between(x[0], x[-1], th.Vector(tensor=x[-1].tensor), one))
    smoother.update(th.Between(x[-1], new := th.Vector(tensor=steps), th.Vector(tensor=steps), one))
    assert_close(smoother.estimate(new).tensor, 9 + steps)


def test_the_error_after_a_long_loop_is_within_a_hundredth_of_its_correction(data):
    """The first loop of the Intel graph closes after 270 poses. GTSAM gives the optima, and the odometry alone."""
    pytest.importorskip("gtsam")
    work = str(Path(jobs.__file__).parents[1] / "programs/baselines.py"), data("posegraph/intel.g2o")
    optima = np.array([*jobs.optima(*work, lag=None, poses=300, checks=300).values()])
    ours, odometry = jobs.ours(*work, lag=None, poses=300), jobs.theirs(*work, lag=2, poses=300)
    error, correction = (np.linalg.norm(run["positions"] - optima, axis=1).max() for run in (ours, odometry))
    assert error < 0.01 * correction
