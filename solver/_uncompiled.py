"""Keeps `torch.compile` out of a solve, which holds nothing for it to trace, and much that it fails on."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from solver._torch import compiler_imported

F = TypeVar("F", bound=Callable[..., Any])
_disabled: list[Callable[..., Any]] = []  # `_call`, once the compiler has been imported.


def _call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


def uncompiled(function: F) -> F:
    """As `torch.compiler.disable`, but without importing the compiler, which takes over a second."""

    def entry(*args: Any, **kwargs: Any) -> Any:
        if not compiler_imported():
            return function(*args, **kwargs)
        if not _disabled:
            _disabled.append(torch.compiler.disable(_call))
        return _disabled[0](function, args, kwargs)

    # The compiler counts its attempts by code object, and complains when one has had too many.
    entry.__code__ = entry.__code__.replace(co_name=function.__name__)
    return cast(F, functools.wraps(function)(entry))
