"""The native runner repeats the very step that Python calls, and spares Python the work."""

import gc
import itertools
import sys

import numpy as np
import pytest
import torch

import solver as th
from solver._engine.minimize import advance, recorded
from solver._program import Program, RecordedStep, Recorder, Runner, pointwise, repeat
from tests.problems import F64, TIGHT, Graph, exponential, exponential_data, vector_problem

METHODS = {
    "Gauss-Newton": (th.GaussNewton, {}),
    "line search": (th.GaussNewton, {"line_search": True}),
    "default": (th.LevenbergMarquardt, {}),
    "geodesic": (th.LevenbergMarquardt, {"geodesic_acceleration": True}),
    "fixed damping": (th.LevenbergMarquardt, {"adaptive_damping": False}),
    "adaptive damping": (th.LevenbergMarquardt, {"adaptive_damping": True}),
    "dogleg": (th.Dogleg, {}),
}
methods = pytest.mark.parametrize(("optimizer", "options"), METHODS.values(), ids=METHODS)


def fits(batch=6, bounded=False, dtype=F64, **options):
    start = 0.5 + 1.5 * torch.rand(batch, 2, dtype=F64, generator=torch.Generator().manual_seed(1))
    objective = vector_problem(
        exponential, start.to(dtype), 6, data={"y": exponential_data(batch).to(dtype)}, **options
    )
    if bounded:
        objective.set_bounds(objective.optim_vars["x"], lower=0.4, upper=1.7)
    return objective


OBJECTIVES = {
    "fits": fits,
    "bounded fits": lambda: fits(bounded=True),
    "robust graph": lambda: Graph(n=30, batch=3).objective(loss=th.HuberLoss),
}
objectives = pytest.mark.parametrize("make", OBJECTIVES.values(), ids=OBJECTIVES)


def solved(optimizer, objective, options, **settings):
    values, info = th.TheseusLayer(optimizer(objective, **settings))({}, options)
    return values, info.last_err, info.iterations, [status.value for status in info.status]


@methods
@objectives
def test_the_runner_and_python_take_the_same_steps(monkeypatch, optimizer, options, make):
    native = solved(optimizer, make(), options, rel_err_tolerance=1e-6)
    monkeypatch.setattr(advance, "runs_natively", lambda *arguments: False)
    monkeypatch.setattr("solver._engine.minimize.loop.runs_natively", advance.runs_natively)
    called = solved(optimizer, make(), options, rel_err_tolerance=1e-6)
    torch.testing.assert_close(native, called, rtol=1e-10, atol=1e-10)


@methods
@pytest.mark.parametrize("bounded", [False, True])
def test_a_fused_step_is_the_same_step(monkeypatch, optimizer, options, bounded):
    apart = solved(optimizer, fits(150, bounded), options, rel_err_tolerance=1e-6)
    monkeypatch.setattr(advance, "_FUSED_BATCH", 1)
    together = solved(optimizer, objective := fits(150, bounded), options, rel_err_tolerance=1e-6)
    torch.testing.assert_close(together, apart, rtol=1e-9, atol=1e-9)
    assert "fused iterations" in optimizer(objective).optimize(**options).summary()


def test_an_ill_conditioned_lane_gets_the_precision_fallback():
    t, origins = torch.arange(20.0), torch.tensor([[0.0], [3e3]]).repeat(1024, 1)
    line = lambda x, origin: x[:, :1] + x[:, 1:] * (origin + t) - 0.5 * t  # noqa: E731
    objective = vector_problem(line, torch.ones(2048, 2), 20, data={"origin": origins})
    info = th.GaussNewton(objective).optimize()
    assert "fused iterations" in info.summary() and "falling back on float64" in info.summary()
    assert (objective.optim_vars["x"].tensor[:, 1] - 0.5).abs().max() < 1e-4


def python_calls(function):
    events = []
    gc.disable()  # A collection calls Python: the callbacks of weak references, and Hypothesis's timer.
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        function()
    finally:
        sys.setprofile(None)
        gc.enable()
    return events.count("call") + events.count("c_call")


@methods
@objectives
@pytest.mark.parametrize("mode", ["unroll", "implicit"])
def test_python_calls_do_not_grow_with_the_iterations(optimizer, options, make, mode):
    counts = []
    for iterations in 3, 30:
        layer = th.TheseusLayer(optimizer(objective := make(), max_iterations=iterations, **TIGHT))
        start = {name: variable.tensor for name, variable in objective.optim_vars.items()}
        for _ in range(2):
            assert layer(start, {**options, "backward_mode": mode})[1].iterations.min() == iterations
        counts.append(python_calls(lambda: layer(start, {**options, "backward_mode": mode})))  # noqa: B023
    assert counts[0] == counts[1]


