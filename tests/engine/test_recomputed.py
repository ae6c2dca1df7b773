"""The unrolled backward pass of programs, which computes J again, against that of torch, which saves it."""

import pytest
import torch

import solver as th
from tests.problems import F64

PIXELS, WIDTH = 150, 4


def unrolled(native, optimizer, i, j, **options):
    """Two steps on dense edges between three frames. Gives the loss, and what it is differentiated in."""
    generator = torch.Generator().manual_seed(0)
    count = i.shape[-1] * PIXELS
    shapes = (2, 3, WIDTH), (1, PIXELS, 1), (1, count, 2), (2, PIXELS, 1), (1, 1)
    learned = [torch.rand(shape, generator=generator, dtype=F64).requires_grad_() for shape in shapes]
    frames, depths, target, damping, log_radius = learned

    def error(unknowns, known):
        host, other, depth = (x.tensor for x in unknowns)
        shared = (host * other.flip(1)).sin() + host - other
        return shared[:, :2] * depth.exp() + shared[:, 2:] * known[0].tensor - known[0].tensor.square()

    x, d = th.Array(th.Vector, frames, "frames"), th.Array(th.Vector, depths, "depths")
    hosts, others = (th.Index(k.repeat_interleave(PIXELS, -1), name) for k, name in ((i, "i"), (j, "j")))
    unknowns = [x[hosts], x[others], d[torch.arange(count) % PIXELS]]
    cost = th.AutoDiffCostFunction(unknowns, error, 2, aux_vars=[th.Array(th.Variable, target)])
    objective = th.Objective(dtype=F64, native=native)
    objective.add(th.RobustCostFunction(cost, th.WelschLoss, th.Variable(log_radius)))
    objective.fix(x[:1])
    layer = th.TheseusLayer(optimizer(objective, max_iterations=2, abs_err_tolerance=0, rel_err_tolerance=0))
    values, _ = layer({}, {"variable_damping": {"depths": 1 + damping, "frames": 50.0}, **options})
    return values["frames"].sin().sum() + values["depths"].sin().sum(), learned


@pytest.mark.parametrize(
    "optimizer, i, j",
    [
        (th.GaussNewton, [0, 1, 2], [1, 2, 0]),
        (th.Dogleg, [0, 1, 2], [1, 2, 0]),
        (th.LevenbergMarquardt, [[0, 1, 2], [2, -1, 0]], [[1, 2, 0], [1, -1, 1]]),
        (th.LevenbergMarquardt, [0, 1, 2], [1, 2, 2]),
    ],
)
def test_two_orders_of_derivatives_are_those_of_the_eager_path(optimizer, i, j):
    found = []
    for native in True, False:
        loss, learned = unrolled(native, optimizer, torch.tensor(i), torch.tensor(j))
        first = torch.autograd.grad(loss, learned, retain_graph=True)
        again = torch.autograd.grad(loss, learned, create_graph=True)
        found.append([first, again, torch.autograd.grad(sum(x.square().sum() for x in again), learned)])
    assert all(x.any() for order in found[1] for x in order)
    torch.testing.assert_close(*found, rtol=1e-9, atol=1e-9)


def test_no_jacobian_is_saved():
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
        unrolled(True, th.GaussNewton, torch.tensor([0, 1, 2]), torch.tensor([1, 2, 0]))
    residuals = 2 * 3 * PIXELS * 2
    assert 0 < max(sizes) <= residuals
