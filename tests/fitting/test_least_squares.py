"""`least_squares`: its kinds of unknowns, its arguments, and several starts."""

import warnings

import numpy as np
import pytest
import scipy.optimize
import torch
from numpy.testing import assert_allclose
from torch import nn

import solver as th

pytestmark = pytest.mark.filterwarnings("error")
F64 = torch.float64


def rosenbrock(x):
    return [10 * (x[1] - x[0] ** 2), 1 - x[0]]


@pytest.mark.parametrize("options", [{}, {"bounds": ([-np.inf, 1.5], np.inf)}, {"bounds": (1.1, 3), "loss": "cauchy"}])
def test_equals_scipy(options):
    expected = scipy.optimize.least_squares(rosenbrock, [2, 2], xtol=1e-14, ftol=1e-14, gtol=1e-14, **options)
    fit = th.least_squares(rosenbrock, [2, 2], **options)
    assert fit.success and isinstance(fit.x, np.ndarray) and fit.cost == pytest.approx(expected.cost, abs=1e-12)
    assert_allclose([fit.x, fit.fun], [expected.x, expected.fun], atol=1e-6)


def test_a_scalar_start_and_a_root_for_each_element():
    assert th.least_squares(lambda x: x**2 - 2, 1).x == pytest.approx([2**0.5])
    squares = torch.tensor([[2.0, 3.0], [5.0, 7.0]], dtype=F64, requires_grad=True)
    roots = th.least_squares(lambda x, s: x**2 - s, torch.ones(2, 2, 1), (squares,)).x[..., 0]
    torch.testing.assert_close((roots, *torch.autograd.grad(roots.sum(), squares)), (squares**0.5, 0.5 / roots))


def linear(x, A, b, ridge=0.0):
    return [A @ x - b, ridge * x]


@pytest.mark.parametrize("batch", [(1,), (3,), (4,), (2, 4)])
def test_arguments_are_shared_or_cut_along_the_batch(batch):
    rng = np.random.default_rng(0)
    A, b = rng.normal(size=(*batch, 7, 3)), rng.normal(size=(*batch, 7))
    for matrix in (A, A.reshape(-1, 7, 3)[0]):
        fit = th.least_squares(linear, np.zeros((*batch, 3)), (matrix, b), kwargs={"ridge": 0.5}, absolute_sigma=True)
        inverse = np.linalg.inv(matrix.swapaxes(-1, -2) @ matrix + 0.25 * np.eye(3))
        assert_allclose(fit.x, (inverse @ matrix.swapaxes(-1, -2) @ b[..., None])[..., 0], rtol=1e-6)
        assert_allclose(fit.covariance, np.broadcast_to(inverse, (*batch, 3, 3)))


def test_an_argument_that_fits_the_batch_by_chance_is_refused():
    t, y, start = torch.arange(5.0), torch.rand(5, 5), torch.zeros(5, 2)

    def line(p, t, y):
        return p[0] * t + p[1] - y

    for data in (y, y[0]):
        with pytest.raises(ValueError, match=r"args\[0\] has shape \(5,\) and the batch has shape \(5,\).*\(1, 5\)"):
            th.least_squares(line, start, (t, data))
    assert_allclose(th.least_squares(line, start, (t[None], y)).x, np.polyfit(t, y.T, 1).T, atol=1e-5)


@pytest.mark.parametrize("pure", [False, True])
def test_arrays_inside_an_argument_are_converted_and_cut_along_the_batch(pure):
    def offsets(x, data):
        return [data["gain"] * x - y for y in data["runs"]]

    for gain, shift in [(1, 0), (1, 5), (2, 5)]:
        own = torch.tensor([[1.0] * 3, [6.0] * 3], dtype=F64, requires_grad=True)
        data = {"gain": gain, "runs": [own, np.full(5, shift)]}
        fit = th.least_squares(offsets, np.zeros((2, 1)), (data,), pure=pure)
        assert_allclose(fit.x.detach()[:, 0], (3 * np.array([1, 6]) + 5 * shift) / 8 / gain, rtol=1e-6)
        assert_allclose(torch.autograd.grad(fit.x.sum(), own)[0], 1 / 8 / gain, rtol=1e-6)


