"""A tensor that `torch.optim` moves along a manifold."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor

from solver._torch import make_subclass
from solver.geometry.manifold import Manifold, _describe
from solver.geometry.switches import _state


class LieGroupTensor(Tensor):
    """A leaf tensor that shares the storage of `group`.

    Under `enable_lie_tangent()`, `x.add_(u, alpha=a)` performs x ← x.retract(a·x.project(u)), and `addcdiv_` and
    `addcmul_` do likewise, so the steps of SGD, Adam and their kin stay on the manifold. Every other operation treats
    it as a plain tensor and returns one, so AdamW's weight decay must be zero.
    """

    __torch_function__ = torch.nn.Parameter.__torch_function__  # Turns the protocol off.

    _group: Manifold

    def __new__(cls, group: Manifold) -> LieGroupTensor:
        if not isinstance(group, Manifold):
            raise ValueError(f"LieGroupTensor takes a variable such as an SE3, but got {_describe(group)}.")
        self = make_subclass(cls, group.tensor.detach())
        self._group = group._like(torch.empty(0))
        return self

    def __init__(self, group: Manifold) -> None:
        pass

    @property
    def group_cls(self) -> type[Manifold]:
        return type(self._group)

    def add_(self, other: Any, alpha: Any = 1) -> Tensor:
        if not _state.tangent:
            return super().add_(other, alpha=alpha)
        group = self._group._like(self.clone())
        return self.copy_(group.retract(alpha * group.project(other)).tensor)

    def addcdiv_(self, tensor1: Tensor, tensor2: Tensor, value: Any = 1) -> Tensor:
        if not _state.tangent:
            return super().addcdiv_(tensor1, tensor2, value=value)
        return self.add_(tensor1 / tensor2, alpha=value)

    def addcmul_(self, tensor1: Tensor, tensor2: Tensor, value: Any = 1) -> Tensor:
        if not _state.tangent:
            return super().addcmul_(tensor1, tensor2, value=value)
        return self.add_(tensor1 * tensor2, alpha=value)

    def __deepcopy__(self, memo: dict[Any, Any]) -> LieGroupTensor:
        if id(self) not in memo:
            new = memo[id(self)] = type(self)(self._group._like(self.detach().clone()))
            new.requires_grad_(self.requires_grad)
            new.grad = copy.deepcopy(self.grad, memo) if self.is_leaf else None
        return memo[id(self)]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # Tensor's own way restores a subclass as a non-leaf, which no optimizer accepts.
        return type(self), (self._group._like(self.detach()),), self.requires_grad

    def __setstate__(self, requires_grad: bool) -> None:
        self.requires_grad_(requires_grad)
