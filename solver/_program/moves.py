"""Lowers the operations that move or add up data at fixed positions, by running them on node numbers."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from solver import _torch
from solver._program import complex as complex_rules
from solver._program import elementwise
from solver._program.dtypes import Value
from solver._program.operations import (
    ACCUMULATES,
    POSITIONS,
)
from solver._program.scalars import Scalars
from solver._program.shadows import Shadow, Shadows, map_shadows, shadows_in
from solver._program.tape import Operation, Unsupported


def move(shadows: Shadows, operation: Operation, name: str, args: list, kwargs: dict) -> Value:
    bound = dict(zip((argument.name for argument in _torch.schema_of(operation.op).arguments), args)) | kwargs
    if name == "index_put" and (masked := _masked_put(shadows, **bound)) is not None:
        return masked
    accumulates = name in ACCUMULATES or bound.get("accumulate")
    if "reduce" in bound or (accumulates and args[0].dtype.is_complex):
        raise Unsupported(f"it calls {name} with a reduction")
    dtype = operation.results[0][1][2]

    def positions(shadow: Shadow) -> Tensor:
        real = shadows.real(shadow)
        if real is None:
            raise Unsupported(f"it indexes by positions that depend on tensor values ({name})")
        return real

    def data(shadow: Shadow) -> Tensor:
        return torch.from_numpy(shadows.cast(shadow, dtype).nodes.copy())

    for key, arg in bound.items():
        if key == "value" and not isinstance(arg, Shadow):
            bound[key] = int(shadows.numbers(torch.tensor(arg, dtype=dtype, device="cpu")).nodes)
        else:
            bound[key] = map_shadows(positions if key in POSITIONS else data, arg)
    if accumulates:
        shadows.precision.check(dtype, [shadows.scalars(shadow) for shadow in shadows_in(args)])
        return shadows.precision.rounded(_accumulate(shadows, name, bound), dtype)
    overload = operation.op.name().partition(".")[2]
    op = getattr(torch.ops.aten, name) if overload.endswith("out") else operation.op
    moved = op(*list(bound.values())[: len(args)], **{key: bound[key] for key in kwargs})
    return shadows.value(moved.numpy(), dtype)


def _masked_put(
    shadows: Shadows, /, indices: list, values: Shadow, accumulate: bool = False, **rest: Any
) -> Value | None:
    """`x[mask] = number` is a selection, so its mask may depend on values."""
    mask, base = indices[-1], rest["self"]
    if accumulate or values.nodes.numel() != 1 or any(indices[:-1]) or not mask or mask.dtype is not torch.bool:
        return None
    trailing = base.nodes.dim() - (len(indices) - 1) - mask.nodes.dim()
    value = shadows.value(shadows.cast(values, base.dtype).nodes.reshape(()), base.dtype)
    where = (complex_rules if base.dtype.is_complex else elementwise).RULES["where"]
    return where(shadows.scalars(mask)[(..., *[None] * trailing)], value, shadows.scalars(base))


def _accumulate(shadows: Shadows, name: str, bound: dict[str, Any]) -> Scalars:
    """Finds where each term goes by reading, with the same positions, from a tensor that numbers the places."""
    target = bound["self"]
    places = torch.arange(target.numel(), device="cpu").reshape(target.shape)
    if name == "index_put":
        places = torch.ops.aten.index(places, bound["indices"])
        terms = bound["values"].expand(places.shape)
    elif name == "index_add":
        places, terms = places.index_select(bound["dim"], bound["index"]), bound["source"]
    else:
        places = places.gather(bound["dim"], bound["index"])
        terms = bound["src"][tuple(map(slice, places.shape))]
    total = shadows.value(target.numpy().reshape(-1), shadows.precision.dtype)
    addends = shadows.value(terms.numpy().reshape(-1), shadows.precision.dtype) * bound.get("alpha", 1)
    place = places.numpy().reshape(-1)
    while place.size:
        distinct, first = np.unique(place, return_index=True)
        total[distinct] = total[distinct] + addends[first]
        place, addends = np.delete(place, first), addends.moved(np.delete, first)
    return total.moved(np.reshape, tuple(target.shape))
