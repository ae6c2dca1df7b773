"""Learns the scale error of a radio's ranges by differentiating through a smoother, from where the robot truly was.

python examples/range_calibration.py              # on a generated drive
python examples/range_calibration.py Plaza2_.mat  # on the data of Djugash, Hamner and Roth
"""

import argparse
from typing import NamedTuple

import numpy as np
import torch

import solver as th

F64 = torch.float64
ODOMETRY, RANGE = [0.03, 0.02, 0.005], 0.6  # Deviations: forward, sideways and turning between two ranges; a range's.
CHUNK, LAG = 20, 2  # Each update brings so many ranges. The poses of so many earlier updates are kept.


class Drive(NamedTuple):
    """There is a pose at the start, and one for each of N ranges."""

    truth: torch.Tensor  # (N + 1, 3): x, y, heading
    reckoned: torch.Tensor  # (N + 1, 3), by odometry alone
    beacons: torch.Tensor  # (M, 2)
    heard: np.ndarray  # (N,): the beacon of each range
    ranges: torch.Tensor  # (N, 1)


def reckoned(distances, turns):
    headings = np.cumsum(turns)
    middle = headings - turns / 2
    return np.c_[np.cumsum(distances * np.cos(middle)), np.cumsum(distances * np.sin(middle)), headings]


def read_drive(path):
    from scipy.io import loadmat

    truth, odometry, ranges, beacons = map(loadmat(path).get, ("GT", "DR", "TD", "TL"))
    ranges = ranges[ranges[:, 0].argsort()]
    truth[:, 3] = np.unwrap(truth[:, 3]) + np.pi  # The file's heading points backwards.
    times = np.r_[odometry[0, 0], ranges[:, 0]]
    paths = [
        torch.from_numpy(np.stack([np.interp(times, stamps, column) for column in path.T], axis=1))
        for stamps, path in ((truth[:, 0], truth[:, 1:]), (odometry[:, 0], reckoned(*odometry[:, 1:].T)))
    ]
    heard = (ranges[:, 2:3] == beacons[:, 0]).argmax(1)
    return Drive(*paths, torch.from_numpy(beacons[:, 1:].copy()), heard, torch.from_numpy(ranges[:, 3:].copy()))


def generated_drive(count=400, scale=1.07):
    random = np.random.default_rng(0)
    distances, turns = np.full(count + 1, 0.7), 0.04 + 0.03 * np.sin(np.arange(count + 1) / 15)
    truth, beacons = reckoned(distances, turns), np.array([[-35.0, -10], [30, -15], [35, 45], [-25, 50]])
    odometry = reckoned(random.normal(distances, ODOMETRY[0]), random.normal(turns, ODOMETRY[2]))
    heard = np.arange(count) % len(beacons)
    ranges = random.normal(scale * np.linalg.norm(truth[1:, :2] - beacons[heard], axis=1, keepdims=True), RANGE)
    return Drive(*map(torch.from_numpy, (truth, odometry, beacons)), heard, torch.from_numpy(ranges))


def track(drive, start, stop, scale):
    """From a known pose. Yields the smoother, and the mean squared position error of each update's new poses."""
    smoother, path = th.Smoother(LAG, F64), th.SE2(drive.reckoned).tensor
    poses, beacons = th.Array(th.SE2, path[None].clone()), th.Array(th.Point2, drive.beacons[None])
    poses[start] = th.SE2(drive.truth[start, None])
    known = [th.Difference(v, v.copy(), th.ScaleCostWeight(100.0)) for v in (poses[start], beacons)]
    smoother.update(known, keep=beacons)
    for first in range(start, stop - CHUNK + 1, CHUNK):
        old, new = slice(first, first + CHUNK), slice(first + 1, first + CHUNK + 1)
        last, moves = smoother.estimate(poses[first]).flatten().detach(), th.SE2(tensor=path[new])
        poses[new] = last.compose(th.SE2(tensor=path[first, None]).between(moves)).tensor[None]
        steps = th.Array(th.SE2, th.SE2(tensor=path[old]).between(moves).tensor[None])
        distances = th.Array(th.Variable, drive.ranges[None, old] / scale())
        ranges = th.eb.Range(poses[new], beacons[drive.heard[old]], distances, th.ScaleCostWeight(1 / RANGE))
        odometry = th.Between(
            poses[old], poses[new], steps, th.DiagonalCostWeight(1 / torch.tensor([ODOMETRY], dtype=F64))
        )
        smoother.update([odometry, ranges])
        yield smoother, (smoother.estimate(poses[new]).tensor[0, :, :2] - drive.truth[new, :2]).square().sum(1).mean()


@torch.no_grad()
def held_out_error(drive, scale):
    errors = [error for _, error in track(drive, len(drive.ranges) // 2, len(drive.ranges), lambda: scale)]
    return torch.stack(errors).mean().sqrt().item()


def train(drive, steps):
    """On the first half of the drive, with a step after every fifth update."""
    scale = torch.ones((), dtype=F64, requires_grad=True)
    optimizer = torch.optim.Adam([scale], lr=0.012, betas=(0.5, 0.9))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    while schedule.last_epoch < steps:
        errors = []
        for smoother, error in track(drive, 0, len(drive.ranges) // 2, lambda: scale):
            errors.append(error)
            if len(errors) == 5 and schedule.last_epoch < steps:
                optimizer.zero_grad()
                sum(errors).backward()
                optimizer.step()
                schedule.step()
                smoother.detach()  # The next gradient stops here.
                errors.clear()
    return scale.item()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", nargs="?", help="of the real drive; without it a drive is generated")
    parser.add_argument("--steps", type=int, default=27)
    options = parser.parse_args(arguments)
    drive = read_drive(options.file) if options.file else generated_drive()
    scale = train(drive, options.steps)
    before, after = held_out_error(drive, 1.0), held_out_error(drive, scale)
    print(f"The ranges are {scale:.4f} times too long.")
    print(f"Held-out position error: {before:.2f} m before, {after:.2f} m after.")
    return scale, before, after


if __name__ == "__main__":
    main()
