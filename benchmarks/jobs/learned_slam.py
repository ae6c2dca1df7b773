"""The layers inside learned SLAM, with their backward pass, on one thread. Each side has a process of its own."""

from __future__ import annotations

import runpy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import solver as th
from solver.lie import se3

from ..harness import Result
from .meters import best, peak_mb

EXACT_STEPS: dict[str, Any] = {"abs_err_tolerance": 0, "rel_err_tolerance": 0}


def _measured(run: Callable[[], Sequence[Tensor]]) -> Result:
    """`run` gives values and gradients, whose norms the two sides must share."""
    torch.set_num_threads(1)
    before = peak_mb()
    norms = [x.detach().double().norm().item() for x in run()]
    return {"best": best(run), "mb": peak_mb() - before, "norms": norms}


def _with_gradients(values: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    return [*values, *torch.autograd.grad(torch.stack([x.sin().sum() for x in values]).sum(), inputs)]


def bundle_solver(first: Any) -> Callable[[Any], Callable[[], Sequence[Tensor]]]:
    """From a `DenseBundle` to a function that solves it, through one layer for all of them."""

    def graph(work: Any) -> dict[str, Tensor]:
        pixels = work.depths.shape[1]
        k = (work.i[:, None] * pixels + torch.arange(pixels)).flatten()
        return {"i": work.i.repeat_interleave(pixels), "j": work.j.repeat_interleave(pixels), "k": k}

    def data(work: Any) -> dict[str, Tensor]:
        each = {name: getattr(work, name).flatten(0, 1)[None] for name in ("rays", "target", "confidence")}
        return {**each, "poses": work.poses[None], "depths": work.depths.view(1, -1, 1)}

    def landing(unknowns: Any, known: Any) -> Tensor:
        (host, other, depth), (ray, target) = unknowns, known
        G = other.between(host).tensor
        X = (G[:, :, :3] @ ray.tensor[:, :, None])[:, :, 0] + G[:, :, 3] * depth.tensor
        return first.focal * X[:, :2] / X[:, 2:] - target.tensor

    i, j, k = (th.Index(rows, name) for name, rows in graph(first).items())
    kinds = {"poses": th.SE3, "depths": th.Vector}
    rays, target, confidence, poses, depths = (
        th.Array(kinds.get(n, th.Variable), x, n) for n, x in data(first).items()
    )
    weight = th.DiagonalCostWeight.from_information(confidence)
    objective = th.Objective(dtype=poses.dtype).to(poses.device)
    unknowns: Any = [poses[i], poses[j], depths[k]]
    objective.add(th.AutoDiffCostFunction(unknowns, landing, 2, weight, aux_vars=[rays[k], target]))
    objective.fix(poses[:2])
    layer = th.TheseusLayer(th.GaussNewton(objective, max_iterations=2, **EXACT_STEPS))

    def prepared(work: Any) -> Callable[[], Sequence[Tensor]]:
        indices = graph(work)

        def solve() -> Sequence[Tensor]:
            damping = {"depths": work.damping.view(1, -1, 1), "poses": work.pose_damping}
            values, _ = layer({**data(work), **indices}, {"variable_damping": damping})
            return values["poses"][0], values["depths"].view_as(work.depths)

        return solve

    return prepared


def dense_bundle(path: str, pixels: int, ours: bool) -> Result:
    works = [runpy.run_path(path)["DenseBundle"](seed, pixels) for seed in range(3)]
    prepared = bundle_solver(works[0]) if ours else lambda work: work.peer

    def run() -> Sequence[Tensor]:
        for work in works:
            solve = prepared(work)
            for _ in range(4):
                found = _with_gradients(solve(), [work.target, work.confidence, work.damping])
        return found

    return _measured(run)


def alignment_solver(work: Any) -> Callable[[], Tensor]:
    def difference(unknowns: Any, known: Any) -> Tensor:
        point, reference, features = known
        seen = unknowns[0].transform_from(point).tensor
        grid = (seen[:, :2] / seen[:, 2:])[:, None, None]
        return torch.nn.functional.grid_sample(features.tensor, grid, align_corners=True)[:, :, 0, 0] - reference.tensor

    data = [th.Array(th.Point3, work.points), th.Array(th.Variable, work.reference), th.Variable(work.features)]
    objective = th.Objective(dtype=work.start.dtype)
    objective.add(th.AutoDiffCostFunction([th.SE3(tensor=work.start, name="pose")], difference, 128, aux_vars=data))
    layer = th.TheseusLayer(th.GaussNewton(objective, max_iterations=5, **EXACT_STEPS))
    return lambda: layer({"pose": work.start})[0]["pose"]


def feature_alignment(path: str, ours: bool) -> Result:
    work = runpy.run_path(path)["FeatureAlignment"]()
    solve = alignment_solver(work) if ours else work.peer
    return _measured(lambda: _with_gradients([solve()], [work.features]))


def _pose_graph(poses: int, batch: int) -> dict[str, Tensor]:
    """A chain, with a loop from a fifth of the poses to one that is up to 30 earlier."""
    later = torch.randint(30, poses, (poses // 5,))
    i = torch.cat([torch.arange(poses - 1), later - torch.randint(2, 30, later.shape)])
    j = torch.cat([torch.arange(1, poses), later])
    truth = se3.exp(torch.randn(batch, poses, 6, dtype=torch.float64))
    start, measured = (
        se3.compose(x, se3.exp(0.02 * torch.randn(*x.shape[:2], 6, dtype=x.dtype)))
        for x in (truth, se3.between(truth[:, i], truth[:, j]))
    )
    return {"poses": start, "measured": measured, "i": i, "j": j}


def pose_graphs(different: bool, mode: str) -> Result:
    """Four training steps of ten iterations on 16 graphs: all different at each step, or one of their mean size."""
    torch.manual_seed(0)
    batches = [_pose_graph(150, 16)] * 4
    if different:
        sizes = torch.linspace(50, 250, 16).long().tolist()
        for step in range(4):
            graphs = [{name: x.squeeze(0) for name, x in _pose_graph(n, 1).items()} for n in sizes]
            batches[step] = {name: pad_sequence([g[name] for g in graphs], True, -1) for name in graphs[0]}
    poses, measured = (th.Array(th.SE3, torch.zeros(1, 0, 3, 4).double(), name) for name in ("poses", "measured"))
    objective, (i, j) = th.Objective(dtype=torch.float64), (th.Index([], name) for name in "ij")
    objective.add(th.Between(poses[i], poses[j], measured, th.ScaleCostWeight(1.0)))
    objective.fix(poses[:1])
    layer = th.TheseusLayer(th.LevenbergMarquardt(objective, max_iterations=10, **EXACT_STEPS))

    def run() -> Sequence[Tensor]:
        for inputs in batches:
            learned = inputs["measured"].requires_grad_()
            found = _with_gradients([layer(inputs, {"backward_mode": mode})[0]["poses"]], [learned])
        return found

    return _measured(run)
