import dataclasses

import pytest
import torch

from tests.parity.programs import DOF, EXACTLY, GROUPS, agree, element, gradients, theseus

SOLVERS = ["CholeskyDenseSolver", "LUDenseSolver", "CholmodSparseSolver"]
TRACKING = {"track_best_solution": True, "track_err_history": True, "track_state_history": True}


@pytest.fixture(autouse=True)
def _unguarded_dogleg(monkeypatch):
    """Theseus adds 1e-7 to the divisors of its dogleg step."""
    monkeypatch.setattr(theseus.Dogleg, "EPS", 1e-30)


def ring(th, group, batch=2, loss=None, spread=0.4):
    """An objective over three poses whose measurements disagree, and the tensors that its values come from."""
    tangents = (spread * torch.randn(7, batch, DOF[group])).requires_grad_()
    weight = (1 + torch.rand(batch, DOF[group])).requires_grad_()
    poses = [element(th, group, v, f"x{i}") for i, v in enumerate(tangents[:3])]
    objective, diagonal = th.Objective(), th.DiagonalCostWeight(th.Variable(weight, "weight"))
    radius = th.Variable(torch.full((1, 1), -2.0, requires_grad=True))
    for i in range(3):
        cost = th.Between(poses[i], poses[i - 1], element(th, group, tangents[3 + i], f"z{i}"), diagonal)
        objective.add(th.RobustCostFunction(cost, getattr(th, loss), radius) if loss else cost)
        if i == 0:
            objective.add(th.Difference(poses[1], element(th, group, tangents[6]), th.ScaleCostWeight(2.0)))
    objective.update()
    return objective, [tangents, weight, radius.tensor]


def valley(th, batch=2, metric=None):
    """Rosenbrock's valley with a residual at its minimum."""

    def error(optim_vars, aux_vars):
        x, y, a = (v.tensor for v in (*optim_vars, *aux_vars))
        return torch.cat([3 * (y - x**2), a - x, y.sin() / 3], dim=1)

    start, a = (torch.randn(2, batch, 1) / 3 - 1).requires_grad_(), (1 + torch.rand(batch, 1)).requires_grad_()
    unknowns = [th.Vector(tensor=value, name=name) for name, value in zip("xy", start)]
    objective = th.Objective(error_metric_fn=metric)
    objective.add(th.AutoDiffCostFunction(unknowns, error, 3, aux_vars=[th.Variable(a, "a")]))
    objective.update()
    return objective, [start, a]


def solved(th, optimizer, inputs, **options):
    seen = []
    values, info = th.TheseusLayer(optimizer).forward(
        None, {**TRACKING, "end_iter_callback": lambda _, __, *step: seen.append(step), **options}
    )
    fields = {f.name: getattr(info, f.name) for f in dataclasses.fields(theseus.NonlinearOptimizerInfo)}
    return {"values": values, "info": fields, "steps": seen, "gradients": gradients(values.values(), inputs)}


@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize("loss", [None, "HuberLoss"])
@pytest.mark.parametrize("reverse", [False, True])
def test_linearizations(group, loss, reverse):
    def program(th):
        objective, _ = ring(th, group, loss=loss)
        ordering = th.VariableOrdering(objective, default_order=not reverse)
        if reverse:
            ordering.extend(reversed(objective.optim_vars.values()))
        dense, sparse = th.DenseLinearization(objective, ordering), th.SparseLinearization(objective, ordering)
        v, results = torch.randn(2, dense.num_cols), {"error": objective.error(), "order": [x.name for x in ordering]}
        for name, system in (("dense", dense), ("sparse", sparse)):
            system.linearize()
            results[name] = [system.b, system.Atb, system.Av(v), system.diagonal_scaling(v)]
            results[f"{name} sizes"] = [system.var_dims, system.var_start_cols, system.num_rows, system.num_cols]
        structure = [getattr(sparse.structure(), name) for name in ("row_ptr", "col_ind", "num_rows", "num_cols")]
        matrices = [dense.A, dense.AtA, dense.hessian_approx(), sparse.A_val, sparse.A_col_ind, sparse.A_row_ptr]
        return results, structure, matrices

    agree(program)


