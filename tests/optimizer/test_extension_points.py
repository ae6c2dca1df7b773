"""A user's own classes, written as they would be for Theseus, run inside the engine and pass gradients."""

import pytest
import torch

import solver as th

F64 = torch.float64
EXACTLY = {"abs_err_tolerance": 0, "rel_err_tolerance": 0}


def variable(tensor, name=None):
    return th.Variable(tensor, name)


def unit(tensor):
    return tensor / tensor.norm(dim=-1, keepdim=True)


def weight(value=1.0):
    return th.ScaleCostWeight(torch.tensor(value, dtype=F64))


class Sphere(th.Manifold):
    """Unit vectors away from the poles: three stored entries, two degrees of freedom, and no group structure."""

    @staticmethod
    def _init_tensor():
        return torch.eye(1, 3)

    @staticmethod
    def _check_tensor_impl(tensor):
        return bool(((tensor.norm(dim=1) - 1).abs() < 1e-6).all())

    normalize = staticmethod(unit)

    def dof(self):
        return 2

    def basis(self):
        x, y, z = self.tensor.unbind(1)
        east = unit(torch.stack([-y, x, torch.zeros_like(z)], dim=1))
        return torch.stack([east, torch.linalg.cross(self.tensor, east)], dim=2)

    def _retract_impl(self, delta):
        return Sphere(tensor=unit(self.tensor + (self.basis() @ delta[..., None])[..., 0]))

    def _local_impl(self, variable2, jacobians=None):
        return (variable2.tensor[:, None] @ self.basis())[:, 0] / (self.tensor * variable2.tensor).sum(1, keepdim=True)

    def _project_impl(self, euclidean_grad, is_sparse=False):
        return torch.einsum("b...i,bij->b...j" if is_sparse else "...bi,bij->...bj", euclidean_grad, self.basis())

    def _copy_impl(self, new_name=None):
        return Sphere(tensor=self.tensor.clone(), name=new_name)


class Affine(th.LieGroup):
    """The maps x -> a x + b with a > 0, which do not commute. Only the maths is given, and no Jacobian."""

    @staticmethod
    def _init_tensor():
        return torch.eye(1, 2)

    def dof(self):
        return 2

    @staticmethod
    def stretch(u):
        """(eᵘ − 1)/u."""
        small = u.abs() < 1e-4
        safe = torch.where(small, 1, u)
        return torch.where(small, 1 + u / 2 + u**2 / 6 + u**3 / 24, safe.expm1() / safe)

    @staticmethod
    def exp_map(tangent_vector, jacobians=None):
        u, v = tangent_vector.unbind(1)
        return Affine(tensor=torch.stack([u.exp(), v * Affine.stretch(u)], dim=1))

    def _log_map_impl(self, jacobians=None):
        u = self[:, 0].log()
        return torch.stack([u, self[:, 1] / self.stretch(u)], dim=1)

    def _compose_impl(self, variable2):
        a, b = self.tensor.unbind(1)
        return Affine(tensor=torch.stack([a * variable2[:, 0], a * variable2[:, 1] + b], dim=1))

    def _inverse_impl(self):
        return Affine(tensor=torch.stack([1 / self[:, 0], -self[:, 1] / self[:, 0]], dim=1))


class Square(th.CostFunction):
    """(x² − a, x − 3), with nothing but its error."""

    def __init__(self, x, a, cost_weight=None, name=None):
        super().__init__(cost_weight or weight(), name=name)
        self.x, self.a = x, a
        self.register_optim_vars(["x"])
        self.register_aux_vars(["a"])

    def dim(self):
        return 4

    def error(self):
        return torch.cat(torch.broadcast_tensors(self.x.tensor**2 - self.a.tensor, self.x.tensor - 3), dim=1)


