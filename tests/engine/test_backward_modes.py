import warnings

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import solver as th
from tests.problems import (
    F64,
    TIGHT,
    Graph,
    directional_check,
    exponential,
    exponential_data,
    tensor,
    two_parabolas,
    vector_problem,
)

OPTIMIZERS = [th.GaussNewton, th.LevenbergMarquardt]
SOLVERS = [th.CholeskyDenseSolver, th.LUDenseSolver, th.BlockCholeskySolver, th.ConjugateGradientSolver]
GROUPS = [th.SO2, th.SE2, th.SO3, th.SE3, th.Sim3, th.Point3]


def fit(native, optimizer=th.GaussNewton, iterations=40, batch=2, solver=None, tolerances=TIGHT, **options):
    """solve(y, start) for the exponential fit, and those two arguments."""
    y, start = exponential_data(batch), torch.ones(batch, 2, dtype=F64)
    objective = vector_problem(exponential, start, y.shape[1], native, {"y": y})
    layer = th.TheseusLayer(optimizer(objective, solver, max_iterations=iterations, **tolerances))

    def solve(y, start=start, **more):
        return layer({"y": y, "x": start}, {**options, **more})[0]["x"]

    return solve, y, start


def parabola_root(a):
    """x(a) with 2x(x² − a) + x − 3 = 0, and its first two derivatives, from that equation."""
    x = 1.5
    for _ in range(50):
        x -= (2 * x**3 - 2 * a * x + x - 3) / (6 * x**2 - 2 * a + 1)
    curvature = 6 * x**2 - 2 * a + 1
    slope = 2 * x / curvature
    return x, slope, (4 * slope - 12 * x * slope**2) / curvature


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_implicit_first_and_second_derivative_in_closed_form(native, optimizer):
    a = tensor([[1.0]]).requires_grad_()
    objective = vector_problem(two_parabolas, [[2.0]], 2, native, {"a": a})
    x = th.TheseusLayer(optimizer(objective, max_iterations=60, **TIGHT))({}, {"backward_mode": "implicit"})[0]["x"]
    (first,) = torch.autograd.grad(x, a, create_graph=True)
    (second,) = torch.autograd.grad(first, a, create_graph=True)
    assert [x.item(), first.item(), second.item()] == pytest.approx(parabola_root(1.0), abs=1e-7)
    with pytest.raises(RuntimeError, match="third"):
        torch.autograd.grad(second, a)


def test_gauss_newton_hessian_on_request(native):
    a = tensor([[1.0]]).requires_grad_()
    layer = th.TheseusLayer(th.GaussNewton(vector_problem(two_parabolas, [[2.0]], 2, native, {"a": a}), **TIGHT))
    layer({}, {"backward_mode": "implicit", "implicit_hessian": "gauss_newton"})[0]["x"].backward()
    x = parabola_root(1.0)[0]
    assert a.grad.item() == pytest.approx(2 * x / (4 * x**2 + 1), abs=1e-9)


@pytest.mark.parametrize("kind", GROUPS)
def test_implicit_on_every_manifold_with_a_robust_loss(native, kind):
    graph = Graph(kind, n=4)
    layer = th.TheseusLayer(th.GaussNewton(graph.objective(native, th.WelschLoss), max_iterations=70, **TIGHT))
    layer.objective.native = True  # The reference solves need not be slow as well.

    def solve(noise, radius):
        layer.objective.native = native or not torch.is_grad_enabled()
        inputs = {"poses": start, "measured": graph.moved(graph.measured, noise), "radius": radius}
        return layer(inputs, {"backward_mode": "implicit"})[0]["poses"]

    radius = tensor([[0.7]])
    with torch.no_grad():
        start = layer({"radius": radius})[0]["poses"]
    assert layer.objective.error_metric().min() > 1e-3
    layer.optimizer.set_params(max_iterations=25)
    assert directional_check(solve, [0 * graph.noise(len(graph.first), 1), radius]) < 1e-6


