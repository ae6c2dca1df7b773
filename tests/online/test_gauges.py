"""A short lag gives what holding everything gives, whatever moves with the scene and whatever does not."""

import math

import pytest
import torch
from torch.testing import assert_close

import solver as th

F64 = torch.float64
ALL = 1000  # A lag under which nothing is marginalised.


def row(*values):
    return torch.tensor([values], dtype=F64)


def weight(*values):
    return th.ScaleCostWeight(row(*values).T)


def seen_by(optim_vars, aux_vars):
    return optim_vars[0].transform_to(optim_vars[1].tensor).tensor - aux_vars[0].tensor


def seen_from_world(optim_vars, aux_vars):
    return optim_vars[0].transform_from(optim_vars[1].tensor).tensor - aux_vars[0].tensor


def seen_through_mount(optim_vars, aux_vars):
    return optim_vars[0].compose(optim_vars[2]).transform_to(optim_vars[1].tensor).tensor - aux_vars[0].tensor


def drive(lag, error, *, odometry=False, origin=0.0, fixes=(0.0,)):
    """Past landmarks that are in view for five steps. Gives the last position, and its heading's variance."""
    torch.manual_seed(0)
    flip = th.SE2.inverse if error is seen_from_world else th.SE2.copy
    smoother, truth, marks = th.Smoother(lag, F64), th.SE2(row(origin, origin, 0)), []
    pose, mounts = truth, [th.SE2(dtype=F64)] * (error is seen_through_mount)
    for k in range(24):
        motion = th.SE2(row(1, 0, 0.2 * math.sin(k / 3)))
        truth, measured = truth.compose(motion), motion.retract(0.02 * torch.randn(1, 3, dtype=F64))
        new = flip(pose.compose(measured)).copy(f"pose {k}")
        if k == 0:
            costs = [th.Difference(v, v.copy(), weight(w)) for v, w in [(new, 1.0), *[(m, 100.0) for m in mounts]]]
        else:
            costs = [th.Between(pose, new, measured, weight(50.0))] if odometry else []
        costs += [th.eb.PositionFix(new, truth.xy().tensor, weight=weight(*fixes))] * odometry
        for side in (-4, 4):
            place = truth.transform_from(row(3, side) + torch.randn(1, 2, dtype=F64))
            start = flip(new).transform_from(truth.transform_to(place)).tensor + 0.1 * torch.randn(1, 2, dtype=F64)
            marks.append((place, th.Vector(tensor=start)))
        for place, mark in marks[-10:]:
            found = th.Variable(truth.transform_to(place).tensor + 0.1 * torch.randn(1, 2, dtype=F64))
            costs.append(th.AutoDiffCostFunction([new, mark, *mounts], error, 2, weight(10.0), [found]))
        assert smoother.update(costs, keep=mounts, renew=[mark for _, mark in marks[-10:]]).all()
        pose = smoother.estimate(new)
        pose = pose.inverse() if error is seen_from_world else pose
    return pose.xy().tensor - origin, smoother.covariance(new)[:, 2, 2]


@pytest.mark.parametrize(
    ("error", "options"),
    [
        (seen_by, {}),
        (seen_from_world, {}),
        (seen_by, {"odometry": True, "origin": 1e4}),
        (seen_through_mount, {"odometry": True}),
        (seen_through_mount, {"odometry": True, "origin": 1e4}),
    ],
)
def test_a_loosely_anchored_map_stays_put(error, options):
    """Without odometry, only landmarks are in the priors. The anchor gives the heading a variance of one."""
    (position, variance), (expected, _) = (drive(lag, error, **options) for lag in (2, ALL))
    assert_close(position, expected, rtol=0, atol=5e-3)
    assert variance.item() == pytest.approx(1, abs=0.02)


def test_each_batch_element_is_as_alone():
    together = drive(2, seen_by, odometry=True, fixes=(0.0, 10.0))[0]
    alone = [drive(2, seen_by, odometry=True, fixes=(fix,))[0] for fix in (0.0, 10.0)]
    assert_close(together, torch.cat(alone), rtol=0, atol=1e-8)


