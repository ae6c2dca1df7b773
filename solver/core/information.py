"""Square roots of information, through which a cost has its true gradient even where the information is singular.

A root w = √c has no derivative at c = 0, but the solver only uses products of two weighted quantities, which are linear
in c. So at zero the root is s + c / 2s, whose square has the slope one whatever s is, with an s so small that the
value of each such product underflows to zero. Second derivatives in c overflow there.
"""

from __future__ import annotations

import torch
from torch import Tensor

# By how many epsilons of its size a computed matrix may miss being semidefinite.
_ROUND_OFF = {torch.float32: 16, torch.float64: 1024}
_VANISHING = 0.8  # s is this power of the smallest normal number.


def _vanishing(like: Tensor) -> float:
    """s. Times a Jacobian of 1e7 in float32 its square still underflows, and times a cotangent of 1e-7 it does not."""
    return torch.finfo(like.dtype).tiny ** _VANISHING


def is_vanished(root: Tensor) -> Tensor:
    """Whether an entry of a root's diagonal is s. No other is near it, as its square would underflow."""
    return root < 2 * _vanishing(root)


def largest_at_zero(dtype: torch.dtype) -> float:
    """The largest residual whose product with the root's slope at zero is finite: 1.5e8 in float32."""
    return torch.finfo(dtype).max * torch.finfo(dtype).tiny ** _VANISHING


def diagonal_root(information: Tensor) -> Tensor:
    """The root of each entry, and NaN for a negative one."""
    zero, s = information == 0, _vanishing(information)
    return torch.where(zero, s + information * (0.5 / s), torch.where(zero, 1, information).sqrt())


def upper_root(matrix: Tensor) -> Tensor:
    """The upper triangular U with UᵀU = matrix, for a positive semidefinite (..., m, m) matrix; else not finite.

    Unlike `torch.linalg.cholesky` it takes singular matrices, and it traces into a residual program.
    """
    matrix, noise = (matrix + matrix.mT) / 2, _ROUND_OFF.get(matrix.dtype, 1) * torch.finfo(matrix.dtype).eps
    known = matrix.detach()
    # Elimination can amplify the round-off of a singular matrix without bound. A shift of its diagonal prevents that,
    # but would spoil small entries that are exact, so it is kept for the matrices that need it.
    needed = ~_eliminate(known, noise).isfinite().flatten(-2).all(-1, keepdim=True) & (known != 0).any(-1)
    shift = torch.where(needed, noise * known.diagonal(dim1=-2, dim2=-1).sum(-1, keepdim=True), 0)
    return _eliminate(matrix + torch.diag_embed(shift), noise)


def _eliminate(matrix: Tensor, noise: float) -> Tensor:
    rest, rows, s = matrix, [], _vanishing(matrix)
    sizes = matrix.detach().diagonal(dim1=-2, dim2=-1).abs().sqrt()
    for j in range(matrix.shape[-1]):
        top = rest[..., 0, :]
        flat = (top.abs() <= noise * sizes[..., j : j + 1] * sizes[..., j:]).all(-1, keepdim=True)
        # A row that is round-off counts as zero, and keeps its derivative.
        change = top - top.detach()
        vanished = torch.cat([diagonal_root(change[..., :1]), change[..., 1:] / s], dim=-1)
        row = torch.where(flat, 0, top / torch.where(flat, 1, top[..., :1]).sqrt())
        rows.append(torch.nn.functional.pad(torch.where(flat, vanished, row), (j, 0)))
        rest = rest[..., 1:, 1:] - row[..., 1:, None] * row[..., None, 1:]
    return torch.stack(rows, dim=-2)


def matrix_fault(matrices: Tensor) -> str:
    """Why the first of the (..., m, m) matrices that is no information matrix is none, or nothing."""
    slack = torch.finfo(matrices.dtype).eps ** 0.5 * matrices.abs().amax((-1, -2), keepdim=True)
    finite = matrices.isfinite().flatten(-2).all(-1)[..., None, None]
    for bad, fault, remedy in (
        ((matrices - matrices.mT).abs() > slack, "symmetric", "fill in both triangles"),
        (~upper_root(matrices).isfinite() & finite, "positive semidefinite", "clip its eigenvalues at zero"),
    ):
        if bad.any():
            place = f" at {bad.nonzero()[0, :-2].tolist()}" if matrices.ndim > 2 else ""
            return f"is not {fault}{place}; {remedy}"
    return ""
