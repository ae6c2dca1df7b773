"""An edit outdates the layouts of the objectives that hold what was edited, and of no others."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch.testing import assert_close

import solver as th
from tests.embodied.cases import F64, objective_of


def point(x, name=None):
    return th.Point2(tensor=torch.tensor([[x, 0.0]], dtype=F64), name=name)


def scale(x):
    return th.ScaleCostWeight(th.Variable(torch.tensor([[x]], dtype=F64)))


def prior(weight=None, name="prior"):
    """Its error is (3, 0), before the weight."""
    return th.Difference(point(4.0, f"{name}_x"), point(1.0), weight or scale(1.0), name)


def robust(cost):
    """The radius is so large that the loss is the square."""
    return th.RobustCostFunction(cost, th.HuberLoss, 20.0, name=cost.name)


def assert_error(objective, expected):
    assert_close(objective.error_metric().item(), expected**2 / 2)


EDITS = {  # Each makes the weighted error (6, 0).
    "cost": lambda cost: cost.set_aux_var_at(0, point(-2.0)),
    "weight": lambda cost: setattr(cost.weight, "scale", scale(2.0).scale),
    "new weight": lambda cost: setattr(cost, "weight", scale(2.0)),
}
DUPLICATES = {
    "copy": lambda objective: objective.copy(),
    "detach": lambda objective: objective.detach(),
    "deepcopy": copy.deepcopy,
    "pickle": lambda objective: pickle.loads(pickle.dumps(objective)),
    "layer": lambda objective: copy.deepcopy(th.TheseusLayer(th.GaussNewton(objective))).objective,
}


@pytest.mark.parametrize("wrap", [lambda cost: cost, robust, lambda cost: robust(robust(cost))])
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_reaches_every_holder_and_no_other(edit, wrap):
    cost = prior()
    holders, other = [objective_of([wrap(cost)]) for _ in range(2)], objective_of([wrap(prior())])
    layout, *_ = (objective._current_layout() for objective in (other, *holders))
    EDITS[edit](cost)
    for objective in holders:
        assert_error(objective, 6)
        assert set(cost.aux_vars) | set(cost.weight.aux_vars) <= set(objective.aux_vars.values())
    assert other._current_layout() is layout


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("duplicate", DUPLICATES)
def test_a_duplicate_follows_its_own_edits_only(duplicate, edit):
    original = objective_of([robust(prior())])
    twin = DUPLICATES[duplicate](original)
    layout, _ = original._current_layout(), twin._current_layout()
    EDITS[edit](twin.cost_functions["prior"].cost_function)
    assert_error(twin, 6)
    assert original._current_layout() is layout
    layout = twin._current_layout()
    EDITS[edit](original.cost_functions["prior"].cost_function)
    assert twin._current_layout() is layout


def test_a_new_weight_is_followed_and_the_one_it_replaced_is_not():
    objective = objective_of([cost := prior(old := scale(1.0))])
    cost.weight = scale(5.0)
    layout = objective._current_layout()
    old.scale = scale(7.0).scale
    assert objective._current_layout() is layout
    EDITS["weight"](cost)
    assert_error(objective, 6)


def test_an_erased_cost_is_not_followed_but_the_weight_that_it_shared_is():
    kept = prior()
    objective = objective_of([erased := prior(kept.weight, "erased"), kept])
    objective.erase("erased")
    layout = objective._current_layout()
    EDITS["cost"](erased)
    assert objective._current_layout() is layout
    EDITS["weight"](erased)
    assert_error(objective, 6)


def test_an_edit_that_cannot_be_watched_is_found_at_the_next_evaluation():
    class Listed(th.CostFunction):
        weight = property(lambda self: self.weights[0], lambda self, weight: setattr(self, "weights", [weight]))

        def __init__(self):
            super().__init__(scale(1.0))
            self.x = point(3.0)
            self.register_optim_var("x")

        def dim(self):
            return 2

        def error(self):
            return self.x.tensor

    objective = objective_of([cost := Listed()])
    assert_error(objective, 3)
    cost.weights[0] = scale(2.0)
    assert_error(objective, 6)
    assert list(objective.aux_vars.values()) == [cost.weight.scale]


def test_a_constraint_is_followed():
    cost = prior()
    objective = objective_of([cost])
    objective.add_constraint(constraint := th.Difference(cost.var, point(2.0), scale(1.0)))
    optimizer = th.LevenbergMarquardt(objective)
    optimizer.optimize()
    constraint.target = point(3.0)
    optimizer.optimize()
    assert_close(cost.var.tensor, point(3.0).tensor, atol=1e-6, rtol=0)


def test_a_bad_edit_is_refused_until_it_is_mended():
    objective = objective_of([cost := prior()])
    cost.target = point(-2.0, "prior_x")
    for _ in range(2):
        with pytest.raises(ValueError, match="has the name of another"):
            objective.error()
    EDITS["cost"](cost)
    assert_error(objective, 6)


def test_a_cost_that_is_restored_after_its_objective_is_followed():
    cost = prior()
    cost.objective = objective_of([cost])
    twin = pickle.loads(pickle.dumps(cost))
    assert_error(twin.objective, 3)
    EDITS["weight"](twin)
    assert_error(twin.objective, 6)


def test_a_variable_that_one_objective_renames_is_renamed_in_the_others():
    def reprojection():
        place, focal = th.Point3(tensor=torch.ones(1, 3, dtype=F64)), th.Vector(tensor=torch.ones(1, 1, dtype=F64))
        return th.eb.Reprojection(th.SE3(dtype=F64), place, point(0.0), focal)

    first = objective_of([cost := reprojection()])
    name = cost.calib_k1.name
    objective_of([reprojection(), cost])
    first.update()
    assert cost.calib_k1.name != name and first.aux_vars[cost.calib_k1.name] is cost.calib_k1


def test_a_shared_weight_keeps_nothing_of_past_objectives():
    weight = scale(1.0)
    past = [weakref.ref(objective_of([prior(weight)])) for _ in range(5)]
    gc.collect()
    objective = objective_of([prior(weight)])
    assert not any(reference() for reference in past) and len(weight._watchers) == 1
    weight.scale = scale(2.0).scale
    assert_error(objective, 6)
