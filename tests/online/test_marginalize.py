"""`Objective.marginalize` and `LinearPrior`."""

import pickle

import pytest
import torch
from torch.testing import assert_close

import solver as th

F64 = torch.float64
TIGHT = {"rtol": 1e-9, "atol": 1e-9}
FIRST, SECOND = [0, 1, 2, 3, 4, 0, 1, 2], [1, 2, 3, 4, 5, 3, 5, 4]


def draw(*shape):
    return torch.randn(*shape, dtype=F64)


def objective_of(costs, dtype=F64, **options):
    objective = th.Objective(dtype, **options)
    for cost in costs:
        objective.add(cost)
    return objective


def linear(measured, weights, arrays, **options):
    """Six points in the plane, of which the first has a prior."""
    start = draw(1, 6, 2)
    if arrays:
        x, weight = th.Array(th.Point2, start), th.MatrixCostWeight(th.Array(th.Variable, weights))
        edges = [th.Between(x[FIRST], x[SECOND], th.Array(th.Point2, measured), weight)]
    else:
        x = [th.Point2(start[:, i]) for i in range(6)]
        edges = [
            th.Between(x[i], x[j], th.Point2(measured[:, k]), th.MatrixCostWeight(weights[:, k]))
            for k, (i, j) in enumerate(zip(FIRST, SECOND))
        ]
    return x, objective_of([*edges, th.Difference(x[0], th.Point2(measured[:, 0]), th.ScaleCostWeight(2.0))], **options)


def results(objective, variables, mode="implicit"):
    optimizer = th.GaussNewton(objective, max_iterations=2)
    optimizer.optimize(backward_mode=mode)
    return torch.cat([v.tensor.flatten(1) for v in variables], 1), optimizer.covariance(variables[0], variables[-1])


def information(objective):
    linearization = th.DenseLinearization(objective)
    linearization.linearize()
    return linearization.AtA


@pytest.mark.parametrize("mode", ["implicit", "unroll"])
@pytest.mark.parametrize("arrays", [False, True])
def test_a_linear_problem_keeps_its_solution_covariance_and_gradients(arrays, mode, native):
    inputs = draw(2, 8, 2).requires_grad_(), (torch.eye(2) + 0.3 * draw(2, 8, 2, 2)).requires_grad_()
    found = []
    for steps in ([], [[0], [2, 1]]):
        x, objective = linear(*inputs, arrays, native=native)
        for leaving in steps:
            assert isinstance(objective.marginalize([x[i] for i in leaving]), th.LinearPrior)
        solution, covariance = results(objective, [x[3], x[4], x[5]], mode)
        gradients = torch.autograd.grad(solution.sin().sum(), inputs, create_graph=True)
        second = torch.autograd.grad(sum(g.square().sum() for g in gradients), inputs, retain_graph=True)
        found.append([solution, covariance, gradients, second, torch.autograd.grad(covariance.sum(), inputs[1])])
    assert_close(*found, **TIGHT)


def test_the_variables_and_their_costs_are_replaced():
    x, objective = linear(draw(1, 8, 2), draw(1, 8, 2, 2), False)
    prior = objective.marginalize(x[0].name, name="past")
    assert list(prior.optim_vars) == [x[1], x[3]]
    assert objective.size() == (7, 5)
    assert objective.get_cost_function("past") is prior
    assert torch.equal(prior.linearization_point[1].tensor, x[3].tensor)
    assert torch.equal(pickle.loads(pickle.dumps(objective)).error(), objective.error())
    assert objective.marginalize(x[1:]) is None
    assert objective.size() == (0, 0)


@pytest.mark.parametrize("arrays", [False, True])
def test_fixed_coordinates_are_conditioned_on(arrays):
    inputs, found = (draw(1, 8, 2), draw(1, 8, 2, 2)), []
    for leaves in (False, True):
        torch.manual_seed(1)
        x, objective = linear(*inputs, arrays)
        objective.fix(x[1], [0])
        objective.fix(x[5], [1])
        if leaves:
            objective.marginalize([x[0], x[1]])
        found.append(results(objective, [x[3], x[5]]))
    assert_close(*found, **TIGHT)


