"""A damping for each unknown changes the steps, and neither the cost nor the optimum."""

import pytest
import torch

import solver as th
from tests.problems import F64

OPTIMIZERS = {
    "Gauss-Newton": (th.GaussNewton, {}),
    "line search": (th.GaussNewton, {"line_search": True}),
    "default": (th.LevenbergMarquardt, {}),
    "fixed damping": (th.LevenbergMarquardt, {"adaptive_damping": False}),
    "adaptive damping": (th.LevenbergMarquardt, {"adaptive_damping": True}),
    "dogleg": (th.Dogleg, {"trust_region_init": 100.0}),
}
optimizers = pytest.mark.parametrize(("optimizer", "options"), OPTIMIZERS.values(), ids=OPTIMIZERS)


class Linear:
    """Three points, each seen through a matrix of its own together with one shared offset."""

    def __init__(self):
        torch.manual_seed(0)
        self.matrices, self.seen = torch.randn(2, 3, 5, 3, dtype=F64), torch.randn(2, 3, 5, dtype=F64)
        self.start = {"points": torch.zeros(2, 3, 2, dtype=F64), "offset": torch.zeros(2, 1, dtype=F64)}
        self.J = torch.cat(
            [torch.stack([torch.block_diag(*m[..., :2]) for m in self.matrices]), self.matrices[..., 2:].flatten(1, 2)],
            dim=2,
        )

    def solve(self, optimizer, options, **settings):
        def residual(optim_vars, aux_vars):
            x = torch.cat([v.tensor for v in optim_vars], 1)
            return (aux_vars[0].tensor * x[:, None]).sum(2) - aux_vars[1].tensor

        unknowns = [th.Array(th.Vector, self.start["points"], "points"), th.Vector(1, name="offset", dtype=F64)]
        data = [th.Array(th.Variable, self.matrices), th.Array(th.Variable, self.seen)]
        objective = th.Objective(dtype=F64)
        objective.add(th.AutoDiffCostFunction(unknowns, residual, 5, aux_vars=data))
        values, info = th.TheseusLayer(optimizer(objective, **settings))(self.start, options)
        return torch.cat([values["points"].flatten(1), values["offset"]], 1), info

    def step(self, added):
        matrix = self.J.mT @ self.J + torch.diag_embed(added)
        return torch.linalg.solve(matrix, self.J.mT @ self.seen.flatten(1)[..., None])[..., 0]


@optimizers
@pytest.mark.parametrize("graph", [False, True])
def test_a_step_has_the_damping_on_its_diagonal(optimizer, options, graph):
    problem = Linear()
    each, shared = torch.rand(2, 3, 1, dtype=F64).requires_grad_(graph), torch.tensor([0.5, 2.0], dtype=F64)
    damping = {"variable_damping": {"points": each, "offset": 3}, "relative_variable_damping": {"points": shared}}
    own = {"damping": 1e-14} if optimizer is th.LevenbergMarquardt else {}
    found, _ = problem.solve(optimizer, {**options, **damping, **own}, max_iterations=1)
    relative = shared.repeat(3) * problem.J.square().sum(1)[:, :6]
    added = torch.cat([each.expand(2, 3, 2).flatten(1) + relative, torch.full((2, 1), 3.0)], 1)
    torch.testing.assert_close(found, problem.step(added), rtol=1e-9, atol=1e-9)


@optimizers
def test_convergence_is_to_the_undamped_optimum(optimizer, options):
    problem = Linear()
    found, info = problem.solve(optimizer, {**options, "variable_damping": {"points": 2.0}}, max_iterations=500)
    assert (info.status == th.NonlinearOptimizerStatus.CONVERGED).all()
    torch.testing.assert_close(found, problem.step(torch.zeros(2, 7)), rtol=0, atol=1e-3)
    _, info = problem.solve(optimizer, {**options, "variable_damping": {"points": 1e12}})
    assert (info.status != th.NonlinearOptimizerStatus.CONVERGED).all()


@pytest.mark.parametrize("mode", [{}, {"backward_mode": "truncated", "backward_num_iterations": 3}])
def test_unrolled_gradients_reach_it(mode):
    problem = Linear()

    def solution(absolute, relative):
        damping = {"variable_damping": {"points": absolute}, "relative_variable_damping": {"offset": relative}}
        return problem.solve(th.GaussNewton, {**damping, **mode}, max_iterations=3)[0]

    inputs = [(1 + torch.rand(shape, dtype=F64)).requires_grad_() for shape in ((3, 2), (2, 1))]
    assert torch.autograd.gradcheck(solution, inputs, fast_mode=True)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (0.1, "maps variables' names"),
        ({"point": 1.0}, "'point' is not an optimisation variable"),
        ({"points": torch.ones(2, 3)}, r"'points' has shape \(2, 3\).*\(2, 3, 2\)"),
        ({"points": torch.ones(5, 3, 2)}, r"'points' has shape \(5, 3, 2\)"),
        ({"offset": -1.0}, "'offset' must be finite and not negative, but holds -1"),
        ({"offset": torch.nan}, "holds nan"),
        ({"offset": [torch.ones((), requires_grad=True)]}, "'offset' must be numbers or one tensor.*list"),
        ({"offset": th.Variable(torch.ones(1, 1))}, "'offset' must be numbers or one tensor.*Variable"),
    ],
)
def test_a_bad_value_is_named(value, message):
    with pytest.raises(ValueError, match=message):
        Linear().solve(th.GaussNewton, {"variable_damping": value})


def test_a_mode_that_cannot_reach_it_says_so():
    damping = {"points": torch.ones((), dtype=F64, requires_grad=True)}
    with pytest.warns(UserWarning, match="no gradient reaches variable_damping"):
        Linear().solve(th.GaussNewton, {"variable_damping": damping, "backward_mode": "implicit"})
