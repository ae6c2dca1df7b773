"""The smoother, against batch solves, finite differences and GTSAM."""

import copy
import gc
import pickle

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import solver as th
from solver import _engine
from solver.optimizer.online import state

F64 = torch.float64
TIGHT = {"rtol": 1e-9, "atol": 1e-9}


def draw(*shape):
    return torch.randn(*shape, dtype=F64)


def walk(kind, measured, weight=2.0, arrays=False):
    """The variables, and each update's costs: a prior, and then links to the last variable and the last but one."""
    values, weight = (
        kind.exp_map(measured.flatten(0, 2)).tensor.unflatten(0, measured.shape[:3]),
        th.ScaleCostWeight(weight),
    )
    count, start = measured.shape[1], kind(dtype=measured.dtype).tensor
    if arrays:
        x = th.Array(kind, start[:, None].repeat_interleave(count, 1), "x")
        links = [
            [th.Between(x[max(t - 2, 0) : t], x[t], th.Array(kind, values[:, t, -t:]), weight)] for t in range(1, count)
        ]
    else:
        x = [kind(tensor=start, name=f"x{t}") for t in range(count)]
        links = [
            [th.Between(x[t + k], x[t], kind(tensor=values[:, t, k]), weight) for k in (-2, -1) if t + k >= 0]
            for t in range(1, count)
        ]
    return x, [[th.Difference(x[0], kind(tensor=values[:, 0, 0]), weight)], *links]


def fed(smoother, updates):
    for costs in updates:
        assert smoother.update(costs).all()
    return smoother


def batch_solve(updates):
    objective = th.Objective(F64)
    for cost in (cost for costs in updates for cost in costs):
        objective.add(cost)
    optimizer = th.LevenbergMarquardt(objective, rel_err_tolerance=1e-15, max_iterations=50)
    optimizer.optimize(backward_mode="implicit")
    return optimizer


@pytest.mark.parametrize("arrays", [False, True])
@pytest.mark.parametrize("lag", [None, 2, 4])
def test_a_linear_problem_is_solved_exactly(lag, arrays):
    measured, weight = draw(2, 9, 2, 2).requires_grad_(), (1 + draw(2, 1).abs()).requires_grad_()
    x, updates = walk(th.Point2, measured, weight, arrays)
    smoother = fed(th.Smoother(lag, F64), updates)
    assert len(smoother) == (9 if lag is None else lag + 1)
    assert not x[8].tensor.any()
    online = smoother.estimate(x[8]).tensor, smoother.covariance(x[8]), smoother.covariance(x[7], x[8])
    optimizer = batch_solve(updates)
    batch = x[8].tensor, optimizer.covariance(x[8]), optimizer.covariance(x[7], x[8])
    assert_close(online, batch, **TIGHT)
    losses = [sum(part.sin().sum() for part in parts) for parts in (online, batch)]
    assert_close(*[torch.autograd.grad(loss, (measured, weight), retain_graph=True) for loss in losses], **TIGHT)


def test_a_wide_prior_is_exact_too():
    marks, poses = th.Array(th.Point2, draw(1, 11, 2)), [th.Point2(draw(1, 2)) for _ in range(4)]
    weight = th.ScaleCostWeight(1.0)
    updates = [[th.Between(pose, marks, th.Array(th.Point2, draw(1, 11, 2)), weight)] for pose in poses]
    updates[0].append(th.Difference(poses[0], th.Point2(draw(1, 2)), weight))
    smoother = th.Smoother(0, F64)
    for costs in updates:
        smoother.update(costs, keep=marks)
    assert [pose in smoother for pose in poses] == [False, False, False, True]
    batch_solve(updates)
    assert_close(smoother.estimate(marks).tensor, marks.tensor, **TIGHT)


def test_gradients_through_marginalised_poses_match_finite_differences():
    def last(measured):
        x, updates = walk(th.SE2, measured)
        smoother = th.Smoother(2, F64, rel_err_tolerance=0, max_iterations=50)
        for costs in updates:
            smoother.update(costs)
        return smoother.estimate(x[-1]).tensor

    assert torch.autograd.gradcheck(last, [(0.2 * draw(1, 6, 2, 3)).requires_grad_()], fast_mode=True)