@pytest.mark.parametrize("loss", [th.HuberLoss, th.CauchyLoss])
def test_implicit_twice_on_poses(loss):
    graph = Graph(th.SE3, n=3, batch=1)
    layer = th.TheseusLayer(th.GaussNewton(graph.objective(loss=loss), max_iterations=150, **TIGHT))

    def solve(radius, noise):
        measured = graph.moved(graph.measured, noise.expand(1, 4, 6) * torch.arange(4.0)[:, None])
        return layer({"poses": graph.start, "radius": radius, "measured": measured}, {"backward_mode": "implicit"})[0][
            "poses"
        ]

    inputs = (tensor([[-2.0]]).requires_grad_(), torch.zeros(6, dtype=F64, requires_grad=True))
    assert gradgradcheck(solve, inputs, fast_mode=True, atol=1e-7, rtol=1e-5)


def test_implicit_twice_through_captured_tensors(native):
    y, box = exponential_data(2), {}
    objective = vector_problem(lambda p, y: box["b"] * exponential(p, y) + box["a"], [[1.0, 1.0]], 6, native, {"y": y})
    layer = th.TheseusLayer(th.GaussNewton(objective, max_iterations=25, **TIGHT))

    def solve(a):
        box.update(a=a, b=1 + a.square())  # One captured tensor depends on the other.
        return layer({"x": torch.ones(2, 2, dtype=F64)}, {"backward_mode": "implicit"})[0]["x"]

    a = torch.linspace(-0.2, 0.3, 6, dtype=F64).requires_grad_()
    assert gradcheck(solve, a, fast_mode=True) and gradgradcheck(solve, a, fast_mode=True)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("mode", ["unroll", "truncated"])
def test_unrolled_gradcheck(native, optimizer, solver, mode):
    solve, y, start = fit(native, optimizer, 3, solver=solver, backward_mode=mode, backward_num_iterations=3)
    assert gradcheck(solve, (y.requires_grad_(), start.requires_grad_()), fast_mode=True)


@pytest.mark.parametrize("kind", GROUPS)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_unrolled_on_every_manifold(native, optimizer, kind):
    graph = Graph(kind, n=3)
    layer = th.TheseusLayer(optimizer(graph.objective(native, th.CauchyLoss), max_iterations=2, **TIGHT))

    def solve(start, measured, radius):
        return layer({"poses": start, "measured": measured, "radius": radius})[0]["poses"]

    assert directional_check(solve, [graph.start, graph.measured, tensor([[-2.0]])], step=2e-5) < 1e-6


def test_unrolled_twice(native):
    solve, y, start = fit(native, iterations=2)
    assert gradgradcheck(solve, (y.requires_grad_(), start.requires_grad_()), fast_mode=True)


@pytest.mark.parametrize("mode", ["unroll", "truncated"])
@pytest.mark.parametrize("rule", [{}, {"adaptive_damping": False}, {"adaptive_damping": True}])
def test_learned_step_size_and_damping(native, mode, rule):
    solve, y, _ = fit(native, th.LevenbergMarquardt, 3, backward_mode=mode, backward_num_iterations=3, **rule)
    learned = (tensor([0.7, 0.9]).requires_grad_(), tensor(0.3).requires_grad_())
    assert gradcheck(lambda size, damping: solve(y, step_size=size, damping=damping), learned)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_forward_values_are_the_same_in_every_mode(native, optimizer):
    solve, y, _ = fit(native, optimizer, 4, backward_num_iterations=2)
    with torch.no_grad():
        expected = solve(y)
    for mode in th.BackwardMode:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.testing.assert_close(solve(y.requires_grad_(), backward_mode=mode), expected, atol=1e-12, rtol=0)