class StatedSquare(Square):
    factor = 1.0

    def jacobians(self):
        error = self.error()
        jacobian = torch.zeros(len(error), 4, 2, dtype=error.dtype)
        jacobian[:, :2] = torch.diag_embed(2 * self.x.tensor)
        jacobian[:, 2, 0] = jacobian[:, 3, 1] = 1
        return [self.factor * jacobian], error


class CopiedSquare(StatedSquare):
    def _copy_impl(self, new_name=None):
        return CopiedSquare(self.x.copy(), self.a.copy(), self.weight.copy(), name=new_name)


class ListedSquare(th.CostFunction):
    def __init__(self, x, a):
        super().__init__(weight())
        self.register_vars([x], is_optim_vars=True)
        self.register_vars([a])

    def dim(self):
        return 4

    def error(self):
        x, a = self.optim_var_at(0).tensor, next(self.aux_vars).tensor
        return torch.cat(torch.broadcast_tensors(x**2 - a, x - 3), dim=1)


class Running(th.CostWeight):
    """Scaled running sums of the residuals."""

    def __init__(self, scale, name=None):
        super().__init__(name=name)
        self.scale = scale
        self.register_aux_var("scale")

    def weight_error(self, error):
        return error.cumsum(1) * self.scale.tensor

    def weight_jacobians_and_error(self, jacobians, error):
        return [J.cumsum(1) * self.scale.tensor[..., None] for J in jacobians], self.weight_error(error)

    def is_zero(self):
        return self.scale.tensor[:, 0] == 0

    def _copy_impl(self, new_name=None):
        return Running(self.scale.copy(), name=new_name)


class PseudoHuber(th.RobustLoss):
    @staticmethod
    def _evaluate_impl(x, radius):
        return 2 * radius * ((1 + x / radius).sqrt() - 1)

    @staticmethod
    def _linearize_impl(x, radius):
        return (1 + x / radius).rsqrt()


class Inverting(th.LinearSolver):
    def __init__(self, objective, linearization_cls=None, linearization_kwargs=None, **kwargs):
        super().__init__(objective, th.DenseLinearization, linearization_kwargs, **kwargs)
        self.log = []

    def reset(self, **kwargs):
        self.log.append("reset")

    def solve(self, damping=None, **kwargs):
        self.log.append(damping)
        matrix = self.linearization.AtA + (damping or 0) * torch.eye(self.linearization.num_cols, dtype=F64)
        return (matrix.inverse() @ self.linearization.Atb)[..., 0]


class Jacobi(th.NonlinearLeastSquares):
    def reset(self, pace=1.0, **kwargs):
        super().reset(**kwargs)
        self.pace = pace

    def compute_delta(self, **kwargs):
        system = self.linear_solver.linearization
        gradient = system.Atb[..., 0]
        return self.pace * gradient / system.diagonal_scaling(torch.ones_like(gradient))


class Cautious(th.LevenbergMarquardt):
    def compute_delta(self, **kwargs):
        return super().compute_delta(**kwargs).tanh()


def pair(scale=1.0):
    return th.Vector(tensor=torch.full((2, 2), scale, dtype=F64))


def pull(optim_vars, aux_vars):
    return (optim_vars[0].tensor - aux_vars[0].tensor) * torch.tensor([1.0, 0.8, 1.2], dtype=F64)


def on_sphere(a):
    x = Sphere(tensor=unit(torch.ones(2, 3, dtype=F64)))
    return [th.AutoDiffCostFunction([x], pull, 3, weight(), [variable(torch.cat([a / 2, a[:, :1] / 4], dim=1))])]


def on_group(a):
    x, y = Affine(dtype=F64), Affine(dtype=F64)
    z = Affine.exp_map(a / 4)
    return [th.Between(x, y, z, weight()), th.Difference(x, z.inverse(), weight()), th.Difference(y, z, weight(0.5))]