def test_detach_cuts_the_past_off():
    measured = draw(1, 8, 2, 2).requires_grad_()
    x, updates = walk(th.Point2, measured)
    smoother = fed(th.Smoother(3, F64), updates[:5])
    smoother.estimate(x[4]).tensor.sum().backward()
    assert not smoother.detach().estimate(x[4]).tensor.requires_grad
    fed(smoother, walk(th.Point2, measured)[1][5:])
    (gradient,) = torch.autograd.grad(smoother.estimate(x[7]).tensor.sum(), measured)
    assert gradient.any(3).any(2)[0].tolist() == 5 * [False] + 3 * [True]


def test_a_users_cost_and_what_it_captures():
    gain = torch.tensor(1.3, dtype=F64, requires_grad=True)

    def error(optim_vars, aux_vars):
        return optim_vars[1].tensor - gain * optim_vars[0].tensor - aux_vars[0].tensor

    x, updates = walk(th.Point2, draw(1, 6, 2, 2))
    for t in range(1, 6):
        updates[t].append(th.AutoDiffCostFunction([x[t - 1], x[t]], error, 2, aux_vars=[th.Variable(draw(1, 2))]))
    online = fed(th.Smoother(2, F64), updates).estimate(x[5]).tensor
    batch_solve(updates)
    assert_close(*[(y, torch.autograd.grad(y.sum(), gain)) for y in (online, x[5].tensor)], **TIGHT)


def test_data_is_copied_unless_it_is_as_large_as_a_map():
    def error(optim_vars, aux_vars):
        return optim_vars[0].tensor - aux_vars[0].tensor - aux_vars[1].tensor[:, :1]

    x, small, smoother = th.Vector(1, dtype=F64), th.Variable(draw(1, 1)), th.Smoother(dtype=F64)
    large = th.Variable(torch.ones(1, 20_000, dtype=F64))
    for value in (1.0, 2.0, 6.0):
        small.tensor.fill_(value)
        smoother.update(th.AutoDiffCostFunction([x], error, 1, aux_vars=[small, large]))
    assert smoother.estimate(x).tensor.item() == pytest.approx(4)
    assert sum(x.nbytes for x in smoother._state.window.tables.popitem()[1].data) < 2 * large.tensor.nbytes


def test_time_keep_and_renew():
    a, b, c, d = points = [th.Point2(draw(1, 2)) for _ in range(4)]
    smoother = th.Smoother(1.5, F64)
    smoother.update([th.Difference(v, v.copy(), th.ScaleCostWeight(1.0)) for v in (a, b, c)], 10.0, keep=a)
    smoother.update([], 11.0, renew=[a, b])
    smoother.update(th.Between(c, d, a.copy(), th.ScaleCostWeight(1.0)), 12.0)
    assert [v in smoother for v in points] == [True, True, False, True]
    smoother.update([], 100.0)
    assert [v in smoother for v in points] == [True, False, False, False]
    for time, words in ((99.0, "go back"), (None, "every update")):
        with pytest.raises(ValueError, match=words):
            smoother.update(th.Difference(a, b.copy(), th.ScaleCostWeight(1.0)), time)


def test_an_estimate_stands_for_its_variable():
    x, updates = walk(th.SE2, 0.1 * draw(1, 3, 2, 3))
    smoother = fed(th.Smoother(2, F64), updates)
    found = smoother.estimate(x[2])
    assert (type(found), found.name) == (th.SE2, "x2")
    smoother.update(th.Difference(found, th.SE2(dtype=F64), th.ScaleCostWeight(1e6)))
    assert_close(smoother.estimate("x2").tensor, th.SE2(dtype=F64).tensor)
    assert torch.equal(smoother.covariance("x1"), smoother.covariance(x[1]))
    with pytest.raises(ValueError, match="no variable 'y'"):
        smoother.estimate("y")


def test_a_name_that_has_left_is_said_to_have():
    x, updates = walk(th.Point2, draw(1, 12, 2, 2))
    smoother = fed(th.Smoother(2, F64), updates)
    for t in range(9):  # Some have been marginalised, and some are yet to be.
        for ask in (smoother.estimate, smoother.covariance):
            with pytest.raises(ValueError, match=f"'x{t}', which has left"):
                ask(f"x{t}")
    del x, updates
    gc.collect()
    with pytest.raises(ValueError, match="'x1', which has left"):
        smoother.estimate("x1")
    with pytest.raises(ValueError, match=r"no variable 'door'\. Either it never entered, or it has left"):
        smoother.estimate("door")


