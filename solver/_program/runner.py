"""Records a step, state -> state, as a fixed list of launches, which csrc/program/runner.h repeats without Python.

A step that is to be recorded computes with programs, pointwise functions, the native sparse kernels, and the
operations here. On tensors the same code simply runs.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from solver._program.extension import native
from solver._program.placeholder import RECORDING, Placeholder, Recorder
from solver._program.pointwise import number, select
from solver._program.program import Program
from solver._program.trees import flatten, leaves, map_leaves, unflatten

T = TypeVar("T")
_NUMPY_DTYPES = {torch.float32: np.float32, torch.float64: np.float64, torch.bool: np.bool_}
_rare_work: ContextVar[tuple[bool, list[Tensor]] | None] = ContextVar("rare_work", default=None)


def total(*parts: Any) -> Tensor:
    """(B, 1): the sum of each batch element's entries in all the parts."""
    if isinstance(parts[0], Placeholder):
        parts[0].recorder.sum(parts, result := parts[0].new_empty(1, 1))
        return result  # type: ignore[return-value]
    return join(parts).sum(1, keepdim=True)


def largest(x: Any) -> Tensor:
    """(B, 1): the largest of each batch element's entries in a (B, n) array."""
    if isinstance(x, Placeholder):
        x.recorder.largest(x, result := x.new_empty(1, 1))
        return result  # type: ignore[return-value]
    return x.amax(1, keepdim=True)


def as_number(size: Any, like: Any) -> Tensor:
    """(B or 1, 1): a size, in the dtype of `like`."""
    if isinstance(like, Placeholder) and like.device == RECORDING:
        native.record_size(size, result := like.new_empty(1, 1))
        return result  # type: ignore[return-value]
    return number(size, like.dtype, like.device)


def diagonals(squares: Any) -> Tensor:
    """(B, K, d): of (B, K, d, d)."""
    if isinstance(squares, Placeholder):
        return _diagonals(squares.shape[2])([squares], [None], 1, squares.shape[1])[0]  # type: ignore[list-item]
    return squares.diagonal(0, 2, 3)


@functools.lru_cache(64)
def _diagonals(size: int) -> Program:
    graph = native.Graph()
    square = graph.inputs((size, size))
    return Program(graph, [square], [square.diagonal().copy()])


def join(parts: Sequence[Any]) -> Tensor:
    """(B, any): each batch element's entries in all the parts, end to end."""
    if len(parts) == 1:
        return parts[0].flatten(1)
    if not isinstance(parts[0], Placeholder):
        return torch.cat([part.flatten(1) for part in parts], dim=1)
    result, start = parts[0].new_empty(1, sum([part.numel() for part in parts])), 0
    for part in parts:
        part.recorder.copy(part, 0, result, start, part.numel(), 1)
        start += part.numel()
    return result  # type: ignore[return-value]


@contextmanager
def rare_work(*, skip: bool) -> Iterator[list[Tensor]]:
    """Lists the masks of `when`. With `skip` it lists them all, reads none and computes nothing; otherwise, it lists
    those for which it computed."""
    masks: list[Tensor] = []
    token = _rare_work.set((skip, masks))
    try:
        yield masks
    finally:
        _rare_work.reset(token)


def when(mask: Any, compute: Callable[[], T], otherwise: T) -> T:
    """`compute()` for the batch elements in the (B, 1) mask. If there are none, it is not computed at all."""
    skip, masks = _rare_work.get() or (False, [])
    if skip:
        masks.append(mask)
        return otherwise
    if not isinstance(mask, Placeholder):
        if not mask.any():
            return otherwise
        masks.append(mask)
        return map_leaves(functools.partial(select, mask), compute(), otherwise)
    result = map_leaves(Placeholder.clone, otherwise)
    mask.recorder.skip_unless(mask, lambda: _assign(mask, compute(), result))
    return result


def _assign(mask: Placeholder, new: T, old: T) -> None:
    map_leaves(lambda target, x: mask.recorder.select(mask, x, target, target), old, new)


def repeat(mask: Any, body: Callable[[T], tuple[T, Any]], start: T) -> T:
    """`state, again = body(state)`, for each batch element in the (B, 1) mask until its `again` is false.

    The body is computed for the other elements too, from their last state. Whatever else it makes is thus, after the
    loop, what the last pass made of each element's state.
    """
    if not isinstance(mask, Placeholder):
        while mask.any():
            new, again = body(start)
            start, mask = map_leaves(functools.partial(select, mask), new, start), mask & again
        return start
    state, going = map_leaves(Placeholder.clone, (start, mask))

    def one_pass() -> None:
        own = {x.number for x in leaves((state, going))}  # These are overwritten one by one.
        new = map_leaves(lambda x: x.clone() if x.number in own else x, body(state))
        _assign(going, new, (state, going))

    mask.recorder.repeat_while(going, one_pass)
    return state


class RecordedStep:
    """`step(constants, state)`, recorded for trees of tensors like these.

    The state's first array is its status. A batch element stops when that is not zero; if it is `discard`, the rest of
    the state is left as it was before that step.
    """

    def __init__(self, recorder: Recorder, step: Callable[..., Any], constants: Any, state: Any, discard: int) -> None:
        inputs = map_leaves(recorder.like, (constants, state))
        given, before = map(leaves, inputs)
        after, outlines = flatten(step(*inputs))
        if outlines != flatten(state)[1]:
            raise TypeError("a step must give a state like the one that it takes")
        # Another field's old value would be overwritten before it is read.
        after = [y.clone() if x.number != y.number <= before[-1].number else y for x, y in zip(before, after)]
        for x in (*given, *before, *after):
            recorder.use(x)
        self.stages, self._owners = list(recorder.stages), recorder.owners
        fields = [(x.number, y.number) for x, y in zip(before, after)]
        self.native = native.Recording(recorder.spans, recorder.commands, [x.number for x in given], fields, discard)


class Runner:
    """A recorded step, bound to one graph: its counts, its indices, its symbolic analysis, and a state of its sizes."""

    def __init__(self, step: RecordedStep, counts: list[int], indices: list[Tensor], analysis: Any, state: Any) -> None:
        indices = [index.contiguous() for index in indices]
        self._native = native.Runner(step.native, counts, indices, analysis and analysis.address)
        self._step, self._owners, (fields, self._state) = step, (indices, analysis), flatten(state)
        self._arrays = [(x.shape[1:], _NUMPY_DTYPES[x.dtype]) for x in fields]

    def run(
        self, constants: list[Tensor], state: list[Tensor], batch: int, elements: np.ndarray, steps: int
    ) -> tuple[Any, dict[str, float]]:
        """The state after those elements have taken up to so many steps, and the seconds spent in each stage."""
        constants, state = [x.contiguous() for x in constants], [x.contiguous() for x in state]
        # NumPy allocates quicker than torch.
        results: list[np.ndarray] = [np.empty((batch, *shape), dtype) for shape, dtype in self._arrays]
        if len(elements) < batch:
            for result, x in zip(results, state):
                result[...] = x.detach().numpy()
        tensors = list(map(torch.from_numpy, results))
        seconds = self._native.run(constants, state, tensors, batch, elements, steps, torch.get_num_threads())
        return unflatten(self._state, tensors), dict(zip(self._step.stages, seconds))
