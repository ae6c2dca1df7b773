"""Gradients, multipliers and covariances of constrained solutions."""

import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
import torch

import solver as th
from tests.constraints.problems import constrain, double_integrator, on_columns
from tests.problems import F64, Graph, directional_check, tensor, vector_problem

Status = th.NonlinearOptimizerStatus


# The unknowns are four that the cost touches, and s and t, which only constraints touch. The constraint on t has a
# multiplier of zero. The data p are five targets, three levels, and an upper bound on the first two unknowns.
def residuals(a, b, c, d, s, t, *p):
    return [a - p[0], b + a * b / 5 - p[1], c - p[2], d + c * c / 10 - p[3], (a * d - p[4]) / 3]


def equalities(a, b, c, d, s, t, *p):
    return [c + d * d / 4 + s - p[5], s * s + a * a / 2 + b - 2 - p[6], t - a * c]


def inequalities(a, b, c, d, s, t, *p):
    return [c * c + d * d - 1.5 - p[7], -a - d - 1]


def redundant(*arguments):
    first, second, third = equalities(*arguments)
    return [first, second, third, 2 * first - third]


def complex_step(function, x, p):
    return np.array([np.imag(function(*(x + 1e-30j * unit), *p)) for unit in np.eye(len(x))]).T * 1e30


def reference(start, p):
    """SLSQP finds the active set, and MINPACK the root of the KKT conditions. Gives the point and its multipliers."""

    def slope(x):
        return complex_step(residuals, x, p).T @ residuals(*x, *p)

    def rows(x):
        return np.array(equalities(*x, *p) + inequalities(*x, *p) + list(x[:2] - p[8]))

    def normals(x):
        return np.vstack([complex_step(equalities, x, p), complex_step(inequalities, x, p), np.eye(2, 6)])

    parts = {"eq": slice(3), "ineq": slice(3, None)}
    conditions = [
        {"type": k, "fun": lambda x, s=s: -rows(x)[s], "jac": lambda x, s=s: -normals(x)[s]} for k, s in parts.items()
    ]
    x = scipy.optimize.minimize(
        lambda x: np.square(residuals(*x, *p)).sum() / 2,
        start,
        method="SLSQP",
        jac=slope,
        constraints=conditions,
        tol=1e-13,
    ).x
    active, multipliers = rows(x) > -1e-6, np.zeros(7)
    root = scipy.optimize.root(
        lambda z: np.append(slope(z[:6]) + z[6:] @ normals(z[:6])[active], rows(z[:6])[active]),
        np.append(x, np.linalg.lstsq(normals(x)[active].T, -slope(x), rcond=None)[0]),
        tol=1e-14,
    ).x
    multipliers[active] = root[6:]
    return root[:6], multipliers


