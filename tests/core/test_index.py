"""A graph that is an input gives what an objective built for that graph gives."""

import copy
import gc
import pickle

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import solver as th
from solver import lie
from tests.problems import F64

CONVERGED, FAIL = th.NonlinearOptimizerStatus.CONVERGED, th.NonlinearOptimizerStatus.FAIL
OPTIMIZERS = {
    "Gauss-Newton": (th.GaussNewton, {}),
    "default": (th.LevenbergMarquardt, {}),
    "adaptive damping": (th.LevenbergMarquardt, {"adaptive_damping": True}),
    "dogleg": (th.Dogleg, {}),
}
MODES = {
    "unroll": {},
    "implicit": {"backward_mode": "implicit"},
    "truncated": {"backward_mode": "truncated", "backward_num_iterations": 2},
    "dlm": {"backward_mode": "dlm"},
}
optimizers = pytest.mark.parametrize(("optimizer", "options"), OPTIMIZERS.values(), ids=OPTIMIZERS)
modes = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
paths = pytest.mark.parametrize("native", [True, False], ids=["native", "eager"])


def graph(seed, n, loops=3, batch=1):
    """A chain of n planar poses with some loops, as the inputs of a layer."""
    torch.manual_seed(seed)
    closing = torch.randint(0, n - 2, (loops,))
    i, j = torch.cat([torch.arange(n - 1), closing]), torch.cat([torch.arange(1, n), closing + 2])
    truth = lie.se2.exp(torch.randn(batch, n, 3, dtype=F64))

    def noisy(x, size):
        return lie.se2.compose(x, lie.se2.exp(size * torch.randn(*x.shape[:2], 3, dtype=F64)))

    return {
        "poses": noisy(truth, 0.1),
        "measured": noisy(lie.se2.between(truth[:, i], truth[:, j]), 0.05),
        "weights": 0.5 + torch.rand(batch, len(i), 3, dtype=F64),
        "i": i,
        "j": j,
        "anchor": torch.randint(0, n, (1,)),
    }


def layer_for(inputs, optimizer=th.GaussNewton, *, as_input=True, native=True):
    i, j, anchor = (th.Index(inputs[name], name) if as_input else inputs[name] for name in ("i", "j", "anchor"))
    poses, measured = (th.Array(th.SE2, inputs[name], name) for name in ("poses", "measured"))
    weight = th.DiagonalCostWeight(th.Array(th.Variable, inputs["weights"], "weights"))
    objective = th.Objective(dtype=F64, native=native)
    objective.add(th.Between(poses[i], poses[j], measured, weight, name="edges"))
    objective.fix(poses[anchor])
    return th.TheseusLayer(optimizer(objective, max_iterations=30))


def learned(inputs):
    return {**inputs, **{name: inputs[name].clone().requires_grad_() for name in ("measured", "weights")}}


def loss(poses):
    return (poses * torch.arange(1, 5)).sin().sum()


def alone(inputs, optimizer=th.GaussNewton, options=None):
    """The solution, info and gradients of an objective that is built for this one graph."""
    inputs = learned(inputs)
    values, info = layer_for(inputs, optimizer, as_input=False)({}, options)
    return values["poses"], info, torch.autograd.grad(loss(values["poses"]), [inputs["measured"], inputs["weights"]])


def padded(graphs, junk=torch.nan):
    """The graphs as one batch."""

    def stacked(name, fill):
        parts = [g[name] if g[name].ndim == 1 else g[name][0] for g in graphs]
        return torch.nn.utils.rnn.pad_sequence(parts, batch_first=True, padding_value=fill)

    return {name: stacked(name, -1 if value.ndim == 1 else junk) for name, value in graphs[0].items()}


@optimizers
@modes
def test_calls_on_different_graphs_share_one_backward_pass(optimizer, options, mode):
    layer, graphs = layer_for(graph(0, 4), optimizer), [graph(s, n, s, batch=2) for s, n in enumerate((20, 5, 5))]
    inputs = [learned(g) for g in graphs]
    found = [layer(x, {**options, **mode})[0]["poses"] for x in inputs]
    sum(map(loss, found)).backward()
    for x, poses in zip(inputs, found):
        expected, _, gradients = alone(x, optimizer, {**options, **mode})
        torch.testing.assert_close((poses, x["measured"].grad, x["weights"].grad), (expected, *gradients))


