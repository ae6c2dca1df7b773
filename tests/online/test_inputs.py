"""Times, captured tensors and inertial arguments as users have them."""

import itertools
import pickle

import pytest
import torch
from torch.testing import assert_close

import solver as th

CLOCKS = {
    "float32": (torch.arange(60) * 0.1, 0.1, 3),
    "whole Unix microseconds": (range(17 * 10**14, 17 * 10**14 + 200, 10), 10, 3),
    "summed": (list(itertools.accumulate([0.1] * 220)), 0.1, 20),
    "summed from a Unix time": (list(itertools.accumulate([0.1] * 60, initial=1.7e9)), 0.1, 20),
}


@pytest.mark.parametrize("clock", CLOCKS)
def test_a_variable_as_old_as_the_lag_stays_and_an_older_one_leaves(clock):
    times, step, steps = CLOCKS[clock]
    smoother, x = th.Smoother(steps * step), []
    for time in times:
        x.append(th.Point2())
        smoother.update(th.Difference(x[-1], th.Point2(), th.ScaleCostWeight(1.0)), time=time)
        if len(x) % 7 == 0:
            (smoother := pickle.loads(pickle.dumps(smoother))).update([])
        assert len(smoother) == min(len(x), steps + 1)


@pytest.mark.parametrize("size", [2, 130])
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_a_residual_may_capture_a_sparse_matrix(layout, size):
    def motion(x, _):
        return x[1].tensor - (matrix @ x[0].tensor.T).T

    matrix, smoother = (0.5 * torch.eye(size)).to_sparse(layout=layout), th.Smoother(2)
    x = [th.Vector(size) for _ in range(4)]
    smoother.update(th.Difference(x[0], th.Vector(tensor=torch.ones(1, size)), th.ScaleCostWeight(1.0)))
    for t in (0, 1):
        smoother.update(th.AutoDiffCostFunction(x[t : t + 2], motion, size))
    assert_close(smoother.estimate(x[2]).tensor, torch.full((1, size), 0.25))
    matrix.values().mul_(2)
    with pytest.raises(ValueError, match="reads a tensor from outside that has changed"):
        smoother.update(th.AutoDiffCostFunction(x[2:], motion, size))


def test_bad_inertial_arguments_are_refused_by_name():
    samples = torch.randn(2, 2, 10, 3)
    with pytest.raises(ValueError, match=r"Preintegration \[1\] lasts no time"):
        th.eb.preintegrate(*samples, torch.tensor([[0.01], [0]]), 0.1, 0.1, integration_noise=0.1).weight()
    with pytest.raises(ValueError, match=r"bias of preintegration \[0\] is not finite"):
        th.eb.preintegrate(*samples, 0.01, 0.1, 0.1, torch.full((6,), torch.nan)).weight()
    motion, start = th.eb.preintegrate(*samples, 0.01, 0.1, 0.1), (th.SE3(), th.Vector(3))
    with pytest.raises(ValueError, match="arrays for a preintegration of K intervals"):
        motion.predict(*start, th.Array(th.Vector, torch.zeros(1, 4, 6)))
    for dof in (1, 3):
        with pytest.raises(ValueError, match="bias .* of dof 6"):
            motion.predict(*start, th.Vector(dof))
    gravity = th.Array(th.Vector, torch.tensor([[[0, 0, -9.81]]]))
    assert_close(motion.predict(*start, None, gravity)[0].tensor, motion.predict(*start)[0].tensor)