def test_a_list_of_groups_is_an_argument_and_no_start():
    poses = [th.SE3.exp_map(torch.tensor([[shift, 0, 0, 0, 0, 0]], dtype=F64)) for shift in (1.0, 3.0)]
    fit = th.least_squares(lambda x, poses: [g.transform_from(x[None]).tensor for g in poses], np.ones(3), (poses,))
    assert_allclose(fit.x, [-2, 0, 0], atol=1e-6)
    with pytest.raises(TypeError, match="list of groups.*dict"):
        th.least_squares(lambda x: x[0].log_map(), poses)


def test_integer_arguments_can_index():
    groups, y = np.array([[0, 0, 1, 1, 1], [1, 0, 1, 0, 0]]), np.array([[1, 3, 4, 5, 9], [1, 3, 4, 5, 10]])
    fit = th.least_squares(lambda means, groups, y: means[groups] - y, np.zeros((2, 2)), (groups, y))
    assert_allclose(fit.x, [[2, 6], [6, 2.5]], rtol=1e-7)


def test_a_function_whose_captured_data_changes_its_length():
    state = {}

    def spread(x):
        return x - state["points"]

    for count in (3, 6):
        state["points"] = torch.arange(count, dtype=F64)
        assert th.least_squares(spread, [0.0]).x == pytest.approx([(count - 1) / 2])


@pytest.mark.parametrize("dtype", [torch.float32, F64])
def test_lists_with_captured_tensors(dtype):
    t, rate = torch.linspace(0, 1, 9, dtype=dtype), torch.tensor(0.7, dtype=dtype, requires_grad=True)
    A = torch.stack([t, t**0], 1)
    fit = th.least_squares(lambda p: torch.exp(-p[0] * t) - torch.exp(-2 * rate * t), [1.0])
    assert fit.success and torch.autograd.grad(fit.x[0], rate)[0] == pytest.approx(2, rel=1e-4)
    if dtype is F64:
        assert_allclose(th.least_squares(lambda p: A @ p - t.sin(), [0, 0]).x, np.polyfit(t, t.sin(), 1), rtol=1e-7)
    else:
        with pytest.raises(ValueError, match="mixes float32 and float64"):
            th.least_squares(lambda p: A @ p - t.sin(), [0, 0])


def alignment(x, points, seen):
    return x["scale"] * x["pose"].transform_from(points).tensor - seen


@pytest.mark.parametrize("count", [1, 4])
def test_a_dict_of_a_group_and_a_tensor(count):
    truth, points = th.SE3.exp_map(0.4 * torch.randn(count, 6, dtype=F64)), torch.randn(9, 3, dtype=F64)
    seen = (1.5 * (points @ truth.tensor[..., :3].mT + truth.tensor[:, None, :, 3])).squeeze(0).requires_grad_()
    start = {"pose": th.SE3.exp_map(torch.zeros(count, 6, dtype=F64)), "scale": torch.ones(count, 1).squeeze(0)}
    fit = th.least_squares(alignment, start, (points, seen), bounds=({"scale": 0.1}, None), absolute_sigma=True)
    assert type(fit.x["pose"]) is th.SE3 and fit.covariance.shape[-2:] == (7, 7) and "scale" in fit.summary()
    assert fit.standard_errors["pose"].shape == (*fit.cost.shape, 6)
    torch.testing.assert_close((fit.x["pose"].tensor, fit.x["scale"].mean().item()), (truth.tensor, 1.5))
    # The scale is homogeneous of degree one in what is seen.
    torch.testing.assert_close((torch.autograd.grad(fit.x["scale"].sum(), seen)[0] * seen).sum().item(), 1.5 * count)
    centred = points - points.mean(0)
    assert_allclose(fit.standard_errors["scale"].detach(), 1 / centred.norm(), rtol=1e-6)


def test_a_group_as_the_start_and_as_an_argument():
    target = th.SO3.rand(5, dtype=F64)
    fit = th.least_squares(lambda R, target: target.local(R), th.SO3.rand(5, dtype=F64), (target,), starts=3)
    torch.testing.assert_close(fit.x.tensor, target.tensor)


