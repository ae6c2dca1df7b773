"""Runs a function once and tapes its aten operations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from solver import _torch
from solver._program.captures import graph_nodes, tensors_in
from solver._program.guards import GuardBuilder, Guards, Part, run_guarded
from solver._program.observation import Findings, Observation, Watcher, detached, stand_in
from solver._program.tape import Key, Leaf, Operation, Tape, bytes_of, encode, meta_of, reads_only_shape


@dataclass(frozen=True, eq=False)
class Recording(Observation):
    """An observation whose key is the tape, and whose obstacle is a reason why it cannot run as a program.

    Attributes:
        key: Equal for two recordings without an obstacle only if they are the same function of inputs and captured.
        guards: What lets `record` recognise the same function quickly, where that is possible.
    """

    key: Key
    guards: Guards | None = None

    @property
    def may_write(self) -> bool:
        return any(_traits(operation.op).writes for operation in self.key.tape.operations)


def record(
    function: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor],
    guards: Guards | None = None,
    part: Part | None = None,
) -> Recording:
    """Runs `function(*inputs)` on clones of the inputs, with gradients on and autocast off, and tapes it.

    Given the `guards` of an earlier recording, it first checks those. If one fails, the function runs twice.

    Given a `part`, only that is guarded: `function` is passed `part=`, to call once in place of `part.function`.
    While the guards hold, only the part runs, and the recording's outputs are the part's.
    """
    guarded = part or Part(function, slice(None), None)
    with torch.inference_mode(False), _torch.no_autocast():  # Leaving inference mode also turns gradients on.
        if guards is not None:
            arguments = [stand_in(tensor) for tensor in inputs[guarded.inputs]]
            # After a guard has failed, the function must not meet errors that a recording would spare it.
            found = run_guarded(guards, guarded, arguments, lambda: Watcher(_Recorder(())))
            if found is not None:
                return Recording(detached(found[0]), found[1], guards.key, guards=guards)
        arguments = [stand_in(tensor) for tensor in inputs]
        recorder = _Recorder(arguments)
        builder = GuardBuilder(guarded, lambda: recorder.dispatched)
        with Watcher(recorder), recorder:
            outputs = function(*arguments, part=builder.run) if part else builder.run(*arguments)
        if not isinstance(outputs, (tuple, list)) or not all(isinstance(output, Tensor) for output in outputs):
            raise TypeError(f"a recorded function must return a tuple of tensors, not {outputs!r:.80}")
        recording = recorder.finish(outputs)
        if recording.obstacle is not None:
            return recording
        return replace(recording, guards=builder.finish(recording.key, recording.captured))


def _memory(tensor: Tensor) -> int:
    """Identifies the storage behind a tensor and all its views."""
    try:
        return _torch.storage_address(tensor)
    except (RuntimeError, NotImplementedError):
        return id(tensor)


class _Traits(NamedTuple):
    """What the recorder must know of an aten operation. An `alien` one is not torch's own."""

    name: str
    writes: tuple[tuple[int, str], ...] = ()  # The position and name of each argument that is written.
    random: bool = False
    reads_only_shape: bool = False
    shape_from_values: bool = False
    alien: bool = False
    switches: tuple[tuple[int, str, Any], ...] = ()  # With their defaults. Any that is zero turns randomness off.

    def draws(self, args: Any, kwargs: dict[str, Any]) -> bool:
        """Whether this call of a `random` operation draws any numbers."""
        values = [args[i] if i < len(args) else kwargs.get(name, default) for i, name, default in self.switches]
        return not any(isinstance(x, (int, float)) and x == 0 for x in values)


_TRAITS: dict[Any, _Traits] = {}
_SWITCHES = ("p", "dropout", "dropout_p", "train", "training")


def _traits(op: Any) -> _Traits:
    if op.namespace != "aten":
        return _Traits(op.name(), alien=op.namespace != "profiler")
    name = op.overloadpacket.__name__
    arguments = list(enumerate(_torch.schema_of(op).arguments))
    writes = tuple((i, arg.name) for i, arg in arguments if arg.alias_info is not None and arg.alias_info.is_write)
    random, dynamic = torch.Tag.nondeterministic_seeded in op.tags, torch.Tag.dynamic_output_shape in op.tags
    switches = tuple((i, arg.name, arg.default_value) for i, arg in arguments if arg.name in _SWITCHES)
    traits = _TRAITS[op] = _Traits(name, writes, random, reads_only_shape(name), dynamic, switches=switches)
    return traits


