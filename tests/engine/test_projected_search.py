"""Linear problems whose free step swings far beyond many bounds. SciPy's exact method gives their optimum."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import lsq_linear

import solver as th
from tests.problems import F64, TIGHT, directional_check, vector_problem

optimizers = pytest.mark.parametrize("optimizer", [th.GaussNewton, th.LevenbergMarquardt, th.Dogleg])


def bounded(A, y, start, lower, upper):
    objective = vector_problem(lambda x, A, y: (A * x[:, None]).sum(2) - y, start, y.shape[1], data={"A": A, "y": y})
    objective.set_bounds("x", lower=lower, upper=upper)
    return objective


def peaks(batch):
    """Twenty peaks that overlap by far, and may not be negative."""
    t = torch.linspace(0, 19, 60, dtype=F64)
    A = (-0.5 * ((t[:, None] - torch.arange(20)) / 2.5) ** 2).exp()
    heights = torch.rand(batch, 20, dtype=F64) * (torch.rand(batch, 20) < 0.4)
    return A[None], heights @ A.T + 0.05 * torch.randn(batch, 60, dtype=F64), 0 * heights, 0.0, np.inf


def bang_bang(batch):
    """Brings a mass to rest with thirty forces, which cost next to nothing."""
    speed, t = 0.1 * torch.ones(30, 30, dtype=F64).tril(), 0.1 * torch.arange(1, 31)
    A, (x, v) = torch.cat([speed @ speed, 0.3 * speed, 0.003 * torch.eye(30)]), 2 * torch.randn(2, batch, 1, dtype=F64)
    return A[None], -torch.cat([x + v * t, 0.3 * v + 0 * t, 0 * v * t], 1), 0 * v * t, -1.0, 1.0


def ill_conditioned(batch, decades=5):
    left, right = (torch.linalg.qr(torch.randn(batch, rows, 10, dtype=F64))[0] for rows in (20, 10))
    A = left * torch.logspace(0, -decades, 10, dtype=F64) @ right
    return A, torch.randn(batch, 20, dtype=F64), 10 * torch.rand(batch, 10, dtype=F64), 0.0, 10.0


@optimizers
@pytest.mark.parametrize("make", [peaks, bang_bang, ill_conditioned])
def test_thirty_iterations_reach_the_optimum(optimizer, make):
    A, y, _, *box = problem = make(60)
    info = optimizer(bounded(*problem), max_iterations=30).optimize()
    pairs = zip(A.expand(len(y), -1, -1).numpy(), y.numpy())
    least = [lsq_linear(*pair, box, "bvls", 1e-14, max_iter=1000).cost for pair in pairs]
    assert {status.name for status in info.status} == {"CONVERGED"}
    np.testing.assert_allclose(info.last_err, least, rtol=1e-7)


@optimizers
def test_in_float32_a_bound_that_round_off_releases_does_not_stall_a_solve(optimizer):
    t = torch.linspace(0, 9, 30, dtype=F64)
    A = (-0.5 * ((t[:, None] - torch.arange(10)) / 2) ** 2).exp()
    y = (torch.rand(200, 10, dtype=F64) * (torch.rand(200, 10) < 0.4)) @ A.T + 0.05 * torch.randn(200, 30)
    info = optimizer(bounded(A[None].float(), y.float(), torch.zeros(200, 10), 0.0, 0.5), max_iterations=30).optimize()
    least = [lsq_linear(A.numpy(), b, (0, 0.5), "bvls", 1e-14, max_iter=1000).cost for b in y.numpy()]
    np.testing.assert_allclose(info.last_err, least, rtol=1e-4)


@given(st.integers(0, 2**31), st.sampled_from([peaks, bang_bang, ill_conditioned]))
def test_every_whole_step_lowers_the_cost_of_a_linear_problem(seed, make):
    torch.manual_seed(seed)
    optimizer = th.GaussNewton(bounded(*make(8)), max_iterations=8, **TIGHT)
    costs = optimizer.optimize(line_search=False, track_err_history=True).err_history
    assert (costs.diff() <= 1e-9 * costs[:, 1:]).all() and (costs[:, 1] < costs[:, 0]).all()


@optimizers
@pytest.mark.parametrize("passes", [1, 2, 6])
def test_unrolling_a_step_that_runs_out_of_passes_gives_its_true_gradient(monkeypatch, optimizer, passes):
    monkeypatch.setattr("solver._engine.minimize.projected_search._PASSES", passes)
    monkeypatch.setattr("solver._engine.minimize.recorded._recorded", {})
    A, y, start, lower, upper = ill_conditioned(6, decades=3)
    upper = th.Variable(torch.full((1, 10), upper, dtype=F64), name="upper")
    layer = th.TheseusLayer(optimizer(bounded(A, y, start, lower, upper), max_iterations=2))

    lines = {name: (x, torch.randn_like(x)) for name, x in {"A": A, "y": y, "x": start, "upper": upper.tensor}.items()}

    def solve(t):
        return layer({name: x + t * slope for name, (x, slope) in lines.items()})[0]["x"]

    assert directional_check(solve, [torch.zeros(1, dtype=F64)], step=1e-8) < 1e-6


def test_a_height_is_not_stopped_at_zero_because_a_width_has_overshot():
    """At a height of zero the peak's other parameters lose their effect, and the fit would stay there."""

    def model(t, a, m, s, b, n, u, c):
        return a * torch.exp(-(((t - m) / s) ** 2)) + b * torch.exp(-(((t - n) / u) ** 2)) + c

    t, box = torch.linspace(0, 4, 30, dtype=F64), ([0, 0, 0.05, 0, 0, 0.05, 0], [3, 4, 2, 3, 4, 2, 1])
    y = model(t, 2.2, 0.9, 2.0, 2.1, 0.7, 1.3, 0.2)
    assert th.curve_fit(model, t, y, [1, 1.3, 0.7, 1, 2.7, 0.7, 0.3], bounds=box).cost < 1e-20
