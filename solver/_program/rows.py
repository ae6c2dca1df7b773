"""Reading rows by an index, and summing into them. Torch sums them on a GPU with atomics, in no fixed order."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from solver import _cuda, _torch
from solver._program.extension import BUILT, native

if TYPE_CHECKING:
    from solver._cuda_native import Index

_tables: WeakIdKeyDictionary = WeakIdKeyDictionary()


def take_rows(x: Tensor, index: Tensor) -> Tensor:
    """x[:, index]: (B, n, ...) to (B, K, ...). Its derivative is `sum_rows`."""
    if x.requires_grad and torch.is_grad_enabled() and _cuda.serves(x.device) and _has_kernel(x):
        return _Take.apply(x, index)
    return x.index_select(1, index)


def sum_rows(values: Tensor, index: Tensor, rows: int) -> Tensor:
    """(B, K, ...) to (B, rows, ...), where row i is the sum of values[:, k] over the k with index[k] = i."""
    if _has_kernel(values):
        return _Sum.apply(values, index, rows)
    wide = values.double()  # Torch adds a row's terms one after another, which loses digits with their number.
    return wide.new_zeros(len(values), rows, *values.shape[2:]).index_add_(1, index, wide).to(values.dtype)


def device_index(index: Tensor, rows: int, device: torch.device) -> Index:
    """The kernels' checked copy of an index. Only making it waits for the device, so it is kept with the tensor."""
    # An inference tensor does not count its changes, so its copy is never known to be current.
    key = object() if index.is_inference() else (_torch.version_of(index), rows, device)
    known = _tables.get(index)
    if known is None or known[0] != key:
        if index.dtype != torch.int64 or index.ndim != 1:
            raise ValueError(f"an index must be int64 with one axis, not {index.dtype} {tuple(index.shape)}")
        with _cuda.queue(device) as queue:
            known = _tables[index] = key, _cuda.extension().Index(queue, index.cpu().numpy(), rows)
    return known[1]


def _has_kernel(x: Tensor) -> bool:
    # Under torch.func, tensors are wrappers without memory of their own.
    plain = x.dtype in (torch.float32, torch.float64) and not _torch.in_func_transform()
    return plain and (_cuda.serves(x.device) or (x.is_cpu and BUILT))


class _Take(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor) -> Tensor:
        ctx.index, ctx.rows = index, x.shape[1]
        return x.index_select(1, index)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None]:
        return sum_rows(cotangent, ctx.index, ctx.rows), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        return take_rows(tangent, ctx.index)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, index: Tensor, rows: int) -> Tensor:
        ctx.index, ctx.rows = index, rows
        out, size = values.new_empty(len(values), rows, *values.shape[2:]), math.prod(values.shape[2:])
        if not _cuda.serves(values.device):
            native.sum_rows(
                values.contiguous(), index.contiguous(), out, len(values), rows, size, torch.get_num_threads()
            )
            return out
        table = device_index(index, rows, values.device)
        with _cuda.queue(values.device) as queue:
            table.sum_rows(queue, values.contiguous(), out, len(values), size)
        return out

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None, None]:
        return take_rows(cotangent, ctx.index), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        return sum_rows(tangent, ctx.index, ctx.rows)
