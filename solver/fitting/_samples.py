"""The noise of a curve's samples, and which of them are missing."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ._arrays import Argument, Shape, broadcast


def read_sigma(sigma: Tensor, shape: Shape) -> Argument:
    """For data of `shape`, each problem's standard deviations, (M,), or its covariance matrix, (M, M)."""
    batch, samples, own = shape[:-1], shape[-1], tuple(sigma.shape)
    deviations = broadcast(own, shape) == shape and not sigma.is_complex()
    matrix = own[-2:] == (samples, samples) and broadcast(own[:-2], batch) == batch
    if matrix and (len(own) > len(shape) or not deviations):
        return Argument.cut("sigma", sigma, len(own) - 2, batch)
    if matrix and samples > 1:
        raise ValueError(
            f"sigma has shape {own} and y has shape {shape}, so it is ambiguous whether sigma is a covariance matrix or "
            f"has a deviation for each sample. Give a covariance matrix {len(shape) + 1} axes, as with sigma[None]. "
            "For deviations, pass y[..., None, :] and sigma[..., None, :]."
        )
    if not deviations:
        raise ValueError(
            f"sigma has shape {own}, and must be real and broadcast to y's {shape}, or be a covariance matrix of shape "
            f"(..., {samples}, {samples}). For one deviation for each curve, pass sigma[..., None]."
        )
    return Argument.cut("sigma", sigma.expand(*own[:-1], samples), max(0, len(own) - 1), batch)


def whitener(sigma: Argument, present: Tensor | None) -> Argument:
    """The deviations, or the inverse of the covariance's Cholesky factor, which is NaN if there is none."""
    if len(sigma.shape) == 1:
        return sigma if present is None else sigma._replace(rows=torch.where(present, sigma.rows, 1))
    matrix = sigma.values(sigma.rows, (len(sigma.rows),))
    identity = torch.eye(sigma.shape[0], dtype=matrix.dtype, device=matrix.device)
    if present is not None:
        matrix = torch.where(present[:, None] & present[:, :, None], matrix, identity)
    bad = (torch.linalg.cholesky_ex(matrix.detach())[1] != 0)[:, None, None]
    if bad.all():
        raise ValueError(f"sigma is a covariance matrix, by its shape {sigma.shape}, but is not positive definite.")
    lower = torch.linalg.cholesky(torch.where(bad, identity, matrix))
    inverse = torch.linalg.solve_triangular(lower, identity, upper=False).masked_fill(bad, torch.nan)
    return Argument.cut("sigma", inverse, 1, (len(inverse),))


def without_missing(y: Argument, predictors: Sequence[Argument]) -> tuple[Tensor, Argument, list[Argument]]:
    """Which samples have no NaN, (B or 1, M), and the arguments with numbers in the place of each NaN.

    A zero weight does not stop a NaN in a derivative. A predictor gets another of its values, at which the model is
    defined.
    """
    present, filled = torch.ones((), dtype=torch.bool, device=y.rows.device), []
    for argument in (y, *predictors):
        values = argument.values(argument.rows, (len(argument.rows),))
        missing = values.isnan()
        if argument is y or missing.any():
            if argument.shape[-1:] != y.shape:
                raise ValueError(
                    f"{argument.name} holds NaN, but its shape {argument.shape} does not end with the {y.shape[0]} "
                    "samples of y, so nan_policy='omit' cannot tell which to leave out."
                )
            present = present & ~missing.reshape(len(values), -1, y.shape[0]).any(1)
            other = 1 if argument is y else values.detach().gather(-1, missing.byte().argmin(-1, keepdim=True))
            argument = Argument.cut(argument.name, torch.where(missing, other, values), 1, (len(values),))
        filled.append(argument)
    return present, filled[0], filled[1:]
