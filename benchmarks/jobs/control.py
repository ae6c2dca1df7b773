"""The control problems of `baselines.py`, on one thread. `theirs` runs in the peers' Python, without `solver`."""

from __future__ import annotations

import runpy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..harness import Result
from .meters import best


def _load(path: str, problem: str, seed: int) -> Any:
    torch.set_num_threads(1)
    return runpy.run_path(path)[problem](seed)


def _with_backward(first_force: Callable[[], Tensor], weights: Tensor) -> Callable[[], Tensor]:
    return lambda: torch.autograd.grad(first_force().square().sum(), weights)[0].flatten()


def theirs(path: str, problem: str, seed: int) -> Result:
    work = _load(path, problem, seed)
    run = work.peer if problem == "CartPole" else _with_backward(work.peer, work.q)
    return {"result": run().tolist(), "best": best(run)}


def _with_dynamics(
    states: Tensor, forces: Tensor, following: Callable[[Tensor, Tensor], Tensor]
) -> tuple[Any, Any, Any]:
    """An objective with the dynamics and no costs, and its two arrays."""
    import solver as th

    def dynamics(optim_vars: Any, aux_vars: Any) -> Tensor:
        return following(optim_vars[0].tensor, optim_vars[1].tensor) - optim_vars[2].tensor

    x, u, objective = (
        th.Array(th.Vector, states, "x"),
        th.Array(th.Vector, forces, "u"),
        th.Objective(dtype=states.dtype),
    )
    objective.add_constraint(th.AutoDiffCostFunction([x[:-1], u, x[1:]], dynamics, states.shape[2]))
    objective.fix(x[0])
    return objective, x, u


def _cart_pole(work: Any) -> Callable[[], Tensor]:
    import solver as th

    start = {"x": work.start, "u": work.start.new_zeros(len(work.start), work.horizon, 1)}
    objective, x, u = _with_dynamics(
        *start.values(), lambda x, u: torch.stack(work.step(x.unbind(1), u[:, 0], torch), 1)
    )
    goal, running = (work.start.new_tensor([row]) for row in (work.goal, work.running))
    objective.add(th.Difference(x[1:], th.Vector(tensor=goal), th.DiagonalCostWeight(running)))
    objective.add(th.Difference(x[work.horizon], th.Vector(tensor=goal), th.ScaleCostWeight(10.0)))
    objective.add(th.Difference(u, th.Vector(1, dtype=goal.dtype), th.ScaleCostWeight(0.1)))
    objective.set_bounds(u, -work.force, work.force)
    layer = th.TheseusLayer(th.LevenbergMarquardt(objective, max_iterations=200))

    def costs() -> Tensor:
        info = layer(start)[1]
        return torch.where(info.violation <= 1e-8, info.last_err, torch.inf)

    return costs


def _linear_control(work: Any) -> Callable[[], Tensor]:
    import solver as th

    states = torch.nn.functional.pad(work.first[:, None], (0, 0, 0, work.horizon))
    start = {"x": states, "u": states.new_zeros(len(states), work.horizon, work.B.shape[1])}
    objective, x, u = _with_dynamics(*start.values(), lambda x, u: x @ work.A.T + u @ work.B.T)
    objective.add(
        th.Difference(x[1:], th.Vector(len(work.A), dtype=states.dtype), th.DiagonalCostWeight(th.Variable(work.q)))
    )
    objective.add(th.Difference(u, th.Vector(work.B.shape[1], dtype=states.dtype), th.ScaleCostWeight(1.0)))
    layer = th.TheseusLayer(th.LevenbergMarquardt(objective))
    return _with_backward(lambda: layer(start)[0]["u"][:, 0], work.q)


def ours(path: str, problem: str, seed: int) -> Result:
    run = (_cart_pole if problem == "CartPole" else _linear_control)(_load(path, problem, seed))
    return {"result": run().tolist(), "best": best(run)}
