"""Carries a float32 solution over to float64, where its implicit gradient is taken.

At a rounded solution a stiff cost's residuals are all rounding error. Derivatives of the gradient have terms in those
residuals, which swamp the curvature of a soft mode. A Gauss-Newton step in float64 removes that error.
"""

from __future__ import annotations

import torch
from torch import Tensor

from solver import _sparse as sparse
from solver._program import select

from ..evaluate.native import NativeKernel
from ..evaluate.problem import Problem
from ..minimize.evaluator import negligible_change
from ..minimize.geodesic import second_order_correction
from ..minimize.model import Model, dot
from ..minimize.state import Tolerances
from ..minimize.trial import resolution
from ..plan import Values, detached

_MOST_STEPS = 4  # One is usual. A long slide, as a graph makes under a weak prior, takes two.
_FLOAT32 = torch.finfo(torch.float32)


def refined(
    problem: Problem, values: Values, active: Tensor | None, solver: sparse.Solver, tolerances: Tolerances
) -> tuple[Problem, Values, Tensor | None]:
    """The problem and its solution in float64; and the active set, with the coordinates whose curvature underflows in
    float32, as under zero information.

    A step that raises the cost, or lowers it noticeably, is no refinement, and is not taken. Where J loses rank at the
    minimum, as at the edge of an arm's reach, it would land far away. A solution on the edge of a residual's domain may
    lie beyond that edge in float64, and its batch is then given back as it is.
    """
    wide, point = problem.double(), tuple([x.double() for x in values])
    with torch.no_grad():
        cost = wide.cost_column(point)
    if not (going := cost.isfinite()).all():
        return problem, values, active
    # Look-ups stay in float32, whose round-off may then decide the sign of a gain.
    rounds = any(isinstance(kernel, NativeKernel) and kernel.trace.tables for kernel in wide.kernels)
    for _ in range(_MOST_STEPS):
        with torch.no_grad():
            model = Model.at(wide, detached(point))
            unused = model.diagonal < _FLOAT32.tiny
            held = unused if active is None else unused | active
            factor = solver.factor(model.jacobian, None, held)
            # A straight step along a soft mode would leave new errors in the stiff residuals.
            straight = factor.solve(model.descent)
            bend = second_order_correction(model, factor.solve, straight, 1.0)

            gain = cost - wide.cost_column(wide.retract(point, straight + bend))
            rounded = model._replace(values=values, descent=model.descent.float(), diagonal=model.diagonal.float())
            least = resolution(
                cost.abs(), noise := rounded.noise(), _FLOAT32.eps, problem.plan.residuals_by_element(cost)
            )
            going = going & (gain >= (-least if rounds else 0)) & (gain <= negligible_change(tolerances, cost, least))
        point, cost = wide.retract(point, select(going, straight + bend, 0)), cost - gain
        # A step that bends by more than float32's round-off has left errors of third order, for the next one.
        if not (going := going & (dot(bend, bend, model.diagonal) > noise)).any():
            break
    return wide, point, held
