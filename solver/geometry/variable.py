"""A named, batched tensor."""

from __future__ import annotations

import copy
import itertools
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from solver._pickling import dereferenced, referenced
from solver.geometry._parameter_view import ParameterView, follow_twin, is_parameter
from solver.geometry.switches import _may_read_values

if TYPE_CHECKING:
    from typing_extensions import Self

# Where `memo[CUT_GRAPH]` is true, `copy.deepcopy` is copying a whole model: names stay, and the graph is cut.
CUT_GRAPH = "solver.cut_graph"

_ids = itertools.count()


def _reserve_name(name: str) -> None:
    """Keeps later default names clear of `name`, which was made by another process."""
    global _ids
    if match := re.search(r"__(\d+)(?:_copy)*$", name):
        _ids = itertools.count(max(next(_ids), int(match[1]) + 1))


def dtype_in(precision: torch.dtype, dtype: torch.dtype) -> torch.dtype:
    """What data of `dtype` must be in an objective of this precision. Integers and booleans are the same in any."""
    return precision if dtype.is_floating_point else precision.to_complex() if dtype.is_complex else dtype


def batch_axis_hint(new: Tensor, old: Tensor) -> str:
    """The end of a message about `new`'s shape, if one more axis might mend it."""
    lacks_it = new.ndim == old.ndim - 1 and new.shape[-1:] == old.shape[-1:]
    return " For a single batch element, pass tensor[None]." if lacks_it else ""


class _WatchedName:
    """The name of a stand-in for many variables. An ordinary variable's own attribute hides it."""

    def __get__(self, variable: Variable | None, kind: type) -> Any:
        if variable is None:
            return self
        name, reads = variable._watched_name
        reads[:] = [True]
        return name


