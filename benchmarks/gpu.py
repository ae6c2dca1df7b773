"""Times training steps on a GPU and on the CPU, and shows which kernels take the GPU's time.

    python -m benchmarks.gpu [--only WORD] [--size POSES BATCH] [--dtype float32] [--repeats 5] [--small]

Every problem is generated. A step is 10 Levenberg-Marquardt iterations, then the implicit gradient of a loss in the
weights. The exception is `DenseBundle`, which programs/baselines.py describes.

The aims, on an H100: 20 ms for 256 poses at batch 128, 130 ms for 2,048 poses at batch 256, and for `DenseBundle` three
times its baseline's speed.
"""

from __future__ import annotations

import argparse
import runpy
import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

import solver as th
from solver import _build_info, _cuda, lie

from .harness import Setup
from .jobs.learned_slam import bundle_solver

CPU = torch.device("cpu")
SIZES = [(256, 128), (2048, 256)]
Step = Callable[[], Tensor]  # Gives a gradient on the CPU, and so waits for the device.
Work = Callable[[torch.device, torch.dtype], Step]


def _training_step(objective: th.Objective, weight: Tensor, name: str, truth: Tensor, **options: Any) -> Step:
    optimizer = th.LevenbergMarquardt(objective, max_iterations=10, abs_err_tolerance=0, rel_err_tolerance=0, **options)
    layer, inputs = th.TheseusLayer(optimizer), {key: x.tensor for key, x in objective.optim_vars.items()}
    inputs["weight"] = weight.detach().requires_grad_()

    def step() -> Tensor:
        values, _ = layer(inputs, {"backward_mode": "implicit"})
        return torch.autograd.grad((values[name] - truth).square().mean(), inputs["weight"])[0].cpu()

    return step


def make_graphs(poses: int, batch: int) -> tuple[np.ndarray, np.ndarray, Tensor, Tensor, Tensor]:
    """The edges' two ends, and the true poses, starting values and measurements.

    Each graph is a chain in which a fifth of the poses also see one of the ten before them.
    """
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


def make_sphere(side: int) -> tuple[np.ndarray, np.ndarray, Tensor, Tensor, Tensor]:
    """Likewise for one spiral, in which each pose also sees the one a turn before. A side of 50 is as sphere2500."""
    count, generator = side * side, torch.Generator().manual_seed(0)
    first = np.concatenate([np.arange(count - 1), np.arange(count - side)])
    second = np.concatenate([np.arange(1, count), np.arange(side, count)])

    def motion(count: int, scale: float) -> Tensor:
        return lie.se3.exp(scale * torch.randn(1, count, 6, generator=generator, dtype=torch.float64))

    truth = motion(count, 1.0)
    measured = lie.se3.compose(lie.se3.between(truth[:, first], truth[:, second]), motion(len(first), 0.01))
    return first, second, truth, lie.se3.compose(truth, motion(count, 0.05)), measured


def pose_graphs(make: Callable[[], tuple], device: torch.device, dtype: torch.dtype, **options: Any) -> Step:
    first, second, *tensors = make()
    truth, start, measured = (x.to(device, dtype) for x in tensors)
    poses, weight = th.Array(th.SE3, start, name="poses"), start.new_ones(1, 6)
    objective = th.Objective(dtype=dtype).to(device)
    weighting = th.DiagonalCostWeight(th.Variable(weight, name="weight"))
    objective.add(th.Between(poses[first], poses[second], th.Array(th.SE3, measured), weighting))
    objective.add(th.Difference(poses[0], th.SE3(tensor=truth[:, 0]), th.ScaleCostWeight(1.0)))
    return _training_step(objective, weight, "poses", truth, **options)


