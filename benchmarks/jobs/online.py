"""Online estimation, on one thread: the pose graphs of the peers' `baselines.py`, and the visual-inertial example."""

from __future__ import annotations

import runpy
import time
from typing import Any

import numpy as np
import torch

from ..harness import Result

F64 = torch.float64


def _load(program: str, path: str, lag: int | None, poses: int | None) -> Any:
    torch.set_num_threads(1)
    work = runpy.run_path(program)["Online"](path, lag)
    work.arrivals = {t: edges for t, edges in work.arrivals.items() if poses is None or t < poses}
    return work


def theirs(program: str, path: str, lag: int | None, poses: int | None) -> Result:
    import gtsam  # noqa: F401  Not a part of the time.

    work, began = _load(program, path, lag, poses), time.process_time()
    seen = work.peer()
    return {"best": time.process_time() - began, "positions": seen[:, :2].tolist()}


def _edge(th: Any, poses: list[Any], i: int, j: int, z: list[float], information: np.ndarray) -> Any:
    weight = th.MatrixCostWeight(torch.from_numpy(np.linalg.cholesky(information).T[None]))
    return th.Between(poses[i], poses[j], th.SE2(torch.tensor([z], dtype=F64)), weight)


def ours(program: str, path: str, lag: int | None, poses: int | None) -> Result:
    import solver as th

    work, smoother, x = _load(program, path, lag, poses), th.Smoother(lag, F64), [th.SE2(dtype=F64)]
    seen, clock, pose = [], [time.process_time()], x[0]
    smoother.update(th.Difference(x[0], th.SE2(dtype=F64), th.ScaleCostWeight(1e4)))
    for t, edges in sorted(work.arrivals.items()):
        x.append(th.SE2(tensor=pose.tensor))
        costs = [_edge(th, x, *edge) for edge in edges]
        for cost in costs:
            if cost.v0 is x[t - 1]:
                x[t].update(pose.compose(cost.measurement))
        smoother.update(costs)
        pose = smoother.estimate(x[t])
        seen.append(pose.tensor[0, :2].tolist())
        clock.append(time.process_time())
    each = np.diff(clock)
    return {"best": each.sum(), "median": np.median(each), "worst": each.max(), "positions": seen}


