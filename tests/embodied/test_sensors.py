"""The inertial and sensor costs, against GTSAM and against closed forms."""

import dataclasses

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import solver as th
from tests.embodied.cases import F64, objective_of

GYRO, ACCEL, DRIFT = [0.01, 0.02, 0.03], [0.2, 0.1, 0.3], 1e-3


@pytest.fixture
def gtsam():
    return pytest.importorskip("gtsam")


def draw(*shape):
    return torch.randn(*shape, dtype=F64)


def samples(*shape):
    return draw(*shape, 3), 5 * draw(*shape, 3), 0.002 + 0.02 * torch.rand(*shape, dtype=F64)


def close(ours, theirs, tolerance=1e-11):
    assert_close(ours, torch.tensor(np.asarray(theirs)).reshape(ours.shape), rtol=tolerance, atol=tolerance)


def theirs(gtsam, variable):
    x = variable.tensor[0].numpy()
    if isinstance(variable, th.SE3):
        return gtsam.Pose3(gtsam.Rot3(x[:, :3]), x[:, 3])
    return gtsam.Pose2(x[0], x[1], np.arctan2(x[3], x[2])) if isinstance(variable, th.SE2) else x


def bias_of(gtsam, tensor):
    return gtsam.imuBias.ConstantBias(tensor[0, :3].numpy(), tensor[0, 3:].numpy())


def integrated(gtsam, cls, gyroscope, accelerometer, dt, bias):
    parameters = gtsam.PreintegrationParams.MakeSharedU(9.81)
    parameters.setGyroscopeCovariance(np.diag(np.square(GYRO)))
    parameters.setAccelerometerCovariance(np.diag(np.square(ACCEL)))
    parameters.setIntegrationCovariance(DRIFT**2 * np.eye(3))
    result = cls(parameters, bias_of(gtsam, bias))
    for w, a, step in zip(gyroscope[0].numpy(), accelerometer[0].numpy(), dt[0].tolist()):
        result.integrateMeasurement(a, w, step)
    return result


def compare(gtsam, cost, factor, tolerance=1e-11, *, basis=True):
    """The whitened errors and Jacobians; without `basis`, their products, which no choice of a basis changes."""
    values, blocks = gtsam.Values(), []
    jacobians, error = cost.weighted_jacobians_error()
    for key, (variable, J) in enumerate(zip(cost.optim_vars, jacobians)):
        is_bias = variable is getattr(cost, "bias", None)
        values.insert(key, bias_of(gtsam, variable.tensor) if is_bias else theirs(gtsam, variable))
        blocks.append(J[0].roll(3, 1) if isinstance(variable, th.SE3) else J[0])  # GTSAM puts the rotation first.
    A, b = factor.linearize(values).jacobian()
    ours, expected = torch.cat([*blocks, error.T], dim=1), np.c_[A, -b]
    if not basis:
        ours, expected = ours.T @ ours, expected.T @ expected
    scale = np.abs(expected).max()
    close(ours / scale, expected / scale, tolerance)


@pytest.mark.parametrize("count", [1, 2, 37])
def test_preintegration_agrees_with_gtsam(gtsam, count):
    given, bias = samples(1, count), 0.1 * draw(1, 6)
    ours = th.eb.preintegrate(*given, GYRO, ACCEL, bias, DRIFT)
    other = integrated(gtsam, gtsam.PreintegratedImuMeasurementsManifold, *given, bias)
    close(ours.rotation, other.deltaRij().matrix())
    close(ours.position, other.deltaPij())
    close(ours.velocity, other.deltaVij())
    close(ours.duration, other.deltaTij())
    close(1e4 * ours.covariance, 1e4 * other.residualCovariance())
    pose, velocity, later = th.SE3.rand(1, dtype=F64), th.Vector(tensor=draw(1, 3)), th.Vector(tensor=0.1 * draw(1, 6))
    state = other.predict(gtsam.NavState(theirs(gtsam, pose), theirs(gtsam, velocity)), bias_of(gtsam, later.tensor))
    end, speed = ours.predict(pose, velocity, later)
    close(end.tensor, state.pose().matrix()[:3])
    close(speed.tensor, state.velocity())


