"""Learns to distrust false loop closures, by training a network through a pose-graph solver.

A robot drives two laps of a random course. On the second it recognises places from the first, and three times in ten
it is wrong. A small network weighs each loop closure, the layer solves the weighted graph, and the loss is the distance
from the true trajectory. The network is never told which closures are false.

    python examples/demo.py [--steps 80] [--output out/demo.png]
"""

from __future__ import annotations

import argparse
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from torch import Tensor, nn

import solver as th
from solver.lie import se2

LAP = 40  # Poses in a lap. Closure k joins poses k and k + LAP.
FALSE_SHARE = 0.3
ODOMETRY_NOISE = torch.tensor([0.05, 0.05, 0.03])  # Metres, metres, radians.
CLOSURE_NOISE = torch.tensor([0.05, 0.05, 0.02])


class Graphs(NamedTuple):
    """A batch of B pose graphs. Poses are SE2, stored as (x, y, cos θ, sin θ)."""

    truth: Tensor  # (B, 2·LAP, 4)
    dead_reckoning: Tensor  # (B, 2·LAP, 4)
    odometry: Tensor  # (B, 2·LAP − 1, 4)
    closures: Tensor  # (B, LAP, 4)
    similarity: Tensor  # (B, LAP) how alike the two places looked.
    false: Tensor  # (B, LAP) bool, for the report and the picture only.


def generate(batch: int) -> Graphs:
    angle = torch.arange(2 * LAP + 1) * (2 * math.pi / LAP)
    waves = torch.tensor([[0.5], [2.0], [3.0]]) * angle + 2 * math.pi * torch.rand(batch, 3, 1)
    radius = 10 + (torch.tensor([[0.5], [2.0], [1.2]]) * waves.sin()).sum(1)
    path = radius[..., None] * torch.stack([angle.cos(), angle.sin()], dim=1)
    truth = torch.cat([path[:, :-1], nn.functional.normalize(path.diff(dim=1), dim=2)], dim=2)

    def measure(a: Tensor, b: Tensor, noise: Tensor) -> Tensor:
        return se2.compose(se2.between(a, b), se2.exp(noise * torch.randn(*a.shape[:2], 3)))

    odometry, poses = measure(truth[:, :-1], truth[:, 1:], ODOMETRY_NOISE), [truth[:, 0]]
    for motion in odometry.unbind(1):
        poses.append(se2.compose(poses[-1], motion))

    # A false closure mistakes the place for another, up to eight poses away.
    false = torch.rand(batch, LAP) < FALSE_SHARE
    slip = false * torch.randint(1, 9, (batch, LAP)) * (2 * torch.randint(2, (batch, LAP)) - 1)
    mistaken = truth[torch.arange(batch)[:, None], (torch.arange(LAP) + slip) % LAP]
    closures = measure(mistaken, truth[:, LAP:], CLOSURE_NOISE)
    similarity = torch.randn(batch, LAP) - false.float()  # A weak cue: no threshold on it is right more than 75%.
    return Graphs(truth, torch.stack(poses, dim=1), odometry, closures, similarity, false)


def features(graphs: Graphs) -> Tensor:
    """(B, LAP, 6): each closure's similarity, and how far it disagrees with odometry and with four nearby closures."""
    first, second = graphs.dead_reckoning.split(LAP, dim=1)
    claimed = se2.compose(first, graphs.closures)
    drift = se2.compose(claimed, se2.inverse(second))
    rivals = [second] + [se2.compose(drift.roll(shift, 1), second) for shift in (-2, -1, 1, 2)]
    gaps = [se2.log(se2.between(claimed, rival)).norm(dim=2).log() for rival in rivals]
    return torch.stack([graphs.similarity, *gaps], dim=2)


def build_layer() -> th.TheseusLayer:
    poses = th.Array(th.SE2, se2.identity(1, 2 * LAP), name="poses")
    odometry = th.Array(th.SE2, se2.identity(1, 2 * LAP - 1), name="odometry")
    closures = th.Array(th.SE2, se2.identity(1, LAP), name="closures")
    weights = th.Array(th.Variable, torch.ones(1, LAP, 3), name="weights")

    objective = th.Objective()
    objective.add(th.Between(poses[:-1], poses[1:], odometry, th.DiagonalCostWeight(1 / ODOMETRY_NOISE[None])))
    objective.add(th.Between(poses[:LAP], poses[LAP:], closures, th.DiagonalCostWeight(weights)))
    objective.fix(poses[0])
    return th.TheseusLayer(th.LevenbergMarquardt(objective, max_iterations=30))


def solve(layer: th.TheseusLayer, graphs: Graphs, trust: Tensor) -> Tensor:
    """The poses that best fit the graphs, given a (B, LAP) trust between 0 and 1 in each closure."""
    inputs = {
        "poses": graphs.dead_reckoning,
        "odometry": graphs.odometry,
        "closures": graphs.closures,
        "weights": trust[..., None] / CLOSURE_NOISE,
    }
    return layer(inputs, {"backward_mode": "implicit"})[0]["poses"]


