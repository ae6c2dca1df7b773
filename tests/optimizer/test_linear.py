"""Orderings, linearizations and linear solvers, against matrices that are put together by hand."""

import importlib.util

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import lsq_linear

import solver as th
from solver.optimizer.linear import LinearOptimizerStatus

F64 = torch.float64
EXACTLY = {"abs_err_tolerance": 0, "rel_err_tolerance": 0}
needs_cholmod = pytest.mark.skipif(not importlib.util.find_spec("sksparse"), reason="needs scikit-sparse")
SOLVERS = [
    th.CholeskyDenseSolver,
    th.LUDenseSolver,
    pytest.param(th.CholmodSparseSolver, marks=needs_cholmod),
    th.BlockCholeskySolver,
]
THETA = torch.tensor([[0.3, -0.2, 0.5], [-0.1, 0.4, 0.2]], dtype=F64)


def sighting(optim_vars, aux_vars):
    return optim_vars[0].transform_to(optim_vars[1]).tensor - aux_vars[0].tensor[:, :2]


def objective_of(theta=THETA):
    """Two poses and a point, whose measurements disagree. Variables and costs of one kind are not adjacent."""
    a, b, p = th.SE2(name="a", dtype=F64), th.SE2(name="b", dtype=F64), th.Point2(name="p", dtype=F64)
    data, one = th.Variable(theta, "theta"), th.ScaleCostWeight(1.0)
    objective = th.Objective(F64)
    objective.add(th.AutoDiffCostFunction([a, p], sighting, 2, aux_vars=[data]))
    objective.add(th.Between(b, a, th.SE2(theta), th.DiagonalCostWeight(th.Variable(1 + theta))))
    objective.add(th.RobustCostFunction(th.Difference(a, th.SE2(theta / 2), one), th.WelschLoss, 1.0))
    objective.add(th.AutoDiffCostFunction([b, p], sighting, 2, aux_vars=[data]))
    objective.update()
    return objective


def by_hand(objective, ordering):
    rows, errors = [], []
    for cost in objective:
        jacobians, error = cost.weighted_jacobians_error()
        blocks = dict(zip(cost.optim_vars, jacobians))
        rows.append(torch.cat([blocks.get(v, error.new_zeros(*error.shape, v.dof())) for v in ordering], dim=2))
        errors.append(error)
    return torch.cat(rows, dim=1), -torch.cat(errors, dim=1)


def ordered(objective, names):
    ordering = th.VariableOrdering(objective, default_order=False)
    ordering.extend(objective.get_optim_var(name) for name in names)
    return ordering


def test_ordering():
    objective = objective_of()
    ordering = th.VariableOrdering(objective)
    assert [v.name for v in ordering] == ["a", "p", "b"] and ordering.complete
    ordering.remove(a := ordering[0])
    assert not ordering.complete and ordering.index_of("b") == 1
    with pytest.raises(ValueError, match=r"lacks \['a'\]"):
        th.DenseLinearization(objective, ordering)
    ordering.append(a)
    assert ordering.complete and ordering.index_of("a") == 2 and ordering[2] is a
    for wrong in (a, objective.get_aux_var("theta"), th.SE2()):
        with pytest.raises(ValueError, match=wrong.name):
            ordering.append(wrong)