def check_each_is_alone(graphs, optimizer=th.GaussNewton, options=None, native=True, failing=()):
    inputs = learned(padded(graphs))
    values, info = layer_for(graph(0, 4), optimizer, native=native)(inputs, options)
    sound = [b for b in range(len(graphs)) if b not in failing]
    sum(loss(values["poses"][b, : graphs[b]["poses"].shape[1]]) for b in sound).backward()
    for b in sound:
        expected, own, gradients = alone(graphs[b], optimizer, options)
        n, k = expected.shape[1], len(graphs[b]["i"])
        torch.testing.assert_close(values["poses"][b, :n], expected[0])
        assert values["poses"][b, n:].isnan().all()
        assert (info.status[b], info.iterations[b]) == (own.status[0], own.iterations[0])
        for name, gradient in zip(("measured", "weights"), gradients):
            torch.testing.assert_close(inputs[name].grad[b, :k], gradient[0], rtol=1e-6, atol=1e-7)
            assert not inputs[name].grad[b, k:].any()
    for b in failing:
        assert info.status[b] == FAIL and not inputs["weights"].grad[b].any()


@optimizers
@modes
def test_each_element_gets_what_it_would_get_alone(optimizer, options, mode):
    check_each_is_alone([graph(1, 25, 6), graph(2, 4, 1), graph(3, 11)], optimizer, {**options, **mode})


@modes
@paths
def test_nan_and_false_loops_stay_in_their_element(mode, native):
    graphs = [graph(1, 9), graph(2, 12), graph(3, 7)]
    graphs[0]["measured"][0, 2] = torch.nan
    graphs[1]["j"][-2:] = torch.tensor([11, 10])
    with pytest.warns(RuntimeWarning, match=r"cost 'edges' \(element 2\).*'measured' holds NaN"):
        check_each_is_alone(graphs, th.LevenbergMarquardt, mode, native, failing=[0])


def test_a_singular_element_fails_alone():
    graphs = [graph(1, 9), graph(2, 12)]
    graphs[1]["anchor"] = torch.tensor([-1])
    with pytest.warns(RuntimeWarning, match="nothing anchors"):
        check_each_is_alone(graphs, failing=[1])


def test_absent_costs_are_not_evaluated_and_report_zero():
    seen = []

    def residual(optim_vars, aux_vars):
        seen.append(float(aux_vars[0].tensor.min()))
        return optim_vars[0].tensor - aux_vars[0].tensor

    x, index = th.Array(th.Vector, torch.zeros(1, 3, 1), "x"), th.Index(torch.tensor([[2, -1], [-1, -1], [0, 1]]))
    targets = th.Array(th.Variable, torch.tensor([[1.0, -9], [-9, -9], [2, 3]])[..., None])
    objective = th.Objective()
    objective.add(th.AutoDiffCostFunction([x[index]], residual, 1, aux_vars=[targets]))
    assert objective.error().tolist() == [[-1, 0], [0, 0], [-2, -3]]
    assert (th.GaussNewton(objective).optimize().status == CONVERGED).all()
    assert x.tensor[..., 0].tolist() == [[0, 0, 1], [0, 0, 0], [2, 3, 0]] and min(seen) > 0


@pytest.mark.parametrize("optimizer", [th.GaussNewton, th.LevenbergMarquardt, th.Dogleg, th.DCEM])
@pytest.mark.parametrize("index", [[2, 0], [[2, 0], [0, -1]], [[-1, -1]]])
def test_unknowns_without_a_cost_come_back_unchanged(optimizer, index):
    start = torch.full((2, 4, 2), 7.0, dtype=F64)
    x, objective = th.Array(th.Vector, start, "x"), th.Objective(dtype=F64)
    target, weight = th.Vector(2, dtype=F64), th.ScaleCostWeight(1.0)
    objective.add(th.Difference(x[th.Index(index)], target, weight))
    objective.set_bounds(x, upper=5.0)
    assert (optimizer(objective).optimize().status != FAIL).all()
    for b, rows in enumerate(torch.tensor(index).expand(2, 2)):
        assert [bool((x.tensor[b, k] != 7).all()) for k in range(4)] == [k in rows for k in range(4)]