@pytest.mark.parametrize("name", SOLVERS)
def test_linear_solvers(name):
    def program(th):
        objective, inputs = ring(th, "SE3")
        linear = getattr(th, name)(objective)
        linear.linearization.linearize()
        steps = [linear.solve(), linear.solve(0.3, ellipsoidal_damping=False)]
        if "Dense" in name:
            steps += [linear.solve(0.3), linear.solve(0.3, True, 0.1), linear.solve(torch.rand(2), False)]
        return steps, gradients(steps, inputs)

    agree(program, 1e-8)


@pytest.mark.parametrize("name", SOLVERS)
def test_linear_optimizer(name):
    def program(th):
        objective, inputs = ring(th, "SE2")
        values, info = th.TheseusLayer(th.LinearOptimizer(objective, getattr(th, name))).forward()
        return values, info.best_solution, info.status, gradients(values.values(), inputs)

    agree(program, 1e-8)


METHODS = {
    "Gauss-Newton": ("GaussNewton", {}),
    "fixed damping": ("LevenbergMarquardt", {"adaptive_damping": False, "damping": 0.5}),
    "ellipsoidal": ("LevenbergMarquardt", {"adaptive_damping": False, "ellipsoidal_damping": True, "damping_eps": 0.1}),
    "adaptive": ("LevenbergMarquardt", {"adaptive_damping": True, "damping": 5.0, "down_damping_ratio": 2.0}),
    "both": ("LevenbergMarquardt", {"adaptive_damping": True, "damping": 1.0, "ellipsoidal_damping": True}),
    "dogleg": ("Dogleg", {}),
    "small dogleg": ("Dogleg", {"trust_region_init": 0.1, "expand_ratio": 3.0, "max_trust_region": 0.6}),
}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("group", ["Vector", "SO2", "SE2", "SO3", "SE3"])
def test_iterates_and_unrolled_gradients(method, group):
    def program(th):
        objective, inputs = ring(th, group, loss="WelschLoss" if group == "SO3" else None)
        name, options = METHODS[method]
        return solved(th, getattr(th, name)(objective, max_iterations=3, step_size=0.8, **EXACTLY), inputs, **options)

    agree(program, 1e-8)


@pytest.mark.parametrize("method", ["Gauss-Newton", "fixed damping", "dogleg"])
@pytest.mark.parametrize("name", SOLVERS)
def test_optimizers_with_each_linear_solver(method, name):
    def program(th):
        objective, inputs = ring(th, "SE2", loss="HuberLoss")
        cls, options = METHODS[method]
        return solved(th, getattr(th, cls)(objective, getattr(th, name), max_iterations=3), inputs, **options)

    agree(program, 1e-7)


@pytest.mark.parametrize("method", ["Gauss-Newton", "fixed damping"])
@pytest.mark.parametrize("batch", [1, 3])
def test_convergence(method, batch):
    def program(th):
        objective, inputs = valley(th, batch)
        name, options = METHODS[method]
        result = solved(th, getattr(th, name)(objective, max_iterations=99, rel_err_tolerance=1e-5), inputs, **options)
        del result["info"]["last_err"]  # See test_departures.py.
        return result

    agree(program, 1e-7)


@pytest.mark.parametrize("method", ["adaptive", "dogleg"])
def test_rejected_steps_lead_along_the_same_path(method):
    def program(th):
        objective, _ = valley(th, 1)
        name = METHODS[method][0]
        options = {"adaptive_damping": True, "damping": 0.05} if method == "adaptive" else {"trust_region_init": 4.0}
        info = getattr(th, name)(objective, max_iterations=15, **EXACTLY).optimize(track_err_history=True, **options)
        return info.err_history[0].unique_consecutive()[:6]

    agree(program, 1e-7)