@pytest.mark.parametrize("options", [{"step_size": 0.5}, {"damping": 5.0}, {"damping": 0.1, "adaptive_damping": False}])
def test_implicit_ignores_step_size_and_damping(options):
    solve, y, _ = fit(True, th.LevenbergMarquardt, 150, backward_mode="implicit")
    expected = torch.autograd.functional.jacobian(fit(True)[0], y)
    torch.testing.assert_close(
        torch.autograd.functional.jacobian(lambda y: solve(y, **options), y), expected, atol=1e-6, rtol=0
    )


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_truncated_takes_each_elements_own_last_steps(native, optimizer):
    """Elements that stop at different times get the gradient that they would get alone, and none gets zero."""
    solve, y, _ = fit(native, optimizer, 50, 3, tolerances={}, backward_mode="truncated", backward_num_iterations=2)
    start = tensor([[1.5, 1.5], [0.3, 0.1], [8.0, 1.0]])
    (together,) = torch.autograd.grad(solve(y.requires_grad_(), start).sum(), y)
    for b in range(3):
        (alone,) = torch.autograd.grad(solve(y[b : b + 1], start[b : b + 1]).sum(), y)
        torch.testing.assert_close(together[b], alone[b], atol=1e-9, rtol=0)
        assert together[b].abs().max() > 0.1


def test_truncated_is_unrolling_from_a_constant(native):
    solve, y, _ = fit(native, iterations=5, step_size=0.5, backward_mode="truncated", backward_num_iterations=2)
    midway = fit(native, iterations=3, step_size=0.5)[0](y)
    expected = torch.autograd.functional.jacobian(lambda y: fit(native, iterations=2, step_size=0.5)[0](y, midway), y)
    torch.testing.assert_close(torch.autograd.functional.jacobian(solve, y), expected)


@pytest.mark.parametrize("solver", [None, th.BlockCholeskySolver])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_dlm_tends_to_the_gauss_newton_gradient_and_reaches_captured_tensors(native, optimizer, solver):
    graph, gain = Graph(th.SE2, n=3), tensor([1.5]).requires_grad_()
    objective, found = graph.objective(native), {}
    box = {}
    pull = lambda optim_vars, aux_vars: box["double"] * optim_vars[0].tensor[:, :2] - gain  # noqa: E731
    objective.add(th.AutoDiffCostFunction([objective.optim_vars["poses"][2]], pull, 2))
    layer = th.TheseusLayer(optimizer(objective, solver, max_iterations=25, **TIGHT))
    for mode in ("implicit", "dlm"):
        measured, box["double"] = graph.measured.clone().requires_grad_(), 2 * gain
        options = {"backward_mode": mode, "implicit_hessian": "gauss_newton", "dlm_epsilon": 1e-5}
        poses = layer({"poses": graph.start, "measured": measured}, options)[0]["poses"]
        found[mode] = torch.autograd.grad((10 * poses.sin()).sum(), (measured, gain))
    for a, b in zip(found["dlm"], found["implicit"]):
        assert (a - b).norm() < 5e-3 * b.norm()


def test_first_order(native):
    """x = start + Σ size·δ with constant δ, so ∂x/∂start is the identity and ∂x/∂size is (x − start)/size."""
    solve, y, start = fit(native, iterations=4, backward_mode="first_order")
    size, saved = tensor(0.5).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        x = solve(y, start.requires_grad_(), step_size=size)
    x.sum().backward()
    assert torch.equal(start.grad, torch.ones_like(start))
    torch.testing.assert_close(size.grad, (x - start).sum() / size)
    assert not native or max(t.numel() for t in saved if t.shape[0] == 2) <= start.numel()


def test_step_callback_transforms_each_step(native):
    solve, y, start = fit(native, iterations=3, step_callback=lambda step, i: step.clamp(-0.01, 0.01))
    torch.testing.assert_close((solve(y + 3) - start)[:, 0], tensor([0.03, 0.03]))
    x = solve(y.requires_grad_(), start.requires_grad_(), step_callback=lambda step, i: step.detach())
    assert torch.autograd.grad(x.sum(), (start, y), allow_unused=True)[1] is None