def moves_at(optim_vars, aux_vars):
    """The position follows the velocity, whose change is measured in the body's frame."""
    (a, u, b, v), (measured,) = optim_vars, aux_vars
    world = torch.stack([b.xy().tensor - a.xy().tensor - u.tensor, v.tensor - u.tensor], dim=1)
    body = a.rotation.unrotate(world).flatten(1)
    return torch.cat([body, a.rotation.local(b.rotation)], dim=1) - measured.tensor


def speed(optim_vars, aux_vars):
    return optim_vars[0].rotation.unrotate(optim_vars[1].tensor).tensor - aux_vars[0].tensor


def test_velocities_turn_with_the_heading():
    torch.manual_seed(0)
    smoother, pose, velocity = th.Smoother(1, F64), th.SE2(dtype=F64), th.Vector(tensor=row(1, 0))
    smoother.update(th.Difference(pose, pose.copy(), weight(1.0)))
    for _ in range(20):
        new, faster = pose.compose(th.SE2(row(1, 0, 0))), th.Vector(tensor=velocity.tensor)
        inertial, wheels = 0.01 * torch.randn(1, 5, dtype=F64), row(1, 0) + 0.1 * torch.randn(1, 2, dtype=F64)
        link = th.AutoDiffCostFunction(
            [pose, velocity, new, faster], moves_at, 5, weight(100.0), [th.Variable(inertial)]
        )
        smoother.update([link, th.AutoDiffCostFunction([new, faster], speed, 2, weight(10.0), [th.Variable(wheels)])])
        pose, velocity = smoother.estimate(new), smoother.estimate(faster)
    assert smoother.covariance(pose)[0, 2, 2].item() == pytest.approx(1, abs=0.005)


def test_a_prior_that_was_stored_with_a_frame_stays_blind_to_a_common_motion():
    pose, mark = th.SE2(row(1, 2, 0)), th.Point2(row(4, 2))
    made = th.LinearPrior([mark, pose], row([1, 0, -1, 0, 0], [0, 1, 0, -1, -3]))
    state = {name: value for name, value in made.__getstate__().items() if name not in ("_roles", "_reference")}
    (prior := object.__new__(th.LinearPrior)).__setstate__(state | {"_frame": 1, "_aux_names": made._aux_names[:-1]})
    motion = th.SE2(row(3, -1, 2))
    pose.update(motion.compose(pose))
    mark.update(motion.transform_from(mark))
    assert_close(prior.error(), row(0, 0))


def ring(count):
    """Poses around a circle, and a function that gives a noisy edge between two of them."""
    poses = [th.SE2.exp_map(row(2 * k, 0, 2 * math.pi * k / count)) for k in range(count)]
    x = [pose.copy(f"pose {k}") for k, pose in enumerate(poses)]
    noise = 0.02 * torch.randn(count, count, 1, 3, dtype=F64, generator=torch.Generator().manual_seed(0))
    return x, lambda i, j: th.Between(x[i], x[j], poses[i].between(poses[j]).retract(noise[i, j]), weight(50.0))


@pytest.mark.parametrize("anchor", ["fix", "cost"])
def test_a_prior_from_relative_costs_is_blind_to_a_common_motion_whatever_anchors_the_graph(anchor):
    (x, edge), objective = ring(24), th.Objective(dtype=F64)
    for k in range(24):
        objective.add(edge(k, (k + 1) % 24))
    objective.fix(x[0]) if anchor == "fix" else objective.add(th.Difference(x[0], x[0].copy(), weight(1e3)))
    prior = objective.marginalize([pose for k, pose in enumerate(x) if k % 3])
    before = prior.error()
    for pose in x:
        pose.update(th.SE2(row(3, -2, 1)).compose(pose))
    assert_close(prior.error(), before)


def test_a_gimbal_does_not_become_the_reference():
    (x, edge), smoother = ring(30), th.Smoother(3, F64)
    pan = [th.SO2(dtype=F64) for _ in x]
    for k in range(30):
        costs = [th.Between(pan[j], pan[k], th.SO2(dtype=F64), weight(10.0)) for j in range(max(k - 2, 0), k)]
        costs += [edge(j, k) for j in range(max(k - 3, 0), k)]
        smoother.update(costs or [th.Difference(v, v.copy(), weight(1.0)) for v in (pan[0], x[0])])
    assert smoother.covariance(x[-1])[0, 2, 2].item() == pytest.approx(1, abs=0.01)