def bundle(cameras: int, count: int, device: torch.device, dtype: torch.dtype) -> Step:
    """Each point is seen by four cameras. Two cameras are fixed."""

    def reprojection(unknowns: Any, known: Any) -> Tensor:
        seen = unknowns[0].transform_from(unknowns[1]).tensor
        return seen[:, :2] / seen[:, 2:] - known[0].tensor

    rng = np.random.default_rng(0)

    def normal(scale: float, *shape: int) -> Tensor:
        return torch.from_numpy(scale * rng.standard_normal((1, *shape)))

    camera, point = rng.random((count, cameras)).argsort(1)[:, :4].ravel(), np.arange(count).repeat(4)
    poses = lie.se3.exp(torch.cat([normal(1, cameras, 3), normal(0.05, cameras, 3)], 2))
    truth = normal(0.7, count, 3) + torch.tensor([0, 0, 9])
    seen = lie.se3.act(poses[:, camera], truth[:, point])
    tensors = poses, truth, truth + normal(0.05, count, 3), seen[..., :2] / seen[..., 2:] + normal(1e-3, 4 * count, 2)
    poses, truth, start, pixels = (x.to(device, dtype) for x in tensors)
    views, points, weight = th.Array(th.SE3, poses, "poses"), th.Array(th.Point3, start, "points"), start.new_ones(1, 2)
    objective, weighting = th.Objective(dtype=dtype).to(device), th.DiagonalCostWeight(th.Variable(weight, "weight"))
    unknowns: Any = [views[camera], points[point]]
    objective.add(th.AutoDiffCostFunction(unknowns, reprojection, 2, weighting, [th.Array(th.Variable, pixels)]))
    objective.fix(views[:2])
    return _training_step(objective, weight, "points", truth)


def fits(batch: int, device: torch.device, dtype: torch.dtype) -> Step:
    """Of a decay with an offset, to 16 points."""

    def decay(p: Tensor, x: Tensor) -> Tensor:
        return p[:, :1] * torch.exp(-p[:, 1:2] * x) + p[:, 2:]

    def residual(unknowns: Any, known: Any) -> Tensor:
        return decay(unknowns[0].tensor, known[0].tensor) - known[1].tensor

    rng, x = np.random.default_rng(0), torch.linspace(0, 4, 16, dtype=torch.float64)[None]
    truth = torch.from_numpy(0.7 + 0.6 * rng.random((batch, 3)))
    y = decay(truth, x) + torch.from_numpy(0.01 * rng.standard_normal((batch, 16)))
    truth, x, y = (t.to(device, dtype) for t in (truth, x, y))
    objective, weight = th.Objective(dtype=dtype).to(device), torch.ones_like(x)
    unknown, weighting = th.Vector(tensor=torch.ones_like(truth), name="p"), th.Variable(weight, "weight")
    known = [th.Variable(x), th.Variable(y)]
    objective.add(th.AutoDiffCostFunction([unknown], residual, 16, th.DiagonalCostWeight(weighting), known))
    return _training_step(objective, weight, "p", truth)


def dense_bundle(pixels: int, ours: bool, device: torch.device, dtype: torch.dtype) -> Step:
    """Two Gauss-Newton steps of DROID-SLAM's layer, and their unrolled gradient."""
    work = runpy.run_path(Setup().program("baselines.py"))["DenseBundle"](0, pixels, dtype)
    for name, x in list(vars(work).items()):
        setattr(work, name, x.detach().to(device).requires_grad_(x.requires_grad))
    with device:  # Both sides make tensors without naming a device.
        solve = bundle_solver(work)(work) if ours else work.peer

    def step() -> Tensor:
        with nullcontext() if ours else device:
            loss = torch.stack([x.sin().sum() for x in solve()]).sum()
        return torch.autograd.grad(loss, [work.target, work.confidence, work.damping])[2].cpu()

    return step


def problems(sizes: list[tuple[int, int]], small: bool) -> dict[str, dict[str, Work]]:
    """For each problem, the ways to solve it on the GPU. The first is ours, which the CPU runs too."""
    side, cameras, points, batch, pixels = (5, 5, 30, 20, 8) if small else (50, 49, 7776, 100_000, 3072)
    found: dict[str, dict[str, Work]] = {}
    for poses, graphs in sizes:
        work = partial(pose_graphs, partial(make_graphs, poses, graphs))
        dense = partial(work, linear_solver_cls=th.CholeskyDenseSolver)
        found[f"{poses:,} poses, batch {graphs}"] = {"solver": work, "dense Cholesky": dense}
    return found | {
        f"one sphere of {side**2:,} poses": {"solver": partial(pose_graphs, partial(make_sphere, side))},
        f"a bundle of {cameras} cameras and {points:,} points": {"solver": partial(bundle, cameras, points)},
        f"{batch:,} small fits": {"solver": partial(fits, batch)},
        f"DenseBundle, {pixels:,} depths a frame": {
            "solver": partial(dense_bundle, pixels, True),
            "torch baseline": partial(dense_bundle, pixels, False),
        },
    }


