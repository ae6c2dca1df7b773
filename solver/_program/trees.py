"""Arrays in nested tuples, named or not. Anything else in them is carried along."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from solver._program.extension import BUILT, native
from solver._program.placeholder import Placeholder

T = TypeVar("T")
ARRAYS = (Tensor, Placeholder)


def map_leaves(function: Callable[..., Any], tree: T, *others: Any, kind: Any = ARRAYS) -> T:
    """`tree` with each leaf x of that kind replaced by function(x, *the others' leaves in its place)."""
    if isinstance(tree, kind):
        return function(tree, *others)
    if not isinstance(tree, tuple):
        return tree
    parts = [map_leaves(function, *branches, kind=kind) for branches in zip(tree, *others)]
    return tuple.__new__(type(tree), parts)


def leaves(tree: tuple) -> list[Any]:
    found = []
    for branch in tree:
        if isinstance(branch, tuple):
            found += leaves(branch)
        elif isinstance(branch, ARRAYS):
            found.append(branch)
    return found


class Outline(tuple):
    """The dtype of an array, and its shape without the leading axes, which may have any size."""

    __slots__ = ()


_TREES: Any = BUILT and native.Trees(ARRAYS, Outline)  # Only programs need outlines.


def flatten(tree: Any, leading: int = 1) -> tuple[list[Any], Any]:
    """The arrays, and the rest of the tree with an `Outline` for each, as a hashable value."""
    return _TREES.flatten(tree, leading)


def unflatten(outlines: Any, arrays: list[Any]) -> Any:
    return _TREES.unflatten(outlines, arrays)
