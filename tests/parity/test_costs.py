import pytest
import torch

import solver
from tests.parity.programs import DOF, GROUPS, agree, element, gradients, random, theseus


def scalars(th, low=0.5):
    return th.Vector(tensor=low + torch.rand(3, 1))


def draw(th, *groups):
    return [random(th, group) for group in groups]


def field(th):
    """Origin, values and cell size, which cover the random positions."""
    return th.Point2(torch.full((1, 2), -4.0)), th.Variable(torch.randn(3, 9, 9)), th.Variable(torch.ones(1, 1))


def motion(th, group):
    return [x for _ in range(2) for x in (random(th, group), th.Vector(tensor=torch.randn(3, DOF[group])))]


def gp_weight(th, dof):
    root = torch.randn(3, dof, dof)
    return th.eb.GPCostWeight(th.Variable(root @ root.mT + torch.eye(dof)), scalars(th))


def autodiff(th, weight, mode):
    def error(optim_vars, aux_vars):
        pose, turn, point = optim_vars
        return (pose.transform_from(turn.rotate(point)).tensor * aux_vars[0].tensor).sin()

    return th.AutoDiffCostFunction(
        draw(th, "SE3", "SO3", "Point3"), error, 3, weight, [scalars(th)], autograd_mode=mode
    )


def camera(th):
    return element(th, "SE3", 0.2 * torch.randn(3, 6) - 5 * torch.eye(6)[2])


COSTS = {
    **{f"Local {g}": lambda th, w, g=g: th.Difference(*draw(th, g, g), w) for g in GROUPS},
    **{f"Between {g}": lambda th, w, g=g: th.Between(*draw(th, g, g, g), w) for g in GROUPS},
    **{f"DoubleIntegrator {g}": lambda th, w, g=g: th.eb.DoubleIntegrator(*motion(th, g), 0.3, w) for g in GROUPS},
    **{
        f"GPMotionModel {g}": lambda th, w, g=g: th.eb.GPMotionModel(*motion(th, g), scalars(th), gp_weight(th, DOF[g]))
        for g in ("Vector", "SE2")
    },
    **{f"AutoDiff {mode}": lambda th, w, m=mode: autodiff(th, w, m) for mode in ("vmap", "dense", "loop_batch")},
    **{
        f"Collision2D {g}": lambda th, w, g=g: th.eb.Collision2D(random(th, g), *field(th), scalars(th), w)
        for g in ("Point2", "SE2")
    },
    "MovingFrameBetween": lambda th, w: th.eb.MovingFrameBetween(*draw(th, *["Vector"] * 5), w),
    "Reprojection": lambda th, w: th.eb.Reprojection(
        camera(th), *draw(th, "Point3", "Point2"), scalars(th), scalars(th), scalars(th), w
    ),
    "HingeCost": lambda th, w: th.eb.HingeCost(random(th, "Vector"), -0.5, 0.6, 0.1, w),
    "Nonholonomic SE2": lambda th, w: th.eb.Nonholonomic(random(th, "SE2"), th.Vector(tensor=torch.randn(3, 3)), w),
    "Nonholonomic Vector": lambda th, w: th.eb.Nonholonomic(*(th.Vector(tensor=x) for x in torch.randn(2, 3, 3)), w),
    "QuasiStaticPushingPlanar": lambda th, w: th.eb.QuasiStaticPushingPlanar(*draw(th, *["SE2"] * 4), scalars(th), w),
    "EffectorObjectContactPlanar": lambda th, w: th.eb.EffectorObjectContactPlanar(
        *draw(th, "SE2", "SE2"), *field(th), scalars(th), w
    ),
}


def evaluated(th, cost):
    """Everything that a cost gives, by itself and in an objective, with gradients along each variable's tangent."""
    steps = []
    for variable in (*cost.optim_vars, *cost.aux_vars, *cost.weight.aux_vars):
        if isinstance(variable, th.Manifold):
            steps.append(torch.zeros(len(variable.tensor), variable.dof(), requires_grad=True))
            variable.update(variable.retract(0.01 + steps[-1]).tensor)
    objective = th.Objective()
    objective.add(cost)
    objective.update()
    system = th.DenseLinearization(objective)
    system.linearize()
    return {
        "sizes": [cost.dim(), cost.num_optim_vars(), cost.num_aux_vars()],
        "error": [cost.error(), cost.weighted_error(), cost.copy().weighted_error(), objective.error()],
        "jacobians": [cost.jacobians(), cost.weighted_jacobians_error()],
        "system": [system.A, system.b, objective.error_metric()],
        "gradients": gradients([system.A, system.b, objective.error_metric()], steps),
    }


