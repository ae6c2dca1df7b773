"""The covariance of the Gaussian whose precision is JᵀJ, given that the active constraints hold.

With M = JᵀJ + AᵀA, which is definite where the constraints fix a gauge, that is M⁻¹ − X (AX)⁺ Xᵀ for X = M⁻¹Aᵀ. It
does not depend on how A's rows are scaled. So they are made as stiff as the costs, and the factor loses no digits.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from solver import _sparse as sparse

from ..evaluate.problem import Problem
from ..minimize.model import Model
from ..minimize.state import Learnable
from ..plan import Values, detached
from . import rows
from .optimality import CONSTRAINT_TOLERANCE, allowed_violation
from .subproblem import Subproblem

# The eigenvalues of AX are at most one. A smaller one than this is that of a redundant constraint.
_REDUNDANT = {torch.float64: 1e-13, torch.float32: 1e-11}


class Conditioned(NamedTuple):
    model: Model  # Its Jacobian has the active constraints' rows, and its active set all that is on a bound.
    active: Tensor  # bool (B, M)
    pressed: Tensor  # bool (B, M): the inequalities among those.

    @staticmethod
    def at(problem: Problem, values: Values, equalities_only: bool, tolerance: float) -> Conditioned:
        """`tolerance` is that to which the solve met the constraints."""
        plan, like = problem.plan, values[0].new_zeros(problem.batch, 1, dtype=torch.float64)
        with torch.no_grad():
            qp = Subproblem.at(
                problem, detached(values), like.expand(-1, plan.constraint_rows), like > 0, like, Learnable()
            )
        # A constraint's terms may vanish at the solution, but not the change that descent would make to it. A slack is
        # negligible if its square is within the tolerance of that change's.
        held, default = (qp.lower == 0) | (qp.upper == 0), CONSTRAINT_TOLERANCE[qp.dtype]
        pushed = qp.rows_times(torch.where(held, 0, -qp.gradient / qp.metric))
        allowed, _ = allowed_violation(qp, pushed / default**0.5, default)
        # A looser solve leaves more slack, which descent would close.
        allowed = allowed.maximum(pushed.clamp(max=tolerance))
        pressed = qp.inequality & (qp.constraints >= -allowed) & (qp.penalty > 0) & (not equalities_only)
        active = pressed | (~qp.inequality & (qp.penalty > 0))
        residuals, jacobian = problem.linearize(values)
        weights = torch.where(active, qp.compliance.rsqrt(), 0).to(qp.dtype)
        pairs = zip(jacobian.blocks, rows.spread(plan, weights, [torch.ones_like(r) for r in residuals]))
        jacobian = sparse.BlockJacobian(plan.pattern, [block * weight[..., None] for block, weight in pairs])
        equations = sparse.NormalEquations(jacobian, residuals)
        model = Model(problem, values, residuals, jacobian, -equations.gradient, equations.diagonal, held, equations)
        return Conditioned(model, active, pressed)

    def reduction(self, factor: sparse.Factor, first: np.ndarray, second: np.ndarray) -> Tensor:
        """(B, K, a, b): what the constraints take from the blocks of M⁻¹ at rows (K or 1, a) and columns (K or 1, b).
        It takes a solve for each active constraint."""
        plan, jacobian = self.model.problem.plan, self.model.jacobian.double()
        zeros, used = [x.new_zeros(x.shape[:3]) for x in jacobian.blocks], self.active.any(0).nonzero()[:, 0]
        solved, products = [], []
        for row in used:
            unit = torch.zeros_like(self.active, dtype=torch.float64).index_fill_(1, row, 1)
            solved.append(sparse.solve(factor.widest, jacobian, None, jacobian.rmatvec(rows.spread(plan, unit, zeros))))
            products.append(rows.gather(plan, jacobian.matvec(solved[-1]))[:, used])
        if not solved:
            return self.model.descent.new_zeros(())
        columns, dtype = torch.stack(solved, dim=2), self.model.descent.dtype
        schur = torch.stack(products, dim=2).nan_to_num(0, 0, 0)  # A singular element's covariance is discarded.
        inverse = torch.linalg.pinv((schur + schur.mT) / 2, atol=_REDUNDANT[dtype], hermitian=True)
        left, right = (columns[:, torch.as_tensor(x, device=columns.device)] for x in (first, second))
        return ((left.flatten(1, 2) @ inverse).view(left.shape) @ right.mT).to(dtype)