BACKWARD = {
    "truncated": {"backward_mode": "truncated", "backward_num_iterations": 2},
    "implicit": {"backward_mode": "implicit", "implicit_hessian": "gauss_newton"},
    "dlm": {"backward_mode": "dlm", "dlm_epsilon": 1e-3},
}


@pytest.mark.parametrize("mode", BACKWARD)
@pytest.mark.parametrize("group", ["Vector", "SE2", "SE3"])
def test_other_backward_modes(mode, group):
    def program(th):
        objective, inputs = ring(th, group)
        layer = th.TheseusLayer(th.GaussNewton(objective, max_iterations=30, **EXACTLY))
        values, _ = layer.forward({"weight": inputs[1]}, BACKWARD[mode])
        return values, gradients(values.values(), inputs[1:2])

    agree(program, 1e-7)


@pytest.mark.parametrize(
    "settings", [{}, {"n_elite": 1}, {"temp": None}, {"temp": 0.3, "normalize": False}, {"init_sigma": 0.2}], ids=str
)
@pytest.mark.parametrize("metric", [None, lambda error: error.abs().sum(1)], ids=["squares", "own metric"])
def test_dcem(settings, metric):
    def program(th):
        objective, inputs = valley(th, metric=metric)
        optimizer = th.DCEM(objective, max_iterations=3, n_sample=20, lml_eps=1e-11, **settings, **EXACTLY)
        return solved(th, optimizer, inputs)

    agree(program, 1e-7)


@pytest.mark.parametrize("vectorize", [False, True])
def test_a_program_made_of_subclasses(vectorize):
    def program(th):
        class Cube(th.CostFunction):
            def __init__(self, x, target, cost_weight, name=None):
                super().__init__(cost_weight, name=name)
                self.x, self.target = x, target
                self.register_optim_vars(["x"])
                self.register_aux_vars(["target"])

            def dim(self):
                return 2

            def error(self):
                return self.x.tensor**3 - self.target.tensor

            def jacobians(self):
                return [torch.diag_embed(3 * self.x.tensor**2)], self.error()

            def _copy_impl(self, new_name=None):
                return Cube(self.x.copy(), self.target.copy(), self.weight.copy(), name=new_name)

        class Squared(th.ScaleCostWeight):
            def weight_error(self, error):
                return error * self.scale.tensor**2

            def weight_jacobians_and_error(self, jacobians, error):
                return [J * self.scale.tensor[..., None] ** 2 for J in jacobians], self.weight_error(error)

            def _copy_impl(self, new_name=None):
                return Squared(self.scale.copy(), name=new_name)

        class Logarithm(th.RobustLoss):
            _evaluate_impl = staticmethod(lambda x, radius: radius * (x / radius).log1p())
            _linearize_impl = staticmethod(lambda x, radius: radius / (radius + x))

        class Inverting(th.LinearSolver):
            def __init__(self, objective, linearization_cls=None, linearization_kwargs=None):
                super().__init__(objective, th.DenseLinearization, linearization_kwargs)

            def solve(self, damping=None, **kwargs):
                system = self.linearization
                return ((system.AtA + (damping or 0) * torch.eye(2)).inverse() @ system.Atb)[..., 0]

        class Clipped(th.NonlinearLeastSquares):
            def compute_delta(self, limit=1.0, **kwargs):
                return limit * (self.linear_solver.solve(0.1) / limit).tanh()

        data, x, objective = (
            (1 + torch.rand(4, 3, 2)).requires_grad_(),
            th.Point2(torch.ones(3, 2), "x"),
            th.Objective(),
        )
        weight, radius = Squared(th.Variable(data[2, :, :1])), th.Variable(data[3, :, :1])
        for target in data[:2]:
            objective.add(th.RobustCostFunction(Cube(x, th.Variable(target), weight), Logarithm, radius))
        objective.update()
        optimizer = Clipped(objective, linear_solver_cls=Inverting, vectorize=vectorize, max_iterations=3, **EXACTLY)
        return optimizer.optimize(limit=0.1).last_err, x, gradients([x.tensor], [data])

    agree(program)