@pytest.mark.parametrize(
    ("seed", "mode", "equal", "native"),
    [
        (0, "implicit", equalities, True),
        (1, "unroll", equalities, True),
        (2, "unroll", redundant, True),
        (3, "implicit", redundant, False),
    ],
)
def test_gradients_and_multipliers_match_an_independent_solver(seed, mode, equal, native):
    rng, count = np.random.default_rng(seed), 8
    data, direction = rng.uniform([-2] * 5 + [0] * 4, [2] * 5 + [1] * 4, (count, 9)), rng.normal(size=(count, 9))
    along = torch.zeros(count, 1, dtype=F64, requires_grad=True)
    p = tensor(data) + along * tensor(direction)

    def with_data(function):
        return lambda x, p: on_columns(function)(torch.cat([x, p], dim=1))

    objective = vector_problem(with_data(residuals), [[0, 0, 0, 0, 1.0, 0]], 5, native, {"p": p})
    constrain(objective, with_data(equal), len(equal(*[0] * 15)), "==", "equal", [objective.aux_vars["p"]])
    constrain(objective, with_data(inequalities), 2, "<=", "at_most", [objective.aux_vars["p"]])
    objective.set_bounds("x", upper=torch.cat([p[:, 8:], p[:, 8:], torch.full((count, 4), torch.inf)], dim=1))
    out, info = th.TheseusLayer(th.LevenbergMarquardt(objective, max_iterations=60))({}, {"backward_mode": mode})
    assert all(info.status == Status.CONVERGED) and info.differentiable.all()
    slopes = torch.cat([torch.autograd.grad(x.sum(), along, retain_graph=True)[0] for x in out["x"].T], dim=1)
    found, saturated = torch.cat([info.multipliers["equal"][:, :3], info.multipliers["at_most"]], dim=1), 0
    if equal is redundant:  # Only the sum of what the rows contribute is defined.
        found[:, :3] += info.multipliers["equal"][:, 3:] * tensor([2, 0, -1])
    for x, slope, y, point, step in zip(out["x"].detach().numpy(), slopes, found, data, 1e-6 * direction):
        (expected, multipliers), ahead, behind = (reference(x + 1e-3, point + sign * step) for sign in (0, 1, -1))
        assert x == pytest.approx(expected, abs=1e-7) and y.tolist() == pytest.approx(multipliers[:5], abs=1e-6)
        assert slope.tolist() == pytest.approx((ahead[0] - behind[0]) / 2e-6, abs=1e-6, rel=1e-6)
        saturated += (multipliers[5:] > 0).sum()
    assert saturated and (found[:, 3] > 0).any()


@pytest.mark.parametrize("relation", ["==", "<="])
@pytest.mark.parametrize("dtype", [F64, torch.float32])
def test_a_coordinate_that_only_the_constraint_s_curvature_holds(relation, dtype):
    """The point of a circle of radius a that is nearest to the line x = 3 is (a, 0), with the multiplier (3 − a)/2a."""
    radius = torch.tensor([[1.0], [2.0]], dtype=dtype, requires_grad=True)
    objective = vector_problem(lambda x: x[:, :1] - 3, torch.full((2, 2), 0.5, dtype=dtype), 1)
    constrain(objective, lambda x, a: x.square().sum(1, True) - a * a, 1, relation, "circle", [th.Variable(radius)])
    out, info = th.TheseusLayer(th.LevenbergMarquardt(objective))()
    slopes = torch.cat([torch.autograd.grad(x.sum(), radius, retain_graph=True)[0] for x in out["x"].T], dim=1)
    expected = torch.tensor([[1, 0]] * 2, dtype=dtype), (3 - radius) / (2 * radius)
    torch.testing.assert_close(
        (slopes, info.multipliers["circle"]), expected, rtol=0, atol=1e-8 if dtype is F64 else 1e-4
    )


def test_the_gradient_through_a_chain_that_the_solve_never_had_to_refine():
    """The forces are linear in the goal."""
    layer = th.TheseusLayer(th.GaussNewton(double_integrator(100, 1e-5)))
    with torch.no_grad():
        solution, info = layer()
    goal = tensor([[1.0, 0.0]]).requires_grad_()
    force = layer({"goal": goal}, {"multipliers": info.multipliers})[0]["u"][0, 0, 0]
    assert torch.autograd.grad(force, goal)[0][0, 0].item() == pytest.approx(solution["u"][0, 0, 0].item(), rel=1e-8)


def test_gradients_on_a_manifold():
    graph = Graph(th.SE3, n=6, noise=0.05)
    objective, height = graph.objective(), th.Variable(tensor([[0.2]]), "height")
    level = th.AutoDiffCostFunction(
        [objective.optim_vars["poses"][[2, 4]]],
        lambda optim_vars, aux_vars: optim_vars[0].tensor[:, 2, 2:] - aux_vars[0].tensor,
        2,
        aux_vars=[height],
    )
    objective.add_constraint(level)
    layer = th.TheseusLayer(th.GaussNewton(objective, max_iterations=50))

    def solve(noise, height):
        return layer({"poses": graph.start, "measured": graph.moved(graph.measured, noise), "height": height})[0][
            "poses"
        ]

    assert directional_check(solve, [0 * graph.noise(len(graph.first), 1), tensor([[0.2]])], step=1e-4) < 1e-6


