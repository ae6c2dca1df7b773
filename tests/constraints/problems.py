"""Small constrained problems, each for this library and for SciPy's SLSQP."""

import numpy as np
import scipy.optimize
import torch

import solver as th
from tests.problems import vector_problem


def on_columns(function):
    return lambda x, *data: torch.cat(function(*x.split(1, dim=1), *data), dim=1)


def constrain(objective, function, dim, relation="==", name=None, aux=()):
    def err_fn(optim_vars, aux_vars):
        return function(optim_vars[0].tensor, *(v.tensor for v in aux_vars))

    cost = th.AutoDiffCostFunction([objective.optim_vars["x"]], err_fn, dim, aux_vars=aux, name=name)
    objective.add_constraint(cost, relation)


def objective_of(problem, starts, native=True):
    """For a `hock_schittkowski.Problem`."""
    objective = vector_problem(on_columns(problem.residuals), starts, len(problem.residuals(*problem.start)), native)
    for function, relation, name in ((problem.equal, "==", "equal"), (problem.at_most, "<=", "at_most")):
        if function:
            constrain(objective, on_columns(function), len(function(*problem.start)), relation, name)
    if np.isfinite(problem.lower).any() or np.isfinite(problem.upper).any():
        objective.set_bounds("x", problem.lower, problem.upper)
    return objective


def slsqp(problem, start):
    pairs = ((problem.equal, "eq"), (problem.at_most, "ineq"))
    return scipy.optimize.minimize(
        lambda x: np.square(problem.residuals(*x)).sum(),
        start,
        method="SLSQP",
        jac="3-point",
        bounds=scipy.optimize.Bounds(problem.lower, problem.upper),
        constraints=[{"type": kind, "fun": lambda x, f=f: -np.array(f(*x))} for f, kind in pairs if f],
        options={"ftol": 1e-12, "maxiter": 200},
    )


def double_integrator(steps, weight, dtype=torch.float64):
    """From rest to rest at "goal", with a cost on the force and, at this `weight`, on the states."""
    x, u = (
        th.Array(th.Vector, torch.zeros(1, n, d, dtype=dtype), name)
        for n, d, name in ((steps + 1, 2, "x"), (steps, 1, "u"))
    )
    objective, goal = th.Objective(dtype=dtype), th.Vector(tensor=torch.tensor([[1, 0]], dtype=dtype), name="goal")
    objective.add(th.Difference(u, th.Vector(1, dtype=dtype), th.ScaleCostWeight(1.0)))
    objective.add(th.Difference(x, th.Vector(2, dtype=dtype), th.ScaleCostWeight(float(weight))))

    def dynamics(optim_vars, aux_vars):
        state, force, following = (v.tensor for v in optim_vars)
        return state + torch.cat([state[:, 1:], force], dim=1) / steps - following

    objective.add_constraint(th.AutoDiffCostFunction([x[:-1], u, x[1:]], dynamics, 2, name="dynamics"))
    objective.add_constraint(th.Difference(x[steps], goal, th.ScaleCostWeight(1.0), name="arrival"))
    objective.fix(x[0])
    return objective
