"""A small example of everything that a user can store, and what can be observed of each. It runs on every release."""

import dataclasses
import enum
import functools
import tempfile
from pathlib import Path

import numpy as np
import torch

import solver as th
from tests.embodied.cases import CASES, F64, GROUPS, Case, objective_of
from tests.io import samples

ROBOT = """<robot name="arm"><link name="base"/><link name="upper"/><link name="hand"/>
<joint name="shoulder" type="continuous"><parent link="base"/><child link="upper"/><axis xyz="0 0 1"/></joint>
<joint name="slide" type="prismatic"><parent link="upper"/><child link="hand"/><origin xyz="1 0 0"/>
<limit lower="0" upper="1"/></joint></robot>"""
TIGHT = {"max_iterations": 100, "rel_err_tolerance": 1e-14}
SOLVERS = """AutomaticSolver BaspachoSparseSolver BlockCholeskySolver CholeskyDenseSolver CholmodSparseSolver
ConjugateGradientSolver DenseSolver LUCudaSparseSolver LUDenseSolver""".split()  # noqa: SIM905


class Decay(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.floor = torch.nn.Parameter(torch.tensor(0.1, dtype=F64))

    def forward(self, optim_vars, aux_vars):
        p = optim_vars[0].tensor
        return p[:, :1] * torch.exp(-p[:, 1:] * torch.arange(6.0)) + self.floor - aux_vars[0].tensor


class OwnVector(th.Vector):
    pass


class OwnCost(th.CostFunction):
    def __init__(self, x):
        super().__init__(OwnWeight())
        self.x, self.group = x, th.SO2
        self.register_optim_var("x")

    def dim(self):
        return 2

    def error(self):
        return self.group.exp_map(self.x.tensor).tensor - 0.5


class OwnWeight(th.CostWeight):
    def weight_error(self, error):
        return 2 * error


class OwnLoss(th.HuberLoss):
    pass


class OwnSolver(th.LinearSolver):
    def solve(self, **kwargs):
        return torch.linalg.solve(self.linearization.AtA, self.linearization.Atb)[:, :, 0]


class OwnOptimizer(th.GaussNewton):
    pass


class OwnLayer(th.TheseusLayer):
    pass


def draw(*shape):
    return torch.randn(*shape, dtype=F64)


def point(name=None):
    return th.Point2(tensor=draw(1, 2), name=name)


def prior(weight=None):
    return th.Difference(point(), point(), weight or th.ScaleCostWeight(0.1))


def linear():
    a, b = point("a"), point("b")
    weight = th.ScaleCostWeight(1.0)
    return objective_of([*(th.Difference(x, point(), weight) for x in (a, b)), th.Between(a, b, point(), weight)])


def fit():
    p = th.Vector(tensor=torch.ones(2, 2, dtype=F64), name="p")
    y = th.Variable(2 * torch.exp(-0.5 * torch.arange(6.0)) + 0.02 * draw(2, 6), "y")
    objective = objective_of([th.AutoDiffCostFunction([p], Decay(), 6, aux_vars=[y])])
    objective.set_bounds(p, 0.0, th.Variable(torch.tensor([[1.8, 5.0]], dtype=F64), "upper"))
    return th.TheseusLayer(th.LevenbergMarquardt(objective, **TIGHT))


def graph():
    poses, measured = (th.Array(th.SE3, th.SE3.exp_map(0.2 * draw(4, 6)).tensor[None], name) for name in "xz")
    weight = th.MatrixCostWeight.from_information(torch.eye(6, dtype=F64) + 0.1)
    edges = th.Between(poses[[0, 1, 2, 3]], poses[[1, 2, 3, 0]], measured, weight)
    objective = objective_of([th.RobustCostFunction(edges, th.HuberLoss, 0.0)])
    objective.fix(poses[0])
    return th.TheseusLayer(th.GaussNewton(objective, th.BlockCholeskySolver, **TIGHT))


def indexed():
    points, index = th.Array(th.Point2, draw(2, 3, 2), "points"), th.Index([[2, 0], [1, -1]], "i")
    objective = objective_of([th.Difference(points[index], point(), th.ScaleCostWeight(1.0))])
    objective.fix(points[1:][:1], [0])
    return th.TheseusLayer(th.GaussNewton(objective, **TIGHT))


def constrained():
    objective = linear()
    objective.add_constraint(th.Between(*objective.optim_vars.values(), point(), th.ScaleCostWeight(1.0), "apart"))
    return th.TheseusLayer(th.LevenbergMarquardt(objective))


def annealed():
    x, weight = point("x"), th.ScaleCostWeight(1.0)
    seen = th.Array(th.Point2, torch.cat([0.05 * draw(1, 5, 2), 10 + draw(1, 1, 2)], dim=1))
    cost = th.GNCRobustCostFunction(th.Difference(x, seen, weight), th.GemanMcClureLoss, 0.0, 1.0, name="seen")
    return th.TheseusLayer(th.GraduatedNonConvexity(th.LevenbergMarquardt(objective_of([cost]), **TIGHT)))


def subclassed():
    cost = th.RobustCostFunction(OwnCost(OwnVector(tensor=torch.full((1, 1), 0.5, dtype=F64), name="x")), OwnLoss, 0.0)
    return OwnLayer(OwnOptimizer(objective_of([cost]), OwnSolver, **TIGHT))


def smoothed():
    smoother, points = th.Smoother(1, F64), [point(name) for name in "abc"]
    smoother.update(th.Difference(points[0], point(), th.ScaleCostWeight(1.0)))
    for pair in zip(points, points[1:]):
        smoother.update(th.Between(*pair, point(), th.ScaleCostWeight(1.0)))
    return smoother


def solved(build):
    layer = build()
    layer(None, {"backward_mode": "implicit"})
    return layer


def info(build):
    return build()(None, {f"track_{what}": True for what in ("best_solution", "err_history", "state_history")})[1]


def linearized(cls):
    objective = linear()
    ordering = th.VariableOrdering(objective, default_order=False)
    ordering.extend(reversed(objective.optim_vars.values()))
    linearization = cls(objective, ordering)
    linearization.linearize()
    return linearization


def robust(loss):
    if issubclass(loss, th.GNCRobustLoss):
        return th.GNCRobustCostFunction(prior(), loss, -4.0, 1.5, flatten_dims=True)
    return th.RobustCostFunction(prior(), loss, -4.0)


def read(content, reader=th.io.read):
    with tempfile.TemporaryDirectory() as folder:
        return reader(samples.save(Path(folder), content))


def group(cls):
    return cls.rand(2, 3, dtype=F64) if cls is th.Vector else cls.rand(2, dtype=F64)


LAYERS = (fit, graph, indexed, constrained, annealed, subclassed)
LOSSES = (th.BarronLoss, th.CauchyLoss, th.GemanMcClureLoss, th.HingeLoss, th.HuberLoss, th.TukeyLoss, th.WelschLoss)
ENUMERATIONS = (th.AutogradMode, th.BackwardMode, th.LinearOptimizerStatus, th.NonlinearOptimizerStatus)
OPTIMIZERS = (th.Dogleg, th.GaussNewton, th.LevenbergMarquardt, th.LinearOptimizer, th.DCEM)
LINEARIZATIONS = (th.Linearization, th.DenseLinearization, th.SparseLinearization)


def each(build, cases, suffix=""):
    return {getattr(case, "__name__", case) + suffix: functools.partial(build, case) for case in cases}


EXAMPLES = {
    **each(lambda build: build(), LAYERS),
    **each(solved, LAYERS, "-solved"),
    **each(info, LAYERS, "-info"),
    **each(lambda cls: cls(linear()), OPTIMIZERS),
    **each(lambda name: getattr(th, name)(linear()), SOLVERS),
    **each(linearized, LINEARIZATIONS),
    **each(lambda name: Case(name).plain()[0], CASES),
    **each(lambda name: Case(name).array(), ["Between-SE2", "Collision2D-SE2"], "-array"),
    **each(robust, LOSSES),
    **each(group, (*GROUPS, th.Point3)),
    **each(lambda cls: {member.name: member for member in cls}, ENUMERATIONS),
    **each(lambda name: read(samples.SAMPLES[name]), samples.SAMPLES),
    "bundler": lambda: read(samples.bundler_text()),
    "colmap-rigs": lambda: read(samples.rig_texts()),
    "g2o-priors": lambda: read(samples.SAMPLES["g2o-2d"] + samples.PRIORS[2]),
    "g2o-priors-objective": lambda: read(samples.SAMPLES["g2o-2d"] + samples.PRIORS[2]).objective(),
    **each(lambda name: read(samples.SAMPLES[name]).objective(loss="huber"), ["g2o-3d", "colmap"], "-objective"),
    "LinearOptimizer-info": lambda: th.LinearOptimizer(linear()).optimize(),
    "NonlinearOptimizerParams": lambda: th.GaussNewton(linear(), abs_err_tolerance=1e-3).params,
    "SparseStructure": lambda: linearized(th.SparseLinearization).structure(),
    "DiagonalCostWeight": lambda: prior(th.DiagonalCostWeight(draw(1, 2))),
    "DiagonalCostWeight-from-information": lambda: prior(th.DiagonalCostWeight.from_information(draw(1, 2).abs())),
    "LinearPrior": lambda: th.LinearPrior([point(), group(th.SE2)], draw(4, 5), draw(4)),
    "Smoother": smoothed,
    "Preintegration": lambda: th.eb.preintegrate(draw(1, 3, 3), draw(1, 3, 3), 0.1, 0.1, 0.1),
    "MatrixCostWeight": lambda: prior(th.MatrixCostWeight(draw(2, 2))),
    "Variable": lambda: th.Variable(draw(2, 3), "data"),
    "Variable-of-a-Parameter": lambda: th.Variable(torch.nn.Parameter(draw(3))[None], "learned"),
    "Variable-of-a-subclass": lambda: OwnVector(tensor=draw(1, 2)),
    "Selection": lambda: th.Array(th.Point2, draw(1, 4, 2))[[3, 1]],
    "UnitVector": lambda: th.UnitVector(tensor=th.UnitVector.normalize(draw(2, 3))),
    "LieGroupTensor": lambda: th.LieGroupTensor(group(th.SE3)).requires_grad_(),
    "ManifoldGaussian": lambda: th.ManifoldGaussian([group(th.SE2)], torch.eye(3, dtype=F64).repeat(2, 1, 1) + 0.5),
    "SignedDistanceField2D": lambda: th.eb.SignedDistanceField2D(draw(1, 2) - 3, 2.0, draw(1, 4, 4)),
    "SignedDistanceField2D-of-a-cost": lambda: Case("Collision2D-Point2").plain()[0].sdf,
    "IdentityModel": th.eb.IdentityModel,
    "UrdfRobotModel": lambda: read(ROBOT, th.eb.UrdfRobotModel),
    "FormatError": lambda: th.io.FormatError("graph.g2o", 3, "too few numbers."),
    "Timer": lambda: th.utils.Timer("cpu"),
}


def observe(thing):
    """What a user can get out of an object, as containers of tensors and plain values. An optimizer is run."""
    match thing:
        case th.TheseusLayer():
            return observe([thing.optimizer, dict(thing.state_dict())])
        case th.optimizer.Optimizer():
            torch.manual_seed(0)  # For DCEM.
            thing.optimize()
            return [variable.tensor.detach() for variable in thing.objective.optim_vars.values()]
        case th.Smoother():
            return [len(thing), thing.time, thing.estimate("c").tensor, thing.covariance("c")]
        case th.LinearSolver():
            return thing.solve()
        case th.Linearization():
            return [thing.A, thing.b]
        case th.Objective():
            return thing.error()
        case th.CostFunction():
            return [thing.weighted_error(), thing.weighted_jacobians_error()[0]]
        case th.Variable():
            return [type(thing).__name__, thing.tensor.detach(), thing.tensor.requires_grad]
        case th.LieGroupTensor():
            return [thing.group_cls.__name__, thing.detach(), thing.requires_grad, thing.is_leaf]
        case th.ManifoldGaussian():
            return observe([thing.mean, thing.precision])
        case th.eb.SignedDistanceField2D():
            return thing.signed_distance(torch.full((1, 2, 1), 0.3, dtype=F64))[0]
        case th.eb.KinematicsModel():
            return observe(thing.forward_kinematics(th.Vector(tensor=torch.tensor([[0.3, 0.6]]))))
        case th.utils.Timer():
            return [thing.active, str(thing.device)]
        case enum.Enum():
            return [type(thing).__name__, thing.name]
        case Exception():
            return [type(thing).__name__, str(thing)]
        case dict():
            return {name: observe(value) for name, value in thing.items()}
        case list() | tuple():
            return [observe(value) for value in thing]
        case np.ndarray():
            return observe(thing.tolist())
        case float():
            return float(thing)
        case torch.Tensor() | str() | int() | None:
            return thing
    assert dataclasses.is_dataclass(thing), f"observe() needs a case for {type(thing).__name__}"
    found = {field.name: getattr(thing, field.name) for field in dataclasses.fields(thing) if field.name[0] != "_"}
    if isinstance(thing, th.NonlinearOptimizerInfo):
        assert "iterations" in thing.summary()
    return observe(found | ({"objective": thing.objective()} if hasattr(thing, "objective") else {}))
