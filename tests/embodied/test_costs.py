"""Each cost's value against its formula, and the checks on its arguments."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import solver as th
from tests.embodied.cases import F64, objective_of

EXACT = {"rtol": 1e-13, "atol": 1e-13}


def row(*values):
    return torch.tensor([values], dtype=F64)


def vector(*values):
    return th.Vector(tensor=row(*values))


def se2(*values):
    return th.SE2(row(*values))


def unit():
    return th.ScaleCostWeight(1.0)


def test_reprojection():
    camera = th.SE3(tensor=torch.tensor([[[0, -1, 0, 1], [1, 0, 0, 0], [0, 0, 1, -5]]], dtype=F64))
    cost = th.eb.Reprojection(camera, th.Point3(row(4, -1, 1)), th.Point2(row(10, 20)), 100, 0.1, 0.01)
    # P = (2, 4, −4), p = (0.5, 1), n = 1.25.
    factor = 100 * (1 + 0.1 * 1.25 + 0.01 * 1.25**2)
    assert_close(cost.error(), row(0.5 * factor - 10, factor - 20), **EXACT)


def test_reprojections_with_default_calibration_share_an_objective():
    camera, point = th.SE3(dtype=F64), th.Point3(row(1, 0, -1))
    costs = [th.eb.Reprojection(camera, point, th.Point2(dtype=F64), 1.0) for _ in range(3)]
    assert {(cost.calib_k1.name, cost.calib_k2.name) for cost in costs} == {("calib_k1", "calib_k2")}
    alone, together = objective_of(costs[2:]), objective_of(costs)
    together.update({"calib_k1": row(0.5), costs[1].calib_k2.name: row(2)})
    assert_close(together.error(), row(1.5, 0, 3, 0, 1, 0), **EXACT)
    alone.update({costs[2].calib_k1.name: row(1)})
    assert_close(alone.error(), row(2, 0), **EXACT)


def test_moving_frame_between():
    frame1, frame2, pose1, pose2, measured = groups = [th.SE3.rand(2, dtype=F64) for _ in range(5)]
    f1, f2, p1, p2, z = (x.to_matrix() for x in groups)
    error = th.eb.MovingFrameBetween(frame1, frame2, pose1, pose2, measured, unit()).error()
    assert_close(torch.matrix_exp(th.SE3.hat(error)), z.inverse() @ p1.inverse() @ f1 @ f2.inverse() @ p2)


def test_double_integrator():
    cost = th.eb.DoubleIntegrator(
        se2(1, 1, math.pi / 2), vector(2, 1, 0), se2(1, 4, math.pi / 2), vector(3, 1, 1), 0.1, unit()
    )
    assert_close(cost.error(), row(2.8, -0.1, 0, 1, 0, 1), **EXACT)


@given(st.integers(1, 4), st.floats(0.01, 10))
def test_gp_weight_is_the_cholesky_factor(dof, dt):
    root = torch.randn(dof, dof, dtype=F64)
    Q = root @ root.T + torch.eye(dof)
    information = torch.kron(torch.tensor([[12 / dt**3, -6 / dt**2], [-6 / dt**2, 4 / dt]], dtype=F64), Q)
    weight = th.eb.GPCostWeight(Q, dt)
    matrix = weight.weight_error(torch.eye(2 * dof, dtype=F64)).T
    assert_close(matrix, torch.linalg.cholesky(information, upper=True), rtol=1e-9, atol=1e-9)
    assert not weight.is_zero().any()


def test_gp_prior_between_two_states_is_the_cubic_spline():
    count, dt = 11, 0.1
    poses, velocities = ([th.Vector(1, dtype=F64) for _ in range(count)] for _ in range(2))
    weight, states = th.eb.GPCostWeight([[1.0]], dt), list(zip(poses, velocities))
    objective = objective_of(th.eb.GPMotionModel(*a, *b, dt, weight) for a, b in zip(states, states[1:]))
    poses[-1].update(row(1))
    for variable in (*states[0], *states[-1]):
        objective.fix(variable)
    th.GaussNewton(objective).optimize()
    t = torch.linspace(0, 1, count, dtype=F64)
    assert_close(torch.cat([x.tensor[0] for x in poses]), 3 * t**2 - 2 * t**3, rtol=0, atol=1e-10)


def test_hinge():
    cost = th.eb.HingeCost(vector(-2, -0.95, 0, 0.95, 2, math.nan), -1, 1.0, 0.1, unit())
    assert_close(cost.error(), row(1.1, 0.05, 0, 0.05, 1.1, math.nan), equal_nan=True, **EXACT)
    assert_close(th.eb.HingeCost(vector(0.1), -1, 1, 2, unit()).error(), row(1.1), **EXACT)  # The upper side wins.


def test_hinge_learns_a_shared_threshold_and_limits_without_a_batch_axis():
    threshold, upper = torch.nn.Parameter(torch.tensor(0.1, dtype=F64)), torch.nn.Parameter(row(1, 2)[0])
    error = th.eb.HingeCost(vector(3, 3), -1, upper, threshold, unit()).error()
    assert_close(error, row(2.1, 1.1))
    assert [g.tolist() for g in torch.autograd.grad(error.sum(), (threshold, upper))] == [2, [-1, -1]]


@pytest.mark.parametrize("native", [True, False])
def test_hinge_with_infinite_limits(native):
    cost = th.eb.HingeCost(vector(5, 5, -5), row(-math.inf, -math.inf, 0), row(math.inf, 1, math.inf), 0.0, unit())
    linearization = th.DenseLinearization(objective_of([cost], native=native))
    linearization.linearize()
    assert_close(linearization.b, -row(0, 4, 5))
    assert_close(linearization.A, row(0, 1, -1).diag_embed())


def test_nonholonomic():
    assert_close(th.eb.Nonholonomic(se2(1, 2, 3), vector(4, 5, 6), unit()).error(), row(5))
    assert_close(th.eb.Nonholonomic(vector(1, 2, math.pi / 6), vector(4, 2, 6), unit()).error(), row(3**0.5 - 2))


def test_pushing():
    obj1, obj2, eff1, eff2 = se2(1, 0, math.pi / 2 - 0.1), se2(2, 2, math.pi / 2), se2(0, 1, 1), se2(5, 6, 2)
    # In the frame of obj2: p = (4, −3), v = (2, −1), u = (5, −5), and ω = 0.1.
    cost = th.eb.QuasiStaticPushingPlanar(obj1, obj2, eff1, eff2, 0.7, unit())
    assert_close(cost.error(), row(2 + 0.3 - 5, -1 + 0.4 + 5, -4 + 6 - 0.07), **EXACT)


V, SE2, eb = th.Vector, th.SE2, th.eb
FIELD = (torch.zeros(1, 2), torch.zeros(1, 3, 3), 0.1)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: eb.Reprojection(SE2(), th.Point3(), th.Point2(), 1.0), "camera_pose .* th.SE3, but is a SE2"),
        (lambda: eb.Reprojection(th.SE3(), th.Point2(), th.Point2(), 1.0), "world_point .* dof 3"),
        (lambda: eb.Reprojection(th.SE3(), th.Point3(), torch.zeros(1, 2), 1.0), "image_feature_point .* a Tensor"),
        (lambda: eb.Reprojection(th.SE3(), th.Point3(), th.Point2(), V(2)), "focal_length"),
        (lambda: eb.MovingFrameBetween(SE2(), SE2(), SE2(), th.SO3(), SE2(), unit()), "pose2 is a SO3"),
        (lambda: eb.DoubleIntegrator(SE2(), V(3), V(3), V(3), 0.1, unit()), "pose2 is a Vector"),
        (lambda: eb.DoubleIntegrator(SE2(), V(3), SE2(), V(2), 0.1, unit()), "vel2 .* dof 3"),
        (lambda: eb.DoubleIntegrator(SE2(), V(3), SE2(), V(3), torch.ones(2, 2), unit()), "dt of DoubleIntegrator"),
        (lambda: eb.GPMotionModel(SE2(), V(3), SE2(), V(3), 0.1, unit()), "must be a GPCostWeight"),
        (lambda: eb.GPCostWeight(torch.eye(2), 1).weight_error(torch.ones(1, 6)), "for 4 residuals"),
        (lambda: eb.GPCostWeight(torch.eye(2), 0.0), "dt .* positive"),
        (lambda: eb.GPCostWeight(torch.ones(2, 3), 1.0), r"\(d, d\)"),
        (lambda: eb.GPCostWeight(torch.ones(2, 2), 1.0), "positive definite"),
        (lambda: eb.GPCostWeight(torch.ones(2, 2).triu(), 1.0), "symmetric"),
        (lambda: eb.HingeCost(SE2(), 0, 1, 0, unit()), "vector .* th.Vector"),
        (lambda: eb.HingeCost(V(2), torch.zeros(1, 3), 1, 0, unit()), r"down_limit .* \(B, 2\)"),
        (lambda: eb.HingeCost(V(2), torch.tensor([[0, 2.0]]), 1, 0, unit()), "exceeds"),
        (lambda: eb.HingeCost(V(2), 0, 1, -0.1, unit()), "negative"),
        (lambda: eb.Nonholonomic(th.SO3(), V(3), unit()), "pose .* a SO3"),
        (lambda: eb.Nonholonomic(SE2(), V(2), unit()), "vel .* dof 3"),
        (lambda: eb.QuasiStaticPushingPlanar(SE2(), SE2(), V(3), SE2(), 1.0, unit()), "eff1 .* th.SE2"),
        (lambda: eb.Collision2D(V(3), *FIELD, 0.1, unit()), "th.Point2 or a th.SE2"),
        (lambda: eb.EffectorObjectContactPlanar(SE2(), th.Point2(), *FIELD, 0.1, unit()), "eff .* th.SE2"),
    ],
)
def test_faulty_arguments_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_the_huber_option_points_to_robust_costs():
    with pytest.raises(NotImplementedError, match="RobustCostFunction"):
        eb.EffectorObjectContactPlanar(SE2(), SE2(), *FIELD, 0.1, unit(), use_huber_loss=True)
