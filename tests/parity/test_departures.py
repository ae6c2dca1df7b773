"""Where the libraries differ. Each test shows both sides of an entry in docs/migrating.md."""

import pytest
import torch

from tests.parity.programs import EXACTLY, agree, assert_same, both, outcome, random, run, theseus
from tests.parity.test_optimizers import valley


def vector(th, *rows, name=None):
    return th.Vector(tensor=torch.tensor(rows), name=name)


def pull(th, x, target=None, weight=1.0):
    return th.Difference(x, target or th.Vector(x.dof()), th.ScaleCostWeight(weight))


def objective_of(th, *costs, vectorize=False):
    objective = th.Objective()
    for cost in costs:
        objective.add(cost)
    if vectorize:
        th.Vectorize(objective)
    objective.update()
    return objective


def assert_both(program, ours, theirs, tolerance=1e-4):
    for found, expected in zip(both(program), (ours, theirs)):
        assert_same(found, torch.tensor(expected).double() if torch.is_tensor(found) else expected, tolerance)


def test_levenberg_marquardt_adapts_by_default():
    def program(th):
        objective = objective_of(th, pull(th, vector(th, [1.0])))
        return (
            th.LevenbergMarquardt(objective, max_iterations=10).optimize(damping=9.0, track_best_solution=True).best_err
        )

    assert_both(program, [0.0], [0.9**20 / 2])


def test_a_rejected_step_is_an_iteration():
    def program(th):
        optimizer = th.Dogleg(valley(th, 1)[0], max_iterations=1)
        history = optimizer.optimize(trust_region_init=4.0, track_err_history=True).err_history
        return bool(history[0, 1] < history[0, 0])

    assert both(program) == (False, True)


def test_the_implicit_gradient_is_exact():
    def program(th):
        a, x = torch.ones(1, 1, requires_grad=True), vector(th, [1.0])

        def error(optim_vars, aux_vars):
            return torch.cat([optim_vars[0].tensor ** 2 - aux_vars[0].tensor, optim_vars[0].tensor - 3], dim=1)

        objective = objective_of(th, th.AutoDiffCostFunction([x], error, 2, aux_vars=[th.Variable(a)]))
        th.GaussNewton(objective, max_iterations=30, **EXACTLY).optimize(backward_mode="implicit")
        return torch.autograd.grad(x.tensor, a)[0][0]

    assert_both(program, [0.2873], [0.3370])


def test_the_implicit_mode_takes_no_extra_step():
    def program(th):
        objective = objective_of(th, pull(th, x := vector(th, [1.0])))
        th.GaussNewton(objective, max_iterations=2, step_size=0.5).optimize(backward_mode="implicit")
        return x.tensor[0]

    assert_both(program, [0.25], [0.0])


def test_the_truncated_mode_takes_no_extra_step():
    def program(th):
        objective = objective_of(th, pull(th, x := vector(th, [1.0])))
        optimizer = th.GaussNewton(objective, step_size=0.5, abs_err_tolerance=0.2)
        optimizer.optimize(backward_mode="truncated", backward_num_iterations=2)
        return x.tensor[0]

    assert_both(program, [0.5], [0.25])


@pytest.mark.parametrize("options", [{}, {"backward_mode": "truncated", "backward_num_iterations": 1}], ids=str)
def test_last_err_is_the_final_cost(options):
    def program(th):
        objective = objective_of(th, pull(th, vector(th, [2.0])))
        optimizer = th.GaussNewton(objective, max_iterations=2, step_size=0.5, abs_err_tolerance=0.2)
        return optimizer.optimize(**options).last_err

    assert_both(program, [0.125], [0.5])


def test_the_batch_mean_stops_nothing():
    def program(th):
        objective = objective_of(th, pull(th, x := vector(th, [0.0], [2.0])))
        th.GaussNewton(objective, step_size=0.5, abs_err_tolerance=0.3).optimize()
        return x.tensor[1]

    assert_both(program, [0.5], [1.0])


def test_a_singular_element_fails_alone():
    def program(th):
        objective = objective_of(th, pull(th, vector(th, [1.0], [1.0]), weight=torch.tensor([1.0, 0.0])))
        with torch.no_grad():
            checked = th.GaussNewton(objective, linear_solver_kwargs={"check_singular": True})
            return th.GaussNewton(objective).optimize().status, checked.optimize().status

    assert both(program) == ([["CONVERGED", "FAIL"]] * 2, [["FAIL", "FAIL"], ["CONVERGED", "CONVERGED"]])


def test_the_linearization_after_a_solve_is_at_the_solution():
    def program(th):
        optimizer = th.GaussNewton(objective_of(th, pull(th, vector(th, [1.0]))), max_iterations=1, step_size=0.5)
        optimizer.optimize()
        return optimizer.linear_solver.linearization.b[0]

    assert_both(program, [-0.5], [-1.0])


def test_samples_are_independent_across_the_batch():
    def program(th):
        layer = th.TheseusLayer(th.GaussNewton(objective_of(th, pull(th, vector(th, [1.0], [1.0])))))
        layer.forward()
        return torch.equal(*layer.compute_samples(layer.optimizer.linear_solver))

    assert both(program) == (False, True)


def test_dcem_keeps_to_its_bounds():
    def program(th):
        th.DCEM(objective_of(th, pull(th, x := vector(th, [2.0]))), lb=1.0, max_iterations=5).optimize()
        return bool(x.tensor >= 1)

    assert both(program) == (True, False)


