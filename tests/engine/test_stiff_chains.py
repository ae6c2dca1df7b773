"""Stiff costs between poses, and soft ones that place them. In float32 the stiff residuals are all rounding error."""

import warnings

import pytest
import torch

import solver as th
from solver.lie import se2
from tests.problems import F64, TIGHT, Graph, vector_problem

F32 = torch.float32


def chain(dtype, count, every, origin, weight):
    """The data are the same in both dtypes."""
    noise = torch.randn(1, count, 2, dtype=F64, generator=torch.Generator().manual_seed(0))
    path = se2.exp(torch.arange(count, dtype=F64)[None, :, None] * torch.tensor([1, 0, 0.02], dtype=F64))
    odometry = se2.between(path[:, :-1], path[:, 1:]).float().to(dtype)
    path[..., :2] += origin
    fixes = (path[..., :2] + noise)[:, ::every].float().to(dtype)
    x, objective = th.Array(th.SE2, path.float().to(dtype), "x"), th.Objective(dtype)
    objective.add(th.Between(x[:-1], x[1:], th.Array(th.SE2, odometry), th.ScaleCostWeight(weight)))
    objective.add(th.eb.PositionFix(x[::every], th.Array(th.Point2, fixes)))
    return objective


@pytest.mark.parametrize(("count", "origin", "weight"), [(200, 3e3, 1e3), (1000, 1e3, 1e3), (1000, 1e4, 1e2)])
def test_round_off_hides_no_soft_mode(count, origin, weight):
    with torch.no_grad():
        (narrow, info), (wide, _) = [
            th.TheseusLayer(th.LevenbergMarquardt(chain(dtype, count, count // 10, origin, weight)))()
            for dtype in (F32, F64)
        ]
    assert info.status[0].name == "CONVERGED" and (narrow["x"] - wide["x"]).abs().max() < 0.1  # The fixes err by 1.


def tied_points(weight, batch=8, count=20):
    """Points with stiff links and soft fixes, and a start that meets the links 3 away. The problem is linear."""
    torch.manual_seed(0)
    steps, identity = torch.randn(batch, count, 2), torch.eye(count, dtype=F64)
    links, path = steps[:, 1:], (100 + steps.double().cumsum(1)).float()
    fixes = path + torch.randn_like(path)
    x, objective = th.Array(th.Point2, path + 3, "x"), th.Objective(F32)
    objective.add(th.Between(x[:-1], x[1:], th.Array(th.Point2, links), th.ScaleCostWeight(weight)))
    objective.add(th.Difference(x, th.Array(th.Point2, fixes), th.ScaleCostWeight(1.0)))
    matrix = torch.cat([weight * identity.diff(dim=0), identity])
    return objective, torch.linalg.pinv(matrix) @ torch.cat([weight * links.double(), fixes.double()], 1)


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (th.Dogleg, {}),
        (th.Dogleg, {"trust_region_init": 1e-3}),
        (th.GaussNewton, {"step_size": 0.5}),
        (th.GaussNewton, {"variable_damping": {"x": 1.0}}),
        (th.LevenbergMarquardt, {"damping": 1e3}),
        (th.LevenbergMarquardt, {"step_size": 0.5}),
        (th.LevenbergMarquardt, {"adaptive_damping": True, "damping": 1e3}),
        (th.LevenbergMarquardt, {"adaptive_damping": False, "damping": 1.0}),
    ],
)
def test_a_step_that_was_kept_short_shows_no_round_off(optimizer, options):
    objective, best = tied_points(1e5)
    values, info = th.TheseusLayer(optimizer(objective, max_iterations=40))(None, options)
    assert {status.name for status in info.status} == {"CONVERGED"} and (values["x"] - best).abs().max() < 0.01


def test_a_learned_step_size_of_one_stops_where_the_number_does():
    """The baseline is a constant of the residual, so its round-off is not in the Jacobian."""
    t = torch.linspace(0, 4, 30)
    data = {"y": 300 + (-t).exp() + 1e-3 * torch.randn(200, 30)}

    def iterations(step_size):
        objective = vector_problem(
            lambda p, y: 300 + p[:, :1] * (-p[:, 1:] * t).exp() - y, torch.ones(1, 2), 30, data=data
        )
        return th.TheseusLayer(th.GaussNewton(objective))(None, {"step_size": step_size})[1].iterations

    assert torch.equal(iterations(torch.tensor(1.0)), iterations(1.0))


def test_a_soft_mode_that_the_factor_pins_is_not_called_converged():
    """The stiff row leaves the soft one a pivot as small as a gauge's. Both can be met."""

    def residual(x, target):
        return torch.cat([1e6 * (1.3 * x[:, :1] - x[:, 1:]) + 0.01, x[:, :1] - target], 1)

    torch.manual_seed(0)
    targets = 10 + torch.rand(100, 1)
    objective = vector_problem(residual, 10 + torch.rand(100, 2), 2, data={"target": targets})
    values, info = th.TheseusLayer(th.LevenbergMarquardt(objective))()
    converged = torch.tensor([status.name == "CONVERGED" for status in info.status])
    assert not (converged & ((values["x"][:, :1] - targets).abs() > 0.01)[:, 0]).any()


@pytest.mark.parametrize("seed", [0, 1])
def test_the_implicit_gradient_of_a_float32_flight(seed):
    """Inertial costs between 30 states, and fixes that err by a metre. The reference is a central difference."""
    torch.manual_seed(seed)
    rates, forces = (x.expand(1, 29, 50, 3) for x in torch.randn(2, 1, 29, 1, 3))
    samples, states = (0.3 * rates, forces + torch.tensor([0, 0, 9.81])), [(th.SE3(), th.Vector(3))]
    for k in range(29):
        states.append(th.eb.preintegrate(*(x[:, k] for x in samples), 0.01, 2e-4, 2e-3).predict(*states[-1]))
    poses, velocities = (torch.stack([x.tensor for x in column], 1) for column in zip(*states))
    poses = th.lie.se3.normalize(poses.double())
    fixes, weights = poses[..., 3].float() + torch.randn(1, 30, 3), torch.randn_like(poses)

    def loss(fixes, **options):
        dtype, objective = fixes.dtype, th.Objective(fixes.dtype)
        x, v = th.Array(th.SE3, poses.to(dtype), "x"), th.Array(th.Vector, velocities.to(dtype))
        bias, motion = th.Vector(6, dtype=dtype), th.eb.preintegrate(*(y.to(dtype) for y in samples), 0.01, 2e-4, 2e-3)
        objective.add(th.eb.InertialMotion(x[:-1], v[:-1], x[1:], v[1:], bias, motion))
        objective.add(th.eb.PositionFix(x, th.Array(th.Point3, fixes)))
        objective.add(th.Difference(bias, bias.copy(), th.ScaleCostWeight(30.0)))
        objective.add(th.Difference(x[:1], th.Array(th.SE3, x.tensor[:, :1]), th.ScaleCostWeight(10.0)))
        layer = th.TheseusLayer(th.LevenbergMarquardt(objective, max_iterations=100, **options))
        return (layer(None, {"backward_mode": "implicit"})[0]["x"] * weights).sum()

    (gradient,) = torch.autograd.grad(loss(fixes.requires_grad_()), fixes)
    step = 1e-3 * torch.randn(1, 30, 3, dtype=F64)
    up, down = (loss(fixes.detach() + sign * step, rel_err_tolerance=1e-14) for sign in (1, -1))
    assert ((gradient * step).sum() - (up - down) / 2).abs() < 1e-3 * 1e-3 * gradient.norm()


def error_in_the_bearings_gradient(residual, start, targets, bearing, **data):
    """For a solution whose `bearing` is that of its target: the relative error of each element's implicit gradient."""
    targets = targets.clone().requires_grad_()
    objective = vector_problem(residual, start, residual(start, targets, **data).shape[1], data={"t": targets, **data})
    layer = th.TheseusLayer(th.LevenbergMarquardt(objective, max_iterations=200))
    x = layer(None, {"backward_mode": "implicit"})[0]["x"]
    found, exact = (torch.autograd.grad(y.sum(), targets)[0] for y in (bearing(x), angle(targets)))
    return (found - exact).norm(dim=1) / exact.norm(dim=1)


def angle(points):
    return torch.atan2(points[:, 1], points[:, 0])


def unit(angles):
    return torch.stack([angles.cos(), angles.sin()], 1)


def on_a_circle(x, target, weight):
    return torch.cat([weight * (x.square().sum(1, keepdim=True) - 1), x - target], 1)


@pytest.mark.parametrize(("weight", "spread"), [(1e3, 1), (1e4, 1), (1e3, 0.01)])
def test_the_implicit_gradient_along_a_stiff_curve(weight, spread):
    """At small angles the stiff direction is an axis, and no pivot is small."""
    torch.manual_seed(0)
    angles, weights = spread * torch.rand(50), torch.full((50, 1), weight)
    start, targets = unit(angles + 1e-3 * torch.randn(50)), unit(angles) * (0.7 + torch.rand(50, 1))
    assert error_in_the_bearings_gradient(on_a_circle, start, targets, angle, weight=weights).max() < 0.01


def test_a_soft_look_up_does_not_stop_the_refinement():
    """The look-up's cost stays in float32, so its rounding decides the sign of a tiny gain."""
    torch.manual_seed(0)
    table, places = 0.1 * torch.randn(3000, 2), torch.rand(100, 1)
    targets = (unit(torch.rand(100)) * (0.7 + torch.rand(100, 1))).requires_grad_()
    exact = angle(targets - table[(places[:, 0] * 1024).long()])

    def offset(unknowns, known):
        return unknowns[0].tensor - known[0].tensor + table[(known[1].tensor[:, 0] * 1024).long()]

    objective = vector_problem(lambda x: 1e3 * (x.square().sum(1, keepdim=True) - 1), unit(exact.detach()), 1)
    known = [th.Variable(targets), th.Variable(places)]
    objective.add(th.AutoDiffCostFunction([objective.optim_vars["x"]], offset, 2, aux_vars=known))
    x = th.TheseusLayer(th.LevenbergMarquardt(objective, max_iterations=100))(None, {"backward_mode": "implicit"})[0][
        "x"
    ]
    torch.testing.assert_close(
        *[torch.autograd.grad(y.sum(), targets)[0] for y in (angle(x), exact)], atol=0.01, rtol=0
    )


def test_refinement_takes_no_step_where_gauss_newton_diverges():
    """With targets at a distance of 10, its step multiplies the solution's error by 9."""
    torch.manual_seed(0)
    angles = torch.rand(50)
    start, targets = angles[:, None] + 2e-5, 10 * unit(angles)
    goals = targets.clone().requires_grad_()
    objective = vector_problem(lambda x, goal: unit(x[:, 0]) - goal, start, 2, data={"goal": goals})
    x = th.TheseusLayer(th.LevenbergMarquardt(objective, max_iterations=0))(None, {"backward_mode": "implicit"})[0]["x"]
    found, exact = (torch.autograd.grad(y.sum(), goals)[0] for y in (x, angle(goals)))
    assert ((found - exact).norm(dim=1) / exact.norm(dim=1)).max() < 3 * 2e-5


def test_a_stiff_neighbour_changes_no_gradient():
    torch.manual_seed(0)
    angles, weights = torch.rand(8), torch.tensor([[30.0], [1e3]]).repeat(4, 1)
    start, targets = unit(angles + 1e-3 * torch.randn(8)), unit(angles) * (0.7 + torch.rand(8, 1))

    def errors(rows):
        return error_in_the_bearings_gradient(on_a_circle, start[rows], targets[rows], angle, weight=weights[rows])

    torch.testing.assert_close(errors(slice(None)), torch.cat([errors([k]) for k in range(8)]), atol=1e-6, rtol=0)


def test_a_weak_prior_spoils_no_gradient_of_a_relative_pose():
    """Refining slides the graph far along its soft mode. The reference is a central difference, with a firm prior."""
    graph = Graph(th.SE2, n=15, batch=12, noise=0.03)
    direction, along = graph.noise(len(graph.first), 1.0), torch.zeros(12, 1, 1, dtype=F64, requires_grad=True)

    def span(along, dtype, weight, **options):
        x, objective = th.Array(th.SE2, graph.start.to(dtype), "x"), th.Objective(dtype)
        measured = th.Array(th.SE2, graph.moved(graph.measured, along * direction).to(dtype))
        objective.add(th.Between(x[graph.first], x[graph.second], measured, th.ScaleCostWeight(1.0)))
        objective.add(th.Difference(x[0], th.SE2(tensor=x.tensor[:, 0]), th.ScaleCostWeight(weight)))
        poses = th.TheseusLayer(th.LevenbergMarquardt(objective, **options))(None, {"backward_mode": "implicit"})[0][
            "x"
        ]
        return se2.between(poses[:, 1], poses[:, 8])[:, 0]

    (gradient,) = torch.autograd.grad(span(along, F32, 1e-4).sum(), along)
    up, down = (span(along.detach() + h, F64, 1.0, **TIGHT) for h in (1e-4, -1e-4))
    torch.testing.assert_close(gradient.flatten(), (up - down) / 2e-4, atol=0.01, rtol=0)


def test_the_implicit_gradient_of_a_float32_arm_that_cannot_reach():
    """The stretched arm points at its target. J loses rank there, so the Gauss-Newton step is huge."""
    torch.manual_seed(0)
    angles = torch.rand(50)
    start, targets = torch.stack([angles - 0.2, 0 * angles + 0.5], 1), unit(angles) * (2.2 + torch.rand(50, 1))

    def residual(joints, target):
        return unit(joints[:, 0]) + unit(joints.sum(1)) - target

    assert error_in_the_bearings_gradient(residual, start, targets, lambda joints: joints[:, 0]).max() < 0.02


@pytest.mark.parametrize("dtype", [F32, F64])
def test_conjugate_gradients_give_no_covariance_without_an_anchor(dtype):
    torch.manual_seed(0)
    x, objective = th.Array(th.Point2, torch.randn(1, 10, 2, dtype=dtype)), th.Objective(dtype)
    steps, weight = th.Array(th.Point2, torch.randn(1, 9, 2, dtype=dtype)), th.DiagonalCostWeight([[1.3, 0.7]])
    objective.add(th.Between(x[:-1], x[1:], steps, weight))
    with pytest.raises(RuntimeError, match="has no covariance"):
        th.LevenbergMarquardt(objective, th.ConjugateGradientSolver).covariance(x[:1])


def test_conjugate_gradients_say_when_a_gauge_makes_their_gradient_approximate():
    graph, gradients = Graph(th.SE3, n=12, batch=1, noise=0.05), []
    measured, weight = graph.measured.requires_grad_(), th.ScaleCostWeight(1.0)

    def gradient(solver):
        x, objective = th.Array(th.SE3, graph.start, "x"), th.Objective(F64)
        objective.add(th.Between(x[graph.first], x[graph.second], th.Array(th.SE3, measured), weight))
        x = th.TheseusLayer(th.LevenbergMarquardt(objective, solver))(None, {"backward_mode": "implicit"})[0]["x"]
        gradients.append(torch.autograd.grad(th.lie.se3.between(x[:, :1], x).sum(), measured)[0])

    gradient(th.BlockCholeskySolver)
    with pytest.warns(UserWarning, match="is approximate"):
        gradient(th.ConjugateGradientSolver)
    assert (gradients[1] - gradients[0]).norm() < 0.1 * gradients[0].norm()


@pytest.mark.parametrize("optimizer", [th.GaussNewton, th.LevenbergMarquardt])
@pytest.mark.parametrize("steps", [2, 5, 30])
def test_a_float32_tracker_with_uneven_steps(optimizer, steps):
    """At a constant velocity, short steps are stiff. Their digits are lost over several pivots, none of them small."""
    batch, dt = 200, 0.005 + 0.195 * torch.rand(200, steps, 1, dtype=torch.float64)
    dt[:, 1::2], seen = 0.01, torch.randn(batch, steps, 1)
    noise = torch.cat([dt**3 / 6, dt**2 / 4, dt**2 / 4, dt / 2], dim=2).unflatten(2, (2, 2))
    roots, dt = torch.linalg.cholesky(noise).inverse().float(), dt.float()

    def moved(x, following, dt):
        return following - torch.cat([x[..., :1] + dt * x[..., 1:], x[..., 1:]], dim=-1)

    def residuals(x, roots, dt, seen):
        whitened = roots @ moved(x[:-1], x[1:], dt)[..., None]
        return torch.cat([0.1 * x[0], whitened.flatten(), (x[1:, :1] - seen).flatten()])

    x, objective = th.Array(th.Vector, torch.zeros(batch, steps + 1, 2), "x"), th.Objective()
    weight, durations, fixes = (th.Array(th.Variable, data) for data in (roots, dt, seen))
    objective.add(th.Difference(x[0], th.Vector(2), th.ScaleCostWeight(0.1)))
    links, weight = [x[:-1], x[1:]], th.MatrixCostWeight(weight)
    objective.add(
        th.AutoDiffCostFunction(links, lambda v, a: moved(*[t.tensor for t in v + a]), 2, weight, [durations])
    )
    objective.add(th.AutoDiffCostFunction([x[1:]], lambda v, a: v[0].tensor[:, :1] - a[0].tensor, 1, aux_vars=[fixes]))
    out, info = th.TheseusLayer(optimizer(objective))()
    wide = [data.double() for data in (torch.zeros(batch, steps + 1, 2), roots, dt, seen)]
    matrix, offset = torch.vmap(torch.func.jacrev(residuals))(*wide).flatten(2), torch.vmap(residuals)(*wide)
    expected = torch.linalg.lstsq(matrix, -offset[..., None], driver="gels").solution
    assert set(info.status) == {th.NonlinearOptimizerStatus.CONVERGED}
    torch.testing.assert_close(out["x"].double(), expected.view(batch, -1, 2), rtol=0, atol=5e-3)


def smoothed(y, order, weight):
    """Whittaker's smoother of (n,) samples: its unknowns and its objective."""
    x, objective = th.Array(th.Vector, y.new_zeros(1, len(y), 1), "x"), th.Objective(dtype=y.dtype)
    objective.add(th.Difference(x, th.Array(th.Vector, y[None, :, None]), th.ScaleCostWeight(1.0)))

    def difference(optim_vars, aux_vars):
        return torch.cat([v.tensor for v in optim_vars], dim=1).diff(order)

    neighbours = [x[k : len(y) - order + k] for k in range(order + 1)]
    objective.add(th.AutoDiffCostFunction(neighbours, difference, 1, th.ScaleCostWeight(weight)))
    return x, objective


@pytest.mark.parametrize("optimizer", [th.GaussNewton, th.LevenbergMarquardt, th.Dogleg])
@pytest.mark.parametrize(("dtype", "weight"), [(torch.float32, 3e3), (torch.float64, 1e5)])
@pytest.mark.parametrize("count", [4, 40])
def test_one_held_bound_does_not_pin_a_chain(optimizer, dtype, weight, count):
    """The start is on the bound, and the data pull some coordinates against it. The chain is as good as rigid."""
    y = torch.randn(count, dtype=dtype)
    x, objective = smoothed(y - y.mean() + 0.3, 1, weight)
    objective.set_bounds(x, lower=0)
    assert optimizer(objective).optimize().status[0] is th.NonlinearOptimizerStatus.CONVERGED
    assert x.tensor.flatten().tolist() == pytest.approx([0.3] * count, abs=1e-3)


def test_a_step_that_float32_loses_leaves_no_nan_in_the_gradient():
    """Smoothing keeps the sum of the samples."""
    y = (torch.linspace(0, 6, 2000).sin() + 0.1 * torch.randn(2000)).requires_grad_()
    weight = torch.tensor(1e3, requires_grad=True)
    th.TheseusLayer(th.GaussNewton(smoothed(y, 3, weight)[1]))()[0]["x"].sum().backward()
    torch.testing.assert_close(y.grad, torch.ones(2000), rtol=0, atol=1e-2)
    assert weight.grad.item() == pytest.approx(0, abs=1e-2)


@pytest.mark.parametrize("online", [False, True])
def test_a_covariance_that_has_lost_its_digits_is_reported(online):
    """A smoother this stiff fits a parabola, whose variances are the diagonal of its projection."""
    count, outcomes = 60, set()
    expected = torch.linalg.qr(torch.vander(torch.linspace(-1, 1, count, dtype=F64), 3))[0].square().sum(1)
    for weight in torch.logspace(5, 7, 21).tolist():
        x, objective = smoothed(torch.zeros(count, dtype=F64), 3, weight)
        if online:
            (source := th.Smoother(dtype=F64)).update(objective)
        else:
            source = th.LevenbergMarquardt(objective)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            try:
                torch.testing.assert_close(source.covariance(x).flatten(), expected, rtol=1e-2, atol=0)
                outcomes.add("right")
            except (RuntimeWarning, RuntimeError) as report:
                outcomes.add(str(report).split()[0])
    assert {"right", "Round-off"} <= outcomes


@pytest.mark.parametrize("weight", [1e4, 3e4])
def test_round_off_in_a_map_s_frame_gives_a_stiff_cost_no_curvature(weight):
    """A point is held on a sphere, and drawn to d. It comes to rest along d, at (w² + ‖d‖) / (w² + 1)."""
    torch.manual_seed(0)
    outwards, origin = torch.nn.functional.normalize(torch.randn(20, 3, dtype=F64)), 5e6
    target = (1.5 * outwards).requires_grad_()

    def residual(x, d):
        return torch.cat([weight * ((x - origin).norm(dim=1, keepdim=True) - 1), x - origin - d], 1)

    layer = th.TheseusLayer(th.LevenbergMarquardt(vector_problem(residual, origin + outwards, 4, data={"d": target})))
    found, length = layer({}, {"backward_mode": "implicit"})[0]["x"], target.norm(dim=1, keepdim=True)
    expected = target / length * (weight**2 + length) / (weight**2 + 1)
    torch.testing.assert_close(
        *[torch.autograd.grad(x[:, 0].sum(), target) for x in (found, expected)], rtol=0, atol=1e-6
    )


def test_ranges_that_just_fail_to_meet_keep_their_curvature_in_a_map_s_frame():
    """The point comes to rest on the baseline, where J loses rank, and moves with it. Most of the cost is another's."""
    origin, north = torch.tensor([5e5, 5e6], dtype=F64), torch.zeros(1, 1, dtype=F64, requires_grad=True)

    def residual(x, north):
        p, q = x[:, :2] - origin, x[:, 2:] - origin
        ranges = torch.cat([torch.hypot(p[:, :1] + side, p[:, 1:] - north) for side in (-5, 5)], 1)
        return 200 * torch.cat([ranges - 4.999, q - 0.05, q + 0.05], 1)

    start = origin.repeat(1, 2) + torch.tensor([0.1, 0.3, 0, 0], dtype=F64)
    optimizer = th.LevenbergMarquardt(vector_problem(residual, start, 6, data={"north": north}), max_iterations=500)
    found = th.TheseusLayer(optimizer)({}, {"backward_mode": "implicit"})[0]["x"]
    assert torch.autograd.grad(found[0, 1], north)[0].item() == pytest.approx(1)