class _Recorder(Findings, _torch.DispatchMode):
    """Tapes the aten operations of one run, and follows which memory depends on its inputs."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.dispatched = 0  # How many operations the function has dispatched.
        self._tensors: list[Tensor] = []  # By slot. Holding them keeps identities and addresses from being reused.
        self._slots: dict[int, int] = {}
        self._memories: list[int] = []  # By slot.
        self._live: set[int] = set()  # Memory whose values depend on inputs or captured tensors.
        self._foreign: set[int] = set()  # Memory that outlives the call.
        self._exposed: dict[int, tuple[Tensor, bytes]] = {}  # Constants that NumPy could change behind our back.
        self._leaves: list[Leaf] = []
        self._operations: list[Operation] = []
        self._captured: list[Tensor] = []
        self._operands: list[int] = []
        self._inputs = len(inputs)
        for tensor in inputs:
            self._leaves.append(Leaf(self._register(tensor), meta_of(tensor), None))
            self._live.add(self._memories[-1])

    def is_live(self, tensor: Tensor) -> bool:
        while _torch.is_func_wrapper(tensor):
            tensor = _torch.unwrap_func(tensor)
        with self.paused():
            return self._memories[self._slot(tensor)] in self._live

    def expose(self, tensor: Tensor) -> None:
        with self.paused():
            self._exposed.setdefault(id(tensor), (tensor, bytes_of(tensor)))

    def _register(self, tensor: Tensor) -> int:
        slot = self._slots[id(tensor)] = len(self._tensors)
        self._tensors.append(tensor)
        self._memories.append(_memory(tensor))
        return slot

    def _slot(self, tensor: Tensor) -> int:
        slot = self._slots.get(id(tensor))
        if slot is None:
            slot = self._adopt(tensor, fresh=False)
        self._operands.append(slot)
        return slot

    def _adopt(self, tensor: Tensor, fresh: bool) -> int:
        memory = _memory(tensor)
        ours = memory not in self._foreign and memory in self._memories
        slot = self._register(tensor)
        if ours:
            self.obstruct("it reads a tensor that shares memory with another in a way that cannot be traced")
        elif not fresh:
            self._foreign.add(memory)
        if tensor.layout is not torch.strided:
            self.obstruct("it reads a sparse tensor")
        live = not fresh and (tensor.is_floating_point() or tensor.is_complex())
        if live:
            self._live.add(memory)
            if not ours:
                self._captured.append(self._originals.get(id(tensor), tensor))
        data = None if live else bytes_of(tensor)
        self._leaves.append(Leaf(slot, meta_of(tensor), data))
        if fresh and data and not tensor.untyped_storage().resizable():
            self._exposed[id(tensor)] = tensor, data  # It came from `from_numpy`.
        return slot

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.busy:
            return func(*args, **(kwargs or {}))
        self.busy = True
        self.dispatched += 1
        try:
            return self._run(func, args, kwargs or {})
        finally:
            self.busy = False

    def _run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not _torch.is_forward_grad_enabled():
            if torch.is_inference_mode_enabled():
                self.obstruct("it enters inference_mode")
            else:
                self.obstruct("it calls a custom autograd.Function", "custom_backward")
        if op is _torch.LIFT and id(args[0]) not in self._slots:
            self._adopt(args[0], fresh=True)
            return args[0]
        traits = _TRAITS.get(op) or _traits(op)
        slot_of, memories = self._slot, self._memories
        operands: list[int] = []
        self._operands = operands
        encoded = tuple([encode(arg, slot_of) for arg in args])
        named = tuple([(name, encode(arg, slot_of)) for name, arg in kwargs.items()]) if kwargs else ()
        live = not traits.reads_only_shape and not self._live.isdisjoint([memories[slot] for slot in operands])
        if traits.random and traits.draws(args, kwargs):
            self.obstruct(f"it draws random numbers ({traits.name})", "random")
        if traits.alien:
            self.obstruct(f"it calls {traits.name}, which is not one of torch's basic operations")
        if live and traits.shape_from_values and self._shape_varies(traits.name, args):
            self.obstruct(f"the shape of a result depends on tensor values ({traits.name})", "reads_values")
        for position, name in traits.writes:
            for tensor in tensors_in((args[position] if position < len(args) else kwargs.get(name),)):
                memory = _memory(tensor)
                if memory in self._foreign:
                    self.obstruct(f"it writes to a captured tensor ({traits.name})")
                if live:
                    self._live.add(memory)

        result = op(*args, **kwargs)

        results = []
        for tensor in (result,) if isinstance(result, Tensor) else tensors_in((result,)):
            slot = self._slots.get(id(tensor))
            if slot is None:
                slot = self._register(tensor)
            if live:
                self._live.add(memories[slot])
            results.append((slot, meta_of(tensor)))
        if live and isinstance(result, (bool, int, float, complex)):
            self.obstruct("it reads a tensor's value into Python", "reads_values")
        if results or traits.writes or (live and result is None):
            self._operations.append(Operation(op, encoded, named, tuple(results), torch.is_grad_enabled()))
        return result

    def _shape_varies(self, name: str, args: Any) -> bool:
        if name != "index":
            return True
        masks = [index for index in args[1] if index is not None and index.dtype in (torch.bool, torch.uint8)]
        return any(_memory(mask) in self._live for mask in masks)

    def finish(self, outputs: Sequence[Tensor]) -> Recording:
        slots = tuple(self._slot(self._copies.get(id(output), output)) for output in outputs)
        if any(_memory(tensor) in self._live or bytes_of(tensor) != data for tensor, data in self._exposed.values()):
            self.obstruct("it changes memory that a tensor shares with a NumPy array")
        # Once TorchScript has optimised a function, it runs that on detached inputs, under a backward node of its own.
        if any(
            type(node).__name__ == "CppFunction" for node in graph_nodes([y.grad_fn for y in outputs], self._captured)
        ):
            self.obstruct("it has a backward pass in C++, as optimised TorchScript does", "custom_backward")
        tape = Tape(self._inputs, tuple(self._leaves), tuple(self._operations), slots, self.obstacle)
        return Recording(
            outputs=detached(outputs),
            captured=tuple(self._captured),
            key=Key(tape),
            obstacle=self.obstacle,
            reads_values="reads_values" in self.flags,
            custom_backward="custom_backward" in self.flags,
            differentiated=frozenset(self.differentiated),
            random="random" in self.flags,
        )