def test_batch_ndim():
    matrix = torch.rand(3, 2, dtype=F64)
    torch.testing.assert_close(th.least_squares(lambda X: X.T - matrix.T, 0 * matrix, batch_ndim=0).x, matrix)
    fit = th.least_squares(lambda x, m: x["a"] - m, {"a": torch.zeros(3)}, (matrix,), batch_ndim=1)
    torch.testing.assert_close(fit.x["a"], matrix.mean(1))


def test_a_module_is_fitted_in_place():
    layer, x = nn.Linear(3, 2).double(), torch.randn(20, 3, dtype=F64)
    y, bias = torch.randn(20, 2, dtype=F64, requires_grad=True), layer.bias.requires_grad_(False).clone()
    fit = th.least_squares(lambda net, x, y: net(x) - y, layer, (x, y))
    expected = torch.linalg.solve(x.T @ x, x.T @ (y - bias)).T
    assert fit.x is layer and (layer.bias == bias).all() and fit.standard_errors["weight"].shape == (2, 3)
    torch.testing.assert_close(layer.weight, expected)
    torch.testing.assert_close(*(torch.autograd.grad(w.sum(), y) for w in (fit.weights["weight"], expected)))


def test_a_weight_that_is_read_past_the_module_is_refused():
    layer, x = nn.Linear(1, 1).double(), torch.linspace(-1, 1, 9, dtype=F64)[:, None]
    weights, start = list(layer.parameters()), layer.bias.clone()
    with pytest.raises(ValueError, match="'weight' through a saved reference"):
        th.least_squares(lambda net: [net(x) - 2 * x, *weights], layer)
    with pytest.raises(ValueError, match="'weight' through a saved reference"):
        th.least_squares(lambda net, row=weights[0][0]: [net(x) - 2 * x, row], layer)
    # A copy of the start is data. Nine residuals pull the bias to zero, and one to where it was.
    th.least_squares(lambda net: [net(x) - 2 * x, net.bias - start], layer)
    torch.testing.assert_close(layer.bias, start / 10)


def test_a_scripted_network_is_fitted():
    warnings.filterwarnings("ignore", "`torch.jit")
    x = torch.linspace(-1, 1, 9, dtype=F64)[:, None]
    net = torch.jit.script(nn.Sequential(nn.Linear(1, 2), nn.Linear(2, 1)).double())
    th.least_squares(lambda net: net(x) - 2 * x, net)
    torch.testing.assert_close(net(x), 2 * x)


@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize("place", ["args", "captured", "made"])
def test_a_residual_may_call_autograd(place, batch):
    def force(p, x):
        x = x if place == "args" else x.clone().requires_grad_()
        return torch.autograd.grad((p[0] * x**2 + p[1] * x.sin()).sum(), x, create_graph=True)[0]

    x = torch.linspace(0.1, 2, 12, dtype=F64).requires_grad_(place == "captured")
    y = torch.randn(*batch, 12, dtype=F64, requires_grad=True)
    start = torch.ones(*batch, 2, dtype=F64)
    if place == "captured":
        fit = th.least_squares(lambda p, y: force(p, x) - y, start, (y,))
    else:
        fit = th.least_squares(lambda p, x, y: force(p, x) - y, start, (x, y))
    expected = y @ torch.stack([2 * x, x.cos()]).pinverse()
    torch.testing.assert_close(*[(p, *torch.autograd.grad(p.sum(), y)) for p in (fit.x, expected)])


def test_autograd_in_a_captured_tensor_may_not_pass_through_the_solve():
    x = torch.linspace(0.1, 2, 12, dtype=F64).requires_grad_()

    def slope(p):
        return torch.autograd.grad((p * x**2).sum(), x, create_graph=True)[0] - 6 * x

    with pytest.raises(ValueError, match="as an argument"):
        th.least_squares(slope, torch.ones(1, dtype=F64))
    with torch.no_grad():
        assert th.least_squares(slope, torch.ones(1, dtype=F64)).x.item() == pytest.approx(3)


