"""Costs and weights of the user's that build on the ready-made ones."""

import pytest
import torch

import solver as th

ONE = th.ScaleCostWeight(1.0)


def vector(value, name=None):
    return th.Vector(tensor=torch.tensor([[value]]), name=name)


def solved(*costs):
    objective = th.Objective()
    for cost in costs:
        objective.add(cost)
    return {name: x.item() for name, x in th.TheseusLayer(th.GaussNewton(objective))()[0].items()}


@pytest.mark.parametrize("mode", [None, "vmap", "numeric"])
@pytest.mark.filterwarnings("error:.*random numbers")
def test_super_gives_the_parent_s_jacobians(mode):
    class Doubled(th.Difference if mode is None else th.AutoDiffCostFunction):
        def error(self):
            return 2 * super().error()

        def jacobians(self):
            (slope,), error = super().jacobians()
            return [2 * slope], 2 * error

    x = vector(0.0, "x")
    cost = Doubled([x], lambda v, _: v[0].tensor - 1, 1, autograd_mode=mode) if mode else Doubled(x, vector(1.0), ONE)
    assert solved(cost, th.Difference(x, vector(0.0), ONE))["x"] == pytest.approx(4 / 5, abs=1e-4)


def test_a_class_that_only_guards_jacobians_keeps_the_error_and_a_mismatch_is_reported():
    class Biased(th.Difference):
        def error(self):
            return super().error() - 1

    class Guarded(Biased):
        def jacobians(self):
            return super().jacobians()

    class Further(Guarded):
        def error(self):
            return super().error() - 1

    class Mismatched(Biased):
        def error(self):
            return super().error() - 1

        def jacobians(self):
            return super().jacobians()

    assert solved(Guarded(vector(0.0, "x"), vector(2.0), ONE))["x"] == pytest.approx(3)
    assert solved(Further(vector(0.0, "x"), vector(2.0), ONE))["x"] == pytest.approx(4)
    with pytest.warns(UserWarning, match="gives another error"):
        solved(Mismatched(vector(0.0), vector(2.0), ONE))


def test_a_subclass_may_add_an_unknown():
    class Switchable(th.Between):
        def __init__(self, first, second, measured, switch):
            super().__init__(first, second, measured, ONE)
            self.switch = switch
            self.register_optim_var("switch")

        def error(self):
            return super().error() * self.switch.tensor

        def jacobians(self):
            (blocks, error), scale = super().jacobians(), self.switch.tensor
            return [*[J * scale[..., None] for J in blocks], error[..., None]], error * scale

    blocks, error = Switchable(vector(1.0), vector(5.0), vector(1.0), vector(0.5)).jacobians()
    assert [x.item() for x in (*blocks, error)] == [-0.5, 0.5, 3, 1.5]


def test_a_cost_may_delegate_to_a_ready_made_one():
    class Wrapper(th.CostFunction):
        def __init__(self, x, target):
            super().__init__(ONE)
            self.x, self.inner = x, th.Difference(x, vector(target), th.ScaleCostWeight(1.0))
            self.register_optim_var("x")

        def dim(self):
            return 1

        def error(self):
            return self.inner.error()

    x = vector(0.0, "x")
    assert solved(Wrapper(x, 1.0), Wrapper(x, 2.0))["x"] == pytest.approx(1.5)


@pytest.mark.filterwarnings("error")
def test_a_weight_that_depends_on_the_error_is_reported():
    class Weight(th.CostWeight):
        def __init__(self, power):
            super().__init__()
            self.power = power

        def factor(self, error):
            return 2 * (1 + error.square()) ** self.power

        def weight_error(self, error):
            return self.factor(error) * error

        def weight_jacobians_and_error(self, jacobians, error):
            return [self.factor(error)[..., None] * J for J in jacobians], self.weight_error(error)

    assert solved(th.Difference(vector(0.0, "x"), vector(0.1), Weight(0)))["x"] == pytest.approx(0.1)
    with pytest.warns(UserWarning, match="depends on the error"):
        solved(th.Difference(vector(0.0), vector(0.1), Weight(-0.5)))


def test_an_objective_s_own_retraction_is_refused():
    class Short(th.Objective):
        def retract_vars_sequence(self, delta, *others):
            super().retract_vars_sequence(delta.clamp(-1, 1), *others)

    with pytest.raises(ValueError, match="Short overrides retract_vars_sequence"):
        th.GaussNewton(Short())


def test_an_error_and_its_jacobians_from_two_classes_are_compared():
    class Doubled(th.Difference):
        def error(self):
            return 2 * super().error()

    class Twice(Doubled):
        def jacobians(self):
            (slope,), error = super().jacobians()
            return [2 * slope], 2 * error

    with pytest.warns(UserWarning, match="gives another error"):
        solved(Twice(vector(0.0), vector(2.0), ONE))


@pytest.mark.parametrize(("base", "one"), [(th.ScaleCostWeight, 1.0), (th.MatrixCostWeight, torch.eye(1))])
def test_a_weight_that_extends_both_of_its_parent_s_methods(base, one):
    class Doubled(base):
        def weight_error(self, error):
            return 2 * super().weight_error(error)

        def weight_jacobians_and_error(self, jacobians, error):
            (slope,), error = super().weight_jacobians_and_error(jacobians, error)
            return [2 * slope], 2 * error

    x = vector(0.0, "x")
    cost = th.AutoDiffCostFunction([x], lambda v, _: v[0].tensor - 1, 1, Doubled(one), autograd_mode="numeric")
    assert solved(cost, th.Difference(x, vector(0.0), ONE))["x"] == pytest.approx(4 / 5, abs=1e-4)


def test_an_override_in_a_robust_cost_is_reported():
    class Doubled(th.RobustCostFunction):
        def weighted_error(self):
            return 2 * super().weighted_error()

    with pytest.warns(UserWarning, match="ignores Doubled.weighted_error"):
        solved(Doubled(th.Difference(vector(0.0), vector(2.0), ONE), th.HuberLoss, 9.0))


def test_a_weight_that_extends_one_method_alone_is_reported():
    class Doubled(th.ScaleCostWeight):
        def weight_error(self, error):
            return 2 * super().weight_error(error)

    cost = th.AutoDiffCostFunction(
        [vector(0.0)], lambda v, _: v[0].tensor - 1, 1, Doubled(1.0), autograd_mode="numeric"
    )
    with pytest.warns(UserWarning, match="gives another error"):
        solved(cost)
