"""`curve_fit` gives what SciPy's does, for each curve of a batch."""

import functools
import gc
import math
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.optimize
import torch
from numpy.testing import assert_allclose

import solver as th

pytestmark = pytest.mark.filterwarnings("error")
T, TRUTH, START = np.linspace(0, 4, 12), (2.0, 0.8, 0.5), [1.5, 1.0, 0.3]
TIGHT = {"ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15}


def decay(t, a, k, c):
    return a * (torch.exp if isinstance(t, torch.Tensor) else np.exp)(-k * t) + c


def curves(*batch, t=T, noise=0.03):
    return decay(t, *TRUTH) + noise * np.random.default_rng(0).normal(size=(*batch, t.shape[-1]))


def assert_like_scipy(fit, index, *args, f=decay, **options):
    popt, pcov = scipy.optimize.curve_fit(f, *args, method="trf", jac="3-point", **TIGHT, **options)
    assert fit.success[index]
    assert_allclose(fit.x[index], popt, rtol=1e-5, atol=1e-7)
    assert_allclose(fit.covariance[index], pcov, rtol=2e-4, atol=1e-10)
    assert_allclose(fit.standard_errors[index], np.sqrt(np.diag(pcov)), rtol=1e-4)


SPREAD = np.linspace(0.02, 0.06, 12)
CORRELATED = 1e-3 * 0.6 ** np.abs(np.arange(12) - np.arange(12)[:, None])
OPTIONS = {
    "plain": {},
    "one sigma": {"sigma": 0.1, "absolute_sigma": True},
    "sigmas": {"sigma": SPREAD},
    "absolute sigmas": {"sigma": SPREAD, "absolute_sigma": True},
    "covariance": {"sigma": CORRELATED, "absolute_sigma": True},
    "active bound": {"bounds": (0, [3, 3, 0.4])},
    "Bounds": {"bounds": scipy.optimize.Bounds([0, 0.9, 0], np.inf)},
    **{loss: {"loss": loss, "f_scale": 0.05} for loss in ("linear", "soft_l1", "huber", "cauchy", "arctan")},
    "absolute loss": {"loss": "soft_l1", "f_scale": 2.0, "sigma": SPREAD, "absolute_sigma": True},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_one_curve_and_a_batch_equal_scipy(options):
    y = curves(3)
    y[:, 5] += 0.3
    assert_like_scipy(th.curve_fit(decay, T, y[0], START, **options), (), T, y[0], START, **options)
    assert_like_scipy(th.curve_fit(decay, T, y, START, **options), 2, T, y[2], START, **options)


def test_the_result_unpacks_and_reports():
    y = curves()
    popt, pcov = fit = th.curve_fit(decay, T, y, maxfev=100, method="lm")
    assert type(popt) is type(pcov) is np.ndarray and (fit[0] == popt).all() and (fit[1] == pcov).all()
    assert_allclose(fit.fun, decay(T, *popt) - y, atol=1e-12)
    assert fit.cost == pytest.approx((fit.fun**2).sum() / 2) and fit.status is th.NonlinearOptimizerStatus.CONVERGED
    assert f"k = {popt[1]:.6g} ± {pcov[1, 1] ** 0.5:.3g}" in fit.summary()
    assert_allclose(pickle.loads(pickle.dumps(th.curve_fit(decay, T, y))).covariance, pcov)


def test_a_volume_whose_arguments_are_each_shared_or_batched():
    rng = np.random.default_rng(1)
    t = T * rng.uniform(0.9, 1.1, (4, 1))  # For each slice.
    y, sigma = curves(2, 3, 4, t=t), rng.uniform(0.5, 1, (3, 1, 12))
    upper, start = rng.uniform(0.35, 0.6, (2, 1, 1, 1)) + [5, 5, 0], [y.max(-1), 1.0, 0.2]
    fit = th.curve_fit(decay, t, y, start, sigma, bounds=(0, upper), chunk_size=7)
    assert fit.x.shape == fit.standard_errors.shape == (2, 3, 4, 3) and fit.covariance.shape == (2, 3, 4, 3, 3)
    assert fit.cost.shape == fit.success.shape == fit.status.shape == fit.iterations.shape == (2, 3, 4)
    for i, j, k in [(0, 0, 0), (1, 2, 1), (0, 1, 3)]:
        assert_like_scipy(fit, (i, j, k), t[k], y[i, j, k], START, sigma[j, 0], bounds=(0, upper[i, 0, 0]))


def plane(x, a, b):
    return a * x[0] + b * x[1]


@pytest.mark.parametrize("count", [2, 3, 12], ids=lambda n: f"{n} curves")
def test_predictors_are_told_from_a_batch_of_the_same_length(count):
    x, y = np.stack([T, np.cos(T)]), curves(count)
    for given in (x, tuple(x[:, None]), x.tolist(), (T[None], np.tile(x[1], (count, 1))), np.tile(x, (count, 1, 1))):
        assert_like_scipy(th.curve_fit(plane, given, y), 1, x, y[1], f=plane)
    assert_like_scipy(th.curve_fit(decay, T, y, START), 1, T, y[1], START)
    assert_like_scipy(th.curve_fit(decay, np.tile(T, (count, 1)), y, START), 1, T, y[1], START)


@pytest.mark.parametrize(
    ("convert", "expected"),
    [
        (np.ndarray.tolist, np.float64),
        (lambda x: tuple(x.tolist()), np.float64),
        (lambda x: x.astype(np.uint16), np.float64),
        (lambda x: x.astype(">i2"), np.float64),
        (lambda x: x.astype(np.longdouble), np.float64),
        (lambda x: x.astype(np.float32)[::-1], np.float64),
        (lambda x: np.broadcast_to(x.astype(np.float16), x.shape), np.float64),
        (torch.tensor, torch.float64),
        (lambda x: torch.tensor(x, dtype=torch.bfloat16), torch.float32),
    ],
)
def test_any_real_dtype(convert, expected):
    x, y = np.arange(6), np.array([1, 4, 4, 8, 9, 12])
    fit = th.curve_fit(lambda x, a, b: a * x + b, convert(x), convert(y), (1, 0))
    assert fit.x.dtype == fit.covariance.dtype == fit.cost.dtype == expected
    assert_allclose(fit.x, np.polyfit(x, y, 1), rtol=1e-5)


def test_complex_data_and_complex_parameters():
    rng = np.random.default_rng(0)
    y = (1 + 2j) / (1 + 0.7j * T) + 0.02 * (rng.normal(size=12) + 1j * rng.normal(size=12))

    def stacked(t, a, b, tau):
        z = (a + 1j * b) / (1 + 1j * tau * t)
        return np.concatenate([z.real, z.imag])

    fit = th.curve_fit(lambda t, a, b, tau: (a + 1j * b) / (1 + 1j * tau * t), T, np.stack([y, y]), sigma=SPREAD)
    assert_like_scipy(fit, 1, T, np.concatenate([y.real, y.imag]), None, np.tile(SPREAD, 2), f=stacked)
    fit = th.curve_fit(lambda t, a, b: a * t + b, T, y, [1j, 0])
    assert_allclose(fit.x, np.polyfit(T, y, 1), rtol=1e-7)
    assert fit.covariance.shape == (4, 4) and fit.standard_errors.shape == (2,)


@pytest.mark.parametrize("sigma", [None, SPREAD, CORRELATED], ids=["none", "sigmas", "covariance"])
def test_missing_samples_are_left_out(sigma):
    t, y = np.tile(T, (3, 1)), curves(3)
    y[0, [1, 7]], t[1, 0] = np.nan, np.nan
    fit = th.curve_fit(decay, t, y, START, sigma, nan_policy="omit")
    for i in range(3):
        assert_like_scipy(fit, i, t[i], y[i], START, sigma, nan_policy="omit")
    masked = np.ma.masked_array(np.nan_to_num(y[0]), np.isnan(y[0]))
    assert_allclose(th.curve_fit(decay, T, masked, START, sigma, nan_policy="omit").x, fit.x[0], rtol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("chunk_size", [None, 1])
def test_bad_curves_get_one_warning_and_harm_no_other(dtype, chunk_size):
    y, gain = torch.tensor(curves(6), dtype=dtype), torch.ones((), dtype=dtype, requires_grad=True)
    y[1, 3], y[2], y[3], y[4, 0] = torch.nan, 0, 0.7, torch.inf

    def gradient(y, chosen):
        fit = th.curve_fit(lambda t, a, k, c: decay(gain * t, a, k, c), T.tolist(), y, START, chunk_size=chunk_size)
        return fit, torch.autograd.grad((fit.x + fit.standard_errors + fit.cost[:, None])[chosen].sum(), gain)

    with pytest.warns(RuntimeWarning, match=r"2 of 6 fits \(the first is at index 1\).*'y' holds NaN") as caught:
        fit, found = gradient(y, [0, 5])
    assert len(caught) == 1 and caught[0].filename == __file__
    assert not fit.success[[1, 4]].any() and (fit.standard_errors[1:5].isnan().all(1) | ~fit.success[1:5]).all()
    alone, expected = gradient(y[[0, 5]], [0, 1])
    torch.testing.assert_close((fit.x[[0, 5]], fit.covariance[[0, 5]], found), (alone.x, alone.covariance, expected))


def test_a_covariance_that_cannot_be_estimated_says_why():
    with pytest.warns(RuntimeWarning, match="do not determine"):
        assert np.isnan(th.curve_fit(lambda t, a, b: a * b * t, T, curves()).covariance).all()
    with pytest.warns(RuntimeWarning, match="no more residuals than parameters"):
        assert np.isinf(th.curve_fit(decay, T[:3], curves()[:3], START).covariance).all()
    with pytest.warns(RuntimeWarning, match="no convergence.*max_iterations"):
        assert not th.curve_fit(decay, T, curves(), [9, 9, 9], max_iterations=1).success


@pytest.mark.parametrize("unit", [1e-19, 1e9])
def test_units_do_not_matter(unit):
    expected = th.curve_fit(decay, T, curves(), START, loss="huber", f_scale=0.02)
    fit = th.curve_fit(decay, T, unit * curves(), [unit, 1, 0], loss="huber", f_scale=0.02 * unit)
    assert_allclose(fit.standard_errors, expected.standard_errors * [unit, 1, unit], rtol=1e-4)


def test_a_constant_model():
    assert_allclose(th.curve_fit(lambda t, c: c, T, curves(12)).x[:, 0], curves(12).mean(1))


def test_equal_bounds_fix_a_parameter():
    fit = th.curve_fit(decay, T, curves(), START, bounds=([0, 0, 0.5], [9, 9, 0.5]))
    popt, pcov = scipy.optimize.curve_fit(lambda t, a, k: decay(t, a, k, 0.5), T, curves())
    assert_allclose(fit.x, [*popt, 0.5], rtol=1e-5)
    assert_allclose(fit.covariance, np.pad(pcov, (0, 1)), rtol=1e-4)


def log_linear(t, a, b):
    return torch.exp(a + b * t)


@pytest.mark.parametrize("level", [-0.5, 1.0, 12.0])
def test_poisson_is_the_maximum_likelihood_fit(level):
    t = np.linspace(0, 2, 40)
    design, counts = np.stack([t**0, t], 1), np.random.default_rng(0).poisson(np.exp(level - t), (20, 40))
    fit = th.curve_fit(log_linear, t, counts, [level + 1, 0], loss="poisson")
    means = np.exp(fit.x @ design.T)
    information = design.T * means[:, None] @ design
    assert fit.success.all() and (level > 10 or (counts == 0).any())
    assert_allclose(np.linalg.solve(information, ((means - counts) @ design)[..., None]), 0, atol=1e-5)
    assert_allclose(fit.covariance, np.linalg.inv(information), rtol=1e-7)
    assert_allclose(fit.cost, scipy.special.kl_div(counts, means).sum(1), rtol=1e-8)


def test_poisson_at_a_perfect_fit_on_a_bound_and_with_missing_counts():
    t, truth = torch.tensor(T), torch.tensor([2.0, -0.5], dtype=torch.float64)
    counts = log_linear(t, *truth).requires_grad_()
    for start in (truth, 0 * truth):
        fit = th.curve_fit(log_linear, t, counts, start, loss="poisson")
        design = torch.stack([t**0, t], 1)
        expected = torch.linalg.solve(design.T * counts @ design, design.T)[0]
        torch.testing.assert_close((fit.x, *torch.autograd.grad(fit.x[0], counts)), (truth, expected))
    # The mean of the first count starts at zero, and the other counts want it above.
    line = th.curve_fit(
        lambda t, a, b: a + b * t, [0, 1, 1, 2, 2], [0, 9, 9, 9, 9], [0, 5], bounds=(0, 99), loss="poisson"
    )
    likelihood = lambda p: scipy.special.kl_div([0, 9, 9, 9, 9], p[0] + p[1] * np.array([0, 1, 1, 2, 2])).sum()  # noqa: E731
    assert line.cost <= scipy.optimize.minimize(likelihood, [1, 5], bounds=[(1e-9, 99)] * 2).fun + 1e-7
    gappy = th.curve_fit(log_linear, [0, 1, 2, 3, 4], [7, 3, np.nan, 0, 1], loss="poisson", nan_policy="omit")
    whole = th.curve_fit(log_linear, [0, 1, 3, 4], [7, 3, 0, 1], loss="poisson")
    assert_allclose(gappy.covariance, whole.covariance, rtol=1e-5)


def finite_differences(function, inputs, step=1e-4):
    """Of a scalar, along one random direction for each input."""
    for i, x in enumerate(inputs):
        direction = torch.rand_like(x)
        moved = [function(*inputs[:i], (x + h * direction).detach(), *inputs[i + 1 :]) for h in (step, -step)]
        yield direction, (moved[0] - moved[1]).detach() / (2 * step)


@pytest.mark.parametrize("loss", [None, "cauchy", "poisson"])
def test_gradients_equal_finite_differences(loss):
    def outcome(t, y, upper, power, sigma, f_scale):
        def model(t, a, k, c):
            return decay((t + 0.1) ** power, a, k, c)

        options = {"loss": loss, "f_scale": f_scale, "sigma": None if loss == "poisson" else sigma, "ftol": 0}
        fit = th.curve_fit(model, t, y, START, bounds=(0, upper), chunk_size=1, **options)
        return fit.x.square().sum() + fit.cost.sum() + fit.standard_errors.sum()

    values = T, curves(2), [9, 9, 0.45], 1.1, 20 * SPREAD, 0.3
    inputs = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in values]
    gradients = torch.autograd.grad(outcome(*inputs), inputs, materialize_grads=True)
    for gradient, (direction, expected) in zip(gradients, finite_differences(outcome, inputs, 1e-5)):
        assert (gradient * direction).sum().item() == pytest.approx(expected.item(), rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_no_graph_unless_one_is_needed(mode):
    with mode():
        fit = th.curve_fit(decay, torch.tensor(T), torch.tensor(curves(2)), torch.tensor(START, requires_grad=True))
    assert not (fit.x.requires_grad or fit.cost.requires_grad or fit.covariance.requires_grad)
    assert_like_scipy(fit, 1, T, curves(2)[1], START)


@pytest.mark.parametrize("branches", [False, True], ids=["native", "eager"])
def test_the_covariance_is_that_of_the_time_of_the_fit(branches):
    t, y, gain, state = T.copy(), curves(2), torch.ones((), dtype=torch.float64), {"offset": 0.0}

    def model(t, a, k, c):
        return decay(gain * t + state["offset"], a, k if not branches or k > 0 else -k, c)

    fit = th.curve_fit(model, t, y, START)
    t *= 2
    gain *= 3
    y[:], state["offset"] = 0, 1.0
    assert ("eager" in fit.summary()) == branches
    assert_like_scipy(fit, 1, T, curves(2)[1], START)


def test_a_second_call_runs_the_function_once_and_sees_what_has_changed():
    calls, state = [], {"gain": 1.0}

    def model(t, a, k, c):
        calls.append(1)
        return decay(state["gain"] * t, a, k, c)

    for pure, expected in ((False, 1), (True, 0)):
        first = th.curve_fit(model, T, curves(), START, pure=pure)
        calls.clear()
        assert th.curve_fit(model, T, 2 * curves(), START, pure=pure).x[0] == pytest.approx(2 * first.x[0])
        assert len(calls) == expected
    state["gain"] = 2.0
    assert th.curve_fit(model, T, curves(), START).x[1] == pytest.approx(first.x[1] / 2)


def test_neither_the_function_nor_the_data_is_kept():
    y, model = torch.tensor(curves(2)), functools.partial(decay)
    references = weakref.ref(y), weakref.ref(model)
    th.curve_fit(model, T, y, START)
    del y, model
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_threads_may_fit_one_function():
    y = curves(16)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda y: th.curve_fit(decay, T, y, START).x, y))
    assert_allclose(found, th.curve_fit(decay, T, y, START).x, rtol=1e-9)


def test_an_empty_batch_and_progress(capsys):
    fit = th.curve_fit(decay, T, curves(0), START)
    assert fit.x.shape == fit.standard_errors.shape == (0, 3) and fit.success.shape == (0,) and fit.summary()
    th.curve_fit(decay, T, curves(3), START, progress=True)
    assert "3" in capsys.readouterr().err


def test_a_long_loop_warns_before_it_is_traced():
    def stepped(t, k):
        for _ in range(3000):
            t = t - 1e-3 * k * t
        return t

    with pytest.raises(UserWarning, match="9,0.. torch calls.*pure=True"):
        th.curve_fit(stepped, T, curves())


def test_masks_hold_in_a_list_of_curves():
    y, kept = curves(2), np.arange(12) != 3
    y[:, 3] = 99
    fit = th.curve_fit(decay, T, [np.ma.masked_greater(row, 50) for row in y], START, nan_policy="omit", maxfev=1e3)
    assert_like_scipy(fit, 1, T[kept], y[1, kept], START)


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor, np.ndarray.tolist])
def test_time_stamps_are_not_rounded(convert):
    stamps = convert(1_700_000_000 + 10 * np.arange(9))
    fit = th.curve_fit(lambda t, a, b: a * (t - 1_700_000_000) + b, stamps, torch.arange(9.0))
    assert_allclose(fit.x, [0.1, 0], atol=1e-7)


