"""What programs may leave unsaid or name as they like."""

import functools
import pickle
import warnings

import pytest
import torch

import solver as th


def renamed(unknowns, data):
    return unknowns[0].tensor - data[0].tensor


class Module(torch.nn.Module):
    def forward(self, x, y):
        return renamed(x, y)

    def method(self, optim_vars, data):
        return renamed(optim_vars, data)


FUNCTIONS = {
    "renamed": renamed,
    "module": Module(),
    "method": Module().method,
    "decorated": torch.enable_grad()(renamed),
    "partial": functools.partial(lambda scale, x, y, shift: scale * renamed(x, y) + shift, 2, shift=0),
    "starred": lambda *roles: renamed(*roles),
    "positional only": lambda optim_vars, aux_vars, /: renamed(optim_vars, aux_vars),
    "swapped": lambda aux_vars, optim_vars: renamed(optim_vars, aux_vars),
    "keywords only": lambda **roles: renamed(roles["optim_vars"], roles["aux_vars"]),
}


def layer_of(function, native=True):
    objective, y = th.Objective(native=native), th.Variable(torch.full((1, 1), 3.0))
    objective.add(th.AutoDiffCostFunction([th.Vector(1, name="x")], function, 1, aux_vars=[y]))
    return th.TheseusLayer(th.GaussNewton(objective))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_residual_names_its_arguments(native, name):
    layer = layer_of(FUNCTIONS[name], native)
    assert layer()[0]["x"].item() == pytest.approx(3) and next(iter(layer.objective)).error().item() == 0


def test_calling_convention_is_stored():
    assert pickle.loads(pickle.dumps(layer_of(renamed)))()[0]["x"].item() == pytest.approx(3)


def test_one_name_in_the_wrong_place_is_refused():
    with pytest.raises(ValueError, match="Swap its parameters"):
        layer_of(lambda data, optim_vars: renamed(optim_vars, data))


def test_options():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        layer_of(renamed)(None, {"backward_mode": "implicit", "__keep_final_step_size__": True})
    with pytest.raises(ValueError, match="step_size must be a number, not 'None'"):
        layer_of(renamed)(None, {"step_size": "None"})


def test_placeholder_that_is_never_filled_is_named(native):
    size, objective = th.Variable(-torch.ones(1, 1), "size"), th.Objective(native=native)
    cost = th.eb.Collision2D(th.Point2(), th.Point2(), torch.ones(1, 4, 4), size, 2.0, th.ScaleCostWeight(1.0))
    objective.add(th.RobustCostFunction(cost, th.HuberLoss, 0.0))
    with pytest.raises(RuntimeError, match="its input 'size' must be positive, but holds -1"):
        th.LevenbergMarquardt(objective).optimize()


def test_imports_from_the_files_of_theseus():
    import solver.embodied.collision.signed_distance_field as field
    from solver.optimizer.nonlinear.levenberg_marquardt import LevenbergMarquardt
    from solver.utils.utils import Timer

    from solver.core.cost_function import AutoDiffCostFunction

    found = field.SignedDistanceField2D, AutoDiffCostFunction, LevenbergMarquardt, Timer, th.geometry.se3.SE3
    assert found == (
        th.eb.SignedDistanceField2D,
        th.AutoDiffCostFunction,
        th.LevenbergMarquardt,
        th.utils.Timer,
        th.SE3,
    )
    with pytest.raises(ImportError):
        from solver.geometry.se3 import Absent  # noqa: F401


def test_misplaced_options_are_sent_to_their_place():
    layer = layer_of(renamed)
    with pytest.warns(UserWarning, match="'max_iterations'.*constructor, or to set_params"):
        layer(None, {"max_iterations": 5})
    with pytest.warns(UserWarning, match="'backward_mode'.*optimizer_kwargs"):
        th.GaussNewton(layer.objective, backward_mode="implicit")
    with pytest.warns(UserWarning, match=r"'damping', and ignores it(\.|.*'variable_damping')"):
        layer(None, {"damping": 1.0})


@pytest.mark.parametrize(
    "outside",
    [
        lambda x: torch.from_numpy(x.detach().numpy() ** 3),
        lambda x: torch.tensor([[value.item() ** 3] for value in x]),
        lambda x: x.detach() ** 3,
    ],
)
def test_advice_to_use_numeric_jacobians_can_be_followed(native, outside):
    y, objective = torch.tensor([[8.0], [27.0]], requires_grad=True), th.Objective(native=native)
    x, residual = th.Vector(tensor=torch.ones(2, 1), name="x"), lambda x, y: outside(x[0].tensor) - y[0].tensor
    objective.add(th.AutoDiffCostFunction([x], residual, 1, None, [th.Variable(y)], autograd_mode="numeric"))
    found = th.TheseusLayer(th.LevenbergMarquardt(objective))(None, {"backward_mode": "implicit"})[0]["x"]
    torch.testing.assert_close(found, torch.tensor([[2.0], [3.0]]), atol=1e-4, rtol=0)
    torch.testing.assert_close(torch.autograd.grad(found.sum(), y)[0], 1 / (3 * found**2), atol=0, rtol=1e-2)