def test_a_selections_estimate_stands_for_its_elements():
    x, smoother, one = th.Array(th.Point2, draw(1, 3, 2)), th.Smoother(dtype=F64), th.ScaleCostWeight(1.0)
    start, step = th.Point2(draw(1, 2)), th.Point2(draw(1, 2))
    smoother.update(th.Difference(x[1], start, one))
    smoother.update(th.Between(smoother.estimate(x[1]), x[2], step, one))
    assert len(smoother) == 2
    assert_close(smoother.estimate(x[2]).tensor[:, 0], start.tensor + step.tensor, **TIGHT)


@pytest.mark.parametrize("start", [0, -1, 1.7e9])
def test_round_off_in_the_times_does_not_shorten_the_window(start):
    smoother = th.Smoother(0.3, F64)
    for t in range(14):
        smoother.update(
            th.Difference(th.Point2(draw(1, 2)), th.Point2(draw(1, 2)), th.ScaleCostWeight(1.0)), start + t / 10
        )
        assert len(smoother) == min(t + 1, 4)


def test_default_names_keep_clear_of_a_stored_smoothers():
    name, smoother = f"Point2__{int(th.Point2().name.split('__')[1]) + 1000}", th.Smoother()
    smoother.update(th.Difference(th.Point2(name=name), th.Point2(), th.ScaleCostWeight(1.0)))
    resumed = pickle.loads(pickle.dumps(smoother))
    assert not any(th.Point2() in resumed for _ in range(1000))


class Named(th.Difference):
    def error(self):
        return super().error() + len(self.name)


def test_a_bad_update_is_refused_by_name_and_changes_nothing():
    x, updates = walk(th.SE2, 0.1 * draw(2, 8, 2, 3))
    smoother, one, z = fed(th.Smoother(2, F64), updates[:5]), th.ScaleCostWeight(1.0), th.SE2(dtype=F64)
    broken = th.SE2(tensor=torch.cat([z.tensor, z.tensor * torch.nan]), name="z", disable_checks=True)
    wide = th.SE2.rand(3, dtype=F64)
    for cost, words in [
        (th.Between(x[4], x[5], broken, one, "edge"), "'edge' is not finite for batch element 1.*'z' holds NaN"),
        (th.Between(x[4], broken, z, one), "'z' enters with NaN"),
        (th.Between(x[5], x[1], z, one, "late"), "'late' is on 'x1', which has left"),
        (th.Between(x[5], th.SE2(dtype=F64, name="x0"), z, one), "'x0', which has left"),
        (th.Between(x[4], x[5], th.SE2(name="single"), one), "'single'.*float32"),
        (th.Between(x[4], x[5], wide, one), wide.name),
        (th.Difference(th.Point2(draw(1, 2), "x2"), th.Point2(draw(1, 2)), one), "'x2'.*another class"),
        (Named(x[5], z, one), "Named reads its own name"),
        ("cost", "takes costs"),
    ]:
        with pytest.raises(ValueError, match=words):
            smoother.update([*updates[5], cost])
        assert x[5] not in smoother
    expected = fed(th.Smoother(2, F64), updates).estimate(x[7]).tensor
    assert_close(fed(smoother, updates[5:]).estimate(x[7]).tensor, expected, rtol=0, atol=1e-14)


def drive(lag, interlude=lambda smoother, costs: None):
    """The estimates of a path whose every other update is odometry alone, which its start meets without a solve.
    Before each update, `interlude` gets the smoother and that update's costs."""
    generator, weight = torch.Generator().manual_seed(lag), th.ScaleCostWeight(torch.tensor(10.0, dtype=F64))
    moves = th.SE2.exp_map(0.2 * torch.randn(40, 3, dtype=F64, generator=generator)).tensor.split(1)
    smoother, x = th.Smoother(lag, F64), [th.SE2(dtype=F64)]
    smoother.update(th.Difference(x[0], th.SE2(dtype=F64), weight))
    for k in range(1, 20):
        odometry, closure = th.SE2(tensor=moves[k]), th.SE2(tensor=moves[20 + k])
        x.append(smoother.estimate(x[-1]).compose(odometry))
        costs = [th.Between(x[-2], x[-1], odometry, weight)]
        costs += [th.Between(x[-3], x[-1], closure, weight)] if k > 1 and k % 2 else []
        interlude(smoother, costs)
        smoother.update(costs)
        yield smoother.estimate(x[-1]).tensor


@pytest.mark.parametrize("lag", [3, 5])
def test_later_estimates_do_not_depend_on_refused_updates(lag):
    def refused(smoother, costs):
        broken = th.SE2(tensor=torch.full((1, 4), torch.nan, dtype=F64), disable_checks=True)
        with pytest.raises(ValueError, match="not finite"):
            smoother.update([*costs, th.Between(*costs[0].optim_vars, broken, costs[0].weight)])

    assert all(map(torch.equal, drive(lag, refused), drive(lag)))