@pytest.mark.parametrize("turns", [False, True])
def test_the_inertial_cost_agrees_with_gtsam(gtsam, turns):
    """Its factor integrates in the tangent space. That gives the manifold's deltas for turns about one axis, and its
    covariance and Jacobians too where the samples do not turn."""
    (gyroscope, *rest), bias = samples(1, 20), 0.1 * draw(1, 6)
    given = bias[:, 3:] + turns * gyroscope[..., :1] * draw(3), *rest
    poses, velocities = [th.SE3.exp_map(0.5 * draw(1, 6)) for _ in "ab"], [th.Vector(tensor=draw(1, 3)) for _ in "ab"]
    measured = th.eb.preintegrate(*given, GYRO, ACCEL, bias, DRIFT)
    later = th.Vector(tensor=bias + (not turns) * 0.1 * draw(1, 6))
    cost = th.eb.InertialMotion(poses[0], velocities[0], poses[1], velocities[1], later, measured)
    factor = gtsam.ImuFactor(*range(5), integrated(gtsam, gtsam.PreintegratedImuMeasurements, *given, bias))
    states = [theirs(gtsam, v) for v in list(cost.optim_vars)[:4]]
    close(cost.error(), factor.evaluateError(*states, bias_of(gtsam, later.tensor)))
    if not turns:
        compare(gtsam, cost, factor, 1e-9, basis=False)


def test_the_bias_jacobian_and_the_covariance_follow_from_the_deltas():
    (gyroscope, accelerometer, dt), bias = samples(1, 9), 0.1 * draw(1, 6)
    base = th.eb.preintegrate(gyroscope, accelerometer, dt, GYRO, ACCEL, bias)

    def offset(noise, bias):
        new = th.eb.preintegrate(gyroscope + noise[:, 3:], accelerometer + noise[:, :3], dt, GYRO, ACCEL, bias)
        turn = th.SO3(tensor=base.rotation).local(th.SO3(tensor=new.rotation, disable_checks=True))
        moved = [(new.position - base.position) @ base.rotation[0], (new.velocity - base.velocity) @ base.rotation[0]]
        return torch.cat([turn, *moved], dim=1)[0]

    by_noise, by_bias = torch.autograd.functional.jacobian(offset, (torch.zeros(9, 6, dtype=F64), bias))
    close(base.bias_jacobian, by_bias)
    variances = torch.tensor(ACCEL + GYRO, dtype=F64).square() / dt.T
    close(base.covariance, (by_noise * variances).flatten(1) @ by_noise.flatten(1).T)


def test_preintegration_is_differentiable_in_everything():
    def results(*arguments):
        found = th.eb.preintegrate(*arguments)
        return found.packed(), found.covariance, found.weight().matrix.tensor / 100

    arguments = *samples(2, 4), 1 + draw(2, 4, 3).abs(), 1 + draw(3).abs(), draw(2, 6), 1 + draw(()).abs()
    assert torch.autograd.gradcheck(results, [x.requires_grad_() for x in arguments], fast_mode=True)


def test_padded_intervals_equal_each_alone():
    gyroscope, accelerometer, dt = samples(2, 3, 6)
    dt[:, 1, 4:], gyroscope[:, 1, 4:] = 0, torch.nan
    together = th.eb.preintegrate(gyroscope.requires_grad_(), accelerometer, dt, GYRO, ACCEL)
    for k, count in enumerate([6, 4, 6]):
        alone = th.eb.preintegrate(*[x[1:, k, :count] for x in (gyroscope, accelerometer, dt)], GYRO, ACCEL)
        for field in dataclasses.fields(alone):
            assert_close(getattr(together, field.name)[1:, k], getattr(alone, field.name))
    assert torch.autograd.grad(together.packed().sum(), gyroscope)[0].isfinite().all()
    poses, velocities = th.Array(th.SE3, th.SE3.rand(3, dtype=F64).tensor[None]), th.Array(th.Vector, draw(1, 3, 3))
    cost = th.eb.InertialMotion(
        poses, velocities, *together.predict(poses, velocities), th.Vector(6, dtype=F64), together
    )
    assert cost.error().shape == (2, 3, 9)
    assert cost.error().abs().max() < 1e-12


def test_a_batch_of_biases_or_noises_shares_the_samples():
    given, bias, noise = samples(1, 5), draw(2, 6), 1 + draw(2, 1, 1).abs()
    for arguments in ((noise, 1.0, bias[:1]), (1.0, 1.0, bias), (1.0, 1.0, None, noise)):
        shared, repeated = (th.eb.preintegrate(*[x.expand(n, *x.shape[1:]) for x in given], *arguments) for n in (1, 2))
        assert_close(vars(shared), vars(repeated))