def position_error(poses: Tensor, graphs: Graphs) -> Tensor:
    """(B,) root-mean-square distance from the truth, in metres."""
    return (poses - graphs.truth)[..., :2].square().sum(2).mean(1).sqrt()


def draw(graphs: Graphs, results: dict[str, tuple[Tensor, Tensor]], losses: list[float], path: Path) -> None:
    """`results` maps a title to poses and trust. The graph shown is the one whose last error is the median."""
    errors = [position_error(poses, graphs) for poses, _ in results.values()]
    shown = int(errors[-1].median(0).indices)
    figure = Figure(figsize=(14, 5), dpi=120, layout="constrained")
    *maps, curve = figure.subplots(1, 3)
    for ax, error, (title, (poses, trust)) in zip(maps, errors, results.items()):
        first, second = poses[shown].split(LAP)
        claims = torch.stack([second, se2.compose(first, graphs.closures[shown])], dim=1)[..., :2]
        false = graphs.false[shown]
        ax.plot(*graphs.truth[shown, :, :2].T, color="0.8", linewidth=4, label="truth", zorder=1)
        ax.plot(*poses[shown, :, :2].T, ".-", color="#0072b2", linewidth=1.2, markersize=4, label="solution")
        label = f"false closures, trusted at {trust[shown, false].mean():.0%}"
        ax.add_collection(LineCollection(claims[false].tolist(), colors="#d55e00", alpha=0.5, label=label))
        ax.set(title=f"{title}: error {error[shown]:.2f} m", xlabel="x (m)", ylabel="y (m)", aspect="equal")
        ax.legend(loc="upper center", bbox_to_anchor=(0.5, -0.12), ncols=3, frameon=False, fontsize="small")
    maps[1].sharex(maps[0])
    maps[1].sharey(maps[0])
    maps[1].autoscale()
    curve.plot(range(1, len(losses) + 1), losses, color="#0072b2")
    curve.set(title="Training loss", xlabel="step", ylabel="position error (m)", ylim=(0, None))
    curve.grid(alpha=0.3)
    figure.suptitle("A held-out pose graph, with its loop closures weighed by the network")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def main(argv: Sequence[str] | None = None) -> tuple[float, float]:
    """Trains, and returns the mean error on held-out graphs before and after."""
    parser = argparse.ArgumentParser(description="Train a network to distrust false loop closures.")
    parser.add_argument("--steps", type=int, default=80, help="training steps (default: %(default)s)")
    parser.add_argument("--output", type=Path, default="out/demo.png", help="the picture (default: %(default)s)")
    args = parser.parse_args(argv)
    if args.steps < 1:
        parser.error(f"--steps must be 1 or more, not {args.steps}")

    torch.manual_seed(0)
    held_out, layer = generate(64), build_layer()
    network = nn.Sequential(nn.Linear(6, 32), nn.Tanh(), nn.Linear(32, 1), nn.Sigmoid(), nn.Flatten())
    adam = torch.optim.Adam(network.parameters(), lr=0.005)

    @torch.no_grad()
    def evaluate(trust: Tensor) -> tuple[Tensor, Tensor]:
        return solve(layer, held_out, trust), trust.detach()

    results, losses = {"Before training": evaluate(network(features(held_out)))}, []
    for step in range(1, args.steps + 1):
        graphs = generate(32)
        loss = position_error(solve(layer, graphs, network(features(graphs))), graphs).mean()
        adam.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        adam.step()
        losses.append(loss.item())
        if step == 1 or step % 10 == 0:
            recent = losses[-10:]
            print(f"step {step:4d}   loss {sum(recent) / len(recent):.3f} m", flush=True)
    results["After training"] = evaluate(network(features(held_out)))

    before, after = (position_error(poses, held_out).mean().item() for poses, _ in results.values())
    trust, false = results["After training"][1], held_out.false
    oracle = evaluate((~false).float())[0]
    print(f"\nPosition error on {len(oracle)} held-out graphs")
    print(f"  before training          {before:.3f} m")
    print(f"  after training           {after:.3f} m")
    print(f"  with no closures         {position_error(held_out.dead_reckoning, held_out).mean():.3f} m")
    print(f"  with only the true ones  {position_error(oracle, held_out).mean():.3f} m")
    print(f"Mean trust: {trust[~false].mean():.3f} in true closures, {trust[false].mean():.3f} in false ones")
    draw(held_out, results, losses, args.output)
    print(f"Saved {args.output}")
    return before, after


if __name__ == "__main__":
    torch.set_num_threads(1)  # These graphs are small, and on a busy machine threads only wait for each other.
    main()