@pytest.mark.parametrize("lag", [3, 5])
def test_later_estimates_do_not_depend_on_saving(lag):
    def saved(smoother, _):
        pickle.dumps(smoother)

    assert all(map(torch.equal, drive(lag, saved), drive(lag)))


@pytest.mark.parametrize("arrays", [False, True])
@pytest.mark.parametrize("duplicate", [lambda s: pickle.loads(pickle.dumps(s)), copy.deepcopy, copy.copy])
def test_a_stored_smoother_resumes(duplicate, arrays):
    x, updates = walk(th.SE2, 0.1 * draw(2, 9, 2, 3), arrays=arrays)
    first = fed(th.Smoother(3, F64), updates[:6])
    second = duplicate(duplicate(first))
    with pytest.raises(ValueError, match="has left"):
        second.update(updates[1])
    assert_close(*[fed(s, updates[6:]).estimate(x[8]).tensor for s in (first, second)], rtol=0, atol=1e-12)


@pytest.mark.parametrize("dtype", [torch.float32, F64])
def test_a_window_without_an_anchor_stays_without_one(dtype):
    x, updates = walk(th.SE2, 0.1 * draw(1, 30, 2, 3).to(dtype))
    smoother = fed(th.Smoother(3, dtype), updates[1:])
    with pytest.raises(RuntimeError, match=r"do not determine 'x2\d'"):
        smoother.covariance(x[29])
    anchored = fed(th.Smoother(3, dtype), updates)
    assert_close(*[s.estimate(x[27]).local(s.estimate(x[29])) for s in (smoother, anchored)], rtol=0, atol=1e-3)


@pytest.mark.parametrize(("dtype", "anchor"), [(F64, 0.0), (F64, 1e-6), (torch.float32, 0.0), (torch.float32, 1e-6)])
def test_a_window_with_no_anchor_to_speak_of_does_not_jump_to_a_cold_start(dtype, anchor):
    smoother, step = th.Smoother(10, dtype), th.SE2(torch.tensor([[1, 0, 0.01]], dtype=dtype))
    pose = true = th.SE2(dtype=dtype)
    smoother.update(th.Difference(pose, pose.copy(), th.ScaleCostWeight(anchor)))
    for t in range(25):
        assert smoother.update(th.Between(pose, new := pose.copy(f"x{t}"), step, th.ScaleCostWeight(10.0)))
        pose, true = smoother.estimate(new), true.compose(step)
        assert_close(pose.tensor, true.tensor, rtol=0, atol=1e-3)


def test_a_window_without_an_anchor_does_not_jump_to_a_new_landmark():
    smoother, poses, weight = (
        th.Smoother(dtype=F64),
        [th.SE2(dtype=F64), th.SE2.randn(1, dtype=F64)],
        th.ScaleCostWeight(1.0),
    )
    smoother.update(th.Between(*poses, poses[1].copy(), weight))
    for seen in draw(3, 1, 2):
        inputs = [poses[1], landmark := th.Point2(draw(1, 2))]
        smoother.update(th.AutoDiffCostFunction(inputs, sighting, 2, aux_vars=[th.Variable(seen)]))
        found = [smoother.estimate(v).tensor for v in (poses[0], landmark)]
        assert_close(found, [poses[0].tensor, poses[1].transform_from(seen).tensor], **TIGHT)


def sighting(optim_vars, aux_vars):
    return optim_vars[0].transform_to(optim_vars[1]).tensor - aux_vars[0].tensor


def test_memory_does_not_grow():
    def run(pose, count):
        for _ in range(count):
            pose, last = th.Point2(draw(1, 2)), pose
            smoother.update(th.Between(last, pose, step, weight))
        gc.collect()
        return pose, len(gc.get_objects()), len(pickle.dumps(smoother))

    smoother, step, weight = th.Smoother(2, F64), th.Point2(draw(1, 2)), th.ScaleCostWeight(1.0)
    with torch.inference_mode():
        pose, *before = run(run(th.Point2(draw(1, 2)), 10)[0], 10)
        pose, *after = run(pose, 120)
    assert max(np.subtract(after, before)) < 100  # Less than an object, or a stored byte, for each update.


