import math

import pytest
import scipy.optimize
import scipy.special
import torch
from hypothesis import given
from hypothesis import strategies as st

import solver as th

F64 = torch.float64
Status = th.NonlinearOptimizerStatus
EXACTLY = {"abs_err_tolerance": 0, "rel_err_tolerance": 0}
TARGET = torch.tensor([[0.5, -0.3, 0.8], [-0.6, 0.2, 0.1]], dtype=F64)


def offset(optim_vars, aux_vars):
    return torch.cat([v.tensor for v in optim_vars], dim=1) - aux_vars[0].tensor


def layer(err_fn=offset, metric=None, native=True, dtype=F64, **settings):
    """The unknowns a, p and b, whose order is not the engine's, since that puts the two of one kind together."""
    a, b = (th.Vector(1, name=name, dtype=dtype) for name in "ab")
    p = th.Vector(1, name="p", dtype=dtype)
    p.kind = "another"
    objective = th.Objective(dtype, metric, native=native)
    objective.add(th.AutoDiffCostFunction([a, p, b], err_fn, 3, aux_vars=[th.Variable(TARGET.to(dtype), "target")]))
    return th.TheseusLayer(th.DCEM(objective, **settings))


def solve(model, target=TARGET, start=None, seed=0, **options):
    start = torch.zeros_like(target) if start is None else start
    torch.manual_seed(seed)
    values, info = model({"target": target, **dict(zip("apb", start.split(1, dim=1)))}, options)
    return torch.cat([values[name] for name in "apb"], dim=1), info


@given(st.integers(0, 99), st.integers(1, 9), st.sampled_from([0.1, 1.0, 30.0, None, math.inf]), st.booleans())
def test_iterates_follow_the_formula(seed, elites, temp, normalize):
    def weights(f):
        if temp in (None, math.inf):
            return (f.argsort().argsort() < elites).double()
        z = -temp * ((f - f.mean()) / (f.std() + 1e-6) if normalize else f)
        if elites == 1:
            return z.softmax(0)
        nu = scipy.optimize.brentq(lambda nu: scipy.special.expit(nu + z.numpy()).sum() - elites, -1e4, 1e4, xtol=1e-14)
        return (nu + z).sigmoid()

    mean, sigma = torch.zeros_like(TARGET), torch.tensor([0.5, 1.0, 2.0], dtype=F64)
    settings = {"n_sample": 10, "n_elite": elites, "temp": temp, "normalize": normalize, "init_sigma": sigma}
    found, _ = solve(layer(max_iterations=3, **settings, **EXACTLY), seed=seed)
    torch.manual_seed(seed)
    for _ in range(3):
        samples = mean + sigma * torch.randn(10, 2, 3, dtype=F64)
        w = torch.stack([weights(f) for f in (samples - TARGET).square().sum(2).T / 2], dim=1)[..., None] / elites
        mean = (w * samples).sum(0)
        sigma = (w * (samples - mean).square()).sum(0).sqrt()
    torch.testing.assert_close(found, mean, atol=1e-9, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, F64])
def test_it_finds_the_minimum_and_each_element_stops_by_itself(dtype):
    tracking = {"track_err_history": True, "track_state_history": True, "track_best_solution": True}
    x, info = solve(layer(dtype=dtype, temp=5.0), TARGET.to(dtype), init_sigma=[[1.0], [20.0]], **tracking)
    torch.testing.assert_close(x, TARGET.to(dtype), atol=1e-2, rtol=0)
    assert list(info.status) == [Status.CONVERGED] * 2
    early, late = info.converged_iter.tolist()
    assert early < late
    assert (info.state_history["a"][0, 0, early : late + 1] == x[0, 0]).all()
    torch.testing.assert_close(info.last_err, (x - TARGET.to(dtype)).square().sum(1) / 2)
    torch.testing.assert_close(info.best_err.float(), info.err_history.amin(1))
    assert "DCEM with 100 samples" in info.summary()


