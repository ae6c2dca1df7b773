"""Arrays in nested tuples, named or not. Anything else in them is carried along."""

from __future__ import annotations

from collections.abc import Callable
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


def flatten(tree: Any, leaves: list[Any]) -> Any:
    """Appends the arrays to `leaves`. Gives the rest of the tree, with an `Outline` for each, as a hashable value."""
    if isinstance(tree, ARRAYS):
        leaves.append(tree)
        return Outline(tree.dtype, tuple(tree.shape[1:]))
    if not isinstance(tree, tuple):
        return tree
    return tuple.__new__(type(tree), [flatten(branch, leaves) for branch in tree])


def unflatten(outlines: T, leaves: Any) -> T:
    rest = iter(leaves)
    return map_leaves(lambda _: next(rest), outlines, kind=Outline)


class Outline(tuple):
    """The dtype of an array, and its shape without the batch axis."""

    __slots__ = ()

    def __new__(cls, dtype: Any, shape: tuple[int, ...]) -> Outline:
        return tuple.__new__(cls, (dtype, shape))
