"""What a user's callbacks and steps leave behind them."""

import contextlib

import pytest
import torch

import solver as th
from tests.problems import tensor, vector_problem

pytestmark = pytest.mark.filterwarnings("error:The gradient", "ignore:The solve failed")


class Momentum(th.GaussNewton):
    def reset(self, **options):
        self.velocity = 0

    def compute_delta(self, **options):
        self.velocity = 0.9 * self.velocity + 0.1 * super().compute_delta(**options).nan_to_num()
        return self.velocity


def clamp(optimizer, *_):
    x = optimizer.objective.optim_vars["x"]
    x.update(x.tensor.clamp(max=1.5))


@pytest.mark.parametrize("repeated", ["never", "truncated", "failure"])
@pytest.mark.parametrize(
    ("kind", "callback", "strays"),
    [(th.GaussNewton, lambda *_: None, False), (th.GaussNewton, clamp, True), (Momentum, None, True)],
)
def test_steps_that_cannot_be_repeated_warn(kind, callback, strays, repeated):
    a = tensor([[9.0], [torch.nan if repeated == "failure" else 2]]).requires_grad_()
    objective = vector_problem(lambda x, a: x**3 - a, [[1.0], [1.0]], 1, data={"a": a})
    mode = {"backward_mode": "truncated", "backward_num_iterations": 3} if repeated == "truncated" else {}
    with (
        pytest.warns(RuntimeWarning, match="ended elsewhere")
        if strays and repeated != "never"
        else contextlib.nullcontext()
    ):
        kind(objective, max_iterations=3, rel_err_tolerance=0).optimize(end_iter_callback=callback, **mode)


def test_the_linearization_of_a_callback_does_not_outlive_the_solve():
    optimizer = th.LevenbergMarquardt(vector_problem(lambda x: x**3 - 1, [[10.0]], 1), max_iterations=50)
    system = optimizer.linear_solver.linearization
    optimizer.optimize(end_iter_callback=lambda _, info, delta, k: k or system.linearize())
    assert system.AtA.item() == pytest.approx(9)
