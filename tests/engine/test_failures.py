import _thread
import signal
import threading
import warnings

import numpy as np
import pytest
import torch

import solver as th
from tests.problems import F64, TIGHT, Graph, exponential, exponential_data, tensor, vector_problem

Status = th.NonlinearOptimizerStatus


@pytest.mark.parametrize("mode", ["unroll", "implicit", "truncated", "dlm"])
@pytest.mark.parametrize("fault", ["nan data", "nan start", "rank"])
def test_one_bad_element_in_sixteen(native, mode, fault):
    gain, shared = tensor([1.1]).requires_grad_(), tensor([[0.05]]).requires_grad_()
    y, start, on = exponential_data(16), torch.ones(16, 2, dtype=F64), torch.ones(16, 2, dtype=F64)
    {"nan data": y, "nan start": start, "rank": on}[fault][3, 1] = 0 if fault == "rank" else torch.nan
    y.requires_grad_()
    data = {"y": y, "on": on, "shared": shared}
    objective = vector_problem(lambda p, y, on, s: exponential(p * on, gain * y) + s, start, 6, native, data)
    layer = th.TheseusLayer(th.GaussNewton(objective))
    options, good = {"backward_mode": mode, "backward_num_iterations": 2}, torch.arange(16) != 3
    culprit = {"nan data": "'fit'.*'y' holds NaN", "nan start": "'x' holds NaN", "rank": "coordinate 1 of variable 'x'"}
    with pytest.warns(RuntimeWarning, match=f"element 3.*{culprit[fault]}") as caught:
        out, info = layer({}, options)
    assert len(caught) == 1 and [s is Status.CONVERGED for s in info.status] == good.tolist()
    torch.testing.assert_close(out["x"][3], start[3], equal_nan=True)
    found = torch.autograd.grad(out["x"].sum(), (y, gain, shared))
    rest = layer({"x": start[good], "y": y[good], "on": on[good]}, options)[0]["x"]
    torch.testing.assert_close(out["x"][good], rest)
    torch.testing.assert_close(found, torch.autograd.grad(rest.sum(), (y, gain, shared)))


def test_when_all_fail(native):
    optimizer = th.GaussNewton(vector_problem(lambda x: x.sqrt(), [[-1.0]], 1, native))
    with pytest.raises(RuntimeError, match="cost 'fit' is not finite at the starting values"):
        optimizer.optimize()
    with torch.no_grad(), pytest.warns(RuntimeWarning):
        assert optimizer.optimize().status[0] is Status.FAIL


def test_a_jacobian_that_is_not_finite(native):
    with pytest.raises(RuntimeError, match="the Jacobian of cost 'fit' is not finite"):
        th.LevenbergMarquardt(vector_problem(lambda x: x.sqrt() - 1, [[0.0]], 1, native)).optimize()


def test_one_residual_for_ten_unknowns(native):
    def problem():
        return vector_problem(lambda x: x.square().sum(1, keepdim=True), [[1.0] * 10], 1, native)

    out, info = th.TheseusLayer(th.LevenbergMarquardt(problem()))()
    assert info.last_err.item() < 1e-10 and out["x"].abs().max() < 2e-3
    with pytest.raises(RuntimeError, match="1 residual cannot fix 10 unknowns"):
        th.GaussNewton(problem()).optimize()


def test_an_untouched_coordinate(native):
    def problem():
        return vector_problem(lambda x: x[:, [0, 2, 2]] - 1, [[0.0, 0.25, 0.0]], 3, native)

    x = th.TheseusLayer(th.LevenbergMarquardt(problem()))()[0]["x"]
    assert x[0, 1] == 0.25 and x[0, ::2].tolist() == pytest.approx([1, 1], abs=2e-5)
    with pytest.raises(RuntimeError, match="no residual depends on coordinate 1 of variable 'x'"):
        th.GaussNewton(problem()).optimize()


@pytest.mark.parametrize("dtype", [F64, torch.float32])
@pytest.mark.parametrize(("kind", "n"), [(th.SE2, 4), (th.SE3, 5), (th.SE3, 200)])
def test_a_pose_graph_without_an_anchor(kind, n, dtype):
    graph = Graph(kind, n, noise=0.02)
    expected = th.GaussNewton(graph.objective()).optimize().last_err
    info = th.LevenbergMarquardt(graph.objective(anchored=False).to(dtype)).optimize()
    torch.testing.assert_close(info.last_err.double(), expected, rtol=1e-6 if dtype == F64 else 1e-3, atol=0)
    with pytest.raises(RuntimeError, match=r"Fix one pose, as with objective.fix\(poses\[0\]\)"):
        th.GaussNewton(graph.objective(anchored=False).to(dtype)).optimize()