@pytest.mark.parametrize("as_bound", [True, False])
def test_info_tells_of_a_kink(as_bound):
    top = tensor([[0.5], [1.0], [2.0]]).requires_grad_()
    objective = vector_problem(lambda x: x - 1, [[0.0, 0.0]], 2)
    constrain(objective, lambda x: x[:, :1] - x[:, 1:], 1)
    if as_bound:
        objective.set_bounds("x", upper=torch.cat([top, top + 9], dim=1))
    else:
        constrain(objective, lambda x, top: x[:, :1] - top, 1, "<=", aux=[th.Variable(top)])
    info = th.TheseusLayer(th.GaussNewton(objective))()[1]
    assert info.differentiable.tolist() == [True, False, True] and "1 x no derivative" in info.summary()


def test_info_tells_of_a_solution_that_is_not_isolated_or_not_reached():
    goal = tensor([[0.5], [3.0]]).requires_grad_()
    objective = vector_problem(lambda x, goal: x[:, :1] - goal, [[0.1, 0.1]], 1, data={"goal": goal})
    constrain(objective, lambda x: x.square().sum(1, True) - 1, 1, "<=")
    layer = th.TheseusLayer(th.GaussNewton(objective, max_iterations=1))
    with pytest.warns(UserWarning, match="gradient is that of a converged solution"):
        assert not layer({}, {"constraint_rounds": 1})[1].differentiable.any()
    layer.optimizer.set_params(max_iterations=30)
    out, info = layer()
    assert info.differentiable.tolist() == [False, True]
    assert torch.autograd.grad(out["x"][:, 0].sum(), goal)[0][:, 0].tolist() == pytest.approx([1, 0])


def test_the_start_gets_a_gradient_to_first_order_alone():
    start, objective = tensor([[0.0, 0.0]]).requires_grad_(), vector_problem(lambda x: x - 1, [[0.0, 0.0]], 2)
    constrain(objective, lambda x: x[:, :1] - 2 * x[:, 1:], 1)
    layer = th.TheseusLayer(th.GaussNewton(objective))
    with pytest.warns(UserWarning, match="Under constraints, no gradient reaches the starting value of 'x'"):
        layer({"x": start})
    out = layer({"x": start}, {"backward_mode": "first_order"})[0]["x"]
    assert torch.autograd.grad(out.sum(), start)[0].tolist() == [[1, 1]]


@pytest.mark.parametrize("name", ["x", "step_size", "damping"])
def test_unrolling_gives_zero_to_what_only_the_path_depends_on(name):
    objective = vector_problem(lambda x: x - 2, [[0.0]], 1)
    constrain(objective, lambda x: x * x - 1, 1, "<=")
    learned = {name: tensor([[0.9]]).requires_grad_()}
    with pytest.warns(UserWarning, match="Under constraints, no gradient reaches"):
        out = th.TheseusLayer(th.LevenbergMarquardt(objective))(*((learned,) if name == "x" else ({}, learned)))[0]
    assert torch.autograd.grad(out["x"].sum(), learned[name])[0].item() == 0


def gauge_fixed(graph, repeated=False):
    """The centroid, and one pose's heading, are held by constraints."""
    objective = graph.objective(anchored=False)
    poses = objective.optim_vars["poses"]

    def gauge(optim_vars, aux_vars):
        a, b = (v.tensor for v in optim_vars)
        return torch.cat([a[:, :2] + b[:, :2], a[:, 3:] - 0.3 * a[:, 2:3]], dim=1)

    for _ in range(1 + repeated):
        objective.add_constraint(th.AutoDiffCostFunction([poses[0], poses[7]], gauge, 3))
    return objective, poses, gauge


