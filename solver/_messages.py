"""What warnings and errors have in common."""

import contextlib
import enum
import os
import sys
from typing import TypeVar

import torch

E = TypeVar("E", bound=enum.Enum)
NO_FORWARD_MODE = "Forward-mode autograd does not pass through a solve. Use backward() or torch.autograd.grad."
NO_TRANSFORMS = (
    "The transforms of torch.func do not pass through a solve or an objective. In place of vmap, put the problems on "
    "the batch axis. For derivatives, use torch.autograd.grad or torch.autograd.functional.jacobian."
)
NO_BATCHED_BACKWARD = (
    "Batched cotangents do not pass through a solve. Leave out vectorize=True and is_grads_batched=True, and call "
    "torch.autograd.grad outside vmap, once for each cotangent."
)
_LIBRARIES = tuple(os.path.dirname(path) + os.sep for path in (__file__, torch.__file__))


def caller() -> int:
    """The `stacklevel` that makes a warning point at the user's line, however deep in the package it is raised."""
    level, frame = 1, sys._getframe(1)
    while frame.f_back and (frame.f_code.co_filename.startswith(_LIBRARIES) or frame.f_globals is vars(contextlib)):
        level, frame = level + 1, frame.f_back
    return level


def member(kind: type[E], key: object, noun: str) -> E:
    """The member of an enumeration that is given, or is named in any case."""
    if isinstance(key, kind):
        return key
    if isinstance(key, str) and key.upper() in kind.__members__:
        return kind[key.upper()]
    raise ValueError(f"Unknown {noun} {key!r}; choose from {', '.join(repr(m.name.lower()) for m in kind)}.")


def counted(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"
