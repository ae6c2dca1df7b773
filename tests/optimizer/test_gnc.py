import math

import pytest
import torch

import solver as th

# Five points near (1, 2), and two outliers that agree with each other.
POINTS = torch.tensor([[1.1, 2], [0.9, 2], [1, 2.2], [1, 1.7], [1.05, 2.1], [30, -20], [30.1, -20]]).double()[None]
INLIERS = [True] * 5 + [False] * 2


def location(points, start, arrays=True, flatten=False, **settings):
    """A robust mean, with radius 1."""
    x, objective = th.Vector(tensor=start.to(points), name="x"), th.Objective(dtype=points.dtype)
    single = {f"p{k}": th.Vector(tensor=point) for k, point in enumerate(points.unbind(1))}
    for name, target in ({"all": th.Array(th.Vector, points, name="points")} if arrays else single).items():
        cost = th.Difference(x, target, th.ScaleCostWeight(1.0))
        objective.add(th.GNCRobustCostFunction(cost, th.GemanMcClureLoss, 0.0, 1.0, flatten, name=name))
    return x, th.GraduatedNonConvexity(th.LevenbergMarquardt(objective, **settings))


def reference(points):
    """The fixed point of reweighting with ρ′ = 1/(1 + s)², from the inliers' mean."""
    x = points[:, :5].mean(1)
    for _ in range(60):
        weights = (1 + (points - x[:, None]).square().sum(2, keepdim=True)) ** -2
        x = (weights * points).sum(1) / weights.sum(1)
    return x


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("arrays", [True, False])
def test_escapes_a_start_among_the_outliers(arrays, dtype):
    x, gnc = location(POINTS.to(dtype), POINTS[:, 5], arrays)
    gnc.optimizer.optimize()
    assert x.tensor[0, 0] > 29
    info = gnc.optimize()
    torch.testing.assert_close(x.tensor, reference(POINTS).to(dtype), atol=1e-3, rtol=0)
    found = info.inliers["all"] if arrays else torch.stack(list(info.inliers.values()), dim=1)
    assert found.tolist() == [INLIERS] and info.annealed.all()
    assert all((cost.gnc_control_val.tensor == 1).all() for cost in gnc.objective)
    assert (
        info.last_err.item() == pytest.approx(gnc.objective.error_metric().item())
        and gnc.optimizer.params.max_iterations == 20
    )


def test_keeps_a_good_start_that_the_convex_stage_would_lose():
    # The far point drags the mean to the pair, where the schedule then settles.
    points = torch.tensor([0, 0.1, -0.1, 20, 20.1, 22, 24, 18, 16, 60]).double().view(1, -1, 1)
    x, gnc = location(points, torch.full((1, 1), 0.5))
    assert not gnc.optimize().annealed.any() and x.tensor.abs() < 0.01


def test_a_batch_equals_its_elements():
    points, starts = torch.cat([POINTS, POINTS * 7, POINTS * 0.01]), torch.tensor([[30.0, -20], [0, 0], [0, 0]])
    x, gnc = location(points, starts)
    info = gnc.optimize()
    for b in range(3):
        alone, single = location(points[b : b + 1], starts[b : b + 1])
        expected = single.optimize()
        torch.testing.assert_close(x.tensor[b], alone.tensor[0], atol=1e-12, rtol=0)
        assert info.iterations[b] == expected.iterations and info.annealed[b] == expected.annealed
        assert torch.equal(info.inliers["all"][b], expected.inliers["all"][0])


def test_flattened_costs_report_each_residual():
    points = POINTS.clone()
    points[0, 0, 1] = 9
    inliers = location(points, points[:, 1], flatten=True)[1].optimize().inliers["all"]
    assert inliers.shape == (1, 7, 2) and inliers[0, :2].tolist() == [[True, False], [True, True]]


@pytest.mark.parametrize(("mode", "tolerance"), [("implicit", 1e-7), ("unroll", 1e-4)])
def test_gradients_pass_through_the_last_solve(mode, tolerance):
    points = POINTS.clone().requires_grad_()
    layer = th.TheseusLayer(location(POINTS, POINTS[:, 5], abs_err_tolerance=0, rel_err_tolerance=0)[1])
    found = layer({"points": points}, {"backward_mode": mode})[0]["x"]
    gradients = [torch.autograd.grad(x[0, 0], points)[0] for x in (found, reference(points))]
    torch.testing.assert_close(*gradients, atol=tolerance, rtol=0)


