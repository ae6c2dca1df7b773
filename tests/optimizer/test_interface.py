"""The names, arguments, shapes and errors of optimizers and the layer on which programs for Theseus rely."""

import dataclasses
import inspect
import math

import pytest
import torch

import solver as th

Status = th.NonlinearOptimizerStatus
METHODS = [th.GaussNewton, th.LevenbergMarquardt, th.Dogleg]
TRACKING = {"track_best_solution": True, "track_err_history": True, "track_state_history": True}


def pull(start=((1.0, 1.0), (4.0, 4.0)), weight=(1.0, 1.0), **settings):
    """½‖weight·(x − target)‖², with the target at zero."""
    objective = th.Objective(torch.float64, **settings)
    x = th.Vector(tensor=torch.tensor(start, dtype=torch.float64), name="x")
    diagonal = th.DiagonalCostWeight(th.Variable(torch.tensor([weight], dtype=torch.float64), "weight"))
    objective.add(th.Difference(x, th.Vector(2, name="target", dtype=torch.float64), diagonal, name="pull"))
    objective.update()
    return objective


def value(optimizer):
    return optimizer.objective.get_optim_var("x").tensor


def assert_near(tensor, expected):
    torch.testing.assert_close(tensor, torch.tensor(expected, dtype=tensor.dtype), atol=1e-6, rtol=1e-6)


def defaults(function):
    return {p.name: p.default for p in inspect.signature(function).parameters.values() if p.default is not p.empty}


def test_enums_and_records():
    assert [Status[name].value for name in ("START", "CONVERGED", "MAX_ITERATIONS", "FAIL")] == [0, 1, 2, -1]
    assert [th.BackwardMode.resolve(key).value for key in ("Unroll", "IMPLICIT", "truncated", "dlm")] == [0, 1, 2, 3]
    assert th.BackwardMode.resolve(key=th.BackwardMode.DLM) is th.BackwardMode.DLM
    for key in ("exact", 1):
        with pytest.raises(ValueError):
            th.BackwardMode.resolve(key)
    fields = "best_solution status converged_iter best_iter err_history last_err best_err state_history"
    assert " ".join(field.name for field in dataclasses.fields(th.NonlinearOptimizerInfo)).startswith(fields)


def test_the_signature_of_dcem():
    assert list(defaults(th.DCEM).items()) == [
        *{"vectorize": False, "max_iterations": 50, "n_sample": 100, "n_elite": 5, "temp": 1.0}.items(),
        *{"init_sigma": 1.0, "lb": None, "ub": None, "lml_verbose": False, "lml_eps": 1e-3, "normalize": True}.items(),
        *{"abs_err_tolerance": 1e-6, "rel_err_tolerance": 1e-4}.items(),
    ]


@pytest.mark.parametrize("cls", METHODS)
def test_construction_and_parameters(cls):
    objective = pull()
    assert dataclasses.astuple(cls(objective).params) == (1e-10, 1e-8, 20, 1.0)
    ordering = th.VariableOrdering(objective)
    optimizer = cls(
        objective, th.LUDenseSolver, True, th.DenseLinearization, {"ordering": ordering}, {}, 0.1, 0.2, 3, 0.4
    )
    assert optimizer.objective is objective and objective.vectorized and optimizer.ordering is ordering
    assert isinstance(optimizer, th.NonlinearLeastSquares) and type(optimizer.linear_solver) is th.LUDenseSolver
    optimizer.set_params(max_iterations=7)
    assert optimizer.params == th.NonlinearOptimizerParams(0.1, 0.2, 7, 0.4)
    with pytest.raises(ValueError):
        optimizer.set_params(damping=1.0)
    with pytest.raises(ValueError):
        cls(pull(error_metric_fn=lambda error: error.sum(1)))


@pytest.mark.parametrize("cls", [*METHODS, th.DCEM, lambda objective: th.LinearOptimizer(objective, th.LUDenseSolver)])
def test_changing_the_costs_afterwards(cls):
    layer = th.TheseusLayer(cls(objective := pull()))
    objective.add(objective.get_cost_function("pull").copy())
    for solve in (layer.forward, layer.optimizer.optimize):
        with pytest.raises(RuntimeError):
            solve()