def test_zero_information_keeps_its_gradient():
    """The prior knows nothing of one coordinate, but would if its confidence were above zero."""
    confidence, found = torch.tensor([[1.5, 0.0]], dtype=F64, requires_grad=True), []
    for leaves in (False, True):
        torch.manual_seed(1)
        a, b, one = th.Point2(draw(1, 2)), th.Point2(draw(1, 2)), th.ScaleCostWeight(1.0)
        edge = th.Between(a, b, th.Point2(draw(1, 2)), th.DiagonalCostWeight.from_information(confidence))
        objective = objective_of([edge, *(th.Difference(v, th.Point2(draw(1, 2)), one) for v in (a, b))])
        if leaves:
            objective.marginalize(a)
        found.append(torch.autograd.grad(results(objective, [b])[0].sum(), confidence)[0])
    assert found[0].abs().min() > 1e-3
    assert_close(*found, **TIGHT)


def star(kind, count, dtype):
    """A hub and its neighbours, with relative measurements alone."""
    poses = [kind.randn(1, dtype=dtype) for _ in range(count + 1)]
    noisy = [poses[0].between(x).retract(0.05 * torch.randn(1, x.dof(), dtype=dtype)) for x in poses[1:]]
    weight = th.ScaleCostWeight(10.0)
    return poses, objective_of([th.Between(poses[0], x, z, weight) for x, z in zip(poses[1:], noisy)], dtype)


@pytest.mark.parametrize("dtype", [torch.float32, F64])
@pytest.mark.parametrize("kind", [th.SE2, th.SO3, th.SE3])
def test_no_information_is_added_along_the_gauge(kind, dtype):
    (hub, *poses), objective = star(kind, 3, dtype)
    prior, dof, epsilon = objective.marginalize(hub), hub.dof(), torch.finfo(dtype).eps
    assert int(prior.matrix.tensor.any(2).sum()) == 2 * dof
    for pose in poses:  # Not even away from the linearisation point.
        pose.update(pose.retract(0.3 * torch.randn(1, dof, dtype=dtype)))
    before, motion = prior.error(), kind.randn(1, dtype=dtype)
    for pose in poses:
        pose.update(motion.compose(pose))
    assert_close(prior.error(), before, rtol=0, atol=3000 * epsilon)
    singular_values = torch.linalg.svdvals(torch.cat(prior.jacobians()[0], dim=2))[0]
    assert singular_values[-dof] < 100 * epsilon * singular_values[0]
    objective.fix(poses[0])
    assert th.LevenbergMarquardt(objective).optimize().last_err < 1e-6


@pytest.mark.parametrize("dtype", [torch.float32, F64])
def test_a_prior_on_landmarks_has_the_rank_that_the_gauge_leaves(dtype):
    pose, points = th.SE3.randn(1, dtype=dtype), th.Array(th.Point3, 20 + 5 * draw(1, 4, 3).to(dtype))
    bearings = th.Array(th.Variable, pose.transform_to(points.tensor))
    prior = objective_of([th.eb.BearingRange(pose, points, bearings, 30.0)], dtype).marginalize(pose)
    assert int(prior.matrix.tensor.any(2).sum()) == 12 - 6


@pytest.mark.parametrize(("kind", "point", "size"), [(th.SE2, th.Point2, 2), (th.SE3, th.Point3, 3)])
@pytest.mark.parametrize("count", [3, 30], ids=["whole", "in bands"])
@pytest.mark.parametrize("inverted", [False, True], ids=["to the world", "from the world"])
def test_landmarks_move_with_the_gauge_too(kind, point, size, count, inverted):
    def to_world(pose):
        return pose.inverse() if inverted else pose

    def sees(v, data):
        return to_world(v[0]).transform_to(v[1]).tensor - data[0].tensor

    def steps(v, data):
        return data[0].local(to_world(v[0]).between(to_world(v[1])))

    (hub, *poses), marks = (
        [kind.randn(1, dtype=F64) for _ in range(3)],
        [point(5 * draw(1, size)) for _ in range(count)],
    )
    costs = [th.AutoDiffCostFunction([hub, x], sees, size, None, [th.Variable(draw(1, size))]) for x in marks]
    costs += [th.AutoDiffCostFunction([hub, x], steps, hub.dof(), None, [kind.randn(1, dtype=F64)]) for x in poses]
    prior = objective_of(costs).marginalize(hub)
    matrix, alone = prior.matrix.tensor.reshape(1, -1, prior.matrix.shape[-1]), objective_of([prior])
    assert_close(information(alone), matrix.mT @ matrix, **TIGHT)  # To first order δ is the plain tangent.
    for variable in (*poses, *marks):
        variable.update(variable.retract(0.3 * draw(1, variable.dof())))
    before, motion = alone.error(), kind.randn(1, dtype=F64)
    for pose in poses:
        pose.update(to_world(motion.compose(to_world(pose))))
    for mark in marks:
        mark.update(motion.transform_from(mark))
    assert_close(alone.error(), before, **TIGHT)