def test_fixed_values_keep_their_gradients():
    origin = torch.zeros(1, 1, 2, dtype=torch.float64, requires_grad=True)
    places, objective = th.Array(th.Vector, torch.cat([origin, POINTS[:, 5:6]], 1)), th.Objective(dtype=torch.float64)
    cost = th.Between(places[0], places[1], th.Array(th.Vector, POINTS), th.ScaleCostWeight(1.0))
    objective.add(th.GNCRobustCostFunction(cost, th.GemanMcClureLoss, 0.0, 1.0))
    objective.fix(places[0])
    assert th.GraduatedNonConvexity(th.LevenbergMarquardt(objective)).optimize(backward_mode="implicit").annealed
    places.tensor[0, 1, 0].backward()
    torch.testing.assert_close(origin.grad.flatten(), torch.tensor([1.0, 0]).double())


def test_a_fixed_parameter_is_followed_and_gets_its_gradient_once():
    origin = torch.nn.Parameter(torch.zeros(1, 2, dtype=torch.float64))
    anchor, x = th.Vector(tensor=origin), th.Vector(tensor=POINTS[:, 5])
    cost, objective = th.Between(anchor, x, th.Array(th.Vector, POINTS), th.ScaleCostWeight(1.0)), th.Objective(x.dtype)
    objective.add(th.GNCRobustCostFunction(cost, th.GemanMcClureLoss, 0.0, 1.0))
    objective.fix(anchor)
    gnc = th.GraduatedNonConvexity(th.LevenbergMarquardt(objective))
    for annealed in (True, False, False):
        assert gnc.optimize(backward_mode="implicit").annealed == annealed
        torch.testing.assert_close(x.tensor, origin + reference(POINTS), atol=1e-3, rtol=0)
        torch.testing.assert_close(torch.autograd.grad(x.tensor.sum(), origin)[0], torch.ones_like(origin))
        origin.data += 0.25


def test_inliers_do_not_depend_on_the_units():
    unit = 1e-12
    x, gnc = location(POINTS * unit, POINTS[:, 5] * unit)
    gnc.objective.cost_functions["all"].log_loss_radius.tensor += 2 * math.log(unit)
    assert gnc.optimize().inliers["all"].tolist() == [INLIERS]
    torch.testing.assert_close(x.tensor / unit, reference(POINTS), atol=1e-3, rtol=0)


def test_complex_errors():
    def error(optim_vars, aux_vars):
        return torch.complex(*optim_vars[0].tensor.split(1, dim=1)) - aux_vars[0].tensor

    x, objective = th.Vector(tensor=POINTS[:, 5]), th.Objective(torch.float64)
    cost = th.AutoDiffCostFunction(
        [x], error, 1, aux_vars=[th.Array(th.Variable, torch.view_as_complex(POINTS)[..., None])]
    )
    objective.add(th.GNCRobustCostFunction(cost, th.GemanMcClureLoss, 0.0, 1.0, name="all"))
    assert th.GraduatedNonConvexity(th.LevenbergMarquardt(objective)).optimize().inliers["all"].tolist() == [INLIERS]
    torch.testing.assert_close(x.tensor, reference(POINTS), atol=1e-3, rtol=0)


def test_progress_counts_through_the_whole_schedule():
    seen = []
    info = location(POINTS, POINTS[:, 5])[1].optimize(progress_callback=lambda i, costs: seen.append(i))
    assert seen == list(range(info.iterations.item() + 1))


def test_refuses_what_it_cannot_anneal():
    objective = th.Objective()
    objective.add(th.Difference(th.Vector(1), th.Vector(1), th.ScaleCostWeight(1.0)))
    with pytest.raises(ValueError, match="GemanMcClureLoss"):
        th.GraduatedNonConvexity(th.GaussNewton(objective))
    with pytest.raises(ValueError, match="factor"):
        th.GraduatedNonConvexity(th.GaussNewton(objective), factor=1)
    with pytest.raises(ValueError, match="Pass an optimizer"):
        th.GraduatedNonConvexity(objective)


