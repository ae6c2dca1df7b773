"""The problems of the peers' `baselines.py`, on one thread. `theirs` runs in the peers' Python, without `solver`."""

from __future__ import annotations

import runpy
from typing import Any

import torch
from torch import Tensor

from ..harness import Result
from .meters import best


def _load(path: str, problem: str) -> Any:
    torch.set_num_threads(1)
    return runpy.run_path(path)[problem]()


def _cost(work: Any, x: Tensor) -> float:
    if hasattr(work, "images"):
        return (work.model(x) - work.images).double().square().sum().item() / 2
    seen = work.points @ x.reshape(3, 4)[:, :3].T + x.reshape(3, 4)[:, 3]
    return (work.focal * seen[:, :2] / seen[:, 2:] - work.pixels).square().sum().item() / 2


def theirs(path: str, problem: str) -> Result:
    work = _load(path, problem)
    return {"best": best(work.peer), "cost": _cost(work, work.peer())}


def ours(path: str, problem: str, pure: bool) -> Result:
    import solver as th

    work = _load(path, problem)

    def reprojection(optim_vars: Any, aux_vars: Any) -> Tensor:
        seen = optim_vars[0].transform_from(aux_vars[0]).tensor
        return work.focal * seen[:, :2] / seen[:, 2:] - aux_vars[1].tensor

    def brightness(optim_vars: Any, aux_vars: Any) -> Tensor:
        return work.model(optim_vars[0].tensor) - aux_vars[0].tensor

    if problem == "OnePose":
        start, settings = work.start[None], {}
        data = [th.Array(th.Point3, work.points[None]), th.Array(th.Point2, work.pixels[None])]
        cost = th.AutoDiffCostFunction([th.SE3(tensor=start, name="x")], reprojection, 2, aux_vars=data, pure=pure)
    else:
        start, settings, images = work.start, {"rel_err_tolerance": 1e-4}, th.Variable(work.images)
        cost = th.AutoDiffCostFunction([th.Vector(5, name="x")], brightness, 25, aux_vars=[images], pure=pure)
    objective = th.Objective(dtype=start.dtype)
    objective.add(cost)
    layer = th.TheseusLayer(th.LevenbergMarquardt(objective, **settings))
    return {"best": best(lambda: layer({"x": start})), "cost": _cost(work, layer({"x": start})[0]["x"])}