def test_the_info_of_a_solve_that_halves_the_error():
    """E falls fourfold each iteration, from 1 and 16, so it is below the tolerance at iterations 3 and 5."""
    optimizer, seen = th.GaussNewton(pull(), step_size=0.5, abs_err_tolerance=0.05, max_iterations=7), []

    def callback(caller, info, delta, iteration):
        assert caller is optimizer and isinstance(info, th.NonlinearOptimizerInfo)
        seen.append((iteration, delta[1, 0].item(), value(caller)[1, 0].item()))

    info = optimizer.optimize(end_iter_callback=callback, **TRACKING)
    assert seen == [(0, -4, 2), (1, -2, 1), (2, -1, 0.5), (3, -0.5, 0.25)]
    assert info.status.dtype == object and list(info.status) == [Status.CONVERGED] * 2
    assert (info.converged_iter.tolist(), info.best_iter.tolist()) == ([3, 5], [2, 4])
    assert info.converged_iter.dtype == info.best_iter.dtype == torch.long
    assert (info.err_history.dtype, info.last_err.dtype) == (torch.get_default_dtype(), torch.float64)
    unused = [math.inf] * 2
    assert_near(info.err_history, [[1, 1 / 4, 1 / 16] + [1 / 64] * 3 + unused, [16 / 4**i for i in range(6)] + unused])
    assert_near(info.state_history["x"][1], [[4 / 2**i for i in range(6)] + unused] * 2)
    assert_near(info.best_err, [1 / 64] * 2)
    assert_near(info.best_solution["x"], [[1 / 8] * 2] * 2)
    assert_near(value(optimizer), [[1 / 8] * 2] * 2)


def test_the_info_of_a_solve_that_diverges(capsys):
    optimizer = th.GaussNewton(pull(), step_size=3.0, max_iterations=2)
    info = optimizer.optimize(track_best_solution=True, verbose=True)
    assert list(info.status) == [Status.MAX_ITERATIONS] * 2 and info.converged_iter.tolist() == [-1, -1]
    assert_near(torch.stack([info.last_err, info.best_err]), [[16, 256], [1, 16]])
    assert_near(torch.stack([info.best_solution["x"], value(optimizer)])[:, :, 0], [[1, 4], [4, 16]])
    assert [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()] == [8.5, 34, 136]
    info = optimizer.optimize()
    assert (info.best_solution, info.best_err, info.err_history, info.state_history) == (None,) * 4
    assert info.best_iter.tolist() == [0, 0]


def test_the_relative_tolerance():
    info = th.GaussNewton(pull(), step_size=0.01, rel_err_tolerance=0.02).optimize()  # E falls by 1.99%.
    assert info.converged_iter.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("cls", "options", "share"),
    [
        (th.GaussNewton, {}, 1),
        (th.LevenbergMarquardt, {"damping": 1.0}, 0.5),
        (th.Dogleg, {"trust_region_init": 1}, 0.2),
    ],
)
def test_a_step_by_hand(cls, options, share):
    optimizer = cls(pull([(3.0, 4.0)]))
    optimizer.linear_solver.linearization.linearize()
    optimizer.objective.retract_vars_sequence(optimizer.compute_delta(**options), optimizer.ordering)
    assert_near(value(optimizer), [[3 - 3 * share, 4 - 4 * share]])


def test_a_singular_system():
    optimizer = th.GaussNewton(pull(weight=(1.0, 0.0)))
    with pytest.raises(RuntimeError):
        optimizer.optimize()
    with torch.no_grad(), pytest.warns(RuntimeWarning):
        assert list(optimizer.optimize().status) == [Status.FAIL] * 2


