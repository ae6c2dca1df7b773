"""The factorisation and the marginals of a pose graph's normal equations."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

import solver as th
from solver import _sparse as sparse
from solver import io
from solver._sparse import symbolic

from ..harness import Result
from .meters import best

DENSE_SIZE = 1024


def dense_product() -> Callable[[], Tensor]:
    """The machine's yardstick: 2·DENSE_SIZE³ flops in float64."""
    a, b, out = torch.rand(3, DENSE_SIZE, DENSE_SIZE, dtype=torch.float64)
    return lambda: torch.mm(a, b, out=out)


def _time_factorisation(
    jacobian: sparse.BlockJacobian, damping: Tensor | None, fixed: Tensor | None
) -> tuple[float, sparse.Factor]:
    """Into the same memory each time, as in a solve."""
    factor = sparse.block_cholesky(jacobian, damping, fixed=fixed)
    arguments = list(jacobian.blocks), [], damping, fixed, 0.0, factor._values, factor.singular, factor.ok
    return best(lambda: factor._kernels.factor(*arguments, 1, torch.get_num_threads())), factor


def _assembled(jacobian: sparse.BlockJacobian, damping: Tensor) -> sp.csc_matrix:
    (squares,), columns = jacobian.squares(), jacobian.pattern.columns(0).numpy().astype(np.int32)
    rows, columns = (index.ravel() for index in np.broadcast_arrays(columns[:, :, None], columns[:, None, :]))
    matrix = sp.csc_matrix((squares.numpy().ravel(), (rows, columns)))
    matrix.setdiag(matrix.diagonal() + damping[0].numpy())
    return matrix


@torch.no_grad()
def factorisation(path: str, export: str) -> Result:
    """Factors JᵀJ + 10⁻⁶·diag(JᵀJ) at the file's values, and saves that matrix for CHOLMOD."""
    jacobian = th.Linearization(io.read(path).objective())._fresh().model.jacobian
    damping = 1e-6 * jacobian.diagonal()
    seconds, factor = _time_factorisation(jacobian, damping, None)
    sp.save_npz(export, _assembled(jacobian, damping), compressed=False)
    return {
        "best": seconds,
        "gflop": symbolic.ordering(jacobian.pattern).flops / 1e9,
        "dense_gflops": 2 * DENSE_SIZE**3 / best(dense_product()) / 1e9,
        "check": factor.solve(torch.ones_like(damping)).sum().item(),
    }


@torch.no_grad()
def marginals(path: str) -> Result:
    """The whole public call at the optimum, which linearises and factors before it inverts."""
    optimizer = th.LevenbergMarquardt(io.read(path).objective())
    optimizer.optimize()
    system = optimizer.linear_solver.linearization._fresh()
    seconds, factor = _time_factorisation(system.model.jacobian, None, system.model.active)
    covariances, found, expected = optimizer.covariance("poses")[0], [], []
    columns = system.columns.view(len(covariances), -1)
    for pose in range(1, len(covariances), len(covariances) // 20):  # vᵀΣv for a random v, which sees the whole block.
        v = torch.zeros_like(system.model.descent)
        v[0, columns[pose]] = part = torch.randn(columns.shape[1], dtype=v.dtype)
        found.append(float(part @ covariances[pose] @ part))
        expected.append(float((v * factor.solve(v)).sum()))
    return {
        "count": len(covariances),
        "factorisation": seconds,
        "best": best(lambda: optimizer.covariance("poses")),
        "checks": [found, expected],
    }