def test_it_agrees_with_gtsams_fixed_lag_smoother():
    gtsam = pytest.importorskip("gtsam")
    x, updates = walk(th.SE2, 0.02 * draw(1, 12, 2, 3))
    ours, theirs, noise = (
        th.Smoother(3, F64),
        gtsam.BatchFixedLagSmoother(3.0),
        gtsam.noiseModel.Isotropic.Sigma(3, 0.5),
    )

    def pose(variable):
        return gtsam.Pose2(*variable.xy().tensor[0].tolist(), variable.theta().item())

    for t, costs in enumerate(updates):
        graph, values = gtsam.NonlinearFactorGraph(), gtsam.Values()
        for cost in costs:
            keys, factor = map(x.index, cost.optim_vars), gtsam.BetweenFactorPose2 if t else gtsam.PriorFactorPose2
            graph.add(factor(*keys, pose(next(cost.aux_vars)), noise))
        values.insert(t, gtsam.Pose2())
        theirs.update(graph, values, {t: float(t)})
        ours.update(costs)
        assert len(ours) == theirs.calculateEstimate().size()
        assert np.abs(theirs.calculateEstimatePose2(t).localCoordinates(pose(ours.estimate(x[t])))).max() < 1e-4


@pytest.mark.parametrize("dtype", [torch.float32, F64])
def test_only_costs_that_are_met_to_round_off_need_no_solve(dtype, monkeypatch):
    solves, solve, weight = [], _engine.solve_problem, th.ScaleCostWeight(3.0)
    monkeypatch.setattr(_engine, "solve_problem", lambda *arguments: solves.append(1) or solve(*arguments))
    smoother, pose, small = th.Smoother(dtype=dtype), th.SE2.randn(2, dtype=dtype), 1000 * torch.finfo(dtype).eps
    smoother.update(th.Difference(pose, pose.copy(), weight))
    for t in range(12):
        true = pose.compose(odometry := th.SE2.randn(2, dtype=dtype))
        new = true.retract(torch.tensor([[0, 0, 0], [small * (t > 9), 0, 0]], dtype=dtype))
        assert smoother.update(th.Between(pose, new, odometry, weight)).tolist() == [True, True]
        assert_close((pose := smoother.estimate(new)).tensor, true.tensor, rtol=0, atol=small / 10)
    assert len(solves) == 4  # The first prior, the first edge, and the two that start off.


@pytest.mark.parametrize("kind", [th.SE2, th.SE3])
def test_a_small_turn_far_from_the_origin_is_not_taken_for_round_off(kind):
    units = torch.eye(kind().dof())
    smoother, pose, weight = th.Smoother(dtype=torch.float32), kind.exp_map(1e4 * units[:1]), th.ScaleCostWeight(1.0)
    for turn in (0.0, 2e-3):
        assert smoother.update(th.Difference(pose, pose.retract(turn * units[-1:]), weight))
    assert pose.local(smoother.estimate(pose))[0, -1].item() == pytest.approx(1e-3, rel=1e-3)


class Angle(th.Manifold):
    """A user's manifold, with an attribute."""

    def __init__(self, value, scale=2.0):
        super().__init__(tensor=value)
        self.scale = scale

    _init_tensor = None

    def dof(self):
        return 1

    def _retract_impl(self, delta):
        return Angle(self.tensor + self.scale * delta, self.scale)

    def _local_impl(self, variable2, jacobians=None):
        return (variable2.tensor - self.tensor) / self.scale


def gap(optim_vars, aux_vars):
    return optim_vars[1].tensor - optim_vars[0].tensor - aux_vars[0].tensor


LINKS = {
    "own manifold": (gap, {}),
    "complex": (lambda x, z: gap(x, z) * (1 + 2j), {}),
    "NumPy": (lambda x, z: torch.from_numpy(gap(x, z).numpy(force=True) * 2), {"autograd_mode": "numeric"}),
    "integer data": (lambda x, z: gap(x, z) * z[1].tensor, {"pure": True}),
}


@pytest.mark.parametrize("lag", [1, None])
@pytest.mark.parametrize("case", LINKS)
def test_users_classes_and_residuals_of_every_kind(case, lag, monkeypatch):
    monkeypatch.setattr(state, "_FEW", 2)
    (error, options), one = LINKS[case], th.ScaleCostWeight(1.0)
    x = [Angle(draw(2, 1)) if case == "own manifold" else th.Vector(tensor=draw(2, 1)) for _ in range(6)]
    updates = [[th.Difference(v, v.copy(), one)] for v in x]
    for t in range(1, 6):
        data = [th.Variable(draw(2, 1)), th.Variable(torch.tensor([[t]]))]
        updates[t].append(th.AutoDiffCostFunction(x[t - 1 : t + 1], error, 1, aux_vars=data, **options))
    online = fed(copy.deepcopy(fed(th.Smoother(lag, F64), updates[:3])), updates[3:]).estimate(x[5]).tensor
    batch_solve(updates)
    assert_close(online, x[5].tensor, rtol=0, atol=1e-7)