def test_a_prior_on_a_lever_arm_is_as_linear_far_from_the_origin():
    old, new = (th.SE3.exp_map(torch.tensor([[4e5, 5e6, 0, 0, 0, 0]], dtype=F64)) for _ in "ab")
    arm, place, weight = th.Point3(draw(1, 3)), old.translation().tensor, th.ScaleCostWeight(1.0)
    fix = th.AutoDiffCostFunction([old, arm], lambda v, _: v[0].transform_from(v[1]).tensor - place, 3)
    prior = objective_of([fix, th.Between(old, new, th.SE3(dtype=F64), weight)]).marginalize(old)
    before, steps = prior.error(), [0.01 * draw(1, v.dof()) for v in prior.optim_vars]
    for variable, step in zip(prior.optim_vars, steps):
        variable.update(variable.retract(step))
    # The rest is of second order in the steps. For a landmark it would be that times the distance to the origin.
    assert_close(prior.error(), before + torch.cat(steps, 1) @ prior.matrix.tensor[0].T, rtol=0, atol=1e-3)


def test_surveyed_beacons_do_not_turn_with_a_heading_that_their_ranges_leave_open():
    def run(lag):
        torch.manual_seed(0)
        smoother, step = th.Smoother(lag, F64), th.SE2(torch.tensor([[1, 0, 0.2]], dtype=F64))
        truth, pose, beacons = th.SE2(dtype=F64), th.SE2(dtype=F64), th.Array(th.Point2, 20 * draw(1, 4, 2))
        firm, path = th.ScaleCostWeight(50.0), []
        smoother.update([th.Difference(pose, truth, firm), th.Difference(beacons, beacons.copy(), firm)], keep=beacons)
        for _ in range(25):
            truth, odometry = truth.compose(step), step.retract(0.05 * draw(1, 3))
            ranges = (beacons.tensor - truth.xy().tensor[:, None]).norm(dim=2, keepdim=True) + 0.05 * draw(1, 4, 1)
            new, weight = pose.compose(odometry), th.ScaleCostWeight(20.0)
            seen = th.eb.Range(new, beacons, th.Array(th.Variable, ranges), weight)
            assert smoother.update([th.Between(pose, new, odometry, weight), seen])
            path.append((pose := smoother.estimate(new)).tensor)
        return torch.cat(path)

    assert_close(run(2), run(None), rtol=0, atol=1e-3)


def test_a_lag_does_not_slide_a_loosely_anchored_map():
    def run(lag):
        torch.manual_seed(0)
        smoother, step, weight = th.Smoother(lag, F64), th.SE2(torch.tensor([[1, 0, 0.2]], dtype=F64)), 20.0
        truth, pose, marks = th.SE2(dtype=F64), th.SE2(dtype=F64), th.Array(th.Point2, 5 * draw(1, 4, 2))
        smoother.update(th.Difference(pose, truth, th.ScaleCostWeight(0.1)))
        for _ in range(15):
            truth, odometry = truth.compose(step), step.retract(0.05 * draw(1, 3))
            new, (x, y) = pose.compose(odometry), (truth.transform_to(marks.tensor) + 0.05 * draw(1, 4, 2)).split(1, 2)
            seen = [th.Array(th.Variable, z) for z in (y.atan2(x), x.hypot(y))]
            costs = th.Between(pose, new, odometry, th.ScaleCostWeight(weight))
            smoother.update([costs, th.eb.BearingRange(new, marks, *seen, th.ScaleCostWeight(weight))], keep=marks)
            pose = smoother.estimate(new)
        return pose.tensor

    assert_close(run(3), run(None), rtol=0, atol=0.05)


