"""Stand-ins for tensors, on which the native kernels are recorded and not run. See csrc/common/launch.h."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from solver._program.extension import native
from solver._program.sizes import Size, value_of

RECORDING, FUSING = torch.device("meta", 0), torch.device("meta", 1)  # The devices of placeholders.
_DTYPE_CODES = {torch.float32: 0, torch.float64: 1, torch.int64: 3, torch.bool: 4}  # Those of csrc/common/buffer.h.


class Recorder:
    """The launches that have been made on some placeholders, and when each one's memory is in use.

    Given the `counts` of a graph, it records for any graph that has the same ones and zeros among its counts.
    """

    device = RECORDING

    def __init__(self, counts: Sequence[int] = ()) -> None:
        self.spans: list[list[Any]] = []  # Of each array: the bytes for one batch element, its first and last command.
        self.commands: list[list[Any]] = []  # The launch or None, a jump's condition and target, and the stage.
        self.owners: list[Any] = []  # What the launches refer to.
        self.stages: dict[str, int] = {}
        self._counts, self._for_any_graph, self._booked = enumerate(counts), bool(counts), 0

    def next_count(self) -> Any:
        number, count = next(self._counts)
        return Size(count, 0, ((number, 1),)) if count > 1 else count

    def new(self, shape: tuple[int, ...], dtype: torch.dtype) -> Placeholder:
        size, now = math.prod(shape), len(self.commands)
        storage = len(self.spans), size, _DTYPE_CODES[dtype], [size * dtype.itemsize, now, now], self.commands
        self.spans.append(storage[3])
        return Placeholder(self, storage, shape, dtype)

    def index(self, count: int) -> Placeholder:
        """Stands for the graph's next index, which is read where it lies. Indices come before all other arrays."""
        index = self.new((count,), torch.int64)
        self.spans[index.number][0] = 0
        return index

    def like(self, x: torch.Tensor) -> Placeholder:
        """For any graph, its rows are the next count."""
        return self.new((1, self.next_count() if self._for_any_graph else x.shape[1], *x.shape[2:]), x.dtype)

    def use(self, x: Placeholder) -> None:
        """Keeps it until the next command. A launch does that for its own arguments."""
        self.spans[x.number][2] = len(self.commands)

    def add(self, launch: Any, owners: Any) -> None:
        self.commands.append([launch, 0, 0, 0])
        self.owners.append(owners)

    def copy(self, source: Placeholder, start: int, target: Placeholder, to: int, count: int, repeat: int) -> None:
        """Converts `count` entries from `start` on, and writes each `repeat` times, from `to` on."""
        native.record_copy(source, start, target, to, count, repeat)

    def sum(self, parts: Sequence[Placeholder], target: Placeholder) -> None:
        native.record_sum(parts, target)

    def largest(self, x: Placeholder, target: Placeholder) -> None:
        native.record_largest(x, target)

    def select(self, mask: Placeholder, chosen: Any, other: Any, target: Placeholder) -> None:
        """Each entry of the mask decides an equal share of the target. A choice may be one entry, or the target."""
        native.record_select(mask, chosen, other, target)

    def run(
        self, code: Any, operands: Sequence[Any], indices: Sequence[Any], outputs: Sequence[Any], count: int
    ) -> None:
        code.run(operands, indices, outputs, 1, count, 1)

    def skip_unless(self, mask: Placeholder, section: Callable[[], object]) -> None:
        """Records launches that are skipped while the mask is false for all the batch elements at hand."""
        self.use(mask)
        jump = [None, mask.number, 0, 0]
        self.commands.append(jump)
        section()
        jump[2] = len(self.commands)

    def repeat_while(self, mask: Placeholder, section: Callable[[], object]) -> None:
        """Records launches that are repeated until they have made the mask false for all the batch elements at hand."""
        top = len(self.commands)

        def and_back() -> None:
            section()
            self.commands.append([None, -1, top, 0])

        self.skip_unless(mask, and_back)
        for span in self.spans:  # The next pass reads again what was made before the loop.
            if span[1] <= top <= span[2]:
                span[2] = len(self.commands)

    def book(self, stage: str) -> None:
        """Names the stage of the launches since the last call."""
        number = self.stages.setdefault(stage, len(self.stages))
        for command in self.commands[self._booked :]:
            command[3] = number
        self._booked = len(self.commands)


class Placeholder:
    """One batch element of a tensor that will exist. It has the few methods of a tensor that only move data.

    `recorded_storage` is what a launch reads: the array's number, size and dtype, its span, and the commands so far.
    """

    __slots__ = ("device", "dtype", "number", "recorded_storage", "recorder", "shape")
    requires_grad = False

    def __init__(
        self, recorder: Recorder, storage: tuple[Any, ...], shape: tuple[int, ...], dtype: torch.dtype
    ) -> None:
        self.recorder, self.recorded_storage, self.shape, self.dtype = recorder, storage, shape, dtype
        self.device, self.number = recorder.device, storage[0]

    def __len__(self) -> int:
        return 1

    def __bool__(self) -> bool:
        raise TypeError("a placeholder has no value yet")

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return self.recorded_storage[1]

    def contiguous(self) -> Placeholder:
        return self

    detach = contiguous

    def new_empty(self, *shape: int, dtype: torch.dtype | None = None) -> Placeholder:
        return self.recorder.new(shape, dtype or self.dtype)

    def reshape(self, *shape: int) -> Placeholder:
        """The axis that is given as -1 must be as long in any graph."""
        missing = value_of(self.numel()) // abs(math.prod(map(value_of, shape)))
        shape = tuple([missing if n < 0 else n for n in shape])
        return Placeholder(self.recorder, self.recorded_storage, shape, self.dtype)

    def flatten(self, start: int) -> Placeholder:
        shape = (*self.shape[:start], math.prod(self.shape[start:]))
        return Placeholder(self.recorder, self.recorded_storage, shape, self.dtype)

    def copy_(self, source: Placeholder) -> Placeholder:
        self.recorder.copy(source, 0, self, 0, self.numel(), 1)
        return self

    def clone(self) -> Placeholder:
        return self.new_empty(*self.shape).copy_(self)

    def to(self, dtype: torch.dtype) -> Placeholder:
        return self if dtype == self.dtype else self.new_empty(*self.shape, dtype=dtype).copy_(self)

    def double(self) -> Placeholder:
        return self.to(torch.float64)

    def narrow(self, axis: int, start: int, length: int) -> Placeholder:
        assert axis == 1 and self.ndim == 2
        self.recorder.copy(self, start, part := self.new_empty(1, length), 0, length, 1)
        return part

    def repeat_interleave(self, repeats: int, axis: int) -> Placeholder:
        assert axis == 1 and self.ndim == 2
        self.recorder.copy(self, 0, longer := self.new_empty(1, self.numel() * repeats), 0, self.numel(), repeats)
        return longer
