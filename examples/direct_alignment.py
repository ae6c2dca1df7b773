"""Finds a camera's motion from brightness alone, coarse to fine, with one layer for every level of the pyramid.

The pixels of a stereo pair's left image, whose depths are known, are looked up in the right image. The motion that
makes them agree is the baseline. `make data` downloads the pair: Middlebury's motorcycle, by D. Scharstein et al.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from matplotlib.image import imread
from torch.nn import functional

import solver as th

FOCAL_LENGTH, CENTRE, SHIFT = 994.978, (311.193, 254.877), 31.086  # The right image's centre is further in x by SHIFT.
BASELINE = 0.193001  # Metres.


def brightness_error(unknowns, known):
    point, brightness, image, lens = known
    seen = unknowns[0].transform_from(point).tensor
    place = lens.tensor[:, :2] * seen[:, :2] / seen[:, 2:] + lens.tensor[:, 2:]  # From -1 to 1 across the image.
    found = functional.grid_sample(image.tensor, place[:, None, None], padding_mode="border", align_corners=False)
    return found[:, :, 0, 0] - brightness.tensor


def aligner():
    known = [
        th.Array(th.Point3, torch.zeros(1, 0, 3), "points"),
        th.Array(th.Variable, torch.zeros(1, 0, 1), "brightness"),
        th.Variable(torch.zeros(1, 1, 2, 2), "image"),
        th.Variable(torch.zeros(1, 4), "lens"),
    ]
    cost = th.AutoDiffCostFunction([th.SE3(name="motion")], brightness_error, 1, aux_vars=known)
    objective = th.Objective()
    objective.add(th.RobustCostFunction(cost, th.HuberLoss, 2 * np.log(0.05)))  # For pixels that are hidden.
    return th.TheseusLayer(th.LevenbergMarquardt(objective, max_iterations=50))


def level(left, right, disparity, scale):
    """The layer's inputs, with each square of scale x scale pixels averaged."""
    left, right, disparity = (functional.avg_pool2d(x[None, None], scale) for x in (left, right, disparity))
    row, column = disparity[0, 0].isfinite().nonzero().T
    depth = FOCAL_LENGTH * BASELINE / (disparity[0, 0, row, column, None] + SHIFT)
    pixel, centre = (torch.stack([column, row], 1) + 0.5) * scale - 0.5, torch.tensor(CENTRE)
    points = functional.pad((pixel - centre) / FOCAL_LENGTH, (0, 1), value=1) * depth
    size = scale * torch.tensor(right.shape[:1:-1])
    lens = torch.cat([2 * FOCAL_LENGTH / size, 2 * (centre + torch.tensor([SHIFT, 0]) + 0.5) / size - 1])
    return {"points": points[None], "brightness": left[:, 0, row, column, None], "image": right, "lens": lens[None]}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("data/images"))
    folder = parser.parse_args(argv).folder
    left, right = (torch.from_numpy(imread(folder / f"motorcycle_{side}.png")).mean(2) for side in ("left", "right"))
    disparity, layer = torch.from_numpy(np.load(folder / "motorcycle_disp.npz")["arr_0"]), aligner()

    for scale in (16, 8, 4, 2):  # Each level starts from the motion that the one before it found.
        motion = layer(level(left, right, disparity, scale))[0]["motion"][0]
    x, y, z = (1000 * -motion[:, :3].T @ motion[:, 3]).tolist()
    print(
        f"The right camera is at ({x:.1f}, {y:.1f}, {z:.1f}) mm. The true baseline is {1000 * BASELINE:.1f} mm along x."
    )
    return x, y, z


if __name__ == "__main__":
    main()
