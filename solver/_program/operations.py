"""Which aten operations programs have, and what they would cost as scalars."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from solver import _torch
from solver._program import complex, elementwise, linalg, reductions
from solver._program.tape import Operation, Tape, Unsupported, decode, slots_in

# Past these, torch's own kernels win, and building the graph would take longer than a solve.
_MAX_SCALARS, MAX_ARITHMETIC, _MAX_MOVED, _MAX_LAYER = 16_000, 60_000, 1_000_000, 32 * 32

RULES = elementwise.RULES | reductions.RULES | linalg.PRODUCTS | linalg.FACTORISATIONS
_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "_cdist_forward"}
_SORTS = {"sort", "topk", "median"}
SYNONYMS = {f"bitwise_{name}": f"logical_{name}" for name in ("and", "or", "xor", "not")}
_ALIASES = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}  # Views whose schema does not say so.
# Operations that only move data, and the names of their arguments that hold positions rather than data.
_MOVE_NAMES = """clone cat stack repeat flip roll rot90 tril triu diag_embed block_diag zero fill constant_pad_nd
    index index_select gather take embedding masked_select index_put index_copy index_fill scatter masked_scatter
    select_scatter slice_scatter diagonal_scatter reflection_pad1d reflection_pad2d replication_pad1d
    replication_pad2d"""
MOVES = set(_MOVE_NAMES.split())
POSITIONS = {"index", "indices", "mask"}
COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne"}
MASKS = {("where", 0), ("masked_fill", 1)}  # Operands that keep their dtype, whatever the others have.
ACCUMULATES = {"index_add", "scatter_add"}
# Operations that read a table at positions, and which of their arguments is the table.
_LOOKUP_NAMES = "index index_select embedding gather searchsorted grid_sampler_2d grid_sampler_3d cudnn_grid_sampler"
LOOKUPS = dict.fromkeys(_LOOKUP_NAMES.split(), 0) | {"bucketize": 1}


def name_of(operation: Operation) -> str:
    """The name of the operation's out-of-place form."""
    return _facts(operation.op)[0]


def arguments_of(operation: Operation, tensor_in: Callable[[int], Any]) -> dict[str, Any]:
    """Those that were given, by name."""
    names = (argument.name for argument in _torch.schema_of(operation.op).arguments)
    return {key: decode(value, tensor_in) for key, value in (*zip(names, operation.args), *operation.kwargs)}


def is_view(operation: Operation) -> bool:
    return _facts(operation.op)[1]


@functools.cache
def _facts(op: Any) -> tuple[str, bool]:
    name = op.overloadpacket.__name__.removesuffix("_")
    return name, op.is_view or torch.Tag.inplace_view in op.tags or name in _ALIASES


def too_wide(evidence: str) -> Unsupported:
    return Unsupported(f"it is too wide to gain from a scalar program: {evidence}")


def check_width(tape: Tape, tables: dict[int, tuple[int, ...]]) -> None:
    """Raises Unsupported, from shapes alone, for a function that is better left to torch.

    `tables` has the shapes of the slots that are read in place, whose size costs nothing.
    """
    leaves = [leaf for leaf in tape.leaves if leaf.slot not in tables]
    shapes = {leaf.slot: leaf.meta[0] for leaf in leaves}
    scalars = sum(math.prod(leaf.meta[0]) for leaf in leaves if leaf.data is None)
    arithmetic, moved = 0, sum(map(math.prod, shapes.values()))
    shapes |= tables
    for operation in tape.operations:
        operands = [shapes[slot] for slot in slots_in(operation.args)]
        shapes.update((slot, meta[0]) for slot, meta in operation.results)
        size = sum(math.prod(meta[0]) for _, meta in operation.results)
        name = name_of(operation)
        if name in _PRODUCTS:
            arithmetic += 2 * size * operands[-2][-1]
            for rows, columns in (shape[-2:] for shape in operands[-2:]):
                if min(rows, columns) >= 16 and rows * columns > _MAX_LAYER:
                    raise too_wide(f"it has a {rows} x {columns} matrix")
        elif "grid_sampler" in name:
            arithmetic += 16 * size
        elif name in _SORTS:
            arithmetic += 2 * math.prod(operands[0]) * max(operands[0], default=1)
        elif name in linalg.FACTORISATIONS:
            arithmetic += 2 * size * operands[0][-1]
        elif name in RULES or name in complex.RULES:
            arithmetic += max([size, *map(math.prod, operands)])
        elif not is_view(operation):
            moved += size
    moved += sum(math.prod(shapes[slot]) for slot in tape.outputs)
    if scalars > _MAX_SCALARS or arithmetic > MAX_ARITHMETIC or moved > _MAX_MOVED:
        raise too_wide(
            f"it reads {scalars:,} values and does about {arithmetic + moved:,} operations for each instance"
        )
