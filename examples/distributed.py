"""Trains through the layer under DistributedDataParallel. Each rank solves its share of every batch.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/distributed.py

The layer fits a decay a·exp(−b·t) to a sensor's readings. The model learns the sensor's offset at each time, and how
far to trust a reading of a given quality. A few series have lost a reading, and their solves fail.
"""

import argparse
import warnings

import torch
import torch.distributed as dist
from torch import nn

import solver as th

TIMES = torch.linspace(0, 2, 12)


def decay(ab):
    return ab[:, :1] * (-ab[:, 1:] * TIMES).exp()


def series(count):
    """Readings and their qualities, each (count, 12), and the true (a, b)."""
    ab, quality = 1 + torch.rand(count, 2), torch.rand(count, len(TIMES))
    readings = decay(ab) + 0.1 * (3 * TIMES).cos() + 0.2 * (-4 * quality).exp() * torch.randn_like(quality)
    readings[torch.rand(count) < 0.02, 0] = torch.nan
    return readings, quality, ab


class Fitter(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1), nn.Softplus())
        self.offset = nn.Parameter(torch.zeros(len(TIMES)))  # Only `misfit` reads it.
        readings, weights = (th.Variable(torch.ones(1, len(TIMES)), name=name) for name in ("readings", "weights"))

        objective, ab = th.Objective(), th.Vector(2, name="ab")
        objective.add(
            th.AutoDiffCostFunction([ab], self.misfit, len(TIMES), th.DiagonalCostWeight(weights), [readings])
        )
        self.layer = th.TheseusLayer(th.LevenbergMarquardt(objective))

    def misfit(self, optim_vars, aux_vars):
        return decay(optim_vars[0].tensor) + self.offset - aux_vars[0].tensor

    def forward(self, readings, quality):
        """The fitted (a, b), and which solves succeeded."""
        # If all its elements fail the layer raises, and the other ranks are left waiting for this one's gradients.
        # So every share gains a spare series that is known to solve, and its result is dropped.
        readings = torch.cat([readings, decay(torch.ones(1, 2))])
        weights = self.network(torch.cat([quality, torch.ones(1, len(TIMES))])[..., None])[..., 0]
        inputs = {"ab": torch.ones(len(readings), 2), "readings": readings, "weights": weights}
        values, info = self.layer(inputs, {"backward_mode": "implicit"})
        return values["ab"][:-1], torch.from_numpy(info.status != th.NonlinearOptimizerStatus.FAIL)[:-1]


def errors(model, readings, quality, truth):
    """The distance from the true (a, b), for each series that was solved."""
    ab, solved = model(readings, quality)
    return (ab - truth)[solved].norm(dim=1)


def share_of_loss(model, batch):
    """This rank's term. DistributedDataParallel averages the ranks' gradients into that of the whole batch's mean."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    mine = errors(model, *(x[rank::ranks] for x in batch))
    solved = torch.tensor(len(mine))
    dist.all_reduce(solved)
    return mine.sum() * ranks / solved.clamp(min=1)


def main(argv=None):
    """Needs a process group."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    torch.manual_seed(args.seed)  # Every rank draws the same batches.

    model, held_out = Fitter(), series(256)
    parallel = nn.parallel.DistributedDataParallel(model)
    adam = torch.optim.Adam(model.parameters(), lr=0.01)
    with torch.no_grad():
        before = errors(model, *held_out).mean().item()
    for _ in range(args.steps):
        adam.zero_grad()
        share_of_loss(parallel, series(64)).backward()
        adam.step()
    with torch.no_grad():
        after = errors(model, *held_out).mean().item()

    if dist.get_rank() == 0:
        print(f"Held-out error on {dist.get_world_size()} ranks: {before:.3f} before training, {after:.3f} after.")
    return before, after


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "The solve failed for", RuntimeWarning)  # Expected, and left out of the loss.
    dist.init_process_group("gloo")
    main()
    dist.destroy_process_group()