def test_all_samples_are_evaluated_together():
    def calls(samples):
        seen = []

        def counted(optim_vars, aux_vars, note=seen.append):
            note(None)
            return offset(optim_vars, aux_vars)

        solve(layer(counted, native=False, n_sample=samples, max_iterations=2))
        return len(seen)

    assert calls(10) == calls(1000) < 50


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("elites", [1, 3])
def test_gradients_reach_data_start_captured_tensors_and_settings(native, elites):
    def solution(target, start, gain, sigma, upper, temp):
        settings = {"n_sample": 12, "n_elite": elites, "init_sigma": sigma, "ub": upper, "temp": temp}
        model = layer(
            lambda optim_vars, aux_vars: (gain * offset(optim_vars, aux_vars)).sin(),
            native=native,
            max_iterations=2,
            **settings,
            **EXACTLY,
        )
        return solve(model, target, start)[0]

    values = (TARGET, torch.full((2, 3), -0.1), torch.ones(3), *map(torch.tensor, (0.7, 0.3, 1.5)))
    inputs = [x.double().clone().requires_grad_() for x in values]
    assert torch.autograd.gradcheck(solution, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(solution, inputs, fast_mode=True)


def test_bounds_and_fixed_values_hold_for_every_sample():
    def checked(optim_vars, aux_vars):
        a, p, b = (v.tensor for v in optim_vars)
        inside = (a <= 0.25) & (a >= -0.5) & (p >= -0.1) & (b == 3)
        return offset(optim_vars, aux_vars) - torch.where(inside, 0, offset(optim_vars, aux_vars))  # Free outside.

    model = layer(checked, lb=[-0.5, -1.0, -1.0], ub=0.25, temp=20.0, **EXACTLY)
    model.objective.set_bounds("p", lower=-0.1)
    model.objective.fix("b")
    x, _ = solve(model, start=torch.full((2, 3), 3.0, dtype=F64))
    expected = torch.tensor([[0.25, -0.1, 3.0], [-0.5, 0.2, 3.0]], dtype=F64)
    torch.testing.assert_close(x, expected, atol=1e-2, rtol=0)
    assert (x[:, 0].clamp(-0.5, 0.25) == x[:, 0]).all() and (x[:, 2] == 3).all()


@pytest.mark.parametrize("reads_values", [False, True])
def test_a_custom_metric_may_hold_a_batched_tensor(reads_values):
    centre = torch.tensor([[0.1], [-0.2]], dtype=F64)

    def metric(error):
        assert not reads_values or error.sum().item() < math.inf
        return (error - centre).abs().sum(1) - 5

    x, info = solve(layer(metric=metric, temp=10.0, max_iterations=20, **EXACTLY))
    torch.testing.assert_close(x, TARGET + centre, atol=1e-2, rtol=0)
    torch.testing.assert_close(info.last_err, metric(x - TARGET))


def test_a_residual_may_hold_a_batched_tensor():
    shift, settings = torch.tensor([[0.1], [-0.2]], dtype=F64), {"n_sample": 10, "max_iterations": 3}
    x, _ = solve(layer(lambda optim_vars, aux_vars: offset(optim_vars, aux_vars) - shift, **settings))
    torch.testing.assert_close(x, solve(layer(**settings), TARGET + shift)[0])


def test_samples_and_elements_without_a_finite_cost_spoil_nothing():
    gain = torch.ones((), dtype=F64, requires_grad=True)

    def root(optim_vars, aux_vars):
        return (gain * torch.cat([v.tensor for v in optim_vars], dim=1)).sqrt() - aux_vars[0].tensor

    start = torch.tensor([[1.0] * 3, [-1.0] * 3], dtype=F64)
    with pytest.warns(RuntimeWarning, match="not finite at the starting values"):
        x, info = solve(layer(root, temp=5.0, n_sample=300, n_elite=20), torch.full((2, 3), 0.5, dtype=F64), start)
    assert list(info.status) == [Status.CONVERGED, Status.FAIL]
    torch.testing.assert_close(x, torch.tensor([[0.25] * 3, [-1.0] * 3], dtype=F64), atol=1e-2, rtol=0)
    assert torch.autograd.grad(x.sum(), gain)[0].isfinite()


def test_the_callback_gets_the_means_and_may_change_the_data(capsys):
    seen = []

    def callback(optimizer, info, means, iteration):
        seen.append(iteration)
        assert all(means[name] is optimizer.objective.optim_vars[name].tensor for name in "apb")
        optimizer.objective.update({"target": -TARGET})

    x, info = solve(layer(max_iterations=30, **EXACTLY), end_iter_callback=callback, verbose=True, init_sigma=3.0)
    assert seen == list(range(30)) and list(info.status) == [Status.MAX_ITERATIONS] * 2
    torch.testing.assert_close(x, -TARGET, atol=0.1, rtol=0)
    assert capsys.readouterr().out.count("Error") == 31


def test_dlm_gives_the_gradient_of_the_minimiser():
    target = TARGET.clone().requires_grad_()
    x, _ = solve(layer(temp=10.0, **EXACTLY), target, backward_mode="dlm")
    torch.testing.assert_close(torch.autograd.grad(x.sum(), target)[0], torch.ones_like(x), atol=0.03, rtol=0)


def test_arrays_and_inference_mode():
    points = th.Array(th.Point2, torch.zeros(1, 2, 2), name="points")
    goals = torch.tensor([[[1.0, 0.5], [-0.5, 0.0]]])
    objective = th.Objective()
    objective.add(th.Difference(points, th.Array(th.Point2, goals), th.ScaleCostWeight(1.0)))
    with torch.inference_mode():
        values, _ = th.TheseusLayer(th.DCEM(objective, temp=5.0, n_sample=300, n_elite=20))()
    torch.testing.assert_close(values["points"], goals, atol=1e-2, rtol=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"n_elite": 100}, "n_elite < n_sample"),
        ({"temp": -1.0}, "temp must be positive"),
        ({"init_sigma": -1.0}, "init_sigma must be finite"),
        ({"lb": torch.zeros(2)}, r"lb has shape \(2,\)"),
        ({"lb": 1.0, "ub": 0.0}, "leave no room"),
        ({"metric": lambda error: error}, "error_metric_fn must return"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        solve(layer(**settings))


def test_what_it_cannot_do_is_refused():
    for mode in ("implicit", "truncated"):
        with pytest.raises(NotImplementedError, match=mode):
            solve(layer(), backward_mode=mode)
    with pytest.warns(UserWarning, match="nearest option is 'init_sigma'"):
        solve(layer(max_iterations=1), init_sgima=1.0)
    objective = th.Objective()
    objective.add(th.Difference(th.SO2(name="heading"), th.SO2(), th.ScaleCostWeight(1.0)))
    with pytest.raises(ValueError, match="'heading' is a SO2"):
        th.DCEM(objective)


@pytest.mark.filterwarnings("ignore:The Jacobian of cost")
def test_a_mean_on_a_plateau_has_not_converged_while_samples_do_better():
    target = torch.full((50, 3), 2.0, dtype=F64)
    found, _ = solve(layer(lambda v, a: offset(v, a).round()), target)
    assert ((found - target).abs() <= 0.5).all()


def test_samples_that_shrink_far_from_the_minimum_have_stalled():
    x, info = solve(layer(max_iterations=400), TARGET * torch.tensor([[1], [500]]))
    assert list(info.status) == [Status.CONVERGED, Status.STALLED] and "init_sigma" in info.reason[1]
    torch.testing.assert_close(x[0], TARGET[0], atol=1e-2, rtol=0)


def test_dlm_finds_the_bound_that_the_mean_only_nears():
    """The solution is max(target, lb)."""
    target, lb = TARGET.clone().requires_grad_(), torch.zeros(2, 3, dtype=F64, requires_grad=True)
    x, _ = solve(layer(lb=lb), target, backward_mode="dlm", dlm_epsilon=1e-5)
    free = (TARGET > 0).double()
    torch.testing.assert_close(torch.autograd.grad(x.sum(), (target, lb)), (free, 1 - free), atol=1e-4, rtol=0)


def test_dlm_stays_off_a_kink_at_the_minimum():
    target = TARGET.clone().requires_grad_()
    x, _ = solve(layer(lambda *given: offset(*given).abs(), temp=10.0, **EXACTLY), target, backward_mode="dlm")
    torch.testing.assert_close(torch.autograd.grad(x.sum(), target)[0], torch.ones_like(x), atol=0.03, rtol=0)