@modes
@pytest.mark.parametrize(("batch", "n", "k"), [(2, 5, 0), (2, 0, 0), (0, 5, 4)])
def test_an_empty_graph_or_batch_is_solved_at_once(mode, batch, n, k):
    full = graph(1, 5, batch=2)
    layer = layer_for(full)
    inputs = {name: x[:k] if x.ndim == 1 else x[:batch, :k] for name, x in full.items()}
    inputs = learned({**inputs, "poses": full["poses"][:batch, :n]})
    values, info = layer(inputs, {**mode, "track_err_history": True, "track_best_solution": True})
    assert torch.equal(values["poses"], inputs["poses"]) and info.status.tolist() == [CONVERGED] * batch
    assert info.last_err.tolist() == layer.objective.error_metric().tolist() == [0] * batch
    assert layer.objective.error().shape == (batch, 3 * k) and info.summary()
    values["poses"].sum().backward()
    assert inputs["weights"].grad.shape == inputs["weights"].shape
    torch.testing.assert_close(layer(full)[0]["poses"], alone(full)[0])


@modes
def test_one_cost_may_be_empty_beside_others(mode):
    inputs = graph(1, 6)
    objective = layer_for(inputs).objective
    poses, priors = objective.optim_vars["poses"], th.Array(th.SE2, inputs["poses"][:, :0])
    landmarks = th.Array(th.Point2, torch.zeros(1, 0, 2, dtype=F64), "landmarks")
    objective.add(th.Difference(poses[[]], priors, th.ScaleCostWeight(1.0)))
    objective.add(th.Difference(landmarks, th.Point2(dtype=F64), th.ScaleCostWeight(1.0)))
    values, _ = th.TheseusLayer(th.GaussNewton(objective, max_iterations=30))(learned(inputs), mode)
    torch.testing.assert_close(values["poses"], alone(inputs)[0])
    assert values["landmarks"].shape == (1, 0, 2)


def test_slices_and_negative_indices_follow_the_length():
    x, objective = th.Array(th.Vector, torch.zeros(1, 3, 1, dtype=F64), "x"), th.Objective(dtype=F64)
    objective.add(th.Between(x[:-1], x[1:], th.Vector(1, dtype=F64), th.ScaleCostWeight(1.0)))
    objective.fix(x)
    objective.free(x[1:][:-1])
    layer = th.TheseusLayer(th.GaussNewton(objective))
    for n in 3, 9, 5:
        start = torch.zeros(1, n, 1, dtype=F64)
        start[0, -1] = n - 1
        torch.testing.assert_close(layer({"x": start})[0]["x"].flatten(), torch.arange(n, dtype=F64))


def test_an_index_that_is_changed_in_place_is_followed():
    inputs = graph(1, 8)
    layer = layer_for(inputs)
    layer(inputs)
    inputs["j"][-1] = 7
    torch.testing.assert_close(layer(inputs)[0]["poses"], alone(inputs)[0])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"i": torch.tensor([0, 1, 2, 4, 0, 0])}, IndexError, r"'i' holds 4 at \[3\].*'poses' of 4"),
        ({"j": torch.tensor([0, 1, 2, -1, 0, 0])}, IndexError, r"'j' holds -1 at \[3\].*shape \(B, K\)"),
        ({"j": torch.full((2, 6), -2)}, IndexError, r"'j' holds -2 at \[0, 0\]"),
        ({"anchor": torch.tensor([9])}, IndexError, "'anchor' holds 9"),
        ({"i": torch.zeros(6)}, ValueError, "'i' holds integers.*float32"),
        ({"i": torch.zeros(6, dtype=torch.bool)}, ValueError, "'i' holds integers.*bool"),
        ({"i": torch.zeros(1, 6, 1, dtype=torch.long)}, ValueError, r"'i' holds integers.*\(1, 6, 1\)"),
        ({"i": [[0, 1], [1]]}, ValueError, "'i' cannot be made a tensor.*padded by -1"),
        ({"i": None}, ValueError, "'i' cannot be made a tensor"),
        ({"i": torch.arange(3)}, ValueError, r"equally long, but 'poses'\['i'\] gives 3"),
        ({"i": torch.zeros(2, 6, dtype=torch.long), "j": torch.ones(3, 6, dtype=torch.long)}, ValueError, "'i' has"),
    ],
)
def test_a_bad_index_is_refused_by_name_and_nothing_changes(change, error, message):
    inputs = graph(0, 4)
    layer = layer_for(inputs)
    with pytest.raises(error, match=message):
        layer(change)
    torch.testing.assert_close(layer()[0]["poses"], alone(inputs)[0])