@pytest.mark.parametrize("kind", [th.SE2, th.SE3])
@pytest.mark.parametrize("tolerance", [1e-6, 1e-15])
def test_relative_loss_on_a_graph_without_an_anchor(native, kind, tolerance):
    graph, gradients = Graph(kind, n=12), []
    for anchored in (False, True):
        limits = TIGHT if anchored else {"abs_err_tolerance": 0, "rel_err_tolerance": tolerance}
        layer = th.TheseusLayer(th.LevenbergMarquardt(graph.objective(native or anchored, anchored=anchored), **limits))
        noise = torch.zeros(2, len(graph.first), graph.dof, dtype=F64, requires_grad=True)
        out, info = layer({"measured": graph.moved(graph.measured, noise)}, {"backward_mode": "implicit"})
        loss = graph.flat(out["poses"][:, 1:2]).local(graph.flat(out["poses"][:, 6:7])).square().sum()
        gradients.append(torch.autograd.grad(loss, noise)[0])
        assert not info.gauss_newton_fallback.any()
    assert (gradients[0] - gradients[1]).norm() < 10 * tolerance**0.5 * gradients[1].norm()


def test_negative_curvature_falls_back_for_that_element_alone(native):
    a = tensor([[4.0], [4.0]]).requires_grad_()
    objective = vector_problem(two_parabolas, [[0.1], [2.0]], 2, native, {"a": a})
    out, info = th.TheseusLayer(th.GaussNewton(objective, max_iterations=0))({}, {"backward_mode": "implicit"})
    out["x"].sum().backward()
    assert info.gauss_newton_fallback.tolist() == [True, False] and "Gauss-Newton matrix" in info.summary()
    torch.testing.assert_close(a.grad, tensor([[0.2 / (0.04 + 1)], [4 / (24 - 8 + 1)]]))


def test_an_approximate_gradient_of_a_converged_solve_is_reported():
    """At zero, the slope of (x² − a)² + x² vanishes. For a = 4 that point is a maximum."""
    a = tensor([[0.1], [4.0]]).requires_grad_()
    objective = vector_problem(lambda x, a: torch.cat([x * x - a, x], 1), [[0.0], [0.0]], 2, data={"a": a})
    with pytest.warns(UserWarning, match="Hessian of batch element 1 is singular or indefinite"):
        th.GaussNewton(objective).optimize(backward_mode="implicit")


def test_implicit_saves_as_much_for_many_iterations_as_for_few(native):
    def saved(iterations):
        solve, y, _ = fit(native, iterations=iterations, backward_mode="implicit")
        seen, pending, count = set(), [solve(y.requires_grad_()).grad_fn], 0
        while pending:
            node = pending.pop()
            if node is not None and node not in seen:
                seen.add(node)
                count += 1
                pending += [parent for parent, _ in node.next_functions]
        return count

    assert saved(30) == saved(5)


@pytest.mark.parametrize(
    ("mode", "tensor_name", "named"),
    [
        ("implicit", "start", "starting value of 'x'"),
        ("dlm", "start", "starting value of 'x'"),
        ("truncated", "start", "starting value of 'x'"),
        ("implicit", "step_size", "step_size"),
        ("first_order", "damping", "damping"),
        ("first_order", "y", "input 'y'"),
    ],
)
def test_warns_once_of_a_tensor_that_gets_no_gradient(native, mode, tensor_name, named):
    solve, y, start = fit(native, th.LevenbergMarquardt, 4, backward_mode=mode, backward_num_iterations=1)
    arguments = {"y": y, "start": start, "step_size": tensor(1.0), "damping": tensor(0.1)}
    arguments[tensor_name].requires_grad_()
    with pytest.warns(UserWarning, match=named) as caught:
        solve(**arguments)
        solve(**arguments)
    assert len(caught) == 1


