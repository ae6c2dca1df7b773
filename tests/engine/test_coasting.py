"""Iterations that pass without a ruling end exactly as they do with one."""

import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import solver as th
from solver._engine.minimize import loop
from solver._engine.minimize.referee import Referee
from tests.problems import F64, TIGHT, Graph, exponential, exponential_data, tensor, vector_problem
from tests.program.compare import needs_extension

pytestmark = needs_extension
METHODS = [
    (th.GaussNewton, {}),
    (th.GaussNewton, {"step_size": 0.7}),
    (th.LevenbergMarquardt, {"adaptive_damping": False, "damping": 0.1}),
    (th.LevenbergMarquardt, {"adaptive_damping": False, "damping": 0.1, "ellipsoidal_damping": True}),
]


def fit(seed):
    return vector_problem(exponential, [[1.0, 1.0]], 6, data={"y": exponential_data(1 + seed % 3, seed=seed)})


def padded(seed):
    objective = fit(3 * seed + 1)
    weight = th.ScaleCostWeight(tensor([[0.0], [0.5]]))
    objective.add(th.Difference(objective.optim_vars["x"], th.Vector(tensor=tensor([[torch.nan] * 2, [1, 2]])), weight))
    return objective


def graph(seed):
    objective = Graph(th.SE3, n=12, seed=seed).objective(loss=th.HuberLoss, anchored=False)
    objective.fix(objective.optim_vars["poses"][0])
    return objective


def two_spaces(seed):
    objective = Graph(th.SE2, seed=seed).objective()
    objective.add(fit(3 * seed + 1).cost_functions["fit"])
    return objective


def failing(seed):
    """The second element takes a few steps, and then one to where its cost, or its slope, is not finite."""
    residuals = [
        lambda x: x.sqrt() + 0.1 * x,
        lambda x: (x - 1).atan().exp() - 1,
        lambda x: (x - 2).relu() + 1e-3 * (x > 2),
    ]
    return vector_problem(residuals[seed % 3], [[1.2], [3.0]], 1)


def outcome(objective, method, limits, coasts):
    with pytest.MonkeyPatch.context() as patch, torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if not coasts:
            patch.setattr(loop, "can_coast", lambda *arguments: False)
        values, info = th.TheseusLayer(method[0](objective, **limits))({}, method[1])
    return values, info


@settings(max_examples=120)
@given(
    st.sampled_from([fit, padded, graph, two_spaces, failing]),
    st.integers(0, 8),
    st.sampled_from(METHODS),
    st.sampled_from([TIGHT, {}, {"abs_err_tolerance": 1e-2}, {"abs_err_tolerance": 0, "rel_err_tolerance": 1e-3}]),
    st.sampled_from([1, 2, 15]),
    st.sampled_from([F64, torch.float32]),
)
def test_coasting_changes_nothing(make, seed, method, tolerances, iterations, dtype):
    limits = {**tolerances, "max_iterations": iterations}
    (values, info), (expected, ruled) = (outcome(make(seed).to(dtype), method, limits, c) for c in (True, False))
    torch.testing.assert_close(values, expected, rtol=0, atol=0, equal_nan=True)
    assert info.iterations.tolist() == ruled.iterations.tolist()
    assert info.reason.tolist() == ruled.reason.tolist()
    torch.testing.assert_close(info.last_err, ruled.last_err, rtol=32 * torch.finfo(dtype).eps, atol=0, equal_nan=True)


@pytest.mark.parametrize("make", [fit, padded, graph, two_spaces])
@pytest.mark.parametrize("method", METHODS)
def test_only_an_eventful_iteration_needs_a_ruling(make, method, monkeypatch):
    rulings, rule = [], Referee.rule
    monkeypatch.setattr(Referee, "rule", lambda *arguments: rulings.append(1) or rule(*arguments))
    info = outcome(make(0), method, {**TIGHT, "max_iterations": 6}, True)[1]
    assert set(info.iterations.tolist()) == {6} and not rulings
    info = outcome(make(0), method, {"max_iterations": 100, "rel_err_tolerance": 1e-6}, True)[1]
    assert len(rulings) == info.iterations.max() - info.iterations.min() + 1


def test_the_result_is_not_overwritten_by_a_later_solve():
    layer = th.TheseusLayer(th.GaussNewton(fit(0), max_iterations=2, **TIGHT))
    start = tensor([[1.0, 1.0]])
    with torch.no_grad():
        first = layer({"x": start})[0]["x"]
        kept = first.clone()
        layer({"x": first})
    assert torch.equal(first, kept) and start.tolist() == [[1, 1]]