def test_an_index_needs_a_name_of_its_own_and_an_array():
    x, objective = th.Array(th.Vector, torch.zeros(1, 3, 1), "x"), th.Objective()
    with pytest.raises(ValueError, match=r"give the cost array\[index\]"):
        th.AutoDiffCostFunction([x], None, 1, aux_vars=[th.Index([0, 1, 2])])
    objective.add(th.Difference(x[th.Index([0], "x")], th.Vector(1), th.ScaleCostWeight(1.0)))
    with pytest.raises(ValueError, match="Index 'x' has the name of another"):
        objective.error()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_a_copy_has_indices_of_its_own(duplicate):
    first, second = graph(0, 4), graph(1, 9)
    layer = layer_for(first)
    for twin in duplicate(layer), th.TheseusLayer(th.GaussNewton(layer.objective.copy(), max_iterations=30)):
        torch.testing.assert_close(twin(second)[0]["poses"], alone(second)[0])
    torch.testing.assert_close(layer()[0]["poses"], alone(first)[0])


def test_covariances_and_matrices_are_each_elements_own():
    graphs = [graph(1, 7), graph(2, 4, 1)]
    inputs = learned(padded(graphs))
    layer = layer_for(graph(0, 4))
    layer.objective.update(inputs)
    found, linearization = layer.optimizer.covariance("poses"), layer.optimizer.linear_solver.linearization
    assert found[1, 4:].isnan().all()
    (gradient,) = torch.autograd.grad(found[1, :4].sum(), inputs["weights"])
    own = learned(graphs[1])
    optimizer = layer_for(own, as_input=False).optimizer
    expected = optimizer.covariance("poses")
    torch.testing.assert_close(found[1, :4], expected[0])
    torch.testing.assert_close(gradient[1, :4], torch.autograd.grad(expected.sum(), own["weights"])[0][0])
    torch.testing.assert_close(linearization.A[1, :12, :12], optimizer.linear_solver.linearization.A[0])
    torch.testing.assert_close(linearization.AtA[1, :12, :12], optimizer.linear_solver.linearization.AtA[0])


def test_memory_does_not_grow_with_the_graphs_seen():
    layer = layer_for(graph(0, 4))

    def held_after(seeds):
        for seed in seeds:
            inputs = learned(graph(seed, 20 + seed % 7))
            loss(layer(inputs, MODES["implicit"])[0]["poses"]).backward()
        gc.collect()
        return len(gc.get_objects())

    before = held_after(range(14))
    assert held_after(range(14, 49)) - before < 35


def targets_problem(index, wrap=lambda cost: cost):
    """Pulls the chosen ones of three scalars, which start at zero, towards 1, 2, ..."""
    index = th.Index(index, "i")
    x, objective = th.Array(th.Vector, torch.zeros(1, 3, 1), "x"), th.Objective()
    targets = th.Array(th.Vector, torch.arange(1.0, index.shape[-1] + 1)[None, :, None], "targets")
    objective.add(wrap(th.Difference(x[index], targets, th.ScaleCostWeight(1.0))))
    return objective