def test_a_poor_start_is_damped():
    """From here the undamped step on an arctangent diverges."""

    def error(optim_vars, aux_vars):
        return optim_vars[0].tensor.atan()

    x, smoother = th.Vector(tensor=torch.tensor([[1.5], [3.0], [10.0]], dtype=F64)), th.Smoother(dtype=F64)
    assert smoother.update(th.AutoDiffCostFunction([x], error, 1)).all()
    assert smoother.estimate(x).tensor.abs().max() < 1e-9


def test_gradients_reach_inertial_samples_and_their_noise():
    def last(rates, forces, noise):
        smoother, weight = th.Smoother(1, F64, rel_err_tolerance=0), th.ScaleCostWeight(10.0)
        pose, velocity, bias = th.SE3(dtype=F64), th.Vector(3, dtype=F64), th.Vector(6, dtype=F64)
        smoother.update([th.Difference(v, v.copy(), weight) for v in (pose, velocity, bias)], keep=bias)
        for k in range(3):
            motion = th.eb.preintegrate(rates[k, None], forces[k, None], 0.05, noise[0], noise[1])
            end, speed = motion.predict(pose, velocity)
            fix = th.eb.PositionFix(end, [0.1 * k, 0.0, 0.0], weight=weight)
            smoother.update([th.eb.InertialMotion(pose, velocity, end, speed, bias, motion), fix])
            pose, velocity = smoother.estimate(end), smoother.estimate(speed)
        return pose.tensor

    inputs = draw(3, 4, 3), draw(3, 4, 3) + torch.tensor([0, 0, 9.81]), torch.tensor([0.1, 0.5], dtype=F64)
    assert torch.autograd.gradcheck(last, [x.requires_grad_() for x in inputs], eps=1e-4, fast_mode=True)


@pytest.mark.parametrize("timed", [False, True])
def test_an_update_without_costs_iterates_and_ages_nothing(timed):
    smoother, x, y = th.Smoother(1, F64, max_iterations=1), th.Vector(1, dtype=F64), th.Vector(1, dtype=F64)
    smoother.update([])
    cube = th.AutoDiffCostFunction([x], lambda v, _: (v[0].tensor + 1.5) ** 3 - 8, 1)
    smoother.update(th.Difference(y, y.copy(), th.ScaleCostWeight(1.0)), 5.0 if timed else None)
    assert not smoother.update(cube, 6.0 if timed else None).all()
    for _ in range(30):
        converged = smoother.update([])
    assert converged.all() and y in smoother
    assert smoother.estimate(x).tensor.item() == pytest.approx(0.5)
    if timed:
        smoother.update([], time=6.5)
        assert x in smoother and y not in smoother


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("lag", [0, 2, None])
@pytest.mark.parametrize(("measured", "weight"), [(torch.inf, 1.0), (0.0, torch.inf)])
def test_a_bounded_loss_does_not_let_an_infinite_error_in(lag, measured, weight):
    def vector(*values):
        return th.Vector(tensor=torch.tensor(values, dtype=F64)[:, None])

    def echo(variable, measured, weight):
        cost = th.Difference(variable, vector(0.0, measured), th.ScaleCostWeight(weight))
        return th.RobustCostFunction(cost, th.WelschLoss, vector(0.0), name="echo")

    smoother, x, one = th.Smoother(lag, F64), [vector(0.0) for _ in range(8)], th.ScaleCostWeight(1.0)
    smoother.update([th.Difference(x[0], vector(0.0, 0.0), one), echo(x[0], 0.0, 1.0)])
    assert smoother.update(echo(x[0], 1e200, 1.0), renew=x[0]).all()  # It is finite, and is merely an outlier.
    with pytest.raises(ValueError, match=f"'echo' is not finite for batch element {int(weight == 1)}"):
        smoother.update(echo(x[0], measured, weight))
    for a, b in zip(x, x[1:]):
        assert smoother.update(th.Between(a, b, vector(1.0), one)).all()
    assert_close(smoother.estimate(x[7]).tensor, vector(7.0, 7.0).tensor)