def test_a_window_may_marginalise_before_its_backward_pass():
    gain, x = torch.ones(1, 1, dtype=F64, requires_grad=True), [th.Vector(1, dtype=F64) for _ in range(5)]
    objective = objective_of([th.Difference(x[0], th.Vector(1, dtype=F64), th.ScaleCostWeight(1.0))])
    for old, new in zip(x, x[1:]):
        objective.add(th.Between(old, new, th.Vector(tensor=gain.exp()), th.ScaleCostWeight(1.0)))
        th.GaussNewton(objective).optimize(backward_mode="implicit")
        last = new.tensor
        objective.marginalize(old)
        assert_close(torch.autograd.grad(last, gain)[0], gain.exp())  # Each pass has cut off the steps before it.


def test_a_prior_has_the_schur_complement_for_its_information():
    (hub, *_), objective = star(th.SE3, 3, F64)
    H = information(objective)[0]
    objective.marginalize(hub)
    assert_close(information(objective)[0], H[6:, 6:] - H[6:, :6] @ torch.linalg.solve(H[:6, :6], H[:6, 6:]), **TIGHT)


def test_a_variable_that_is_not_determined_can_leave():
    pose, mark = th.SE2.randn(1, dtype=F64), th.Point2(draw(1, 2))
    objective = objective_of([th.eb.Range(pose, mark, 1.0)])
    assert not objective.marginalize(mark).matrix.tensor.any()


@pytest.mark.parametrize("count", [10, 20])
def test_a_prior_over_many_poses_is_native(count):
    (hub, *_), objective = star(th.SE3, count, F64)
    objective.marginalize(hub)
    assert "native" in th.GaussNewton(objective).explain()


def test_gradients_reach_the_linearisation_point():
    def error(tangents, measured):
        a, b, c = (th.SE2.exp_map(x[None]) for x in tangents)
        weight = th.ScaleCostWeight(2.0)
        edges = [th.Between(a, x, th.SE2.exp_map(z[None]), weight) for x, z in zip((b, c), measured)]
        objective = objective_of([th.RobustCostFunction(edge, th.CauchyLoss, 0.0) for edge in edges])
        objective.marginalize(a)
        return objective.error_metric({c.name: th.SE2(dtype=F64).tensor})

    assert torch.autograd.gradcheck(error, [(0.3 * draw(n, 3)).requires_grad_() for n in (3, 2)])


def test_a_prior_made_by_hand():
    pose, points = th.SE2.randn(1, dtype=F64), th.Array(th.Point2, draw(1, 3, 2))
    matrix, offset, step = draw(4, 7), draw(4), 0.1 * draw(1, 7)
    prior = th.LinearPrior([pose, points[1:]], matrix, offset)
    pose.update(pose.retract(step[:, :3]))
    points[1:] = points[1:].tensor + step[:, 3:].view(1, 2, 2)
    assert_close(objective_of([prior]).error(), step @ matrix.T + offset)
    with pytest.raises(ValueError, match=r"shape \(m, 3\)"):
        th.LinearPrior([pose], matrix)


def test_what_a_gaussian_cannot_stand_for_is_refused():
    x, objective = linear(draw(1, 8, 2), draw(1, 8, 2, 2), False)
    objective.set_bounds(x[1], 0.0)
    objective.add_constraint(th.Difference(x[2], th.Point2(draw(1, 2)), th.ScaleCostWeight(1.0), "pin"))
    objective.add(th.Difference(x[3], th.Point2(draw(1, 2) * torch.nan), th.ScaleCostWeight(1.0), "broken"))
    size = objective.size()
    for variable, words in ((x[1], "has bounds"), (x[2], "'pin'"), (x[3], "'broken'"), ("y", "'y' is not")):
        with pytest.raises(ValueError, match=words):
            objective.marginalize(variable)
    assert objective.size() == size


def test_a_cost_on_a_variable_that_has_gone_is_refused():
    a, b, zero = (th.Vector(1, dtype=F64, name=name) for name in ("a", "b", "zero"))
    weight = th.ScaleCostWeight(1.0)
    objective = objective_of([th.Difference(a, zero, weight), th.Between(a, b, zero, weight)])
    objective.marginalize(a)
    with pytest.raises(ValueError, match="'late' is on 'a', which has been marginalised"):
        objective.add(th.Between(a, b, zero, weight, name="late"))
    assert list(objective.optim_vars) == list(pickle.loads(pickle.dumps(objective)).optim_vars) == ["b"]