def test_dlm_reaches_tensors_that_are_not_inputs():
    def program(th):
        target = torch.ones(1, 1, requires_grad=True)
        objective = objective_of(th, pull(th, vector(th, [0.0], name="x"), th.Vector(tensor=target)))
        values, _ = th.TheseusLayer(th.GaussNewton(objective)).forward(
            {"x": torch.zeros(1, 1)}, {"backward_mode": "dlm"}
        )
        return values["x"].requires_grad

    assert both(program) == (True, False)


def test_inputs_that_are_not_kept_are_all_taken_back():
    def program(th):
        objective = objective_of(th, pull(th, vector(th, [0.0]), target := vector(th, [0.0], name="target")))
        objective.error({"target": torch.ones(1, 1)})
        return target.tensor[0]

    assert_both(program, [0.0], [1.0])


def test_errors_keep_the_order_of_the_costs():
    def program(th):
        costs = [pull(th, vector(th, row)) for row in ([1.0], [2.0, 3.0], [4.0])]
        return objective_of(th, *costs, vectorize=True).error()[0]

    assert_both(program, [1, 2, 3, 4], [1, 4, 2, 3])


def test_a_variable_that_appears_twice_gets_both_jacobians():
    def program(th):
        x = vector(th, [1.0])
        system = th.DenseLinearization(objective_of(th, th.Between(x, x, vector(th, [0.0]), th.ScaleCostWeight(1.0))))
        system.linearize()
        return system.A[0, 0]

    assert_both(program, [0.0], [1.0])


def test_costs_that_differ_in_a_plain_attribute_are_kept_apart():
    def program(th):
        class Shifted(th.Difference):
            def error(self):
                return super().error() + self.shift

            def _copy_impl(self, new_name=None):
                return shifted(self.shift)

        def shifted(shift):
            cost = Shifted(th.Vector(1), th.Vector(1), th.ScaleCostWeight(1.0))
            cost.shift = shift
            return cost

        return objective_of(th, shifted(1.0), shifted(2.0), vectorize=True).error()[0]

    assert_both(program, [1, 2], [1, 1])


def test_a_zero_weight_hides_nan():
    def program(th):
        return bool(objective_of(th, pull(th, vector(th, [0.0]), vector(th, [torch.nan]), 0.0)).error().isnan())

    assert both(program) == (False, True)


@pytest.mark.parametrize("group", ["SE2", "SE3"])
def test_moving_frame_jacobians_are_those_of_the_error(group):
    def program(th):
        cost = th.eb.MovingFrameBetween(*(random(th, group) for _ in range(5)), th.ScaleCostWeight(1.0))
        jacobians, error = cost.jacobians()
        if th is theseus:
            getattr(th, group).exp_map(error).log_map(missing := [])
            jacobians = [missing[0] @ J for J in jacobians]
        return jacobians, error

    agree(program)


def test_small_planar_turns_are_accurate_in_single_precision():
    def program(th):
        th.SE2.exp_map(torch.tensor([[1.0, 1.0, 0.02]]), jacobians := [])
        return jacobians[0].double()

    exact = run(program, theseus)
    ours, theirs = ((found - exact).abs().max() for found in both(program, torch.float32))
    assert ours < 1e-6 and theirs > 1e-2


def test_jacobians_stay_in_the_graph():
    def program(th):
        def square(optim_vars, aux_vars):
            return optim_vars[0].tensor ** 2

        x = th.Vector(tensor=torch.ones(1, 1, requires_grad=True))
        cost = th.AutoDiffCostFunction([x], square, 1, autograd_mode="dense", autograd_create_graph=False)
        return cost.jacobians()[0][0].requires_grad

    assert both(program) == (True, False)


def simple(th):
    return objective_of(th, pull(th, vector(th, [1.0], [2.0])))


def linearized(made):
    getattr(made, "linearization", made).linearize()
    return made


def in_double(th):
    torch.set_default_dtype(torch.float32)
    th.Objective(torch.float64).add(
        th.Difference(*(th.SO2(dtype=torch.float64) for _ in "ab"), th.ScaleCostWeight(0.1))
    )


def flattened(th):
    cost = pull(th, vector(th, [1.0, 2.0], [3.0, 4.0]))
    th.RobustCostFunction(cost, th.HuberLoss, th.Variable(torch.zeros(2, 1)), flatten_dims=True).weighted_error()


def from_outside(th):
    x = vector(th, [1.0])
    cost = th.AutoDiffCostFunction([x], lambda optim_vars, aux_vars: optim_vars[0].tensor - x.tensor / 2, 1)
    th.GaussNewton(objective_of(th, cost)).optimize()


OUTCOMES = {
    "a misspelt option": (lambda th: th.GaussNewton(simple(th)).optimize(verbos=True), ["UserWarning"], []),
    "a float in a float64 objective": (in_double, [], "ValueError"),
    "SO3 off the manifold": (lambda th: th.SO3(tensor=torch.ones(1, 3, 3), strict_checks=True), "ValueError", []),
    "a sparse AtA": (lambda th: linearized(th.SparseLinearization(simple(th))).AtA, [], "NotImplementedError"),
    "tensor damping": (
        lambda th: linearized(th.CholmodSparseSolver(simple(th))).solve(torch.ones(2)),
        [],
        "ValueError",
    ),
    "LUCudaSparseSolver on the CPU": (lambda th: th.LUCudaSparseSolver(simple(th)), [], "RuntimeError"),
    "flatten_dims with a batch of radii": (flattened, [], "RuntimeError"),
    "an unknown read through a closure": (from_outside, "ValueError", []),
}


@pytest.mark.parametrize("case", OUTCOMES)
def test_errors_and_warnings(case):
    action, ours, theirs = OUTCOMES[case]
    if "Cuda" in case and torch.cuda.is_available():
        pytest.skip("Theseus only refuses it without CUDA")
    assert both(lambda th: outcome(lambda: action(th))) == (ours, theirs)