@pytest.mark.parametrize("tolerance", [0, 1e-8])
@pytest.mark.parametrize("optimizer", [th.GaussNewton, th.LevenbergMarquardt])
def test_an_element_without_costs_ends_as_it_would_alone(optimizer, tolerance):
    together, alone = (
        optimizer(targets_problem(index), abs_err_tolerance=0, rel_err_tolerance=tolerance).optimize()
        for index in ([[0], [-1]], [[-1]])
    )
    assert together.status[1] is alone.status[0] is CONVERGED and together.iterations[1] == alone.iterations[0] == 0


@pytest.mark.parametrize(("index", "expected"), [([[0], [-1]], [[[0.5]], [[0.0]]]), ([[-1], [-1]], [[[0.0]], [[0.0]]])])
def test_an_absent_constraint_has_a_multiplier_of_zero(index, expected):
    """The least (x − 1)²/2 with x ≤ 0.5 has the multiplier 0.5."""
    objective = targets_problem([0])
    chosen, limit = objective.optim_vars["x"][th.Index(index, "k")], th.Vector(tensor=torch.tensor([[0.5]]))
    objective.add_constraint(th.Difference(chosen, limit, th.ScaleCostWeight(1.0), name="limit"), "<=")
    info = th.LevenbergMarquardt(objective).optimize()
    torch.testing.assert_close(info.multipliers["limit"], torch.tensor(expected), atol=1e-4, rtol=0)
    assert info.violation.max() < 1e-4


def test_the_batch_may_shrink_under_one_padded_graph():
    layer = th.TheseusLayer(th.GaussNewton(targets_problem([[-1, 2]])))
    for batch in 4, 1, 2, 0, 1:
        found = layer({"x": torch.zeros(batch, 3, 1)})[0]["x"]
        torch.testing.assert_close(found[..., 0], torch.tensor([0.0, 0, 2]).expand(batch, 3))


def test_the_damping_and_bounds_of_untouched_unknowns_may_be_padding():
    objective, nan = targets_problem([[0, 1], [-1, 0]]), torch.nan
    damping = torch.tensor([[1.0, 3, -1], [0, nan, nan]])[..., None].requires_grad_()
    objective.set_bounds("x", upper=th.Variable(torch.tensor([[9, 9, nan], [1.5, nan, nan]])[..., None]))
    layer = th.TheseusLayer(th.GaussNewton(objective, max_iterations=1))
    found = layer({}, {"variable_damping": {"x": damping}})[0]["x"][..., 0]
    torch.testing.assert_close(found, torch.tensor([[0.5, 0.5, 0], [1.5, 0, 0]]))
    found.sum().backward()
    torch.testing.assert_close(damping.grad[..., 0], torch.tensor([[-1 / 4, -2 / 16, 0], [0, 0, 0]]))
    with pytest.raises(ValueError, match="takes the whole of array 'x'"):
        layer({}, {"variable_damping": {objective.optim_vars["x"][[0, 0]]: 1.0}})


def test_graduated_non_convexity_leaves_out_absent_costs():
    def solve(index, radii):
        radius, control = th.Array(th.Variable, torch.tensor(radii)[None, :, None]), th.Variable(torch.ones(1, 1))
        objective = targets_problem(
            index, lambda cost: th.GNCRobustCostFunction(cost, th.GemanMcClureLoss, radius, control, name="pull")
        )
        return th.GraduatedNonConvexity(th.LevenbergMarquardt(objective)).optimize()

    own = solve([0, 1], [-3.0, -3.0])
    for junk in torch.nan, 0.0:
        info = solve([[0, 1, -1]], [-3.0, -3.0, junk])
        assert info.iterations == own.iterations and info.inliers["pull"].tolist() == [[True, True, False]]
    assert solve([], []).inliers["pull"].shape == (1, 0)


def test_a_checkpoint_whose_index_was_overwritten_is_refused():
    layer, start = th.TheseusLayer(th.GaussNewton(targets_problem([0, 1]))), torch.zeros(1, 3, 1)
    targets = torch.ones(1, 2, 1, requires_grad=True)
    found = checkpoint(lambda z: layer({"x": start, "targets": z})[0]["x"], targets, use_reentrant=True)
    layer({"x": start, "targets": targets.detach(), "i": torch.tensor([2, 0])})
    with pytest.raises(RuntimeError, match="overwritten 'i'"):
        found.sum().backward()


