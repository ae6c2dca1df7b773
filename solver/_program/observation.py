"""What one run of a function shows about how it may be mapped over instances.

`observe` traces nothing and uses only public torch: it watches the calls of torch's Python functions. A recording
extends the same findings with the operations that those calls dispatch.
"""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from solver._program.captures import map_tensors, tensors_in
from solver._program.guards import QUERIES
from solver._program.indexing import INDEXING, check_indices, name_of_call
from solver._program.tape import reads_only_shape


@dataclass(frozen=True, eq=False)
class Observation:
    """One run of a function.

    Attributes:
        outputs: What it returned, detached.
        captured: The floating tensors that it read but neither received nor made, in order of first use.
        key: Equal for two runs that made the same calls.
        obstacle: The first thing it did that a pure function of tensors would not.
        reads_values: It read into Python, or into a shape, a value that depends on inputs or captured tensors.
        custom_backward: It used a tensor hook or autograd itself. A recording also sees a custom `autograd.Function`.
        differentiated: The ids of the tensors in which it called `torch.autograd.grad`.
        random: It drew random numbers from torch.
    """

    outputs: tuple[Tensor, ...]
    captured: tuple[Tensor, ...]
    key: Hashable
    obstacle: str | None = None
    reads_values: bool = False
    custom_backward: bool = False
    differentiated: frozenset[int] = frozenset()
    random: bool = False

    @property
    def may_write(self) -> bool:
        """Whether it may have an in-place operation. A Python call can hide one, as `relu(x, inplace=True)` does."""
        return True


def observe(function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]) -> Observation:
    """Runs `function(*inputs)` on clones of the inputs, with gradients on."""
    with torch.inference_mode(False), torch.enable_grad():
        arguments = [stand_in(tensor) for tensor in inputs]
        observer = _CallObserver(arguments)
        with Watcher(observer):
            outputs = function(*arguments)
        observer.read(outputs)
        outputs = detached(outputs)
    del arguments  # A write to an argument ties the graph to it, and `finish` needs the graph gone.
    return observer.finish(outputs)


def with_autograd(function: Callable[..., Any], captured: Sequence[Tensor], *inputs: Any) -> Any:
    """Calls a function that uses autograd as it was observed: with gradients on, and inputs that need one."""
    wanted = torch.is_grad_enabled() and any(x.requires_grad for x in (*tensors_in(inputs), *captured))
    with torch.enable_grad():
        outputs = function(*map_tensors(lambda x: x if x.requires_grad else stand_in(x), inputs))
    return outputs if wanted else detached(outputs)


def detached(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return tuple([tensor.detach() if tensor.requires_grad else tensor for tensor in tensors])


def stand_in(tensor: Tensor) -> Tensor:
    """A copy that needs a gradient, so that hooks and inner autograd run, and is no leaf, so that it can be written."""
    leaf = tensor.clone().detach() if tensor.is_inference() else tensor.detach()
    return leaf.requires_grad_(leaf.is_floating_point()).clone(memory_format=torch.contiguous_format)


class Findings(ABC):
    """What is known of a function while it runs."""

    def __init__(self) -> None:
        self.busy = False  # Set while torch is called for the findings, and not by the function.
        self.obstacle: str | None = None
        self.flags: set[str] = set()
        self.differentiated: set[int] = set()
        self._copies: dict[int, Tensor] = {}
        self._originals: dict[int, Tensor] = {}

    @abstractmethod
    def is_live(self, tensor: Tensor) -> bool:
        """Whether the tensor's values depend on inputs or captured tensors."""

    @abstractmethod
    def expose(self, tensor: Tensor) -> None:
        """Notes a constant whose memory has been handed out of torch."""

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Makes one of the function's calls."""
        return func(*args, **kwargs)

    def obstruct(self, reason: str, flag: str = "") -> None:
        self.obstacle = self.obstacle or reason
        self.flags.add(flag)

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.busy = True
        try:
            yield
        finally:
            self.busy = False

    def normal_copy(self, tensor: Tensor) -> Tensor:
        """A stand-in for an inference tensor, which autograd would refuse to save."""
        if not tensor.is_inference():
            return tensor
        if id(tensor) not in self._copies:
            with self.paused():
                copy = self._copies[id(tensor)] = tensor.detach().clone()
            self._originals[id(copy)] = tensor
        return self._copies[id(tensor)]


_SHAPE_FROM_VALUES = ("nonzero", "argwhere", "masked_select", "unique", "bincount")
_COMPARISONS = ("equal", "allclose", "is_nonzero", "__contains__")
_UPDATES = {f"__{name}__" for name in ("setitem", "iadd", "isub", "imul", "idiv", "itruediv", "iand", "ior", "ixor")}


def _memory(tensor: Tensor) -> int:
    """Identifies the storage behind a tensor and all its views."""
    try:
        return tensor.untyped_storage().data_ptr()
    except (RuntimeError, NotImplementedError):  # Sparse tensors and torch.func's wrappers show none.
        return id(tensor)


class _CallObserver(Findings):
    """The findings that torch's Python calls give without a tape."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self._known = {id(x): x for x in inputs}  # Holding the tensors keeps identities and addresses from reuse.
        self._live = set(map(_memory, inputs))
        self._foreign: set[int] = set()  # The memory of tensors that no call made.
        self._captured: list[weakref.ref[Tensor]] = []
        self._calls: list[Hashable] = []
        self._devices = {x.device for x in inputs if x.device.type == "cuda"}

    def read(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            if id(tensor) not in self._known:
                self._known[id(tensor)] = tensor
                self._foreign.add(_memory(tensor))
                if tensor.is_floating_point() or tensor.is_complex():
                    self._live.add(_memory(tensor))
                    self._captured.append(weakref.ref(self._originals.get(id(tensor), tensor)))

    def is_live(self, tensor: Tensor) -> bool:
        self.read([tensor])
        return _memory(tensor) in self._live

    def expose(self, tensor: Tensor) -> None:
        """Does nothing, since only a tape could go stale by a write from outside torch."""

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func in QUERIES:
            return func(*args, **kwargs)
        name, operands = getattr(func, "__name__", ""), tensors_in((*args, *kwargs.values()))
        self.read(operands)
        live = [] if reads_only_shape(name) else [x for x in operands if _memory(x) in self._live]
        states = self._generator_states()
        result = func(*args, **kwargs)
        made = tensors_in((result,))
        in_place = name in _UPDATES or (name.endswith("_") and not name.endswith("__"))
        written = tensors_in((args[:1] if in_place else kwargs.get("out"),))
        if any(_memory(x) in self._foreign for x in written):
            self.obstruct(f"it writes to a captured tensor ({name})")
        if kwargs.get("generator") is not None or not all(map(torch.equal, states, self._generator_states())):
            self.obstruct(f"it draws random numbers ({name})", "random")
        if live:
            self._live.update(map(_memory, made + written))
            if _reads_values(name, args, live, made):
                self.obstruct(f"it reads a tensor's value into Python or a shape ({name})", "reads_values")
        self._known.update({id(x): x for x in made})
        self._calls.append((func, torch.is_grad_enabled(), *[x.shape for x in made if not x.is_nested]))
        return result

    def _generator_states(self) -> list[Tensor]:
        """A call's name does not show whether it draws random numbers: attention and RNNs have dropout inside."""
        return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, self._devices)]

    def finish(self, outputs: tuple[Tensor, ...]) -> Observation:
        # What TorchScript, torch.func or `from_numpy` made also came from no call, but does not outlive the run.
        self._known.clear()
        captured = tuple(tensor for ref in self._captured if (tensor := ref()) is not None)
        flags: dict[str, Any] = {flag: True for flag in self.flags if flag}
        flags["differentiated"] = frozenset(self.differentiated)
        return Observation(outputs, captured, tuple(self._calls), self.obstacle, **flags)