@pytest.mark.parametrize("solver", [th.CholeskyDenseSolver, th.BlockCholeskySolver])
def test_samples_have_the_gaussians_moments_and_are_independent(native, solver):
    matrix, y = tensor([[2.0, 0.5], [0.0, 1.0], [1.0, -1.0]]), tensor([[1.0, 2.0, 0.0]] * 2).requires_grad_()
    objective = vector_problem(lambda x, y: x @ matrix.T - y, [[0.0, 0.0]], 3, native, {"y": y})
    layer = th.TheseusLayer(th.GaussNewton(objective, solver))
    layer()
    samples = layer.compute_samples(layer.optimizer.linear_solver, 3000, temperature=0.5)
    covariance = torch.linalg.inv(matrix.T @ matrix)
    torch.testing.assert_close(samples.mean(2), y @ matrix @ covariance, atol=0.04, rtol=0)
    torch.testing.assert_close(
        samples.flatten(0, 1).cov(), 0.5 * torch.block_diag(covariance, covariance), atol=0.025, rtol=0
    )
    torch.testing.assert_close(torch.autograd.grad(samples.mean(2).sum(), y)[0][0], (matrix @ covariance).sum(1))


@pytest.mark.parametrize("spoilt", ["target", "scale", "singular"])
def test_an_element_without_a_distribution_spoils_neither_samples_nor_a_shared_gradient(native, spoilt):
    """With r = w·s·(x − t), a sample is t + ε/(w·s), so the derivative of ½‖sample − t‖² in w is −‖sample − t‖²/w."""
    weight, target, scale = tensor([[2.0]]).requires_grad_(), torch.rand(3, 2, dtype=F64), torch.ones(3, 2, dtype=F64)
    (target if spoilt == "target" else scale)[1, 0] = 0 if spoilt == "singular" else torch.nan
    data = {"w": weight, "s": scale, "t": target}
    objective = vector_problem(lambda x, w, s, t: w * s * (x - t), [[1.0, 1.0]], 2, native, data)
    layer = th.TheseusLayer(th.GaussNewton(objective))
    with pytest.warns(RuntimeWarning, match="NaN for 1 of 3 .* element 1 has no distribution"):
        samples = layer.compute_samples(layer.optimizer.linear_solver, 4)
    assert samples[1].isnan().all()
    squares = (samples - target[..., None])[[0, 2]].square().sum()
    torch.testing.assert_close(torch.autograd.grad(squares / 2, weight)[0], -squares / weight)


def test_samples_on_a_group(native):
    pose, target = th.SE3(dtype=F64, name="pose"), th.SE3.rand(1, dtype=F64)
    objective = th.Objective(dtype=F64, native=native)
    objective.add(th.Difference(pose, target, th.ScaleCostWeight(10.0)))
    layer = th.TheseusLayer(th.GaussNewton(objective))
    layer()
    samples = layer.compute_samples(layer.optimizer.linear_solver, 1000)[0].T.reshape(-1, 3, 4)
    spread = target.local(th.SE3(tensor=samples, strict_checks=True)).T.cov()
    torch.testing.assert_close(spread, 0.01 * torch.eye(6, dtype=F64), atol=0.0016, rtol=0)


@pytest.mark.parametrize("dtype", [F64, torch.float32])
@pytest.mark.parametrize("optimizer", [th.LevenbergMarquardt, th.Dogleg])
def test_a_start_at_the_optimum_still_gets_an_unrolled_gradient(optimizer, dtype):
    y = exponential_data(200).to(dtype).requires_grad_()
    layer = th.TheseusLayer(optimizer(vector_problem(exponential, torch.ones(1, 2, dtype=dtype), 6, data={"y": y})))
    with torch.no_grad():
        for _ in range(6):
            layer()
    assert torch.autograd.grad(layer()[0]["x"].sum(), y)[0].abs().amax(1).min() > 1e-2


