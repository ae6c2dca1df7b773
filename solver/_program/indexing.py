"""Which axes a call of torch indexes, and whether its indices are in range.

A function that is written for the whole batch is also tried on a part of it, where its indices may be out of range. On
CUDA that is no exception, but the end of the process's use of the GPU. So every trial run checks them first.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from solver._torch import in_func_transform

# These take (input, dim, index, ...).
INDEXES_ALONG = {"gather", "scatter", "scatter_add", "scatter_reduce"}
INDEXES_ALONG |= {"index_select", "index_add", "index_copy", "index_fill", "index_reduce"}
SUBSCRIPTS = {"__getitem__", "__setitem__"}
INDEXING = INDEXES_ALONG | SUBSCRIPTS | {"index_put", "take", "put", "take_along_dim", "embedding", "embedding_bag"}


def name_of_call(function: Any) -> str:
    """The name of a torch function's out-of-place form."""
    name = getattr(function, "__name__", "")
    return name if name.endswith("__") else name.removesuffix("_")


def is_mask(item: Any) -> bool:
    return getattr(item, "dtype", None) in (torch.bool, torch.uint8, np.bool_)


def subscripts(ndim: int, index: Any) -> Iterator[tuple[range, Any]]:
    """Each item of `x[index]` that indexes something, after the axes that it indexes."""
    # Torch reads a list of anything but numbers as a tuple.
    several = isinstance(index, tuple) or (isinstance(index, list) and not all(map(np.isscalar, index)))
    items = [x for x in (index if several else (index,)) if x is not None and type(x) is not bool]
    widths = [0 if x is ... else len(x.shape) if is_mask(x) else 1 for x in items]
    axis = 0
    for item, width in zip(items, widths):
        if item is ...:
            axis += ndim - sum(widths)
        else:
            yield range(axis, axis := axis + width), item


def _indices(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> list[tuple[Any, int]]:
    """Each index among the arguments, with the size of what it indexes."""

    def argument(position: int, *keywords: str) -> Any:
        return args[position] if position < len(args) else next((kwargs[k] for k in keywords if k in kwargs), None)

    base = argument(0, "input", "self")
    if name in SUBSCRIPTS or name == "index_put":
        index = tuple(argument(1, "indices")) if name == "index_put" else args[1]
        items = subscripts(base.ndim, index)
        return [(item, base.shape[axes[0]]) for axes, item in items if len(axes) == 1 and 0 <= axes[0] < base.ndim]
    if name in INDEXES_ALONG:
        return [(argument(2, "index"), base.shape[argument(1, "dim")] if base.ndim else 1)]
    if name in ("take", "put", "take_along_dim"):
        dim = argument(2, "dim") if name == "take_along_dim" else None
        return [(argument(1, "index", "indices"), base.numel() if dim is None else base.shape[dim])]
    other = argument(1, "weight")  # torch.embedding takes them in the other order.
    return [(base, len(other))] if other.is_floating_point() else [(other, len(base))]


def check_indices(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Raises IndexError, on every device, where a call of one of the `INDEXING` would be out of range."""
    name = name_of_call(function)
    for index, size in _indices(name, args, kwargs):
        if isinstance(index, (list, tuple, range, np.ndarray)):
            index = torch.as_tensor(index, device="cpu")
        integers = isinstance(index, Tensor) and index.dtype in (torch.int32, torch.int64)
        if integers and index.numel() and not in_func_transform():  # Within a transform, values cannot be read.
            low, high = torch.stack(index.aminmax()).tolist()
            if high >= size or low < (0 if name in INDEXES_ALONG and name != "index_fill" else -size):
                raise IndexError(f"index {high if high >= size else low} is out of bounds for an axis of size {size}")