def test_an_array_that_has_lost_all_its_costs_takes_new_ones_on_its_other_elements():
    """Each frame is tied to the last through three landmarks of its own, and lies two further on."""
    landmarks, weight = th.Array(th.Vector, torch.zeros(1, 9, 1, dtype=F64), "l"), th.ScaleCostWeight(1.0)
    last, one = th.Vector(1, dtype=F64), th.Vector(tensor=torch.ones(1, 1, dtype=F64))
    objective = objective_of([th.Difference(last, last.copy(), weight)])
    for k in range(3):
        new, seen = th.Vector(1, dtype=F64), landmarks[3 * k : 3 * k + 3]
        objective.add(th.Between(last, seen, one, weight))
        objective.add(th.Between(seen, new, one, weight))
        th.LevenbergMarquardt(objective).optimize()
        objective.marginalize([seen, last])
        assert (last := new).tensor.item() == pytest.approx(2 * k + 2)
    with pytest.raises(ValueError, match=r"'l'\[4\], which has been marginalised"):
        objective.add(th.Between(last, landmarks[4], one, weight))


def test_marginalised_elements_are_constants_when_their_array_returns():
    """The chain puts y at 2 with a variance of 3, and the last cost at 6 with a variance of 1."""
    x, y = th.Array(th.Vector, torch.arange(3, dtype=F64).view(1, 3, 1), "x"), th.Vector(1, dtype=F64)
    (zero, one, six), weight = [th.Vector(tensor=y.tensor + k) for k in (0, 1, 6)], th.ScaleCostWeight(1.0)
    chain = [th.Difference(x[0], zero, weight), th.Between(x[0], x[1], one, weight), th.Between(x[1], y, one, weight)]
    objective = objective_of(chain)
    for k in (0, 1):
        objective.marginalize(x[k])
    with pytest.raises(ValueError, match=r"'x'\[0\], which has been marginalised"):
        objective.add(th.Between(x[0], y, six, weight))
    objective.add(th.Difference(x[2], one, weight))
    objective.add(th.Between(x[0], y, six, weight))
    th.LevenbergMarquardt(objective).optimize()
    assert y.tensor.item() == pytest.approx(5) and x.tensor.flatten().tolist() == pytest.approx([0, 1, 1])


def test_a_freed_element_is_a_new_unknown():
    pose, slots = th.Vector(1, dtype=F64), th.Array(th.Vector, torch.zeros(1, 2, 1, dtype=F64))
    (zero, seven), weight = [th.Vector(tensor=pose.tensor + k) for k in (0, 7)], th.ScaleCostWeight(1.0)
    objective = objective_of([th.Difference(pose, zero, weight), th.Between(pose, slots, zero, weight, name="seen")])
    objective.marginalize(slots[0])
    objective.free(slots[0])
    objective.erase("seen")
    objective.add(th.Between(pose, slots[0], seven, weight))
    th.LevenbergMarquardt(objective).optimize()
    assert slots.tensor[0, 0].item() == pytest.approx(7)


@pytest.mark.parametrize("in_array", [False, True])
def test_a_slot_that_has_left_the_objective_can_be_freed_for_another_landmark(in_array):
    """Each frame is tied to the last through one landmark, and lies two further on."""
    slot = th.Array(th.Vector, torch.zeros(1, 3, 1, dtype=F64))[1] if in_array else th.Vector(1, dtype=F64)
    last, one, weight = th.Vector(1, dtype=F64), th.Vector(tensor=torch.ones(1, 1, dtype=F64)), th.ScaleCostWeight(1.0)
    objective = objective_of([th.Difference(last, last.copy(), weight)])
    for k in range(3):
        objective.add(th.Between(last, slot, one, weight))
        objective.add(th.Between(slot, new := th.Vector(1, dtype=F64), one, weight))
        th.LevenbergMarquardt(objective).optimize()
        objective.marginalize([slot, last])
        assert (last := new).tensor.item() == pytest.approx(2 * k + 2)
        with pytest.raises(ValueError, match="first call objective.free"):
            objective.add(th.Between(last, slot, one, weight))
        with pytest.raises(ValueError, match="is not an optimisation variable"):
            objective.free(slot, [0])
        objective.free(slot)


