"""Learns the trajectory from which a motion planner starts.

The planner has time for only two iterations, too few to get from a straight line to a smooth path around the obstacles.
A network learns a better start from the map. It needs no expert paths: its loss is the planner's own final cost.
"""

import argparse

import torch
from torch import nn

import solver as th

STATES, DT, MARGIN = 24, 0.1, 0.1
LINE = torch.stack([torch.linspace(-1.8, 1.8, STATES), torch.zeros(STATES)], dim=1)  # From the start to the goal.
BENDS = (torch.pi * torch.arange(1, 6)[:, None] * torch.linspace(0, 1, STATES)).sin()  # Each vanishes at both ends.
TYPICAL, SPREAD = torch.tensor([[-0.7, 0.0, 0.4], [0.7, 0.0, 0.4]]), torch.tensor([0.2, 0.4, 0.1])


def maps(count):
    """(count, 2, 3): two discs (x, y, radius) in the way."""
    return TYPICAL + SPREAD * (2 * torch.rand(count, 2, 3) - 1)


def intrusion(optim_vars, aux_vars):
    """How far a state is inside the margin of each disc. The hinge is rounded."""
    x, discs = optim_vars[0].tensor, aux_vars[0].tensor
    clearance = (x[:, None] - discs[..., :2]).norm(dim=-1) - discs[..., 2]
    return nn.functional.softplus(MARGIN - clearance, beta=20)


class Planner(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(nn.Flatten(), nn.Linear(6, 32), nn.Tanh(), nn.Linear(32, len(BENDS)))
        for parameter in self.network[-1].parameters():
            nn.init.zeros_(parameter)  # Training starts from the straight line.
        x, v = th.Array(th.Point2, LINE[None], name="x"), th.Array(th.Vector, torch.zeros(1, STATES, 2), name="v")
        discs = th.Variable(TYPICAL[None], name="discs")

        objective = th.Objective()
        objective.add(th.eb.GPMotionModel(x[:-1], v[:-1], x[1:], v[1:], DT, th.eb.GPCostWeight(0.1 * torch.eye(2), DT)))
        objective.add(th.AutoDiffCostFunction([x], intrusion, 2, th.ScaleCostWeight(10.0), [discs]))
        objective.fix(x[[0, -1]])
        self.layer = th.TheseusLayer(th.LevenbergMarquardt(objective, max_iterations=2))

    def forward(self, discs):
        """The planned paths, (B, STATES, 2), and their costs, (B,)."""
        swerve = self.network((discs - TYPICAL) / SPREAD) @ BENDS
        start = LINE + swerve[..., None] * torch.tensor([0.0, 0.2])
        inputs = {"x": start, "v": torch.gradient(start, spacing=DT, dim=1)[0], "discs": discs}
        # Exact, unrolled gradients are huge where the start decides on which side of a disc the path goes, and training
        # on them is erratic. This mode holds the steps constant.
        damping = {"damping": 0.003, "adaptive_damping": False, "ellipsoidal_damping": True}
        values, _ = self.layer(inputs, {"backward_mode": "first_order", **damping})
        return values["x"], self.layer.objective.error_metric()


def error(model, discs):
    """The mean cost of the plans, for roughness and for coming near an obstacle."""
    return model(discs)[1].mean()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    torch.manual_seed(args.seed)

    model, held_out = Planner(), maps(256)
    adam = torch.optim.Adam(model.parameters(), lr=0.005)
    with torch.no_grad():
        before = error(model, held_out).item()
    for _ in range(args.steps):
        adam.zero_grad()
        error(model, maps(64)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adam.step()
    with torch.no_grad():
        after = error(model, held_out).item()

    print(f"Held-out cost of the plans: {before:.2f} before training, {after:.2f} after.")
    return before, after


if __name__ == "__main__":
    main()