@pytest.mark.parametrize("leave", [torch.Tensor.detach, lambda x: torch.from_numpy(np.array(x.detach().numpy()))])
def test_a_residual_that_leaves_torch(native, leave):
    def problem(**options):
        return vector_problem(lambda x: leave(x) ** 2 - 4, [[1.0]], 1, native, **options)

    with pytest.warns(UserWarning, match="cost 'fit' for variable 'x' is always zero.*autograd_mode='numeric'"):
        th.LevenbergMarquardt(problem()).optimize()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert th.TheseusLayer(th.GaussNewton(problem(autograd_mode="numeric")))()[0]["x"].item() == pytest.approx(2)


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize(
    ("name", "lossy"),
    [
        ("special_bessel_j0", torch.special.bessel_j0),
        ("linspace", lambda x: torch.stack([torch.linspace(0, row[0], 3, dtype=x.dtype)[1:2] for row in x])),
        ("tensor", lambda x: torch.tensor([[row[0]] for row in x])),
    ],
)
def test_an_operation_that_drops_part_of_a_derivative(native, name, lossy, batch):
    def problem(**options):
        return vector_problem(lambda x: x + lossy(x) - 2, [[1.0]] * batch, 1, native, **options)

    with pytest.warns(UserWarning, match=f"cost 'fit' is wrong: .* through '{name}'.*autograd_mode='numeric'"):
        th.LevenbergMarquardt(problem()).optimize()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        x = th.TheseusLayer(th.GaussNewton(problem(autograd_mode="numeric")))()[0]["x"]
    torch.testing.assert_close(x + lossy(x), torch.full_like(x, 2))


def test_a_point_cloud_without_a_batch_axis():
    objective = vector_problem(
        lambda x, cloud: x, torch.zeros(4, 3, dtype=F64), 3, data={"cloud": torch.zeros(50, 3, dtype=F64)}
    )
    with pytest.raises(ValueError, match=r"(?=.*'x')(?=.*'cloud').*Axis 0 is always the batch"):
        th.TheseusLayer(th.GaussNewton(objective))()


def test_a_dense_system_too_large_for_memory():
    x, objective = th.Array(th.Point3, torch.zeros(1, 200_000, 3, dtype=F64)), th.Objective(dtype=F64)
    objective.add(th.Difference(x, th.Point3(dtype=F64), th.ScaleCostWeight(1.0)))
    with pytest.raises(RuntimeError, match="dense system of 600,000 unknowns.*sparse"):
        th.GaussNewton(objective, th.CholeskyDenseSolver).optimize()


@pytest.mark.parametrize("mode", ["unroll", "implicit"])
@pytest.mark.parametrize("arrays", [True, False])
def test_padding_of_zero_weight_that_holds_nan(native, mode, arrays):
    gain, sizes = tensor([1.2]).requires_grad_(), [64, 8, 16]

    def err_fn(optim_vars, aux_vars):
        p, (t, y) = optim_vars[0].tensor, aux_vars[0].tensor.split(1, dim=1)
        return p[:, :1] * torch.exp(-p[:, 1:] * t) - gain * y

    def solve(points, weights):
        p, objective = th.Vector(tensor=tensor([[1.0, 1.0]]), name="p"), th.Objective(dtype=F64, native=native)
        pairs = [(th.Array(th.Variable, points), th.Array(th.Variable, weights))]
        if not arrays:
            pairs = [(th.Variable(a), th.Variable(w)) for a, w in zip(points.unbind(1), weights.unbind(1))]
        for data, weight in pairs:
            cost = th.AutoDiffCostFunction([p], err_fn, 1, th.ScaleCostWeight(weight), [data])
            objective.add(th.RobustCostFunction(cost, th.CauchyLoss, 0.0))
        return th.TheseusLayer(th.GaussNewton(objective))({}, {"backward_mode": mode})[0]["p"]

    t = 2 * torch.rand(3, 64, dtype=F64)
    weights = (torch.arange(64) < torch.tensor(sizes)[:, None]).to(F64)[..., None]
    points = torch.stack([t, 1.5 * (-t).exp() + 0.05 * torch.randn_like(t)], 2).masked_fill(weights == 0, torch.nan)
    inputs = (points.requires_grad_(), weights.requires_grad_(), gain)
    together = solve(points, weights)
    alone = torch.cat([solve(points[b : b + 1, :n], weights[b : b + 1, :n]) for b, n in enumerate(sizes)])
    torch.testing.assert_close(together, alone)
    torch.testing.assert_close(torch.autograd.grad(together.sum(), inputs), torch.autograd.grad(alone.sum(), inputs))


def test_ctrl_c_leaves_the_objective_usable(request):
    # A process that a shell starts in the background ignores the signal.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    graph = Graph(n=40)
    layer, started = (
        th.TheseusLayer(th.GaussNewton(graph.objective(), max_iterations=10**6, **TIGHT)),
        threading.Event(),
    )
    interrupter = threading.Thread(target=lambda: started.wait() and _thread.interrupt_main())
    interrupter.start()
    with pytest.raises(KeyboardInterrupt), torch.no_grad():
        layer({}, {"progress_callback": lambda iteration, costs: iteration == 3 and started.set()})
    interrupter.join()
    layer.optimizer.set_params(max_iterations=5)
    expected = th.TheseusLayer(th.GaussNewton(graph.objective(), max_iterations=5, **TIGHT))()[0]
    torch.testing.assert_close(layer()[0], expected)


