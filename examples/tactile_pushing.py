"""Learns to read a tactile sensor, by tracking an object that a finger pushes over a table.

The finger's poses and the object's first pose are known. The pushing model predicts the rest, but drifts, because each
object has its own friction. A network turns the finger's pressure readings into relative poses that correct the drift.
Its only supervision is the error of the estimated trajectory.
"""

import argparse

import torch
from torch import nn

import solver as th

STEPS, STRIDE, C_SQUARE = 20, 0.05, 0.3
TAXELS = torch.linspace(-2, 2, 16)  # The pressure cells' bearings on the fingertip.


def poses(xy, angle):
    return torch.cat([xy, angle.cos(), angle.sin()], dim=-1)


def rotate(xy, angle):
    return angle.cos() * xy + angle.sin() * torch.stack([-xy[..., 1], xy[..., 0]], dim=-1)


def pushes(count):
    """The finger's poses and readings, and the object's poses, over sticking pushes on the face at x = −0.5."""
    contact = torch.tensor([-0.5, 0.0]) + torch.tensor([0.0, 0.15]) * torch.randn(count, 1, 2)  # In the object's frame.
    heading = 0.3 * torch.randn(count, 1, 1) + 0.2 * torch.randn(count, STEPS, 1)
    push = rotate(torch.tensor([STRIDE, 0.0]), heading)
    c_square = C_SQUARE * (0.7 * torch.randn(count, 1, 1)).exp()
    moment = contact[..., :1] * push[..., 1:] - contact[..., 1:] * push[..., :1]
    turn = moment / (c_square + contact.square().sum(-1, keepdim=True))
    push[:, 0] = turn[:, 0] = 0

    angle, wrist = turn.cumsum(1), 0.05 * torch.randn(count, STEPS, 1).cumsum(1)
    finger = contact + rotate(push, angle).cumsum(1)
    pressure = (-((TAXELS - (angle - wrist)) / 0.4).square()).exp() + 0.02 * torch.randn(count, STEPS, len(TAXELS))
    return poses(finger, wrist), pressure, poses(finger - rotate(contact, angle), angle)


class Tracker(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(nn.Linear(len(TAXELS), 32), nn.Tanh(), nn.Linear(32, 1, bias=False))
        self.log_weight = nn.Parameter(torch.zeros(1, 3))
        self.register_buffer("rest", poses(torch.zeros(1, STEPS, 2), torch.zeros(1, STEPS, 1)))
        body, finger = th.Array(th.SE2, self.rest, name="object"), th.Array(th.SE2, self.rest, name="finger")
        felt = th.Array(th.SE2, self.rest[:, 1:], name="felt")
        trust = th.DiagonalCostWeight(th.Variable(torch.ones(1, 3), name="trust"))

        objective, weight = th.Objective(), th.ScaleCostWeight(10.0)
        objective.add(th.eb.QuasiStaticPushingPlanar(body[:-1], body[1:], finger[:-1], finger[1:], C_SQUARE, weight))
        objective.add(th.eb.MovingFrameBetween(body[0], body[1:], finger[0], finger[1:], felt, trust))
        objective.fix(finger)
        objective.fix(body[0])
        self.layer = th.TheseusLayer(th.LevenbergMarquardt(objective))

    def forward(self, finger, pressure):
        roll = self.network(pressure[:, 1:]) - self.network(pressure[:, :1])  # Of the finger on the object.
        felt = poses(torch.zeros(len(roll), STEPS - 1, 2), roll)
        inputs = {"object": self.rest, "finger": finger, "felt": felt, "trust": self.log_weight.exp()}
        values, _ = self.layer(inputs, {"backward_mode": "implicit"})
        return values["object"]


def error(model, finger, pressure, truth):
    """The mean distance from the object's true position, in hundredths of its width."""
    return 100 * (model(finger, pressure) - truth)[..., :2].norm(dim=-1).mean()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    torch.manual_seed(args.seed)

    model, held_out = Tracker(), pushes(128)
    adam = torch.optim.Adam(model.parameters(), lr=0.01)
    with torch.no_grad():
        before = error(model, *held_out).item()
    for _ in range(args.steps):
        adam.zero_grad()
        error(model, *pushes(16)).backward()
        adam.step()
    with torch.no_grad():
        after = error(model, *held_out).item()

    print(f"Held-out position error: {before:.2f}% of the object's width before training, {after:.2f}% after.")
    return before, after


if __name__ == "__main__":
    main()
