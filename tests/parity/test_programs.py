"""Programs that lean on what Theseus happens to allow."""

import importlib
import pkgutil

import pytest
import torch

import solver
from tests.parity.programs import EXACTLY, agree, random, theseus


def solved(th, cost, inputs=None, optimizer="GaussNewton", iterations=2, **options):
    objective = th.Objective()
    objective.add(cost)
    layer = th.TheseusLayer(getattr(th, optimizer)(objective, max_iterations=iterations, **EXACTLY))
    return layer(inputs or {}, options)[0]


def curve(th):
    x = th.Vector(tensor=torch.ones(1, 1), name="x")
    return th.AutoDiffCostFunction([x], lambda optim_vars, aux_vars: optim_vars[0].tensor ** 2 - 2, 1)


@pytest.mark.parametrize("junk", [0.0, -1e30, float("nan")])
def test_placeholders(junk):
    def program(th):
        data, size = th.Variable(torch.full((1, 9, 9), junk), "grid"), th.Variable(torch.full((1, 1), junk), "size")
        point, margin = th.Point2(torch.ones(1, 2), "x"), th.Variable(torch.full((1, 1), junk), "margin")
        cost = th.eb.Collision2D(point, th.Point2(), data, size, margin, th.ScaleCostWeight(1.0))
        inputs = {"grid": torch.rand(1, 9, 9), "size": torch.full((1, 1), 0.7), "margin": torch.full((1, 1), 2.0)}
        return solved(th, cost, inputs, "LevenbergMarquardt", 1, adaptive_damping=False, damping=5.0)

    agree(program)


def test_variables_in_place_of_tensors():
    def program(th):
        copies = [getattr(th, group)(tensor=random(th, group)) for group in ("Vector", "Point2", "SE2", "SO3", "SE3")]
        plain, coordinates = th.Variable(torch.randn(2, 3)), th.Vector(tensor=torch.randn(2, 3))
        return copies, th.Vector(tensor=plain), th.SE2(x_y_theta=coordinates), th.SE2.exp_map(coordinates)

    agree(program)


@pytest.mark.parametrize("optimizer", ["GaussNewton", "LevenbergMarquardt"])
def test_junk_in_options_that_are_not_used(optimizer):
    unused = "backward_num_iterations dlm_epsilon damping_eps down_damping_ratio up_damping_ratio damping_accept"
    options = dict.fromkeys(unused.split(), "None")
    agree(lambda th: solved(th, curve(th), None, optimizer, 2.0, adaptive_damping=False, **options))


@pytest.mark.parametrize("batch", [1, 3])
def test_jacobian_with_a_spare_axis(batch):
    def program(th):
        class Cost(th.CostFunction):
            def __init__(self, x, weight, name=None):
                super().__init__(weight, name=name)
                self.x = x
                self.register_optim_vars(["x"])

            def dim(self):
                return 2

            def error(self):
                return self.x.tensor.exp() - 2

            def jacobians(self):
                return [self.x.tensor.exp().diag_embed()[None]], self.error()

            def _copy_impl(self, new_name=None):
                return Cost(self.x.copy(), self.weight.copy(), new_name)

        return solved(th, Cost(th.Vector(tensor=torch.randn(batch, 2), name="x"), th.DiagonalCostWeight([[2.0, 3.0]])))

    agree(program)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_public_names_can_be_imported_from_the_files_that_define_them():
    packages = (theseus, theseus.eb, importlib.import_module("theseus.utils"), theseus.optimizer.nonlinear)
    shared = [(name, value) for package in packages for name, value in vars(package).items() if callable(value)]
    ours = {name for package in (solver, solver.eb, solver.utils, solver.optimizer) for name in package.__all__}
    places = {(value.__module__, name) for name, value in shared if name in ours and name != "DeviceType"}
    assert len(places) > 90
    for module, name in places - {("theseus.embodied.misc.local_cost_fn", "Difference")}:
        path = module.replace("theseus", "solver", 1)
        assert getattr(importlib.import_module(path), name) is pkgutil.resolve_name(f"solver:{path[7:]}.{name}")
