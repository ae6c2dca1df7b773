"""What a fit returns."""

from __future__ import annotations

import functools
import math
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from solver._messages import caller, counted
from solver._uncompiled import uncompiled
from solver.optimizer.nonlinear.info import OUTCOMES

from ._losses import PoissonCost
from ._objective import Task
from ._solve import Solved

_LISTED = 20  # Parameters in a summary.


def _times(rows: Tensor, factor: Tensor) -> Tensor:
    """The product with a positive factor, whose gradient an entry that is not finite does not spoil."""
    return torch.where(finite := rows.isfinite(), torch.where(finite, rows, 0) * factor, rows)


class Fit:
    """The result of `least_squares`. The leading axes of each field are the batch's, and P counts the unknowns.

    Arrays are tensors, or NumPy's if NumPy's went in. The covariance and the residuals are computed when first read.

    Attributes:
        x: The solution, in the form of the start. A module is the one that was given, holding the fitted weights.
        weights: For a module, the fitted weights by name. Unlike the module's own, they pass gradients on.
        cost: Half the sum of the squared residuals, or of their losses.
        success: Whether the problem converged.
        status: Each problem's `NonlinearOptimizerStatus`.
        message: Why it stopped, in words.
        iterations: Its number of trial steps.
    """

    def __init__(self, task: Task, solved: Solved, numpy: bool, scaled: bool, names: Sequence[str] = ()) -> None:
        unknowns, summary = task.unknowns, solved.summary
        self._batch, self._numpy, self._chunks, self._path = unknowns.batch, numpy, solved.chunks, solved.path
        self._count, self._tangents = math.prod(self._batch), unknowns.emptied()
        self._names = unknowns.coordinate_names()
        if len(names) >= len(self._names) and not unknowns.parts[0].is_complex:
            self._names = list(names[: len(self._names)])
        self._f_scale, self._scaled, self._converged = task.f_scale, scaled, summary.converged[: self._count]
        self.x = self._out(unknowns.values([x[: self._count] for x in solved.tensors], self._batch))
        self.weights: dict[str, Tensor] | None = None
        if unknowns.module is not None:
            self.x, self.weights = unknowns.module, self.x
            with torch.no_grad():
                for name, weight in self.x.named_parameters():
                    weight.copy_(self.weights.get(name, weight))
        self._flat = unknowns.flattened(solved.tensors).detach() if self._count else None
        self.cost = self._shaped(solved.cost if task.f_scale is None else _times(solved.cost, task.f_scale[:, 0] ** 2))
        self.success = self._shaped(torch.from_numpy(self._converged).to(solved.cost.device))
        self.iterations = self._shaped(torch.from_numpy(summary.iterations))
        self._termination, self._warned = summary.termination[: self._count], False
        if not self._converged.all():
            self._warn(self._explained(solved.failure, task), summary.failed[: self._count])
        if (approximate := solved.approximate[: self._count] & self._converged).any():
            warnings.warn(
                f"The Hessian is singular or indefinite for {self._which(approximate)}, so the gradient there uses "
                "JᵀJ, and is approximate. Remove or fix the parameters that the data hardly determine.",
                RuntimeWarning,
                stacklevel=caller(),
            )

    def _out(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: self._out(part) for name, part in value.items()}
        return value.detach().numpy()[()] if self._numpy else value

    def _shaped(self, rows: Tensor) -> Any:
        return self._out(rows[: self._count].reshape((*self._batch, *rows.shape[1:])))

    @functools.cached_property
    def status(self) -> Any:
        return OUTCOMES[self._termination, 0].reshape(self._batch)[()]

    @functools.cached_property
    def message(self) -> Any:
        return OUTCOMES[self._termination, 1].reshape(self._batch)[()]

    @functools.cached_property
    @uncompiled
    def _late(self) -> tuple[Tensor, Tensor]:
        """The residuals and the covariance, a row for each problem."""
        parts = [chunk.finish() for chunk in self._chunks]
        with torch.set_grad_enabled(any(x.requires_grad for pair in parts for x in pair)):
            residuals, covariance = (x[0] if len(x) == 1 else torch.cat(x) for x in zip(*parts))
            if self._f_scale is not None:
                residuals = _times(residuals, self._f_scale)
                covariance = covariance if self._scaled else _times(covariance, self._f_scale[:, None] ** -2)
        self._chunks = []
        return residuals, covariance

    @property
    def fun(self) -> Any:
        """(..., M): the residuals at the solution, after `sigma` and before the loss."""
        return self._shaped(self._late[0])

    def _covariance(self) -> Tensor:
        if not self._warned:
            self._warned = True
            if text := self._undetermined():
                warnings.warn(text, RuntimeWarning, stacklevel=caller())
        return self._late[1][: self._count]

    @property
    def covariance(self) -> Any:
        """(..., P, P), by SciPy's conventions. It is NaN where the data do not determine the unknowns."""
        return self._shaped(self._covariance())

    @property
    def standard_errors(self) -> Any:
        """The roots of the covariance's diagonal, in the form of `x`. A group element's are in its right tangent."""
        return self._out(self._tangents.tangents(self._errors(self._covariance()), self._batch))

    @staticmethod
    def _errors(covariance: Tensor) -> Tensor:
        variances = covariance.diagonal(dim1=1, dim2=2)
        # The root's slope at zero or NaN would spoil the gradient of what all problems share.
        smooth = (variances > 0) & variances.isfinite()
        return torch.where(smooth, torch.where(smooth, variances, 1).sqrt(), variances.detach())

    def _which(self, chosen: np.ndarray) -> str:
        if not self._batch:
            return "the fit"
        first = tuple(map(int, np.unravel_index(chosen.argmax(), self._batch)))
        where = first[0] if len(first) == 1 else first
        return f"{chosen.sum():,} of {counted(self._count, 'fit')} (the first is at index {where})"

    def _undetermined(self) -> str:
        variances = self._late[1].detach().diagonal(dim1=1, dim2=2)[: self._count].cpu().numpy()
        if np.isfinite(variances).all():
            return ""
        singular, short = (test(variances).any(1) & self._converged for test in (np.isnan, np.isinf))
        text = ""
        if singular.any():
            text += f"The covariance is NaN for {self._which(singular)}, as the data do not determine every parameter. "
            text += "Look for data without a signal, and for parameters that have the same effect or none. "
        if short.any():
            text += f"The covariance is infinite for {self._which(short)}, as there are no more residuals than "
            text += "parameters. If the noise is known, divide by it and pass absolute_sigma=True. "
        return text.strip()

    def _warn(self, failure: str, failed: np.ndarray) -> None:
        """Gives the one warning of a batch that did not all converge. It also covers undetermined covariances."""
        text = f"There is no solution for {self._which(failed)}: {failure} " if failed.any() else ""
        if (unfinished := ~self._converged & ~failed).any():
            reason = OUTCOMES[self._termination[unfinished][0], 1].partition(". ")[0]
            text += f"There is no convergence for {self._which(unfinished)}: {reason}. "
            text += "Allow more iterations, or try a better start, or several with starts=. "
        if self._converged.any():
            text += self._undetermined()
        self._warned = True
        warnings.warn(f"{text.strip()} See `success` in the result.", RuntimeWarning, stacklevel=caller())

    @staticmethod
    def _explained(failure: str, task: Task) -> str:
        """The engine's account of a failure, with what only the front knows of its data."""
        return failure

    def summary(self) -> str:
        """A short report: the outcomes, and each parameter with its standard error, or their medians in a batch."""
        lines = [f"{counted(self._count, 'fit')} of {counted(len(self._names), 'parameter')}; {self._path}"]
        for (status, reason), count in Counter(map(tuple, OUTCOMES[self._termination])).most_common(5):
            lines.append(f"{count:,} x {status.name}: {reason}")
        if self._flat is None or (self._batch and not self._converged.any()):
            return "\n".join(lines)
        chosen = torch.from_numpy(self._converged | (not self._batch))

        def typical(rows: Any) -> Any:
            return (
                torch.as_tensor(rows).detach().cpu().reshape(self._count, -1)[chosen].double().nanmedian(0)[0].tolist()
            )

        lines += ["medians of the converged fits:"] * (self._count > 1)
        lines.append(f"cost {typical(self.cost)[0]:.6g}, after {typical(self.iterations)[0]:.0f} iterations")
        width = max(map(len, self._names[:_LISTED]))
        for name, value, error in zip(self._names[:_LISTED], typical(self._flat), typical(self._errors(self._late[1]))):
            lines.append(f"{name:<{width}} {'' if math.isnan(value) else f'= {value:.6g} '}± {error:.3g}")
        if len(self._names) > _LISTED:
            lines.append(f"and {len(self._names) - _LISTED:,} more")
        return "\n".join(lines)

    def __repr__(self) -> str:
        success = f"{self._converged.sum():,} of {self._count:,}" if self._batch else bool(self.success)
        return f"{type(self).__name__}(success={success}, cost={self.cost!r}, x={self.x!r})"

    def __getstate__(self) -> dict[str, Any]:
        _ = self._late  # What it is computed from cannot be pickled.
        return vars(self)


class CurveFit(Fit):
    """The result of `curve_fit`: a `Fit` that also unpacks as `popt, pcov`."""

    @staticmethod
    def _explained(failure: str, task: Task) -> str:
        for name, rows, shape, *_ in task.data:
            if name == "sigma":
                if len(shape) == 1 and (rows == 0).any():
                    failure += " sigma holds a zero, and must be positive. For counts, use loss='poisson' instead."
            elif rows.isnan().any():
                return f"{failure} To leave out missing samples, pass nan_policy='omit'."
            elif name == "y" and task.loss is PoissonCost and (rows < 0).any():
                failure += " y holds a negative count. Put a background in the model, and do not subtract it."
        return failure

    def __iter__(self) -> Iterator[Any]:
        return iter((self.x, self.covariance))

    def __len__(self) -> int:
        return 2

    def __getitem__(self, index: int | slice) -> Any:
        return self.x if index == 0 else (self.x, self.covariance)[index]