@pytest.mark.parametrize(
    ("x", "first", "second"),
    [
        ({"t": T, "u": np.stack([T**2] * 3)}, "t", "u"),
        ((tuple(T), tuple(T**2)), 0, 1),
        (list(zip(T, T**2)), np.s_[:, 0], np.s_[:, 1]),
    ],
)
def test_predictors_in_a_dict_or_in_nested_sequences(x, first, second):
    y = curves(3)
    fit = th.curve_fit(lambda x, a, b: a * x[first] + b * x[second], x, y)
    assert_allclose(fit.x, np.linalg.lstsq(np.c_[T, T**2], y.T, rcond=None)[0].T, rtol=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sigma": T}, "sigma holds a zero"),
        ({"ydata": curves() - 1, "loss": "poisson"}, "negative count"),
        ({"ydata": curves() * np.nan}, "nan_policy"),
        ({"p0": [np.nan, 1, 1]}, "'p0' holds NaN(?!.*nan_policy)"),
    ],
)
def test_a_failure_names_its_cause(changes, message):
    with pytest.warns(RuntimeWarning, match=message):
        assert not th.curve_fit(**{"f": decay, "xdata": T, "ydata": curves(), **changes}).success


MISTAKES = {
    "column by name": ({"f": lambda t, a: a * t["time"]}, r"'time'.*dict\(table\)"),
    "ragged tensors": ({"ydata": [torch.ones(2), torch.ones(3)]}, "rectangular"),
    "numpy": ({"f": lambda t, a, k: a * np.exp(-k * t)}, "NumPy.*torch.exp"),
    "numpy of x": ({"f": lambda t, a, k: a * np.sin(t) + k}, "NumPy.*torch.exp"),
    "captured array": ({"f": lambda t, a, k: a * T + k}, "torch.as_tensor"),
    "array first": ({"f": lambda t, a, k: T * a + k}, "torch.as_tensor"),
    "math": ({"f": lambda t, a, k: a * t * math.exp(k)}, "Python number"),
    "list": ({"f": lambda t, a, k: t * torch.tensor([a, k]).sum()}, "torch.stack"),
    "no return": ({"f": lambda t, a, k: None}, "not a NoneType"),
    "samples first": ({"ydata": curves(5).T}, r"returned shape \(12,\).*y has shape \(12, 5\)"),
    "column": ({"ydata": curves()[:, None]}, r"y has shape \(12, 1\)"),
    "short x": ({"xdata": T[1:]}, r"x of shape \(11,\).*y has shape \(5, 12\)"),
    "p0 swapped": ({"p0": np.ones((3, 5))}, r"\['a', 'k', 'c'\].*\(3, 5\)"),
    "p0 batch": ({"p0": np.ones((4, 3))}, r"\(5, 12\).*\(4, 3\)"),
    "vector model": ({"f": lambda t, p: p[0] * t, "p0": [1, 2]}, r"f\(x, \*p\)"),
    "no count": ({"f": lambda t, *p: t}, "give p0"),
    "pairs": ({"bounds": [(0, 5), (0, 5), (0, 5)]}, "not a pair for each"),
    "crossed": ({"bounds": (1, [2, 0, 2])}, "Parameter 1"),
    "bound shape": ({"bounds": (np.zeros(5), 9)}, r"\(5,\).*\(5, 3\)"),
    "sigma for each": ({"sigma": np.ones(5)}, r"sigma\[..., None\]"),
    "square sigma": ({"ydata": curves(12), "sigma": CORRELATED}, r"\(12, 12\).*ambiguous"),
    "indefinite": ({"sigma": -CORRELATED}, "positive definite"),
    "square x": ({"f": lambda x, a: a * x.reshape(-1, 12).sum(0), "xdata": np.ones((5, 12))}, r"\(5, 12\).*ambiguous"),
    "ragged": ({"ydata": [[1, 2], [3]]}, "rectangular"),
    "nan": ({"ydata": curves() * np.nan, "nan_policy": "raise"}, "y holds NaN"),
    "loss": ({"loss": "l1"}, "soft_l1"),
    "f_scale": ({"loss": "huber", "f_scale": 0}, "positive"),
    "option": ({"max_iter": 5}, "max_iterations"),
}