def test_a_batch_element_without_a_covariance_is_told_in_the_users_names():
    smoother, marks = th.Smoother(2, F64), th.Array(th.Point2, draw(1, 4, 2), "marks")
    weights = th.Array(th.Variable, torch.tensor([[2.0, 2, 2], [2, 0, 2]], dtype=F64)[:, :, None])
    pose = th.SE2(dtype=F64)
    smoother.update(th.Difference(pose, pose.copy(), th.ScaleCostWeight(1.0)))
    smoother.update(th.Difference(marks[1:], th.Point2(dtype=F64), th.ScaleCostWeight(weights)))
    with pytest.warns(RuntimeWarning, match=r"element 1 has no covariance.* determine 'marks'\[2\]"):
        covariance = smoother.covariance(marks[1])
    assert_close(covariance[0, 0], torch.eye(2, dtype=F64) / 4)
    assert covariance[1].isnan().all()
    with pytest.warns(RuntimeWarning):
        assert smoother.covariance(marks[:0], pose).shape == (2, 0, 2, 3)


@pytest.mark.parametrize("loss", [th.HuberLoss, th.CauchyLoss, th.WelschLoss])
def test_a_loss_that_is_not_finite_is_refused_even_where_the_error_is_zero(loss):
    smoother, x, weight = th.Smoother(2, F64), [th.Point2(dtype=F64) for _ in range(3)], th.ScaleCostWeight(1.0)
    link = lambda a, b, radius: th.RobustCostFunction(th.Between(a, b, th.Point2(dtype=F64), weight), loss, radius)  # noqa: E731
    smoother.update([th.Difference(x[0], x[0].copy(), weight), link(x[0], x[1], 0.0)])
    with pytest.raises(ValueError, match="holds NaN"):
        smoother.update(link(x[1], x[2], torch.nan))
    assert smoother.update(link(x[1], x[2], 0.0))


def test_a_float32_window_without_an_anchor_stays_where_it_is():
    """Each pose is composed from the last estimate, and so is a little further off the group."""
    torch.manual_seed(0)
    smoother, weight, poses = th.Smoother(25, torch.float32), th.ScaleCostWeight(10.0), [last := th.SE3()]
    motion = th.SE3.exp_map(torch.tensor([[1, 0, 0, 0, 0, 0.2]]))
    for _ in range(200):
        once, twice = (z.retract(0.01 * torch.randn(1, 6)) for z in (motion, motion.compose(motion)))
        poses.append(last.compose(once))
        assert smoother.update([th.Between(a, poses[-1], z, weight) for a, z in zip(poses[-2::-1], (once, twice))])
        assert smoother.estimate(poses[-2]).local(last).norm() < 0.05
        last = smoother.estimate(poses[-1])


def test_with_no_tolerance_a_robust_estimate_is_exact_to_round_off():
    """Reweighting converges only linearly, so an early stop would show in the slope of the cost."""
    y, x = torch.tensor([0.0, 0.3, 1.1, 1.6], dtype=F64), th.Vector(1, dtype=F64)
    smoother = th.Smoother(dtype=F64, rel_err_tolerance=0, max_iterations=500)
    costs = th.Difference(x, th.Array(th.Vector, y.view(1, 4, 1)), th.ScaleCostWeight(1.0))
    assert smoother.update(th.RobustCostFunction(costs, th.WelschLoss, 0.0))
    errors = smoother.estimate(x).tensor - y
    assert (errors * (-(errors**2)).exp()).sum().abs() < 1e-13


def test_an_approximate_gradient_is_announced():
    """The start is a maximum of the cost, where the Hessian is negative."""
    x, radius = th.Vector(1, dtype=F64), th.Variable(torch.ones(1, 1, dtype=F64, requires_grad=True))
    ring = th.AutoDiffCostFunction([x], lambda v, a: v[0].tensor ** 2 - a[0].tensor, 1, aux_vars=[radius])
    with pytest.warns(UserWarning, match="batch element 0 .* is approximate"):
        th.Smoother(dtype=F64).update([ring, th.Difference(x, x.copy(), th.ScaleCostWeight(0.1))])


