"""Visual-inertial odometry with a sliding window: one camera's feature tracks, a gyroscope and an accelerometer.

python examples/visual_inertial.py                      # on a generated flight
python examples/visual_inertial.py FOLDER --plot a.png  # on EuRoC's V1_01; see docs/online.md for the files
"""

import argparse
import csv
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import solver as th

F64 = torch.float64
# The densities of the noise and of the biases' walk are ten times the data sheet's, since the rotors shake the sensor.
GYROSCOPE, ACCELEROMETER, WALK = 1.7e-3, 2e-2, [3e-2] * 3 + [1.9e-4] * 3
PIXEL, OUTLIER = 1.5 / 458, 2.0  # A feature's deviation in normalised coordinates; Cauchy's scale in deviations.
DEPTH, DEPTH_SPREAD = 3.0, 3.0  # The prior of a new landmark, which one view cannot place along its ray.
START = {"pose": 1e-3, "velocity": 1e-2, "bias": 1e-2}  # The deviations of the known starting state.
STRIDE, LAG = 4, 2.01  # Every fourth image is used, and two seconds of them are kept.


class Flight(NamedTuple):
    times: torch.Tensor  # (N,) of the inertial samples
    gyroscope: torch.Tensor  # (N, 3)
    accelerometer: torch.Tensor
    images: list  # For each: the number of the sample at its time, its tracks' numbers, and their (K, 2) coordinates.
    mount: torch.Tensor  # (1, 3, 4), from the camera to the body
    truth: torch.Tensor  # (images, 3, 4), from the body to the world
    velocity: torch.Tensor  # (1, 3), at the start
    bias: torch.Tensor  # (1, 6)
    epoch: float = 0.0  # The clock's reading at time zero. evo pairs poses with the ground truth by the clock.


def read_flight(folder):
    with open(Path(folder) / "eqvio_processed_30s.csv", newline="") as file:
        rows = list(csv.DictReader(file))

    def table(kind, columns):
        return np.array([[float(row[c]) for c in columns.split()] for row in rows if row["row_type"] == kind])

    samples, seen = table("imu", "t_abs gx gy gz ax ay az"), table("vision_feature", "t_abs landmark_id u_norm v_norm")
    stamps, meta = np.unique(seen[:, 0]), {row["key"]: row["value"] for row in rows}
    images = [
        (int(np.abs(samples[:, 0] - t).argmin()), (part := seen[seen[:, 0] == t])[:, 1].astype(int), part[:, 2:])
        for t in stamps
    ]
    mount = torch.tensor([[float(meta[f"T_ci_{k}"]) for k in ("tx", "ty", "tz", "qw", "qx", "qy", "qz")]], dtype=F64)
    truth = np.loadtxt(Path(folder) / "V1_01_easy_groundtruth.csv", delimiter=",")
    truth = torch.from_numpy(truth[np.abs(truth[:, :1] / 1e9 - stamps).argmin(0)])
    poses = [th.SE3(x).tensor for x in (mount, truth[:, 1:8])]
    inertial = torch.from_numpy(samples[:, 0] - samples[0, 0]), *torch.from_numpy(samples[:, 1:]).split(3, dim=1)
    return Flight(*inertial, images, *poses, truth[:1, 8:11], truth[:1, [14, 15, 16, 11, 12, 13]], samples[0, 0])


def generated_flight(seconds, seed=0):
    """A wavy circle in a round room, with the camera looking outwards."""
    generator, dt = torch.Generator().manual_seed(seed), 0.005

    def noise(*shape):
        return torch.randn(*shape, generator=generator, dtype=F64)

    t = dt * torch.arange(round(seconds / dt) + 3, dtype=F64)
    position = torch.stack([(0.6 * t).cos(), (0.6 * t).sin(), 0.3 * (1.7 * t).sin()], dim=1)
    yaw = th.SO3.exp_map(torch.stack([0 * t, 0 * t, 0.6 * t], dim=1))
    rotation = yaw.retract(0.1 * torch.stack([(1.3 * t).sin(), (2.1 * t).sin(), 0 * t], dim=1)).tensor
    velocity, bias = position.diff(dim=0) / dt, 0.02 * noise(1, 6)
    force = ((velocity.diff(dim=0) / dt + torch.tensor([0, 0, 9.81]))[:, None] @ rotation[:-2])[:, 0]
    rate = th.SO3(tensor=rotation[:-2]).local(th.SO3(tensor=rotation[1:-1])) / dt
    force, rate = (
        x + offset + density / dt**0.5 * noise(*x.shape)
        for x, offset, density in ((force, bias[:, :3], ACCELEROMETER), (rate, bias[:, 3:], GYROSCOPE))
    )
    truth = torch.cat([rotation, position[:, :, None]], dim=2)[:-2:10]
    mount = torch.tensor([[[0, 0, 1, 0.05], [-1, 0, 0, 0], [0, -1, 0, 0]]], dtype=F64)
    angle = torch.linspace(0, 2 * torch.pi, 100, dtype=F64)
    marks, images = torch.stack([4 * angle.cos(), 4 * angle.sin(), noise(100)], dim=1) + 0.3 * noise(100, 3), []
    tracks, before = np.arange(100), np.zeros(100, bool)
    for k, pose in enumerate(truth):
        seen = th.SE3(tensor=pose[None]).compose(th.SE3(tensor=mount)).transform_to(marks[None])[0]
        visible = (seen[:, :2].abs().amax(1) < 0.8 * seen[:, 2]).numpy()
        tracks, before = tracks + 100 * (before & ~visible), visible  # A landmark that comes back starts a new track.
        pixels = seen[:, :2] / seen[:, 2:] + PIXEL * noise(100, 2)
        images.append((10 * k, tracks[visible], pixels[visible].numpy()))
    return Flight(t[:-2], rate, force, images, mount, truth, velocity[:1], bias)


