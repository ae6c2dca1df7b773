"""Keeps a view of a Parameter, as a weight is once it has gained its batch axis, linked to that Parameter.

Torch's own link breaks when the Parameter's `.data` is replaced, when it is unfrozen, or when the view was made without
gradients. The view would then keep an old value, or pass on no gradient.
"""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.utils.weak import WeakIdKeyDictionary

from solver._messages import caller
from solver._program import graph_nodes
from solver._torch import base_of, in_func_transform, leaf_behind


class _Layout(NamedTuple):
    """Where a tensor's entries lie in its storage."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @staticmethod
    def of(tensor: Tensor) -> _Layout:
        return _Layout(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    def places(self) -> np.ndarray:
        return np.tensordot(self.stride, np.indices(self.shape), 1) + self.offset

    def moved(self, old: _Layout, new: _Layout) -> _Layout:
        """The layout of the same view, once the entries of what it views have moved from `old` to `new`."""
        if old.shape == new.shape:
            if old.stride == new.stride or 0 in self.shape:
                return self._replace(offset=self.offset + new.offset - old.offset)
            places = np.vectorize(dict(zip(old.places().flat, new.places().flat)).get)(self.places())
            strides = [int(np.diff(places, axis=k).flat[0]) if n > 1 else 0 for k, n in enumerate(self.shape)]
            if np.array_equal((found := _Layout(self.shape, tuple(strides), int(places.flat[0]))).places(), places):
                return found
        raise ValueError(
            f"A variable views a Parameter of shape {old.shape} and strides {old.stride}, and cannot follow its new "
            f".data of shape {new.shape} and strides {new.stride}. Write new values with .data.copy_(), or pass the "
            "Parameter as an input at every call."
        )


_seen = WeakIdKeyDictionary()  # For each view, its Parameter, and the layout that this had when the view was made.
_custom = WeakIdKeyDictionary()  # For each of those, whether it `has_custom_backward`.


def is_parameter(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)


def _viewed(tensor: Tensor) -> tuple[Tensor, _Layout] | None:
    """What `_seen` is to hold for a tensor, if it is a view of a Parameter."""
    if (parameter := base_of(tensor)) is not None and tensor.requires_grad and not parameter.requires_grad:
        parameter = leaf_behind(tensor)  # The leaf is itself a view, as `table[0].requires_grad_()` is.
    if parameter is None or not is_parameter(parameter) or in_func_transform():
        return None
    if tensor.dtype != parameter.dtype or tensor.is_neg() or tensor.is_conj():  # Strides do not describe such a view.
        return None
    return (parameter, _Layout.of(parameter)) if tensor.untyped_storage() is parameter.untyped_storage() else None


def _node(view: Tensor) -> Any:
    try:
        return view.grad_fn
    except RuntimeError:  # After a step, torch refuses a view from `unbind`, or one made without gradients.
        return None


def _is_linked(tensor: Tensor) -> bool:
    """Whether gradients pass on from a view."""
    return (node := _node(tensor)) is not None and any(following is not None for following, _ in node.next_functions)


def has_custom_backward(view: Tensor) -> bool:
    """Whether a custom Function, such as a gradient reversal, made this view. A new view would lack its backward."""
    return _custom.get(view, False)


class ParameterView(NamedTuple):
    """How a tensor views a Parameter, or another leaf that requires a gradient, in that one's present memory."""

    parameter: Tensor
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @staticmethod
    def of(tensor: Tensor) -> ParameterView | None:
        if (seen := _seen.get(tensor) or _viewed(tensor)) is None:
            return None
        if tensor not in _seen:
            _custom[tensor] = any(isinstance(node, BackwardCFunction) for node in graph_nodes([_node(tensor)]))
        parameter, layout = _seen[tensor] = seen
        return ParameterView(parameter, *_Layout.of(tensor).moved(layout, _Layout.of(parameter)))

    def in_place_of(self, tensor: Tensor) -> ParameterView:
        """Itself, as it is about to replace the view that it describes. It warns of what that loses."""
        if has_custom_backward(tensor):
            warnings.warn(
                "A variable held a custom Function's view of a Parameter, which has been changed, copied or converted. "
                "It follows the Parameter, but without that Function's backward pass. Apply the Function again, and "
                "pass the result as an input at every call.",
                stacklevel=caller(),
            )
        return self

    def tensor(self) -> Tensor:
        with torch.inference_mode(False), torch.enable_grad():
            view = self.parameter.as_strided(self.shape, self.stride, self.offset)
        _seen[view] = self.parameter, _Layout.of(self.parameter)
        return view

    def __deepcopy__(self, memo: dict[Any, Any]) -> ParameterView:
        twin = copy.deepcopy(self.parameter, memo)
        return ParameterView(twin, *_Layout(*self[1:]).moved(_Layout.of(self.parameter), _Layout.of(twin)))

    def is_intact(self, tensor: Tensor) -> bool:
        """Whether the view that it describes still shows the Parameter's values, and passes gradients to it."""
        if tensor.untyped_storage() is not self.parameter.untyped_storage() or _Layout.of(tensor) != self[1:]:
            return False
        return _is_linked(tensor) if self.parameter.requires_grad else not tensor.requires_grad


def follow_parameters(variables: Iterable[Any], *, joining: bool = False) -> list[Any]:
    """Gives a new view to each variable whose view of a Parameter is no longer intact. Returns all that hold a view.

    An input that was made without gradients is meant to have none. That does not hold for a variable that is `joining`
    a cost, since a model may be built in any mode.
    """
    followers = []
    for variable in variables:
        base = base_of(tensor := variable.tensor)
        # Most views are slices of plain data, or of a network's output.
        if base is None or not base.is_leaf or (type(base) is Tensor and not tensor.requires_grad):
            continue
        if (joining or tensor in _seen or _is_linked(tensor)) and (view := ParameterView.of(tensor)):
            followers.append(variable)
            variable.tensor = tensor if view.is_intact(tensor) else view.in_place_of(tensor).tensor()
    return followers


def follow_twin(original: Any, new: Any, memo: dict[Any, Any]) -> Any:
    """`new`, a variable's copy. If this deep copy has copied the Parameter that the variable holds or views, as it does
    for a module, it holds or views that twin, and so does not train the original."""
    view = ParameterView.of(original.tensor)
    if is_parameter(parameter := original.tensor if view is None else view.parameter) and id(parameter) in memo:
        twin = memo[id(parameter)]
        new.tensor = twin if view is None else copy.deepcopy(view.in_place_of(original.tensor), memo).tensor()
    return new