@pytest.mark.parametrize(
    ("options", "dampings"),
    [
        ({}, [1e-3, 1e-3]),
        ({"damping": 2.0, "ellipsoidal_damping": True, "damping_eps": 0.5}, [8.5, 8.5]),
        ({"damping": 18.0, "adaptive_damping": True}, [18, 2]),
        ({"damping": 18.0, "adaptive_damping": True, "down_damping_ratio": 3.0}, [18, 6]),
        ({"damping": 1e9, "adaptive_damping": True}, [1e9, 1e7]),
    ],
)
def test_theseus_rule_for_damping(options, dampings):
    optimizer = th.LevenbergMarquardt(
        pull(weight=(2.0, 2.0)), max_iterations=2, abs_err_tolerance=0, rel_err_tolerance=0
    )
    for _ in range(2):  # The damping starts afresh.
        optimizer.objective.update({"x": torch.ones(1, 2, dtype=torch.float64)})
        optimizer.optimize(**{"adaptive_damping": False, **options})
        assert value(optimizer)[0, 0].item() == pytest.approx(math.prod(d / (4 + d) for d in dampings), rel=1e-10)


def test_the_three_kinds_of_dogleg_step():
    start, slope = torch.ones(2, dtype=torch.float64), torch.tensor([1.0, 4.0], dtype=torch.float64)
    cauchy = -slope * 17 / 65

    def step(radius):
        optimizer = th.Dogleg(pull([start.tolist()], (1.0, 2.0)), max_iterations=1)
        optimizer.optimize(trust_region_init=radius)
        return value(optimizer)[0] - start

    torch.testing.assert_close([step(2.0), step(0.5)], [-start, 0.5 * cauchy / cauchy.norm()], atol=1e-6, rtol=0)
    along = (step(1.2) - cauchy) / (-start - cauchy)
    assert_near(torch.stack([step(1.2).norm(), along[0] - along[1]]), [1.2, 0])


def test_the_trust_region_grows_up_to_its_limit():
    optimizer = th.Dogleg(pull([(10.0, 0.0)]), max_iterations=4)
    info = optimizer.optimize(expand_ratio=3.0, max_trust_region=2.0, track_state_history=True)
    assert_near(info.state_history["x"][0, 0], [10, 9.5, 8, 6, 4])
    assert isinstance(optimizer, th.optimizer.nonlinear.TrustRegion)


@pytest.mark.parametrize(
    "options",
    [
        {"accept_threshold": 0.25},
        {"shrink_threshold": 0.8},
        {"shrink_ratio": 0.0},
        {"shrink_ratio": 1.1},
        {"expand_ratio": 0.9},
        {"backward_mode": "truncated"},
        {"backward_mode": "dlm", "dlm_epsilon": 1},
        {"backward_mode": "sideways"},
    ],
    ids=str,
)
def test_bad_options(options):
    with pytest.raises(ValueError):
        th.TheseusLayer(th.Dogleg(pull()))({"x": torch.ones(1, 2, dtype=torch.float64)}, options)


@pytest.mark.parametrize(
    ("options", "to_start", "to_target"),
    [
        ({}, 1 / 8, 7 / 8),
        ({"backward_mode": th.BackwardMode.TRUNCATED, "backward_num_iterations": 2}, 0, 3 / 4),
        ({"backward_mode": "truncated", "backward_num_iterations": 9}, 1 / 8, 7 / 8),
        ({"backward_mode": "implicit"}, 0, 1),
    ],
)
def test_what_each_backward_mode_reaches(options, to_start, to_target, recwarn):
    start, target = (torch.full((1, 2), v, dtype=torch.float64, requires_grad=True) for v in (1.0, 0.0))
    layer = th.TheseusLayer(th.GaussNewton(pull(), step_size=0.5, max_iterations=3))
    values, info = layer({"x": start, "target": target}, {**options, **TRACKING})
    found = torch.autograd.grad(values["x"].sum(), [start, target], materialize_grads=True)
    assert_near(torch.cat(found)[:, 0], [to_start, to_target])
    assert info.err_history.shape == (1, 4) and info.err_history.isfinite().all()
    assert not info.best_solution["x"].requires_grad
    assert any("backward_num_iterations" in str(w.message) for w in recwarn) == (9 in options.values())