def test_without_a_lag_old_poses_follow_a_loop_that_closes_after_a_long_drift(data):
    """The graph is anchored firmly, so its old poses are much better known than its new ones."""
    graph = th.io.read(data("posegraph/MIT.g2o"))

    def run(every):
        smoother, x, path = th.Smoother(None, F64, relinearize_every=every), [th.SE2(dtype=F64)], []
        smoother.update(th.Difference(x[0], x[0].copy(), weight(1e3)))
        for k in range(1, len(graph.poses)):
            rows = (graph.edges.max(1) == k).nonzero()[0]
            z = [th.SE2(row(*graph.measurements[r])) for r in rows]
            step = next(m if graph.edges[r, 1] == k else m.inverse() for r, m in zip(rows, z) if graph.odometry[r])
            x.append(smoother.estimate(x[-1]).compose(step))
            weights = [th.DiagonalCostWeight(row(*graph.information[r].diagonal()).sqrt()) for r in rows]
            smoother.update([th.Between(x[i], x[j], m, w) for (i, j), m, w in zip(graph.edges[rows], z, weights)])
            path.append(smoother.estimate(x[k]).xy().tensor)
        return torch.cat(path)

    assert (run(32) - run(1)).square().sum(1).mean().sqrt() < 0.2


def test_kept_keyframes_stay_together_as_the_window_moves_away():
    """Position fixes early on leave them better known than the later poses, which close the loop on them."""
    lap, count = 70, 90

    def run(lag):
        torch.manual_seed(0)
        truth = [th.SE3.exp_map(row(k, 0, 0, 0, 0, 2 * math.pi * k / lap)) for k in range(count)]
        smoother, x = th.Smoother(lag, F64), [truth[0].copy("pose 0")]
        smoother.update(th.Difference(x[0], truth[0], weight(1.0)), keep=x[0])
        for k in range(1, count):
            seen = [j for j in (k - 1, k - 2) if j >= 0] + [k - lap] * (k >= lap and k % 5 == 0)
            z = [truth[j].between(truth[k]).retract(0.03 * torch.randn(1, 6, dtype=F64)) for j in seen]
            x.append(smoother.estimate(x[-1]).compose(z[0]))
            costs = [th.Between(x[j], x[k], measured, weight(1 / 0.03)) for j, measured in zip(seen, z)]
            if k in (10, 20, 30):
                costs.append(th.eb.PositionFix(x[k], truth[k].translation().tensor, weight=weight(2.0)))
            smoother.update(costs, keep=[x[k]] * (k % 5 == 0))
        return torch.cat([smoother.estimate(pose).translation().tensor for pose in x[::5]])

    assert_close(run(3), run(ALL), rtol=0, atol=0.1)


def on_arm(optim_vars, aux_vars):
    return optim_vars[0].transform_from(optim_vars[1].tensor).tensor - aux_vars[0].tensor


def test_a_lever_arm_is_no_landmark_though_it_seems_one_at_rest_at_the_origin():
    def run(lag):
        torch.manual_seed(0)
        smoother, truth, arm = th.Smoother(lag, F64), th.SE2(dtype=F64), th.Point2(row(0.6, 0.5).expand(8, 2))
        pose = truth.copy()
        smoother.update([th.Difference(v, v.copy(), weight(w)) for v, w in ((pose, 100.0), (arm, 1.0))], keep=arm)
        for k in range(130):
            motion = th.SE2(row(1, 0, 0.15 * math.cos(k / 4)) * (k >= 10))
            truth, measured = truth.compose(motion), motion.retract(0.02 * torch.randn(8, 3, dtype=F64))
            new, fix = pose.compose(measured), truth.transform_from(row(0.8, 0.3)).tensor + 0.3 * torch.randn(8, 2)
            costs = [th.AutoDiffCostFunction([new, arm], on_arm, 2, weight(1 / 0.3), [th.Variable(fix)])]
            smoother.update([th.Between(pose, new, measured, weight(50.0)), *costs * (not 50 < k < 125)])
            pose = smoother.estimate(new)
        return smoother.estimate(arm).tensor

    assert_close(run(3), run(ALL), rtol=0, atol=0.03)