@given(st.permutations("abp"), st.sampled_from([th.DenseLinearization, th.SparseLinearization]))
def test_linearizations(names, cls):
    objective = objective_of()
    system = cls(objective, ordered(objective, names))
    system.linearize()
    A, b = by_hand(objective, system.ordering)
    dims, v = [2 if name == "p" else 3 for name in names], torch.randn(2, 8, dtype=F64)
    assert (system.var_dims, system.var_start_cols) == (dims, [0, dims[0], dims[0] + dims[1]])
    assert (system.num_rows, system.num_cols, system.objective) == (10, 8, objective)
    found = [system.A, system.b, system.AtA, system.hessian_approx(), system.Atb, system.Av(v)]
    torch.testing.assert_close(found, [A, b, A.mT @ A, A.mT @ A, A.mT @ b[..., None], (A @ v[..., None])[..., 0]])
    torch.testing.assert_close(system.diagonal_scaling(v), A.square().sum(1) * v)
    if cls is th.SparseLinearization:
        form = system.structure()
        assert (form.row_ptr == system.A_row_ptr).all() and (form.col_ind == system.A_col_ind).all()
        csr = scipy.sparse.csr_matrix((system.A_val[1], form.col_ind, form.row_ptr), (form.num_rows, form.num_cols))
        assert csr.has_sorted_indices
        torch.testing.assert_close(torch.from_numpy(csr.toarray()), A[1])


@pytest.mark.parametrize("cls", SOLVERS)
@pytest.mark.parametrize("damping", [None, 0.3, torch.tensor([0.1, 2.0], dtype=F64)], ids=["none", "float", "tensor"])
@pytest.mark.parametrize("ellipsoidal", [False, True])
def test_steps_and_their_gradients_with_every_damping(cls, damping, ellipsoidal):
    theta = THETA.clone().requires_grad_()
    inputs = [theta, damping := damping.clone().requires_grad_()] if torch.is_tensor(damping) else [theta]
    objective = objective_of(theta)
    linear = cls(objective, linearization_kwargs={"ordering": ordered(objective, "bap")})
    linear.linearization.linearize()
    A, b = by_hand(objective, linear.linearization.ordering)
    added = torch.zeros(2, 8, dtype=F64)
    if damping is not None:
        strength = torch.as_tensor(damping, dtype=F64).view(-1, 1)
        added = added + (strength * A.square().sum(1) + 0.01 if ellipsoidal else strength)
    expected = torch.linalg.solve(A.mT @ A + added.diag_embed(), (A * b[..., None]).sum(1))
    found, cotangent = linear.solve(damping, ellipsoidal, 0.01), torch.randn(2, 8, dtype=F64)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, cotangent, True) for y in (found, expected)))


def test_a_solver_keeps_to_the_latest_linearization():
    linear = th.CholeskyDenseSolver(objective := objective_of())
    linear.linearization.linearize()
    before = linear.solve()
    objective.update({"theta": -THETA})
    torch.testing.assert_close(linear.solve(), before)
    linear.linearization.linearize()
    assert not torch.allclose(linear.solve(), before)


@needs_cholmod
def test_the_damping_of_cholmod_itself():
    objective = objective_of()
    expected = th.CholeskyDenseSolver(objective).solve(0.5, ellipsoidal_damping=False)
    torch.testing.assert_close(th.CholmodSparseSolver(objective, damping=0.5).solve(), expected)
    torch.testing.assert_close(th.CholmodSparseSolver(objective).solve(0.5), expected)


def half_singular():
    objective = th.Objective(F64)
    weight = th.DiagonalCostWeight(torch.tensor([[1.0, 1.0, 1.0], [1.0, 0.0, 1.0]], dtype=F64))
    objective.add(th.Difference(th.Vector(3, name="x", dtype=F64), th.Vector(tensor=THETA), weight))
    return objective


@pytest.mark.parametrize("cls", SOLVERS)
def test_a_singular_element(cls):
    with pytest.raises(RuntimeError, match="element 1 .* coordinate 1 of variable 'x'"):
        cls(half_singular()).solve()
    if issubclass(cls, th.DenseSolver):
        with pytest.warns(RuntimeWarning, match="element 1"):
            step = cls(half_singular(), check_singular=True).solve()
        torch.testing.assert_close(step, THETA * torch.tensor([[1], [0]]))
        with pytest.raises(RuntimeError, match="needs DenseLinearization"):
            cls(half_singular(), th.SparseLinearization)
    optimizer = th.LinearOptimizer(half_singular(), cls)
    with pytest.warns(RuntimeWarning):
        info = optimizer.optimize()
    assert list(info.status) == [LinearOptimizerStatus.CONVERGED, LinearOptimizerStatus.FAIL]
    torch.testing.assert_close(info.best_solution["x"], THETA * torch.tensor([[1], [0]]))