def test_numeric_jacobians_are_not_taken_for_a_dependence_on_the_batch(recwarn):
    x, objective = th.Array(th.Vector, torch.ones(2, 2, 1), "x"), th.Objective()
    chosen = x[th.Index([[0, 1], [1, -1]])]
    objective.add(th.AutoDiffCostFunction([chosen], lambda x, _: x[0].tensor.sin(), 1, autograd_mode="numeric"))
    objective.error()
    assert not recwarn


def test_covariance_of_nothing():
    objective = targets_problem([0, 1])
    optimizer = th.GaussNewton(objective)
    assert optimizer.covariance(objective.optim_vars["x"][[]]).shape == (1, 0, 1, 1)
    objective.update({"i": [], "targets": torch.zeros(1, 0, 1)})
    with pytest.raises(ValueError, match="graph or the batch is empty"):
        optimizer.covariance("x")


def test_damping_gets_a_zero_gradient_from_an_empty_graph():
    damping, layer = torch.ones(1, 3, 1, requires_grad=True), th.TheseusLayer(th.GaussNewton(targets_problem([])))
    layer({}, {"variable_damping": {"x": damping}})[0]["x"].sum().backward()
    assert not damping.grad.any()


@pytest.mark.parametrize("index", [[[0, 1], [1, -1]], [[-1, -1], [1, -1]]], ids=["more costs", "fewer costs"])
def test_a_closure_that_is_sliced_by_the_batch_is_named(index):
    targets, objective = torch.tensor([[1.0], [2.0]]), th.Objective()
    chosen = th.Array(th.Vector, torch.zeros(2, 2, 1))[th.Index(index)]
    objective.add(
        th.AutoDiffCostFunction([chosen], lambda x, _: x[0].tensor - targets[: len(x[0].tensor)], 1, name="c")
    )
    with pytest.warns(UserWarning, match="Cost 'c' is evaluated on each batch element alone"):
        objective.error()


def test_padding_does_not_hide_coordinates_that_cannot_be_fixed_alone():
    poses, objective = th.Array(th.SE3, torch.eye(3, 4).repeat(1, 2, 1, 1)), th.Objective()
    poses[0] = torch.nan
    objective.add(th.Difference(poses[th.Index([1])], th.SE3(), th.ScaleCostWeight(1.0)))
    objective.fix(poses[1], [0])
    with pytest.raises(ValueError, match="cannot be fixed alone"):
        objective.error()


@pytest.mark.parametrize("positions", [torch.tensor([2, 0]), [2, 0]])
def test_an_index_does_not_move_to_the_default_device(positions):
    with torch.device("meta"):
        index = th.Index(positions, "i")
    assert index.tensor.tolist() == [2, 0]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("start", [(1, 0.1), (10, 0.1), (100, 3)])
def test_padding_changes_neither_the_steps_nor_the_stop(dtype, start):
    """NIST's BoxBOD, whose rate runs off to a plateau unless a bold step is taken back."""
    t, y = torch.tensor([[1, 2, 3, 5, 7, 10], [109, 149, 149, 191, 213, 224]], dtype=dtype)

    def residual(optim_vars, aux_vars):
        height, rate = optim_vars[0].tensor.split(1, dim=1)
        return height * (1 - torch.exp(-rate * t)) - y

    def beside(count):
        curves, index = (
            th.Array(th.Vector, torch.tensor(start, dtype=dtype).repeat(2, count, 1), "p"),
            torch.arange(count),
        )
        objective = th.Objective(dtype=dtype)
        chosen = th.Index(torch.stack([torch.where(index == 0, 0, -1), index]), "i")
        objective.add(th.AutoDiffCostFunction([curves[chosen]], residual, 6))
        out, info = th.TheseusLayer(th.LevenbergMarquardt(objective, max_iterations=200))()
        return out["p"][0, 0], info.iterations[0]

    torch.testing.assert_close(padded := beside(200), beside(1))
    assert padded[0].tolist() == pytest.approx([213.80940889, 0.54723748542], rel=2e-3)
