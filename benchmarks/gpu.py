"""Times a training step on batches of synthetic 3D pose graphs: sparse on the GPU, dense on the GPU, and on the CPU.

A step is 10 Levenberg-Marquardt iterations, then the implicit gradient of a loss in the edges' weights. Each graph is
a chain in which a fifth of the poses also see one of the ten before them.

    python -m benchmarks.gpu [--size POSES BATCH] [--dtype float32] [--repeats 5]
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

import solver as th
from solver import _build_info, _cuda, lie

SIZES = [(256, 128), (2048, 256)]
METHODS = {
    "CPU, sparse": ("cpu", th.BlockCholeskySolver),
    "GPU, sparse": ("cuda", th.BlockCholeskySolver),
    "GPU, dense": ("cuda", th.CholeskyDenseSolver),
}


def make_graphs(poses: int, batch: int) -> tuple[np.ndarray, np.ndarray, Tensor, Tensor, Tensor]:
    """The edges' two ends, and the true poses, starting values and measurements."""
    rng = np.random.default_rng(0)

    def motion(count: int, scale: float) -> Tensor:
        return lie.se3.exp(torch.from_numpy(scale * rng.standard_normal((batch, count, 6))))

    closing = 10 + np.flatnonzero(rng.random(poses - 10) < 0.2)
    first = np.concatenate([np.arange(poses - 1), closing - rng.integers(2, 11, len(closing))])
    second = np.concatenate([np.arange(1, poses), closing])
    truth = motion(poses, 0.2)
    for i in range(1, poses):
        truth[:, i] = lie.se3.compose(truth[:, i - 1], truth[:, i])
    measured = lie.se3.compose(lie.se3.between(truth[:, first], truth[:, second]), motion(len(first), 0.002))
    return first, second, truth, lie.se3.compose(truth, motion(poses, 0.05)), measured


def make_step(graphs: tuple, device: str, dtype: torch.dtype, solver: type) -> Callable[[], tuple[float, Tensor]]:
    """A function that makes one training step, and gives the final cost and the gradient."""
    first, second, *tensors = graphs
    truth, start, measured = (x.to(device, dtype) for x in tensors)
    weight = torch.ones(1, 6, dtype=dtype, device=device, requires_grad=True)
    poses = th.Array(th.SE3, start, name="poses")
    objective = th.Objective(dtype=dtype).to(device)
    weighting = th.DiagonalCostWeight(th.Variable(weight.detach(), name="weight"))
    objective.add(th.Between(poses[first], poses[second], th.Array(th.SE3, measured), weighting))
    objective.add(th.Difference(poses[0], th.SE3(tensor=truth[:, 0]), th.ScaleCostWeight(1.0)))
    layer = th.TheseusLayer(
        th.LevenbergMarquardt(
            objective, linear_solver_cls=solver, max_iterations=10, abs_err_tolerance=0, rel_err_tolerance=0
        )
    )

    def step() -> tuple[float, Tensor]:
        values, info = layer({"poses": start, "weight": weight}, {"backward_mode": "implicit"})
        (gradient,) = torch.autograd.grad((values["poses"] - truth).square().mean(), weight)
        return float(info.last_err.mean()), gradient.cpu()  # The copies wait for the device.

    return step


def report(poses: int, batch: int, dtype: torch.dtype, repeats: int) -> None:
    print(f"\n{poses} poses, batch {batch}, {dtype}")
    print(f"{'':12} {'first step':>12} {'median step':>12} {'mean cost':>13}  gradient's distance from the CPU's")
    graphs, reference = make_graphs(poses, batch), None
    for name, (device, solver) in METHODS.items():
        # Without the kernels, the slow path would be timed under their name.
        if device == "cuda" and (reason := _cuda.obstacle(0) if torch.cuda.is_available() else "torch finds no GPU"):
            print(f"{name:12} not run: {reason}")
            continue
        step, seconds = make_step(graphs, device, dtype, solver), []
        try:
            while len(seconds) < 2 or (len(seconds) <= repeats and sum(seconds) < 20):
                began = time.perf_counter()
                cost, gradient = step()
                seconds.append(time.perf_counter() - began)
        except RuntimeError as error:
            if "memory" not in str(error) or "illegal" in str(error):
                raise
            print(f"{name:12} not run: {str(error).splitlines()[0]}")
            continue
        reference = gradient if device == "cpu" else reference
        distance = "" if reference is None else f"{(gradient - reference).norm() / reference.norm():.1e}"
        print(f"{name:12} {seconds[0]:10.3f} s {statistics.median(seconds[1:]):10.3f} s {cost:13.6e}  {distance}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", nargs=2, type=int, action="append", metavar=("POSES", "BATCH"))
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float64")
    parser.add_argument("--repeats", type=int, default=5, help="at most; repeating stops after 20 seconds")
    arguments = parser.parse_args()
    if any(poses < 16 or batch < 1 for poses, batch in arguments.size or ()):
        parser.error("--size needs at least 16 poses and a batch of 1 or more")
    print(_build_info.describe())
    for poses, batch in arguments.size or SIZES:
        report(poses, batch, getattr(torch, arguments.dtype), arguments.repeats)


if __name__ == "__main__":
    main()