def optima(program: str, path: str, lag: int | None, poses: int | None, checks: int) -> Result:
    """For some evenly spaced poses, where GTSAM's batch solve of all the edges until then puts each."""
    import gtsam

    work, found = _load(program, path, lag, poses), {}
    graph, values, settings = gtsam.NonlinearFactorGraph(), gtsam.Values(), gtsam.GaussNewtonParams()
    settings.setRelativeErrorTol(1e-12)
    settings.setAbsoluteErrorTol(1e-12)
    graph.add(gtsam.PriorFactorPose2(0, gtsam.Pose2(), gtsam.noiseModel.Isotropic.Sigma(3, 1e-4)))
    values.insert(0, gtsam.Pose2())
    for t, edges in sorted(work.arrivals.items()):
        start = values.atPose2(t - 1)
        for i, j, z, information in edges:
            graph.add(
                gtsam.BetweenFactorPose2(i, j, gtsam.Pose2(*z), gtsam.noiseModel.Gaussian.Information(information))
            )
            start = values.atPose2(i).compose(gtsam.Pose2(*z)) if (i, j) == (t - 1, t) else start
        values.insert(t, start)
        if (len(work.arrivals) - t) % max(1, len(work.arrivals) // checks) == 0:
            values = gtsam.GaussNewtonOptimizer(graph, values, settings).optimize()
            found[t - 1] = values.atPose2(t).translation().tolist()
    return found  # type: ignore[return-value]


def flight(folder: str, images: int | None, peer: bool) -> Result:
    from examples import visual_inertial as model

    torch.set_num_threads(1)
    data = model.read_flight(folder)
    data, began = data._replace(images=data.images[:images], truth=data.truth[:images]), time.process_time()
    poses = torch.stack(list(gtsam_odometry(model, data) if peer else model.odometry(data)))
    flown = data.times[data.images[-1][0]].item()
    return {"best": time.process_time() - began, "error": model.position_error(data, poses), "flown": flown}


def gtsam_odometry(model: Any, data: Any) -> Any:
    """The example's model, in GTSAM's factors and its fixed-lag smoother."""
    import gtsam
    from gtsam.symbol_shorthand import B, L, V, X

    noise, smoother = gtsam.noiseModel, gtsam.BatchFixedLagSmoother(model.LAG)
    imu = gtsam.PreintegrationParams.MakeSharedU(9.81)
    imu.setGyroscopeCovariance(model.GYROSCOPE**2 * np.eye(3))
    imu.setAccelerometerCovariance(model.ACCELEROMETER**2 * np.eye(3))
    imu.setIntegrationCovariance(np.zeros((3, 3)))
    robust = noise.Robust.Create(noise.mEstimator.Cauchy.Create(model.OUTLIER), noise.Isotropic.Sigma(2, model.PIXEL))
    mount, pose = (gtsam.Pose3(gtsam.Rot3(x[:, :3]), x[:, 3]) for x in (data.mount[0].numpy(), data.truth[0].numpy()))
    velocity, bias = data.velocity[0].numpy(), gtsam.imuBias.ConstantBias(*data.bias.numpy().reshape(2, 3))
    times, rates, forces, known, last = data.times.numpy(), data.gyroscope.numpy(), data.accelerometer.numpy(), set(), 0
    for k, (sample, ids, coordinates) in enumerate(data.images[:: model.STRIDE]):
        graph, values = gtsam.NonlinearFactorGraph(), gtsam.Values()
        if k == 0:
            graph.add(gtsam.PriorFactorPose3(X(0), pose, noise.Isotropic.Sigma(6, model.START["pose"])))
            graph.add(gtsam.PriorFactorVector(V(0), velocity, noise.Isotropic.Sigma(3, model.START["velocity"])))
            graph.add(gtsam.PriorFactorConstantBias(B(0), bias, noise.Isotropic.Sigma(6, model.START["bias"])))
        else:
            motion = gtsam.PreintegratedImuMeasurements(imu, bias)
            for i in range(last, sample):
                motion.integrateMeasurement(forces[i], rates[i], times[i + 1] - times[i])
            state = motion.predict(gtsam.NavState(pose, velocity), bias)
            pose, velocity, last = state.pose(), state.velocity(), sample
            walk = noise.Diagonal.Sigmas(np.array(model.WALK) * motion.deltaTij() ** 0.5)
            graph.add(gtsam.ImuFactor(X(k - 1), V(k - 1), X(k), V(k), B(k - 1), motion))
            graph.add(gtsam.BetweenFactorConstantBias(B(k - 1), B(k), gtsam.imuBias.ConstantBias(), walk))
        for key, value in ((X(k), pose), (V(k), velocity), (B(k), bias)):
            values.insert(key, value)
        for j, seen in zip(ids.tolist(), coordinates):
            if j not in known:
                known.add(j)
                values.insert(L(j), guess := pose.compose(mount).transformFrom(model.DEPTH * np.r_[seen, 1]))
                graph.add(gtsam.PriorFactorPoint3(L(j), guess, noise.Isotropic.Sigma(3, model.DEPTH_SPREAD)))
            graph.add(gtsam.GenericProjectionFactorCal3_S2(seen, robust, X(k), L(j), gtsam.Cal3_S2(), mount))
        smoother.update(graph, values, dict.fromkeys([X(k), V(k), B(k), *map(L, ids.tolist())], times[sample]))
        found = smoother.calculateEstimate()
        pose, velocity, bias = found.atPose3(X(k)), found.atVector(V(k)), found.atConstantBias(B(k))
        yield torch.tensor(pose.matrix()[:3])
