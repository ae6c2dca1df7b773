"""What a recording keeps of a function: plain, hashable data with no tensor in it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch


class Unsupported(Exception):
    """The function cannot run as a program. The message says why, in plain words."""


# The shape, strides and dtype of a tensor.
TensorMeta = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]


def meta_of(tensor: torch.Tensor) -> TensorMeta:
    return tuple(tensor.shape), tensor.stride() if tensor.layout is torch.strided else (), tensor.dtype


def bytes_of(tensor: torch.Tensor) -> bytes:
    flat = tensor.detach().to_dense().cpu().resolve_conj().resolve_neg().reshape(-1)
    return torch.empty(flat.shape, dtype=flat.dtype, device="cpu").copy_(flat).view(torch.uint8).numpy().tobytes()


class Leaf(NamedTuple):
    """A tensor that no operation made: an input or a captured tensor, or a constant, which has `data`."""

    slot: int
    meta: TensorMeta
    data: bytes | None


class Operation(NamedTuple):
    """One aten operation. Its arguments are encoded, and its results are (slot, meta) pairs."""

    op: Any
    args: tuple
    kwargs: tuple[tuple[str, Any], ...]
    results: tuple[tuple[int, TensorMeta], ...]
    grad_enabled: bool


class Tape(NamedTuple):
    """A function as data. Slots number its tensors; the first `inputs` leaves are its arguments."""

    inputs: int
    leaves: tuple[Leaf, ...]
    operations: tuple[Operation, ...]
    outputs: tuple[int, ...]
    obstacle: str | None


class Key:
    """A tape that is hashed only once."""

    __slots__ = ("_hash", "tape")

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self._hash = hash(tape)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Key) and self._hash == other._hash and self.tape == other.tape)


_PLAIN = {int, type(None), str, torch.dtype, torch.device, torch.layout, torch.memory_format}


def encode(value: Any, slot_of: Callable[[torch.Tensor], int]) -> Any:
    """An argument as a hashable value that tells 1 from 1.0 and True, and 0.0 from -0.0, and for which NaN is NaN."""
    kind = type(value)
    if kind in _PLAIN:
        return value
    if isinstance(value, torch.Tensor):
        return ("tensor", slot_of(value))
    if isinstance(value, (list, tuple)):
        return ("list", *[encode(item, slot_of) for item in value])
    if kind is bool:
        return ("bool", value)
    if isinstance(value, float):
        return ("float", value.hex())
    if isinstance(value, complex):
        return ("complex", value.real.hex(), value.imag.hex())
    return ("other", kind.__name__)


def decode(value: Any, tensor_in: Callable[[int], Any]) -> Any:
    """The inverse of `encode`."""
    if not isinstance(value, tuple):
        return value
    if value[0] == "tensor":
        return tensor_in(value[1])
    if value[0] == "list":
        return [decode(item, tensor_in) for item in value[1:]]
    if value[0] == "other":
        raise Unsupported(f"it passes a {value[1]} to a torch operation")
    if value[0] == "complex":
        return complex(*map(float.fromhex, value[1:]))
    return float.fromhex(value[1]) if value[0] == "float" else value[1]


def slots_in(values: tuple) -> Iterator[int]:
    """The slots that encoded arguments refer to."""
    for value in values:
        if isinstance(value, tuple):
            if value[0] == "tensor":
                yield value[1]
            elif value[0] == "list":
                yield from slots_in(value[1:])


def reads_only_shape(name: str) -> bool:
    """Whether the operation so named ignores the values of its tensor argument."""
    return name.endswith("_like") or name.lstrip("_").startswith("new_")