def test_a_solve_without_a_step_has_a_zero_gradient():
    solve, y, _ = fit(True, iterations=0)
    assert not torch.autograd.grad(solve(y.requires_grad_()).sum(), y)[0].any()


def test_implicit_in_float32_on_a_long_chain():
    """The last pose is n steps along x, so turning each step by ω moves it sideways by 10ωn²/2."""
    n, step = 300, torch.tensor([[10.0, 0, 0, 0, 0, 0]], requires_grad=True)
    start = th.SE3.exp_map(step.detach() * torch.arange(n + 1.0)[:, None]).tensor[None]
    poses, objective = th.Array(th.SE3, start, "poses"), th.Objective()
    objective.add(th.Between(poses[:-1], poses[1:], th.SE3.exp_map(step), th.ScaleCostWeight(1.0)))
    objective.fix(poses[0])
    end = th.TheseusLayer(th.GaussNewton(objective))({}, {"backward_mode": "implicit"})[0]["poses"][0, -1, :, 3]
    gradient = torch.autograd.grad(end[1], step)[0][0]
    expected = torch.tensor([0, n, 0, 0, 0, 10 * n**2 / 2])
    assert (gradient - expected).norm() < 1e-3 * expected.norm()


def test_implicit_on_a_badly_conditioned_linear_fit():
    t, y = torch.arange(2000.0, 2010, dtype=F64), torch.randn(1, 10, dtype=F64, requires_grad=True)
    powers, centred = torch.vander(t, 4), torch.vander(t - 2005, 4)
    objective = vector_problem(lambda x, y: x @ powers.T - y, [[0.0] * 4], 10, data={"y": y})
    cubic = th.TheseusLayer(th.GaussNewton(objective))({}, {"backward_mode": "implicit"})[0]["x"][0, 0]
    torch.testing.assert_close(torch.autograd.grad(cubic, y)[0][0], centred.pinverse()[0], atol=1e-6, rtol=0)


def test_dlm_warns_of_an_unconverged_solve():
    with pytest.warns(UserWarning, match="dlm.*max_iterations was reached") as caught:
        solve, y, _ = fit(True, iterations=1, tolerances={}, backward_mode="dlm")
        solve(y.requires_grad_())
    assert caught[0].filename == __file__


@pytest.mark.parametrize("lower", [None, 0])
@pytest.mark.parametrize("options", [{}, {"geodesic_acceleration": False}])
def test_repeating_only_the_accepted_steps_gives_the_gradient_of_the_whole_solve(lower, options):
    """Far starts have rejected steps. Truncation repeats the others, as unrolling does beside a failed element."""
    torch.manual_seed(0)
    t, starts = torch.linspace(0, 5, 30, dtype=F64), tensor([2, 1, 0.3]) * torch.randn(300, 3, dtype=F64).exp()
    y, direction = 2 * (-t).exp() + 0.05 * torch.randn(300, 30, dtype=F64), torch.randn(300, 30, dtype=F64)
    objective = vector_problem(lambda x, y: x[:, :1] * (-x[:, 1:2] * t).exp() + x[:, 2:] - y, starts, 30, data={"y": y})
    objective.set_bounds("x", lower, None)
    layer = th.TheseusLayer(th.LevenbergMarquardt(objective, max_iterations=10))

    def solve(y, **more):
        return layer({"x": starts, "y": y}, options | more)[0]["x"].sum(1)

    coarse, fine = ((solve(y + h * direction) - solve(y - h * direction)) / (2 * h) for h in (1e-5, 1e-6))
    found = solve(y.requires_grad_(), backward_mode="truncated", backward_num_iterations=10)
    slopes = (torch.autograd.grad(found.sum(), y)[0] * direction).sum(1)
    smooth = torch.isclose(coarse, fine, rtol=1e-4, atol=1e-6)  # No decision changes within the differences.
    assert smooth.sum() > 280
    torch.testing.assert_close(slopes[smooth], fine[smooth], rtol=1e-3, atol=1e-5)