@pytest.mark.parametrize("dtype", [F64, torch.float32])
def test_starts_at_a_constant_velocity_do_not_leave_the_group(dtype):
    step, weight = torch.tensor([[0.1, 0, 0, 0.01, 0.02, 0.03]], dtype=dtype), th.ScaleCostWeight(1.0)
    smoother, before, last = th.Smoother(3, dtype), th.SE3(dtype=dtype), th.SE3(dtype=dtype)
    for t in range(60):
        pose, truth = th.SE3(tensor=last.compose(before.between(last)).tensor), th.SE3.exp_map(t * step)
        smoother.update(th.Difference(pose, truth, weight))
        before, last = last, smoother.estimate(pose)
    assert_close(last.tensor, truth.tensor, rtol=0, atol=1e4 * torch.finfo(dtype).eps)


def test_what_it_would_misread_is_refused():
    smoother, x, objective, weight = th.Smoother(1.0), th.Vector(1, name="x"), th.Objective(), th.ScaleCostWeight(1.0)
    objective.add(th.Difference(x, th.Vector(1), weight))
    for stamp in (torch.tensor(1.7e9), np.float32(1.7e9)):
        with pytest.raises(ValueError, match="keep it in float64"):
            smoother.update(objective, time=stamp)
    smoother.update(objective, time=torch.tensor(100.0))
    with pytest.raises(ValueError, match="two variables named 'x'"):
        smoother.update(th.Between(smoother.estimate(x), th.Vector(1, name="x"), th.Vector(1), weight), time=100.1)
    objective.fix(x)
    with pytest.raises(ValueError, match="fixed values, bounds and constraints"):
        smoother.update(objective, time=100.1)


@pytest.mark.parametrize("form", ["x{}", "pose_{:04}_left"])
def test_a_numbered_name_that_has_left_is_refused_though_no_variable_bears_it(form):
    def link(i, j):
        first, second = (th.Vector(1, dtype=F64, name=form.format(k)) for k in (i, j))
        return th.Between(first, second, th.Vector(tensor=draw(1, 1)), th.ScaleCostWeight(1.0))

    smoother = th.Smoother(2, F64)
    for t in range(20):
        smoother.update(link(t, t + 1))
    gc.collect()
    for resumed in (smoother, pickle.loads(pickle.dumps(smoother))):
        for t in range(17):
            with pytest.raises(ValueError, match=f"'{form.format(t)}', which has left"):
                resumed.update(link(t, 20))
        assert form.format(3) not in resumed and resumed.update(link(20, 21)).all()


@pytest.mark.parametrize(("dtype", "huge"), [(torch.float32, 1e20), (F64, 1e160)])
def test_a_weight_that_overflows_is_refused_even_where_its_cost_is_met(dtype, huge):
    smoother, x = th.Smoother(3, dtype), th.Point2(dtype=dtype)
    smoother.update(th.Difference(x, x.copy(), th.ScaleCostWeight(1.0)))
    with pytest.raises(ValueError, match="overflows.*'stiff'"):
        smoother.update(th.Difference(x, x.copy("same"), th.ScaleCostWeight(huge), name="stiff"))
    smoother.update(th.Difference(x, th.Point2(torch.ones(1, 2, dtype=dtype)), th.ScaleCostWeight(1.0)))
    assert_close(smoother.estimate(x).tensor, torch.full((1, 2), 0.5, dtype=dtype))


@pytest.mark.parametrize("lag", [1, None])
def test_names_that_spell_one_number_in_two_ways_differ(lag):
    smoother, one = th.Smoother(lag, F64), th.Vector(tensor=torch.ones(1, 1, dtype=F64))
    smoother.update(th.Difference(last := th.Vector(1, dtype=F64, name="x1"), one, weight := th.ScaleCostWeight(1.0)))
    for name in ("x2", "x01", "x02", "x001", "x\N{ARABIC-INDIC DIGIT ONE}"):
        assert name not in smoother
        smoother.update(th.Between(last, last := th.Vector(1, dtype=F64, name=name), one, weight))
    assert smoother.estimate(last).tensor.item() == pytest.approx(6)


def test_a_float32_window_keeps_its_anchor_far_down_a_corridor():
    """The heading's variance is the sum of the steps'. Turning the window moves its poses far, which is no gauge."""
    smoother, weight = th.Smoother(10), th.DiagonalCostWeight(torch.tensor([[10.0, 10.0, 0.5]]))
    pose, step = th.SE2(), th.SE2(torch.tensor([[1.0, 0.0, 0.0]]))
    smoother.update(th.Difference(pose, th.SE2(), weight))
    for _ in range(849):
        smoother.update(th.Between(pose, pose := pose.compose(step), step, weight))
    assert smoother.covariance(pose)[0, 2, 2].item() == pytest.approx(850 * 4, rel=0.02)
