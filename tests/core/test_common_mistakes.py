"""What newcomers write first either works, or gets a message with the remedy."""

import contextlib

import numpy as np
import pytest
import torch

import solver as th


def states():
    return th.Array(th.Vector, torch.zeros(1, 5, 2), "x")


MISTAKES = {
    r"\(B, N, 2\).*\(5, 2\)\. For a single batch element": lambda: states().update(torch.zeros(5, 2)),
    r"\(B, N, 2\).*\(1, 5, 3\)\.$": lambda: states().update(torch.zeros(1, 5, 3)),
    r"may change\. For a single batch element": lambda: th.SE3().update(torch.eye(3, 4)),
    r"may change\.$": lambda: th.Vector(2).update(torch.zeros(3)),
    "first three rows": lambda: th.SE3(tensor=torch.eye(4)[None]),
    r"SE2\(x_y_theta=": lambda: th.Array(th.SE2, torch.zeros(1, 5, 3)),
    "takes an optimizer.*not Objective": lambda: th.TheseusLayer(th.Objective()),
    "takes an optimizer.*not the class GaussNewton": lambda: th.TheseusLayer(th.GaussNewton),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_the_message_gives_the_remedy(message):
    with pytest.raises(ValueError, match=message):
        MISTAKES[message]()


@pytest.mark.parametrize(("target", "nearest"), [([9, 9, 9], [9, 2, 3]), ([-9, -9, -9], [-1, -9, 0])])
def test_none_in_a_list_is_no_bound(target, nearest):
    x, objective = th.Vector(3), th.Objective()
    objective.add(th.Difference(x, th.Vector(tensor=torch.tensor([target]).float()), th.ScaleCostWeight(1.0)))
    objective.set_bounds(x, [-1, None, 0], [None, 2, 3])
    th.GaussNewton(objective).optimize()
    assert x.tensor[0].tolist() == pytest.approx(nearest)


def test_columns_of_samples_get_a_warning_at_once():
    column = np.arange(5.0)[:, None]
    with pytest.warns(RuntimeWarning, match="each curve has one sample for several parameters"):
        th.curve_fit(lambda x, a, b: a * x + b, column, 2 * column + 1)


@pytest.mark.parametrize("group", [th.SO2, th.SE2, th.SO3, th.SE3])
def test_a_start_off_the_manifold_is_reported_once(group):
    good, bad, objective = group(name="good"), group(name="bad"), th.Objective()
    for variable in (good, bad):
        objective.add(th.Difference(variable, group(), th.ScaleCostWeight(1.0)))
    layer, start = th.TheseusLayer(th.LevenbergMarquardt(objective)), {"bad": 2 * bad.tensor}
    layer()  # The first values are valid.
    with pytest.warns(UserWarning, match=f"'bad' is not a valid {group.__name__}") as caught:
        layer(start), layer(start)
    assert len(caught) == 1


@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize("kind", ["encoder", "attention", "recurrent"])
@pytest.mark.filterwarnings("error:.*random numbers")
def test_a_residual_warns_once_it_draws_random_numbers(native, dropout, kind):
    def residual(x, _):
        return call(torch.nn.functional.normalize(x[0].tensor)[:, None])[:, 0]

    block, call = {
        "encoder": (torch.nn.TransformerEncoderLayer(4, 1, 4, dropout, batch_first=True), lambda x: block(x)),
        "attention": (torch.nn.MultiheadAttention(4, 1, dropout, batch_first=True), lambda x: block(x, x, x)[0]),
        "recurrent": (torch.nn.GRU(4, 4, 2, batch_first=True, dropout=dropout), lambda x: block(x)[0]),
    }[kind]
    block.eval()
    objective = th.Objective(native=native)
    objective.add(th.AutoDiffCostFunction([th.Vector(tensor=torch.rand(1, 4))], residual, 4, name="net"))
    objective.error()
    block.train()
    with pytest.warns(UserWarning, match="'net' draws random numbers") if dropout else contextlib.nullcontext():
        objective.error()