def test_a_function_that_calls_autograd_leaves_no_graph_of_its_own():
    def slope(p):
        return torch.autograd.grad(p.exp().sum(), p, create_graph=True)[0] - 2

    found = th.least_squares(slope, torch.zeros(1, dtype=F64)).x
    assert found.item() == pytest.approx(np.log(2)) and not found.requires_grad


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_argument_is_shared(layout):
    warnings.filterwarnings("ignore", "Sparse")
    for _ in range(2):  # The second call must not reuse the first one's matrix.
        A, b = torch.randn(8, 3, dtype=F64), torch.randn(2, 8, dtype=F64)
        fit = th.least_squares(lambda x, A, b: A @ x - b, torch.zeros(2, 3, dtype=F64), (A.to_sparse(layout=layout), b))
        torch.testing.assert_close(fit.x, b @ A.pinverse().T)


@pytest.mark.parametrize(
    "through",
    [
        lambda x, t: torch.special.bessel_j0(t) * x,
        lambda x, t: x + torch.special.bessel_j0(x.detach()) * 0 + 0 * x.data,
        lambda x, t: t.type_as(x).to(x) * x + x.new_zeros(1) + torch.zeros_like(x) + torch.zeros(1).expand_as(x),
        lambda x, t: torch.broadcast_tensors(t, x)[0] * x,
        lambda x, t: torch.vmap(lambda s: s * x[0])(t),
        lambda x, t: torch.func.grad(lambda s: (s * s * x).sum())(t),
    ],
)
def test_calls_that_rightly_have_no_derivative_are_allowed(through):
    t = torch.linspace(0.1, 1, 5, dtype=F64)
    fit = th.least_squares(lambda x, t: through(x, t) - through(torch.full_like(x, 3), t), t[:1], (t,))
    assert fit.x.item() == pytest.approx(3)


def wave(t, omega, phase):
    return torch.sin(omega * t + phase)


@pytest.mark.parametrize("starts", [32, [[omega, 0] for omega in range(1, 12)]], ids=["drawn", "given"])
def test_several_starts_find_the_best_minimum_with_its_gradient(starts):
    t, truth = torch.linspace(0, 3, 40, dtype=F64), torch.tensor([[2.0, 0.3], [6.5, -0.2], [10.0, 0.1]], dtype=F64)
    y = (wave(t, truth[:, :1], truth[:, 1:]) + 0.05 * torch.randn(3, 40, dtype=F64)).requires_grad_()
    bounds, near = ([0, -1], [12, 1]), th.curve_fit(wave, t, y, truth)
    assert (th.curve_fit(wave, t, y, [1.0, 0.0], bounds=bounds).cost > 10 * near.cost).any()
    fit = th.curve_fit(wave, t, y, [1.0, 0.0], bounds=bounds, starts=starts, chunk_size=2)
    found, expected = ((f.x, f.covariance, *torch.autograd.grad(f.x.sum(), y)) for f in (fit, near))
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6)