METHODS = {
    "Gauss-Newton": (th.GaussNewton, {}),
    "LM": (th.LevenbergMarquardt, {}),
    "fixed damping": (th.LevenbergMarquardt, {"adaptive_damping": False, "damping": 0.01}),
    "adaptive ellipsoidal": (th.LevenbergMarquardt, {"adaptive_damping": True, "ellipsoidal_damping": True}),
    "dogleg": (th.Dogleg, {"trust_region_init": 0.1}),
}


@pytest.mark.parametrize("cls", SOLVERS)
@pytest.mark.parametrize("method", METHODS)
def test_every_method_solver_and_backward_mode(cls, method):
    make, options = METHODS[method]
    optimizer = make(objective := objective_of(), cls, **EXACTLY)
    start = {name: variable.tensor for name, variable in objective.optim_vars.items()}

    def solution(theta, iterations, mode="unroll"):
        optimizer.set_params(max_iterations=iterations)
        backward = {"backward_mode": mode, "backward_num_iterations": iterations - 1, "dlm_epsilon": 1e-5}
        values, _ = th.TheseusLayer(optimizer)({**start, "theta": theta}, {**options, **backward})
        return torch.cat(list(values.values()), dim=1)

    direction, cotangent = torch.randn(2, 3, dtype=F64), torch.randn(2, 10, dtype=F64)
    # DLM steps by the Gauss-Newton matrix, so it is off by a share as large as the residuals' curvature.
    for iterations, tolerances in ((2, {"unroll": 1e-6}), (12, {"truncated": 1e-4, "implicit": 1e-4, "dlm": 0.1})):
        with torch.no_grad():
            ahead, behind = (solution(THETA + h * direction, iterations) for h in (1e-4, -1e-4))
        for mode, tolerance in tolerances.items():
            theta = THETA.clone().requires_grad_()
            found = (torch.autograd.grad(solution(theta, iterations, mode), theta, cotangent)[0] * direction).sum()
            expected = ((ahead - behind) * cotangent).sum() / 2e-4
            torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance, msg=mode)


@pytest.mark.parametrize("cls", [*SOLVERS, th.BaspachoSparseSolver, th.LUCudaSparseSolver])
def test_linear_optimizer_solves_a_linear_problem_in_one_step(cls):
    matrix, target = torch.randn(2, 5, 3, dtype=F64), torch.randn(2, 5, 1, dtype=F64, requires_grad=True)
    x, data = th.Vector(3, name="x", dtype=F64), [th.Variable(matrix), th.Variable(target)]

    def error(optim_vars, aux_vars):
        return (aux_vars[0].tensor @ optim_vars[0].tensor[..., None] - aux_vars[1].tensor)[..., 0]

    objective = th.Objective(F64)
    objective.add(th.AutoDiffCostFunction([x], error, 5, aux_vars=data))
    optimizer = th.LinearOptimizer(objective, cls)
    info, expected = optimizer.optimize(), (matrix.pinverse() @ target)[..., 0]
    assert type(info) is th.OptimizerInfo and isinstance(optimizer.linear_solver, cls)
    assert [status.value for status in info.status] == [1, 1]
    torch.testing.assert_close([x.tensor, info.best_solution["x"]], [expected] * 2)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), target) for y in (x.tensor, expected)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_linear_optimizer_finds_the_active_bounds(dtype):
    random = np.random.default_rng(0)
    A, b = random.normal(1, 1, (20, 30, 12)), random.normal(0, 3, (20, 30))
    x, objective = th.Vector(12, dtype=dtype), th.Objective(dtype)
    data = [th.Variable(torch.tensor(array, dtype=dtype)) for array in (A, b)]
    objective.add(th.AutoDiffCostFunction([x], lambda x, d: d[0].tensor @ x[0] - d[1].tensor, 30, aux_vars=data))
    optimizer = th.LinearOptimizer(objective)
    objective.set_bounds(x, -0.3, 0.3)
    assert {status.name for status in optimizer.optimize().status} == {"CONVERGED"}
    expected = [lsq_linear(*problem, (-0.3, 0.3), "bvls").x for problem in zip(A, b)]
    np.testing.assert_allclose(x.tensor, expected, atol=1e3 * torch.finfo(dtype).eps)


