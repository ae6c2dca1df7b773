"""A residual that depends on the batch is solved as written, or draws a warning. Any other stays on the fast path."""

import math

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

import solver as th
from tests.problems import F64, TIGHT, tensor, vector_problem

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
A = tensor([[1.0, 2], [3, 5], [-1, 4]])


def solve(objective, inputs=None, **options):
    layer = th.TheseusLayer(th.GaussNewton(objective, max_iterations=4, **TIGHT))
    return layer(inputs, options)[0]["x"], layer.optimizer.explain()


TARGETS = {
    "size": lambda a: a / math.sqrt(len(a)),
    "maximum": lambda a: a / a.max(),
    "maximum in Python": lambda a: a / a.max().item(),
    "first": lambda a: a - a[0],
    "running sum": lambda a: a.cumsum(0),
    "loop": lambda a: torch.stack([(i + 1) * row for i, row in enumerate(a)]),
    "position": lambda a: a * torch.arange(len(a))[:, None],
    "normalisation": lambda a: torch.nn.functional.batch_norm(a, None, None, training=True),
    "groups": lambda a: torch.nn.functional.group_norm(a[None], 1)[0],
    "neighbours": lambda a: torch.nn.functional.local_response_norm(a[None], 3, alpha=1.0)[0],
    "mirror": lambda a: a.T.fliplr().T,
    "first replaced": lambda a: a.select_scatter(A[1], 0, 0),
    "torch.func": lambda a: torch.vmap(lambda column: column.flip(0), 1, 1)(a),
}


@pytest.mark.parametrize("mode", ["unroll", "implicit"])
@pytest.mark.parametrize("name", TARGETS)
def test_data_may_depend_on_the_batch(native, name, mode):
    target, a = TARGETS[name], A.clone().requires_grad_()
    objective = vector_problem(lambda x, a: x - target(a), 0 * A, 2, native, {"a": torch.ones_like(A)})
    solve(objective)  # Equal elements give equal results, which must not be taken for independence.
    x, explanation = solve(objective, {"a": a, "x": 0 * A}, backward_mode=mode)
    assert "whole batch" in explanation
    found, expected = ([y, torch.autograd.grad((y * A).sum(), a)[0]] for y in (x, target(a)))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("pure", [False, True])
def test_parameters_that_start_equal(native, pure):
    rows = [torch.zeros(2, dtype=F64, requires_grad=True) for _ in A]
    objective = vector_problem(lambda x: x - torch.stack(rows[: len(x)]), 0 * A, 2, native, pure=pure)
    (solve(objective, backward_mode="implicit")[0] * A).sum().backward()
    torch.testing.assert_close(torch.stack([row.grad for row in rows]), A)


COUPLED = {
    "mean": lambda x: x - A + x.mean(0),
    "product": lambda x: x - A + 0.01 * x * x.sum(0),  # Its coupling vanishes at the start,
    "hinge": lambda x: x - A + (x.roll(1, 0) - 1).relu(),  # and so does this one's.
    "zero gain": lambda x: x - A + A.new_zeros(2) * x.roll(1, 0),
    "loop": lambda x: torch.stack([x[i] - A[i] + x[i - 1] / 2 for i in range(len(x))]),
    "one row": lambda x: (x - 1).mean(0, keepdim=True),
    "first element in Python": lambda x: x - 1 if x[0, 0] < 9 else x,
}


@pytest.mark.parametrize("name", COUPLED)
def test_coupled_unknowns_are_named(native, name):
    with pytest.warns(UserWarning, match="Cost 'fit' .* batch"):
        solve(vector_problem(COUPLED[name], 0 * A, 2, native))


def test_coupling_behind_numeric_jacobians_is_named():
    with pytest.warns(UserWarning, match="Cost 'fit' mixes batch elements"):
        solve(vector_problem(lambda x: x - 1 + x.mean(0), 0 * A, 2, autograd_mode="numeric"))


def test_numpy_code_for_one_element_is_run_on_each():
    def residual(x, a):
        return torch.from_numpy(np.exp(x.detach().numpy()[0]))[None] - a

    with pytest.warns(UserWarning, match="on each batch element alone"):
        x, _ = solve(vector_problem(residual, A + 0.01, 2, data={"a": A.exp()}, autograd_mode="numeric"))
    torch.testing.assert_close(x, A)


def test_a_loop_may_index_shared_data(native):
    def residual(x, s):
        return torch.stack([x[i] - i * s[i] for i in range(len(x))])

    x, _ = solve(vector_problem(residual, 0 * A, 2, native, {"s": A[:1]}))
    torch.testing.assert_close(x, A[:1] * torch.arange(3)[:, None])