@pytest.mark.parametrize("cost", COSTS)
def test_costs(cost):
    agree(lambda th: evaluated(th, COSTS[cost](th, th.ScaleCostWeight(scalars(th)))), 1e-8)


WEIGHTS = {
    "float": lambda th: th.ScaleCostWeight(0.3),
    "batch of scales": lambda th: th.ScaleCostWeight(torch.rand(3)),
    "list": lambda th: th.DiagonalCostWeight([0.1, 2.0, 3.0]),
    "diagonal": lambda th: th.DiagonalCostWeight(random(th, "Point3")),
}


@pytest.mark.parametrize("weight", WEIGHTS)
def test_weights(weight):
    def program(th):
        made = WEIGHTS[weight](th)
        return made.aux_var_at(0).tensor, made.is_zero(), evaluated(th, COSTS["Between SE2"](th, made))

    agree(program, 1e-8)


@pytest.mark.parametrize("loss", ["WelschLoss", "HuberLoss", "HingeLoss", "GemanMcClureLoss"])
@pytest.mark.parametrize("flatten", [False, True])
def test_robust_costs(loss, flatten):
    def program(th):
        inner, radius, cls = COSTS["Between SE2"](th, th.ScaleCostWeight(0.8)), scalars(th, -1.0), getattr(th, loss)
        more = [scalars(th)] if issubclass(cls, th.GNCRobustLoss) else []
        for variable in (radius, *more) if flatten else ():  # Theseus then takes only a batch of one.
            variable.update(variable[:1])
        robust = (th.GNCRobustCostFunction if more else th.RobustCostFunction)(inner, cls, radius, *more, flatten)
        arguments = (3 * torch.rand(3, 5), radius.tensor, *(mu.tensor for mu in more))
        return cls.evaluate(*arguments), cls.linearize(*arguments), evaluated(th, robust)

    agree(program, 1e-8)


def test_masked_jacobians():
    agree(
        lambda th: th.masked_jacobians(COSTS["Between SE3"](th, th.ScaleCostWeight(1.0)), torch.tensor([1, 0, 1]) > 0)
    )


@pytest.mark.parametrize("source", ["values", "map", "empty map"])
def test_signed_distance_fields(source):
    def program(th):
        grid = torch.rand(2, 6, 8) * (source != "empty map")
        given = {"sdf_data" if source == "values" else "occupancy_map": th.Variable(grid)}
        sdf = th.eb.SignedDistanceField2D(th.Point2(torch.rand(2, 2)), 0.5, sdf_boundary_value=0.7, **given)
        points = 4 * torch.rand(2, 2, 30)
        return sdf.sdf_data.tensor, sdf.signed_distance(points), sdf.convert_points_to_cell(points)

    agree(program)


@pytest.mark.parametrize("body", [True, False])
def test_kinematics(body, tmp_path):
    joints = [("revolute", "0 0 1"), ("prismatic", "1 0 0"), ("fixed", "1 0 0"), ("revolute", "0 1 0")]
    parts = [f'<link name="l{i}"/>' for i in range(5)] + [
        f'<joint name="j{i}" type="{kind}"><parent link="l{i}"/><child link="l{i + 1}"/><axis xyz="{axis}"/>'
        f'<origin xyz="0.{i} 0.2 0.5" rpy="0.3 0.{i} -0.4"/>'
        '<limit lower="-2" upper="2" effort="1" velocity="1"/></joint>'
        for i, (kind, axis) in enumerate(joints)
    ]
    (tmp_path / "arm.urdf").write_text(f'<robot name="arm">{"".join(parts)}</robot>')

    def program(th):
        robot = th.eb.UrdfRobotModel(str(tmp_path / "arm.urdf"), dtype=torch.float64, link_names=["l2", "l4"])
        angles, jacobians = torch.randn(3, 3, requires_grad=True), {}
        poses = robot.forward_kinematics(angles, jacobians, body)
        return poses, jacobians, gradients([poses["l4"].tensor], [angles])

    agree(program)


def test_every_cost_of_theseus_is_covered():
    costs = [
        cls for cls in vars(theseus.eb).values() if isinstance(cls, type) and issubclass(cls, theseus.CostFunction)
    ]
    assert {cls.__name__ for cls in costs} <= {name.split()[0] for name in COSTS} & set(vars(solver.eb)) | {"AutoDiff"}