def timed(step: Step, repeats: int) -> tuple[float, float, Tensor]:
    """The first step's seconds, the median of the others', and the gradient."""
    seconds: list[float] = []
    while len(seconds) < 2 or (len(seconds) <= repeats and sum(seconds) < 5):
        began = time.perf_counter()
        gradient = step()
        seconds.append(time.perf_counter() - began)
    return seconds[0], statistics.median(seconds[1:]), gradient


def print_kernels(step: Step) -> None:
    with profile(activities=list(torch.profiler.supported_activities() & {ProfilerActivity.CUDA}) or None) as recorded:
        step()
    kernels = sorted(recorded.key_averages(), key=lambda kernel: -kernel.self_device_time_total)
    kernels = [kernel for kernel in kernels if kernel.self_device_time_total]
    total = sum(kernel.self_device_time_total for kernel in kernels)
    print(f"    {total / 1e3:9.2f} ms in {sum(kernel.count for kernel in kernels)} kernels and copies")
    for kernel in kernels[:10]:
        name = kernel.key.replace("solver::cuda::", "").replace("(anonymous namespace)::", "").removeprefix("void ")
        print(f"    {kernel.self_device_time_total / 1e3:9.2f} ms {kernel.count:5} × {name[:80]}")


def report(ways: dict[str, Work], device: torch.device | None, dtype: torch.dtype, repeats: int) -> None:
    runs = [("CPU, solver", ways["solver"], CPU)]
    runs += [(f"GPU, {name}", work, device) for name, work in ways.items() if device is not None]
    print(f"{'':20} {'first step':>13} {'median step':>13}  gradient's distance from the CPU's")
    reference = None
    for name, work, place in runs:
        try:
            first, median, gradient = timed(step := work(place, dtype), repeats)
        except RuntimeError as error:
            if "memory" not in str(error) or "illegal" in str(error):
                raise
            print(f"{name:20} not run: {str(error).splitlines()[0]}")
            continue
        reference = gradient if place == CPU else reference
        distance = "" if reference is None else f"{(gradient - reference).norm() / reference.norm():.1e}"
        print(f"{name:20} {1e3 * first:10.1f} ms {1e3 * median:10.1f} ms  {distance}")
        if name == "GPU, solver":
            print_kernels(step)


def main(argv: list[str] | None = None, device: torch.device | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", metavar="WORD", help="the problems whose title has this in it")
    parser.add_argument("--size", nargs=2, type=int, action="append", metavar=("POSES", "BATCH"))
    parser.add_argument("--dtype", choices=["float32", "float64"], help="by default float64, but for DenseBundle")
    parser.add_argument("--repeats", type=int, default=5, help="at most; repeating stops after 5 seconds")
    parser.add_argument("--small", action="store_true", help="tiny problems, to try the benchmark itself")
    arguments = parser.parse_args(argv)
    if any(poses < 16 or batch < 1 for poses, batch in arguments.size or ()):
        parser.error("--size needs at least 16 poses and a batch of 1 or more")
    print(_build_info.describe())
    if device is None:
        # Without the kernels, the slow path would be timed under their name.
        if reason := _cuda.obstacle(0) if torch.cuda.is_available() else "torch finds no GPU":
            print(f"Nothing is run on a GPU: {reason}")
        else:
            device = torch.device("cuda")
    for title, ways in problems(arguments.size or ([(16, 2)] if arguments.small else SIZES), arguments.small).items():
        if arguments.only in title:
            dtype = getattr(torch, arguments.dtype or ("float32" if "DenseBundle" in title else "float64"))
            print(f"\n{title}, {dtype}")
            report(ways, device, dtype, arguments.repeats)


if __name__ == "__main__":
    main()