def reprojection(optim_vars, aux_vars):
    (pose, point), (mount, coordinates) = optim_vars, aux_vars
    seen = mount.transform_to(pose.transform_to(point)).tensor
    return seen[:, :2] / seen[:, 2:] - coordinates.tensor


def odometry(flight):
    """Yields the pose at each image that is used, as estimated at that moment."""
    smoother, mount = th.Smoother(LAG, F64, rel_err_tolerance=1e-5), th.SE3(tensor=flight.mount)
    points = th.Array(th.Point3, torch.zeros(1, 1 + max(ids.max() for _, ids, _ in flight.images), 3, dtype=F64))
    pose = th.SE3(tensor=flight.truth[:1])
    velocity, bias = th.Vector(tensor=flight.velocity), th.Vector(tensor=flight.bias)
    costs = [
        th.Difference(v, v.copy(), th.ScaleCostWeight(1 / s)) for v, s in zip((pose, velocity, bias), START.values())
    ]
    known, last = np.zeros(len(points), bool), 0
    for sample, ids, coordinates in flight.images[::STRIDE]:
        if sample > last:
            rates, forces = flight.gyroscope[last:sample], flight.accelerometer[last:sample]
            dt = flight.times[last : sample + 1].diff()
            motion = th.eb.preintegrate(rates[None], forces[None], dt, GYROSCOPE, ACCELEROMETER, bias)
            (next_pose, next_velocity), next_bias = motion.predict(pose, velocity), th.Vector(tensor=bias.tensor)
            walk = th.DiagonalCostWeight(1 / torch.tensor([WALK], dtype=F64))
            costs = [
                th.eb.InertialMotion(pose, velocity, next_pose, next_velocity, bias, motion),
                th.eb.BiasRandomWalk(bias, next_bias, motion.duration, walk),
            ]
            pose, velocity, bias, last = next_pose, next_velocity, next_bias, sample

        coordinates, new = torch.from_numpy(coordinates)[None], ~known[ids]
        rays = torch.nn.functional.pad(coordinates[:, new], (0, 1), value=1)
        points[ids[new]] = guesses = pose.compose(mount).transform_from(DEPTH * rays)
        known[ids] = True
        costs.append(
            th.Difference(points[ids[new]], th.Array(th.Point3, guesses), th.ScaleCostWeight(1 / DEPTH_SPREAD))
        )
        seen = [mount, th.Array(th.Variable, coordinates)]
        views = th.AutoDiffCostFunction(
            [pose, points[ids]], reprojection, 2, th.ScaleCostWeight(1 / PIXEL), seen, pure=True
        )
        costs.append(th.RobustCostFunction(views, th.CauchyLoss, 2 * np.log(OUTLIER)))

        smoother.update(costs, flight.times[sample].item(), renew=points[ids])  # A landmark stays while it is seen.
        pose, velocity, bias = map(smoother.estimate, (pose, velocity, bias))
        yield pose.tensor[0]


def position_error(flight, poses):
    """The root mean square, with no alignment."""
    return (poses - flight.truth[::STRIDE])[:, :, 3].square().sum(1).mean().sqrt().item()


def plot(flight, times, poses, path):
    from matplotlib.figure import Figure

    figure, truth = Figure((10, 4), layout="constrained"), flight.truth[::STRIDE]
    above, over_time = figure.subplots(1, 2)
    above.plot(*truth[:, :2, 3].T, "k--", label="truth")
    above.plot(*poses[:, :2, 3].T, label="estimate")
    above.set(xlabel="x (m)", ylabel="y (m)", aspect="equal")
    above.legend()
    over_time.plot(times, (poses - truth)[:, :, 3].norm(dim=1))
    over_time.set(xlabel="time (s)", ylabel="position error (m)")
    figure.savefig(path)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", help="of the real flight; without it a flight is generated")
    parser.add_argument("--seconds", type=float, default=15, help="of the generated flight")
    parser.add_argument("--plot", default="visual_inertial.png", help="the picture to write; '' for none")
    parser.add_argument("--output", help="a TUM file to write the trajectory to")
    options = parser.parse_args(arguments)
    flight = read_flight(options.folder) if options.folder else generated_flight(options.seconds)

    began = time.perf_counter()
    poses = torch.stack(list(odometry(flight)))
    seconds, error = time.perf_counter() - began, position_error(flight, poses)
    times = flight.times[[sample for sample, _, _ in flight.images[::STRIDE]]]
    print(f"{times[-1]:.1f} s of flight took {seconds:.1f} s. The position error is {error:.3f} m (root mean square).")
    if options.output:
        th.io.write_trajectory(options.output, poses, flight.epoch + times)
    if options.plot:
        plot(flight, times, poses, options.plot)
        print(f"Wrote {options.plot}.")
    return error


if __name__ == "__main__":
    main()