@pytest.mark.parametrize("repeated", [False, True])
def test_covariance_is_the_inverse_on_the_constraints_null_space(repeated):
    graph = Graph(th.SE2, n=20, noise=0.05)
    objective, poses, gauge = gauge_fixed(graph, repeated)
    (optimizer := th.GaussNewton(objective)).optimize()
    free = graph.objective(anchored=False)
    free.update({"poses": poses.tensor})

    def rows(step):
        moved = graph.moved(poses.tensor, step.view(1, 20, 3).expand(2, -1, -1))
        return gauge([th.SE2(tensor=moved[:, i]) for i in (0, 7)], [])

    normals, expected = torch.autograd.functional.jacobian(rows, torch.zeros(60, dtype=F64)), []
    for matrix, normal in zip(th.DenseLinearization(free).AtA, normals):
        basis = tensor(scipy.linalg.null_space(normal.numpy()))
        expected.append((basis @ (basis.T @ matrix @ basis).inverse() @ basis.T).view(20, 3, 20, 3).transpose(1, 2))
    expected = torch.stack(expected)
    torch.testing.assert_close(optimizer.covariance(poses), expected[:, range(20), range(20)])
    torch.testing.assert_close(optimizer.covariance(poses[3], poses), expected[:, 3])


def test_covariance_under_constraints_is_differentiable():
    graph = Graph(th.SE2, n=9, noise=0.05)
    objective, poses, _ = gauge_fixed(graph)
    layer = th.TheseusLayer(th.GaussNewton(objective))

    def blocks(noise):
        layer({"poses": graph.start, "measured": graph.moved(graph.measured, noise)})
        return layer.optimizer.covariance(poses)

    assert directional_check(blocks, [0 * graph.noise(len(graph.first), 1)], step=1e-4) < 1e-6


def test_an_active_inequality_counts_in_the_covariance_as_a_bound_does():
    objective = vector_problem(
        lambda x, goal: x - goal, [[0.0, 0.0]], 2, data={"goal": tensor([[2.0, 0.0], [0.5, 0.0]])}
    )
    constrain(objective, lambda x: x.square().sum(1, True) - 1, 1, "<=", "disc")
    (optimizer := th.GaussNewton(objective)).optimize()
    with pytest.warns(RuntimeWarning, match="element 0, the inequality 'disc' is active"):
        torch.testing.assert_close(optimizer.covariance("x"), torch.diag_embed(tensor([[0, 1], [1, 1]])))
    torch.testing.assert_close(optimizer.covariance("x", ignore_bounds=True), torch.eye(2, dtype=F64).expand(2, 2, 2))


def on_a_line(y):
    objective = vector_problem(lambda x, y: x**3 - y, torch.ones_like(y), 2, data={"y": y})
    on_line = th.AutoDiffCostFunction([objective.optim_vars["x"]], lambda v, _: v[0].tensor.sum(1, True) - 2, 1)
    objective.add_constraint(on_line, "==")
    return th.TheseusLayer(th.LevenbergMarquardt(objective))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_failed_element_gets_no_first_order_gradient():
    start = torch.ones(2, 2, dtype=F64, requires_grad=True)
    x = on_a_line(tensor([[1.0, 2.0], [torch.nan, 1.0]]))({"x": start}, {"backward_mode": "first_order"})[0]["x"]
    assert torch.autograd.grad(x.sum(), start)[0].tolist() == [[1, 1], [0, 0]]


def test_the_best_iteration_is_each_elements_last():
    _, info = on_a_line(tensor([[1.0, 1.001], [0.1, 30.0]]))(None, {"track_best_solution": True})
    assert info.iterations[0] < info.iterations[1] and torch.equal(info.best_iter, info.iterations - 1)


def test_a_step_size_may_be_a_float32_tensor():
    x = on_a_line(torch.ones(1, 2))({"x": torch.tensor([[1.5, 0.2]])}, {"step_size": torch.tensor(0.5)})[0]["x"]
    torch.testing.assert_close(x, torch.ones(1, 2), rtol=0, atol=1e-3)


