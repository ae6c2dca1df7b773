"""Gaussians on manifolds, and their transport to and from a tangent space."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from solver.geometry import _jacobians
from solver.geometry.lie_group import LieGroup
from solver.geometry.manifold import Manifold, _check_batches, _describe
from solver.geometry.switches import _may_read_values
from solver.geometry.variable import CUT_GRAPH, _restored, _storable

_ids = itertools.count()


def _check_means(mean: Sequence[Manifold]) -> None:
    if not isinstance(mean, Sequence) or not mean or not all(isinstance(part, Manifold) for part in mean):
        raise ValueError("The mean of a ManifoldGaussian is a non-empty list of Manifolds, such as [pose].")
    if len({(part.dtype, part.device) for part in mean}) > 1:
        raise ValueError(f"The means {[part.name for part in mean]} must have one dtype and device.")
    if len({part.shape[0] for part in mean} - {1}) > 1:
        raise ValueError(f"The means {[part.name for part in mean]} must have one batch size, or batch size 1.")


def _check_precision(precision: Tensor, mean: Sequence[Manifold]) -> None:
    dof, like = sum(part.dof() for part in mean), mean[0]
    if not isinstance(precision, Tensor) or precision.shape[1:] != (dof, dof):
        raise ValueError(f"The precision must have shape (B, {dof}, {dof}), but got {_describe(precision)}.")
    if (precision.dtype, precision.device) != (like.dtype, like.device):
        raise ValueError(
            f"The precision is {precision.dtype} on {precision.device}, but the mean is {like.dtype} on {like.device}."
        )
    for part in mean:
        _check_batches("ManifoldGaussian", part.tensor, precision)
    if _may_read_values() and precision.numel():
        # Relative to the largest entry, since round-off in a product JᵀΛJ is.
        limit = torch.finfo(precision.dtype).eps ** 0.5 * precision.abs().amax((1, 2), keepdim=True)
        if ((precision - precision.mT).abs() > limit).any():
            raise ValueError("The precision must be symmetric. For a matrix P that nearly is, pass (P + P.mT) / 2.")


class ManifoldGaussian:
    """A Gaussian over several variables: their means, and a (B, D, D) precision over their joined tangent spaces.

    The precision is the identity by default.
    """

    def __init__(self, mean: Sequence[Manifold], precision: Tensor | None = None, name: str | None = None) -> None:
        _check_means(mean)
        self.mean = list(mean)
        if precision is None:
            precision = _jacobians.identity(self.dof, max((part.tensor for part in mean), key=len))
        _check_precision(precision, mean)
        self.precision = precision
        self.name = name or f"{type(self).__name__}__{next(_ids)}"

    @property
    def dof(self) -> int:
        """D, the sum of the means' dofs."""
        return sum(part.dof() for part in self.mean)

    @property
    def device(self) -> torch.device:
        return self.mean[0].device

    @property
    def dtype(self) -> torch.dtype:
        return self.mean[0].dtype

    def to(self, *args: Any, **kwargs: Any) -> None:
        """Converts the means and the precision in place, with the arguments of `torch.Tensor.to`."""
        for part in self.mean:
            part.to(*args, **kwargs)
        self.precision = self.precision.to(*args, **kwargs)

    def update(self, mean: Sequence[Manifold], precision: Tensor) -> None:
        """Gives the means the values of `mean`, and replaces the precision. After an error nothing has changed."""
        _check_means(mean)
        if len(mean) != len(self.mean):
            raise ValueError(f"Gaussian {self.name!r} has {len(self.mean)} means, but got {len(mean)}.")
        for old, new in zip(self.mean, mean):
            if not old._same_space(new) or old.dtype != new.dtype:
                raise ValueError(
                    f"Gaussian {self.name!r} cannot update {_describe(old)}, in {old.dtype}, "
                    f"from {_describe(new)}, in {new.dtype}."
                )
        _check_precision(precision, mean)
        for old, tensor in zip(self.mean, [new.tensor for new in mean]):
            old.update(tensor)
        self.precision = precision

    def copy(self, new_name: str | None = None) -> ManifoldGaussian:
        """A clone that stays connected to the graph, named "{name}_copy" by default."""
        new = copy.deepcopy(self)
        new.name = new_name or new.name
        return new

    def __deepcopy__(self, memo: dict[Any, Any]) -> ManifoldGaussian:
        new = memo[id(self)] = object.__new__(type(self))
        vars(new).update(vars(self), mean=[copy.deepcopy(part, memo) for part in self.mean])
        if not memo.get(CUT_GRAPH):
            new.precision, new.name = self.precision.clone(), f"{self.name}_copy"
        elif self.precision.is_leaf:
            new.precision = copy.deepcopy(self.precision, memo)
        else:
            new.precision = self.precision.detach().clone()
        return new

    def __getstate__(self) -> dict[str, Any]:
        return {key: _storable(value) for key, value in vars(self).items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({key: _restored(value) for key, value in state.items()})


def _congruence(jacobian: Tensor, precision: Tensor) -> Tensor:
    """Jᵀ·Λ·J, exactly symmetric."""
    product = jacobian.mT @ precision @ jacobian
    return (product + product.mT) / 2


def local_gaussian(variable: LieGroup, gaussian: ManifoldGaussian, return_mean: bool = True) -> tuple[Tensor, Tensor]:
    """A Gaussian with one mean, in the tangent space at `variable`.

    With v = variable.local(mean) and Λ′ = Jr(v)ᵀ·Λ·Jr(v), returns (v, Λ′), or (Λ′·v, Λ′) if not `return_mean`.
    """
    if len(gaussian.mean) != 1:
        raise ValueError(
            f"local_gaussian needs a Gaussian with one mean, but {gaussian.name!r} has {len(gaussian.mean)}."
        )
    tangent = variable.local(gaussian.mean[0])
    _check_batches("local_gaussian", tangent, gaussian.precision)
    precision = _congruence(variable._right_jacobian(tangent), gaussian.precision)
    if return_mean:
        return _jacobians.with_batch(tangent, precision.shape[0]), precision
    return (precision @ tangent.unsqueeze(-1)).squeeze(-1), precision


def retract_gaussian(variable: LieGroup, mean_tp: Tensor, precision_tp: Tensor) -> ManifoldGaussian:
    """The inverse of `local_gaussian`: mean `variable.retract(mean_tp)` and precision Jr⁻ᵀ·precision_tp·Jr⁻¹."""
    mean = variable.retract(mean_tp)
    _check_precision(precision_tp, [mean])
    jacobian = torch.linalg.inv(variable._right_jacobian(torch.atleast_2d(mean_tp)))
    return ManifoldGaussian([mean], _congruence(jacobian, precision_tp))
