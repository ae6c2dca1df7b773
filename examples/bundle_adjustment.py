"""Learns the radius of a robust loss, by differentiating through bundle adjustment.

A fifth of the feature matches are wrong. Too wide a loss trusts them, and too narrow a loss wastes the good ones.
Implicit gradients of the error in the reconstructed points find the radius in between.
"""

import argparse

import torch
from torch import nn

import solver as th

CAMERAS, POINTS, FOCAL_LENGTH = 8, 40, 500.0
CAMERA, POINT = torch.cartesian_prod(torch.arange(CAMERAS), torch.arange(POINTS)).T  # Of each observation.


def scenes(count):
    """The layer's inputs for `count` scenes, and their true points. The cameras circle a cloud, 5 m from its centre."""
    turns = 0.1 * torch.randn(count, CAMERAS, 3)
    turns[..., 1] += torch.linspace(-1, 1, CAMERAS)
    cameras = th.SE3.exp_map(nn.functional.pad(turns.flatten(0, 1), (3, 0)))
    cameras.tensor[:, 2, 3] = -5
    poses, points = cameras.tensor.unflatten(0, (count, -1)), 2 * torch.rand(count, POINTS, 3) - 1

    seen = (poses[:, CAMERA, :, :3] @ points[:, POINT, :, None])[..., 0] + poses[:, CAMERA, :, 3]
    noise = torch.where(torch.rand(count, len(CAMERA), 1) < 0.2, 30.0, 1.0)
    pixels = -FOCAL_LENGTH * seen[..., :2] / seen[..., 2:] + noise * torch.randn(count, len(CAMERA), 2)

    drift = 0.01 * torch.randn(count, CAMERAS, 6)
    drift[:, [0, -1]] = 0
    start = cameras.retract(drift.flatten(0, 1)).tensor.view_as(poses)
    return {"cameras": start, "points": points + 0.03 * torch.randn_like(points), "pixels": pixels}, points


class BundleAdjuster(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_radius = nn.Parameter(torch.tensor([[8.0]]))  # The radius is a threshold on squared pixels.
        cameras = th.Array(th.SE3, torch.eye(3, 4).repeat(1, CAMERAS, 1, 1), name="cameras")
        points = th.Array(th.Point3, torch.zeros(1, POINTS, 3), name="points")
        pixels = th.Array(th.Point2, torch.zeros(1, len(CAMERA), 2), name="pixels")

        objective = th.Objective()
        reprojection = th.eb.Reprojection(cameras[CAMERA], points[POINT], pixels, FOCAL_LENGTH)
        objective.add(th.RobustCostFunction(reprojection, th.CauchyLoss, self.log_radius))
        objective.fix(cameras[[0, -1]])  # Two known cameras set the frame and the scale.
        self.layer = th.TheseusLayer(th.LevenbergMarquardt(objective, max_iterations=30))

    def forward(self, inputs):
        values, _ = self.layer(inputs, {"backward_mode": "implicit"})
        return values["points"]


def error(model, inputs, points):
    """The mean distance from the true points, in millimetres."""
    return 1000 * (model(inputs) - points).norm(dim=-1).mean()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    torch.manual_seed(args.seed)

    model, held_out = BundleAdjuster(), scenes(32)
    adam = torch.optim.Adam(model.parameters(), lr=0.3)
    with torch.no_grad():
        before = error(model, *held_out).item()
    for _ in range(args.steps):
        adam.zero_grad()
        error(model, *scenes(8)).backward()
        adam.step()
    with torch.no_grad():
        after = error(model, *held_out).item()

    print(f"The loss now bends at {(model.log_radius / 2).exp().item():.1f} pixels.")
    print(f"Held-out point error: {before:.1f} mm before training, {after:.1f} mm after.")
    return before, after


if __name__ == "__main__":
    main()
