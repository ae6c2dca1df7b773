"""Tests of whether autograd's derivatives of a backward pass are right. It often gives no error where they are not."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from solver import _torch
from solver._program import graph_nodes, leaves, map_tensors

from .derivatives import generic, pull_back
from .singular import unwrapped

_READ_NO_VALUES = (Tensor.to, Tensor.type_as, Tensor.expand_as, Tensor.view_as, Tensor.reshape_as)  # Of another tensor.


class Graph(NamedTuple):
    y: Tensor
    x: Tensor
    inputs: Sequence[Tensor]  # The other tensors that y is computed from.


def can_push_forward(graph: Graph) -> bool:
    """Whether autograd can differentiate the backward pass from y to x in its cotangent.

    An operation without a second derivative raises, but a custom Function whose backward leaves torch just drops
    terms. So does torch's own logcumsumexp, at a cotangent of zero. Pushing forward through the backward pass then
    disagrees with pulling back.
    """
    y, x, _ = graph
    u, v = generic(y), generic(x).flip(-1)
    try:
        zero = torch.zeros_like(y, requires_grad=True)
        pulled, pushed = pull_back(y, x, u, False), pull_back(pull_back(y, x, zero, True), zero, v, False)
    except RuntimeError:
        return False
    left, right = (pulled * v).nan_to_num(0, 0, 0), (pushed * u).nan_to_num(0, 0, 0)
    size = left.abs().sum() + right.abs().sum()
    return bool((left.sum() - right.sum()).abs() <= torch.finfo(y.dtype).eps ** 0.5 * size)


def hides_dependence(graph: Graph, nearby: Callable[[int], Graph]) -> bool:
    """Whether a custom Function's backward pass uses a value that follows the inputs and has no graph, such as a
    Jacobian that its forward pass has saved. Autograd's second derivatives then lack terms.

    `nearby(k)` is the graph after k small steps. A mask or a slope from a table is rightly a constant, and changes in
    at most one of two steps. So is a random value, which changes without a step.
    """
    if not (_torch.CAN_UNWRAP and (first := _constants_in_backward(graph))):
        return False
    try:
        later = [_constants_in_backward(nearby(k)) for k in range(3)]
    except Exception:  # The function's domain ends here, which tells nothing.
        return False
    alike = [values for values in zip(first, *later) if len({x.shape for x in values}) == 1]
    return any((_differ(b, c) & _differ(c, d)).any() and not _differ(a, b).any() for a, b, c, d in alike)


def _differ(a: Tensor, b: Tensor) -> Tensor:
    return (a - b).abs() > 0  # NaN does not.


class _Constants(TorchFunctionMode):
    """Collects the real and complex arguments that have no graph, of the calls whose result has one."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[Tensor] = []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in _READ_NO_VALUES and any(unwrapped(x).requires_grad for x in leaves((result,))):
            self.found += [torch.tensor(x, dtype=torch.float64) for x in args if isinstance(x, float)]
            map_tensors(self._note, (args, kwargs))
        return result

    def _note(self, x: Tensor) -> Tensor:
        if not (x := unwrapped(x)).requires_grad and (x.is_floating_point() or x.is_complex()):
            self.found.append((x if x.layout is torch.strided else x.to_sparse().coalesce().values()).clone())
        return x


def _constants_in_backward(graph: Graph) -> list[Tensor]:
    """Those of the custom Functions between y and x."""
    (y, x, inputs), constants = graph, _Constants()

    def enter(*_: Any) -> None:
        constants.__enter__()

    nodes = [node for node in graph_nodes([y.grad_fn], inputs) if isinstance(node, BackwardCFunction)]
    for node in nodes:
        node.register_prehook(enter)
        node.register_hook(lambda *_: constants.__exit__(None, None, None))
    if nodes:
        pull_back(y, x, generic(y).requires_grad_(), True)
    return constants.found