# Each takes a (2, 2) tensor, and gives costs that keep a residual at their minimum.
COSTS = {
    "manifold": on_sphere,
    "Lie group": on_group,
    "error only": lambda a: [Square(pair(), variable(a))],
    "jacobians": lambda a: [StatedSquare(pair(), variable(a))],
    "jacobians and _copy_impl": lambda a: [CopiedSquare(pair(), variable(a))],
    "register_vars": lambda a: [ListedSquare(pair(), variable(a))],
    "weight": lambda a: [Square(pair(), variable(a), Running(variable(a[:, :1])))],
    "weight on jacobians": lambda a: [CopiedSquare(pair(), variable(a), Running(variable(a[:, :1])))],
    "loss": lambda a: [th.RobustCostFunction(Square(pair(), variable(a)), PseudoHuber, variable(a[:, 1:]))],
    "loss on jacobians": lambda a: [
        th.RobustCostFunction(StatedSquare(pair(), variable(a)), PseudoHuber, variable(a[:, 1:]), flatten_dims=True)
    ],
}
OPTIMIZERS = {
    "linear solver": lambda objective, **settings: th.GaussNewton(objective, Inverting, **settings),
    "damped linear solver": lambda objective, **settings: th.LevenbergMarquardt(objective, Inverting, **settings),
    "dogleg on a linear solver": lambda objective, **settings: th.Dogleg(objective, Inverting, **settings),
    "compute_delta": Jacobi,
    "compute_delta on a built-in": Cautious,
}
A = torch.tensor([[1.0, 1.5], [2.0, 1.2]], dtype=F64)


def objective_of(costs, native=True):
    objective = th.Objective(F64, native=native)
    for cost in costs:
        objective.add(cost)
    objective.update()
    return objective


def solution(optimizer, **options):
    return torch.cat(list(th.TheseusLayer(optimizer)(None, options)[0].values()), dim=1)


def assert_gradient(function, tolerance):
    a, direction = A.clone().requires_grad_(), torch.randn(2, 2, dtype=F64)
    result = function(a)
    cotangent = torch.randn_like(result)
    with torch.no_grad():
        expected = ((function(A + 1e-4 * direction) - function(A - 1e-4 * direction)) * cotangent).sum() / 2e-4
    assert expected.abs() > 1e-3
    found = (torch.autograd.grad(result, a, cotangent)[0] * direction).sum()
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("native", [True, False], ids=["native", "eager"])
@pytest.mark.parametrize(("mode", "iterations"), [("unroll", 2), ("implicit", 20)])
@pytest.mark.parametrize("name", [*COSTS, *OPTIMIZERS])
def test_gradients_match_finite_differences(name, mode, iterations, native):
    def function(a):
        objective = objective_of(COSTS.get(name, COSTS["jacobians"])(a), native)
        optimizer = OPTIMIZERS.get(name, th.GaussNewton)(objective, max_iterations=iterations, **EXACTLY)
        return solution(optimizer, backward_mode=mode)

    assert_gradient(function, 1e-6 if mode == "unroll" else 1e-4)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("mode", ["truncated", "dlm"])