class Variable:
    """A tensor with a name. Axis 0 is the batch, and a batch of 1 broadcasts.

    The tensor is neither copied nor checked. Variables are compared and hashed by identity.
    """

    name: str = _WatchedName()  # type: ignore[assignment]
    _watched_name: tuple[str, list[bool]]

    def __init__(self, tensor: Tensor, name: str | None = None) -> None:
        self.tensor = tensor
        self.name = name or self._default_name()

    @classmethod
    def _default_name(cls) -> str:
        return f"{cls.__name__}__{next(_ids)}"

    @classmethod
    def _wrap(cls, tensor: Tensor, name: str | None = None) -> Self:
        """An instance holding `tensor`, made without `__init__` or checks."""
        new = object.__new__(cls)
        new.tensor = tensor
        new.name = name or cls._default_name()
        return new

    def _like(self, tensor: Tensor, name: str | None = None) -> Self:
        """A shallow copy holding `tensor`, made without `__init__` or checks. It keeps the name unless given one."""
        new = object.__new__(type(self))
        new.__dict__.update(self.__dict__)
        new.tensor = tensor
        if name:
            new.name = name
        return new

    def _watch_name(self, reads: list[bool]) -> None:
        """From now on, reading the name of this variable, or of one `_like` it, leaves a mark in `reads`."""
        self._watched_name = vars(self).pop("name"), reads

    def _unwatched_name(self) -> str:
        return vars(self).get("name") or self._watched_name[0]

    def _result(self, tensor: Tensor) -> Self:
        """`_like`, with a fresh default name."""
        return self._like(tensor, self._default_name())

    @classmethod
    def _check_storage(cls, tensor: Tensor) -> None:
        """Raises ValueError unless `tensor` has a shape and dtype that the class can hold. Reads no values."""
        if not isinstance(tensor, Tensor):
            raise ValueError(f"{cls.__name__} holds a torch.Tensor, but got {type(tensor).__name__}.")

    @property
    def shape(self) -> torch.Size:
        """The tensor's shape."""
        return self.tensor.shape

    @property
    def ndim(self) -> int:
        """The tensor's number of axes."""
        return self.tensor.ndim

    @property
    def dtype(self) -> torch.dtype:
        """The tensor's dtype."""
        return self.tensor.dtype

    @property
    def device(self) -> torch.device:
        """The tensor's device."""
        return self.tensor.device

    def __getitem__(self, index: Any) -> Tensor:
        return self.tensor[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        """Writes into the tensor; into a clone that replaces it, if the write is being differentiated or traced."""
        tensor = self.tensor
        if isinstance(value, Variable):
            value = value.tensor
        recorded = torch.is_grad_enabled() and (tensor.requires_grad or getattr(value, "requires_grad", False))
        if recorded or not _may_read_values() or 0 in tensor.stride():
            # Built from the value so that, under vmap, the clone is mapped whenever the value is.
            tensor = tensor + value.new_zeros((), dtype=tensor.dtype) if isinstance(value, Tensor) else tensor.clone()
        tensor[index] = value
        self.tensor = tensor

    def update(self, data: Tensor | Variable, batch_ignore_mask: Tensor | None = None) -> None:
        """Holds `data` from now on, with its history. The batch size may change; the other axes and dtype may not.

        Where the (B,) boolean `batch_ignore_mask` is true, the old value stays.
        """
        new, old = data.tensor if isinstance(data, Variable) else data, self.tensor
        if not isinstance(new, Tensor):
            raise ValueError(f"Variable {self.name!r} is updated with a tensor or Variable, not {type(new).__name__}.")
        if new.shape[1:] != old.shape[1:] or new.ndim != old.ndim:
            raise ValueError(
                f"Variable {self.name!r} has shape {tuple(old.shape)} and cannot be updated with shape "
                f"{tuple(new.shape)}: only the batch size, on axis 0, may change.{batch_axis_hint(new, old)}"
            )
        if new.dtype != old.dtype:
            raise ValueError(
                f"Variable {self.name!r} has dtype {old.dtype} and cannot be updated with {new.dtype}. "
                "Convert one of them with .to()."
            )
        if batch_ignore_mask is not None:
            _check_mask(batch_ignore_mask, self.name, old, new)
            new = torch.where(batch_ignore_mask.reshape(-1, *[1] * (new.ndim - 1)), old, new)
        self.tensor = new

    def to(self, *args: Any, **kwargs: Any) -> None:
        """Converts the tensor in place, with the arguments of `torch.Tensor.to`."""
        self.tensor = self.tensor.to(*args, **kwargs)

    def copy(self, new_name: str | None = None) -> Self:
        """A clone of the same class that stays connected to the graph, named "{name}_copy" by default."""
        return self._copy_impl(new_name=new_name or f"{self._unwatched_name()}_copy")

    def _copy_impl(self, new_name: str | None = None) -> Self:
        new = self._like(self.tensor, new_name)
        for key, value in vars(self).items():
            if isinstance(value, Tensor):
                vars(new)[key] = value.clone()
        return new

    def detach(self) -> Self:
        """An independent variable with the same class, name and value, cut from the graph."""
        new = self.copy(self._unwatched_name())
        new.name = self._unwatched_name()
        for key, value in vars(new).items():
            if isinstance(value, Tensor):
                # A subclass's own `_copy_impl` may not have cloned.
                shared = value is vars(self).get(key)
                vars(new)[key] = value.detach().clone() if shared else value.detach()
        return new

    def __copy__(self) -> Self:
        return self._like(self.tensor)

    def __deepcopy__(self, memo: dict[Any, Any]) -> Self:
        if id(self) in memo:
            return memo[id(self)]
        if not memo.get(CUT_GRAPH):
            new = memo[id(self)] = follow_twin(self, self.copy(), memo)
            return new
        new = memo[id(self)] = self._like(self.tensor)
        for key, value in vars(self).items():
            if isinstance(value, Tensor) and id(value) not in memo:
                if view := ParameterView.of(value):
                    memo[id(value)] = copy.deepcopy(view.in_place_of(value), memo).tensor()
                elif not value.is_leaf:
                    memo[id(value)] = value.detach().clone()
            vars(new)[key] = copy.deepcopy(value, memo)
        return new

    def __getstate__(self) -> dict[str, Any]:
        return {key: _storable(value) for key, value in vars(self).items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({key: _restored(value) for key, value in state.items()})
        _reserve_name(self.name)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(tensor={self.tensor}, name={self.name})"


def _storable(value: Any) -> Any:
    """`value` as it is pickled: a class by its public name, and a tensor without its graph or what it is a slice of."""
    if not isinstance(value, Tensor):
        return referenced(value)
    if view := ParameterView.of(value):
        return view.in_place_of(value)
    if is_parameter(value):
        return value
    if not value.is_leaf:
        value = value.detach()
    return value.clone() if value.layout == torch.strided and value.untyped_storage().nbytes() > value.nbytes else value


def _restored(value: Any) -> Any:
    return value.tensor() if isinstance(value, ParameterView) else dereferenced(value)


def _check_mask(mask: Tensor, name: str, *tensors: Tensor) -> None:
    if mask.dtype != torch.bool or mask.ndim != 1 or any(tensor.shape[0] not in (1, len(mask)) for tensor in tensors):
        raise ValueError(
            f"A mask for variable {name!r} must be a bool tensor of shape ({max(len(t) for t in tensors)},), "
            f"but got {mask.dtype} of shape {tuple(mask.shape)}."
        )


@contextmanager
def masked_variables(vars: Iterable[Variable], mask: Tensor) -> Iterator[None]:
    """Within this context each variable holds only the rows where the (B,) `mask` is true. A batch of 1 broadcasts."""
    originals = {variable: variable.tensor for variable in vars}
    try:
        for variable, tensor in originals.items():
            _check_mask(mask, variable.name, tensor)
            variable.tensor = tensor.expand(len(mask), *tensor.shape[1:])[mask]
        yield
    finally:
        for variable, tensor in originals.items():
            variable.tensor = tensor