@pytest.mark.parametrize("count", [2, 3])
def test_a_batch_of_biases_or_gravities_is_not_taken_for_the_intervals(count):
    given, bias, gravity = samples(2, count, 4), th.Vector(tensor=draw(2, 6)), draw(2, 3)
    motion = th.eb.preintegrate(*given, GYRO, ACCEL, bias)
    assert_close(vars(motion), vars(th.eb.preintegrate(*given, GYRO, ACCEL, bias.tensor[:, None])))
    poses = th.Array(th.SE3, th.SE3.rand(count, dtype=F64).tensor[None])
    velocities, other = th.Array(th.Vector, draw(1, count, 3)), th.Vector(tensor=0.1 * draw(2, 6))
    ends = motion.predict(poses, velocities, other, gravity)
    assert th.eb.InertialMotion(poses, velocities, *ends, other, motion, gravity).error().abs().max() < 1e-12
    assert_close(motion.predict(poses, velocities, other, th.Variable(gravity))[0].tensor, ends[0].tensor)
    with pytest.raises(ValueError, match="takes arrays"):
        motion.predict(poses, th.Vector(tensor=draw(2, 3)))


def test_bad_samples_are_named():
    gyroscope, accelerometer, dt = samples(1, 4)
    with pytest.raises(ValueError, match=r"sample \[0, 2\] has a dt that is negative"):
        th.eb.preintegrate(gyroscope, accelerometer, dt * torch.tensor([1, 1, -1, 1]), 1.0, 1.0)
    with pytest.raises(ValueError, match=r"sample \[0, 0\] is not finite"):
        th.eb.preintegrate(gyroscope / 0, accelerometer, dt, 1.0, 1.0)
    with pytest.raises(ValueError, match=r"samples\[None\]"):
        th.eb.preintegrate(gyroscope[0], accelerometer[0], dt, 1.0, 1.0)
    with pytest.raises(ValueError, match="dt is the variable 'steps'"):
        th.eb.preintegrate(gyroscope, accelerometer, th.Variable(dt, "steps"), 1.0, 1.0)
    with pytest.raises(ValueError, match="dt has shape"):
        th.eb.preintegrate(gyroscope, accelerometer, dt[:, :3], 1.0, 1.0)
    with pytest.raises(ValueError, match="integration_noise"):
        th.eb.preintegrate(*samples(1, 1), 1.0, 1.0).weight()
    with pytest.raises(ValueError, match="torch.int64. Convert"):
        th.eb.preintegrate(gyroscope.long(), accelerometer.long(), 0.01, 1.0, 1.0)
    with pytest.raises(ValueError, match="samples were torch.float64"):
        th.eb.preintegrate(gyroscope, accelerometer, dt, 1.0, 1.0).predict(th.SE3(), th.Vector(3))


def test_a_preintegration_keeps_its_bias_and_the_gradients_of_a_list():
    (gyroscope, accelerometer, dt), bias, noise = samples(1, 4), draw(1, 6), draw(1)[0].requires_grad_()
    motion, used = th.eb.preintegrate(gyroscope, accelerometer, dt, [noise] * 3, 0.0, bias), bias.clone()
    bias += 1
    assert torch.equal(motion.bias, used)
    spread = motion.covariance.sum()  # It is quadratic in the noise.
    torch.testing.assert_close(torch.autograd.grad(spread, noise)[0], 2 * spread / noise)


def test_whole_pixels_do_not_wrap_around():
    pixel, intrinsics = (torch.tensor([x], dtype=torch.uint8) for x in ([10, 20], [90, 90, 64, 64]))
    poses, depth = [th.SE3(dtype=F64) for _ in "ab"], th.Vector(tensor=torch.ones(1, 1, dtype=F64))
    assert th.eb.InverseDepthReprojection(*poses, depth, pixel, pixel, intrinsics).error().abs().max() < 1e-12


def test_a_scalar_for_each_element_of_an_array_must_be_an_array():
    with pytest.warns(UserWarning, match=r"taken as a batch of 3.*th.Array"):
        th.ScaleCostWeight(torch.ones(1, 3, 1))


def test_whole_rates_do_not_round_the_time_step():
    rates, forces = torch.tensor([0, 0, 0]).expand(1, 100, 3), torch.tensor([1.0, 0, 0]).double().expand(1, 100, 3)
    assert th.eb.preintegrate(rates, forces, 0.01, 1e-3, 1e-2).velocity[0].tolist() == pytest.approx([1, 0, 0])


def test_the_random_walk_agrees_with_gtsam(gtsam):
    first, second, density = th.Vector(tensor=draw(1, 6)), th.Vector(tensor=draw(1, 6)), 1 + draw(1, 6).abs()
    cost = th.eb.BiasRandomWalk(first, second, 0.3, th.DiagonalCostWeight(1 / density))
    noise = gtsam.noiseModel.Diagonal.Sigmas(density[0].numpy() * 0.3**0.5)
    compare(gtsam, cost, gtsam.BetweenFactorVector(0, 1, np.zeros(6), noise))


