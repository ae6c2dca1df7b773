"""Learns a smoother's noise models by sampling, with no gradient through the solver.

A robot fuses odometry with position fixes, which are poor indoors. This is LEO (Sodhi and others, 2021): the objective
is an energy, and training lowers it at the true trajectory and raises it at samples from the smoother's posterior. That
is the gradient of the negative log-likelihood, so the weights approach the inverses of the true noise levels.
"""

import argparse

import torch
from torch import nn

import solver as th

STATES, SAMPLES = 30, 8
ODOMETRY_NOISE, OUTDOOR_NOISE, INDOOR_NOISE = 0.1, 0.2, 2.0


def walks(count):
    """What the robot senses on `count` walks, and its true positions, (count, STATES, 2)."""
    truth = (0.2 * torch.randn(count, STATES, 2)).cumsum(1).cumsum(1)
    indoors = (torch.arange(STATES)[:, None] / 3 + 7 * torch.rand(count, 1, 1)).sin() > 0
    odometry = truth.diff(dim=1) + ODOMETRY_NOISE * torch.randn(count, STATES - 1, 2)
    fixes = truth + torch.where(indoors, INDOOR_NOISE, OUTDOOR_NOISE) * torch.randn_like(truth)
    return (odometry, fixes, indoors.float()), truth


class Smoother(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_odometry_weight = nn.Parameter(torch.zeros(1, 1))
        self.log_fix_weight = nn.Linear(1, 1)  # Of whether the robot is indoors.
        for parameter in self.log_fix_weight.parameters():
            nn.init.zeros_(parameter)  # Every measurement starts with the same weight.
        x, fixes = (th.Array(th.Point2, torch.zeros(1, STATES, 2), name=name) for name in ("x", "fixes"))
        odometry = th.Array(th.Point2, torch.zeros(1, STATES - 1, 2), name="odometry")
        odometry_weight = th.Variable(torch.ones(1, 1), name="odometry_weight")
        fix_weights = th.Array(th.Variable, torch.ones(1, STATES, 1), name="fix_weights")

        objective = th.Objective()
        objective.add(th.Between(x[:-1], x[1:], odometry, th.ScaleCostWeight(odometry_weight)))
        objective.add(th.Difference(x, fixes, th.ScaleCostWeight(fix_weights)))
        self.layer = th.TheseusLayer(th.GaussNewton(objective, max_iterations=1))  # The problem is linear.

    def inputs(self, odometry, fixes, indoors):
        weights = {"odometry_weight": self.log_odometry_weight.exp(), "fix_weights": self.log_fix_weight(indoors).exp()}
        return {"x": fixes, "odometry": odometry, "fixes": fixes, **weights}

    def forward(self, sensed):
        values, _ = self.layer(self.inputs(*sensed))
        return values["x"]

    def loss(self, sensed, truth):
        """The energy of the truth, less the mean energy of the samples."""
        with torch.no_grad():
            self(sensed)
            samples = self.layer.compute_samples(self.layer.optimizer.linear_solver, SAMPLES)  # (B, 2·STATES, SAMPLES)
        inputs = self.inputs(*sensed)

        def energy(x):
            return self.layer.objective.error_metric({**inputs, "x": x.reshape(truth.shape)}).mean()

        return energy(truth) - sum(map(energy, samples.unbind(2))) / SAMPLES


@torch.no_grad()
def error(model, sensed, truth):
    """The mean distance from the true positions, in metres."""
    return (model(sensed) - truth).norm(dim=-1).mean().item()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    torch.manual_seed(args.seed)

    model, held_out = Smoother(), walks(128)
    adam = torch.optim.Adam(model.parameters(), lr=0.1)
    before = error(model, *held_out)
    for _ in range(args.steps):
        adam.zero_grad()
        model.loss(*walks(32)).backward()
        adam.step()
    after = error(model, *held_out)

    log_weights = torch.cat([model.log_odometry_weight, model.log_fix_weight(torch.tensor([[0.0], [1.0]]))])
    noises = ODOMETRY_NOISE, OUTDOOR_NOISE, INDOOR_NOISE
    for name, log_weight, noise in zip(("odometry", "outdoor fixes", "indoor fixes"), log_weights, noises):
        print(f"Noise of {name}: learned {(-log_weight).exp().item():.2f} m, true {noise:.2f} m.")
    print(f"Held-out position error: {before:.3f} m before training, {after:.3f} m after.")
    return before, after


if __name__ == "__main__":
    main()