def test_an_inequality_is_not_active_because_another_is_pressed_hard():
    objective = vector_problem(lambda x: torch.cat([x[:, :1] / 1e-9 - 1, x[:, 1:] - 1e5], 1), [[0.0, 0.0]], 2)
    x = objective.optim_vars["x"]
    objective.add_constraint(th.AutoDiffCostFunction([x], lambda v, _: v[0].tensor[:, :1] - 6e-9, 1), "<=")
    objective.add_constraint(th.AutoDiffCostFunction([x], lambda v, _: v[0].tensor[:, 1:], 1), "==")
    (optimizer := th.LevenbergMarquardt(objective)).optimize()
    assert optimizer.covariance(x)[0, 0, 0].sqrt().item() / 1e-9 == pytest.approx(1)


@pytest.mark.parametrize(("radius", "tolerance"), [(1.0, 1e-4), (1e3, 1e-2)])
def test_an_inequality_that_was_met_loosely_still_leaves_no_variance_across_it(radius, tolerance):
    torch.manual_seed(0)
    inside = radius * torch.nn.functional.normalize(torch.randn(200, 2, dtype=F64)) * (0.3 + 0.6 * torch.rand(200, 1))
    x, objective = th.Point2(inside), th.Objective(dtype=F64)
    objective.add(
        th.Difference(x, th.Point2(inside), th.DiagonalCostWeight(torch.tensor([[1, 2]], dtype=F64) / radius))
    )
    disc = th.AutoDiffCostFunction([x], lambda x, _: radius**2 - x[0].tensor.square().sum(1, keepdim=True), 1)
    objective.add_constraint(disc, "<=")
    (optimizer := th.LevenbergMarquardt(objective)).optimize(constraint_tolerance=tolerance)
    with pytest.warns(RuntimeWarning, match="active"):
        covariance = optimizer.covariance(x) / radius**2
    outwards = x.tensor / radius
    assert (outwards[:, None] @ covariance @ outwards[..., None]).max() < 1e-9


def test_an_inequality_that_does_not_bind_takes_no_variance_under_a_loose_tolerance():
    x, objective = th.Vector(1, dtype=F64), th.Objective(dtype=F64)
    objective.add(th.Difference(x, th.Vector(tensor=torch.tensor([[0.995]], dtype=F64)), th.ScaleCostWeight(1e4)))
    objective.add_constraint(th.AutoDiffCostFunction([x], lambda x, _: x[0].tensor - 1, 1), "<=")
    (optimizer := th.LevenbergMarquardt(objective)).optimize(constraint_tolerance=1e-2)
    assert optimizer.covariance(x).item() == pytest.approx(1e-8, abs=0)


@pytest.mark.parametrize("step", [1e-6, 1, 3600, 86400])
def test_the_unit_of_a_state_that_has_no_cost_changes_neither_solution_nor_variance(step):
    """A straight line through measured positions, with the speed as a hidden state."""
    torch.manual_seed(0)
    count = torch.arange(30, dtype=F64)
    y, motion = 0.1 * count + torch.randn(30, dtype=F64), torch.tensor([[1, 0], [step, 1]], dtype=F64)
    x, objective = th.Array(th.Vector, torch.zeros(1, 30, 2, dtype=F64)), th.Objective(dtype=F64)
    data = [th.Array(th.Variable, y.view(1, 30, 1))]
    objective.add(th.AutoDiffCostFunction([x], lambda x, a: x[0].tensor[:, :1] - a[0].tensor, 1, None, data))
    objective.add_constraint(
        th.AutoDiffCostFunction([x[:-1], x[1:]], lambda x, _: x[0].tensor @ motion - x[1].tensor, 2)
    )
    optimizer, design = th.LevenbergMarquardt(objective), torch.stack([1 + 0 * count, count], 1)
    assert 0 < optimizer.optimize().converged_iter <= 2 * 1 + 5  # It is linear, so Newton takes one step.
    units, inverse = torch.tensor([1, step], dtype=F64), (design.T @ design).inverse()
    torch.testing.assert_close(x.tensor[0, 0] * units, inverse @ design.T @ y)
    torch.testing.assert_close(optimizer.covariance(x)[0, 0] * units.outer(units), inverse, rtol=1e-5, atol=0)