def test_python_calls_per_iteration_do_not_grow_with_the_costs():
    def calls(n, iterations):
        objective, weight = th.Objective(dtype=F64), th.ScaleCostWeight(1.0)
        poses = [th.SE2.rand(1, dtype=F64) for _ in range(n)]
        for a, b in itertools.pairwise(poses):
            objective.add(th.Between(a, b, th.SE2(dtype=F64), weight))
        objective.fix(poses[0])
        optimizer = th.GaussNewton(objective, max_iterations=iterations, **TIGHT)
        assert optimizer.optimize().iterations == iterations
        return python_calls(optimizer.optimize)

    assert calls(300, 5) - calls(300, 2) == calls(30, 5) - calls(30, 2)


def test_a_graph_of_another_size_compiles_no_program(monkeypatch):
    solved(th.LevenbergMarquardt, Graph(n=30).objective(), {})
    monkeypatch.setattr(Program, "__init__", lambda *arguments: pytest.fail("a program was compiled"))
    solved(th.LevenbergMarquardt, Graph(n=37).objective(), {})


def chain(points, links, scales, restriction):
    """Random distances between points in the plane, in units of some unknown scales. All three counts are free."""
    torch.manual_seed(points + links)
    x, scale = (
        th.Array(th.Point2, torch.randn(2, points, 2, dtype=F64), "x"),
        th.Array(th.Vector, torch.ones(2, scales, 1, dtype=F64), "s"),
    )
    i, k = torch.arange(links) % (points - 1), torch.arange(1, links + 1) % scales
    distance = lambda v, a: (v[0].tensor - v[1].tensor).norm(dim=1, keepdim=True) * v[2].tensor - a[0].tensor  # noqa: E731
    lengths, objective = th.Array(th.Variable, 1 + torch.rand(2, links, 1, dtype=F64)), th.Objective(F64)
    objective.add(th.AutoDiffCostFunction([x[i], x[i + 1], scale[k]], distance, 1, aux_vars=[lengths]))
    for array in x, scale:
        objective.add(th.Difference(array, array.copy(f"first {array.name}"), th.ScaleCostWeight(0.5)))
    if restriction == "bounds":
        objective.set_bounds(x, lower=-0.8, upper=0.8)
    elif restriction == "constraints":
        inside = lambda v, a: v[0].tensor.square().sum(1, keepdim=True) - 1  # noqa: E731
        objective.add_constraint(th.AutoDiffCostFunction([x], inside, 1), "<=")
        objective.add_constraint(th.AutoDiffCostFunction([x[[0, 1]]], lambda v, a: v[0].tensor[:, :1] ** 3 - 0.1, 1))
    return objective


@pytest.mark.parametrize(
    ("method", "restriction"), [*itertools.product(METHODS, [None, "bounds"]), ("default", "constraints")]
)
@pytest.mark.parametrize("graphs", [[(3, 3, 3), (9, 14, 2), (5, 8, 4)], [(30, 30, 30), (41, 90, 7)]])
def test_a_step_that_was_recorded_on_one_graph_serves_another(monkeypatch, method, restriction, graphs):
    """In the first graph all counts are equal, so a recording that took one for another would fail."""
    (optimizer, options), own = METHODS[method], []
    for graph in graphs:
        monkeypatch.setattr(recorded, "_recorded", {})
        own.append(solved(optimizer, chain(*graph, restriction), options))
    monkeypatch.setattr(recorded, "_recorded", steps := {})
    for graph, expected in zip(graphs, own):
        torch.testing.assert_close(solved(optimizer, chain(*graph, restriction), options), expected, rtol=0, atol=0)
    assert len(steps) == 1


def test_finished_elements_are_not_evaluated_again():
    rows = []

    def residual(x):
        rows.append(len(x))
        return x**3 - 1

    start = torch.tensor([[1.001]] * 7 + [[50.0]], dtype=F64)
    info = th.GaussNewton(vector_problem(residual, start, 1, native=False), max_iterations=50).optimize()
    assert info.iterations[0] + 8 < info.iterations[7] and set(rows[-8:]) == {1}


@pointwise
def _collatz(n, steps):
    half = n / 2
    even = (half + 2.0**52) - 2.0**52 == half
    following = torch.where(even, half, 3 * n + 1)
    return (following, steps + 1), following > 1


@pointwise
def _start(n):
    return n > 1, 0 * n, 0 * n + 1


def test_a_recorded_loop_runs_each_element_for_as_long_as_it_needs():
    def step(constants, state):
        above, zero, done = _start(constants[0])
        return done, repeat(above, lambda x: _collatz(*x), (constants[0], zero))[1]

    numbers, zeros = torch.tensor([[6.0], [1.0], [27.0], [7.0]], dtype=torch.float64), torch.zeros(4, 1).double()
    runner = Runner(RecordedStep(Recorder(), step, (numbers,), (zeros, zeros), -1), [], [], None, (zeros, zeros))
    native = runner.run([numbers], [zeros, zeros], 4, np.arange(4), 1)[0]
    for found in (native, step((numbers,), None)):
        assert found[1].flatten().tolist() == [8, 0, 111, 16]
