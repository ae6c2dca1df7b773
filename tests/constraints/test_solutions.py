"""What constrained solves find, against published optima, SLSQP, closed forms and Riccati's recursion."""

from functools import partial

import numpy as np
import pytest
import scipy.optimize
import torch

import solver as th
from examples import cart_pole
from solver._sparse import Solver
from tests.constraints.hock_schittkowski import PROBLEMS
from tests.constraints.problems import constrain, double_integrator, objective_of, on_columns, slsqp
from tests.problems import F64, Graph, tensor, vector_problem

Status = th.NonlinearOptimizerStatus
OTHER_MINIMA = {16, 20}  # From the published start, SLSQP too finds another local minimum than the published one.


def solve(objective, inputs=None, iterations=100, optimizer=th.LevenbergMarquardt, **options):
    with torch.no_grad():
        return th.TheseusLayer(optimizer(objective, max_iterations=iterations))(
            inputs, {"constraint_rounds": 1, **options}
        )


@pytest.mark.parametrize("number", sorted(PROBLEMS.keys() - {13}))
def test_hock_schittkowski(number):
    problem = PROBLEMS[number]
    out, info = solve(objective := objective_of(problem, [problem.start]))
    assert info.status[0] is Status.CONVERGED and info.violation.item() <= 1e-8
    expected = slsqp(problem, problem.start).fun if number in OTHER_MINIMA else problem.optimum
    assert 2 * info.last_err.item() == pytest.approx(expected, rel=1e-7, abs=1e-12)
    again, info = solve(objective, multipliers=info.multipliers)
    assert info.status[0] is Status.CONVERGED and info.iterations.item() <= 2
    torch.testing.assert_close(again, out, rtol=0, atol=1e-4)  # The root of the tolerance on the cost.


@pytest.mark.parametrize(("number", "limit"), [(26, 20), (49, 20), (65, 3)])
@pytest.mark.parametrize("tracked", [False, True])
def test_the_limit_is_for_each_of_many_rounds(number, limit, tracked):
    objective = objective_of(PROBLEMS[number], [PROBLEMS[number].start])
    info = solve(objective, iterations=limit, constraint_rounds=None, track_err_history=tracked)[1]
    assert info.status[0] is Status.CONVERGED and info.iterations.item() > limit
    assert 2 * info.last_err.item() == pytest.approx(PROBLEMS[number].optimum, abs=1e-7)
    assert not tracked or info.err_history.shape == (1, info.iterations.item() + 1)


def test_rounds_end_the_solve_and_without_tolerances_so_does_feasibility():
    start = {"x": tensor([PROBLEMS[77].start])}
    objective = objective_of(PROBLEMS[77], start["x"])
    info = solve(objective, start, 2, constraint_rounds=2)[1]
    assert info.status[0] is Status.MAX_ITERATIONS and info.iterations.item() == 4
    with pytest.raises(ValueError, match="constraint_rounds must be a whole number"):
        solve(objective, constraint_rounds=0)
    endless = partial(th.GaussNewton, abs_err_tolerance=0, rel_err_tolerance=0)
    short, long = (solve(objective, start, limit, endless, constraint_rounds=None)[1] for limit in (2, 30))
    assert short.violation.item() <= 1e-8 and short.iterations.item() < long.iterations.item() == 30


def test_a_minimum_without_multipliers_is_approached_and_not_claimed():
    out, info = solve(objective_of(PROBLEMS[13], [PROBLEMS[13].start]))
    assert info.status[0] in (Status.STALLED, Status.MAX_ITERATIONS)
    assert out["x"][0].tolist() == pytest.approx([1, 0], abs=0.01)


@pytest.mark.parametrize("number", [14, 42, 77, 113])
def test_units_of_unknowns_residuals_and_constraints_do_not_matter(number):
    problem, count = PROBLEMS[number], 12
    units, scale = (10 ** (6 * torch.rand(count, n, dtype=F64) - 3) for n in (len(problem.start), 1))
    residuals, data = on_columns(problem.residuals), {"units": units, "scale": scale}
    dim = len(problem.residuals(*problem.start))
    objective = vector_problem(lambda x, u, s: s * residuals(x * u), tensor(problem.start) / units, dim, data=data)
    for function, relation in ((problem.equal, "=="), (problem.at_most, "<=")):
        if function:
            dim = len(function(*problem.start))
            aux = [objective.aux_vars["units"], th.Variable(10 ** (6 * torch.rand(count, dim, dtype=F64) - 3))]
            constrain(objective, lambda x, u, w, f=function: w * on_columns(f)(x * u), dim, relation, aux=aux)
    info = solve(objective, iterations=20)[1]
    assert all(info.status == Status.CONVERGED)
    assert (2 * info.last_err / scale[:, 0] ** 2).tolist() == pytest.approx([problem.optimum] * count, rel=1e-7)


