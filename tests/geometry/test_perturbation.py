import pytest
import torch
from torch.autograd.functional import hessian, jacobian

import solver as th
from solver.geometry._perturbation import perturbation


class Halting(th.SE2):
    def _retract_impl(self, delta):
        return super()._retract_impl(delta / 2)


class Doubling(th.Point2):
    def _retract_impl(self, delta):
        return super()._retract_impl(2 * delta)


@pytest.mark.parametrize("kind", [th.SO2, th.SE2, th.SO3, th.SE3, th.Sim3, th.Point3, Halting, Doubling])
def test_it_is_the_retraction_to_second_order(kind):
    x = kind.rand(2, dtype=torch.float64)
    zero, weights = torch.zeros(2, x.dof(), dtype=torch.float64), torch.randn_like(x.tensor)

    def derivatives(move):
        def projected(delta):
            return (move(delta) * weights).sum()

        return move(zero), jacobian(projected, zero), hessian(projected, zero)

    found = derivatives(lambda delta: perturbation(x)(x, delta))
    torch.testing.assert_close(found, derivatives(lambda delta: x.retract(delta).tensor), rtol=0, atol=1e-14)
