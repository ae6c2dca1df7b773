"""A residual's derivatives are those of the plain function, however torch wraps it, and however often it has run."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import solver as th
from tests.problems import vector_problem

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit")
F64 = torch.float64

WRAPPERS = {
    "script": lambda net: torch.jit.script(net),
    "trace": lambda net: torch.jit.trace(net, torch.ones(1, 2, dtype=F64)),
    "fx": torch.fx.symbolic_trace,
    "checkpoint": lambda net: lambda x: checkpoint(net, x, use_reentrant=False),
    "vmap": torch.vmap,
}


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_the_solution_and_its_gradients(native, wrapper, batch):
    net = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 2)).double()
    wrapped, truth = WRAPPERS[wrapper](net), torch.randn(batch, 2, dtype=F64)
    y = (2 * truth + net(truth)).detach().requires_grad_()
    # At a root, the gradient of the solution is that of one Newton step.
    slopes = torch.vmap(torch.func.jacrev(lambda x: 2 * x + net(x)))(truth).detach()
    newton = torch.linalg.solve(slopes, y - net(truth))
    expected = torch.autograd.grad(newton.sum(), [y, *net.parameters()])

    objective = vector_problem(lambda x, y: 2 * x + wrapped(x) - y, 0 * truth, 2, native, {"y": y})
    layer = th.TheseusLayer(th.LevenbergMarquardt(objective))
    for _ in range(3):  # TorchScript optimises a function after its first calls.
        x = layer({"x": 0 * truth, "y": y}, {"backward_mode": "implicit"})[0]["x"]
        torch.testing.assert_close(x, truth)
        torch.testing.assert_close(torch.autograd.grad(x.sum(), [y, *net.parameters()]), expected)


def test_a_residual_that_calls_autograd_sees_shared_data_as_it_is(native):
    def slope(p, w, y):
        return torch.autograd.grad(p.square().sum() / 2, p, create_graph=True)[0] * w / w.sum() - y

    w, truth = torch.rand(1, 5, dtype=F64), torch.randn(3, 1, dtype=F64)
    objective = vector_problem(slope, 0 * truth, 5, native, {"w": w, "y": truth * w / w.sum()})
    torch.testing.assert_close(th.TheseusLayer(th.GaussNewton(objective))()[0]["x"], truth)
