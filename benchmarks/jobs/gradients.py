"""A training step in each backward mode, and the finite differences that judge its gradient."""

from __future__ import annotations

from typing import Any
from unittest import mock

import torch
from torch import Tensor

import solver as th

from ..harness import Result
from .meters import best, peak_mb, timed
from .problems import EXACT, F64, standard

_BASELINE = peak_mb()
_POINTS, _BANDS, _STEP_SIZE, _TRUNCATED_STEPS = 200, 4, 0.5, 5


def _residual(optim_vars: Any, aux_vars: Any) -> Tensor:
    p, (x, y) = optim_vars[0].tensor, aux_vars
    return p[:, :1] * torch.exp(-p[:, 1:2] * x.tensor) + p[:, 2:] - y.tensor


class _Fit:
    """Fits a·exp(−bx) + c, with a learned weight for each of four bands of x. Half steps make the count matter."""

    def __init__(self, iterations: int, batch: int) -> None:
        torch.manual_seed(0)
        x = torch.linspace(0, 4, _POINTS, dtype=F64)[None]
        self._truth = p = torch.rand(batch, 3, dtype=F64) + 0.5
        y = p[:, :1] * torch.exp(-p[:, 1:2] * x) + p[:, 2:] + 0.02 * (1 + x) * torch.randn(batch, _POINTS, dtype=F64)
        weight = th.DiagonalCostWeight(th.Variable(torch.ones_like(x), name="weights"))
        objective, unknown = th.Objective(dtype=F64), th.Vector(3, name="p", dtype=F64)
        objective.add(th.AutoDiffCostFunction([unknown], _residual, _POINTS, weight, [th.Variable(x), th.Variable(y)]))
        self._layer = th.TheseusLayer(th.GaussNewton(objective, max_iterations=iterations, **EXACT))
        self.leaves = {"weights": torch.ones(_BANDS, dtype=F64), "step_size": torch.full((1,), _STEP_SIZE, dtype=F64)}

    def loss(self, weights: Tensor, step_size: Tensor, **options: Any) -> Tensor:
        inputs = {"p": torch.ones_like(self._truth), "weights": weights.repeat_interleave(_POINTS // _BANDS)[None]}
        values, _ = self._layer.forward(inputs, {"step_size": step_size[0], **options})
        return (values["p"] - self._truth).square().sum()


@torch.no_grad()
def finite_differences(counts: list[int], batch: int, h: float = 1e-5) -> Result:
    """Central differences of the loss after each number of iterations."""
    runs = []
    for iterations in counts:
        fit = _Fit(iterations, batch)
        run: Result = {"loss": fit.loss(**fit.leaves).item(), "gradient": []}
        for name, leaf in fit.leaves.items():
            shifts = h * torch.eye(len(leaf), dtype=F64)
            up, down = ([fit.loss(**fit.leaves | {name: x}).item() for x in leaf + s * shifts] for s in (1, -1))
            run["gradient"] += [(a - b) / (2 * h) for a, b in zip(up, down)]
        runs.append(run)
    return {"runs": runs}


def mode(name: str, iterations: int, batch: int) -> Result:
    fit = _Fit(iterations, batch)
    options: dict[str, Any] = {"backward_mode": name}
    if name == "truncated":
        options["backward_num_iterations"] = min(_TRUNCATED_STEPS, iterations)
    leaves, result = [leaf.requires_grad_() for leaf in fit.leaves.values()], {}
    forwards, backwards = [], []

    def step() -> None:
        forward, loss = timed(lambda: fit.loss(**fit.leaves, **options))
        backward, gradients = timed(lambda: torch.autograd.grad(loss, leaves, materialize_grads=True))
        forwards.append(forward)
        backwards.append(backward)
        result.update({"loss": loss.item(), "gradient": torch.cat(gradients).tolist()})

    step()
    used = peak_mb() - _BASELINE
    best(step, budget=0.2)
    return {"forward": min(forwards), "backward": min(backwards), "mb": used, **result}


def training_split(workloads: str) -> Result:
    """The fastest step of `train_pose_graph`, split by timing the two calls that it makes."""
    step, forward, backward = standard(workloads)["train_pose_graph"](), th.TheseusLayer.forward, Tensor.backward
    splits: list[dict[str, float]] = []

    def timed_forward(*arguments: Any, **options: Any) -> Any:
        seconds, (values, info) = timed(lambda: forward(*arguments, **options))
        splits.append({"forward": seconds, "preparing": info.seconds["preparing gradients"]})
        return values, info

    def timed_backward(loss: Tensor) -> None:
        splits[-1]["backward"], _ = timed(lambda: backward(loss))

    with (
        mock.patch.object(th.TheseusLayer, "forward", timed_forward),
        mock.patch.object(Tensor, "backward", timed_backward),
    ):
        best(step, budget=1.5, at_least=3)
    return min(splits, key=lambda split: split["forward"] + split["backward"])