def test_the_sensor_costs_agree_with_gtsam(gtsam):
    unit, arm, place = gtsam.noiseModel.Unit.Create, draw(3), draw(3)
    flat, spatial = [th.SE2.randn(1, dtype=F64) for _ in "ab"], [th.SE3.randn(1, dtype=F64) for _ in "ab"]
    mark, point = th.Point2(draw(1, 2)), spatial[0].transform_from(draw(1, 3) + torch.tensor([0, 0, 6]))
    camera = gtsam.Cal3_S2Stereo(500, 400, 0, 320, 240, 0.3)
    for cost, factor in [
        (th.eb.PositionFix(spatial[0], place), gtsam.GPSFactor(0, place.numpy(), unit(3))),
        (th.eb.PositionFix(spatial[0], place, arm), gtsam.GPSFactorArm(0, place.numpy(), arm.numpy(), unit(3))),
        (th.eb.Range(flat[0], mark, 1.3), gtsam.RangeFactor2D(0, 1, 1.3, unit(1))),
        (th.eb.Range(*flat, 1.3), gtsam.RangeFactorPose2(0, 1, 1.3, unit(1))),
        (th.eb.Range(spatial[0], point, 1.3), gtsam.RangeFactor3D(0, 1, 1.3, unit(1))),
        (th.eb.Range(*spatial, 1.3), gtsam.RangeFactorPose3(0, 1, 1.3, unit(1))),
        *[
            (th.eb.BearingRange(flat[0], mark, a, 1.3), gtsam.BearingRangeFactor2D(0, 1, gtsam.Rot2(a), 1.3, unit(2)))
            for a in (-3.1, 0.2, 3.1, 9.0)
        ],
        (
            th.eb.StereoReprojection(spatial[0], point, [300.0, 280, 200], [500.0, 400, 320, 240], 0.3),
            gtsam.GenericStereoFactor3D(gtsam.StereoPoint2(300, 280, 200), unit(3), 0, 1, camera),
        ),
    ]:
        compare(gtsam, cost, factor)

    values = gtsam.Values()
    values.insert(0, theirs(gtsam, spatial[0]))
    values.insert(1, theirs(gtsam, point))
    factor = gtsam.BearingRangeFactor3D(0, 1, gtsam.Unit3(arm.numpy()), 1.3, unit(3))
    close(th.eb.BearingRange(spatial[0], point, arm, 1.3).error().square().sum() / 2, factor.error(values))


@pytest.mark.parametrize("bearing", [None, 0.0, 0.5, -2.0])
def test_a_landmark_that_starts_at_the_robot_moves_to_where_it_was_seen(bearing):
    pose, point, smoother = th.SE2(), th.Point2(), th.Smoother()
    seen = th.eb.Range(pose, point, 3.0) if bearing is None else th.eb.BearingRange(pose, point, bearing, 3.0)
    assert smoother.update([th.Difference(pose, th.SE2(), th.ScaleCostWeight(10.0)), seen])
    x, y = smoother.estimate(pose).transform_to(smoother.estimate(point)).tensor[0].tolist()
    assert np.hypot(x, y) == pytest.approx(3, abs=1e-4)
    assert bearing is None or np.arctan2(y, x) == pytest.approx(bearing, abs=1e-4)


def test_a_bias_that_could_be_the_batch_s_or_the_intervals_is_refused():
    samples, bias = torch.randn(2, 3, 3, 5, 3), torch.randn(3, 6)
    with pytest.raises(ValueError, match=r"bias\[:, None\]"):
        th.eb.preintegrate(*samples, 0.01, 0.1, 0.1, bias)
    with pytest.raises(ValueError, match="gyroscope_noise is not finite"):
        th.eb.preintegrate(*samples, 0.01, np.nan, 0.1)


def test_the_stereo_set_reaches_gtsams_cost(data):
    fx, fy, _, cx, cy, baseline = np.loadtxt(data("stereo/VO_calibration.txt"))
    cameras, seen = (np.loadtxt(data(f"stereo/VO_{name}_large.txt")) for name in ("camera_poses", "stereo_factors"))
    start = torch.from_numpy(cameras[:, 1:13]).reshape(-1, 3, 4)
    i, (_, first, j) = cameras[:, 0].searchsorted(seen[:, 0]), np.unique(seen[:, 1], True, True)
    places = th.SE3(tensor=start[i[first]]).transform_from(torch.from_numpy(seen[first, 5:])).tensor
    poses, points = th.Array(th.SE3, th.SE3.normalize(start)[None]), th.Array(th.Point3, places[None])
    pixels = th.Array(th.Variable, torch.from_numpy(seen[None, :, 2:5]))
    objective = objective_of([th.eb.StereoReprojection(poses[i], points[j], pixels, [fx, fy, cx, cy], baseline)])
    objective.fix(poses[0])
    assert th.LevenbergMarquardt(objective).optimize().last_err.item() == pytest.approx(1577.02549, abs=1e-5)


