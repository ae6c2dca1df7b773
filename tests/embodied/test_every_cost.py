"""Laws that every cost in `solver.embodied` obeys."""

import copy
import inspect
import pickle

import pytest
import torch
from torch.testing import assert_close

import solver as th
from tests.embodied.cases import BATCH, CASES, COUNT, F64, Case, objective_of

EXACT = {"rtol": 1e-10, "atol": 1e-12}


@pytest.fixture(params=CASES)
def case(request):
    return Case(request.param)


def variables(cost):
    return [*cost.optim_vars, *cost.aux_vars, *cost.weight.aux_vars]


def differences(cost, error):
    """Central differences of `error()` for each unknown, by right perturbation."""
    jacobians = []
    for variable in cost.optim_vars:
        start, columns = variable.copy(), []
        for step in 1e-6 * torch.eye(variable.dof(), dtype=F64):
            variable.update(start.retract(step))
            ahead = error()
            variable.update(start.retract(-step))
            columns.append((ahead - error()) / 2e-6)
        variable.update(start)
        jacobians.append(torch.stack(columns, dim=2))
    return jacobians


def linearized(costs, **options):
    linearization = th.DenseLinearization(objective_of(costs, **options))
    linearization.linearize()
    return linearization.A, linearization.b


def test_no_cost_is_without_a_case():
    classes = {name for name, cls in inspect.getmembers(th.eb, inspect.isclass) if issubclass(cls, th.CostFunction)}
    assert classes == {name.partition("-")[0] for name in CASES}
    assert classes <= set(th.eb.__all__)


def test_jacobians_match_finite_differences(case):
    costs = case.plain()
    assert any(cost.error().any() for cost in costs)
    for cost in costs:
        for method, error in ((cost.jacobians, cost.error), (cost.weighted_jacobians_error, cost.weighted_error)):
            jacobians, value = method()
            assert value.shape == (BATCH, cost.dim())
            assert_close(value, error(), **EXACT)
            assert_close(jacobians, differences(cost, error), rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("native", [True, False])
def test_the_engine_linearizes_as_the_costs_do(case, native):
    costs = case.plain()
    jacobians, errors = zip(*(cost.weighted_jacobians_error() for cost in costs))
    A, b = linearized(costs, native=native)
    assert_close(b, -torch.cat(errors, dim=1), **EXACT)
    for i in range(BATCH):
        assert_close(A[i], torch.block_diag(*(torch.cat(blocks, dim=2)[i] for blocks in jacobians)), **EXACT)


def test_like_costs_form_one_group_on_the_fastest_path(case):
    explanation = th.GaussNewton(objective_of(case.plain())).explain()
    assert f"{COUNT} x {case.cls.__name__}" in explanation
    assert "native" in explanation


def test_arrays_equal_plain_variables(case):
    costs, together = case.plain(), case.array()
    jacobians, error = together.weighted_jacobians_error()
    for k, cost in enumerate(costs):
        assert_close(([J[:, k] for J in jacobians], error[:, k]), cost.weighted_jacobians_error(), **EXACT)

    A, b = linearized([together])
    assert_close(b, -error.flatten(1), **EXACT)
    for i in range(BATCH):
        assert_close(A[i], torch.cat([torch.block_diag(*J[i]) for J in jacobians], dim=1), **EXACT)


def test_any_one_argument_may_carry_the_batch(case):
    cost = case.plain()[0]
    full = {variable: variable.tensor for variable in variables(cost)}
    for batched in [variable for variable, tensor in full.items() if len(tensor) == BATCH]:
        results = []
        for size in (1, BATCH):
            for variable, tensor in full.items():
                variable.update(tensor if variable is batched else tensor[:1].expand(size, *tensor.shape[1:]))
            results.append(cost.weighted_error())
        assert_close(*results, **EXACT)


def test_gradients_reach_the_data(case):
    cost = case.plain()[0]
    objective, data = objective_of([cost]), [*cost.aux_vars, *cost.weight.aux_vars]

    def error(*tensors):
        objective.update({variable.name: tensor for variable, tensor in zip(data, tensors)})
        return objective.error()

    assert torch.autograd.gradcheck(error, [v.tensor.clone().requires_grad_() for v in data], fast_mode=True)


@pytest.mark.parametrize("form", ["plain", "array"])
@pytest.mark.parametrize(
    "duplicate",
    [lambda c: c.copy(), copy.deepcopy, lambda c: c.detach(), lambda c: pickle.loads(pickle.dumps(c))],
    ids=["copy", "deepcopy", "detach", "pickle"],
)
def test_duplicates_are_equal_and_independent(case, form, duplicate):
    cost = case.plain()[0] if form == "plain" else case.array()
    expected, twin = cost.weighted_error(), duplicate(cost)
    for variable in variables(cost):
        variable.tensor.fill_(torch.nan)
    assert type(twin) is type(cost)
    assert torch.equal(twin.weighted_error(), expected)


def test_copy_keeps_the_graph_and_detach_cuts_it(case):
    cost = case.plain()[0]
    for variable in variables(cost):
        variable.tensor.requires_grad_()
    assert cost.copy().weighted_error().requires_grad
    assert not cost.detach().weighted_error().requires_grad


def test_to_converts_everything(case):
    cost = case.plain()[0]
    expected = cost.weighted_error()
    cost.to(torch.float32)
    assert {variable.dtype for variable in variables(cost)} == {torch.float32}
    assert_close(cost.weighted_error(), expected.float(), rtol=1e-4, atol=1e-5)


def test_arguments_are_attributes_under_their_names(case):
    cost = case.plain()[0]
    names = list(inspect.signature(case.cls).parameters)[: len(case.arguments)]
    held = [getattr(cost, name) for name in names]
    assert held[: cost.num_optim_vars()] == list(cost.optim_vars)
    assert set(held[cost.num_optim_vars() :]) == set(cost.aux_vars)
    for variable, values in zip(held, case.arguments):
        assert torch.equal(variable.tensor, values.tensor[:, 0])
