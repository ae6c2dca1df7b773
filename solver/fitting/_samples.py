"""The residuals of a curve: the noise of its samples, and which of them are missing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._arrays import Argument, Shape, broadcast
from ._losses import poisson_error
from ._objective import Residual


def curve_residual(
    model: Residual, y: Argument, predictors: list[Argument], sigma: Argument | None, omit: bool, poisson: bool
) -> tuple[Residual, list[Argument], Tensor | None]:
    """The residual, the data that it takes, and with `omit` the share of each curve's samples that is present."""
    present, is_complex = None, y.is_complex
    if omit:
        present, y, predictors = _without_missing(y, predictors)
    data, count, weighted = [y, *predictors], len(predictors), sigma is not None
    if sigma is not None:
        data.append(_whitener(sigma, present))
    if present is not None:
        data.append(Argument("present", present.to(y.rows.dtype), y.shape))

    def residual(p: Sequence[Tensor], values: Sequence[Any]) -> Tensor:
        mean = model(p, values[1 : 1 + count])
        if mean.is_complex() != is_complex:
            raise TypeError(
                f"Only {'y' if is_complex else 'the result of f'} is complex. Take its .abs() or .real, or add 0j to "
                f"{'the result of f' if is_complex else 'y'} if an imaginary part of zero is meant."
            )
        if omit:
            mean = torch.where(values[-1] > 0, mean, values[0])
        error = poisson_error(mean, values[0]) if poisson else mean - values[0]
        if not weighted:
            return error
        scale = values[1 + count]
        return error / scale if scale.ndim == 1 else (scale * error).sum(1)

    return residual, data, data[-1].rows.mean(1) if omit else None


def read_sigma(sigma: Tensor, shape: Shape) -> Argument:
    """For data of `shape`, each problem's standard deviations, (M,), or its covariance matrix, (M, M)."""
    batch, samples, own = shape[:-1], shape[-1], tuple(sigma.shape)
    deviations = broadcast(own, shape) == shape and not sigma.is_complex()
    matrix = own[-2:] == (samples, samples) and broadcast(own[:-2], batch) == batch
    if matrix and (len(own) > len(shape) or not deviations):
        return Argument.cut("sigma", sigma, len(own) - 2, batch)
    if matrix and samples > 1:
        raise ValueError(
            f"sigma has shape {own} and y has shape {shape}, so it is ambiguous whether sigma is a covariance matrix "
            f"or has a deviation for each sample. Give a covariance matrix {len(shape) + 1} axes, by adding ones "
            "in front. For deviations, pass y[..., None, :] and sigma[..., None, :]."
        )
    if not deviations:
        raise ValueError(
            f"sigma has shape {own}, and must be real and broadcast to y's {shape}, or be a covariance matrix of shape "
            f"(..., {samples}, {samples}). For one deviation for each curve, pass sigma[..., None]."
        )
    return Argument.cut("sigma", sigma.expand(*own[:-1], samples), max(0, len(own) - 1), batch)


def _whitener(sigma: Argument, present: Tensor | None) -> Argument:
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


def _without_missing(y: Argument, predictors: Sequence[Argument]) -> tuple[Tensor, Argument, list[Argument]]:
    """Which samples have no NaN, (B or 1, M), and the arguments with numbers in the place of each NaN.

    A zero weight does not stop a NaN in a derivative. A predictor gets another of its values, at which the model is
    defined. A missing sample becomes one, since a zero count has an error even where the mean equals it.
    """
    samples = y.values(y.rows, (len(y.rows),))
    present, filled = ~samples.isnan(), []
    for argument in predictors:
        values = argument.values(argument.rows, (len(argument.rows),))
        if (missing := values.isnan()).any():
            if argument.shape[-1:] != y.shape:
                raise ValueError(
                    f"{argument.name} holds NaN, but its shape {argument.shape} does not end with the {y.shape[0]} "
                    "samples of y, so nan_policy='omit' cannot tell which to leave out."
                )
            present = present & ~missing.reshape(len(values), -1, y.shape[0]).any(1)
            other = values.detach().gather(-1, missing.byte().argmin(-1, keepdim=True))
            argument = Argument.cut(argument.name, torch.where(missing, other, values), 1, (len(values),))
        filled.append(argument)
    return present, Argument.cut(y.name, torch.where(present, samples, 1), 1, (len(present),)), filled