def test_an_error_in_the_last_solve_leaves_the_start():
    x, objective = th.Vector(tensor=torch.ones(1, 1)), th.Objective()
    pull = th.Difference(x, th.Vector(1), th.ScaleCostWeight(1.0))
    radius, control = (th.Variable(torch.ones(1, 1)) for _ in range(2))
    objective.add(th.GNCRobustCostFunction(pull, th.GemanMcClureLoss, radius, control))
    with pytest.raises(ValueError, match="backward mode"):
        th.GraduatedNonConvexity(th.LevenbergMarquardt(objective)).optimize(backward_mode="implict")
    assert x.tensor.item() == 1


@pytest.mark.parametrize("array", [True, False])
def test_a_fixed_scale_is_followed_after_the_rest_has_turned(array):
    """The solution keeps the scale of its start, and the translation that takes the inliers' mean to its image."""
    source, scale = torch.randn(1, 12, 3).double(), torch.tensor(0.3, dtype=torch.float64, requires_grad=True)
    turn, units = th.SO3.exp_map(torch.tensor([[0, 0, 2.5]]).double()), torch.eye(7, dtype=torch.float64)
    target, start = math.exp(0.3) * turn.rotate(source), th.Sim3.exp_map(scale * units[6:])
    target[:, :3] = math.exp(0.3) * source[:, :3]  # Outliers that agree with the start.
    pose, objective = th.Array(th.Sim3, start.tensor[None]) if array else start, th.Objective(torch.float64)
    data = [th.Array(th.Point3, points) for points in (source, target)]
    cost = th.AutoDiffCostFunction([pose], lambda x, d: x[0].transform_from(d[0]).tensor - d[1].tensor, 3, None, data)
    objective.add(th.GNCRobustCostFunction(cost, th.GemanMcClureLoss, -12.0, 1.0))
    objective.fix(pose, [6])
    assert th.GraduatedNonConvexity(th.LevenbergMarquardt(objective)).optimize(backward_mode="implicit").annealed
    found = th.Sim3(tensor=pose.tensor[0]) if array else pose
    slopes = [
        torch.autograd.grad(x, scale, retain_graph=True)[0] for x in (found.log_map()[0, 6], found.to_matrix()[0, 0, 3])
    ]
    assert [x.item() for x in slopes] == pytest.approx([1, -target[0, 3:, 0].mean().item()], abs=1e-4)


def test_a_feasible_route_beats_a_cheaper_infeasible_one():
    """x³ ≥ 3x + 3 holds from 2.1038 on, and its violation has a local minimum at −1, where most points are."""
    points = torch.tensor([-0.91, -0.97, -0.97, -0.99, 0.61, 0.65, 0.63]).double()[None, :, None]
    x, gnc = location(points, torch.tensor([[0.357]]))
    gnc.objective.add_constraint(
        th.AutoDiffCostFunction([x], lambda x, _: 3 + 3 * x[0].tensor - x[0].tensor ** 3, 1), "<="
    )
    info = th.GraduatedNonConvexity(th.LevenbergMarquardt(gnc.objective)).optimize()
    assert info.status[0].name == "CONVERGED" and x.tensor.item() == pytest.approx(2.1038034)


@pytest.mark.filterwarnings("ignore:The solve failed")
def test_a_failed_element_puts_no_nan_into_a_shared_fixed_angle():
    angle, objective = torch.tensor([[0.3]], requires_grad=True), th.Objective()
    pose = th.SE2(torch.cat([torch.tensor([[0, 0], [torch.nan, 0]]), angle.expand(2, 1)], 1))
    cost = th.eb.PositionFix(pose, [1.0, 0.0], lever_arm=[1.0, 0.0])
    objective.add(th.GNCRobustCostFunction(cost, th.GemanMcClureLoss, 0.0, 1.0))
    objective.fix(pose, [2])
    th.GraduatedNonConvexity(th.LevenbergMarquardt(objective)).optimize(backward_mode="implicit")
    assert torch.autograd.grad(pose.tensor[0, 1], angle)[0].item() == pytest.approx(-math.cos(0.3), rel=1e-5)
