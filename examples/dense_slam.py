"""Learns confidences and damping for a dense bundle adjustment, whose graph changes with every sample.

As in DROID-SLAM, pixels of each frame are matched in some other frames, and two Gauss-Newton steps refine the poses and
the inverse depths. Matches are poor where the image has no texture, and the first guess of a depth is poor near an
edge. A small network sees both cues, and is trained on the error that is left after the steps.
"""

import argparse

import torch
from torch import nn

import solver as th
from solver.lie import se3

PIXELS, INTRINSICS = 48, torch.tensor([[100.0, 100, 0, 0]])


def scene():
    """The layer's inputs for a few frames with random edges, the network's cues, and the true poses and depths."""
    frames = int(torch.randint(4, 8, ()))
    apart = (torch.arange(frames)[:, None] - torch.arange(frames)).abs()
    host, target = ((apart == 1) | ((apart > 1) & (torch.rand(frames, frames) < 0.3))).nonzero().T
    i, j = host.repeat_interleave(PIXELS), target.repeat_interleave(PIXELS)
    k = (host[:, None] * PIXELS + torch.arange(PIXELS)).flatten()  # The host's pixel, and so the depth, of each match.

    poses = se3.exp(torch.randn(frames, 6) * torch.tensor([0.15] * 3 + [0.03] * 3))
    depths, pixels = 0.3 + 0.5 * torch.rand(frames * PIXELS, 1), 120 * torch.rand(frames * PIXELS, 2) - 60
    points = nn.functional.pad(pixels / 100, (0, 1), value=1) / depths
    seen = se3.act(poses[j], se3.act(se3.inverse(poses[i]), points[k]))
    texture, edge = torch.rand(len(k), 1), torch.rand_like(depths)
    drift = 0.01 * torch.randn(frames, 6) * (torch.arange(frames) >= 2)[:, None]
    inputs = {
        "poses": se3.compose(poses, se3.exp(drift)),
        "depths": depths + 0.1 * edge**4 * torch.randn_like(depths),
        "pixels": pixels,
        "matches": 100 * seen[:, :2] / seen[:, 2:] + (0.2 + 6 * (1 - texture) ** 3) * torch.randn(len(k), 2),
    }
    return {**{name: x[None] for name, x in inputs.items()}, "i": i, "j": j, "k": k}, texture, edge, poses, depths


def head():
    return nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1))


class DenseSlam(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_confidence, self.log_damping = head(), head()

        def empty(kind, name, *shape):
            return th.Array(kind, torch.zeros(1, 0, *shape), name)

        i, j, k = (th.Index([], name) for name in "ijk")
        poses, depths = empty(th.SE3, "poses", 3, 4), empty(th.Vector, "depths", 1)
        pixels, matches = empty(th.Point2, "pixels", 2), empty(th.Point2, "matches", 2)
        weight = th.DiagonalCostWeight.from_information(empty(th.Variable, "confidence", 2))
        lens, objective = th.Variable(INTRINSICS), th.Objective()
        objective.add(th.eb.InverseDepthReprojection(poses[i], poses[j], depths[k], pixels[k], matches, lens, weight))
        objective.fix(poses[:2])  # Two known poses set the frame and the scale.
        self.layer = th.TheseusLayer(th.GaussNewton(objective, max_iterations=2))

    def forward(self, inputs, texture, edge):
        confidence = self.log_confidence(4 * texture - 2).exp().expand(1, -1, 2)
        damping = {"depths": 10 * self.log_damping(4 * edge - 2).exp()[None]}
        values, _ = self.layer({**inputs, "confidence": confidence}, {"variable_damping": damping})
        return values["poses"][0], values["depths"][0]


def error(model, inputs, texture, edge, poses, depths):
    """The mean error of the inverse depths, plus that of the cameras' translations, in thousandths."""
    found = model(inputs, texture, edge)
    return 1000 * ((found[1] - depths).abs().mean() + (found[0] - poses)[2:, :, 3].norm(dim=1).mean())


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    torch.manual_seed(args.seed)

    model, held_out = DenseSlam(), [scene() for _ in range(16)]

    @torch.no_grad()
    def held_out_error():
        return sum(error(model, *sample).item() for sample in held_out) / len(held_out)

    adam, before = torch.optim.Adam(model.parameters(), lr=0.03), held_out_error()
    for _ in range(args.steps):
        adam.zero_grad()
        error(model, *scene()).backward()
        adam.step()
    after = held_out_error()

    print(f"Held-out error in depth and translation: {before:.1f} before training, {after:.1f} after.")
    return before, after


if __name__ == "__main__":
    main()
