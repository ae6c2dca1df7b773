"""Keeps a view of a Parameter, as a weight is once it has gained its batch axis, linked to that Parameter.

Torch's own link breaks when the Parameter's `.data` is replaced, when it is unfrozen, or when the view was made without
gradients. The view would then keep an old value, or pass on no gradient.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from solver._torch import base_of, in_func_transform

# For each view, its Parameter's shape, strides and offset when the two were first seen to share their memory.
_layouts = WeakIdKeyDictionary()


def is_parameter(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)


class ParameterView(NamedTuple):
    """How a tensor views a Parameter, or another leaf that requires a gradient, in that one's present memory."""

    parameter: Tensor
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @staticmethod
    def of(tensor: Tensor) -> ParameterView | None:
        if (base := base_of(tensor)) is None or not is_parameter(base) or in_func_transform():
            return None
        if tensor not in _layouts:
            described = tensor.dtype == base.dtype and not (tensor.is_neg() or tensor.is_conj())
            if not (described and tensor.untyped_storage() is base.untyped_storage()):
                return None
            _layouts[tensor] = base.shape, base.stride(), base.storage_offset()
        shape, stride, offset = _layouts[tensor]
        if shape != base.shape or any(size > 1 and old != new for size, old, new in zip(shape, stride, base.stride())):
            raise ValueError(
                f"A variable views a Parameter of shape {tuple(shape)} and strides {stride}, whose .data has been "
                f"replaced by a tensor of shape {tuple(base.shape)} and strides {base.stride()}. Write the new values "
                "with .data.copy_(), or pass the Parameter as an input at every call."
            )
        shift = base.storage_offset() - offset
        return ParameterView(base, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset() + shift))

    def tensor(self) -> Tensor:
        with torch.inference_mode(False), torch.enable_grad():
            view = self.parameter.as_strided(self.shape, self.stride, self.offset)
        _layouts[view] = self.parameter.shape, self.parameter.stride(), self.parameter.storage_offset()
        return view

    def __deepcopy__(self, memo: dict[Any, Any]) -> ParameterView:
        twin = copy.deepcopy(self.parameter, memo)
        shift = twin.storage_offset() - self.parameter.storage_offset()
        return self._replace(parameter=twin, offset=int(self.offset + shift))

    def is_intact(self, tensor: Tensor) -> bool:
        """Whether the view that it describes still shows the Parameter's values, and passes gradients to it."""
        try:
            linked = tensor.grad_fn is not None
        except RuntimeError:  # After a step, torch refuses a view from `unbind`, or one made without gradients.
            return False
        shared = tensor.untyped_storage() is self.parameter.untyped_storage() and tensor.storage_offset() == self.offset
        return shared and linked == self.parameter.requires_grad


def follow_parameters(variables: Iterable[Any]) -> None:
    """Gives a new view to each variable whose view of a Parameter is no longer intact."""
    for variable in variables:
        if base_of(tensor := variable.tensor) is not None and (view := ParameterView.of(tensor)):
            variable.tensor = tensor if view.is_intact(tensor) else view.tensor()