@pytest.mark.parametrize("number", [17, 20, 77])
def test_each_element_steps_as_it_would_alone_and_as_python_would(number):
    problem = PROBLEMS[number]
    starts = tensor(problem.start) + 2 * torch.randn(5, len(problem.start), dtype=F64)
    out, info = solve(objective := objective_of(problem, starts), iterations=4)
    alone = torch.cat([solve(objective, {"x": start[None]}, 4)[0]["x"] for start in starts])
    eager = solve(objective_of(problem, starts, native=False), iterations=4)[0]["x"]
    torch.testing.assert_close((alone, eager), (out["x"], out["x"]), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("dtype", [F64, torch.float32])
def test_degenerate_quadratic_programs(dtype):
    """Half of the 30 inequalities pass through one point of the 8 dimensions."""
    matrix, y, normals = (
        torch.randn(8, 10, 8, dtype=F64),
        5 * torch.randn(8, 10, dtype=F64),
        torch.randn(8, 30, 8, dtype=F64),
    )
    ends = (normals @ (torch.rand(8, 8, 1, dtype=F64) - 0.5))[..., 0] + torch.randn(8, 30, dtype=F64).relu()

    def affine(x, a, b):
        return (a @ x[..., None])[..., 0] - b

    objective = vector_problem(
        affine, torch.zeros(8, 8, dtype=dtype), 10, data={"a": matrix.to(dtype), "y": y.to(dtype)}
    )
    constrain(objective, affine, 30, "<=", "faces", [th.Variable(normals.to(dtype)), th.Variable(ends.to(dtype))])
    objective.set_bounds("x", -0.6, 0.6)
    out, info = solve(objective, iterations=20)
    assert all(info.status == Status.CONVERGED) and (info.multipliers["faces"] >= 0).all()
    for found, a, b, n, e in zip(out["x"], *(x.numpy() for x in (matrix, y, normals, ends))):
        faces = scipy.optimize.LinearConstraint(n, ub=e)
        expected = scipy.optimize.minimize(
            lambda x, a=a, b=b: (np.square(a @ x - b).sum() / 200, a.T @ (a @ x - b) / 100),
            np.zeros(8),
            method="SLSQP",
            jac=True,
            bounds=[(-0.6, 0.6)] * 8,
            constraints=faces,
            tol=1e-14,
        )
        assert found.tolist() == pytest.approx(expected.x, abs=1e-6 if dtype is F64 else 1e-3)


@pytest.mark.parametrize(
    ("function", "relation", "bound"),
    [
        (lambda a, b: [(a - 2) ** 2 + b**2 - 1, (a + 2) ** 2 + b**2 - 1], "<=", None),
        (lambda a, b: [a + b - 1, 10 * (a + b - 2)], "==", None),
        (lambda a, b: [a * a + b * b + 1], "==", None),
        (lambda a, b: [a * a + b * b - 9], "==", 1.0),
    ],
)
def test_infeasible_is_said_at_a_stationary_point_of_the_violation(function, relation, bound):
    objective = vector_problem(lambda x: x - 1, 3 * torch.randn(16, 2, dtype=F64), 2)
    constrain(objective, on_columns(function), len(function(0, 0)), relation)
    if bound:
        objective.set_bounds("x", -bound, bound)
    with pytest.warns(RuntimeWarning, match="16 of 16 batch elements cannot be met"):
        out, info = solve(objective, iterations=40)
    x = out["x"].clone().requires_grad_()
    values = on_columns(function)(x)
    (slope,) = torch.autograd.grad((values.relu() if relation == "<=" else values).square().sum(), x)
    projected = (x - slope).clamp(-bound, bound) - x if bound else slope
    assert all(info.status == Status.INFEASIBLE) and projected.abs().max() < 1e-4


def test_the_edge_of_a_hinge_is_approached_from_outside():
    goal = tensor([[3.0, 0.5]]).requires_grad_()
    objective = vector_problem(lambda x, goal: x - goal, [[0.0, 5.0]], 2, data={"goal": goal})
    constrain(objective, lambda x: (x - 1).relu(), 2, "<=", "hinge")
    out, info = th.TheseusLayer(th.LevenbergMarquardt(objective))()
    assert info.status[0] is Status.CONVERGED
    found = out["x"], info.multipliers["hinge"], torch.autograd.grad(out["x"].sum(), goal)[0]
    torch.testing.assert_close(torch.cat(found), tensor([[1, 0.5], [2, 0], [0, 1]]), rtol=0, atol=1e-5)


HINGES = {  # Each with the projection on the set where it is zero.
    "above": (lambda x: (x - 0.3).relu(), lambda x: x.clamp(max=0.3)),
    "below": (lambda x: (x - 0.3).clamp(max=0), lambda x: x.clamp(min=0.3)),
    "band": (torch.nn.Softshrink(0.5), lambda x: x.clamp(-0.5, 0.5)),
    "ball": (lambda x: (x.norm(dim=1, keepdim=True) - 1).relu(), lambda x: x.renorm(2, 0, 1)),
}


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize(("hinge", "projection"), HINGES.values(), ids=HINGES)
def test_a_hinge_that_equals_zero_does_not_hold_a_point_on_its_edge(hinge, projection, native):
    goal, start = torch.randn(2, 30, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    objective = vector_problem(lambda x, goal: x - goal, 2 * start, 3, data={"goal": goal}, native=native)
    constrain(objective, hinge, hinge(goal).shape[1], "==")
    layer = torch.no_grad()(th.TheseusLayer(th.LevenbergMarquardt(objective)))
    for target in (goal, goal.roll(1, 0)):  # The second solve starts on the edges where the first has ended.
        out, info = layer({"goal": target})
        assert set(info.status) == {Status.CONVERGED}
        torch.testing.assert_close(out["x"], projection(target), rtol=0, atol=1e-6)


def test_a_smooth_equality_that_starts_flat_is_not_taken_for_a_hinge():
    goal = torch.randn(30, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    objective = vector_problem(lambda x, goal: x - goal, torch.zeros_like(goal), 2, data={"goal": goal})
    constrain(objective, lambda x: x[:, :1] * x[:, 1:], 1, "==")
    out, info = solve(objective, iterations=30)
    assert set(info.status) == {Status.CONVERGED}
    on_an_axis = goal * (out["x"].abs() == out["x"].abs().amax(1, keepdim=True))
    torch.testing.assert_close(out["x"], on_an_axis, rtol=0, atol=1e-4)


def test_an_infinite_limit_always_holds():
    objective = vector_problem(lambda x: x - 3, [[0.0, 0.0]], 2)
    constrain(objective, lambda x, top: x - top, 2, "<=", aux=[th.Variable(tensor([[1, np.inf]]))])
    out, info = solve(objective)
    assert info.status[0] is Status.CONVERGED and out["x"][0].tolist() == pytest.approx([1, 3])


def test_a_start_at_the_centre_of_a_circle_is_not_infeasible():
    objective = vector_problem(lambda x: x - 1, [[0.0, 0.0]], 2)
    constrain(objective, lambda x: x.square().sum(1, True) - 8, 1)
    assert solve(objective, iterations=20)[0]["x"][0].tolist() == pytest.approx([2, 2])


def test_a_step_to_where_a_constraint_has_no_derivative_is_taken_back():
    objective = vector_problem(lambda x: x - tensor([[-1.0, 0.3]]), [[4.0, 2.0]], 2)
    constrain(objective, lambda x: x[:, :1].sqrt() - x[:, 1:], 1)
    objective.set_bounds("x", lower=[0, -9])
    root = max(np.roots([2, 0, 3, -0.3]).real)  # Of the derivative of (b² + 1)² + (b − 0.3)².
    assert solve(objective)[0]["x"][0].tolist() == pytest.approx([root**2, root])


@pytest.mark.parametrize(("steps", "weight", "dtype"), [(30, 0, F64), (300, 1e-6, F64), (300, 1e-3, torch.float32)])
def test_a_long_chain_of_constraints_on_soft_unknowns(steps, weight, dtype):
    """From rest to rest over a unit distance in unit time, the least mean of u²/2 is 6/(1 − 1/steps²)."""
    info = solve(double_integrator(steps, weight, dtype), iterations=10)[1]
    assert info.status[0] is Status.CONVERGED
    assert info.last_err.item() / steps == pytest.approx(6 / (1 - steps**-2), rel=1e-9 if dtype is F64 else 1e-4)


def test_linear_control_takes_one_factorisation_and_equals_riccati(monkeypatch):
    a, b = torch.eye(3, dtype=F64) + 0.2 * torch.randn(3, 3, dtype=F64), torch.randn(3, 2, dtype=F64)
    q, first = (0.5 + torch.rand(4, 3, dtype=F64)).requires_grad_(), torch.randn(4, 1, 3, dtype=F64)
    x = th.Array(th.Vector, torch.cat([first, first.new_zeros(4, 15, 3)], dim=1), "x")
    u, objective = th.Array(th.Vector, first.new_zeros(4, 15, 2), "u"), th.Objective(dtype=F64, native=False)
    objective.add(th.Difference(x[1:], th.Vector(3, dtype=F64), th.DiagonalCostWeight(th.Variable(q))))
    objective.add(th.Difference(u, th.Vector(2, dtype=F64), th.ScaleCostWeight(1.0)))

    def dynamics(optim_vars, aux_vars):
        return optim_vars[0].tensor @ a.T + optim_vars[1].tensor @ b.T - optim_vars[2].tensor

    objective.add_constraint(th.AutoDiffCostFunction([x[:-1], u, x[1:]], dynamics, 3))
    objective.fix(x[0])
    calls, original = [], Solver.factor_sum
    monkeypatch.setattr(Solver, "factor_sum", lambda *arguments: calls.append(1) or original(*arguments))
    out, info = th.TheseusLayer(th.GaussNewton(objective))()
    assert all(info.status == Status.CONVERGED) and len(calls) == 2  # The other is for the gradient.

    value = weight = torch.diag_embed(q**2)
    for _ in range(15):
        gain = torch.linalg.solve(torch.eye(2, dtype=F64) + b.T @ value @ b, b.T @ value @ a)
        value = weight + a.T @ value @ (a - b @ gain)
    both = out["u"][:, 0], -(gain @ first.mT)[..., 0]
    torch.testing.assert_close(*[(force, torch.autograd.grad(force.square().sum(), q)) for force in both])


@pytest.mark.parametrize("anchored", [True, False])
def test_a_distance_between_poses(anchored):
    objective = Graph(th.SE3, n=12, batch=3).objective(anchored=anchored)
    poses = objective.optim_vars["poses"]

    def apart(optim_vars, aux_vars):
        return (optim_vars[0].tensor[..., 3] - optim_vars[1].tensor[..., 3]).square().sum(1, True) - 1

    objective.add_constraint(th.AutoDiffCostFunction([poses[1], poses[5]], apart, 1, name="apart"))
    out, info = solve(objective, iterations=20)
    assert all(info.status == Status.CONVERGED)
    graph, step = Graph(th.SE3, n=12, batch=3), torch.zeros(3, 12, 6, dtype=F64, requires_grad=True)
    moved = graph.moved(out["poses"], step)
    gap = (moved[:, 1, :, 3] - moved[:, 5, :, 3]).square().sum(1) - 1
    lagrangian = objective.error_metric({"poses": moved}) + info.multipliers["apart"].flatten() * gap
    assert gap.abs().max() < 1e-8 and torch.autograd.grad(lagrangian.sum(), step)[0].abs().max() < 1e-5


def test_a_swing_up_stays_at_its_optimum_and_warm_steps_are_short():
    controller, states = cart_pole.Controller(cart_pole.EXPERT), cart_pole.hanging(4)
    with torch.no_grad():
        plan, cold = controller(cart_pole.straight_line(states))
        assert all(cold.status == Status.CONVERGED) and (plan["u"].abs() == cart_pole.FORCE).any()
        for multipliers in (None, cold.multipliers):
            again, info = controller(plan, multipliers)
            assert all(info.status == Status.CONVERGED) and info.iterations.max() <= 2
            torch.testing.assert_close(again, plan, rtol=0, atol=1e-6)
    last, iterations = cart_pole.closed_loop(controller, states)
    assert (last - cart_pole.GOAL).abs().max() < 0.2 and iterations[
        1:
    ].double().mean() <= cold.iterations.double().mean() / 3


def test_starting_multipliers_are_used_and_checked():
    """From a point of the unit circle near (1, 0), only the right multiplier gives Newton's step there."""
    start = {"x": tensor([[np.cos(0.01), np.sin(0.01)]])}
    objective = vector_problem(lambda x: x - tensor([[5.0, 0.0]]), start["x"], 2)
    constrain(objective, lambda x: x.square().sum(1, True) - 1, 1, name="circle")
    errors = [solve(objective, start, 1, multipliers={"circle": y})[0]["x"][0, 1].abs() for y in (0.0, tensor([[2.0]]))]
    assert errors[0] > 1e-3 > 1e-5 > errors[1]
    with pytest.raises(ValueError, match="'square', which is not among"):
        solve(objective, multipliers={"square": 1.0})
    with pytest.raises(ValueError, match=r"of 'circle' must have shape \(1, 1\), not \(3,\)"):
        solve(objective, multipliers={"circle": torch.ones(3)})


class OwnSolver(th.LinearSolver):
    calls = 0

    def solve(self, **options):
        self.calls += 1
        return torch.linalg.solve(self.linearization.AtA, self.linearization.Atb)[..., 0]


class HalfSteps(th.GaussNewton):
    def compute_delta(self, **options):
        return super().compute_delta(**options) / 2


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (th.Dogleg, {}),
        (HalfSteps, {}),
        (th.GaussNewton, {"step_size": 0.7}),
        (th.GaussNewton, {"variable_damping": {"x": 0.3}}),
        (th.GaussNewton, {"step_callback": lambda step, iteration: 0.8 * step}),
        (th.GaussNewton, {"end_iter_callback": lambda *arguments: None, "track_err_history": True}),
        *[
            (lambda objective, solver=solver, **options: th.LevenbergMarquardt(objective, solver, **options), {})
            for solver in (OwnSolver, th.LUDenseSolver, th.ConjugateGradientSolver, th.BlockCholeskySolver)
        ],
    ],
)
def test_other_optimizers_solvers_and_hooks(optimizer, options):
    problem = PROBLEMS[65]
    info = solve(objective_of(problem, [problem.start]), optimizer=optimizer, **options)[1]
    assert info.status[0] is Status.CONVERGED and 2 * info.last_err.item() == pytest.approx(problem.optimum)


def test_each_element_has_its_own_constraints():
    x, index = th.Array(th.Vector, torch.zeros(2, 3, 1, dtype=F64), "x"), th.Index(torch.tensor([[0, 2], [-1, 1]]), "i")
    objective = th.Objective(dtype=F64)
    objective.add(th.Difference(x, th.Vector(tensor=tensor([[3.0]])), th.ScaleCostWeight(1.0)))
    cap = th.AutoDiffCostFunction([x[index]], lambda optim_vars, aux_vars: optim_vars[0].tensor ** 2 - 1, 1, name="cap")
    objective.add_constraint(cap, "<=")
    out, info = solve(objective)
    torch.testing.assert_close(out["x"][..., 0], tensor([[1, 3, 1], [3, 1, 3]]))
    torch.testing.assert_close(info.multipliers["cap"][..., 0], tensor([[1, 1], [0, 1]]))


def test_a_shallow_cost_on_a_curved_constraint():
    """The circle's curvature nearly cancels the cost's. Good steps raise the cost, and JᵀJ takes only tiny ones."""
    angles = torch.linspace(0.2, 3, 8, dtype=F64)
    nearest = torch.stack([angles.cos(), angles.sin()], dim=1)
    objective = vector_problem(lambda x, y: x - y, [[1.0, 0.0]], 2, data={"y": 0.03 * nearest})
    constrain(objective, lambda x: x.square().sum(1, True) - 1, 1)
    torch.testing.assert_close(solve(objective, iterations=30)[0]["x"], nearest, rtol=0, atol=1e-6)


def test_a_hanging_chain_equals_slsqp():
    """No cost resists a sideways move, so only the links' tension gives that any curvature."""
    links, batch = 20, 6
    along = torch.linspace(0, 1, links + 1, dtype=F64)
    start = torch.stack([1.4 * along, -0.3 * (torch.pi * along).sin()], dim=1)
    pulls = 0.1 * torch.randn(batch, links + 1, 1, dtype=F64) - 2
    lengths = 0.1 + 0.01 * torch.randn(batch, links, 1, dtype=F64)

    def height(x, pull):
        return x[0].tensor[:, 1:] - pull[0].tensor

    def stretch(x, length):
        return (x[0].tensor - x[1].tensor).norm(dim=1, keepdim=True) - length[0].tensor

    x, objective = th.Array(th.Vector, start.repeat(batch, 1, 1)), th.Objective(F64)
    objective.add(th.AutoDiffCostFunction([x], height, 1, aux_vars=[th.Array(th.Variable, pulls)]))
    objective.add_constraint(
        th.AutoDiffCostFunction([x[:-1], x[1:]], stretch, 1, aux_vars=[th.Array(th.Variable, lengths)])
    )
    objective.fix(x[[0, links]])
    info = solve(objective, iterations=200)[1]
    assert all(info.status == Status.CONVERGED)

    def whole(inner):
        return np.vstack([start[0], inner.reshape(-1, 2), start[-1]])

    for cost, pull, length in zip(info.last_err, pulls[..., 0].numpy(), lengths[..., 0].numpy()):
        expected = scipy.optimize.minimize(
            lambda z, pull=pull: np.square(whole(z)[:, 1] - pull).sum() / 2,
            start[1:-1].flatten(),
            method="SLSQP",
            constraints={"type": "eq", "fun": lambda z, own=length: np.hypot(*np.diff(whole(z), axis=0).T) - own},
            options={"maxiter": 500, "ftol": 1e-10},
        )
        assert cost.item() == pytest.approx(expected.fun, rel=1e-7)


@pytest.mark.parametrize("origin", [0, 1e4, 5e6])
def test_a_free_triangle_with_one_side_held_converges_wherever_it_lies(origin):
    def sides(x):
        corners = x[0].tensor.view(-1, 3, 2)
        return (corners - corners.roll(1, 1)).norm(dim=2)

    torch.manual_seed(0)
    x, measured = th.Vector(tensor=origin + torch.randn(20, 6, dtype=F64)), 2 + 0.1 * torch.randn(20, 3, dtype=F64)
    objective = th.Objective(dtype=F64)
    objective.add(th.AutoDiffCostFunction([x], lambda x, a: sides(x) - a[0].tensor, 3, None, [th.Variable(measured)]))
    objective.add_constraint(th.AutoDiffCostFunction([x], lambda x, _: sides(x)[:, :1] - 2, 1))
    info = th.LevenbergMarquardt(objective).optimize()
    assert (info.converged_iter > 0).all() and info.iterations.max() < 30
    torch.testing.assert_close(info.last_err, (measured[:, 0] - 2).square() / 2, rtol=0, atol=1e-8)


def test_a_fixed_value_in_another_unit_does_not_end_a_float32_solve():
    """Ohms and farads: a known resistor before an RC element, and a limit on the time constant that never binds."""
    frequencies, truth = torch.logspace(2, 6, 30), torch.tensor([[1e3, 1.3e5, 0.7e-9]])

    def impedance(p):
        phase = frequencies * p[:, 1:2] * p[:, 2:]
        return torch.cat([p[:, :1] + p[:, 1:2] / (1 + phase**2), -p[:, 1:2] * phase / (1 + phase**2)], 1) / 300

    objective = vector_problem(lambda p: impedance(p) - impedance(truth), torch.tensor([[1e3, 1e5, 1e-9]]), 60)
    objective.fix(x := objective.optim_vars["x"], [0])
    objective.add_constraint(th.AutoDiffCostFunction([x], lambda p, _: p[0].tensor[:, 1:].prod(1, True) - 1, 1), "<=")
    th.LevenbergMarquardt(objective).optimize()
    torch.testing.assert_close(x.tensor, truth, rtol=1e-4, atol=0)


@pytest.mark.parametrize("angle", [torch.pi, 1e-8])
def test_a_constraint_that_is_flat_in_the_unknowns_with_a_cost_freezes_no_other(angle):
    def costs(x):
        return torch.cat([x[:, :1] - angle, x[:, 1:2] - 5], 1)

    def constraints(x, _):
        t, z, p, q = x[0].tensor.split(1, 1)
        return torch.cat([p + q - t.cos(), z - p], 1)

    objective = vector_problem(costs, [[angle, 0, 0.3, 0.2]], 2)
    objective.add_constraint(th.AutoDiffCostFunction([objective.optim_vars["x"]], constraints, 2))
    info = th.LevenbergMarquardt(objective).optimize()
    assert 0 < info.converged_iter < 5 and info.last_err < 1e-20
