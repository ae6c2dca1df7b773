"""Objectives share the functions of built-in costs, and nothing that could make one of them wrong."""

import functools
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import solver as th
from solver._program import recording
from solver.core._planning import functions
from solver.core._planning.residual import Residual, Retraction
from tests.io.samples import graph_text, load
from tests.problems import F64, Graph, tensor


def objective_of(*costs):
    objective = th.Objective(dtype=F64)
    for cost in costs:
        objective.add(cost)
    return objective


def vector(*values):
    return th.Vector(tensor=tensor([values]))


@pytest.fixture
def runs(monkeypatch):
    """Gains an entry whenever a residual or a retraction runs in Python."""
    found = []
    for kind in (Residual, Retraction):
        monkeypatch.setattr(kind, "__call__", lambda *args, call=kind.__call__: found.append(1) or call(*args))
    functions._shared.cache_clear()
    return found


@pytest.mark.parametrize("loss", [None, th.HuberLoss])
def test_a_second_objective_of_other_sizes_runs_nothing_in_python(runs, loss):
    th.LevenbergMarquardt(Graph(n=4, batch=1).objective(loss=loss)).optimize()
    assert runs
    runs.clear()
    graph = Graph(n=7, batch=3, seed=1)
    found = th.TheseusLayer(th.LevenbergMarquardt(graph.objective(loss=loss)))()[0]
    assert not runs
    torch.testing.assert_close(found, th.TheseusLayer(th.LevenbergMarquardt(graph.objective(False, loss)))()[0])


@pytest.mark.parametrize("dim", [2, 3])
def test_a_second_objective_from_a_file_runs_nothing_in_python(runs, tmp_path, dim):
    data = load(tmp_path, graph_text(dim, landmarks=True))
    assert len(data.sightings)
    for _ in range(2):
        runs.clear()
        th.GaussNewton(data.objective(init="chordal", loss="huber")).optimize()
    assert not runs


def test_a_users_residual_is_recorded_again_only_if_it_computes_something_else(monkeypatch):
    def solution(points, power):
        def residual(optim_vars, aux_vars):
            return optim_vars[0].tensor - aux_vars[0].tensor ** power[0]

        x, data = vector(0.0), th.Array(th.Variable, tensor([points])[..., None])
        th.GaussNewton(objective_of(th.AutoDiffCostFunction([x], residual, 1, aux_vars=[data]))).optimize()
        return x.tensor.item()

    assert solution([1.0, 3.0], [2]) == pytest.approx(5)
    recordings, finish = [], recording._Recorder.finish
    monkeypatch.setattr(recording._Recorder, "finish", lambda *args: recordings.append(1) or finish(*args))
    assert solution([1.0, 2.0, 4.0], [2]) == pytest.approx(7) and not recordings
    assert solution([1.0, 3.0], [3]) == pytest.approx(14) and len(recordings) == 1


class Doubled(th.Difference):
    def error(self):
        return 2 * super().error()


def test_what_tells_functions_apart_tells_them_apart_across_objectives():
    def difference(kind=th.Difference, weight=None):
        return kind(vector(3.0, 4.0), vector(0.0, 0.0), weight or th.ScaleCostWeight(1.0))

    def robust(loss, flatten):
        return th.RobustCostFunction(difference(), loss, 0.0, flatten)

    def between_itself():
        return th.Between(x := vector(1.0, 1.0), x, vector(1.0, 2.0), th.ScaleCostWeight(1.0))

    def overridden(factor):
        cost = difference()
        cost.weight.weight_error = functools.wraps(th.as_variable)(lambda error: factor * error)
        return cost

    cases = [
        (difference, 12.5),
        (lambda: difference(Doubled), 50),
        (lambda: difference(weight=th.DiagonalCostWeight(tensor([[2.0, 0.0]]))), 18),
        (lambda: th.Difference(vector(3.0), vector(0.0), th.ScaleCostWeight(1.0)), 4.5),
        (lambda: robust(th.HuberLoss, False), 4.5),
        (lambda: robust(th.HuberLoss, True), 6),
        (lambda: robust(th.HingeLoss, False), 2),
        (lambda: th.Between(vector(0.0, 0.0), vector(1.0, 1.0), vector(1.0, 2.0), th.ScaleCostWeight(1.0)), 0.5),
        (between_itself, 2.5),
        *((functools.partial(overridden, factor), 12.5 * factor**2) for factor in (2, 3)),
    ]
    for make, expected in cases * 2:
        assert objective_of(make()).error_metric().item() == pytest.approx(expected)


def test_a_global_parameter_is_seen_by_old_and_new_objectives():
    def make():
        pose = th.SE2(tensor([[1.0, 2.0, 1.0]]))
        return objective_of(th.Difference(pose, th.SE2(dtype=F64), th.ScaleCostWeight(1.0)))

    old = make()
    try:
        for approximate in (False, True, False):
            th.set_global_params({"fast_approx_local_jacobians": approximate})
            for objective in (old, make()):
                assert torch.allclose(th.DenseLinearization(objective).A, torch.eye(3, dtype=F64)) == approximate
    finally:
        th.set_global_params({"fast_approx_local_jacobians": False})


def test_an_error_names_the_weight_of_its_own_objective():
    for name in ("first", "second"):
        weight = th.DiagonalCostWeight(tensor([[1.0, 1.0, 1.0]]), name)
        with pytest.raises(ValueError, match=f"Weight '{name}' is for 3 residuals"):
            objective_of(th.Difference(vector(1.0, 2.0), vector(0.0, 0.0), weight)).error()


def test_shared_functions_hold_no_tensor_or_cost(runs):
    objective = Graph().objective(loss=th.HuberLoss)
    th.LevenbergMarquardt(objective).optimize()
    held = [*objective, *(v.tensor for v in objective._held_variables())]
    references = list(map(weakref.ref, held))
    del objective, held
    gc.collect()
    assert not any(reference() is not None for reference in references)


def test_the_oldest_functions_are_forgotten(runs):
    def first_function(dof):
        x, goal = (th.Vector(dof, dtype=F64) for _ in range(2))
        return objective_of(th.Difference(x, goal, th.ScaleCostWeight(1.0)))._current_layout().plan.groups[0].function

    oldest = weakref.ref(first_function(1))
    assert oldest() is not None
    for dof in range(functions._KEPT):
        first_function(2 + dof)
    assert oldest() is None


def test_threads_that_share_functions_get_their_own_answers(runs):
    def solve(seed):
        return th.TheseusLayer(th.LevenbergMarquardt(Graph(th.SE2, n=4 + seed, seed=seed).objective()))()[0]

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(solve, range(8)))
    torch.testing.assert_close(found, list(map(solve, range(8))), atol=0, rtol=0)


def test_an_unchanged_class_of_the_users_keeps_its_plan():
    objective = objective_of(cost := Doubled(vector(1.0), vector(0.0), th.ScaleCostWeight(1.0)))
    cost.extras = [1.0]
    plan = objective._current_layout().plan
    assert objective._current_layout().plan is plan
    cost.extras[0] = 2.0
    changed = objective._current_layout().plan
    assert changed is not plan and changed.pattern is plan.pattern