@pytest.mark.parametrize(("dtype", "stiff"), [(F64, 1e7), (F64, 1e9), (torch.float32, 3e4)])
@pytest.mark.parametrize("tied", [(0,), (1,), (2,), (0, 2), (0, 1, 2)])
def test_a_stiff_cost_does_not_hide_a_soft_one(dtype, stiff, tied):
    """A chain with a weak prior at one end and a fix at the other, against the Kalman filter. Only the first batch
    element is stiff."""
    prior = torch.full((2, 1), 0.5, dtype=dtype, requires_grad=True)
    weights = torch.tensor([[[stiff if k in tied else 10.0], [10.0]] for k in range(3)], dtype=dtype)
    x, zero = [th.Vector(tensor=torch.zeros(2, 1, dtype=dtype)) for _ in range(4)], th.Vector(1, dtype=dtype)
    costs = [th.Difference(x[0], zero, th.ScaleCostWeight(prior))]
    costs += [th.Between(a, b, zero, th.ScaleCostWeight(w)) for a, b, w in zip(x, x[1:], weights)]
    objective = objective_of(
        [*costs, th.Difference(x[3], th.Vector(tensor=zero.tensor + 5), th.ScaleCostWeight(1.0))], dtype
    )
    left = objective.marginalize(x[:3])
    gain = 1 / (1 + left.matrix.tensor[:, 0].square())
    variance = prior**-2 + weights.pow(-2).sum(0)

    def with_derivatives(y):
        (slope,) = torch.autograd.grad(y.sum(), prior, create_graph=True)
        return y, slope, torch.autograd.grad(slope.sum(), prior)[0]

    tolerance = {"rtol": 1e-9 if dtype is F64 else 1e-4, "atol": 0}
    found, expected = with_derivatives(gain), with_derivatives(variance / (variance + 1))
    assert_close(found[:2], expected[:2], **tolerance)
    assert_close(found[2], expected[2], rtol=100 * tolerance["rtol"], atol=0)  # It has the factor's round-off.
    th.GaussNewton(objective).optimize()
    assert_close(x[3].tensor, 5 * variance / (variance + 1), **tolerance)


def test_a_prior_holds_a_stiff_direction_and_a_soft_one():
    """Two unknowns are tied to one that leaves, so their mean has its prior, and their difference is pinned."""
    x, zero = [th.Vector(1, dtype=F64) for _ in range(3)], th.Vector(1, dtype=F64)
    ties = [th.Between(x[0], other, zero, th.ScaleCostWeight(1e9)) for other in x[1:]]
    prior = objective_of(
        [th.Difference(x[0], th.Vector(tensor=zero.tensor + 3), th.ScaleCostWeight(0.5)), *ties]
    ).marginalize(x[:1])
    matrix, offset = prior.matrix.tensor[0], prior.offset.tensor[0]
    assert matrix.sum(1).norm().item() == pytest.approx(0.5, rel=1e-6)
    assert_close(torch.linalg.solve(matrix, -offset), torch.full((2,), 3.0, dtype=F64), rtol=1e-6, atol=0)


def chain_without_its_first():
    x, one = th.Array(th.Vector, torch.zeros(1, 3, 1, dtype=F64), "x"), th.Vector(tensor=torch.ones(1, 1, dtype=F64))
    weight = th.ScaleCostWeight(1.0)
    objective = objective_of([th.Difference(x[0], one, weight), th.Between(x[:-1], x[1:], one, weight)])
    return x, objective.marginalize(x[0]), th.GaussNewton(objective)


def test_writing_to_the_linearization_point_leaves_the_prior_alone():
    x, prior, optimizer = chain_without_its_first()
    prior.linearization_point[0].tensor += 5
    optimizer.optimize()
    assert x.tensor[0, 1:, 0].tolist() == pytest.approx([2, 3])


@pytest.mark.filterwarnings("error")
def test_the_covariance_of_an_element_that_has_gone_warns():
    x, _, optimizer = chain_without_its_first()
    assert optimizer.covariance(x[1:]).flatten().tolist() == pytest.approx([2, 3])
    with pytest.warns(RuntimeWarning, match=r"'x'\[0\] has been marginalised"):
        optimizer.covariance(x[2], x)
