"""Fits on one core. `optimistix` runs in the peers' Python, without `solver` or torch."""

from __future__ import annotations

import os
import warnings
from typing import Any

import numpy as np

from ..harness import Result
from .meters import best

TOLERANCE = 1e-8  # SciPy's default. Ours is tighter, and is left as it is.


def _one_core() -> None:
    if hasattr(os, "sched_setaffinity"):  # JAX has no setting for its number of threads.
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    os.environ["OMP_NUM_THREADS"] = "1"


def _problem(name: str, count: int, xp: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray]:
    """The model in the array library `xp`, x, (count, M) samples, and the start."""

    def decay(xp: Any) -> Any:
        return lambda t, a, k, c: a * xp.exp(-k * t) + c

    def echo(xp: Any) -> Any:
        return lambda x, s, r: s * xp.sin(x) * (1 - xp.exp(-0.005 * r)) / (1 - xp.exp(-0.005 * r) * xp.cos(x))

    model, x, start, noise = {
        "decay": (decay, np.linspace(0, 4, 100), np.array([2.0, 0.8, 0.5]), 0.03),
        "voxels": (echo, np.deg2rad([3.0, 6, 9, 15, 24, 35]), np.array([1e4, 1.0]), 5.0),
    }[name]
    rng = np.random.default_rng(0)
    y = model(np)(x, *(start * rng.uniform(0.5, 1.5, (count, len(start)))).T[..., None])
    return model(xp), x, y + noise * rng.normal(size=y.shape), start


def _cost(name: str, count: int, p: Any) -> float:
    """The mean over the first hundred curves, which is as many as SciPy is given."""
    model, x, y, start = _problem(name, count, np)
    p = np.reshape(p, (-1, len(start)))[:100]
    return float(np.square(model(x, *p.T[..., None]) - y[:100]).sum(1).mean() / 2)


def scipy(name: str, count: int) -> Result:
    """A loop over at most a hundred curves, whose time is scaled to them all."""
    _one_core()
    from scipy.optimize import curve_fit

    model, x, y, start = _problem(name, count, np)

    def run() -> list[np.ndarray]:
        return [curve_fit(model, x, curve, start)[0] for curve in y[:100]]

    return {"best": best(run) * max(1, count / 100), "cost": _cost(name, count, run())}


def optimistix(name: str, count: int) -> Result:
    _one_core()
    import jax
    import optimistix

    jax.config.update("jax_enable_x64", True)
    model, x, y, start = _problem(name, count, jax.numpy)
    solver, curves = optimistix.LevenbergMarquardt(TOLERANCE, TOLERANCE), jax.numpy.asarray(y)

    def one(curve: Any) -> Any:
        return optimistix.least_squares(lambda p, y: model(x, *p) - y, solver, start, curve, throw=False).value

    fit = jax.jit(jax.vmap(one))
    return {"best": best(lambda: fit(curves).block_until_ready()), "cost": _cost(name, count, fit(curves))}


def ours(name: str, count: int, covariance: bool) -> Result:
    _one_core()
    import torch

    import solver as th

    model, x, y, start = _problem(name, count, torch)

    def run() -> np.ndarray:
        fit = th.curve_fit(model, x, y.squeeze(), start)
        return tuple(fit)[0] if covariance else fit.x

    return {"best": best(run), "cost": _cost(name, count, run())}


def network(ours: bool, width: int, samples: int) -> Result:
    """Five iterations on a network with two hidden layers. The peer takes each sample's gradient under vmap."""
    _one_core()
    import torch
    from torch import func, nn

    import solver as th

    torch.manual_seed(0)
    net = nn.Sequential(
        nn.Linear(1, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1)
    ).double()
    x = torch.linspace(-2, 2, samples, dtype=torch.float64)[:, None]
    y, start = torch.sin(3 * x), nn.utils.parameters_to_vector(net.parameters()).detach()
    shapes = {name: weight.shape for name, weight in net.named_parameters()}

    def residual(p: Any, x: Any, y: Any) -> Any:
        parts = zip(shapes.items(), p.split([shape.numel() for shape in shapes.values()]))
        return (func.functional_call(net, {name: w.view(shape) for (name, shape), w in parts}, (x,)) - y).flatten()

    def plain() -> float:
        p, damping = start, 1e-2
        for _ in range(5):
            J, r = func.vmap(func.jacrev(residual), (None, 0, 0))(p, x, y)[:, 0], residual(p, x, y)
            new = p - torch.linalg.solve(J.T @ J + damping * torch.eye(len(p)), J.T @ r)
            p, damping = (new, damping / 3) if residual(new, x, y).norm() < r.norm() else (p, damping * 4)
        return residual(p, x, y).square().sum().item() / 2

    def error(net: Any) -> Any:
        return net(x) - y

    def fitted() -> float:
        nn.utils.vector_to_parameters(start.clone(), net.parameters())
        return th.least_squares(error, net, max_iterations=5).cost.item()

    warnings.simplefilter("ignore", RuntimeWarning)  # Five iterations do not converge.
    run = fitted if ours else plain
    return {"best": best(run), "cost": run(), "weights": len(start)}