def test_two_layers_in_two_threads(native):
    def train(seed):
        y = exponential_data(3, seed=seed).requires_grad_()
        layer = th.TheseusLayer(th.LevenbergMarquardt(vector_problem(exponential, [[1.0, 1.0]], 6, native, {"y": y})))
        for mode in ["unroll", "implicit"] * 4:
            layer({"x": tensor([[1.0, 1.0]])}, {"backward_mode": mode})[0]["x"].sum().backward()
        found[seed] = y.grad

    found = {}
    threads = [threading.Thread(target=train, args=(seed,)) for seed in (1, 2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    threaded = dict(found)
    train(1), train(2)
    torch.testing.assert_close(threaded, found, atol=0, rtol=0)


def test_reasons_and_summary():
    objective = vector_problem(lambda x: x**3 - 1, [[1.0], [500.0], [torch.nan]], 1)
    with pytest.warns(RuntimeWarning):
        info = th.GaussNewton(objective, max_iterations=5).optimize()
    assert [s.name for s in info.status] == ["CONVERGED", "MAX_ITERATIONS", "FAIL"]
    assert "abs_err_tolerance" in info.reason[0] and "max_iterations" in info.reason[1] and "NaN" in info.reason[2]
    for part in ("batch 3", "1 unknown,", "dense_cholesky", "cost: ", "iterations: 0 to 5", "linear solver"):
        assert part in info.summary()


def test_a_misspelt_option():
    with pytest.warns(UserWarning, match="'dampng'.*nearest option is 'damping'"):
        th.LevenbergMarquardt(vector_problem(lambda x: x, [[1.0]], 1)).optimize(dampng=1.0)


@pytest.mark.parametrize("mode", ["unroll", "implicit", "truncated"])
def test_nan_in_a_captured_batch(mode):
    gain, y = tensor([2.0]).requires_grad_(), tensor([[1.0], [torch.nan], [3.0]])
    layer = th.TheseusLayer(th.GaussNewton(vector_problem(lambda x: x - gain * y, [[0.0]] * 3, 1)))
    with pytest.warns(RuntimeWarning, match="element 1"):
        x = layer({}, {"backward_mode": mode, "backward_num_iterations": 1})[0]["x"]
    assert torch.autograd.grad(x.sum(), gain)[0].item() == pytest.approx(4)


def test_padding_borrows_data_that_suits_its_own_unknowns(native):
    """√(x − t) = gain·y, so x = t + gain²y², and the first element's t is out of the second's reach."""
    gain, x = tensor([1.0]).requires_grad_(), th.Vector(tensor=tensor([[104.5], [1.5]]), name="x")
    data = th.Array(th.Variable, tensor([[[100, 2], [100, 2]], [[0, 1], [torch.nan, torch.nan]]]))
    weight = th.ScaleCostWeight(th.Array(th.Variable, tensor([[[1], [1]], [[1], [0]]])))

    def err_fn(optim_vars, aux_vars):
        return (optim_vars[0].tensor - aux_vars[0].tensor[:, :1]).sqrt() - gain * aux_vars[0].tensor[:, 1:]

    objective = th.Objective(dtype=F64, native=native)
    objective.add(th.AutoDiffCostFunction([x], err_fn, 1, weight, [data]))
    found = th.TheseusLayer(th.GaussNewton(objective))()[0]["x"]
    assert torch.autograd.grad(found.sum(), gain)[0].item() == pytest.approx(2 * (4 + 1), rel=1e-4)


@pytest.mark.parametrize(("constrained", "free"), [(False, 3), (True, 2)])
def test_a_failed_element_puts_no_nan_into_the_gradient_of_a_covariance(constrained, free):
    """Two priors at the solution, of weights w and one, give each free coordinate the variance 1 / (w² + 1)."""
    targets, weight = th.SE2().tensor.repeat(3, 1), torch.tensor([[2.0]], requires_grad=True)
    targets[2, 0], x, objective = torch.nan, th.SE2(), th.Objective()
    objective.add(th.Difference(x, th.SE2(tensor=targets, disable_checks=True), th.ScaleCostWeight(weight)))
    objective.add(th.Difference(x, th.SE2(), th.ScaleCostWeight(1.0)))
    if constrained:
        objective.add_constraint(th.AutoDiffCostFunction([x], lambda v, _: v[0].tensor[:, :1], 1), "==")
    with pytest.warns(RuntimeWarning, match="NaN for 1 of 3"):
        th.GaussNewton(objective).covariance(x)[:2].sum().backward()
    assert weight.grad.item() == pytest.approx(2 * free * -4 / 25)
