"""Runs a function once and tapes its aten operations."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from solver._program.dispatch import LIFT, DispatchMode, tensors_in
from solver._program.guards import Path, Pathfinder, follow
from solver._program.tape import Key, Leaf, Step, Tape, bytes_of, encode, layout_of, reads_only_shape


@dataclass(frozen=True, eq=False)
class Recording:
    """One run of a function.

    Attributes:
        outputs: What it returned, detached.
        captured: The floating tensors that it read but neither received nor made, in order of first use.
        key: Equal for two recordings without an obstacle only if they are the same function of inputs and captured.
        obstacle: Why it cannot run as a program, if a reason showed while it ran.
        reads_values: It read into Python, or into a shape, a value that depends on inputs or captured tensors.
        custom_backward: It used a custom `autograd.Function`, a tensor hook or autograd itself.
        random: It drew random numbers from torch.
        path: What lets `record` recognise the same function quickly, where that is possible.
    """

    outputs: tuple[Tensor, ...]
    captured: tuple[Tensor, ...]
    key: Key
    obstacle: str | None = None
    reads_values: bool = False
    custom_backward: bool = False
    random: bool = False
    path: Path | None = None

    @property
    def writes(self) -> bool:
        """Whether it has an in-place operation."""
        return any(_traits(step.op).writes for step in self.key.tape.steps)


def record(
    function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor], expected: Path | None = None
) -> Recording:
    """Runs `function(*inputs)` on clones of the inputs, with gradients on and autocast off, and tapes it.

    Given the `path` of an earlier recording, it first sees whether that still holds. If not, the function runs twice.
    """
    with torch.inference_mode(False), torch.enable_grad(), torch._C._DisableAutocast():
        if expected is not None:
            # Off the path, the function must not meet errors that a recording would spare it.
            found = follow(expected, function, [_stand_in(x) for x in inputs], lambda: _Watcher(_Recorder(())))
            if found is not None:
                return Recording(_detached(found[0]), found[1], expected.key, path=expected)
        arguments = [_stand_in(tensor) for tensor in inputs]
        recorder = _Recorder(arguments)
        pathfinder = Pathfinder(arguments, lambda: recorder.operations)
        with _Watcher(recorder), pathfinder, recorder:
            outputs = function(*arguments)
        if not isinstance(outputs, (tuple, list)) or not all(isinstance(output, Tensor) for output in outputs):
            raise TypeError(f"a recorded function must return a tuple of tensors, not {outputs!r:.80}")
        recording = recorder.finish(outputs)
        if recording.obstacle is not None:
            return recording
        return replace(recording, path=pathfinder.finish(outputs, recording.key, recording.captured))


def _detached(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return tuple([tensor.detach() if tensor.requires_grad else tensor for tensor in tensors])


def _stand_in(tensor: Tensor) -> Tensor:
    """A copy that needs a gradient, so that hooks and inner autograd run, and is no leaf, so that it can be written."""
    leaf = tensor.clone().detach() if tensor.is_inference() else tensor.detach()
    return leaf.requires_grad_(leaf.is_floating_point()).clone(memory_format=torch.contiguous_format)


def _memory(tensor: Tensor) -> int:
    """Identifies the storage behind a tensor and all its views."""
    try:
        return torch._C._storage_address(tensor)  # type: ignore[attr-defined]
    except (RuntimeError, NotImplementedError):
        return id(tensor)


class _Traits(NamedTuple):
    name: str
    writes: tuple[tuple[int, str], ...] = ()  # The position and name of each argument that is written.
    random: bool = False
    reads_only_shape: bool = False
    shape_from_values: bool = False
    alien: bool = False


_TRAITS: dict[Any, _Traits] = {}


def _traits(op: Any) -> _Traits:
    if op.namespace != "aten":
        return _Traits(op.name(), alien=op.namespace != "profiler")
    name = op.overloadpacket.__name__
    arguments = enumerate(op._schema.arguments)
    writes = tuple((i, arg.name) for i, arg in arguments if arg.alias_info is not None and arg.alias_info.is_write)
    random, dynamic = torch.Tag.nondeterministic_seeded in op.tags, torch.Tag.dynamic_output_shape in op.tags
    traits = _TRAITS[op] = _Traits(name, writes, random, reads_only_shape(name), dynamic)
    return traits


class _Recorder(DispatchMode):
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.busy = False  # Set while the recorder itself calls torch.
        self.operations = 0  # How many the function has dispatched.
        self.flags: set[str] = set()
        self._obstacle: str | None = None
        self._tensors: list[Tensor] = []  # By slot. Holding them keeps identities and addresses from being reused.
        self._slots: dict[int, int] = {}
        self._memories: list[int] = []  # By slot.
        self._live: set[int] = set()  # Memory whose values depend on inputs or captured tensors.
        self._foreign: set[int] = set()  # Memory that outlives the call.
        self._exposed: dict[int, tuple[Tensor, bytes]] = {}  # Constants that NumPy could change behind our back.
        self._copies: dict[int, Tensor] = {}
        self._originals: dict[int, Tensor] = {}
        self._leaves: list[Leaf] = []
        self._steps: list[Step] = []
        self._captured: list[Tensor] = []
        self._operands: list[int] = []
        self._inputs = len(inputs)
        for tensor in inputs:
            self._leaves.append(Leaf(self._register(tensor), layout_of(tensor), None))
            self._live.add(self._memories[-1])

    def obstruct(self, reason: str, flag: str = "") -> None:
        self._obstacle = self._obstacle or reason
        self.flags.add(flag)

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.busy = True
        try:
            yield
        finally:
            self.busy = False

    def is_live(self, tensor: Tensor) -> bool:
        while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            tensor = torch._C._functorch.get_unwrapped(tensor)
        with self.paused():
            return self._memories[self._slot(tensor)] in self._live

    def expose(self, tensor: Tensor) -> None:
        with self.paused():
            self._exposed.setdefault(id(tensor), (tensor, bytes_of(tensor)))

    def normal_copy(self, tensor: Tensor) -> Tensor:
        """A stand-in for an inference tensor, which autograd would refuse to save."""
        if id(tensor) not in self._copies:
            with self.paused():
                copy = self._copies[id(tensor)] = tensor.detach().clone()
            self._originals[id(copy)] = tensor
        return self._copies[id(tensor)]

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
        if tensor.layout is not torch.strided or tensor.is_complex():
            self.obstruct("it reads a sparse or complex tensor")
        live = not fresh and (tensor.is_floating_point() or tensor.is_complex())
        if live:
            self._live.add(memory)
            if not ours:
                self._captured.append(self._originals.get(id(tensor), tensor))
        data = None if live else bytes_of(tensor)
        self._leaves.append(Leaf(slot, layout_of(tensor), data))
        if fresh and data and not tensor.untyped_storage().resizable():
            self._exposed[id(tensor)] = tensor, data  # It came from `from_numpy`.
        return slot

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.busy:
            return func(*args, **(kwargs or {}))
        self.busy = True
        self.operations += 1
        try:
            return self._run(func, args, kwargs or {})
        finally:
            self.busy = False

    def _run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not torch._C._is_fwd_grad_enabled():
            if torch.is_inference_mode_enabled():
                self.obstruct("it enters inference_mode")
            else:
                self.obstruct("it calls a custom autograd.Function", "custom_backward")
        if op is LIFT and id(args[0]) not in self._slots:
            self._adopt(args[0], fresh=True)
            return args[0]
        traits = _TRAITS.get(op) or _traits(op)
        slot_of, memories = self._slot, self._memories
        operands: list[int] = []
        self._operands = operands
        encoded = tuple([encode(arg, slot_of) for arg in args])
        named = tuple([(name, encode(arg, slot_of)) for name, arg in kwargs.items()]) if kwargs else ()
        live = not traits.reads_only_shape and not self._live.isdisjoint([memories[slot] for slot in operands])
        if traits.random:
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
            results.append((slot, layout_of(tensor)))
        if live and isinstance(result, (bool, int, float, complex)):
            self.obstruct("it reads a tensor's value into Python", "reads_values")
        if results or traits.writes or (live and result is None):
            self._steps.append(Step(op, encoded, named, tuple(results), torch.is_grad_enabled()))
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
        tape = Tape(self._inputs, tuple(self._leaves), tuple(self._steps), slots, self._obstacle)
        return Recording(
            outputs=_detached(outputs),
            captured=tuple(self._captured),
            key=Key(tape),
            obstacle=self._obstacle,
            reads_values="reads_values" in self.flags,
            custom_backward="custom_backward" in self.flags,
            random="random" in self.flags,
        )


def _methods(names: str) -> set[Any]:
    return {getattr(Tensor, name) for name in names.split()}


_EXPOSES = _methods("numpy __array__ __dlpack__ data_ptr untyped_storage storage")
_READS = _EXPOSES | _methods("item tolist __bool__ __float__ __int__ __index__ __complex__ apply_ map_ __reduce_ex__")
_CONVERTS = _methods("numpy __array__ __dlpack__ __float__")
_BUILDS = {torch.tensor, torch.as_tensor, torch.asarray} | _methods("new_tensor new __getitem__ __setitem__")
_AUTOGRAD = {torch.autograd.grad, torch.autograd.backward} | _methods("backward register_hook")
_AUTOGRAD.add(Tensor.grad_fn.__get__)  # type: ignore[union-attr]
_GET_DATA, _SET_DATA = Tensor.data.__get__, Tensor.data.__set__  # type: ignore[attr-defined]
_OPAQUE = {
    _SET_DATA: "it assigns to a tensor's .data",
    Tensor.__deepcopy__: "it deep-copies a tensor",
    **dict.fromkeys([Tensor.detach_, torch.detach_], "it detaches a tensor in place"),
}
_WATCHED = {*_READS, *_BUILDS, *_AUTOGRAD, *_OPAQUE, _GET_DATA}


class _Watcher(TorchFunctionMode):
    """Sees what never reaches the dispatcher."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # torch.compile traces through function modes; what it then runs comes back here.
        if torch.compiler.is_dynamo_compiling() or self._recorder.busy:
            return func(*args, **kwargs)
        for tensor in tensors_in((*args, *kwargs.values()) if kwargs else args):
            if tensor.is_inference() and not torch.is_inference_mode_enabled():
                args, kwargs = self._normal(args), {name: self._normal(arg) for name, arg in kwargs.items()}
                break
        if func in _WATCHED:
            func, args = self._inspect(func, args, kwargs)
        return func(*args, **kwargs)

    def _normal(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(self._normal(item) for item in value)
        return self._recorder.normal_copy(value) if isinstance(value, Tensor) and value.is_inference() else value

    def _inspect(self, func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
        recorder = self._recorder
        if func in _READS:
            if recorder.is_live(args[0]):
                recorder.obstruct(f"it reads a tensor's value into Python ({func.__name__})", "reads_values")
                if func in _CONVERTS:  # It may need a gradient only because we asked for one.
                    args = (args[0].detach(), *args[1:])
            elif func in _EXPOSES:
                recorder.expose(args[0])
        elif func in _BUILDS:
            lists = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, (list, tuple))]
            if func in (Tensor.__getitem__, Tensor.__setitem__) and isinstance(args[1], tuple):
                lists = [arg for arg in args[1] if isinstance(arg, (list, tuple))]
            if any(recorder.is_live(tensor) for tensor in tensors_in(lists)):
                recorder.obstruct("it builds a tensor from a list of tensors; use torch.stack", "reads_values")
        elif func in _AUTOGRAD:
            recorder.obstruct("it uses autograd itself, or a hook", "custom_backward")
        elif func == _GET_DATA:
            func = Tensor.detach
        else:
            recorder.obstruct(_OPAQUE[func])
        return func, args