def _reads_values(name: str, args: Sequence[Any], live: list[Tensor], made: list[Tensor]) -> bool:
    """Whether a call reads its `live` operands as numbers within torch, where `Watcher` does not see it."""
    if name.startswith(_SHAPE_FROM_VALUES) or name in _COMPARISONS or (name == "where" and len(args) == 1):
        return True
    if name == "__getitem__" and any(x.dtype is torch.bool and x is not args[0] for x in live):
        return True
    # A single integer may go on to serve as an index, a size or the bound of a slice.
    return any(x.ndim == 0 and x.dtype in (torch.int32, torch.int64) for x in made)


def _methods(names: str) -> set[Any]:
    return {getattr(Tensor, name) for name in names.split()}


_EXPOSES = _methods("numpy __array__ __dlpack__ data_ptr untyped_storage storage")
READS = _EXPOSES | _methods("item tolist __bool__ __float__ __int__ __index__ __complex__ apply_ map_ __reduce_ex__")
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
_WATCHED = {*READS, *_BUILDS, *_AUTOGRAD, *_OPAQUE, _GET_DATA}


class Watcher(TorchFunctionMode):
    """Adds to the findings what no aten operation shows, and spares the function the errors of a trial run."""

    def __init__(self, findings: Findings) -> None:
        super().__init__()
        self._findings = findings

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # torch.compile traces through function modes; what it then runs comes back here.
        if torch.compiler.is_dynamo_compiling() or self._findings.busy:
            return func(*args, **kwargs)
        for tensor in tensors_in((*args, *kwargs.values()) if kwargs else args):
            if tensor.is_inference() and not torch.is_inference_mode_enabled():
                args, kwargs = map_tensors(self._findings.normal_copy, (args, kwargs))
                break
        if (name := name_of_call(func)) in INDEXING:
            with self._findings.paused():
                check_indices(func, args, kwargs)
        if (
            kwargs
            and kwargs.get("dtype") in (torch.int64, torch.int32, int)
            and name in ("sum", "nansum", "cumsum", "prod", "cumprod")
        ):
            args = map_tensors(Tensor.detach, args)  # As in `x.sum(dtype=int)`, which refuses a tensor with a graph.
        if func in _WATCHED:
            func, args = self._inspect(func, args, kwargs)
        return self._findings.call(func, args, kwargs)

    def _inspect(self, func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
        findings = self._findings
        if func in READS:
            if findings.is_live(args[0]):
                findings.obstruct(f"it reads a tensor's value into Python ({func.__name__})", "reads_values")
                if func in _CONVERTS:  # The tensor may need a gradient only because we asked for one.
                    args = (args[0].detach(), *args[1:])
            elif func in _EXPOSES:
                findings.expose(args[0])
        elif func in _BUILDS:
            lists = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, (list, tuple))]
            if func in (Tensor.__getitem__, Tensor.__setitem__) and isinstance(args[1], tuple):
                lists = [arg for arg in args[1] if isinstance(arg, (list, tuple))]
            if any(findings.is_live(tensor) for tensor in tensors_in(lists)):
                findings.obstruct("it builds a tensor from a list of tensors; use torch.stack", "reads_values")
        elif func in _AUTOGRAD:
            findings.obstruct("it uses autograd itself, or a hook", "custom_backward")
            if func is torch.autograd.grad:
                findings.differentiated.update(map(id, tensors_in(args[1:2])))
        elif func == _GET_DATA:
            func = Tensor.detach
        else:
            findings.obstruct(_OPAQUE[func])
        return func, args