@pytest.mark.parametrize(("changes", "message"), MISTAKES.values(), ids=MISTAKES)
def test_mistakes_are_named(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        th.curve_fit(**{"f": decay, "xdata": T, "ydata": curves(5), **changes})


def peak(x, height, centre, width, baseline):
    return height * torch.exp(-0.5 * ((x - centre) / width) ** 2) + baseline


def test_bounds_that_no_step_meets_change_no_iterate():
    torch.manual_seed(0)
    x, truth = torch.linspace(0, 10, 60).double(), torch.tensor([5, 4, 0.5, 0]) + torch.rand(40, 4).double()
    y = peak(x, *truth.T[..., None]) * 8 + 0.3 * torch.randn(40, 60)
    free, boxed = (th.curve_fit(peak, x, y, [1, 5, 1, 0], bounds=box) for box in (None, (-1e30, 1e30)))
    torch.testing.assert_close(boxed.x, free.x)
    assert torch.equal(torch.as_tensor(boxed.iterations), torch.as_tensor(free.iterations))


@pytest.mark.parametrize("start", [[1, 1], [10, 10]])
def test_a_model_may_be_undefined_on_its_bound(start):
    """Michaelis and Menten's rate is 0 / 0 at a concentration and a constant of zero."""
    truth = np.random.default_rng(0).uniform([50, 0.3], [200, 5], (50, 2))
    s = np.array([0, 0.5, 1, 2, 5, 10, 20, 50])
    fit = th.curve_fit(
        lambda s, v, k: v * s / (k + s), s, truth[:, :1] * s / (truth[:, 1:] + s), start, bounds=(0, np.inf)
    )
    np.testing.assert_allclose(fit.x, truth, rtol=1e-8)


def test_a_covariance_that_overflows_spoils_no_shared_gradient():
    def gradient(scales):
        gain, x = torch.ones((), requires_grad=True), torch.tensor(scales)[:, None] * torch.arange(1.0, 5)
        y = torch.tensor([1.0, 2.5, 2.5, 4]).expand(len(scales), -1)
        fit = th.curve_fit(lambda x, a: a * gain * x, x, y, 1 / x[:, :1])
        return torch.autograd.grad(fit.standard_errors[0, 0], gain)[0], -fit.standard_errors[0, 0].detach()

    with pytest.warns(RuntimeWarning, match="covariance is NaN"):
        torch.testing.assert_close(*gradient([1, 1e-21]))


def test_time_stamps_in_a_list_of_floats_are_not_rounded():
    times = 1.7e9 + 10 * np.arange(60)
    y = torch.tensor(2 * np.exp(-(times - times[0]) / 100)).float()
    fit = th.curve_fit(lambda t, a, tau: a * torch.exp(-(t - t[0]) / tau), times.tolist(), y, [1, 50])
    assert fit.x.tolist() == pytest.approx([2, 100])
    assert th.curve_fit(lambda t, a: a * t, y, y, [1e8]).x.dtype is torch.float32


def test_data_of_the_wrong_kind_is_named():
    x = np.arange(4)
    with pytest.raises(TypeError, match="Only the result of f is complex"):
        th.curve_fit(lambda x, a: a / (1 + 1j * x), x, x)
    with pytest.raises(TypeError, match="Only y is complex"):
        th.curve_fit(lambda x, a: a * x, x, 1j * x)
    with pytest.raises(TypeError, match="x is datetime64"):
        th.curve_fit(lambda x, a: a * x, x.astype("datetime64[s]"), x)
    assert th.curve_fit(lambda x, a: a * x, x.astype(object), 2 * x).x == pytest.approx([2])