class Identity(torch.autograd.Function):
    """It keeps a residual from vmap."""

    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, g: g)


def test_like_costs_are_not_taken_for_a_batch(native):
    def err_fn(optim_vars, aux_vars):
        return Identity.apply(optim_vars[0].tensor) - aux_vars[0].tensor.mean(0)

    x, objective = th.Array(th.Vector, 0 * A[None], "x"), th.Objective(dtype=F64, native=native)
    objective.add(th.AutoDiffCostFunction([x], err_fn, 2, aux_vars=[th.Array(th.Variable, 0 * A[None], "a")]))
    solve(objective)
    torch.testing.assert_close(solve(objective, {"a": A[None]})[0], A[None])


def test_the_samples_of_dcem_are_not_taken_for_a_batch():
    objective = vector_problem(lambda x: x - len(x), [[0.0]], 1)
    th.DCEM(objective, max_iterations=20).optimize()
    assert objective.optim_vars["x"].tensor.item() == pytest.approx(1, abs=0.05)


POINT = tensor([[1.0, 2, 3]])
INDEPENDENT = {
    "local": lambda a, b: a.local(b),
    "logarithm": lambda a, b: b.inverse().compose(a).log_map(),
    "points": lambda a, b: torch.cat([a.transform_from(POINT).tensor, b.transform_to(POINT).tensor], 1),
    "parts": lambda a, b: torch.cat([a.rotation().between(b.rotation()).log_map(), a.translation().tensor], 1),
    "exponential": lambda a, b: th.SE3.exp_map(a.log_map() / 2).between(b).adjoint()[:, 0],
    "matrix": lambda a, b: (a.to_matrix() @ b.to_matrix())[:, :3, 2:].flatten(1),
    "quaternion": lambda a, b: a.to_x_y_z_quaternion()[:, :6],
    "positions": lambda a, b: a.log_map()[torch.arange(len(a.tensor))[:, None], torch.arange(6)],
    "squeezed": lambda a, b: a.log_map() * a.tensor[:, 0, :1].squeeze().reshape(-1, 1),
}


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("name", INDEPENDENT)
def test_independent_residuals_stay_programs(name, shared):
    a, b, objective = th.SE3.rand(3, dtype=F64), th.SE3.rand(1 if shared else 3, dtype=F64), th.Objective(dtype=F64)
    cost = th.AutoDiffCostFunction([a], lambda x, data: INDEPENDENT[name](*x, *data), 6, aux_vars=[b])
    objective.add(th.RobustCostFunction(cost, th.HuberLoss, 9.0))
    assert "native" in th.GaussNewton(objective).explain()


class FatalIndices(TorchFunctionMode):
    """Like CUDA, it does not let an index out of range be caught."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        try:
            return func(*args, **(kwargs or {}))
        except (IndexError, RuntimeError) as error:
            if "out of" in str(error) and not (func is torch.Tensor.__getitem__ and isinstance(args[1], int)):
                pytest.fail(f"{func.__name__} ran out of range")
            raise


ROWS, COLUMNS = torch.arange(3), torch.tensor([1, 0, 1])
PICKS = {
    "subscript": lambda x: x[ROWS, COLUMNS],
    "list": lambda x: x[[0, 1, 2], [1, 0, 1]],
    "flat": lambda x: x.take(2 * ROWS + COLUMNS),
    "select": lambda x: x.flatten().index_select(0, 2 * ROWS + COLUMNS),
    "gather": lambda x: x.flatten().gather(0, 2 * ROWS + COLUMNS),
    "write": lambda x: (y := 0 * x, y.__setitem__((ROWS, COLUMNS), 1), (x * y).sum(1))[2],
}


@pytest.mark.parametrize("name", PICKS)
def test_no_trial_run_indexes_out_of_range(native, name):
    objective = vector_problem(lambda x: torch.cat([x, PICKS[name](x)[:, None] - 2], 1), 0 * A, 3, native)
    with FatalIndices():
        x, _ = solve(objective)
    torch.testing.assert_close(x, torch.eye(2, dtype=F64)[COLUMNS])


def test_eager_residuals_under_a_default_device():
    objective = vector_problem(lambda x, a: torch.cat([x.lgamma(), x.sqrt() * a], 1), A.abs(), 4, data={"a": A})
    expected = th.DenseLinearization(objective.copy()).A
    with torch.device("meta"), objective._evaluating() as (_, problem, values):
        found = problem.linearize(values)[1].blocks[0]
    torch.testing.assert_close(found[:, 0], expected)
