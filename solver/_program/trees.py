"""Arrays in nested tuples, named or not. Anything else in them is carried along."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from torch import Tensor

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


def flatten(tree: Any, arrays: list[Any], leading: int = 1) -> Any:
    """Appends the arrays to a list. Gives the rest of the tree, with an `Outline` for each, as a hashable value."""
    if isinstance(tree, ARRAYS):
        arrays.append(tree)
        return Outline((tree.dtype, tree.shape[leading:]))
    if not isinstance(tree, tuple):
        return tree
    return tuple.__new__(type(tree), [flatten(branch, arrays, leading) for branch in tree])


def unflatten(outlines: Any, arrays: Iterable[Any]) -> Any:
    rest = iter(arrays)
    if type(outlines) is Outline:
        return next(rest)
    if not isinstance(outlines, tuple):
        return outlines
    return tuple.__new__(type(outlines), [next(rest) if type(x) is Outline else unflatten(x, rest) for x in outlines])


class Outline(tuple):
    """The dtype of an array, and its shape without the leading axes, which may have any size."""

    __slots__ = ()
