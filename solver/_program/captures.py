"""Finds the tensors that a function reads from outside, by watching its calls of torch's Python functions."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """The tensors among some values, and in lists, tuples and slices among them."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
        elif type(value) is slice:
            found += tensors_in((value.start, value.stop, value.step))
    return found


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """`value` with `function` applied to each tensor in its lists, tuples and dicts."""
    if type(value) in (list, tuple):
        return type(value)([map_tensors(function, item) for item in value])
    if type(value) is dict:
        return {name: map_tensors(function, item) for name, item in value.items()}
    return function(value) if isinstance(value, Tensor) else value


def graph_nodes(roots: Iterable[Any], beyond: Iterable[Tensor] = ()) -> Iterator[Any]:
    """The autograd nodes that these lead to, short of those that made the tensors `beyond`."""
    nodes, visited = list(roots), {None, *(tensor.grad_fn for tensor in beyond)}
    while nodes:
        if (node := nodes.pop()) not in visited:
            visited.add(node)
            nodes += [following for following, _ in node.next_functions]
            yield node


def outside_reads(function: Callable[..., Any], inputs: Sequence[Tensor]) -> tuple[Any, list[Tensor]]:
    """`function(*inputs)` without a graph, and the tensors of any dtype that it read but neither received nor made."""
    with torch.no_grad(), _OutsideReads(inputs) as reads:
        return function(*inputs), reads.outside


class _OutsideReads(TorchFunctionMode):
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.outside: list[Tensor] = []
        self._met = {id(x): x for x in inputs}  # Holding the tensors keeps their ids from being reused.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for tensor in tensors_in((*args, *kwargs.values())):
            if id(tensor) not in self._met:
                self.outside.append(self._met.setdefault(id(tensor), tensor))
        result = func(*args, **kwargs)
        self._met.update({id(tensor): tensor for tensor in tensors_in((result,))})
        return result


def captured_by(function: Callable[[], object]) -> tuple[Tensor, ...]:
    """The tensors that require a gradient which `function()` reads or returns but does not make.

    It runs twice. Without a graph, whatever requires a gradient came from outside. With one, the graph leads to the
    leaves that no Python call shows, such as the parameters of a TorchScript module.
    """
    with torch.no_grad():
        captured = _CaptureFinder().run(function).foreign
    with torch.enable_grad():
        finder = _CaptureFinder().run(function)
    for node in graph_nodes(finder.nodes, list(captured.values())):
        if type(node).__name__ == "AccumulateGrad" and not finder.has_made(node.variable):
            captured[id(node.variable)] = node.variable
    return tuple(captured.values())


class _CaptureFinder(TorchFunctionMode):
    """Notes the tensors requiring a gradient that a function reads, and which tensors it makes."""

    def __init__(self) -> None:
        super().__init__()
        self.foreign: dict[int, Tensor] = {}  # What requires a gradient, and was made by no call.
        self.nodes: list[Any] = []  # The autograd nodes of all that was read.
        self._made: dict[int, weakref.ref[Tensor]] = {}  # Weak, since intermediate results can be large.

    def run(self, function: Callable[[], object]) -> _CaptureFinder:
        with self:
            result = function()
        self._read(tensors_in([result]))
        return self

    def has_made(self, tensor: Tensor) -> bool:
        return id(tensor) in self._made and self._made[id(tensor)]() is tensor

    def _read(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if tensor.requires_grad:
                self.nodes.append(tensor.grad_fn)
                if not self.has_made(tensor):
                    self.foreign[id(tensor)] = tensor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        self._read(tensors_in((*args, *kwargs.values())))
        result = func(*args, **kwargs)
        for tensor in tensors_in((result,)):
            if id(tensor) not in self.foreign:
                self._made[id(tensor)] = weakref.ref(tensor)
        return result