def test_dlm_follows_its_formula():
    target, epsilon = torch.full((1, 2), 3.0, dtype=torch.float64, requires_grad=True), 0.1
    layer = th.TheseusLayer(th.GaussNewton(pull([(0.0, 0.0)])))
    values, _ = layer({"target": target}, {"backward_mode": "dlm", "dlm_epsilon": epsilon})
    nudged = (3 + epsilon) / (1 + 2 * epsilon**2)  # Minimises ½(x − 3)² + (εx − ½)².
    assert_near(torch.autograd.grad(values["x"].sum(), target)[0], [[(nudged - 3) / epsilon] * 2])


def test_the_layer_keeps_its_state():
    optimizer = th.GaussNewton(objective := pull(), step_size=0.5, max_iterations=1)
    layer = th.TheseusLayer(optimizer, True, False)
    assert (layer.objective, layer.optimizer, objective.vectorized) == (objective, optimizer, True)
    assert (layer.device, layer.dtype) == (torch.device("cpu"), torch.float64)
    assert layer.forward()[0]["x"][:, 0].tolist() == [0.5, 2]
    assert layer.to(dtype=torch.float32) is layer and layer.dtype == objective.dtype == torch.float32
    values, _ = layer.forward(input_tensors={"target": torch.ones(1, 2)}, optimizer_kwargs={})
    assert list(values) == ["x"] and values["x"][:, 0].tolist() == [0.75, 1.5] and values["x"].dtype == torch.float32


def test_samples():
    layer = th.TheseusLayer(th.GaussNewton(pull(weight=(1.0, 4.0)), step_size=0.5, max_iterations=1))
    assert layer.compute_samples() is None
    layer.forward()
    layer.optimizer.linear_solver.linearization.linearize()
    assert layer.compute_samples(layer.optimizer.linear_solver).shape == (2, 2, 10)
    samples = layer.compute_samples(linear_solver=layer.optimizer.linear_solver, n_samples=2000, temperature=4.0)
    spread = torch.tensor([2.0, 0.5], dtype=torch.float64)
    assert (samples.mean(2) / spread).abs().max() < 0.1 and (samples.std(2) / spread - 1).abs().max() < 0.1


def test_verifying_jacobians(capsys):
    class Doubled(th.Difference):
        def jacobians(self):
            jacobians, error = super().jacobians()
            return [2 * jacobians[0]], error

    objective = pull()
    assert th.TheseusLayer(th.GaussNewton(objective), vectorize=False).verify_jacobians(num_checks=2, tol=1e-6) is None
    assert "successful" in capsys.readouterr().out
    cost = objective.get_cost_function("pull")
    objective.add(Doubled(cost.var, cost.target, cost.weight, name="doubled"))
    th.TheseusLayer(th.GaussNewton(objective), vectorize=False).verify_jacobians()
    assert "doubled" in (printed := capsys.readouterr().out) and "successful" not in printed


def test_gaussians():
    mean = [th.SE2(torch.randn(2, 3)), th.Point2(torch.randn(2, 2))]
    gaussian = th.ManifoldGaussian(mean, name="belief")
    assert (gaussian.dof, gaussian.dtype, gaussian.device) == (5, torch.float32, torch.device("cpu"))
    assert gaussian.precision.equal(torch.eye(5).expand(2, 5, 5)) and gaussian.copy().name == "belief_copy"
    twin = gaussian.copy(new_name="other")
    twin.update(mean=[m.inverse() for m in mean], precision=2 * gaussian.precision)
    twin.to(torch.float64)
    assert twin.mean[1].tensor.equal(-gaussian.mean[1].tensor.double()) and twin.precision.dtype == torch.float64
    for misuse in (
        lambda: gaussian.update(mean[:1], gaussian.precision),
        lambda: gaussian.update(mean, torch.eye(4)[None]),
        lambda: gaussian.update(mean, torch.ones(2, 5, 5).triu()),
        lambda: th.local_gaussian(mean[0], gaussian),
        lambda: th.local_gaussian(mean[0], th.ManifoldGaussian(mean[1:])),
    ):
        with pytest.raises(ValueError):
            misuse()
    flat = th.retract_gaussian(
        variable=mean[1], mean_tp=torch.ones(2, 2), precision_tp=3 * torch.eye(2).repeat(2, 1, 1)
    )
    assert_near(th.local_gaussian(variable=mean[1], gaussian=flat, return_mean=False)[0], [[3, 3]] * 2)