def test_own_steps_in_the_approximate_backward_modes(name, mode):
    def gradient(make):
        a = A.clone().requires_grad_()
        optimizer = make(objective_of(COSTS["jacobians"](a)), max_iterations=20, **EXACTLY)
        options = {"backward_num_iterations": 20} if mode == "truncated" else {}
        return torch.autograd.grad(solution(optimizer, backward_mode=mode, **options).sum(), a)

    torch.testing.assert_close(gradient(OPTIMIZERS[name]), gradient(th.GaussNewton), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", COSTS)
def test_both_paths_and_a_copy_reach_the_same_stationary_point(name):
    native, eager = (objective_of(COSTS[name](A), native) for native in (True, False))
    results = [solution(th.GaussNewton(o, max_iterations=25, **EXACTLY)) for o in (native.copy(), native, eager)]
    torch.testing.assert_close(results[:2], results[1:])
    assert "eager" not in th.GaussNewton(native).explain() and "eager" in th.GaussNewton(eager).explain()
    for x in native.optim_vars.values():
        for step in 1e-4 * torch.eye(x.dof(), dtype=F64)[:, None]:
            ahead, behind = (native.error_metric({x.name: x.retract(h).tensor}) for h in (step, -step))
            assert ((ahead - behind).abs() / 2e-4 < 1e-6).all()


@pytest.mark.parametrize("native", [True, False], ids=["native", "eager"])
@pytest.mark.parametrize("name", COSTS)
def test_a_thousand_like_instances_are_evaluated_together(name, native):
    data = A + torch.rand(1000 // len(COSTS[name](A)) + 1, 2, 2, dtype=F64) / 4
    costs = [COSTS[name](a) for a in data]
    optimizer = th.GaussNewton(objective_of((cost for some in costs for cost in some), native), max_iterations=1)
    groups = optimizer.explain().splitlines()[1:-1]
    assert len(groups) == len({type(cost) for cost in costs[0]})
    assert not any("at a time" in group for group in groups)
    optimizer.optimize()
    alone = solution(th.GaussNewton(objective_of(COSTS[name](data[-1])), max_iterations=1))
    torch.testing.assert_close(torch.cat([x.tensor for x in costs[-1][0].optim_vars], dim=1), alone)


@pytest.mark.parametrize("native", [True, False], ids=["native", "eager"])
def test_stated_jacobians_are_used_and_instances_that_differ_are_kept_apart(native):
    costs = [StatedSquare(pair(), variable(A)) for _ in range(2)]
    costs[1].factor = 2.0
    steps = solution(th.GaussNewton(objective_of(costs, native), max_iterations=1)) - 1
    exact = (2 * (A - 1) + 2) / 5  # −Jᵀr / JᵀJ at x = 1
    torch.testing.assert_close(steps, torch.cat([exact, exact / 2], dim=1))


def test_a_linear_solver_is_reset_and_gets_the_damping():
    optimizer = th.LevenbergMarquardt(objective_of(COSTS["jacobians"](A)), Inverting, max_iterations=1)
    torch.testing.assert_close(solution(optimizer, damping=0.5) - 1, 2 * A / 5.5)
    assert optimizer.linear_solver.log == ["reset", 0.5]


def test_compute_delta_gets_its_options_and_keeps_to_the_ordering():
    def step(ordered):
        x, y = th.Vector(tensor=torch.zeros(2, 2, dtype=F64)), th.Point2(torch.zeros(2, 2, dtype=F64))
        costs = [th.Difference(x, th.Vector(tensor=A), weight()), th.Difference(y, th.Point2(-A), weight(3.0))]
        ordering = th.VariableOrdering(objective := objective_of(costs), default_order=False)
        ordering.extend([x, y] if ordered else [y, x])
        return solution(Jacobi(objective, linearization_kwargs={"ordering": ordering}, max_iterations=1), pace=0.25)

    torch.testing.assert_close([step(True), step(False)], [torch.cat([A, -A], dim=1) / 4] * 2)


def test_a_linear_solver_that_raises_or_misshapes_is_reported():
    class Raising(Inverting):
        def solve(self, **kwargs):
            raise RuntimeError("out of licences")

    class Misshapen(Inverting):
        def solve(self, **kwargs):
            return super().solve()[..., None]

    objective = objective_of(COSTS["jacobians"](A))
    with pytest.raises(RuntimeError, match="out of licences"):
        th.GaussNewton(objective, Raising).optimize()
    with torch.no_grad(), pytest.warns(RuntimeWarning, match="out of licences"):
        assert set(th.GaussNewton(objective, Raising).optimize().status) == {th.NonlinearOptimizerStatus.FAIL}
    with pytest.raises(ValueError, match=r"Misshapen.solve must return a tensor of shape \(2, 2\)"):
        th.GaussNewton(objective, Misshapen).optimize()
