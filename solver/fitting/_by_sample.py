"""States a wide residual over many samples as one cost for each sample, where that is the same function.

A backward pass gives one row of each cost's Jacobian. So a network's Jacobian on N samples takes N passes as one cost,
and one pass as N costs.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from solver._program import CallLog, dependence, map_tensors, outside_reads

from ._arrays import Argument
from ._objective import Task

_WIDE = 32  # Unknowns. With fewer, a pass for each column costs less than finding the samples.


class _Replacing(TorchFunctionMode):
    """Gives a function other tensors in the place of some that it captures."""

    def __init__(self, captured: Sequence[Tensor], others: Sequence[Tensor]) -> None:
        super().__init__()
        self._others = dict(zip(map(id, captured), others))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_tensors(lambda x: self._others.get(id(x), x), (args, kwargs or {}))
        return func(*args, **kwargs)


def by_sample(task: Task) -> Task:
    """The task with its arguments and captured tensors cut along their first axis, if they have one of samples.

    Its torch calls must show that it treats each sample by itself, and its residuals must keep their values.
    """
    unknowns = task.unknowns
    if unknowns.batch or sum(unknowns.sizes) < _WIDE or any(part.group is not None for part in unknowns.parts):
        return task
    start, data = [part.rows for part in unknowns.parts], [argument.rows for argument in task.data]
    try:
        error, captured = outside_reads(lambda *_: task.error(start, data), start + data)
        lengths = [shape[0] for shape in (*(a.shape for a in task.data), *(x.shape for x in captured)) if shape]
        samples = max([n for n in lengths if n and error.shape[1] % n == 0], default=1)
        cut = _cut(task, [x for x in captured if x.shape[:1] == (samples,)], samples)
        return cut if samples > 1 and _independent(cut, start, samples) and _agree(task, cut, start) else task
    except Exception:  # The function needs all its samples. If it has a fault of its own, the solve will meet that.
        return task


def _cut(task: Task, captured: list[Tensor], samples: int) -> Task:
    def one_each(argument: Argument) -> Argument:
        if argument.shape[:1] != (samples,):
            return argument
        return argument._replace(rows=argument.rows.unflatten(1, (samples, -1)), shape=(1, *argument.shape[1:]))

    count, whole = len(task.data), task.residual
    extra = [Argument.cut(f"captured tensor {i}", x, 0, ()) for i, x in enumerate(captured)]

    def residual(unknowns: Sequence[Tensor], values: Sequence[Any]) -> Tensor:
        if not captured:
            return whole(unknowns, values)
        with _Replacing(captured, values[count:]):
            return whole(unknowns, values[:count])

    # The captured tensors are looked for at every call, which a pure function's first closure would not follow.
    data = [one_each(argument) for argument in (*task.data, *extra)]
    return replace(task, residual=residual, constants=(task.constants, "by sample"), data=data, pure=False)


def _independent(cut: Task, unknowns: list[Tensor], samples: int) -> bool:
    """Whether the function's torch calls show that it treats each sample by itself."""

    def calls(count: int) -> CallLog:
        def values(argument: Argument) -> Any:
            if argument.rows.ndim == 2:
                return argument.values(argument.rows)
            return argument._replace(shape=(count, *argument.shape[1:])).values(argument.rows[:, :count])

        given = [values(argument) for argument in cut.data]
        places = [i for i, x in enumerate(given) if isinstance(x, Tensor)]

        def residual(*tensors: Tensor) -> tuple[Tensor]:
            replaced = dict(zip(places, tensors))
            return (cut.residual(unknowns, [replaced.get(i, x) for i, x in enumerate(given)]).reshape(count, -1),)

        return CallLog(residual, [given[i] for i in places])

    return dependence(calls(1), calls(samples), samples) is None


@torch.no_grad()
def _agree(whole: Task, cut: Task, unknowns: list[Tensor]) -> bool:
    """Whether both tasks have the same residuals at the start, in the same order."""
    rows = [argument.rows for argument in cut.data]
    if any(x.is_floating_point() and x.dtype != unknowns[0].dtype for x in rows):
        return False
    axes = tuple(1 if x.ndim == 3 else None for x in rows)
    found = torch.vmap(lambda *data: cut.error(unknowns, data), axes)(*rows).reshape(1, -1)
    expected = whole.error(unknowns, [argument.rows for argument in whole.data])
    slack = torch.finfo(expected.dtype).eps ** (2 / 3) * expected.abs().max()
    return found.shape == expected.shape and bool(((found - expected).abs() <= slack).all())
