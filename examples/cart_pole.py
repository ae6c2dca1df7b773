"""Swings up a cart-pole by model-predictive control, and learns the controller's cost weights by imitation.

The dynamics are equality constraints, and the force is bounded. In closed loop each plan starts from the last one and
its multipliers. The learner sees only the forces that an expert plans, and gets its gradient through its own plans.
"""

import argparse

import torch
from torch import nn

import solver as th

HORIZON, DT, FORCE = 30, 0.06, 15.0
GOAL = torch.tensor([[0, torch.pi, 0, 0]], dtype=torch.float64)  # The position, the angle, and their rates.
EXPERT = torch.tensor([[1, 2, 0.3, 0.3]], dtype=torch.float64)


def advance(state, force):
    """(B, 4) and (B, 1) to the next state, by the midpoint rule."""

    def rates(state):
        _, angle, speed, spin = state.split(1, dim=1)
        sin, cos = angle.sin(), angle.cos()
        push = (force + 0.3 * sin * (0.5 * spin * spin + 9.81 * cos)) / (1 + 0.3 * sin * sin)
        return torch.cat([speed, spin, push, -(push * cos + 9.81 * sin) / 0.5], dim=1)

    return state + DT * rates(state + DT / 2 * rates(state))


def dynamics(optim_vars, aux_vars):
    state, force, following = (v.tensor for v in optim_vars)
    return advance(state, force) - following


class Controller(nn.Module):
    def __init__(self, weights):
        super().__init__()
        self.log_weights = nn.Parameter(weights.log())
        x = th.Array(th.Vector, GOAL.new_zeros(1, HORIZON + 1, 4), name="x")
        u = th.Array(th.Vector, GOAL.new_zeros(1, HORIZON, 1), name="u")
        goal, rest = th.Vector(tensor=GOAL), th.Vector(1, dtype=torch.float64)

        objective = th.Objective(dtype=torch.float64)
        objective.add(th.Difference(x[1:], goal, th.DiagonalCostWeight(th.Variable(weights, name="weights"))))
        objective.add(th.Difference(x[HORIZON], goal, th.ScaleCostWeight(10.0)))
        objective.add(th.Difference(u, rest, th.ScaleCostWeight(0.1)))
        objective.add_constraint(th.AutoDiffCostFunction([x[:-1], u, x[1:]], dynamics, 4, name="dynamics"))
        objective.fix(x[0])
        objective.set_bounds(u, -FORCE, FORCE)
        self.layer = th.TheseusLayer(th.LevenbergMarquardt(objective, max_iterations=100))

    def forward(self, start, multipliers=None):
        """The plan from `start`, whose first state is the present one, and the solve's info."""
        return self.layer({**start, "weights": self.log_weights.exp()}, {"multipliers": multipliers})


def straight_line(state):
    along = torch.linspace(0, 1, HORIZON + 1, dtype=state.dtype)[:, None]
    return {"x": state[:, None] + along * (GOAL - state)[:, None], "u": state.new_zeros(len(state), HORIZON, 1)}


def shifted(sequence):
    return torch.cat([sequence[:, 1:], sequence[:, -1:]], dim=1)


@torch.no_grad()
def closed_loop(controller, state, steps=60):
    """The last states, and the (steps, B) iterations. The plant's speeds are disturbed at every step."""
    start, multipliers, iterations = straight_line(state), None, []
    for _ in range(steps):
        plan, info = controller(start, multipliers)
        state = advance(state, plan["u"][:, 0]) + 0.01 * torch.randn_like(state) * torch.tensor([0, 0, 1, 1])
        start = {name: shifted(sequence) for name, sequence in plan.items()}
        start["x"][:, 0] = state
        multipliers = {"dynamics": shifted(info.multipliers["dynamics"])}
        iterations.append(info.iterations)
    return state, torch.stack(iterations).double()


def hanging(count):
    return 0.15 * torch.randn(count, 4, dtype=torch.float64)


def error(learner, demonstration):
    """The root mean square of the difference in the planned forces. The learner starts from the expert's plan."""
    return (learner(demonstration)[0]["u"] - demonstration["u"]).square().mean().sqrt()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    torch.manual_seed(args.seed)

    expert, learner = Controller(EXPERT), Controller(torch.ones_like(EXPERT))
    with torch.no_grad():
        training, held_out = (expert(straight_line(hanging(8)))[0] for _ in range(2))
        before = error(learner, held_out).item()
    adam = torch.optim.Adam(learner.parameters(), lr=0.1)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(adam, args.steps)
    for _ in range(args.steps):
        adam.zero_grad()
        error(learner, training).backward()
        adam.step()
        schedule.step()
    with torch.no_grad():
        after = error(learner, held_out).item()
    state, iterations = closed_loop(learner, hanging(4))

    weights = [round(w, 2) for w in learner.log_weights.exp()[0].tolist()]
    print(f"Held-out error of the planned forces: {before:.2f} N before training, {after:.2f} N after.")
    print(f"The learned weights are {weights}, and the expert's {EXPERT[0].tolist()}.")
    print(f"In closed loop they end within {(state - GOAL)[:, 1].abs().max():.3f} rad of upright.")
    print(f"The first plan takes {iterations[0].mean():.1f} iterations, and later ones {iterations[1:].mean():.1f}.")
    return before, after


if __name__ == "__main__":
    main()