def test_predict_names_a_wrong_argument():
    motion = th.eb.preintegrate(torch.zeros(1, 5, 3), torch.zeros(1, 5, 3), 0.01, 1e-3, 1e-2)
    with pytest.raises(ValueError, match="gravity of Preintegration must be a vector"):
        motion.predict(th.SE3(), th.Vector(3), gravity=9.81)
    with pytest.raises(ValueError, match=r"velocity of Preintegration must be a th\.Vector of dof 3"):
        motion.predict(th.SE3(), torch.zeros(1, 3))


@pytest.mark.parametrize("batch", [1, 2])
def test_a_tensor_can_hold_a_measurement_for_each_cost(batch):
    poses, measured = th.Array(th.SE2, th.SE2(dtype=F64).tensor.repeat(1, 5, 1)), draw(batch, 5, 2)
    points, distances = th.Array(th.Point2, measured), measured.norm(dim=2, keepdim=True)
    bearings = torch.atan2(measured[..., 1:], measured[..., :1])
    assert_close(th.eb.PositionFix(poses, measured).error(), -measured)
    assert_close(th.eb.Range(poses, points, 2 * distances).error(), -distances)
    assert_close(th.eb.BearingRange(poses, points, bearings, distances).error(), 0 * measured)
    walk = th.eb.BiasRandomWalk(points[:-1], points[1:], 4 + 0 * distances[:, 1:], th.ScaleCostWeight(1.0))
    assert_close(walk.error(), measured.diff(dim=1) / 2)


@pytest.mark.parametrize(
    "cost",
    [
        lambda x: th.eb.PositionFix(x, draw(5, 2)),
        lambda x: th.eb.Range(x, x[0], draw(5)),
        lambda x: th.Between(x, x[0], th.SE2.rand(5, dtype=F64), th.ScaleCostWeight(1.0)),
        lambda x: th.Difference(x, th.SE2(dtype=F64), th.ScaleCostWeight(draw(5))),
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_row_for_each_cost_is_not_taken_for_a_batch_in_silence(cost):
    def poses(batch):
        return th.Array(th.SE2, th.SE2(dtype=F64).tensor.repeat(batch, 5, 1))

    with pytest.warns(UserWarning, match="stands for 5 costs.*batch of 5 problems.*th.Array"):
        th.Objective(F64).add(cost(poses(1)))
    th.Objective(F64).add(cost(poses(5)))


def test_an_array_of_one_stands_for_its_element_in_a_preintegration():
    poses, velocities = th.Array(th.SE3, th.SE3.rand(6, dtype=F64).tensor.view(2, 3, 3, 4)), draw(2, 3, 3)
    biases = th.Array(th.Vector, draw(2, 3, 6))
    forces, rates = biases.tensor[:, 1:2].expand(2, 10, 6).split(3, dim=2)  # A second in which it senses nothing.
    motion = th.eb.preintegrate(rates, forces, 0.1, 1.0, 1.0, biases[1])
    pose, velocity = motion.predict(poses[1], th.Array(th.Vector, velocities)[1], biases[1], gravity=[0.0] * 3)
    assert_close(velocity.tensor, velocities[:, 1])
    assert_close(pose.tensor[..., 3], poses.tensor[:, 1, :, 3] + velocities[:, 1])


@pytest.mark.parametrize("native", [True, False])
def test_a_planar_bearing_may_be_a_rotation(native):
    angles, distances = torch.tensor([[[0.3], [-2.0], [3.1]]]), torch.tensor([[[1.0], [2.0], [3.0]]])
    pose, points, objective = th.SE2(), th.Array(th.Point2, torch.ones(1, 3, 2)), th.Objective(native=native)
    objective.add(th.eb.BearingRange(pose, points, th.Array(th.SO2, th.SO2(angles[0]).tensor[None]), distances))
    objective.fix(pose)
    th.LevenbergMarquardt(objective, max_iterations=50).optimize()
    assert_close(points.tensor, distances * torch.cat([angles.cos(), angles.sin()], 2))