def test_the_linear_optimizer_fails_where_constraints_cannot_be_met():
    x, objective = th.Vector(1), th.Objective()
    objective.add(th.Difference(x, th.Vector(1), th.ScaleCostWeight(1.0)))
    objective.add_constraint(th.AutoDiffCostFunction([x], lambda x, _: x[0].tensor - torch.tensor([0, 1.0]), 2))
    with pytest.warns(RuntimeWarning, match="cannot be met"):
        assert th.LinearOptimizer(objective).optimize().status[0].name == "FAIL"


def test_a_linear_optimizer_gives_covariances():
    x, objective = th.Vector(2, name="x"), th.Objective()
    objective.add(th.Difference(x, th.Vector(2), th.DiagonalCostWeight([[2.0, 4.0]])))
    torch.testing.assert_close(th.LinearOptimizer(objective).covariance(x)[0], torch.tensor([1 / 4, 1 / 16]).diag())


@pytest.mark.parametrize(("dtype", "goal", "slack"), [(torch.float64, 5, 1e-6), (torch.float32, 50, 1e-3)])
def test_the_linear_optimizer_iterates_until_its_inequalities_have_settled(dtype, goal, slack):
    """The first feasible point of this long control problem is not its optimum."""
    steps, dt, objective = 300, 1 / 30, th.Objective(dtype)
    x, u = (th.Array(th.Vector, torch.zeros(1, *shape, dtype=dtype)) for shape in ((steps + 1, 2), (steps, 1)))
    objective.add(th.Difference(x, th.Vector(tensor=torch.tensor([[goal, 0]], dtype=dtype)), th.ScaleCostWeight(1.0)))
    objective.add(th.Difference(u, th.Vector(1, dtype=dtype), th.ScaleCostWeight(0.1)))
    objective.fix(x[0])

    def dynamics(v, _):
        return v[0].tensor + dt * torch.cat([v[0].tensor[:, 1:], v[1].tensor], 1) - v[2].tensor

    objective.add_constraint(th.AutoDiffCostFunction([x[:-1], u, x[1:]], dynamics, 2), "==")
    objective.add_constraint(th.AutoDiffCostFunction([x], lambda v, _: v[0].tensor[:, 1:] - 1, 1), "<=")
    limits = th.AutoDiffCostFunction([u], lambda v, _: torch.cat([v[0].tensor - 1, -1 - v[0].tensor], 1), 2)
    objective.add_constraint(limits, "<=")
    assert th.LinearOptimizer(objective).optimize().status[0].name == "CONVERGED"

    # SciPy's NNLS solves the dual of the problem in the controls alone.
    speed = dt * np.tri(steps)
    place, unit = dt * np.tri(steps, k=-1) @ speed, np.eye(steps)
    root = np.linalg.cholesky(place.T @ place + speed.T @ speed + 0.01 * unit)
    free, rows = np.linalg.solve(root, goal * place.sum(0)), np.linalg.solve(root, np.vstack([speed, unit, -unit]).T)
    system = np.vstack([-rows, rows.T @ free - 1])
    residual = system @ scipy.optimize.nnls(system, last := np.eye(steps + 1)[-1])[0] - last
    expected = np.linalg.solve(root.T, free - residual[:-1] / residual[-1])
    np.testing.assert_allclose(u.tensor.flatten(), expected, rtol=0, atol=slack)
