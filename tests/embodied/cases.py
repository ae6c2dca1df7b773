"""An example of every ready-made cost, with random arguments, that can be built from plain variables or from arrays."""

from typing import NamedTuple

import torch

import solver as th
from solver.embodied.cameras import MODELS

F64 = torch.float64
BATCH, COUNT = 2, 3


class Values(NamedTuple):
    """One argument of COUNT costs: its class and a (BATCH, COUNT, ...) tensor, or (1, 1, ...) if all share it."""

    kind: type
    tensor: torch.Tensor


def uniform(low, high, *shape, kind=th.Variable, shared=False):
    size = (1, 1) if shared else (BATCH, COUNT)
    return Values(kind, low + (high - low) * torch.rand(*size, *shape, dtype=F64))


def vector(dof, kind=th.Vector):
    return uniform(-1, 1, dof, kind=kind)


def element(kind):
    if issubclass(kind, th.Vector):
        return vector(4 if kind is th.Vector else kind().dof(), kind)
    tangent = 0.4 * vector(kind().dof()).tensor
    return Values(kind, kind.exp_map(tangent.flatten(0, 1)).tensor.unflatten(0, (BATCH, COUNT)))


def elements(kind, count):
    return [element(kind) for _ in range(count)]


def field(shared):
    return [
        uniform(-3.1, -3, 2, kind=th.Point2, shared=shared),
        uniform(-1, 1, 7, 8, shared=shared),
        uniform(1, 1.1, 1, shared=shared),
    ]


def integrator(kind):
    dof = 4 if kind is th.Vector else kind().dof()
    return [element(kind), vector(dof), element(kind), vector(dof), uniform(0.2, 1, 1)]


def scale():
    return th.ScaleCostWeight, [uniform(0.5, 2, 1)]


def gaussian_process(dof):
    root = uniform(-1, 1, dof, dof).tensor
    return th.eb.GPCostWeight, [Values(th.Variable, root @ root.mT + torch.eye(dof)), uniform(0.5, 1, 1)]


def distant_point():
    return Values(th.Point3, vector(3).tensor - torch.tensor([0, 0, 4.0]))


def camera(model):
    return [element(th.SE3), vector(len(MODELS[model].parameters)), distant_point(), element(th.Point2), model]


def lens():
    return Values(th.Variable, uniform(-0.1, 0.1, 4, shared=True).tensor + torch.tensor([2.0, 2, 0, 0]))


def reprojection():
    bundler = [uniform(1, 2, 1, kind=th.Vector), vector(1), vector(1)]
    return [element(th.SE3), distant_point(), element(th.Point2), *bundler]


def inertial():
    samples = torch.randn(2, BATCH, COUNT, 5, 3, dtype=F64)
    measured = Values(th.Variable, th.eb.preintegrate(*samples, 0.1, 1.0, 1.0).packed())
    return [element(th.SE3), vector(3), element(th.SE3), vector(3), vector(6), measured, uniform(-1, 1, 3)]


GROUPS = (th.Vector, th.Point2, th.SO2, th.SE2, th.SO3, th.SE3, th.Sim3)

# "Class" or "Class-variant": a function that draws the arguments before the weight, and the weight.
CASES = {
    **{f"Local-{g.__name__}": lambda g=g: (elements(g, 2), scale()) for g in GROUPS},
    **{f"Between-{g.__name__}": lambda g=g: (elements(g, 3), scale()) for g in GROUPS},
    **{f"MovingFrameBetween-{g.__name__}": lambda g=g: (elements(g, 5), scale()) for g in (th.SE2, th.SE3)},
    **{f"DoubleIntegrator-{g.__name__}": lambda g=g: (integrator(g), scale()) for g in (th.Vector, th.SE2, th.SE3)},
    "GPMotionModel-Point2": lambda: (integrator(th.Point2), gaussian_process(2)),
    "GPMotionModel-SE2": lambda: (integrator(th.SE2), gaussian_process(3)),
    "Reprojection": lambda: (reprojection(), scale()),
    **{f"CameraReprojection-{model}": lambda model=model: (camera(model), scale()) for model in MODELS},
    "KnownPointReprojection": lambda: ([element(th.SE3), distant_point(), element(th.Point2), lens()], scale()),
    "InverseDepthReprojection": lambda: (
        [*elements(th.SE3, 2), uniform(0, 0.3, 1, kind=th.Vector), *[uniform(-0.2, 0.2, 2) for _ in "ab"], lens()],
        scale(),
    ),
    "InertialMotion": lambda: (inertial(), scale()),
    "BiasRandomWalk": lambda: ([vector(6), vector(6), uniform(0.2, 1, 1)], scale()),
    "PositionFix-SE2": lambda: ([element(th.SE2), uniform(-1, 1, 2), uniform(-1, 1, 2)], scale()),
    "PositionFix-SE3": lambda: ([element(th.SE3), uniform(-1, 1, 3), uniform(-1, 1, 3)], scale()),
    "Range-SE2": lambda: ([*elements(th.SE2, 2), uniform(1, 2, 1)], scale()),
    "Range-SE3": lambda: ([element(th.SE3), distant_point(), uniform(1, 2, 1)], scale()),
    "BearingRange-SE2": lambda: ([element(th.SE2), element(th.Point2), uniform(-3, 3, 1), uniform(1, 2, 1)], scale()),
    "BearingRange-SE3": lambda: ([element(th.SE3), distant_point(), uniform(-1, 0, 3), uniform(1, 2, 1)], scale()),
    "StereoReprojection": lambda: (
        [element(th.SE3), distant_point(), uniform(-1, 1, 3), lens(), uniform(0.1, 1, 1)],
        scale(),
    ),
    "HingeCost": lambda: ([vector(4), uniform(-0.6, -0.3, 4), uniform(0.3, 0.6, 4), uniform(0, 0.2, 4)], scale()),
    "Nonholonomic-SE2": lambda: ([element(th.SE2), vector(3)], scale()),
    "Nonholonomic-Vector": lambda: ([vector(3), vector(3)], scale()),
    "QuasiStaticPushingPlanar": lambda: ([*elements(th.SE2, 4), uniform(0.5, 2, 1)], scale()),
    "Collision2D-Point2": lambda: ([element(th.Point2), *field(shared=True), uniform(0, 1, 1)], scale()),
    "Collision2D-SE2": lambda: ([element(th.SE2), *field(shared=False), uniform(0, 1, 1)], scale()),
    "EffectorObjectContactPlanar": lambda: ([*elements(th.SE2, 2), *field(shared=True), uniform(0, 1, 1)], scale()),
}


class Case:
    def __init__(self, name):
        self.cls = getattr(th.eb, name.partition("-")[0])
        arguments, (self.weight_cls, self.weight_arguments) = CASES[name]()
        self.arguments = [argument for argument in arguments if isinstance(argument, Values)]
        self.options = arguments[len(self.arguments) :]

    def _build(self, wrap):
        weight = self.weight_cls(*map(wrap, self.weight_arguments))
        return self.cls(*map(wrap, self.arguments), *self.options, weight)

    def plain(self):
        """COUNT costs."""
        made = {}

        def wrap(values, k):
            k %= values.tensor.shape[1]
            return made.setdefault((id(values), k), values.kind(tensor=values.tensor[:, k].clone()))

        return [self._build(lambda values, k=k: wrap(values, k)) for k in range(COUNT)]

    def array(self):
        """One cost that stands for them all."""
        return self._build(lambda values: th.Array(values.kind, values.tensor.clone()))


def objective_of(costs, **options):
    objective = th.Objective(dtype=F64, **options)
    for cost in costs:
        objective.add(cost)
    return objective
