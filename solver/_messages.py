"""What warnings and errors have in common."""

import contextlib
import os
import sys

import torch

_LIBRARIES = tuple(os.path.dirname(path) + os.sep for path in (__file__, torch.__file__))


def caller() -> int:
    """The `stacklevel` that makes a warning point at the user's line, however deep in the package it is raised."""
    level, frame = 1, sys._getframe(1)
    while frame.f_back and (frame.f_code.co_filename.startswith(_LIBRARIES) or frame.f_globals is vars(contextlib)):
        level, frame = level + 1, frame.f_back
    return level


def counted(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"