def test_a_start_at_which_the_function_is_undefined_loses():
    assert th.least_squares(lambda x: x.log() - 1, [-1.0], starts=[[-2.0], [1.0]]).x == pytest.approx([np.e])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"fun": lambda x: np.array([x[0], x[1]])}, "torch.stack for np.array"),
        ({"fun": lambda x: torch.tensor([x[0], x[1]])}, "return the list"),
        ({"fun": lambda x: x[0] * torch.special.bessel_j0(x[1])}, "bessel_j0.*autograd.Function"),
        ({"fun": lambda x: x[0] * torch.linspace(0, x[1], 3)}, "'linspace'"),
        ({"fun": lambda x: x + torch.autograd.grad(x.exp().sum(), x)[0]}, "create_graph=True"),
        ({"args": np.ones(3)}, r"args=\(data,\)"),
        ({"x0": {}}, "empty"),
        ({"x0": th.SO2(), "bounds": (0, 1)}, "no bounds"),
        ({"x0": {"a": [1.0]}, "bounds": ({"b": 0}, None)}, "'b'"),
        ({"starts": [1, 2]}, r"\(..., S, 2\)"),
        ({"loss": "poisson"}, "curve_fit"),
    ],
)
def test_mistakes_are_named(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        th.least_squares(**{"fun": rosenbrock, "x0": [0, 0], **changes})


@pytest.mark.parametrize("captured", [False, True], ids=["args", "captured"])
@pytest.mark.parametrize(
    "couple", [lambda r: r, lambda r: r.cumsum(0), lambda r: r + r.mean(0)], ids=["no", "sum", "mean"]
)
def test_a_wide_residual_is_cut_into_samples_only_if_that_changes_nothing(captured, couple):
    layer, x = nn.Linear(20, 2).double(), torch.randn(50, 20, dtype=F64)
    nn.init.zeros_(layer.weight), nn.init.zeros_(layer.bias)

    def residual(net, *data):
        inputs, targets = data or (x, y)
        return couple(net(inputs)) - targets

    for _ in range(2):
        y = torch.randn(50, 2, dtype=F64, requires_grad=True)
        fit = th.least_squares(residual, layer, () if captured else (x, y), absolute_sigma=True)
        design = couple(nn.functional.pad(x, (0, 1), value=1.0))
        inverse = torch.linalg.inv(design.T @ design)
        expected = (inverse @ design.T @ y)[-1]
        torch.testing.assert_close(
            (fit.weights["bias"], fit.standard_errors["bias"][0]), (expected, inverse[-1, -1].sqrt())
        )
        torch.testing.assert_close(*(torch.autograd.grad(b.sum(), y) for b in (fit.weights["bias"], expected)))


def test_samples_that_are_coupled_only_far_from_the_start_are_not_cut_apart():
    layer, x = nn.Linear(40, 1).double(), torch.randn(60, 40, dtype=F64)
    y = 1000 + x[:, :1]

    def residual(net):
        return net(x) + (net(x).mean() - 500).relu() - y

    th.least_squares(residual, layer)
    assert residual(layer).abs().max() < 1e-6


def test_a_network_learns_a_curve():
    net = nn.Sequential(nn.Linear(1, 12), nn.Tanh(), nn.Linear(12, 1)).double()
    x = torch.linspace(-1, 1, 100, dtype=F64)[:, None]
    with pytest.warns(RuntimeWarning, match="max_iterations"):
        th.least_squares(lambda net: net(x) - (3 * x).sin(), net, max_iterations=100)
    assert (net(x) - (3 * x).sin()).abs().max() < 1e-3


def test_time_stamps_are_not_rounded_inside_the_function():
    stamps = (1_700_000_000 + np.arange(3),)
    with pytest.raises(ValueError, match="into float32"):
        th.least_squares(lambda x, t: x - (t - 1.7e9), [0.0], stamps)
    assert th.least_squares(lambda x, t: x - (t.double() - 1.7e9), [0.0], stamps).x == pytest.approx([1])


@pytest.mark.parametrize("same_layer", [True, False])
def test_a_module_that_uses_a_weight_twice_keeps_its_parameters(same_layer):
    first, second = (torch.nn.Linear(1, 1, bias=False).double() for _ in range(2))
    second.weight = weight = first.weight
    torch.nn.init.ones_(weight)
    net = torch.nn.Sequential(first, first if same_layer else second)
    th.least_squares(lambda net: net(torch.ones(1, dtype=torch.float64)) - 4, net)
    assert net[0].weight is net[1].weight is weight and weight.item() == pytest.approx(2)


def test_a_prior_as_long_as_the_batch_is_not_taken_for_its():
    with pytest.raises(ValueError, match="ambiguous"):
        th.least_squares(lambda p, prior: torch.cat([p - prior, p]), torch.ones(3, 3), args=(torch.rand(3),))


def test_a_gradient_that_falls_back_on_the_gauss_newton_matrix_is_reported():
    """The Hessian of a cubic in years cannot be factored."""
    powers, y = torch.vander(torch.arange(2000.0, 2010, dtype=F64), 4), torch.arange(10, dtype=F64).sin()
    with pytest.warns(RuntimeWarning, match="Hessian is singular or indefinite for the fit"):
        th.least_squares(lambda x, y: powers @ x - y, torch.zeros(4, dtype=F64), (y.requires_grad_(),))
